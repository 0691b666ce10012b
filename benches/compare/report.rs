//! Sets the medians of the rounds against the peers' and against the targets.

use anyhow::Result;
use comfy_table::Table;
use comfy_table::presets::ASCII_MARKDOWN;
use serde_json::{Value, json};

use crate::samples::{Samples, median, percentile, rounded};

pub const MIB: f64 = (1 << 20) as f64;

/// Who a figure is of. A name begins with one of these, or else it is a way to use Valkey.
pub const SEGMENTD: &str = "segmentd";
pub const EARLIER: &str = "earlier";
pub const MEMCACHED: &str = "memcached";
pub const IDLE: &str = "idle tonic";
/// Those that have a column if they were measured.
const FURTHER_PEERS: [&str; 3] = [EARLIER, MEMCACHED, IDLE];

const P99_LIMIT_US: f64 = 1_000.0;

pub const MEMORY: &str = "Resident memory, bytes a listener";
pub const LOAD: &str = "Load, s";
pub const NEXT_DAY: &str = "The next day's full load, s";
pub const LIVERAMP: &str = "LiveRamp over 35 days, resident bytes a listener";
pub const ONE_FEED: &str = "BatchLookup in 1 feed, CPU ns an id";
pub const HUNDRED_FEEDS: &str = "BatchLookup in 1 of 100 feeds, CPU ns an id";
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
pub const MATCH_P99: &str = "Match at 10,000 a second, p99 µs";
pub const POPULAR_MATCH_P99: &str = "Match, popular terms, at 10,000 a second, p99 µs";
pub const BID_P99: &str = "A bid at 10,000 a second, p99 µs";
pub const JSON_SHARE: &str = "JSON Lookup, as a share of gRPC's calls";
pub const BID_SHARE: &str = "Bids, as a share of Match's calls";
pub const GPP_COST: &str = "A GPP string adds to a streamed lookup, CPU ns";
pub const TC_COST: &str = "A TC string of 900 vendors adds, CPU ns";
pub const EXACT_REACH: &str = "Exact reach, entries a second";

const ROWS: &[(&str, Ratio, Target)] = &[
    (MEMORY, Ratio::TimesLess, Target::AtLeast(3.5)),
    (LIVERAMP, Ratio::TimesLess, Target::FigureUnder(70.0)),
    (LOAD, Ratio::TimesLess, Target::AtLeast(6.0)),
    (NEXT_DAY, Ratio::TimesLess, Target::AtLeast(6.0)),
    (LOAD_ANONYMOUS, Ratio::None, Target::None),
    (BATCH, Ratio::TimesMore, Target::AtLeast(2.2)),
    (NUMBERED, Ratio::TimesMore, Target::AtLeast(3.0)),
    (NUMBERED_WALL, Ratio::TimesMore, Target::AtLeast(2.0)),
    (HUNDRED_FEEDS, Ratio::OfOwn(ONE_FEED, "one feed"), Target::AtMost(5.0)),
    (STREAM, Ratio::TimesMore, Target::AtLeast(2.5)),
    (STREAM_APART, Ratio::TimesMore, Target::AtLeast(1.0)),
    (LOOKUP, Ratio::TimesMore, Target::AtLeast(2.2)),
    (LOOKUP, Ratio::OverIdle, Target::AtLeast(1.5)),
    (LOOKUP_PIPELINED, Ratio::TimesMore, Target::None),
    (IS_MEMBER, Ratio::TimesMore, Target::AtLeast(1.0)),
    (LOOKUP_APART, Ratio::TimesMore, Target::AtLeast(0.8)),
    (LOOKUP_TOKEN, Ratio::OfOwn(LOOKUP_OPEN, "with none"), Target::AtLeast(0.95)),
    (P99, Ratio::TimesLess, Target::FigureUnder(P99_LIMIT_US)),
    (P99_LOADING, Ratio::OfOwn(P99, "with no load"), Target::AtMost(2.0)),
    (RESTART, Ratio::TimesLess, Target::AtLeast(100.0)),
    (REPLICA, Ratio::OfOwn(LOAD, "the load"), Target::AtMost(0.5)),
    (INCREMENTAL, Ratio::OfOwn(LOAD, "the load"), Target::AtMost(0.1)),
    (SCALE_LOAD, Ratio::OfOwn(LOAD, "the load"), Target::AtMost(12.0)),
    (SCALE_ANONYMOUS, Ratio::None, Target::FigureUnder(1_536.0)),
    (SCALE_MEMORY, Ratio::OfOwn(MEMORY, "the memory"), Target::None),
    (SCALE_BATCH, Ratio::OfOwn(BATCH, "the rate"), Target::AtLeast(0.7)),
];

/// The targets among [`Figures`].
const OWN_TARGETS: [(&str, Target); 8] = [
    (BID_P99, Target::FigureUnder(P99_LIMIT_US)),
    (JSON_SHARE, Target::FigureAtLeast(0.5)),
    (BID_SHARE, Target::FigureAtLeast(0.4)),
    (GPP_COST, Target::FigureUnder(1_000.0)),
    (TC_COST, Target::FigureUnder(1_000.0)),
    (MATCH_P99, Target::FigureUnder(P99_LIMIT_US)),
    (POPULAR_MATCH_P99, Target::FigureUnder(P99_LIMIT_US)),
    (EXACT_REACH, Target::FigureAtLeast(40e6)),
];

/// Figures of segmentd alone, with the order in which they are shown.
#[derive(Default)]
pub struct Figures {
    samples: Samples,
    measures: Vec<String>,
}

/// The measure for how late the client began its requests, which is a part of this measure of latency.
pub fn client_lag(p99: &str) -> String {
    p99.replace("p99", "the client's own lag, p99")
}

/// The comparison as tables, and as rows of JSON.
pub fn comparison(samples: &Samples) -> (String, Vec<Value>) {
    let measured = |peer: &&str| ROWS.iter().any(|row| samples.of(row.0).any(|(who, _)| who.starts_with(peer)));
    let peers: Vec<_> = FURTHER_PEERS.into_iter().filter(measured).collect();
    let mut table = table(&[&["", SEGMENTD, "Valkey's best", "with", "Ratio", "Target", ""], &peers[..]].concat());
    let mut rows = Vec::new();
    for &(measure, ratio, target) in ROWS {
        let Some(ours) = samples.median(measure, SEGMENTD) else { continue };
        let valkey = ratio.best(samples, measure, is_valkey);
        let (times, of) = match ratio {
            Ratio::None => (None, String::new()),
            Ratio::TimesMore => (valkey.map(|(theirs, _)| ours / theirs), String::new()),
            Ratio::TimesLess => (valkey.map(|(theirs, _)| theirs / ours), String::new()),
            Ratio::OfOwn(other, name) => {
                (samples.median(other, SEGMENTD).map(|other| ours / other), format!(" {name}"))
            }
            Ratio::OverIdle => match samples.median(measure, IDLE) {
                Some(idle) => (Some(ours / idle), format!(" {IDLE}")),
                None => continue,
            },
        };
        let (target, met) = target.judge(ours, times);
        let mut row = json!({
            "measure": measure, "segmentd": ours, "valkey": valkey.map(|best| best.0),
            "valkey_with": valkey.map(|best| best.1), "ratio": times, "target": target, "met": met,
        });
        let mut cells = vec![
            measure.into(),
            rounded(ours),
            valkey.map(|best| rounded(best.0)).unwrap_or_default(),
            valkey.map(|best| best.1.into()).unwrap_or_default(),
            times.map(|times| format!("{}x{of}", rounded(times))).unwrap_or_default(),
            target,
            verdict(met),
        ];
        for &peer in &peers {
            let theirs = ratio.best(samples, measure, |who| who.starts_with(peer)).map(|best| best.0);
            row[peer] = json!(theirs);
            cells.push(theirs.map(rounded).unwrap_or_default());
        }
        rows.push(row);
        table.add_row(cells);
    }
    ([Some(table.to_string()), latency_rounds(samples)].into_iter().flatten().collect::<Vec<_>>().join("\n\n"), rows)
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
        let target = |measure: &String| OWN_TARGETS.iter().find(|row| row.0 == measure).map(|row| row.1);
        let columns = if self.measures.iter().any(|measure| target(measure).is_some()) { 4 } else { 2 };
        let mut table = table(&["", SEGMENTD, "Target", ""][..columns]);
        for measure in &self.measures {
            let Some(ours) = self.samples.median(measure, SEGMENTD) else { continue };
            let (target, met) = target(measure).unwrap_or(Target::None).judge(ours, None);
            table.add_row(&[measure.clone(), rounded(ours), target, verdict(met)][..columns]);
        }
        Ok((table.to_string(), serde_json::to_value(self.samples)?))
    }
}

/// A Markdown table.
pub fn table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(header);
    table
}

/// How the rounds of latency were spread for each server. If all have bad rounds, those are the machine's.
fn latency_rounds(samples: &Samples) -> Option<String> {
    let mut table = table(&["", "", "Rounds", "Median", "Worst", "Rounds over 1 ms", "The client's own lag, median"]);
    for measure in [P99, P99_LOADING] {
        for (who, rounds) in samples.of(measure) {
            table.add_row([
                measure.into(),
                if is_valkey(who) { format!("Valkey, {who}") } else { who.into() },
                rounds.len().to_string(),
                rounded(median(rounds)),
                rounded(percentile(rounds, 100)),
                rounds.iter().filter(|&&p99| p99 > P99_LIMIT_US).count().to_string(),
                samples.median(&client_lag(measure), who).map(rounded).unwrap_or_default(),
            ]);
        }
    }
    (!table.is_empty()).then(|| table.to_string())
}

fn is_valkey(who: &str) -> bool {
    who != SEGMENTD && !FURTHER_PEERS.iter().any(|peer| who.starts_with(peer))
}

fn verdict(met: Option<bool>) -> String {
    met.map_or("", |met| if met { "met" } else { "MISSED" }).into()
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
    /// Ours over the idle server's. The row shows no other peer, and is left out if that one was not measured.
    OverIdle,
}

impl Ratio {
    /// The best median among some of those who were measured, and whose it is.
    fn best<'a>(self, samples: &'a Samples, measure: &'a str, among: impl Fn(&str) -> bool) -> Option<(f64, &'a str)> {
        let sign = if matches!(self, Ratio::TimesMore) { -1.0 } else { 1.0 };
        let shown = |who: &str| among(who) && (who == IDLE || !matches!(self, Ratio::OverIdle));
        let medians = samples.of(measure).filter(|(who, _)| shown(who)).map(|(who, rounds)| (median(rounds), who));
        medians.min_by(|a, b| (sign * a.0).total_cmp(&(sign * b.0)))
    }
}

#[derive(Clone, Copy)]
enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
    /// These two are bounds on our figure, and not on the ratio.
    FigureUnder(f64),
    FigureAtLeast(f64),
}

impl Target {
    /// The target in words, and whether it is met, if that can be told.
    fn judge(self, ours: f64, times: Option<f64>) -> (String, Option<bool>) {
        match self {
            Target::None => (String::new(), None),
            Target::AtLeast(least) => (format!("at least {least}x"), times.map(|times| times >= least)),
            Target::AtMost(most) => (format!("at most {most}x"), times.map(|times| times <= most)),
            Target::FigureUnder(most) => (format!("under {most}"), Some(ours < most)),
            Target::FigureAtLeast(least) => (format!("at least {}", rounded(least)), Some(ours >= least)),
        }
    }
}
