//! A full pool, and a full file system under it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use weft_bench::nfs::{Client, Error, Status};

use crate::files::{MIB, Sample, load, noise, store};
use crate::rig::{Rig, SERVE, files_in, run, wait_until};

const SIZE_BYTES: u64 = 128 << 20;
const FILE_BYTES: usize = 2 * MIB;

/// The larger of length and allocation, for each file.
fn taken_bytes(directory: &Path) -> u64 {
    let files = files_in(directory).into_iter().filter_map(|file| fs::metadata(file).ok());
    // By inode, since a file may be renamed meanwhile.
    let by_inode: BTreeMap<_, _> = files.map(|file| (file.ino(), file.len().max(file.blocks() * 512))).collect();
    by_inode.values().sum()
}

/// Gives how many files it could store whole.
async fn fill(client: &Client, prefix: &str, file_bytes: usize) -> u64 {
    let mut count = 0;
    loop {
        match store(client, &format!("{prefix}-{count}"), &noise(count, file_bytes)).await {
            Err(Error::Status(Status::NoSpc)) => return count,
            stored => drop(stored.unwrap()),
        }
        count += 1;
    }
}

fn free_bytes(rig: &Rig) -> u64 {
    rig.json("share show default")["free_bytes"].as_u64().unwrap()
}

#[test]
fn a_full_pool_refuses_writes_restarts_deletes_and_gets_its_space_back() {
    let rig = Rig::new();
    let node = rig.serve(&format!("--disk data,size={SIZE_BYTES}"));
    let (data, (watching, ended)) = (rig.data.clone(), mpsc::channel::<()>());
    let watcher = thread::spawn(move || {
        let ticks = std::iter::repeat_with(|| ended.recv_timeout(Duration::from_millis(5)));
        ticks.take_while(|tick| *tick == Err(RecvTimeoutError::Timeout)).map(|_| taken_bytes(&data)).max().unwrap()
    });
    let empty_bytes = free_bytes(&rig);
    let count = run(async {
        let client = rig.mount("default").await;
        let count = fill(&client, "large", FILE_BYTES).await;
        fill(&client, "small", 3000).await;
        count
    });
    assert!(count * FILE_BYTES as u64 > SIZE_BYTES / 2, "only {count} files fit");
    rig.says("status", "full");
    drop(node);
    rig.succeeds("check");

    let node = rig.serve("");
    run(async {
        let (client, last) = (rig.mount("default").await, count - 1);
        let file = client.lookup(&client.root(), format!("large-{last}")).await.unwrap();
        assert!(load(&client, &file).await.unwrap() == noise(last, FILE_BYTES));
        for listed in client.list(&client.root()).await.unwrap() {
            client.remove(&client.root(), listed.entry.name).await.unwrap();
        }
        wait_until("the space is back", || free_bytes(&rig) > empty_bytes / 10 * 9);
        let again = fill(&client, "again", FILE_BYTES).await;
        assert!(again > count / 10 * 8, "{count} files fitted at first, but now {again}");
    });
    rig.succeeds("share delete default --yes");
    rig.succeeds("share create default");
    wait_until("the share's space is back", || free_bytes(&rig) > empty_bytes / 10 * 9);
    node.stop();
    drop(watching);
    let most_bytes = watcher.join().unwrap();
    assert!(most_bytes <= SIZE_BYTES, "the directory took {most_bytes} bytes");
}

#[test]
fn with_unequal_disks_status_names_the_one_that_is_full() {
    let (rig, small) = (Rig::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    let _node = rig.serve(&format!("--disk large,size=2G --disk {:?},size={SIZE_BYTES}", small.path()));
    run(async { fill(&rig.mount("default").await, "file", FILE_BYTES).await });
    rig.says("status", &format!("disk {:?} has little room", small.path()));
    let target = format!("nfs://127.0.0.1:{}/default", rig.port("nfs"));
    rig.fails(&format!("bench mixed-8k {target} --size 200M"), &["No space left on device"]);
}

#[test]
fn on_a_file_system_that_others_have_filled_it_reads_and_deletes_a_share() {
    let mut rig = Rig::new();
    let setup = "mkdir small; mount -t tmpfs -o size=200m none small";
    let Some(node) = rig.serve_apart("-m", setup, &format!("{SERVE} --data small/data --memory 192MiB")) else {
        return;
    };
    let small = PathBuf::from(format!("/proc/{}/cwd/small", node.0.id()));
    rig.data = small.join("data");
    rig.succeeds("share create doomed");
    run(async {
        let client = rig.mount("default").await;
        let sample = Sample::store(&client, 1).await;
        store(&rig.mount("doomed").await, "file", &noise(1, 60 * MIB)).await.unwrap();
        let filled = io::copy(&mut io::repeat(1), &mut File::create(small.join("filler")).unwrap());
        assert_eq!(filled.unwrap_err().kind(), io::ErrorKind::StorageFull);

        // A write that comes before the node has noticed fails its shard, which must then be reopened.
        let surprised = store(&client, "surprise", &noise(2, 40 * MIB)).await;
        assert!(matches!(surprised, Err(Error::Status(Status::NoSpc))), "{surprised:?}");
        wait_until("it is served, and full", || rig.json("share show default")["free_bytes"] == 0);
        assert!(matches!(store(&client, "more", &noise(2, 8 * MIB)).await, Err(Error::Status(Status::NoSpc))));
        sample.verify(&client).await;
        rig.succeeds("share set default --quota 1G");
        rig.succeeds("share delete doomed --yes");
        wait_until("there is room", || free_bytes(&rig) > 10 * MIB as u64);
        Sample::store(&client, 2).await.verify(&client).await;
    });
}
