//! The bytes of a listener: groups of segment numbers that share a day. Runs and tables both hold them.

use super::{Day, SegmentNo};

/// The bits of each gap in a block, by the block's 4-bit code. The widest holds any segment number.
const WIDTHS: [u8; 16] = [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16, 18, 20];
const CODE_FOR_BITS: [u8; 21] = [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 13, 14, 14, 15, 15];
/// Up to this width, a whole block is within one 64-bit load.
const NARROW: usize = 14;

/// What a record does to a listener. In a table it means nothing.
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
/// group:  day: u16 │ varint: count << 2 | op │ blocks, padded to a byte
/// block:  code: 4 bits │ up to four gaps of WIDTHS[code] bits each, low bits first
/// gap:    the number, less the one before it, less 1
/// ```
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

    #[inline]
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
    #[inline]
    pub fn read(self, head: Head, out: &mut Vec<SegmentNo>) -> Coded<'a> {
        let first = out.len();
        out.resize(first + head.count.next_multiple_of(4), SegmentNo(0));
        let (mut bit, mut width, mut number) = (head.start * 8, 0, u32::MAX);
        for block in out[first..].as_chunks_mut::<4>().0 {
            let word = load(self.bytes, bit);
            width = usize::from(WIDTHS[word as usize & 15]);
            let mask = (1 << width) - 1;
            let gaps: [u64; 4] = if width <= NARROW {
                std::array::from_fn(|i| word >> (4 + i * width))
            } else {
                std::array::from_fn(|i| load(self.bytes, bit + 4 + i * width))
            };
            for (slot, gap) in block.iter_mut().zip(gaps) {
                number = number.wrapping_add((gap as u32 & mask) + 1);
                *slot = SegmentNo(number);
            }
            bit += 4 + 4 * width;
        }
        out.truncate(first + head.count);
        self.after(head, bit, width)
    }

    /// The groups after the first.
    #[inline]
    pub fn skip(self, head: Head) -> Coded<'a> {
        let (mut bit, mut width) = (head.start * 8, 0);
        for _ in 0..head.count.div_ceil(4) {
            width = usize::from(WIDTHS[usize::from(self.bytes[bit / 8] >> (bit % 8)) & 15]);
            bit += 4 + 4 * width;
        }
        self.after(head, bit, width)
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

    /// `bit` is where the last block would end if it were full.
    #[inline]
    fn after(self, head: Head, bit: usize, width: usize) -> Coded<'a> {
        let end = (bit - head.count.wrapping_neg() % 4 * width).div_ceil(8);
        Coded { bytes: &self.bytes[end..], len: self.len - end }
    }
}

impl Head {
    pub fn is_empty(self) -> bool {
        self.count == 0
    }
}

/// Appends a group. `numbers` must rise strictly.
pub fn write_group(out: &mut Vec<u8>, op: Op, day: Day, numbers: &[SegmentNo]) {
    debug_assert!(numbers.is_sorted_by(|a, b| a < b));
    out.extend_from_slice(&day.0.to_le_bytes());
    write_varint(out, numbers.len() << 2 | op as usize);
    let start = out.len();
    out.resize(start + numbers.len().div_ceil(4) * 11 + 16, 0);
    let room = &mut out[start..];
    // `carry` is the half byte that the block before left unfinished.
    let (mut bit, mut carry, mut before) = (0, 0, u32::MAX);
    let mut write_block = |block: [SegmentNo; 4], count: usize| {
        let gaps: [u32; 4] = std::array::from_fn(|i| {
            let gap = block[i].0.wrapping_sub(before).wrapping_sub(1);
            before = block[i].0;
            if i < count { gap } else { 0 }
        });
        let code = CODE_FOR_BITS[(32 - (gaps[0] | gaps[1] | gaps[2] | gaps[3]).leading_zeros()) as usize];
        let width = usize::from(WIDTHS[usize::from(code)]);
        let pair = |i: usize| u64::from(gaps[i]) | u64::from(gaps[i + 1]) << width;
        let packed = u128::from(pair(0)) | u128::from(pair(2)) << (2 * width % 64);
        let word = (packed << 4 | u128::from(code)) << (bit % 8) | carry;
        room[bit / 8..][..16].copy_from_slice(&word.to_le_bytes());
        bit += 4 + count * width;
        carry = room[bit / 8].into();
    };
    let (full, last) = numbers.as_chunks::<4>();
    full.iter().for_each(|block| write_block(*block, 4));
    if !last.is_empty() {
        write_block(std::array::from_fn(|i| last[i.min(last.len() - 1)]), last.len());
    }
    out.truncate(start + bit.div_ceil(8));
}

#[inline]
pub fn write_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// The varint at `at`, and where it ends.
#[inline]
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

/// At least 57 bits from `bit` on, with zeros past the end.
#[inline]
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
