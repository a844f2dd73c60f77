//! The procedures that move the contents of files and symbolic links.

use weft_fs as fs;

use super::{Outcome, Target, convert};
use crate::limits::TRANSFER_BYTES_MAX;
use crate::reach::{Reach, Visitor, steps};
use crate::transport::{Exchange, Unanswered};
use crate::wire::nfs3::*;
use crate::wire::rpc::Procedure;

pub async fn read(target: &Target<'_>, call: &Read) -> Outcome<ReadOk> {
    let count = call.count.min(TRANSFER_BYTES_MAX as u32);
    let read = target.share.fs.read(&target.caller, target.handle.inode, call.offset, count).await?;
    let attributes = Some(target.attributes(&read.attributes));
    Ok(ReadOk { attributes, count: read.count, eof: read.end, data: read.chunks.into_iter().collect() })
}

/// Answers a READ of another node's share from the replicas. `None` if the call must be forwarded.
pub async fn read_directly(reach: &Reach, exchange: &Exchange<'_>) -> Option<Result<(), Unanswered>> {
    if (exchange.call.program, exchange.call.procedure) != (PROGRAM, Read::NUMBER) {
        return None;
    }
    let Read { file, offset, count } = exchange.arguments().read().ok()?;
    let (file, step) =
        (fs::Handle::decode(&file)?, steps::Read { offset, count: count.min(TRANSFER_BYTES_MAX as u32) });
    let read = reach.read_directly(&Visitor::of(exchange), file, &step).await?;
    let attributes = Some(convert::attributes(file, &read.attributes));
    let results = ReadOk { attributes, count: read.count, eof: read.end, data: read.chunks };
    Some(exchange.reply(&<Read as Procedure>::Reply::Ok(results)))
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
    let written = fs.write(&target.caller, target.request(), target.handle.inode, call.offset, data, stability).await?;
    let verifier = fs.verifier().to_be_bytes();
    Ok(WriteOk { wcc: target.wcc(&written.file), count: written.count, committed, verifier })
}

/// Commits the whole share, whatever the range: it has one journal.
pub async fn commit(target: &Target<'_>, _: &Commit) -> Outcome<CommitOk> {
    let after = Some(target.attributes(&target.share.fs.commit(target.handle.inode).await?));
    Ok(CommitOk { wcc: Wcc { before: None, after }, verifier: target.share.fs.verifier().to_be_bytes() })
}

pub async fn read_link(target: &Target<'_>, _: &ReadLink) -> Outcome<ReadLinkOk> {
    let (attributes, path) = target.share.fs.readlink(target.handle.inode).await?;
    Ok(ReadLinkOk { attributes: Some(target.attributes(&attributes)), target: path.into() })
}
