//! The commands that a volume knows. One table checks their reserved bits, and answers REPORT SUPPORTED OPERATION CODES.

use super::{Sense, counted, number};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    Read,
    Write,
    Verify,
    WriteSame,
    CompareAndWrite,
    Unmap,
    Prefetch,
    SynchronizeCache,
    GetLbaStatus,
    ReadCapacity,
    StartStopUnit,
    TestUnitReady,
    RequestSense,
    Inquiry,
    ModeSense,
    ReportLuns,
    ReportOperations,
    Reserve,
    Release,
    ReserveIn,
    ReserveOut,
}

pub struct Entry {
    pub name: Name,
    action: Option<u8>,
    /// The operation code, and then the bits that may be set, up to the control byte.
    usage: &'static [u8],
}

const X: u8 = 0xff;
const ACTION: u8 = 0x1f;
/// A group number is a hint.
const GROUP: u8 = 0x3f;
/// NACA, and the obsolete bits of linked commands.
const REFUSED_CONTROL: u8 = 0x07;
/// Its length, and no figures.
const TIMEOUTS: [u8; 12] = [0, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

const fn plain(name: Name, usage: &'static [u8]) -> Entry {
    Entry { name, action: None, usage }
}

const fn action(name: Name, action: u8, usage: &'static [u8]) -> Entry {
    Entry { name, action: Some(action), usage }
}

const RESERVE_IN: &[u8] = &[0x5e, ACTION, 0, 0, 0, 0, 0, X, X];
const RESERVE_OUT: &[u8] = &[0x5f, ACTION, X, 0, 0, X, X, X, X];

/// The frequent ones first. A write is checksummed and durable when it is answered, which is all that WRITE AND VERIFY
/// could find out.
const TABLE: &[Entry] = &[
    plain(Name::Read, &[0x28, 0x1e, X, X, X, X, GROUP, X, X]),
    plain(Name::Write, &[0x2a, 0x1a, X, X, X, X, GROUP, X, X]),
    plain(Name::Read, &[0x88, 0x1e, X, X, X, X, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::Write, &[0x8a, 0x1a, X, X, X, X, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::Read, &[0x08, 0x1f, X, X, X]),
    plain(Name::Write, &[0x0a, 0x1f, X, X, X]),
    plain(Name::Read, &[0xa8, 0x1e, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::Write, &[0xaa, 0x1a, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::Write, &[0x2e, 0x12, X, X, X, X, GROUP, X, X]),
    plain(Name::Write, &[0xae, 0x12, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::Write, &[0x8e, 0x12, X, X, X, X, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::Verify, &[0x2f, 0x16, X, X, X, X, GROUP, X, X]),
    plain(Name::Verify, &[0xaf, 0x16, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::Verify, &[0x8f, 0x16, X, X, X, X, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::WriteSame, &[0x41, 0x08, X, X, X, X, GROUP, X, X]),
    plain(Name::WriteSame, &[0x93, 0x09, X, X, X, X, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::CompareAndWrite, &[0x89, 0x1a, X, X, X, X, X, X, X, X, 0, 0, 0, X, GROUP]),
    plain(Name::Unmap, &[0x42, 0, 0, 0, 0, 0, GROUP, X, X]),
    plain(Name::Prefetch, &[0x34, 0x02, X, X, X, X, GROUP, X, X]),
    plain(Name::Prefetch, &[0x90, 0x02, X, X, X, X, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::SynchronizeCache, &[0x35, 0x06, X, X, X, X, GROUP, X, X]),
    plain(Name::SynchronizeCache, &[0x91, 0x06, X, X, X, X, X, X, X, X, X, X, X, X, GROUP]),
    plain(Name::ReadCapacity, &[0x25, 0, X, X, X, X, 0, 0, 0x01]),
    action(Name::ReadCapacity, 0x10, &[0x9e, ACTION, X, X, X, X, X, X, X, X, X, X, X, X, 0x01]),
    action(Name::GetLbaStatus, 0x12, &[0x9e, ACTION, X, X, X, X, X, X, X, X, X, X, X, X, 0]),
    plain(Name::StartStopUnit, &[0x1b, 0x01, 0, 0x0f, 0xf5]),
    plain(Name::TestUnitReady, &[0x00, 0, 0, 0, 0]),
    plain(Name::RequestSense, &[0x03, 0x01, 0, 0, X]),
    plain(Name::Inquiry, &[0x12, 0x01, X, X, X]),
    plain(Name::ModeSense, &[0x1a, 0x08, X, X, X]),
    plain(Name::ModeSense, &[0x5a, 0x18, X, X, 0, 0, 0, X, X]),
    plain(Name::ReportLuns, &[0xa0, 0, X, 0, 0, 0, X, X, X, X, 0]),
    action(Name::ReportOperations, 0x0c, &[0xa3, ACTION, 0x87, X, X, X, X, X, X, X, 0]),
    plain(Name::Reserve, &[0x16, 0, 0, 0, 0]),
    plain(Name::Release, &[0x17, 0, 0, 0, 0]),
    action(Name::ReserveIn, 0, RESERVE_IN),
    action(Name::ReserveIn, 1, RESERVE_IN),
    action(Name::ReserveIn, 2, RESERVE_IN),
    action(Name::ReserveIn, 3, RESERVE_IN),
    action(Name::ReserveOut, 0, RESERVE_OUT),
    action(Name::ReserveOut, 1, RESERVE_OUT),
    action(Name::ReserveOut, 2, RESERVE_OUT),
    action(Name::ReserveOut, 3, RESERVE_OUT),
    action(Name::ReserveOut, 4, RESERVE_OUT),
    action(Name::ReserveOut, 5, RESERVE_OUT),
    action(Name::ReserveOut, 6, RESERVE_OUT),
];

fn with_code(code: u8) -> impl Iterator<Item = &'static Entry> {
    TABLE.iter().filter(move |entry| entry.usage[0] == code)
}

impl Entry {
    pub fn of(cdb: &[u8; 16]) -> Result<&'static Self, Sense> {
        let Some(entry) = with_code(cdb[0]).find(|entry| entry.action.is_none_or(|it| it == cdb[1] & ACTION)) else {
            return Err(with_code(cdb[0])
                .next()
                .map_or(Sense::INVALID_OPERATION_CODE, |_| Sense::INVALID_FIELD_IN_CDB));
        };
        let stray = cdb.iter().zip(entry.usage).fold(0, |stray, (byte, used)| stray | (byte & !used));
        if stray | (cdb[entry.usage.len()] & REFUSED_CONTROL) == 0 {
            Ok(entry)
        } else {
            Err(Sense::INVALID_FIELD_IN_CDB)
        }
    }

    pub fn cdb_bytes(&self) -> u8 {
        self.usage.len() as u8 + 1
    }
}

pub fn report(cdb: &[u8; 16]) -> Result<Vec<u8>, Sense> {
    let (has_timeouts, code, action) = (cdb[2] >> 7, cdb[3], number(&cdb[4..6]));
    let timeouts = &TIMEOUTS[..TIMEOUTS.len() * usize::from(has_timeouts)];
    let has_actions = with_code(code).next().map(|entry| entry.action.is_some());
    match (cdb[2] & 0x07, has_actions) {
        (0, _) => {
            let describe = |entry: &Entry| {
                let (action, flags) = (entry.action.unwrap_or(0), has_timeouts << 1 | u8::from(entry.action.is_some()));
                [&[entry.usage[0], 0, 0, action, 0, flags, 0, entry.cdb_bytes()], timeouts].concat()
            };
            Ok(counted(&[], &Vec::from_iter(TABLE.iter().flat_map(describe))))
        }
        (1, Some(true)) | (2, Some(false)) | (4.., _) => Err(Sense::invalid_field(2)),
        _ => Ok(match with_code(code).find(|entry| entry.action.is_none_or(|it| u64::from(it) == action)) {
            Some(entry) => {
                let header = [0, has_timeouts << 7 | 3, 0, entry.cdb_bytes()];
                let first = [code, entry.action.unwrap_or(entry.usage[1])];
                [&header[..], &first, &entry.usage[2..], &[0], timeouts].concat()
            }
            None => vec![0, 1, 0, 0],
        }),
    }
}
