//! One member of etcd: the connection to it, the login there, and what its errors mean.

use std::iter;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;
use weft_coordinator::{Error, Revision};

use crate::wire::{AuthenticateRequest, Call, RangeRequest, RangeResponse, ResponseHeader};

/// etcd hashes the password, which is slow on purpose.
const LOGIN_PATIENCE: Duration = Duration::from_secs(3);
/// Of the reads that show a member to be alive. etcd hangs up on a client that sends HTTP/2 pings this often.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

pub const CERTIFICATE_ADVICE: &str = "check the CA file, the client's certificate, and the names in etcd's";

#[derive(Clone, Debug)]
pub enum Failure {
    /// Another member, or the same one later, may do better. The request may have had its effect.
    Passing(String),
    /// The request had no effect, and needs a new login.
    Token,
    Final(Error),
}

/// `None` if etcd asks for no login.
type Token = Option<AsciiMetadataValue>;
/// Shared, so that it goes on where an impatient attempt left it.
type Login = Shared<BoxFuture<'static, Result<Token, Failure>>>;

pub struct Member {
    endpoint: Endpoint,
    /// One that the user may read.
    probed_key: Vec<u8>,
    credentials: Option<AuthenticateRequest>,
    /// The id of the cluster that answered first, at any endpoint.
    cluster: Arc<OnceLock<u64>>,
    channel: Mutex<Option<Channel>>,
    /// Each member lets tokens expire by itself.
    login: Mutex<Option<Login>>,
}

impl Member {
    pub fn new(
        endpoint: Endpoint,
        prefix: &str,
        credentials: Option<AuthenticateRequest>,
        cluster: Arc<OnceLock<u64>>,
    ) -> Self {
        let (probed_key, channel, login) = (prefix.into(), Mutex::default(), Mutex::default());
        Self { endpoint, probed_key, credentials, cluster, channel, login }
    }

    pub fn name(&self) -> String {
        self.endpoint.uri().to_string().trim_end_matches('/').into()
    }

    /// After a partition, TCP may wait for minutes before it tries again. Calls under way keep the old connection.
    pub fn disconnect(&self) {
        *self.channel.lock() = None;
    }

    pub async fn call<C: Call>(&self, request: C) -> Result<C::Response, Failure> {
        answer(self.open(request).await?).await
    }

    /// Sends one request, which may have many answers.
    pub async fn open<C: Call>(&self, request: C) -> Result<Streaming<C::Response>, Failure> {
        let Some(credentials) = &self.credentials else { return send(self.channel(), request, None).await };
        for _ in 0..2 {
            let start = || log_in(self.channel(), credentials.clone()).boxed().shared();
            let login = self.login.lock().get_or_insert_with(start).clone();
            let forget = || drop(self.login.lock().take_if(|current| current.ptr_eq(&login)));
            let token = login.clone().await.inspect_err(|_| forget())?;
            match send(self.channel(), request.clone(), token).await {
                Err(Failure::Token) => forget(),
                other => return other,
            }
        }
        Err(Failure::Passing("it does not accept its own token".into()))
    }

    /// Linearizable: the member is in touch with a majority, and has every commit that had returned.
    pub async fn range(&self, request: RangeRequest) -> Result<RangeResponse, Failure> {
        let response = self.call(request).await?;
        if *self.cluster.get_or_init(|| response.header.cluster_id) != response.header.cluster_id {
            return Err(Failure::Passing("it belongs to another etcd cluster than the one first reached".into()));
        }
        Ok(response)
    }

    /// The cheapest such read, as of `revision`, or of now if that is 0.
    pub async fn probe(&self, revision: Revision) -> Result<ResponseHeader, Failure> {
        Ok(self.range(RangeRequest { key: self.probed_key.clone(), revision, ..Default::default() }).await?.header)
    }

    /// Lets `work` take as long as it needs, while the member answers probes within `patience`.
    pub async fn while_alive<T>(
        &self,
        patience: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let heartbeat = async {
            loop {
                sleep(HEARTBEAT_INTERVAL).await;
                within(patience, self.probe(0)).await?;
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            failure = heartbeat => failure,
        }
    }

    fn channel(&self) -> Channel {
        self.channel.lock().get_or_insert_with(|| self.endpoint.connect_lazy()).clone()
    }
}

pub async fn within<T>(patience: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(patience, work).await.unwrap_or_else(|_| Err(Failure::Passing(format!("no answer within {patience:?}"))))
}

async fn log_in(channel: Channel, credentials: AuthenticateRequest) -> Result<Token, Failure> {
    let login = async { answer(send(channel, credentials, None).await?).await };
    match within(LOGIN_PATIENCE, login).await {
        Ok(response) => response.token.parse().map(Some).map_err(|_| Failure::refusal("its token is malformed")),
        Err(failure) if failure.cause().contains("authentication is not enabled") => Ok(None),
        Err(failure) => Err(failure),
    }
}

async fn send<C: Call>(channel: Channel, request: C, token: Token) -> Result<Streaming<C::Response>, Failure> {
    let mut request = Request::new(request);
    // A member without a leader then refuses at once, and ends its watches.
    request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
    if let Some(token) = token {
        request.metadata_mut().insert("token", token);
    }
    // The most that etcd sends. So a watch needs no fragments, and each of its messages holds whole revisions.
    let mut client = Grpc::new(channel).max_decoding_message_size(i32::MAX as usize);
    client.ready().await.map_err(|error| Failure::Passing(root_cause(&error)))?;
    let path = C::PATH.parse().expect("it is a path");
    Ok(client.server_streaming(request, path, ProstCodec::default()).await?.into_inner())
}

/// Reads to the end, since dropping the stream earlier would reset it.
async fn answer<T>(mut answers: Streaming<T>) -> Result<T, Failure> {
    let answer = next(&mut answers).await?;
    answers.message().await?;
    Ok(answer)
}

pub async fn next<T>(answers: &mut Streaming<T>) -> Result<T, Failure> {
    answers.message().await?.ok_or_else(|| Failure::Passing("it hung up".into()))
}

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

impl Failure {
    pub fn refusal(cause: impl Into<String>) -> Self {
        Self::Final(Error::Unavailable(cause.into()))
    }

    pub fn cause(&self) -> String {
        match self {
            Self::Passing(cause) | Self::Final(Error::Unavailable(cause)) => cause.clone(),
            Self::Token => "etcd asks for a login; give a user and its password".into(),
            Self::Final(error) => error.to_string(),
        }
    }
}

impl From<Status> for Failure {
    /// etcd's own clients also tell its errors apart by their text.
    fn from(status: Status) -> Self {
        let says = |texts: &[&str]| texts.iter().any(|text| status.message().contains(text));
        if let Some(source) = std::error::Error::source(&status) {
            let cause = root_cause(source);
            let is_certificate = cause.to_lowercase().contains("certificate") || cause.contains("UnknownCA");
            let advice = if is_certificate {
                CERTIFICATE_ADVICE
            } else {
                "check that etcd runs there, and whether it wants https and a client certificate"
            };
            Self::Passing(format!("{cause}; {advice}"))
        } else if says(&["invalid auth token", "user name is empty", "revision of auth store is old"]) {
            Self::Token
        } else if says(&["requested lease not found"]) {
            Self::Final(Error::Conflict)
        } else if says(&["revision has been compacted", "is a future revision"]) {
            Self::Final(Error::Compacted)
        } else if says(&["request is too large", "too many operations", "message larger than max"]) {
            Self::Final(Error::TooLarge)
        } else if says(&["database space exceeded"]) {
            Self::refusal(
                "etcd's database is full (alarm NOSPACE); raise its --quota-backend-bytes or run `etcdctl defrag`, \
                 then run `etcdctl alarm disarm`",
            )
        } else if says(&["authentication failed"]) {
            Self::refusal("the user or the password for etcd is wrong")
        } else if status.code() == Code::PermissionDenied {
            Self::refusal("permission denied; give the etcd user a role that may read and write Weft's prefix")
        } else if matches!(status.code(), Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange) {
            Self::refusal(status.message())
        } else {
            Self::Passing(status.message().into())
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Final(error) => error,
            other => Self::Unavailable(other.cause()),
        }
    }
}
