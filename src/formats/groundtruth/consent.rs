//! What a ping's TC string must say: that one vendor may build audiences from a person's precise location.

use crate::formats::privacy::tcf::{self, Consent};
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

pub fn check(tc_string: &[u8], vendor: u16) -> Result<(), Cause> {
    match tcf::read(tc_string, vendor).ok_or(UNREADABLE)? {
        Consent { is_valid: false, .. } => Err(INVALID),
        Consent { is_given: false, .. } | Consent { has_precise_location: false, .. } => Err(REFUSED),
        Consent { is_barred: true, .. } => Err(RESTRICTED),
        _ => Ok(()),
    }
}

#[cfg(test)]
pub mod tests {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

    use super::*;
    use crate::formats::privacy::tcf::{DISCLOSURE_FROM, POLICY_4_FROM};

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
}
