//! The check of ACLs and extended attributes.

use std::collections::{BTreeMap, BTreeSet};

use super::Checker;
use crate::acl::{self, Ace};
use crate::error::Result;
use crate::inode::Inode;
use crate::layout::{self, ACL_OFFSET, Space, XATTR_HEADS_OFFSET};
use crate::limits::XATTRS_MAX;
use crate::xattr::Head;

impl Checker<'_> {
    /// Finds those that their inodes do not know of. The others are checked with their inodes.
    pub(super) async fn check_stray_extras(&mut self) -> Result<()> {
        let mut next = 0;
        while let Some(number) = self.next_object(Space::Extras, next).await? {
            let inode = self.fs.view(|view| Inode::find(view, number)).await?;
            let is_expected = inode.is_some_and(|inode| inode.has_extras());
            self.require(is_expected, number, "is missing or has no ACL or attributes, but some are stored");
            next = number + 1;
        }
        Ok(())
    }

    pub(super) async fn check_extras(&mut self, inode: &Inode) -> Result<()> {
        let (fs, number) = (self.fs, inode.number);
        let (mut acl_mode, mut charged_bytes) = (None, 0);
        let (mut names, mut due_pieces) = (BTreeSet::new(), BTreeMap::new());
        fs.walk(Space::Extras, number, |offset, item| {
            if offset == ACL_OFFSET {
                acl_mode = Some(acl::mode_of(&layout::decode::<Vec<Ace>>(item)?));
            } else if let Some(slot) = offset.checked_sub(XATTR_HEADS_OFFSET).filter(|&slot| slot < XATTRS_MAX as u64) {
                let head: Head = layout::decode(item)?;
                self.require(names.insert(head.name.to_vec()), number, "has an attribute twice");
                charged_bytes += head.charged_bytes();
                due_pieces.extend(head.pieces(slot));
            } else {
                let is_due = due_pieces.remove(&offset) == Some(item.len());
                self.require(is_due, number, "has a value that fits no attribute");
            }
            Ok(())
        })
        .await?;
        self.require(acl_mode.is_some() || !inode.has_acl(), number, "has lost its ACL");
        self.require(acl_mode.is_none() || inode.has_acl(), number, "has an ACL that is not enforced");
        self.require(
            acl_mode.is_none_or(|mode| mode == inode.mode & 0o777),
            number,
            "has a mode that its ACL does not give",
        );
        self.require(due_pieces.is_empty(), number, "has lost the value of an attribute");
        self.require(charged_bytes == inode.xattr_bytes(), number, "miscounts its attributes");
        Ok(())
    }
}
