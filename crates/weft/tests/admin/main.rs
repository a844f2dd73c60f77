//! Administering nodes and clusters with the `weft` binary: real processes and a real etcd, all on loopback.

mod addresses;
mod api;
#[allow(dead_code, reason = "the node's tests use the rest")]
#[path = "../node/blocks.rs"]
mod blocks;
#[allow(dead_code, reason = "the NFS server's tests use the rest")]
#[path = "../../../nfs/tests/server/client.rs"]
mod client;
#[allow(dead_code, reason = "the NFS server's tests use the rest")]
#[path = "../../../nfs/tests/server/client4.rs"]
mod client4;
mod cluster;
mod crashes;
mod direct;
mod disks;
mod distributed;
#[path = "../node/files.rs"]
mod files;
mod joining;
mod locks;
#[path = "../node/fixture/node.rs"]
mod node;
mod nodes;
mod outage;
mod playground;
#[allow(dead_code, reason = "the node's tests use the rest")]
#[path = "../node/rig.rs"]
mod rig;
mod status;
mod volumes;
