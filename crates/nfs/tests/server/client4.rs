//! A client of NFSv4.2 with one session, on top of the one that controls every byte.

use std::cell::Cell;

use bytes::Bytes;
use weft_nfs::wire::nfs4::*;
use weft_nfs::wire::rpc::{self, AcceptStatus, Call};
use weft_nfs::wire::{Array, Decoder, Encoder, Opaque, Records, Xdr};

use crate::client::Client;
use crate::node::Node;

pub const READ: u32 = 1;
pub const WRITE: u32 = 2;
pub const BOTH: u32 = 3;

pub struct Client4 {
    pub rpc: Client,
    pub created: CreateSessionOk,
    sequence: Cell<u32>,
}

/// A reply, read from the front.
#[derive(Debug, PartialEq)]
pub struct Answer {
    pub status: Result<(), Status>,
    rest: Bytes,
}

#[derive(Clone)]
pub struct File {
    pub handle: Handle,
    pub stateid: Stateid,
    pub delegation: Option<Stateid>,
}

impl Answer {
    pub fn of(record: Bytes) -> Self {
        let mut input = Decoder::new(&record);
        let (_, head): (rpc::Reply, ReplyHead) = input.read().unwrap();
        Self { status: head.status, rest: record.slice_ref(input.rest()) }
    }

    pub fn take<T: Xdr>(&mut self) -> T {
        let mut input = Decoder::new(&self.rest);
        let value = input.read().unwrap();
        self.rest = self.rest.slice_ref(input.rest());
        value
    }

    /// The next operation's outcome.
    pub fn next<T: Xdr>(&mut self) -> Result<T, Status> {
        self.take::<(u32, Result<T, Status>)>().1
    }
}

pub fn compound(minor_version: u32, operations: impl IntoIterator<Item = Operation>) -> Compound {
    Compound { tag: Bytes::new(), minor_version, operations: Array(operations.into_iter().collect()) }
}

pub fn alone<T: Xdr>(rpc: &Client, minor_version: u32, operation: Operation) -> Result<T, Status> {
    rpc.send(&rpc.encode(&compound(minor_version, [operation])));
    Answer::of(rpc.receive().unwrap()).next()
}

pub fn owner(name: &'static str) -> Owner {
    Owner { client: 0, name: Opaque(name.into()) }
}

pub fn introduce(rpc: &Client, name: &'static str, boot: u8) -> Result<ExchangeIdOk, Status> {
    let (name, protection) = (Opaque(name.into()), Protection::None);
    alone(rpc, 2, Operation::ExchangeId(ExchangeId { verifier: [boot; 8], name, flags: 0, protection, software: None }))
}

pub fn create_session(rpc: &Client, client: u64, sequence: u32) -> Result<CreateSessionOk, Status> {
    let channel = Channel {
        padding: 0,
        request_bytes_max: u32::MAX,
        reply_bytes_max: u32::MAX,
        cached_bytes_max: u32::MAX,
        operations_max: u32::MAX,
        slots: 4,
        rdma_reads: None,
    };
    let callback = CallbackProgram { program: 0x4000_0000, security: Array(vec![CallbackSecurity::None]) };
    let create = CreateSession { client, sequence, flags: SESSION_BACKCHANNEL, fore: channel, back: channel, callback };
    alone(rpc, 2, Operation::CreateSession(create))
}

impl Client4 {
    pub fn start(node: &Node, name: &'static str) -> Self {
        let client = Self::reclaiming(node.client(), name, 1);
        client.complete_reclaim();
        client
    }

    pub fn reclaiming(rpc: Client, name: &'static str, boot: u8) -> Self {
        let known = introduce(&rpc, name, boot).unwrap();
        Self { created: create_session(&rpc, known.client, known.sequence).unwrap(), rpc, sequence: Cell::new(0) }
    }

    pub fn complete_reclaim(&self) {
        self.run([Operation::ReclaimComplete(false)]).status.unwrap();
    }

    /// With SEQUENCE in front.
    pub fn encode(&self, operations: impl IntoIterator<Item = Operation>) -> Bytes {
        self.sequence.update(|sequence| sequence + 1);
        let (session, sequence) = (self.created.session, self.sequence.get());
        let operations: Vec<_> = operations.into_iter().collect();
        let caches =
            !operations.iter().any(|operation| matches!(operation, Operation::Read(_) | Operation::ReadDir(_)));
        let first = Operation::Sequence(Sequence { session, sequence, slot: 0, highest_slot: 0, caches });
        self.rpc.encode(&compound(2, [first].into_iter().chain(operations)))
    }

    /// From the operation after SEQUENCE.
    pub fn receive(&self) -> Answer {
        let mut answer = Answer::of(self.rpc.receive().unwrap());
        let _ = answer.next::<SequenceOk>();
        answer
    }

    pub fn run(&self, operations: impl IntoIterator<Item = Operation>) -> Answer {
        self.rpc.send(&self.encode(operations));
        self.receive()
    }

    pub fn on<T: Xdr>(&self, handle: &Handle, operation: Operation) -> Result<T, Status> {
        let mut answer = self.run([Operation::PutHandle(handle.clone()), operation]);
        answer.status?;
        answer.next::<()>().and_then(|()| answer.next())
    }

    pub fn top(&self) -> Handle {
        let mut answer =
            self.run([Operation::PutRootHandle, Operation::Lookup("default".into()), Operation::GetHandle]);
        answer.next::<()>().and(answer.next::<()>()).and(answer.next()).unwrap()
    }

    pub fn open_as(&self, at: &Handle, claim: Claim, access: u32, deny: u32) -> Result<File, Status> {
        let create = matches!(claim, Claim::Name(_)).then(|| CreateHow::Unchecked(Attributes::default()));
        let open = Operation::Open(Open { seqid: 0, access, deny, owner: owner("opener"), create, claim });
        let mut answer = self.run([Operation::PutHandle(at.clone()), open, Operation::GetHandle]);
        answer.status?;
        let OpenOk { stateid, delegation, .. } = answer.next::<()>().and(answer.next())?;
        let delegation = if let Delegation::Read(delegation) = delegation { Some(delegation.stateid) } else { None };
        Ok(File { handle: answer.next()?, stateid: Stateid { seqid: 0, ..stateid }, delegation })
    }

    /// Makes the file if there is none.
    pub fn open(&self, name: &'static str, access: u32) -> File {
        self.open_as(&self.top(), Claim::Name(name.into()), access, 0).unwrap()
    }

    pub fn close(&self, file: &File) {
        self.on::<Stateid>(&file.handle, Operation::Close(Close { seqid: 0, stateid: file.stateid })).unwrap();
    }

    pub fn write(&self, file: &File, data: impl Into<Bytes>) -> Result<WriteOk, Status> {
        let write = Write { stateid: file.stateid, offset: 0, stability: Stability::FileSync, data: data.into() };
        self.on(&file.handle, Operation::Write(write))
    }

    pub fn read(&self, file: &File) -> Result<Vec<u8>, Status> {
        let read = Operation::Read(Read { stateid: file.stateid, offset: 0, count: u32::MAX });
        self.on::<ReadOk>(&file.handle, read).map(|read| read.data.concat())
    }

    /// The first 100 bytes, for writing.
    pub fn lock(&self, file: &File, is_reclaim: bool) -> Result<Stateid, Status> {
        let locker = Locker::New(NewLocker { open_seqid: 0, open: file.stateid, seqid: 0, owner: owner("locker") });
        self.on(
            &file.handle,
            Operation::Lock(Lock { kind: LockKind::Write, is_reclaim, offset: 0, bytes: 100, locker }),
        )
    }

    /// Waits for a recall, and agrees to it.
    pub fn take_recall(&self) -> Stateid {
        let (call, callback): (Call, Callback) = Decoder::new(&self.rpc.receive().unwrap()).read().unwrap();
        let [CallbackOperation::Sequence(_), CallbackOperation::Recall(recall)] = &callback.operations.0[..] else {
            panic!("{callback:?} is no recall");
        };
        let mut reply = Encoder::default();
        let results = CallbackReply { status: Ok(()), tag: Bytes::new(), operations: 2, first: (11, Ok(())) };
        reply.record(&rpc::Reply::new(call.xid, AcceptStatus::Success), &results);
        self.rpc.send(&bytes::Buf::copy_to_bytes(&mut reply, results.encoded_bytes() + 28));
        recall.stateid
    }
}
