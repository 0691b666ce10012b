//! `segmentd reach` and `segmentd segments`: how large an audience is, and which segments an account has.

use std::borrow::Cow;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanCount;

use super::explain::damaged_feeds;
use super::options::ForAccount;
use super::output::{exit, table};
use crate::grpc::proto::*;
use crate::model::{dollars, printable};

#[derive(clap::Args)]
pub struct Reach {
    /// FEED:SEGMENT_ID joined by AND, OR, NOT and brackets
    expression: String,
    /// Scan everything, and not a sample
    #[arg(long)]
    exact: bool,
    #[command(flatten)]
    asking: ForAccount,
}

#[derive(clap::Args)]
pub struct Segments {
    /// Count sizes by scanning everything, and not a sample
    #[arg(long)]
    exact: bool,
    /// Print the result as CSV
    #[arg(long, conflicts_with = "json", help_heading = "Output")]
    csv: bool,
    #[command(flatten)]
    asking: ForAccount,
}

impl Reach {
    pub fn run(self) -> Result<ExitCode> {
        let Reach { expression, exact, asking: ForAccount { account, output, target } } = self;
        let client = target.connect()?;
        let answer =
            client.wait(client.audiences().reach(client.request(ReachRequest { account, expression, exact })))?;
        output.print(&answer, |answer| {
            let row = |count: &ReachCount| {
                let interval = format!("{} to {}", HumanCount(count.low), HumanCount(count.high));
                let interval = if count.sampled { interval } else { "exact".into() };
                vec![
                    count.id_type.clone(),
                    size(count.ids, count.sampled),
                    interval,
                    size(count.known_ids, count.sampled),
                ]
            };
            let mut lines = table(&["Id type", ">Reach", "95% interval", ">Known ids"], answer.counts.iter().map(row));
            lines.extend(answer.unavailable_segments.iter().map(|segment| format!("Nobody is in {segment}.")));
            if !answer.paused.is_empty() {
                lines.push(format!("A campaign with this target would be paused: {}.", answer.paused));
            }
            lines.extend(damaged_feeds(&answer.unavailable_feeds));
            lines
        })?;
        Ok(exit(!answer.unavailable_feeds.is_empty()))
    }
}

impl Segments {
    pub fn run(self) -> Result<ExitCode> {
        let Segments { exact, csv, asking: ForAccount { account, output, target } } = self;
        let client = target.connect()?;
        let answer =
            client.wait(client.audiences().list_segments(client.request(ListSegmentsRequest { account, exact })))?;
        damaged_feeds(&answer.unavailable_feeds).for_each(|line| eprintln!("{}", printable(&line)));
        let row = |segment: &ListedSegment| {
            let ListedSegment { feed, segment_id, name, status, .. } = segment.clone();
            vec![feed, segment_id, name, dollars(segment.cpm_micros), status, size(segment.ids, segment.sampled)]
        };
        if csv {
            io::stdout().write_all(&as_csv(&answer.segments)?)?;
        } else {
            let headings = ["Feed", "Segment", "Name", ">CPM", "Status", ">Ids"];
            output.print(&answer, |answer| table(&headings, answer.segments.iter().map(row)))?;
        }
        Ok(exit(!answer.unavailable_feeds.is_empty()))
    }
}

fn size(count: u64, sampled: bool) -> String {
    format!("{}{}", if sampled { "~" } else { "" }, HumanCount(count))
}

fn as_csv(segments: &[ListedSegment]) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(vec![]);
    writer.write_record(["feed", "segment_id", "name", "cpm_usd", "status", "ids", "low", "high", "sampled"])?;
    for segment in segments {
        let [feed, id, name] = [&segment.feed, &segment.segment_id, &segment.name].map(|text| as_text(text));
        let ListedSegment { status, ids, low, high, sampled, .. } = segment;
        writer.serialize((
            feed,
            id,
            name,
            dollars(segment.cpm_micros).trim_start_matches('$'),
            status,
            ids,
            low,
            high,
            sampled,
        ))?;
    }
    Ok(writer.into_inner()?)
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn as_text(text: &str) -> Cow<'_, str> {
    let text = printable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}").into() } else { text }
}
