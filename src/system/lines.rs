//! Prefetches many scattered pieces of memory at once.

use smallvec::SmallVec;

use super::hints::prefetch;

const LINE_BYTES: usize = 64;
/// Of a longer piece, the processor fetches the rest by itself as it is read.
const MAX_LINES: usize = 5;

/// Pieces of memory whose cache lines are to be prefetched.
#[derive(Default)]
pub struct Lines<'a>(SmallVec<&'a [u8], 2>);

impl<'a> Lines<'a> {
    /// A piece must not be empty.
    #[inline(always)]
    pub fn push(&mut self, piece: &'a [u8]) {
        self.0.push(piece);
    }

    /// Starts on every piece, and forgets them. Their first lines go first, so that their addresses are all being
    /// translated at the same time.
    #[inline]
    pub fn prefetch(&mut self) {
        self.0.iter().for_each(|piece| prefetch(piece, 0));
        let is_short = self.0.iter().all(|piece| piece.len() <= LINE_BYTES);
        for piece in &self.0 {
            if is_short {
                prefetch(piece, piece.len() - 1);
            } else {
                (1..MAX_LINES).for_each(|line| prefetch(piece, (line * LINE_BYTES).min(piece.len() - 1)));
            }
        }
        self.0.clear();
    }
}
