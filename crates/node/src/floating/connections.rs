//! The TCP connections on the floating addresses that this node holds, whichever listener has accepted them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, Abortable, join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use tokio::sync::oneshot;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Connection {
    pub client: SocketAddr,
    /// At the floating address.
    pub port: u16,
}

#[derive(Default)]
pub struct Connections(Mutex<Lists>);

#[derive(Default)]
struct Lists {
    /// `None` for an address that was given up, to which a wildcard listener may still have connections queued.
    by_address: BTreeMap<IpAddr, Option<Open>>,
    /// Counts the changes, and so also numbers the connections.
    version: u64,
    closing: Vec<oneshot::Receiver<()>>,
}

/// The receiver ends when the connection's requests have been dropped.
type Open = BTreeMap<u64, (Connection, AbortHandle, oneshot::Receiver<()>)>;

impl Connections {
    /// Runs `serve` to its end, or until the address that the client has connected to is given up.
    pub async fn serve<F: Future<Output = ()>>(&self, stream: TcpStream, serve: impl FnOnce(TcpStream) -> F) {
        let (Ok(local), Ok(client)) = (stream.local_addr(), stream.peer_addr()) else { return };
        let (address, client) = (local.ip().to_canonical(), SocketAddr::new(client.ip().to_canonical(), client.port()));
        if !self.0.lock().by_address.contains_key(&address) {
            return serve(stream).await;
        }
        // Once closed, it must not go on sending from an address that is another node's.
        let _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
        let (connection, (handle, registration)) = (Connection { client, port: local.port() }, AbortHandle::new_pair());
        let (_running, ended) = oneshot::channel();
        let Some(number) = self.change(address, |open, number| drop(open.insert(number, (connection, handle, ended))))
        else {
            return;
        };
        let _ = Abortable::new(serve(stream), registration).await;
        self.change(address, |open, _| drop(open.remove(&number)));
    }

    fn change(&self, address: IpAddr, change: impl FnOnce(&mut Open, u64)) -> Option<u64> {
        let Lists { by_address, version, .. } = &mut *self.0.lock();
        change(by_address.get_mut(&address)?.as_mut()?, *version + 1);
        *version += 1;
        Some(*version)
    }

    pub(super) fn admit(&self, address: IpAddr) {
        let mut lists = self.0.lock();
        lists.by_address.insert(address, Some(Open::new()));
        lists.version += 1;
    }

    /// Closes the address's connections, and gives them.
    pub(super) fn close(&self, address: IpAddr) -> Vec<Connection> {
        let lists = &mut *self.0.lock();
        let open = lists.by_address.get_mut(&address).and_then(Option::take).unwrap_or_default();
        let close = |(connection, handle, ended): (Connection, AbortHandle, _)| {
            handle.abort();
            lists.closing.push(ended);
            connection
        };
        open.into_values().map(close).collect()
    }

    /// Waits for those that were closed.
    pub fn ended(&self) -> impl Future<Output = ()> + use<> {
        join_all(std::mem::take(&mut self.0.lock().closing)).map(drop)
    }

    /// An address that no longer floats may become the machine's own.
    pub(super) fn forget_unless(&self, is_floating: impl Fn(IpAddr) -> bool) {
        self.0.lock().by_address.retain(|&address, open| open.is_some() || is_floating(address));
    }

    pub(super) fn version(&self) -> u64 {
        self.0.lock().version
    }

    pub(super) fn held(&self) -> Vec<IpAddr> {
        self.0.lock().by_address.iter().filter(|(_, open)| open.is_some()).map(|(&address, _)| address).collect()
    }

    pub(super) fn list(&self) -> BTreeMap<IpAddr, Vec<Connection>> {
        let list = |open: &Open| open.values().map(|&(connection, ..)| connection).collect();
        self.0.lock().by_address.iter().filter_map(|(&address, open)| Some((address, list(open.as_ref()?)))).collect()
    }
}
