//! Serving every protocol on an address that this node has taken.

use std::net::IpAddr;

use tokio::task::JoinSet;

use crate::{Error, block, nfs};

pub struct Listeners {
    pub nfs: nfs::Listeners,
    /// Its connections are on the same list.
    pub block: block::Listeners,
}

impl Listeners {
    /// Listens on the calling core until the set is dropped.
    pub fn listen_on(&self, address: IpAddr) -> Result<JoinSet<()>, Error> {
        let mut listening = JoinSet::new();
        self.nfs.listen_on(address, &mut listening)?;
        self.block.listen_on(address, &mut listening)?;
        Ok(listening)
    }
}
