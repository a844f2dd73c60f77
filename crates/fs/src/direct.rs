//! A read whose bytes do not pass through the share's owner: that gives directions, and any node follows them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weft_shard::{Engine, Pointers, ShardId, View};

use crate::data::readable;
use crate::error::Result;
use crate::layout::Space;
use crate::limits::FILE_BYTES_MAX;
use crate::{Attributes, Caller, Fs, Read};

/// What a node asks of the owner.
#[derive(Clone, Serialize, Deserialize)]
pub struct Inquiry {
    pub offset: u64,
    pub count: u32,
    /// What the reader is expected to want next.
    ahead: Range<u64>,
}

/// All that [`Fs::read`] would have given at one moment, with pointers in place of the bytes.
#[derive(Serialize, Deserialize)]
pub struct Directions {
    attributes: Attributes,
    count: u32,
    end: bool,
    pointers: Pointers,
    ahead: Vec<Pointers>,
}

impl Inquiry {
    /// `engine` is the asking node's, which notices sequential readers.
    pub fn new(engine: &Engine, shard: u64, inode: u64, offset: u64, count: u32) -> Self {
        let from = Space::Data.key(inode, offset.min(FILE_BYTES_MAX));
        Self { offset, count, ahead: engine.foresee(ShardId(shard), from, count) }
    }
}

impl Fs {
    /// Checks what [`Fs::read`] checks. `None` if that must be used, or if it would give less than `count_min`.
    pub async fn directions(
        &self,
        caller: &Caller,
        inode: u64,
        asked: &Inquiry,
        count_min: u32,
    ) -> Result<Option<Directions>> {
        self.view(|view: &mut View| {
            let (file, count, end) = readable(view, caller, inode, asked.offset, asked.count)?;
            if count < count_min.max(1) {
                return Ok(None);
            }
            let Some(pointers) = view.point(Space::Data.key(inode, asked.offset), count)? else { return Ok(None) };
            let attributes = file.attributes();
            let ahead = match asked.ahead.end.min(attributes.size_bytes).saturating_sub(asked.ahead.start) {
                0 => Vec::new(),
                bytes => view.point_ahead(Space::Data.key(inode, asked.ahead.start), bytes),
            };
            Ok(Some(Directions { attributes, count, end, pointers, ahead }))
        })
        .await
    }
}

impl Directions {
    /// Reads the replicas. After `None` the owner must be asked for the bytes.
    pub async fn follow(self, engine: &Engine) -> Option<Read> {
        let Self { attributes, count, end, pointers, ahead } = self;
        ahead.into_iter().for_each(|pointers| engine.prefetch(pointers));
        Some(Read { attributes, chunks: engine.fetch(&pointers).await?, count, end })
    }
}
