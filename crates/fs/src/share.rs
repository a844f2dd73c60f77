//! A file system with a name, the one check of who may reach it, and the node's list of them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::{Caller, Error, Fs, Handle, NOBODY, ROOT, top_of};

const LOOPBACK: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
];
/// Only root may send from a port below this.
pub const RESERVED_PORT_END: u16 = 1024;
/// A share logs each kind of refusal at most this often, so that a client cannot flood the log.
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The networks that clients may come from. While it is empty, only loopback.
    pub allow: Vec<IpNet>,
    /// More networks, whose clients change nothing. For an address in both lists the narrower network counts.
    pub read_only: Vec<IpNet>,
    /// Treats root as anonymous.
    pub root_squash: bool,
    /// Treats everyone so.
    pub squash_all: bool,
    /// Who a squashed caller is, or one without credentials.
    pub anonymous_uid: u32,
    pub anonymous_gid: u32,
    /// Takes only requests from a port below 1024, since any user could claim any identity from the others.
    pub reserved_port: bool,
    pub quota_bytes: Option<u64>,
    /// Its top-level directories lie in shards of their own. It is chosen once, when the share is made.
    pub distributed: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            allow: Vec::new(),
            read_only: Vec::new(),
            root_squash: true,
            squash_all: false,
            anonymous_uid: NOBODY,
            anonymous_gid: NOBODY,
            reserved_port: true,
            quota_bytes: None,
            distributed: false,
        }
    }
}

impl Settings {
    /// Whether it is admitted, if only to read.
    pub fn allows(&self, address: IpAddr) -> bool {
        self.is_read_only(address).is_some()
    }

    /// `None` if it is not admitted. A network that is in both lists is read-only.
    fn is_read_only(&self, address: IpAddr) -> Option<bool> {
        let address = address.to_canonical();
        let narrowest =
            |networks: &[IpNet]| networks.iter().filter(|net| net.contains(&address)).map(IpNet::prefix_len).max();
        let (writing, reading) =
            (narrowest(if self.allow.is_empty() { &LOOPBACK } else { &self.allow }), narrowest(&self.read_only));
        writing.or(reading).map(|_| reading >= writing)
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

    /// For clients only if it is not a part.
    pub fn handle(&self, inode: u64) -> Handle {
        Handle { share: self.id, top: self.fs.member().map_or(0, |_| ROOT), snapshot: 0, inode }
    }

    /// The check for every request. Turns the identity that it claims into the one that it acts as, or logs the refusal.
    pub fn admit(&self, peer: SocketAddr, caller: &mut Caller) -> Result<(), Refusal> {
        let settings = self.settings.read();
        let refusal = match settings.is_read_only(peer.ip()) {
            None => Refusal::Address(peer.ip().to_canonical().into()),
            Some(_) if settings.reserved_port && peer.port() >= RESERVED_PORT_END => Refusal::Port,
            Some(is_read_only) => {
                caller.squash(&settings);
                caller.is_read_only = is_read_only;
                return Ok(());
            }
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

/// A share that exists, wherever it is open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Known {
    pub id: u64,
    pub name: String,
    pub settings: Settings,
}

impl Known {
    /// For clients only if it is not a part.
    pub fn root(&self) -> Handle {
        Handle { share: self.id, top: if self.settings.distributed { ROOT } else { 0 }, snapshot: 0, inode: ROOT }
    }
}

enum Presence {
    Open(Arc<Share>),
    Announced(Known),
}

impl Presence {
    fn open(&self) -> Option<Arc<Share>> {
        if let Self::Open(share) = self { Some(share.clone()) } else { None }
    }

    fn name(&self) -> &str {
        match self {
            Self::Open(share) => &share.name,
            Self::Announced(known) => &known.name,
        }
    }

    /// It has the name of its share, and is in no list that clients see.
    fn is_part(&self) -> bool {
        match self {
            Self::Open(share) => share.fs.member().is_some() && share.id != top_of(share.id),
            Self::Announced(known) => known.settings.distributed && known.id != top_of(known.id),
        }
    }

    fn known(&self) -> Known {
        match self {
            Self::Open(share) => Known { id: share.id, name: share.name.clone(), settings: share.settings() },
            Self::Announced(known) => known.clone(),
        }
    }
}

/// The shares that a node has heard of, some of which are open on it.
#[derive(Default)]
pub struct Shares {
    by_id: RwLock<BTreeMap<u64, Presence>>,
}

impl Shares {
    /// Replaces a share with the same id.
    pub fn insert(&self, share: Arc<Share>) {
        self.by_id.write().insert(share.id, Presence::Open(share));
    }

    /// Notes a share that exists but is not open here, and takes it out of service if it was in.
    pub fn announce(&self, id: u64, name: String, settings: Settings) {
        self.by_id.write().insert(id, Presence::Announced(Known { id, name, settings }));
    }

    /// For a share that no longer exists.
    pub fn remove(&self, id: u64) -> Option<Arc<Share>> {
        self.by_id.write().remove(&id)?.open()
    }

    pub fn is_known(&self, id: u64) -> bool {
        self.by_id.read().contains_key(&id)
    }

    pub fn known(&self, id: u64) -> Option<Known> {
        self.by_id.read().get(&id).map(Presence::known)
    }

    /// Of a known share, by its name in any case.
    pub fn id_of(&self, name: &[u8]) -> Option<u64> {
        self.by_id
            .read()
            .iter()
            .find(|(_, share)| share.name().as_bytes().eq_ignore_ascii_case(name) && !share.is_part())
            .map(|(&id, _)| id)
    }

    pub fn by_id(&self, id: u64) -> Option<Arc<Share>> {
        self.by_id.read().get(&id)?.open()
    }

    /// In any case.
    pub fn by_name(&self, name: impl AsRef<[u8]>) -> Result<Arc<Share>, Error> {
        self.by_id(self.id_of(name.as_ref()).ok_or(Error::NotFound)?).ok_or_else(not_open)
    }

    /// An unknown share is only unavailable, since another node may just have made it, and a client that is told that
    /// its handles are stale never recovers. It is gone if it is still unknown after [`crate::Routes::catch_up`].
    pub fn by_handle(&self, handle: &Handle) -> Result<Arc<Share>, Error> {
        let share = self.by_id(handle.share).ok_or_else(not_open)?;
        match (share.fs.member(), handle.top, handle.snapshot) {
            (None, 0, 0) => {}
            // What is asked of a part as a whole is no directory's load.
            (Some(_), 1.., 0) if handle.inode == ROOT => {}
            (Some(member), 1.., 0) => member.note_operation(handle.top),
            _ => return Err(Error::Stale),
        }
        Ok(share)
    }

    /// Those that are open here, in the order of their names.
    pub fn list(&self) -> Vec<Arc<Share>> {
        let mut shares: Vec<_> = self.by_id.read().values().filter_map(Presence::open).collect();
        shares.sort_by(|left, right| left.name.cmp(&right.name));
        shares
    }

    /// All, and the parts of those that are distributed.
    pub fn list_with_parts(&self) -> Vec<Known> {
        self.by_id.read().values().map(Presence::known).collect()
    }

    /// All, in the order of their names.
    pub fn list_known(&self) -> Vec<Known> {
        let mut shares: Vec<_> = self.by_id.read().values().filter(|it| !it.is_part()).map(Presence::known).collect();
        shares.sort_by(|left, right| left.name.cmp(&right.name));
        shares
    }
}

fn not_open() -> Error {
    Error::Unavailable("it is not open".into())
}
