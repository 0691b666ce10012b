//! Decides what becomes of a unit: the deliveries that are applied, held and withdrawn together.
//!
//! [`decide`] is a pure function. Where it lacks a fact that takes work to find, it says which, and is asked again.

use std::collections::BTreeSet;

use super::arrival::first_skipped;
use super::reader::Verdict;
use super::row::{Aside, Reading, Row, State};
use crate::formats::layout::Named;
use crate::model::{DeliveryState, IdType, shell_word};

/// Why a unit is looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Occasion {
    /// A scan, which reads only what is new.
    Scan,
    /// A scan that finds that a refused file has left, which may mend the rest of its day.
    Departure,
    /// An operator lets it in.
    Release,
}

/// All that is known of a unit.
pub(super) struct Facts<'a> {
    pub occasion: Occasion,
    pub members: Vec<Member<'a>>,
    /// Set if the unit replaces all: a day's full files of one id type, or a day of a team's own files.
    pub whole_day: Option<WholeDay>,
}

/// One delivery of a unit.
pub(super) struct Member<'a> {
    pub named: &'a Named,
    pub row: Option<&'a Row>,
    /// It is new or has changed, or the occasion calls for another look.
    pub is_wanted: bool,
    /// A later file is final, and the order matters.
    pub is_too_late: bool,
    /// During a rebuild: the hash of the content that an operator had released.
    pub released: Option<&'a str>,
    /// Once it has been read: what its bytes alone say.
    pub found: Option<(Reading, Verdict)>,
}

pub(super) struct WholeDay {
    /// The day's volumes that the store has already.
    pub stored_volumes: BTreeSet<u64>,
    /// Once counted: how many unexpired listeners the day would drop, and of how many.
    pub dropped: Option<(u64, u64)>,
    /// The same for one of several id types, if it is large and would lose most of its listeners.
    pub emptied_type: Option<(IdType, u64, u64)>,
}

/// What [`decide`] answers. The numbers are indexes into [`Facts::members`].
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// Read these, and ask again.
    Read(Vec<usize>),
    /// Count whom the day would drop with the new runs of these, and ask again.
    CountDropped(Vec<usize>),
    /// The unit is decided. Members that are not listed stay as they are.
    Record(Vec<Next>),
}

/// What becomes of one member.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Next {
    pub member: usize,
    pub state: State,
    /// Whether what was read is to be put in the store.
    pub applies: bool,
}

pub(super) fn decide(facts: &Facts) -> Decision {
    let (members, is_release) = (&facts.members, facts.occasion == Occasion::Release);
    let those = |holds: &dyn Fn(&Member) -> bool| Vec::from_iter((0..members.len()).filter(|&at| holds(&members[at])));
    let unread = those(&|member| member.is_wanted && member.found.is_none());
    if !unread.is_empty() {
        return Decision::Read(unread);
    }

    // A correction to a withdrawn day brings all of it back. A mere further volume does not.
    let comes_back =
        members.iter().any(|member| member.is_new(is_release) && member.is_withdrawn() && member.is_readable());
    // A day that replaces all is judged as a whole, so its members that are not applied join in with what is new.
    let joins_in =
        |member: &Member| match member.row {
            Some(row) if facts.whole_day.is_some() && row.outcome() != DeliveryState::Applied => {
                if member.is_withdrawn() { comes_back } else { !(member.is_wanted && member.is_as_applied(is_release)) }
            }
            _ => false,
        };
    let judged = those(&|member| member.is_new(is_release) || joins_in(member));
    let unread = those(&|member| joins_in(member) && member.found.is_none());
    if !unread.is_empty() {
        return Decision::Read(unread);
    }

    let verdicts: Vec<Verdict> = judged.iter().map(|&at| members[at].verdict()).collect();
    let released = is_release || judged.iter().any(|&at| members[at].was_released());
    let usable =
        Vec::from_iter(judged.iter().zip(&verdicts).filter(|(_, verdict)| verdict.is_usable()).map(|(&at, _)| at));
    // An operator's release is counted too, for its report. A rebuild of what was released earlier is not.
    let day = facts.whole_day.as_ref().filter(|_| !usable.is_empty() && (is_release || !released));
    if day.is_some_and(|day| day.dropped.is_none()) {
        return Decision::CountDropped(usable);
    }
    let dropped = day.and_then(|day| day.dropped);
    let refused = judged.iter().zip(&verdicts).find(|(_, verdict)| **verdict != Verdict::Good);
    let refused = refused.map(|(&at, _)| &members[at]);
    let suspicion = day.filter(|_| !released).and_then(|day| why_day_is_held(members, day, refused, comes_back));

    let unchanged = those(&|member| member.is_wanted).into_iter().filter(|at| judged.binary_search(at).is_err());
    let mut next: Vec<_> = unchanged.map(|at| members[at].unchanged(at, is_release)).collect();
    for (&at, verdict) in judged.iter().zip(verdicts) {
        let verdict = match (verdict, &suspicion) {
            (Verdict::Suspect(_), _) if released => Verdict::Good,
            (Verdict::Good, Some(reason)) => Verdict::Suspect(reason.clone()),
            (verdict, _) => verdict,
        };
        next.push(members[at].judged(at, verdict, released, dropped));
    }
    Decision::Record(next)
}

/// Why a day that has been counted should not replace all. `refused` is its first member whose verdict is not good.
fn why_day_is_held(members: &[Member], day: &WholeDay, refused: Option<&Member>, comes_back: bool) -> Option<String> {
    let (dropped, all) = day.dropped?;
    if !comes_back && members.iter().any(Member::is_withdrawn) {
        return Some("the day's other full files are withdrawn".into());
    }
    let volumes = members.iter().map(|member| member.named.order.volume).chain(day.stored_volumes.clone()).collect();
    if let Some(reason) = why_day_is_incomplete(refused.map(|member| member.named.order.path.as_str()), &volumes) {
        return Some(reason);
    }
    if dropped * 2 > all {
        return Some(format!("the day's full files would drop {dropped} of {all} unexpired listeners, more than half"));
    }
    let (id_type, dropped, all) = day.emptied_type.as_ref()?;
    Some(format!("the day's files would drop {dropped} of {all} unexpired {id_type} listeners, more than half"))
}

/// Why a day's full files may not replace all, if the one at `refused` cannot be applied or `volumes` has a gap.
pub fn why_day_is_incomplete(refused: Option<&str>, volumes: &BTreeSet<u64>) -> Option<String> {
    let fault = match refused {
        Some(path) => format!("{path} cannot be applied"),
        None => format!("volume {} is missing", first_skipped(volumes)?),
    };
    Some(format!("a day's full files replace all together, and {fault}; have the partner send it again"))
}

impl Member<'_> {
    fn state(&self) -> State {
        self.row.map(|row| row.state.clone()).unwrap_or_default()
    }

    fn is_withdrawn(&self) -> bool {
        self.row.is_some_and(|row| row.state.is_withdrawn())
    }

    fn is_readable(&self) -> bool {
        self.found.as_ref().is_none_or(|(_, verdict)| verdict.is_usable())
    }

    fn has_content(&self, hash: &str) -> bool {
        !hash.is_empty() && self.found.as_ref().is_some_and(|(found, _)| found.content == hash)
    }

    fn was_released(&self) -> bool {
        self.released.is_some_and(|hash| self.has_content(hash))
    }

    /// Whether it has the content that was applied. Releasing that, once it is withdrawn, applies it anew.
    fn is_as_applied(&self, is_release: bool) -> bool {
        let applied =
            self.row.and_then(|row| if is_release { row.state.in_effect() } else { row.state.once_applied() });
        applied.is_some_and(|applied| self.has_content(&applied.content))
    }

    /// Whether it has content that nobody has decided on yet.
    fn is_new(&self, is_release: bool) -> bool {
        let is_as_withdrawn = match self.row.and_then(|row| row.state.aside()) {
            Some(Aside::Withdrawn(withdrawn)) => !is_release && self.has_content(&withdrawn.content),
            _ => false,
        };
        self.is_wanted && !self.is_as_applied(is_release) && !is_as_withdrawn
    }

    /// Adds to the verdict on its bytes what the feed's past has to say.
    fn verdict(&self) -> Verdict {
        let Some((reading, verdict)) = &self.found else { return Verdict::Good };
        let rebuild = format!("to take it in, run: segmentd rebuild {}", shell_word(&self.named.feed));
        let earlier_rows = self.row.and_then(|row| row.state.in_effect()).map_or(0, Reading::usable_rows);
        match verdict {
            Verdict::Faulty(_) => verdict.clone(),
            _ if self.row.is_some_and(|row| row.state.is_final()) => Verdict::Faulty(format!(
                "it has changed, but its earlier self is past history_days and final; {rebuild}"
            )),
            _ if self.is_too_late => {
                Verdict::Faulty(format!("it is too late: a later file is past history_days and final; {rebuild}"))
            }
            Verdict::Good if reading.usable_rows() == 0 && earlier_rows > 0 => {
                Verdict::Suspect(format!("it has no rows, where its earlier self had {earlier_rows}"))
            }
            _ => verdict.clone(),
        }
    }

    /// What becomes of a member that was read and has nothing new. If it is back to its applied content, its correction
    /// is forgotten.
    fn unchanged(&self, member: usize, is_release: bool) -> Next {
        let state = if self.is_as_applied(is_release) { self.state().uncorrected() } else { self.state() };
        Next { member, state, applies: false }
    }

    /// What becomes of a member with this verdict. `dropped` is how many listeners its day would drop, and of how many,
    /// if it replaces all.
    fn judged(&self, member: usize, verdict: Verdict, released: bool, dropped: Option<(u64, u64)>) -> Next {
        let dropped = dropped.map(|(dropped, all)| format!("{dropped} of {all} unexpired listeners"));
        let mut reading = self.found.as_ref().map(|(reading, _)| reading.clone()).unwrap_or_default();
        let stays = if self.row.is_some_and(Row::is_in_effect) { " Its earlier self stays." } else { "" };
        let aside = match verdict {
            Verdict::Good => {
                reading.judged_by.clear();
                if released && let Some(dropped) = dropped {
                    reading.notes.push(format!("its day dropped {dropped}"));
                }
                let state = State::Applied { reading, released, is_final: false, correction: None };
                return Next { member, state, applies: true };
            }
            Verdict::Suspect(reason) => {
                let path = shell_word(&self.named.order.path);
                let cost = dropped.map(|dropped| format!(" which would drop {dropped},")).unwrap_or_default();
                let reason = format!("{reason}.{stays} To apply it as it is,{cost} run: segmentd release {path}");
                Aside::Held { reading, reason }
            }
            Verdict::Archived(cause) => Aside::Held {
                reading,
                reason: format!(
                    "{cause}.{stays} Each scan tries it again, and says if it has become too late for anything but a rebuild; to do without it, withdraw it"
                ),
            },
            Verdict::Faulty(reason) => {
                let reason = if stays.is_empty() { reason } else { format!("{reason}.{stays}") };
                Aside::Rejected { reading, reason, released: released && self.is_readable() }
            }
        };
        Next { member, state: self.state().with_aside(aside), applies: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ingest::row::parse_path;

    fn volume(number: u32) -> Named {
        parse_path(&format!("prod/Acme/1/segments/20270101/full.20270101.{number}.gaid.tsv.gz")).unwrap()
    }

    fn found(content: &str) -> Option<(Reading, Verdict)> {
        Some((Reading { content: content.into(), rows: 1, ..Reading::default() }, Verdict::Good))
    }

    fn outcomes(facts: &Facts) -> Vec<DeliveryState> {
        let Decision::Record(next) = decide(facts) else { panic!("it asks for more") };
        let row = |next: Next| Row { named: volume(1), inbox: 0, seen: vec![], state: next.state };
        next.into_iter().map(|next| row(next).outcome()).collect()
    }

    #[test]
    fn a_corrected_volume_brings_back_its_withdrawn_day_unless_that_drops_most_listeners() {
        let rows = [1, 2].map(|number| {
            let state = State::Withdrawn { reading: found("old").unwrap().0, released: false, correction: None };
            Row { named: volume(number), inbox: 0, seen: vec![], state }
        });
        let member = |row| Member {
            named: &rows[0].named,
            row,
            is_wanted: false,
            is_too_late: false,
            released: None,
            found: None,
        };
        let members = rows.iter().map(|row| Member { named: &row.named, ..member(Some(row)) }).collect();
        let whole_day = Some(WholeDay { stored_volumes: BTreeSet::new(), dropped: None, emptied_type: None });
        let mut facts = Facts { occasion: Occasion::Scan, members, whole_day };

        facts.members[0].is_wanted = true;
        assert_eq!(decide(&facts), Decision::Read(vec![0]));
        facts.members[0].found = found("old");
        assert_eq!(outcomes(&facts), [DeliveryState::Withdrawn]);

        facts.members[0].found = found("new");
        assert_eq!(decide(&facts), Decision::Read(vec![1]));
        facts.members[1].found = found("old");
        assert_eq!(decide(&facts), Decision::CountDropped(vec![0, 1]));
        for (dropped, outcome) in [(5, DeliveryState::Applied), (6, DeliveryState::Held)] {
            facts.whole_day.as_mut().unwrap().dropped = Some((dropped, 10));
            assert_eq!(outcomes(&facts), [outcome; 2]);
        }
    }
}
