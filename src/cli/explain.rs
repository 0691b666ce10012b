//! `segmentd export`, and the text that it shares with `lookup --explain` and `match --explain`.

use std::process::ExitCode;

use anyhow::Result;

use super::output::{Output, exit, table};
use crate::grpc::client::Target;
use crate::grpc::proto::{CampaignVerdict, ExplainedSegment, ExportRequest, TermValue};
use crate::model::{Id, dollars, is_events_feed};

#[derive(clap::Args)]
pub struct Export {
    /// Every id known for the listener, each as TYPE:VALUE
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Export {
    /// It fails if the export may not be whole.
    pub fn run(self) -> Result<ExitCode> {
        let client = self.target.connect()?;
        let id_count = self.ids.len() as u32;
        warn_of_ignored(&self.ids);
        let answer = client.wait(client.admin().export(client.request(ExportRequest { ids: self.ids })))?;
        self.output.print(&answer, |answer| {
            let mut lines = if answer.segments.is_empty() {
                vec!["No feed has these ids.".into()]
            } else {
                segments(&answer.segments)
            };
            let standing =
                |at: u32| if answer.erased_ids.contains(&at) { "has opted out" } else { "has not opted out" };
            let read = (0..id_count).filter(|at| answer.ignored.iter().all(|ignored| ignored.index != *at));
            lines.extend(read.map(|at| format!("Id {} {}.", at + 1, standing(at))));
            if answer.lacks_history {
                lines
                    .push("This is a replica, which has no history and may lack feeds. Ask the loader for all.".into());
            }
            lines.extend(damaged_feeds(&answer.unavailable_feeds));
            lines
        })?;
        Ok(exit(!answer.ignored.is_empty() || !answer.unavailable_feeds.is_empty() || answer.lacks_history))
    }
}

/// Says on stderr which ids the server will pass over, and why.
pub fn warn_of_ignored(ids: &[String]) {
    for (index, cause) in Id::unreadable(ids) {
        eprintln!("id {} is ignored: {cause}", index + 1);
    }
}

pub fn damaged_feeds(feeds: &[String]) -> impl Iterator<Item = String> {
    feeds.iter().map(|feed| format!("{feed} is damaged, and missing from this answer."))
}

pub fn segments(segments: &[ExplainedSegment]) -> Vec<String> {
    let rows = segments.iter().map(|segment| {
        let has_price = !segment.name.is_empty() || segment.cpm_micros > 0;
        let ExplainedSegment { feed, id_type, .. } = segment;
        vec![
            if id_type.is_empty() { feed.clone() } else { format!("{feed} ({id_type})") },
            segment.segment_id.clone(),
            segment.name.clone(),
            if has_price { dollars(segment.cpm_micros) } else { String::new() },
            if is_events_feed(feed) { segment.expires.clone() } else { segment.served_through.clone() },
            if segment.hidden.is_empty() { "served".into() } else { format!("hidden: {}", segment.hidden) },
            segment.delivery.clone(),
        ]
    });
    table(&["Feed", "Segment", "Name", ">CPM", "Through", "State", "Delivery"], rows)
}

pub fn verdict(
    CampaignVerdict { campaign_id, matches, cpm_micros, reason, terms, .. }: &CampaignVerdict,
) -> Vec<String> {
    let outcome = if *matches { format!("matches, at {}", dollars(*cpm_micros)) } else { "does not match".into() };
    let row = |term: &TermValue| vec![term.segment.clone(), term.member.to_string(), term.note.clone()];
    let mut lines = vec![format!("{campaign_id} {outcome}: {reason}."), String::new()];
    lines.extend(table(&["Term", "Value", ""], terms.iter().map(row)));
    lines
}
