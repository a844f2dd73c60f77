//! Reads at a node that gets directions from an owner and follows them, sometimes long after they were given.

use std::time::Duration;

use tokio::sync::oneshot;
use weft_fs::{Error, Fs, Inquiry, Read, Routes};
use weft_runtime::World;

use super::Cluster;
use crate::call::root;

/// Long enough for the cleaner to move the bytes, and for their file to be used again.
const DELAY_MILLIS_MAX: u64 = 30_000;

impl Cluster {
    /// Through any node if that works, and otherwise at `fs`.
    pub(super) async fn read_anywhere(&self, fs: &Fs, inode: u64, offset: u64, count: u32) -> Result<Read, Error> {
        let server = self.world.pick(&self.servers());
        let (run, shard) = (server.run(), fs.shard().id().0);
        let asked =
            server.node().and_then(|it| Some(Inquiry::new(it.catalogue.engine()?, shard, inode, offset, count)));
        if let (Some(run), Some(asked)) = (run, asked)
            && let Some(directions) = fs.directions(&root(), inode, &asked, 0).await?
        {
            let delay_millis = if self.world.one_in(4) { self.world.scaled(1..DELAY_MILLIS_MAX) } else { 0 };
            let (sender, receiver) = oneshot::channel();
            run.world.clone().spawn(Box::pin(async move {
                run.world.sleep(Duration::from_millis(delay_millis)).await;
                let engine = run.node.get().and_then(|node| node.catalogue.engine()).expect("it has made the inquiry");
                let _ = sender.send(directions.follow(engine).await);
            }));
            match receiver.await {
                Ok(Some(read)) => {
                    self.count("direct reads", 1);
                    return Ok(read);
                }
                Ok(None) => self.count("direct reads given up", 1),
                Err(_) => {}
            }
        }
        fs.read(&root(), inode, offset, count).await
    }
}
