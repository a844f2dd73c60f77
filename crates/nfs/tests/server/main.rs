//! The server on the real engine, through loopback sockets.

mod access;
mod client;
mod client4;
mod delegations;
mod discovery;
mod failover;
mod forwarding;
mod independent;
mod mesh;
mod nlm;
mod node;
mod pressure;
mod procedures;
mod retries;
mod state4;
mod transport;
