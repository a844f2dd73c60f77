//! The stack under the shares, as both a running node and the offline check open it.

use std::sync::Arc;

use weft_coordinator::Coordinator;
use weft_disk::IoMode;
use weft_fabric::Options;
use weft_runtime::World;
use weft_shard::{Config, Engine};

use crate::disks::{Pool, open_pool};
use crate::limits::{Memory, raise_open_files};
use crate::{DataDirectory, DiskOption, Error};

pub struct Storage {
    pub world: Arc<dyn World>,
    pub pool: Pool,
    pub engine: Arc<Engine>,

    /// Last, so that the lock outlives the files.
    pub directory: DataDirectory,
}

impl Storage {
    /// Blocks its core at times, so it comes before anything is served.
    pub async fn open(
        world: Arc<dyn World>,
        directory: DataDirectory,
        disks: &[DiskOption],
        mode: IoMode,
        memory: Memory,
        options: Options,
        etcd: Option<Arc<dyn Coordinator>>,
    ) -> Result<Self, Error> {
        raise_open_files();

        let pool = open_pool(&world, directory.path(), disks, mode, options, etcd).await?;
        let engine = Engine::start(world.clone(), pool.fabric.clone(), Config::for_memory(memory.engine_bytes));
        Ok(Self { world, pool, engine, directory })
    }
}
