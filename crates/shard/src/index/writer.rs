//! Writing a tree from entries, and from subtrees of an older one, that come in order of key.
//!
//! A level is written only when the one below is acknowledged, since until then its addresses may change.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::{Address, Sequence, checksum};

use super::page::PageBuilder;
use super::{Child, Page};
use crate::entry::{Entry, Generation, put};
use crate::{Error, Shard};

const APPEND_BYTES: usize = 1 << 20;
/// About a third of a millisecond of work, after which clients get a turn.
const WORK_PER_TURN: usize = 8192;
/// Against 1 for a value that is copied as it is.
const WORK_PER_ENTRY: usize = 8;

/// The summary of an append to an index extent.
#[derive(Serialize, Deserialize)]
pub(crate) enum Purpose {
    Pages,
    Manifest,
}

impl Record for Purpose {
    const NAME: &'static str = "index append";
    const VERSION: u8 = 1;
}

/// How a new tree changes what is alive.
#[derive(Default)]
pub(crate) struct Ledger {
    pub live_bytes: BTreeMap<Sequence, i64>,
    pub written_bytes: u64,
    pub retired_bytes: u64,
    pub retired: Vec<Address>,
}

impl Ledger {
    /// Counts the data of an entry that joins the base tree (1) or leaves it (-1).
    pub fn count(&mut self, entry: &Entry, sign: i64) {
        if let Some(pointer) = entry.pointer() {
            self.add(pointer.stored.address, sign * pointer.stored.live_bytes(entry.span) as i64);
        }
    }

    pub fn retire(&mut self, page: Child) {
        self.add(page.address, -i64::from(page.bytes));
        self.retired_bytes += u64::from(page.bytes);
        self.retired.push(page.address);
    }

    pub fn add(&mut self, address: Address, bytes: i64) {
        *self.live_bytes.entry(address.extent).or_default() += bytes;
    }
}

pub(crate) struct TreeWriter<'a> {
    shard: &'a Shard,
    pub ledger: Ledger,
    level: u8,
    builder: PageBuilder,
    /// The new tree from left to right, as pages that have no parent yet, with their first keys.
    pieces: Vec<(u128, Child)>,
    /// The pieces that have no address yet.
    unwritten: Vec<(usize, Page)>,
    unwritten_bytes: usize,
    work: usize,
}

impl<'a> TreeWriter<'a> {
    pub fn new(shard: &'a Shard) -> Self {
        let (ledger, builder) = Default::default();
        Self {
            shard,
            ledger,
            level: 0,
            builder,
            pieces: Vec::new(),
            unwritten: Vec::new(),
            unwritten_bytes: 0,
            work: 0,
        }
    }

    pub fn push(&mut self, entry: &Entry) {
        self.work += WORK_PER_ENTRY;
        self.push_with(entry.span.start, entry.generation, |out| entry.encode(out));
    }

    /// Takes an entry of an old leaf as it is. `generation` is not older than it.
    pub fn copy(&mut self, leaf: &Page, index: usize, generation: Generation) {
        self.push_with(leaf.key(index), generation, |out| out.extend_from_slice(leaf.value(index)));
    }

    /// Takes an old subtree whole.
    pub fn keep(&mut self, first_key: u128, subtree: Child) {
        self.end_page();
        self.pieces.push((first_key, subtree));
    }

    /// To be called often. It writes what has gathered, and lets other tasks run.
    pub async fn breathe(&mut self) -> Result<(), Error> {
        self.work += WORK_PER_ENTRY;
        if self.unwritten_bytes >= APPEND_BYTES {
            Box::pin(self.write()).await?;
        } else if self.work >= WORK_PER_TURN {
            self.work = 0;
            self.shard.world().yield_now().await;
        }
        Ok(())
    }

    /// Gives the root once every page is durable.
    pub async fn finish(mut self) -> Result<(Option<Child>, Ledger), Error> {
        loop {
            self.end_page();
            self.write().await?;
            if self.pieces.len() <= 1 {
                let statistics = &mut *self.shard.resources.statistics.lock();
                statistics.tree_height_max = statistics.tree_height_max.max(self.level + 1);
                return Ok((self.pieces.pop().map(|(_, root)| root), self.ledger));
            }
            self.level += 1;
            for (first_key, piece) in std::mem::take(&mut self.pieces) {
                if piece.level < self.level {
                    self.push_with(first_key, piece.generation, |out| put(&piece, out));
                } else {
                    self.keep(first_key, piece);
                }
                self.breathe().await?;
            }
        }
    }

    fn push_with(&mut self, key: u128, generation: Generation, write_value: impl FnOnce(&mut Vec<u8>)) {
        self.builder.push(key, generation, write_value);
        self.work += 1;
        let page_bytes = self.shard.resources.config.page_bytes;
        // Holding back a page's worth lets `end_page` divide the rest evenly, so that no sliver is left over.
        if self.builder.estimated_bytes() > 2 * page_bytes {
            self.cut(page_bytes);
        }
    }

    fn end_page(&mut self) {
        while let bytes @ 1.. = self.builder.estimated_bytes() {
            self.cut(if bytes > self.shard.resources.config.page_bytes * 4 / 3 { bytes / 2 } else { usize::MAX });
        }
    }

    fn cut(&mut self, bytes: usize) {
        let (page, generation) = self.builder.take(self.level, bytes);
        let (bytes, checksum) = (page.bytes().len() as u32, checksum(page.bytes()));
        self.pieces
            .push((page.key(0), Child { address: Address::default(), bytes, checksum, level: self.level, generation }));
        self.unwritten_bytes += page.bytes().len();
        self.unwritten.push((self.pieces.len() - 1, page));
    }

    async fn write(&mut self) -> Result<(), Error> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let chunks: Vec<_> = self.unwritten.iter().map(|(_, page)| page.bytes().clone()).collect();
        let mut address = self.shard.streams.index.append(&Purpose::Pages.encode(), &chunks).await?.address;
        self.ledger.add(address, self.unwritten_bytes as i64);
        self.ledger.written_bytes += self.unwritten_bytes as u64;
        for (index, page) in self.unwritten.drain(..) {
            let piece = &mut self.pieces[index].1;
            piece.address = address;
            self.shard.resources.pages.insert(self.shard.instance, address, Arc::new(page));
            address = address.plus(piece.bytes);
        }
        (self.unwritten_bytes, self.work) = (0, 0);
        self.shard.resources.trim_cache();
        Ok(())
    }
}
