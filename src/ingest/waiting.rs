//! Why a delivery is not read yet: it is dated ahead, is incomplete, or may still be on its way.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use xxhash_rust::xxh3::xxh3_64;

use super::arrival::Arrival;
use super::decide::Occasion;
use super::ledger::Ledger;
use super::load::Load;
use crate::bucket::{Bucket, Object};
use crate::formats::layout::Content;

/// A timed scan reads no file in a local inbox that has changed within this time.
const LEAST_QUIET: Duration = Duration::from_secs(2);
/// A timed scan leaves a file that stops in mid-row until it has not changed for this time and for the scan interval.
const QUIET_IF_UNFINISHED: Duration = Duration::from_secs(15);
/// S3 dates a multipart upload by its start. It is taken to have ended when it was first listed, or this long after.
const LONGEST_UPLOAD: Duration = Duration::from_secs(24 * 3600);

pub(super) const BEING_WRITTEN: &str =
    "it may still be being written, so it waits until it stops changing; `segmentd reload` reads it at once";
const SETTLING: &str = "a day's full files replace all, so they wait until none has changed for";
const UNMARKED: &str = "the day has no _SUCCESS file, so it waits for one, or until none of its files has changed for";

/// Whether a delivery that waits for this reason will soon be read, with nobody's help.
pub fn is_brief_wait(reason: &str) -> bool {
    reason == BEING_WRITTEN || reason.starts_with(SETTLING) || reason.starts_with(UNMARKED)
}

impl Load<'_> {
    pub fn reason_to_wait(&mut self, unit: &[&Arrival], occasion: Occasion) -> Option<String> {
        let first = unit[0];
        let replaces_all = self.replaces_all(&first.named.content).is_some();
        if let Some(reason) = first.too_early(self.draft.today()) {
            Some(reason)
        } else if let Some(lack) = first.lacks() {
            Some(lack.into())
        } else if first.named.content == Content::Pings && self.config.rules.is_none() {
            Some("no places are set; name a GeoJSON file under [groundtruth] in the settings".into())
        } else if replaces_all && occasion != Occasion::Release && self.is_settling(unit) {
            let seconds = self.settings.settle.as_secs();
            Some(format!("{SETTLING} {seconds} s"))
        } else if first.named.content == Content::Own {
            self.why_own_day_waits(first, occasion)
        } else {
            unit.iter().any(|arrival| self.was_written_within(arrival, LEAST_QUIET)).then(|| BEING_WRITTEN.into())
        }
    }

    /// Whether a file that has turned out to stop short may have more to come.
    pub fn may_be_continued(&self, arrival: &Arrival) -> bool {
        self.scan_interval.is_some_and(|interval| self.was_written_within(arrival, interval.max(QUIET_IF_UNFINISHED)))
    }

    fn why_own_day_waits(&mut self, day: &Arrival, occasion: Occasion) -> Option<String> {
        let Some(success) = day.success() else {
            if occasion != Occasion::Release && self.is_settling(&[day]) {
                return Some(format!("{UNMARKED} {} s", self.settings.settle.as_secs()));
            }
            return self.was_written_within(day, LEAST_QUIET).then(|| BEING_WRITTEN.into());
        };
        // Tools that copy a folder send `_SUCCESS` among the first, and the files after it may not all have come.
        let quiet = self.scan_interval?.max(QUIET_IF_UNFINISHED).min(self.settings.settle.max(LEAST_QUIET));
        let is_coming = day.files.iter().any(|(_, object)| object.changed > success.changed && age(object) < quiet);
        is_coming.then(|| BEING_WRITTEN.into())
    }

    /// Whether a timed scan finds that one of its files has changed within `time`. Only a local inbox can show half of
    /// a file, and a day that has its `_SUCCESS` is whole, so no others count.
    fn was_written_within(&self, arrival: &Arrival, time: Duration) -> bool {
        let is_recent = |(bucket, object): &(Bucket, Object)| bucket.is_folder() && age(object) < time;
        self.scan_interval.is_some() && arrival.success().is_none() && arrival.files.iter().any(is_recent)
    }

    /// Whether some upload of the unit ended within the feed's `settle` time.
    fn is_settling(&mut self, unit: &[&Arrival]) -> bool {
        // `upload_end` notes a first listing in the ledger, so it is called for every arrival.
        let ends = Vec::from_iter(unit.iter().map(|arrival| self.upload_end(arrival)));
        ends.iter().any(|end| end.elapsed().unwrap_or_default() < self.settings.settle)
    }

    /// The time by which a delivery's files were whole. For a multipart upload that is when it was first listed, which
    /// this notes in the ledger until the delivery is read.
    fn upload_end(&mut self, arrival: &Arrival) -> SystemTime {
        let objects = || arrival.files.iter().map(|(_, object)| object);
        let changed = objects().map(|object| object.changed).max().unwrap_or(UNIX_EPOCH);
        let is_dated_by_start = objects().any(|object| object.is_dated_by_start);
        let was_read = !arrival.is_new(Ledger::of(self.draft.base()).rows.get(arrival.path()));
        if !is_dated_by_start || was_read || self.settings.settle.is_zero() {
            return changed;
        }
        let version = format!("{:016x}", xxh3_64(arrival.identity().concat().as_bytes()));
        let listed_unix_s = match self.ledger.first_listed.get(arrival.path()) {
            Some((listed, unix_s)) if *listed == version => *unix_s,
            _ => UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() + 1,
        };
        self.ledger_mut().first_listed.insert(arrival.path().to_owned(), (version, listed_unix_s));
        (UNIX_EPOCH + Duration::from_secs(listed_unix_s)).min(changed + LONGEST_UPLOAD)
    }
}

/// How far a file's time of change is from now, in either direction. A file that another machine's clock has dated far
/// ahead must not wait for that date.
fn age(object: &Object) -> Duration {
    object.changed.elapsed().unwrap_or_else(|ahead| ahead.duration())
}
