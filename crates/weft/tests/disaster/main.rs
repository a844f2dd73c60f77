//! Moving, losing and rolling back coordinators under real processes, with every byte compared afterwards.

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
