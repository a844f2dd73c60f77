//! The admin API under `/api/v1`, and the client that the command line uses.
//!
//! It is served on the data directory's Unix socket, which only the owner can open, and on a port to those who show the
//! token. Beyond loopback that port speaks TLS.

mod client;
mod routes;
mod server;
mod tls;
mod token;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use client::{Client, ClientError};
pub use server::Api;

const PREFIX: &str = "/api/v1";

/// The largest request has all floating addresses: 12 KiB.
const BODY_BYTES_MAX: usize = 64 << 10;
const HEADER_BYTES_MAX: usize = 16 << 10;
/// For each listener, so that a flood on the port cannot shut the owner out of the socket. More connections wait.
const CONNECTIONS_MAX: usize = 64;
/// For the answers in progress when the node ends, such as the one to the request that removed it.
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);
/// For the TLS handshake, for a request's head to arrive, and again for its body.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the client waits for a node that has taken its connection. Deleting a share frees all its extents first.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub node: weft_node::Status,
    pub api: weft_node::Service,
    /// The SHA-256 of its certificate, if it has an address with TLS.
    pub api_fingerprint: Option<String>,
}

/// The id of the node that a share or volume is tied to, or none.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Home {
    node: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NewAddresses {
    addresses: Vec<weft_node::FloatingAddress>,
}

/// How many locks.
#[derive(Serialize, Deserialize)]
struct Freed {
    freed: usize,
}

/// The body of every answer with a status of 400 or more.
#[derive(Serialize, Deserialize)]
struct Failure {
    error: String,
}
