//! The clients that this node knows, and the memory that they take.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};
use weft_fs::{COURTESY, Holder, Tenure};

use super::Nfs4;
use super::callback::Dialback;
use super::fault::Outcome;
use super::limits::{CLIENT_BYTES, LEASE_SLACK, TICK};
use super::sessions::Session;
use super::state::States;
use super::tie::Tie;
use crate::limits::Limits;
use crate::wire::nfs4::{CreateSessionOk, Status, Verifier};

/// The part of a client's id that is its own. The rest is the same for all that one process has given out.
const OWN_BITS: u32 = 40;

/// Memory that is given back when this is dropped.
pub type Room = OwnedSemaphorePermit;

pub struct Clients {
    pub registry: RwLock<Registry>,
    pub lease: Duration,
    room: Arc<Semaphore>,
    prefix: AtomicU64,
    is_swept: AtomicBool,
}

#[derive(Default)]
pub struct Registry {
    pub by_id: HashMap<u64, Arc<Client>>,
    /// By the id of their holder.
    pub confirmed: HashMap<u64, Arc<Client>>,
    pub unconfirmed: HashMap<u64, Arc<Client>>,
}

/// What a client says of itself, and where it says it.
pub struct Introduction {
    pub name: Bytes,
    pub verifier: Verifier,
    /// `None` without credentials.
    pub user: Option<u32>,
    pub peer: SocketAddr,
    pub local: IpAddr,
    pub has_sessions: bool,
}

pub struct Client {
    /// Its term is the client's id.
    pub holder: Holder,
    pub who: Introduction,
    pub lease: Duration,
    pub born: Instant,
    heard_millis: AtomicU64,
    pub inner: Mutex<Inner>,
    _room: Room,
}

#[derive(Default)]
pub struct Inner {
    pub standing: Standing,
    /// It has said that it has reclaimed all, or shown it.
    pub has_reclaimed: bool,
    /// When it last reclaimed anything, after its birth.
    pub reclaimed: Duration,
    pub states: States,
    pub ties: HashMap<u64, Arc<Tie>>,

    pub sessions: Vec<Arc<Session>>,
    /// Of its last CREATE_SESSION, with the answer.
    pub sequence: u32,
    pub last_created: Option<CreateSessionOk>,

    /// Of a 4.0 client: what it has confirmed, and what it is about to.
    pub dialback: Option<Arc<Dialback>>,
    pub offered: Option<Arc<Dialback>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Unconfirmed,
    Confirmed,
    /// It has lost something. What is left stays with the owners, for it to reclaim.
    Forgotten,
    /// Nothing of it is to stay.
    Dismissed,
}

pub fn is_reserved(peer: SocketAddr) -> bool {
    peer.port() < weft_fs::RESERVED_PORT_END
}

impl Introduction {
    /// With the client's address, so that machines which were cloned with their name keep apart, and the kind of its
    /// port, so that a user there cannot pass for the kernel.
    pub fn holder_id(&self) -> u64 {
        let addresses = [self.peer.ip(), self.local].map(crate::nfs3::hash_address);
        let seed = addresses[0]
            ^ addresses[1].rotate_left(1)
            ^ u64::from(self.has_sessions)
            ^ (u64::from(is_reserved(self.peer)) << 1);
        xxhash_rust::xxh3::xxh3_64_with_seed(&self.name, seed)
    }
}

impl Client {
    #[allow(clippy::misnamed_getters, reason = "the holder's id is a hash of the name")]
    pub fn id(&self) -> u64 {
        self.holder.term
    }

    pub fn tenure(&self) -> Tenure {
        Tenure { boot: u64::from_be_bytes(self.who.verifier), lease: Some(self.lease + LEASE_SLACK) }
    }

    pub fn hear(&self) {
        let now = self.born.elapsed();
        // The owners keep what it holds only until another wants it, so they must hear of its return at once.
        if now > Duration::from_millis(self.heard_millis.swap(now.as_millis() as u64, Relaxed)) + self.lease {
            self.inner.lock().ties.values().for_each(|tie| tie.wake.notify_one());
        }
    }

    /// After its birth.
    pub fn heard(&self) -> Duration {
        Duration::from_millis(self.heard_millis.load(Relaxed))
    }

    pub fn silence(&self) -> Duration {
        self.born.elapsed().saturating_sub(self.heard())
    }

    /// Whether taking its name would cost it anything.
    pub fn is_active(&self) -> bool {
        let inner = self.inner.lock();
        self.silence() < self.lease && !(inner.states.is_empty() && inner.sessions.is_empty())
    }

    /// A client that is silent for a whole lease is taken to have reclaimed all that it wants.
    pub fn is_past_reclaiming(&self) -> bool {
        let inner = self.inner.lock();
        inner.has_reclaimed || self.born.elapsed() > inner.reclaimed + self.lease
    }
}

/// Neither all zeros nor all ones, which stateids keep for themselves.
fn new_prefix() -> u64 {
    rand::random_range(1..u64::MAX >> OWN_BITS)
}

impl Clients {
    pub fn new(limits: &Limits) -> Self {
        Self {
            registry: RwLock::default(),
            lease: limits.lease,
            room: Arc::new(Semaphore::new(limits.state_bytes)),
            prefix: new_prefix().into(),
            is_swept: AtomicBool::new(false),
        }
    }

    pub fn room(&self, bytes: usize) -> Outcome<Room> {
        Ok(self.room.clone().try_acquire_many_owned(bytes as u32).map_err(|_| Status::Resource)?)
    }

    pub fn free_bytes(&self) -> usize {
        self.room.available_permits()
    }

    pub fn find(&self, id: u64) -> Option<Arc<Client>> {
        self.registry.read().by_id.get(&id).cloned()
    }

    /// Whether this process may have given out that id.
    pub fn is_own(&self, id: u64) -> bool {
        id >> OWN_BITS == self.prefix.load(Relaxed)
    }

    /// Replaces an unconfirmed one of the same name.
    pub fn add(&self, registry: &mut Registry, who: Introduction) -> Outcome<Arc<Client>> {
        let _room = self.room(CLIENT_BYTES + who.name.len())?;
        let ids = std::iter::repeat_with(|| {
            self.prefix.load(Relaxed) << OWN_BITS | rand::random::<u64>() >> (u64::BITS - OWN_BITS)
        });
        let term = ids.into_iter().find(|id| !registry.by_id.contains_key(id)).expect("the ids never end");
        let client = Arc::new(Client {
            holder: Holder { id: who.holder_id(), term },
            who: Introduction { name: Bytes::copy_from_slice(&who.name), ..who },
            lease: self.lease,
            born: Instant::now(),
            heard_millis: AtomicU64::new(0),
            inner: Mutex::default(),
            _room,
        });
        if let Some(replaced) = registry.unconfirmed.get(&client.holder.id).cloned() {
            registry.remove(&replaced, Standing::Dismissed);
        }
        registry.unconfirmed.insert(client.holder.id, client.clone());
        registry.by_id.insert(term, client.clone());
        Ok(client)
    }

    pub fn forget(&self, client: &Client) {
        self.registry.write().remove(client, Standing::Forgotten);
    }

    /// If the address comes back, its clients must reclaim as after a restart, so their ids count as another process's.
    pub fn forget_at(&self, address: IpAddr) {
        let registry = &mut *self.registry.write();
        let theirs: Vec<_> = registry.by_id.values().filter(|client| client.who.local == address).cloned().collect();
        theirs.iter().for_each(|client| registry.remove(client, Standing::Forgotten));
        self.prefix.store(new_prefix(), Relaxed);
    }

    /// Those whose lease is over stay as long as the owners keep what they hold, unless their memory is needed.
    fn sweep(&self, state_bytes: usize) {
        let is_scarce = self.free_bytes() < state_bytes / 4;
        let is_gone = |client: &&Arc<Client>| {
            let Inner { states, standing, .. } = &mut *client.inner.lock();
            states.owners.prune(client.born.elapsed().saturating_sub(self.lease));
            states.forget_revoked(client.heard().saturating_sub(2 * self.lease));
            let Some(overdue) = client.silence().checked_sub(self.lease + LEASE_SLACK) else { return false };
            is_scarce || overdue > COURTESY || *standing == Standing::Unconfirmed
        };
        let gone: Vec<_> = self.registry.read().by_id.values().filter(is_gone).cloned().collect();
        gone.iter().for_each(|client| self.registry.write().remove(client, Standing::Dismissed));
    }
}

impl Registry {
    /// Gives the client that it replaces.
    pub fn confirm(&mut self, client: &Arc<Client>) -> Option<Arc<Client>> {
        self.unconfirmed.remove(&client.holder.id);
        let replaced = self.confirmed.get(&client.holder.id).cloned();
        replaced.iter().for_each(|replaced| self.remove(replaced, Standing::Dismissed));
        let is_namesake = |other: &&Arc<Client>| {
            let (theirs, own) = (&other.who, &client.who);
            theirs.name == own.name && theirs.verifier != own.verifier && other.silence() < other.lease
        };
        if let Some(other) = self.confirmed.values().find(is_namesake) {
            tracing::warn!(
                "the NFS clients at {} and {} have the same name, {:?}; they are told apart by address, which fails \
                 behind NAT, so give each its own host name or nfs.nfs4_unique_id",
                other.who.peer.ip(),
                client.who.peer.ip(),
                client.who.name,
            );
        }
        client.inner.lock().standing = Standing::Confirmed;
        self.confirmed.insert(client.holder.id, client.clone());
        replaced
    }

    pub fn remove(&mut self, client: &Client, standing: Standing) {
        if self.by_id.remove(&client.id()).is_none() {
            return;
        }
        let inner = &mut *client.inner.lock();
        let by_name = if inner.standing == Standing::Confirmed { &mut self.confirmed } else { &mut self.unconfirmed };
        by_name.remove(&client.holder.id);
        (inner.standing, inner.sessions, inner.states) = (standing, Vec::new(), States::default());
        inner.ties.values().for_each(|tie| tie.wake.notify_one());
    }
}

impl Nfs4 {
    /// From the first client on, on that client's core.
    pub(super) fn keep_sweeping(self: &Arc<Self>) {
        if !self.clients.is_swept.swap(true, Relaxed) {
            tokio::task::spawn_local(sweep(Arc::downgrade(self)));
        }
    }
}

async fn sweep(nfs: Weak<Nfs4>) {
    loop {
        sleep(TICK).await;
        let Some(nfs) = nfs.upgrade() else { return };
        nfs.clients.sweep(nfs.reach.limits.state_bytes);
    }
}
