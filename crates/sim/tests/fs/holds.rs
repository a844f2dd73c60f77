//! Opens, reservations and delegations, and files that are removed while they are open.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use futures_util::future::try_join;
use weft_fs::{Holder, Identity, News, Open, ROOT, Sharing, Tenure};

use crate::*;

pub const A: Holder = Holder { id: 1, term: 1 };
pub const B: Holder = Holder { id: 2, term: 1 };
pub const LEASE: Duration = Duration::from_secs(60);
pub const TENURE: Tenure = Tenure { boot: 1, lease: Some(LEASE) };
pub static WHO: Identity = Identity { address: IpAddr::V4(Ipv4Addr::LOCALHOST), name: Vec::new() };
pub const READING: Sharing = Sharing { access: Sharing::READ, deny: 0 };
const WRITING: Sharing = Sharing { access: Sharing::WRITE, deny: 0 };
const RESERVING: Sharing = Sharing { access: Sharing::READ, deny: Sharing::WRITE };
/// In virtual time. Several sweeps pass in it.
const A_WHILE: Duration = Duration::from_secs(5);

impl User {
    /// Makes both clients known, and gives the new file "f".
    pub(crate) async fn meet(&self) -> Result<u64> {
        try_join(self.fs.enter(A, &WHO, TENURE, false), self.fs.enter(B, &WHO, TENURE, false)).await?;
        let file = self.put(self.file(ROOT, "f", 0o644).await?, 0, b"data").await?.inode;
        self.tag(file, "a", b"value").await?;
        Ok(file)
    }

    pub(crate) async fn open(&self, holder: Holder, inode: u64, sharing: Sharing) -> Result<(), Error> {
        self.hold_open(holder, Open { inode, ticket: 1, sharing }, false).await
    }

    pub(crate) async fn news(&self, holder: Holder) -> Result<News, Error> {
        self.renew(holder, Duration::ZERO, 0, Duration::ZERO).await
    }

    async fn outlasts_a_while(&self, inode: u64) -> bool {
        self.shard().world().sleep(A_WHILE).await;
        self.getattr(inode).await != Err(Error::Stale)
    }
}

pub fn with_clients(machine: &mut Machine) -> u64 {
    sound_life(machine, async |root| root.meet().await)
}

#[test]
fn a_reservation_keeps_others_out_also_after_a_power_loss() {
    let mut machine = machine();
    let file = sound_life(&mut machine, async |root| {
        let file = root.meet().await?;
        root.open(B, file, WRITING).await?;
        assert_eq!(root.open(A, file, RESERVING).await, Err(Error::Reserved));
        root.open(B, file, READING).await?;
        root.open(A, file, RESERVING).await?;
        Ok(file)
    });
    sound_life(&mut machine, async |root| {
        assert_eq!(
            [root.open(B, file, WRITING).await, root.open(B, file, READING).await],
            [Err(Error::Reserved), Ok(())]
        );
        assert_eq!(root.require_unreserved(file, Sharing::WRITE).await, Err(Error::Reserved));
        root.require_unreserved(file, Sharing::READ).await?;
        Ok(root.close(A, file, &[1], &[]).await?)
    });
    sound_life(&mut machine, async |root| Ok(root.open(B, file, WRITING).await?));
}

#[test]
fn grace_lasts_until_every_client_has_settled_or_its_lease_is_over() {
    let mut machine = machine();
    let file = with_clients(&mut machine);
    sound_life(&mut machine, async |root| {
        assert!(!root.news(A).await?.is_settled);
        root.settle(A).await?;
        assert!(root.news(A).await?.is_settled);
        assert_eq!((root.open(A, file, RESERVING).await, root.delegate(A, file).await), (Err(Error::Grace), Ok(false)));
        root.assert_opens(B, &[Open { inode: file, ticket: 1, sharing: WRITING }])?;
        root.settle(B).await?;
        assert_eq!(root.open(A, file, RESERVING).await, Err(Error::Reserved));
        Ok(())
    });
    sound_life(&mut machine, async |root| {
        root.hold_open(A, Open { inode: file, ticket: 1, sharing: RESERVING }, true).await?;
        root.settle(A).await?;
        root.shard().world().sleep(LEASE + A_WHILE).await;
        assert!(root.delegate(A, file).await? && !root.knows_holder(B.id));
        Ok(())
    });
}

#[test]
fn an_open_file_outlives_its_name_and_a_power_loss_and_goes_when_it_is_closed() {
    let mut machine = machine();
    let (file, forgotten) = sound_life(&mut machine, async |root| {
        let (file, forgotten) = (root.meet().await?, root.file(ROOT, "g", 0).await?);
        try_join(root.open(A, file, READING), root.open(B, forgotten, READING)).await?;
        root.move_name((ROOT, "g"), (ROOT, "f")).await?;
        root.unlink(ROOT, "f").await?;
        assert!(root.outlasts_a_while(file).await);
        assert_eq!(root.put(file, 4, b"more").await?.links, 0);
        assert_eq!(root.link(&root.caller, None, file, ROOT, b"back").await.err(), Some(Error::NotFound));
        Ok((file, forgotten))
    });
    sound_life(&mut machine, async |root| {
        let unasserted = root.file(ROOT, "h", 0).await?;
        root.unlink(ROOT, "h").await?;
        assert!(root.outlasts_a_while(forgotten).await && root.outlasts_a_while(unasserted).await);
        root.assert_opens(A, &[Open { inode: file, ticket: 1, sharing: READING }])?;
        try_join(root.settle(A), root.settle(B)).await?;
        assert!(!root.outlasts_a_while(forgotten).await && !root.outlasts_a_while(unasserted).await);
        assert_eq!(root.get(file, 0, 9).await?, b"datamore");
        root.close(A, file, &[1], &[]).await?;
        assert!(!root.outlasts_a_while(file).await);
        assert_eq!(root.statfs().await.map(|usage| (usage.used_bytes, usage.files)), Ok((0, 1)));
        Ok(())
    });
}

#[test]
fn a_long_offline_check_frees_no_orphan_and_ends_no_lease() {
    let mut machine = machine();
    let file = sound_life(&mut machine, async |root| {
        let file = root.meet().await?;
        root.open(A, file, READING).await?;
        root.unlink(ROOT, "f").await?;
        Ok(file)
    });
    let boot = machine.boot(Access::ReadOnly);
    let check = async {
        let node = boot.await?;
        node.shares[0].shard().world().sleep(LEASE * 2).await;
        node.shares[0].getattr(file).await?;
        Ok(node.check().await)
    };
    assert_eq!(machine.run(check).unwrap(), [""; 0]);
}

#[test]
fn every_change_waits_for_a_delegation_also_after_a_power_loss() {
    let mut machine = machine();
    let file = sound_life(&mut machine, async |root| {
        let file = root.meet().await?;
        root.open(B, file, WRITING).await?;
        assert!(!root.delegate(A, file).await?);
        root.close(B, file, &[1], &[]).await?;
        assert!(root.delegate(A, file).await?);
        Ok(file)
    });
    sound_life(&mut machine, async |root| {
        try_join(root.settle(A), root.settle(B)).await?;
        root.open(B, file, READING).await?;
        assert_eq!((root.get(file, 0, 9).await?, root.news(A).await?.recalls), (b"data".into(), vec![]));
        assert_eq!(root.refusals(file).await, [const { Some(Error::Delegated) }; 11]);
        assert_eq!(root.open(B, file, WRITING).await, Err(Error::Delegated));
        assert_eq!(root.lock_all(B, file).await, Err(Error::Delegated));
        assert_eq!((root.news(A).await?.recalls, root.news(B).await?.recalls), (vec![file], vec![]));
        Ok(root.return_delegation(A, file).await?)
    });
    sound_life(&mut machine, async |root| Ok(root.put(file, 0, b"x").await?));
}

#[test]
fn a_write_goes_on_as_soon_as_the_recalled_delegation_is_back() {
    on_new_share(async |root| {
        let (file, world) = (root.meet().await?, root.shard().world());
        assert!(root.delegate(A, file).await?);
        let (start, answer_recall) = (world.monotonic(), async {
            assert_eq!(root.renew(A, Duration::ZERO, 0, LEASE / 2).await?.recalls, [file]);
            root.return_delegation(A, file).await
        });
        try_join(answer_recall, root.put(file, 0, b"x")).await?;
        assert!(world.monotonic() - start < Duration::from_secs(1));
        assert!(root.news(A).await?.recalls.is_empty() && !root.delegate(A, file).await?);
        world.sleep(LEASE * 3 / 4).await;
        assert!(root.delegate(A, file).await?);
        Ok(())
    });
}

#[test]
fn a_delegation_whose_recall_is_ignored_for_a_lease_is_revoked() {
    for is_renewing in [true, false] {
        on_new_share(async |root| {
            let (file, world) = (root.meet().await?, root.shard().world());
            assert!(root.delegate(A, file).await?);
            let start = world.monotonic();
            while root.put(file, 0, b"x").await == Err(Error::Delegated) {
                assert!(world.monotonic() - start < LEASE + A_WHILE);
                if is_renewing {
                    root.news(A).await?;
                }
            }
            assert!(world.monotonic() - start > LEASE - A_WHILE);
            assert_eq!((root.get(file, 0, 1).await?, root.knows_holder(A.id)), (b"x".into(), is_renewing));
            Ok(())
        });
    }
}

#[test]
fn a_client_that_is_back_after_its_lease_keeps_what_it_opens() {
    let mut machine = machine();
    sound_life(&mut machine, async |root| {
        let file = root.meet().await?;
        root.shard().world().sleep(2 * LEASE).await;
        root.open(A, file, RESERVING).await?;
        assert_eq!(root.require_unreserved(file, Sharing::WRITE).await, Err(Error::Reserved));
        Ok(())
    });
}
