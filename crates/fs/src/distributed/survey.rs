//! Which parts can take a new directory.
//!
//! A recovery without some disks may open the top as it was earlier, and the parts then hold directories that it has
//! never heard of. So after each opening, the top gives those of a part a junction before it deals a number to that part.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use weft_shard::{Transaction, View};

use super::errand::Errand;
use super::intents::Ledger;
use super::part::{Seed, plant};
use super::{Member, superuser};
use crate::ROOT;
use crate::entry::{Entry, Place};
use crate::error::Result;
use crate::inode::Inode;
use crate::layout::{self, OFFSET_END, Space};
use crate::limits::{PARTS, STEP_ITEMS};
use crate::remove::RELEASE;

/// What the top knows of one part.
#[derive(Default)]
pub(super) struct Standing {
    /// All of its directories have a junction.
    is_surveyed: tokio::sync::Mutex<bool>,
    /// It is surveyed, and answered when it was last asked.
    is_ready: AtomicBool,
}

/// The cookies and inodes of the next directories that a part holds.
pub(super) fn held(view: &mut View, cookie: u64) -> Result<Vec<(u64, u64)>> {
    let mut held = Vec::new();
    if cookie < OFFSET_END - 1 {
        layout::scan(view, Space::Entries.key(ROOT, cookie + 1), OFFSET_END, |cookie, item| {
            held.push((cookie, layout::decode::<Entry>(item)?.inode));
            Ok(held.len() < STEP_ITEMS)
        })?;
    }
    Ok(held)
}

impl<'a> Member<'a> {
    fn standing(self, part: u64) -> &'a Standing {
        &self.of.parts[part as usize - 1]
    }

    pub(super) fn is_ready(self, part: u64) -> bool {
        self.standing(part).is_ready.load(Ordering::Relaxed)
    }

    /// Asks the free parts in turn until one is ready. It fails if none of them is.
    pub(super) async fn find_ready_part(self) -> Result<()> {
        let (ledger, mut outcome) = (self.fs.view(Ledger::load).await?, Ok(()));
        // All at once, or a burst after an opening would go to the few that were asked first.
        if ledger.free_parts().next().is_some_and(|part| !self.is_ready(part)) {
            outcome = self.probe_unready_parts().await;
        }
        for part in ledger.free_parts().filter(|&part| self.is_ready(part)) {
            outcome = self.probe(part).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    pub(super) async fn probe_unready_parts(self) -> Result<()> {
        join_all((1..=PARTS).filter(|&part| !self.is_ready(part)).map(|it| self.probe(it))).await.into_iter().collect()
    }

    async fn probe(self, part: u64) -> Result<()> {
        let outcome = match self.fetch(part, Vec::new()).await {
            Ok(_) => self.survey(part).await,
            Err(error) => Err(error),
        };
        self.standing(part).is_ready.store(outcome.is_ok(), Ordering::Relaxed);
        outcome
    }

    async fn survey(self, part: u64) -> Result<()> {
        let (mut is_surveyed, mut cookie) = (self.standing(part).is_surveyed.lock().await, 0);
        while !*is_surveyed {
            let held: Vec<(u64, u64)> = self.of.family.ask(part, Errand::Held { cookie }).await?;
            for &(at, inode) in &held {
                if self.fs.view(|view| Inode::find(view, inode)).await?.is_none() {
                    self.adopt(part, inode).await?;
                }
                cookie = at;
            }
            *is_surveyed = held.len() < STEP_ITEMS;
        }
        Ok(())
    }

    /// A directory goes before its junction does. So one that is still there was not just being removed.
    async fn adopt(self, part: u64, inode: u64) -> Result<()> {
        let Some(seed): Option<Seed> = self.of.family.ask(part, Errand::Copy(inode)).await? else { return Ok(()) };
        let adopt = |txn: &mut Transaction, stamp| {
            let mut name = format!("recovered-{inode}");
            // An attempt that was given up may have got this far.
            while Inode::find(txn, inode)?.is_none() {
                let mut place = Place::find(txn, &superuser(), ROOT, self.fs.name(name.as_bytes())?)?;
                if place.inode.is_none() {
                    place.directory.mark_modified(stamp);
                    plant(txn, &place, inode, &seed, stamp)?;
                    break;
                }
                name.push('_');
            }
            Ok((0, ()))
        };
        self.fs.change(None, RELEASE, adopt, |_, _| Ok(())).await?;
        tracing::warn!(shard = %self.fs.shard().id(), "a directory had lost its name, and is now recovered-{inode}");
        Ok(())
    }
}
