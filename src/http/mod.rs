//! The HTTP edge: probes, metrics and the status page.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::node::{Node, Phase};

/// Serves until the process ends, so that probes are answered while gRPC drains.
pub async fn serve(node: Arc<Node>, listener: TcpListener) -> std::io::Result<()> {
    let routes = Router::new().route("/health/live", get(async || "live\n")).route("/health/ready", get(ready));
    axum::serve(listener, routes.with_state(node)).await
}

async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, &'static str) {
    match *node.phase().borrow() {
        Phase::Ready => (StatusCode::OK, "ready\n"),
        Phase::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        Phase::Draining | Phase::Closing => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
    }
}
