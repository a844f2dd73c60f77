//! Four nodes and three etcd members as real processes, which fail in many ways under a load that verifies.

mod addresses;
mod cluster;
mod etcd;
#[allow(dead_code)]
#[path = "../node/files.rs"]
mod files;
mod ledger;
mod load;
mod losses;
mod network;
mod partitions;
mod referrals;
#[allow(dead_code)]
#[path = "../node/rig.rs"]
mod rig;
mod sandbox;
mod upkeep;
