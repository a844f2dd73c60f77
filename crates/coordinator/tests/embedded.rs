//! The embedded coordinator on real files. A copy of the files of an open one is what `kill -9` leaves.

mod conformance;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;
use weft_coordinator::{Coordinator, Embedded, Entry, Error, Transaction};

use self::conformance::put;

const FILES: [&str; 2] = ["coordinator-0000000000000007-1.redb", "coordinator-0000000000000007-2.redb"];
const PAGE_BYTES: usize = 4096;
/// The part of redb's first page that it uses.
const HEADER_BYTES: usize = 320;

fn run<T>(future: impl Future<Output = T>) -> T {
    weft_runtime::block_on(future).unwrap()
}

/// In memory, since some tests flush thousands of times.
fn directory() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

fn fill(coordinator: &Embedded, keys: usize) -> Vec<Entry> {
    let keys: Vec<_> =
        (0..keys as u64).map(|key| format!("extent/{:016x}", key.wrapping_mul(u64::MAX / 1021))).collect();
    let transactions = keys.chunks(100).map(|keys| {
        keys.iter().fold(Transaction::default(), |transaction, key| transaction.put(key, key.repeat(2).into()))
    });
    run(async {
        join_all(transactions.map(|transaction| coordinator.commit(transaction))).await;
        coordinator.commit(put("last", "commit")).await.unwrap();
        coordinator.list("").await.unwrap()
    })
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn contents(directory: &Path) -> [Vec<u8>; 2] {
    [0, 1].map(|index| fs::read(&files(directory)[index]).unwrap())
}

fn restore(contents: &[Vec<u8>; 2]) -> TempDir {
    let directory = directory();
    for (name, bytes) in FILES.iter().zip(contents) {
        fs::write(directory.path().join(name), bytes).unwrap();
    }
    directory
}

fn entries(opened: Result<Embedded, Error>) -> Result<Vec<Entry>, Error> {
    run(opened?.list(""))
}

#[test]
fn it_conforms_and_keeps_its_keys_when_closed() {
    let directory = directory();
    let coordinator = Embedded::open(directory.path()).unwrap();
    assert_eq!(run(coordinator.revision()).unwrap(), 0);
    run(conformance::conforms(&coordinator));
    let snapshot = run(coordinator.snapshot()).unwrap();
    let mut watch = coordinator.watch(snapshot.revision);
    drop(coordinator);
    assert!(matches!(run(watch.next()), Some(Err(Error::Unavailable(_)))));
    let coordinator = Embedded::open(directory.path()).unwrap();
    assert!(run(coordinator.list("")).unwrap() == snapshot.entries);
    assert!(matches!(run(coordinator.watch(snapshot.revision - 1).next()), Some(Err(Error::Compacted))));
    let revision = run(coordinator.commit(put("a", ""))).unwrap();
    assert_eq!(run(coordinator.watch(snapshot.revision).next()).unwrap().unwrap().revision, revision);
}

#[test]
fn a_watcher_that_falls_far_behind_is_told_so() {
    let directory = directory();
    let coordinator = Embedded::open(directory.path()).unwrap();
    let (mut prompt, mut idle) = (coordinator.watch(0), coordinator.watch(0));
    for _ in 0..5 {
        let revision = run(coordinator.commit(Transaction::default().put("large", vec![0; 1 << 20]))).unwrap();
        assert_eq!(run(prompt.next()).unwrap().unwrap().revision, revision);
    }
    assert!(matches!(run(idle.next()), Some(Err(Error::Compacted))));
}

#[test]
fn a_watcher_cannot_miss_a_commit_that_turns_up_after_a_failure() {
    let (directory, aside) = (directory(), directory());
    let coordinator = Embedded::open(directory.path()).unwrap();
    let known = run(coordinator.commit(put("known", ""))).unwrap();
    let mut watch = coordinator.watch(known);
    // The open files take the commit, but can no longer be found.
    fs::rename(&directory, &aside).unwrap();
    assert!(run(coordinator.commit(put("unknown", ""))).is_err());
    assert!(run(watch.next()).unwrap().is_err());
    fs::rename(&aside, &directory).unwrap();
    assert_eq!(run(coordinator.commit(put("next", ""))).unwrap(), known + 2);
    assert!(matches!(run(coordinator.watch(known).next()), Some(Err(Error::Compacted))));
    assert_eq!(run(coordinator.snapshot()).unwrap().entries.len(), 3);
}

#[test]
fn of_racing_commits_one_wins_even_if_nobody_waits_for_it() {
    let directory = directory();
    let coordinator = Embedded::open(directory.path()).unwrap();
    let claim = |value: &str| coordinator.commit(put("owner", value).expect("owner", None));
    drop(claim("first"));
    let outcomes = run(join_all((0..200).map(|_| claim("later"))));
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Conflict))));
    assert_eq!(run(coordinator.get("owner")).unwrap().unwrap().value, b"first");
}

#[test]
fn a_flipped_bit_in_one_file_loses_nothing_and_in_both_is_never_wrong() {
    let directory = directory();
    let coordinator = Embedded::open(directory.path()).unwrap();
    let expected = fill(&coordinator, 150);
    let killed = contents(directory.path());
    drop(coordinator);
    let (mut random, mut refusals) = (StdRng::seed_from_u64(1), 0);
    for sound in [killed, contents(directory.path())] {
        let bytes = sound[0].len().min(sound[1].len());
        let page_starts =
            (1..bytes / PAGE_BYTES).flat_map(|page| (0..64).step_by(3).map(move |bit| page * PAGE_BYTES * 8 + bit));
        let anywhere: Vec<_> = (0..300).map(|_| random.random_range(0..bytes * 8)).collect();
        for bit in (0..HEADER_BYTES * 8).chain(page_starts).chain(anywhere) {
            let mut damaged = sound.clone();
            let file = random.random_range(0..2);
            damaged[file][bit / 8] ^= 1 << (bit % 8);
            assert_eq!(entries(Embedded::open(restore(&damaged).path())).unwrap(), expected, "bit {bit}");
            if bit >= HEADER_BYTES * 8 {
                damaged[1 - file][bit / 8] ^= 1 << (bit % 8);
                match entries(Embedded::open(restore(&damaged).path())) {
                    Ok(found) => assert_eq!(found, expected, "bit {bit}"),
                    Err(error) => {
                        assert!(matches!(error, Error::Damaged(_)), "{error}");
                        refusals += 1;
                    }
                }
            }
        }
    }
    assert!(refusals > 50);
}

#[test]
fn a_lost_empty_or_stale_file_is_rebuilt_and_can_then_stand_alone() {
    let directory = directory();
    let coordinator = Embedded::open(directory.path()).unwrap();
    let stale = contents(directory.path());
    let expected = fill(&coordinator, 300);
    for (bad, good) in [(0, 1), (1, 0)] {
        for replacement in [None, Some(&Vec::new()), Some(&stale[bad])] {
            let copy = restore(&contents(directory.path()));
            let path = copy.path().join(FILES[bad]);
            replacement.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
            assert_eq!(entries(Embedded::open(copy.path())).unwrap(), expected);
            fs::remove_file(copy.path().join(FILES[good])).unwrap();
            assert_eq!(entries(Embedded::open(copy.path())).unwrap(), expected);
        }
    }
}

#[test]
fn rot_while_it_runs_is_repaired_from_the_other_file() {
    let directory = directory();
    let coordinator = Embedded::open(directory.path()).unwrap();
    // More than the cache holds.
    let mut expected = fill(&coordinator, 40_000);
    for path in files(directory.path()) {
        let file = File::options().write(true).open(path).unwrap();
        for offset in (0..file.metadata().unwrap().len()).step_by(PAGE_BYTES).skip(1) {
            file.write_all_at(b"rot", offset + 2).unwrap();
        }
        for entry in expected.iter_mut().step_by(500) {
            entry.revision =
                run(coordinator.commit(Transaction::default().put(&entry.key, entry.value.clone()))).unwrap();
        }
        assert!(run(coordinator.list("")).unwrap() == expected);
        assert!(run(coordinator.condition()).warnings.is_empty());
    }
}

#[test]
fn a_file_moves_to_another_device_and_either_device_can_go_while_it_runs() {
    for lost in 0..2 {
        let places = [tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), directory()];
        let [data, disk] = [0, 1].map(|index| places[index].path().to_owned());
        let coordinator = Embedded::open(&data).unwrap();
        run(coordinator.spread(vec![data.clone(), disk.clone()])).unwrap();
        assert_eq!([files(&data).len(), files(&disk).len(), run(coordinator.condition()).devices], [1, 1, 2]);
        fs::remove_dir_all(&places[lost]).unwrap();
        let (expected, condition) = (fill(&coordinator, 10), run(coordinator.condition()));
        assert_eq!((condition.devices, condition.warnings.len()), (1, 1));
        drop(coordinator);
        assert_eq!(entries(Embedded::find(&data, vec![disk], false)).unwrap(), expected);
    }
}

#[test]
fn another_pools_file_is_neither_adopted_nor_touched_even_if_ours_are_damaged() {
    let (ours, theirs, new) = (directory(), directory(), directory());
    let expected = fill(&Embedded::open(ours.path()).unwrap(), 1);
    fill(&Embedded::open(theirs.path()).unwrap(), 500);
    let (before, disks) = (contents(theirs.path()), vec![ours.path().to_owned(), theirs.path().to_owned()]);
    let coordinator = Embedded::find(ours.path(), disks.clone(), false).unwrap();
    run(coordinator.spread(disks.clone())).unwrap();
    assert!(entries(Embedded::open(ours.path())).unwrap_err().to_string().contains("another process"));
    assert_eq!(entries(Ok(coordinator)).unwrap(), expected);
    files(ours.path()).iter().for_each(|path| fs::write(path, "rot").unwrap());
    assert!(matches!(Embedded::find(ours.path(), disks.clone(), false), Err(Error::Damaged(_))));
    assert!(entries(Embedded::find(new.path(), disks, false)).unwrap_err().to_string().contains("several pools"));
    assert!(contents(theirs.path()) == before && files(new.path()).is_empty());
}

#[test]
fn reading_only_reports_a_bad_file_and_changes_nothing() {
    let directory = directory();
    assert!(Embedded::find(directory.path(), vec![], true).is_err() && !Embedded::exists(directory.path()));
    let coordinator = Embedded::open(directory.path()).unwrap();
    let expected = fill(&coordinator, 10);
    let mut damaged = contents(directory.path());
    damaged[0][0] ^= 1;
    let copy = restore(&damaged);
    let reader = Embedded::find(copy.path(), vec![], true).unwrap();
    assert!(run(reader.condition()).warnings[0].contains(FILES[0]));
    assert!(run(reader.commit(put("a", "b"))).is_err());
    assert_eq!(entries(Ok(reader)).unwrap(), expected);
    assert!(contents(copy.path()) == damaged);
}

#[test]
fn a_file_of_a_newer_release_is_refused_and_kept() {
    let directory = directory();
    fill(&Embedded::open(directory.path()).unwrap(), 1);
    let database = redb::Database::open(&files(directory.path())[1]).unwrap();
    let write = database.begin_write().unwrap();
    write.open_table(redb::TableDefinition::<(), &[u8]>::new("header")).unwrap().insert((), &[2, 0][..]).unwrap();
    write.commit().unwrap();
    drop(database);
    for _ in 0..2 {
        assert!(entries(Embedded::open(directory.path())).unwrap_err().to_string().contains("newer release"));
    }
}

#[test]
fn the_files_are_small_and_have_room_to_double() {
    let directory = directory();
    let coordinator = Embedded::open(directory.path()).unwrap();
    fill(&coordinator, 2000);
    for path in files(directory.path()) {
        let file = fs::metadata(path).unwrap();
        assert!((2 * file.len()..3 << 20).contains(&(file.blocks() * 512)), "{file:?}");
    }
}

#[test]
#[ignore = "a measurement: run it with --ignored --nocapture"]
fn half_a_million_keys_open_within_a_second_of_a_crash() {
    let directory = directory();
    let coordinator = Embedded::open(directory.path()).unwrap();
    fill(&coordinator, 500_000);
    let killed = contents(directory.path());
    let copy = restore(&killed);
    let started = Instant::now();
    let reopened = Embedded::open(copy.path()).unwrap();
    let opened = started.elapsed();
    assert_eq!(run(reopened.list("extent/")).unwrap().len(), 500_000);
    println!("{} MiB a file, open after {opened:?}, listed after {:?}", killed[0].len() >> 20, started.elapsed());
    assert!(opened.as_secs() < 1);
}
