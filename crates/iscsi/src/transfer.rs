//! One SCSI command on the wire: the data that comes for it, the data that it gives, its residual and its status.

use std::pin::pin;

use bytes::{BufMut, Bytes};
use weft_disk::Buffer;
use weft_socket::{Closed, SMALL_BYTES, Step};
use weft_volume::Chunks;
use weft_volume::reservation::Attention;

use crate::limits::{IMMEDIATE_MAX, WINDOW};
use crate::scsi::{Failure, Operation, Sense, Unit};
use crate::session::{Fault, Request, Session};
use crate::tasks::{Burst, TaskId};
use crate::wire::{Command, DataIn, NO_TAG, ReadyToTransfer, Reject, Response};

pub struct Job {
    id: TaskId,
    command: Command,
    /// What came with the command.
    data: Bytes,
    operation: Result<Operation, Sense>,
    /// The memory that it must get for itself.
    lease_bytes: usize,
    /// How many R2Ts it has sent.
    requests: u32,
}

impl Job {
    pub fn work_bytes(&self) -> usize {
        match self.operation {
            Ok(Operation::Verify { bytes, .. }) => bytes as usize,
            Ok(Operation::WriteSame { bytes, has_pattern: true, .. }) => bytes as usize,
            _ => 0,
        }
    }
}

impl Command {
    fn offered_bytes(&self) -> u32 {
        if self.writes { self.expected_bytes } else { 0 }
    }

    /// Whether it expects data to move, and lacks the flag for that. libiscsi's tests demand a good status for a read
    /// that is flagged as a write, so only the residual tells of that one.
    fn lacks_direction(&self, operation: &Operation) -> bool {
        let is_lacking = operation.wanted_bytes() > 0 || (operation.gives_data() && !self.reads);
        self.expected_bytes > 0 && !self.writes && is_lacking
    }

    fn has_unsolicited_data(&self) -> bool {
        self.writes && !self.is_final
    }
}

impl<'a> Session<'a> {
    pub fn accept_command(
        &self,
        unit: &'a Unit,
        command: Command,
        mut data: Bytes,
    ) -> Result<Step<Request<'a>>, Fault> {
        let parameters = self.link.parameters.get();
        let first_burst_bytes = command.offered_bytes().min(parameters.first_burst_bytes) as usize;
        if data.len() > if parameters.has_immediate_data { first_burst_bytes } else { 0 }
            || (command.has_unsolicited_data() && !parameters.has_unsolicited_data)
        {
            return Err(Fault::protocol("a command has more data than was agreed"));
        } else if command.is_immediate && self.tasks.count() >= WINDOW + IMMEDIATE_MAX {
            return Err(Fault::Slight(Reject::TOO_MANY_IMMEDIATE));
        }
        let (id, operation) = (self.tasks.enter(&command)?, unit.prepare(command.lun, &command.cdb));
        let memory_bytes = operation.as_ref().map_or(0, |operation| operation.memory_bytes(data.len()));
        if command.has_unsolicited_data() {
            let buffer = buffer_with(&std::mem::take(&mut data), first_burst_bytes);
            self.tasks.expect(id, Burst::new(NO_TAG, buffer, first_burst_bytes));
        }
        let lease_bytes = if self.tasks.is_expecting() && memory_bytes > SMALL_BYTES { memory_bytes } else { 0 };
        let job = Job { id, command, data, operation, lease_bytes, requests: 0 };
        let burst_bytes = if command.has_unsolicited_data() { first_burst_bytes } else { 0 };
        Ok(Step::Run { request: Request::Command(unit, job), reply_bytes: memory_bytes - lease_bytes + burst_bytes })
    }

    pub async fn run_command(&self, unit: &Unit, job: &mut Job) -> Result<(), Closed> {
        let Some(result) = self.tasks.run(job.id, pin!(self.carry_out(unit, job))).await else { return Ok(()) };
        let wanted_bytes = job.operation.as_ref().map_or(0, Operation::wanted_bytes);
        let fail = |sense: Sense| {
            let sense = sense.encode();
            let data = [&(sense.len() as u16).to_be_bytes()[..], &sense].concat().into();
            self.respond(job, wanted_bytes, Response::CHECK_CONDITION, &[data]);
        };
        match result {
            Ok(chunks) if chunks.is_empty() => self.respond(job, wanted_bytes, Response::GOOD, &[]),
            Ok(chunks) => self.deliver(job, chunks),
            Err(Failure::Conflict) => self.respond(job, wanted_bytes, Response::RESERVATION_CONFLICT, &[]),
            Err(Failure::Sense(sense)) => fail(sense),
            Err(Failure::Attention(attention)) => fail(attention.into()),
            Err(Failure::Ended(ending)) => return Err(Closed::because(ending)),
            Err(Failure::Overdrawn) => return Err(Closed::Overdrawn),
        }
        Ok(())
    }

    async fn carry_out(&self, unit: &Unit, job: &mut Job) -> Result<Chunks, Failure> {
        // Even a command that fails may be answered only after the data that is on its way.
        if job.command.has_unsolicited_data() {
            job.data = self.tasks.received(job.id).await?.freeze();
        }
        if self.tasks.has_barrier() {
            self.tasks.turn(job.id).await;
        }
        let operation = job.operation?;
        if job.command.lacks_direction(&operation) {
            return Err(Sense::INVALID_FIELD_IN_COMMAND_UNIT.into());
        }
        let bytes = operation.accepted_bytes(job.command.offered_bytes())? as usize;
        let share = unit.listing().share();
        let lease = match job.lease_bytes {
            0 => None,
            bytes => Some(Box::pin(self.memory.lease(share, bytes)).await.ok_or(Failure::Overdrawn)?),
        };
        let mut data = std::mem::take(&mut job.data);
        if data.len() < bytes {
            data = Box::pin(self.solicit(job, data, bytes)).await?;
        }
        data.truncate(bytes);
        let outcome = self.tasks.unless_doomed(job.id, pin!(unit.execute(operation, data))).await;
        let mut chunks = match outcome {
            Some(Err(Failure::Attention(attention))) => Box::pin(self.attend(unit, attention, operation)).await?,
            Some(result) => result?,
            None => {
                Box::pin(unit.settle()).await?;
                return Err(Sense::CLEARED_BY_ANOTHER.into());
            }
        };
        if let Some((lease, last)) = lease.zip(chunks.last_mut()) {
            lease.extend_to(last);
        }
        Ok(chunks)
    }

    /// An attention holds back the session's other commands only until it is cleared. So those that it aborts go first.
    async fn attend(&self, unit: &Unit, attention: Attention, operation: Operation) -> Result<Chunks, Failure> {
        if matches!(attention, Attention::RegistrationsPreempted | Attention::Reset) {
            self.tasks.doom_all();
            unit.settle().await?;
        }
        unit.tell(attention, operation).await
    }

    async fn solicit(&self, job: &mut Job, first: Bytes, total_bytes: usize) -> Result<Bytes, Sense> {
        let (mut buffer, Command { lun, task_tag, .. }) = (buffer_with(&first, total_bytes), job.command);
        drop(first);
        // Never the reserved tag.
        let transfer_tag = job.id.number as u32 & (NO_TAG >> 1);
        while buffer.len() < total_bytes {
            let (offset, r2t_sn, numbers) = (buffer.len() as u32, job.requests, self.numbers(false));
            let bytes = (total_bytes as u32 - offset).min(self.link.parameters.get().burst_bytes);
            self.link.send(ReadyToTransfer { lun, task_tag, transfer_tag, numbers, r2t_sn, offset, bytes }, &[]);
            job.requests += 1;
            self.tasks.expect(job.id, Burst::new(transfer_tag, buffer, (offset + bytes) as usize));
            buffer = self.tasks.received(job.id).await?;
        }
        Ok(buffer.freeze())
    }

    /// `bytes` is how much the command would have moved, whatever the initiator expected.
    fn respond(&self, job: &Job, bytes: u32, status: u8, sense: &[Bytes]) {
        let (is_overflow, is_underflow, residual_bytes) = residual(bytes, job.command.expected_bytes);
        let (task_tag, numbers, exp_data_sn) = (job.id.tag, self.numbers(true), job.requests);
        let response =
            Response { is_overflow, is_underflow, response: 0, status, task_tag, numbers, exp_data_sn, residual_bytes };
        self.link.send(response, sense);
    }

    /// Sends the data, with a good status in its last PDU.
    fn deliver(&self, job: &Job, mut chunks: Chunks) {
        let (Command { reads, expected_bytes, task_tag, .. }, parameters) = (job.command, self.link.parameters.get());
        let bytes = chunks.iter().map(Bytes::len).sum::<usize>() as u32;
        let total_bytes = if reads { bytes.min(expected_bytes) } else { 0 };
        if total_bytes == 0 {
            return self.respond(job, if expected_bytes == 0 { bytes } else { 0 }, Response::GOOD, &[]);
        }
        let (mut header, mut rest) = (DataIn { task_tag, transfer_tag: NO_TAG, ..DataIn::default() }, &mut chunks[..]);
        while !header.has_status {
            let burst_end = (header.offset + 1).next_multiple_of(parameters.burst_bytes).min(total_bytes);
            let end = burst_end.min(header.offset + parameters.segment_bytes);
            (header.is_final, header.has_status) = (end == burst_end, end == total_bytes);
            if header.has_status {
                (header.is_overflow, header.is_underflow, header.residual_bytes) = residual(bytes, expected_bytes);
            }
            header.numbers = self.numbers(header.has_status);
            if end - header.offset == bytes {
                return self.link.send(header, rest);
            }
            self.link.send(header, &take(&mut rest, (end - header.offset) as usize));
            (header.offset, header.data_sn) = (end, header.data_sn + 1);
        }
    }
}

/// Whether it is an overflow, whether an underflow, and by how much.
fn residual(bytes: u32, expected_bytes: u32) -> (bool, bool, u32) {
    (bytes > expected_bytes, bytes < expected_bytes, bytes.abs_diff(expected_bytes))
}

fn buffer_with(start: &[u8], capacity: usize) -> Buffer {
    let mut buffer = Buffer::with_capacity(capacity);
    buffer.put_slice(start);
    buffer
}

/// Cuts so much from the front of the chunks, which have it.
fn take(chunks: &mut &mut [Bytes], mut bytes: usize) -> Chunks {
    let mut taken = Chunks::new();
    while bytes > 0 {
        let part = chunks[0].split_to(bytes.min(chunks[0].len()));
        bytes -= part.len();
        taken.push(part);
        if chunks[0].is_empty() {
            chunks.split_off_first_mut();
        }
    }
    taken
}
