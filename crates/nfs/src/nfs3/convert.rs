//! Between the file system's types and those on the wire.

use weft_fs::{self as fs, Change, Error, Kind, NewTime};

use super::{Outcome, Target};
use crate::wire::nfs3::*;
use crate::wire::{Handle, Xdr};

const NANOS_MAX: u32 = 999_999_999;

pub fn handle(handle: fs::Handle) -> Handle {
    Handle::new(&handle.encode()).expect("a handle is half as long as the protocol allows")
}

pub fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::File => FileType::Regular,
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::Block => FileType::Block,
        Kind::Character => FileType::Character,
        Kind::Socket => FileType::Socket,
        Kind::Fifo => FileType::Fifo,
    }
}

/// `within` is any handle of the same file system.
pub fn attributes(within: fs::Handle, of: &fs::Attributes) -> Attributes {
    Attributes {
        file_type: file_type(of.kind),
        mode: of.mode,
        links: of.links,
        uid: of.uid,
        gid: of.gid,
        size: of.size_bytes,
        used: of.used_bytes,
        device: Device { major: of.device.major, minor: of.device.minor },
        fsid: within.whole(),
        fileid: of.inode,
        atime: of.atime.into(),
        mtime: of.mtime.into(),
        ctime: of.ctime.into(),
    }
}

impl Target<'_> {
    pub fn attributes(&self, of: &fs::Attributes) -> Attributes {
        attributes(self.handle, of)
    }

    pub fn wcc(&self, Change { before, after }: &Change) -> Wcc {
        let brief =
            |of: &fs::Attributes| WccAttributes { size: of.size_bytes, mtime: of.mtime.into(), ctime: of.ctime.into() };
        Wcc { before: before.as_ref().map(brief), after: after.as_ref().map(|after| self.attributes(after)) }
    }
}

/// Times outside 1970 to 2106 become the nearest that the protocol has.
impl From<fs::Time> for Time {
    fn from(time: fs::Time) -> Self {
        match u32::try_from(time.seconds) {
            Ok(seconds) => Self { seconds, nanos: time.nanos },
            Err(_) if time.seconds < 0 => Self::default(),
            Err(_) => Self { seconds: u32::MAX, nanos: NANOS_MAX },
        }
    }
}

impl From<Time> for fs::Time {
    fn from(time: Time) -> Self {
        Self { seconds: time.seconds.into(), nanos: time.nanos }
    }
}

pub fn new_attributes(new: &NewAttributes) -> Outcome<fs::NewAttributes> {
    let time = |time| match time {
        SetTime::Keep => Ok(None),
        SetTime::ServerTime => Ok(Some(NewTime::Now)),
        SetTime::ClientTime(time) if time.nanos <= NANOS_MAX => Ok(Some(NewTime::At(time.into()))),
        SetTime::ClientTime(_) => Err(Status::Inval),
    };
    let NewAttributes { mode, uid, gid, size, atime, mtime } = *new;
    Ok(fs::NewAttributes {
        mode,
        uid,
        gid,
        size_bytes: size,
        atime: time(atime)?,
        mtime: time(mtime)?,
        acl: None,
        umask: None,
    })
}

pub fn status(error: Error) -> Status {
    match error {
        Error::NotPermitted => Status::Perm,
        Error::AccessDenied => Status::Access,
        Error::NotFound => Status::NoEnt,
        Error::Exists => Status::Exist,
        Error::NotDirectory => Status::NotDir,
        Error::IsDirectory => Status::IsDir,
        Error::NotEmpty => Status::NotEmpty,
        Error::Invalid => Status::Inval,
        Error::NameTooLong => Status::NameTooLong,
        Error::TooLarge => Status::FBig,
        Error::TooManyLinks => Status::MLink,
        Error::NoSpace => Status::NoSpc,
        Error::Quota => Status::DQuot,
        Error::Stale => Status::Stale,
        Error::Changed => Status::NotSync,
        Error::ReadOnly => Status::RoFs,
        Error::Busy | Error::Delegated | Error::Grace | Error::Unavailable(_) => Status::Jukebox,
        // The rest come from operations that this version does not have.
        _ => Status::Io,
    }
}

/// What goes with a failure: the present attributes of the call's first object, in the procedure's own shape.
pub trait Aftermath: Xdr + Default {
    fn of(now: Option<Attributes>) -> Self;
}

impl Aftermath for () {
    fn of(_: Option<Attributes>) {}
}

impl Aftermath for Option<Attributes> {
    fn of(now: Self) -> Self {
        now
    }
}

impl Aftermath for Wcc {
    fn of(after: Option<Attributes>) -> Self {
        Self { before: None, after }
    }
}

impl Aftermath for RenameOk {
    fn of(now: Option<Attributes>) -> Self {
        Self { from: Wcc::of(now), to: Wcc::default() }
    }
}

impl Aftermath for LinkOk {
    fn of(attributes: Option<Attributes>) -> Self {
        Self { attributes, directory: Wcc::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_beyond_32_bits_are_clamped_and_not_wrapped() {
        let wire = |seconds| Time::from(fs::Time { seconds, nanos: 7 });
        assert_eq!(wire(-1), Time { seconds: 0, nanos: 0 });
        assert_eq!(wire(u32::MAX.into()), Time { seconds: u32::MAX, nanos: 7 });
        assert_eq!(wire(1 << 32), Time { seconds: u32::MAX, nanos: NANOS_MAX });
    }
}
