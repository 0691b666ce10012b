//! Decides what becomes of each of one feed's deliveries, and writes that in its draft and ledger.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use indicatif::MultiProgress;

use super::arrival::{Arrival, first_skipped};
use super::config::Config;
use super::read::{Contents, Reader, Verdict};
use crate::formats::layout::{Content, Named, Rows};
use crate::model::{Day, Delivery, DeliveryState, IdType, Kind, Report, shell_word};
use crate::settings::{FeedSettings, Full};
use crate::store::{Draft, LedgerRow, Reading, Sorter};

use DeliveryState::{Applied, Held, Rejected, Waiting, Withdrawn};

/// One feed's share of a scan or of an operator's command.
pub(super) struct Load<'a> {
    pub draft: Draft<'a>,
    pub config: &'a Config,
    pub settings: FeedSettings,
    pub sort_bytes: u64,
    pub progress: &'a MultiProgress,
    /// Suspect content that an operator has let in before, by path. A rebuild lets it in again.
    pub released: BTreeMap<String, String>,
    /// The paths whose ledger rows this load has written.
    pub handled: BTreeSet<String>,
    /// Deliveries that a later scan tries again. They are in no ledger.
    pub waiting: Vec<Delivery>,
    pub errors: Vec<String>,
}

/// Why a unit is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// A scan, which reads only what is new.
    Scan,
    /// A scan that finds that a refused file has left, which may mend the rest of its day.
    Departure,
    /// An operator lets it in.
    Release,
}

impl Load<'_> {
    /// Splits deliveries into those that are applied, held and withdrawn together. Most stand alone.
    pub fn units<'b>(&self, arrivals: &'b [Arrival]) -> Vec<Vec<&'b Arrival>> {
        let (mut units, mut days) = (Vec::<Vec<_>>::new(), BTreeMap::new());
        for arrival in arrivals {
            let together = self.replaces_all(&arrival.named.content).map(|id_type| (arrival.order().day, id_type));
            let index = together.map_or(units.len(), |day| *days.entry(day).or_insert(units.len()));
            units.resize_with(units.len().max(index + 1), Vec::new);
            units[index].push(arrival);
        }
        units
    }

    /// For a full file that replaces all: the type of the listeners that it replaces.
    pub fn replaces_all<'b>(&self, content: &'b Content) -> Option<&'b IdType> {
        match content {
            Content::Listeners(Rows::Full, id_type) if self.settings.full == Full::ReplaceAll => Some(id_type),
            _ => None,
        }
    }

    pub fn row(&self, path: &str) -> Option<&LedgerRow> {
        self.draft.state().ledger.get(path)
    }

    pub fn load_unit(&mut self, unit: &[&Arrival], occasion: Occasion) {
        let is_wanted = |arrival: &&Arrival| match self.row(arrival.path()) {
            Some(row) if occasion == Occasion::Release && (row.refused.is_some() || row.in_effect().is_none()) => true,
            Some(row) if occasion == Occasion::Departure && row.report().is_some_and(|report| report.state == Held) => {
                true
            }
            row => arrival.is_new(row),
        };
        let wanted: Vec<&Arrival> = unit.iter().copied().filter(is_wanted).collect();
        if wanted.is_empty() {
            return;
        }
        if let Some(reason) = self.reason_to_wait(unit, occasion) {
            return self.waiting.extend(wanted.iter().map(|arrival| arrival.report().with(Waiting, &reason)));
        }
        let known_ids = self.draft.segment_ids().lock().count();
        let applied = self.read_and_decide(unit, &wanted, occasion).unwrap_or_else(|cause| {
            self.errors.push(format!("{}: {cause}", unit[0].path()));
            self.waiting.extend(wanted.iter().map(|arrival| arrival.report().with(Waiting, &cause)));
            false
        });
        if !applied {
            self.draft.segment_ids().lock().truncate(known_ids);
        }
    }

    /// Commits, and reports what was handled and all that is still waiting, held or rejected.
    pub fn finish(self) -> (Report, bool) {
        let Load { draft, handled, mut waiting, mut errors, .. } = self;
        let (base, started) = (draft.base().clone(), Instant::now());
        let (feed, committed) = match draft.commit() {
            Ok(feed) => (feed, true),
            Err(error) => {
                errors.push(format!("{}: {error}", base.name()));
                let unsaved =
                    |path: &String| Delivery { path: path.clone(), feed: base.name().into(), ..Delivery::default() };
                waiting.extend(handled.iter().map(|path| unsaved(path).with(Waiting, error.to_string())));
                (base, false)
            }
        };
        if committed && !handled.is_empty() {
            tracing::info!(feed = feed.name(), ms = started.elapsed().as_millis() as u64, "committed");
        }
        let is_waiting: BTreeSet<_> = waiting.iter().map(|delivery| &delivery.path).collect();
        let reports = feed
            .state
            .ledger
            .values()
            .filter_map(LedgerRow::report)
            .filter(|report| !is_waiting.contains(&report.path));
        let mut deliveries: Vec<_> =
            reports.filter(|report| report.state.is_problem() || handled.contains(&report.path)).cloned().collect();
        for report in deliveries.iter().filter(|report| handled.contains(&report.path)) {
            let Delivery { path, rows, bad_rows, reason, .. } = report;
            match report.state {
                Held | Rejected => tracing::warn!(path, rows, bad_rows, reason, "{}", report.state.name()),
                state => tracing::info!(path, rows, bad_rows, "{}", state.name()),
            }
        }
        deliveries.extend(waiting);
        (Report { deliveries, errors, version: 0 }, committed)
    }

    fn reason_to_wait(&self, unit: &[&Arrival], occasion: Occasion) -> Option<String> {
        let (first, settle) = (unit[0], self.settings.settle);
        let is_settling = || {
            let mut files = unit.iter().flat_map(|arrival| &arrival.files);
            files.any(|(_, object)| object.changed.elapsed().unwrap_or_default() < settle)
        };
        if let Some(reason) = first.too_early(self.draft.today()) {
            Some(reason)
        } else if let Some(lack) = first.lacks() {
            Some(lack.into())
        } else if first.named.content == Content::Pings && self.config.rules.is_none() {
            Some("no places are set; name a GeoJSON file under [groundtruth] in the settings".into())
        } else if self.replaces_all(&first.named.content).is_some() && occasion != Occasion::Release && is_settling() {
            Some(format!(
                "a day's full files replace all, so they wait until none has changed for {} s",
                settle.as_secs()
            ))
        } else {
            None
        }
    }

    /// Returns whether anything was applied. On an error, the draft is as it was.
    fn read_and_decide(&mut self, unit: &[&Arrival], wanted: &[&Arrival], occasion: Occasion) -> Result<bool, String> {
        let group = self.replaces_all(&unit[0].named.content);
        let (mut read, mut unchanged) = (vec![], vec![]);
        for &arrival in wanted {
            let contents = self.read(arrival)?;
            let is_same = |reading: &Reading| !contents.hash.is_empty() && reading.content == contents.hash;
            let stands = |reading: &&Reading| {
                is_same(reading) && (reading.report.state == Applied || occasion != Occasion::Release)
            };
            let row = self.row(arrival.path());
            let withdrawn =
                row.and_then(|row| row.refused.as_ref()).filter(|reading| reading.report.state == Withdrawn);
            match (row.and_then(|row| row.applied.as_ref()).filter(stands), withdrawn.filter(stands)) {
                (None, None) => read.push((arrival, contents)),
                (applied, _) => unchanged.push((arrival, applied.is_some())),
            }
        }

        let mut suspicion = None;
        if let Some(id_type) = group {
            // A correction to a withdrawn day brings all of it back; a mere further volume does not.
            let is_withdrawn = |arrival: &Arrival| self.row(arrival.path()).is_some_and(LedgerRow::is_withdrawn);
            let is_readable = |contents: &Contents| !matches!(contents.verdict, Verdict::Faulty(_));
            let comes_back = read.iter().any(|(arrival, contents)| is_withdrawn(arrival) && is_readable(contents));
            for &arrival in unit {
                let is_out =
                    self.row(arrival.path()).and_then(LedgerRow::report).is_some_and(|report| report.state != Applied);
                let is_mended = unchanged.iter().any(|(same, applied)| *applied && same.path() == arrival.path());
                let is_read = read.iter().any(|(done, _)| done.path() == arrival.path());
                if is_withdrawn(arrival) && !comes_back {
                    suspicion = Some("the day's other full files are withdrawn".to_owned());
                } else if is_out && !is_read && (is_withdrawn(arrival) || !is_mended) {
                    unchanged.retain(|(same, _)| same.path() != arrival.path());
                    read.push((arrival, self.read(arrival)?));
                }
            }
            for (_, contents) in read.iter_mut().filter(|(_, contents)| is_readable(contents)) {
                contents.payload.floor = true;
                if contents.payload.runs.is_empty() {
                    let empty = Sorter::new(self.draft.folder(), self.draft.opt_outs(), 0, None).finish();
                    contents.payload.runs.push((id_type.clone(), empty.map_err(|error| error.to_string())?));
                }
            }
        }
        read.iter_mut().for_each(|(arrival, contents)| self.weigh(arrival, contents));
        let is_released =
            |(arrival, contents): &(&Arrival, Contents)| self.released.get(arrival.path()) == Some(&contents.hash);
        let released = occasion == Occasion::Release || read.iter().any(is_released);
        if let Some(id_type) = group.filter(|_| !released && !read.is_empty() && suspicion.is_none()) {
            suspicion = self.suspect_day(id_type, unit, &read)?;
        }

        for (arrival, is_applied) in unchanged {
            let row = self.touch(arrival);
            row.refused = row.refused.take().filter(|_| !is_applied);
        }
        let mut applied = false;
        for (arrival, contents) in read {
            let verdict = match (contents.verdict.clone(), &suspicion) {
                (Verdict::Suspect(_), _) if released => Verdict::Good,
                (Verdict::Good, Some(reason)) if !released => Verdict::Suspect(reason.clone()),
                (verdict, _) => verdict,
            };
            applied |= verdict == Verdict::Good;
            self.record(arrival, contents, verdict, released);
        }
        Ok(applied)
    }

    fn read(&self, arrival: &Arrival) -> Result<Contents, String> {
        // Only a file that was applied before can turn out to be the same again.
        if self.row(arrival.path()).is_none_or(|row| row.applied.is_none()) && self.is_too_late(&arrival.named) {
            return Ok(Contents::default());
        }
        let (folder, opt_outs, segment_ids) = (self.draft.folder(), self.draft.opt_outs(), self.draft.segment_ids());
        let rules = self.config.rules.as_deref();
        Reader { folder, opt_outs, segment_ids, rules, sort_bytes: self.sort_bytes, progress: self.progress }
            .read(arrival)
    }

    pub fn is_too_late(&self, named: &Named) -> bool {
        matches!(&named.content, Content::Listeners(_, id_type) if self.draft.is_too_late(id_type, &named.order))
    }

    /// Adds to a verdict on the bytes alone what the feed's past has to say.
    fn weigh(&self, arrival: &Arrival, contents: &mut Contents) {
        let row = self.row(arrival.path());
        let rebuild = format!("to take it in, run: segmentd rebuild {}", shell_word(&arrival.named.feed));
        let earlier_rows = row.and_then(LedgerRow::in_effect).map_or(0, |reading| reading.report.usable_rows());
        if matches!(contents.verdict, Verdict::Faulty(_)) {
            return;
        }
        if row.is_some_and(|row| row.folded) {
            contents.verdict = Verdict::Faulty(format!(
                "it has changed, but its earlier self is past history_days and final; {rebuild}"
            ));
        } else if self.is_too_late(&arrival.named) {
            contents.verdict =
                Verdict::Faulty(format!("it is too late: a later file is past history_days and final; {rebuild}"));
        } else if contents.tally.rows == contents.tally.count(Kind::Skipped)
            && earlier_rows > 0
            && contents.verdict == Verdict::Good
        {
            contents.verdict = Verdict::Suspect(format!("it has no rows, where its earlier self had {earlier_rows}"));
        }
    }

    /// Why a day's full files should not replace all.
    fn suspect_day(
        &self,
        id_type: &IdType,
        unit: &[&Arrival],
        read: &[(&Arrival, Contents)],
    ) -> Result<Option<String>, String> {
        if let Some((arrival, _)) = read.iter().find(|(_, contents)| contents.verdict != Verdict::Good) {
            return Ok(Some(format!(
                "a day's full files replace all together, and {} cannot be applied",
                arrival.path()
            )));
        }
        let day = unit[0].order().day;
        let stored = self.draft.state().datasets.get(id_type).into_iter().flat_map(|history| history.active());
        let orders = stored.map(|run| &run.order).filter(|order| order.day == day && !order.incremental);
        let volumes: BTreeSet<u64> =
            orders.chain(unit.iter().map(|arrival| arrival.order())).map(|order| order.volume).collect();
        if let Some(skipped) = first_skipped(&volumes) {
            return Ok(Some(format!("a day's full files replace all together, and volume {skipped} is missing")));
        }
        let new: Vec<_> =
            read.iter().map(|(arrival, contents)| (arrival.order(), &contents.payload.runs[0].1)).collect();
        let (dropped, all) = self.draft.would_drop(id_type, day, &new).map_err(|error| error.to_string())?;
        Ok((dropped * 2 > all)
            .then(|| format!("the day's full files would drop {dropped} of {all} unexpired listeners, more than half")))
    }

    fn record(&mut self, arrival: &Arrival, contents: Contents, verdict: Verdict, released: bool) {
        let Contents { hash: content, tally, payload, visits, .. } = contents;
        let mut report = Delivery { visits, ..arrival.report() }.counted(tally);
        let stays = if self.row(arrival.path()).and_then(LedgerRow::in_effect).is_some() {
            " Its earlier self stays."
        } else {
            ""
        };
        let (state, reason) = match verdict {
            Verdict::Good => {
                report.notes.extend(self.expiry_note(arrival.order().day).filter(|_| !payload.runs.is_empty()));
                self.draft.put(arrival.order(), payload);
                let row = self.touch(arrival);
                (row.applied, row.refused, row.released) =
                    (Some(Reading { content, report: report.with(Applied, "") }), None, released);
                return;
            }
            Verdict::Suspect(reason) => (
                Held,
                format!("{reason}.{stays} To apply it as it is, run: segmentd release {}", shell_word(arrival.path())),
            ),
            Verdict::Faulty(reason) if stays.is_empty() => (Rejected, reason),
            Verdict::Faulty(reason) => (Rejected, format!("{reason}.{stays}")),
        };
        self.touch(arrival).refused = Some(Reading { content, report: report.with(state, reason) });
    }

    fn expiry_note(&self, day: Day) -> Option<String> {
        let last_day = day.plus(self.settings.ttl_days);
        (last_day < self.draft.today()).then(|| {
            format!("its rows are already expired: they were served through {last_day}. To try old files, add --now {day}T12:00:00Z")
        })
    }

    /// The delivery's ledger row, with its files marked as seen.
    pub fn touch(&mut self, arrival: &Arrival) -> &mut LedgerRow {
        self.handled.insert(arrival.path().to_owned());
        let row = self.draft.state_mut().ledger.entry(arrival.path().to_owned()).or_default();
        (row.inbox, row.seen) = (arrival.inbox, arrival.identity());
        row
    }
}
