//! A file system with a name, the one check of who may reach it, and the node's list of them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::{Caller, Error, Fs, Handle};

/// Only root may send from a port below this.
const RESERVED_PORT_END: u16 = 1024;
/// A share logs each kind of refusal at most this often, so that a client cannot flood the log.
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The networks that clients may come from. While it is empty, only loopback.
    pub allow: Vec<IpNet>,
    /// Treats root as nobody.
    pub root_squash: bool,
    /// Takes only requests from a port below 1024, since any user could claim any identity from the others.
    pub reserved_port: bool,
    pub quota_bytes: Option<u64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { allow: Vec::new(), root_squash: true, reserved_port: true, quota_bytes: None }
    }
}

impl Settings {
    pub fn allows(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        if self.allow.is_empty() { address.is_loopback() } else { self.allow.iter().any(|net| net.contains(&address)) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("its address is not on the share's list; to admit it, add --allow {0}")]
    Address(IpNet),
    #[error("its port is not a reserved one; mount as root with resvport, or set --any-port")]
    Port,
}

pub struct Share {
    pub id: u64,
    pub name: String,
    pub fs: Arc<Fs>,
    settings: RwLock<Settings>,
    quiet_until: Mutex<[Duration; 2]>,
}

impl Share {
    pub fn new(id: u64, name: String, settings: Settings, fs: Arc<Fs>) -> Self {
        fs.set_quota(settings.quota_bytes);
        Self { id, name, fs, settings: RwLock::new(settings), quiet_until: Mutex::default() }
    }

    pub fn settings(&self) -> Settings {
        self.settings.read().clone()
    }

    /// Holds from the next request on, also for clients that have mounted the share.
    pub fn set_settings(&self, settings: Settings) {
        let mut current = self.settings.write();
        self.fs.set_quota(settings.quota_bytes);
        *current = settings;
    }

    pub fn handle(&self, inode: u64) -> Handle {
        Handle { share: self.id, shard: self.fs.shard().id().0, snapshot: 0, inode }
    }

    /// The check for every request. Turns the identity that it claims into the one that it acts as, or logs the refusal.
    pub fn admit(&self, peer: SocketAddr, caller: &mut Caller) -> Result<(), Refusal> {
        let settings = self.settings.read();
        let refusal = if !settings.allows(peer.ip()) {
            Refusal::Address(peer.ip().to_canonical().into())
        } else if settings.reserved_port && peer.port() >= RESERVED_PORT_END {
            Refusal::Port
        } else {
            caller.squash(settings.root_squash);
            return Ok(());
        };
        drop(settings);
        let now = self.fs.shard().world().monotonic();
        let quiet_until = &mut self.quiet_until.lock()[usize::from(refusal == Refusal::Port)];
        if now >= *quiet_until {
            *quiet_until = now + REFUSAL_LOG_INTERVAL;
            tracing::warn!("share {0} refused {peer}: {refusal} (weft share set {0})", self.name);
        }
        Err(refusal)
    }
}

/// The shares that a node serves now.
#[derive(Default)]
pub struct Shares {
    /// Of a share that exists but is not open, only the name.
    by_id: RwLock<BTreeMap<u64, Result<Arc<Share>, String>>>,
}

impl Shares {
    /// Replaces a share with the same id.
    pub fn insert(&self, share: Arc<Share>) {
        self.by_id.write().insert(share.id, Ok(share));
    }

    /// Notes a share that exists but cannot be served now, and takes it out of service if it was in.
    pub fn expect(&self, id: u64, name: String) {
        self.by_id.write().insert(id, Err(name));
    }

    pub fn remove(&self, id: u64) -> Option<Arc<Share>> {
        self.by_id.write().remove(&id)?.ok()
    }

    pub fn by_id(&self, id: u64) -> Option<Arc<Share>> {
        self.by_id.read().get(&id)?.as_ref().ok().cloned()
    }

    /// In any case.
    pub fn by_name(&self, wanted: impl AsRef<[u8]>) -> Result<Arc<Share>, Error> {
        let is_wanted = |name: &String| name.as_bytes().eq_ignore_ascii_case(wanted.as_ref());
        let shares = self.by_id.read();
        let found = shares.values().find(|share| share.as_ref().map_or_else(is_wanted, |share| is_wanted(&share.name)));
        found.ok_or(Error::NotFound)?.clone().map_err(|_| not_open())
    }

    /// Clients wait for a share that is expected. One that is told that its handles are stale never recovers.
    pub fn by_handle(&self, handle: &Handle) -> Result<Arc<Share>, Error> {
        match self.by_id.read().get(&handle.share) {
            Some(Ok(share)) if share.handle(handle.inode) == *handle => Ok(share.clone()),
            Some(Err(_)) => Err(not_open()),
            _ => Err(Error::Stale),
        }
    }

    /// In the order of their names.
    pub fn list(&self) -> Vec<Arc<Share>> {
        let mut shares: Vec<_> = self.by_id.read().values().flatten().cloned().collect();
        shares.sort_by(|left, right| left.name.cmp(&right.name));
        shares
    }
}

fn not_open() -> Error {
    Error::Unavailable("it is not open".into())
}
