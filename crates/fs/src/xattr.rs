//! Extended attributes of the user namespace (RFC 8276), under Linux's rules. Names come without their prefix.
//!
//! Each takes one of an inode's numbered slots. The slots' heads lie together, apart from the values, so that a search
//! or a listing reads no value. A value is cut into items.

use serde::{Deserialize, Serialize};
use weft_shard::{Answer, ITEM_BYTES_MAX, Intent, Key, Transaction, View};

use crate::acl::{READ, WRITE};
use crate::error::{Error, Result};
use crate::inode::Inode;
use crate::layout::{self, Space, XATTR_HEADS_OFFSET, XATTR_VALUES_OFFSET};
use crate::limits::{FILE_XATTR_BYTES_MAX, XATTR_BYTES_MAX, XATTR_CHARGE_BYTES, XATTR_NAME_BYTES_MAX, XATTRS_MAX};
use crate::permission::STICKY;
use crate::{Caller, Change, Fs, Kind, Request};

const PIECES_MAX: u64 = XATTR_BYTES_MAX.div_ceil(ITEM_BYTES_MAX) as u64;

/// What [`Fs::set_xattr`] expects of the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum XattrMode {
    Either,
    /// That it is new.
    Create,
    /// That it exists.
    Replace,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Head<'a> {
    pub value_bytes: u32,
    pub name: &'a [u8],
}

impl Head<'_> {
    pub fn charged_bytes(&self) -> u64 {
        XATTR_CHARGE_BYTES + self.name.len() as u64 + u64::from(self.value_bytes)
    }

    /// The offset and length of each item of the value.
    pub fn pieces(&self, slot: u64) -> impl Iterator<Item = (u64, usize)> + use<> {
        let bytes = (self.value_bytes as usize).min(XATTR_BYTES_MAX);
        let lengths = (0..bytes).step_by(ITEM_BYTES_MAX).map(move |start| ITEM_BYTES_MAX.min(bytes - start));
        (XATTR_VALUES_OFFSET + slot * PIECES_MAX..).zip(lengths)
    }
}

/// Where a name is among an inode's attributes, or would go.
struct Slot<'a> {
    inode: u64,
    number: u64,
    head: Option<Head<'a>>,
}

impl<'a> Slot<'a> {
    fn find(view: &mut View, inode: &Inode, name: &'a [u8]) -> Result<Self> {
        if name.len() > XATTR_NAME_BYTES_MAX {
            return Err(Error::NameTooLong);
        } else if name.is_empty() || name.contains(&0) {
            return Err(Error::Invalid);
        }
        let mut slot = Self { inode: inode.number, number: 0, head: None };
        scan_heads(view, inode, |number, head| {
            if head.name == name {
                (slot.number, slot.head) = (number, Some(Head { value_bytes: head.value_bytes, name }));
            } else if number == slot.number {
                slot.number += 1;
            }
            slot.head.is_none()
        })?;
        Ok(slot)
    }

    fn key(&self, offset: u64) -> Key {
        Space::Extras.key(self.inode, offset)
    }

    /// Gives what the attribute was charged.
    fn clear(&self, txn: &mut Transaction) -> u64 {
        let Some(head) = &self.head else { return 0 };
        txn.erase(self.key(XATTR_HEADS_OFFSET + self.number), 1);
        txn.erase(self.key(XATTR_VALUES_OFFSET + self.number * PIECES_MAX), PIECES_MAX);
        head.charged_bytes()
    }
}

fn scan_heads(view: &mut View, inode: &Inode, mut visit: impl FnMut(u64, Head) -> bool) -> Result<()> {
    if inode.xattr_bytes() == 0 {
        return Ok(());
    }
    layout::scan(view, Space::Extras.key(inode.number, XATTR_HEADS_OFFSET), XATTRS_MAX as u64, |offset, item| {
        Ok(visit(offset - XATTR_HEADS_OFFSET, layout::decode(item)?))
    })
}

impl Fs {
    pub async fn get_xattr(&self, caller: &Caller, inode: u64, name: &[u8]) -> Result<Vec<u8>> {
        self.view(|view| {
            let inode = Inode::load(view, inode)?;
            caller.require(view, &inode, READ)?;
            let slot = Slot::find(view, &inode, name)?;
            let pieces = slot.head.as_ref().ok_or(Error::NoAttribute)?.pieces(slot.number);
            // All are asked for before the first error, so that their pages are loaded together.
            let pieces: Vec<_> = pieces.map(|(offset, _)| view.get(slot.key(offset))).collect();
            let mut value = Vec::new();
            for piece in pieces {
                value.extend_from_slice(&piece?.ok_or_else(|| layout::damaged("an attribute has lost its value"))?);
            }
            Ok(value)
        })
        .await
    }

    /// A name keeps its place among the others for as long as it exists.
    pub async fn list_xattrs(&self, caller: &Caller, inode: u64) -> Result<Vec<Vec<u8>>> {
        self.view(|view| {
            let (inode, mut names) = (Inode::load(view, inode)?, Vec::new());
            caller.require(view, &inode, READ)?;
            scan_heads(view, &inode, |_, head| {
                names.push(head.name.to_vec());
                true
            })?;
            Ok(names)
        })
        .await
    }

    pub async fn set_xattr(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<Change> {
        if value.len() > XATTR_BYTES_MAX {
            return Err(Error::AttributeTooLarge);
        }
        let head = Head { value_bytes: value.len() as u32, name };
        let fill = |txn: &mut Transaction, slot: &Slot| {
            match (mode, &slot.head) {
                (XattrMode::Create, Some(_)) => return Err(Error::Exists),
                (XattrMode::Replace, None) => return Err(Error::NoAttribute),
                _ if slot.number == XATTRS_MAX as u64 => return Err(Error::AttributeTooLarge),
                _ => {}
            }
            layout::put(txn, slot.key(XATTR_HEADS_OFFSET + slot.number), &head)?;
            for ((offset, _), piece) in head.pieces(slot.number).zip(value.chunks(ITEM_BYTES_MAX)) {
                txn.put(slot.key(offset), piece)?;
            }
            Ok(head.charged_bytes())
        };
        self.replace_xattr(caller, request, inode, name, Intent::Add { bytes: head.charged_bytes() }, fill).await
    }

    pub async fn remove_xattr(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        name: &[u8],
    ) -> Result<Change> {
        let leave_empty = |_: &mut Transaction, slot: &Slot| slot.head.as_ref().map(|_| 0).ok_or(Error::NoAttribute);
        self.replace_xattr(caller, request, inode, name, Intent::Release, leave_empty).await
    }

    /// Clears the name's slot, and charges what `fill` says that it has put there.
    async fn replace_xattr(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        name: &[u8],
        intent: Intent,
        fill: impl Fn(&mut Transaction, &Slot) -> Result<u64>,
    ) -> Result<Change> {
        caller.require_writable()?;
        let apply = |txn: &mut Transaction, stamp| {
            let before = Inode::load(txn, inode)?;
            // Anyone may write to a device or a shared directory, and must not fill the quota under its owner's name.
            let is_shared = before.kind() == Kind::Directory && before.mode & STICKY != 0;
            if !matches!(before.kind(), Kind::File | Kind::Directory) || (is_shared && !caller.acts_as_owner(&before)) {
                return Err(Error::NotPermitted);
            }
            caller.require(txn, &before, WRITE)?;
            let slot = Slot::find(txn, &before, name)?;
            let bytes = before.xattr_bytes().saturating_sub(slot.clear(txn)) + fill(txn, &slot)?;
            if bytes > FILE_XATTR_BYTES_MAX {
                return Err(Error::AttributeTooLarge);
            }
            self.require_undelegated(inode)?;
            self.account(txn, |totals| totals.bytes = totals.bytes.saturating_sub(before.xattr_bytes()) + bytes)?;
            let mut after = before;
            after.note_xattr_bytes(bytes);
            after.mark_changed(stamp);
            after.store(txn)?;
            Ok((0, after.since(&before)))
        };
        self.change(request, (intent, Answer::WhenDurable), apply, |view, _| Change::current(view, inode)).await
    }
}
