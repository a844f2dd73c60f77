//! The bandwidth of a disk or a connection, which serves its requests one after another.

use std::time::Duration;

use weft_runtime::{LocalBoxFuture, World};

#[derive(Default)]
pub(crate) struct Pipe {
    free_from: Duration,
}

impl Pipe {
    /// Ends when the bytes, and all that came before them, have passed.
    pub fn pass(&mut self, world: &dyn World, bytes: usize, bytes_per_second: u32) -> LocalBoxFuture<'static, ()> {
        let now = world.monotonic();
        self.free_from = self.free_from.max(now) + Duration::from_secs(bytes as u64) / bytes_per_second;
        world.sleep(self.free_from - now)
    }
}
