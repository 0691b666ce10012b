//! Cuts a line into cells and reads their numbers. A comma in a value has a backslash before it or quotes around it;
//! the csv crate reads only the second.

use crate::formats::cells;

/// Where the cells of one line start. It is kept from line to line for its buffer.
#[derive(Default)]
pub struct Split {
    /// Ends with the start that one more cell would have.
    starts: Vec<usize>,
}

impl Split {
    #[inline]
    pub fn cut(&mut self, line: &[u8]) {
        self.starts.clear();
        self.starts.push(0);
        let plain = memchr::memchr2(b'"', b'\\', line).is_none();
        let mut quoted_until = if plain { 0 } else { closing_quote(line, 0) };
        for (block_no, block) in line.chunks(64).enumerate() {
            let mut commas = comma_bits(block);
            while commas != 0 {
                let at = block_no * 64 + commas.trailing_zeros() as usize;
                commas &= commas - 1;
                if plain {
                    self.starts.push(at + 1);
                } else if at >= quoted_until && !is_escaped(line, at) {
                    self.starts.push(at + 1);
                    quoted_until = closing_quote(line, at + 1);
                }
            }
        }
        self.starts.push(line.len() + 1);
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// A cell of the line last cut, without the spaces and quotes around it. Escapes stay, as no cell that is used can
    /// rightly have one.
    #[inline(always)]
    pub fn cell<'a>(&self, line: &'a [u8], index: usize) -> &'a [u8] {
        let cell = &line[self.starts[index]..self.starts[index + 1] - 1];
        match cell {
            [] | [b'#'..=b'~'] | [b'#'..=b'~', .., b'#'..=b'~'] => cell,
            _ => bare(cell),
        }
    }

    pub fn cells<'a>(&self, line: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        (0..self.count()).map(move |index| self.cell(line, index))
    }
}

/// Whether a text has an odd number of quotes, not counting those after a backslash.
pub fn has_open_quote(text: &[u8]) -> bool {
    memchr::memchr_iter(b'"', text).filter(|at| !is_escaped(text, *at)).count() % 2 == 1
}

/// Reads a finite number, to the same bits as `str::parse`.
#[inline]
pub fn number(cell: &[u8]) -> Option<f64> {
    short_decimal(cell).or_else(|| str::from_utf8(cell).ok()?.parse().ok().filter(|number: &f64| number.is_finite()))
}

/// Up to 15 digits and their power of ten are both exact in an `f64`, so one division rounds correctly.
#[inline]
fn short_decimal(cell: &[u8]) -> Option<f64> {
    const POWERS: [f64; 15] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14];
    let (sign, text) = cell.strip_prefix(b"-").map_or((1.0, cell), |rest| (-1.0, rest));
    if text.len() > POWERS.len() || !text.first()?.is_ascii_digit() {
        return None;
    }
    let (mut digits, mut decimals) = (0_i64, None);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + i64::from(byte - b'0'),
            b'.' if decimals.is_none() => decimals = Some(text.len() - at - 1),
            _ => return None,
        }
    }
    Some(sign * decimals.map_or(digits as f64, |decimals| digits as f64 / POWERS[decimals]))
}

fn bare(cell: &[u8]) -> &[u8] {
    match cell {
        [b'"', inner @ .., b'"'] if matches!(inner, [] | [b'#'..=b'~'] | [b'#'..=b'~', .., b'#'..=b'~']) => inner,
        _ => str::from_utf8(cell).map_or(cell, |text| cells::bare(text).as_bytes()),
    }
}

/// One bit for each comma among up to 64 bytes. Cells are too short to be worth a search each.
#[inline]
fn comma_bits(block: &[u8]) -> u64 {
    const GATHER_LOW_BITS: u64 = 0x0102_0408_1020_4080;
    let mut is_comma = [0_u8; 64];
    for (flag, &byte) in is_comma.iter_mut().zip(block) {
        *flag = u8::from(byte == b',');
    }
    let words = is_comma.as_chunks::<8>().0.iter().rev();
    words.fold(0, |bits, word| (bits << 8) | (u64::from_le_bytes(*word).wrapping_mul(GATHER_LOW_BITS) >> 56))
}

#[inline]
fn is_escaped(line: &[u8], at: usize) -> bool {
    line[..at].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1
}

/// Where the quotes of the cell at `start` close, or 0 if it is not quoted. A quote that is not closed at the end of a
/// cell is a stray one, and hides no comma.
#[inline]
fn closing_quote(line: &[u8], start: usize) -> usize {
    let Some(inner) = line[start..].trim_ascii_start().strip_prefix(b"\"") else { return 0 };
    let mut at = line.len() - inner.len();
    loop {
        match &line[at..] {
            [] => return 0,
            [b'"', b'"', ..] | [b'\\', _, ..] => at += 2,
            [b'"', after @ ..] => return if matches!(after.trim_ascii_start(), [] | [b',', ..]) { at } else { 0 },
            _ => at += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(line: &str) -> Vec<&str> {
        let mut split = Split::default();
        split.cut(line.as_bytes());
        split.cells(line.as_bytes()).map(|cell| str::from_utf8(cell).unwrap()).collect()
    }

    #[test]
    fn escaped_and_quoted_commas_stay_in_their_cells() {
        assert_eq!(cut("a,,b,"), ["a", "", "b", ""]);
        assert_eq!(cut(r"KHTML\, like Gecko,C:\\,b"), [r"KHTML\, like Gecko", r"C:\\", "b"]);
        assert_eq!(cut(r#""a,b", "c"",d" ,"e\",f","""#), ["a,b", r#"c"",d"#, r#"e\",f"#, ""]);
        assert_eq!(cut("\u{feff} a\u{a0},\" b \""), ["a", "b"]);
    }

    #[test]
    fn a_stray_quote_hides_no_comma() {
        assert_eq!(cut(r#"5" screen,"open,b,"c""#), [r#"5" screen"#, "open", "b", "c"]);
        assert_eq!(cut(r#"a,"open,b\"#), ["a", "open", r"b\"]);
    }

    #[test]
    fn plain_lines_of_any_length_split_at_every_comma() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 0..300 {
            let line: String = (0..length).map(|_| random.choice([',', '-', 'a', 'é']).unwrap()).collect();
            assert_eq!(cut(&line), line.split(',').collect::<Vec<_>>());
        }
    }

    #[test]
    fn numbers_are_those_of_the_standard_library() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..50_000 {
            let text: String =
                (0..random.usize(..19)).map(|_| *random.choice(b"01234567890123456789..-e").unwrap() as char).collect();
            let expected = text.parse::<f64>().ok().filter(|number| number.is_finite());
            assert_eq!(number(text.as_bytes()).map(f64::to_bits), expected.map(f64::to_bits), "{text}");
        }
        assert_eq!([number(b"NaN"), number(b"inf"), number(b"1e999")], [None; 3]);
    }
}
