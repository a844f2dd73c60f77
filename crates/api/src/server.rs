//! The API's listeners and connections. They run on the caller's thread, which should not be one that moves data.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use weft_node::{DataDirectory, Error, Node, Port, SOCKET_NAME, Service, Sockets, TOKEN_NAME, accept, reachable, unix};

use crate::tls::{CERTIFICATE_NAME, KEY_NAME, Tls};
use crate::token::Token;
use crate::{CLOSING_PATIENCE, CONNECTIONS_MAX, HEADER_BYTES_MAX, REQUEST_TIMEOUT, Status, routes};

pub struct Api {
    service: Service,
    directory: DataDirectory,
    token: Token,
    tls: Option<Tls>,
    unix: Arc<UnixListener>,
    /// With their addresses.
    tcp: Vec<(IpAddr, TcpListener)>,
    accepting: JoinSet<()>,
    /// For each listener. A connection holds one of them.
    places: Vec<Arc<Semaphore>>,
}

impl Api {
    /// Requests wait from now until [`Api::serve`]. Without `own` addresses it takes the loopback ones of `listen`.
    pub fn bind(directory: &DataDirectory, own: &[IpAddr], listen: &[IpAddr], Port(port): Port) -> Result<Self, Error> {
        let path = directory.path();
        let bind = |port| match own {
            [] => {
                let loopback: Vec<_> = listen.iter().map(IpAddr::to_canonical).filter(IpAddr::is_loopback).collect();
                Sockets::bind(&loopback, port, false, "--api-port")
            }
            _ => Sockets::bind(own, port, false, "--api-port")
                .map_err(|error| Error::Taken(error.to_string().replace("--listen", "--api-listen"))),
        };
        let sockets = port.map(bind).transpose()?;
        let service = sockets.as_ref().map_or_else(|| Service::off("--api-port is off"), Sockets::service);
        let tcp = sockets.into_iter().flat_map(|sockets| sockets.addresses.into_iter().zip(sockets.tcp));
        let tcp = tcp.map(|(address, listener)| Ok((address, TcpListener::from_std(listener)?)));
        let load = || Tls::load(path, reachable(&service).iter().map(|network| network.addr()));
        let tls = (!service.addresses.iter().all(IpAddr::is_loopback)).then(load).transpose().map_err(|error| {
            let files = format!("{CERTIFICATE_NAME} and {KEY_NAME} in {path:?}");
            Error::Invalid(format!("cannot use {files}: {error}; delete both to get new ones"))
        })?;
        Ok(Self {
            service,
            directory: directory.clone(),
            tls,
            tcp: tcp.collect::<Result<_, _>>().map_err(Error::cannot("listen for the API"))?,
            token: Token::load(path).map_err(Error::cannot(format!("use {:?}", path.join(TOKEN_NAME))))?,
            unix: unix::listen(path, SOCKET_NAME)
                .map_err(Error::cannot(format!("listen on {:?}", path.join(SOCKET_NAME))))?
                .into(),
            accepting: JoinSet::new(),
            places: Vec::new(),
        })
    }

    /// Adds what only the API knows to a node's status.
    pub fn describer(&self) -> impl Fn(weft_node::Status) -> Status + Clone + Send + Sync + use<> {
        let (api, fingerprint) = (self.service.clone(), self.tls.as_ref().map(|tls| tls.fingerprint.clone()));
        move |node| Status { node, api: api.clone(), api_fingerprint: fingerprint.clone() }
    }

    pub fn serve(&mut self, node: Arc<Node>) {
        let router = routes::router(node, self.describer());
        for (address, listener) in std::mem::take(&mut self.tcp) {
            let router = routes::guarded(router.clone(), self.token.clone());
            let next = async move || accept(|| listener.accept()).await.0;
            // The token must not cross a network in the clear.
            match self.tls.as_ref().filter(|_| !address.is_loopback()).map(|tls| tls.acceptor.clone()) {
                Some(acceptor) => self.listen(router, next, move |stream| acceptor.accept(stream)),
                None => self.listen(router, next, async |stream| Ok(stream)),
            }
        }
        let listener = self.unix.clone();
        self.listen(router, async move || accept(|| listener.accept()).await.0, async |stream| Ok(stream));
    }

    /// Takes no more requests, and waits briefly for the answers in progress.
    pub async fn close(mut self) {
        self.accepting.shutdown().await;
        let all_answered = async {
            for places in &self.places {
                let _ = places.acquire_many(CONNECTIONS_MAX as u32).await;
            }
        };
        let _ = timeout(CLOSING_PATIENCE, all_answered).await;
    }

    fn listen<C, S: AsyncRead + AsyncWrite + Unpin + 'static, F: Future<Output = io::Result<S>> + 'static>(
        &mut self,
        router: Router,
        next: impl AsyncFn() -> C + 'static,
        greet: impl Fn(C) -> F + 'static,
    ) {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).max_buf_size(HEADER_BYTES_MAX);
        // One request for each connection, so that a client which never reads cannot keep its place by piling up answers.
        http.keep_alive(false);
        let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
        self.places.push(places.clone());
        self.accepting.spawn_local(async move {
            while let Ok(place) = places.clone().acquire_owned().await {
                let (greeting, http, router) = (greet(next().await), http.clone(), router.clone());
                tokio::task::spawn_local(async move {
                    // A client that breaks off has only itself to tell.
                    if let Ok(Ok(stream)) = timeout(REQUEST_TIMEOUT, greeting).await {
                        let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await;
                    }
                    drop(place);
                });
            }
        });
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        let _ = unix::remove(self.directory.path(), SOCKET_NAME);
    }
}
