//! `segmentd write`: changes one listener of an events feed, or adds a file of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use prost::Message;
use serde::Serialize;

use super::options::open_text;
use super::output::{Output, counted, exit};
use super::report;
use crate::answer::{MAX_CHANGES, MAX_TTL_S};
use crate::formats::change_rows::{Rows, parse_ttl};
use crate::formats::text::Chunk;
use crate::grpc::client::{Client, Target};
use crate::grpc::proto::{Change, IgnoredId};
use crate::model::{Finding, IdType, Kind, Tally};

/// A call is sent once its changes have this many bytes. With the longest row on top, it is still within the server's
/// limit.
const CALL_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("segments").multiple(true))]
pub struct Args {
    /// The feed, as events/NAME. It exists from its first write
    feed: String,
    /// The listener, as TYPE:VALUE
    #[arg(required_unless_present = "file", requires = "segments")]
    id: Option<String>,
    /// A segment to add. It may repeat, or be a list between commas
    #[arg(long, value_name = "SEGMENT", value_delimiter = ',', group = "segments")]
    add: Vec<String>,
    /// The same, to remove. Removals come last
    #[arg(long, value_name = "SEGMENT", value_delimiter = ',', group = "segments")]
    remove: Vec<String>,
    /// How long from now the added segments last, such as 90m or 30d [default: the feed's ttl_days]
    #[arg(long, value_name = "TIME", value_parser = parse_ttl)]
    ttl: Option<u32>,
    /// Add the rows of a file, gzipped or not: an id, its segments, and a ttl unless --ttl will do. - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["id", "segments"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Default, Serialize)]
struct Outcome {
    changes: u64,
    version: u64,
    /// How many of a file's good rows have each type of id.
    id_types: BTreeMap<IdType, u64>,
    /// The least and the greatest ttl that any of those rows gives.
    ttl_s: Option<(u32, u32)>,
    /// How many of a file's rows could not be read.
    bad_rows: u64,
    findings: Vec<Finding>,
}

struct Writer<'a> {
    client: Client,
    feed: &'a str,
    ttl_s: u32,
    outcome: Outcome,
}

pub fn run(Args { feed, id, add, remove, ttl, file, output, target }: Args) -> Result<ExitCode> {
    let mut writer =
        Writer { client: target.connect()?, feed: &feed, ttl_s: ttl.unwrap_or(0), outcome: Outcome::default() };
    if let Some(path) = &file {
        let sent = writer.send_file(path).with_context(|| path.display().to_string());
        sent.with_context(|| {
            format!("stopped after {}; it is safe to run again", counted(writer.outcome.changes, "change"))
        })?;
    } else {
        let [add, remove] = [add, remove].map(|ids| ids.iter().map(|id| id.trim().to_owned()).collect());
        let change = Change { id: id.unwrap_or_default(), add, remove, ttl_s: writer.ttl_s };
        if let Some(ignored) = writer.send(vec![change])?.first() {
            bail!("the listener is NOT written: {}", ignored.cause);
        }
    }
    output.print(&writer.outcome, |outcome| outcome.text(&feed))?;
    Ok(exit(writer.outcome.bad_rows > 0))
}

impl Outcome {
    fn text(&self, feed: &str) -> Vec<String> {
        let Outcome { changes, version, id_types, ttl_s, bad_rows, findings } = self;
        let at_version = if *changes > 0 { format!(", at version {version}") } else { String::new() };
        let mut lines = vec![format!("Wrote {} to {feed}{at_version}.", counted(*changes, "change"))];
        if !id_types.is_empty() {
            let types = id_types.iter().map(|(id_type, rows)| format!("{} of {id_type}", counted(*rows, "row")));
            let ttls = match ttl_s {
                Some((least, most)) => format!("Their ttls run from {least} to {most} seconds"),
                None => "None gives a ttl".into(),
            };
            lines.push(format!("Read {}. {ttls}.", Vec::from_iter(types).join(", ")));
        }
        lines.extend(findings.iter().map(report::finding));
        if *bad_rows > 0 {
            lines.push("The bad rows are NOT written.".into());
        }
        lines
    }
}

impl Writer<'_> {
    /// Sends a file's rows. One call follows another, so a later row for a membership wins.
    fn send_file(&mut self, path: &Path) -> Result<()> {
        let mut text = open_text(path)?;
        let mut chunk = Chunk::default();
        let mut rows = Rows::new(MAX_TTL_S, self.ttl_s > 0);
        let (mut changes, mut bytes) = (vec![], 0);
        while text.next_chunk(&mut chunk)? {
            for row in rows.read(chunk.text())? {
                *self.outcome.id_types.entry(row.id_type).or_default() += 1;
                if let Some(ttl_s) = row.ttl_s {
                    let (least, most) = self.outcome.ttl_s.unwrap_or((ttl_s, ttl_s));
                    self.outcome.ttl_s = Some((least.min(ttl_s), most.max(ttl_s)));
                }
                let change =
                    Change { id: row.id, add: row.segments, remove: vec![], ttl_s: row.ttl_s.unwrap_or(self.ttl_s) };
                bytes += change.encoded_len();
                changes.push((row.line, change));
                if changes.len() == MAX_CHANGES || bytes >= CALL_BYTES {
                    self.send_rows(std::mem::take(&mut changes), &mut rows.tally)?;
                    bytes = 0;
                }
            }
        }
        if !changes.is_empty() {
            self.send_rows(changes, &mut rows.tally)?;
        }
        self.outcome.bad_rows = rows.tally.count(Kind::Bad);
        self.outcome.findings = rows.tally.findings;
        Ok(())
    }

    /// Sends changes, each with its line, and notes in `tally` those that the server left out. Its settings may make it
    /// refuse an id that looked good here.
    fn send_rows(&mut self, rows: Vec<(u64, Change)>, tally: &mut Tally) -> Result<()> {
        let (lines, changes): (Vec<_>, _) = rows.into_iter().unzip();
        for IgnoredId { index, cause } in self.send(changes)? {
            let line = lines.get(index as usize).copied().unwrap_or_default();
            tally.note_words(Kind::Bad, &cause, "compare it with the feed's id_types setting", line, b"");
        }
        Ok(())
    }

    /// It returns the changes that the server left out.
    fn send(&mut self, changes: Vec<Change>) -> Result<Vec<IgnoredId>> {
        let count = changes.len();
        let answer = self.client.write(self.feed, changes)?;
        self.outcome.changes += count.saturating_sub(answer.ignored.len()) as u64;
        self.outcome.version = answer.version;
        Ok(answer.ignored)
    }
}
