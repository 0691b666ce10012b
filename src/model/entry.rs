//! A listener's state, and the one function that applies a record to it.

use super::coding::{Coded, Head, Op, write_group};
use super::day::Day;
use super::segment::SegmentNo;

/// A listener's segments in one dataset: groups with no segment in common, newest first, none of them empty.
///
/// One value is reused from listener to listener, so that its buffers are.
#[derive(Default)]
pub struct Entry {
    bytes: Vec<u8>,
    spare: Vec<u8>,
    held: Vec<SegmentNo>,
    named: Vec<SegmentNo>,
    joined: Vec<SegmentNo>,
}

/// What a delivery did to one listener, as seen on the delivery's day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Same,
    Changed,
    Added,
}

impl Entry {
    #[inline]
    pub fn reset(&mut self, to: Coded) {
        self.bytes.clear();
        self.bytes.extend_from_slice(to.bytes());
    }

    /// Adds a group that is older than those it has.
    pub fn push_group(&mut self, day: Day, numbers: impl Iterator<Item = SegmentNo>) {
        self.held.clear();
        self.held.extend(numbers);
        write_held(&mut self.bytes, day, &self.held);
    }

    #[inline]
    pub fn coded(&self) -> Coded<'_> {
        Coded::new(&self.bytes)
    }

    /// Applies one listener's records from one run. What is dated before `cutoff` had expired by the run's day.
    #[inline]
    pub fn apply(&mut self, mut records: Coded, cutoff: Day) -> Effect {
        let is_alive = |entry: &Entry| entry.coded().head().is_some_and(|head| head.day >= cutoff);
        let (was_alive, mut changed) = (is_alive(self), false);
        while let Some(head) = records.head() {
            // A Set is always a listener's only record in its run.
            let rest = if head.op == Op::Set { Coded::default() } else { records.skip(head) };
            let record = records.before(rest);
            changed |= match (head.op, is_alive(self)) {
                (Op::Set, _) | (Op::Add, false) => self.replace(record, head),
                (Op::Stamp, _) if self.bytes.is_empty() => self.replace(record, head),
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

    /// Forgets the groups dated before `cutoff`.
    #[inline]
    pub fn expire(&mut self, cutoff: Day) {
        let mut rest = self.coded();
        while let Some(head) = rest.head().filter(|head| head.day >= cutoff) {
            rest = if head.op == Op::Stamp { rest.skip(head) } else { Coded::default() };
        }
        self.bytes.truncate(self.bytes.len() - rest.bytes().len());
    }

    #[inline]
    fn replace(&mut self, record: Coded, head: Head) -> bool {
        let same = self.coded().head().is_some_and(|old| self.coded().numbers(old) == record.numbers(head));
        self.reset(if head.is_empty() { Coded::default() } else { record });
        !same
    }

    fn edit(&mut self, record: Coded, head: Head) -> bool {
        self.held.clear();
        Coded::new(&self.bytes).read_since(Day(0), &mut self.held);
        self.named.clear();
        record.read(head, &mut self.named);
        let count = self.held.len();
        if head.op == Op::Add {
            unite(&mut self.held, &self.named);
        } else {
            subtract(&mut self.held, &self.named);
        }
        self.bytes.clear();
        write_held(&mut self.bytes, head.day, &self.held);
        self.held.len() != count
    }

    fn stamp(&mut self, record: Coded, head: Head, cutoff: Day) -> bool {
        let Entry { bytes, spare, held, named, joined } = self;
        named.clear();
        record.read(head, named);
        // `joined` becomes the group of the record's day.
        joined.clone_from(named);
        spare.clear();
        let (mut rest, mut already_held) = (Coded::new(bytes), 0);
        while let Some(group) = rest.head() {
            held.clear();
            let from = rest;
            rest = from.read(group, held);
            let count = held.len();
            if group.day > head.day {
                subtract(joined, held);
            }
            subtract(held, named);
            already_held += if group.day >= cutoff { count - held.len() } else { 0 };
            if group.day == head.day {
                unite(joined, held);
                continue;
            }
            if group.day < head.day {
                write_held(spare, head.day, joined);
                joined.clear();
            }
            if group.day > head.day || held.len() == count {
                spare.extend_from_slice(from.before(rest).bytes());
            } else {
                write_held(spare, group.day, held);
            }
        }
        write_held(spare, head.day, joined);
        std::mem::swap(bytes, spare);
        already_held < named.len()
    }
}

impl Coded<'_> {
    /// Appends an entry's segments that are dated `cutoff` or later.
    #[inline(always)]
    pub fn read_since(mut self, cutoff: Day, out: &mut Vec<SegmentNo>) {
        while let Some(head) = self.head().filter(|head| head.day >= cutoff) {
            self = self.read(head, out);
        }
    }

    /// Visits each group, with its numbers in `numbers`.
    pub fn for_each_group(mut self, numbers: &mut Vec<SegmentNo>, mut visit: impl FnMut(Head, &[SegmentNo])) {
        while let Some(head) = self.head() {
            numbers.clear();
            self = self.read(head, numbers);
            visit(head, numbers);
        }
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

/// Only a group marked Stamp may have others after it, which lets `expire` stop at the first of any other kind.
fn write_held(out: &mut Vec<u8>, day: Day, numbers: &[SegmentNo]) {
    if !numbers.is_empty() {
        write_group(out, Op::Stamp, day, numbers);
    }
}

fn unite(into: &mut Vec<SegmentNo>, other: &[SegmentNo]) {
    into.extend_from_slice(other);
    into.sort();
    into.dedup();
}

fn subtract(from: &mut Vec<SegmentNo>, other: &[SegmentNo]) {
    from.retain(|number| other.binary_search(number).is_err());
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
        let effect = entry.apply(Coded::new(&records(&[(op, day, numbers)])), Day(day).minus(35));
        let mut groups = vec![];
        entry.coded().for_each_group(&mut vec![], |head, numbers| {
            groups.push((head.day.0, numbers.iter().map(|number| number.0).collect()));
        });
        (effect, groups)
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
    fn a_repeated_listener_is_reduced() {
        let mut out = vec![];
        let rows = records(&[(Op::Remove, 7, &[1, 5]), (Op::Add, 7, &[1, 2]), (Op::Remove, 7, &[2])]);
        coalesce(Coded::new(&rows), &mut out);
        assert_eq!(out, records(&[(Op::Add, 7, &[1]), (Op::Remove, 7, &[2, 5])]));
    }
}
