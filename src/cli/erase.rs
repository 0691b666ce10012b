//! `segmentd erase`: opts listeners out for good.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::options::open_text;
use super::output::{Output, counted, exit};
use super::report;
use crate::formats::cells::{bare, header_name, lines};
use crate::formats::exported::unquoted;
use crate::formats::text::Chunk;
use crate::grpc::MAX_ERASE_IDS;
use crate::grpc::client::{Client, Target};
use crate::grpc::proto::EraseReceipt;
use crate::model::{Cause, Finding, Id, IdError, IdType, Kind, Tally};

const REFUSALS: [&str; 3] = ["FAILED_PRECONDITION", "PERMISSION_DENIED", "UNAUTHENTICATED"];
const SEVERAL: &str = "the line has more than one cell";
const REMEDY: &str = "write one id on each line, as TYPE:VALUE";
const CHECK: &str = "check the type and the value, and erase again";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("listeners").required(true).multiple(true))]
pub struct Args {
    /// Each as TYPE:VALUE
    #[arg(value_name = "ID", group = "listeners")]
    ids: Vec<String>,
    /// A file with one id on each line, gzipped or not; - is standard input
    #[arg(long, value_name = "FILE", group = "listeners")]
    file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Default, Serialize)]
struct Outcome {
    erased: u64,
    /// How many of those some feed had. A server of release 0.1.0 does not say.
    found: Option<u64>,
    /// How many of those may have missed their listener.
    doubtful: u64,
    version: u64,
    unreadable: u64,
    findings: Vec<Finding>,
    receipt: Option<EraseReceipt>,
}

struct Eraser {
    client: Client,
    /// Each id with its line.
    batch: Vec<(String, u64)>,
    tally: Tally,
    outcome: Outcome,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut eraser =
        Eraser { client: args.target.connect()?, batch: vec![], tally: Tally::default(), outcome: Outcome::default() };
    args.ids.iter().zip(1..).try_for_each(|(id, number)| eraser.take(id.as_bytes(), number))?;
    let read = args.file.iter().try_for_each(|path| eraser.read(path).with_context(|| path.display().to_string()));
    let sent = eraser.send();
    read.and(sent).map_err(|error| match eraser.outcome.erased {
        // Running it again would only be refused again.
        0 if REFUSALS.iter().any(|code| error.to_string().starts_with(code)) => error,
        erased => error.context(format!("stopped after erasing {}; it is safe to run again", counted(erased, "id"))),
    })?;
    let outcome =
        Outcome { unreadable: eraser.tally.count(Kind::Bad), findings: eraser.tally.findings, ..eraser.outcome };
    args.output.print(&outcome, |outcome| {
        let mut lines = vec![format!("Erased {}.", counted(outcome.erased - outcome.doubtful, "id"))];
        lines.extend(outcome.found.map(|found| format!("Found in some feed: {}.", counted(found, "id"))));
        lines.extend(outcome.receipt.iter().flat_map(receipt));
        lines.extend(outcome.findings.iter().map(report::finding));
        lines.extend((outcome.unreadable > 0).then(|| format!("The bad ones are NOT erased: {REMEDY}.")));
        let doubtful = counted(outcome.doubtful, "doubtful id");
        lines.extend(
            (outcome.doubtful > 0)
                .then(|| format!("Recorded {doubtful}, which may have MISSED the listener: {CHECK}.")),
        );
        lines
    })?;
    Ok(exit(outcome.unreadable > 0 || outcome.doubtful > 0 || (outcome.erased == 0 && !outcome.findings.is_empty())))
}

fn receipt(EraseReceipt { time, caller, found, gone_by, ip_addresses }: &EraseReceipt) -> Vec<String> {
    let mut lines = Vec::from_iter(found.iter().map(|(feed, count)| format!("  {feed}: {}", counted(*count, "id"))));
    let by = if caller.is_empty() { String::new() } else { format!(", for the client {caller}") };
    lines.push(format!("Recorded at {time}{by}. Their entries leave the disk by the end of {gone_by}, UTC."));
    if *ip_addresses > 0 {
        lines.push(
            "An erased IP address silences everyone behind it: every request that has it gets no segments.".into(),
        );
    }
    lines
}

impl Eraser {
    fn read(&mut self, path: &Path) -> Result<()> {
        let (mut text, mut chunk, mut number) = (open_text(path)?, Chunk::default(), 0);
        while text.next_chunk(&mut chunk)? {
            for line in lines(chunk.text()) {
                number += 1;
                self.take(line, number)?;
            }
        }
        Ok(())
    }

    fn take(&mut self, line: &[u8], number: u64) -> Result<()> {
        let text = String::from_utf8_lossy(line);
        let id = unquoted(bare(&text).trim_end_matches([',', ';']));
        // The quotes may be around the value alone.
        let id = &id.split_once(':').map_or(id.into(), |(id_type, value)| match bare(id_type) {
            id_type
                if IdType::parse(id_type.as_bytes())
                    .is_some_and(|id_type| id_type.is_mobile() || id_type == IdType::Ip) =>
            {
                format!("{id_type}:{}", unquoted(value))
            }
            id_type => format!("{id_type}:{}", bare(value)),
        });
        if id.is_empty() || (!id.contains(':') && matches!(&*header_name(id), "id" | "ids" | "listenerid")) {
            return Ok(());
        }
        // An opaque id with a second cell after it would read as another id, and its listener would not be erased.
        let checked = if id.contains(['\t', ',', ';']) { Err((Kind::Bad, SEVERAL)) } else { Ok(()) };
        let parsed = if str::from_utf8(line).is_ok() { Id::parse(id.as_bytes()) } else { Err(IdError::NotText) };
        let kind = |error| if error == IdError::Placeholder { Kind::Skipped } else { Kind::Bad };
        match checked.and(parsed.map_err(|error| (kind(error), error.cause()))) {
            Ok(_) => self.batch.push((id.to_owned(), number)),
            Err((kind, cause)) => self.tally.note(Cause::new(kind, cause, REMEDY), number, b""),
        }
        if self.batch.len() == MAX_ERASE_IDS { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> Result<()> {
        let (ids, lines): (Vec<_>, Vec<_>) = std::mem::take(&mut self.batch).into_iter().unzip();
        let (answer, outcome) = (self.client.erase(ids)?, &mut self.outcome);
        outcome.erased += answer.erased;
        outcome.found = answer.found.map(|found| found + outcome.found.unwrap_or(0));
        outcome.doubtful += answer.doubtful.len() as u64;
        outcome.version = answer.version;
        if let Some(mut receipt) = answer.receipt {
            let earlier = outcome.receipt.take().unwrap_or_default();
            receipt.ip_addresses += earlier.ip_addresses;
            earlier.found.into_iter().for_each(|(feed, count)| *receipt.found.entry(feed).or_default() += count);
            outcome.receipt = Some(receipt);
        }
        for doubt in answer.doubtful {
            self.tally.note_words(Kind::Warning, &doubt.cause, CHECK, lines[doubt.index as usize], b"");
        }
        Ok(())
    }
}
