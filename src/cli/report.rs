//! The report of a scan or of an operator's command, as text.

use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanCount;

use super::output::{Output, counted, error_line, exit};
use crate::model::{Delivery, DeliveryState, Finding, Report};

/// How many of a day's segments have their visits listed. `--json` has them all.
const VISITS_SHOWN: usize = 10;

pub fn print(report: &Report, output: Output) -> Result<ExitCode> {
    output.print(report, |report| {
        let mut lines: Vec<_> = report.deliveries.iter().flat_map(delivery).collect();
        lines.extend(report.errors.iter().map(|error| error_line(error)));
        let count = |state| report.deliveries.iter().filter(|delivery| delivery.state == state).count();
        let counts = DeliveryState::ALL.into_iter().map(|state| (count(state), state.name().to_lowercase()));
        let counts: Vec<_> =
            counts.filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}")).collect();
        let summary = if counts.is_empty() { "Nothing new".into() } else { counts.join(", ") };
        lines.push(format!("{summary}. The store is at version {}.", report.version));
        lines
    })?;
    Ok(exit(report.has_problem()))
}

/// A delivery's state and path, and under them all that there is to say.
pub fn delivery(delivery: &Delivery) -> Vec<String> {
    let name = delivery.path.rsplit('/').next().unwrap_or_default();
    let (is_taxonomy, mut details) = (name.to_ascii_lowercase().contains("taxonomy"), vec![]);
    if delivery.rows > 0 || delivery.state == DeliveryState::Applied {
        let mut counts = counted(delivery.rows, "row");
        if delivery.bad_rows > 0 {
            counts += &format!(", {} bad", HumanCount(delivery.bad_rows));
        }
        if delivery.state == DeliveryState::Applied && !is_taxonomy {
            let added = counted(delivery.listeners_added, "listener");
            counts += &format!("; {added} added, {} changed", HumanCount(delivery.listeners_changed));
        }
        details.push(counts);
    }
    if !delivery.reason.is_empty() {
        details.push(delivery.reason.clone());
    }
    details.extend(delivery.findings.iter().map(finding));
    if delivery.unknown_segments > 0 {
        let more = if delivery.unknown_segments as usize > delivery.unknown_segment_ids.len() { ", …" } else { "" };
        let ids = counted(delivery.unknown_segments, "segment id");
        details.push(format!("{ids} missing from the taxonomy: {}{more}", delivery.unknown_segment_ids.join(", ")));
    }
    let mut visits: Vec<_> = delivery.visits.iter().collect();
    visits.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    details.extend(
        visits.iter().take(VISITS_SHOWN).map(|(segment, count)| format!("{} to {segment}", counted(**count, "visit"))),
    );
    if visits.len() > VISITS_SHOWN {
        details.push(format!("and visits to {}", counted((visits.len() - VISITS_SHOWN) as u64, "more segment")));
    }
    details.extend(delivery.notes.iter().cloned());
    let heading = format!("{:<13}{}", delivery.state.name(), delivery.path);
    [heading].into_iter().chain(details.into_iter().map(|detail| format!("{:13}{detail}", ""))).collect()
}

pub fn finding(finding: &Finding) -> String {
    // A part is named only at the first of its lines.
    let mut last_part = "";
    let mut places = vec![];
    for place in &finding.places {
        if place.part == last_part {
            places.push(place.line.to_string());
        } else {
            places.push(format!("{} of {}", place.line, place.part));
        }
        last_part = &place.part;
    }
    let more = if finding.count as usize > places.len() { ", …" } else { "" };
    let lines = match places.len() {
        0 => String::new(),
        count => format!(" (line{} {}{more})", if count == 1 { "" } else { "s" }, places.join(", ")),
    };
    format!("{} {}: {}{lines}", HumanCount(finding.count), finding.kind.name(), finding.cause)
}
