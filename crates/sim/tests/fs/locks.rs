//! Byte-range locks, and the leases and limits of those who hold them.

use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use weft_fs::{COURTESY, HOLDER_HOLDS_MAX, HOLDERS_MAX, Holder, LOCK_LABEL_BYTES_MAX, Lock, Open, ROOT, Range, Tenure};

use crate::holds::{A, B, LEASE, READING, TENURE, WHO, with_clients};
use crate::*;

/// The last stands for all bytes from there on.
const BYTES: usize = 24;

fn lock(owner: u64, range: Range, is_exclusive: bool) -> Lock {
    Lock { owner, range, is_exclusive, label: Default::default(), process: 0 }
}

fn range(first: usize, last: usize) -> Range {
    Range { first: first as u64, last: if last == BYTES - 1 { u64::MAX } else { last as u64 } }
}

impl User {
    /// Of the whole file, without waiting. Gives who is in the way.
    pub(crate) async fn lock_all(&self, holder: Holder, inode: u64) -> Result<Option<Holder>, Error> {
        Ok(self.lock(holder, inode, &lock(1, Range::ALL, true), Duration::ZERO).await?.map(|conflict| conflict.holder))
    }
}

#[test]
fn locks_follow_a_model_of_each_byte_through_power_losses() {
    let mut machine = machine();
    let (world, file) = (machine.world.clone(), with_clients(&mut machine));
    let owners = [(A, 1), (A, 2), (B, 1)];
    // Whether each owner has each byte exclusively, if at all.
    let mut model = [[None::<bool>; BYTES]; 3];
    for _ in 0..10 {
        sound_life(&mut machine, async |root| {
            for _ in 0..300 {
                let (who, first) = (world.within(0..3) as usize, world.within(0..BYTES as u64) as usize);
                let last = (first + world.scaled(1..BYTES as u64) as usize - 1).min(BYTES - 1);
                let ((holder, owner), is_exclusive) = (owners[who], world.one_in(3));
                if world.one_in(3) {
                    model[who][first..=last].fill(None);
                    let has_more = root.unlock(holder, file, owner, range(first, last)).await?;
                    assert_eq!(has_more, model[who] != [None; BYTES]);
                    continue;
                }
                let clashes = |other: usize| {
                    other != who && model[other][first..=last].iter().flatten().any(|&held| held || is_exclusive)
                };
                let wanted = lock(owner, range(first, last), is_exclusive);
                let tested = root.test_lock(holder, file, &wanted).await?;
                assert_eq!(root.lock(holder, file, &wanted, Duration::ZERO).await?, tested);
                assert_eq!(tested.is_some(), (0..3).any(clashes));
                let Some(conflict) = tested else {
                    model[who][first..=last].fill(Some(is_exclusive));
                    continue;
                };
                // It is a whole run of its owner's, joined with its neighbours.
                let other = owners.iter().position(|&it| it == (conflict.holder, conflict.lock.owner)).unwrap();
                let is_held = |byte: &usize| model[other][*byte] == Some(conflict.lock.is_exclusive);
                let start = conflict.lock.range.first as usize;
                let end = (start..BYTES).take_while(is_held).last().unwrap();
                assert!(clashes(other) && (start == 0 || !is_held(&(start - 1))));
                assert_eq!(conflict.lock.range, range(start, end));
            }
            Ok(())
        });
    }
}

#[test]
fn a_waiter_gets_the_lock_when_it_is_given_up_and_leaves_nothing_if_it_gives_up_itself() {
    on_new_share(async |root| {
        let (file, world) = (root.meet().await?, root.shard().world());
        let labelled = Lock { label: vec![b'x'; 1024].into(), ..lock(u64::MAX, Range::ALL, true) };
        assert_eq!(root.lock(A, file, &labelled, Duration::ZERO).await?, None);
        let conflict = root.lock(B, file, &labelled, LEASE / 10).await?.unwrap();
        assert_eq!((conflict.holder, conflict.lock.label.len()), (A, LOCK_LABEL_BYTES_MAX));
        let (start, release) = (world.monotonic(), async {
            world.sleep(LEASE / 10).await;
            root.close(A, file, &[], &[u64::MAX]).await
        });
        assert_eq!(try_join(root.lock(B, file, &labelled, LEASE / 2), release).await?.0, None);
        assert!(world.monotonic() - start < LEASE / 5);
        root.dismiss(B, None).await?;
        assert_eq!([root.lock_all(A, file).await, root.lock_all(B, file).await], [Ok(None), Ok(Some(A))]);
        assert_eq!(
            [root.lock_all(A, ROOT).await, root.lock_all(A, 99).await],
            [Err(Error::IsDirectory), Err(Error::Stale)]
        );
        assert_eq!(root.unlock(A, file, 1, Range { first: 2, last: 1 }).await, Err(Error::Invalid));
        Ok(())
    });
}

#[test]
fn a_silent_client_keeps_its_locks_until_they_are_in_the_way_or_courtesy_ends() {
    on_new_share(async |root| {
        let (file, other, world) = (root.meet().await?, root.file(ROOT, "g", 0).await?, root.shard().world());
        let leaseless = Holder { id: 9, term: 0 };
        root.fs.enter(leaseless, &WHO, Tenure { boot: 1, lease: None }, false).await?;
        root.lock_all(leaseless, other).await?;
        root.lock_all(A, file).await?;
        world.sleep(LEASE * 2).await;
        root.news(A).await?;
        root.news(B).await?;
        assert_eq!(root.lock_all(B, file).await?, Some(A));
        world.sleep(LEASE * 2).await;
        root.news(B).await?;
        assert_eq!(root.lock_all(B, file).await?, None);
        assert_eq!(
            [root.news(A).await.err(), root.fs.enter(A, &WHO, TENURE, true).await.err()],
            [const { Some(Error::Expired) }; 2]
        );
        world.sleep(COURTESY + LEASE * 2).await;
        assert!(!root.knows_holder(B.id));
        assert_eq!(root.lock_all(A, other).await?, Some(leaseless));
        Ok(())
    });
}

#[test]
fn a_new_boot_ends_all_locks_and_a_new_term_those_that_are_not_reclaimed() {
    let mut machine = machine();
    let (file, returned) = (with_clients(&mut machine), Holder { term: 2, ..A });
    let other = sound_life(&mut machine, async |root| {
        let other = root.file(ROOT, "g", 0).await?;
        try_join(root.lock_all(A, file), root.lock_all(A, other)).await?;
        root.fs.enter(returned, &WHO, TENURE, true).await?;
        assert_eq!([root.news(A).await.err(), root.lock_all(returned, file).await.err()], [Some(Error::Expired), None]);
        Ok(other)
    });
    sound_life(&mut machine, async |root| {
        assert_eq!(root.lock_all(B, other).await?, Some(A));
        root.settle(returned).await?;
        assert_eq!([root.lock_all(B, other).await?, root.lock_all(B, file).await?], [None, Some(returned)]);
        root.dismiss(returned, Some(TENURE.boot)).await?;
        assert_eq!(root.lock_all(B, file).await?, Some(returned));
        Ok(root.fs.enter(returned, &WHO, Tenure { boot: 2, ..TENURE }, false).await?)
    });
    assert_eq!(sound_life(&mut machine, async |root| Ok(root.lock_all(B, file).await?)), None);
}

#[test]
fn holders_and_holds_stop_at_their_limits() {
    on_new_share(async |root| {
        let file = root.meet().await?;
        // Asserting them is the cheap way to have many, one to a file.
        let opens =
            |count: usize| (0..count as u64).map(|index| Open { inode: 1000 + index, ticket: 0, sharing: READING });
        root.assert_opens(A, &opens(HOLDER_HOLDS_MAX - 1).collect::<Vec<_>>())?;
        assert_eq!(root.lock_all(A, file).await?, None);
        assert_eq!(root.open(A, file, READING).await, Err(Error::TooManyHolds));
        assert_eq!(root.unlock(A, file, 1, range(3, 4)).await, Err(Error::TooManyHolds));
        root.unlock(A, file, 1, Range::ALL).await?;
        root.open(A, file, READING).await?;
        root.dismiss(A, None).await?;

        let enter = |id| root.fs.enter(Holder { id, term: 1 }, &WHO, TENURE, false);
        try_join_all((101..100 + HOLDERS_MAX as u64).map(enter)).await?;
        assert_eq!([enter(100).await, enter(101).await], [Err(Error::TooManyHolds), Ok(())]);
        Ok(())
    });
}
