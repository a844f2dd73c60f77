//! Sessions, whose slots let each request run exactly once.
//!
//! A session does not outlive its node's process. A change that is sent again in one that is gone still gets its
//! result, from the share's own memory of requests. All else there gets `BADSESSION`.

use std::sync::Arc;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::callback::Back;
use super::clients::{Client, Room, Standing};
use super::compound::Compound;
use super::fault::{Outcome, require};
use super::limits::*;
use super::results::Results;
use crate::limits::RECORD_BYTES_MAX;
use crate::wire::Sink;
use crate::wire::nfs4::*;

/// Of the RPC reply around a compound's.
const RPC_HEAD_BYTES: usize = 24;
const SLOT_BYTES: usize = size_of::<Mutex<Slot>>();
/// A new session takes at most this part of the memory that is free.
const FREE_FRACTION: usize = 16;

pub struct Session {
    pub id: SessionId,
    fore: Channel,
    slots: Box<[Mutex<Slot>]>,
    pub back: Back,
    _room: Room,
}

#[derive(Default)]
struct Slot {
    /// Of the last request that was answered.
    sequence: u32,
    is_used: bool,
    is_busy: bool,
    /// Its user and the length of its operations.
    likeness: (Option<u32>, usize),
    reply: Option<Box<[u8]>>,
}

/// A request's use of a slot. If it is dropped unfinished, the same request may come again, and runs again.
pub struct Turn {
    pub client: Arc<Client>,
    session: Arc<Session>,
    request: Sequence,
    likeness: (Option<u32>, usize),
}

impl Turn {
    pub fn require_fit(&self, results_bytes: usize) -> Outcome {
        let (bytes, fore) = (RPC_HEAD_BYTES + results_bytes, &self.session.fore);
        require(bytes <= fore.reply_bytes_max as usize, Status::ReplyTooBig)?;
        require(!self.request.caches || bytes <= fore.cached_bytes_max as usize, Status::ReplyTooBigToCache)
    }

    pub fn finish(self, results: &Results) {
        let is_kept = self.request.caches || self.likeness.1 == 0;
        let reply = (is_kept && results.len() <= CACHED_BYTES_MAX as usize).then(|| results.copy());
        let (sequence, likeness) = (self.request.sequence, self.likeness);
        *self.slot().lock() = Slot { sequence, is_used: true, is_busy: true, likeness, reply };
    }

    fn slot(&self) -> &Mutex<Slot> {
        &self.session.slots[self.request.slot as usize]
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.slot().lock().is_busy = false;
    }
}

impl Compound<'_> {
    fn session(&self, id: SessionId) -> Outcome<(Arc<Client>, Arc<Session>)> {
        let client = self.nfs.clients.find(id.client).ok_or(Status::BadSession)?;
        let session = client.inner.lock().sessions.iter().find(|session| session.id == id).cloned();
        Ok((client, session.ok_or(Status::BadSession)?))
    }

    pub fn sequence(&mut self, &request: &Sequence) -> Outcome {
        let Sequence { session: id, sequence, slot, .. } = request;
        let words = [id.client, id.serial, u64::from(slot) << 32 | u64::from(sequence)];
        self.seed = xxh3_64(words.map(u64::to_be_bytes).as_flattened());
        let Ok((client, session)) = self.session(id) else { return self.sequence_posthumously(&request) };
        require(self.exchange.record.len() <= session.fore.request_bytes_max as usize, Status::RequestTooBig)?;
        require(self.operations <= session.fore.operations_max, Status::TooManyOps)?;
        let likeness = (self.user(), self.rest.rest().len());
        let mut state = session.slots.get(slot as usize).ok_or(Status::BadSlot)?.lock();
        let is_next = sequence == state.sequence.wrapping_add(1);
        require(is_next || (state.is_used && sequence == state.sequence && !state.is_busy), Status::SeqMisordered)?;
        require(!state.is_busy, Status::Delay)?;
        client.hear();
        let flags = client.inner.lock().alerts();
        let highest_slot = session.fore.slots - 1;
        self.out.add(&SequenceOk { session: id, sequence, slot, highest_slot, target_slot: highest_slot, flags });
        if !is_next {
            require(state.likeness == likeness, Status::SeqFalseRetry)?;
            return self.replay(state.reply.as_deref());
        }
        state.is_busy = true;
        drop(state);
        let turn = Turn { client, session, request, likeness };
        turn.require_fit(self.out.len())?;
        self.turn = Some(turn);
        Ok(())
    }

    fn replay(&mut self, reply: Option<&[u8]>) -> Outcome {
        let Some(reply) = reply else {
            self.is_uncached_retry = true;
            return Ok(());
        };
        (self.out, self.is_replayed) = (Results::new(), true);
        self.out.put(reply);
        Ok(())
    }

    /// Only for what a second run would answer differently, and what needs no stateid.
    fn sequence_posthumously(&mut self, &Sequence { session, sequence, slot, .. }: &Sequence) -> Outcome {
        use Operation::*;
        let (mut rest, mut has_change) = (self.rest.clone(), false);
        require(self.operations <= OPERATIONS_MAX, Status::BadSession)?;
        for _ in 1..self.operations {
            match rest.read() {
                Ok(Create(_) | Link(_) | Remove(_) | Rename(_) | SetXattr(_) | RemoveXattr(_)) => has_change = true,
                Ok(PutHandle(_) | GetHandle | SaveHandle | RestoreHandle | GetAttr(_)) => {}
                _ => return Err(Status::BadSession.into()),
            }
        }
        require(has_change, Status::BadSession)?;
        self.is_posthumous = true;
        self.reply(&SequenceOk { session, sequence, slot, highest_slot: slot, target_slot: slot, flags: 0 })
    }

    pub async fn create_session(&mut self, create: &CreateSession) -> Outcome {
        require(create.flags & !SESSION_FLAGS == 0, Status::Inval)?;
        let (created, replaced) = {
            let registry = &mut *self.nfs.clients.registry.write();
            let client = registry.by_id.get(&create.client).filter(|client| self.is_from(client));
            let client = client.cloned().ok_or(Status::StaleClientId)?;
            let mut inner = client.inner.lock();
            let is_new = inner.standing == Standing::Unconfirmed;
            require(!is_new || client.who.user == self.user(), Status::ClientIdInUse)?;
            if let Some(last) = inner.last_created.filter(|_| create.sequence == inner.sequence) {
                return self.reply(&last);
            }
            require(create.sequence == inner.sequence.wrapping_add(1), Status::SeqMisordered)?;
            require(inner.sessions.len() < SESSIONS_MAX, Status::NoSpc)?;
            let (session, created) = self.new_session(client.id(), create)?;
            inner.sessions.push(Arc::new(session));
            (inner.sequence, inner.last_created) = (create.sequence, Some(created));
            drop(inner);
            client.hear();
            (created, if is_new { registry.confirm(&client) } else { None })
        };
        self.nfs.dismiss(replaced.as_deref()).await;
        self.reply(&created)
    }

    fn new_session(&self, client: u64, create: &CreateSession) -> Outcome<(Session, CreateSessionOk)> {
        let (asked, clients) = (create.fore, &self.nfs.clients);
        let sizes = [asked, create.back].map(|channel| channel.request_bytes_max.min(channel.reply_bytes_max));
        require(sizes.iter().all(|&bytes| bytes >= MESSAGE_BYTES_MIN), Status::TooSmall)?;
        require(asked.slots > 0, Status::Inval)?;
        let cached_bytes_max = asked.cached_bytes_max.min(CACHED_BYTES_MAX);
        let slot_bytes = SLOT_BYTES + cached_bytes_max as usize;
        let affordable = (clients.free_bytes() / FREE_FRACTION / slot_bytes).clamp(1, SLOTS_MAX as usize);
        let fore = Channel {
            padding: 0,
            request_bytes_max: asked.request_bytes_max.min(RECORD_BYTES_MAX as u32),
            reply_bytes_max: asked.reply_bytes_max.min(RECORD_BYTES_MAX as u32),
            cached_bytes_max,
            operations_max: asked.operations_max.min(OPERATIONS_MAX),
            slots: asked.slots.min(affordable as u32),
            rdma_reads: None,
        };
        let session = Session {
            id: SessionId { client, serial: rand::random() },
            fore,
            slots: (0..fore.slots).map(|_| Mutex::default()).collect(),
            back: Back::new(self.minor, &create.callback),
            _room: clients.room(STATE_BYTES + fore.slots as usize * slot_bytes)?,
        };
        let flags = create.flags & SESSION_BACKCHANNEL;
        if flags != 0 {
            session.back.bind(self.exchange.link.backchannel());
        }
        let back = Channel { padding: 0, slots: create.back.slots.min(1), rdma_reads: None, ..create.back };
        let created = CreateSessionOk { session: session.id, sequence: create.sequence, flags, fore, back };
        Ok((session, created))
    }

    pub fn destroy_session(&mut self, id: SessionId) -> Outcome {
        let (client, _) = self.session(id)?;
        let is_own = self.turn.as_ref().is_some_and(|turn| turn.session.id == id);
        require(!is_own || self.index + 1 == self.operations, Status::NotOnlyOp)?;
        client.inner.lock().sessions.retain(|session| session.id != id);
        Ok(())
    }

    /// Any connection may carry a session's requests, so only the way back is noted.
    pub fn bind_connection(&mut self, binding: &Binding) -> Outcome {
        require(self.index == 0, Status::NotOnlyOp)?;
        let (client, session) = self.session(binding.session)?;
        require(matches!(binding.direction, 1..=3 | 7), Status::Inval)?;
        let direction = binding.direction & (FORE | BACK);
        if direction & BACK != 0 {
            session.back.bind(self.exchange.link.backchannel());
        }
        client.hear();
        self.reply(&Binding { session: session.id, direction, uses_rdma: false })
    }

    pub fn control_backchannel(&mut self, callback: &CallbackProgram) -> Outcome {
        self.turn.as_ref().ok_or(Status::OpNotInSession)?.session.back.set_program(callback);
        Ok(())
    }
}
