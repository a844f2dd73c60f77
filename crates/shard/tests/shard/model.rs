//! Random changes, compared with a `BTreeMap`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use weft_shard::{Error, Key, Shard};

use crate::{DATA, ITEMS, change, noise, read, run, settle, temporary, write};

const OBJECTS: u64 = 3;
const ITEMS_PER_OBJECT: u64 = 5000;
const OBJECT_BYTES: usize = 3 << 20;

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
            settle(&shard).await;
            assert_eq!(engine.space().used_bytes, 0);
        });
        assert!(cleanings > 0 && height >= 4, "{cleanings} cleanings, height {height}");
    }
}
