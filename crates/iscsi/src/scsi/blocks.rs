//! The commands on sectors that are more than one request to the volume: capacity, verification and provisioning.

use futures_util::{StreamExt, stream};
use weft_volume::{Attachment, Error, PHYSICAL_SECTOR_BYTES, SECTOR_BYTES, compare, merge};

use super::operation::locate;
use super::{Sense, counted, number};
use crate::limits::{UNMAP_AT_ONCE, UNMAP_RANGES_MAX};

const SECTOR: u64 = SECTOR_BYTES as u64;
/// Of the lists of UNMAP and GET LBA STATUS.
const LIST_HEADER_BYTES: usize = 8;
const DESCRIPTOR_BYTES: usize = 16;
/// What one descriptor can count, in whole physical sectors.
const DESCRIBED_BYTES_MAX: u64 = (1 << 32) * SECTOR - PHYSICAL_SECTOR_BYTES as u64;

pub fn capacity(cdb: &[u8; 16], size_bytes: u64) -> Vec<u8> {
    let last = (size_bytes / SECTOR).saturating_sub(1);
    if cdb[0] == 0x25 {
        return [u32::try_from(last).unwrap_or(u32::MAX), SECTOR_BYTES].map(u32::to_be_bytes).concat();
    }
    // Thin, and a hole reads as zeros.
    let geometry = [0, (PHYSICAL_SECTOR_BYTES / SECTOR_BYTES).ilog2() as u8, 0xc0, 0];
    [&last.to_be_bytes()[..], &SECTOR_BYTES.to_be_bytes(), &geometry, &[0; 16]].concat()
}

/// Reading checks the checksums. `expected` is repeated to the length of the range, unless it is empty.
pub async fn verify(volume: &Attachment, offset: u64, bytes: u32, expected: &[u8]) -> Result<(), Error> {
    let piece = |done: u64, bytes: u32| async move {
        compare(&volume.read(offset + done, bytes).await?, expected, done as usize)
    };
    // One at a time, so that the first difference is the one reported.
    volume.in_pieces(offset, bytes, 1, piece).await
}

/// The offsets and lengths in an UNMAP's list, without the empty ones.
pub fn unmapped(list: &[u8], size_bytes: u64) -> Result<Vec<(u64, u64)>, Sense> {
    let Some((header, descriptors)) = list.split_at_checked(LIST_HEADER_BYTES) else {
        return if list.is_empty() { Ok(Vec::new()) } else { Err(Sense::PARAMETER_LIST_LENGTH) };
    };
    let descriptors =
        descriptors.chunks_exact(DESCRIPTOR_BYTES).take(number(&header[2..4]) as usize / DESCRIPTOR_BYTES);
    if descriptors.len() > UNMAP_RANGES_MAX {
        return Err(Sense::INVALID_FIELD_IN_PARAMETERS);
    }
    let ranges = descriptors.map(|it| locate(number(&it[..8]), number(&it[8..12]) as u32, size_bytes));
    ranges.filter(|range| !matches!(range, Ok((_, 0)))).collect()
}

pub async fn unmap(volume: &Attachment, ranges: Vec<(u64, u64)>) -> Result<(), Error> {
    let zeroings = stream::iter(ranges).map(|(offset, bytes)| volume.zero(offset, bytes));
    merge(zeroings.buffer_unordered(UNMAP_AT_ONCE).collect::<Vec<_>>().await)
}

/// The most that [`unmap`] holds for a list of this length. A range under way counts as a small request.
pub fn unmap_memory_bytes(list_bytes: u32) -> u32 {
    ((list_bytes as usize / DESCRIPTOR_BYTES).min(UNMAP_AT_ONCE) * weft_socket::SMALL_BYTES) as u32
}

/// GET LBA STATUS. The first descriptor starts at the very sector that was asked for, as SBC-3 demands.
pub async fn status(volume: &Attachment, cdb: &[u8; 16], bytes_max: u32, size_bytes: u64) -> Result<Vec<u8>, Error> {
    let mut offset = number(&cdb[2..10]) * SECTOR;
    let runs = volume.map(offset, size_bytes.saturating_sub(offset).min(DESCRIBED_BYTES_MAX)).await?;
    let count_max = ((bytes_max as usize).saturating_sub(LIST_HEADER_BYTES) / DESCRIPTOR_BYTES).max(1);
    let mut list = vec![0; LIST_HEADER_BYTES - 4];
    for run in runs.iter().take(count_max) {
        list.extend((offset / SECTOR).to_be_bytes());
        list.extend(((run.bytes / SECTOR) as u32).to_be_bytes());
        list.extend([run.is_hole.into(), 0, 0, 0]);
        offset += run.bytes;
    }
    Ok(counted(&[], &list))
}
