//! Walking a damaged shard while it is in use: in short steps, and past the parts of the index that cannot be read.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, RangeInclusive};

use crate::entry::{Entry, Item, Value};
use crate::in_flight::Token;
use crate::key::Span;
use crate::{Error, Key, Sequence, Shard};

/// Read under one hold of the shard's lock.
const STEP_ENTRIES: usize = 1024;
/// Each may be a megabyte.
const READS_AT_ONCE: usize = 8;
/// Nothing says where an unreadable page's keys end, so they are passed in leaps that double. The first is a part of
/// what one page holds of a directory with a million names.
const FIRST_LEAP_KEYS: u128 = 1 << 48;

pub struct Survey<'a> {
    shard: &'a Shard,
    rest: Span,
    leap_keys: u128,
    /// Some keys were passed over, because the index cannot be read there.
    pub is_partial: bool,
}

impl Shard {
    /// Sees durable changes only. Each step sees the shard as it is then.
    pub fn survey(&self, keys: RangeInclusive<Key>) -> Survey<'_> {
        let rest = Span { start: keys.start().0, end: keys.end().0.saturating_add(1) };
        Survey { shard: self, rest, leap_keys: FIRST_LEAP_KEYS, is_partial: false }
    }
}

impl Survey<'_> {
    /// The items of the next step, or `None` at the end.
    pub async fn items(&mut self) -> Result<Option<Vec<(Key, Item)>>, Error> {
        let item = |entry: Entry| match entry.value {
            Value::Item(item) => Some((Key(entry.span.start), item)),
            _ => None,
        };
        Ok(self.step().await?.map(|(entries, _)| entries.into_iter().filter_map(item).collect()))
    }

    /// The objects of the next step that have data in `extents` which the disks do not give, or `None` at the end.
    /// No object is given twice.
    pub async fn unreadable_objects(&mut self, extents: &BTreeSet<Sequence>) -> Result<Option<Vec<u64>>, Error> {
        let Some((entries, _token)) = self.step().await? else { return Ok(None) };
        let is_suspect = |entry: &&Entry| entry.pointer().is_some_and(|to| extents.contains(&to.stored.address.extent));
        let suspects: Vec<_> = entries.iter().filter(is_suspect).collect();
        let object_end = |entry: &Entry| (entry.span.start | u128::from(u64::MAX)).saturating_add(1);
        let mut objects = Vec::new();
        for pieces in suspects.chunk_by(|piece, next| object_end(piece) == object_end(next)) {
            if !self.can_read(pieces).await? {
                objects.push(Key(pieces[0].span.start).object());
                self.rest = self.rest.from(object_end(pieces[0]));
            }
        }
        Ok(Some(objects))
    }

    async fn can_read(&self, pieces: &[&Entry]) -> Result<bool, Error> {
        for pieces in pieces.chunks(READS_AT_ONCE) {
            match self.shard.load(pieces, false).await.into_iter().find_map(Result::err) {
                Some(Error::Closed) => return Err(Error::Closed),
                Some(_) => return Ok(false),
                None => {}
            }
        }
        Ok(true)
    }

    /// The token keeps the extents that the entries point into.
    async fn step(&mut self) -> Result<Option<(Vec<Entry>, Token)>, Error> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        self.shard.world().yield_now().await;
        let read = self.shard.read_durable(|view| {
            let mut entries = Vec::new();
            let visited = view.visit(self.rest, |entry, _| {
                entries.push(entry);
                if entries.len() < STEP_ENTRIES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            Ok((entries, visited, view.token()))
        });
        let (entries, visited, token) = read.await?;
        match (entries.last(), visited) {
            (_, Err(Error::Closed)) => return Err(Error::Closed),
            (Some(last), _) => (self.rest.start, self.leap_keys) = (last.span.end, FIRST_LEAP_KEYS),
            (None, Ok(())) => self.rest.start = self.rest.end,
            (None, Err(_)) => {
                self.rest.start = (self.rest.start | (self.leap_keys - 1)).saturating_add(1);
                (self.leap_keys, self.is_partial) = (self.leap_keys.saturating_mul(2), true);
            }
        }
        Ok(Some((entries, token)))
    }
}
