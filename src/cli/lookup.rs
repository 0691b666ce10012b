//! `segmentd lookup`: asks a running server for a listener's segments.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::explain::{damaged_feeds, segments, warn_of_ignored};
use super::output::{Output, exit};
use crate::grpc::client::Target;
use crate::grpc::proto::{ExplainResponse, FeedSegments, LookupRequest, LookupResponse, Privacy};

#[derive(clap::Args)]
pub struct Args {
    /// Who asks
    #[arg(long)]
    account: String,
    /// Every id known for the listener, each as TYPE:VALUE
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    /// Add each segment's name, price and expiry, and those that are hidden, with why
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    signals: Signals,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

/// A listener's privacy signals, as a bid has them.
#[derive(clap::Args)]
pub struct Signals {
    /// Limit Ad Tracking is on
    #[arg(long)]
    lmt: bool,
    /// The listener is a child under COPPA
    #[arg(long)]
    coppa: bool,
    /// Global Privacy Control is on
    #[arg(long)]
    gpc: bool,
    /// The GDPR applies. Without this, it does where there is a TC string
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    gdpr: Option<bool>,
    /// A TC string
    #[arg(long, value_name = "STRING", default_value = "", hide_default_value = true)]
    tcf: String,
    /// A GPP string
    #[arg(long, value_name = "STRING", default_value = "", hide_default_value = true)]
    gpp: String,
    /// The sections of the GPP string that apply
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    gpp_sid: Vec<u32>,
    /// A US Privacy string, such as 1YNN
    #[arg(long, value_name = "STRING", default_value = "", hide_default_value = true)]
    us_privacy: String,
}

impl From<Signals> for Option<Privacy> {
    fn from(Signals { lmt, coppa, gpc, gdpr, tcf, gpp, gpp_sid, us_privacy }: Signals) -> Option<Privacy> {
        Some(Privacy { lmt, coppa, gpc, gdpr, tcf, gpp, gpp_sid, us_privacy })
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let client = args.target.connect()?;
    warn_of_ignored(&args.ids);
    let (account, ids) = (args.account.clone(), args.ids.clone());
    let request = LookupRequest { account, ids, privacy: args.signals.into(), ..LookupRequest::default() };
    let mut answer = client.wait(client.lookups().lookup(client.request(request)))?;
    answer.feeds.iter_mut().for_each(|feed| feed.segment_ids.sort());
    let explained = args.explain.then(|| client.explain(&args.account, &args.ids)).transpose()?;

    let mut value = json!({
        "feeds": answer.feeds, "version": answer.version, "ignored_ids": answer.ignored_ids, "unavailable_feeds": answer.unavailable_feeds,
        "restricted": answer.restricted,
    });
    if let Some(explained) = &explained {
        value["erased"] = explained.erased.into();
        value["segments"] = serde_json::to_value(&explained.segments)?;
    }
    args.output.print(&value, |_| {
        let mut lines = explained.as_ref().map_or_else(|| plain(&answer), explanation);
        lines.extend(restriction(&answer.restricted));
        lines.extend(damaged_feeds(&answer.unavailable_feeds));
        lines
    })?;
    Ok(exit(!answer.unavailable_feeds.is_empty()))
}

pub fn restriction(cause: &str) -> Option<String> {
    (!cause.is_empty()).then(|| format!("The listener is restricted, and not to be targeted: {cause}."))
}

pub fn segment_lines(feeds: &[FeedSegments]) -> impl Iterator<Item = String> {
    feeds.iter().map(|feed| format!("{}: {}", feed.feed, feed.segment_ids.join(", ")))
}

fn plain(answer: &LookupResponse) -> Vec<String> {
    if answer.feeds.is_empty() {
        return vec!["No segments.".into()];
    }
    segment_lines(&answer.feeds).collect()
}

fn explanation(answer: &ExplainResponse) -> Vec<String> {
    if answer.segments.is_empty() {
        let why =
            if answer.erased { "the listener has opted out" } else { "none of the account's feeds has these ids" };
        return vec![format!("No segments: {why}.")];
    }
    segments(&answer.segments)
}
