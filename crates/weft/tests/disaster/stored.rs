//! What a test has stored, to be read again by the same handles.

use std::time::Duration;

use weft_bench::nfs::{Client, Error, Status};

use crate::blocks::{Disk, volumes};
use crate::files::{MIB, Sample, noise};
use crate::rig::{Rig, run};

#[derive(Default)]
pub struct Stored(Vec<(&'static str, Sample)>, Vec<(&'static str, Vec<u8>)>);

impl Stored {
    pub fn add(&mut self, rig: &Rig, share: &'static str) {
        let seed = self.0.len() as u64;
        rig.succeeds(&format!("share set {share} --any-port"));
        self.0.push((share, run(async { Sample::store(&served(rig, share).await, seed).await })));
    }

    /// A new one with settings, which has grown and has a hole.
    pub fn add_volume(&mut self, rig: &Rig, name: &'static str) {
        let content = noise(self.1.len() as u64, 2 * MIB);
        rig.succeeds(&format!("volume create {name} 1MiB --max-iops 90000"));
        rig.succeeds(&format!("volume resize {name} 3MiB"));
        Disk(rig, name).write(MIB, &content);
        self.1.push((name, [&[0; MIB][..], &content].concat()));
    }

    /// It changes no setting, so the share must have kept `--any-port`.
    pub fn verify(&self, rig: &Rig) {
        for (share, sample) in &self.0 {
            run(async { sample.verify(&served(rig, share).await).await });
        }
        for (name, content) in &self.1 {
            assert!(Disk(rig, name).read() == *content, "the volume {name} differs");
        }
    }
}

async fn served(rig: &Rig, share: &str) -> Client {
    let host = rig.json("status")["nfs"]["addresses"][0].as_str().unwrap().to_owned();
    loop {
        if let Ok(client) = rig.try_mount(&host, share).await {
            match client.list(&client.root()).await {
                Err(Error::Status(Status::Jukebox)) => {}
                listed => return listed.map(|_| client).unwrap(),
            }
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// The name, id and settings of each share and volume.
pub fn stores(rig: &Rig) -> Vec<String> {
    let fields = ["name", "id", "copies", "quota_bytes", "reserved_port"];
    let describe = |share: &serde_json::Value| fields.map(|field| share[field].to_string()).join(" ");
    rig.json("share list").as_array().unwrap().iter().map(describe).chain(volumes(rig)).collect()
}
