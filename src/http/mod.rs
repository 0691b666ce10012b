//! The HTTP edge: probes, metrics and the status page.

mod chart;
mod connections;
mod failure;
mod guard;
mod page;
mod scrape;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::node::Phase;
use crate::status::Monitor;

/// Serves until the process ends, so that probes are answered while gRPC drains.
pub async fn serve(monitor: Arc<Monitor>, listener: TcpListener) -> ! {
    let routes = Router::new()
        .route("/", get(page::html))
        .route("/status.json", get(page::json))
        .route_layer(from_fn_with_state(monitor.clone(), guard::admins_only))
        .route("/metrics", get(scrape::metrics))
        .route("/health/live", get(async || "live\n"))
        .route("/health/ready", get(ready))
        .layer(map_response(private));
    connections::serve(monitor.node().clone(), listener, routes.with_state(monitor)).await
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
