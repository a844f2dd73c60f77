//! An iSCSI target for block volumes.

pub mod wire;
