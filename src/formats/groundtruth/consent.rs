//! Reads from an IAB TCF v2 string whether one vendor may build audiences from a person's precise location.
//!
//! ```text
//! bit 0      6         42        132      138                140                152        213
//!     version | created | updated… | policy | service-specific… | special features | purposes… | vendors' consent |
//!     vendors' interest | publisher restrictions
//! ```
//!
//! Further segments follow after dots. The first three bits of each give its type.

use crate::model::{Cause, Kind};

pub const NO_CONSENT_STRING: Cause = Cause::new(
    Kind::Dropped,
    "gdpr is 1 and the consent string is empty",
    "send the user's TCF v2 string in gdpr_consent whenever gdpr is 1",
);
pub const UNREADABLE: Cause = Cause::new(
    Kind::Dropped,
    "the consent string is not a TCF v2 string",
    "send the whole TC string, as the consent platform gives it",
);
pub const INVALID: Cause = Cause::new(
    Kind::Dropped,
    "the consent string is invalid: it is not service-specific, has an outdated policy version, or lacks Disclosed Vendors",
    "send strings from a consent platform that follows TCF 2.3",
);
pub const REFUSED: Cause = Cause::new(
    Kind::Dropped,
    "the consent string lacks the vendor, one of purposes 1, 3 and 4, or special feature 1",
    "leave out users who have not given this consent",
);
pub const RESTRICTED: Cause = Cause::new(
    Kind::Dropped,
    "a publisher restriction in the consent string bars the vendor",
    "leave out this publisher's users, or have the publisher lift the restriction",
);

const POLICY_VERSION_AT: usize = 132;
const SERVICE_SPECIFIC_AT: usize = 138;
/// A string made from 2023-10-01 needs policy version 4, and one made from 2026-03-01 the Disclosed Vendors segment.
/// Times are in tenths of a second.
const POLICY_4_FROM: usize = 16_961_184_000;
const DISCLOSURE_FROM: usize = 17_723_232_000;
const DISCLOSED_VENDORS: usize = 1;
const SPECIAL_FEATURES_AT: usize = 140;
const PURPOSES_AT: usize = 152;
const VENDORS_AT: usize = 213;
/// Storing on a device, building an advertising profile, and using one.
const PURPOSES: [usize; 3] = [1, 3, 4];
const PRECISE_LOCATION: usize = 1;
/// The one kind of restriction that leaves consent as a legal basis.
const REQUIRE_CONSENT: usize = 1;

pub fn check(tc_string: &[u8], vendor: u16) -> Result<(), Cause> {
    let core = &tc_string[..memchr::memchr2(b'.', b'=', tc_string).unwrap_or(tc_string.len())];
    let vendor = usize::from(vendor);
    let mut bits = Bits { text: core, at: 0 };
    if !core.iter().all(|&letter| sextet(letter).is_some()) || bits.take(6)? != 2 {
        return Err(UNREADABLE);
    }
    let mut consented = bits.flag(SPECIAL_FEATURES_AT + PRECISE_LOCATION - 1)?;
    for purpose in PURPOSES {
        consented &= bits.flag(PURPOSES_AT + purpose - 1)?;
    }
    bits.at = VENDORS_AT;
    consented &= bits.vendors_have(vendor)?;
    let _legitimate_interest = bits.vendors_have(vendor)?;
    let restricted = bits.restrictions_bar(vendor, &PURPOSES)?;
    match (consented, restricted) {
        _ if !is_valid(tc_string, Bits { text: core, at: 6 })? => Err(INVALID),
        (false, _) => Err(REFUSED),
        (true, true) => Err(RESTRICTED),
        (true, false) => Ok(()),
    }
}

/// `core` stands after the version.
fn is_valid(tc_string: &[u8], mut core: Bits) -> Result<bool, Cause> {
    let made = core.take(36)?.max(core.take(36)?);
    core.at = POLICY_VERSION_AT;
    let is_policy_current = core.take(6)? >= 4 || made < POLICY_4_FROM;
    let discloses = |text| {
        let mut segment = Bits { text, at: 0 };
        segment.take(3) == Ok(DISCLOSED_VENDORS) && segment.vendors_have(1).is_ok()
    };
    let is_disclosed = made < DISCLOSURE_FROM || tc_string.split(|byte| *byte == b'.').skip(1).any(discloses);
    Ok(core.flag(SERVICE_SPECIFIC_AT)? && is_policy_current && is_disclosed)
}

/// A cursor over base64 text. Ranges are compared and never expanded, so the work is bounded by the text's length.
struct Bits<'a> {
    text: &'a [u8],
    at: usize,
}

impl Bits<'_> {
    fn flag(&self, at: usize) -> Result<bool, Cause> {
        let sextet = self.text.get(at / 6).copied().and_then(sextet).ok_or(UNREADABLE)?;
        Ok((sextet >> (5 - at % 6)) & 1 == 1)
    }

    fn take(&mut self, count: usize) -> Result<usize, Cause> {
        self.at += count;
        (self.at - count..self.at).try_fold(0, |value, at| Ok((value << 1) | usize::from(self.flag(at)?)))
    }

    fn vendors_have(&mut self, vendor: usize) -> Result<bool, Cause> {
        let max_vendor = self.take(16)?;
        if self.take(1)? == 1 {
            return self.ranges_have(vendor);
        }
        let has = (1..=max_vendor).contains(&vendor) && self.flag(self.at + vendor - 1)?;
        self.at += max_vendor;
        Ok(has)
    }

    fn ranges_have(&mut self, vendor: usize) -> Result<bool, Cause> {
        let mut has = false;
        for _ in 0..self.take(12)? {
            let (is_range, first) = (self.take(1)? == 1, self.take(16)?);
            let last = if is_range { self.take(16)? } else { first };
            if last < first {
                return Err(UNREADABLE);
            }
            has |= (first..=last).contains(&vendor);
        }
        Ok(has)
    }

    fn restrictions_bar(&mut self, vendor: usize, purposes: &[usize]) -> Result<bool, Cause> {
        let mut barred = false;
        for _ in 0..self.take(12)? {
            let (purpose, kind) = (self.take(6)?, self.take(2)?);
            barred |= self.ranges_have(vendor)? && purposes.contains(&purpose) && kind != REQUIRE_CONSENT;
        }
        Ok(barred)
    }
}

/// The value of a letter in either base64 alphabet.
#[inline]
fn sextet(letter: u8) -> Option<u8> {
    match letter {
        b'A'..=b'Z' => Some(letter - b'A'),
        b'a'..=b'z' => Some(letter - b'a' + 26),
        b'0'..=b'9' => Some(letter - b'0' + 52),
        b'-' | b'+' => Some(62),
        b'_' | b'/' => Some(63),
        _ => None,
    }
}

#[cfg(test)]
pub mod tests {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

    use super::*;

    /// A TC string in which vendors 120 to 125 have consent. A restriction is a purpose, a kind and a vendor.
    pub fn tc_string(features: &str, purposes: &str, restrictions: &[(u8, u8, u16)]) -> String {
        made_under((POLICY_4_FROM, 4, 1), features, purposes, restrictions)
    }

    /// `rules` are the time when it was made, its policy version, and whether it is service-specific.
    fn made_under(rules: (usize, u8, u8), features: &str, purposes: &str, restrictions: &[(u8, u8, u16)]) -> String {
        let (made, policy, is_specific) = rules;
        let mut bits = format!("{:06b}{made:036b}{made:036b}{:054}{policy:06b}{is_specific}0", 2, 0);
        bits += &format!("{features:0<12}{purposes:0<24}{:037}", 0);
        bits += &format!("{:016b}1{:012b}1{:016b}{:016b}", 125, 1, 120, 125);
        bits += &format!("{:016b}0101{:012b}", 3, restrictions.len());
        for (purpose, kind, vendor) in restrictions {
            bits += &format!("{purpose:06b}{kind:02b}{:012b}0{vendor:016b}", 1);
        }
        let byte = |bits: &[u8]| (0..8).fold(0, |byte, at| (byte << 1) | u8::from(bits.get(at) == Some(&b'1')));
        BASE64_URL_SAFE_NO_PAD.encode(bits.as_bytes().chunks(8).map(byte).collect::<Vec<u8>>())
    }

    #[test]
    fn consent_needs_the_vendor_three_purposes_and_precise_location() {
        let given = tc_string("1", "1011", &[]);
        let verdicts = [119, 120, 125, 126].map(|vendor| check(given.as_bytes(), vendor));
        assert_eq!(verdicts, [Err(REFUSED), Ok(()), Ok(()), Err(REFUSED)]);
        assert_eq!(check(format!("{given}.YAAAAAAAAAAA").as_bytes(), 123), Ok(()));
        for (features, purposes) in [("01", "1111"), ("1", "0111"), ("1", "1101"), ("1", "1110")] {
            assert_eq!(check(tc_string(features, purposes, &[]).as_bytes(), 123), Err(REFUSED));
        }
    }

    #[test]
    fn a_string_that_the_spec_calls_invalid_gives_no_consent() {
        let verdict = |rules, more| check((made_under(rules, "1", "1011", &[]) + more).as_bytes(), 123);
        assert_eq!(verdict((POLICY_4_FROM, 4, 0), ""), Err(INVALID));
        assert_eq!([POLICY_4_FROM - 1, POLICY_4_FROM].map(|made| verdict((made, 3, 1), "")), [Ok(()), Err(INVALID)]);
        assert_eq!(verdict((DISCLOSURE_FROM - 1, 5, 1), ""), Ok(()));
        // A segment that starts with I is Disclosed Vendors, and one with Y is the publisher's.
        let late = ["", ".YAAAAAAAAAAA", ".I", ".IAAA", ".YAAAAAAAAAAA.IAAA"]
            .map(|more| verdict((DISCLOSURE_FROM, 5, 1), more));
        assert_eq!(late, [Err(INVALID), Err(INVALID), Err(INVALID), Ok(()), Ok(())]);
    }

    #[test]
    fn only_a_restriction_on_our_vendor_and_purposes_bars() {
        let verdict = |restriction| check(tc_string("1", "1011", &[(2, 0, 123), restriction]).as_bytes(), 123);
        assert_eq!([(3, 0, 123), (4, 2, 123)].map(verdict), [Err(RESTRICTED); 2]);
        assert_eq!([(3, 1, 123), (3, 0, 124), (7, 0, 123)].map(verdict), [Ok(()); 3]);
    }

    #[test]
    fn a_string_that_is_cut_short_or_of_another_kind_gives_no_consent() {
        let given = tc_string("1", "1011", &[(3, 0, 123)]);
        for length in 0..given.len() - 2 {
            assert_eq!(check(&given.as_bytes()[..length], 123), Err(UNREADABLE), "{length}");
        }
        for other in ["Y29uc2VudF9zdHJpbmc=", "BOEFEAyOEFEAyAHABDENAI4AAAB9vABAASA", "1YNN", "${GDPR_CONSENT}"] {
            assert_eq!(check(other.as_bytes(), 123), Err(UNREADABLE), "{other}");
        }
    }

    /// The strings are from bug reports against the IAB's own libraries, iabtcf-es and iabgpp-es.
    #[test]
    fn published_strings_restrict_the_vendors_that_their_authors_meant() {
        let barred = |text: &str, purposes: &[usize]| -> Vec<usize> {
            let bars = |&vendor: &usize| {
                let mut bits = Bits { text: text.as_bytes(), at: VENDORS_AT };
                bits.vendors_have(vendor).and(bits.vendors_have(vendor)).unwrap();
                bits.restrictions_bar(vendor, purposes).unwrap()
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
