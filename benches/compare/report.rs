//! Collects each round's figures, and sets their medians against the targets.

use std::collections::BTreeMap;

use anyhow::Result;
use comfy_table::Table;
use comfy_table::presets::ASCII_MARKDOWN;
use serde::Serialize;
use serde_json::{Value, json};

pub const MIB: f64 = (1 << 20) as f64;

/// Who a figure is of, when it is not of Valkey.
pub const SEGMENTD: &str = "segmentd";

pub const MEMORY: &str = "Resident memory, bytes a listener";
pub const LOAD: &str = "Load, s";
pub const LOAD_ANONYMOUS: &str = "Load, peak anonymous MiB";
pub const BATCH: &str = "BatchLookup of 100, ids a CPU second";
pub const NUMBERED: &str = "BatchLookup, numbered, ids a CPU second";
pub const NUMBERED_WALL: &str = "BatchLookup, numbered, 2 connections, ids a wall-clock second";
pub const STREAM_APART: &str = "StreamLookup, 50 connections, ids a CPU second";
pub const STREAM: &str = "StreamLookup, ids a CPU second";
pub const LOOKUP: &str = "Lookup, 50 in flight, calls a CPU second";
pub const LOOKUP_PIPELINED: &str = "Lookup, both on one connection, calls a CPU second";
pub const LOOKUP_APART: &str = "Lookup, 50 connections, calls a CPU second";
pub const LOOKUP_OPEN: &str = "Lookup with no token, calls a CPU second";
pub const LOOKUP_TOKEN: &str = "Lookup with a token, calls a CPU second";
pub const IS_MEMBER: &str = "IsMember, 50 in flight, calls a CPU second";
pub const P99: &str = "Lookup at 10,000 a second, p99 µs";
pub const P99_LOADING: &str = "The same during a full load, p99 µs";
pub const RESTART: &str = "Restart to serving, s";
pub const REPLICA: &str = "A new replica to serving, s";
pub const INCREMENTAL: &str = "A 1% incremental file, s";
pub const SCALE_LOAD: &str = "10x the listeners: load, s";
pub const SCALE_ANONYMOUS: &str = "10x the listeners: peak anonymous MiB";
pub const SCALE_MEMORY: &str = "10x the listeners: resident bytes a listener";
pub const SCALE_BATCH: &str = "10x the listeners: BatchLookup, ids a CPU second";

const ROWS: [(&str, Ratio, Target); 22] = [
    (MEMORY, Ratio::TimesLess, Target::AtLeast(3.5)),
    (LOAD, Ratio::TimesLess, Target::AtLeast(6.0)),
    (LOAD_ANONYMOUS, Ratio::None, Target::None),
    (BATCH, Ratio::TimesMore, Target::AtLeast(2.2)),
    (NUMBERED, Ratio::TimesMore, Target::AtLeast(3.0)),
    (NUMBERED_WALL, Ratio::TimesMore, Target::AtLeast(2.0)),
    (STREAM, Ratio::TimesMore, Target::AtLeast(2.5)),
    (STREAM_APART, Ratio::TimesMore, Target::AtLeast(1.0)),
    (LOOKUP, Ratio::TimesMore, Target::AtLeast(2.2)),
    (LOOKUP_PIPELINED, Ratio::TimesMore, Target::None),
    (IS_MEMBER, Ratio::TimesMore, Target::AtLeast(1.0)),
    (LOOKUP_APART, Ratio::TimesMore, Target::AtLeast(0.8)),
    (LOOKUP_TOKEN, Ratio::OfOwn(LOOKUP_OPEN, "with none"), Target::AtLeast(0.95)),
    (P99, Ratio::TimesLess, Target::FigureUnder(1_000.0)),
    (P99_LOADING, Ratio::OfOwn(P99, "idle"), Target::AtMost(2.0)),
    (RESTART, Ratio::TimesLess, Target::AtLeast(100.0)),
    (REPLICA, Ratio::OfOwn(LOAD, "the load"), Target::AtMost(0.5)),
    (INCREMENTAL, Ratio::OfOwn(LOAD, "the load"), Target::AtMost(0.1)),
    (SCALE_LOAD, Ratio::OfOwn(LOAD, "the load"), Target::AtMost(12.0)),
    (SCALE_ANONYMOUS, Ratio::None, Target::FigureUnder(1_536.0)),
    (SCALE_MEMORY, Ratio::OfOwn(MEMORY, "the memory"), Target::None),
    (SCALE_BATCH, Ratio::OfOwn(BATCH, "the rate"), Target::AtLeast(0.7)),
];

/// Each round's figure, by what was measured and of whom.
#[derive(Default, Serialize)]
pub struct Samples(BTreeMap<String, BTreeMap<String, Vec<f64>>>);

/// Figures of segmentd alone, with the order in which they are shown.
#[derive(Default)]
pub struct Figures {
    samples: Samples,
    measures: Vec<String>,
}

impl Samples {
    pub fn add(&mut self, measure: &str, who: &str, figure: f64) {
        eprintln!("{measure}: {who}: {}", rounded(figure));
        self.0.entry(measure.into()).or_default().entry(who.into()).or_default().push(figure);
    }

    pub fn median(&self, measure: &str, who: &str) -> Option<f64> {
        let mut figures = self.0.get(measure)?.get(who)?.clone();
        figures.sort_by(f64::total_cmp);
        Some(figures[figures.len() / 2].midpoint(figures[(figures.len() - 1) / 2]))
    }

    /// The comparison as a table, and as rows of JSON.
    pub fn comparison(&self) -> (String, Vec<Value>) {
        let mut table = table(&["", "segmentd", "Valkey's best", "with", "Ratio", "Target", ""]);
        let mut rows = Vec::new();
        for (measure, ratio, target) in ROWS {
            let Some(ours) = self.median(measure, SEGMENTD) else { continue };
            let rivals = self.0[measure].keys().filter(|who| *who != SEGMENTD);
            let rivals = rivals.filter_map(|who| Some((self.median(measure, who)?, who)));
            let sign = if matches!(ratio, Ratio::TimesMore) { -1.0 } else { 1.0 };
            let best = rivals.min_by(|a, b| (sign * a.0).total_cmp(&(sign * b.0)));
            let (times, of) = match ratio {
                Ratio::None => (None, String::new()),
                Ratio::TimesMore => (best.map(|(theirs, _)| ours / theirs), String::new()),
                Ratio::TimesLess => (best.map(|(theirs, _)| theirs / ours), String::new()),
                Ratio::OfOwn(other, name) => {
                    (self.median(other, SEGMENTD).map(|other| ours / other), format!(" {name}"))
                }
            };
            let (target, met) = match target {
                Target::None => (String::new(), None),
                Target::AtLeast(least) => (format!("at least {least}x"), times.map(|times| times >= least)),
                Target::AtMost(most) => (format!("at most {most}x"), times.map(|times| times <= most)),
                Target::FigureUnder(most) => (format!("under {most}"), Some(ours < most)),
            };
            rows.push(json!({
                "measure": measure, "segmentd": ours, "valkey": best.map(|best| best.0),
                "valkey_with": best.map(|best| best.1), "ratio": times, "target": target, "met": met,
            }));
            table.add_row([
                measure.into(),
                rounded(ours),
                best.map(|best| rounded(best.0)).unwrap_or_default(),
                best.map(|best| best.1.clone()).unwrap_or_default(),
                times.map(|times| format!("{}x{of}", rounded(times))).unwrap_or_default(),
                target,
                met.map_or("", |met| if met { "met" } else { "MISSED" }).into(),
            ]);
        }
        (table.to_string(), rows)
    }
}

impl Figures {
    pub fn add(&mut self, measure: &str, figure: f64) {
        if self.samples.median(measure, SEGMENTD).is_none() {
            self.measures.push(measure.into());
        }
        self.samples.add(measure, SEGMENTD, figure);
    }

    /// The medians as a table, and every round's figures as JSON.
    pub fn report(self) -> Result<(String, Value)> {
        let mut table = table(&["", SEGMENTD]);
        for measure in &self.measures {
            table.add_row([measure.clone(), self.samples.median(measure, SEGMENTD).map(rounded).unwrap_or_default()]);
        }
        Ok((table.to_string(), serde_json::to_value(self.samples)?))
    }
}

/// The least of the figures that this many in a hundred do not exceed. There must be at least one.
pub fn percentile(figures: &[f64], percent: usize) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

/// A Markdown table.
pub fn table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(header);
    table
}

/// Writes three significant digits.
pub fn rounded(figure: f64) -> String {
    match figure {
        1e6.. => format!("{} M", rounded(figure / 1e6)),
        1e4.. => format!("{} k", rounded(figure / 1e3)),
        _ => format!("{figure:.*}", (2.0 - figure.log10().floor()).clamp(0.0, 4.0) as usize),
    }
}

#[derive(Clone, Copy)]
enum Ratio {
    None,
    /// Ours over Valkey's.
    TimesMore,
    /// Valkey's over ours.
    TimesLess,
    /// Ours over another figure of ours, with a word for that one.
    OfOwn(&'static str, &'static str),
}

enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
    /// A bound on our figure, and not on the ratio.
    FigureUnder(f64),
}
