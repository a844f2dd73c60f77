//! What each request means. Every answer with a body is JSON, errors too.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{self, get, post, put};
use axum::{Json, Router};
use serde::de::DeserializeOwned;
use weft_node::{Drain, Error, Locks, NewDisk, Node, Part, ShareChange, ShareInfo, StoreName, TOKEN_NAME, VolumeInfo};

use crate::token::Token;
use crate::{BODY_BYTES_MAX, Failure, Freed, Home, NewAddresses, PREFIX, REQUEST_TIMEOUT, Status};

type Shared = State<Arc<Node>>;

pub fn router(
    node: Arc<Node>,
    describe: impl Fn(weft_node::Status) -> Status + Clone + Send + Sync + 'static,
) -> Router {
    let status = move |State(node): Shared| async move { Json(describe(node.status().await)) };
    let routes = Router::new()
        .route("/status", get(status))
        .route("/shares", get(list))
        .route("/shares/{name}", get(show).post(create).patch(set).delete(delete))
        .route("/shares/{name}/home", put(move_share))
        .route("/shares/{name}/locks", get(locks))
        .route("/shares/{name}/locks/{client}", routing::delete(free_locks))
        .route("/nodes", get(async |State(node): Shared| Json(node.nodes().await)))
        .route("/nodes/{id}/disks", post(add_disk))
        .route("/disks", get(async |State(node): Shared| Json(node.disks().await)))
        .route("/addresses", get(async |State(node): Shared| Json(node.addresses().await)).post(add_addresses))
        .route("/addresses/{address}", routing::delete(remove_address))
        .route("/scrub", post(scrub))
        .merge(volumes())
        .merge(leaving("/nodes", Part::Node))
        .merge(leaving("/disks", Part::Disk));
    Router::new()
        .nest(PREFIX, routes)
        .fallback(async || {
            Refusal(
                StatusCode::NOT_FOUND,
                format!("no such path; try {PREFIX}/status, /shares, /volumes, /nodes or /disks"),
            )
        })
        .method_not_allowed_fallback(async |method: Method| {
            Refusal(StatusCode::METHOD_NOT_ALLOWED, format!("this path does not take {method}"))
        })
        .with_state(node)
}

pub fn guarded(router: Router, token: Token) -> Router {
    router.layer(middleware::from_fn_with_state(token, authorize))
}

async fn authorize(State(token): State<Token>, request: Request, next: Next) -> Response {
    let shown = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    if shown.is_some_and(|shown| token.admits(shown)) {
        return next.run(request).await;
    }
    let remedy = format!("send `Authorization: Bearer TOKEN`, with the file `{TOKEN_NAME}` of the data directory");
    ([(WWW_AUTHENTICATE, "Bearer")], Refusal(StatusCode::UNAUTHORIZED, remedy)).into_response()
}

async fn list(State(node): Shared) -> Json<Vec<ShareInfo>> {
    Json(node.shares().await)
}

async fn show(State(node): Shared, Name(name): Name) -> Result<Json<ShareInfo>, Refusal> {
    Ok(Json(node.share(name).await?))
}

async fn create(State(node): Shared, Name(name): Name, request: Request) -> Result<Response, Refusal> {
    Ok((StatusCode::CREATED, Json(node.create_share(name, change(request).await?).await?)).into_response())
}

async fn set(State(node): Shared, Name(name): Name, request: Request) -> Result<Json<ShareInfo>, Refusal> {
    Ok(Json(node.set_share(name, change(request).await?).await?))
}

async fn delete(State(node): Shared, Name(name): Name) -> Result<StatusCode, Refusal> {
    done(node.delete_share(name).await)
}

async fn move_share(State(node): Shared, Name(name): Name, request: Request) -> Result<Json<ShareInfo>, Refusal> {
    let Home { node: home } = body(request, "a node's id").await?;
    Ok(Json(node.move_share(name, home).await?))
}

async fn locks(State(node): Shared, Name(name): Name) -> Result<Json<Locks>, Refusal> {
    Ok(Json(node.locks(name).await?))
}

async fn free_locks(
    State(node): Shared,
    path: Result<Path<(String, String)>, PathRejection>,
) -> Result<Json<Freed>, Refusal> {
    let (name, client) = path.map(|Path(both)| both).unwrap_or_default();
    Ok(Json(Freed { freed: node.free_locks(name.try_into()?, client.parse()?).await? }))
}

async fn add_disk(State(node): Shared, Id(id): Id, request: Request) -> Result<Response, Refusal> {
    let disk: NewDisk = body(request, "a disk").await?;
    Ok((StatusCode::CREATED, Json(node.add_disk(id, disk.try_into()?).await?)).into_response())
}

async fn add_addresses(State(node): Shared, request: Request) -> Result<Response, Refusal> {
    let NewAddresses { addresses } = body(request, "a list of addresses").await?;
    Ok((StatusCode::CREATED, Json(node.add_addresses(addresses).await?)).into_response())
}

async fn remove_address(State(node): Shared, Id(address): Id) -> Result<StatusCode, Refusal> {
    done(node.remove_address(address.parse()?).await)
}

async fn scrub(State(node): Shared) -> Result<StatusCode, Refusal> {
    done(node.start_scrub().await)
}

fn volumes() -> Router<Arc<Node>> {
    const SETTINGS: &str = "a volume's settings";
    let info = |volume: Result<VolumeInfo, Error>| volume.map(Json).map_err(Refusal::from);
    let create = move |State(node): Shared, Name(name), request| async move {
        info(node.create_volume(name, body(request, SETTINGS).await?).await).map(|it| (StatusCode::CREATED, it))
    };
    let set = move |State(node): Shared, Name(name), request| async move {
        info(node.set_volume(name, body(request, SETTINGS).await?).await)
    };
    let resize = move |State(node): Shared, Name(name), request| async move {
        info(node.resize_volume(name, body(request, "a size").await?).await)
    };
    let tie = move |State(node): Shared, Name(name), request| async move {
        info(node.move_volume(name, body::<Home>(request, "a node's id").await?.node).await)
    };
    let show = move |State(node): Shared, Name(name)| async move { info(node.volume(name).await) };
    let delete = async |State(node): Shared, Name(name)| done(node.delete_volume(name).await);
    Router::new()
        .route("/volumes", get(async |State(node): Shared| Json(node.volumes().await)))
        .route("/volumes/{name}", get(show).post(create).patch(set).delete(delete))
        .route("/volumes/{name}/size", put(resize))
        .route("/volumes/{name}/home", put(tie))
}

/// Nodes and disks are drained and removed alike.
fn leaving(path: &str, part: fn(String) -> Part) -> Router<Arc<Node>> {
    let progress = |drain: Result<Drain, Error>| drain.map(Json).map_err(Refusal::from);
    let drain = get(move |State(node): Shared, Id(id)| async move { progress(node.drain(part(id)).await) })
        .put(move |State(node): Shared, Id(id)| async move { progress(node.start_drain(part(id)).await) })
        .delete(move |State(node): Shared, Id(id)| async move { done(node.cancel_drain(part(id)).await) });
    let remove = move |State(node): Shared, Id(id), uri: Uri| async move {
        match uri.query() {
            None | Some("force") => done(node.remove(part(id), uri.query().is_some()).await),
            Some(_) => Err(Refusal(StatusCode::BAD_REQUEST, "the only query here is ?force".into())),
        }
    };
    Router::new()
        .route(&format!("{path}/{{id}}/drain"), drain)
        .route(&format!("{path}/{{id}}"), routing::delete(remove))
}

fn done(outcome: Result<(), Error>) -> Result<StatusCode, Refusal> {
    Ok(outcome.map(|()| StatusCode::NO_CONTENT)?)
}

async fn change(request: Request) -> Result<ShareChange, Refusal> {
    body(request, "a share's settings").await
}

/// An empty body is an empty object.
async fn body<T: DeserializeOwned>(request: Request, meaning: &str) -> Result<T, Refusal> {
    let body = tokio::time::timeout(REQUEST_TIMEOUT, axum::body::to_bytes(request.into_body(), BODY_BYTES_MAX)).await;
    let body = body.map_err(|_| Refusal(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time".into()))?;
    let too_large = format!("the body is cut short, or longer than {BODY_BYTES_MAX} bytes");
    let body = body.map_err(|_| Refusal(StatusCode::PAYLOAD_TOO_LARGE, too_large))?;
    serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
        .map_err(|error| Refusal(StatusCode::BAD_REQUEST, format!("the body is not {meaning}: {error}")))
}

/// The variable part of a path. One that is not UTF-8 is empty, which names nothing.
struct Id(String);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Infallible> {
        Ok(Self(Path::from_request_parts(parts, state).await.map_or(String::new(), |Path(id)| id)))
    }
}

struct Name(StoreName);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let Ok(Id(name)) = Id::from_request_parts(parts, state).await;
        Ok(Self(name.try_into()?))
    }
}

struct Refusal(StatusCode, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Taken(_) => StatusCode::CONFLICT,
            Error::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
            Error::Failed(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(Failure { error: self.1 })).into_response()
    }
}
