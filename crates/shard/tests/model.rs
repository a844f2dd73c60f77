//! A shard on a real disk against a `BTreeMap`, with pages so small that its trees grow high.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use weft_coordinator::Embedded;
use weft_disk::{Directory, IoMode};
use weft_fabric::{Access, Class, DiskConfig, Fabric};
use weft_runtime::RealWorld;
use weft_shard::{Answer, Config, Copies, Engine, Error, Intent, Key, Prepared, Shard, ShardId, Transaction};

const ITEMS: u8 = 1;
const DATA: u8 = 2;
const OBJECTS: u64 = 3;
const ITEMS_PER_OBJECT: u64 = 5000;
const OBJECT_BYTES: usize = 3 << 20;

/// Runs `work`, and stops as a crash would.
fn run(directory: &Path, work: impl AsyncFnOnce(&Engine, Arc<Shard>)) {
    let config = Config { page_bytes: 256, overlay_bytes: 64 << 10, runs_max: 4, ..Config::for_memory(8 << 20) };
    weft_runtime::block_on(async {
        let (world, coordinator) = (Arc::new(RealWorld::default()), Arc::new(Embedded::open(directory).unwrap()));
        let disk = Arc::new(Directory::open(directory, IoMode::Ring).unwrap());
        let disks = vec![DiskConfig { disk, class: Class::Fast, size_bytes: Some(24 << 20) }];
        let fabric = Fabric::open(world.clone(), coordinator, disks, Access::ReadWrite).await.unwrap();
        let engine = Engine::start(world, fabric, config);
        work(&engine, engine.create(ShardId(1), Copies::Auto).await.unwrap()).await;
    })
    .unwrap();
}

fn temporary() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

async fn change(shard: &Arc<Shard>, bytes: usize, change: impl FnMut(&mut Transaction<'_>) -> Result<(), Error>) {
    shard.change(Intent::Add { bytes: bytes as u64 }, Answer::AtOnce, change).await.unwrap();
}

async fn write(shard: &Arc<Shard>, key: Key, bytes: &[u8]) {
    let prepared = Prepared::new(key, bytes.to_vec().into());
    change(shard, bytes.len(), |transaction| transaction.write(&prepared)).await;
}

async fn read(shard: &Arc<Shard>, key: Key, bytes: usize) -> Result<Vec<u8>, Error> {
    let located = shard.read(|view| view.locate(key, bytes as u32)).await?;
    Ok(shard.fetch(located).await?.concat())
}

fn noise(random: &mut StdRng, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    random.fill_bytes(&mut noise);
    noise
}

/// Of any order of magnitude up to `most`.
fn size(random: &mut StdRng, most: usize) -> usize {
    let bound = most >> random.random_range(0..=most.ilog2());
    random.random_range(1..=bound)
}

/// Stretches of zeros, of noise and of text.
fn content(random: &mut StdRng, bytes: usize) -> Vec<u8> {
    let mut content = Vec::new();
    while content.len() < bytes {
        let length = size(random, bytes);
        match random.random_range(0..3) {
            0 => content.resize(content.len() + length, 0),
            1 => content.extend(noise(random, length)),
            _ => content.extend(noise(random, 23).iter().cycle().take(length)),
        }
    }
    content.truncate(bytes);
    content
}

struct Model {
    random: StdRng,
    items: BTreeMap<Key, Vec<u8>>,
    data: Vec<Vec<u8>>,
}

impl Model {
    async fn step(&mut self, shard: &Arc<Shard>) {
        let random = &mut self.random;
        let (object, index) = (random.random_range(0..OBJECTS), random.random_range(0..ITEMS_PER_OBJECT));
        let (count, bytes) = (size(random, 400) as u64, size(random, 3 << 19));
        let offset = random.random_range(0..=OBJECT_BYTES - bytes) & !(if random.random() { 4095 } else { 0 });
        let items = Key::new(ITEMS, object, index)..Key::new(ITEMS, object, index + count);
        let (at, data) = (Key::new(DATA, object, offset as u64), &mut self.data[object as usize][offset..][..bytes]);
        match random.random_range(0..100) {
            0..50 => {
                let length = size(random, 600);
                let item = noise(random, length);
                change(shard, length, |transaction| transaction.put(items.start, &item)).await;
                self.items.insert(items.start, item);
            }
            50..54 => {
                change(shard, 0, |transaction| {
                    transaction.erase(items.start, count);
                    transaction.erase(at, bytes as u64);
                    Ok(())
                })
                .await;
                self.items.retain(|key, _| !items.contains(key));
                data.fill(0);
            }
            54..80 => {
                data.copy_from_slice(&content(random, bytes));
                write(shard, at, data).await;
            }
            80..90 => assert!(read(shard, at, bytes).await.unwrap() == data, "{bytes} bytes at {at:?}"),
            _ => self.compare_items(shard, items.start, count).await,
        }
    }

    async fn compare_items(&self, shard: &Shard, from: Key, count: u64) {
        let stored = shard.read(|view| {
            let mut stored = Vec::new();
            view.scan(from, count, |key, item| {
                stored.push((key, item.to_vec()));
                ControlFlow::Continue(())
            })?;
            Ok::<_, Error>((stored, view.get(from)?))
        });
        let (stored, first) = stored.await.unwrap();
        let expected = self.items.range(from..Key::new(ITEMS, from.object(), from.offset() + count));
        assert!(stored.iter().map(|(key, item)| (key, item)).eq(expected), "{count} items from {from:?}");
        assert_eq!(first.as_deref(), self.items.get(&from).map(Vec::as_slice));
    }

    async fn compare(&self, shard: &Arc<Shard>) {
        for (object, data) in (0..).zip(&self.data) {
            self.compare_items(shard, Key::new(ITEMS, object, 0), ITEMS_PER_OBJECT).await;
            assert!(read(shard, Key::new(DATA, object, 0), OBJECT_BYTES).await.unwrap() == *data, "object {object}");
        }
        let report = shard.check().await;
        assert!(report.problems.is_empty() && report.warnings.is_empty(), "{report:?}");
    }
}

#[test]
fn a_shard_behaves_like_a_map_through_crashes_and_cleaning() {
    for seed in 0..2 {
        let (directory, mut cleanings, mut height) = (temporary(), 0, 0);
        let data = vec![vec![0; OBJECT_BYTES]; OBJECTS as usize];
        let mut model = Model { random: StdRng::seed_from_u64(seed), items: BTreeMap::new(), data };
        for _ in 0..4 {
            run(directory.path(), async |engine, shard| {
                model.compare(&shard).await;
                for _ in 0..2500 {
                    model.step(&shard).await;
                }
                shard.flush().await.unwrap();
                cleanings += engine.statistics().cleanings.ended;
                height = height.max(engine.statistics().tree_height_max);
            });
        }
        run(directory.path(), async |engine, shard| {
            model.compare(&shard).await;
            change(&shard, 0, |transaction| {
                (0..OBJECTS).for_each(|object| {
                    [ITEMS, DATA].into_iter().for_each(|space| transaction.erase(Key::new(space, object, 0), u64::MAX))
                });
                Ok(())
            })
            .await;
            shard.flush().await.unwrap();
            shard.settle().await.unwrap();
            assert_eq!(engine.space().used_bytes, 0);
        });
        assert!(cleanings > 0 && height >= 4, "{cleanings} cleanings, height {height}");
    }
}

#[test]
fn only_what_shrinks_is_compressed_and_zeros_take_no_space() {
    let random = &mut StdRng::seed_from_u64(0);
    let half_zeros: Vec<u8> = (0..2048).flat_map(|_| [noise(random, 256), vec![0; 256]].concat()).collect();
    let cases = [
        (noise(random, 1 << 20), 100..102),
        (half_zeros, 50..58),
        (b"weft ".repeat(1 << 18)[..1 << 20].to_vec(), 0..2),
        (vec![0; 1 << 20], 0..1),
    ];
    for (data, percent) in cases {
        run(temporary().path(), async |engine, shard| {
            write(&shard, Key::new(DATA, 0, 0), &data).await;
            shard.flush().await.unwrap();
            shard.settle().await.unwrap();
            let used_percent = (engine.space().used_bytes * 100) >> 20;
            assert!(percent.contains(&used_percent), "{used_percent}% is not in {percent:?}");
        });
    }
}

/// Flips a bit in the one place in an extent that holds `needle`.
fn damage(directory: &Path, needle: &[u8]) {
    let mut places = 0;
    for path in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let mut bytes = std::fs::read(&path).unwrap();
        if path.extension().is_some_and(|extension| extension == "extent")
            && let Some(at) = bytes.windows(needle.len()).rposition(|window| window == needle)
        {
            bytes[at] ^= 1;
            std::fs::write(path, bytes).unwrap();
            places += 1;
        }
    }
    assert!(places > 0);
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
        shard.flush().await.unwrap();
        shard.settle().await.unwrap();
        engine.stop().await;
    });
    damage(directory.path(), &item(150));
    run(directory.path(), async |_, shard| {
        let get = async |index| shard.read(|view| view.get(key(index))).await;
        change(&shard, 0, |transaction| transaction.put(key(150), b"new")).await;
        shard.flush().await.unwrap();
        shard.settle().await.unwrap();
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
