//! The procedures that move the contents of files and symbolic links.

use weft_fs as fs;

use super::{Outcome, Target};
use crate::limits::TRANSFER_BYTES_MAX;
use crate::wire::nfs3::*;

pub async fn read(target: &Target<'_>, call: &Read) -> Outcome<ReadOk> {
    let count = call.count.min(TRANSFER_BYTES_MAX as u32);
    let read = target.share.fs.read(&target.caller, target.inode, call.offset, count).await?;
    let attributes = Some(target.attributes(&read.attributes));
    Ok(ReadOk { attributes, count: read.count, eof: read.end, data: read.chunks.into_iter().collect() })
}

pub async fn write(target: &Target<'_>, call: &Write) -> Outcome<WriteOk> {
    if call.count as usize > call.data.len() {
        return Err(Status::Inval.into());
    }
    let data = call.data.slice(..TRANSFER_BYTES_MAX.min(call.count as usize));
    let (stability, committed) = match call.stability {
        Stability::Unstable => (fs::Stability::Unstable, Stability::Unstable),
        Stability::DataSync | Stability::FileSync => (fs::Stability::Stable, Stability::FileSync),
    };
    let fs = &target.share.fs;
    let written = fs.write(&target.caller, target.request(), target.inode, call.offset, data, stability).await?;
    let verifier = fs.verifier().to_be_bytes();
    Ok(WriteOk { wcc: target.wcc(&written.file), count: written.count, committed, verifier })
}

/// Commits the whole share, whatever the range: it has one journal.
pub async fn commit(target: &Target<'_>, _: &Commit) -> Outcome<CommitOk> {
    let after = Some(target.attributes(&target.share.fs.commit(target.inode).await?));
    Ok(CommitOk { wcc: Wcc { before: None, after }, verifier: target.share.fs.verifier().to_be_bytes() })
}

pub async fn read_link(target: &Target<'_>, _: &ReadLink) -> Outcome<ReadLinkOk> {
    let (attributes, path) = target.share.fs.readlink(target.inode).await?;
    Ok(ReadLinkOk { attributes: Some(target.attributes(&attributes)), target: path.into() })
}
