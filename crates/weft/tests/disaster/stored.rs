//! What a test has stored, to be read again by the same handles.

use std::time::Duration;

use weft_bench::nfs::{Client, Error, Status};

use crate::files::Sample;
use crate::rig::{Rig, run};

#[derive(Default)]
pub struct Stored(Vec<(&'static str, Sample)>);

impl Stored {
    pub fn add(&mut self, rig: &Rig, share: &'static str) {
        let seed = self.0.len() as u64;
        rig.succeeds(&format!("share set {share} --any-port"));
        self.0.push((share, run(async { Sample::store(&served(rig, share).await, seed).await })));
    }

    /// It changes no setting, so the share must have kept `--any-port`.
    pub fn verify(&self, rig: &Rig) {
        for (share, sample) in &self.0 {
            run(async { sample.verify(&served(rig, share).await).await });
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

/// Each share's name, id and settings.
pub fn shares(rig: &Rig) -> Vec<String> {
    let fields = ["name", "id", "copies", "quota_bytes", "reserved_port"];
    let describe = |share: &serde_json::Value| fields.map(|field| share[field].to_string()).join(" ");
    rig.json("share list").as_array().unwrap().iter().map(describe).collect()
}
