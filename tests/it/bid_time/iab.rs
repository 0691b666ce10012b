//! Our readers against the IAB's own decoders, on strings from their encoders. `tests/iab/strings.mjs` writes both.

use std::collections::{BTreeMap, BTreeSet};

use segmentd::formats::privacy::{gpp, tcf};
use serde::Deserialize;

#[derive(Debug, Deserialize, PartialEq)]
struct Decoded {
    text: String,
    sections: Vec<usize>,
    /// By section: opted out of sale, of sharing and of targeted advertising, and GPC.
    us: BTreeMap<usize, [bool; 4]>,
    vendor: u16,
    /// Consent is given, a publisher restriction bars the vendor, and precise location is allowed.
    consent: Option<[bool; 3]>,
}

#[test]
fn every_section_gives_the_fields_that_the_iabs_decoders_give() {
    let usual = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/iab/strings.jsonl");
    let lines = std::fs::read_to_string(std::env::var("SEGMENTD_IAB_STRINGS").unwrap_or(usual.into())).unwrap();
    let mut seen = BTreeSet::new();
    for theirs in lines.lines().map(|line| serde_json::from_str::<Decoded>(line).unwrap()) {
        let mut ours =
            Decoded { text: theirs.text.clone(), sections: vec![], us: BTreeMap::new(), consent: None, ..theirs };
        gpp::for_each_section(theirs.text.as_bytes(), |id, text| {
            ours.sections.push(id);
            ours.us.extend(gpp::us_section(id, text).map(|us| (id, [us.sale, us.sharing, us.targeted_ads, us.gpc])));
            if id == gpp::TCF_EU {
                ours.consent =
                    tcf::read(text, ours.vendor).map(|eu| [eu.is_given, eu.is_barred, eu.has_precise_location]);
            }
        });
        assert_eq!(ours, theirs);
        seen.extend(ours.sections);
    }
    assert!(seen.into_iter().eq([2].into_iter().chain(5..=27)));
}
