//! `segmentd campaigns` and `segmentd match`: replaces or lists an account's campaigns, and asks which target a listener.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::lookup::{damaged_feeds, warn_of_ignored};
use super::options::ForAccount;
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
        asking: ForAccount,
    },
    /// List an account's campaigns, and why any is paused
    List(ForAccount),
}

#[derive(clap::Args)]
pub struct Match {
    /// Every id known for the listener, each as TYPE:VALUE. Give none for a listener who refuses tracking
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    asking: ForAccount,
}

impl Campaigns {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Campaigns::Set { file, asking } => set(&file, asking),
            Campaigns::List(asking) => list(asking),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

impl Match {
    pub fn run(self) -> Result<ExitCode> {
        let Match { ids, asking: ForAccount { account, output, target } } = self;
        warn_of_ignored(&ids);
        let client = target.connect()?;
        let answer = client.wait(client.lookups().r#match(client.request(MatchRequest { account, ids })))?;
        output.print(&answer, |answer| {
            let row = |found: &CampaignMatch| {
                vec![found.campaign_id.clone(), dollars(found.cpm_micros), cell(&found.segments_used.join(", "))]
            };
            let mut lines = match &answer.campaigns[..] {
                [] => vec!["No campaign matches.".into()],
                found => table(&["Campaign", ">Data CPM", "Segments used"], found.iter().map(row)),
            };
            lines.extend(damaged_feeds(&answer.unavailable_feeds));
            lines
        })?;
        Ok(exit(!answer.unavailable_feeds.is_empty()))
    }
}

fn set(file: &Path, ForAccount { account, output, target }: ForAccount) -> Result<()> {
    let read = || -> Result<_> {
        Ok(if file == "-" { read_campaigns(std::io::stdin())? } else { read_campaigns(File::open(file)?)? })
    };
    let campaigns = read().with_context(|| format!("cannot read {}", file.display()))?;
    let campaigns = campaigns.into_iter().map(|campaign| Campaign { id: campaign.id, target: campaign.target });
    let request = SetCampaignsRequest { account, campaigns: campaigns.collect() };
    ensure!(
        prost::Message::encoded_len(&request) <= MAX_ADMIN_REQUEST_BYTES,
        "an account's campaigns may take at most {} MiB",
        MAX_ADMIN_REQUEST_BYTES >> 20
    );
    let client = target.connect()?;
    let answer = client.wait(client.admin().set_campaigns(client.request(request)))?;
    output.print(&answer, |SetCampaignsResponse { count, paused, hindered, first_hindered, .. }| {
        let mut lines = vec![format!("The account has {}, {paused} paused.", counted((*count).into(), "campaign"))];
        lines.extend(first_hindered.iter().map(|campaign| format!("{}: {}", campaign.id, state(campaign))));
        let more = *hindered as usize - first_hindered.len();
        if more > 0 {
            lines.push(format!("`segmentd campaigns list` shows {more} more like these."));
        }
        lines
    })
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
        ("", []) => "running".into(),
        ("", segments) => format!("running, but nobody is in {}", cell(&segments.join(", "))),
        (why, _) => format!("paused: {why}"),
    }
}

fn cell(text: &str) -> String {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    text.char_indices().nth(CELL_CHARS).map_or(text.clone(), |(end, _)| format!("{}…", &text[..end]))
}
