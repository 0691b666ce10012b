//! Decodes Parquet's mix of repeated and bit-packed numbers, in which levels and dictionary indexes are written.

use bytes::{Buf, Bytes};

use super::limits::varint;
use crate::model::blocks::load;

#[derive(Clone, Default)]
pub struct Hybrid {
    /// From the start of the run in hand, if it is packed, and otherwise of the next.
    bytes: Bytes,
    width: usize,
    run: Run,
    /// How many numbers the run still has.
    left: usize,
}

#[derive(Clone, Copy)]
enum Run {
    Repeated(u32),
    Packed { next_bit: usize },
}

impl Default for Run {
    fn default() -> Run {
        Run::Repeated(0)
    }
}

impl Hybrid {
    /// Each number has `width` bits, and `width` is at most 32. If it is 0, all the numbers are 0 and take no bytes.
    pub fn new(bytes: Bytes, width: usize) -> Hybrid {
        Hybrid { bytes, width, run: Run::default(), left: if width == 0 { usize::MAX } else { 0 } }
    }

    /// Sets `out` to the next `count` numbers. It is `None` if there are not so many.
    #[inline(always)]
    pub fn read(&mut self, count: usize, out: &mut Vec<u32>) -> Option<()> {
        out.clear();
        while out.len() < count {
            if self.left == 0 {
                self.next_run()?;
            }
            let (taken, bytes, width) = (self.left.min(count - out.len()), &self.bytes[..], self.width);
            match &mut self.run {
                Run::Repeated(number) => out.resize(out.len() + taken, *number),
                Run::Packed { next_bit } => {
                    let (first, mask) = (*next_bit, (1_u64 << width) - 1);
                    *next_bit += taken * width;
                    bytes.get(..next_bit.div_ceil(8))?;
                    out.extend((0..taken).map(|at| (load(bytes, first + at * width) & mask) as u32));
                }
            }
            self.left -= taken;
        }
        Some(())
    }

    #[inline(always)]
    fn next_run(&mut self) -> Option<()> {
        let start = if let Run::Packed { next_bit } = self.run { next_bit / 8 } else { 0 };
        let mut rest = self.bytes.get(start..)?;
        let header = varint(&mut rest)?;
        // The header's lowest bit says whether the run is packed. The rest counts numbers, or groups of 8 if it is.
        if header & 1 == 0 {
            let number = rest.split_off(..self.width.div_ceil(8))?;
            self.run = Run::Repeated(number.iter().rev().fold(0, |all, byte| all << 8 | u32::from(*byte)));
            self.left = header / 2;
        } else {
            self.left = (header / 2).checked_mul(8)?;
            self.run = Run::Packed { next_bit: 0 };
        }
        self.bytes.advance(self.bytes.len() - rest.len());
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_run_are_read_in_any_steps_and_no_further() {
        // The numbers 0 to 7 in three bits each, then 5 four times.
        let (mut hybrid, mut out) = (Hybrid::new(Bytes::from_static(&[3, 0x88, 0xc6, 0xfa, 8, 5]), 3), vec![]);
        assert_eq!((hybrid.read(3, &mut out), &out[..]), (Some(()), &[0, 1, 2][..]));
        assert_eq!((hybrid.read(8, &mut out), &out[..]), (Some(()), &[3, 4, 5, 6, 7, 5, 5, 5][..]));
        assert_eq!(hybrid.read(2, &mut out), None);
    }
}
