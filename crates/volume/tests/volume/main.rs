//! What a block protocol can rely on, on one node. Several nodes and crashes are in the simulation.

mod access;
mod rig;
mod sectors;

use std::sync::Arc;

use weft_volume::{Attachment, Client, Protocol};

use crate::rig::Rig;

fn client() -> Client {
    Client { protocol: Protocol::Nbd, address: None, nexus: None, is_connected: Box::new(|| true) }
}

/// Runs `test` with a client of a new volume.
fn with_volume(size_bytes: u64, test: impl AsyncFnOnce(Arc<Attachment>) + Send + 'static) {
    let rig = Rig::start();
    let disk = rig.volumes.attach(rig.open("disk", size_bytes), client()).unwrap();
    rig::run(&rig.core, async move || test(disk).await);
}

async fn read(disk: &Attachment, offset: u64, bytes: u32) -> Vec<u8> {
    disk.read(offset, bytes).await.unwrap().concat()
}
