//! `segmentd erase`: opts listeners out.

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::id_list::{IdList, REMEDY, stopped};
use super::options::Reason;
use super::output::{Output, counted, exit};
use super::report;
use crate::grpc::MAX_ERASE_IDS;
use crate::grpc::client::Target;
use crate::grpc::proto::{EraseReceipt, EraseResponse};
use crate::model::{Finding, Kind, Tally};

const CHECK: &str = "check the type and the value, and erase again";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ids: IdList,
    #[command(flatten)]
    why: Reason,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Default, Serialize)]
struct Outcome {
    erased: u64,
    /// How many of the erased ids some feed had. A server of release 0.1.0 does not say.
    found: Option<u64>,
    /// How many of the erased ids may have missed their listener.
    doubtful: u64,
    version: u64,
    unreadable: u64,
    findings: Vec<Finding>,
    receipt: Option<EraseReceipt>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let client = args.target.connect()?.because(&args.why.reason);
    let (mut outcome, mut tally) = (Outcome::default(), Tally::default());
    let sent = args.ids.send(MAX_ERASE_IDS, &mut tally, |ids, lines, tally| {
        let answer = client.erase(ids)?;
        for doubt in &answer.doubtful {
            tally.note_words(Kind::Warning, &doubt.cause, CHECK, lines[doubt.index as usize], b"");
        }
        outcome.add(answer);
        Ok(())
    });
    sent.map_err(|error| stopped(error, "erasing", outcome.erased))?;
    let outcome = Outcome { unreadable: tally.count(Kind::Bad), findings: tally.findings, ..outcome };
    args.output.print(&outcome, |outcome| {
        let mut lines = vec![format!("Erased {}.", counted(outcome.erased - outcome.doubtful, "id"))];
        if let Some(found) = outcome.found {
            lines.push(format!("Found in some feed: {}.", counted(found, "id")));
        }
        if let Some(receipt) = &outcome.receipt {
            lines.extend(receipt_lines(receipt));
        }
        lines.extend(outcome.findings.iter().map(report::finding));
        if outcome.unreadable > 0 {
            lines.push(format!("The bad ones are NOT erased: {REMEDY}."));
        }
        if outcome.doubtful > 0 {
            let doubtful = counted(outcome.doubtful, "doubtful id");
            lines.push(format!("Recorded {doubtful}, which may have MISSED the listener: {CHECK}."));
        }
        lines
    })?;
    Ok(exit(outcome.unreadable > 0 || outcome.doubtful > 0 || (outcome.erased == 0 && !outcome.findings.is_empty())))
}

fn receipt_lines(EraseReceipt { time, caller, found, gone_by, ip_addresses }: &EraseReceipt) -> Vec<String> {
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

impl Outcome {
    fn add(&mut self, answer: EraseResponse) {
        self.erased += answer.erased;
        self.found = answer.found.map(|found| found + self.found.unwrap_or(0));
        self.doubtful += answer.doubtful.len() as u64;
        self.version = answer.version;
        if let Some(mut receipt) = answer.receipt {
            let earlier = self.receipt.take().unwrap_or_default();
            receipt.ip_addresses += earlier.ip_addresses;
            for (feed, count) in earlier.found {
                *receipt.found.entry(feed).or_default() += count;
            }
            self.receipt = Some(receipt);
        }
    }
}
