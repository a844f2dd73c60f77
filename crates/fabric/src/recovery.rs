//! Fencing an extent that was left open, finding where it ends, and sealing it there.
//!
//! Any one replica has everything that was acknowledged, so the extent reaches as far as any replica shows. Each append
//! carries the length acknowledged before it: damage below that is rot, and never shortens the extent. Above it,
//! damage is taken for a torn write, but only on the word of a replica that could be read to its end.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use weft_coordinator::record;

use crate::append::{Header, Kind, SECTOR};
use crate::catalogue::State;
use crate::label::{self, ReplicaLabel};
use crate::member::Member;
use crate::request::Operation;
use crate::walk::Reader;
use crate::{Error, Extent, Owner, Step, StreamKind, Walk};

/// The disks that are thought to be down are asked only if the others cannot tell.
pub(crate) async fn recover(owner: &Owner, extent: &Arc<Extent>) -> Result<(), Error> {
    let (all, mut near) = (extent.members(), extent.members());
    near.retain(|member| member.is_up() || member.store().is_some());
    match recover_from(owner, extent, &near).await {
        Err(Error::Unavailable(_)) if near.len() < all.len() => recover_from(owner, extent, &all).await,
        recovered => recovered,
    }
}

async fn recover_from(owner: &Owner, extent: &Arc<Extent>, members: &[Member]) -> Result<(), Error> {
    let (record, epoch, may_write) = (extent.record(), owner.epoch, extent.shared.may_write());
    let fence = async |member: &Member| {
        extent.ask(member, Operation::Fence { epoch }, Vec::new()).await.ok().map(|(end, _)| (member.clone(), end))
    };
    let (fenced, ends): (Vec<_>, Vec<_>) = join_all(members.iter().map(fence)).await.into_iter().flatten().unzip();
    let mut walk = Walk::new(extent.clone(), fenced, 0..ends.into_iter().max().unwrap_or(0), false);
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

    let answering = walk.readers.iter().filter(|reader| !reader.is_lost).count();
    let knows_the_end = |(reader, &has_label): (&Reader, &bool)| has_label && reader.unknown_at < Some(length);
    let is_certain = (is_marked && answering > 0) || walk.readers.iter().zip(&labelled).any(knows_the_end);
    // An absent replica may have what has rotted here, and with it a later end.
    let is_certain = is_certain && !(first_gap < acknowledged && answering < extent.members().len());
    let is_void = record.state == State::Creating || extent.members().is_empty();
    let complete = async |(reader, lacking): (&Reader, Vec<(u32, Bytes)>)| {
        for (offset, append) in lacking.into_iter().filter(|_| may_write) {
            extent.ask(&reader.member, Operation::Append { epoch, offset }, vec![append]).await.ok()?;
        }
        // Its disk may have failed to flush for the fence.
        let is_usable =
            !may_write || extent.ask(&reader.member, Operation::Confirm { epoch }, Vec::new()).await.is_ok();
        is_usable.then(|| reader.member.clone())
    };
    let readers = walk.readers.iter().zip(lacking).filter(|(reader, _)| (is_certain || is_void) && !reader.is_lost);
    let complete: Vec<_> = join_all(readers.map(complete)).await.into_iter().flatten().collect();
    if !(is_certain || is_void) || (complete.is_empty() && length > SECTOR) {
        Err(Error::Unavailable(format!("the disks that are present cannot say what extent {} holds", extent.id)))
    } else if may_write {
        owner.seal(extent, (length, acknowledged), &complete).await
    } else {
        extent.stored.lock().0.state = State::Sealed { length, acknowledged };
        Ok(())
    }
}

async fn has_label(extent: &Arc<Extent>, reader: &mut Reader) -> Result<bool, Error> {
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
