//! The API's listeners and connections. They run on the caller's thread, which should not be one that moves data.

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
use weft_node::{DataDirectory, Error, Node, Port, SOCKET_NAME, Service, Sockets, TOKEN_NAME, accept};

use crate::socket;
use crate::token::Token;
use crate::{CONNECTIONS_MAX, HEADER_BYTES_MAX, REQUEST_TIMEOUT, routes};

pub struct Api {
    pub service: Service,
    directory: DataDirectory,
    token: Token,
    unix: Arc<UnixListener>,
    tcp: Vec<TcpListener>,
    accepting: JoinSet<()>,
}

impl Api {
    /// Requests wait from now until [`Api::serve`]. Without TLS the token must not cross a network, so of `listen`
    /// only the loopback addresses count.
    pub fn bind(directory: &DataDirectory, listen: &[IpAddr], Port(port): Port) -> Result<Self, Error> {
        let path = directory.path();
        let loopback: Vec<_> = listen.iter().map(IpAddr::to_canonical).filter(IpAddr::is_loopback).collect();
        let sockets = port.map(|port| Sockets::bind(&loopback, port, false, "--api-port")).transpose()?;
        let service = sockets.as_ref().map_or_else(|| Service::off("--api-port is off"), Sockets::service);
        let tcp = sockets.into_iter().flat_map(|sockets| sockets.tcp).map(TcpListener::from_std);
        Ok(Self {
            service,
            directory: directory.clone(),
            tcp: tcp.collect::<Result<_, _>>().map_err(Error::cannot("listen for the API"))?,
            token: Token::load(path).map_err(Error::cannot(format!("use {:?}", path.join(TOKEN_NAME))))?,
            unix: socket::listen(path)
                .map_err(Error::cannot(format!("listen on {:?}", path.join(SOCKET_NAME))))?
                .into(),
            accepting: JoinSet::new(),
        })
    }

    pub fn serve(&mut self, node: Arc<Node>) {
        let router = routes::router(node, self.service.clone());
        for listener in self.tcp.drain(..) {
            let router = routes::guarded(router.clone(), self.token.clone());
            self.accepting.spawn_local(serve(router, async move || accept(|| listener.accept()).await.0));
        }
        let listener = self.unix.clone();
        self.accepting.spawn_local(serve(router, async move || accept(|| listener.accept()).await.0));
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        let _ = socket::remove(self.directory.path());
    }
}

async fn serve<S: AsyncRead + AsyncWrite + Unpin + 'static>(router: Router, next: impl AsyncFn() -> S) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).max_buf_size(HEADER_BYTES_MAX);
    // One request for each connection, so that a client which never reads cannot keep its place by piling up answers.
    http.keep_alive(false);
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(place) = places.clone().acquire_owned().await {
        let connection = http.serve_connection(TokioIo::new(next().await), TowerToHyperService::new(router.clone()));
        tokio::task::spawn_local(async move {
            // A client that breaks off has only itself to tell.
            let _ = connection.await;
            drop(place);
        });
    }
}
