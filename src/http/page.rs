//! The status page, and the same value as JSON. The page runs no script and fetches nothing.

use std::sync::{Arc, LazyLock};

use askama::Template;
use axum::Json;
use axum::extract::{Query, State};
use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{Html, IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indicatif::{HumanBytes, HumanCount};
use jiff::Timestamp;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::chart::Chart;
use super::failure::failed;
use crate::model::{Delivery, Finding, dollars};
use crate::status::{Concern, Monitor, Status, Summary};

const STYLE: &str = include_str!("page.css");
const APPLIED_SHOWN: usize = 50;

static POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = BASE64_STANDARD.encode(Sha256::digest(STYLE));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
});

#[derive(Deserialize)]
pub struct Asked {
    #[serde(default)]
    search: String,
}

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    status: &'a Status,
    summary: &'a Summary,
    headline: Option<String>,
    concerns: Vec<&'a Concern>,
    chart: Chart,
    unapplied: &'a [Delivery],
    applied: &'a [Delivery],
    more_deliveries: usize,
}

pub async fn html(State(monitor): State<Arc<Monitor>>, Query(asked): Query<Asked>) -> Result<Response, Response> {
    let html = monitor.status(asked.search, |status| Page::new(&status).render()).await.map_err(failed)?;
    Ok(([(CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(html.map_err(failed)?)).into_response())
}

pub async fn json(State(monitor): State<Arc<Monitor>>, Query(asked): Query<Asked>) -> Result<Response, Response> {
    monitor.status(asked.search, |status| Json(status).into_response()).await.map_err(failed)
}

impl<'a> Page<'a> {
    fn new(status: &'a Status) -> Page<'a> {
        let (summary, (unapplied, applied, more_deliveries)) =
            (&status.summary, status.split_deliveries(APPLIED_SHOWN));
        let (concerns, chart) = (summary.further_concerns(usize::MAX).0, Chart::new(&summary.expiry));
        Page { status, summary, headline: summary.headline(), concerns, chart, unapplied, applied, more_deliveries }
    }

    fn count(&self, count: &u64) -> HumanCount {
        HumanCount(*count)
    }

    fn rows(&self, count: &usize) -> HumanCount {
        HumanCount(*count as u64)
    }

    fn size(&self, bytes: &u64) -> HumanBytes {
        HumanBytes(*bytes)
    }

    fn price(&self, micros: &u64) -> String {
        dollars(*micros)
    }

    fn time(&self, time: &Timestamp) -> String {
        time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
    }

    fn first_line(&self, finding: &Finding) -> String {
        finding.places.first().map(|place| format!(", first at {} line {}", place.part, place.line)).unwrap_or_default()
    }

    fn has_estimates(&self) -> bool {
        self.status.segments.iter().any(|segment| segment.sampled)
    }

    /// What the segments' bars are drawn against.
    fn largest(&self) -> u64 {
        self.status.segments.first().and_then(|segment| segment.listeners).unwrap_or(0).max(1)
    }
}
