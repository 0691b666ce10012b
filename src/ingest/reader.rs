//! What reading any kind of delivery needs and gives, and what its share of bad rows means.

use std::collections::BTreeMap;
use std::io::Read;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use super::arrival::Arrival;
use crate::bucket::{Bucket, Object};
use crate::formats::groundtruth::Rules;
use crate::formats::listeners::NOT_TEXT;
use crate::formats::text::{Fetched, TextError};
use crate::model::{Kind, SegmentIds, Tally, TooManySegments, printable};
use crate::store::{Folder, OptOuts, Payload, StoreError};

/// A smaller delivery is read before a bar could be seen.
const BAR_FROM_BYTES: u64 = 1 << 20;

pub struct Reader<'a> {
    pub folder: &'a Folder,
    pub opt_outs: &'a OptOuts,
    /// New ids are added as they come. If the delivery is not applied, the caller takes them back.
    pub segment_ids: &'a Mutex<SegmentIds>,
    pub rules: Option<&'a Rules>,
    pub sort_bytes: u64,
    pub progress: &'a MultiProgress,
}

#[derive(Default)]
pub struct Contents {
    /// The hash of its text. It is empty if that could not be read to the end.
    pub hash: String,
    pub tally: Tally,
    pub payload: Payload,
    /// For GroundTruth: visits by segment id.
    pub visits: BTreeMap<String, u64>,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    #[default]
    Good,
    /// To be held, for this reason.
    Suspect(String),
    /// To be rejected, for this reason.
    Faulty(String),
}

pub(super) enum Stop {
    Retry(String),
    Faulty(String),
}

impl Reader<'_> {
    pub(super) fn bar(&self, arrival: &Arrival) -> ProgressBar {
        if arrival.bytes() < BAR_FROM_BYTES {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{bar:24} {bytes:>10} of {total_bytes:<10} {eta:>4}  {wide_msg}");
        let bar = ProgressBar::new(arrival.bytes()).with_style(style.expect("the template is valid"));
        self.progress
            .add(bar.with_message(printable(arrival.path()).into_owned()).with_finish(ProgressFinish::AndClear))
    }
}

pub(super) fn fetch((bucket, object): &(Bucket, Object), bar: &ProgressBar) -> Result<impl Read + Send + use<>, Stop> {
    let bytes = bucket.read(object).map_err(|error| TextError::Unreachable(error.to_string()))?;
    Ok(Fetched(bar.wrap_read(bytes)))
}

/// What a delivery's share of bad rows means.
pub(super) fn judge(tally: &Tally) -> Verdict {
    let (rows, bad) = (tally.rows, tally.count(Kind::Bad));
    let Some(commonest) = tally.commonest(Kind::Bad) else { return Verdict::Good };
    let place = commonest.places.first().map(|place| format!("{} line {}", place.part, place.line)).unwrap_or_default();
    let cause = format!("{}: {}; {}", place.trim_start(), commonest.cause, commonest.remedy);
    // Among many rows of random bytes a few read as good ones.
    let is_rubbish = commonest.cause == NOT_TEXT.cause && bad * 100 > rows * 99;
    if bad + tally.count(Kind::Skipped) == rows {
        Verdict::Faulty(format!("no row can be read; {cause}"))
    } else if is_rubbish {
        Verdict::Faulty(format!("{bad} of {rows} rows cannot be read; {cause}"))
    } else if bad * 2 > rows || (bad > 100 && bad * 10 > rows) {
        Verdict::Suspect(format!("{bad} of {rows} rows cannot be read; {cause}"))
    } else {
        Verdict::Good
    }
}

impl From<TextError> for Stop {
    fn from(error: TextError) -> Stop {
        match error {
            TextError::Unreachable(cause) => Stop::Retry(format!("it cannot be read from the inbox: {cause}")),
            TextError::Faulty(reason) => Stop::Faulty(reason),
        }
    }
}

impl From<StoreError> for Stop {
    fn from(error: StoreError) -> Stop {
        Stop::Retry(error.to_string())
    }
}

impl From<TooManySegments> for Stop {
    fn from(error: TooManySegments) -> Stop {
        Stop::Faulty(error.to_string())
    }
}
