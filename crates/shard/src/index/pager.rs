//! Getting index pages. A hit is synchronous. A miss is noted, to be loaded once the shard's lock is released.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use quick_cache::Weighter;
use quick_cache::sync::{Cache, DefaultLifecycle};
use weft_fabric::{Address, checksum};

use super::{Child, Page};
use crate::key::Span;
use crate::{Config, Error, Shard};

/// The allocations around a cached page, and the cache's own notes.
const PAGE_OVERHEAD_BYTES: u64 = 256;
const LOADS_AT_ONCE: usize = 64;

/// The pages of all a node's shards, by shard instance and address.
pub(crate) struct PageCache(Cache<(u32, Address), Arc<Page>, PageWeight, foldhash::fast::FixedState>);

#[derive(Clone)]
struct PageWeight;

impl<K> Weighter<K, Arc<Page>> for PageWeight {
    fn weight(&self, _: &K, page: &Arc<Page>) -> u64 {
        page.bytes().len() as u64 + PAGE_OVERHEAD_BYTES
    }
}

/// Pages may take most of the cache memory, since a page saves more reads than data of its size.
fn share_for_pages(cache_bytes: u64) -> u64 {
    cache_bytes - cache_bytes / 8
}

impl PageCache {
    pub fn new(config: &Config) -> Self {
        let bytes = share_for_pages(config.cache_bytes());
        let pages = bytes as usize / config.page_bytes;
        Self(Cache::with(pages, bytes, PageWeight, Default::default(), DefaultLifecycle::default()))
    }

    pub fn resize(&self, cache_bytes: u64) {
        self.0.set_capacity(share_for_pages(cache_bytes));
    }

    pub fn bytes(&self) -> u64 {
        self.0.weight()
    }

    pub fn insert(&self, instance: u32, address: Address, page: Arc<Page>) {
        self.0.insert((instance, address), page);
    }

    pub fn remove(&self, instance: u32, address: Address) {
        self.0.remove(&(instance, address));
    }

    pub fn forget_shard(&self, instance: u32) {
        self.0.retain(|key, _| key.0 != instance);
    }
}

/// `None` if the page is lost for good.
type Loaded = Result<Option<Arc<Page>>, Error>;

/// The pages that one operation has missed or had to load. Keeping those means that trying again always gets further.
#[derive(Default)]
pub(crate) struct Pins {
    loaded: Vec<(Address, Loaded)>,
    missed: Vec<Child>,
}

pub(crate) struct Pager<'a> {
    pub shard: &'a Shard,
    pins: &'a mut Pins,
}

impl<'a> Pager<'a> {
    pub fn new(shard: &'a Shard, pins: &'a mut Pins) -> Self {
        Self { shard, pins }
    }

    pub fn has_missed(&self) -> bool {
        !self.pins.missed.is_empty()
    }

    pub fn release_pages(&mut self) {
        self.pins.loaded.clear();
    }

    /// The page that owns `bounds`. If every copy is damaged, a leaf which says that those keys are lost.
    pub fn get(&mut self, child: Child, bounds: Span) -> Result<Arc<Page>, Error> {
        if let Some(page) = self.shard.resources.pages.0.get(&(self.shard.instance, child.address)) {
            return Ok(page);
        }
        match self
            .pins
            .loaded
            .binary_search_by_key(&child.address, |(address, _)| *address)
            .map(|index| &self.pins.loaded[index].1)
        {
            Ok(loaded) => Ok(loaded.clone()?.unwrap_or_else(|| Arc::new(Page::lost(bounds)))),
            Err(_) => {
                self.pins.missed.push(child);
                Err(Error::Miss)
            }
        }
    }

    pub async fn load_missed(&mut self) {
        let (shard, mut missed) = (self.shard, std::mem::take(&mut self.pins.missed));
        missed.sort_unstable_by_key(|child| child.address);
        missed.dedup();
        let loads = futures_util::stream::iter(missed).map(async |child| (child.address, load(shard, child).await));
        self.pins.loaded.append(&mut loads.buffer_unordered(LOADS_AT_ONCE).collect().await);
        self.pins.loaded.sort_by_key(|(address, _)| *address);
    }

    /// [`Pager::get`] for a caller that holds no lock.
    pub async fn fetch(&mut self, child: Child, bounds: Span) -> Result<Arc<Page>, Error> {
        loop {
            match self.get(child, bounds) {
                Err(Error::Miss) => self.load_missed().await,
                result => return result,
            }
        }
    }

    /// Brings a whole tree into the cache. Fails unless every page has a good copy.
    pub async fn load_tree(&mut self, root: Child) -> Result<(), Error> {
        let (shard, pages) = (self.shard, self.list_pages(root).await?);
        let mut loads =
            futures_util::stream::iter(pages).map(|(page, _)| load(shard, page)).buffer_unordered(LOADS_AT_ONCE);
        while let Some(loaded) = loads.next().await {
            loaded?.ok_or_else(|| Error::Damaged("an index page has no good copy".into()))?;
        }
        Ok(())
    }

    /// Every page of a tree, with the keys that it owns. Leaves are not read.
    pub async fn list_pages(&mut self, root: Child) -> Result<Vec<(Child, Span)>, Error> {
        let (mut pages, mut unvisited) = (Vec::new(), vec![(root, Span::ALL)]);
        while let Some((child, bounds)) = unvisited.pop() {
            pages.push((child, bounds));
            if child.level > 0 {
                self.release_pages();
                let page = self.fetch(child, bounds).await?;
                for index in (0..page.count()).rev().filter(|_| !page.is_leaf()) {
                    unvisited.push(page.child(index, bounds)?);
                }
            }
        }
        Ok(pages)
    }
}

async fn load(shard: &Shard, child: Child) -> Loaded {
    let read = async {
        shard.resources.statistics.lock().page_misses += 1;
        let is_right = |bytes: &[u8]| checksum(bytes) == child.checksum;
        let read = async {
            let extent = shard.owner.extent(child.address.extent)?;
            extent.note_read(child.bytes, true);
            extent.read(child.address.offset, child.bytes, is_right).await
        };
        match read.await {
            // Without the rest of its sectors.
            Ok(bytes) => Page::parse(Bytes::copy_from_slice(&bytes)).map(Arc::new).map_err(Some),
            Err(weft_fabric::Error::Damaged(_)) => Err(None),
            Err(weft_fabric::Error::Unreadable(_)) if shard.has_given_up_on_unreadable_pages() => Err(None),
            Err(error) => Err(Some(error.into())),
        }
    };
    match shard.resources.pages.0.get_or_insert_async(&(shard.instance, child.address), read).await {
        Ok(page) => Ok(Some(page)),
        Err(error) => error.map_or(Ok(None), Err),
    }
}
