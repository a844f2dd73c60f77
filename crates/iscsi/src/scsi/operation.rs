//! What a command descriptor block asks for, and how much data and memory that takes.

use weft_volume::reservation::Access;
use weft_volume::{PIECE_BYTES, SECTOR_BYTES};

use super::commands::{Entry, Name};
use super::reservations::{FULL_STATUS_BYTES_MAX, PARAMETER_BYTES, Service};
use super::{Sense, blocks, number};
use crate::limits::{SAME_BYTES_MAX, TRANSFER_BYTES_MAX};

/// Offsets and lengths are in bytes, and lie inside the volume.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Read {
        offset: u64,
        bytes: u32,
    },
    Write {
        offset: u64,
        bytes: u32,
    },
    /// The initiator sends nothing, one sector to compare each with, or all.
    Verify {
        offset: u64,
        bytes: u32,
        sent_bytes: u32,
    },
    /// Without a pattern it writes zeros.
    WriteSame {
        offset: u64,
        bytes: u32,
        has_pattern: bool,
    },
    CompareAndWrite {
        offset: u64,
        bytes: u32,
    },
    Unmap {
        list_bytes: u32,
    },
    /// There is nothing to do, if reservations permit it.
    Check(Access),
    Reserve,
    Release,
    ReserveOut(Service),
    /// Its answer is cut to `bytes_max`.
    Report {
        name: Name,
        cdb: [u8; 16],
        bytes_max: u32,
        has_unit: bool,
    },
}

impl Operation {
    pub fn parse(cdb: &[u8; 16], size_bytes: u64) -> Result<Self, Sense> {
        let entry = Entry::of(cdb)?;
        let (address, length) = match entry.cdb_bytes() {
            6 => (&cdb[1..4], &cdb[4..5]),
            10 => (&cdb[2..6], &cdb[7..9]),
            12 => (&cdb[2..6], &cdb[6..10]),
            _ => (&cdb[2..10], &cdb[10..14]),
        };
        let (address, length) = (number(address), number(length) as u32);
        let sectors = if entry.cdb_bytes() == 6 && length == 0 { 256 } else { length };
        let span = |bytes_max: u32| match locate(address, sectors, size_bytes)? {
            (offset, bytes) if bytes <= bytes_max.into() => Ok((offset, bytes as u32)),
            _ => Err(Sense::INVALID_FIELD_IN_CDB),
        };
        let check = |access| locate(address, sectors, size_bytes).map(|_| Self::Check(access));
        let report = |bytes_max| Ok(Self::Report { name: entry.name, cdb: *cdb, bytes_max, has_unit: true });
        match entry.name {
            Name::Read | Name::Verify if sectors == 0 => check(Access::Read),
            Name::Write if sectors == 0 => check(Access::Write),
            Name::Read => span(TRANSFER_BYTES_MAX).map(|(offset, bytes)| Self::Read { offset, bytes }),
            Name::Write => span(TRANSFER_BYTES_MAX).map(|(offset, bytes)| Self::Write { offset, bytes }),
            Name::Verify => {
                let (offset, bytes) = span(TRANSFER_BYTES_MAX)?;
                let sent_bytes = [Some(0), Some(bytes), None, Some(SECTOR_BYTES)][usize::from(cdb[1] >> 1 & 3)];
                Ok(Self::Verify { offset, bytes, sent_bytes: sent_bytes.ok_or(Sense::INVALID_FIELD_IN_CDB)? })
            }
            // It would mean all up to the end.
            Name::WriteSame if sectors == 0 => Err(Sense::INVALID_FIELD_IN_CDB),
            Name::WriteSame => span(SAME_BYTES_MAX).map(|(offset, bytes)| Self::WriteSame {
                offset,
                bytes,
                has_pattern: cdb[1] & 1 == 0,
            }),
            Name::CompareAndWrite => span(u32::MAX).map(|(offset, bytes)| Self::CompareAndWrite { offset, bytes }),
            Name::Unmap => Ok(Self::Unmap { list_bytes: length }),
            Name::Prefetch => check(Access::Read),
            Name::SynchronizeCache => check(Access::Write),
            // A volume that other hosts may use is never stopped.
            Name::StartStopUnit => Ok(Self::Check(if cdb[4] & 0xf1 == 1 { Access::Probe } else { Access::Write })),
            Name::TestUnitReady => Ok(Self::Check(Access::Probe)),
            Name::Reserve => Ok(Self::Reserve),
            Name::Release => Ok(Self::Release),
            Name::ReserveOut => Service::parse(cdb).map(Self::ReserveOut),
            Name::GetLbaStatus => locate(address, 1, size_bytes).and_then(|_| report(length)),
            Name::ReadCapacity if entry.cdb_bytes() == 10 => report(8),
            Name::Inquiry => report(number(&cdb[3..5]) as u32),
            Name::ReadCapacity
            | Name::RequestSense
            | Name::ModeSense
            | Name::ReportLuns
            | Name::ReportOperations
            | Name::ReserveIn => report(length),
        }
    }

    /// How much data it needs from the initiator.
    pub fn wanted_bytes(&self) -> u32 {
        match *self {
            Self::Write { bytes, .. } | Self::Verify { sent_bytes: bytes, .. } | Self::Unmap { list_bytes: bytes } => {
                bytes
            }
            Self::WriteSame { has_pattern: true, .. } => SECTOR_BYTES,
            Self::CompareAndWrite { bytes, .. } => 2 * bytes,
            Self::ReserveOut(_) => PARAMETER_BYTES,
            _ => 0,
        }
    }

    pub fn gives_data(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::Report { bytes_max: 1.., .. })
    }

    /// How much it takes of what the initiator has. Only a write makes do with less, and stores the sectors that come.
    pub fn accepted_bytes(&self, offered_bytes: u32) -> Result<u32, Sense> {
        let wanted_bytes = self.wanted_bytes();
        match self {
            _ if offered_bytes == wanted_bytes => Ok(wanted_bytes),
            Self::WriteSame { .. } | Self::CompareAndWrite { .. } => Err(Sense::INVALID_FIELD_IN_CDB),
            _ if offered_bytes > wanted_bytes => Ok(wanted_bytes),
            Self::Write { .. } if offered_bytes.is_multiple_of(SECTOR_BYTES) => Ok(offered_bytes),
            _ => Err(Sense::INVALID_FIELD_IN_COMMAND_UNIT),
        }
    }

    /// The most that it holds, apart from small answers and the data that came with the command.
    pub fn memory_bytes(&self, immediate_bytes: usize) -> usize {
        let gathered_bytes = Some(self.wanted_bytes() as usize).filter(|&bytes| bytes > immediate_bytes).unwrap_or(0);
        let own_bytes = match *self {
            Self::Read { bytes, .. } | Self::Verify { bytes, .. } | Self::CompareAndWrite { bytes, .. } => bytes,
            // Its pieces are copies.
            Self::Write { bytes, .. } if bytes > PIECE_BYTES => bytes,
            Self::WriteSame { bytes, has_pattern: true, .. } => bytes.min(PIECE_BYTES),
            Self::Unmap { list_bytes } => blocks::unmap_memory_bytes(list_bytes),
            Self::Report { name: Name::ReserveIn | Name::GetLbaStatus, bytes_max, .. } => {
                bytes_max.min(FULL_STATUS_BYTES_MAX)
            }
            _ => 0,
        };
        gathered_bytes + own_bytes as usize
    }
}

/// The offset and the length in bytes.
pub fn locate(address: u64, sectors: u32, size_bytes: u64) -> Result<(u64, u64), Sense> {
    let sector_bytes = u64::from(SECTOR_BYTES);
    match address.saturating_add(sectors.into()) <= size_bytes / sector_bytes {
        true => Ok((address * sector_bytes, u64::from(sectors) * sector_bytes)),
        false => Err(Sense::OUT_OF_RANGE),
    }
}
