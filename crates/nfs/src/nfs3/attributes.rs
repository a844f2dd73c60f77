//! The procedures that describe an object or its file system, and SETATTR.

use weft_fs::{FILE_BYTES_MAX, Kind, LINKS_MAX, NAME_BYTES_MAX, Permissions};

use super::convert::new_attributes;
use super::{Outcome, Target};
use crate::limits::{LISTING_BYTES_MAX, TRANSFER_BYTES_MAX};
use crate::wire::nfs3::*;

pub async fn get(target: &Target<'_>, _: &GetAttr) -> Outcome<Attributes> {
    target.current().await
}

pub async fn set(target: &Target<'_>, call: &SetAttr) -> Outcome<Wcc> {
    let (new, guard) = (new_attributes(&call.attributes)?, call.guard_ctime.map(Into::into));
    Ok(target.wcc(&target.share.fs.setattr(&target.caller, target.request(), target.handle.inode, &new, guard).await?))
}

pub async fn access(target: &Target<'_>, call: &Access) -> Outcome<AccessOk> {
    let (attributes, may) = target.share.fs.access(&target.caller, target.handle.inode).await?;
    let access = call.access & granted(attributes.kind, may);
    Ok(AccessOk { attributes: Some(target.attributes(&attributes)), access })
}

/// As the bits of ACCESS.
pub fn granted(kind: Kind, may: Permissions) -> u32 {
    let when = |allowed: bool, bits: u32| bits * u32::from(allowed);
    let beyond_reading = if kind == Kind::Directory {
        when(may.execute, ACCESS_LOOKUP) | when(may.write && may.execute, ACCESS_MODIFY | ACCESS_EXTEND | ACCESS_DELETE)
    } else {
        when(may.execute, ACCESS_EXECUTE) | when(may.write, ACCESS_MODIFY | ACCESS_EXTEND)
    };
    when(may.read, ACCESS_READ) | beyond_reading
}

pub async fn usage(target: &Target<'_>, _: &FsStat) -> Outcome<FsStatOk> {
    let usage = target.share.fs.statfs().await?;
    Ok(FsStatOk {
        attributes: Some(target.current().await?),
        total_bytes: usage.total_bytes,
        free_bytes: usage.free_bytes,
        available_bytes: usage.free_bytes,
        total_files: usage.files + usage.free_files,
        free_files: usage.free_files,
        available_files: usage.free_files,
        invariant_seconds: 0,
    })
}

pub async fn capabilities(target: &Target<'_>, _: &FsInfo) -> Outcome<FsInfoOk> {
    let (bytes_max, bytes_multiple) = (TRANSFER_BYTES_MAX as u32, weft_disk::SECTOR_BYTES as u32);
    let transfers = Transfers { bytes_max, bytes_preferred: bytes_max, bytes_multiple };
    Ok(FsInfoOk {
        attributes: Some(target.current().await?),
        reads: transfers.clone(),
        writes: transfers,
        listing_bytes_preferred: LISTING_BYTES_MAX as u32,
        file_bytes_max: FILE_BYTES_MAX,
        time_delta: Time { seconds: 0, nanos: 1 },
        properties: FSF_LINK | FSF_SYMLINK | FSF_HOMOGENEOUS | FSF_CANSETTIME,
    })
}

pub async fn path_limits(target: &Target<'_>, _: &PathConf) -> Outcome<PathConfOk> {
    Ok(PathConfOk {
        attributes: Some(target.current().await?),
        links_max: LINKS_MAX,
        name_bytes_max: NAME_BYTES_MAX as u32,
        no_truncation: true,
        chown_restricted: true,
        case_insensitive: false,
        case_preserving: true,
    })
}
