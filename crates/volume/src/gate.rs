//! What an open volume keeps in memory to decide whether a request may run.
//!
//! A change passes it under the shard's lock, so the order in which changes pass is their order in the journal.

use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;
use weft_coordinator::record::Record;
use weft_shard::Transaction;

use crate::call::{Call, Doubt, Fence, Grant, Round, Setback, Ticket, Writer};
use crate::layout::Root;
use crate::limits::TICKET_LIFETIME;
use crate::nearness::Nearness;
use crate::pace::Pace;
use crate::reservation::{Access, Reservations};
use crate::{Ending, Error};

#[derive(Default)]
pub struct Gate {
    pub size_bytes: u64,
    pub round: Round,
    pub writer: Writer,
    pub reservations: Reservations,
    /// When a RESERVE was last made or kept, or else when the volume was opened.
    pub kept: Duration,
    pub pace: Pace,
    /// Reads and writes through each node.
    pub traffic: SmallVec<[(u64, u64); 2]>,
    pub nearness: Nearness,
    /// Ranges that have been read for a comparison and not changed since, each with a number of its own.
    pub compared: Vec<(u64, Range<u64>)>,
    pub comparisons: u64,
}

impl Gate {
    pub fn ticket(&self, now: Duration) -> Ticket {
        Ticket { round: self.round, issued: now }
    }

    pub fn fence(&mut self, fence: Fence) {
        self.round.number += u64::from(fence == Fence::All || fence == Fence::Round(self.round));
    }

    pub fn count(&mut self, node: u64) {
        match self.traffic.iter_mut().find(|(counted, _)| *counted == node) {
            Some((_, operations)) => *operations += 1,
            None => self.traffic.push((node, 1)),
        }
    }

    pub fn permit(&self, call: &Call, access: Access, offset: u64, bytes: u64) -> Result<Range<u64>, Error> {
        self.reservations.permits(call.nexus.as_ref(), access).map_err(Error::Denied)?;
        let end = offset.checked_add(bytes).filter(|&end| end <= self.size_bytes);
        Ok(offset..end.ok_or(Error::OutOfRange)?)
    }

    /// Refuses a change that may have been given up. Otherwise gives its attachment a newer ticket.
    pub fn require_timely(&self, call: &Call, now: Duration) -> Result<Grant, Setback> {
        let (Ticket { round, issued }, Writer { node, turn }) = (call.ticket, self.writer);
        if round != self.round || now.saturating_sub(issued) >= TICKET_LIFETIME {
            return Err(Setback::Expired(self.ticket(now)));
        }
        let is_overtaken = |doubt: Doubt| {
            node.is_some_and(|node| node != call.front.node) || doubt.turn.is_some_and(|known| known < turn)
        };
        if call.doubt.is_some_and(is_overtaken) {
            return Err(Error::Ended(Ending::Overtaken).into());
        }
        Ok(Grant { ticket: self.ticket(now), turn: None })
    }

    /// The last step of a transaction that changes the range: if it succeeds, the change happens.
    pub fn pass(
        &mut self,
        txn: &mut Transaction,
        call: &Call,
        (offset, bytes): (u64, u64),
        now: Duration,
    ) -> Result<Grant, Setback> {
        let range = self.permit(call, Access::Write, offset, bytes)?;
        let grant = self.require_timely(call, now)?;
        if self.writer.node != Some(call.front.node) {
            let writer = Writer { node: Some(call.front.node), turn: self.writer.turn + 1 };
            Root::Writer.store(txn, &writer.encode())?;
            self.writer = writer;
        }
        self.compared.retain(|(_, compared)| compared.end <= range.start || range.end <= compared.start);
        Ok(Grant { turn: Some(self.writer.turn), ..grant })
    }
}
