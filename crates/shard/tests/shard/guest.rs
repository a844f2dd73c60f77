//! Pointers that are followed without the shard, at once or long after they were given.

use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::StdRng;
use weft_shard::{Answer, Copies, Engine, Error, Intent, Key, Pointers, Shard};

use crate::damage::damage;
use crate::{DATA, noise, run, temporary, write};

const MIB: usize = 1 << 20;

fn key(offset: usize) -> Key {
    Key::new(DATA, 0, offset as u64)
}

async fn point(shard: &Shard, offset: usize, bytes: usize) -> Option<Pointers> {
    shard.read(|view| view.point(key(offset), bytes as u32)).await.unwrap()
}

async fn store(shard: &Arc<Shard>, offset: usize, data: &[u8]) -> Pointers {
    write(shard, key(offset), data).await;
    shard.flush().await.unwrap();
    point(shard, offset, data.len()).await.unwrap()
}

async fn fetch(engine: &Engine, pointers: &Pointers) -> Option<Vec<u8>> {
    Some(engine.fetch(pointers).await?.concat())
}

#[test]
fn any_range_of_plain_packed_and_missing_data_is_right_cold_and_cached() {
    let random = &mut StdRng::seed_from_u64(0);
    let mut data =
        [noise(random, MIB + 9), vec![0; 100_000], b"weft ".repeat(100_000), noise(random, 300_000)].concat();
    run(temporary().path(), async |engine, shard| {
        store(&shard, 0, &data).await;
        for offset in [5, 70_001, MIB - 100, MIB + 200_000, MIB + 200_500] {
            data[offset..][..300].copy_from_slice(&noise(random, 300));
            store(&shard, offset, &data[offset..][..300]).await;
        }
        for (offset, bytes) in (0..2).flat_map(|_| (0..30).map(|step| (step * 33_333, 1 + step * 30_011))) {
            let found = fetch(engine, &point(&shard, offset, bytes).await.unwrap()).await;
            assert!(found.unwrap() == data[offset..][..bytes], "{bytes} bytes at {offset}");
        }
    });
}

#[test]
fn only_the_owner_reads_what_is_not_durable_or_is_scattered() {
    let data = noise(&mut StdRng::seed_from_u64(0), MIB);
    run(temporary().path(), async |_, shard| {
        let prepared = shard.prepare(key(0), data.clone().into());
        shard.change(Intent::Add { bytes: MIB as u64 }, Answer::AtOnce, |txn| txn.write(&prepared)).await.unwrap();
        assert!(point(&shard, 0, MIB).await.is_none());
        shard.flush().await.unwrap();
        assert!(point(&shard, 0, MIB).await.is_some());
        for block in 0..16 {
            store(&shard, block * 8192, &data[..4096]).await;
            store(&shard, MIB, &data[..40_000]).await;
        }
        assert!(point(&shard, 0, MIB).await.is_none());
    });
}

#[test]
fn old_pointers_give_what_was_there_or_nothing_while_the_space_is_used_again() {
    let random = &mut StdRng::seed_from_u64(0);
    run(temporary().path(), async |engine, shard| {
        let mut given = Vec::new();
        // Several times what the disk holds, beside data that the cleaner must move.
        for round in 0..200 {
            let data = noise(random, MIB / 4);
            given.push((store(&shard, if round % 8 == 0 { round * MIB } else { 0 }, &data).await, data));
        }
        let mut gone = 0;
        for (pointers, data) in &given {
            match fetch(engine, pointers).await {
                Some(found) => assert!(found == *data),
                None => gone += 1,
            }
        }
        assert!((1..given.len()).contains(&gone), "{gone} are gone");
    });
}

#[test]
fn a_shard_with_a_deleted_ones_id_shares_no_bytes_with_it() {
    let random = &mut StdRng::seed_from_u64(0);
    let (old, new) = (noise(random, MIB), noise(random, MIB));
    run(temporary().path(), async |engine, shard| {
        let (cached, unread) = (store(&shard, 0, &old).await, store(&shard, MIB, &old).await);
        assert!(fetch(engine, &cached).await.unwrap() == old);
        engine.delete(shard.id()).await.unwrap();
        let shard = engine.create(shard.id(), Copies::Auto).await.unwrap();
        assert!(fetch(engine, &store(&shard, 0, &new).await).await.unwrap() == new);
        store(&shard, MIB, &old).await;
        assert!(fetch(engine, &unread).await.is_none());
    });
}

#[test]
fn a_wrong_copy_is_neither_given_nor_cached() {
    let (directory, data) = (temporary(), noise(&mut StdRng::seed_from_u64(0), MIB));
    run(directory.path(), async |engine, shard| {
        let pointers = store(&shard, 0, &data).await;
        damage(directory.path(), &data[9000..][..32]);
        assert!(fetch(engine, &pointers).await.is_none() && fetch(engine, &pointers).await.is_none());
        assert!(fetch(engine, &point(&shard, 0, 8192).await.unwrap()).await.unwrap() == data[..8192]);
    });
}

#[test]
fn a_sequential_reader_that_misses_is_read_ahead_for() {
    const STEP: usize = 64 << 10;
    let (directory, data) = (temporary(), noise(&mut StdRng::seed_from_u64(0), MIB));
    run(directory.path(), async |engine, shard| {
        let (whole, mut ahead) = (store(&shard, 0, &data).await, 0..0);
        for offset in (0..MIB / 2).step_by(STEP) {
            ahead = engine.foresee(shard.id(), key(offset), STEP as u32);
            if !ahead.is_empty() {
                break;
            }
            fetch(engine, &point(&shard, offset, STEP).await.unwrap()).await.unwrap();
        }
        assert_eq!(ahead, 0..MIB as u64);
        let pointers = shard.read(|view| Ok::<_, Error>(view.point_ahead(key(0), ahead.end))).await.unwrap();
        pointers.into_iter().for_each(|pointers| engine.prefetch(pointers));
        fetch(engine, &point(&shard, MIB / 2, STEP).await.unwrap()).await.unwrap();
        // Only the cache has a right copy from here on.
        damage(directory.path(), &data[MIB - 99..][..32]);
        assert!(fetch(engine, &whole).await.unwrap() == data);
    });
}

#[test]
fn what_a_long_read_brings_in_stays_until_it_is_read_and_is_kept_on_the_second_pass() {
    const BYTES: usize = MIB / 4;
    let (directory, random) = (temporary(), &mut StdRng::seed_from_u64(0));
    run(directory.path(), async |engine, shard| {
        fetch(engine, &store(&shard, 0, &noise(random, BYTES)).await).await.unwrap();
        engine.foresee(shard.id(), key(BYTES), BYTES as u32);
        for (offset, passes, is_kept) in [(MIB, 1, true), (20 * MIB, 1, false), (21 * MIB, 2, true)] {
            let data = noise(random, BYTES);
            let whole = store(&shard, offset, &data).await;
            for pass in 1..=passes {
                engine.prefetch(point(&shard, offset, BYTES).await.unwrap());
                fetch(engine, &point(&shard, offset, BYTES / 2).await.unwrap()).await.unwrap();
                if pass == passes {
                    damage(directory.path(), &data[BYTES - 99..][..32]);
                }
                let rest = point(&shard, offset + BYTES / 2, BYTES / 2).await.unwrap();
                assert!(fetch(engine, &rest).await.unwrap() == data[BYTES / 2..]);
            }
            assert_eq!(fetch(engine, &whole).await.is_some(), is_kept, "at {offset}");
        }
    });
}
