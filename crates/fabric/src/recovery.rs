//! Finding where an extent that was left open ends, and sealing it there.
//!
//! Any one replica has everything that was acknowledged, so the extent reaches as far as any replica shows. Each append
//! carries the length acknowledged before it: damage below that is rot, and never shortens the extent. Above it,
//! damage is taken for a torn write, but only on the word of a replica that could be read to its end.

use std::io;
use std::sync::Arc;

use weft_coordinator::record;
use weft_disk::Flush;

use crate::append::{Header, Kind, SECTOR};
use crate::catalogue::State;
use crate::label::{self, ReplicaLabel};
use crate::member::Member;
use crate::walk::Reader;
use crate::{Error, Extent, Owner, Step, StreamKind, Walk};

pub(crate) async fn recover(owner: &Owner, extent: &Arc<Extent>) -> Result<(), Error> {
    let record = extent.record();
    let may_write = extent.shared.may_write();
    let _working = may_write.then(|| owner.enter()).transpose()?;
    let mut walk = Walk::new(extent.clone(), extent.members(), 0, record.file_bytes);
    let mut labelled = Vec::new();
    for reader in &mut walk.readers {
        labelled.push(has_label(extent, reader).await?);
    }
    let Survey { acknowledged, unconfirmed, is_marked, first_gap } = survey(&mut walk).await;

    let mut length = acknowledged;
    let mut lacking = vec![Vec::new(); walk.readers.len()];
    for (offset, header) in unconfirmed {
        let (intact, without) = walk.compare(offset, header).await;
        // A journal must have no hole. In other streams, only what a journal or checkpoint names is ever read.
        if record.stream == StreamKind::Journal && (offset != length || intact.is_none()) {
            break;
        }
        length = offset + header.total_bytes();
        for index in without {
            lacking[index].extend(intact.clone().map(|intact| (offset, intact)));
        }
    }

    let knows_the_end = |(reader, &has_label): (&Reader, &bool)| has_label && reader.unknown_at < Some(length);
    let is_certain =
        is_marked || record.state == State::Creating || walk.readers.iter().zip(&labelled).any(knows_the_end);
    // Sealing would doom an absent replica, which may have what has rotted here.
    let is_certain = is_certain && !(first_gap < acknowledged && walk.readers.len() < record.replicas.len());
    let mut complete = Vec::new();
    for (reader, lacking) in
        walk.readers.iter().zip(lacking).filter(|(reader, _)| is_certain && reader.member.is_healthy())
    {
        match complete_replica(extent, &reader.member, lacking).await {
            Ok(()) => complete.push(reader.member.clone()),
            Err(error) => drop(reader.member.blame(&error)),
        }
    }
    if !is_certain || (complete.is_empty() && length > SECTOR) {
        let error =
            Error::Unavailable(format!("the disks that are present cannot say what extent {} holds", extent.id));
        if record.stream == StreamKind::Journal {
            return Err(error);
        }
        tracing::error!(%error, "it stays open until its disk is back");
    } else if may_write {
        owner.seal(extent, length, &complete).await?;
    } else {
        extent.assume_sealed(length, acknowledged);
    }
    Ok(())
}

async fn has_label(extent: &Extent, reader: &mut Reader) -> Result<bool, Error> {
    match label::decode::<ReplicaLabel>(&reader.read(extent, 0, SECTOR, 0).await.unwrap_or_default()) {
        Ok(label) => Ok(label == extent.label()),
        Err(record::Error::Malformed(_)) => Ok(false),
        Err(newer) => Err(newer.into()),
    }
}

struct Survey {
    /// The greatest length that an append shows to have been acknowledged.
    acknowledged: u32,
    /// The appends past it.
    unconfirmed: Vec<(u32, Header)>,
    /// Whether the writer got as far as marking the seal.
    is_marked: bool,
    first_gap: u32,
}

async fn survey(walk: &mut Walk) -> Survey {
    let mut survey = Survey { acknowledged: SECTOR, unconfirmed: Vec::new(), is_marked: false, first_gap: u32::MAX };
    while !survey.is_marked
        && let Some(step) = walk.step().await
    {
        let found = match step {
            Step::Append(found) => found,
            Step::Gap { offset, .. } => {
                survey.first_gap = survey.first_gap.min(offset);
                continue;
            }
        };
        survey.acknowledged = survey.acknowledged.max(found.header.acknowledged);
        survey.unconfirmed.retain(|&(offset, _)| offset >= survey.acknowledged);
        survey.is_marked = found.header.kind == Kind::Seal;
        survey.unconfirmed.extend((!survey.is_marked).then_some((found.offset, found.header)));
    }
    // Its seal takes the place of a last confirmation.
    survey.unconfirmed.pop_if(|(_, header)| header.kind == Kind::Confirmation);
    survey
}

/// Gives a replica the appends that only others have. What it has itself may still be in a volatile cache.
async fn complete_replica(extent: &Extent, member: &Member, lacking: Vec<(u32, bytes::Bytes)>) -> io::Result<()> {
    if extent.shared.may_write() {
        let file = member.open(extent.id).await?;
        for (offset, append) in lacking {
            file.write(offset.into(), vec![append], Flush::Later).await?;
        }
        file.flush().await?;
    }
    Ok(())
}
