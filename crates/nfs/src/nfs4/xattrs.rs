//! Extended attributes (RFC 8276).

use bytes::Bytes;
use weft_fs::XattrMode;

use super::compound::Compound;
use super::fault::{Outcome, require};
use super::names::change_info;
use crate::reach::steps;
use crate::wire::nfs4::{ListXattrs, ListXattrsOk, SetXattr, Status};
use crate::wire::{Array, Xdr};

/// The cookie, the number of names and `eof`.
const LIST_FRAME_BYTES: usize = 8 + 4 + 4;

impl Compound<'_> {
    pub async fn get_xattr(&mut self, name: &Bytes) -> Outcome {
        let value = self.ask(self.shared(Status::NotSupp)?, &steps::GetXattr { name: name.clone() }).await?;
        self.reply(&Bytes::from(value))
    }

    pub async fn set_xattr(&mut self, set: &SetXattr) -> Outcome {
        let modes = [XattrMode::Either, XattrMode::Create, XattrMode::Replace];
        let mode = modes.into_iter().nth(set.option as usize).ok_or(Status::Inval)?;
        let step = steps::SetXattr { name: set.name.clone(), mode };
        let changed = self.change(self.shared(Status::RoFs)?, &step, set.value.clone()).await?;
        self.attributes = changed.after;
        self.reply(&change_info(&changed))
    }

    pub async fn remove_xattr(&mut self, name: &Bytes) -> Outcome {
        let step = steps::RemoveXattr { name: name.clone() };
        let changed = self.change(self.shared(Status::RoFs)?, &step, Bytes::new()).await?;
        self.attributes = changed.after;
        self.reply(&change_info(&changed))
    }

    /// The cookie counts the names that the client has had.
    pub async fn list_xattrs(&mut self, list: &ListXattrs) -> Outcome {
        let all = self.ask(self.shared(Status::NotSupp)?, &steps::ListXattrs {}).await?;
        let (total, mut bytes) = (all.len() as u64, LIST_FRAME_BYTES);
        let fits = |name: &Bytes| {
            bytes += name.encoded_bytes();
            bytes <= list.count as usize
        };
        let names: Vec<_> = all.into_iter().skip(list.cookie as usize).map(Bytes::from).take_while(fits).collect();
        let cookie = list.cookie + names.len() as u64;
        require(cookie >= total || !names.is_empty(), Status::TooSmall)?;
        self.reply(&ListXattrsOk { cookie, names: Array(names), eof: cookie >= total })
    }
}
