//! One feed as plain BTreeMaps. It has no table, live map or ledger: every answer is folded afresh.

use std::collections::{BTreeMap, BTreeSet};

pub const HISTORY_DAYS: i32 = 2;

/// Listener, then segment, then day.
type Listeners = BTreeMap<u8, BTreeMap<u8, i32>>;

/// The fields are in the order that files take effect in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub day: i32,
    pub kind: Kind,
    pub volume: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Full,
    Incremental,
    LiveRamp,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub listener: u8,
    /// In an incremental file: whether it starts with `+`.
    pub adds: bool,
    pub segments: BTreeSet<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Unread,
    Applied,
    Held,
    Rejected,
    Withdrawn,
}

#[derive(Clone)]
struct Run {
    rows: Vec<Row>,
    applied_fold: i32,
    withdrawn: bool,
}

#[derive(Default)]
pub struct Feed {
    pub replace_all: bool,
    pub inbox: BTreeMap<Name, (Vec<Row>, State)>,
    pub erased: BTreeSet<u8>,
    ttl_days: i32,
    folds: i32,
    runs: BTreeMap<Name, Run>,
    checkpoint: Listeners,
    folded: BTreeSet<Name>,
    folded_through: Option<Name>,
    expired_folds: i32,
}

impl Feed {
    pub fn scan(&mut self, today: i32, ttl_days: i32, is_new_day: bool) {
        self.folds += i32::from(is_new_day);
        if std::mem::replace(&mut self.ttl_days, ttl_days) != ttl_days {
            self.expired_folds = 0;
            self.runs.values_mut().for_each(|run| run.applied_fold = self.folds);
        }
        let unread = self.inbox.iter().filter(|(name, (_, state))| *state == State::Unread && name.day <= today + 1);
        unread.map(|(name, _)| *name).collect::<Vec<_>>().into_iter().for_each(|name| self.apply(name, today, false));
        if is_new_day {
            self.fold_daily(today);
        }
    }

    pub fn apply(&mut self, name: Name, today: i32, released: bool) {
        let rows = self.inbox[&name].0.clone();
        let is_late = name.kind != Kind::LiveRamp && Some(name) <= self.folded_through;
        let state = if is_late || self.folded.contains(&name) {
            State::Rejected
        } else if self.replace_all && name.kind == Kind::Full && !released && self.drops_most(name, &rows, today) {
            State::Held
        } else {
            self.runs.insert(name, Run { rows, applied_fold: self.folds, withdrawn: false });
            State::Applied
        };
        self.inbox.entry(name).and_modify(|file| file.1 = state);
    }

    /// Returns whether it could be.
    pub fn withdraw(&mut self, name: Name) -> bool {
        let Some(run) = self.runs.get_mut(&name) else { return false };
        (run.withdrawn, run.applied_fold) = (true, self.folds);
        self.inbox.entry(name).and_modify(|file| file.1 = State::Withdrawn);
        true
    }

    pub fn answers(&self, today: i32) -> BTreeMap<u8, BTreeSet<u8>> {
        self.unexpired(self.fold(|_| true), today)
    }

    fn unexpired(&self, listeners: Listeners, today: i32) -> BTreeMap<u8, BTreeSet<u8>> {
        let served = |segments: BTreeMap<u8, i32>| segments.into_iter().filter(|(_, day)| day + self.ttl_days >= today);
        let listeners =
            listeners.into_iter().map(|(listener, all)| (listener, served(all).map(|pair| pair.0).collect()));
        listeners
            .filter(|(listener, segments): &(u8, BTreeSet<u8>)| !segments.is_empty() && !self.erased.contains(listener))
            .collect()
    }

    fn drops_most(&self, name: Name, rows: &[Row], today: i32) -> bool {
        let before = self.unexpired(self.fold(|other| other < name), today.min(name.day));
        before.keys().filter(|listener| rows.iter().all(|row| row.listener != **listener)).count() * 2 > before.len()
    }

    fn fold(&self, wanted: impl Fn(Name) -> bool) -> Listeners {
        let mut listeners = self.checkpoint.clone();
        for (name, run) in self.runs.iter().filter(|(name, run)| wanted(**name) && !run.withdrawn) {
            if name.kind == Kind::Full {
                listeners
                    .retain(|listener, _| !self.replace_all && run.rows.iter().all(|row| row.listener != *listener));
            }
            for row in &run.rows {
                let segments = listeners.entry(row.listener).or_default();
                let named = row.segments.iter().map(|&segment| (segment, name.day));
                let is_expired = segments.values().all(|day| day + self.ttl_days < name.day);
                match name.kind {
                    Kind::LiveRamp => {
                        named.for_each(|(segment, day)| {
                            _ = segments.insert(segment, day.max(*segments.get(&segment).unwrap_or(&day)))
                        });
                        continue;
                    }
                    Kind::Incremental if !row.adds && is_expired => continue,
                    Kind::Incremental if !row.adds => segments.retain(|segment, _| !row.segments.contains(segment)),
                    Kind::Incremental if is_expired => *segments = named.collect(),
                    Kind::Incremental | Kind::Full => segments.extend(named),
                }
                segments.values_mut().for_each(|day| *day = name.day);
            }
        }
        listeners
    }

    fn fold_daily(&mut self, today: i32) {
        let folds = self.folds;
        let old = |name: &Name, run: &Run| name.day + HISTORY_DAYS < today && folds - run.applied_fold > HISTORY_DAYS;
        self.runs.retain(|name, run| !(run.withdrawn && old(name, run)));
        let leading = self.runs.iter().filter(|(_, run)| !run.withdrawn).take_while(|(name, run)| old(name, run));
        let leading: Vec<Name> = leading.map(|(name, _)| *name).collect();
        if let Some(&last) = leading.last() {
            self.checkpoint = self.fold(|name| name <= last);
            self.checkpoint
                .values_mut()
                .for_each(|segments| segments.retain(|_, day| *day + self.ttl_days >= last.day));
            self.runs.retain(|name, _| !leading.contains(name));
            self.folded.extend(leading);
            self.folded_through = self.folded_through.max(Some(last));
        }
        self.expired_folds =
            if self.runs.is_empty() && self.answers(today).is_empty() { self.expired_folds + 1 } else { 0 };
        if self.expired_folds >= HISTORY_DAYS {
            (self.checkpoint, self.folded_through, self.expired_folds) = Default::default();
        }
    }
}
