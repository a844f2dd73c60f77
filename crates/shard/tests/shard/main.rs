//! A shard on real disks, with pages so small that its trees grow high.

mod damage;
mod guest;
mod model;
mod salvage;
mod space;

use std::path::Path;
use std::sync::Arc;

use rand::Rng;
use rand::rngs::StdRng;
use weft_coordinator::Embedded;
use weft_disk::{Directory, IoMode};
use weft_fabric::{Access, Class, DiskConfig, Fabric};
use weft_runtime::RealWorld;
use weft_shard::{Answer, Config, Copies, Engine, Error, Intent, Key, Shard, ShardId, Transaction};

const ITEMS: u8 = 1;
const DATA: u8 = 2;

/// Runs `work`, and stops as a crash would.
fn run(directory: &Path, work: impl AsyncFnOnce(&Arc<Engine>, Arc<Shard>)) {
    run_on(&[directory], work);
}

/// The first disk also holds the coordinator.
fn run_on(disks: &[&Path], work: impl AsyncFnOnce(&Arc<Engine>, Arc<Shard>)) {
    let config = Config { page_bytes: 256, overlay_bytes: 64 << 10, runs_max: 4, ..Config::for_memory(8 << 20) };
    weft_runtime::block_on(async {
        let (world, coordinator) = (Arc::new(RealWorld::default()), Arc::new(Embedded::open(disks[0]).unwrap()));
        let open = |path| Arc::new(Directory::open(path, IoMode::Ring).unwrap());
        let disks = disks
            .iter()
            .map(|path| DiskConfig { disk: open(path), class: Class::Fast, size_bytes: Some(24 << 20) })
            .collect();
        let fabric = Fabric::open(world.clone(), coordinator, disks, weft_fabric::Options::new(Access::ReadWrite))
            .await
            .unwrap();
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
    let prepared = shard.prepare(key, bytes.to_vec().into());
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

async fn settle(shard: &Arc<Shard>) {
    shard.flush().await.unwrap();
    shard.settle().await.unwrap();
}
