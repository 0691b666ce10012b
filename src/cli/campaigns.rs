//! `segmentd campaigns` and `segmentd match`: changes or lists an account's campaigns, and asks which target a listener.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::explain::{damaged_feeds, verdict, warn_of_ignored};
use super::lookup::{Signals, restriction, segment_lines};
use super::options::{ForAccount, Reason};
use super::output::{counted, exit, table};
use crate::grpc::MAX_ADMIN_REQUEST_BYTES;
use crate::grpc::proto::*;
use crate::model::dollars;
use crate::query::campaigns::read_campaigns;

/// A longer target or list is cut short in a table.
const CELL_CHARS: usize = 400;

#[derive(clap::Subcommand)]
pub enum Campaigns {
    /// Replace all of an account's campaigns
    Set {
        /// JSON like [{"id": "c1", "target": "FEED:1 AND NOT FEED:2"}], or - for stdin
        file: PathBuf,
        #[command(flatten)]
        why: Reason,
        #[command(flatten)]
        asking: ForAccount,
    },
    /// Add campaigns, or replace those of the same ids, and leave the rest
    Put {
        /// JSON as for `set`, or - for stdin
        file: PathBuf,
        #[command(flatten)]
        why: Reason,
        #[command(flatten)]
        asking: ForAccount,
    },
    /// Remove some campaigns, and leave the rest
    Delete {
        #[arg(value_name = "CAMPAIGN_ID", required = true)]
        ids: Vec<String>,
        #[command(flatten)]
        why: Reason,
        #[command(flatten)]
        asking: ForAccount,
    },
    /// List an account's campaigns, and why any is paused
    List(ForAccount),
}

#[derive(clap::Args)]
pub struct Match {
    /// Every id known for the listener, each as TYPE:VALUE
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Also show the listener's segments
    #[arg(long)]
    include_segments: bool,
    /// Show each term's value, and why the campaign does or does not match
    #[arg(long, requires = "campaign", conflicts_with = "include_segments")]
    explain: bool,
    /// The campaign to explain
    #[arg(long, value_name = "CAMPAIGN_ID", requires = "explain", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    campaign: Option<String>,
    #[command(flatten)]
    signals: Signals,
    #[command(flatten)]
    asking: ForAccount,
}

impl Campaigns {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Campaigns::Set { file, why, asking } => set(&file, why, asking),
            Campaigns::Put { file, why, asking } => put(&file, why, asking),
            Campaigns::Delete { ids, why, asking } => return delete(ids, why, asking),
            Campaigns::List(asking) => list(asking),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

impl Match {
    pub fn run(self) -> Result<ExitCode> {
        let Match { ids, include_segments, campaign, signals, asking: ForAccount { account, output, target }, .. } =
            self;
        warn_of_ignored(&ids);
        let client = target.connect()?;
        if let Some(campaign_id) = campaign {
            let request = ExplainRequest { account, ids, privacy: signals.into(), campaign_id };
            let answer = client.wait(client.lookups().explain(client.request(request)))?;
            let found = answer.campaign.context("the server's release explains no campaign")?;
            output.print(&found, |found| {
                verdict(found).into_iter().chain(damaged_feeds(&answer.unavailable_feeds)).collect()
            })?;
            return Ok(exit(!answer.ignored.is_empty() || !answer.unavailable_feeds.is_empty()));
        }
        let request = MatchRequest { account, ids, privacy: signals.into(), include_segments };
        let answer = client.wait(client.lookups().r#match(client.request(request)))?;
        output.print(&answer, |answer| {
            let row = |found: &CampaignMatch| {
                vec![found.campaign_id.clone(), dollars(found.cpm_micros), cell(&found.segments_used.join(", "))]
            };
            let mut lines = match &answer.campaigns[..] {
                [] => vec!["No campaign matches.".into()],
                found => table(&["Campaign", ">Data CPM", "Segments used"], found.iter().map(row)),
            };
            lines.extend(segment_lines(&answer.feeds));
            lines.extend(restriction(&answer.restricted));
            lines.extend(damaged_feeds(&answer.unavailable_feeds));
            lines
        })?;
        Ok(exit(!answer.unavailable_feeds.is_empty()))
    }
}

fn set(file: &Path, why: Reason, ForAccount { account, output, target }: ForAccount) -> Result<()> {
    let request = read_request(file, account, why)?;
    let client = target.connect()?;
    let answer = client.wait(client.admin().set_campaigns(client.request(request)))?;
    output.print(&answer, |SetCampaignsResponse { count, paused, hindered, first_hindered, .. }| {
        let summary = format!("The account has {}, {paused} paused.", counted((*count).into(), "campaign"));
        with_hindered(summary, *hindered, first_hindered)
    })
}

fn put(file: &Path, why: Reason, ForAccount { account, output, target }: ForAccount) -> Result<()> {
    let SetCampaignsRequest { account, campaigns, reason } = read_request(file, account, why)?;
    let client = target.connect()?;
    let put = counted(campaigns.len() as u64, "campaign");
    let request = PutCampaignsRequest { account, campaigns, reason };
    let answer = client.wait(client.admin().put_campaigns(client.request(request)))?;
    output.print(&answer, |PutCampaignsResponse { count, paused, hindered, first_hindered, .. }| {
        with_hindered(format!("Put {put}, {paused} paused. The account has {count}."), *hindered, first_hindered)
    })
}

/// An id that no campaign has may be a slip that leaves one running, so it fails the command.
fn delete(
    ids: Vec<String>,
    Reason { reason }: Reason,
    ForAccount { account, output, target }: ForAccount,
) -> Result<ExitCode> {
    let client = target.connect()?;
    let request = DeleteCampaignsRequest { account, ids, reason };
    let answer = client.wait(client.admin().delete_campaigns(client.request(request)))?;
    output.print(&answer, |DeleteCampaignsResponse { count, deleted, unknown_ids, .. }| {
        let summary = format!("Deleted {}. The account has {count}.", counted((*deleted).into(), "campaign"));
        [summary].into_iter().chain(unknown_ids.iter().map(|id| format!("It has no campaign {id}."))).collect()
    })?;
    Ok(exit(!answer.unknown_ids.is_empty()))
}

fn read_request(file: &Path, account: String, Reason { reason }: Reason) -> Result<SetCampaignsRequest> {
    let read = || -> Result<_> {
        Ok(if file == "-" { read_campaigns(std::io::stdin())? } else { read_campaigns(File::open(file)?)? })
    };
    let campaigns = read().with_context(|| format!("cannot read {}", file.display()))?;
    let request =
        SetCampaignsRequest { account, campaigns: campaigns.into_iter().map(Campaign::from).collect(), reason };
    ensure!(
        prost::Message::encoded_len(&request) <= MAX_ADMIN_REQUEST_BYTES,
        "an account's campaigns may take at most {} MiB",
        MAX_ADMIN_REQUEST_BYTES >> 20
    );
    Ok(request)
}

/// A summary, and under it the first few of the `hindered` campaigns: those that name an unavailable segment.
fn with_hindered(summary: String, hindered: u32, first_hindered: &[CampaignState]) -> Vec<String> {
    let mut lines = vec![summary];
    lines.extend(first_hindered.iter().map(|campaign| format!("{}: {}", campaign.id, state(campaign))));
    let more = hindered as usize - first_hindered.len();
    if more > 0 {
        lines.push(format!("`segmentd campaigns list` shows {more} more like these."));
    }
    lines
}

fn list(ForAccount { account, output, target }: ForAccount) -> Result<()> {
    let client = target.connect()?;
    let answer = client.wait(client.admin().list_campaigns(client.request(ListCampaignsRequest { account })))?;
    let row = |campaign: &CampaignState| vec![campaign.id.clone(), state(campaign), cell(&campaign.target)];
    output.print(&answer, |answer| match &answer.campaigns[..] {
        [] => vec!["No campaigns.".into()],
        campaigns => table(&["Campaign", "State", "Target"], campaigns.iter().map(row)),
    })
}

fn state(campaign: &CampaignState) -> String {
    match (&*campaign.paused, &campaign.unavailable_segments[..]) {
        ("", []) if campaign.match_anonymous => "running, for anonymous listeners too".into(),
        ("", []) => "running".into(),
        ("", segments) => format!("running, but nobody is in {}", cell(&segments.join(", "))),
        (why, _) => format!("paused: {why}"),
    }
}

fn cell(text: &str) -> String {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    text.char_indices().nth(CELL_CHARS).map_or(text.clone(), |(end, _)| format!("{}…", &text[..end]))
}
