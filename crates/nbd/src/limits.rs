//! Limits, with their reasons.

use std::time::Duration;

/// Of an option's data: the protocol's longest name, and as much again for what follows it.
pub const OPTION_BYTES_MAX: u32 = 8 << 10;
/// Refused volumes in one handshake. Each may cost a line in the log.
pub const REFUSALS_MAX: usize = 4;
/// Of one BLOCK_STATUS reply, which then has 32 KiB. The client asks again for the rest.
pub const EXTENTS_MAX: usize = 4096;
/// Of the text in an error reply, which must fit into the memory that any reply has.
pub const MESSAGE_BYTES_MAX: usize = 256;
/// How long after a client's DISC its changes may still begin, if it has closed its side of a TCP connection. It takes
/// longer to give up on one node and write through another.
pub const FAREWELL_PATIENCE: Duration = Duration::from_secs(1);
/// Of one read, in memory at a time. A longer one is sent as it is read. Linux and qemu-img ask for less by default.
pub const HELD_PIECES_MAX: usize = 4;
pub const HELD_BYTES_MAX: usize = HELD_PIECES_MAX * weft_socket::PIECE_BYTES;
