//! The shipped file system, shard, fabric and supervisor on simulated disks and networks, in virtual time, on one thread.
//!
//! A seed decides everything: the machine, the order of tasks, the clients' calls, when it crashes and what the disks
//! keep. So a failure can be replayed with `weft-sim --scenario NAME --from SEED --seeds 1`.

mod call;
mod client;
mod cluster;
mod coordinator;
mod disk;
mod machine;
mod medium;
mod model;
mod network;
mod pipe;
mod process;
mod scenario;
mod tally;
mod trial;
mod workload;
mod world;

pub use coordinator::SimCoordinator;
pub use disk::Operation;
pub use machine::{Machine, Node, Setup};
pub use scenario::{Outcome, Sabotage, Scenario};
pub use tally::Tally;
pub use world::{SimWorld, moment};
