//! One node of a tree, searched in the form in which it is stored.
//!
//! A leaf maps the start of each span to an entry. A page above maps the first key of each child to that child, which
//! owns all keys up to the next child's. No span reaches out of its leaf's keys.
//!
//! Layout: version, level, key width, count (2 bytes); each key less the first, in `width` bytes; the first key (16);
//! `count + 1` offsets of values (2 each); the values. All numbers are little-endian.

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use weft_coordinator::record;
use weft_fabric::Address;

use crate::Error;
use crate::entry::{Entry, Generation, Value};
use crate::key::Span;

const NAME: &str = "index page";
const VERSION: u8 = 1;
const HEAD_BYTES: usize = 5;
const KEY_BYTES: usize = size_of::<u128>();

/// A reference to a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Child {
    pub address: Address,
    pub bytes: u32,
    #[serde(with = "postcard::fixint::le")]
    pub checksum: u32,
    /// 0 for a leaf.
    pub level: u8,
    /// No entry below is newer, so a search for changes can pass the page by.
    pub generation: Generation,
}

pub(crate) struct Page {
    bytes: Bytes,
    first_key: u128,
    width: usize,
    count: usize,
}

impl Page {
    pub fn parse(bytes: Bytes) -> Result<Self, Error> {
        let Some(&[version, _, width, low, high]) = bytes.first_chunk() else { Err(record::Error::Malformed(NAME))? };
        if version > VERSION {
            Err(record::Error::Newer { name: NAME, version })?;
        }
        let mut page = Self { bytes, first_key: 0, width: width.into(), count: u16::from_le_bytes([low, high]).into() };
        let is_sound = page.count > 0
            && (1..=KEY_BYTES).contains(&page.width)
            && page.offsets_start() + 2 * (page.count + 1) <= page.bytes.len()
            && (0..=page.count).map(|index| page.offset(index)).is_sorted()
            && page.offset(page.count) == page.bytes.len();
        if !is_sound {
            Err(record::Error::Malformed(NAME))?;
        }
        page.first_key = (&page.bytes[page.offsets_start() - KEY_BYTES..]).get_u128_le();
        Ok(page)
    }

    /// Stands in for a page that owned `span` and has no good copy.
    pub fn lost(span: Span) -> Self {
        let mut builder = PageBuilder::default();
        builder.push(span.start, 0, |out| Entry { span, generation: 0, value: Value::Lost }.encode(out));
        builder.take(0, usize::MAX).0
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn is_leaf(&self) -> bool {
        self.bytes[1] == 0
    }

    pub fn count(&self) -> usize {
        self.count
    }

    fn offsets_start(&self) -> usize {
        HEAD_BYTES + self.count * self.width + KEY_BYTES
    }

    fn offset(&self, index: usize) -> usize {
        (&self.bytes[self.offsets_start() + 2 * index..]).get_u16_le().into()
    }

    pub fn key(&self, index: usize) -> u128 {
        // The first key follows the others so that this load stays inside the page.
        let loaded = (&self.bytes[HEAD_BYTES + index * self.width..]).get_u128_le();
        self.first_key.wrapping_add(loaded & (u128::MAX >> (8 * (KEY_BYTES - self.width))))
    }

    pub fn value(&self, index: usize) -> &[u8] {
        &self.bytes[self.offset(index)..self.offset(index + 1)]
    }

    /// The last index whose key is not above `key`, or 0.
    pub fn floor(&self, key: u128) -> usize {
        let (mut index, mut count) = (0, self.count);
        while count > 1 {
            let half = count / 2;
            index = std::hint::select_unpredictable(self.key(index + half) <= key, index + half, index);
            count -= half;
        }
        index
    }

    pub fn span(&self, index: usize) -> Result<Span, Error> {
        Entry::decode_span(self.key(index), self.value(index))
    }

    pub fn entry(&self, index: usize) -> Result<Entry, Error> {
        Entry::decode(self.key(index), self.value(index))
    }

    /// A child of a page that owns `bounds`, and the keys that the child owns.
    pub fn child(&self, index: usize, bounds: Span) -> Result<(Child, Span), Error> {
        let start = if index == 0 { bounds.start } else { self.key(index) };
        let end = if index + 1 == self.count { bounds.end } else { self.key(index + 1) };
        Ok((postcard::from_bytes(self.value(index))?, Span { start, end }))
    }
}

/// Collects keys in order, and gives them out as pages.
#[derive(Default)]
pub(crate) struct PageBuilder {
    slots: Vec<Slot>,
    values: Vec<u8>,
}

struct Slot {
    key: u128,
    value_start: usize,
    generation: Generation,
}

/// A guess at the key and offset of one value.
const SLOT_BYTES: usize = 8;

impl PageBuilder {
    pub fn estimated_bytes(&self) -> usize {
        self.values.len() + self.slots.len() * SLOT_BYTES
    }

    pub fn push(&mut self, key: u128, generation: Generation, write_value: impl FnOnce(&mut Vec<u8>)) {
        assert!(self.slots.last().is_none_or(|last| last.key < key));
        self.slots.push(Slot { key, value_start: self.values.len(), generation });
        write_value(&mut self.values);
    }

    /// Makes a page of the first `bytes` or so, and gives its newest generation too.
    pub fn take(&mut self, level: u8, bytes: usize) -> (Page, Generation) {
        let within =
            self.slots.iter().enumerate().take_while(|(index, slot)| slot.value_start + index * SLOT_BYTES < bytes);
        // With fewer than two children each, the levels above the leaves would never get narrower.
        let count = within.count().max(1 + usize::from(level > 0)).min(self.slots.len());
        let values_end = self.slots.get(count).map_or(self.values.len(), |slot| slot.value_start);
        let slots = &self.slots[..count];
        let first_key = slots[0].key;
        let width = (slots[count - 1].key - first_key).max(1).ilog2() as usize / 8 + 1;
        let values_start = HEAD_BYTES + count * width + KEY_BYTES + 2 * (count + 1);
        assert!(values_start + values_end <= u16::MAX.into());

        let mut out = Vec::with_capacity(values_start + values_end);
        out.put_slice(&[VERSION, level, width as u8]);
        out.put_u16_le(count as u16);
        for slot in slots {
            out.extend_from_slice(&(slot.key - first_key).to_le_bytes());
            out.truncate(out.len() - (KEY_BYTES - width));
        }
        out.put_u128_le(first_key);
        for start in slots.iter().map(|slot| slot.value_start).chain([values_end]) {
            out.extend_from_slice(&((values_start + start) as u16).to_le_bytes());
        }
        out.extend_from_slice(&self.values[..values_end]);

        self.values.drain(..values_end);
        let generation = self.slots.drain(..count).map(|slot| slot.generation).max().unwrap_or(0);
        self.slots.iter_mut().for_each(|slot| slot.value_start -= values_end);
        (Page { bytes: out.into(), first_key, width, count }, generation)
    }
}
