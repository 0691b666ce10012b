//! Reads one delivery into files of the store, and judges it. Nothing here changes a feed.

use std::collections::BTreeMap;
use std::io::Read;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use super::arrival::Arrival;
use crate::bucket::{Bucket, Object};
use crate::formats::groundtruth::Rules;
use crate::formats::layout::{Content, Rows};
use crate::formats::listeners::{ListenerFile, NOT_TEXT, Parser, check_column_order, looks_swapped};
use crate::formats::taxonomy::{self, Dialect};
use crate::formats::text::{Chunk, Fetched, Text, TextError, allowance};
use crate::model::{IdType, Kind, SegmentIds, Tally, TooManySegments, printable};
use crate::store::{BatchBuilder, Folder, OptOuts, Payload, Sorter, StoreError, Taxonomy};
use crate::system::{in_order, vectorized};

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
    /// An error is no fault of the delivery's: the inbox or the disk failed, and another try may work.
    pub fn read(&self, arrival: &Arrival) -> Result<Contents, String> {
        let bar = self.bar(arrival);
        let text = || {
            let file = &arrival.files[0];
            Ok::<_, Stop>(Text::open(arrival.path(), fetch(file, &bar)?, allowance(file.1.size))?)
        };
        let contents = match &arrival.named.content {
            Content::Listeners(rows, id_type) => text().and_then(|text| self.listeners(arrival, *rows, id_type, text)),
            Content::TritonTaxonomy => text().and_then(|text| self.taxonomy(arrival, Dialect::Triton, text)),
            Content::LiveRampTaxonomy => text().and_then(|text| self.taxonomy(arrival, Dialect::LiveRamp, text)),
            Content::Pings => self.pings(arrival, &bar),
        };
        match contents {
            Ok(contents) => Ok(contents),
            Err(Stop::Faulty(reason)) => Ok(Contents { verdict: Verdict::Faulty(reason), ..Contents::default() }),
            Err(Stop::Retry(reason)) => Err(reason),
        }
    }

    fn listeners(&self, arrival: &Arrival, rows: Rows, id_type: &IdType, mut text: Text) -> Result<Contents, Stop> {
        let file = ListenerFile { rows, id_type, segment_ids: self.segment_ids };
        let mut sorter = Sorter::new(self.folder, self.opt_outs, self.sort_bytes, None);
        let (mut tally, mut lines, mut signed, mut is_first, day) = (Tally::default(), 0, 0, true, arrival.order().day);
        let mut is_swapped = false;
        let threads = in_order(
            |(chunk, _, _): &mut (Chunk, Parser, BatchBuilder)| {
                let has_text = text.next_chunk(chunk)?;
                if !std::mem::take(&mut is_first) {
                    return Ok::<_, Stop>(has_text.then_some(0));
                }
                check_column_order(chunk.text()).map_err(|cause| Stop::Faulty(cause.into()))?;
                is_swapped = looks_swapped(chunk.text());
                Ok(has_text.then(|| file.title_lines(chunk.text())))
            },
            |(chunk, parser, batch), titles| {
                let counts = vectorized(
                    #[inline(always)]
                    || {
                        parser.parse(
                            &file,
                            chunk.text(),
                            titles,
                            #[inline(always)]
                            |key, op, numbers| batch.push(key, op, day, numbers),
                        )
                    },
                )?;
                Ok((counts, batch.take()))
            },
            |(counts, batch)| {
                tally.append(counts.tally, "", lines);
                (lines, signed) = (lines + counts.lines, signed + counts.signed);
                Ok(sorter.push(batch)?)
            },
        )?;
        let verdict = match judge(&tally) {
            _ if rows == Rows::Full && signed == tally.rows && signed > 0 => Verdict::Faulty(
                "every row starts with + or -, so the file is misnamed; if it is incremental, name it inc.…".into(),
            ),
            Verdict::Good if is_swapped => Verdict::Suspect(
                "its rows look like segment ids followed by a listener id; swap the two columns".into(),
            ),
            verdict => verdict,
        };
        let mut payload = Payload::default();
        payload.named.extend(threads.iter().flat_map(|(_, parser, _)| parser.named()).map(|number| number.0));
        drop(threads);
        if !sorter.is_empty() && !matches!(verdict, Verdict::Faulty(_)) {
            payload.runs.push((id_type.clone(), sorter.finish()?));
        }
        Ok(Contents { hash: format!("{:032x}", text.content()), tally, payload, verdict, ..Contents::default() })
    }

    fn taxonomy(&self, arrival: &Arrival, dialect: Dialect, mut text: Text) -> Result<Contents, Stop> {
        let (segments, tally) = taxonomy::read(dialect, &mut text)?;
        let file =
            (!segments.is_empty()).then(|| Taxonomy::write(self.folder, arrival.order(), segments)).transpose()?;
        let payload = Payload { taxonomy: file, ..Payload::default() };
        Ok(Contents {
            hash: format!("{:032x}", text.content()),
            verdict: judge(&tally),
            tally,
            payload,
            ..Contents::default()
        })
    }

    fn bar(&self, arrival: &Arrival) -> ProgressBar {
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
