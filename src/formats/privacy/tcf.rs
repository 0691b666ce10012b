//! Reads from an IAB TCF v2 string whether one vendor may build and use a person's advertising profile.
//!
//! ```text
//! bit 0      6         42        132      138                140                152        213
//!     version | created | updated… | policy | service-specific… | special features | purposes… | vendors' consent |
//!     vendors' interest | publisher restrictions
//! ```
//!
//! Further parts, which the spec calls segments, follow after dots. The first three bits of each give its type. Ranges
//! of vendors are compared and never expanded, so the work is bounded by the text's length.

use super::bits::Bits;

const CREATED_AT: usize = 6;
const UPDATED_AT: usize = 42;
const POLICY_VERSION_AT: usize = 132;
const SERVICE_SPECIFIC_AT: usize = 138;
/// A string made from 2023-10-01 needs policy version 4, and one made from 2026-03-01 the Disclosed Vendors part.
/// Times are in tenths of a second.
pub const POLICY_4_FROM: usize = 16_961_184_000;
pub const DISCLOSURE_FROM: usize = 17_723_232_000;
const DISCLOSED_VENDORS: usize = 1;
/// Precise location is the first of the special features.
const PRECISE_LOCATION_AT: usize = 140;
const PURPOSES_AT: usize = 152;
const VENDORS_AT: usize = 213;
/// Storing on a device, building an advertising profile, and using one.
const PURPOSES: [usize; 3] = [1, 3, 4];
/// The one kind of restriction that leaves consent as a legal basis.
const REQUIRE_CONSENT: usize = 1;

/// What a string says of one vendor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Consent {
    /// The IAB's spec calls it invalid if it is not service-specific, has an outdated policy version, or lacks
    /// Disclosed Vendors.
    pub is_valid: bool,
    /// The vendor and purposes 1, 3 and 4 all have consent.
    pub is_given: bool,
    /// A publisher restriction bars the vendor from one of those purposes.
    pub is_barred: bool,
    pub has_precise_location: bool,
}

/// It is `None` for anything but a whole TCF v2 string.
pub fn read(tc_string: &[u8], vendor: u16) -> Option<Consent> {
    let (core, more) = tc_string.split_at(memchr::memchr(b'.', tc_string).unwrap_or(tc_string.len()));
    let (mut bits, vendor) = (Bits::new(core)?, usize::from(vendor));
    if bits.peek(0, 6) != 2 {
        return None;
    }
    bits.skip(VENDORS_AT)?;
    let has_vendor = vendors_have(&mut bits, vendor)?;
    let _legitimate_interest = vendors_have(&mut bits, vendor)?;
    let is_barred = restrictions_bar(&mut bits, vendor, &PURPOSES)?;

    let is_set = |at| bits.peek(at, 1) == 1;
    let made = bits.peek(CREATED_AT, 36).max(bits.peek(UPDATED_AT, 36));
    let is_policy_current = bits.peek(POLICY_VERSION_AT, 6) >= 4 || made < POLICY_4_FROM;
    let discloses = |mut part: Bits| part.take(3) == Some(DISCLOSED_VENDORS) && vendors_have(&mut part, 1).is_some();
    let is_disclosed = made < DISCLOSURE_FROM || between_dots(more).filter_map(Bits::new).any(discloses);
    Some(Consent {
        is_valid: is_set(SERVICE_SPECIFIC_AT) && is_policy_current && is_disclosed,
        is_given: has_vendor && PURPOSES.iter().all(|purpose| is_set(PURPOSES_AT + purpose - 1)),
        is_barred,
        has_precise_location: is_set(PRECISE_LOCATION_AT),
    })
}

/// The texts after each dot.
fn between_dots(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let rests = memchr::memchr_iter(b'.', text).map(|dot| &text[dot + 1..]);
    rests.map(|rest| &rest[..memchr::memchr(b'.', rest).unwrap_or(rest.len())])
}

/// Steps over a set of vendors, which is a bit for each or a list of ranges, and returns whether `vendor` is in it.
#[inline(always)]
fn vendors_have(bits: &mut Bits, vendor: usize) -> Option<bool> {
    let (max_vendor, is_ranges) = (bits.take(16)?, bits.take(1)? == 1);
    if is_ranges {
        return ranges_have(bits, vendor);
    }
    let has = (1..=max_vendor).contains(&vendor) && bits.peek(bits.at + vendor - 1, 1) == 1;
    bits.skip(max_vendor).map(|()| has)
}

/// The same for a list of ranges. Each entry is a flag, a vendor, and if the flag is set the last vendor of a range.
#[inline(always)]
fn ranges_have(bits: &mut Bits, vendor: usize) -> Option<bool> {
    let (mut has, mut is_ordered) = (false, true);
    for _ in 0..bits.take(12)? {
        let entry = bits.peek(bits.at, 33);
        let (is_range, first) = (entry >> 32, entry >> 16 & 0xffff);
        let last = entry >> (16 - 16 * is_range) & 0xffff;
        bits.skip(17 + 16 * is_range)?;
        is_ordered &= first <= last;
        has |= (first <= vendor) & (vendor <= last);
    }
    is_ordered.then_some(has)
}

fn restrictions_bar(bits: &mut Bits, vendor: usize, purposes: &[usize]) -> Option<bool> {
    let mut is_barred = false;
    for _ in 0..bits.take(12)? {
        let (purpose, kind) = (bits.take(6)?, bits.take(2)?);
        is_barred |= ranges_have(bits, vendor)? && purposes.contains(&purpose) && kind != REQUIRE_CONSENT;
    }
    Some(is_barred)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The strings are from bug reports against the IAB's own libraries, iabtcf-es and iabgpp-es.
    #[test]
    fn published_strings_restrict_the_vendors_that_their_authors_meant() {
        let barred = |text: &str, purposes: &[usize]| -> Vec<usize> {
            let bars = |&vendor: &usize| {
                let mut bits = Bits::new(text.as_bytes()).unwrap();
                bits.at = VENDORS_AT;
                vendors_have(&mut bits, vendor).and(vendors_have(&mut bits, vendor)).unwrap();
                restrictions_bar(&mut bits, vendor, purposes).unwrap()
            };
            (1..1400).filter(bars).collect()
        };
        let all: Vec<usize> = (1..=24).collect();
        let first = "COwWHt-OwWHt-DNACOENAXCAANDAAEkAAAAAFpQBQABAAGgAQABIBXgFpAK_ABAK-ACCAAwAIAAk";
        assert_eq!(barred(first, &all), [8, 9]);
        let second = "COutSEYOutSEYDNAFAENATDAAKlAAKlAAAhoAAAAAABggAMAAgAICQAYADAASHAAgAHAAA";
        assert_eq!([1, 2, 3].map(|purpose| barred(second, &[purpose])), [(2..=8).collect(), vec![], vec![7]]);
        // Its restriction on purpose 2 only requires consent. One bit makes that a ban.
        assert_eq!(barred(&second.replace("AICQAY", "AICAAY"), &[2]), [6, 7, 8, 9]);
        let third = "CP_r3oAP_r3oAEsAAAENA3EAAP_gAAAAAAAAAPgAAAAIAAAAQgAGAAIKOAAA";
        assert_eq!(barred(third, &[2]), (1..=1308).collect::<Vec<_>>());
    }
}
