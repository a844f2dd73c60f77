//! Moving, losing and rolling back coordinators under real processes, with every byte compared afterwards.

#[allow(dead_code, reason = "the node's tests use the rest")]
#[path = "../node/blocks.rs"]
mod blocks;
mod cluster;
mod etcd;
#[allow(dead_code)]
#[path = "../node/files.rs"]
mod files;
mod migration;
#[allow(dead_code)]
#[path = "../node/rig.rs"]
mod rig;
mod single;
mod stored;
