//! A top and its parts on one machine, joined by a courier that can lose and repeat errands.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use futures_util::future::{LocalBoxFuture, join_all, try_join_all};
use weft_fs::{Courier, PARTS, ROOT, member_of};
use weft_runtime::World;

use crate::*;

const TOP: u64 = 160;
/// Longer than the sweep waits, and than any errand is late.
const SETTLING: Duration = Duration::from_secs(3);

struct Spread {
    members: Vec<Arc<Fs>>,
    world: SimWorld,
    is_lossy: AtomicBool,
    /// The id of a member that is not served, or 0.
    down: AtomicU64,
}

impl Courier for Spread {
    fn carry(&self, member: u64, errand: Vec<u8>) -> LocalBoxFuture<'_, Result<Vec<u8>, Error>> {
        let (fs, strikes) =
            (&self.members[(member - TOP) as usize], || self.is_lossy.load(Relaxed) && self.world.one_in(6));
        Box::pin(async move {
            self.world.sleep(Duration::from_micros(self.world.scaled(1..2000))).await;
            if member == self.down.load(Relaxed) {
                return Err(Error::Unavailable("it is down".into()));
            } else if strikes() {
                let (fs, delay) = (fs.clone(), self.world.sleep(Duration::from_micros(self.world.scaled(1..500_000))));
                self.world.spawn(Box::pin(async move {
                    delay.await;
                    let _ = fs.run_errand(&errand).await;
                }));
                return Err(Error::Unavailable("it is late".into()));
            }
            let answer = fs.run_errand(&errand).await;
            if strikes() { Err(Error::Unavailable("its answer is lost".into())) } else { answer }
        })
    }
}

impl Spread {
    fn of(members: Vec<Arc<Fs>>, world: SimWorld) -> Arc<Self> {
        let spread = Arc::new(Self { members, world, is_lossy: false.into(), down: 0.into() });
        (TOP..).zip(&spread.members).for_each(|(id, fs)| fs.join(id, Arc::<Self>::downgrade(&spread)));
        spread
    }

    /// Root's view of the member that holds it.
    fn at(&self, inode: u64) -> User {
        User { fs: self.members[member_of(inode) as usize].clone(), caller: Caller::new(0, 0) }
    }

    async fn require_sound(&self) -> Result<()> {
        let mut problems = self.members[0].check().await;
        for (index, part) in (0..).zip(&self.members).skip(1) {
            problems.extend([part.check().await, self.members[0].check_part(index, part).await].concat());
        }
        ensure!(problems.is_empty(), "{problems:?}");
        Ok(())
    }

    /// Waits until each junction has its directory without any request, and gives their names.
    async fn settled(&self) -> Result<BTreeSet<String>> {
        self.is_lossy.store(false, Relaxed);
        self.world.sleep(SETTLING).await;
        let top = self.at(ROOT);
        let entries = top.readdir(&top.caller, ROOT, WHOLE).await?.entries;
        ensure!(entries.iter().all(|entry| entry.attributes.is_some()), "a junction has no directory");
        self.require_sound().await?;
        Ok(entries[2..].iter().map(|entry| String::from_utf8_lossy(&entry.name).into()).collect())
    }
}

fn spread_machine(seed: u64) -> Machine {
    Machine::new(SimWorld::new(seed), Setup { shares: 1 + PARTS, ..Setup::plain() })
}

/// `None` if it ended in a crash.
fn spread_life<T>(machine: &mut Machine, test: impl AsyncFnOnce(&Spread) -> Result<T>) -> Option<T> {
    life_with_top(machine, 0, test)
}

fn life_with_top<T>(machine: &mut Machine, top: usize, test: impl AsyncFnOnce(&Spread) -> Result<T>) -> Option<T> {
    let (boot, world) = (machine.boot(Access::ReadWrite), machine.world.clone());
    let outcome = machine.run_until_crash(async {
        let node = boot.await?;
        let members = [&node.shares[top..=top], &node.shares[1..=PARTS as usize]].concat();
        test(&Spread::of(members, world)).await
    });
    machine.lose_power();
    outcome.unwrap()
}

/// As a client does, with the same request.
async fn persist<T>(call: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match call().await {
            Err(Error::Unavailable(_)) => {}
            outcome => return outcome,
        }
    }
}

/// Every kind of top-level change. If any ran twice, a later one would fail.
async fn changes(spread: &Spread, round: u64) -> Result<()> {
    let (top, new, id) = (spread.at(ROOT), mode(0o750), |step| request(round * 100 + step));
    let [first, second, full, last] =
        ["first", "second", "full", "last"].map(|name| format!("{name}-{round}").into_bytes());
    let moved = top.mkdir(&top.caller, id(1), ROOT, &first, &new).await?.inode;
    top.mkdir(&top.caller, id(2), ROOT, &second, &new).await?;
    let kept = top.mkdir(&top.caller, id(3), ROOT, &full, &new).await?.inode;
    spread.at(kept).mkdir(&top.caller, id(4), kept, b"inner", &new).await?;
    assert_eq!(top.rmdir(&top.caller, id(5), ROOT, &full).await.err(), Some(Error::NotEmpty));
    top.rename(&top.caller, id(6), (ROOT, &first), (ROOT, &second)).await?;
    top.rename(&top.caller, id(7), (ROOT, &second), (ROOT, &last)).await?;
    top.mkdir(&top.caller, id(8), ROOT, &first, &new).await?;
    top.rmdir(&top.caller, id(9), ROOT, &first).await?;
    let found = top.lookup(&top.caller, ROOT, &last).await?.attributes;
    assert_eq!((found.inode, found.mode), (moved, 0o750));
    Ok(())
}

#[test]
fn top_level_changes_survive_a_power_loss_at_every_step_and_run_once() {
    let (mut machine, mut round) = (spread_machine(1), 0);
    let finish = async |spread: &Spread, round| {
        spread.require_sound().await?;
        // The sweep and the client's retries take turns at coming first.
        if round % 2 == 0 {
            spread.settled().await?;
        }
        changes(spread, round).await
    };
    let life = async |spread: &Spread, round| {
        finish(spread, round).await?;
        spread.world.crash_after(Some(round + 1));
        changes(spread, round + 1).await
    };
    while spread_life(&mut machine, async |spread| life(spread, round).await).is_none() {
        round += 1;
    }
    assert!(round > 20, "only {round} steps");
    let names = spread_life(&mut machine, async |spread| spread.settled().await).unwrap();
    assert_eq!(names, (0..=round + 1).flat_map(|round| [format!("full-{round}"), format!("last-{round}")]).collect());
}

/// Gives by how much it has changed the number of directories named `counted`.
async fn meddle(spread: &Spread, user: u64) -> Result<i64> {
    let (top, new, world, mut made) = (spread.at(ROOT), mode(0o755), &spread.world, 0);
    for step in 0..40 {
        let (name, id) = (world.pick(&["counted", "a", "b"]).as_bytes(), request(user * 100 + step));
        let outcome = match world.within(0..4) {
            0 => persist(async || top.mkdir(&top.caller, id, ROOT, name, &new).await).await.map(|_| 1),
            1 => persist(async || top.rmdir(&top.caller, id, ROOT, name).await).await.map(|_| -1),
            2 => {
                let (from, to) = world.pick(&[(b"a", b"b"), (b"b", b"a")]);
                persist(async || top.rename(&top.caller, id, (ROOT, from), (ROOT, to)).await).await.map(|_| 0)
            }
            _ => {
                let Ok(found) = top.lookup(&top.caller, ROOT, name).await else { continue };
                let (directory, file) = (found.attributes.inode, user.to_string());
                if spread.at(directory).file(directory, &file, 0o644).await.is_ok() {
                    world.sleep(Duration::from_micros(world.scaled(1..20_000))).await;
                    spread.at(directory).unlink(directory, &file).await?;
                }
                Ok(0)
            }
        };
        match outcome {
            Ok(change) => made += change * i64::from(name == b"counted"),
            Err(error) => ensure!(matches!(error, Error::Exists | Error::NotFound | Error::NotEmpty), error),
        }
    }
    Ok(made)
}

#[test]
fn racing_changes_with_lost_and_late_errands_run_once_and_lose_no_file() {
    for seed in 0..8 {
        spread_life(&mut spread_machine(seed), async |spread| {
            spread.is_lossy.store(true, Relaxed);
            let made: i64 = try_join_all((0..4).map(|user| meddle(spread, user))).await?.iter().sum();
            assert_eq!(made, i64::from(spread.settled().await?.contains("counted")), "seed {seed}");
            Ok(())
        });
    }
}

#[test]
fn more_directories_at_once_than_there_are_parts_get_numbers_of_their_own() {
    spread_life(&mut spread_machine(1), async |spread| {
        let (top, names) = (spread.at(ROOT), Vec::from_iter((0..3 * PARTS).map(|name| name.to_string())));
        let directories = try_join_all(names.iter().map(|name| top.directory(ROOT, name, 0o755))).await?;
        let mut numbers = BTreeSet::from([ROOT, top.file(ROOT, "file", 0o644).await?]);
        for &directory in &directories {
            numbers.extend([directory, spread.at(directory).file(directory, "file", 0o644).await?]);
        }
        assert_eq!((numbers.len() as u64, top.statfs().await?.files), (2 + 6 * PARTS, 2 + 6 * PARTS));
        assert_eq!(BTreeSet::from_iter(directories.into_iter().map(member_of)), (1..=PARTS).collect());
        spread.require_sound().await
    });
}

#[test]
fn the_top_goes_by_what_a_directory_is_like_now() {
    spread_life(&mut spread_machine(1), async |spread| {
        let (top, first, second) = (spread.at(ROOT), spread.at(ROOT).other(7), spread.at(ROOT).other(8));
        let directory = first.directory(ROOT, "d", 0o755).await?;
        let part = spread.at(directory);
        let given = part.set(directory, NewAttributes { uid: Some(8), ..mode(0o700) }).await?;
        assert_eq!(top.lookup(&top.caller, ROOT, b"d").await?.attributes, given);
        assert_eq!(top.readdir(&top.caller, ROOT, WHOLE).await?.entries[2].attributes, Some(given));
        assert_eq!(part.lookup(&top.caller, directory, b"..").await?.attributes, top.getattr(ROOT).await?);
        assert_eq!(first.move_name((ROOT, "d"), (ROOT, "e")).await, Err(Error::NotPermitted));
        assert_eq!(first.rmdir(&first.caller, None, ROOT, b"d").await.err(), Some(Error::NotPermitted));
        assert_eq!(second.unlink(ROOT, "d").await, Err(Error::IsDirectory));
        second.rmdir(&second.caller, None, ROOT, b"d").await?;
        assert_eq!(part.getattr(directory).await, Err(Error::Stale));
        spread.require_sound().await
    });
}

#[test]
fn all_parts_together_fill_the_quota_and_no_more() {
    const QUOTA_BYTES: u64 = 4 << 20;
    const PIECE: &[u8] = &[7; 16 << 10];
    for seed in 0..3 {
        spread_life(&mut spread_machine(seed), async |spread| {
            spread.members.iter().for_each(|fs| fs.set_quota(Some(QUOTA_BYTES)));
            let (top, mut files) = (spread.at(ROOT), Vec::new());
            for name in ["a", "b", "c", "d"] {
                let directory = top.directory(ROOT, name, 0o755).await?;
                files.push(spread.at(directory).file(directory, "file", 0o644).await?);
            }
            let fill = async |&file: &u64| loop {
                let (part, end) = (spread.at(file), spread.at(file).getattr(file).await.unwrap().size_bytes);
                if let Err(error) = part.put(file, end, PIECE).await {
                    return assert_eq!(error, Error::Quota);
                }
            };
            join_all(files.iter().map(&fill)).await;
            assert!(top.statfs().await?.used_bytes <= QUOTA_BYTES);
            // What one part frees, another can have, to the last piece.
            spread.at(files[0]).set(files[0], size(0)).await?;
            fill(&files[1]).await;
            let usage = spread.at(files[2]).statfs().await?;
            assert_eq!((usage.total_bytes, usage.used_bytes + usage.free_bytes), (QUOTA_BYTES, QUOTA_BYTES));
            assert!(usage.free_bytes < PIECE.len() as u64);
            spread.members.iter().for_each(|fs| fs.set_quota(None));
            spread.at(files[0]).put(files[0], 0, PIECE).await?;
            spread.require_sound().await
        });
    }
}

#[test]
fn the_checker_finds_a_junction_without_its_directory_and_the_reverse() {
    spread_life(&mut spread_machine(1), async |spread| {
        spread.at(ROOT).directory(ROOT, "d", 0o755).await?;
        let [top, first, second, ..] = &spread.members[..] else { unreachable!() };
        assert!(top.check_part(1, second).await[0].contains("is missing"));
        assert!(top.check_part(2, first).await[0].contains("has no name"));
        Ok(())
    });
}

#[test]
fn a_top_that_is_behind_its_parts_names_their_directories_and_makes_new_ones() {
    let mut machine = Machine::new(SimWorld::new(1), Setup { shares: 2 + PARTS, ..Setup::plain() });
    let old = spread_life(&mut machine, async |spread| {
        let mut old = Vec::new();
        for name in 0..2 * PARTS {
            let directory = spread.at(ROOT).directory(ROOT, &name.to_string(), 0o755).await?;
            old.push((directory, spread.at(directory).file(directory, "file", 0o644).await?));
        }
        Ok(old)
    });
    // The spare shard is the top as it was before all that.
    let (old, earlier) = (old.unwrap(), 1 + PARTS as usize);
    life_with_top(&mut machine, earlier, async |spread| {
        let top = spread.at(ROOT);
        let taken = format!("recovered-{}", old[0].0);
        top.file(ROOT, &taken, 0o644).await?;
        let new = top.directory(ROOT, "new", 0o755).await?;
        assert!(old.iter().all(|&(directory, _)| directory != new));
        spread.at(new).file(new, "file", 0o644).await?;
        spread.at(new).unlink(new, "file").await?;
        top.rmdir(&top.caller, None, ROOT, b"new").await?;
        top.unlink(ROOT, &taken).await?;
        top.move_name((ROOT, &format!("{taken}_")), (ROOT, &taken)).await?;
        assert_eq!(spread.settled().await?, old.iter().map(|(it, _)| format!("recovered-{it}")).collect());
        for &(directory, file) in &old {
            assert_eq!(spread.at(directory).lookup(&top.caller, directory, b"file").await?.attributes.inode, file);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_part_that_is_down_gets_no_directory_until_it_is_back() {
    spread_life(&mut spread_machine(1), async |spread| {
        for (down, count) in [(0, PARTS), (TOP + 3, PARTS - 1), (0, PARTS)] {
            spread.down.store(down, Relaxed);
            let (top, mut parts) = (spread.at(ROOT), BTreeSet::new());
            for _ in 0..PARTS {
                parts.insert(member_of(top.directory(ROOT, "d", 0o755).await?));
                top.rmdir(&top.caller, None, ROOT, b"d").await?;
            }
            assert_eq!(parts.len() as u64, count);
        }
        spread.require_sound().await
    });
}
