use bytes::Bytes;
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use weft_volume::{Ending, Error, REQUEST_BYTES_MAX, Run, VOLUME_BYTES_MAX, merge};

use crate::rig::{POOL_BYTES, Rig, run};
use crate::{client, read, with_volume};

fn noise(random: &mut StdRng, bytes: usize) -> Bytes {
    let mut data = vec![0; bytes];
    random.fill(&mut data[..]);
    data.into()
}

#[test]
fn random_changes_of_any_alignment_agree_with_an_array_and_fresh_data_is_no_hole() {
    const SIZE: usize = 6 << 20;
    with_volume(SIZE as u64, async |disk| {
        let (mut random, mut model) = (StdRng::seed_from_u64(1), vec![0u8; SIZE]);
        for _ in 0..200 {
            let (grain, most) = [(1, 9000), (512, 64), (4096, 700)][random.random_range(0..3)];
            let bytes = grain * random.random_range(0..most);
            let offset = grain * random.random_range(0..=(SIZE - bytes) / grain);
            let (range, data) = (offset..offset + bytes, noise(&mut random, bytes.max(512)));
            match random.random_range(0..4) {
                0 => disk.zero(offset as u64, bytes as u64).await.map(|()| model[range].fill(0)),
                1 => {
                    model[range].iter_mut().zip(data[..512].iter().cycle()).for_each(|(byte, new)| *byte = *new);
                    disk.repeat(offset as u64, bytes as u64, data[..512].try_into().unwrap()).await
                }
                _ => {
                    model[range].copy_from_slice(&data[..bytes]);
                    disk.write(offset as u64, data.slice(..bytes)).await
                }
            }
            .unwrap();
            let near = offset.saturating_sub(5000)..SIZE.min(offset + bytes + 5000);
            assert!(read(&disk, near.start as u64, near.len() as u32).await == model[near.clone()]);
            let mut position = near.start;
            for Run { bytes, is_hole } in disk.map(near.start as u64, near.len() as u64).await.unwrap() {
                assert!(!is_hole || model[position..][..bytes as usize].iter().all(|&byte| byte == 0));
                position += bytes as usize;
            }
            assert_eq!(position, near.end);
        }
        assert!(read(&disk, 0, SIZE as u32).await == model);
    });
}

#[test]
fn the_largest_volume_is_mapped_and_discarded_at_once() {
    with_volume(VOLUME_BYTES_MAX, async |disk| {
        let last = VOLUME_BYTES_MAX - 4096;
        disk.write(last, vec![7; 4096].into()).await.unwrap();
        let runs = [Run { bytes: last, is_hole: true }, Run { bytes: 4096, is_hole: false }];
        assert_eq!(disk.map(0, VOLUME_BYTES_MAX).await.unwrap(), runs);
        disk.zero(0, VOLUME_BYTES_MAX).await.unwrap();
        assert_eq!(disk.map(0, VOLUME_BYTES_MAX).await.unwrap(), [Run { bytes: VOLUME_BYTES_MAX, is_hole: true }]);
    });
}

#[test]
fn a_range_past_the_end_or_the_limit_is_refused_and_changes_nothing() {
    const SIZE: u64 = 64 << 20;
    with_volume(SIZE, async |disk| {
        for (offset, bytes) in [(SIZE - 512, 1024), (SIZE + 1, 0), (u64::MAX - 511, 1024), (SIZE - (2 << 20), 3 << 20)]
        {
            assert_eq!(disk.write(offset, vec![1; bytes].into()).await, Err(Error::OutOfRange));
            assert_eq!(disk.read(offset, bytes as u32).await, Err(Error::OutOfRange));
            assert_eq!(disk.zero(offset, bytes as u64).await, Err(Error::OutOfRange));
            assert_eq!(disk.map(offset, bytes as u64).await, Err(Error::OutOfRange));
            assert_eq!(disk.repeat(offset, bytes as u64, &[1; 512]).await, Err(Error::OutOfRange));
        }
        assert_eq!(disk.compare_and_write(SIZE, vec![0; 1024].into()).await, Err(Error::OutOfRange));
        assert_eq!(disk.read(0, REQUEST_BYTES_MAX + 1).await, Err(Error::TooLarge));
        assert_eq!(disk.map(0, SIZE).await.unwrap(), [Run { bytes: SIZE, is_hole: true }]);
    });
}

#[test]
fn comparing_writers_lose_no_increment_and_a_mismatch_names_its_byte() {
    with_volume(1 << 20, async |disk| {
        let add = async |_| {
            for _ in 0..10 {
                loop {
                    let before = read(&disk, 512, 512).await;
                    let after = [&[before[0] + 1], &before[1..]].concat();
                    match disk.compare_and_write(512, [before, after].concat().into()).await {
                        Ok(()) => break,
                        Err(error) => assert_eq!(error, Error::Miscompare { offset: 0 }),
                    }
                }
            }
        };
        join_all((0..8).map(add)).await;
        assert_eq!(read(&disk, 512, 1).await, [80]);
        assert_eq!(disk.compare_and_write(0, vec![0; 2048].into()).await, Err(Error::Miscompare { offset: 512 }));
    });
}

#[test]
fn what_a_shrink_cut_off_does_not_come_back_after_a_crash_and_growth() {
    let rig = Rig::start();
    let disk = rig.volumes.attach(rig.open("disk", 8192), client()).unwrap();
    let writer = disk.clone();
    run(&rig.core, async move || writer.write(0, vec![5; 8192].into()).await).unwrap();
    rig.change("disk", |it| it.size_bytes = 512);
    assert_eq!(rig.open("disk", 8192).volume().unwrap().size_bytes(), 512);
    rig.change("disk", |it| it.size_bytes = 8192);
    assert_eq!(run(&rig.core, async move || read(&disk, 0, 8192).await), [vec![5; 512], vec![0; 7680]].concat());
}

#[test]
fn a_full_pool_refuses_writes_until_a_discard_gives_space_back() {
    with_volume(2 * POOL_BYTES, async |disk| {
        let (data, mut offset) = (noise(&mut StdRng::seed_from_u64(2), 1 << 20), 0);
        let error = loop {
            match disk.write(offset, data.clone()).await {
                Ok(()) => offset += 1 << 20,
                Err(error) => break error,
            }
        };
        assert_eq!(error, Error::NoSpace);
        assert!(read(&disk, 0, 1 << 20).await == data);
        disk.zero(0, offset).await.unwrap();
        for index in 0..32 {
            disk.write(offset + (index << 20), data.clone()).await.unwrap();
        }
    });
}

#[test]
fn a_piece_that_may_yet_land_outweighs_every_other_failure() {
    let ended = Err(Error::Ended(Ending::Overtaken));
    assert_eq!(merge([Ok(()), Err(Error::NoSpace), ended.clone(), Err(Error::OutOfRange)]), ended);
    assert_eq!(merge([Ok(()), Err(Error::NoSpace), Err(Error::OutOfRange)]), Err(Error::NoSpace));
}

#[test]
fn work_in_pieces_lets_other_tasks_run_between_them() {
    with_volume(4 << 20, async |disk| {
        let count = std::cell::Cell::new(0);
        let piece = |_, _| async {
            count.update(|count| count + 1);
            Ok::<_, Error>(())
        };
        let mut work = std::pin::pin!(disk.in_pieces(0, 4 << 20, 1, piece));
        assert!(futures_util::FutureExt::now_or_never(&mut work).is_none() && count.get() == 1);
        assert_eq!((work.await, count.get()), (Ok(()), 4));
    });
}
