//! Loads one unit: finds the facts that [`decide`] asks for, which includes reading the deliveries, and records the
//! decision in the feed's draft and ledger.

use std::collections::{BTreeMap, BTreeSet};

use xxhash_rust::xxh3::xxh3_64;

use super::arrival::Arrival;
use super::decide::{Decision, Facts, Member, Next, Occasion, WholeDay, decide};
use super::load::Load;
use super::reader::{Contents, Reader, Verdict};
use super::row::{ARCHIVED, Reading, Row, State};
use super::waiting::BEING_WRITTEN;
use crate::formats::layout::{Content, Named};
use crate::model::{Day, DeliveryState, IdType, Kind};
use crate::settings::FeedSettings;
use crate::store::{Payload, Sorter};

/// Why a unit that was to be read is left for a later scan.
enum Delay {
    Failed(String),
    BeingWritten,
}

impl Load<'_> {
    /// Splits deliveries into units, which are applied, held and withdrawn together. Most deliveries stand alone.
    pub fn units<'b>(&self, arrivals: &'b [Arrival]) -> Vec<Vec<&'b Arrival>> {
        let (mut units, mut days) = (Vec::<Vec<_>>::new(), BTreeMap::new());
        for arrival in arrivals {
            let index = match self.replaces_all(&arrival.named.content) {
                Some(id_type) => *days.entry((arrival.order().day, id_type)).or_insert(units.len()),
                None => units.len(),
            };
            if index == units.len() {
                units.push(vec![]);
            }
            units[index].push(arrival);
        }
        units
    }

    /// Whether a later delivery is final already, in a feed whose order matters.
    pub fn is_too_late(&self, named: &Named) -> bool {
        let is_too_late = |id_type| self.draft.is_too_late(id_type, &named.order);
        match &named.content {
            Content::Own => self.draft.state().datasets.keys().any(is_too_late),
            content => content.id_type().is_some_and(is_too_late),
        }
    }

    /// Reads, decides and records a unit, or adds it to `waiting`. It does nothing if no member has to be read.
    pub fn load_unit(&mut self, unit: &[&Arrival], occasion: Occasion) {
        let wanted: Vec<_> = unit.iter().filter(|arrival| self.is_wanted(arrival, occasion)).collect();
        if wanted.is_empty() {
            return;
        }
        let mut reason_to_wait = self.reason_to_wait(unit, occasion);
        if reason_to_wait.is_none() {
            let (known_ids, applied_before) = (self.draft.segment_ids().lock().count(), self.applied.len());
            match self.decide_unit(unit, occasion) {
                Ok((decided, payloads)) => self.record(unit, decided, payloads, occasion),
                Err(Delay::BeingWritten) => reason_to_wait = Some(BEING_WRITTEN.into()),
                Err(Delay::Failed(cause)) => {
                    self.errors.push(format!("{}: {cause}", unit[0].path()));
                    reason_to_wait = Some(cause);
                }
            }
            // Reading interns segment ids, and those of a unit that was not applied must not stay.
            if self.applied.len() == applied_before {
                self.draft.segment_ids().lock().truncate(known_ids);
            }
        }
        if let Some(reason) = reason_to_wait {
            self.waiting.extend(wanted.iter().map(|arrival| arrival.report().with(DeliveryState::Waiting, &reason)));
        }
    }

    /// Whether a delivery has to be read on this occasion.
    fn is_wanted(&self, arrival: &Arrival, occasion: Occasion) -> bool {
        match (self.row(arrival.path()).map(Row::outcome), occasion) {
            (Some(DeliveryState::Expired), _) | (Some(DeliveryState::Held), Occasion::Departure) => true,
            (Some(outcome), Occasion::Release) if outcome != DeliveryState::Applied => true,
            _ => arrival.is_new(self.row(arrival.path())) || self.deserves_another_look(arrival),
        }
    }

    /// Whether a delivery was refused on grounds that have changed since.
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

    /// The id types that the feed has had. During a rebuild, those from before it count too.
    fn id_types(&self) -> BTreeSet<IdType> {
        self.draft.state().id_types().into_iter().chain(self.draft.base().state.id_types()).cloned().collect()
    }

    /// Finds each fact that [`decide`] asks for until it has decided. Beside the decision it returns each member's
    /// payload, which is empty if the member was not read.
    fn decide_unit(&self, unit: &[&Arrival], occasion: Occasion) -> Result<(Vec<Next>, Vec<Payload>), Delay> {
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
        let kind = &arrival.named.content;
        let is_judged_by_taxonomy = matches!(kind, Content::Listeners(..) | Content::Own);
        let (draft, none) = (&self.draft, BTreeSet::new());
        let reader = Reader {
            folder,
            opt_outs,
            may_hold: &|id_type, key| draft.may_hold(id_type, key),
            segment_ids,
            taxonomy: if is_judged_by_taxonomy { &self.taxonomy().map_err(Delay::Failed)?.0 } else { &none },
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
        let is_retired =
            |id_type: &IdType| self.ledger.retired.get(id_type).is_some_and(|last| arrival.order().day <= *last);
        payload.runs.retain(|(id_type, _)| !is_retired(id_type));
        payload.floor = self.replaces_all(kind).is_some() || self.replaces_every_type(kind);
        // A delivery with no rows still replaces all, so it needs a run.
        if payload.floor && payload.runs.is_empty() && verdict.is_usable() {
            let empty =
                Sorter::new(folder, opt_outs, 0, None).finish().map_err(|error| Delay::Failed(error.to_string()))?;
            for id_type in self.replaced_types(kind) {
                payload.runs.push((id_type.clone(), empty.clone()));
            }
        }
        // A team's own day may be refused unread for its columns, which a setting mends.
        let is_own = *kind == Content::Own;
        let judged_by = match verdict {
            Verdict::Archived(_) => ARCHIVED.into(),
            Verdict::Suspect(_) | Verdict::Faulty(_) if is_judged_by_taxonomy && (!content.is_empty() || is_own) => {
                self.grounds().map_err(Delay::Failed)?
            }
            _ => String::new(),
        };
        let (rows, bad_rows, findings) = (tally.rows, tally.count(Kind::Bad), tally.findings);
        let reading = Reading { content, rows, bad_rows, findings, visits, id_types, judged_by, ..Reading::default() };
        Ok(((reading, verdict), payload))
    }

    fn record(&mut self, unit: &[&Arrival], decided: Vec<Next>, mut payloads: Vec<Payload>, occasion: Occasion) {
        for Next { member, mut state, applies } in decided {
            let (arrival, payload) = (unit[member], std::mem::take(&mut payloads[member]));
            if applies && let State::Applied { reading, .. } = &mut state {
                if !payload.runs.is_empty()
                    && let Some(note) = self.expiry_note(arrival.order().day)
                {
                    reading.notes.push(note);
                }
                self.applied.insert(arrival.path().to_owned(), payload.named.clone());
                self.draft.put(arrival.order(), payload);
            }
            // An archived file is tried at every scan. While nothing changes, its row is not written or logged again.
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
