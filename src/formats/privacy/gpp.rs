//! Reads an IAB GPP string's sections, and from its US sections what a person has opted out of.
//!
//! ```text
//! string:   header ~ section ~ section …
//! header:   3: 6 bits │ 1: 6 bits │ how many entries: 12 bits │ entries, each an id or a range of ids
//! section:  core . further parts, of which the one that starts with the bits 01 has GPC in its next bit
//! ```

use super::bits::Bits;

/// Stands for the -1 by which a list of the sections that apply says that none does.
pub const NO_SECTION: u32 = u32::MAX;
pub const TCF_EU: usize = 2;
pub const TCF_CANADA: usize = 5;
pub const US_PRIVACY: usize = 6;
pub const US_NATIONAL: usize = 7;
const GPC_PART: usize = 1;

/// What a US section says that a person has opted out of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OptOuts {
    pub sale: bool,
    pub sharing: bool,
    pub targeted_ads: bool,
    /// Their browser has sent Global Privacy Control.
    pub gpc: bool,
}

/// Visits each section with its id. It is `None` if the header cannot be read, or does not fit the sections.
#[inline]
pub fn for_each_section<'a>(text: &'a [u8], mut visit: impl FnMut(usize, &'a [u8])) -> Option<()> {
    // The IAB's own reader takes a TC string for a GPP string of that one section.
    if text.starts_with(b"C") && !text.contains(&b'~') && super::tcf::read(text, 1).is_some() {
        visit(TCF_EU, text);
        return Some(());
    }
    let mut start = 0;
    let mut parts = memchr::memchr_iter(b'~', text)
        .chain([text.len()])
        .map(|end| &text[std::mem::replace(&mut start, end + 1)..end]);
    let (mut header, mut last) = (Bits::new(parts.next()?)?, 0);
    if (header.take(6)?, header.take(6)?) != (3, 1) {
        return None;
    }
    for _ in 0..header.take(12)? {
        let is_range = header.take(1)? == 1;
        let first = last + fibonacci(&mut header)?;
        last = if is_range { first + fibonacci(&mut header)? } else { first };
        for id in first..=last {
            visit(id, parts.next()?);
        }
    }
    parts.next().is_none().then_some(())
}

/// Reads a US Privacy string, which is also the text of GPP's section 6. It says only whether there is an opt-out of sale.
pub fn us_privacy(text: &[u8]) -> Option<bool> {
    let [b'1', letters @ ..] = <[u8; 4]>::try_from(text).ok()? else { return None };
    letters.iter().all(|letter| b"YNyn-".contains(letter)).then(|| letters[1].eq_ignore_ascii_case(&b'Y'))
}

/// It is `None` if the section is not one of the US's, is of a later version, or cannot be read.
pub fn us_section(id: usize, text: &[u8]) -> Option<OptOuts> {
    if id == US_PRIVACY {
        return us_privacy(text).map(|sale| OptOuts { sale, ..OptOuts::default() });
    }
    // The bits at which the opt-outs of sale, sharing and targeted advertising start, and the versions that are known.
    let (places, versions) = match id {
        7 => ([Some(18), Some(20), Some(22)], 1..=2),
        8 => ([Some(12), Some(14), None], 1..=1),
        11 | 18 => ([Some(14), None, Some(16)], 1..=1),
        9..=23 => ([Some(12), None, Some(14)], 1..=1),
        // These start with the version of a contract. A draft of their spec puts the section's id first, which the IAB's
        // encoder does not, and such a string would be misread.
        24..=27 => ([Some(16), None, Some(18)], 0..=23),
        _ => return None,
    };
    // The least length of each section's core, by id from `US_NATIONAL` on.
    const CORE_BITS: [usize; 21] = [60, 46, 40, 38, 42, 44, 46, 46, 52, 42, 52, 42, 42, 46, 54, 42, 42, 22, 24, 24, 24];
    let mut parts = text.split(|byte| *byte == b'.');
    let core = Bits::new(parts.next()?).filter(|core| core.count() >= CORE_BITS[id - US_NATIONAL])?;
    // 0 does not apply, 1 has opted out, and 2 has not.
    let values = places.map(|at| at.map_or(0, |at| core.peek(at, 2)));
    if !versions.contains(&core.peek(0, 6)) || values.contains(&3) {
        return None;
    }
    let mut gpc = false;
    for part in parts {
        match Bits::new(part)? {
            // In these states a part of 16 bits has consents to sensitive data, and no type.
            part if (25..=27).contains(&id) && part.count() >= 16 => {}
            mut part => {
                if part.take(2)? != GPC_PART {
                    return None;
                }
                gpc |= part.take(1)? == 1;
            }
        }
    }
    let [sale, sharing, targeted_ads] = values.map(|value| value == 1);
    Some(OptOuts { sale, sharing, targeted_ads, gpc })
}

/// Reads a number in Fibonacci coding. Each bit that is set adds its place's weight, of 1, 2, 3, 5, 8…, and a second
/// set bit in a row ends the number.
fn fibonacci(bits: &mut Bits) -> Option<usize> {
    let (mut sum, mut weights, mut was_set) = (0, (1, 2), false);
    for _ in 0..24 {
        let is_set = bits.take(1)? == 1;
        if is_set && was_set {
            return Some(sum);
        }
        sum += usize::from(is_set) * weights.0;
        weights = (weights.1, weights.0 + weights.1);
        was_set = is_set;
    }
    None
}
