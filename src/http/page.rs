//! The status page, and the same value as JSON.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use indicatif::{HumanBytes, HumanCount};
use jiff::Timestamp;
use serde::Deserialize;

use super::chart::Chart;
use super::failure::failed;
use super::layout;
use crate::model::{Delivery, Finding, Kind};
use crate::status::{Concern, Monitor, Status, Summary};

const APPLIED_SHOWN: usize = 50;
/// The default of `--server`. The commands that the page suggests name the server only if it is another.
const USUAL_SERVER: &str = "127.0.0.1:50051";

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

pub async fn html(
    State(monitor): State<Arc<Monitor>>,
    Extension(grpc): Extension<SocketAddr>,
    headers: HeaderMap,
    Query(asked): Query<Asked>,
) -> Result<Response, Response> {
    // A server that listens on every address is reached by the name that the browser used.
    let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let server = match host.filter(|_| grpc.ip().is_unspecified()) {
        Some(host) => format!("{}:{}", host.host(), grpc.port()),
        None => grpc.to_string(),
    };
    let render = move |mut status: Status| {
        if server != USUAL_SERVER {
            status.aim_commands(&server);
        }
        Page::new(&status).render()
    };
    layout::html(monitor.status(asked.search, render).await.map_err(failed)?)
}

pub async fn json(State(monitor): State<Arc<Monitor>>, Query(asked): Query<Asked>) -> Result<Response, Response> {
    monitor.status(asked.search, |status| Json(status).into_response()).await.map_err(failed)
}

impl<'a> Page<'a> {
    fn new(status: &'a Status) -> Page<'a> {
        let summary = &status.summary;
        let (unapplied, applied, more_deliveries) = status.split_deliveries(APPLIED_SHOWN);
        let (concerns, _) = summary.further_concerns(usize::MAX);
        let chart = Chart::new(&summary.expiry);
        Page { status, summary, headline: summary.headline(), concerns, chart, unapplied, applied, more_deliveries }
    }

    fn rows(&self, count: &usize) -> HumanCount {
        HumanCount(*count as u64)
    }

    fn size(&self, bytes: &u64) -> HumanBytes {
        HumanBytes(*bytes)
    }

    fn rate(&self, calls: &u64) -> String {
        match *calls as f64 / self.status.traffic.seconds {
            rate @ ..100.0 => format!("{rate:.2}"),
            rate => HumanCount(rate as u64).to_string(),
        }
    }

    fn share(&self, part: &u64, whole: &u64) -> String {
        format!("{:.1}%", 100.0 * *part as f64 / *whole as f64)
    }

    fn latency(&self, bound_us: &Option<u64>) -> String {
        bound_us.map_or("longer".into(), |bound_us| format!("≤ {:?}", Duration::from_micros(bound_us)))
    }

    fn has_hidden(&self) -> bool {
        self.status.segments.iter().any(|segment| !segment.served)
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
