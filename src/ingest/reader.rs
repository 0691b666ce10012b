//! What reading any kind of delivery needs and gives, and what its share of bad rows means.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;

use super::arrival::Arrival;
use crate::bucket::{Bucket, Object};
use crate::formats::groundtruth::Rules;
use crate::formats::listeners::NOT_TEXT;
use crate::formats::own::ColumnUse;
use crate::formats::text::{Fetched, TextError};
use crate::model::{Id, IdType, Kind, Op, SegmentIds, Tally, TooManySegments, printable};
use crate::settings::{FeedSettings, Full};
use crate::store::{Folder, MayHold, OptOuts, Pack, Payload, StoreError};

/// A smaller delivery is read before a bar could be seen.
const BAR_FROM_BYTES: u64 = 1 << 20;

/// Reads deliveries of one feed, for the loader and for `segmentd check` alike. [`Reader::read`] is in `read.rs`.
pub struct Reader<'a> {
    pub folder: &'a Folder,
    pub opt_outs: &'a OptOuts,
    pub may_hold: MayHold<'a>,
    /// New ids are added as they come. If the delivery is not applied, the caller takes them back.
    pub segment_ids: &'a Mutex<SegmentIds>,
    /// The segment ids in the feed's taxonomy.
    pub taxonomy: &'a BTreeSet<String>,
    /// The id types that the feed has had.
    pub id_types: &'a BTreeSet<IdType>,
    /// The listeners of a type as the last full file before this one had them.
    pub earlier: &'a (dyn Fn(&IdType) -> Option<Pack> + Sync),
    pub settings: &'a FeedSettings,
    pub rules: Option<&'a Rules>,
    pub sort_bytes: u64,
    pub progress: &'a MultiProgress,
}

/// What reading a delivery found, and the files that it wrote.
#[derive(Default)]
pub struct Contents {
    /// The hash of its text. It is empty if that could not be read to the end.
    pub hash: String,
    pub tally: Tally,
    pub payload: Payload,
    /// For GroundTruth: visits by segment id.
    pub visits: BTreeMap<String, u64>,
    /// For a day's folder: the types of the ids that were kept.
    pub id_types: Vec<IdType>,
    /// For a team's own files: how they were understood.
    pub columns: Vec<FileColumns>,
    pub verdict: Verdict,
    /// It stops in the middle of a row or of its gzip.
    pub stops_short: bool,
}

#[derive(Debug, Serialize)]
pub struct FileColumns {
    pub file: String,
    /// How many further files were understood in the same way.
    pub alike: u64,
    pub columns: Vec<ColumnUse>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    #[default]
    Good,
    /// To be held, for this reason.
    Suspect(String),
    /// To be rejected, for this reason.
    Faulty(String),
    /// To be held until its bytes can be had, for this reason.
    Archived(String),
}

/// Why a delivery was not read to its end.
pub(super) enum Stop {
    /// The inbox or the disk failed, which is no fault of the delivery's.
    Retry(String),
    /// Its bytes are in archive storage.
    Archived(String),
    /// It ends too early, as a file does that is still being written.
    CutShort(String),
    Faulty(String),
}

impl Reader<'_> {
    /// What a row of a full file does.
    pub(super) fn full_op(&self) -> Op {
        if self.settings.full == Full::Add { Op::Stamp } else { Op::Set }
    }

    /// Whether an id has opted out under a key other than the one that it is stored by: that of the file's own word for
    /// its type, or one that an earlier release gave it. An id whose own key has opted out is left to the sorter.
    pub(super) fn is_erased_otherwise(&self, named: &IdType, value: &[u8]) -> bool {
        let id_type = self.settings.id_type(named);
        let has_other_opt_out = (id_type != named && named.key(value).is_ok_and(|key| self.opt_outs.contains(key)))
            || self.opt_outs.former_id(id_type, value).is_some();
        has_other_opt_out && !Id::new(id_type.clone(), value).is_ok_and(|id| self.opt_outs.contains(id.key))
    }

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
    let bytes = bucket.read(object).map_err(|error| TextError::of_fetch(&error))?;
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

impl Verdict {
    /// Whether there is content that an operator could let in.
    pub fn is_usable(&self) -> bool {
        matches!(self, Verdict::Good | Verdict::Suspect(_))
    }
}

impl Stop {
    /// Names the part of a delivery that is at fault.
    pub fn within(self, part: &str) -> Stop {
        match self {
            Stop::Faulty(reason) => Stop::Faulty(format!("{part}: {reason}")),
            Stop::CutShort(reason) => Stop::CutShort(format!("{part}: {reason}")),
            other => other,
        }
    }
}

impl From<TextError> for Stop {
    fn from(error: TextError) -> Stop {
        match error {
            TextError::Unreachable(cause) => Stop::Retry(format!("it cannot be read from the inbox: {cause}")),
            TextError::Archived(cause) => Stop::Archived(cause),
            TextError::CutShort(_) => Stop::CutShort(error.to_string()),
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
