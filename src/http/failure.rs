//! The answer when the status cannot be worked out.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

pub(super) fn failed(error: impl std::fmt::Display) -> Response {
    tracing::error!(%error, "the status cannot be shown");
    (StatusCode::INTERNAL_SERVER_ERROR, "the status cannot be shown; the log says why\n").into_response()
}
