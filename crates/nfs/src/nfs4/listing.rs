//! READDIR. Cookies stay valid for ever, so the cookie verifier is zero and is never checked.

use weft_fs::{Handle, Kind, Known, Listed, Page, ROOT};

use super::PSEUDO_ROOT;
use super::attributes::{Object, bare, entry_number};
use super::compound::Compound;
use super::fault::{Fault, Outcome, require};
use crate::limits::LISTING_BYTES_MAX;
use crate::reach::steps;
use crate::wire::encode_slice;
use crate::wire::nfs4::attribute::*;
use crate::wire::nfs4::{ReadDir, Status, Verifier};

/// What an entry tells without its inode.
const IN_ENTRY: Bitmap = Bitmap::of(&[TYPE, READ_ERROR, FILEID, MOUNTED_ON_FILEID]);
/// Those of "." and "..", which this version does not list.
const DOTS_COOKIE: u64 = 2;
/// The end of the list, and `eof`.
const END_BYTES: usize = 8;
/// The link to an entry, its cookie, and the lengths of its name, its bitmap and its values.
const ENTRY_BYTES: usize = 4 + 8 + 4 + 4 + 4;

impl Compound<'_> {
    /// In the order of their cookies.
    pub fn visible_shares(&self) -> Vec<Known> {
        let mut shares = self.nfs.reach.shares.list_known();
        shares.retain(|share| share.settings.allows(self.exchange.link.peer.ip()));
        shares.sort_by_key(|share| entry_number(share.id));
        shares
    }

    pub async fn read_directory(&mut self, read: &ReadDir) -> Outcome {
        let (directory, wanted) = (self.handle()?, self.readable(read.wanted)?);
        require(read.cookie == 0 || read.cookie > DOTS_COOKIE, Status::BadCookie)?;
        let bytes_max = LISTING_BYTES_MAX.min(self.room_bytes()?).min(read.count as usize);
        let (entries, mut is_whole) = self.entries(directory, read.cookie, bytes_max, wanted).await?;
        require(bytes_max >= size_of::<Verifier>() + END_BYTES, Status::TooSmall)?;
        let length_max = self.out.len() + bytes_max - END_BYTES;
        self.out.add(&Verifier::default());
        let mut link_at = self.out.blank();
        for (index, entry) in entries.iter().enumerate() {
            self.out.add(&entry.cookie);
            encode_slice(&entry.name, &mut self.out);
            let may_refer = directory.top == ROOT && !wanted.is_within(IN_ENTRY);
            let is_referred = may_refer && Box::pin(self.add_if_referred(directory, entry, wanted)).await;
            match self.describe_entry(directory, entry, wanted).await {
                _ if is_referred => {}
                Ok(object) => self.add_attributes(&object, wanted),
                Err(Fault::Status(status)) if wanted.has(READ_ERROR) => {
                    self.out.add(&(Bitmap::of(&[READ_ERROR]), (size_of::<u32>() as u32, status)));
                }
                Err(fault) => return Err(fault),
            }
            if self.out.len() > length_max {
                require(index > 0, Status::TooSmall)?;
                self.out.cut_after(link_at);
                is_whole = false;
                break;
            }
            self.out.fill(link_at, &true);
            link_at = self.out.blank();
        }
        require(is_whole || !entries.is_empty(), Status::TooSmall)?;
        self.reply(&is_whole)
    }

    /// At least as many as fit, and whether they are the last. A share's entry has its id for an inode.
    async fn entries(
        &self,
        directory: Handle,
        cookie: u64,
        bytes_max: usize,
        wanted: Bitmap,
    ) -> Outcome<(Vec<Listed>, bool)> {
        if directory == PSEUDO_ROOT {
            let listed = |Known { id, name, .. }| {
                let (name, cookie) = (name.as_bytes().into(), entry_number(id));
                Listed { name, inode: id, kind: Kind::Directory, cookie, attributes: None }
            };
            return Ok((
                self.visible_shares().into_iter().map(listed).filter(|entry| entry.cookie > cookie).collect(),
                true,
            ));
        }
        // No attribute is shorter than a word.
        let bytes_per_entry = ENTRY_BYTES + 4 * wanted.0.count_ones() as usize;
        let page = Page {
            cookie: cookie.max(DOTS_COOKIE),
            bytes_max,
            bytes_per_entry,
            attributes: !wanted.is_within(IN_ENTRY),
        };
        let listing = self.ask(directory, &steps::List { page }).await?;
        Ok((listing.entries, listing.end))
    }

    async fn describe_entry(&self, directory: Handle, entry: &Listed, wanted: Bitmap) -> Outcome<Object> {
        let (handle, attributes) = match (directory == PSEUDO_ROOT, wanted.is_within(IN_ENTRY)) {
            (true, true) => (Handle { share: entry.inode, inode: ROOT, ..directory }, bare(ROOT, Kind::Directory)),
            (true, false) => Box::pin(self.top_of(entry.inode)).await?,
            (false, true) => (directory.to(entry.inode), bare(entry.inode, entry.kind)),
            (false, false) => (directory.to(entry.inode), entry.attributes.ok_or(Status::Access)?),
        };
        self.describe(handle, attributes, wanted).await
    }
}
