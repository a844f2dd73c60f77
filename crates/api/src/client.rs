//! Asks a node over the Unix socket in its data directory.

use std::io::ErrorKind;
use std::path::PathBuf;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use weft_node::{ShareChange, ShareInfo, ShareName};

use crate::{CHANGE_TIMEOUT, Failure, PREFIX, READ_TIMEOUT, Status, socket};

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
        self.ask(Method::GET, "status", None).await
    }

    pub async fn shares(&self) -> Result<Vec<ShareInfo>, ClientError> {
        self.ask(Method::GET, "shares", None).await
    }

    pub async fn share(&self, name: &ShareName) -> Result<ShareInfo, ClientError> {
        self.ask(Method::GET, &format!("shares/{name}"), None).await
    }

    pub async fn create_share(&self, name: &ShareName, change: &ShareChange) -> Result<ShareInfo, ClientError> {
        self.ask(Method::POST, &format!("shares/{name}"), Some(change)).await
    }

    pub async fn set_share(&self, name: &ShareName, change: &ShareChange) -> Result<ShareInfo, ClientError> {
        self.ask(Method::PATCH, &format!("shares/{name}"), Some(change)).await
    }

    pub async fn delete_share(&self, name: &ShareName) -> Result<(), ClientError> {
        self.ask(Method::DELETE, &format!("shares/{name}"), None).await
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        change: Option<&ShareChange>,
    ) -> Result<T, ClientError> {
        let no_answer =
            |cause: &dyn std::fmt::Display| ClientError::NoAnswer(self.directory.clone(), cause.to_string());
        let stream = socket::connect(&self.directory).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::ConnectionRefused => {
                ClientError::NotRunning(self.directory.clone())
            }
            ErrorKind::PermissionDenied => ClientError::NotPermitted(self.directory.clone()),
            _ => no_answer(&error),
        })?;
        let timeout = if method == Method::GET { READ_TIMEOUT } else { CHANGE_TIMEOUT };
        let answer = tokio::time::timeout(timeout, exchange(stream, method, path, change)).await;
        let (status, body) = answer.map_err(|late| no_answer(&late))?.map_err(|error| no_answer(&error))?;
        let decoded = match status {
            StatusCode::NO_CONTENT => serde_json::from_str("null").map(Ok),
            _ if status.is_success() => serde_json::from_slice(&body).map(Ok),
            _ => serde_json::from_slice(&body).map(|Failure { error }| Err(ClientError::Refused(error))),
        };
        decoded.map_err(|error| no_answer(&format_args!("it may be of another release ({error})")))?
    }
}

async fn exchange(
    stream: UnixStream,
    method: Method,
    path: &str,
    change: Option<&ShareChange>,
) -> Result<(StatusCode, Bytes), Box<dyn std::error::Error>> {
    let body = change.map(serde_json::to_vec).transpose()?.unwrap_or_default();
    let request = Request::builder().method(method).uri(format!("{PREFIX}/{path}"));
    let request = request.header(HOST, "localhost").header(CONTENT_TYPE, "application/json");
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::task::spawn_local(connection);
    let response = sender.send_request(request.body(Full::<Bytes>::from(body))?).await?;
    Ok((response.status(), response.into_body().collect().await?.to_bytes()))
}
