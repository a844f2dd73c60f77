//! Threads, time and randomness.
//!
//! A node runs one single-threaded runtime per [`Core`]. Tasks never move between threads, so futures need not be
//! `Send`. The engine sees all of this only through [`World`], which a simulation replaces.

mod cores;
mod world;

pub use cores::{Core, block_on};
pub use futures_util::future::LocalBoxFuture;
pub use world::{RealWorld, World, within};
