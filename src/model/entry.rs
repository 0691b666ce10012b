//! A listener's state, and the one function that applies a record to it.

use super::coding::{Coded, Head, Op, write_dated, write_group};
use super::day::Day;
use super::segment::{SegmentNo, sort_distinct};

/// A listener's segments in one dataset, each with its day.
///
/// Most listeners are only passed on or replaced, so their bytes are borrowed until a record has to change them. One
/// value is reused from listener to listener, so that its buffers are allocated only once.
#[derive(Default)]
pub struct Entry<'a> {
    /// Groups with no segment in common, newest first, none of them empty. If it is `None`, `dated` has the segments.
    borrowed: Option<Coded<'a>>,
    /// The decoded segments, sorted by number. It is out of date while `borrowed` is set.
    dated: Vec<(SegmentNo, Day)>,
    newest: Option<Day>,
    /// Working space, as is `bytes`.
    numbers: Vec<SegmentNo>,
    bytes: Vec<u8>,
}

/// What a delivery did to one listener, as seen on the delivery's day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Same,
    Changed,
    Added,
}

impl<'a> Entry<'a> {
    #[inline(always)]
    pub fn reset(&mut self, to: Coded<'a>) {
        self.borrowed = Some(to);
        self.newest = to.head().map(|head| head.day);
    }

    /// Starts again from these segments. They may come in any order, but none may come twice.
    pub fn reset_dated(&mut self, dated: impl Iterator<Item = (SegmentNo, Day)>) {
        self.borrowed = None;
        self.dated.clear();
        self.dated.extend(dated);
        self.dated.sort_unstable();
        self.newest = self.dated.iter().map(|(_, day)| *day).max();
    }

    /// The day of its newest segment, if it has any.
    #[inline(always)]
    pub fn newest(&self) -> Option<Day> {
        self.newest
    }

    #[inline(always)]
    pub fn coded(&mut self) -> Coded<'_> {
        if let Some(coded) = self.borrowed {
            return coded;
        }
        self.bytes.clear();
        write_dated(&mut self.bytes, &self.dated, &mut self.numbers);
        Coded::new(&self.bytes)
    }

    /// Its segments by number, each with its day.
    pub fn dated(&mut self) -> &[(SegmentNo, Day)] {
        if let Some(coded) = self.borrowed.take() {
            self.dated.clear();
            coded.for_each_dated(&mut self.numbers, |number, day| self.dated.push((number, day)));
            self.dated.sort_unstable();
        }
        &self.dated
    }

    /// Applies one listener's records from one run. What is dated before `cutoff` had expired by the run's day.
    #[inline(always)]
    pub fn apply(&mut self, mut records: Coded<'a>, cutoff: Day) -> Effect {
        let is_alive = |entry: &Entry| entry.newest >= Some(cutoff);
        let (was_alive, mut changed) = (is_alive(self), false);
        while let Some(head) = records.head() {
            let (record, rest) = records.split(head);
            changed |= match (head.op, is_alive(self)) {
                (Op::Set, _) | (Op::Add, false) => self.replace(record, head),
                (Op::Stamp, _) if self.newest.is_none() => self.replace(record, head),
                (Op::Stamp, _) => self.stamp(record, head, cutoff),
                (Op::Add | Op::Remove, true) => self.edit(record, head),
                (Op::Remove, false) => false,
            };
            records = rest;
        }
        match was_alive {
            false if is_alive(self) => Effect::Added,
            true if changed => Effect::Changed,
            _ => Effect::Same,
        }
    }

    /// Forgets the segments dated before `cutoff`.
    #[inline(always)]
    pub fn expire(&mut self, cutoff: Day) {
        if self.newest < Some(cutoff) {
            return self.reset(Coded::default());
        }
        if let Some(mut rest) = self.borrowed {
            while let Some(head) = rest.head().filter(|head| head.oldest >= cutoff) {
                (_, rest) = rest.split(head);
            }
            if rest.head().is_none() {
                return;
            }
        }
        self.dated();
        self.dated.retain(|(_, day)| *day >= cutoff);
    }

    /// Makes the record's segments the listener's only ones. It returns whether they differ from those before.
    #[inline(always)]
    fn replace(&mut self, record: Coded<'a>, head: Head) -> bool {
        let is_same = self.newest.is_some() && {
            let old = self.coded();
            old.head().is_some_and(|own| own.count == head.count && old.list(own).is_same(record.list(head)))
        };
        self.borrowed = Some(if head.count == 0 { Coded::default() } else { record });
        self.newest = (head.count > 0).then_some(head.day);
        !is_same
    }

    /// Applies an Add or a Remove, which dates every segment anew. It returns whether any segment came or went.
    fn edit(&mut self, record: Coded, head: Head) -> bool {
        let count = self.dated().len();
        self.numbers.clear();
        record.read(head, &mut self.numbers);
        if head.op == Op::Add {
            self.add_numbers(head.day, head.day);
        } else {
            self.dated.retain(|(number, _)| self.numbers.binary_search(number).is_err());
        }
        self.dated.iter_mut().for_each(|(_, day)| *day = head.day);
        self.newest = (!self.dated.is_empty()).then_some(head.day);
        self.dated.len() != count
    }

    /// Applies a Stamp. It returns whether any of its segments was missing or had expired.
    fn stamp(&mut self, record: Coded, head: Head, cutoff: Day) -> bool {
        self.dated();
        self.numbers.clear();
        record.read(head, &mut self.numbers);
        self.newest = self.newest.max((head.count > 0).then_some(head.day));
        self.add_numbers(head.day, cutoff) < head.count
    }

    /// Puts each of `self.numbers` in `self.dated` with this day, unless it is there with a later one. It returns how
    /// many were already there, dated `cutoff` or later.
    fn add_numbers(&mut self, day: Day, cutoff: Day) -> usize {
        let (count, mut already_held) = (self.dated.len(), 0);
        for &number in &self.numbers {
            match self.dated[..count].binary_search_by_key(&number, |(number, _)| *number) {
                Ok(at) => {
                    let own_day = &mut self.dated[at].1;
                    already_held += usize::from(*own_day >= cutoff);
                    *own_day = day.max(*own_day);
                }
                Err(at) if self.numbers.len() == 1 => self.dated.insert(at, (number, day)),
                Err(_) => self.dated.push((number, day)),
            }
        }
        if self.numbers.len() > 1 && self.dated.len() > count {
            self.dated.sort_by_key(|(number, _)| *number);
        }
        already_held
    }
}

/// Reduces one listener's records from one delivery to the fewest that have the same effect, so that a listener who
/// is repeated costs no more than its rows. Sets are joined; among Adds and Removes a segment's last one counts.
pub fn coalesce(records: Coded, out: &mut Vec<u8>) {
    let Some(first) = records.head() else { return };
    let (mut mentions, mut numbers, mut adds) = (vec![], vec![], false);
    records.for_each_group(&mut numbers, |head, numbers| {
        adds |= head.op == Op::Add;
        mentions.extend(numbers.iter().map(|&number| (number, head.day, head.op)));
    });
    mentions.reverse();
    mentions.sort_by_key(|&(number, day, _)| (number, std::cmp::Reverse(day)));
    mentions.dedup_by_key(|mention| mention.0);
    let mut write = |op: Op, day: Day| {
        numbers.clear();
        numbers.extend(mentions.iter().filter(|mention| (mention.1, mention.2) == (day, op)).map(|mention| mention.0));
        write_group(out, op, day, &numbers);
    };
    match first.op {
        Op::Set => write(Op::Set, first.day),
        Op::Add | Op::Remove => {
            if adds {
                write(Op::Add, first.day);
            }
            write(Op::Remove, first.day);
        }
        Op::Stamp => {
            let days: std::collections::BTreeSet<_> = mentions.iter().map(|mention| mention.1).collect();
            days.into_iter().rev().for_each(|day| write(Op::Stamp, day));
        }
    }
}

/// A short cut to what [`coalesce`] gives, for records that each set or stamp some segments on one and the same day.
/// For any others it writes nothing, and returns false. `numbers` is working space.
#[inline(always)]
pub fn join_alike<'a>(
    records: impl Iterator<Item = Coded<'a>>,
    numbers: &mut Vec<SegmentNo>,
    out: &mut Vec<u8>,
) -> bool {
    let mut shared = None;
    numbers.clear();
    for record in records {
        let Some(head) = record.head().filter(|head| matches!(head.op, Op::Set | Op::Stamp)) else { return false };
        let first = *shared.get_or_insert((head.op, head.day));
        if (head.op, head.day) != first {
            return false;
        }
        let later_groups = record.read(head, numbers);
        if later_groups.head().is_some() {
            return false;
        }
    }
    let Some((op, day)) = shared.filter(|_| !numbers.is_empty()) else { return false };
    sort_distinct(numbers);
    write_group(out, op, day, numbers);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn records(list: &[(Op, u16, &[u32])]) -> Vec<u8> {
        let mut bytes = vec![];
        for (op, day, numbers) in list {
            write_group(&mut bytes, *op, Day(*day), &numbers.iter().map(|&n| SegmentNo(n)).collect::<Vec<_>>());
        }
        bytes
    }

    fn apply(entry: &mut Entry, op: Op, day: u16, numbers: &[u32]) -> (Effect, Vec<(u16, Vec<u32>)>) {
        let record = Coded::new(records(&[(op, day, numbers)]).leak());
        let (effect, mut groups) = (entry.apply(record, Day(day).minus(35)), std::collections::BTreeMap::new());
        entry.coded().for_each_dated(&mut vec![], |number, day| groups.entry(day.0).or_insert(vec![]).push(number.0));
        (effect, groups.into_iter().rev().collect())
    }

    #[test]
    fn triton_rows_date_the_whole_listener() {
        let entry = &mut Entry::default();
        assert_eq!(apply(entry, Op::Remove, 99, &[1]), (Effect::Same, vec![]));
        assert_eq!(apply(entry, Op::Set, 100, &[1, 2]), (Effect::Added, vec![(100, vec![1, 2])]));
        assert_eq!(apply(entry, Op::Set, 101, &[1, 2]), (Effect::Same, vec![(101, vec![1, 2])]));
        assert_eq!(apply(entry, Op::Add, 136, &[3]), (Effect::Changed, vec![(136, vec![1, 2, 3])]));
        assert_eq!(apply(entry, Op::Remove, 137, &[9]), (Effect::Same, vec![(137, vec![1, 2, 3])]));
        assert_eq!(apply(entry, Op::Remove, 173, &[1]), (Effect::Same, vec![(137, vec![1, 2, 3])]));
        assert_eq!(apply(entry, Op::Add, 173, &[4]), (Effect::Added, vec![(173, vec![4])]));
        assert_eq!(apply(entry, Op::Set, 174, &[]), (Effect::Changed, vec![]));
    }

    #[test]
    fn stamps_date_only_what_they_name_and_never_backwards() {
        let entry = &mut Entry::default();
        assert_eq!(apply(entry, Op::Stamp, 100, &[1, 2]), (Effect::Added, vec![(100, vec![1, 2])]));
        assert_eq!(apply(entry, Op::Stamp, 105, &[2]), (Effect::Same, vec![(105, vec![2]), (100, vec![1])]));
        assert_eq!(apply(entry, Op::Stamp, 100, &[2, 3]), (Effect::Changed, vec![(105, vec![2]), (100, vec![1, 3])]));
        entry.expire(Day(101));
        assert_eq!(apply(entry, Op::Stamp, 90, &[2]), (Effect::Same, vec![(105, vec![2])]));
    }

    #[test]
    fn the_short_cut_joins_as_the_long_way_does_or_not_at_all() {
        let (mut random, mut joined) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let op = Op::ALL[random.usize(..4)];
            let row = |_| records(&[(op, 7 + random.u16(..9) / 8, &[1, 2, 3][random.usize(..4)..])]);
            let (rows, mut short, mut long) = ([0; 3].map(row), vec![], vec![]);
            coalesce(Coded::new(&rows.concat()), &mut long);
            let is_joined = join_alike(rows.iter().map(|row| Coded::new(row)), &mut vec![], &mut short);
            assert_eq!(short, if is_joined { long } else { vec![] });
            joined += usize::from(is_joined);
        }
        assert!(joined > 500);
    }

    #[test]
    fn a_repeated_listener_is_reduced() {
        let mut out = vec![];
        let rows = records(&[(Op::Remove, 7, &[1, 5]), (Op::Add, 7, &[1, 2]), (Op::Remove, 7, &[2])]);
        coalesce(Coded::new(&rows), &mut out);
        assert_eq!(out, records(&[(Op::Add, 7, &[1]), (Op::Remove, 7, &[2, 5])]));

        out.clear();
        coalesce(Coded::new(&records(&[(Op::Set, 7, &[]), (Op::Set, 7, &[5]), (Op::Set, 7, &[1])])), &mut out);
        assert_eq!(out, records(&[(Op::Set, 7, &[1, 5])]));
    }
}
