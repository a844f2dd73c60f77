//! A part's half of making and removing a top-level directory.
//!
//! A part remembers the serial of the last intent that it has seen, and does nothing for that or an older one. So a
//! late errand neither brings a directory back, nor removes one that was kept because it was not empty.

use serde::{Deserialize, Serialize};
use weft_shard::{Transaction, View};

use super::{Member, superuser};
use crate::entry::Place;
use crate::error::Result;
use crate::inode::{Body, Directory, Inode, Stamp};
use crate::layout::{self, Root, Totals};
use crate::remove::RELEASE;
use crate::{Ace, ROOT, Time};

/// What a junction and its directory take from each other.
#[derive(Serialize, Deserialize)]
pub(super) struct Seed {
    pub rights: Rights,
    atime: Time,
    mtime: Time,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Rights {
    mode: u32,
    uid: u32,
    gid: u32,
    acl: Vec<Ace>,
}

impl Seed {
    pub fn of(view: &mut View, inode: u64) -> Result<Option<Self>> {
        let Some(inode @ Inode { mode, uid, gid, atime, mtime, .. }) = Inode::find(view, inode)? else {
            return Ok(None);
        };
        Ok(Some(Self { rights: Rights { mode, uid, gid, acl: inode.acl(view)? }, atime, mtime }))
    }

    pub fn store_in(&self, txn: &mut Transaction, mut inode: Inode) -> Result<()> {
        let Rights { mode, uid, gid, ref acl } = self.rights;
        (inode.mode, inode.uid, inode.gid, inode.atime, inode.mtime) = (mode, uid, gid, self.atime, self.mtime);
        inode.set_acl(txn, acl)?;
        inode.store(txn)
    }
}

impl Member<'_> {
    /// Says whether the directory exists afterwards. The top has found room for it, so neither pool nor quota refuses.
    pub(super) async fn apply(self, serial: u64, inode: u64, seed: Option<&Seed>) -> Result<bool> {
        let name = inode.to_string();
        let name = self.fs.name(name.as_bytes())?;
        let apply = |txn: &mut Transaction, stamp| {
            let place = Place::find(txn, &superuser(), ROOT, name)?;
            let seen: u64 = txn.get(Root::LastIntent.key())?.map_or(Ok(0), |item| layout::decode(&item))?;
            if serial <= seen {
                return Ok((0, place.inode.is_some()));
            }
            layout::put(txn, Root::LastIntent.key(), &serial)?;
            match (seed, place.inode) {
                (Some(seed), None) => plant(txn, &place, inode, seed, stamp).map(|()| (0, true)),
                (None, Some(victim)) if victim.directory()?.entries == 0 => {
                    self.fs.erase_name(txn, &superuser(), (ROOT, name), true, stamp).map(|_| (0, false))
                }
                (_, found) => Ok((0, found.is_some())),
            }
        };
        self.fs.change(None, RELEASE, apply, |_, _| Ok(false)).await
    }
}

pub(super) fn plant(txn: &mut Transaction, place: &Place, number: u64, seed: &Seed, stamp: Stamp) -> Result<()> {
    let inode = Inode::new(number, Body::Directory(Directory { parent: ROOT, entries: 0 }), 0, 0, 0, stamp);
    let (mut parent, Totals { last_inode, inodes, names, bytes }) = (place.directory, Totals::load(txn)?);
    seed.store_in(txn, inode)?;
    place.fill(txn, &inode)?;
    parent.count_entry(inode.kind())?;
    parent.store(txn)?;
    let totals = Totals { last_inode: last_inode.max(number), inodes: inodes + 1, names: names + 1, bytes };
    layout::put(txn, Root::Totals.key(), &totals)
}
