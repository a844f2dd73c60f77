//! NFS, MOUNT and the portmapper

pub mod wire;
