//! What the clients were told, and so what a read through any node must find.
//!
//! Each node has one writer, with a directory of its own. In round N it writes version N of each of its slots, and
//! makes the file `new-N`, which it fills and renames to `done-N`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use weft_bench::nfs::{Client, Error, Handle, Stability};

use crate::files::{MIB, load, noise, store};
use crate::network::NODES_MAX;

/// Enough extents that every node has some.
const COLD_BYTES: usize = 32 * MIB;
/// The small ones travel in the journal, and the large ones do not.
const SLOTS: [(usize, Stability); 4] = [
    (4096, Stability::FileSync),
    (5000, Stability::Unstable),
    (160_000, Stability::FileSync),
    (256 << 10, Stability::Unstable),
];

pub struct Ledger {
    /// Written once, before anything fails.
    pub cold: (Handle, Bytes),
    pub writers: Vec<Writer>,
}

pub struct Writer {
    pub directory: Handle,
    pub slots: Vec<Slot>,
    /// The last that is complete.
    pub round: AtomicU64,
    seed: u64,
}

/// A file that is overwritten whole, and starts with its version.
pub struct Slot {
    pub file: Handle,
    pub stability: Stability,
    pub sent: AtomicU64,
    /// The newest that a write or a commit has promised, or that a read has shown of a stable write.
    pub durable: AtomicU64,
    bytes: usize,
    seed: u64,
}

impl Ledger {
    pub async fn open(client: &Client) -> Result<Self, Error> {
        let (cold, mut writers) = (noise(0, COLD_BYTES), Vec::new());
        for node in 0..NODES_MAX {
            let (directory, mut slots) = (client.mkdir(&client.root(), format!("writer-{node}")).await?, Vec::new());
            let seed = (node as u64 + 1) << 40;
            for (index, (bytes, stability)) in SLOTS.into_iter().enumerate() {
                let (file, seed) =
                    (client.create(&directory, format!("slot-{index}")).await?, seed + ((index as u64 + 1) << 32));
                let slot = Slot { file, stability, sent: 0.into(), durable: 0.into(), bytes, seed };
                client.write(&file, 0, slot.content(0), Stability::FileSync).await?;
                slots.push(slot);
            }
            writers.push(Writer { directory, slots, round: 0.into(), seed });
        }
        Ok(Self { cold: (store(client, "cold", &cold).await?, cold), writers })
    }

    /// Sends all its reads before it waits for any, and checks each answer even if another read fails.
    pub async fn check_slots(&self, client: &Client) -> Result<(), Error> {
        let slots = self.writers.iter().flat_map(|writer| &writer.slots);
        join_all(slots.map(|slot| slot.check(client))).await.into_iter().collect()
    }

    /// Every name and every byte, once the writers have stopped.
    pub async fn check_all(&self, client: &Client) -> Result<(), Error> {
        assert!(load(client, &self.cold.0).await? == self.cold.1, "the cold file differs");
        for writer in &self.writers {
            let last = writer.round.load(SeqCst);
            let listed = client.list(&writer.directory).await?;
            let mut names: BTreeSet<_> = listed.iter().map(|it| String::from_utf8_lossy(&it.entry.name)).collect();
            let slots = (0..SLOTS.len()).map(|index| format!("slot-{index}"));
            for name in slots.chain((1..=last).map(|round| format!("done-{round}"))) {
                assert!(names.remove(&*name), "{name} is not listed");
            }
            // The writer of a node that is gone may have got anywhere in its next round.
            let is_unfinished = |name: &str| ["new", "done"].iter().any(|it| name == format!("{it}-{}", last + 1));
            assert!(names.len() <= 1 && names.iter().all(|name| is_unfinished(name)), "{names:?} after round {last}");
            try_join_all((1..=last).map(|round| writer.check_file(client, round))).await?;
        }
        self.check_slots(client).await
    }
}

impl Writer {
    pub fn content(&self, round: u64) -> Bytes {
        noise(self.seed + round, 1 + (round * 997 % 9000) as usize)
    }

    pub async fn check_file(&self, client: &Client, round: u64) -> Result<(), Error> {
        let file = client.lookup(&self.directory, format!("done-{round}")).await?;
        assert!(client.read(&file, 0, 16 << 10).await? == self.content(round), "done-{round} differs");
        Ok(())
    }
}

impl Slot {
    pub fn content(&self, version: u64) -> Bytes {
        [&version.to_le_bytes()[..], &noise(self.seed + version, self.bytes - 8)].concat().into()
    }

    pub async fn check(&self, client: &Client) -> Result<(), Error> {
        let (oldest, seed) = (self.durable.load(SeqCst), self.seed);
        let read = client.read(&self.file, 0, self.bytes as u32 + 1).await?;
        let (version, newest) = (u64::from_le_bytes(*read.first_chunk().unwrap()), self.sent.load(SeqCst));
        assert!((oldest..=newest).contains(&version), "slot {seed:x} has version {version}, not {oldest} to {newest}");
        assert!(read == self.content(version), "version {version} of slot {seed:x} differs");
        if self.stability == Stability::FileSync {
            self.durable.fetch_max(version, SeqCst);
        }
        Ok(())
    }
}
