//! One node's portal: its connections from the login to their end, and one session at a time for each nexus.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};
use weft_socket::{Budget, Closed, Connections, HeadFramer, STALL_TIMEOUT, Socket, Throttle};
use weft_volume::reservation::Nexus;
use weft_volume::{Listing, Protocol, Volumes};

use crate::limits::{DISCOVERIES_MAX, DISCOVERY_BYTES, PING_INTERVAL, SESSIONS_MAX};
use crate::login::{self, Target};
use crate::scsi::Unit;
use crate::session::Session;
use crate::{Portal, Portals, link};

pub struct Server {
    pub(crate) volumes: Arc<Volumes>,
    portals: Arc<dyn Portals>,
    pub(crate) sessions: Connections,
    pub(crate) ping_interval: Duration,
    pub(crate) warnings: Throttle,
    discoveries: Connections,
    /// By volume and nexus.
    places: Mutex<BTreeMap<(u64, Nexus), Weak<Place>>>,
}

#[derive(Default)]
struct Place {
    /// Counts the logins that have asked for it.
    claims: watch::Sender<u64>,
    held: Arc<tokio::sync::Mutex<()>>,
}

/// A session's hold on its nexus.
pub(crate) struct Tenancy {
    place: Arc<Place>,
    claim: u64,
    _held: OwnedMutexGuard<()>,
}

impl Tenancy {
    async fn superseded(&self) {
        drop(self.place.claims.subscribe().wait_for(|&claims| claims != self.claim).await);
    }
}

impl Server {
    pub fn new(volumes: Arc<Volumes>, budget: Arc<Budget>, portals: Arc<dyn Portals>) -> Arc<Self> {
        Self::with_ping_interval(volumes, budget, portals, PING_INTERVAL)
    }

    pub fn with_ping_interval(
        volumes: Arc<Volumes>,
        budget: Arc<Budget>,
        portals: Arc<dyn Portals>,
        ping_interval: Duration,
    ) -> Arc<Self> {
        let sessions = Connections::new(budget, SESSIONS_MAX, STALL_TIMEOUT);
        let discoveries = Connections::new(Budget::new(DISCOVERY_BYTES).into(), DISCOVERIES_MAX, STALL_TIMEOUT);
        let (warnings, places) = Default::default();
        Arc::new(Self { volumes, portals, sessions, ping_interval, warnings, discoveries, places })
    }

    /// Runs a connection to its end, on the calling core.
    pub async fn serve_tcp(self: Arc<Self>, stream: TcpStream) {
        let peer = stream.peer_addr();
        if let (Err(reason), Ok(peer)) = (self.serve(stream).await, peer) {
            tracing::debug!("the iSCSI connection from {peer} has ended: {reason}");
        }
    }

    /// The volumes that admit the address.
    pub(crate) fn visible(&self, address: IpAddr) -> Vec<Arc<Listing>> {
        Vec::from_iter(self.volumes.list().into_iter().filter(|it| it.admit(Protocol::Iscsi, Some(address)).is_ok()))
    }

    /// Ends the session that the nexus has, and waits until it has left nothing behind.
    pub(crate) async fn reinstate(&self, volume: u64, nexus: Nexus) -> Tenancy {
        let place = {
            let mut places = self.places.lock();
            places.retain(|_, place| place.strong_count() > 0);
            let known = places.entry((volume, nexus)).or_default();
            let place = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&place);
            place
        };
        let mut claim = 0;
        place.claims.send_modify(|claims| (claim, *claims) = (*claims + 1, *claims + 1));
        Tenancy { _held: place.held.clone().lock_owned().await, place, claim }
    }

    async fn serve(&self, stream: TcpStream) -> Result<(), Closed> {
        let (own, address) = (stream.local_addr()?, stream.peer_addr()?.ip().to_canonical());
        let own = SocketAddr::new(own.ip().to_canonical(), own.port());
        let here = Portal { port: self.portals.port(own.ip()), address: own };
        let mut socket = Socket::tcp(stream)?;
        let terms = self.sessions.greet(login::run(self, &mut socket, address, here.port)).await?;
        let mut portals = vec![here];
        // A stranger must not make this node call all others.
        if terms.target.is_none() && !self.visible(address).is_empty() {
            portals.extend(self.portals.all(own.ip()).await.into_iter().filter(|portal| portal.port != here.port));
        }
        let unit = terms.target.as_ref().map(|target| Unit::new(target.attachment.clone()));
        let session = Session::new(self, &terms, unit.as_ref(), portals, address);
        let framer = HeadFramer::new(link::Heads(terms.parameters.digests));
        let connections = if unit.is_some() { &self.sessions } else { &self.discoveries };
        let serve = async {
            tokio::select! {
                biased;
                result = connections.serve(socket, framer, &session) => result,
                reason = session.ping() => Err(reason),
            }
        };
        let Some((unit, target)) = unit.as_ref().zip(terms.target.as_ref()) else { return serve.await };
        // What ends the session comes first, so that it gets no further turn.
        let result = tokio::select! {
            biased;
            ending = target.attachment.ended() => Err(Closed::because(ending)),
            () = target.tenancy.superseded() => Err(Closed::because("its initiator has logged in anew")),
            () = secret_changed(target) => Err(Closed::because("the volume has a new CHAP secret")),
            result = serve => result,
            reason = unit.keep() => Err(Closed::because(reason)),
        };
        unit.leave(&self.volumes).await;
        result
    }
}

async fn secret_changed(target: &Target) {
    let mut descriptions = target.attachment.listing().watch();
    drop(descriptions.wait_for(|it| login::is_outdated(target.chap.as_ref(), it)).await);
}
