//! A share that is spread over several shards, each with a file system of its own: its *members*.
//!
//! Member 0, the *top*, holds the share's top directory. Each directory in that is a *junction*: an empty stand-in for
//! the directory with the same number in one of the other members, the *parts*. Members reach each other by errands,
//! so the protocols see one tree, and only their handles know where an inode lies.

mod activity;
mod check;
mod errand;
mod intents;
mod junctions;
pub(crate) mod numbers;
mod part;
mod quota;
mod survey;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures_util::future::join_all;
use parking_lot::Mutex;
use weft_shard::Shard;

use crate::error::{Error, Result};
use crate::{Attributes, Caller, Found, Fs, Listing, PARTS, ROOT, RetryMemory};
pub use activity::Load;
use activity::Meters;
use errand::Errand;
pub use errand::{Courier, Family};
pub(crate) use junctions::Loss;
pub use numbers::{member_of, members, top_of};
use quota::Lease;
use survey::Standing;

/// What makes a file system a member.
pub(crate) struct Membership {
    family: Family,
    index: u64,
    lease: Lease,
    meters: Mutex<Meters>,
    /// Only the top uses it.
    parts: [Standing; PARTS as usize],
}

#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    fs: &'a Fs,
    of: &'a Membership,
}

impl Fs {
    /// As [`Fs::open_within`], for a part that has been formatted before. If it is empty, it stands in for a lost one.
    pub async fn reopen_part(shard: Arc<Shard>, memory: Arc<RetryMemory>) -> Result<Arc<Self>> {
        let last_inode = numbers::past_all_used(shard.world().unix_nanos());
        Self::open_from(shard, memory, last_inode).await
    }

    /// Makes it the member with this id, before it is first used. A top starts a task on the calling core.
    pub fn join(self: &Arc<Self>, id: u64, courier: Weak<dyn Courier>) {
        let (family, index) = (Family::new(id, courier), id - top_of(id));
        let (lease, meters, parts) = Default::default();
        let membership = Membership { family, index, lease, meters, parts };
        assert!(self.membership.set(membership).is_ok(), "a file system joins only once");
        if index == 0 && !self.shard().is_read_only() {
            self.shard().world().spawn(Box::pin(intents::sweep(Arc::downgrade(self))));
        }
    }

    pub(crate) fn member(&self) -> Option<Member<'_>> {
        self.membership.get().map(|of| Member { fs: self, of })
    }

    /// If `directory` is the one that holds the junctions.
    pub(crate) fn top(&self, directory: u64) -> Option<Member<'_>> {
        self.member().filter(|member| member.is_top() && directory == ROOT)
    }
}

fn superuser() -> Caller {
    Caller::new(0, 0)
}

impl Member<'_> {
    fn is_top(self) -> bool {
        self.of.index == 0
    }

    /// Whether another member has its true attributes.
    pub fn is_foreign(self, inode: u64) -> bool {
        member_of(inode) != self.of.index
    }

    async fn fetch(self, member: u64, inodes: Vec<u64>) -> Result<Vec<Option<Attributes>>> {
        self.of.family.ask(member, Errand::Describe(inodes)).await
    }

    async fn fetch_one(self, inode: u64) -> Result<Option<Attributes>> {
        Ok(self.fetch(member_of(inode), vec![inode]).await?.pop().flatten())
    }

    /// Goes on from a look-up that has found a foreign inode.
    pub async fn cross(self, caller: &Caller, name: &[u8], mut found: Found) -> Result<Found> {
        loop {
            let inode = found.attributes.inode;
            if let Some(attributes) = self.fetch_one(inode).await? {
                return Ok(Found { attributes, ..found });
            }
            // It is being made or removed, unless its part was lost. The junction must then be found to be removed.
            self.settle(|intent| intent.concerns(inode)).await?;
            found = self.fs.lookup_here(caller, found.directory.inode, name).await?;
            if !self.is_foreign(found.attributes.inode) {
                return Ok(found);
            } else if found.attributes.inode == inode {
                return Ok(Found { attributes: self.fetch_one(inode).await?.unwrap_or(found.attributes), ..found });
            }
        }
    }

    /// Gives foreign entries their true attributes, or none if their member does not answer.
    pub async fn complete(self, listing: &mut Listing) {
        let mut foreign = BTreeMap::<_, Vec<_>>::new();
        for entry in listing.entries.iter_mut().filter(|it| it.attributes.is_some() && self.is_foreign(it.inode)) {
            foreign.entry(member_of(entry.inode)).or_default().push(entry);
        }
        join_all(foreign.into_iter().map(async |(member, entries)| {
            let fetched = self.fetch(member, entries.iter().map(|entry| entry.inode).collect()).await;
            let mut fetched = fetched.unwrap_or_default().into_iter();
            entries.into_iter().for_each(|entry| entry.attributes = fetched.next().flatten());
        }))
        .await;
    }
}

fn unavailable(why: &str) -> Error {
    Error::Unavailable(why.into())
}
