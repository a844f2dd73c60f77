//! The check of what clients hold, and of the list of orphans. A hold may outlive its file.

use std::collections::{BTreeMap, BTreeSet};

use super::Checker;
use crate::Kind;
use crate::error::Result;
use crate::holds::{Hold, Record};
use crate::inode::Inode;
use crate::layout::{self, Space};

impl Checker<'_> {
    pub(super) async fn check_holds(&mut self) -> Result<()> {
        let (fs, mut holders, mut ids) = (self.fs, BTreeMap::new(), BTreeSet::new());
        fs.walk(Space::Holds, 0, |serial, item| {
            let id = layout::decode::<Record>(item)?.holder.id;
            if !ids.insert(id) {
                self.report(format!("client {id:016x} is listed twice"));
            }
            holders.insert(serial, id);
            Ok(())
        })
        .await?;
        let mut next = 1;
        while let Some(serial) = self.next_object(Space::Holds, next).await? {
            fs.walk(Space::Holds, serial, |_, item| {
                let hold: Hold = layout::decode(item)?;
                self.require(holders.get(&serial) == Some(&hold.holder), hold.inode, "is held by an unknown client");
                Ok(())
            })
            .await?;
            next = serial + 1;
        }
        Ok(())
    }

    pub(super) async fn list_orphans(&mut self) -> Result<()> {
        let (fs, mut orphans) = (self.fs, Vec::new());
        fs.walk(Space::Orphans, 0, |number, _| {
            orphans.push(number);
            Ok(())
        })
        .await?;
        for &number in &orphans {
            let is_file = fs.view(|view| Inode::find(view, number)).await?.is_some_and(|it| it.kind() == Kind::File);
            self.require(is_file, number, "is listed as an orphan, but is missing or not a file");
        }
        self.orphans = orphans;
        Ok(())
    }
}
