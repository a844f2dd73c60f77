//! What is lost when the only copy of something is bad.

use std::path::{Path, PathBuf};

use rand::SeedableRng;
use rand::rngs::StdRng;
use weft_shard::{Error, Key};

use crate::{DATA, ITEMS, change, noise, read, run, settle, temporary, write};

/// The newest extent that holds `needle`, its bytes, and the last place where it does.
pub fn holding(directory: &Path, needle: &[u8]) -> (PathBuf, Vec<u8>, usize) {
    let mut paths: Vec<_> = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "extent"));
    paths.sort();
    let search = |path: PathBuf| {
        let bytes = std::fs::read(&path).unwrap();
        let at = bytes.windows(needle.len()).rposition(|window| window == needle)?;
        Some((path, bytes, at))
    };
    paths.into_iter().rev().find_map(search).expect("an extent holds it")
}

fn alter(directory: &Path, needle: &[u8], alter: fn(&mut Vec<u8>, usize)) {
    let (path, mut bytes, at) = holding(directory, needle);
    alter(&mut bytes, at);
    std::fs::write(path, bytes).unwrap();
}

pub fn damage(directory: &Path, needle: &[u8]) {
    alter(directory, needle, |bytes, at| bytes[at] ^= 1);
}

#[test]
fn damaged_data_costs_only_its_block() {
    let (directory, data) = (temporary(), noise(&mut StdRng::seed_from_u64(0), 1 << 20));
    let block = |index: u64| Key::new(DATA, 0, index * 4096);
    run(directory.path(), async |engine, shard| {
        write(&shard, block(0), &data).await;
        engine.stop().await;
    });
    damage(directory.path(), &data[7 * 4096..][..32]);
    run(directory.path(), async |_, shard| {
        assert!(matches!(read(&shard, block(0), 1 << 20).await, Err(Error::Damaged(_))));
        assert!(read(&shard, block(0), 7 * 4096).await.unwrap() == data[..7 * 4096]);
        assert!(read(&shard, block(8), 248 * 4096).await.unwrap() == data[8 * 4096..]);
        assert_eq!(shard.check().await.problems.len(), 1);
        write(&shard, block(7), &data[7 * 4096..][..4096]).await;
        assert!(read(&shard, block(0), 1 << 20).await.unwrap() == data);
    });
}

#[test]
fn a_damaged_index_page_costs_only_its_keys_and_merges_go_on() {
    let (directory, key) = (temporary(), |index| Key::new(ITEMS, 0, index));
    let item = |index: u64| format!("the item with number {index:04}").into_bytes();
    run(directory.path(), async |engine, shard| {
        change(&shard, 0, |transaction| (0..300).try_for_each(|index| transaction.put(key(index), &item(index)))).await;
        settle(&shard).await;
        engine.stop().await;
    });
    damage(directory.path(), &item(150));
    run(directory.path(), async |_, shard| {
        let get = async |index| shard.read(|view| view.get(key(index))).await;
        change(&shard, 0, |transaction| transaction.put(key(150), b"new")).await;
        settle(&shard).await;
        let mut lost = 0;
        for index in 0..300 {
            match get(index).await {
                Ok(found) => assert_eq!(found.unwrap()[..], if index == 150 { b"new".to_vec() } else { item(index) }),
                Err(Error::Damaged(_)) => lost += 1,
                Err(other) => panic!("{other}"),
            }
        }
        assert!((1..12).contains(&lost) && get(150).await.is_ok(), "{lost} items are lost");
    });
}

#[test]
fn data_that_a_present_disk_does_not_give_is_an_error_and_no_reason_to_wait() {
    let (directory, data, key) = (temporary(), noise(&mut StdRng::seed_from_u64(0), 1 << 20), Key::new(DATA, 0, 0));
    run(directory.path(), async |engine, shard| {
        write(&shard, key, &data).await;
        engine.stop().await;
    });
    alter(directory.path(), &data[8192..][..32], Vec::truncate);
    run(directory.path(), async |_, shard| {
        assert!(matches!(read(&shard, key, 1 << 20).await, Err(Error::Damaged(_))));
        assert!(read(&shard, key, 8192).await.unwrap() == data[..8192]);
    });
}

#[test]
fn a_damaged_run_is_made_again_from_the_journal() {
    let (directory, data) = (temporary(), noise(&mut StdRng::seed_from_u64(0), 1 << 20));
    let (key, item) = (Key::new(ITEMS, 0, 0), b"the only item of the run");
    run(directory.path(), async |engine, shard| {
        write(&shard, Key::new(DATA, 0, 0), &data).await;
        settle(&shard).await;
        change(&shard, 0, |transaction| transaction.put(key, item)).await;
        engine.stop().await;
    });
    damage(directory.path(), item);
    for _ in 0..2 {
        run(directory.path(), async |_, shard| {
            settle(&shard).await;
            assert_eq!(shard.read(|view| view.get(key)).await.unwrap().unwrap()[..], *item);
            assert!(read(&shard, Key::new(DATA, 0, 0), 1 << 20).await.unwrap() == data);
            assert_eq!(shard.check().await.problems, [""; 0]);
        });
    }
}
