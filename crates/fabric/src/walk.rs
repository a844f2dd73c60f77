//! Reading an extent's appends in order, each from whichever replica has it intact, and on past damage.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::append::{Header, Kind, SECTOR};
use crate::catalogue::State;
use crate::member::Member;
use crate::request::Fault;
use crate::{Address, Error, Extent};

/// Read at once among small appends, and while searching for the next one.
const WINDOW_BYTES: u32 = 1 << 20;
/// After an append this long, skipping the next payload is quicker than reading through it.
const LONG_APPEND_BYTES: u32 = 256 << 10;

pub struct Walk {
    extent: Arc<Extent>,
    pub(crate) readers: Vec<Reader>,
    offset: u32,
    end: u32,
    window_bytes: u32,
}

pub enum Step {
    Append(Found),
    /// No replica has an append that starts in this range.
    Gap {
        offset: u32,
        bytes: u32,
    },
}

/// An append whose header and summary are intact. Its payload has not been checked.
pub struct Found {
    pub summary: Bytes,
    pub payload: Address,
    /// Where the next append starts.
    pub end: Address,
    pub(crate) offset: u32,
    pub(crate) header: Header,
}

impl Found {
    /// With header, summary and padding.
    pub fn total_bytes(&self) -> u32 {
        self.header.total_bytes()
    }
}

pub(crate) struct Reader {
    pub member: Member,
    is_background: bool,
    /// Its disk stopped answering, so what it lacks says nothing.
    pub is_lost: bool,
    start: u32,
    window: Bytes,
    /// The last offset at which the file could not be read, or had ended.
    pub unknown_at: Option<u32>,
    /// Below this, a large read has failed, so sectors are read only as they are needed.
    careful_until: u32,
}

impl Extent {
    /// Walks a sealed extent from `offset`, which is 0 or where an append starts.
    pub fn walk(self: Arc<Self>, offset: u32) -> Result<Walk, Error> {
        match self.state() {
            State::Sealed { length, .. } => Ok(Walk::new(self.clone(), self.members(), offset..length, false)),
            _ => Err(Error::Unavailable(format!("extent {} could not be recovered", self.id))),
        }
    }

    pub async fn read_payload(self: &Arc<Self>, found: &Found) -> Result<Bytes, Error> {
        self.read(found.payload.offset, found.header.payload_bytes, |payload| found.header.is_of(payload)).await
    }

    /// Whether a crash may have left an append here unfinished.
    pub fn may_be_torn(&self, offset: u32) -> bool {
        matches!(self.state(), State::Sealed { acknowledged, .. } if offset >= acknowledged)
    }
}

impl Walk {
    pub(crate) fn new(extent: Arc<Extent>, members: Vec<Member>, range: Range<u32>, is_background: bool) -> Self {
        let (start, window, is_lost, unknown_at, careful_until) = Default::default();
        let reader = |member| Reader {
            member,
            is_background,
            is_lost,
            start,
            window: Bytes::clone(&window),
            unknown_at,
            careful_until,
        };
        let may_hold = |member: &Member| member.store().is_none_or(|store| store.holds(extent.id));
        let readers = members.into_iter().filter(may_hold).map(reader).collect();
        Self { extent, readers, offset: range.start.max(SECTOR), end: range.end, window_bytes: WINDOW_BYTES }
    }

    /// The next append that the stream's user wrote, or the next gap.
    pub async fn next(&mut self) -> Option<Step> {
        loop {
            match self.step().await? {
                Step::Append(found) if found.header.kind != Kind::Content => {}
                step => return Some(step),
            }
        }
    }

    /// If so, a gap may be filled once that answers again.
    pub fn has_lost_a_disk(&self) -> bool {
        self.readers.iter().any(|reader| reader.is_lost)
    }

    pub(crate) async fn step(&mut self) -> Option<Step> {
        let gap_start = self.offset;
        while self.offset < self.end {
            if let Some(found) = self.find().await {
                if self.offset > gap_start {
                    break;
                }
                self.offset = found.end.offset;
                self.window_bytes = if found.header.total_bytes() < LONG_APPEND_BYTES { WINDOW_BYTES } else { SECTOR };
                return Some(Step::Append(found));
            }
            self.offset += SECTOR;
            self.window_bytes = WINDOW_BYTES;
        }
        (self.offset > gap_start).then(|| Step::Gap { offset: gap_start, bytes: self.offset - gap_start })
    }

    /// The whole append at `offset`, if any replica has it intact, and the readers whose replicas do not.
    pub(crate) async fn compare(&mut self, offset: u32, header: Header) -> (Option<Bytes>, Vec<usize>) {
        let (mut intact, mut lacking, site) = (None, Vec::new(), self.extent.site(offset));
        let is_intact = |copy: &Bytes| {
            Header::parse(copy, site) == Some(header)
                && header.summary(copy).is_some()
                && header.has_intact_payload(copy)
        };
        for (index, reader) in self.readers.iter_mut().enumerate() {
            match reader.read(&self.extent, offset, header.total_bytes(), WINDOW_BYTES).await.filter(is_intact) {
                Some(copy) => intact = Some(copy),
                None => lacking.push(index),
            }
        }
        (intact, lacking)
    }

    async fn find(&mut self) -> Option<Found> {
        let (offset, site) = (self.offset, self.extent.site(self.offset));
        let ahead_bytes = self.window_bytes.min(self.end - offset);
        for reader in &mut self.readers {
            let sector = reader.read(&self.extent, offset, SECTOR, ahead_bytes).await;
            let Some(header) = sector.and_then(|sector| Header::parse(&sector, site)) else { continue };
            // An owner that had been replaced may have marked a lagging replica too early.
            if header.kind == Kind::Seal && self.extent.status().is_sealed {
                continue;
            }
            let head =
                reader.read(&self.extent, offset, header.summary_end().next_multiple_of(SECTOR), ahead_bytes).await;
            if let Some(summary) = head.and_then(|head| header.summary(&head)) {
                let start = Address { extent: self.extent.id.sequence, offset };
                let (payload, end) = (start.plus(header.payload_start()), start.plus(header.total_bytes()));
                return Some(Found { summary, payload, end, offset, header });
            }
        }
        None
    }
}

impl Reader {
    /// Exactly `bytes` at `offset`. If the disk must be asked, it is asked for at least `ahead_bytes`.
    pub async fn read(&mut self, extent: &Arc<Extent>, offset: u32, bytes: u32, ahead_bytes: u32) -> Option<Bytes> {
        let within = |start: u32, window: &Bytes| {
            let skipped = offset.checked_sub(start)? as usize;
            (skipped + bytes as usize <= window.len()).then(|| window.slice(skipped..skipped + bytes as usize))
        };
        if let Some(held) = within(self.start, &self.window) {
            return Some(held);
        }
        let mut read = None;
        if offset >= self.careful_until && ahead_bytes > bytes {
            read = self.ask(extent, offset, ahead_bytes).await;
            self.careful_until = if read.is_none() { offset + ahead_bytes } else { 0 };
        }
        if read.is_none() {
            read = self.ask(extent, offset, bytes).await;
        }
        (self.start, self.window) = (offset, read.unwrap_or_default());
        let held = within(self.start, &self.window);
        if held.is_none() {
            self.unknown_at = self.unknown_at.max(Some(if self.is_lost { u32::MAX } else { offset }));
        }
        held
    }

    async fn ask(&mut self, extent: &Arc<Extent>, offset: u32, bytes: u32) -> Option<Bytes> {
        if self.is_lost {
            return None;
        }
        let read = extent.read_sectors(&self.member, offset, bytes, self.is_background).await;
        self.is_lost = matches!(read, Err(Fault::Unreachable(_) | Fault::Refused));
        read.ok()
    }
}
