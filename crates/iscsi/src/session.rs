//! A session in its full feature phase: which PDU goes where, pings, rejections and the logout.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::task::Context;
use std::time::Duration;

use bytes::{Buf, Bytes};
use weft_socket::{Closed, Piece, Protocol, SendQueue, Share, Step};

use crate::discovery::Exchange;
use crate::limits::{BACKLOG_BYTES_MAX, PINGS_MAX, UNSENT_BYTES_MAX};
use crate::link::{Head, Link};
use crate::login::Terms;
use crate::memory::Memory;
use crate::scsi::Unit;
use crate::tasks::Tasks;
use crate::transfer::Job;
use crate::wire::{
    HEADER_BYTES, Header, LogoutRequest, LogoutResponse, Malformed, NO_TAG, NopIn, NopOut, Numbers, Reject,
};
use crate::{Portal, Server};

pub struct Session<'a> {
    pub server: &'a Server,
    /// `None` in a discovery session.
    pub unit: Option<&'a Unit>,
    /// Where the initiator has connected to, and in a discovery session where else it can.
    pub portals: Vec<Portal>,
    pub address: IpAddr,
    pub link: Link,
    pub tasks: Tasks,
    pub memory: Memory<'a>,
    pub exchange: RefCell<Exchange>,
    /// Requests for task management that are under way.
    pub managing: Cell<usize>,
    connection: u16,
    /// Ping intervals that have begun since the initiator's last PDU.
    silence: Cell<u32>,
    phase: Cell<Phase>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    LoggingOut,
    /// The logout's answer is queued.
    Answered,
    Over,
}

/// What may have to wait.
pub enum Request<'a> {
    Command(&'a Unit, Job),
    /// The tasks are aborted already.
    Management {
        unit: &'a Unit,
        task_tag: u32,
        resets: bool,
    },
    Logout {
        task_tag: u32,
    },
}

/// Why a PDU is rejected.
pub enum Fault {
    /// The session goes on.
    Slight(u8),
    /// At error recovery level 0, only a new session mends it.
    Fatal(u8, &'static str),
}

impl Fault {
    pub fn protocol(reason: &'static str) -> Self {
        Self::Fatal(Reject::PROTOCOL_ERROR, reason)
    }
}

impl<'a> Session<'a> {
    pub fn new(
        server: &'a Server,
        terms: &Terms,
        unit: Option<&'a Unit>,
        portals: Vec<Portal>,
        address: IpAddr,
    ) -> Self {
        Self {
            server,
            unit,
            portals,
            address,
            link: Link::new(terms.parameters, terms.numbers),
            tasks: Tasks::default(),
            memory: Memory::new(server.sessions.budget()),
            exchange: RefCell::default(),
            managing: Cell::new(0),
            connection: terms.connection,
            silence: Cell::new(0),
            phase: Phase::Open.into(),
        }
    }

    pub fn numbers(&self, has_status: bool) -> Numbers {
        self.link.numbers(self.tasks.count(), has_status)
    }

    /// Ends when the initiator is dead. It must run in the connection's task.
    pub async fn ping(&self) -> Closed {
        loop {
            tokio::time::sleep(self.server.ping_interval).await;
            // While tasks wait, the socket may not be read.
            let silence = if self.tasks.count() > 0 { 0 } else { self.silence.get() };
            self.silence.set(silence + 1);
            if silence > PINGS_MAX {
                return Closed::because("the initiator answers no ping");
            } else if silence > 0 && self.unit.is_some() {
                let numbers = self.numbers(false);
                self.link.send(NopIn { lun: crate::LUN, task_tag: NO_TAG, transfer_tag: silence, numbers }, &[]);
                // For another turn, which sends it.
                tokio::task::yield_now().await;
            }
        }
    }

    fn dispatch(&self, header: &[u8; HEADER_BYTES], data: Bytes) -> Result<Step<Request<'a>>, Fault> {
        let header = Header::decode(header).ok_or(Fault::Slight(Reject::NOT_SUPPORTED))?;
        let is_admitted = match header {
            Header::Command(it) => self.link.admit(it.is_immediate, it.cmd_sn),
            Header::NopOut(it) => self.link.admit(it.is_immediate || it.task_tag == NO_TAG, it.cmd_sn),
            Header::TaskRequest(it) => self.link.admit(it.is_immediate, it.cmd_sn),
            Header::TextRequest(it) => self.link.admit(it.is_immediate, it.cmd_sn),
            Header::LogoutRequest(it) => self.link.admit(it.is_immediate, it.cmd_sn),
            _ => true,
        };
        match (header, self.unit) {
            _ if !is_admitted => {}
            (Header::Command(command), Some(unit)) => return self.accept_command(unit, command, data),
            (Header::DataOut(header), Some(_)) => self.tasks.receive(&header, &data)?,
            (Header::TaskRequest(request), Some(unit)) => return Ok(self.accept_management(unit, &request)),
            (Header::NopOut(ping), Some(_)) => self.echo(&ping, data),
            (Header::TextRequest(_), None) if self.has_backlog() => return Err(Fault::protocol("it reads no answers")),
            (Header::TextRequest(request), _) => self.exchange_text(&request, &data)?,
            (Header::LogoutRequest(request), unit)
                if unit.is_some() || request.reason == LogoutRequest::CLOSE_SESSION =>
            {
                return Ok(self.accept_logout(&request));
            }
            _ => return Err(Fault::protocol("a PDU does not belong in this session")),
        }
        Ok(Step::Done)
    }

    fn has_backlog(&self) -> bool {
        self.link.output.borrow().remaining() > BACKLOG_BYTES_MAX
    }

    fn echo(&self, &NopOut { lun, task_tag, .. }: &NopOut, mut data: Bytes) {
        if task_tag != NO_TAG {
            data.truncate(if self.has_backlog() { 0 } else { self.link.parameters.get().segment_bytes as usize });
            self.link.send(NopIn { lun, task_tag, transfer_tag: NO_TAG, numbers: self.numbers(true) }, &[data]);
        }
    }

    fn accept_logout(&self, &LogoutRequest { reason, task_tag, connection, .. }: &LogoutRequest) -> Step<Request<'a>> {
        let response = match reason {
            LogoutRequest::CLOSE_CONNECTION if connection != self.connection => LogoutResponse::NO_SUCH_CONNECTION,
            LogoutRequest::CLOSE_SESSION | LogoutRequest::CLOSE_CONNECTION => {
                self.phase.set(Phase::LoggingOut);
                return Step::Run { request: Request::Logout { task_tag }, reply_bytes: 0 };
            }
            _ => LogoutResponse::NO_RECOVERY,
        };
        self.link.send(LogoutResponse { response, task_tag, numbers: self.numbers(true) }, &[]);
        Step::Done
    }

    async fn log_out(&self, task_tag: u32) -> Result<(), Closed> {
        if let Some(unit) = self.unit {
            if self.tasks.abort_all() {
                unit.settle().await.map_err(Closed::because)?;
            }
            unit.leave(&self.server.volumes).await;
        }
        self.link.send(LogoutResponse { response: LogoutResponse::CLOSED, task_tag, numbers: self.numbers(true) }, &[]);
        self.phase.set(Phase::Answered);
        Ok(())
    }

    fn reject(&self, header: &[u8; HEADER_BYTES], fault: Fault) -> Step<Request<'a>> {
        let (Fault::Slight(reason) | Fault::Fatal(reason, _)) = fault;
        let rejected = Bytes::copy_from_slice(header);
        self.link.send(Reject { reason, task_tag: NO_TAG, numbers: self.numbers(true) }, &[rejected]);
        let Fault::Fatal(_, reason) = fault else { return Step::Done };
        if self.server.warnings.may_log() {
            tracing::warn!("closing the iSCSI session from {}: {reason}", self.address);
        }
        self.tasks.abort_all();
        Step::Last
    }
}

impl<'a> Protocol for Session<'a> {
    type Record = Piece<Head>;
    type Request = Request<'a>;

    const DROPS_ABANDONED: bool = true;

    fn output(&self) -> &RefCell<SendQueue> {
        &self.link.output
    }

    fn accept(&self, piece: Piece<Head>) -> Result<Step<Request<'a>>, Closed> {
        if self.phase.get() != Phase::Open {
            return Ok(Step::Done);
        }
        self.silence.set(0);
        let header = piece.head.header;
        let step = match self.link.unwrap(piece) {
            Ok(data) => self.dispatch(&header, data),
            Err(Malformed::DataDigest) => Err(Fault::Fatal(Reject::DATA_DIGEST, "a data segment has a wrong digest")),
            Err(malformed) => return Err(Closed::because(malformed)),
        };
        Ok(step.unwrap_or_else(|fault| self.reject(&header, fault)))
    }

    async fn answer(&self, request: &mut Request<'a>) -> Result<(), Closed> {
        match *request {
            Request::Command(unit, ref mut job) => self.run_command(unit, job).await,
            Request::Management { unit, task_tag, resets } => Box::pin(self.manage(unit, task_tag, resets)).await,
            Request::Logout { task_tag } => Box::pin(self.log_out(task_tag)).await,
        }
    }

    fn share(&self) -> Option<&Share> {
        self.unit.map(|unit| unit.listing().share())
    }

    fn work_bytes(&self, request: &Request<'a>) -> usize {
        if let Request::Command(_, job) = request { job.work_bytes() } else { 0 }
    }

    fn note_unread(&self, time: Duration) {
        self.unit.iter().for_each(|unit| unit.note_unread(time));
    }

    fn begin_turn(&self) -> Result<(), Closed> {
        match self.link.output.borrow().remaining() {
            0 if self.phase.get() == Phase::Over => Err(Closed::because("it has logged out")),
            0..=UNSENT_BYTES_MAX => Ok(()),
            _ => Err(Closed::Stalled),
        }
    }

    fn end_turn(&self, context: &mut Context) {
        if self.phase.get() == Phase::Answered {
            self.phase.set(Phase::Over);
            context.waker().wake_by_ref();
        }
    }

    fn is_expecting(&self) -> bool {
        self.tasks.is_expecting()
    }

    fn take_supplied_bytes(&self) -> usize {
        self.tasks.take_supplied_bytes()
    }
}
