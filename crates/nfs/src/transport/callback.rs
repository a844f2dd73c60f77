//! Calls from the server to a client: over one of the client's connections, or over one that is made for the call.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::task::Context;

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::limits::{CALLBACK_TIMEOUT, SMALL_BYTES};
use crate::wire::rpc::{self, Call, Procedure};
use crate::wire::{Encoder, Frame, Framer, Records};

/// The way back through a connection. Any core may call.
#[derive(Default)]
pub struct Backchannel {
    state: Mutex<State>,
    connection: AtomicWaker,
}

#[derive(Default)]
struct State {
    unsent: Vec<Encoder>,
    awaited: BTreeMap<u32, oneshot::Sender<Bytes>>,
    last_xid: u32,
    is_closed: bool,
}

impl Backchannel {
    pub fn is_open(&self) -> bool {
        !self.state.lock().is_closed
    }

    /// `None` without an answer in time. The header's xid is chosen here.
    pub async fn call<P: Procedure>(&self, header: Call, arguments: &P) -> Option<P::Reply> {
        let (answer, answered) = oneshot::channel();
        {
            let state = &mut *self.state.lock();
            if state.is_closed {
                return None;
            }
            state.last_xid = state.last_xid.wrapping_add(1);
            let mut record = Encoder::default();
            record.record(&Call { xid: state.last_xid, ..header }, arguments);
            state.unsent.push(record);
            state.awaited.retain(|_, answer| !answer.is_closed());
            state.awaited.insert(state.last_xid, answer);
        }
        self.connection.wake();
        rpc::decode_reply::<P>(&timeout(CALLBACK_TIMEOUT, answered).await.ok()?.ok()?).ok()
    }

    pub(super) fn drain(&self, context: &Context, output: &mut Encoder) {
        self.connection.register(context.waker());
        for record in std::mem::take(&mut self.state.lock().unsent) {
            let (head, rest) = record.into_parts();
            output.put(&head);
            output.share(&rest);
        }
    }

    pub(super) fn deliver(&self, record: &Bytes) {
        if let Some(answer) = rpc::xid(record).ok().and_then(|xid| self.state.lock().awaited.remove(&xid)) {
            let _ = answer.send(Bytes::copy_from_slice(record));
        }
    }

    pub(super) fn close(&self) {
        *self.state.lock() = State { is_closed: true, ..State::default() };
    }
}

/// One call over a new connection from the address that the client knows. `None` without an answer in time.
pub async fn dial<P: Procedure>(from: IpAddr, to: SocketAddr, header: Call, arguments: &P) -> Option<P::Reply> {
    let exchange = async {
        let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.ok()?;
        socket.bind(SocketAddr::new(from, 0)).ok()?;
        let (mut stream, mut output) = (socket.connect(to).await.ok()?, Encoder::default());
        output.record(&header, arguments);
        stream.write_all_buf(&mut output).await.ok()?;
        let (mut framer, mut input) = (Framer::new(SMALL_BYTES), Bytes::new());
        loop {
            match framer.next(&mut input).ok()? {
                Frame::Record(record) => return rpc::decode_reply::<P>(&record).ok(),
                Frame::NeedsRoom { .. } => framer.make_room(),
                Frame::NeedsInput => {
                    let mut received = Vec::with_capacity(SMALL_BYTES);
                    stream.read_buf(&mut received).await.ok().filter(|&bytes| bytes > 0)?;
                    input = received.into();
                }
            }
        }
    };
    timeout(CALLBACK_TIMEOUT, exchange).await.ok()?
}
