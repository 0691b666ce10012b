//! The bytes of one key's entry, in a pack or in a batch that waits to be sorted.

use crate::model::{Bare, Coded, Day, Head, Key, Op, SegmentNo, blocks, read_varint, write_varint};

const COUNT_BITS: u32 = 6;
const SHAPE_BITS: u32 = COUNT_BITS + 7;
const MAX_BARE_COUNT: usize = (1 << COUNT_BITS) - 1;
/// In place of a length, it says that a varint follows with the real one.
const LONG: usize = 127;

/// ```text
/// entry:   header │ varint: length, if the header's is 127 │ groups
/// header:  count: 6 bits │ length: 7 bits │ as many of the key's low bits as fill it, low bits first
/// ```
/// A header has 9 to 12 bytes. The key's other bits are those of its bucket. If the count is not 0, the entry is one
/// bare group of that many numbers, with the pack's usual day and operation.
///
/// An entry of format 1 is the key's low 8 or 10 bytes, the length as a varint, and groups.
#[derive(Clone, Copy, Debug)]
pub(super) struct EntryFormat {
    header_bytes: usize,
    key_bits: u32,
    key_mask: u128,
    usual: (Day, Op),
    is_format_1: bool,
}

impl EntryFormat {
    pub fn new(header_bytes: usize, usual: (Day, Op)) -> EntryFormat {
        let key_bits = Key::BITS.min(8 * header_bytes as u32 - SHAPE_BITS);
        EntryFormat { header_bytes, key_bits, key_mask: (1 << key_bits) - 1, usual, is_format_1: false }
    }

    /// The format with the shortest header that a pack with this many bucket bits can use.
    pub fn for_buckets(bits: u32, usual: (Day, Op)) -> EntryFormat {
        EntryFormat::new((Key::BITS - bits + SHAPE_BITS).div_ceil(8).max(9) as usize, usual)
    }

    pub fn of_format_1(key_bytes: usize) -> EntryFormat {
        let (key_bits, usual) = (8 * key_bytes as u32, Default::default());
        EntryFormat { header_bytes: key_bytes, key_bits, key_mask: (1 << key_bits) - 1, usual, is_format_1: true }
    }

    pub fn header_bytes(&self) -> usize {
        self.header_bytes
    }

    pub fn usual(&self) -> (Day, Op) {
        self.usual
    }

    /// How many of a key's top bits are left out.
    pub fn implied_bits(&self) -> u32 {
        Key::BITS - self.key_bits
    }

    #[inline(always)]
    pub fn key_mask(&self) -> u128 {
        self.key_mask
    }

    /// The entry at `at`: the stored part of its key, its groups, and where it ends. At least 16 bytes must follow `at`.
    #[inline(always)]
    pub fn read<'a>(&self, bytes: &'a [u8], at: usize) -> (u128, Coded<'a>, usize) {
        let word = u128::from_le_bytes(*bytes[at..].first_chunk().expect("entries are followed by padding"));
        let (key, count, len) = match self.is_format_1 {
            false => (word >> SHAPE_BITS, word as usize & MAX_BARE_COUNT, word as usize >> COUNT_BITS & LONG),
            true => (word, 0, LONG),
        };
        let (len, start) =
            if len == LONG { read_varint(bytes, at + self.header_bytes) } else { (len, at + self.header_bytes) };
        let bare = Bare { day: self.usual.0, op: self.usual.1, count: count as u8 };
        (key & self.key_mask, Coded::prefix(&bytes[start..], len, bare), start + len)
    }

    /// Appends an entry, bare if it can be. `head` is that of its first group. With `takes_any_op`, as in a table, a
    /// lone group may be bare though its operation is not the usual one.
    #[inline(always)]
    pub fn write_groups(&self, out: &mut Vec<u8>, key: Key, coded: Coded, head: Head, takes_any_op: bool) {
        let is_usual =
            (head.oldest, head.day) == (self.usual.0, self.usual.0) && (takes_any_op || head.op == self.usual.1);
        let list = coded.list(head);
        if is_usual && fits_bare(head.count, list.written_len()) && coded.split(head).1.head().is_none() {
            self.write_header(out, key, head.count, list.written_len());
            list.write_to(out);
        } else {
            self.write_whole(out, key, coded);
        }
    }

    /// Appends an entry that is not bare.
    #[inline(always)]
    pub fn write_whole(&self, out: &mut Vec<u8>, key: Key, coded: Coded) {
        let len = coded.written_len();
        self.write_header(out, key, 0, len.min(LONG));
        if len >= LONG {
            write_varint(out, len);
        }
        coded.write_to(out);
    }

    /// Appends a bare entry with these numbers, and returns true, unless they are too many or too few for one.
    #[inline(always)]
    pub fn write_bare(&self, out: &mut Vec<u8>, key: Key, numbers: &[SegmentNo]) -> bool {
        if !fits_bare(numbers.len(), 0) {
            return false;
        }
        let start = out.len();
        self.write_header(out, key, numbers.len(), 0);
        blocks::write(out, numbers);
        let len = out.len() - start - self.header_bytes;
        if len >= LONG {
            out.truncate(start);
            return false;
        }
        let shape = (key.0 as u16) << SHAPE_BITS | (len << COUNT_BITS | numbers.len()) as u16;
        out[start..start + 2].copy_from_slice(&shape.to_le_bytes());
        true
    }

    #[inline(always)]
    fn write_header(&self, out: &mut Vec<u8>, key: Key, count: usize, len: usize) {
        let end = out.len() + self.header_bytes;
        out.extend_from_slice(&(key.0 << SHAPE_BITS | (len << COUNT_BITS | count) as u128).to_le_bytes());
        out.truncate(end);
    }
}

#[inline(always)]
fn fits_bare(count: usize, len: usize) -> bool {
    (1..=MAX_BARE_COUNT).contains(&count) && len < LONG
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::write_group;

    #[test]
    fn entries_of_any_shape_come_back_under_every_header() {
        let mut random = fastrand::Rng::with_seed(1);
        for bits in (0..30).cycle().take(3000) {
            let (format, key) = (EntryFormat::for_buckets(bits, (Day(7), Op::Add)), Key(random.u128(..1 << Key::BITS)));
            let (step, mut groups) = (random.u32(1..12_000), vec![]);
            let numbers = Vec::from_iter((0..random.u32(..80)).map(|at| SegmentNo(at * step)));
            let (op, day) = (Op::ALL[random.usize(1..3)], Day(random.u16(7..9)));
            (0..random.usize(1..3)).for_each(|_| write_group(&mut groups, op, day, &numbers));
            let (coded, mut bytes) = (Coded::new(&groups), vec![]);
            format.write_groups(&mut bytes, key, coded, coded.head().unwrap(), false);
            let len = bytes.len();
            bytes.extend([0xff; 16]);

            let ((stored, read, end), mut again) = (format.read(&bytes, 0), vec![]);
            read.write_to(&mut again);
            assert!(format.implied_bits() <= bits);
            assert_eq!((stored, end, read.written_len(), again), (key.0 & format.key_mask, len, groups.len(), groups));
        }
    }
}
