//! What data takes, and when a write is refused.

use std::time::Duration;

use futures_util::future::join_all;
use rand::SeedableRng;
use rand::rngs::StdRng;
use weft_shard::Key;

use crate::{DATA, noise, run, run_on, settle, temporary, write};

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
            settle(&shard).await;
            let used_percent = (engine.space().used_bytes * 100) >> 20;
            assert!(percent.contains(&used_percent), "{used_percent}% is not in {percent:?}");
        });
    }
}

#[test]
fn many_overwrites_at_once_all_fit_a_nearly_full_pool() {
    let block = noise(&mut StdRng::seed_from_u64(0), 256 << 10);
    run(temporary().path(), async |_, shard| {
        let blocks = shard.space().total_bytes / block.len() as u64 - 5;
        let write_block = |index| write(&shard, Key::new(DATA, 0, index * block.len() as u64), &block);
        for index in 0..blocks {
            write_block(index).await;
        }
        settle(&shard).await;
        join_all((0..2 * blocks).map(|index| write_block(index % blocks))).await;
    });
}

#[test]
fn an_idle_shard_that_loses_one_of_two_disks_uses_no_more_than_before() {
    let (first, second) = (temporary(), tempfile::tempdir_in("/dev/shm").unwrap());
    let block = noise(&mut StdRng::seed_from_u64(0), 1 << 20);
    run_on(&[first.path(), second.path()], async |engine, shard| {
        for index in 0..9 {
            write(&shard, Key::new(DATA, index, 0), &block).await;
        }
        settle(&shard).await;
        let (before, mirrored) = (shard.space(), engine.space());
        std::fs::remove_file(second.path().join("label")).unwrap();
        for _ in 0..3000 {
            if engine.space().total_bytes < mirrored.total_bytes && shard.space() == before {
                return write(&shard, Key::new(DATA, 9, 0), &block).await;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("{before:?} became {:?}", shard.space());
    });
}

#[test]
fn compression_resumes_after_data_that_only_looked_compressible() {
    let random = &mut StdRng::seed_from_u64(0);
    run(temporary().path(), async |engine, shard| {
        for index in 0..64 {
            let skewed = Vec::from_iter(noise(random, 4096).iter().map(|byte| byte / 2));
            write(&shard, Key::new(DATA, 0, index * 4096), &skewed).await;
        }
        for index in 0..512 {
            write(&shard, Key::new(DATA, 1, index * 4096), &[7; 4096]).await;
        }
        settle(&shard).await;
        assert!((64 * 4096..128 * 4096).contains(&engine.space().used_bytes), "{:?}", engine.space());
    });
}
