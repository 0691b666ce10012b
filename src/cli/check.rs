//! `segmentd check`: whether a partner's files conform, in words that can be sent to the partner.

use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanCount;

use super::logging::PROGRESS;
use super::options::Configured;
use super::output::{Output, counted, error_line, exit};
use crate::check::{Checked, Effect, Remark, Review, check};
use crate::ingest::FileColumns;
use crate::model::DeliveryState;

/// `--json` has up to 20 lines for each cause, and 10 segments.
const LINES_SHOWN: usize = 3;
const SEGMENTS_SHOWN: usize = 5;
const LINE_CHARS: usize = 200;

#[derive(clap::Args)]
pub struct Args {
    /// An inbox or a folder of one, an S3 prefix, or a file known by its name
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<String>,
    /// Also exit with 1 for anything else that is off spec
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    configured: Configured,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut review = check(&args.paths, &args.configured.read()?, args.configured.clock().today(), &PROGRESS)?;
    review.passed &= !args.strict || review.deliveries.iter().all(|checked| checked.on_spec);
    args.output.print(&review, text)?;
    Ok(exit(!review.passed))
}

fn text(review: &Review) -> Vec<String> {
    let mut lines: Vec<_> = review.deliveries.iter().flat_map(delivery).collect();
    lines.extend(review.errors.iter().map(|error| error_line(error)));
    lines.extend(review.notes.iter().cloned());
    let count = |holds: fn(&&Checked) -> bool| review.deliveries.iter().filter(holds).count();
    let (all, on_spec, failing) = (review.deliveries.len(), count(|one| one.on_spec), count(|one| one.fails));
    let losing = count(|one| !one.fails && one.has(Effect::LosesData));
    let rest = all - on_spec - failing - losing;
    let counts = [(on_spec, "on spec"), (rest, "tolerated"), (losing, "losing data"), (failing, "failing")];
    let counts: Vec<_> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, how)| format!("{count} {how}")).collect();
    let summary = if all == 0 { "nothing was checked".into() } else { counts.join(", ") };
    lines.push(format!("{}: {summary}.", if review.passed { "Passed" } else { "Failed" }));
    lines
}

fn delivery(checked: &Checked) -> Vec<String> {
    let verdict = match checked.state {
        DeliveryState::Applied if checked.on_spec => "ON SPEC",
        DeliveryState::Applied if checked.has(Effect::LosesData) => "LOSES DATA",
        DeliveryState::Applied => "TOLERATED",
        state => state.name(),
    };
    let mut details = vec![];
    if !checked.reason.is_empty() {
        details.push(checked.reason.clone());
    }
    if checked.rows > 0 || checked.state == DeliveryState::Applied {
        let mut counts = counted(checked.rows, "row");
        if checked.bad_rows > 0 {
            counts += &format!(", {} bad", HumanCount(checked.bad_rows));
        }
        if let Some(listeners) = checked.listeners {
            counts += &format!(", {}", counted(listeners, "distinct listener"));
        }
        details.push(counts);
    }
    for FileColumns { file, alike, columns } in &checked.files {
        let others = if *alike > 0 { format!(", and {} like it", counted(*alike, "file")) } else { String::new() };
        details.push(format!("Columns of {file}{others}:"));
        details.extend(columns.iter().map(|used| format!("  {}: {}", used.column, used.read_as)));
    }
    let largest = checked.largest_segments.iter().take(SEGMENTS_SHOWN);
    let largest: Vec<_> =
        largest.map(|segment| format!("{} ({})", segment.id, HumanCount(segment.listeners))).collect();
    if !largest.is_empty() {
        details.push(format!("Largest segments: {}", largest.join(", ")));
    }
    for alike in checked.findings.chunk_by(|a, b| a.effect == b.effect) {
        details.push(String::from(match alike[0].effect {
            Effect::LosesData => "Loses data:",
            Effect::Tolerated => "Off spec, but tolerated:",
            Effect::LeftOut => "On spec, but left out by rule:",
        }));
        details.extend(alike.iter().flat_map(remark));
    }
    let details = details.into_iter().map(|detail| format!("  {detail}"));
    [format!("{verdict:<13}{}", checked.path)].into_iter().chain(details).chain([String::new()]).collect()
}

fn remark(remark: &Remark) -> Vec<String> {
    let mut lines = vec![format!("  {} × {}", HumanCount(remark.count), remark.cause)];
    let mut names = vec![];
    for (index, sample) in remark.samples.iter().enumerate() {
        let of = if sample.part.is_empty() { "" } else { " of " };
        let text: String = sample.text.chars().take(LINE_CHARS).collect();
        match sample.line {
            Some(line) if index < LINES_SHOWN => lines.push(format!("      line {line}{of}{}: {text}", sample.part)),
            Some(_) => {}
            None => names.push(text),
        }
    }
    let more = if remark.count > names.len() as u64 { ", …" } else { "" };
    if !names.is_empty() {
        lines.push(format!("      {}{more}", names.join(", ")));
    }
    if remark.effect != Effect::LeftOut {
        lines.push(format!("      To mend: {}.", remark.remedy.trim_end_matches('.')));
    }
    lines
}
