//! Disks that rot, vanish and move. Two devices are the test's directory and /dev/shm.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;
use weft_bench::nfs::{Error, Status};

use crate::files::{MIB, Sample, load, noise, store};
use crate::rig::{Rig, SERVE, coordinator_files, files_in, run, wait_until};

struct Pair {
    rig: Rig,
    disks: [PathBuf; 2],
    sample: Sample,
    shm: TempDir,
}

impl Pair {
    /// A stopped node with two copies of a sample.
    fn new() -> Self {
        let (rig, shm) = (Rig::new(), tempfile::tempdir_in("/dev/shm").unwrap());
        let disks = [rig.path("disk"), shm.path().join("disk")];
        let node = rig.serve(&format!("--disk {:?} --disk '{}, Size = 1 gib'", disks[0], disks[1].display()));
        let sample = run(async { Sample::store(&rig.mount("default").await, 1).await });
        rig.says("status", "the failure of any one disk");
        node.stop();
        Self { rig, disks, sample, shm }
    }

    fn verify_and_write(&self, seed: u64) {
        run(async {
            let client = self.rig.mount("default").await;
            self.sample.verify(&client).await;
            Sample::store(&client, seed).await.verify(&client).await;
        });
    }

    fn state(&self, disk: usize) -> Value {
        let status = self.rig.json("status");
        let is_it = |found: &&Value| Path::new(found["path"].as_str().unwrap()).ends_with(&self.disks[disk]);
        status["disks"].as_array().unwrap().iter().find(is_it).unwrap()["state"].clone()
    }
}

fn flip(path: &Path, offsets: impl IntoIterator<Item = u64>) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    for offset in offsets {
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[byte[0] ^ 1 << (offset % 8)], offset).unwrap();
    }
}

fn flip_throughout(path: &Path, stride: usize) {
    flip(path, (7..fs::metadata(path).unwrap().len()).step_by(stride));
}

#[test]
fn bits_flipped_all_over_one_disk_are_read_from_the_other() {
    for disk in 0..2 {
        let pair = Pair::new();
        files_in(&pair.disks[disk]).iter().for_each(|file| flip_throughout(file, 4099));
        let report = pair.rig.json("check");
        assert!(!report["warnings"].as_array().unwrap().is_empty(), "{report}");
        let _node = pair.rig.serve("");
        pair.verify_and_write(2);
    }
}

#[test]
fn a_disk_that_is_gone_or_wiped_is_reported_and_its_place_is_left_alone() {
    for (disk, is_wiped) in [(0, false), (1, true)] {
        let pair = Pair::new();
        let (rig, path) = (&pair.rig, &pair.disks[disk]);
        fs::remove_dir_all(path).unwrap();
        if is_wiped {
            fs::create_dir(path).unwrap();
        }
        rig.says("check", "is missing");
        let node = rig.serve(&format!("--disk {path:?}"));
        pair.verify_and_write(2);
        assert_eq!([pair.state(disk), pair.state(1 - disk)], ["missing", "healthy"]);
        rig.says("status", "but not the failure of a disk");
        assert!(rig.log().contains("is missing"));
        assert!(if is_wiped { files_in(path).len() <= 1 } else { !path.exists() });
        node.stop();

        // Once a new disk has its copies, the other old one can go too.
        let node = rig.serve(&format!("--disk {:?}", path.with_file_name("replacement")));
        wait_until("all is copied", || rig.json("status")["failures_survived"] == 1);
        wait_until("the lost disk is forgotten", || rig.json("status")["healthy"] == true);
        node.stop();
        fs::remove_dir_all(&pair.disks[1 - disk]).unwrap();
        let _node = rig.serve("");
        pair.verify_and_write(3);
    }
}

#[test]
fn a_disk_that_vanishes_under_a_running_node_takes_out_only_itself() {
    let pair = Pair::new();
    let node = pair.rig.serve("");
    pair.verify_and_write(2);
    fs::rename(&pair.disks[1], pair.shm.path().join("doomed")).unwrap();
    wait_until("it is deleted", || fs::remove_dir_all(pair.shm.path().join("doomed")).is_ok());
    pair.verify_and_write(3);
    wait_until("it is noticed", || pair.state(1) == "failed");
    pair.verify_and_write(4);
    drop(node);
    pair.rig.says("check", "nothing is lost");
}

#[test]
fn with_no_disk_left_it_refuses_to_start_until_told_where_one_has_moved() {
    let pair = Pair::new();
    for disk in &pair.disks {
        fs::rename(disk, disk.with_file_name("moved")).unwrap();
    }
    for line in [SERVE, "check"] {
        pair.rig.fails(line, &["no disk is usable", pair.disks[1].to_str().unwrap(), "--disk"]);
    }
    pair.rig.serve(&format!("--disk moved --disk {:?}", pair.shm.path().join("moved"))).stop();
    let _node = pair.rig.serve("");
    pair.verify_and_write(2);
    assert_eq!(pair.rig.json("status")["healthy"], true);
}

#[test]
fn a_share_without_its_disk_takes_out_only_itself_and_returns_with_it() {
    let rig = Rig::new();
    let node = rig.serve("--disk first");
    let sample = run(async { Sample::store(&rig.mount("default").await, 1).await });
    node.stop();
    fs::rename(rig.path("first"), rig.path("away")).unwrap();

    let node = rig.serve("--disk second");
    rig.says("status", "share default is not served");
    rig.succeeds("share create other");
    run(async { Sample::store(&rig.mount("other").await, 2).await });
    node.stop();
    rig.fails("check", &["is damaged"]);

    fs::rename(rig.path("away"), rig.path("first")).unwrap();
    let _node = rig.serve("");
    run(async { sample.verify(&rig.mount("default").await).await });
}

#[test]
fn with_one_copy_a_flipped_bit_is_an_io_error_for_that_range_alone() {
    let (rig, content) = (Rig::new(), noise(1, 4 * MIB));
    let node = rig.serve("");
    let file = run(async { store(&rig.mount("default").await, "file", &content).await.unwrap() });
    node.stop();
    let mark = &content[2 * MIB + 100..][..32];
    let find = |path: PathBuf| Some((fs::read(&path).unwrap().windows(32).position(|bytes| bytes == mark)?, path));
    let (offset, path) = files_in(&rig.data).into_iter().find_map(find).unwrap();
    flip(&path, [offset as u64]);

    rig.fails("check", &["is damaged"]);
    let _node = rig.serve("");
    run(async {
        let client = rig.mount("default").await;
        assert!(matches!(load(&client, &file).await, Err(Error::Status(Status::Io))));
        for offset in [2 * MIB - 4096, 2 * MIB + 4096] {
            assert!(client.read(&file, offset as u64, 4096).await.unwrap() == content[offset..][..4096]);
        }
    });
    rig.says("status", "found no good copy");
}

#[test]
fn one_damaged_coordinator_file_is_rebuilt_and_two_are_refused() {
    let pair = Pair::new();
    let files = [&pair.rig.data, &pair.disks[1]].map(|directory| coordinator_files(directory)).concat();
    assert_eq!(files.len(), 2);
    let disk = format!("--disk {:?}", pair.disks[1]);
    for (seed, file) in (2..).zip(&files) {
        flip_throughout(file, 97);
        pair.rig.says(&format!("check {disk}"), "a copy of the coordinator is not in use");
        let _node = pair.rig.serve(&disk);
        pair.verify_and_write(seed);
    }
    files.iter().for_each(|file| flip_throughout(file, 97));
    for line in [SERVE, "check"] {
        pair.rig.fails(&format!("{line} {disk}"), &["damaged", files[0].to_str().unwrap()]);
    }
}

#[test]
fn everything_outlives_the_data_directory_that_was_also_a_disk() {
    let (mut rig, shm) = (Rig::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    let (old, survivor) = (rig.data.clone(), format!("--disk {:?}", shm.path()));
    rig.serve("").stop();
    let node = rig.serve(&survivor);
    wait_until("all is copied", || rig.json("status")["failures_survived"] == 1);
    assert_eq!([&old, shm.path()].map(|directory| coordinator_files(directory).len()), [1, 1]);
    let samples = run(async {
        let client = rig.mount("default").await;
        let before = Sample::store(&client, 1).await;
        fs::rename(&old, rig.path("away")).unwrap();
        wait_until("it is noticed", || rig.log().contains(old.to_str().unwrap()));
        [before, Sample::store(&client, 2).await]
    });
    drop(node);

    rig.data = rig.path("new");
    rig.says(&format!("check {survivor}"), "nothing is lost");
    let node = rig.serve(&survivor);
    let verify = |rig: &Rig| {
        run(async {
            for sample in &samples {
                sample.verify(&rig.mount("default").await).await;
            }
        })
    };
    verify(&rig);
    rig.succeeds("share create later");
    node.stop();

    // Should the old directory return, its stale file gives way to the one on the disk that it remembers.
    rig.data = rig.path("away");
    let _node = rig.serve("");
    rig.succeeds("share show later");
    verify(&rig);
}

#[test]
fn three_copies_survive_only_as_much_as_the_coordinator() {
    let mut rig = Rig::new();
    let setup = "for disk in a b c; do mkdir $disk; mount -t tmpfs none $disk; done";
    let line = format!("{SERVE} --data a --disk a --disk b --disk c");
    let Some(node) = rig.serve_apart("-m", setup, &line) else { return };
    let inside = PathBuf::from(format!("/proc/{}/cwd", node.0.id()));
    rig.data = inside.join("a");
    let survived = || rig.json("status")["failures_survived"].clone();
    rig.succeeds("share delete default --yes");
    rig.succeeds("share create safest --copies 3");
    assert_eq!(survived(), 2);

    // A directory in the file's place keeps it from being made again.
    let file = &coordinator_files(&inside.join("c"))[0];
    fs::remove_file(file).and_then(|()| fs::create_dir(file)).unwrap();
    assert_eq!(survived(), 1);
}
