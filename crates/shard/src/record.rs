//! The summary of a journal or data append: a numbered list of entries.
//!
//! A journal record is replayed. In a data extent the list only tells the cleaner which keys may point into the append.

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::{Address, Sequence};

use crate::Error;
use crate::entry::{Entry, put};

/// Records are numbered from 1 in each shard. Data appends have 0.
pub(crate) type RecordNumber = u64;

/// An address in an append that is not acknowledged yet names the append by a small number in place of an extent. Only
/// this one, for the payload that a record comes with, is ever stored.
pub(crate) const OWN_PAYLOAD: Sequence = Sequence(0);

/// Gives a pointer its final address. `payloads` lists where the appends that it may name have landed.
pub(crate) fn resolve(entry: &mut Entry, payloads: &[Address]) {
    if let Some(pointer) = entry.pointer_mut()
        && let Address { extent, offset } = pointer.stored.address
        && let Some(payload) = payloads.get(extent.0 as usize)
    {
        pointer.stored.address = payload.plus(offset);
    }
}

#[derive(Serialize, Deserialize)]
struct Head {
    number: RecordNumber,
}

impl Record for Head {
    const NAME: &'static str = "journal record";
    const VERSION: u8 = 1;
}

/// The entries must be in order. Each is stored as its distance from the one before, its length in bytes, and itself.
pub(crate) fn encode(
    number: RecordNumber,
    entries: impl IntoIterator<Item = impl std::borrow::Borrow<Entry>>,
) -> Vec<u8> {
    let (mut out, mut encoded, mut position) = (Head { number }.encode(), Vec::new(), 0);
    for entry in entries {
        let entry = entry.borrow();
        encoded.clear();
        entry.encode(&mut encoded);
        put(&(entry.span.start - position, encoded.len()), &mut out);
        out.extend_from_slice(&encoded);
        position = entry.span.end;
    }
    out
}

pub(crate) fn decode(summary: &[u8], payload: Address) -> Result<(RecordNumber, Vec<Entry>), Error> {
    let head = Head::decode(summary)?;
    let (mut rest, mut entries, mut position) = (&summary[head.encode().len()..], Vec::new(), 0u128);
    while !rest.is_empty() {
        let (distance, encoded);
        ((distance, encoded), rest) = postcard::take_from_bytes::<(u128, &[u8])>(rest)?;
        let mut entry = Entry::decode(position.saturating_add(distance), encoded)?;
        resolve(&mut entry, &[payload]);
        position = entry.span.end;
        entries.push(entry);
    }
    Ok((head.number, entries))
}
