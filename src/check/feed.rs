//! Checks one feed: each delivery by itself, then against the feed's taxonomy and the other volumes of its day.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::{Context, Result, anyhow};
use indicatif::MultiProgress;
use parking_lot::Mutex;

use super::locate::Located;
use super::report::Effect::{LosesData, Tolerated};
use super::report::{Checked, Review};
use super::runs;
use crate::formats::container::GZIP_MAGIC;
use crate::formats::groundtruth::Rules;
use crate::formats::layout::{Content, LOOSE_OWN_FEED, Rows};
use crate::ingest::{Arrival, Config, Contents, Reader, Verdict, first_skipped, why_day_is_incomplete};
use crate::model::DeliveryState::{Applied, Held, Rejected, Waiting};
use crate::model::{Day, IdType, Kind, SegmentIds, SegmentNo};
use crate::settings::{FeedSettings, Full};
use crate::store::{Folder, OptOuts, Pack, Taxonomy};

/// GroundTruth's sizes for a part.
const MAX_PLAIN_PART_BYTES: u64 = 1 << 30;
const MAX_COMPRESSED_PART_BYTES: u64 = 500 << 20;

pub struct FeedCheck<'a> {
    pub config: &'a Config,
    pub settings: FeedSettings,
    pub rules: &'a Rules,
    pub today: Day,
    pub located: &'a Located,
    pub progress: &'a MultiProgress,
}

/// What the feed's deliveries so far have left.
struct SoFar {
    folder: Folder,
    segment_ids: Mutex<SegmentIds>,
    /// The segment ids in its taxonomies. It is `None` while none has been read, if the feed may have some outside what
    /// is checked.
    taxonomy: Option<BTreeSet<String>>,
    id_types: BTreeSet<IdType>,
    /// The last full file of each id type.
    last_full: BTreeMap<IdType, Pack>,
}

/// A delivery that has been read. Its runs last until it is dropped.
struct ReadDelivery<'a> {
    arrival: &'a Arrival,
    checked: Checked,
    runs: Vec<Pack>,
    run_bytes: u64,
}

impl FeedCheck<'_> {
    pub fn run(&self, arrivals: &[Arrival], review: &mut Review) -> Result<()> {
        let scratch = tempfile::tempdir().context("no temporary folder can be made; set TMPDIR")?;
        let feed = &arrivals[0].named.feed;
        let taxonomy = self.located.whole_feeds.contains(feed).then(BTreeSet::new);
        let mut so_far = SoFar {
            folder: Folder::new(scratch.path().into()),
            segment_ids: Mutex::default(),
            taxonomy,
            id_types: BTreeSet::new(),
            last_full: BTreeMap::new(),
        };

        // Listener files come last, so that they meet every taxonomy. A day's full volumes of one id type share a key,
        // and any other delivery has its own.
        let mut units = BTreeMap::<_, Vec<&Arrival>>::new();
        for (index, arrival) in arrivals.iter().enumerate() {
            let (is_listeners, together) = match &arrival.named.content {
                Content::Listeners(Rows::Full, id_type) => (true, Ok(id_type)),
                content => (matches!(content, Content::Listeners(..)), Err(index)),
            };
            units.entry((is_listeners, arrival.order().day, together)).or_default().push(arrival);
        }
        for ((is_listeners, _, together), unit) in units {
            let mut deliveries = vec![];
            for arrival in unit {
                match self.read(arrival, &mut so_far) {
                    Ok(delivery) => deliveries.push(delivery),
                    Err(error) => review.errors.push(format!("{}: {error:#}", arrival.path())),
                }
            }
            if together.is_ok() {
                self.compare_volumes(&mut deliveries);
            }
            let note = format!("No taxonomy of {feed} was given, so its segment ids were not compared with one.");
            if is_listeners && so_far.taxonomy.is_none() && !review.notes.contains(&note) {
                review.notes.push(note);
            }
            review.deliveries.extend(deliveries.into_iter().map(|delivery| delivery.checked));
        }
        Ok(())
    }

    fn read<'a>(&self, arrival: &'a Arrival, so_far: &mut SoFar) -> Result<ReadDelivery<'a>> {
        let SoFar { folder, segment_ids, taxonomy, id_types, last_full } = so_far;
        let known_ids = segment_ids.lock().count();
        let (opt_outs, sort_bytes) = (&OptOuts::default(), self.config.tuning().sort_bytes);
        let none = BTreeSet::new();
        let reader = Reader {
            folder,
            opt_outs,
            may_hold: &|_, _| false,
            segment_ids,
            taxonomy: taxonomy.as_ref().unwrap_or(&none),
            id_types,
            earlier: &|id_type| last_full.get(id_type).cloned(),
            settings: &self.settings,
            rules: Some(self.rules),
            sort_bytes,
            progress: self.progress,
        };
        let Contents { tally, payload, verdict, columns, .. } = reader.read(arrival).map_err(|cause| anyhow!(cause))?;
        let good_rows = tally.rows - tally.count(Kind::Bad) - tally.count(Kind::Skipped);
        let (state, reason) = match verdict {
            Verdict::Good => (Applied, String::new()),
            Verdict::Suspect(reason) => (Held, reason),
            Verdict::Archived(reason) => {
                let checked = Checked::of(arrival.report().with(Held, reason));
                return Ok(ReadDelivery { arrival, checked, runs: vec![], run_bytes: 0 });
            }
            Verdict::Faulty(reason) => (Rejected, reason),
        };
        let mut checked = Checked::of(arrival.report().counted(tally).with(state, reason));
        checked.files = columns;

        let mut packs = vec![];
        for (_, stored) in &payload.runs {
            packs.push(Pack::open(folder, stored)?);
        }
        if let (Content::Listeners(Rows::Full, id_type), [run], Applied) = (&arrival.named.content, &packs[..], state) {
            last_full.insert(id_type.clone(), run.clone());
        }
        if let Some(stored) = payload.taxonomy.as_ref().filter(|_| state == Applied) {
            let records: Taxonomy = folder.read_json(stored)?;
            taxonomy.get_or_insert_default().extend(records.iter().map(|segment| segment.id.clone()));
        }
        // A run that is open can be read after its file is removed, and frees its disk space once it is dropped.
        for entry in std::fs::read_dir(folder.path())? {
            std::fs::remove_file(entry?.path())?;
        }

        let (ids, listeners) = (segment_ids.get_mut(), payload.runs.iter().map(|(_, run)| run.keys()).sum::<u64>());
        let content = &arrival.named.content;
        if content.has_listeners() && state != Rejected {
            checked.listeners = Some(listeners);
            if *content != Content::Pings || self.config.rules.is_some() {
                checked.largest_segments = runs::largest_segments(&packs, ids);
            }
            self.judge_age(arrival, &mut checked);
        }
        if matches!(content, Content::Listeners(Rows::Full, _)) && state != Rejected {
            let cause = "the row's listener has an earlier row in this file, and the two are joined";
            checked.remark(Tolerated, good_rows - listeners, cause, "give each listener one row", &[]);
        }
        if let (Content::Listeners(rows, _), Some(taxonomy)) = (content, taxonomy) {
            let named = payload.named.iter().map(|number| ids.id(SegmentNo(number)));
            let mut missing: Vec<&str> = named.filter(|id| !taxonomy.contains(*id)).collect();
            missing.sort_unstable();
            let (effect, cause) = match rows {
                Rows::LiveRamp => (Tolerated, "the segment id is missing from the taxonomy, so it has no name"),
                _ => (LosesData, "the segment id is missing from the taxonomy, so it is not served"),
            };
            checked.remark(effect, missing.len() as u64, cause, "send a taxonomy file that has it", &missing);
        }
        if state == Applied {
            id_types.extend(payload.runs.iter().map(|(id_type, _)| id_type.clone()));
        } else {
            ids.truncate(known_ids);
        }
        judge_packaging(arrival, &mut checked)?;
        self.judge_waiting(arrival, &mut checked);
        // A loose file has no day's folder, so its report goes by its own name.
        if let [(_, part)] = &arrival.files[..]
            && content.is_folder()
            && matches!(&*checked.feed, "groundtruth" | LOOSE_OWN_FEED)
        {
            checked.path = format!("{}/{}", checked.path, part.path).trim_start_matches("./").into();
        }
        Ok(ReadDelivery { arrival, checked, runs: packs, run_bytes: payload.runs.iter().map(|run| run.1.bytes).sum() })
    }

    fn judge_age(&self, arrival: &Arrival, checked: &mut Checked) {
        let last_day = arrival.order().day.plus(self.settings.ttl_days);
        let cause = format!("its rows have expired: they were served through {last_day}");
        let remedy = "date each delivery the day it is sent; to check an old sample, give --now";
        checked.remark(LosesData, u64::from(last_day < self.today), &cause, remedy, &[]);
    }

    /// A loader would not read a waiting delivery yet. What is wrong inside it is still worth telling.
    fn judge_waiting(&self, arrival: &Arrival, checked: &mut Checked) {
        let lack = arrival.lacks().filter(|_| self.located.listed.contains(arrival.path()));
        let Some(reason) = lack.map(str::to_owned).or_else(|| arrival.too_early(self.today)) else { return };
        checked.fails = lack.is_some() || checked.state.is_problem();
        checked.reason = match checked.state {
            Applied => reason,
            state => format!("{reason}. As it stands it would then be {}: {}", state.name(), checked.reason),
        };
        checked.state = Waiting;
    }

    /// Checks a day's full files of one id type against each other, for repeated listeners and missing volumes.
    fn compare_volumes(&self, volumes: &mut [ReadDelivery]) {
        let bytes = volumes.iter().map(|volume| volume.run_bytes).sum();
        let mut applied: Vec<_> = volumes.iter_mut().filter(|volume| !volume.checked.state.is_problem()).collect();
        applied.retain(|volume| !volume.runs.is_empty());
        let packs: Vec<Pack> = applied.iter_mut().flat_map(|volume| std::mem::take(&mut volume.runs)).collect();
        let overwriting = if self.settings.full == Full::Add { &[] } else { &packs[..] };
        for (volume, repeats) in applied.into_iter().zip(runs::repeats(overwriting, bytes)) {
            let cause = "the listener is repeated from an earlier full volume of the day, whose segments it overwrites";
            volume.checked.remark(LosesData, repeats, cause, "put all of a listener's segments in one volume", &[]);
        }

        if !volumes.iter().any(|volume| self.located.listed.contains(volume.arrival.path())) {
            return;
        }
        let numbers: BTreeSet<u64> = volumes.iter().map(|volume| volume.arrival.order().volume).collect();
        if self.settings.full == Full::ReplaceAll {
            let refused = volumes.iter().find(|volume| volume.checked.state.is_problem());
            let refused = refused.map(|volume| volume.checked.path.as_str());
            let Some(reason) = why_day_is_incomplete(refused, &numbers) else { return };
            for volume in volumes.iter_mut().filter(|volume| volume.checked.state == Applied) {
                volume.checked.state = Held;
                volume.checked.reason = reason.clone();
            }
        } else if let (Some(number), Some(last)) = (first_skipped(&numbers), volumes.last_mut()) {
            let cause = format!("volume {number} is missing");
            last.checked.remark(Tolerated, 1, &cause, "number a day's volumes from 1, and send them all", &[]);
        }
    }
}

/// What is off spec about the files themselves.
fn judge_packaging(arrival: &Arrival, checked: &mut Checked) -> Result<()> {
    let (mut oversized, mut plain) = (vec![], vec![]);
    for (bucket, object) in &arrival.files {
        let name = object.path.rsplit('/').next().unwrap_or_default();
        let ends_with = |ending: &str| name.to_ascii_lowercase().ends_with(ending);
        let limit = if ends_with(".csv") { MAX_PLAIN_PART_BYTES } else { MAX_COMPRESSED_PART_BYTES };
        if arrival.named.content == Content::Pings && object.size > limit {
            oversized.push(name);
        }
        if ends_with(".gz") && checked.state != Rejected {
            let mut first = vec![];
            bucket.read(object)?.take(GZIP_MAGIC.len() as u64).read_to_end(&mut first)?;
            if first != GZIP_MAGIC {
                plain.push(name);
            }
        }
    }
    let remedy = "split it into parts of at most 1 GB, or 500 MB if compressed";
    checked.remark(Tolerated, oversized.len() as u64, "the part is larger than the spec allows", remedy, &oversized);
    checked.remark(
        Tolerated,
        plain.len() as u64,
        "the file is named .gz but is not gzip",
        "compress it with gzip",
        &plain,
    );

    let (day, folder) = (arrival.order().day, arrival.path().rsplit('/').nth(1).and_then(Day::parse_compact));
    let is_astray = arrival.named.feed.starts_with("triton/") && folder != Some(day);
    let cause = format!("its folder is another day's, and the day in its name, {day}, counts");
    checked.remark(Tolerated, is_astray.into(), &cause, "put each file in the folder of its own day", &[]);
    Ok(())
}
