//! What the protocols on TCP and Unix sockets share: moving requests and replies fast, fairly and in bounded memory.
//!
//! A server has one [`Connections`]. It wraps an accepted socket in a [`Socket`], holds any handshake under
//! [`Connections::greet`], and gives the rest to [`Connections::serve`] with a [`Framer`], which cuts the stream into
//! records, and a [`Protocol`], which answers them into a [`SendQueue`].

mod budget;
mod connection;
mod connections;
mod framer;
mod inbox;
mod limits;
mod line;
mod outbox;
mod protocol;
mod queue;
mod roster;
mod running;
mod share;
mod socket;
mod stall;
mod throttle;

pub use budget::{Account, Budget, Charge};
pub use connections::Connections;
pub use framer::{Frame, Framer, HeadFramer, Heads, Piece};
pub use limits::{
    CONNECTION_BYTES_MAX, CONNECTION_REQUESTS_MAX, HANDSHAKE_TIMEOUT, HANDSHAKES_MAX, LARGE_RECORD_BYTES, PIECE_BYTES,
    REPLY_HEAD_BYTES, SMALL_BYTES, STALL_TIMEOUT, STOP_TIMEOUT,
};
pub use protocol::{Closed, Protocol, Step};
pub use queue::{Leased, SendQueue};
pub use running::Running;
pub use share::{Portion, Share};
pub use socket::{Hangup, Socket, Stream};
pub use throttle::Throttle;
