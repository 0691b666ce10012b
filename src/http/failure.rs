//! The answer when a page, the status or the metrics cannot be made.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

pub(super) fn failed(error: impl std::fmt::Display) -> Response {
    tracing::error!(%error, "an HTTP request cannot be answered");
    (StatusCode::INTERNAL_SERVER_ERROR, "this page cannot be made; the log says why\n").into_response()
}
