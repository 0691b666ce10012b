//! A cursor over the bits of Base64 text, which is never decoded as a whole.

/// The six bits that each letter stands for, in either Base64 alphabet.
static SEXTETS: [u8; 256] = {
    let (mut sextets, mut value) = ([0; 256], 0);
    while value < 64 {
        sextets[b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"[value] as usize] = value as u8;
        value += 1;
    }
    sextets[b'+' as usize] = 62;
    sextets[b'/' as usize] = 63;
    sextets
};

#[derive(Clone, Copy)]
pub struct Bits<'a> {
    text: &'a [u8],
    pub at: usize,
}

impl Bits<'_> {
    /// It is `None` unless the text is all Base64, with or without padding.
    #[inline(always)]
    pub fn new(mut text: &[u8]) -> Option<Bits<'_>> {
        while let [rest @ .., b'='] = text {
            text = rest;
        }
        let is_letter = |byte: u8| {
            ((byte | 0x20).wrapping_sub(b'a') < 26)
                | (byte.wrapping_sub(b'/') < 11)
                | (byte == b'-')
                | (byte == b'_')
                | (byte == b'+')
        };
        text.iter().fold(true, |all, byte| all & is_letter(*byte)).then_some(Bits { text, at: 0 })
    }

    pub fn count(&self) -> usize {
        6 * self.text.len()
    }

    /// The number in the `count` bits from `at` on. `count` is at most 42, and bits past the end are 0.
    #[inline(always)]
    pub fn peek(&self, at: usize, count: usize) -> usize {
        let rest = self.text.get(at / 6..).unwrap_or_default();
        let letters = rest
            .first_chunk::<8>()
            .copied()
            .unwrap_or_else(|| std::array::from_fn(|at| *rest.get(at).unwrap_or(&b'A')));
        let word = (0..8).map(|at| usize::from(SEXTETS[usize::from(letters[at])]) << (42 - 6 * at)).sum::<usize>();
        word >> (48 - at % 6 - count) & ((1 << count) - 1)
    }

    #[inline(always)]
    pub fn take(&mut self, count: usize) -> Option<usize> {
        let number = self.peek(self.at, count);
        self.skip(count).map(|()| number)
    }

    #[inline(always)]
    pub fn skip(&mut self, count: usize) -> Option<()> {
        self.at += count;
        (self.at <= self.count()).then_some(())
    }
}
