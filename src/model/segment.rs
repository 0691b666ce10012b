//! Segments: their interned numbers, and what a taxonomy says of them.

use serde::{Deserialize, Serialize};

use super::text::is_text;
use crate::system::count_below;

pub const MAX_SEGMENT_ID_BYTES: usize = 128;
/// The most distinct segment ids that one feed may have.
pub const MAX_SEGMENTS: usize = 1_000_000;

/// A segment id, interned within one feed. It is below [`MAX_SEGMENTS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentNo(pub u32);

impl SegmentNo {
    /// No segment is above it.
    pub const MAX: SegmentNo = SegmentNo(u32::MAX);

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One record of a taxonomy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub id: String,
    pub name: String,
    /// The price for a thousand impressions, in millionths of a US dollar.
    pub cpm_micros: u64,
    /// Whether a `cpm_micros` of 0 was given as the price, rather than left out. It is never set for Triton, whose
    /// records always have a price.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_free: bool,
    pub active: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub company: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub category: String,
}

/// Sorts numbers, and leaves each once.
///
/// A listener's few numbers are placed by counting those below each. That is more comparisons than a sort makes, but
/// they are made many at a time, and none is a branch.
#[inline(always)]
pub fn sort_distinct(numbers: &mut Vec<SegmentNo>) {
    let is_sorted = match numbers.len() {
        0..=32 => place_by_rank::<32>(numbers),
        33..=64 => place_by_rank::<64>(numbers),
        65..=128 => place_by_rank::<128>(numbers),
        _ => false,
    };
    if !is_sorted {
        numbers.sort_unstable();
        numbers.dedup();
    }
}

/// Sorts at most `ROOM` numbers if they are all different. Otherwise it leaves them as they were, and returns false.
#[inline(always)]
fn place_by_rank<const ROOM: usize>(numbers: &mut Vec<SegmentNo>) -> bool {
    // The padding ranks after every number, so whole blocks can be placed with no branch on the count.
    let count = numbers.len();
    numbers.extend_from_slice(&[SegmentNo(i32::MAX as u32); ROOM]);
    let (mut values, mut rank_sum) = ([0; ROOM], 0);
    values.iter_mut().zip(&numbers[..ROOM]).for_each(|(value, number)| *value = number.0);
    let places = &mut numbers[..ROOM];
    for block in &values.as_chunks::<32>().0[..count.div_ceil(32)] {
        for (rank, value) in count_below(block, &values[..count.next_multiple_of(8)]).into_iter().zip(block) {
            places[rank as usize % ROOM] = SegmentNo(*value);
            rank_sum += rank as usize;
        }
    }
    numbers.truncate(count);
    rank_sum -= count * (count.next_multiple_of(32) - count);
    // Equal numbers share a rank, which leaves the sum short.
    let is_sorted = 2 * rank_sum + count == count * count;
    if !is_sorted {
        numbers.iter_mut().zip(values).for_each(|(number, value)| *number = SegmentNo(value));
    }
    is_sorted
}

/// Whether this may be a segment id: text of 1 to 128 bytes with no space.
pub fn is_segment_id(id: &str) -> bool {
    (1..=MAX_SEGMENT_ID_BYTES).contains(&id.len()) && is_text(id.as_bytes()) && !id.contains(char::is_whitespace)
}

/// Writes a price as `$1.40`, with more decimals only if it has them.
pub fn dollars(micros: u64) -> String {
    let fraction = format!("{:06}", micros % 1_000_000);
    format!("${}.{:0<2}", micros / 1_000_000, fraction.trim_end_matches('0'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_sorted_as_the_library_would() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in (0..140).cycle().take(1000) {
            let spread = random.u32(1..1000);
            let numbers: Vec<_> = (0..count).map(|_| SegmentNo(random.u32(..spread))).collect();
            let expected: Vec<_> = std::collections::BTreeSet::from_iter(numbers.clone()).into_iter().collect();
            let (mut plain, mut wide) = (numbers.clone(), numbers);
            sort_distinct(&mut plain);
            crate::system::vectorized(|| sort_distinct(&mut wide));
            assert_eq!((&plain, &wide), (&expected, &expected));
        }
    }
}
