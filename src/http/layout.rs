//! What the pages share: their style, their headers, and how they write numbers. They run no script and fetch nothing.

use std::sync::LazyLock;

use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{Html, IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indicatif::HumanCount;
use sha2::{Digest, Sha256};

use super::failure::failed;
use crate::model::dollars;

pub const STYLE: &str = include_str!("page.css");

static POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = BASE64_STANDARD.encode(Sha256::digest(STYLE));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
});

pub fn html(page: askama::Result<String>) -> Result<Response, Response> {
    Ok(([(CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(page.map_err(failed)?)).into_response())
}

pub fn count(count: &u64) -> HumanCount {
    HumanCount(*count)
}

pub fn price(micros: &u64) -> String {
    dollars(*micros)
}
