//! Keeping this node's addresses on its interfaces, for as long as it is sure that they are its own.
//!
//! It is sure while it has its lease, or the word of its peers. Nothing here waits for the coordinator or for a peer.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use super::Floating;
use super::Listeners;
use super::announce::{Announcer, tickle};
use super::connections::Connection;
use super::interfaces::{Interfaces, Site, step_aside};
use super::limits::*;
use super::records::{Obstacle, Offer, Seat, Stance, Table, is_up};
use crate::Error;
use crate::limits::POLL_INTERVAL;

pub struct Keeper {
    floating: Arc<Floating>,
    listeners: Listeners,
    posts: BTreeMap<IpAddr, Post>,
    /// Why an address could not be taken, and when.
    failures: BTreeMap<IpAddr, (String, Instant)>,
    interfaces: Interfaces,
    /// When the interfaces were last read.
    read: Option<Instant>,
    announcer: Option<Arc<Announcer>>,
    in_doubt_since: Option<Instant>,
}

/// An address that this node holds.
struct Post {
    site: Site,
    listening: JoinSet<()>,
    renewed: Instant,
    announcements: u32,
    next_announcement: Instant,
    /// The connections of the holder before.
    orphans: Arc<[Connection]>,
}

/// A change to an interface takes a lock that the kernel may hold for long, so it keeps off the core.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    spawn_blocking(call).await?
}

/// One that has had to go comes back with its next renewal.
async fn keep_secondary(posts: impl Iterator<Item = &Post>) {
    let sites = Vec::from_iter(posts.map(|post| post.site));
    if let Err(error) = blocking(move || step_aside(&sites)).await {
        tracing::debug!("cannot keep the floating addresses secondary: {error}");
    }
}

impl Keeper {
    pub fn new(floating: Arc<Floating>, listeners: Listeners) -> Self {
        let (posts, failures, interfaces, read, announcer, in_doubt_since) = Default::default();
        Self { floating, listeners, posts, failures, interfaces, read, announcer, in_doubt_since }
    }

    pub async fn run(mut self) {
        let floating = self.floating.clone();
        while !floating.is_stopped() || !self.posts.is_empty() {
            let changed = floating.fabric.changed();
            self.round().await;
            let is_in_use = !floating.state.lock().offer.0.is_empty();
            sleep(ROUND_PAUSE).await;
            tokio::select! {
                () = changed => {}
                () = floating.news.notified() => {}
                () = sleep(TICK), if is_in_use => {}
            }
        }
    }

    pub async fn round(&mut self) {
        let table = self.floating.table();
        let is_new = table.seats.0.keys().any(|address| !self.floating.state.lock().offer.0.contains_key(address));
        if is_new || (!table.seats.0.is_empty() && self.read.is_none_or(|read| read.elapsed() >= RENEWAL_INTERVAL)) {
            match blocking(Interfaces::read).await {
                Ok(interfaces) => (self.interfaces, self.read) = (interfaces, Some(Instant::now())),
                Err(error) => tracing::debug!("cannot list the network interfaces: {error}"),
            }
        }
        let wanted = self.wanted(&table);
        self.release_all_but(&wanted, &table).await;
        let start = Instant::now();
        for (address, site) in wanted {
            if !self.is_sure() {
                break;
            } else if !self.posts.contains_key(&address) {
                self.attempt(address, site).await;
            }
            self.maintain(address).await;
        }
        if self.posts.values().any(|post| post.renewed >= start) {
            keep_secondary(self.posts.values()).await;
        }

        let is_floating = |address: &IpAddr| table.seats.0.contains_key(address);
        self.failures.retain(|address, (_, time)| is_floating(address) && time.elapsed() < FAILURE_LIFETIME);
        self.floating.connections.forget_unless(|address| is_floating(&address));
        let offer = Offer(table.seats.0.iter().map(|(&address, seat)| (address, self.stance(seat))).collect());
        let mut state = self.floating.state.lock();
        state.clients.retain(|address, _| is_floating(address));
        if state.offer != offer {
            state.offer = offer;
            self.floating.progress.notify_waiters();
        }
    }

    fn is_sure(&self) -> bool {
        let vouched = self.floating.state.lock().vouched;
        self.floating.fabric.has_lease() || vouched.is_some_and(|time| time.elapsed() < VOUCHER_LIFETIME)
    }

    fn wanted(&mut self, table: &Table) -> BTreeMap<IpAddr, Site> {
        self.in_doubt_since = (!self.is_sure()).then(|| self.in_doubt_since.unwrap_or_else(Instant::now));
        if self.floating.is_stopped() || self.in_doubt_since.is_some_and(|since| since.elapsed() > DOUBT_PATIENCE) {
            return BTreeMap::new();
        }
        let (this, state) = (self.floating.fabric.node(), self.floating.state.lock());
        // A node that was down when the address was added may turn out to have it as its own.
        let fabric = &self.floating.fabric;
        let others = fabric.nodes().into_iter().filter(|node| node.id != this && is_up(fabric, node.id));
        let stances = others.filter(|_| !table.seats.0.is_empty()).flat_map(|node| Offer::load(fabric, node.id).0);
        let taken: Vec<_> =
            stances.filter(|(_, it)| *it == Stance::Unable(Obstacle::Own)).map(|(address, _)| address).collect();
        let is_free = |address| !state.leaving.contains(address) && !taken.contains(address);
        let own = table.seats.0.iter().filter(|(address, it)| it.holder == this && is_free(*address));
        own.filter_map(|(&address, seat)| Some((address, self.interfaces.fit(seat.address).ok()?.site))).collect()
    }

    fn stance(&self, seat: &Seat) -> Stance {
        let address = seat.address.addr();
        Stance::Unable(match (self.interfaces.fit(seat.address), self.failures.get(&address)) {
            _ if self.floating.state.lock().is_stopping => Obstacle::Stopping,
            (Err(obstacle), _) => obstacle,
            (Ok(fit), _) if !fit.is_running => Obstacle::LinkDown,
            (_, Some((reason, _))) => Obstacle::Failed(reason.clone()),
            _ if self.floating.fabric.is_isolated() => Obstacle::Isolated,
            _ if self.posts.contains_key(&address) => return Stance::Holds,
            _ => return Stance::Able,
        })
    }

    /// An address that moves leaves its interface first. Its clients are then reset by the next holder, which is ready
    /// for them, and not by this one, which would refuse them or drop their first attempt.
    async fn release_all_but(&mut self, wanted: &BTreeMap<IpAddr, Site>, table: &Table) {
        let released = Vec::from_iter(self.posts.extract_if(.., |address, it| wanted.get(address) != Some(&it.site)));
        let removed = released.iter().filter(|(address, _)| table.holder(*address).is_none());
        if removed.map(|(address, _)| self.floating.connections.close(*address).len()).sum::<usize>() > 0 {
            // For the resets to leave while they can.
            sleep(POLL_INTERVAL).await;
        }
        if !released.is_empty() {
            keep_secondary(self.posts.values().chain(released.iter().map(|(_, post)| post))).await;
        }
        for (address, Post { site, mut listening, .. }) in released {
            // It may have expired, and otherwise it will.
            let _ = blocking(move || site.remove()).await;
            listening.shutdown().await;
            let mut state = self.floating.state.lock();
            state.clients.insert(address, self.floating.connections.close(address));
            self.listeners.nfs.give_up(address);
        }
    }

    async fn attempt(&mut self, address: IpAddr, site: Site) {
        if self.failures.get(&address).is_some_and(|(_, time)| time.elapsed() < MOVE_PAUSE) {
            return;
        }
        self.floating.connections.admit(address);
        match self.take(site).await {
            Ok(listening) => {
                let orphans = self.floating.state.lock().clients.remove(&address).unwrap_or_default().into();
                let now = Instant::now();
                let post = Post { site, listening, renewed: now, announcements: 0, next_announcement: now, orphans };
                self.posts.insert(address, post);
                self.failures.remove(&address);
            }
            Err(error) => {
                let _ = blocking(move || site.remove()).await;
                self.floating.connections.close(address);
                if self.failures.insert(address, (error.to_string(), Instant::now())).is_none() {
                    tracing::warn!("the floating address {address} is not held here: this node {error}");
                }
            }
        }
    }

    async fn take(&mut self, site: Site) -> Result<JoinSet<()>, Error> {
        if self.announcer.is_none() {
            self.announcer = Some(Arc::new(Announcer::open().map_err(Error::cannot("open a socket for ARP"))?));
        }
        blocking(move || site.renew()).await.map_err(Error::cannot("add it to its interface"))?;
        self.listeners.listen_on(site.address.addr())
    }

    async fn maintain(&mut self, address: IpAddr) {
        let (Some(post), Some(announcer)) = (self.posts.get_mut(&address), self.announcer.clone()) else { return };
        let (site, now) = (post.site, Instant::now());
        // Rounds come at ticks, so waiting for the whole interval would make it a tick longer.
        if now + TICK / 2 >= post.renewed + RENEWAL_INTERVAL {
            post.renewed = now;
            if let Err(error) = blocking(move || site.renew()).await {
                tracing::debug!("cannot renew the floating address {address}: {error}");
            }
        }
        // Without a lease there may be a holder that no peer has told of, and its clients are not to be drawn here.
        let is_fresh = post.announcements < TICKLES;
        if now >= post.next_announcement && (is_fresh || self.floating.fabric.has_lease()) {
            let orphans = post.orphans.clone();
            let pause = TICK.saturating_mul(2u32.saturating_pow(post.announcements));
            post.next_announcement = now + pause.min(ANNOUNCEMENT_PAUSE_MAX);
            post.announcements += 1;
            let announce = move || {
                announcer.announce(site)?;
                if is_fresh { tickle(address, &orphans) } else { Ok(()) }
            };
            if let Err(error) = blocking(announce).await {
                tracing::debug!("cannot announce the floating address {address}: {error}");
            }
        }
    }
}
