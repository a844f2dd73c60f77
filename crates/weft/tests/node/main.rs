//! The `weft` binary as its users meet it: real processes, files and sockets, all on loopback.

mod api;
mod blocks;
#[allow(dead_code, reason = "the NFS server's tests use the rest")]
#[path = "../../../nfs/tests/server/client.rs"]
mod client;
#[allow(dead_code, reason = "the NFS server's tests use the rest")]
#[path = "../../../nfs/tests/server/client4.rs"]
mod client4;
mod crashes;
mod damage;
mod files;
mod fixture;
mod images;
#[path = "fixture/node.rs"]
mod node;
mod rig;
mod serving;
mod shares;
mod space;
mod volume_sockets;
mod volumes;
