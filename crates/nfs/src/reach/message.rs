//! A step as a call between nodes.
//!
//! Its arguments are the size of its reply, a [`Head`] with the step in postcard's format, and the data to write. The
//! reply is the counted outcome in that format, followed by the data that was read.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};
use weft_fs::{Error, Handle, Request};
use weft_transport::Message;

use super::{Reach, Step, Visitor};
use crate::limits::RECORD_BYTES_MAX;
use crate::transport::{Exchange, Unanswered};
use crate::wire::rpc::{self, AcceptStatus, Call, Credentials, Direction, Outcome};
use crate::wire::{Chunks, Decoder, MARKER_BYTES, Malformed, Sink, Xdr};

/// From the range that RFC 5531 leaves to users. It is served only to other nodes.
pub const PROGRAM: u32 = 0x2057_4654;
const VERSION: u32 = 1;
/// Set in the procedure number of a change.
const CHANGE: u32 = 1 << 16;
/// Stands for the node itself.
pub const NO_CLIENT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0));

#[derive(Serialize, Deserialize)]
struct Head<S> {
    object: Handle,
    request: Option<Request>,
    step: S,
}

struct Answer(Vec<u8>, Chunks);

impl Xdr for Answer {
    fn encode(&self, sink: &mut impl Sink) {
        (self.0.len() as u32).encode(sink);
        sink.put(&self.0);
        sink.share(&self.1);
    }

    fn decode(_: &mut Decoder) -> Result<Self, Malformed> {
        // It arrives in two parts, which `outcome` reads.
        Err(Malformed)
    }
}

pub fn is_change(call: &Call) -> bool {
    call.program == PROGRAM && call.procedure & CHANGE != 0
}

pub fn reply_bytes(exchange: &Exchange) -> usize {
    exchange.arguments().read::<u32>().map_or(0, |bytes| RECORD_BYTES_MAX.min(bytes as usize))
}

fn serialise(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("steps and their outcomes have a known length")
}

pub fn call<S: Step>(visitor: &Visitor, object: Handle, step: &S) -> Bytes {
    let call = Call {
        xid: 0,
        direction: Direction::Call,
        rpc_version: rpc::VERSION,
        program: PROGRAM,
        version: VERSION,
        procedure: S::NUMBER | if step.is_change() { CHANGE } else { 0 },
        credentials: visitor.credentials.clone(),
        verifier: Credentials::None,
    };
    let head = Bytes::from(serialise(&Head { object, request: visitor.request, step }));
    let arguments = (call, (step.reply_bytes() as u32, (head, visitor.data.clone())));
    let mut record = Vec::with_capacity(arguments.encoded_bytes());
    arguments.encode(&mut record);
    record.into()
}

pub fn outcome<S: Step>(Message { head, body }: Message) -> Result<S::Output, Error> {
    let read = || {
        let mut input = Decoder::at(&head, MARKER_BYTES.min(head.len()));
        let reply: rpc::Reply = input.read().ok()?;
        matches!(reply.outcome, Outcome::Accepted(accepted) if accepted.status == AcceptStatus::Success)
            .then_some(())?;
        let bytes = input.read::<u32>().ok()? as usize;
        let (outcome, data) = input.rest().split_at_checked(bytes)?;
        Some((postcard::from_bytes::<Result<S::Output, Error>>(outcome).ok()?, head.slice_ref(data)))
    };
    let (outcome, data) = read().ok_or_else(|| Error::Io("the share's owner runs another release".into()))?;
    let mut output = outcome?;
    if let Some(payload) = S::payload(&mut output) {
        payload.extend([data].into_iter().chain(body).filter(Buf::has_remaining));
    }
    Ok(output)
}

impl Reach {
    /// Runs a step that another node has sent.
    pub async fn answer(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        exchange.require_version(VERSION, VERSION)?;
        self.dispatch(exchange.call.procedure & !CHANGE, exchange).await
    }

    pub(super) async fn answer_step<S: Step>(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        let (_, (head, data)): (u32, (Bytes, Bytes)) = exchange.arguments().read()?;
        let Head::<S> { object, request, step } = postcard::from_bytes(&head).map_err(|_| Malformed)?;
        let client = Some(exchange.link.peer).filter(|&peer| peer != NO_CLIENT);
        let visitor = Visitor { client, request, data, ..Visitor::of(exchange) };
        let mut outcome = self.run_here(&visitor, object, &step).await;
        if let Err(Error::Unavailable(_)) = outcome {
            return Err(Unanswered::Unavailable);
        }
        let payload = outcome.as_mut().ok().and_then(S::payload).map(std::mem::take);
        exchange.reply(&Answer(serialise(&outcome), payload.unwrap_or_default()))
    }
}
