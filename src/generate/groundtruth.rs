//! Seeded GroundTruth data: places clustered in US cities, and a day of pings in and around them.

use std::f64::consts::TAU;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use fastrand::Rng;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::model::Day;

const HEADER: &str = "recordtype,exptimestamp,id,os,uid,uidtype,lat,lon,ha,va,alt,speed,speedaccuracy,direction,\
                      directionaccuracy,floor,country,gdpr,gdpr_consent,lmt,name";
/// Keeps a part under the spec's 500 MB.
const PINGS_A_PART: u64 = 8_000_000;
const METRES_A_DEGREE: f64 = 111_195.0;
const CITY_RADIUS_M: f64 = 40_000.0;
/// Latitude and longitude.
const CITIES: [(f64, f64); 12] = [
    (40.75, -73.98),
    (34.05, -118.24),
    (41.85, -87.75),
    (32.78, -96.80),
    (29.76, -95.37),
    (33.75, -84.39),
    (38.90, -77.04),
    (39.95, -75.17),
    (33.45, -112.07),
    (47.61, -122.30),
    (39.74, -104.99),
    (44.98, -93.27),
];
/// Place 0 is far from every city, so that no sensitive place can overlap it.
const FIRST_PLACE: (f64, f64) = (37.79867, -122.41762);
/// A segment id, a name, a price, and the seconds that a visit must last.
const KINDS: [(&str, &str, f64, u32); 8] = [
    ("coffee-shop-visitors", "Coffee shop visitors", 1.25, 0),
    ("grocery-shoppers", "Grocery shoppers", 0.9, 0),
    ("gym-goers", "Gym goers", 1.5, 900),
    ("auto-dealer-visitors", "Auto dealer visitors", 3.0, 600),
    ("fast-food-diners", "Fast food diners", 0.8, 0),
    ("moviegoers", "Moviegoers", 1.1, 1200),
    ("home-improvement-shoppers", "Home improvement shoppers", 1.75, 300),
    ("hotel-guests", "Hotel guests", 2.2, 1200),
];
/// A bundle, and a name as it is written in a row.
const APPS: [(&str, &str); 3] = [
    ("com.example.weather", "Weather Now"),
    ("com.example.transit", r"Bus\, Train and Tram"),
    ("com.example.coupons", "Coupon Finder"),
];

/// Writes one day's folder, with pings at the places of [`places_geojson`] for the same `places` and `seed`. The first
/// ping is listener 0's visit to place 0. Even listeners have a GAID, and odd ones an IDFA.
#[expect(clippy::too_many_arguments)]
pub fn write(
    inbox: &Path,
    partner: &str,
    day: Day,
    pings: u64,
    places: u32,
    seed: u64,
    listener: &dyn Fn(u64) -> String,
    listeners: u64,
) -> io::Result<()> {
    let folder = inbox.join(partner).join(day.to_string().replace('-', "/"));
    fs::create_dir_all(&folder)?;
    let mut random = Rng::with_seed(xxh3_64_with_seed(day.compact().as_bytes(), seed));
    let mut stay = Stay::first(day, listener(0));
    for part in 0..pings.div_ceil(PINGS_A_PART).max(1) {
        let file = File::create(folder.join(format!("part_{:04}.csv.gz", part + 1)))?;
        let mut out = BufWriter::with_capacity(1 << 16, GzEncoder::new(file, Compression::fast()));
        writeln!(out, "{HEADER}")?;
        for _ in 0..PINGS_A_PART.min(pings - part * PINGS_A_PART) {
            if stay.pings_left == 0 {
                let number = random.u64(..listeners.max(1));
                stay = Stay::random(&mut random, day, places, seed, number, listener(number));
            }
            stay.write_ping(&mut out, &mut random)?;
        }
        out.into_inner()?.finish()?;
    }
    fs::write(folder.join("_SUCCESS"), format!("{pings}\n"))
}

/// Circles and polygons in turn, one to a line. One place in a hundred is sensitive.
pub fn places_geojson(places: u32, seed: u64) -> String {
    let feature = |number: u32| {
        let (centre, radius_m) = place(number, seed);
        let (segment, name, price, min_dwell_s) = KINDS[number as usize % KINDS.len()];
        let mut properties = match number % 100 {
            99 => json!({"name": "Clinic", "sensitive": true}),
            _ => json!({"name": name, "segments": [segment], "price": price, "min_dwell_s": min_dwell_s}),
        };
        let position = |(lat, lon): (f64, f64)| [lon, lat].map(|degrees| (degrees * 1e6).round() / 1e6);
        let geometry = if number.is_multiple_of(2) {
            properties["radius_m"] = radius_m.into();
            json!({"type": "Point", "coordinates": position(centre)})
        } else {
            let ring = [0, 1, 2, 3, 4, 5, 0].map(|corner| position(moved(centre, radius_m, f64::from(corner) / 6.0)));
            json!({"type": "Polygon", "coordinates": [ring]})
        };
        json!({"type": "Feature", "properties": properties, "geometry": geometry}).to_string()
    };
    let features: Vec<String> = (0..places).map(feature).collect();
    format!("{{\"type\":\"FeatureCollection\",\"features\":[\n{}\n]}}\n", features.join(",\n"))
}

/// A few pings of one listener at one spot, some minutes apart.
struct Stay {
    listener: u64,
    uid: String,
    spot: (f64, f64),
    unix_ms: i64,
    pings_left: u32,
    accuracy_m: u32,
    speed_mph: u32,
    limits_tracking: bool,
}

impl Stay {
    fn first(day: Day, uid: String) -> Stay {
        let (spot, unix_ms) = (FIRST_PLACE, day.start_unix_s() * 1000);
        Stay { listener: 0, uid, spot, unix_ms, pings_left: 1, accuracy_m: 10, speed_mph: 0, limits_tracking: false }
    }

    /// Three stays in ten are at a place, and about one in seven breaks a rule.
    fn random(random: &mut Rng, day: Day, places: u32, seed: u64, listener: u64, uid: String) -> Stay {
        let at_place = places > 0 && random.u8(..10) < 3;
        Stay {
            listener,
            uid,
            spot: if at_place { place(random.u32(..places), seed).0 } else { in_a_city(random) },
            unix_ms: day.start_unix_s() * 1000 + random.i64(0..22 * 3_600_000),
            pings_left: random.u32(1..=6),
            accuracy_m: if random.u8(..100) < 5 { random.u32(101..2000) } else { random.u32(3..60) },
            speed_mph: if random.u8(..100) < 8 { random.u32(6..70) } else { random.u32(..4) },
            limits_tracking: random.u8(..100) < 2,
        }
    }

    fn write_ping(&mut self, out: &mut impl Write, random: &mut Rng) -> io::Result<()> {
        let Stay { uid, unix_ms, accuracy_m, speed_mph, .. } = &self;
        let (bundle, app) = APPS[(self.listener % APPS.len() as u64) as usize];
        let (os, uidtype, speed_accuracy, direction_accuracy, floor) = if self.listener.is_multiple_of(2) {
            ("android", "GAID", "1", "10", "")
        } else {
            ("ios", "IDFA", "", "", "0")
        };
        let (lat, lon) = moved(self.spot, random.f64() * 12.0, random.f64());
        let (va, alt, direction) = (random.u8(3..30), random.u16(..400), random.u16(..360));
        let lmt = u8::from(self.limits_tracking);
        writeln!(
            out,
            "0,{unix_ms},{bundle},{os},{uid},{uidtype},{lat:.6},{lon:.6},{accuracy_m},{va},{alt},{speed_mph},\
             {speed_accuracy},{direction},{direction_accuracy},{floor},us,0,,{lmt},{app}"
        )?;
        self.unix_ms += random.i64(120_000..900_000);
        self.pings_left -= 1;
        Ok(())
    }
}

/// A place's centre, and its radius in metres.
fn place(number: u32, seed: u64) -> ((f64, f64), f64) {
    let mut random = Rng::with_seed(xxh3_64_with_seed(&number.to_le_bytes(), seed));
    (if number == 0 { FIRST_PLACE } else { in_a_city(&mut random) }, random.u8(20..80).into())
}

/// An even spread of distances crowds the centre, as a city does.
fn in_a_city(random: &mut Rng) -> (f64, f64) {
    moved(CITIES[usize::from(random.u8(..CITIES.len() as u8))], random.f64() * CITY_RADIUS_M, random.f64())
}

/// The point `metres` away, in a direction given as a share of a full turn from east towards north.
fn moved((lat, lon): (f64, f64), metres: f64, turns: f64) -> (f64, f64) {
    let ((north, east), degrees) = ((turns * TAU).sin_cos(), metres / METRES_A_DEGREE);
    (lat + north * degrees, lon + east * degrees / lat.to_radians().cos())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::formats::groundtruth::{Columns, Rules, read_pings, success_count};
    use crate::model::{IdType, Kind, Tally};

    #[test]
    fn a_generated_day_is_on_spec_and_has_the_first_listeners_visit() {
        let (inbox, day) = (tempfile::tempdir().unwrap(), Day(20_820));
        let listener = |number: u64| format!("46ab0a92-8497-46dd-b70a-{number:012x}");
        write(inbox.path(), "acme", day, 2000, 300, 5, &listener, 100).unwrap();
        let folder = inbox.path().join("acme/2027/01/02");
        assert_eq!(success_count(&fs::read_to_string(folder.join("_SUCCESS")).unwrap()), Some(2000));
        let mut text = vec![];
        let part = File::open(folder.join("part_0001.csv.gz")).unwrap();
        flate2::read::GzDecoder::new(part).read_to_end(&mut text).unwrap();

        let rules = Rules::new(places_geojson(300, 5).as_bytes(), &["US".into()], None).unwrap();
        let mut tally = Tally::default();
        let header = Columns::find(&text, &mut tally).unwrap().unwrap();
        let pings = read_pings(&text[header.bytes..], &header.columns, &rules, day);
        assert_eq!((tally.findings.len(), pings.tally.rows, pings.tally.count(Kind::Bad)), (0, 2000, 0));
        assert!((150..500).contains(&pings.tally.count(Kind::Dropped)) && (350..700).contains(&pings.sightings.len()));

        let first = &pings.sightings[0];
        assert_eq!((first.key, first.place), (IdType::Gaid.key(listener(0).as_bytes()).unwrap(), 0));
        let mut visits = vec![];
        rules.visits(&mut [(0, first.unix_s)], |segment, day| visits.push((segment, day)));
        assert_eq!((visits, &rules.segments()[0].id[..]), (vec![(0, day)], "coffee-shop-visitors"));
    }
}
