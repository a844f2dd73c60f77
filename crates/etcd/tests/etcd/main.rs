//! The client against real etcd processes on loopback.

mod access;
#[path = "../../../coordinator/tests/conformance/mod.rs"]
mod conformance;
mod failover;
mod keys;
mod launcher;
mod leases;
mod rig;
