//! One node's view of the others: its handlers, the admission of incoming connections, and the outgoing ones.
//!
//! Each core has its own connection to a peer for each lane, made by the first call and forgotten when it ends.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::future::ready;
use std::mem::{Discriminant, discriminant};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use futures_util::future::LocalBoxFuture;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::calling::Link;
use crate::connection::Connection;
use crate::fault::Fault;
use crate::handshake::Handshakes;
use crate::limits::{ADMISSION_TIMEOUT, STRANGERS_MAX, WARNING_INTERVAL};
use crate::{ClusterKey, Error, Handler, Lane, Message, Network, Service, serving};

/// Which [`Peers`] calls, whom, and in which lane.
type Route = (u64, SocketAddr, Lane);

thread_local! {
    static LINKS: RefCell<BTreeMap<Route, Rc<Link>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Dropping it closes its outgoing connections, on all cores.
pub struct Peers {
    id: u64,
    handshakes: Handshakes,
    handlers: RwLock<BTreeMap<Service, Weak<dyn Handler>>>,
    link_tasks: Mutex<JoinSet<()>>,
    strangers: Semaphore,
    /// By kind of fault, so that a port scanner cannot hide a node with the wrong key.
    last_warnings: Mutex<HashMap<Discriminant<Fault>, Instant>>,
}

impl Peers {
    /// Connections to peers of its address family come from `source`.
    pub fn new(key: &ClusterKey, source: Option<IpAddr>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            handshakes: Handshakes::new(key, source),
            handlers: RwLock::default(),
            link_tasks: Mutex::default(),
            strangers: Semaphore::new(STRANGERS_MAX),
            last_warnings: Mutex::default(),
        }
    }

    /// Serves an accepted connection on the calling core, until it ends or the future is dropped.
    pub async fn serve_connection(&self, socket: TcpStream) {
        let Ok(peer) = socket.peer_addr() else { return };
        let fault = match self.admit(socket).await {
            Ok(connection) => serving::serve(connection, |service| self.handler_of(service)).await,
            Err(fault) => fault,
        };
        match fault {
            Fault::Closed | Fault::Io(_) => tracing::debug!("the connection from {peer} ended: {fault}"),
            _ if self.may_warn(&fault) => tracing::warn!("refused a connection from {peer}: {fault}"),
            _ => tracing::debug!("refused a connection from {peer}: {fault}"),
        }
    }

    async fn admit(&self, socket: TcpStream) -> Result<Connection, Fault> {
        let _place = self.strangers.try_acquire().map_err(|_| Fault::Crowded(STRANGERS_MAX))?;
        timeout(ADMISSION_TIMEOUT, self.handshakes.accept(socket)).await.unwrap_or(Err(Fault::Stalled))
    }

    fn handler_of(&self, service: Service) -> Option<Arc<dyn Handler>> {
        self.handlers.read().get(&service)?.upgrade()
    }

    fn may_warn(&self, fault: &Fault) -> bool {
        let (mut last_warnings, kind) = (self.last_warnings.lock(), discriminant(fault));
        let is_due = last_warnings.get(&kind).is_none_or(|last| last.elapsed() >= WARNING_INTERVAL);
        if is_due {
            last_warnings.insert(kind, Instant::now());
        }
        is_due
    }

    fn link(&self, to: SocketAddr, lane: Lane) -> Rc<Link> {
        let route = (self.id, to, lane);
        if let Some(link) = LINKS.with_borrow(|links| links.get(&route).cloned()) {
            return link;
        }
        let (link, handshakes) = (Link::new(to), self.handshakes.clone());
        LINKS.with_borrow_mut(|links| links.insert(route, link.clone()));
        let listing = Listing { route, link: link.clone() };
        let mut tasks = self.link_tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn_local(async move { listing.link.fail_all(&listing.link.run(handshakes).await) });
        link
    }
}

/// Takes a link out of use however its task ends.
struct Listing {
    route: Route,
    link: Rc<Link>,
}

impl Drop for Listing {
    fn drop(&mut self) {
        // The table is gone already if the thread is ending.
        let _ = LINKS.try_with(|links| links.borrow_mut().remove(&self.route));
        self.link.fail_all(&Fault::Closed);
    }
}

impl Network for Peers {
    fn call(
        &self,
        to: SocketAddr,
        service: Service,
        lane: Lane,
        request: Message,
    ) -> LocalBoxFuture<'static, Result<Message, Error>> {
        match request.check_size() {
            Ok(()) => Box::pin(self.link(to, lane).call(service, request)),
            Err(size) => Box::pin(ready(Err(Error::Refused(format!("a request to peer {to} cannot have {size}"))))),
        }
    }

    fn serve(&self, service: Service, handler: Weak<dyn Handler>) {
        self.handlers.write().insert(service, handler);
    }
}
