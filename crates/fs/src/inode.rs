//! An inode in memory and as an item, and how its times and change counter advance.

use serde::{Deserialize, Serialize};
use weft_shard::{Key, Transaction, View};

use crate::error::{Error, Result};
use crate::layout::{self, OFFSET_END, Space};
use crate::limits::INODE_NUMBER_END;
use crate::{Attributes, Change, Device, Kind, Time};

/// A change counter starts each epoch at the epoch shifted by this, past all that a lost write may have used.
const EPOCH_SHIFT: u32 = 40;
/// The size that a directory shows per entry, in whole blocks. Some programs size their buffers by it.
const DIRECTORY_BYTES_PER_ENTRY: u64 = 32;
const DIRECTORY_BLOCK_BYTES: u64 = 4096;
const HAS_ACL: u32 = 1;
/// The bits between are kept for DOS attributes and named streams.
const XATTR_BYTES_SHIFT: u32 = 4;

/// When an operation happens.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub unix_nanos: i64,
    pub epoch: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct File {
    pub size_bytes: u64,
    /// While this is 0, what a write or truncation displaces is known without reading the index.
    pub hole_bytes: u64,
    /// Of the exclusive create that made the file, until its first change.
    pub verifier: Option<[u8; 8]>,
}

impl File {
    pub fn mapped_bytes(&self) -> u64 {
        self.size_bytes - self.hole_bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Directory {
    /// The top directory is its own parent.
    pub parent: u64,
    pub entries: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Body {
    File(File),
    Directory(Directory),
    Symlink { target_bytes: u16 },
    Block(Device),
    Character(Device),
    Socket,
    Fifo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Inode {
    pub number: u64,
    /// [`HAS_ACL`], and above [`XATTR_BYTES_SHIFT`] what its extended attributes are charged. Mostly 0.
    flags: u32,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    ctime_nanos: i64,
    pub mtime: Time,
    pub atime: Time,
    birth: Time,
    pub change: u64,
    pub body: Body,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    flags: u32,
    mode: u32,
    links: u32,
    uid: u32,
    gid: u32,
    #[serde(with = "postcard::fixint::le")]
    ctime_nanos: i64,
    mtime_from_ctime: Delta,
    birth_from_ctime: Delta,
    atime_from_birth: Delta,
    change_epoch: u64,
    change_count: u64,
    body: Body,
}

/// The difference of two times, field by field. Two bytes if they are equal.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Delta(i64, i32);

impl Delta {
    fn between(base: Time, time: Time) -> Self {
        Self(time.seconds.wrapping_sub(base.seconds), time.nanos.wrapping_sub(base.nanos) as i32)
    }

    fn after(self, base: Time) -> Time {
        Time { seconds: base.seconds.wrapping_add(self.0), nanos: base.nanos.wrapping_add_signed(self.1) }
    }
}

impl Inode {
    pub fn new(number: u64, body: Body, uid: u32, gid: u32, mode: u32, stamp: Stamp) -> Self {
        let now = Time::from_unix_nanos(stamp.unix_nanos);
        Self {
            number,
            flags: 0,
            mode,
            links: if matches!(body, Body::Directory(_)) { 2 } else { 1 },
            uid,
            gid,
            ctime_nanos: stamp.unix_nanos,
            mtime: now,
            atime: now,
            birth: now,
            change: stamp.epoch << EPOCH_SHIFT,
            body,
        }
    }

    fn key(number: u64) -> Key {
        Space::Inodes.key(0, number)
    }

    pub fn find(view: &mut View, number: u64) -> Result<Option<Self>> {
        if number >= INODE_NUMBER_END {
            return Ok(None);
        }
        view.get(Self::key(number))?.map(|item| Self::decode(number, &item)).transpose()
    }

    /// For a number that came from a client.
    pub fn load(view: &mut View, number: u64) -> Result<Self> {
        Self::find(view, number)?.ok_or(Error::Stale)
    }

    pub fn decode(number: u64, item: &[u8]) -> Result<Self> {
        let stored: Stored = layout::decode(item)?;
        if matches!(stored.body, Body::File(file) if file.hole_bytes > file.size_bytes) {
            return Err(layout::damaged("a file has more holes than bytes"));
        }
        let Stored { flags, mode, links, uid, gid, ctime_nanos, body, .. } = stored;
        let ctime = Time::from_unix_nanos(ctime_nanos);
        let (mtime, birth) = (stored.mtime_from_ctime.after(ctime), stored.birth_from_ctime.after(ctime));
        let atime = stored.atime_from_birth.after(birth);
        let change = stored.change_epoch << EPOCH_SHIFT | stored.change_count;
        Ok(Self { number, flags, mode, links, uid, gid, ctime_nanos, mtime, atime, birth, change, body })
    }

    fn stored(&self) -> Stored {
        let Self { flags, mode, links, uid, gid, ctime_nanos, body, .. } = *self;
        Stored {
            flags,
            mode,
            links,
            uid,
            gid,
            ctime_nanos,
            mtime_from_ctime: Delta::between(self.ctime(), self.mtime),
            birth_from_ctime: Delta::between(self.ctime(), self.birth),
            atime_from_birth: Delta::between(self.birth, self.atime),
            change_epoch: self.change >> EPOCH_SHIFT,
            change_count: self.change % (1 << EPOCH_SHIFT),
            body,
        }
    }

    pub fn store(&self, txn: &mut Transaction) -> Result<()> {
        layout::put(txn, Self::key(self.number), &self.stored())
    }

    /// With all its contents.
    pub fn erase(&self, txn: &mut Transaction) {
        txn.erase(Self::key(self.number), 1);
        if self.has_extras() {
            txn.erase(Space::Extras.key(self.number, 0), OFFSET_END);
        }
        match self.body {
            Body::File(file) if file.mapped_bytes() > 0 => txn.erase(Space::Data.key(self.number, 0), file.size_bytes),
            Body::Symlink { .. } => txn.erase(Space::Targets.key(0, self.number), 1),
            _ => {}
        }
    }

    pub fn has_extras(&self) -> bool {
        self.flags != 0
    }

    pub fn has_acl(&self) -> bool {
        self.flags & HAS_ACL != 0
    }

    pub fn note_acl(&mut self, has_acl: bool) {
        self.flags = self.flags & !HAS_ACL | if has_acl { HAS_ACL } else { 0 };
    }

    pub fn xattr_bytes(&self) -> u64 {
        (self.flags >> XATTR_BYTES_SHIFT).into()
    }

    pub fn note_xattr_bytes(&mut self, bytes: u64) {
        self.flags = (self.flags % (1 << XATTR_BYTES_SHIFT)) | ((bytes as u32) << XATTR_BYTES_SHIFT);
    }

    /// Its part of the totals' bytes.
    pub fn charged_bytes(&self) -> u64 {
        self.body.used_bytes() + self.xattr_bytes()
    }

    /// Notes a change of attributes.
    pub fn mark_changed(&mut self, stamp: Stamp) {
        self.ctime_nanos = stamp.unix_nanos.max(self.ctime_nanos.saturating_add(1));
        self.change = self.change.wrapping_add(1).max(stamp.epoch << EPOCH_SHIFT);
    }

    /// Notes a change of contents. NFSv3 clients keep what they have cached unless they see a new mtime.
    pub fn mark_modified(&mut self, stamp: Stamp) {
        self.mark_changed(stamp);
        if self.mtime == self.ctime() {
            self.mark_changed(stamp);
        }
        self.mtime = self.ctime();
    }

    pub fn ctime(&self) -> Time {
        Time::from_unix_nanos(self.ctime_nanos)
    }

    pub fn kind(&self) -> Kind {
        self.body.kind()
    }

    pub fn file(&self) -> Result<File> {
        match self.body {
            Body::File(file) => Ok(file),
            Body::Directory(_) => Err(Error::IsDirectory),
            _ => Err(Error::Invalid),
        }
    }

    pub fn directory(&self) -> Result<Directory> {
        if let Body::Directory(directory) = self.body { Ok(directory) } else { Err(Error::NotDirectory) }
    }

    pub fn attributes(&self) -> Attributes {
        let Self { number, mode, links, uid, gid, atime, mtime, birth, change, body, .. } = *self;
        let size_bytes = match body {
            Body::File(file) => file.size_bytes,
            Body::Directory(directory) => {
                (directory.entries / (DIRECTORY_BLOCK_BYTES / DIRECTORY_BYTES_PER_ENTRY) + 1) * DIRECTORY_BLOCK_BYTES
            }
            _ => body.used_bytes(),
        };
        let device = if let Body::Block(device) | Body::Character(device) = body { device } else { Device::default() };
        Attributes {
            inode: number,
            kind: body.kind(),
            mode,
            links,
            uid,
            gid,
            size_bytes,
            used_bytes: body.used_bytes(),
            device,
            atime,
            mtime,
            ctime: self.ctime(),
            birth,
            change,
        }
    }

    pub fn since(&self, before: &Self) -> Change {
        Change { before: Some(before.attributes()), after: Some(self.attributes()) }
    }
}

impl Body {
    pub fn kind(&self) -> Kind {
        match self {
            Self::File(_) => Kind::File,
            Self::Directory(_) => Kind::Directory,
            Self::Symlink { .. } => Kind::Symlink,
            Self::Block(_) => Kind::Block,
            Self::Character(_) => Kind::Character,
            Self::Socket => Kind::Socket,
            Self::Fifo => Kind::Fifo,
        }
    }

    pub fn used_bytes(&self) -> u64 {
        match self {
            Self::File(file) => file.mapped_bytes(),
            Self::Symlink { target_bytes } => (*target_bytes).into(),
            _ => 0,
        }
    }
}

impl Change {
    /// What a retry is told about an inode.
    pub(crate) fn current(view: &mut View, inode: u64) -> Result<Self> {
        Ok(Self { before: None, after: Inode::find(view, inode)?.map(|inode| inode.attributes()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAMP: Stamp = Stamp { unix_nanos: 1_800_000_000_123_456_789, epoch: 3 };

    fn written_file() -> Inode {
        let mut inode =
            Inode::new(9, Body::File(File { size_bytes: 8192, ..File::default() }), 1000, 100, 0o644, STAMP);
        inode.mark_modified(Stamp { unix_nanos: STAMP.unix_nanos + 2_000_000, ..STAMP });
        inode
    }

    fn encode(inode: &Inode) -> Vec<u8> {
        postcard::to_stdvec(&inode.stored()).unwrap()
    }

    #[test]
    fn an_ordinary_file_has_these_bytes() {
        let (owner, ctime) = (&[0, 164, 3, 1, 232, 7, 100][..], &(STAMP.unix_nanos + 2_000_000).to_le_bytes());
        let (other_times, change, body) = (&[0, 0, 0, 255, 145, 244, 1, 0, 0], &[3, 1], &[0, 128, 64, 0, 0]);
        assert_eq!(encode(&written_file()), [owner, ctime, other_times, change, body].concat());
    }

    #[test]
    fn the_most_distant_times_survive_storage() {
        let mut inode = written_file();
        inode.atime = Time { seconds: i64::MIN, nanos: 0 };
        inode.mtime = Time { seconds: i64::MAX, nanos: 999_999_999 };
        assert_eq!(Inode::decode(9, &encode(&inode)), Ok(inode));
    }

    #[test]
    fn times_advance_although_the_clock_went_back() {
        let mut inode = written_file();
        inode.mtime = Time::from_unix_nanos(inode.ctime_nanos + 1);
        let before = inode;
        inode.mark_modified(Stamp { unix_nanos: 5, ..STAMP });
        assert!(inode.ctime() > before.ctime() && inode.mtime != before.mtime && inode.change > before.change);
    }
}
