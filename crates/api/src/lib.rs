//! The admin API under `/api/v1`, and the client that the command line uses.
//!
//! It is served on the data directory's Unix socket, which only the owner can open, and on a loopback port to those who
//! show the token.

mod client;
mod routes;
mod server;
mod socket;
mod token;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use client::{Client, ClientError};
pub use server::Api;

const PREFIX: &str = "/api/v1";

/// The largest request is a share with its longest list of networks: 6 KiB.
const BODY_BYTES_MAX: usize = 64 << 10;
const HEADER_BYTES_MAX: usize = 16 << 10;
/// For each listener, so that a flood on the port cannot shut the owner out of the socket. More connections wait.
const CONNECTIONS_MAX: usize = 64;
/// For a request's head to arrive, and again for its body.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the client waits for a node that has taken its connection. Deleting a share frees all its extents first.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub node: weft_node::Status,
    pub api: weft_node::Service,
}

/// The body of every answer with a status of 400 or more.
#[derive(Serialize, Deserialize)]
struct Failure {
    error: String,
}
