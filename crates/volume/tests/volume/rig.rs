//! Volumes for tests, also those of the protocols: one core, one disk, and the real engine.

use std::sync::Arc;

use tempfile::TempDir;
use weft_coordinator::Embedded;
use weft_disk::{Directory, IoMode};
use weft_fabric::{Access, Class, DiskConfig, Fabric, Options};
use weft_runtime::{Core, RealWorld};
use weft_shard::{Config, Copies, Engine, ShardId};
use weft_volume::{Description, Listing, Settings, Volume, Volumes};

pub const POOL_BYTES: u64 = 256 << 20;

pub struct Rig {
    pub volumes: Arc<Volumes>,
    /// For servers, and whatever else calls an attachment.
    pub core: Core,
    engine: Arc<Engine>,
    _directory: TempDir,
}

impl Rig {
    pub fn start() -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (core, path) = (Core::start("node".into()).unwrap(), directory.path().to_owned());
        let (volumes, engine) = run(&core, async move || {
            let (world, coordinator) = (Arc::new(RealWorld::default()), Arc::new(Embedded::open(&path).unwrap()));
            let disk = Arc::new(Directory::open(&path, IoMode::Ring).unwrap());
            let disks = vec![DiskConfig { disk, class: Class::Fast, size_bytes: Some(POOL_BYTES) }];
            let fabric = Fabric::open(world.clone(), coordinator, disks, Options::new(Access::ReadWrite)).await;
            (Volumes::new(world.clone()), Engine::start(world, fabric.unwrap(), Config::for_memory(64 << 20)))
        });
        Self { volumes, core, engine, _directory: directory }
    }

    /// Makes a volume that admits loopback. One that exists is opened anew, as after a crash.
    pub fn open(&self, name: &str, size_bytes: u64) -> Arc<Listing> {
        let listing = self.volumes.by_name(name).unwrap_or_else(|| {
            let id = self.volumes.list().len() as u64 + 1;
            let settings = Settings { allow: vec!["127.0.0.0/8".parse().unwrap()], ..Settings::default() };
            let serial = u128::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
            self.volumes.announce(Description { id, name: name.into(), serial, size_bytes, settings })
        });
        let (engine, shard) = (self.engine.clone(), ShardId(listing.description().id));
        let open = async move || Volume::create(engine.create(shard, Copies::Auto).await.unwrap(), size_bytes).await;
        listing.set_volume(Some(run(&self.core, open).unwrap()));
        listing
    }

    /// Changes a volume's settings or its size, as an administrator does.
    pub fn change(&self, name: &str, change: impl FnOnce(&mut Description)) {
        let listing = self.volumes.by_name(name).unwrap();
        let (mut description, volume) = (Description::clone(&listing.description()), listing.volume().unwrap());
        change(&mut description);
        run(&self.core, async move || volume.resize(description.size_bytes).await).unwrap();
        self.volumes.announce(description);
    }
}

/// Runs `work` on the core, and waits for it.
pub fn run<T: Send + 'static>(core: &Core, work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    weft_runtime::block_on(core.run(move || work())).unwrap()
}
