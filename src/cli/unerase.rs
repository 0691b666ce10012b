//! `segmentd unerase`: lifts opt-outs.

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::id_list::{IdList, REMEDY, stopped};
use super::output::{Output, counted, exit};
use super::report;
use crate::grpc::MAX_UNERASE_IDS;
use crate::grpc::client::Target;
use crate::model::{Finding, Kind, Tally};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ids: IdList,
    /// Why, for the audit
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reason: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(Default, Serialize)]
struct Outcome {
    unerased: u64,
    /// How many ids had no opt-out to lift.
    not_erased: u64,
    version: u64,
    unreadable: u64,
    findings: Vec<Finding>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let client = args.target.connect()?.because(&args.reason);
    let (mut outcome, mut tally) = (Outcome::default(), Tally::default());
    let sent = args.ids.send(MAX_UNERASE_IDS, &mut tally, |ids, lines, tally| {
        let answer = client.unerase(ids)?;
        outcome.unerased += answer.unerased;
        outcome.not_erased += answer.not_erased_ids.len() as u64;
        outcome.version = answer.version;
        for index in answer.not_erased_ids {
            let remedy = "if it should have been, check the type and the value";
            tally.note_words(Kind::Warning, "the id was not opted out", remedy, lines[index as usize], b"");
        }
        Ok(())
    });
    sent.map_err(|error| stopped(error, "unerasing", outcome.unerased))?;
    let outcome = Outcome { unreadable: tally.count(Kind::Bad), findings: tally.findings, ..outcome };
    args.output.print(&outcome, |outcome| {
        let mut lines = vec![format!("Unerased {}.", counted(outcome.unerased, "id"))];
        if outcome.unerased > 0 {
            lines.push("Segments that have left the disk return with later deliveries, or with a rebuild.".into());
        }
        lines.extend(outcome.findings.iter().map(report::finding));
        if outcome.unreadable > 0 {
            lines.push(format!("The bad ones are NOT unerased: {REMEDY}."));
        }
        lines
    })?;
    Ok(exit(outcome.unreadable > 0))
}
