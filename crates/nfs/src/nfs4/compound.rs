//! Running the operations of one compound in order, until one fails.

use std::sync::Arc;

use bytes::Bytes;
use weft_fs::{Attributes, Error, Handle, Permissions, Request};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::fault::{Fault, Outcome, require};
use super::limits::{OPERATIONS_MAX, REPLY_FRAME_BYTES, TAG_BYTES_MAX, UNRESERVED_REPLY_BYTES};
use super::referrals::Crossing;
use super::results::{Mark, Results};
use super::sessions::Turn;
use super::{Nfs4, PSEUDO_ROOT};
use crate::limits::{RECORD_BYTES_MAX, SMALL_BYTES};
use crate::nfs3::hash_address;
use crate::reach::{Step, Visitor, steps};
use crate::transport::{Exchange, Unanswered};
use crate::wire::nfs4::{self as wire, Bitmap, CompoundHead, Operation, Stateid, Status};
use crate::wire::{Decoder, Sink};

/// The highest operation of each minor version.
const LAST_OPERATIONS: [u32; 3] = [39, 58, 75];
const FIRST_OPERATION: u32 = 3;
const SETATTR: u32 = 34;
/// Those of 4.0 that sessions have replaced.
const SUPERSEDED: Bitmap = Bitmap::of(&[20, 30, 35, 36, 39]);
/// Those that need no session if they come alone.
const SESSIONLESS: Bitmap = Bitmap::of(&[41, 42, 43, 44, 57]);
/// Named attributes, pNFS, delegations beyond reading, secret state, and the optional parts of 4.2.
const UNSUPPORTED: Bitmap = Bitmap::of(&[7, 19, 46, 47, 48, 49, 50, 51, 54, 56, 61, 63, 64, 65, 66, 67, 68, 70, 71]);
const SEQUENCE: u32 = 53;
/// Two changes that agree in this much are told apart by their data, or by their slot.
const IDENTIFYING_BYTES: usize = 640;

/// The current or the saved file.
#[derive(Clone, Copy)]
pub struct Position {
    pub handle: Handle,
    pub stateid: Stateid,
}

pub struct Compound<'a> {
    pub nfs: &'a Arc<Nfs4>,
    pub exchange: &'a Exchange<'a>,
    pub minor: u32,
    pub out: Results,
    pub current: Option<Position>,
    pub saved: Option<Position>,
    /// Of the current file, as an earlier operation has left it.
    pub attributes: Option<Attributes>,
    pub permissions: Option<Permissions>,
    pub crossing: Option<Box<Crossing>>,
    pub turn: Option<Turn>,
    /// Its session is gone, so it may only repeat changes that have run.
    pub is_posthumous: bool,
    /// The whole reply is in `out` already.
    pub is_replayed: bool,
    /// It has run before, and its reply was not kept.
    pub is_uncached_retry: bool,
    /// What it has in common with its retries.
    pub seed: u64,
    /// Of the running operation: its number in the compound, its bytes, and those of all that follow.
    pub index: u32,
    pub operations: u32,
    encoded: &'a [u8],
    pub rest: Decoder<'a>,
    /// So it must come again as it is, if it gets no answer.
    pub has_tried_a_change: bool,
}

impl<'a> Compound<'a> {
    pub fn new(nfs: &'a Arc<Nfs4>, exchange: &'a Exchange<'a>, head: &CompoundHead) -> Self {
        Self {
            nfs,
            exchange,
            minor: head.minor_version,
            out: Results::new(),
            current: None,
            saved: None,
            attributes: None,
            permissions: None,
            crossing: None,
            turn: None,
            is_posthumous: false,
            is_replayed: false,
            is_uncached_retry: false,
            seed: exchange.call.xid.into(),
            index: 0,
            operations: head.operations,
            encoded: &[],
            rest: exchange.arguments(),
            has_tried_a_change: false,
        }
    }

    pub async fn run(&mut self, head: &CompoundHead, input: Decoder<'a>) -> Result<(), Unanswered> {
        self.rest = input;
        let status_at = self.out.blank();
        self.out.add(&if head.tag.len() <= TAG_BYTES_MAX { head.tag.clone() } else { Bytes::new() });
        let count_at = self.out.blank();
        let mut outcome = require(self.minor <= wire::MINOR_VERSION_MAX, Status::MinorVersionMismatch)
            .and(require(head.tag.len() <= TAG_BYTES_MAX, self.too_big(Status::RequestTooBig)))
            .and(require(self.minor > 0 || self.operations <= OPERATIONS_MAX, Status::Resource));
        while outcome.is_ok() && self.index < self.operations && !self.is_replayed {
            outcome = self.run_next().await;
            self.index += 1;
        }
        match outcome {
            // After `DELAY` it would come again as a new request.
            Err(Fault::Unavailable) if self.has_tried_a_change => return Err(Unanswered::Unavailable),
            Err(_) if self.is_posthumous => {
                self.out.cut_after(count_at);
                self.out.add(&(SEQUENCE, Status::BadSession));
                self.out.fill(status_at, &Status::BadSession);
                self.index = 1;
            }
            Err(fault) => self.out.fill(status_at, &fault.status()),
            Ok(()) => {}
        }
        if !self.is_replayed {
            self.out.fill(count_at, &self.index);
        }
        if let Some(turn) = self.turn.take() {
            turn.finish(&self.out);
        }
        self.exchange.reply(&self.out)
    }

    async fn run_next(&mut self) -> Outcome {
        let is_legal = |number: &u32| (FIRST_OPERATION..=LAST_OPERATIONS[self.minor as usize]).contains(number);
        let number = self.rest.clone().read::<u32>().map(|number| Some(number).filter(is_legal));
        self.out.add(&number.ok().flatten().unwrap_or(wire::ILLEGAL));
        let status_at = self.out.blank();
        let outcome = match number.map_err(Fault::from).and_then(|number| self.decode(number)) {
            Ok(operation) if self.minor == 0 => self.perform_in_order(&operation, status_at).await,
            Ok(operation) => self.perform(&operation).await,
            Err(fault) => Err(fault),
        };
        if self.is_replayed {
            return Ok(());
        }
        outcome
            .and_then(|()| self.require_fit())
            .map_err(|fault| self.report(fault, number == Ok(Some(SETATTR)), status_at))
    }

    fn decode(&mut self, number: Option<u32>) -> Outcome<Operation> {
        let number = number.ok_or(Status::OpIllegal)?;
        if self.minor > 0 {
            require(!self.is_uncached_retry, Status::RetryUncachedReply)?;
            require(number != SEQUENCE || self.index == 0, Status::SequencePos)?;
            if self.index == 0 && number != SEQUENCE {
                require(SESSIONLESS.has(number), Status::OpNotInSession)?;
                require(self.operations == 1, Status::NotOnlyOp)?;
            }
            require(!SUPERSEDED.has(number), Status::NotSupp)?;
        }
        require(!UNSUPPORTED.has(number), Status::NotSupp)?;
        let before = self.rest.rest();
        let operation = self.rest.read()?;
        self.encoded = &before[..before.len() - self.rest.rest().len()];
        Ok(operation)
    }

    fn report(&mut self, fault: Fault, is_setattr: bool, status_at: Mark) -> Fault {
        // From 4.1 on there is no status for a server's limits.
        let fault = if fault == Status::Resource.into() { self.too_big(Status::NoSpc).into() } else { fault };
        self.out.fill(status_at, &fault.status());
        if !matches!(fault, Fault::Explained(_)) {
            self.out.cut_after(status_at);
            self.out.put(if is_setattr { &[0; 4] } else { &[] });
        }
        fault
    }

    fn too_big(&self, status: Status) -> Status {
        if self.minor == 0 { Status::Resource } else { status }
    }

    fn reply_bytes_max(&self) -> usize {
        if self.exchange.record.len() > SMALL_BYTES { UNRESERVED_REPLY_BYTES } else { RECORD_BYTES_MAX }
    }

    /// For the data of an operation that can be cut short.
    pub fn room_bytes(&self) -> Outcome<usize> {
        let room = self.reply_bytes_max().checked_sub(self.out.len() + REPLY_FRAME_BYTES).filter(|&bytes| bytes > 0);
        Ok(room.ok_or(self.too_big(Status::ReplyTooBig))?)
    }

    fn require_fit(&self) -> Outcome {
        require(self.out.len() <= self.reply_bytes_max(), self.too_big(Status::ReplyTooBig))?;
        self.turn.as_ref().map_or(Ok(()), |turn| turn.require_fit(self.out.len()))
    }

    /// Those that are not boxed are the ones whose cost matters.
    pub async fn perform(&mut self, operation: &Operation) -> Outcome {
        match operation {
            Operation::Sequence(sequence) => self.sequence(sequence),
            Operation::PutHandle(handle) => {
                self.go_to(Handle::decode(&handle.0).ok_or(Status::BadHandle)?, None);
                Ok(())
            }
            Operation::GetHandle => {
                require(!self.is_referred(), Status::Moved)?;
                let handle = self.handle()?;
                self.reply(&(Handle::BYTES as u32, handle.encode()))
            }
            Operation::GetAttr(wanted) => self.get_attributes(*wanted).await,
            Operation::Access(bits) => self.access(*bits).await,
            Operation::Lookup(name) => self.lookup(name).await,
            Operation::Read(read) => self.read(read).await,
            Operation::Write(write) => Box::pin(self.write(write)).await,
            Operation::Open(open) => Box::pin(self.open(open)).await,
            Operation::Close(close) => Box::pin(self.close(close)).await,
            _ => Box::pin(self.perform_rare(operation)).await,
        }
    }

    async fn perform_rare(&mut self, operation: &Operation) -> Outcome {
        match operation {
            Operation::PutRootHandle | Operation::PutPublicHandle => self.go_to(PSEUDO_ROOT, None),
            Operation::SaveHandle => self.saved = Some(self.current.ok_or(Status::NoFileHandle)?),
            Operation::RestoreHandle => {
                let saved = self.saved.ok_or(if self.minor == 0 { Status::RestoreFh } else { Status::NoFileHandle })?;
                self.go_to(saved.handle, None);
                self.current = Some(saved);
            }
            Operation::LookupParent => self.lookup_parent().await?,
            Operation::Security(name) => self.security(name).await?,
            Operation::SecurityWithoutName(of_parent) => self.security_without_name(*of_parent).await?,
            Operation::Create(create) => self.create(create).await?,
            Operation::Link(name) => self.link(name).await?,
            Operation::Remove(name) => self.remove(name).await?,
            Operation::Rename(rename) => self.rename(rename).await?,
            Operation::ReadDir(read) => self.read_directory(read).await?,
            Operation::SetAttr(set) => self.set_attributes(set).await?,
            Operation::Verify(expected) => require(self.has(expected).await?, Status::NotSame)?,
            Operation::VerifyDifferent(expected) => require(!self.has(expected).await?, Status::Same)?,
            Operation::ReadLink => self.read_link().await?,
            Operation::Commit(range) => self.commit(range).await?,
            Operation::Allocate(range) => self.allocate(range).await?,
            Operation::Deallocate(range) => self.deallocate(range).await?,
            Operation::Seek(seek) => self.seek(seek).await?,
            Operation::Copy(copy) => self.copy(copy).await?,
            Operation::GetXattr(name) => self.get_xattr(name).await?,
            Operation::SetXattr(set) => self.set_xattr(set).await?,
            Operation::ListXattrs(list) => self.list_xattrs(list).await?,
            Operation::RemoveXattr(name) => self.remove_xattr(name).await?,
            Operation::ConfirmOpen(confirm) => self.confirm_open(confirm)?,
            Operation::Downgrade(downgrade) => self.downgrade(downgrade).await?,
            Operation::ReturnDelegation(stateid) => self.return_delegation(*stateid).await?,
            Operation::Lock(lock) => self.lock(lock).await?,
            Operation::TestLock(test) => self.test_lock(test).await?,
            Operation::Unlock(unlock) => self.unlock(unlock).await?,
            Operation::ReleaseLockOwner(owner) => self.release_lock_owner(owner)?,
            Operation::TestStateids(stateids) => self.test_stateids(&stateids.0)?,
            Operation::FreeStateid(stateid) => self.free_stateid(*stateid)?,
            Operation::Renew(client) => self.renew(*client).await?,
            Operation::SetClientId(set) => self.set_client_id(set)?,
            Operation::ConfirmClientId(confirm) => self.confirm_client_id(confirm).await?,
            Operation::ExchangeId(exchange) => self.exchange_id(exchange)?,
            Operation::DestroyClientId(client) => self.destroy_client_id(*client).await?,
            Operation::ReclaimComplete(of_one) => self.reclaim_complete(*of_one).await?,
            Operation::CreateSession(create) => self.create_session(create).await?,
            Operation::DestroySession(session) => self.destroy_session(*session)?,
            Operation::BindConnection(binding) => self.bind_connection(binding)?,
            Operation::ControlBackchannel(callback) => self.control_backchannel(callback)?,
            _ => unreachable!("the others are not rare"),
        }
        Ok(())
    }

    pub fn reply(&mut self, results: &impl crate::wire::Xdr) -> Outcome {
        self.out.add(results);
        Ok(())
    }

    pub fn handle(&self) -> Outcome<Handle> {
        Ok(self.current.ok_or(Status::NoFileHandle)?.handle)
    }

    /// The current file, for an operation that the pseudo root refuses.
    pub fn shared(&self, at_root: Status) -> Outcome<Handle> {
        Ok(Some(self.handle()?).filter(|&handle| handle != PSEUDO_ROOT).ok_or(at_root)?)
    }

    pub fn go_to(&mut self, handle: Handle, attributes: Option<Attributes>) {
        self.current = Some(Position { handle, stateid: Stateid::INVALID });
        (self.attributes, self.permissions, self.crossing) = (attributes, None, None);
    }

    /// Answers with a stateid, which becomes the current one.
    pub fn give(&mut self, stateid: Stateid) {
        self.out.add(&stateid);
        self.current.iter_mut().for_each(|current| current.stateid = stateid);
    }

    /// What the running operation has in common with its retries. It is stored.
    pub fn request(&self, object: Handle) -> Request {
        let seed = xxh3_64_with_seed([object.inode, self.index.into()].map(u64::to_be_bytes).as_flattened(), self.seed);
        let hash = xxh3_64_with_seed(&self.encoded[..self.encoded.len().min(IDENTIFYING_BYTES)], seed);
        Request { client: hash_address(self.exchange.link.peer.ip()), hash }
    }

    /// For a step that changes nothing.
    pub async fn ask<S: Step>(&self, object: Handle, step: &S) -> Result<S::Output, Error> {
        self.nfs.reach.run(&Visitor::of(self.exchange), object, step).await
    }

    pub async fn change<S: Step>(&mut self, object: Handle, step: &S, data: Bytes) -> Result<S::Output, Error> {
        let visitor = Visitor { request: Some(self.request(object)), data, ..Visitor::of(self.exchange) };
        (self.has_tried_a_change, self.attributes, self.permissions) = (true, None, None);
        if self.is_posthumous && !Box::pin(self.nfs.reach.run(&visitor, object, &steps::Remembers {})).await? {
            return Err(Error::Expired);
        }

        self.nfs.reach.run(&visitor, object, step).await
    }
}
