//! Keeping each sealed extent at its shard's number of copies, and carrying out orders to delete.
//!
//! A new copy is doomed in the extent's key before it is begun and becomes a replica only when it is durable, so a
//! crash leaves either. One piece is in flight at a time, which leaves the disks to clients.

use std::io;
use std::sync::Arc;

use weft_coordinator::Transaction;
use weft_disk::Flush;

use crate::append::SECTOR;
use crate::catalogue::State;
use crate::member::Member;
use crate::{Copies, Error, Extent, Fabric, Step, Walk};

const PIECE_BYTES: u32 = 1 << 20;
/// Repair leaves this fraction of a disk free, so that it cannot take the room that deleting needs.
const FREE_FRACTION_MIN: u64 = 10;

pub(crate) async fn repair_all(fabric: &Fabric) {
    let mut needy = Vec::new();
    for extent in fabric.all_extents() {
        let is_reachable = |&disk| fabric.shared.pool.member(disk).is_some_and(|member| member.is_healthy());
        let (holders, copies) = (extent.holders().len(), fabric.owner(extent.id.shard).map(|owner| owner.copies()));
        let copies = copies
            .filter(|copies| extent.status().is_sealed && holders > 0 && holders != copies.within(fabric.places()));
        if copies.is_some() || extent.record().doomed.iter().any(is_reachable) {
            needy.push((holders, extent, copies));
        }
    }
    needy.sort_by_key(|&(holders, ..)| holders);
    for (_, extent, copies) in needy.into_iter().take_while(|_| fabric.shared.may_write()) {
        let _changing = extent.changing.lock().await;
        let repaired = async {
            fabric.purge(&extent).await?;
            if let Some(copies) = copies {
                rewrite(&extent, copies).await?;
                fabric.purge(&extent).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = repaired.await {
            tracing::debug!(extent = %extent.id, %error, "repair must wait");
        }
    }
}

async fn rewrite(extent: &Arc<Extent>, copies: Copies) -> Result<(), Error> {
    let (pool, mut record, mut holders) = (&extent.shared.pool, extent.record(), extent.holders());
    let State::Sealed { length } = record.state else { return Ok(()) };
    let wanted = copies.within(pool.places());
    if holders.is_empty() || holders.len() == wanted {
        return Ok(());
    } else if holders.len() < wanted {
        let has_room = |member: &&Arc<Member>| {
            let space = member.space();
            let is_other_place = member.is_healthy() && holders.iter().all(|holder| holder.place() != member.place());
            is_other_place
                && space.used_bytes + u64::from(record.file_bytes) + space.capacity_bytes / FREE_FRACTION_MIN
                    < space.capacity_bytes
        };
        pool.members.iter().find(has_room).ok_or(Error::NoSpace)?;
        let targets = pool.book(extent.id, record.stream, record.file_bytes, copies, &holders)?;
        for target in &targets {
            record.replicas.retain(|&disk| disk != target.record.id);
            record.doomed.push(target.record.id);
        }
        extent.store(Transaction::default(), record.clone()).await?;
        for target in &targets {
            copy(extent, length, target).await?;
        }
        holders.extend(targets);
    }
    let is_whole = level(extent, length, holders.clone()).await?;
    let mut kept: Vec<_> = holders.iter().take(wanted).map(|holder| holder.record.id).collect();
    if !is_whole {
        // A disk that is away may have what these lack.
        kept.extend(
            record.replicas.iter().filter(|&&disk| pool.member(disk).is_some_and(|member| !member.is_healthy())),
        );
    }
    record.keep_only(kept);
    extent.store(Transaction::default(), record).await
}

/// Copies what can be read, unverified. One bad sector does not hold up the rest.
async fn copy(extent: &Extent, length: u32, target: &Member) -> Result<(), Error> {
    let blame = |error: io::Error| target.blame(&error);
    let file = target.create(extent.id, extent.status().file_bytes).await.map_err(blame)?.file;
    let read = async |offset: u32, bytes: u32| {
        for source in extent.members() {
            match extent.read_sectors(&source, offset, bytes).await {
                Ok(piece) if piece.len() == bytes as usize => return Some((offset, piece)),
                _ => {}
            }
        }
        None
    };
    for offset in (0..length + SECTOR).step_by(PIECE_BYTES as usize) {
        let bytes = PIECE_BYTES.min(length + SECTOR - offset);
        let mut pieces = Vec::from_iter(read(offset, bytes).await);
        if pieces.is_empty() {
            for sector in (offset..offset + bytes).step_by(SECTOR as usize) {
                pieces.extend(read(sector, SECTOR).await);
            }
        }
        for (offset, piece) in pieces {
            file.write(offset.into(), vec![piece], Flush::Later).await.map_err(blame)?;
        }
    }
    file.flush().await.map_err(blame)?;
    target.disk().map_err(blame)?.flush().await.map_err(blame)
}

/// Verifies every append on each of `members`, and gives them what only another has intact. Returns whether they now
/// have everything.
async fn level(extent: &Arc<Extent>, length: u32, members: Vec<Arc<Member>>) -> Result<bool, Error> {
    let (mut walk, mut is_whole) = (Walk::new(extent.clone(), members, 0, length), true);
    while let Some(step) = walk.step().await {
        let Step::Append(found) = step else {
            is_whole = false;
            continue;
        };
        let (Some(intact), lacking) = walk.compare(found.offset, found.header).await else {
            is_whole = false;
            continue;
        };
        for member in lacking.into_iter().map(|index| &walk.readers[index].member) {
            let written = async {
                member.open(extent.id).await?.write(found.offset.into(), vec![intact.clone()], Flush::Now).await
            };
            written.await.map_err(|error| member.blame(&error))?;
        }
    }
    Ok(is_whole)
}
