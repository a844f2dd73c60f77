//! Whole files through NFS.

use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use weft_bench::nfs::{Client, Error, Handle, Stability};

pub const MIB: usize = 1 << 20;

/// Does not compress, so it is found on the disk as it is.
pub fn noise(seed: u64, bytes: usize) -> Bytes {
    let mut noise = vec![0; bytes];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut noise);
    noise.into()
}

pub async fn store(client: &Client, name: &str, content: &Bytes) -> Result<Handle, Error> {
    let file = client.create(&client.root(), name).await?;
    for (index, part) in content.chunks(MIB).enumerate() {
        client.write(&file, (index * MIB) as u64, content.slice_ref(part), Stability::FileSync).await?;
    }
    Ok(file)
}

pub async fn load(client: &Client, file: &Handle) -> Result<Vec<u8>, Error> {
    let mut content = Vec::new();
    loop {
        let part = client.read(file, content.len() as u64, MIB as u32).await?;
        if part.is_empty() {
            return Ok(content);
        }
        content.extend(part);
    }
}

/// Files of several sizes, so that some live in the journal and some in data extents.
pub struct Sample(Vec<(Handle, Bytes)>);

impl Sample {
    pub async fn store(client: &Client, seed: u64) -> Self {
        let mut files = Vec::new();
        for (index, bytes) in [1, 5000, 70_000, MIB, 6 * MIB + 1].into_iter().enumerate() {
            let content = noise(seed * 10 + index as u64, bytes);
            files.push((store(client, &format!("sample-{seed}-{index}"), &content).await.unwrap(), content));
        }
        Self(files)
    }

    pub async fn verify(&self, client: &Client) {
        for (file, content) in &self.0 {
            assert!(load(client, file).await.unwrap() == *content, "the file of {} bytes differs", content.len());
        }
    }
}
