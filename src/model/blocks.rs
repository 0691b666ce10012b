//! Packs a rising list of segment numbers into bits.
//!
//! ```text
//! list:   a 4-bit code for each block │ blocks │ zeros to the next byte
//! block:  up to four gaps of WIDTHS[code] bits each, low bits first
//! gap:    the number, less the one before it, less 1
//! ```
//! With the codes ahead of the blocks, no load depends on the one before it. The list's length is kept elsewhere.

use super::segment::SegmentNo;

/// The bits of each gap in a block, by the block's code. The widest holds any segment number.
const WIDTHS: [u8; 16] = [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16, 18, 20];
const CODE_FOR_BITS: [u8; 32] =
    [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 13, 14, 14, 15, 15, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// Up to this width, a whole block is within one 64-bit load.
const NARROW: usize = 14;
/// Blocks are taken this many at a time, since that many codes make a word. Most lists are one such strip.
const STRIP_BLOCKS: usize = 16;
/// A word can be loaded at any `u8` offset of a window, so reading a strip checks no bounds.
type Window = [u8; 256 + 8];

/// Appends the `count` numbers at the start of `bytes` to `out`, and returns how many bytes they took. It may leave
/// out numbers after the first that is above `highest`, so the length is right only if that is [`SegmentNo::MAX`].
#[inline(always)]
pub fn read(bytes: &[u8], count: usize, highest: SegmentNo, out: &mut Vec<SegmentNo>) -> usize {
    let (blocks, len) = (count.div_ceil(4), out.len() + count);
    let (mut bit, mut width, mut number) = (blocks * 4, 0, u32::MAX);
    for first in (0..blocks).step_by(STRIP_BLOCKS) {
        let (mut codes, rest, padded) = (load(bytes, first * 4), &bytes[bit / 8..], &mut None);
        let window: &Window = rest.first_chunk().unwrap_or_else(|| padded.insert(zero_padded(rest)));
        let word_at =
            |bit: usize| u64::from_le_bytes(window[usize::from((bit / 8) as u8)..].as_chunks().0[0]) >> (bit % 8);
        let (start, mut at) = (out.len(), bit % 8);
        out.extend_from_slice(&[SegmentNo(0); 4 * STRIP_BLOCKS]);
        let strip = &mut out[start..].as_chunks_mut::<4>().0[..(blocks - first).min(STRIP_BLOCKS)];
        for (done, block) in (1..).zip(strip) {
            width = usize::from(WIDTHS[codes as usize % 16]);
            let word = word_at(at);
            let gaps = match width {
                ..=NARROW => [word, word >> width, word >> (2 * width), word >> (3 * width)],
                _ => [word, word_at(at + width), word_at(at + 2 * width), word_at(at + 3 * width)],
            };
            for (decoded, gap) in block.iter_mut().zip(gaps) {
                number = number.wrapping_add((gap as u32 & ((1 << width) - 1)) + 1);
                decoded.0 = number;
            }
            if number > highest.0 {
                out.truncate(len.min(start + 4 * done));
                return 0;
            }
            codes >>= 4;
            at += 4 * width;
        }
        bit += at - bit % 8;
    }
    out.truncate(len);
    (bit - (4 * blocks - count) * width).div_ceil(8)
}

/// How many bytes the `count` numbers at the start of `bytes` take.
#[inline]
pub fn skip(bytes: &[u8], count: usize) -> usize {
    let bits = |block: usize| {
        let width = WIDTHS[usize::from(bytes[block / 2] >> (block % 2 * 4)) % 16];
        4 + usize::from(width) * (count - 4 * block).min(4)
    };
    (0..count.div_ceil(4)).map(bits).sum::<usize>().div_ceil(8)
}

/// Appends numbers, which must rise strictly.
#[inline(always)]
pub fn write(out: &mut Vec<u8>, numbers: &[SegmentNo]) {
    debug_assert!(numbers.is_sorted_by(|a, b| a < b));
    let Some(last) = numbers.len().checked_sub(1) else { return };
    let (start, blocks) = (out.len(), numbers.len().div_ceil(4));
    out.extend_from_slice(&[0; 192]);
    if blocks > STRIP_BLOCKS {
        out.resize(start + blocks * 11 + 8, 0);
    }
    let room = &mut out[start..];
    // `pending` is the start of the byte at `bit`, which the next gaps share.
    let (mut bit, mut pending, mut before, mut last_code) = (blocks * 4, 0, u32::MAX, 0);
    for block in 0..blocks {
        // Past the end the last number repeats, and its gap counts as 0.
        let gaps: [u64; 4] = std::array::from_fn(|i| {
            let number = numbers[(4 * block + i).min(last)].0;
            number.wrapping_sub(std::mem::replace(&mut before, number)).saturating_sub(1).into()
        });
        last_code = CODE_FOR_BITS[(64 - (gaps[0] | gaps[1] | gaps[2] | gaps[3]).leading_zeros()) as usize % 32];
        let width = usize::from(WIDTHS[usize::from(last_code) % 16]);
        let mut put = |bits: u64, count: usize| {
            let word = pending | bits << (bit % 8);
            room[bit / 8..][..8].copy_from_slice(&word.to_le_bytes());
            pending = word >> ((bit % 8 + count) & 56);
            bit += count;
        };
        let (low, high) = (gaps[0] | gaps[1] << width, gaps[2] | gaps[3] << width);
        if width <= NARROW {
            put(low | high << (2 * width), 4 * width);
        } else {
            put(low, 2 * width);
            put(high, 2 * width);
        }
        room[block / 2] |= last_code << (block % 2 * 4);
    }
    let unused = (4 * blocks - numbers.len()) * usize::from(WIDTHS[usize::from(last_code) % 16]);
    out.truncate(start + (bit - unused).div_ceil(8));
}

/// The bits from `bit` on, low bits first: at least 57 of them. Those past the end of `bytes` are zeros.
#[inline(always)]
pub fn load(bytes: &[u8], bit: usize) -> u64 {
    let rest = bytes.get(bit / 8..).unwrap_or_default();
    u64::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(|| zero_padded(rest))) >> (bit % 8)
}

#[cold]
fn zero_padded<const BYTES: usize>(rest: &[u8]) -> [u8; BYTES] {
    let mut padded = [0; BYTES];
    padded[..rest.len()].copy_from_slice(rest);
    padded
}
