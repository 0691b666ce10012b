//! One feed's share of a scan or of an operator's command: it reads deliveries, has each unit decided, and writes the
//! result in the feed's draft and ledger.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::MultiProgress;
use roaring::RoaringBitmap;
use xxhash_rust::xxh3::xxh3_64;

use super::arrival::Arrival;
use super::config::Config;
use super::decide::{Decision, Facts, Member, Next, Occasion, WholeDay, decide};
use super::ledger::Ledger;
use super::reader::{Contents, Reader, Verdict};
use super::row::{ARCHIVED, Reading, Row, State};
use crate::formats::layout::{Content, Named};
use crate::model::{Day, Delivery, DeliveryState, IdType, Kind, Partner, Report, SAMPLES, SegmentNo};
use crate::settings::FeedSettings;
use crate::store::{Annex, Draft, Folded, Payload, Policy, Sorter, Store, StoreError};

pub(super) const BEING_WRITTEN: &str =
    "it may still be being written, so it waits until it stops changing; `segmentd reload` reads it at once";

pub(super) struct Load<'a> {
    pub draft: Draft<'a>,
    pub ledger: Arc<Ledger>,
    pub config: &'a Config,
    pub settings: FeedSettings,
    /// Suspect content that an operator has let in before, by path. A rebuild lets it in again.
    pub released: BTreeMap<String, String>,
    /// The paths whose ledger rows this load has written.
    pub handled: BTreeSet<String>,
    /// Deliveries that a later scan tries again. They are in no ledger.
    pub waiting: Vec<Delivery>,
    pub errors: Vec<String>,
    /// No inbox or folder was out of sight when the arrivals were listed.
    pub is_listing_whole: bool,
    /// For a timed scan: the time between two.
    pub scan_interval: Option<Duration>,
    /// The taxonomy's segment ids and their hash. They are found on first use, so taxonomies must be loaded first.
    taxonomy: OnceCell<Result<(BTreeSet<String>, u64), String>>,
    /// The segments that each delivery which this load applied has named, by path.
    applied: BTreeMap<String, RoaringBitmap>,
    sort_bytes: u64,
    progress: &'a MultiProgress,
}

/// Why a unit that was to be read is left for a later scan.
enum Delay {
    Failed(String),
    BeingWritten,
}

/// How the store is to treat a feed's runs.
pub(super) fn policy(config: &Config, feed: &str) -> Policy {
    Policy {
        ttl_days: config.settings.feed(feed).ttl_days,
        history_days: config.settings.history_days,
        order_matters: matches!(Partner::of(feed), Some(Partner::Triton | Partner::Own)),
    }
}

impl<'a> Load<'a> {
    /// `workers` is how many loads share the memory for sorting.
    pub fn new(
        store: &'a Store,
        config: &'a Config,
        feed: &str,
        workers: usize,
        progress: &'a MultiProgress,
    ) -> Load<'a> {
        let draft = store.edit(feed, policy(config, feed));
        Load {
            ledger: Ledger::of(draft.base()),
            draft,
            config,
            settings: config.settings.feed(feed),
            released: BTreeMap::new(),
            handled: BTreeSet::new(),
            waiting: vec![],
            errors: vec![],
            is_listing_whole: false,
            scan_interval: None,
            taxonomy: OnceCell::new(),
            applied: BTreeMap::new(),
            sort_bytes: store.tuning().sort_bytes / workers as u64,
            progress,
        }
    }

    pub fn feed(&self) -> &str {
        self.draft.base().name()
    }

    /// Why the feed takes no change but a rebuild or a drop.
    pub fn damage(&self) -> Option<String> {
        let lost = || "its ledger cannot be read; rebuild the feed".to_owned();
        self.draft.base().damage.clone().or_else(|| self.ledger.is_lost.then(lost))
    }

    pub fn row(&self, path: &str) -> Option<&Row> {
        self.ledger.rows.get(path)
    }

    pub fn in_effect(&self) -> impl Iterator<Item = &Named> {
        self.ledger.rows().filter(|row| row.is_in_effect()).map(|row| &row.named)
    }

    pub fn ledger_mut(&mut self) -> &mut Ledger {
        Arc::make_mut(&mut self.ledger)
    }

    /// Writes a delivery's row, with its files marked as seen.
    pub fn set_row(&mut self, arrival: &Arrival, state: State) {
        let row = Row { named: arrival.named.clone(), inbox: arrival.inbox, seen: arrival.identity(), state };
        self.handled.insert(arrival.path().to_owned());
        self.ledger_mut().first_listed.remove(arrival.path());
        self.ledger_mut().rows.insert(arrival.path().to_owned(), row);
    }

    /// Spreads floors, runs a fold and marks the deliveries that it made final. It returns whether all of that worked.
    pub fn fold(&mut self, fold: impl FnOnce(&mut Draft) -> Folded) -> bool {
        let Folded { orders, errors } = match self.spread_floors() {
            Ok(()) => fold(&mut self.draft),
            Err(error) => Folded { orders: vec![], errors: vec![error] },
        };
        for order in orders {
            if let Some(Row { state: State::Applied { is_final, .. }, .. }) =
                self.ledger_mut().rows.get_mut(&order.path)
            {
                *is_final = true;
            }
        }
        errors.iter().for_each(|error| self.fail(error));
        errors.is_empty()
    }

    pub fn fail(&mut self, error: impl std::fmt::Display) {
        self.errors.push(format!("{}: {error}", self.feed()));
    }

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

    pub fn is_too_late(&self, named: &Named) -> bool {
        let is_too_late = |id_type| self.draft.is_too_late(id_type, &named.order);
        match &named.content {
            Content::Own => self.draft.state().datasets.keys().any(is_too_late),
            content => content.id_type().is_some_and(is_too_late),
        }
    }

    pub fn load_unit(&mut self, unit: &[&Arrival], occasion: Occasion) {
        let wanted: Vec<_> = unit.iter().filter(|arrival| self.is_wanted(arrival, occasion)).collect();
        if wanted.is_empty() {
            return;
        }
        let mut reason_to_wait = self.reason_to_wait(unit, occasion);
        if reason_to_wait.is_none() {
            let (known_ids, applied_before) = (self.draft.segment_ids().lock().count(), self.applied.len());
            match self.judge(unit, occasion) {
                Ok((decided, payloads)) => self.record(unit, decided, payloads, occasion),
                Err(Delay::BeingWritten) => reason_to_wait = Some(BEING_WRITTEN.into()),
                Err(Delay::Failed(cause)) => {
                    self.errors.push(format!("{}: {cause}", unit[0].path()));
                    reason_to_wait = Some(cause);
                }
            }
            if self.applied.len() == applied_before {
                self.draft.segment_ids().lock().truncate(known_ids);
            }
        }
        if let Some(reason) = reason_to_wait {
            self.waiting.extend(wanted.iter().map(|arrival| arrival.report().with(DeliveryState::Waiting, &reason)));
        }
    }

    /// Commits, and reports what was handled and all that is still waiting, held or rejected. It also returns whether
    /// the commit worked.
    pub fn finish(mut self) -> (Report, bool) {
        let (base, started) = (self.draft.base().clone(), Instant::now());
        let prepared = self.prepare_commit();
        let Load { draft, mut ledger, handled, mut waiting, mut errors, .. } = self;
        let committed = prepared.and_then(|()| draft.commit());
        if let Err(error) = &committed {
            errors.push(format!("{}: {error}", base.name()));
            let unsaved =
                |path: &String| Delivery { path: path.clone(), feed: base.name().into(), ..Delivery::default() };
            waiting.extend(handled.iter().map(|path| unsaved(path).with(DeliveryState::Waiting, error.to_string())));
            ledger = Ledger::of(&base);
        } else if !handled.is_empty() {
            tracing::info!(feed = base.name(), ms = started.elapsed().as_millis() as u64, "committed");
        }
        let is_waiting: BTreeSet<_> = waiting.iter().map(|delivery| delivery.path.as_str()).collect();
        let is_reported = |row: &&Row| row.outcome().is_problem() || handled.contains(row.path());
        let rows = ledger.rows().filter(is_reported).filter(|row| !is_waiting.contains(row.path()));
        let mut deliveries: Vec<_> = rows.map(Row::report).collect();
        for Delivery { path, state, rows, bad_rows, reason, .. } in &deliveries {
            match state.is_problem() {
                true if handled.contains(path) => tracing::warn!(path, rows, bad_rows, reason, "{}", state.name()),
                true => {}
                false => tracing::info!(path, rows, bad_rows, "{}", state.name()),
            }
        }
        deliveries.extend(waiting);
        (Report { deliveries, errors, version: 0 }, committed.is_ok())
    }

    /// Has the store apply the runs, notes in the ledger what they did, and hands the ledger over.
    fn prepare_commit(&mut self) -> Result<(), StoreError> {
        let base = self.draft.base();
        let has_nothing = !self.draft.state().exists && self.ledger.is_empty() && base.state.annex.is_none();
        if has_nothing || (!self.draft.needs_commit() && self.ledger == Ledger::of(base)) {
            return Ok(());
        }
        self.spread_floors()?;
        let catalog = self.draft.apply()?;
        let id = |number| catalog.ids.id(SegmentNo(number));
        let all_named = self.applied.values().fold(RoaringBitmap::new(), |all, named| all | named);
        let unknown: RoaringBitmap =
            all_named.iter().filter(|&number| catalog.taxonomy.get(id(number)).is_none()).collect();
        let ledger = Arc::make_mut(&mut self.ledger);
        for (path, named) in &self.applied {
            if let Some(Row { state: State::Applied { reading, .. }, .. }) = ledger.rows.get_mut(path) {
                let (effects, unknown) = (self.draft.effects(path), named & &unknown);
                reading.listeners_added = effects.added;
                reading.listeners_changed = effects.changed;
                reading.unknown_segments = unknown.len();
                reading.unknown_segment_ids =
                    unknown.iter().take(SAMPLES).map(|number| id(number).to_owned()).collect();
            }
        }
        ledger.is_lost = false;
        self.draft.set_annex(Annex::new(self.ledger.clone()));
        Ok(())
    }

    fn is_wanted(&self, arrival: &Arrival, occasion: Occasion) -> bool {
        match (self.row(arrival.path()).map(Row::outcome), occasion) {
            (Some(DeliveryState::Expired), _) | (Some(DeliveryState::Held), Occasion::Departure) => true,
            (Some(outcome), Occasion::Release) if outcome != DeliveryState::Applied => true,
            _ => arrival.is_new(self.row(arrival.path())) || self.deserves_another_look(arrival),
        }
    }

    fn deserves_another_look(&self, arrival: &Arrival) -> bool {
        let refused_by = self.row(arrival.path()).and_then(|row| row.state.refused_by());
        refused_by.is_some_and(|earlier| self.grounds().is_ok_and(|now| now != earlier))
    }

    /// A digest of what a verdict on listeners depends on, beside their bytes.
    fn grounds(&self) -> Result<String, String> {
        let FeedSettings { id_types, columns, full, .. } = &self.settings;
        let grounds = format!("{} {id_types:?} {columns:?} {full:?} {:?}", self.taxonomy()?.1, self.id_types());
        Ok(format!("{:016x}", xxh3_64(grounds.as_bytes())))
    }

    fn taxonomy(&self) -> Result<&(BTreeSet<String>, u64), String> {
        let find = || {
            let ids = self.draft.taxonomy_ids().map_err(|error| error.to_string())?;
            let hash = ids.iter().map(|id| xxh3_64(id.as_bytes())).fold(0, u64::wrapping_add);
            Ok((ids, hash))
        };
        self.taxonomy.get_or_init(find).as_ref().map_err(Clone::clone)
    }

    /// Those that the feed has had, before a rebuild too.
    fn id_types(&self) -> BTreeSet<IdType> {
        self.draft.state().id_types().into_iter().chain(self.draft.base().state.id_types()).cloned().collect()
    }

    /// Finds the facts that the decision asks for. It also returns what each member that was read would bring.
    fn judge(&self, unit: &[&Arrival], occasion: Occasion) -> Result<(Vec<Next>, Vec<Payload>), Delay> {
        let (replaced, day) = (self.replaces_all(&unit[0].named.content), unit[0].order().day);
        let members = unit.iter().map(|arrival| Member {
            named: &arrival.named,
            row: self.row(arrival.path()),
            is_wanted: self.is_wanted(arrival, occasion),
            is_too_late: self.is_too_late(&arrival.named),
            released: self.released.get(arrival.path()).map(String::as_str),
            found: None,
        });
        let whole_day = (replaced.is_some() || self.replaces_every_type(&unit[0].named.content)).then(|| WholeDay {
            stored_volumes: replaced.map(|id_type| self.volumes(id_type, day)).unwrap_or_default(),
            dropped: None,
            emptied_type: None,
        });
        let mut facts = Facts { occasion, members: members.collect(), whole_day };
        let mut payloads: Vec<Payload> = unit.iter().map(|_| Payload::default()).collect();
        loop {
            match decide(&facts) {
                Decision::Read(members) => {
                    for at in members {
                        let (found, payload) = self.read(unit[at], occasion)?;
                        facts.members[at].found = Some(found);
                        payloads[at] = payload;
                    }
                }
                Decision::CountDropped(members) => {
                    let new = Vec::from_iter(members.iter().map(|&at| (unit[at].order(), &payloads[at])));
                    let whole_day = facts.whole_day.as_mut().expect("only a day is counted");
                    let counted = self.count_dropped(&unit[0].named, &new, whole_day);
                    counted.map_err(|error| Delay::Failed(error.to_string()))?;
                }
                Decision::Record(decided) => return Ok((decided, payloads)),
            }
        }
    }

    fn read(&self, arrival: &Arrival, occasion: Occasion) -> Result<((Reading, Verdict), Payload), Delay> {
        // A file that is too late is read only for its hash, to see if it is what was applied or to record its release.
        let was_applied = self.row(arrival.path()).is_some_and(|row| row.state.once_applied().is_some());
        if self.is_too_late(&arrival.named) && !was_applied && occasion != Occasion::Release {
            return Ok(Default::default());
        }
        let (folder, opt_outs, segment_ids) = (self.draft.folder(), self.draft.opt_outs(), self.draft.segment_ids());
        let (is_listeners, none) =
            (matches!(arrival.named.content, Content::Listeners(..) | Content::Own), BTreeSet::new());
        let draft = &self.draft;
        let reader = Reader {
            folder,
            opt_outs,
            segment_ids,
            taxonomy: if is_listeners { &self.taxonomy().map_err(Delay::Failed)?.0 } else { &none },
            id_types: &self.id_types(),
            earlier: &|id_type| draft.last_full(id_type, arrival.order()),
            settings: &self.settings,
            rules: self.config.rules.as_deref(),
            sort_bytes: self.sort_bytes,
            progress: self.progress,
        };
        let Contents { hash: content, tally, mut payload, visits, id_types, verdict, stops_short, .. } =
            reader.read(arrival).map_err(Delay::Failed)?;
        if stops_short && self.may_be_continued(arrival) {
            return Err(Delay::BeingWritten);
        }
        payload
            .runs
            .retain(|(id_type, _)| self.ledger.retired.get(id_type).is_none_or(|last| arrival.order().day > *last));
        let content_kind = &arrival.named.content;
        payload.floor = self.replaces_all(content_kind).is_some() || self.replaces_every_type(content_kind);
        // A delivery with no rows still replaces all, so it needs a run.
        if payload.floor && payload.runs.is_empty() && verdict.is_usable() {
            let empty =
                Sorter::new(folder, opt_outs, 0, None).finish().map_err(|error| Delay::Failed(error.to_string()))?;
            payload
                .runs
                .extend(self.replaced_types(content_kind).into_iter().map(|id_type| (id_type.clone(), empty.clone())));
        }
        // A team's own day may be refused unread for its columns, which a setting mends.
        let is_own = arrival.named.content == Content::Own;
        let judged_by = match verdict {
            Verdict::Archived(_) => ARCHIVED.into(),
            Verdict::Suspect(_) | Verdict::Faulty(_) if is_listeners && (!content.is_empty() || is_own) => {
                self.grounds().map_err(Delay::Failed)?
            }
            _ => String::new(),
        };
        let (rows, bad_rows, findings) = (tally.rows, tally.count(Kind::Bad), tally.findings);
        Ok((
            (Reading { content, rows, bad_rows, findings, visits, id_types, judged_by, ..Reading::default() }, verdict),
            payload,
        ))
    }

    fn record(&mut self, unit: &[&Arrival], decided: Vec<Next>, mut payloads: Vec<Payload>, occasion: Occasion) {
        for Next { member, mut state, applies } in decided {
            let (arrival, payload) = (unit[member], std::mem::take(&mut payloads[member]));
            if applies && let State::Applied { reading, .. } = &mut state {
                reading.notes.extend(self.expiry_note(arrival.order().day).filter(|_| !payload.runs.is_empty()));
                self.applied.insert(arrival.path().to_owned(), payload.named.clone());
                self.draft.put(arrival.order(), payload);
            }
            // An archived file is tried at every scan, which is no news.
            let is_as_before =
                self.row(arrival.path()).is_some_and(|row| row.state == state && row.seen == arrival.identity());
            if applies || occasion == Occasion::Release || !is_as_before {
                self.set_row(arrival, state);
            }
        }
    }

    fn expiry_note(&self, day: Day) -> Option<String> {
        let last_day = day.plus(self.settings.ttl_days);
        (last_day < self.draft.today()).then(|| {
            format!("its rows are already expired: they were served through {last_day}. To try old files, add --now {day}T12:00:00Z")
        })
    }
}
