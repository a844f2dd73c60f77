//! Changes that need both the top and a part.
//!
//! The top journals an intent, the part carries it out, and the top concludes it. Anybody may repeat the last two
//! steps: a request that finds an intent in its way, or the sweep after a crash. Each part has at most one at a time.

use std::sync::Weak;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weft_shard::{Transaction, View};

use super::errand::Errand;
use super::part::Seed;
use super::{Member, member_of, numbers, superuser};
use crate::error::{Error, Result};
use crate::inode::Inode;
use crate::layout::{self, Root, Totals};
use crate::limits::{INTENT_SWEEP_INTERVAL, PARTS};
use crate::remove::RELEASE;
use crate::{Fs, Kind, ROOT, Request};

/// Each epoch's serials start at the epoch shifted by this. So they are new to the parts even if a recovery has opened
/// the top as it was earlier.
const EPOCH_SHIFT: u32 = 32;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    last_serial: u64,
    /// The part that got the newest directory.
    last_part: u64,
    pub pending: Vec<Intent>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Intent {
    serial: u64,
    inode: u64,
    /// Without one the directory is being made, and has its junction already.
    removal: Option<Removal>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Removal {
    pub name: Vec<u8>,
    /// The junction that then takes the name, and its present one.
    pub heir: Option<(u64, Vec<u8>)>,
    /// Is remembered if the directory goes.
    pub request: Option<Request>,
}

impl Intent {
    pub fn part(&self) -> u64 {
        member_of(self.inode)
    }

    /// Whether this junction must stay as it is meanwhile.
    pub fn concerns(&self, junction: u64) -> bool {
        self.inode == junction
            || matches!(self.removal, Some(Removal { heir: Some((heir, _)), .. }) if heir == junction)
    }
}

impl Ledger {
    pub fn load(view: &mut View) -> Result<Self> {
        view.get(Root::Intents.key())?.map_or(Ok(Self::default()), |item| layout::decode(&item))
    }

    /// With the longest names in every intent it still fits an item.
    fn store(&self, txn: &mut Transaction) -> Result<()> {
        Ok(txn.put(Root::Intents.key(), &postcard::to_stdvec(self).expect("a ledger can be encoded"))?)
    }

    /// Those without an intent, in the order of their turns.
    pub fn free_parts(&self) -> impl Iterator<Item = u64> {
        let is_free = |part: &u64| self.pending.iter().all(|intent| intent.part() != *part);
        (0..PARTS).map(|skipped| (self.last_part + skipped) % PARTS + 1).filter(is_free)
    }

    /// Its part must have no other.
    pub fn add(mut self, txn: &mut Transaction, epoch: u64, inode: u64, removal: Option<Removal>) -> Result<Intent> {
        self.last_serial = (self.last_serial + 1).max(epoch << EPOCH_SHIFT);
        let intent = Intent { serial: self.last_serial, inode, removal };
        self.pending.push(intent.clone());
        self.store(txn).map(|()| intent)
    }
}

impl Member<'_> {
    /// The number of a new inode. A junction goes to the next part that is free and ready, or gets [`Error::Changed`].
    pub fn allot(self, txn: &mut Transaction, kind: Kind) -> Result<u64> {
        let last = Totals::load(txn)?.last_inode;
        if !self.is_top() || kind != Kind::Directory {
            return Ok(numbers::next(last, self.of.index, false));
        }
        let ledger = Ledger::load(txn)?;
        let last_part = ledger.free_parts().find(|&part| self.is_ready(part)).ok_or(Error::Changed)?;
        let inode = numbers::next(last, last_part, true);
        Ledger { last_part, ..ledger }.add(txn, self.fs.shard().epoch(), inode, None).map(|_| inode)
    }

    /// Finishes the intents that are pending now and are meant.
    pub(super) async fn settle(self, is_meant: impl Fn(&Intent) -> bool) -> Result<()> {
        let pending = self.fs.view(Ledger::load).await?.pending;
        let outcomes = join_all(pending.iter().filter(|intent| is_meant(intent)).map(|it| self.finish(it))).await;
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// Says whether the directory exists.
    pub(super) async fn finish(self, intent: &Intent) -> Result<bool> {
        let (fs, &Intent { serial, inode, ref removal }) = (self.fs, intent);
        // If the junction is gone, so is the intent, and the part will ignore it.
        let seed = if removal.is_none() { fs.view(|view| Seed::of(view, inode)).await? } else { None };
        let exists: bool = self.of.family.ask(intent.part(), Errand::Apply { serial, inode, seed }).await?;
        let (is_made, removal) = (removal.is_none(), removal.as_ref().filter(|_| !exists));
        let conclude = |txn: &mut Transaction, stamp| {
            let mut ledger = Ledger::load(txn)?;
            let position = ledger.pending.iter().position(|it| it.serial == serial).ok_or(Error::Changed)?;
            ledger.pending.remove(position);
            if let Some(Removal { name, heir, .. }) = removal {
                let place = (ROOT, fs.name(name)?);
                match heir {
                    Some((_, from)) => _ = fs.move_name(txn, &superuser(), (ROOT, fs.name(from)?), place, stamp)?,
                    None => _ = fs.erase_name(txn, &superuser(), place, true, stamp)?,
                }
            } else if is_made {
                // So that the maker's client looks the name up before it mounts the directory. Were Linux to meet the
                // referral only later, it would drop that mount.
                let mut top = Inode::load(txn, ROOT)?;
                top.mark_changed(stamp);
                top.store(txn)?;
            }
            ledger.store(txn).map(|()| (0, ()))
        };
        // One that has run by another way must not keep the intent from its end.
        let request = removal.and_then(|removal| removal.request).filter(|&request| !fs.remembers(request));
        match fs.change(request, RELEASE, conclude, |_, _| Ok(())).await {
            Ok(()) | Err(Error::Changed) => Ok(exists),
            Err(error) => Err(error),
        }
    }
}

pub(super) async fn sweep(fs: Weak<Fs>) {
    while let Some(pause) = fs.upgrade().map(|fs| fs.shard().world().sleep(INTENT_SWEEP_INTERVAL)) {
        pause.await;
        let Some(fs) = fs.upgrade() else { return };
        if let Some(top) = fs.member()
            && let Err(error) = top.settle(|_| true).await.and(top.probe_unready_parts().await)
        {
            tracing::debug!(shard = %fs.shard().id(), %error, "a top-level change is not finished yet");
        }
    }
}
