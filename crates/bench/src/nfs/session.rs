//! A client's standing with one NFSv4.1 server: its id, its sessions and their slots.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use weft_nfs::RECORD_BYTES_MAX;
use weft_nfs::wire::nfs4::{self, *};
use weft_nfs::wire::rpc::{self, Procedure};
use weft_nfs::wire::{Array, Decoder, Malformed, Opaque, Sink, Xdr};

use super::connection::{Connection, Connections};
use super::{Error, own_user};

/// The deepest queue of any profile.
const SLOTS: u32 = 64;
/// What a compound needs beside the data of a read or write. Linux allows for about as much.
const OVERHEAD_BYTES: u32 = 1024;
const CACHED_REPLY_BYTES: u32 = 4096;
const OPERATIONS_MAX: u32 = 8;
/// A server that only referred us elsewhere hears nothing else. Leases are 30 s or more.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// Between attempts while the server says to wait,
const DELAY: Duration = Duration::from_millis(100);
/// which together outlast a grace period of 90 s.
const DELAYS_MAX: u32 = 1200;
const STATUS_DELAY: u32 = 10008;
const STATUS_GRACE: u32 = 10013;
pub const STATUS_MOVED: u32 = 10019;

pub struct Server {
    pub client: u64,
    /// Of one call.
    pub read_bytes_max: Cell<u32>,
    pub write_bytes_max: Cell<u32>,
    connections: Connections,
    /// One for all connections, or one for each.
    sessions: Vec<Session>,
}

struct Session {
    id: SessionId,
    highest_slot: u32,
    /// Each slot's number, and that of its next request.
    free: RefCell<Vec<(u32, u32)>>,
    vacancies: Semaphore,
}

/// A compound that borrows its operations.
struct Request<'a>(Option<Sequence>, &'a [Operation]);

impl Xdr for Request<'_> {
    fn encode(&self, sink: &mut impl Sink) {
        let operations = (usize::from(self.0.is_some()) + self.1.len()) as u32;
        CompoundHead { tag: Bytes::new(), minor_version: 1, operations }.encode(sink);
        self.0.into_iter().for_each(|sequence| Operation::Sequence(sequence).encode(sink));
        self.1.iter().for_each(|operation| operation.encode(sink));
    }

    fn decode(_: &mut Decoder) -> Result<Self, Malformed> {
        Err(Malformed)
    }
}

impl Procedure for Request<'_> {
    const PROGRAM: u32 = nfs4::PROGRAM;
    const VERSION: u32 = nfs4::VERSION;
    const NUMBER: u32 = COMPOUND;
    type Reply = ();
}

/// The results of a compound's operations, in order.
pub struct Results<'a> {
    status: u32,
    input: Decoder<'a>,
}

impl<'a> Results<'a> {
    fn of(record: &'a Bytes) -> Result<Self, Error> {
        rpc::decode_reply::<Request>(record)?;
        let mut input = Decoder::new(record);
        let (_, (status, _)): (rpc::Reply, (u32, (Bytes, u32))) = input.read()?;
        Ok(Self { status, input })
    }

    /// Fails unless the next operation succeeded.
    pub fn take<T: Xdr>(&mut self) -> Result<T, Malformed> {
        let (_operation, status): (u32, u32) = self.input.read()?;
        if status == 0 { self.input.read() } else { Err(Malformed) }
    }

    fn require_success(&self) -> Result<(), Error> {
        if self.status == 0 {
            return Ok(());
        }
        let number = Bytes::copy_from_slice(&self.status.to_be_bytes());
        Err(Decoder::new(&number).read().map_or(Error::Status4(self.status), Error::Status))
    }
}

/// An operation outside any session.
async fn alone<T: Xdr>(connection: &Connection, operation: Operation) -> Result<T, Error> {
    let record = connection.exchange(Request(None, &[operation])).await?;
    let mut results = Results::of(&record)?;
    results.require_success()?;
    Ok(results.take()?)
}

impl Server {
    pub async fn connect(host: &str, port: u16, connection_count: usize) -> Result<Rc<Self>, Error> {
        let connections = Connections::open(host, port, &own_user(), connection_count).await?;
        let exchange = ExchangeId {
            verifier: rand::random(),
            name: Opaque(format!("weft bench {:016x}", rand::random::<u64>()).into()),
            flags: EXCHANGE_SUPPORTS_REFERRALS,
            protection: Protection::None,
            software: None,
        };
        let (client, first): (u64, u32) = alone(&connections.all[0], Operation::ExchangeId(exchange)).await?;
        let (mut sessions, mut read_bytes_max, mut write_bytes_max) = (Vec::new(), u32::MAX, u32::MAX);
        for (index, connection) in connections.all.iter().enumerate() {
            let create = Operation::CreateSession(session_wanted(client, first.wrapping_add(index as u32)));
            let CreateSessionOk { session, fore, .. } = alone(connection, create).await?;
            let slots = fore.slots.clamp(1, SLOTS);
            let free = RefCell::new((0..slots).rev().map(|slot| (slot, 1)).collect());
            let vacancies = Semaphore::new(slots as usize);
            sessions.push(Session { id: session, highest_slot: slots - 1, free, vacancies });
            read_bytes_max = read_bytes_max.min(fore.reply_bytes_max.saturating_sub(OVERHEAD_BYTES));
            write_bytes_max = write_bytes_max.min(fore.request_bytes_max.saturating_sub(OVERHEAD_BYTES));
            if index == 0 && slots == SLOTS {
                break;
            }
        }
        let [read_bytes_max, write_bytes_max] = [read_bytes_max, write_bytes_max].map(Cell::new);
        let server = Rc::new(Self { client, read_bytes_max, write_bytes_max, connections, sessions });
        server.run(&[Operation::ReclaimComplete(false)], false, |_| Ok(())).await?;
        tokio::task::spawn_local(renew(Rc::downgrade(&server)));
        Ok(server)
    }

    /// Sends the operations after a SEQUENCE, and has their results read if all succeed.
    pub async fn run<T>(
        &self,
        operations: &[Operation],
        caches: bool,
        read: impl FnOnce(&mut Results) -> Result<T, Malformed>,
    ) -> Result<T, Error> {
        let mut delays = 0;
        loop {
            let turn = self.connections.take_turn();
            let session = self.sessions.get(turn).unwrap_or(&self.sessions[0]);
            // The slot of a call that is dropped stays taken, since its state is unknown.
            session.vacancies.acquire().await.expect("it is never closed").forget();
            let (slot, sequence) = session.free.borrow_mut().pop().expect("each vacancy has its slot");
            let head = Sequence { session: session.id, sequence, slot, highest_slot: session.highest_slot, caches };
            let record = self.connections.all[turn].exchange(Request(Some(head), operations)).await;
            let (record, failure) = record.map_or_else(|error| (Bytes::new(), Some(error)), |record| (record, None));
            let mut results = failure.map_or_else(|| Results::of(&record), Err);
            let was_counted = results.as_mut().is_ok_and(|results| results.take::<SequenceOk>().is_ok());
            session.free.borrow_mut().push((slot, sequence.wrapping_add(was_counted.into())));
            session.vacancies.add_permits(1);
            let mut results = results?;
            if !matches!(results.status, STATUS_DELAY | STATUS_GRACE) || delays == DELAYS_MAX {
                results.require_success()?;
                return Ok(read(&mut results)?);
            }
            delays += 1;
            Box::pin(sleep(DELAY)).await;
        }
    }

    pub async fn leave(&self) -> Result<(), Error> {
        for (session, connection) in self.sessions.iter().zip(&self.connections.all) {
            alone::<()>(connection, Operation::DestroySession(session.id)).await?;
        }
        alone(&self.connections.all[0], Operation::DestroyClientId(self.client)).await
    }
}

/// Its back channel is never bound to a connection.
fn session_wanted(client: u64, sequence: u32) -> CreateSession {
    let channel = |bytes_max, slots| Channel {
        padding: 0,
        request_bytes_max: bytes_max,
        reply_bytes_max: bytes_max,
        cached_bytes_max: CACHED_REPLY_BYTES,
        operations_max: OPERATIONS_MAX,
        slots,
        rdma_reads: None,
    };
    let (fore, back) = (channel(RECORD_BYTES_MAX as u32, SLOTS), channel(CACHED_REPLY_BYTES, 1));
    let callback = CallbackProgram { program: 0, security: Array(vec![CallbackSecurity::None]) };
    CreateSession { client, sequence, flags: 0, fore, back, callback }
}

async fn renew(server: Weak<Server>) {
    loop {
        sleep(RENEWAL_INTERVAL).await;
        let Some(server) = server.upgrade() else { return };
        if server.run(&[], false, |_| Ok(())).await.is_err() {
            return;
        }
    }
}
