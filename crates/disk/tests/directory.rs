//! The real disk, through io_uring and through the thread pool.

use std::io::{ErrorKind, Write};

use bytes::{BufMut, Bytes};
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use weft_disk::{Buffer, Directory, Disk, Flush, IoMode, SECTOR_BYTES, is_aligned};

const SECTOR: u64 = SECTOR_BYTES as u64;

fn sectors(fill: u8, count: usize) -> Bytes {
    let mut buffer = Buffer::with_capacity(count * SECTOR_BYTES);
    buffer.put_bytes(fill, count * SECTOR_BYTES);
    buffer.freeze()
}

fn in_both_modes(test: impl AsyncFn(&Directory)) {
    for mode in [IoMode::Ring, IoMode::Threads] {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let disk = Directory::open(directory.path(), mode).unwrap();
        if disk.mode() != mode {
            assert!(std::env::var_os("CI").is_none(), "CI must be able to use io_uring and direct I/O");
            // The test harness would swallow `eprintln!`.
            let _ = writeln!(std::io::stderr(), "left out: io_uring, which is unavailable here");
        }
        weft_runtime::block_on(test(&disk)).unwrap();
    }
}

#[test]
fn what_is_written_reads_back_between_zeros() {
    in_both_modes(async |disk| {
        let file = disk.create("file", 600 * SECTOR).await.unwrap();
        file.write(SECTOR, vec![sectors(1, 1), sectors(2, 512)], Flush::Now).await.unwrap();
        let read = disk.open("file").await.unwrap().read(0, 515 * SECTOR_BYTES).await.unwrap();
        assert!(is_aligned(&read));
        assert!(read == [sectors(0, 1), sectors(1, 1), sectors(2, 512), sectors(0, 1)].concat());
    });
}

#[test]
fn a_read_is_short_at_the_end_of_the_file() {
    in_both_modes(async |disk| {
        let file = disk.create("file", 8 * SECTOR).await.unwrap();
        file.truncate(3 * SECTOR).await.unwrap();
        assert_eq!(file.read(SECTOR, 4 * SECTOR_BYTES).await.unwrap().len(), 2 * SECTOR_BYTES);
        assert_eq!(file.read(5 * SECTOR, SECTOR_BYTES).await.unwrap().len(), 0);
    });
}

#[test]
fn more_operations_than_the_queue_holds_all_finish() {
    in_both_modes(async |disk| {
        let file = disk.create("file", 2000 * SECTOR).await.unwrap();
        let write = |index: u64| file.write(index * SECTOR, vec![sectors(index as u8, 1)], Flush::Later);
        try_join_all((0..2000).map(write)).await.unwrap();
        let reads = try_join_all((0..2000).map(|index| file.read(index * SECTOR, SECTOR_BYTES))).await.unwrap();
        assert!(reads.iter().enumerate().all(|(index, read)| *read == sectors(index as u8, 1)));
    });
}

#[test]
fn abandoned_reads_do_not_disturb_later_ones() {
    in_both_modes(async |disk| {
        let file = disk.create("file", 512 * SECTOR).await.unwrap();
        file.write(0, vec![sectors(1, 256), sectors(2, 256)], Flush::Now).await.unwrap();
        for _ in 0..50 {
            let _ = file.read(0, 256 * SECTOR_BYTES).now_or_never();
            assert!(file.read(256 * SECTOR, 256 * SECTOR_BYTES).await.unwrap() == sectors(2, 256));
        }
    });
}

#[test]
fn files_are_listed_renamed_and_removed() {
    in_both_modes(async |disk| {
        disk.create("one", SECTOR).await.unwrap();
        disk.create("two", SECTOR).await.unwrap();
        disk.rename("one", "three").await.unwrap();
        disk.remove("two").await.unwrap();
        disk.flush().await.unwrap();
        assert_eq!(disk.list().await.unwrap(), ["three"]);
        assert_eq!(disk.open("one").await.err().unwrap().kind(), ErrorKind::NotFound);
    });
}

#[test]
fn a_directory_in_use_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let _first = Directory::open(directory.path(), IoMode::Ring).unwrap();
    assert_eq!(Directory::open(directory.path(), IoMode::Ring).err().unwrap().kind(), ErrorKind::WouldBlock);
}
