//! The two pages that ask a question: about one listener, and about the size of an audience. Both only read.
//!
//! Their forms are posted, so that an id reaches no URL, and so no history or log.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Form};
use serde::Deserialize;

use super::chart::brief;
use super::failure::failed;
use super::layout::{self, html};
use crate::answer::{AudienceSize, Audiences, Explanation, Inquiry, Signals};
use crate::model::Id;
use crate::settings::TokenHash;
use crate::status::Monitor;

/// Where each region's count is drawn, for two circles and for three. A region is a set of terms, with a bit for each
/// term, and the lists start at the set 1, which is A alone.
const REGIONS: [&[(u32, u32)]; 2] = [
    &[(95, 105), (265, 105), (180, 105)],
    &[(95, 85), (265, 85), (180, 65), (180, 240), (125, 165), (235, 165), (180, 138)],
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AboutListener {
    account: String,
    ids: String,
    campaign: String,
    /// A GPP or TC string, or a US Privacy one.
    consent: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AboutAudience {
    account: String,
    expression: String,
}

#[derive(Default, Template)]
#[template(path = "listener.html")]
struct ListenerPage {
    asked: AboutListener,
    ignored: Vec<String>,
    answer: Option<Result<Explanation, String>>,
}

#[derive(Default, Template)]
#[template(path = "audience.html")]
struct AudiencePage {
    asked: AboutAudience,
    answer: Option<Result<AudienceSize, String>>,
}

/// One part of the picture of overlaps.
struct Region {
    /// The letters of the terms that it has.
    name: String,
    ids: u64,
    at: (u32, u32),
}

pub async fn listener_form() -> Result<Response, Response> {
    html(ListenerPage::default().render())
}

pub async fn audience_form() -> Result<Response, Response> {
    html(AudiencePage::default().render())
}

pub async fn listener(
    State(monitor): State<Arc<Monitor>>,
    Extension(token): Extension<Option<TokenHash>>,
    Form(asked): Form<AboutListener>,
) -> Result<Response, Response> {
    let page = tokio::task::spawn_blocking(move || {
        let ids = Vec::from_iter(asked.ids.split(char::is_whitespace).filter(|id| !id.is_empty()).map(str::as_bytes));
        let causes = Id::unreadable(&ids).take(3);
        let ignored = causes.map(|(index, cause)| format!("Id {} is ignored: {cause}.", index + 1)).collect();
        let (account, campaign_id, signals) = (asked.account.trim(), asked.campaign.trim(), &[signals(&asked.consent)]);
        let answer = Inquiry { token, account, ids: &ids, signals, campaign_id }.explain(monitor.node());
        ListenerPage { asked, ignored, answer: Some(answer.map_err(|why| why.to_string())) }.render()
    });
    html(page.await.map_err(failed)?)
}

pub async fn audience(
    Extension(audiences): Extension<Arc<Audiences>>,
    Extension(token): Extension<Option<TokenHash>>,
    Form(asked): Form<AboutAudience>,
) -> Result<Response, Response> {
    let answer = audiences.reach(token, asked.account.trim().into(), asked.expression.clone(), false).await;
    html(AudiencePage { asked, answer: Some(answer.map_err(|why| why.to_string())) }.render())
}

/// Tells a US Privacy string by its version, which is 1. Anything else goes in `gpp`, whose reader also takes a
/// TC string.
fn signals(consent: &str) -> Signals<'_> {
    match consent.trim().as_bytes() {
        us_privacy @ [b'1', ..] => Signals { us_privacy, ..Signals::default() },
        gpp => Signals { gpp, ..Signals::default() },
    }
}

impl AudiencePage {
    /// The parts of the picture of overlaps. There are none unless the expression has two terms or three.
    fn regions(&self, size: &AudienceSize) -> Vec<Region> {
        let places = size.overlapping.len().checked_sub(2).and_then(|at| REGIONS.get(at).copied()).unwrap_or_default();
        let region = |(set, at): (usize, &(u32, u32))| {
            let letters = ["A", "B", "C"].into_iter().enumerate().filter(|(term, _)| set >> term & 1 == 1);
            let name = Vec::from_iter(letters.map(|(_, letter)| letter)).join(" and ");
            Region { name, ids: size.counts.iter().map(|count| count.overlaps[set]).sum(), at: *at }
        };
        (1..).zip(places).map(region).collect()
    }

    fn total(&self, size: &AudienceSize) -> u64 {
        size.counts.iter().map(|count| count.matching.count).sum()
    }

    /// The sign that goes before a count that is estimated.
    fn about(&self, size: &AudienceSize) -> &'static str {
        if size.counts.iter().any(|count| count.sampled) { "≈ " } else { "" }
    }
}
