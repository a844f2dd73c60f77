//! What one member asks of another. Each errand may be lost, repeated or late without harm.

use std::sync::Weak;

use futures_util::future::{LocalBoxFuture, try_join_all};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_shard::View;

use super::part::Seed;
use super::{Load, Member, survey, top_of, unavailable};
use crate::entry::Entry;
use crate::error::{Error, Result};
use crate::inode::Inode;
use crate::layout::{self, Space};
use crate::limits::{NAME_CHARGE_BYTES, PARTS};
use crate::{Fs, Kind, ROOT, Usage};

/// The way from one member to another, on any node.
pub trait Courier: Send + Sync {
    /// Makes one attempt, of bounded time, to have [`Fs::run_errand`] run on the member with this id.
    fn carry(&self, member: u64, errand: Vec<u8>) -> LocalBoxFuture<'_, Result<Vec<u8>>>;
}

#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    Describe(Vec<u64>),
    Copy(u64),
    /// Makes the directory if there is a seed, and otherwise removes it.
    Apply {
        serial: u64,
        inode: u64,
        seed: Option<Seed>,
    },
    Claim {
        trims: bool,
    },
    Usage,
    Loads,
    Directories {
        count_max: usize,
    },
    Held {
        cookie: u64,
    },
}

impl Record for Errand {
    const NAME: &'static str = "errand";
    const VERSION: u8 = 1;
}

/// All members of a distributed share, from any node.
pub struct Family {
    top: u64,
    courier: Weak<dyn Courier>,
}

impl Family {
    /// By the id of any member.
    pub fn new(id: u64, courier: Weak<dyn Courier>) -> Self {
        Self { top: top_of(id), courier }
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, index: u64, errand: Errand) -> Result<T> {
        let courier = self.courier.upgrade().ok_or_else(|| unavailable("the node is stopping"))?;
        let answer = courier.carry(self.top + index, errand.encode()).await?;
        postcard::from_bytes(&answer).map_err(|_| Error::Io("a part's owner runs another release".into()))
    }

    /// Of all members together.
    pub async fn usage(&self, quota_bytes: Option<u64>) -> Result<Usage> {
        let usages: Vec<Usage> = try_join_all((0..=PARTS).map(|index| self.ask(index, Errand::Usage))).await?;
        let sum = |of: fn(&Usage) -> u64| usages.iter().map(of).sum::<u64>();
        let (Usage { total_bytes, free_bytes, .. }, used_bytes) = (usages[0], sum(|usage| usage.used_bytes));
        let free_bytes = quota_bytes.map_or(free_bytes, |quota| free_bytes.min(quota.saturating_sub(used_bytes)));
        Ok(Usage {
            total_bytes: quota_bytes.map_or(total_bytes, |quota| quota.min(used_bytes + free_bytes)),
            free_bytes,
            used_bytes,
            files: sum(|usage| usage.files),
            free_files: free_bytes / NAME_CHARGE_BYTES,
        })
    }

    /// Of those directories of a member that are in use.
    pub async fn loads(&self, index: u64) -> Result<Vec<Load>> {
        self.ask(index, Errand::Loads).await
    }

    /// The names and inodes of top-level directories, in no order.
    pub async fn directories(&self, count_max: usize) -> Result<Vec<(Vec<u8>, u64)>> {
        self.ask(0, Errand::Directories { count_max }).await
    }
}

fn answer(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(postcard::to_stdvec(value).expect("every answer has a known length"))
}

impl Fs {
    pub async fn run_errand(&self, errand: &[u8]) -> Result<Vec<u8>> {
        let member = self.member().ok_or_else(|| unavailable("it is not distributed"))?;
        match Errand::decode(errand)? {
            Errand::Describe(inodes) => {
                let describe = |view: &mut View| {
                    // Going on after a miss lets the shard load all missing pages at once.
                    let found: Vec<_> = inodes.iter().map(|&inode| Inode::find(view, inode)).collect();
                    found.into_iter().map(|found| Ok(found?.map(|it| it.attributes()))).collect::<Result<Vec<_>>>()
                };
                answer(&self.view(describe).await?)
            }
            Errand::Copy(inode) => answer(&self.view(|view| Seed::of(view, inode)).await?),
            Errand::Apply { serial, inode, seed } => answer(&member.apply(serial, inode, seed.as_ref()).await?),
            Errand::Claim { trims } => answer(&member.claimed_bytes(trims).await?),
            Errand::Usage => answer(&member.own_usage().await?),
            Errand::Loads => answer(&member.loads()),
            Errand::Held { cookie } => answer(&self.view(|view| survey::held(view, cookie)).await?),
            Errand::Directories { count_max } => answer(&self.subdirectories(count_max).await?),
        }
    }

    pub(super) async fn subdirectories(&self, count_max: usize) -> Result<Vec<(Vec<u8>, u64)>> {
        let mut found = Vec::new();
        let note = |_, item: &[u8]| {
            let Entry { inode, kind, name } = layout::decode(item)?;
            found.extend((kind == Kind::Directory && found.len() < count_max).then(|| (name.to_vec(), inode)));
            Ok(())
        };
        self.walk(Space::Entries, ROOT, note).await.map(|()| found)
    }
}

impl Member<'_> {
    pub async fn usage(self) -> Result<Usage> {
        self.of.family.usage(self.of.lease.quota_bytes()).await
    }

    /// Without regard to the quota. The top counts the top directory and the directories in it.
    async fn own_usage(self) -> Result<Usage> {
        let usage = self.fs.usage_within(u64::MAX).await?;
        let entries = self.fs.view(|view| Inode::load(view, ROOT)?.directory()).await?.entries;
        Ok(Usage { files: usage.files.saturating_sub(if self.is_top() { 0 } else { 1 + entries }), ..usage })
    }
}
