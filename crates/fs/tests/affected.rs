//! Naming the files that damage has hit, on a real disk whose files are altered between two runs.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;
use weft_coordinator::Embedded;
use weft_disk::{Directory, IoMode};
use weft_fabric::{Access, Class, DiskConfig, Fabric};
use weft_fs::{Affected, Caller, CreateMode, Fs, NewAttributes, ROOT, Stability};
use weft_runtime::RealWorld;
use weft_shard::{Config, Copies, Engine, Sequence, ShardId};

struct Store(TempDir);

impl Store {
    fn filled(fill: impl AsyncFnOnce(&Fs)) -> Self {
        let store = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        store.run(async |fs| {
            fill(fs).await;
            fs.shard().settle().await.unwrap();
        });
        store
    }

    fn run<T>(&self, work: impl AsyncFnOnce(&Fs) -> T) -> T {
        let run = async {
            let (world, path) = (Arc::new(RealWorld::default()), self.0.path());
            let disk = Arc::new(Directory::open(path, IoMode::Ring).unwrap());
            let disks = vec![DiskConfig { disk, class: Class::Fast, size_bytes: Some(512 << 20) }];
            let coordinator = Arc::new(Embedded::open(path).unwrap());
            let fabric = Fabric::open(world.clone(), coordinator, disks, weft_fabric::Options::new(Access::ReadWrite))
                .await
                .unwrap();
            let engine = Engine::start(world, fabric, Config::for_memory(64 << 20));
            let outcome = work(&Fs::open(engine.create(ShardId(1), Copies::Auto).await.unwrap()).await.unwrap()).await;
            engine.stop().await;
            outcome
        };
        weft_runtime::block_on(run).unwrap()
    }

    fn replicas(&self) -> impl Iterator<Item = (Sequence, PathBuf)> {
        std::fs::read_dir(self.0.path()).unwrap().filter_map(|entry| {
            let path = entry.unwrap().path();
            let (_shard, sequence) = path.file_stem()?.to_str()?.split_once('-')?;
            Some((Sequence(u64::from_str_radix(sequence, 16).ok()?), path))
        })
    }

    /// Alters `bytes` wherever they are stored, and gives those extents.
    fn damage(&self, bytes: &[u8]) -> BTreeSet<Sequence> {
        let mut extents = BTreeSet::new();
        for (sequence, path) in self.replicas() {
            let (stored, file) =
                (std::fs::read(&path).unwrap(), std::fs::File::options().write(true).open(path).unwrap());
            for (offset, _) in stored.windows(bytes.len()).enumerate().filter(|(_, window)| *window == bytes) {
                file.write_all_at(&[!bytes[0]], offset as u64).unwrap();
                extents.insert(sequence);
            }
        }
        assert!(!extents.is_empty());
        extents
    }
}

fn noise(seed: u64, bytes: usize) -> Bytes {
    let mut noise = vec![0; bytes];
    StdRng::seed_from_u64(seed).fill_bytes(&mut noise);
    noise.into()
}

async fn directory(fs: &Fs, parent: u64, name: &str) -> u64 {
    fs.mkdir(&Caller::new(0, 0), None, parent, name.as_bytes(), &NewAttributes::default()).await.unwrap().inode
}

async fn file(fs: &Fs, directory: u64, name: &str, data: Bytes) -> u64 {
    let (root, attributes) = (Caller::new(0, 0), NewAttributes::default());
    let inode =
        fs.create(&root, None, directory, name.as_bytes(), CreateMode::Guarded, &attributes).await.unwrap().inode;
    fs.write(&root, None, inode, 0, data, Stability::Stable).await.unwrap();
    inode
}

fn affected(paths: &[&str], is_partial: bool) -> Affected {
    Affected { paths: paths.iter().map(|path| path.as_bytes().into()).collect(), is_partial }
}

#[test]
fn only_files_that_cannot_be_read_are_named_each_once_and_up_to_the_limit() {
    let store = Store::filled(async |fs| {
        let (inner, outer) = (directory(fs, ROOT, "inner").await, directory(fs, ROOT, "outer").await);
        let root = Caller::new(0, 0);
        fs.rename(&root, None, (ROOT, b"inner"), (outer, b"moved")).await.unwrap();
        file(fs, ROOT, "small", noise(1, 100)).await;
        file(fs, outer, "sound", noise(2, 100)).await;
        file(fs, inner, "large", noise(3, 3 << 20)).await;
        let scattered = file(fs, outer, "scattered", Bytes::new()).await;
        for piece in 0..3000 {
            fs.write(&root, None, scattered, piece * 100, noise(10 + piece, 16), Stability::Unstable).await.unwrap();
        }
        fs.commit(scattered).await.unwrap();
    });
    let large = noise(3, 3 << 20);
    let hit = [&noise(1, 16), &large[5000..5016], &large[2_500_000..2_500_016], &noise(1500, 16), &noise(3009, 16)];
    let extents: BTreeSet<_> = hit.into_iter().flat_map(|bytes| store.damage(bytes)).collect();
    store.run(async |fs| {
        let all = ["/outer/moved/large", "/outer/scattered", "/small"];
        assert_eq!(fs.affected_files(&extents, 3).await, Ok(affected(&all, false)));
        assert_eq!(fs.affected_files(&extents, 1).await, Ok(affected(&["/small"], true)));
        assert_eq!(fs.affected_files(&extents, 0).await, Ok(affected(&[], true)));
        assert_eq!(fs.affected_files(&BTreeSet::new(), 3).await, Ok(affected(&[], false)));
        fs.remove(&Caller::new(0, 0), None, ROOT, b"small").await.unwrap();
        assert_eq!(fs.affected_files(&extents, 3).await, Ok(affected(&all[..2], false)));
    });
}

#[test]
fn a_file_in_an_extent_that_is_gone_is_named() {
    let store = Store::filled(async |fs| {
        file(fs, ROOT, "small", noise(1, 100)).await;
        file(fs, ROOT, "large", noise(2, 1 << 20)).await;
    });
    let extents = store.damage(&noise(2, 16));
    for (_, path) in store.replicas().filter(|(sequence, _)| extents.contains(sequence)) {
        std::fs::remove_file(path).unwrap();
    }
    assert_eq!(store.run(async |fs| fs.affected_files(&extents, 9).await), Ok(affected(&["/large"], false)));
}

#[test]
fn lost_index_pages_make_the_list_partial_and_hide_nothing_far_from_them() {
    let store = Store::filled(async |fs| {
        // Enough names and pointers that the lost pages hold nothing else. Names are in a random order within their
        // directory, so only other directories can keep them apart.
        let (before, crowded) = (directory(fs, ROOT, "before").await, directory(fs, ROOT, "crowded").await);
        let (after, later) = (directory(fs, ROOT, "after").await, directory(fs, ROOT, "later").await);
        for (parent, name) in [(before, "before"), (crowded, "among"), (after, "after")] {
            for number in 0..100 {
                file(fs, parent, &format!("{name}{number:0200}"), noise(1000 + number, 16)).await;
            }
        }
        file(fs, crowded, "a name that is lost", noise(1, 100)).await;
        for number in 0..600 {
            let data = noise(if number == 300 { 3 } else { 1000 + number }, 16);
            file(fs, crowded, &number.to_string(), data).await;
        }
        let last = directory(fs, later, "last").await;
        file(fs, last, "named", noise(2, 100)).await;
    });
    let extents: BTreeSet<_> = [1, 2].into_iter().flat_map(|seed| store.damage(&noise(seed, 16))).collect();
    let search = |extents| store.run(async |fs| fs.affected_files(extents, 9).await);
    assert_eq!(search(&extents), Ok(affected(&["/crowded/a name that is lost", "/later/last/named"], false)));
    // A pointer's page is found by the checksum in it.
    store.damage(&weft_fabric::checksum(&noise(3, 16)).to_le_bytes());
    assert_eq!(search(&extents), Ok(affected(&["/crowded/a name that is lost", "/later/last/named"], true)));
    store.damage(b"a name that is lost");
    assert_eq!(search(&extents), Ok(affected(&["/later/last/named"], true)));
}
