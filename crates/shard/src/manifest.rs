//! A checkpoint: the shard's state at exactly one record. It lies in an index extent, and the coordinator says where.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::{Address, Owner, Sequence, Stream, checksum};

use crate::Error;
use crate::entry::Generation;
use crate::index::{Child, Ledger, Purpose};
use crate::record::RecordNumber;

/// A record, and where the journal goes on after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub record: RecordNumber,
    pub next: Address,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Run {
    pub root: Child,
    /// Its pages' bytes in each extent.
    pub pages: BTreeMap<Sequence, i64>,
    /// The most that it can add to the shard's live bytes.
    pub added_bytes: u64,
}

impl Run {
    pub fn page_bytes(&self) -> u64 {
        self.pages.values().sum::<i64>() as u64
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub position: Position,
    pub generation: Generation,
    /// Newest first.
    pub runs: Vec<Run>,
    pub base: Option<Child>,
    /// How far the base tree reaches. The journal is kept from here on, so the runs can be made again.
    pub merged: Position,
    /// Of the base tree and the runs.
    pub page_bytes: u64,
    /// For each extent: its pages in any tree, and the data that the base tree points to. No count is 0.
    pub live_bytes: BTreeMap<Sequence, u64>,
    /// Chunks that wait to be sorted, as the start of the first of a series and their number. Only a hint.
    pub fragmented: Vec<(u128, u32)>,
    /// Where this manifest is stored.
    #[serde(skip)]
    pub root: Option<Root>,
}

impl Record for Manifest {
    const NAME: &'static str = "checkpoint";
    const VERSION: u8 = 1;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Root {
    pub address: Address,
    pub bytes: u32,
    pub checksum: u32,
}

impl Record for Root {
    const NAME: &'static str = "checkpoint root";
    const VERSION: u8 = 1;
}

impl Manifest {
    pub async fn load(owner: &Owner) -> Result<Self, Error> {
        let Some(root) = owner.checkpoint() else { return Ok(Self::default()) };
        let root = Root::decode(&root)?;
        let extent = owner.extent(root.address.extent)?;
        let bytes = extent.read(root.address.offset, root.bytes, |bytes| checksum(bytes) == root.checksum).await?;
        Ok(Self { root: Some(root), ..Self::decode(&bytes)? })
    }

    /// Stores it, and gives what the coordinator must keep for the next owner to find it.
    pub async fn append(&mut self, stream: &Arc<Stream>) -> Result<Vec<u8>, Error> {
        let encoded = self.encode();
        let (bytes, checksum) = (encoded.len() as u32, checksum(&encoded));
        let address = stream.append(&Purpose::Manifest.encode(), &[encoded.into()]).await?.address;
        let root = Root { address, bytes, checksum };
        self.root = Some(root);
        Ok(root.encode())
    }

    /// Newest first.
    pub fn trees(&self) -> Vec<Child> {
        self.runs.iter().map(|run| run.root).chain(self.base).collect()
    }

    /// Takes the oldest `count` runs out.
    pub fn retire_runs(&mut self, count: usize) {
        for run in self.runs.split_off(self.runs.len() - count) {
            let live_bytes = run.pages.iter().map(|(&extent, &bytes)| (extent, -bytes)).collect();
            self.count(&Ledger { live_bytes, retired_bytes: run.page_bytes(), ..Ledger::default() });
        }
    }

    pub fn count(&mut self, ledger: &Ledger) {
        self.page_bytes = self.page_bytes + ledger.written_bytes - ledger.retired_bytes;
        for (&extent, &change) in &ledger.live_bytes {
            let before = self.live_bytes.remove(&extent).unwrap_or(0);
            let after = before.checked_add_signed(change).expect("only what was counted as live can die");
            self.live_bytes.extend((after > 0).then_some((extent, after)));
        }
    }

    /// `None` if nothing in the extent is needed.
    pub fn needed_bytes(&self, extent: Sequence) -> Option<u64> {
        let own_bytes = self.root.filter(|root| root.address.extent == extent).map_or(0, |root| root.bytes);
        Some(self.live_bytes.get(&extent).unwrap_or(&0) + u64::from(own_bytes)).filter(|&bytes| bytes > 0)
    }
}
