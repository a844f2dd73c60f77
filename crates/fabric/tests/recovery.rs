//! What the next owner finds after files were torn, damaged or taken away, on real disks.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use weft_coordinator::Embedded;
use weft_disk::{Directory, IoMode};
use weft_fabric::{
    Access, Address, Class, Copies, DiskConfig, Error, Fabric, Health, Owner, ShardId, Step, Stream, StreamKind,
};
use weft_runtime::RealWorld;

const SHARD: ShardId = ShardId(1);
/// Each append of these tests takes two sectors, after the replica's label.
const APPEND_BYTES: u64 = 8192;

/// A coordinator and two disks on different devices.
struct Node {
    data: TempDir,
    disks: [TempDir; 2],
}

impl Node {
    fn new() -> Self {
        let local = || tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { data: local(), disks: [local(), tempfile::tempdir_in("/dev/shm").unwrap()] }
    }

    /// Starts on the first `disks`, runs `work`, and stops as a crash would.
    fn run<T>(&self, disks: usize, work: impl AsyncFnOnce(Arc<Fabric>, Arc<Owner>) -> T) -> Result<T, Error> {
        let config = |directory: &TempDir| {
            let disk = Arc::new(Directory::open(directory.path(), IoMode::Ring).unwrap());
            DiskConfig { disk, class: Class::Fast, size_bytes: Some(32 << 20) }
        };
        weft_runtime::block_on(async {
            let (world, coordinator) = (Arc::new(RealWorld::default()), Arc::new(Embedded::open(self.data.path())?));
            let disks = self.disks[..disks].iter().map(config).collect();
            let fabric = Fabric::open(world, coordinator, disks, weft_fabric::Options::new(Access::ReadWrite)).await?;
            fabric.create_shard(SHARD).await?;
            let owner = fabric.own(SHARD, Copies::Auto).await?;
            Ok(work(fabric, owner).await)
        })
        .unwrap()
    }

    /// Leaves an open journal extent with the appends 0, 1 and 2, and gives their payloads' addresses.
    fn write(&self, disks: usize) -> Vec<Address> {
        let write = async |_, owner| {
            let (stream, mut addresses) = (Stream::new(owner, StreamKind::Journal), Vec::new());
            for number in 0..3 {
                addresses.push(stream.append(&[number], &[vec![number; 4096].into()]).await.unwrap().address);
            }
            addresses
        };
        self.run(disks, write).unwrap()
    }

    /// The appends that the next owner finds, with `None` for a gap.
    fn recover(&self, disks: usize) -> Result<Vec<Option<u8>>, Error> {
        self.run(disks, async |_, owner| {
            let (mut walk, mut found) =
                (owner.extent(owner.extents()[0].sequence).unwrap().walk(0).unwrap(), Vec::new());
            while let Some(step) = walk.next().await {
                found.push(if let Step::Append(append) = step { Some(append.summary[0]) } else { None });
            }
            found
        })
    }

    fn replica(&self, disk: usize) -> PathBuf {
        let mut paths = fs::read_dir(self.disks[disk].path()).unwrap().map(|entry| entry.unwrap().path());
        paths.find(|path| path.extension().is_some_and(|extension| extension == "extent")).unwrap()
    }

    /// Damages a byte of an append: below 33 its header or summary, from 4096 its payload.
    fn damage(&self, disk: usize, append: u64, byte: u64) {
        flip(&self.replica(disk), 4096 + append * APPEND_BYTES + byte);
    }
}

async fn wait_until_it_survives(fabric: &Fabric, failures: usize) {
    wait_until(fabric, |health| health.failures_survived == failures).await;
}

async fn wait_until(fabric: &Fabric, holds: impl Fn(Health) -> bool) {
    for _ in 0..3000 {
        if holds(fabric.health().await) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("no repair: {:?}", fabric.health().await);
}

fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
}

#[test]
fn a_torn_last_append_is_cut_off() {
    for byte in [10, 32, 5000] {
        let node = Node::new();
        node.write(1);
        node.damage(0, 2, byte);
        assert_eq!(node.recover(1).unwrap(), [Some(0), Some(1)]);
    }
}

#[test]
fn rot_in_an_acknowledged_append_does_not_shorten_the_log() {
    let node = Node::new();
    node.write(1);
    node.damage(0, 0, 5000);
    node.damage(0, 1, 10);
    assert_eq!(node.recover(1).unwrap(), [Some(0), None, Some(2)]);
}

#[test]
fn an_append_that_one_replica_has_is_given_to_the_other() {
    let node = Node::new();
    node.write(2);
    node.damage(0, 2, 10);
    assert_eq!(node.recover(2).unwrap(), [Some(0), Some(1), Some(2)]);
    assert_eq!(node.recover(1).unwrap(), [Some(0), Some(1), Some(2)]);
}

#[test]
fn a_missing_or_cut_file_is_not_taken_for_an_empty_log() {
    let node = Node::new();
    node.write(1);
    let (path, whole) = (node.replica(0), fs::read(node.replica(0)).unwrap());
    for remains in [&whole[..4096 + APPEND_BYTES as usize], &vec![0; whole.len()]] {
        fs::write(&path, remains).unwrap();
        assert!(matches!(node.recover(1), Err(Error::Unavailable(_))));
    }
    fs::remove_file(&path).unwrap();
    assert!(matches!(node.recover(1), Err(Error::Unavailable(_))));
    fs::write(&path, whole).unwrap();
    assert_eq!(node.recover(1).unwrap(), [Some(0), Some(1), Some(2)]);
}

#[test]
fn a_bad_copy_is_read_from_the_other_and_mended() {
    for disk in [0, 1] {
        let node = Node::new();
        let address = node.write(2)[1];
        node.damage(disk, 1, 5000);
        let read = async |_, owner: Arc<Owner>| {
            let extent = owner.extent(address.extent).unwrap();
            let first_is_right = extent.read_unverified(address.offset, 4096).await.unwrap() == [1; 4096][..];
            assert!(extent.read(address.offset, 4096, |bytes| bytes == [1; 4096]).await.unwrap() == [1; 4096][..]);
            let copies = extent.read_every_copy(address.offset, 4096).await;
            assert!(first_is_right || copies.into_iter().all(|(_, copy)| copy.unwrap() == [1; 4096][..]));
            assert!(matches!(extent.read(address.offset, 4096, |_| false).await, Err(Error::Damaged(_))));
        };
        node.run(2, read).unwrap();
    }
}

#[test]
fn old_extents_get_a_second_copy_when_a_second_disk_joins() {
    let mut node = Node::new();
    node.write(1);
    let wait = async |fabric: Arc<Fabric>, _owner| {
        assert_eq!((fabric.health().await.degraded_extents, fabric.health().await.failures_survived), (1, 0));
        wait_until_it_survives(&fabric, 1).await;
    };
    node.run(2, wait).unwrap();
    node.disks.swap(0, 1);
    assert_eq!(node.recover(1).unwrap(), [Some(0), Some(1), Some(2)]);
}

#[test]
fn an_earlier_owner_can_change_nothing() {
    let fenced = async |fabric: Arc<Fabric>, old: Arc<Owner>| {
        let stream = Stream::new(old.clone(), StreamKind::Journal);
        stream.append(b"before", &[]).await.unwrap();
        assert!(fabric.own(SHARD, Copies::Auto).await.unwrap().epoch() > old.epoch());
        assert!(matches!(stream.append(b"after", &[]).await, Err(Error::Fenced)));
        assert!(matches!(old.set_checkpoint(vec![1]).await, Err(Error::Fenced)));
    };
    Node::new().run(1, fenced).unwrap();
}

#[test]
fn an_empty_older_or_foreign_coordinator_is_refused() {
    let refusal = |node: &Node| node.recover(1).unwrap_err().to_string();
    let (mut node, mut other, backup) = (Node::new(), Node::new(), tempfile::tempdir().unwrap());
    node.write(1);
    for entry in fs::read_dir(node.data.path()).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), backup.path().join(entry.file_name())).unwrap();
    }
    node.run(1, async |fabric, _| fabric.close().await).unwrap();
    node.data = backup;
    assert!(refusal(&node).contains("not a backup"));
    node.data = tempfile::tempdir().unwrap();
    assert!(refusal(&node).contains("the coordinator is empty"));
    other.write(1);
    std::mem::swap(&mut node.data, &mut other.data);
    assert!(refusal(&node).contains("belongs to another pool"));
}

#[test]
fn a_flipped_bit_in_a_label_costs_nothing() {
    let node = Node::new();
    node.write(1);
    flip(&node.disks[0].path().join("label"), 9);
    flip(&node.replica(0), 9);
    assert_eq!(node.recover(1).unwrap(), [Some(0), Some(1), Some(2)]);
}

#[test]
fn a_disk_that_is_away_keeps_the_copy_that_has_rotted_on_the_other() {
    let node = Node::new();
    node.write(2);
    node.damage(0, 1, 10);
    assert!(matches!(node.recover(1), Err(Error::Unavailable(_))));
    assert_eq!(node.recover(2).unwrap(), [Some(0), Some(1), Some(2)]);
}

#[test]
fn going_down_to_one_copy_keeps_what_either_had_intact() {
    let node = Node::new();
    node.write(2);
    node.damage(0, 0, 10);
    node.damage(1, 1, 10);
    let lower = async |fabric: Arc<Fabric>, owner: Arc<Owner>| {
        owner.set_copies(Copies::Exactly(1)).await.unwrap();
        wait_until_it_survives(&fabric, 0).await;
    };
    node.run(2, lower).unwrap();
    assert_eq!(node.recover(2).unwrap(), [Some(0), Some(1), Some(2)]);
}

#[test]
fn no_replica_of_a_damaged_extent_is_given_up() {
    let node = Node::new();
    node.write(2);
    node.damage(0, 1, 5000);
    node.damage(1, 1, 6000);
    let lower = async |fabric: Arc<Fabric>, owner: Arc<Owner>| {
        owner.set_copies(Copies::Exactly(1)).await.unwrap();
        wait_until(&fabric, |health| health.damaged_extents == 1).await;
        assert_eq!(fabric.health().await.failures_survived, 1);
    };
    node.run(2, lower).unwrap();
}

#[test]
fn rot_that_a_scrub_found_is_mended_when_the_other_disk_returns() {
    let node = Node::new();
    node.write(2);
    node.recover(2).unwrap();
    node.damage(0, 1, 10);
    let scrub = async |fabric: Arc<Fabric>, _| {
        fabric.start_scrubbing().await.unwrap();
        wait_until(&fabric, |health| health.damaged_extents == 1).await;
    };
    node.run(1, scrub).unwrap();
    node.run(2, async |fabric, _| wait_until(&fabric, |health| health.damaged_extents == 0).await).unwrap();
    assert_eq!(node.recover(1).unwrap(), [Some(0), Some(1), Some(2)]);
}
