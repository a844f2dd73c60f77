//! READDIR and READDIRPLUS. A reply holds as many entries as the client's limits allow, and never more.
//!
//! Cookies stay valid for ever, so the cookie verifier is zero and is never checked.

use bytes::BytesMut;
use weft_fs::{Listed, Listing, Page};

use super::convert::handle;
use super::{Outcome, Target};
use crate::limits::LISTING_BYTES_MAX;
use crate::wire::nfs3::*;
use crate::wire::{List, Xdr};

/// `post_op_attr`, with attributes.
const ATTRIBUTES_BYTES: usize = 4 + 84;
/// The directory's attributes, the verifier, the end of the list and `eof`.
const FRAME_BYTES: usize = ATTRIBUTES_BYTES + 8 + 4 + 4;
/// The link to an entry, its file id, the length of its name and its cookie.
const ENTRY_BYTES: usize = 4 + 8 + 4 + 8;
/// With attributes and `post_op_fh3`.
const ENTRY_PLUS_BYTES: usize = ENTRY_BYTES + ATTRIBUTES_BYTES + 4 + 4 + weft_fs::Handle::BYTES;

pub async fn names(target: &Target<'_>, call: &ReadDir) -> Outcome<ReadDirOk> {
    let listing = list(target, call.cookie, call.count, false).await?;
    let attributes = Some(target.attributes(&listing.directory));
    let entries = List(entries(&listing).map(|(entry, _)| entry).collect());
    Ok(ReadDirOk { attributes, verifier: Verifier::default(), entries, eof: listing.end })
}

pub async fn names_and_attributes(target: &Target<'_>, call: &ReadDirPlus) -> Outcome<ReadDirPlusOk> {
    let listing = list(target, call.cookie, call.count, true).await?;
    // The first entry is given whatever `directory_count` says, so that a listing always moves on.
    let mut directory_bytes = 0;
    let fitting = entries(&listing).enumerate().take_while(|(index, (entry, _))| {
        directory_bytes += entry.encoded_bytes();
        *index == 0 || directory_bytes <= call.directory_count as usize
    });
    let plus = |(_, (entry, listed)): (_, (_, &Listed))| EntryPlus {
        entry,
        attributes: listed.attributes.map(|attributes| target.attributes(&attributes)),
        // Whoever may not search the directory gets no handles.
        object: listed.attributes.map(|_| handle(target.handle.to(listed.inode))),
    };
    let entries = List(fitting.map(plus).collect());
    let eof = listing.end && entries.0.len() == listing.entries.len();
    let attributes = Some(target.attributes(&listing.directory));
    Ok(ReadDirPlusOk { attributes, verifier: Verifier::default(), entries, eof })
}

async fn list(target: &Target<'_>, cookie: u64, count: u32, attributes: bool) -> Outcome<Listing> {
    let bytes_max = LISTING_BYTES_MAX.min(count as usize).checked_sub(FRAME_BYTES).ok_or(Status::TooSmall)?;
    let bytes_per_entry = if attributes { ENTRY_PLUS_BYTES } else { ENTRY_BYTES };
    let page = Page { cookie, bytes_max, bytes_per_entry, attributes };
    let listing = target.share.fs.readdir(&target.caller, target.handle.inode, page).await?;
    if listing.entries.is_empty() && !listing.end { Err(Status::TooSmall.into()) } else { Ok(listing) }
}

/// All their names share one allocation.
fn entries(listing: &Listing) -> impl Iterator<Item = (Entry, &Listed)> {
    let mut names = BytesMut::with_capacity(listing.entries.iter().map(|listed| listed.name.len()).sum());
    listing.entries.iter().map(move |listed| {
        names.extend_from_slice(&listed.name);
        (Entry { fileid: listed.inode, name: names.split().freeze(), cookie: listed.cookie }, listed)
    })
}
