//! What a check found. Its JSON is read by partners' scripts, so fields are added and never renamed.

use serde::Serialize;

use crate::formats::groundtruth::breaks_spec;
use crate::ingest::FileColumns;
use crate::model::{Delivery, DeliveryState, Finding, Kind, SAMPLES};

#[derive(Debug, Default, Serialize)]
pub struct Review {
    /// No delivery fails, and nothing kept one from being read.
    pub passed: bool,
    pub deliveries: Vec<Checked>,
    pub notes: Vec<String>,
    pub errors: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Checked {
    pub path: String,
    pub feed: String,
    /// What loading it into an empty store would make of it.
    pub state: DeliveryState,
    pub reason: String,
    /// It would be refused, is incomplete, or has a bad row.
    pub fails: bool,
    /// It would be applied, with nothing lost or tolerated.
    pub on_spec: bool,
    pub rows: u64,
    pub bad_rows: u64,
    /// Distinct ids. A taxonomy has none.
    pub listeners: Option<u64>,
    pub largest_segments: Vec<SegmentSize>,
    /// How a team's own files were understood.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileColumns>,
    pub findings: Vec<Remark>,
}

#[derive(Debug, Serialize)]
pub struct SegmentSize {
    pub id: String,
    pub listeners: u64,
}

#[derive(Debug, Serialize)]
pub struct Remark {
    pub effect: Effect,
    pub cause: String,
    pub remedy: String,
    /// Of rows, listeners or segment ids, as the cause says; 1 for what concerns the whole delivery.
    pub count: u64,
    pub samples: Vec<Sample>,
}

/// A line of the file, or with no `line`, a segment id or a part's name.
#[derive(Debug, Default, Serialize)]
pub struct Sample {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub part: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    LosesData,
    /// Off spec, and read all the same.
    Tolerated,
    /// On spec, and kept out by a rule.
    LeftOut,
}

impl Review {
    pub(super) fn conclude(&mut self) {
        for checked in &mut self.deliveries {
            checked.findings.sort_by_key(|remark| (remark.effect, std::cmp::Reverse(remark.count)));
            checked.fails |= checked.state.is_problem() || checked.bad_rows > 0;
            let is_flawless = !checked.has(Effect::LosesData) && !checked.has(Effect::Tolerated);
            checked.on_spec = checked.state == DeliveryState::Applied && is_flawless;
        }
        self.passed = self.errors.is_empty() && !self.deliveries.iter().any(|checked| checked.fails);
    }
}

impl Checked {
    pub fn has(&self, effect: Effect) -> bool {
        self.findings.iter().any(|remark| remark.effect == effect)
    }

    pub(super) fn of(delivery: Delivery) -> Checked {
        let Delivery { path, feed, state, reason, rows, bad_rows, findings, .. } = delivery;
        let findings = findings.into_iter().map(Remark::of).collect();
        Checked { path, feed, state, reason, rows, bad_rows, findings, ..Checked::default() }
    }

    /// Adds a finding, unless its count is 0. `named` are the things that it counts.
    pub(super) fn remark(&mut self, effect: Effect, count: u64, cause: &str, remedy: &str, named: &[&str]) {
        if count == 0 {
            return;
        }
        let samples = named.iter().take(SAMPLES).map(|&text| Sample { text: text.into(), ..Sample::default() });
        let remark = Remark { effect, cause: cause.into(), remedy: remedy.into(), count, samples: samples.collect() };
        self.findings.push(remark);
    }
}

impl Remark {
    fn of(finding: Finding) -> Remark {
        let Finding { kind, cause, remedy, count, places } = finding;
        let effect = match kind {
            Kind::Bad => Effect::LosesData,
            Kind::Dropped if breaks_spec(&cause) => Effect::LosesData,
            Kind::Dropped | Kind::Skipped => Effect::LeftOut,
            Kind::Warning => Effect::Tolerated,
        };
        // Rows that are left out get no samples. They need no mending, and may be those of people who opted out or were
        // somewhere sensitive.
        let shown = places.into_iter().filter(|_| effect != Effect::LeftOut);
        let samples =
            shown.map(|place| Sample { part: place.part, line: Some(place.line), text: place.text }).collect();
        Remark { effect, cause, remedy, count, samples }
    }
}
