//! Asks a node over the Unix socket in its data directory.

use std::io::ErrorKind;
use std::path::PathBuf;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use weft_node::{
    AddressInfo, DiskInfo, Drain, FloatingAddress, LockClient, Locks, NewDisk, NodeInfo, Part, Resize, SOCKET_NAME,
    ShareChange, ShareInfo, StoreName, VolumeChange, VolumeInfo, unix,
};

use crate::{CHANGE_TIMEOUT, Failure, Freed, Home, NewAddresses, PREFIX, READ_TIMEOUT, Status};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "no node is running on {0:?}; start one with weft serve, or name its data directory with --data or WEFT_DATA"
    )]
    NotRunning(PathBuf),
    #[error("no permission to reach the node on {0:?}; run this as the user who runs the node")]
    NotPermitted(PathBuf),
    /// A change may or may not have happened.
    #[error("the node on {0:?} did not answer: {1}; see its log")]
    NoAnswer(PathBuf, String),
    #[error("{0}")]
    Refused(String),
}

pub struct Client {
    directory: PathBuf,
}

impl Client {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory }
    }

    pub async fn status(&self) -> Result<Status, ClientError> {
        self.ask(Method::GET, "status", ()).await
    }

    pub async fn shares(&self) -> Result<Vec<ShareInfo>, ClientError> {
        self.ask(Method::GET, "shares", ()).await
    }

    pub async fn share(&self, name: &StoreName) -> Result<ShareInfo, ClientError> {
        self.ask(Method::GET, &format!("shares/{name}"), ()).await
    }

    pub async fn create_share(&self, name: &StoreName, change: &ShareChange) -> Result<ShareInfo, ClientError> {
        self.ask(Method::POST, &format!("shares/{name}"), change).await
    }

    pub async fn set_share(&self, name: &StoreName, change: &ShareChange) -> Result<ShareInfo, ClientError> {
        self.ask(Method::PATCH, &format!("shares/{name}"), change).await
    }

    pub async fn delete_share(&self, name: &StoreName) -> Result<(), ClientError> {
        self.ask(Method::DELETE, &format!("shares/{name}"), ()).await
    }

    /// To the node with this id, or to any.
    pub async fn move_share(&self, name: &StoreName, node: Option<String>) -> Result<ShareInfo, ClientError> {
        self.ask(Method::PUT, &format!("shares/{name}/home"), Home { node }).await
    }

    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>, ClientError> {
        self.ask(Method::GET, "volumes", ()).await
    }

    pub async fn volume(&self, name: &StoreName) -> Result<VolumeInfo, ClientError> {
        self.ask(Method::GET, &format!("volumes/{name}"), ()).await
    }

    pub async fn create_volume(&self, name: &StoreName, change: &VolumeChange) -> Result<VolumeInfo, ClientError> {
        self.ask(Method::POST, &format!("volumes/{name}"), change).await
    }

    pub async fn set_volume(&self, name: &StoreName, change: &VolumeChange) -> Result<VolumeInfo, ClientError> {
        self.ask(Method::PATCH, &format!("volumes/{name}"), change).await
    }

    pub async fn resize_volume(&self, name: &StoreName, resize: Resize) -> Result<VolumeInfo, ClientError> {
        self.ask(Method::PUT, &format!("volumes/{name}/size"), resize).await
    }

    /// To the node with this id, or to any.
    pub async fn move_volume(&self, name: &StoreName, node: Option<String>) -> Result<VolumeInfo, ClientError> {
        self.ask(Method::PUT, &format!("volumes/{name}/home"), Home { node }).await
    }

    pub async fn delete_volume(&self, name: &StoreName) -> Result<(), ClientError> {
        self.ask(Method::DELETE, &format!("volumes/{name}"), ()).await
    }

    pub async fn locks(&self, share: &StoreName) -> Result<Locks, ClientError> {
        self.ask(Method::GET, &format!("shares/{share}/locks"), ()).await
    }

    pub async fn free_locks(&self, share: &StoreName, client: LockClient) -> Result<usize, ClientError> {
        self.ask(Method::DELETE, &format!("shares/{share}/locks/{client}"), ()).await.map(|Freed { freed }| freed)
    }

    pub async fn nodes(&self) -> Result<Vec<NodeInfo>, ClientError> {
        self.ask(Method::GET, "nodes", ()).await
    }

    pub async fn disks(&self) -> Result<Vec<DiskInfo>, ClientError> {
        self.ask(Method::GET, "disks", ()).await
    }

    pub async fn add_disk(&self, node: &NodeInfo, disk: &NewDisk) -> Result<DiskInfo, ClientError> {
        self.ask(Method::POST, &format!("nodes/{}/disks", node.id), disk).await
    }

    pub async fn start_drain(&self, part: &Part) -> Result<Drain, ClientError> {
        self.ask(Method::PUT, &path_of(part, "/drain"), ()).await
    }

    pub async fn drain(&self, part: &Part) -> Result<Drain, ClientError> {
        self.ask(Method::GET, &path_of(part, "/drain"), ()).await
    }

    pub async fn cancel_drain(&self, part: &Part) -> Result<(), ClientError> {
        self.ask(Method::DELETE, &path_of(part, "/drain"), ()).await
    }

    pub async fn remove(&self, part: &Part, is_forced: bool) -> Result<(), ClientError> {
        self.ask(Method::DELETE, &path_of(part, if is_forced { "?force" } else { "" }), ()).await
    }

    pub async fn addresses(&self) -> Result<Vec<AddressInfo>, ClientError> {
        self.ask(Method::GET, "addresses", ()).await
    }

    pub async fn add_addresses(&self, addresses: Vec<FloatingAddress>) -> Result<Vec<AddressInfo>, ClientError> {
        self.ask(Method::POST, "addresses", NewAddresses { addresses }).await
    }

    pub async fn remove_address(&self, address: FloatingAddress) -> Result<(), ClientError> {
        self.ask(Method::DELETE, &format!("addresses/{}", address.ip()), ()).await
    }

    pub async fn start_scrub(&self) -> Result<(), ClientError> {
        self.ask(Method::POST, "scrub", ()).await
    }

    /// A body of `()` is none.
    async fn ask<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: impl Serialize,
    ) -> Result<T, ClientError> {
        let no_answer =
            |cause: &dyn std::fmt::Display| ClientError::NoAnswer(self.directory.clone(), cause.to_string());
        let stream = unix::connect(&self.directory, SOCKET_NAME).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::ConnectionRefused => {
                ClientError::NotRunning(self.directory.clone())
            }
            ErrorKind::PermissionDenied => ClientError::NotPermitted(self.directory.clone()),
            _ => no_answer(&error),
        })?;
        let timeout = if method == Method::GET { READ_TIMEOUT } else { CHANGE_TIMEOUT };
        let answer = tokio::time::timeout(timeout, exchange(stream, method, path, body)).await;
        let (status, body) = answer.map_err(|late| no_answer(&late))?.map_err(|error| no_answer(&error))?;
        let decoded = match status {
            StatusCode::NO_CONTENT => serde_json::from_str("null").map(Ok),
            _ if status.is_success() => serde_json::from_slice(&body).map(Ok),
            _ => serde_json::from_slice(&body).map(|Failure { error }| Err(ClientError::Refused(error))),
        };
        decoded.map_err(|error| no_answer(&format_args!("it may be of another release ({error})")))?
    }
}

fn path_of(part: &Part, rest: &str) -> String {
    match part {
        Part::Node(id) => format!("nodes/{id}{rest}"),
        Part::Disk(id) => format!("disks/{id}{rest}"),
    }
}

async fn exchange(
    stream: UnixStream,
    method: Method,
    path: &str,
    body: impl Serialize,
) -> Result<(StatusCode, Bytes), Box<dyn std::error::Error>> {
    let body = Some(serde_json::to_vec(&body)?).filter(|json| json != b"null").unwrap_or_default();
    let request = Request::builder().method(method).uri(format!("{PREFIX}/{path}"));
    let request = request.header(HOST, "localhost").header(CONTENT_TYPE, "application/json");
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::task::spawn_local(connection);
    let response = sender.send_request(request.body(Full::<Bytes>::from(body))?).await?;
    Ok((response.status(), response.into_body().collect().await?.to_bytes()))
}
