//! One file system: how it is opened, the frame around every change to it, and its space.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_shard::{Answer, ITEM_BYTES_MAX, Intent, Shard, Transaction, View};

use crate::distributed::Membership;
use crate::error::{Error, Result};
use crate::holds::Holds;
use crate::inode::{Body, Directory, Inode, Stamp};
use crate::layout::{self, OFFSET_END, Root, Space, Superblock, Totals};
use crate::limits::{NAME_CHARGE_BYTES, RECALL_PATIENCE, STEP_ITEMS};
use crate::retry::{Remembered, Retries};
use crate::setattr::Counting;
use crate::{Attributes, ROOT, Request, RetryMemory};

/// Anyone may put files in a new share, and only their owners may remove them.
const ROOT_MODE: u32 = 0o1777;
/// How often expired requests are forgotten.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
pub(crate) const ADD_METADATA: Intent = Intent::Add { bytes: NAME_CHARGE_BYTES };

pub struct Fs {
    shard: Arc<Shard>,
    pub(crate) hash_key: [u8; 16],
    /// Of a distributed share's quota, only what is leased to this member.
    quota_bytes: AtomicU64,
    /// What the last change that the quota refused would have brought the use to. It is valid under the shard's lock.
    refused_bytes: AtomicU64,
    pub(crate) membership: OnceLock<Membership>,
    /// Changed only inside a transaction, after its last step that can fail, so it mirrors the index.
    retries: Mutex<Retries>,
    pub(crate) counting: Counting,
    pub(crate) holds: Holds,
}

/// What `df` shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The quota as far as the pool has room for it, or else the pool divided by the share's copies.
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// What this share has used of its quota.
    pub used_bytes: u64,
    pub files: u64,
    pub free_files: u64,
}

impl Fs {
    /// Formats the shard if it is empty, in one transaction, so a crash cannot leave half a file system.
    ///
    /// At most one may be in use on a shard. It starts a task on the calling core, which ends after it is dropped.
    pub async fn open(shard: Arc<Shard>) -> Result<Arc<Self>> {
        Self::open_within(shard, Arc::default()).await
    }

    /// As [`Fs::open`], beside other shares.
    pub async fn open_within(shard: Arc<Shard>, memory: Arc<RetryMemory>) -> Result<Arc<Self>> {
        Self::open_from(shard, memory, ROOT).await
    }

    /// If the shard is empty, its inode numbers start after `last_inode`.
    pub(crate) async fn open_from(shard: Arc<Shard>, memory: Arc<RetryMemory>, last_inode: u64) -> Result<Arc<Self>> {
        let stored = shard.read(|view| view.get(Root::Superblock.key()).map(|item| item.map(|item| item.to_vec())));
        let Superblock { hash_key } = match stored.await? {
            Some(item) => Superblock::decode(&item)?,
            None => format(&shard, last_inode).await?,
        };
        let mut fs = Self {
            shard,
            hash_key,
            quota_bytes: u64::MAX.into(),
            refused_bytes: 0.into(),
            membership: OnceLock::new(),
            retries: Mutex::default(),
            counting: Counting::default(),
            holds: Holds::default(),
        };
        let mut remembered = Vec::new();
        let loaded = fs.walk(Space::Retries, 0, |slot, item| {
            remembered.push((slot, layout::decode::<Remembered>(item)?));
            Ok(())
        });
        match loaded.await {
            // That a retry may run again is a smaller harm than a share that does not open.
            Err(Error::Io(error)) => {
                tracing::warn!(shard = %fs.shard.id(), error, "some recent requests are forgotten")
            }
            loaded => loaded?,
        }
        fs.retries = Retries::restore(remembered, fs.shard.world().monotonic(), memory).into();
        let fs = Arc::new(fs);
        match fs.load_holds().await {
            Err(Error::Io(error)) => tracing::warn!(shard = %fs.shard.id(), error, "some locks are forgotten"),
            loaded => loaded?,
        }
        if !fs.shard.is_read_only() {
            fs.shard.world().spawn(Box::pin(sweep(Arc::downgrade(&fs))));
        }
        Ok(fs)
    }

    pub fn shard(&self) -> &Arc<Shard> {
        &self.shard
    }

    /// Changes whenever unstable writes may have been lost.
    pub fn verifier(&self) -> u64 {
        crate::fold::hash_name(&self.hash_key, b"/").wrapping_add(self.shard.epoch())
    }

    /// A quota below the present use refuses only what would raise it.
    pub fn set_quota(&self, bytes: Option<u64>) {
        match self.member() {
            Some(member) => member.set_quota(bytes),
            None => self.set_own_quota(bytes.unwrap_or(u64::MAX)),
        }
    }

    pub(crate) fn set_own_quota(&self, bytes: u64) {
        self.quota_bytes.store(bytes, Ordering::Relaxed);
    }

    pub(crate) fn quota_bytes(&self) -> u64 {
        self.quota_bytes.load(Ordering::Relaxed)
    }

    /// Keeps the share's catalogue record with its data, so that the disks alone can tell what they hold.
    pub async fn set_description(&self, description: &[u8]) -> Result<()> {
        if description.len() > ITEM_BYTES_MAX {
            return Err(Error::TooLarge);
        }
        let key = Root::Description.key();
        let store = |txn: &mut Transaction| match txn.get(key)? {
            Some(stored) if *stored == *description => Ok(()),
            _ => txn.put(key, description),
        };
        Ok(self.shard.change(Intent::Release, Answer::WhenDurable, store).await?)
    }

    pub async fn description(&self) -> Result<Option<Vec<u8>>> {
        self.view(|view| Ok(view.get(Root::Description.key())?.map(|item| item.to_vec()))).await
    }

    pub async fn getattr(&self, inode: u64) -> Result<Attributes> {
        Ok(self.view(|view| Inode::load(view, inode)).await?.attributes())
    }

    pub async fn statfs(&self) -> Result<Usage> {
        match self.member() {
            Some(member) => Box::pin(member.usage()).await,
            None => self.usage_within(self.quota_bytes()).await,
        }
    }

    /// Of this shard alone.
    pub async fn usage_within(&self, quota_bytes: u64) -> Result<Usage> {
        let totals = self.view(Totals::load).await?;
        let (pool, used_bytes) = (self.shard.space(), totals.charged_bytes());
        let free_bytes = pool.total_bytes.saturating_sub(pool.used_bytes).min(quota_bytes.saturating_sub(used_bytes));
        let total_bytes =
            if quota_bytes == u64::MAX { pool.total_bytes } else { quota_bytes.min(used_bytes + free_bytes) };
        Ok(Usage {
            total_bytes,
            free_bytes,
            used_bytes,
            files: totals.inodes,
            free_files: free_bytes / NAME_CHARGE_BYTES,
        })
    }

    pub(crate) fn view<T>(&self, look: impl FnMut(&mut View) -> Result<T>) -> impl Future<Output = Result<T>> {
        self.shard.read(look)
    }

    /// Runs `apply` and remembers the number that it gives under `request`, both or neither. If the request has run
    /// before, `replay` builds the answer from that number instead.
    pub(crate) async fn change<T>(
        &self,
        request: Option<Request>,
        (intent, answer): (Intent, Answer),
        mut apply: impl FnMut(&mut Transaction, Stamp) -> Result<(u64, T)>,
        mut replay: impl FnMut(&mut View, u64) -> Result<T>,
    ) -> Result<T> {
        let (stamp, uptime) = (stamp(&self.shard), self.shard.world().monotonic());
        let mut run = |txn: &mut Transaction| {
            let Some(request) = request else { return Ok(apply(txn, stamp)?.1) };
            let mut retries = self.retries.lock();
            if let Some(result) = retries.result(request) {
                return replay(txn, result);
            }
            let (result, outcome) = apply(txn, stamp)?;
            retries
                .remember(request, result, uptime, |slot, item| layout::put(txn, Space::Retries.key(0, slot), item))?;
            Ok(outcome)
        };
        let mut changed = None;
        loop {
            let mut refused_bytes = 0;
            let attempt = |txn: &mut Transaction| {
                run(txn).inspect_err(|_| refused_bytes = self.refused_bytes.load(Ordering::Relaxed))
            };
            let outcome = self.shard.change(intent, answer, attempt).await;
            if let (Err(Error::Quota), Some(member)) = (&outcome, self.member()) {
                drop(outcome);
                Box::pin(member.lease(refused_bytes)).await?;
                continue;
            }
            if !matches!(outcome, Err(Error::Delegated)) {
                return outcome;
            }
            // The first refusal is followed by another attempt at once, so that no release can be missed.
            if let Some(changed) = changed.replace(Box::pin(self.next_release()))
                && !Box::pin(self.has_changed(changed, uptime + RECALL_PATIENCE)).await
            {
                return outcome;
            }
        }
    }

    /// Whether `request` has run, so that it would get its first result.
    pub fn remembers(&self, request: Request) -> bool {
        self.retries.lock().result(request).is_some()
    }

    /// Changes the totals within the quota. At most once per transaction, which does not see its own changes.
    pub(crate) fn account(&self, txn: &mut Transaction, change: impl FnOnce(&mut Totals)) -> Result<Totals> {
        let mut totals = Totals::load(txn)?;
        let before_bytes = totals.charged_bytes();
        change(&mut totals);
        self.require_quota(before_bytes, totals.charged_bytes())?;
        layout::put(txn, Root::Totals.key(), &totals)?;
        Ok(totals)
    }

    /// For a transaction that takes the use from one figure to the other.
    pub(crate) fn require_quota(&self, before_bytes: u64, after_bytes: u64) -> Result<()> {
        if after_bytes > before_bytes.max(self.quota_bytes()) {
            self.refused_bytes.store(after_bytes, Ordering::Relaxed);
            return Err(Error::Quota);
        }
        Ok(())
    }

    /// Shows `visit` the offset and bytes of every item of an object once, holding the shard's lock only briefly.
    pub(crate) async fn walk(
        &self,
        space: Space,
        object: u64,
        mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        // A step that is run again after a miss goes on where it stopped.
        let mut next = 0;
        loop {
            let mut items = 0;
            let step = |view: &mut View| match next {
                OFFSET_END => Ok(()),
                from => layout::scan(view, space.key(object, from), OFFSET_END, |offset, item| {
                    (next, items) = (offset + 1, items + 1);
                    visit(offset, item).map(|()| items < STEP_ITEMS)
                }),
            };
            self.view(step).await?;
            if items < STEP_ITEMS {
                return Ok(());
            }
        }
    }
}

fn stamp(shard: &Shard) -> Stamp {
    Stamp { unix_nanos: shard.world().unix_nanos(), epoch: shard.epoch() }
}

async fn format(shard: &Arc<Shard>, last_inode: u64) -> Result<Superblock> {
    let random = || u128::from(shard.world().random());
    let superblock = Superblock { hash_key: (random() << 64 | random()).to_le_bytes() };
    let root = Inode::new(ROOT, Body::Directory(Directory { parent: ROOT, entries: 0 }), 0, 0, ROOT_MODE, stamp(shard));
    let write = |txn: &mut Transaction| {
        if txn.next_key(Root::Superblock.key())?.is_some() {
            return Err(layout::damaged("its superblock is missing"));
        }
        txn.put(Root::Superblock.key(), &superblock.encode())?;
        layout::put(txn, Root::Totals.key(), &Totals { last_inode, inodes: 1, ..Totals::default() })?;
        root.store(txn)
    };
    shard.change(ADD_METADATA, Answer::WhenDurable, write).await?;
    Ok(superblock)
}

/// Forgets expired requests, in memory and in the index, so that an idle share costs little to keep and to open.
async fn sweep(fs: Weak<Fs>) {
    while let Some(pause) = fs.upgrade().map(|fs| fs.shard.world().sleep(SWEEP_INTERVAL)) {
        pause.await;
        let Some(fs) = fs.upgrade() else { return };
        let uptime = fs.shard.world().monotonic();
        let expire = |txn: &mut Transaction| {
            let slots = fs.retries.lock().expire(uptime, STEP_ITEMS);
            for run in slots.chunk_by(|slot, next| slot + 1 == *next) {
                txn.erase(Space::Retries.key(0, run[0]), run.len() as u64);
            }
            Ok::<_, Error>(())
        };
        while fs.retries.lock().has_expired(uptime) {
            if fs.shard.change(Intent::Release, Answer::WhenDurable, expire).await.is_err() {
                break;
            }
        }
    }
}
