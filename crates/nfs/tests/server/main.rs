//! The server on the real engine, through loopback sockets.

mod access;
mod client;
mod discovery;
mod independent;
mod node;
mod pressure;
mod procedures;
mod retries;
mod transport;
