//! The bytes of a listener: groups of segment numbers that share a day. Runs and tables both hold them.

use super::blocks;
use super::day::Day;
use super::segment::SegmentNo;

/// Marks an aged group, where a plain group has its count. It is 0 as a two-byte varint, which [`write_varint`] never
/// writes.
const AGED_MARK: [u8; 2] = [0x80, 0];

/// What a record does to a listener. In a table, only a group that is marked `Stamp` may have others after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Op {
    /// The listener's segments become these.
    #[default]
    Set,
    /// Adds these, and dates the whole listener.
    Add,
    /// Removes these, and dates the whole listener.
    Remove,
    /// Adds these and dates only them, never backwards.
    Stamp,
}

/// Some groups, end to end; or one aged group; or one bare group.
///
/// ```text
/// group:  day: u16 │ varint: count << 2 | op │ a list of numbers, as in `blocks`
/// aged:   oldest day: u16 │ 0x80 0x00 │ a group with the newest day │ each number's age in days
/// ```
/// An age takes as many bits as the greatest needs. Only tables have aged groups, for listeners whose segments have
/// many different days. A bare group is only a list: a pack keeps its day, operation and count elsewhere.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coded<'a> {
    /// It may go on past `len`, which lets whole words be loaded and copied without a slow path.
    bytes: &'a [u8],
    len: u32,
    /// Its count is 0 unless the group is bare.
    bare: Bare,
}

/// The head of a bare group, which a pack keeps apart from the group's bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bare {
    pub day: Day,
    pub op: Op,
    pub count: u8,
}

/// A group's head. Its numbers are still to be read or skipped.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    /// The day of its newest segment.
    pub day: Day,
    /// The day of its oldest segment, which differs from `day` only in an aged group.
    pub oldest: Day,
    pub op: Op,
    pub count: usize,
    /// Where its list of numbers starts in the bytes.
    start: usize,
    /// Whether the group is bare or aged, so that no other can follow it.
    is_last: bool,
}

impl<'a> Coded<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Coded<'a> {
        Coded::prefix(bytes, bytes.len(), Bare::default())
    }

    /// The first `len` of `bytes`.
    #[inline(always)]
    pub fn prefix(bytes: &'a [u8], len: usize, bare: Bare) -> Coded<'a> {
        Coded { bytes, len: len.try_into().expect("one listener has less than 4 GiB"), bare }
    }

    /// The first group's head, or `None` if there is no group.
    #[inline(always)]
    pub fn head(self) -> Option<Head> {
        if self.bare.count > 0 {
            let Bare { day, op, count } = self.bare;
            return Some(Head { day, oldest: day, op, count: count.into(), start: 0, is_last: true });
        }
        if self.len == 0 {
            return None;
        }
        let day_at = |at| Day(blocks::load(self.bytes, 8 * at) as u16);
        let is_aged = self.bytes[2..].starts_with(&AGED_MARK);
        let at = if is_aged { 4 } else { 0 };
        let (tagged, start) = read_varint(self.bytes, at + 2);
        let op = Op::ALL[tagged & 3];
        Some(Head { day: day_at(at), oldest: day_at(0), op, count: tagged >> 2, start, is_last: is_aged })
    }

    /// Appends the first group's numbers to `out`, in order, and returns the groups after it.
    #[inline(always)]
    pub fn read(self, head: Head, out: &mut Vec<SegmentNo>) -> Coded<'a> {
        let len = blocks::read(&self.bytes[head.start..], head.count, SegmentNo::MAX, out);
        if head.is_last { Coded::default() } else { self.after(head.start + len) }
    }

    /// The first group by itself, and the groups after it. In a run or a table, a Set has none after it.
    #[inline(always)]
    pub fn split(self, head: Head) -> (Coded<'a>, Coded<'a>) {
        if head.is_last || head.op == Op::Set {
            return (self, Coded::default());
        }
        let len = head.start + blocks::skip(&self.bytes[head.start..], head.count);
        (Coded { len: len as u32, ..self }, self.after(len))
    }

    /// The first group's numbers as they are coded, with all that follows them. Equal sets have equal bytes.
    #[inline(always)]
    pub fn list(self, head: Head) -> Coded<'a> {
        self.after(head.start)
    }

    /// Appends an entry's segments that are dated `cutoff` or later. It may leave out those above `highest`, but
    /// if any segment is that new, it appends at least one.
    #[inline(always)]
    pub fn read_since(mut self, cutoff: Day, highest: SegmentNo, out: &mut Vec<SegmentNo>) {
        while let Some(head) = self.head().filter(|head| head.day >= cutoff) {
            if head.oldest < cutoff {
                return self.read_unexpired_of_aged(head, cutoff, out);
            }
            let highest = if head.is_last { highest } else { SegmentNo::MAX };
            let len = blocks::read(&self.bytes[head.start..], head.count, highest, out);
            if head.is_last {
                return;
            }
            self = self.after(head.start + len);
        }
    }

    /// Visits each of an entry's segments with its day. `numbers` is working space.
    #[inline]
    pub fn for_each_dated(mut self, numbers: &mut Vec<SegmentNo>, mut visit: impl FnMut(SegmentNo, Day)) {
        while let Some(head) = self.head() {
            numbers.clear();
            let (day_of, rest) = (self.days(head), self.read(head, numbers));
            numbers.iter().enumerate().for_each(|(at, number)| visit(*number, day_of(at)));
            self = rest;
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

    /// Appends it as groups that are not bare. Bytes that are no groups at all come out as they went in.
    #[inline(always)]
    pub fn write_to(self, out: &mut Vec<u8>) {
        if self.bare.count > 0 {
            write_head(out, self.bare.op, self.bare.day, self.bare.count.into());
        }
        // Most are short, and a copy of a fixed size takes no branch on the length.
        let (len, end) = (self.len as usize, out.len() + self.len as usize);
        match self.bytes.first_chunk::<64>().filter(|_| len <= 64) {
            Some(padded) => out.extend_from_slice(padded),
            None => out.extend_from_slice(&self.bytes[..len]),
        }
        out.truncate(end);
    }

    /// How many bytes [`Coded::write_to`] appends.
    #[inline(always)]
    pub fn written_len(self) -> usize {
        let head_len = match self.bare.count {
            0 => 0,
            1..32 => 3,
            _ => 4,
        };
        head_len + self.len as usize
    }

    /// Its bytes, if it is not bare.
    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        &self.bytes[..self.len as usize]
    }

    /// Whether two that are not bare have the same bytes.
    #[inline(always)]
    pub fn is_same(self, other: Coded) -> bool {
        self.bytes() == other.bytes()
    }

    #[inline(always)]
    fn after(self, at: usize) -> Coded<'a> {
        Coded { bytes: &self.bytes[at..], len: self.len - at as u32, bare: Bare::default() }
    }

    /// Gives the day of each of the first group's numbers, by its place.
    #[inline(always)]
    fn days(self, head: Head) -> impl Fn(usize) -> Day {
        let width = age_bits(head.oldest, head.day);
        let ages = &self.bytes[self.len as usize - (head.count * width).div_ceil(8)..];
        move |at| Day(head.day.0 - (blocks::load(ages, at * width) & ((1 << width) - 1)) as u16)
    }

    #[inline(never)]
    fn read_unexpired_of_aged(self, head: Head, cutoff: Day, out: &mut Vec<SegmentNo>) {
        let (start, mut kept, day_of) = (out.len(), 0, self.days(head));
        self.read(head, out);
        for at in 0..head.count {
            out[start + kept] = out[start + at];
            kept += usize::from(day_of(at) >= cutoff);
        }
        out.truncate(start + kept);
    }
}

impl Op {
    /// By the number that is stored.
    pub const ALL: [Op; 4] = [Op::Set, Op::Add, Op::Remove, Op::Stamp];
}

/// Appends a group. `numbers` must rise strictly.
#[inline(always)]
pub fn write_group(out: &mut Vec<u8>, op: Op, day: Day, numbers: &[SegmentNo]) {
    write_head(out, op, day, numbers.len());
    blocks::write(out, numbers);
}

/// Appends a listener's segments, which must rise strictly, in whichever form is about the shorter: a group for each
/// day, newest first, or one aged group. `numbers` is working space.
pub fn write_dated(out: &mut Vec<u8>, dated: &[(SegmentNo, Day)], numbers: &mut Vec<SegmentNo>) {
    let days = || dated.iter().map(|(_, day)| *day);
    let Some((oldest, newest)) = days().min().zip(days().max()) else { return };
    let width = age_bits(oldest, newest);
    // Days that are a multiple of 64 apart count as one, which is near enough for an estimate.
    let groups = days().fold(0_u64, |seen, day| seen | 1 << (day.0 % 64)).count_ones() as usize;
    // Each further group has a head of its own, and makes every gap longer.
    let grouped_bits = 28 * (groups - 1) + dated.len() * groups.ilog2() as usize;
    if grouped_bits < 32 + dated.len() * width {
        let mut day = Some(newest);
        while let Some(now) = day {
            numbers.clear();
            numbers.extend(dated.iter().filter(|(_, day)| *day == now).map(|(number, _)| *number));
            write_group(out, Op::Stamp, now, numbers);
            day = days().filter(|day| *day < now).max();
        }
        return;
    }
    numbers.clear();
    numbers.extend(dated.iter().map(|(number, _)| *number));
    out.extend(oldest.0.to_le_bytes().into_iter().chain(AGED_MARK));
    write_group(out, Op::Stamp, newest, numbers);
    // Eight ages fill whole bytes.
    for eight in dated.chunks(8) {
        let ages = eight.iter().rev().fold(0, |ages, (_, day)| ages << width | u128::from(newest.0 - day.0));
        out.extend_from_slice(&ages.to_le_bytes()[..(eight.len() * width).div_ceil(8)]);
    }
}

#[inline(always)]
fn write_head(out: &mut Vec<u8>, op: Op, day: Day, count: usize) {
    out.extend_from_slice(&day.0.to_le_bytes());
    write_varint(out, count << 2 | op as usize);
}

#[inline(always)]
fn age_bits(oldest: Day, newest: Day) -> usize {
    (u16::BITS - (newest.0 - oldest.0).leading_zeros()) as usize
}

#[inline(always)]
pub fn write_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// The varint at `at`, and where it ends.
#[inline(always)]
pub fn read_varint(bytes: &[u8], mut at: usize) -> (usize, usize) {
    let (mut value, mut shift) = (0, 0);
    loop {
        let byte = bytes[at];
        at += 1;
        value |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (value, at);
        }
        shift += 7;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MAX_SEGMENTS;

    #[test]
    fn groups_of_any_size_and_spread_come_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let mut bytes = vec![];
            let groups: Vec<_> = (0..random.usize(1..4))
                .map(|_| {
                    let spread = (MAX_SEGMENTS as u32 >> random.u32(0..20)).max(1);
                    let mut numbers: Vec<_> =
                        (0..random.usize(0..200)).map(|_| SegmentNo(random.u32(..spread))).collect();
                    numbers.sort();
                    numbers.dedup();
                    let (op, day) = (random.choice([Op::Add, Op::Remove, Op::Stamp]).unwrap(), Day(random.u16(..)));
                    write_group(&mut bytes, op, day, &numbers);
                    (op, day, numbers)
                })
                .collect();
            let mut rest = Coded::new(&bytes);
            for group in groups {
                let (head, mut numbers) = (rest.head().unwrap(), vec![]);
                let (_, skipped) = rest.split(head);
                rest = rest.read(head, &mut numbers);
                assert_eq!((head.op, head.day, numbers), group);
                assert!(skipped.is_same(rest));
            }
            assert!(rest.head().is_none());
        }
    }

    #[test]
    fn segments_keep_their_days_in_either_form() {
        let (mut random, mut aged) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let span = u16::MAX >> random.u32(0..16);
            let days = Vec::from_iter((0..random.usize(1..20)).map(|_| Day(random.u16(..=span))));
            let drawn =
                (0..random.usize(1..100)).map(|_| (SegmentNo(random.u32(..5000)), days[random.usize(..days.len())]));
            let dated = Vec::from_iter(std::collections::BTreeMap::from_iter(drawn));
            let (mut bytes, mut found, mut unexpired) = (vec![], vec![], vec![]);
            write_dated(&mut bytes, &dated, &mut vec![]);
            let coded = Coded::new(&bytes);
            aged += usize::from(coded.head().is_some_and(|head| head.oldest != head.day));
            coded.for_each_dated(&mut vec![], |number, day| found.push((number, day)));
            coded.read_since(days[0], SegmentNo::MAX, &mut unexpired);
            let (highest, mut some) = (SegmentNo(random.u32(..5000)), vec![]);
            coded.read_since(days[0], highest, &mut some);
            assert!(some.iter().all(|number| unexpired.contains(number)) && some.is_empty() == unexpired.is_empty());
            assert!(unexpired.iter().all(|number| *number > highest || some.contains(number)));
            found.sort();
            unexpired.sort();
            assert_eq!(found, dated);
            assert!(unexpired.iter().eq(dated.iter().filter(|(_, day)| *day >= days[0]).map(|(number, _)| number)));
        }
        assert!((500..1500).contains(&aged), "{aged}");
    }
}
