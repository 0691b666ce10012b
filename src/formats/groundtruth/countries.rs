//! Tells from coordinates whether a ping is in a supported country. The boundaries are © OpenStreetMap contributors,
//! under the ODbL.

use std::sync::LazyLock;

use country_boundaries::{BOUNDARIES_ODBL_360X180, BoundingBox, CountryBoundaries, LatLon};
use geo::Coord;

static BOUNDARIES: LazyLock<CountryBoundaries> = LazyLock::new(|| {
    CountryBoundaries::from_reader(BOUNDARIES_ODBL_360X180).expect("the library can read its own boundaries")
});

/// The EEA, the UK and Gibraltar. A country's code covers its overseas regions.
const UNDER_GDPR: &str =
    "AT BE BG CY CZ DE DK EE ES FI FR GB GI GR HR HU IE IS IT LI LT LU LV MT NL NO PL PT RO SE SI SK";

pub struct Countries {
    codes: Vec<String>,
    /// Some code is neither the US's nor Canada's, so a ping may come from where the GDPR holds.
    pub(super) may_be_under_gdpr: bool,
}

impl Countries {
    pub fn new(codes: &[String]) -> Result<Countries, String> {
        // The library takes 180° east for 180° west, which would make the box a line.
        let world = BoundingBox::new(-90.0, -180.0, 90.0, 179.9).expect("the world is a valid box");
        let known = BOUNDARIES.intersecting_ids(world);
        let mut codes: Vec<String> = codes.iter().map(|code| code.trim().to_ascii_uppercase()).collect();
        if let Some(unknown) = codes.iter().find(|code| !known.contains(code.as_str())) {
            return Err(format!("countries has {unknown:?}, which is no ISO 3166-1 alpha-2 code such as US, CA or GB"));
        }
        if codes.is_empty() {
            return Err("countries is empty, so every ping would be dropped; name at least one, such as US".into());
        }
        codes.sort();
        codes.dedup();
        let may_be_under_gdpr = codes.iter().any(|code| !code.starts_with("US") && !code.starts_with("CA"));
        Ok(Countries { codes, may_be_under_gdpr })
    }

    pub fn codes(&self) -> &[String] {
        &self.codes
    }

    #[inline]
    pub fn contain(&self, lat: f64, lon: f64) -> bool {
        LatLon::new(lat, lon).is_ok_and(|position| self.codes.iter().any(|code| BOUNDARIES.is_in(position, code)))
    }

    /// Whether the GDPR holds at a position, which must be in one of these countries.
    #[inline]
    pub fn is_under_gdpr(&self, lat: f64, lon: f64) -> bool {
        let is_under = |position| BOUNDARIES.ids(position).iter().any(|id| id.len() == 2 && UNDER_GDPR.contains(id));
        self.may_be_under_gdpr && LatLon::new(lat, lon).is_ok_and(is_under)
    }

    /// Whether a place with these corners lies in none of the countries. One that spans over a degree may hold a country
    /// without having a corner in it, so for such a place the answer is false.
    pub fn miss(&self, corners: &[Coord]) -> bool {
        let is_near = |corner: &Coord| (corner.x - corners[0].x).abs() < 1.0 && (corner.y - corners[0].y).abs() < 1.0;
        corners.iter().all(|corner| is_near(corner) && !self.contain(corner.y, corner.x))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shores_piers_and_islands_are_in_and_neighbours_are_out() {
        let countries = Countries::new(&["us".into(), "CA".into()]).unwrap();
        let inside = [
            ("Santa Monica Pier", 34.0075, -118.4999),
            ("Key West", 24.5465, -81.7975),
            ("Miami Beach", 25.7826, -80.1285),
            ("Liberty Island", 40.6892, -74.0445),
            ("Navy Pier", 41.8918, -87.5990),
            ("Nantucket", 41.2835, -70.0995),
            ("Waikiki", 21.2760, -157.8270),
            ("Attu, west of the antimeridian", 52.8450, 173.1800),
            ("Point Roberts", 48.9780, -123.0660),
            ("San Ysidro", 32.5520, -117.0430),
            ("Cape Spear", 47.5237, -52.6196),
            ("Tofino", 49.1530, -125.9066),
            ("on a cell's corner", 40.0, -100.0),
        ];
        for (name, lat, lon) in inside {
            assert!(countries.contain(lat, lon), "{name}");
        }
        let outside = [
            ("Tijuana", 32.5149, -117.0382),
            ("Ciudad Juárez", 31.7200, -106.4600),
            ("Saint-Pierre", 46.7800, -56.1770),
            ("Bimini", 25.7270, -79.2970),
            ("no fix", 0.0, 0.0),
            ("a corner of the map", -90.0, 180.0),
            ("another", 90.0, -180.0),
        ];
        for (name, lat, lon) in outside {
            assert!(!countries.contain(lat, lon), "{name}");
        }
    }

    #[test]
    fn an_unknown_code_or_none_is_refused() {
        assert!(Countries::new(&["US".into(), "UK".into()]).err().unwrap().contains("\"UK\""));
        assert!(Countries::new(&[]).err().unwrap().contains("empty"));
    }
}
