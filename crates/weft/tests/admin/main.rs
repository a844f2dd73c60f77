//! Administering nodes and clusters with the `weft` binary: real processes and a real etcd, all on loopback.

mod addresses;
mod api;
mod cluster;
mod direct;
mod disks;
mod distributed;
#[path = "../node/files.rs"]
mod files;
mod joining;
mod nodes;
mod outage;
mod playground;
#[allow(dead_code, reason = "the node's tests use the rest")]
#[path = "../node/rig.rs"]
mod rig;
mod status;
