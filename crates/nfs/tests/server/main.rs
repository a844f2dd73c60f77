//! The server on the real engine, through loopback sockets.

mod access;
mod client;
mod discovery;
mod failover;
mod forwarding;
mod independent;
mod mesh;
mod node;
mod pressure;
mod procedures;
mod retries;
mod transport;
