//! The bytes of a listener: groups of segment numbers that share a day. Runs and tables both hold them.

use super::day::Day;
use super::segment::SegmentNo;

/// The bits of each gap in a block, by the block's 4-bit code. The widest holds any segment number.
const WIDTHS: [u8; 16] = [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16, 18, 20];
const CODE_FOR_BITS: [u8; 21] = [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 13, 14, 14, 15, 15];
/// Up to this width, a whole block is within one 64-bit load.
const NARROW: usize = 14;

/// What a record does to a listener. In a table, only a group that is marked `Stamp` may have others after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// The listener's segments become these.
    Set,
    /// Adds these, and dates the whole listener.
    Add,
    /// Removes these, and dates the whole listener.
    Remove,
    /// Adds these and dates only them, never backwards.
    Stamp,
}

/// Some groups, end to end.
///
/// ```text
/// group:  day: u16 │ varint: count << 2 | op │ a 4-bit code for each block │ blocks │ zeros to the next byte
/// block:  up to four gaps of WIDTHS[code] bits each, low bits first
/// gap:    the number, less the one before it, less 1
/// ```
/// With the codes ahead of the blocks, no load depends on the one before it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coded<'a> {
    /// It may go on past `len`, which lets the decoder load whole words without a slow path.
    bytes: &'a [u8],
    len: usize,
}

/// A group's head. Its numbers are still to be read or skipped.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub day: Day,
    pub op: Op,
    count: usize,
    start: usize,
}

impl<'a> Coded<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Coded<'a> {
        Coded { bytes, len: bytes.len() }
    }

    /// The first `len` of `bytes`.
    #[inline]
    pub fn prefix(bytes: &'a [u8], len: usize) -> Coded<'a> {
        Coded { bytes, len }
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        &self.bytes[..self.len]
    }

    #[inline(always)]
    pub fn head(self) -> Option<Head> {
        if self.len == 0 {
            return None;
        }
        let day = Day(u16::from_le_bytes([self.bytes[0], self.bytes[1]]));
        let (tagged, start) = read_varint(self.bytes, 2);
        let op = [Op::Set, Op::Add, Op::Remove, Op::Stamp][tagged & 3];
        Some(Head { day, op, count: tagged >> 2, start })
    }

    /// Appends the first group's numbers to `out`, in order, and returns the groups after it.
    #[inline(always)]
    pub fn read(self, head: Head, out: &mut Vec<SegmentNo>) -> Coded<'a> {
        let (len, mut number) = (out.len() + head.count, u32::MAX);
        let rest = self.walk(
            head,
            #[inline(always)]
            |bit, width| {
                let (word, mask) = (load(self.bytes, bit), (1 << width) - 1);
                let gaps: [u64; 4] = if width <= NARROW {
                    [word, word >> width, word >> (2 * width), word >> (3 * width)]
                } else {
                    [
                        word,
                        load(self.bytes, bit + width),
                        load(self.bytes, bit + 2 * width),
                        load(self.bytes, bit + 3 * width),
                    ]
                };
                out.extend_from_slice(&gaps.map(|gap| {
                    number = number.wrapping_add((gap as u32 & mask) + 1);
                    SegmentNo(number)
                }));
            },
        );
        out.truncate(len);
        rest
    }

    /// The groups after the first.
    #[inline]
    pub fn skip(self, head: Head) -> Coded<'a> {
        self.walk(head, |_, _| ())
    }

    /// The bytes that come before `rest`, which is a tail of these.
    #[inline]
    pub fn before(self, rest: Coded<'a>) -> Coded<'a> {
        Coded { bytes: self.bytes, len: self.len - rest.len }
    }

    /// The first group's numbers as they are coded, if it is the only group. Equal sets have equal bytes.
    #[inline]
    pub fn numbers(self, head: Head) -> (usize, &'a [u8]) {
        (head.count, &self.bytes()[head.start..])
    }

    /// Gives `visit` the first bit and the width of each of the first group's blocks, and returns the groups after it.
    #[inline(always)]
    fn walk(self, head: Head, mut visit: impl FnMut(usize, usize)) -> Coded<'a> {
        let blocks = head.count.div_ceil(4);
        let (mut bit, mut width) = (head.start * 8 + blocks * 4, 0);
        for block in 0..blocks {
            width = usize::from(WIDTHS[usize::from(self.bytes[head.start + block / 2] >> (block % 2 * 4)) & 15]);
            visit(bit, width);
            bit += 4 * width;
        }
        let end = (bit - (4 * blocks - head.count) * width).div_ceil(8);
        Coded { bytes: &self.bytes[end..], len: self.len - end }
    }
}

impl Head {
    pub fn is_empty(self) -> bool {
        self.count == 0
    }
}

/// Appends a group. `numbers` must rise strictly.
#[inline(always)]
pub fn write_group(out: &mut Vec<u8>, op: Op, day: Day, numbers: &[SegmentNo]) {
    debug_assert!(numbers.is_sorted_by(|a, b| a < b));
    out.extend_from_slice(&day.0.to_le_bytes());
    write_varint(out, numbers.len() << 2 | op as usize);
    let Some(last) = numbers.len().checked_sub(1) else { return };
    let (start, blocks) = (out.len(), numbers.len().div_ceil(4));
    out.resize(start + (blocks * 11 + 8).max(256), 0);
    let room = &mut out[start..];
    // `pending` is the start of the byte at `bit`, which the next gaps share.
    let (mut bit, mut pending, mut before, mut last_code) = (blocks * 4, 0, u32::MAX, 0);
    for block in 0..blocks {
        // Past the end the last number repeats, and its gap counts as 0.
        let gaps: [u64; 4] = std::array::from_fn(|i| {
            let number = numbers[(4 * block + i).min(last)].0;
            number.wrapping_sub(std::mem::replace(&mut before, number)).saturating_sub(1).into()
        });
        last_code = CODE_FOR_BITS[(64 - (gaps[0] | gaps[1] | gaps[2] | gaps[3]).leading_zeros()) as usize];
        let width = usize::from(WIDTHS[usize::from(last_code)]);
        let mut put = |bits: u64, count: usize| {
            let word = pending | bits << (bit % 8);
            room[bit / 8..][..8].copy_from_slice(&word.to_le_bytes());
            pending = word >> ((bit % 8 + count) & 56);
            bit += count;
        };
        put(gaps[0] | gaps[1] << width, 2 * width);
        put(gaps[2] | gaps[3] << width, 2 * width);
        room[block / 2] |= last_code << (block % 2 * 4);
    }
    let unused = (4 * blocks - numbers.len()) * usize::from(WIDTHS[usize::from(last_code)]);
    out.truncate(start + (bit - unused).div_ceil(8));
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

/// The rest of the 8 bytes from `bit` on, with zeros past the end.
#[inline(always)]
fn load(bytes: &[u8], bit: usize) -> u64 {
    #[cold]
    fn near_end(rest: &[u8]) -> [u8; 8] {
        std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0))
    }
    let rest = bytes.get(bit / 8..).unwrap_or_default();
    u64::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(|| near_end(rest))) >> (bit % 8)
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
                        (0..random.usize(0..70)).map(|_| SegmentNo(random.u32(..spread))).collect();
                    numbers.sort();
                    numbers.dedup();
                    let (op, day) =
                        (random.choice([Op::Set, Op::Add, Op::Remove, Op::Stamp]).unwrap(), Day(random.u16(..)));
                    write_group(&mut bytes, op, day, &numbers);
                    (op, day, numbers)
                })
                .collect();
            let mut rest = Coded::new(&bytes);
            for group in groups {
                let (head, mut numbers) = (rest.head().unwrap(), vec![]);
                let skipped = rest.skip(head);
                rest = rest.read(head, &mut numbers);
                assert_eq!((head.op, head.day, numbers), group);
                assert_eq!(skipped.bytes(), rest.bytes());
            }
            assert!(rest.head().is_none());
        }
    }
}
