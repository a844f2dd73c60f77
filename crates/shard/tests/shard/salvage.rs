//! Opening a shard after its coordinator was rebuilt from disks that hold more, or less, than they should.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::StdRng;
use weft_coordinator::Embedded;
use weft_disk::{Directory, IoMode};
use weft_fabric::{Class, DiskConfig, Keys, Rebuild, Stock};
use weft_runtime::RealWorld;
use weft_shard::{Error, Key, Shard};

use crate::damage::{damage, holding};
use crate::{DATA, ITEMS, change, noise, read, run, settle, temporary, write};

/// Goes to a data extent.
const LARGE_BYTES: usize = 256 << 10;

fn rebuild(directory: &Path) {
    Embedded::remove(directory).unwrap();
    weft_runtime::block_on(async {
        let disk = Arc::new(Directory::open(directory, IoMode::Ring).unwrap());
        let stock = Stock::take(vec![DiskConfig { disk, class: Class::Fast, size_bytes: None }]).await.unwrap();
        let (world, coordinator) = (&RealWorld::default(), &Embedded::open(directory).unwrap());
        let (node, describe) = (stock.lone_node().unwrap(), |_: &_| Keys::new());
        let rebuild = Rebuild { world, coordinator, node, is_forced: false, private: &[], describe };
        assert!(rebuild.add(&stock).await.unwrap().is_finished);
    })
    .unwrap();
}

async fn put(shard: &Arc<Shard>, index: u64, item: &str) {
    change(shard, 0, |transaction| transaction.put(Key::new(ITEMS, 0, index), item.as_bytes())).await;
    shard.flush().await.unwrap();
}

async fn get(shard: &Shard, index: u64) -> Option<String> {
    let item = shard.read(|view| view.get(Key::new(ITEMS, 0, index)).map(|item| item.map(|item| item.to_vec())));
    item.await.unwrap().map(|item| String::from_utf8(item).unwrap())
}

/// The newest replica that holds `text`, to be put back as a disk that was away would.
fn keep(directory: &Path, text: &str) -> (PathBuf, Vec<u8>) {
    let (path, bytes, _) = holding(directory, text.as_bytes());
    (path, bytes)
}

#[test]
fn a_record_that_a_later_epoch_numbered_again_is_not_replayed() {
    let directory = temporary();
    run(directory.path(), async |_, shard| {
        put(&shard, 0, "the first").await;
        put(&shard, 1, "the ghost").await;
    });
    let (path, stale) = keep(directory.path(), "the ghost");
    damage(directory.path(), b"the ghost");
    run(directory.path(), async |_, shard| put(&shard, 2, "the second").await);
    fs::write(path, stale).unwrap();
    rebuild(directory.path());
    run(directory.path(), async |_, shard| {
        let items = [get(&shard, 0).await, get(&shard, 1).await, get(&shard, 2).await];
        assert_eq!(items, [Some("the first".into()), None, Some("the second".into())]);
    });
}

#[test]
fn a_record_whose_data_a_later_epoch_dropped_is_not_replayed() {
    let (directory, key) = (temporary(), Key::new(DATA, 0, 0));
    run(directory.path(), async |_, shard| {
        write(&shard, key, b"acknowledged").await;
        shard.flush().await.unwrap();
        let prepared = shard.prepare(key, noise(&mut StdRng::seed_from_u64(0), LARGE_BYTES).into());
        change(&shard, LARGE_BYTES, |it| it.write(&prepared).and(it.put(Key::new(ITEMS, 0, 0), b"the ghost"))).await;
        shard.flush().await.unwrap();
    });
    let (path, stale) = keep(directory.path(), "the ghost");
    damage(directory.path(), b"the ghost");
    run(directory.path(), async |_, shard| settle(&shard).await);
    fs::write(path, stale).unwrap();
    rebuild(directory.path());
    run(directory.path(), async |_, shard| assert_eq!(read(&shard, key, 12).await.unwrap(), b"acknowledged"));
}

#[test]
fn a_manifest_without_its_pages_gives_way_to_an_older_one_and_the_journal() {
    let (directory, items) = (temporary(), ["the first", "the second", "the third"]);
    for (index, item) in (0..).zip(items) {
        run(directory.path(), async |engine, shard| {
            put(&shard, index, item).await;
            if index == 0 {
                settle(&shard).await;
            }
            engine.stop().await;
        });
    }
    fs::remove_file(keep(directory.path(), "the second").0).unwrap();
    rebuild(directory.path());
    run(directory.path(), async |_, shard| {
        for (index, item) in (0..).zip(items) {
            assert_eq!(get(&shard, index).await.unwrap(), item);
        }
        assert!(shard.check().await.problems.is_empty());
    });
}

#[test]
fn lost_data_is_an_error_and_no_reason_to_go_back_to_an_older_manifest() {
    let (directory, key, data) = (temporary(), Key::new(DATA, 0, 0), noise(&mut StdRng::seed_from_u64(0), LARGE_BYTES));
    run(directory.path(), async |engine, shard| {
        put(&shard, 0, "the older").await;
        settle(&shard).await;
        engine.stop().await;
    });
    let (path, stale) = keep(directory.path(), "the older");
    run(directory.path(), async |engine, shard| {
        write(&shard, key, &data).await;
        put(&shard, 0, "the newer").await;
        engine.close(shard.id()).await;
    });
    run(directory.path(), async |_, shard| settle(&shard).await);
    fs::write(path, stale).unwrap();
    fs::remove_file(holding(directory.path(), &data[..32]).0).unwrap();
    rebuild(directory.path());
    run(directory.path(), async |_, shard| {
        assert_eq!(get(&shard, 0).await.unwrap(), "the newer");
        assert!(matches!(read(&shard, key, LARGE_BYTES).await, Err(Error::Damaged(_))));
    });
}

#[test]
fn no_epoch_is_used_twice_though_nothing_was_written_in_it() {
    let (directory, mut last) = (temporary(), 0);
    run(directory.path(), async |_, shard| put(&shard, 0, "the only").await);
    for _ in 0..3 {
        run(directory.path(), async |engine, shard| {
            assert!(shard.epoch() > std::mem::replace(&mut last, shard.epoch()));
            engine.stop().await;
        });
        rebuild(directory.path());
    }
}
