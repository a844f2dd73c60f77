//! Telling a client of attributes and access rights.

use std::time::Duration;

use weft_fs::{self as fs, Handle, Kind, Permissions, ROOT, Usage, Who};

use super::PSEUDO_ROOT;
use super::compound::Compound;
use super::fault::{Outcome, require};
use super::referrals::{Locations, fsid};
use super::results::Results;
use super::settable::{SETTABLE, WRITE_ONLY};
use crate::limits::TRANSFER_BYTES_MAX;
use crate::nfs3::{file_type, granted};
use crate::reach::steps;
use crate::wire::nfs3::{ACCESS_DELETE, ACCESS_EXECUTE, ACCESS_LOOKUP};
use crate::wire::nfs4::attribute::*;
use crate::wire::nfs4::{self as wire, AccessOk, Status};
use crate::wire::{Sink, Xdr, encode_slice};

const ALL: Bitmap = {
    let missing = Bitmap::of(&[14, LOCATIONS, 25, 32, 38, 39, 40, 46, 49]);
    let later = Bitmap::of(&[SUPPORTED_AT_EXCLUSIVE_CREATE, CHANGE_TYPE, MODE_AND_UMASK, XATTR_SUPPORT]);
    Bitmap((((1 << (MOUNTED_ON_FILEID + 1)) - 1) & !missing.0) | later.0)
};
/// The highest attribute of each minor version.
const LAST: [u32; 3] = [MOUNTED_ON_FILEID, SUPPORTED_AT_EXCLUSIVE_CREATE, XATTR_SUPPORT];
const OF_USAGE: Bitmap =
    Bitmap::of(&[FILES_AVAILABLE, FILES_FREE, FILES_TOTAL, SPACE_AVAILABLE, SPACE_FREE, SPACE_TOTAL]);
/// Allow and deny entries.
const ACE_KINDS: u32 = 3;
const CHANGE_GROWS: u32 = 0;
const CHANGE_IS_OPAQUE: u32 = 4;
/// The access bits of version 3.
const ACCESS_BITS: u32 = 0x3f;

/// All that its attributes are made from. The last three are there if they were asked for.
pub struct Object {
    pub handle: Handle,
    pub attributes: fs::Attributes,
    pub usage: Usage,
    pub acl: Vec<fs::Ace>,
    pub locations: Option<Box<Locations>>,
}

/// An object of which no more is known.
pub fn bare(inode: u64, kind: Kind) -> fs::Attributes {
    let time = fs::Time::default();
    fs::Attributes {
        inode,
        kind,
        mode: 0o555,
        links: 2,
        uid: 0,
        gid: 0,
        size_bytes: 0,
        used_bytes: 0,
        device: fs::Device::default(),
        atime: time,
        mtime: time,
        ctime: time,
        birth: time,
        change: 0,
    }
}

/// The number that a share has as an entry of the pseudo root, and its cookie there.
pub fn entry_number(share: u64) -> u64 {
    share % (1 << 62) + 3
}

impl Compound<'_> {
    pub fn supported(&self) -> Bitmap {
        let is_distributed = self.current.is_some_and(|current| current.handle.top != 0);
        Bitmap((ALL.0 | u128::from(is_distributed) << LOCATIONS) & ((1 << (LAST[self.minor as usize] + 1)) - 1))
    }

    /// What of `wanted` can be read.
    pub fn readable(&self, wanted: Bitmap) -> Outcome<Bitmap> {
        let wanted = Bitmap(wanted.0 & self.supported().0);
        require(!wanted.meets(WRITE_ONLY), Status::Inval).map(|()| wanted)
    }

    pub async fn describe(&self, handle: Handle, attributes: fs::Attributes, wanted: Bitmap) -> Outcome<Object> {
        let usage = Usage { total_bytes: 0, free_bytes: 0, used_bytes: 0, files: 0, free_files: 0 };
        let mut object = Object { handle, attributes, usage, acl: Vec::new(), locations: None };
        if wanted.has(LOCATIONS) {
            object.locations = Some(Box::new(self.locations(handle)?));
        }
        if wanted.meets(OF_USAGE) && handle != PSEUDO_ROOT {
            object.usage = Box::pin(self.ask(handle, &steps::StatFs {})).await?;
        }
        if wanted.has(ACL) && handle != PSEUDO_ROOT {
            object.acl = Box::pin(self.ask(handle, &steps::GetAcl {})).await?;
        }
        Ok(object)
    }

    async fn describe_current(&self, wanted: Bitmap) -> Outcome<Object> {
        let handle = self.handle()?;
        let attributes = match self.attributes {
            Some(attributes) => attributes,
            None if handle == PSEUDO_ROOT => self.pseudo_root(),
            None => self.ask(handle, &steps::GetAttr {}).await?,
        };
        self.describe(handle, attributes, wanted).await
    }

    fn pseudo_root(&self) -> fs::Attributes {
        let shares = self.visible_shares();
        let change =
            shares.iter().fold(0, |hash, share| xxhash_rust::xxh3::xxh3_64_with_seed(&share.id.to_be_bytes(), hash));
        fs::Attributes { change, links: 2 + shares.len() as u32, size_bytes: 4096, ..bare(ROOT, Kind::Directory) }
    }

    pub async fn get_attributes(&mut self, wanted: Bitmap) -> Outcome {
        self.handle()?;
        let wanted = self.readable(wanted)?;
        let object = self.describe_current(wanted).await?;
        self.add_attributes(&object, wanted);
        Ok(())
    }

    pub fn add_attributes(&mut self, object: &Object, wanted: Bitmap) {
        let (supported, lease) = (self.supported(), self.nfs.clients.lease);
        self.out.add(&wanted);
        let length_at = self.out.blank();
        object.encode(wanted, supported, lease, &mut self.out);
        self.out.fill(length_at, &(self.out.after(length_at).len() as u32));
    }

    /// For VERIFY and NVERIFY.
    pub async fn has(&mut self, expected: &Attributes) -> Outcome<bool> {
        self.handle()?;
        require(expected.present.is_within(self.supported()), Status::AttrNotSupp)?;
        require(!expected.present.has(READ_ERROR), Status::Inval)?;
        let (wanted, mut values) = (self.readable(expected.present)?, Results::new());
        self.describe_current(wanted).await?.encode(wanted, self.supported(), self.nfs.clients.lease, &mut values);
        Ok(*values.copy() == *expected.values)
    }

    pub async fn access(&mut self, asked: u32) -> Outcome {
        let (kind, may) = match (self.handle()?, self.attributes, self.permissions) {
            (PSEUDO_ROOT, ..) => (Kind::Directory, Permissions { read: true, write: false, execute: true }),
            (_, Some(attributes), Some(may)) => (attributes.kind, may),
            (handle, ..) => {
                let (attributes, may) = self.ask(handle, &steps::Access {}).await?;
                self.attributes = Some(attributes);
                (attributes.kind, may)
            }
        };
        let when = |holds: bool, bits: u32| bits * u32::from(holds);
        let (reading, writing) = (wire::ACCESS_XATTR_READ | wire::ACCESS_XATTR_LIST, wire::ACCESS_XATTR_WRITE);
        let meaningless = if kind == Kind::Directory { ACCESS_EXECUTE } else { ACCESS_LOOKUP | ACCESS_DELETE };
        let supported = asked & (ACCESS_BITS | when(self.minor >= 2, reading | writing)) & !meaningless;
        let granted = supported & (granted(kind, may) | when(may.read, reading) | when(may.write, writing));
        self.reply(&AccessOk { supported, granted })
    }
}

/// Owners and groups are numbers, so that no client needs to map names.
fn encode_id(id: u32, sink: &mut impl Sink) {
    encode_slice(itoa::Buffer::new().format(id).as_bytes(), sink);
}

impl Object {
    fn encode(&self, wanted: Bitmap, supported: Bitmap, lease: Duration, out: &mut Results) {
        let (Self { handle, attributes: of, usage, .. }, is_root) = (self, self.handle == PSEUDO_ROOT);
        let time = |time: fs::Time| Time { seconds: time.seconds as u64, nanos: time.nanos };
        for number in wanted.numbers() {
            match number {
                SUPPORTED => out.add(&supported),
                SUPPORTED_AT_EXCLUSIVE_CREATE => out.add(&Bitmap(supported.0 & SETTABLE.0)),
                TYPE => out.add(&file_type(of.kind)),
                CHANGE => out.add(&of.change),
                SIZE => out.add(&of.size_bytes),
                FSID => out.add(&fsid(handle)),
                LOCATIONS => self.locations.iter().for_each(|locations| out.add(&**locations)),
                HANDLE => encode_slice(&handle.encode(), out),
                MOUNTED_ON_FILEID if of.inode == ROOT && !is_root => out.add(&entry_number(handle.share)),
                FILEID | MOUNTED_ON_FILEID => out.add(&of.inode),
                MODE => out.add(&of.mode),
                LINKS => out.add(&of.links),
                OWNER => encode_id(of.uid, out),
                GROUP => encode_id(of.gid, out),
                DEVICE => out.add(&(of.device.major, of.device.minor)),
                SPACE_USED => out.add(&of.used_bytes),
                ATIME => out.add(&time(of.atime)),
                BIRTH => out.add(&time(of.birth)),
                CTIME => out.add(&time(of.ctime)),
                MTIME => out.add(&time(of.mtime)),
                ACL => self.encode_acl(out),
                FILES_AVAILABLE | FILES_FREE => out.add(&usage.free_files),
                FILES_TOTAL => out.add(&(usage.files + usage.free_files)),
                SPACE_AVAILABLE | SPACE_FREE => out.add(&usage.free_bytes),
                SPACE_TOTAL => out.add(&usage.total_bytes),
                LEASE_TIME => out.add(&(lease.as_secs() as u32)),
                ACL_SUPPORT => out.add(&ACE_KINDS),
                FILE_SIZE_MAX => out.add(&fs::FILE_BYTES_MAX),
                LINKS_MAX => out.add(&fs::LINKS_MAX),
                NAME_MAX => out.add(&(fs::NAME_BYTES_MAX as u32)),
                READ_MAX | WRITE_MAX => out.add(&(TRANSFER_BYTES_MAX as u64)),
                TIME_DELTA => out.add(&Time { seconds: 0, nanos: 1 }),
                CHANGE_TYPE => out.add(&if is_root { CHANGE_IS_OPAQUE } else { CHANGE_GROWS }),
                XATTR_SUPPORT => out.add(&!is_root),
                HANDLE_EXPIRY | READ_ERROR | NAMED_ATTRIBUTES | CASE_INSENSITIVE => out.add(&0u32),
                LINK_SUPPORT | SYMLINK_SUPPORT | UNIQUE_HANDLES | CAN_SET_TIME | CASE_PRESERVING | CHOWN_RESTRICTED
                | HOMOGENEOUS | NO_TRUNCATION => out.add(&true),
                _ => unreachable!("only what is readable is asked for"),
            }
        }
    }

    fn encode_acl(&self, out: &mut Results) {
        out.add(&(self.acl.len() as u32));
        for ace in &self.acl {
            let of_group = if matches!(ace.who, Who::Group(_)) { ACE_OF_GROUP } else { 0 };
            [u32::from(!ace.allows), ace.flags | of_group, ace.mask].iter().for_each(|word| word.encode(out));
            match ace.who {
                Who::Owner => encode_slice(b"OWNER@", out),
                Who::OwningGroup => encode_slice(b"GROUP@", out),
                Who::Everyone => encode_slice(b"EVERYONE@", out),
                Who::User(id) | Who::Group(id) => encode_id(id, out),
            }
        }
    }
}
