//! What each request means. Every answer with a body is JSON, errors too.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use weft_node::{Error, Node, Service, ShareChange, ShareInfo, ShareName, TOKEN_NAME};

use crate::token::Token;
use crate::{BODY_BYTES_MAX, Failure, PREFIX, REQUEST_TIMEOUT, Status};

type Shared = State<Arc<Node>>;

pub fn router(node: Arc<Node>, api: Service) -> Router {
    let status = async |State(node): Shared| Json(Status { node: node.status().await, api });
    Router::new()
        .route(&format!("{PREFIX}/status"), get(status))
        .route(&format!("{PREFIX}/shares"), get(list))
        .route(&format!("{PREFIX}/shares/{{name}}"), get(show).post(create).patch(set).delete(delete))
        .fallback(async || {
            Refusal(StatusCode::NOT_FOUND, format!("no such path; try {PREFIX}/status or {PREFIX}/shares"))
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
    node.delete_share(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// An empty body changes nothing.
async fn change(request: Request) -> Result<ShareChange, Refusal> {
    let body = tokio::time::timeout(REQUEST_TIMEOUT, axum::body::to_bytes(request.into_body(), BODY_BYTES_MAX)).await;
    let body = body.map_err(|_| Refusal(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time".into()))?;
    let too_large = format!("the body is cut short, or longer than {BODY_BYTES_MAX} bytes");
    let body = body.map_err(|_| Refusal(StatusCode::PAYLOAD_TOO_LARGE, too_large))?;
    serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
        .map_err(|error| Refusal(StatusCode::BAD_REQUEST, format!("the body is not a share's settings: {error}")))
}

struct Name(ShareName);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let name = Path::from_request_parts(parts, state).await.map_or(String::new(), |Path(name)| name);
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
