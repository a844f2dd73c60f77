//! The `weft` binary as its users meet it: real processes, files and sockets, all on loopback.

mod api;
mod crashes;
mod damage;
mod files;
mod fixture;
mod rig;
mod serving;
mod shares;
mod space;
