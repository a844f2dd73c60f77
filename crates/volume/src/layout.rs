//! Where a volume lies in its shard's index. Its spaces are apart from a file system's, so a shard tells which it holds.

use std::ops::ControlFlow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_shard::{Error, ITEM_BYTES_MAX, Key, Transaction, View};

use crate::call::{Once, Writer};
use crate::reservation::Reservations;

const ROOT: u8 = 0x40;
/// By node and slot: the last request there that must not run twice, and its result.
const RESULTS: u8 = 0x41;
/// Object 0, by byte.
const DATA: u8 = 0x42;

/// An object of the root space. Its bytes fill as many items as they need.
#[derive(Clone, Copy)]
pub enum Root {
    Header = 0,
    Description = 1,
    Writer = 2,
    Reservations = 3,
}

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub size_bytes: u64,
}

impl Record for Header {
    const NAME: &'static str = "volume header";
    const VERSION: u8 = 1;
}

impl Record for Writer {
    const NAME: &'static str = "volume's last writer";
    const VERSION: u8 = 1;
}

impl Record for Reservations {
    const NAME: &'static str = "list of reservations";
    const VERSION: u8 = 1;
}

pub fn data(offset: u64) -> Key {
    Key::new(DATA, 0, offset)
}

pub fn result(node: u64, once: Once) -> Key {
    Key::new(RESULTS, node >> 8, once.slot.into())
}

impl Root {
    fn key(self, index: usize) -> Key {
        Key::new(ROOT, self as u64, index as u64)
    }

    pub fn load(self, view: &mut View) -> Result<Option<Vec<u8>>, Error> {
        let mut bytes = Vec::new();
        view.scan(self.key(0), u64::MAX, |_, item| {
            bytes.extend_from_slice(item);
            ControlFlow::Continue(())
        })?;
        Ok((!bytes.is_empty()).then_some(bytes))
    }

    pub fn store(self, txn: &mut Transaction, bytes: &[u8]) -> Result<(), Error> {
        txn.erase(self.key(0), u64::MAX);
        bytes.chunks(ITEM_BYTES_MAX).enumerate().try_for_each(|(index, item)| txn.put(self.key(index), item))
    }
}

impl Once {
    /// What the request gave, if it has changed something already.
    pub fn result<T: DeserializeOwned>(self, view: &mut View, key: Key) -> Result<Option<T>, Error> {
        let Some(item) = view.get(key)? else { return Ok(None) };
        let (id, result) = postcard::take_from_bytes::<u64>(&item)?;
        Ok((id == self.id).then(|| postcard::from_bytes(result)).transpose()?)
    }

    pub fn remember(self, txn: &mut Transaction, key: Key, result: &impl Serialize) -> Result<(), Error> {
        txn.put(key, &postcard::to_stdvec(&(self.id, result))?)
    }
}
