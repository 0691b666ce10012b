//! `segmentd status`: asks a running server about its feeds and deliveries.

use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::{HumanBytes, HumanCount};

use super::output::{Output, counted, error_line, table};
use super::report;
use crate::grpc::client::Target;
use crate::grpc::proto::StatusRequest;
use crate::model::{Day, is_events_feed};
use crate::status::{AccountCampaigns, Concern, FeedStatus, PausedCampaign, SegmentStatus, Status, Summary};

/// How many applied deliveries and segments the text shows. `--json` has more.
const ROWS_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Show only the feeds, deliveries, segments and campaigns that have all of these words
    #[arg(value_name = "WORD")]
    search: Vec<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

/// It succeeds whenever the server answers, whatever the answer says.
pub fn run(args: Args) -> Result<ExitCode> {
    let client = args.target.connect()?;
    let request = StatusRequest { search: args.search.join(" ") };
    let json = client.wait(client.admin().status(client.request(request)))?.json;
    let status = serde_json::from_str(&json).context("the server's status cannot be read; is it another release?")?;
    args.output.print(&status, text)?;
    Ok(ExitCode::SUCCESS)
}

fn text(status: &Status) -> Vec<String> {
    let parts = [summary(&status.summary), feeds(status), deliveries(status), segments(status), campaigns(status)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(&String::new())
}

fn summary(summary: &Summary) -> Vec<String> {
    let Summary { release, phase, version, today, .. } = summary;
    let (listeners, opt_outs) = (counted(summary.listeners, "listener"), counted(summary.opt_outs, "opt-out"));
    let mut lines =
        vec![format!("segmentd {release} is {phase}: version {version}, {listeners}, {opt_outs}, on {today}.")];
    if let Some(residence) = summary.residence() {
        lines.push(format!("{residence}."));
    }
    if let Some(fleet) = &summary.fleet {
        lines.push(format!("{fleet}."));
    }
    if let Some(headline) = summary.headline() {
        lines.push(format!("Needs attention: {headline}."));
    }
    if summary.concern_counts.is_empty() {
        lines.push("That release lists no concerns: ask it with its own `segmentd status`.".into());
    }
    let (concerns, others) = summary.further_concerns(ROWS_SHOWN);
    for Concern { subject, problem, remedy, .. } in concerns {
        lines.push(format!("  {subject}: {problem}. What to do: {remedy}"));
    }
    if others > 0 {
        lines.push(format!("  … and {} more; --json lists them", HumanCount(others as u64)));
    }
    lines.extend(summary.errors.iter().map(|error| error_line(error)));
    lines
}

fn feeds(status: &Status) -> Vec<String> {
    if status.feeds.is_empty() {
        return if status.search.is_empty() { vec!["No feed yet.".into()] } else { vec![] };
    }
    let row = |feed: &FeedStatus| {
        vec![
            feed.name.clone(),
            feed.state.name().into(),
            feed.age(),
            HumanCount(feed.listeners).to_string(),
            HumanBytes(feed.bytes()).to_string(),
            feed.served_through.as_ref().map(Day::to_string).unwrap_or_default(),
        ]
    };
    let headings = ["FEED", "STATE", "NEWEST DELIVERY", ">LISTENERS", ">SIZE", "SERVED THROUGH"];
    let mut lines = table(&headings, status.feeds.iter().map(row));
    lines.extend(more(status.omitted.feeds));
    for feed in &status.feeds {
        lines.extend(feed.damage.iter().chain(&feed.notice).map(|words| format!("{}: {words}", feed.name)));
    }
    lines
}

fn deliveries(status: &Status) -> Vec<String> {
    let (unapplied, applied, rest) = status.split_deliveries(ROWS_SHOWN);
    // Without a search, an applied delivery shows only its heading and its counts.
    let applied_lines = if status.search.is_empty() { 2 } else { usize::MAX };
    let applied = applied.iter().flat_map(|delivery| report::delivery(delivery).into_iter().take(applied_lines));
    unapplied.iter().flat_map(report::delivery).chain(applied).chain(more(rest)).collect()
}

fn segments(status: &Status) -> Vec<String> {
    if status.segments.is_empty() {
        return vec![];
    }
    let row = |segment: &SegmentStatus| {
        let count = |listeners| format!("{}{}", if segment.sampled { "~" } else { "" }, HumanCount(listeners));
        let name =
            segment.name.as_deref().unwrap_or(if is_events_feed(&segment.feed) { "" } else { "(not in the taxonomy)" });
        let name = format!("{name}{}", if segment.served { "" } else { " (hidden)" });
        vec![format!("{}:{}", segment.feed, segment.id), segment.listeners.map_or("not counted".into(), count), name]
    };
    let mut lines = table(&["SEGMENT", ">LISTENERS", "NAME"], status.segments.iter().take(ROWS_SHOWN).map(row));
    lines.extend(more(status.segments.len().saturating_sub(ROWS_SHOWN) + status.omitted.segments));
    if status.uncounted_feeds > 0 {
        lines.push(format!("{} still to be counted; ask again", counted(status.uncounted_feeds as u64, "feed")));
    }
    lines
}

fn campaigns(status: &Status) -> Vec<String> {
    let accounts = status.campaigns.iter().map(|AccountCampaigns { account, campaigns, paused }| {
        format!("Account {account} has {}, {} paused.", counted(*campaigns, "campaign"), HumanCount(*paused))
    });
    let paused = status.paused_campaigns.iter();
    let paused =
        paused.map(|PausedCampaign { account, id, reason }| format!("{:<13}{id} of {account}: {reason}", "PAUSED"));
    let running = status.running_campaigns.iter();
    let running = running.map(|one| format!("{:<13}{} of {}: {}", "RUNNING", one.id, one.account, one.target));
    let listed = paused.chain(running).chain(more(status.omitted.paused_campaigns + status.omitted.running_campaigns));
    accounts.chain(more(status.omitted.campaigns)).chain(listed).collect()
}

fn more(count: usize) -> Option<String> {
    (count > 0).then(|| format!("… and {} more; narrow the list with `segmentd status WORD`", HumanCount(count as u64)))
}
