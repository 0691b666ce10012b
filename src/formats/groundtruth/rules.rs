//! The operator's rules for pings, and how they turn a listener's sightings into visits.

use std::io::Read;

use xxhash_rust::xxh3::Xxh3;

use super::countries::Countries;
use super::places::Places;
use crate::model::{Day, Segment};

/// A longer silence between two pings at a place ends the visit.
const MAX_GAP_S: u32 = 30 * 60;

/// Part of the fingerprint. Change it with the rules on consent, so that days read under the old rules are read again.
const CONSENT_RULES: &[u8] = b"TCF 2.3, and by place";

/// The operator's settings for pings: the places, the countries, and whose consent counts.
pub struct Rules {
    pub(super) places: Places,
    pub(super) countries: Countries,
    pub(super) tcf_vendor_id: Option<u16>,
}

impl Rules {
    pub fn new(places_geojson: impl Read, countries: &[String], tcf_vendor_id: Option<u16>) -> Result<Rules, String> {
        if tcf_vendor_id == Some(0) {
            return Err("tcf_vendor_id is 0, but vendor ids start at 1".into());
        }
        let countries = Countries::new(countries)?;
        Ok(Rules { places: Places::read(places_geojson, &countries)?, countries, tcf_vendor_id })
    }

    /// What is amiss with the places, though they can be used.
    pub fn warning(&self) -> Option<String> {
        let (first, others) = self.places.abroad.split_first()?;
        let more = if others.is_empty() { String::new() } else { format!(", and so do {} more", others.len()) };
        Some(format!("{first} lies outside `countries`{more}"))
    }

    /// The taxonomy that the places give. [`Rules::visits`] names a segment by its index here.
    pub fn segments(&self) -> &[Segment] {
        &self.places.segments
    }

    /// Changes when anything that decides a result does, and not with the layout of the places file.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = Xxh3::new();
        hash.update(&self.places.fingerprint.to_le_bytes());
        hash.update(&self.tcf_vendor_id.unwrap_or(0).to_le_bytes());
        hash.update(self.countries.codes().join(",").as_bytes());
        if self.tcf_vendor_id.is_some() || self.countries.may_be_under_gdpr {
            hash.update(CONSENT_RULES);
        }
        hash.digest()
    }

    /// Takes all of one listener's sightings in a delivery, as `(place, unix_s)` in any order. Calls `visit` for each
    /// segment of each visit that lasted long enough, with the day of the visit's last ping.
    pub fn visits(&self, sightings: &mut [(u32, u32)], mut visit: impl FnMut(u32, Day)) {
        sightings.sort_unstable();
        for stay in sightings.chunk_by(|earlier, later| earlier.0 == later.0 && later.1 - earlier.1 <= MAX_GAP_S) {
            let ((place, first_s), (_, last_s)) = (stay[0], stay[stay.len() - 1]);
            let place = &self.places.places[place as usize];
            if last_s - first_s >= place.min_dwell_s {
                place.segments.iter().for_each(|&segment| visit(segment, Day::of_unix_s(last_s.into())));
            }
        }
    }
}
