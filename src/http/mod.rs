//! The HTTP edge: probes, metrics and the pages.

mod ask;
mod chart;
mod connections;
mod failure;
mod guard;
mod layout;
mod page;
mod scrape;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use tokio::net::TcpListener;

use crate::answer::Audiences;
use crate::node::Phase;
use crate::status::Monitor;

const MAX_FORM_BYTES: usize = 64 << 10;

/// Serves until the process ends, so that probes are answered while gRPC drains.
pub async fn serve(monitor: Arc<Monitor>, listener: TcpListener, grpc: SocketAddr) -> ! {
    let routes = Router::new()
        .route("/", get(page::html))
        .route("/status.json", get(page::json))
        .route("/listener", get(ask::listener_form).post(ask::listener))
        .route("/audience", get(ask::audience_form).post(ask::audience))
        .layer((
            DefaultBodyLimit::max(MAX_FORM_BYTES),
            Extension(grpc),
            Extension(Arc::new(Audiences::new(monitor.node().clone()))),
        ))
        .route_layer(from_fn_with_state(monitor.clone(), guard::admins_only))
        .route("/metrics", get(scrape::metrics))
        .route("/health/live", get(async || "live\n"))
        .route("/health/ready", get(ready))
        .layer(map_response(private));
    tokio::select! {
        never = connections::serve(monitor.node().clone(), listener, routes.with_state(monitor.clone())) => never,
        never = monitor.keep_sampling() => never,
    }
}

async fn ready(State(monitor): State<Arc<Monitor>>) -> (StatusCode, &'static str) {
    match *monitor.node().phase().borrow() {
        Phase::Ready => (StatusCode::OK, "ready\n"),
        Phase::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        Phase::Lagging => (StatusCode::SERVICE_UNAVAILABLE, "lagging\n"),
        Phase::Draining | Phase::Closing => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
    }
}

async fn private(response: Response) -> impl IntoResponse {
    ([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (REFERRER_POLICY, "no-referrer")], response)
}
