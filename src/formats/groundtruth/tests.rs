//! Parts and places go in, and sightings, visits and findings come out.

use serde_json::{Value, json};

use super::consent::NO_CONSENT_STRING;
use super::consent::tests::tc_string;
use super::*;
use crate::model::{Day, IdType, Kind, Tally};

/// 2016-07-06, the day of the spec's example timestamp.
const DAY: Day = Day(16_988);
/// The spec's example values, but for a speed at which the ping is kept.
const EXAMPLE: [(&str, &str); 22] = [
    ("recordtype", "0"),
    ("exptimestamp", "1467843086186"),
    ("id", "com.appname"),
    ("os", "ios"),
    ("uid", "46ab0a92-8497-46dd-b70a-d640a225ec24"),
    ("uidtype", "IDFA"),
    ("lat", "37.79867"),
    ("lon", "-122.41762"),
    ("ha", "10"),
    ("va", "10"),
    ("alt", "200.9"),
    ("speed", "1"),
    ("speedaccuracy", "1"),
    ("direction", "90"),
    ("directionaccuracy", "10"),
    ("floor", "12"),
    ("country", "us"),
    ("ua", r"Mozilla/5.0 (Macintosh; Intel Mac OS X 10_13_2) AppleWebKit/537.36 (KHTML\, like Gecko)"),
    ("gdpr", "0"),
    ("gpdr_consent", "Y29uc2VudF9zdHJpbmc="),
    ("lmt", "0"),
    ("coppa", "0"),
];

fn header() -> String {
    EXAMPLE.map(|(name, _)| name).join(",")
}

fn row(changes: &[(&str, &str)]) -> String {
    EXAMPLE
        .map(|(name, value)| changes.iter().find(|change| change.0 == name).map_or(value, |change| change.1))
        .join(",")
}

fn square(lon: f64, lat: f64, half: f64) -> Value {
    json!([(-1., -1.), (1., -1.), (1., 1.), (-1., 1.), (-1., -1.)].map(|(x, y)| [lon + x * half, lat + y * half]))
}

fn feature(kind: &str, coordinates: Value, properties: Value) -> Value {
    json!({"type": "Feature", "geometry": {"type": kind, "coordinates": coordinates}, "properties": properties})
}

fn collection(features: &[Value]) -> String {
    json!({"type": "FeatureCollection", "features": features}).to_string()
}

fn places() -> String {
    let cafe = json!({"name": "Café", "radius_m": 50, "segments": ["coffee", "out"], "price": 1.4});
    let mall = json!({"name": "Mall", "segments": ["out", 7, "out"], "price": "$2.50", "min_dwell_s": 2400});
    let rings = json!([[square(-100.0, 40.0, 0.1), square(-100.0, 40.0, 0.01)], [square(-100.1, 40.0, 0.05)]]);
    collection(&[
        feature("Point", json!([-122.41762, 37.79867, 12]), cafe),
        feature("MultiPolygon", rings, mall),
        feature("Polygon", json!([square(-99.95, 40.05, 0.001)]), json!({"sensitive": true, "segments": ["clinic"]})),
        feature("Point", json!([-99.95, 39.95]), json!({"radius_m": "30", "segments": ["kiosk"], "price": null})),
    ])
}

fn rules_of(places: impl AsRef<[u8]>) -> Result<Rules, String> {
    Rules::new(places.as_ref(), &["US".into(), "CA".into()], Some(123))
}

fn read_by(rules: &Rules, part: &[u8]) -> Result<Pings, String> {
    let header = Columns::find(part, &mut Tally::default())?.ok_or("empty")?;
    Ok(read_pings(&part[header.bytes..], &header.columns, rules, DAY))
}

fn read(part: &str) -> Result<Pings, String> {
    static RULES: std::sync::LazyLock<Rules> = std::sync::LazyLock::new(|| rules_of(places()).unwrap());
    read_by(&RULES, part.as_bytes())
}

fn read_row(changes: &[(&str, &str)]) -> Pings {
    read(&format!("{}\n{}\n", header(), row(changes))).unwrap()
}

#[test]
fn the_example_row_is_a_sighting_in_every_form() {
    let key = IdType::Idfa.key(EXAMPLE[4].1.as_bytes()).unwrap();
    let expected = [Sighting { id_type: IdType::Idfa, key, place: 0, unix_s: 1_467_843_086 }];
    let (header, row) = (header(), row(&[]));
    let each = |form: fn(&str) -> String| {
        format!("{}\n{}", EXAMPLE.map(|cell| form(cell.0)).join(","), EXAMPLE.map(|cell| form(cell.1)).join(","))
    };
    let (names, values): (Vec<_>, Vec<_>) = EXAMPLE.into_iter().rev().unzip();
    let forms = [
        format!("{header}\n{row}\n"),
        format!("\u{feff}{header}\r\n\r\n{row}"),
        format!("Daily pings, by uid\r\r{header}\r{row}\r,,,\r \r"),
        format!("{header},\n{row}\n"),
        format!("{}\n{row}", header.replace("gpdr_consent", "GDPR Consent").replace("uidtype", "uid-type")),
        format!("{}\n{}", names.join(","), values.join(",")),
        each(str::to_uppercase),
        each(|cell| format!(" {cell}\u{a0}")),
        each(|cell| format!("\"{}\"", cell.replace('\\', ""))),
    ];
    for form in forms {
        let pings = read(&form).unwrap();
        assert_eq!(
            (&pings.sightings[..], pings.tally.rows, pings.tally.findings),
            (&expected[..], 1, vec![]),
            "{form}"
        );
    }
}

#[test]
fn pings_at_the_edge_of_each_rule_are_kept() {
    let consent = tc_string("1", "1011", &[]);
    let kept: [&[(&str, &str)]; 9] = [
        &[("ha", "100"), ("speed", "5")],
        &[("ha", "0.1"), ("speed", "-1")],
        &[("speed", ""), ("coppa", ""), ("lmt", "0.0")],
        &[("exptimestamp", "1467417600000")],
        &[("exptimestamp", "1467935999999")],
        &[("exptimestamp", "1467843086")],
        &[("exptimestamp", "1.467843086186E12")],
        &[("country", "de"), ("uidtype", "aaid")],
        &[("gdpr", "1"), ("gpdr_consent", &consent)],
    ];
    for changes in kept {
        assert_eq!(read_row(changes).sightings.len(), 1, "{changes:?}");
    }
}

#[test]
fn each_ping_that_is_not_kept_has_one_cause() {
    let refused = tc_string("0", "1011", &[]);
    let cases: [(&[(&str, &str)], _, _); 26] = [
        (&[("recordtype", "1"), ("uidtype", "cookie")], Kind::Dropped, "recordtype"),
        (&[("lmt", "1"), ("uid", "")], Kind::Dropped, "lmt"),
        (&[("lmt", "")], Kind::Dropped, "lmt"),
        (&[("coppa", "1")], Kind::Dropped, "coppa"),
        (&[("gdpr", "1"), ("gpdr_consent", "")], Kind::Dropped, NO_CONSENT_STRING.cause),
        (&[("gdpr", ""), ("gpdr_consent", "")], Kind::Dropped, "neither 0 nor 1"),
        (&[("gdpr", "1")], Kind::Dropped, "not a TCF v2"),
        (&[("gdpr", "1"), ("gpdr_consent", &refused)], Kind::Dropped, "special feature 1"),
        (&[("exptimestamp", "1467417599999")], Kind::Dropped, "96 hours before"),
        (&[("exptimestamp", "1467936000000")], Kind::Dropped, "24 hours after"),
        (&[("exptimestamp", "1e300")], Kind::Dropped, "24 hours after"),
        (&[("lat", "19.43"), ("lon", "-99.13")], Kind::Dropped, "country"),
        (&[("ha", "0")], Kind::Dropped, "ha is"),
        (&[("ha", "")], Kind::Dropped, "ha is"),
        (&[("ha", "100.1")], Kind::Dropped, "ha is"),
        (&[("speed", "10")], Kind::Dropped, "5 mph"),
        (&[("lat", "40.05"), ("lon", "-99.95")], Kind::Dropped, "sensitive"),
        (&[("uid", "00000000-0000-0000-0000-000000000000")], Kind::Skipped, "placeholder"),
        (&[("uid", "phone")], Kind::Bad, "hex digits"),
        (&[("uidtype", "ip")], Kind::Bad, "uidtype"),
        (&[("exptimestamp", "2016-07-06")], Kind::Bad, "exptimestamp"),
        (&[("lat", "NaN")], Kind::Bad, "position"),
        (&[("lat", "-122.41762"), ("lon", "37.79867")], Kind::Bad, "position"),
        (&[("speed", "-inf")], Kind::Bad, "speed"),
        (&[("ua", "KHTML, like Gecko")], Kind::Bad, "more cells"),
        (&[("ua", r"C:\")], Kind::Bad, "fewer cells"),
    ];
    for (changes, kind, cause) in cases {
        let Pings { tally, sightings, .. } = read_row(changes);
        let [finding] = &tally.findings[..] else { panic!("{changes:?} gave {tally:?}") };
        assert_eq!((tally.rows, finding.kind, finding.count, sightings.len()), (1, kind, 1, 0), "{changes:?}");
        assert!(finding.cause.contains(cause), "{changes:?} gave {}", finding.cause);
    }
}

#[test]
fn consent_is_read_under_either_spelling_and_only_for_a_vendor() {
    let row = row(&[("gdpr", "1"), ("gpdr_consent", &tc_string("1", "1011", &[]))]);
    let part = format!("gdpr_consent,{}\n,{row}", header());
    assert_eq!(read(&part).unwrap().sightings.len(), 1);
    let no_vendor = Rules::new(places().as_bytes(), &["US".into()], None).unwrap();
    assert!(read_by(&no_vendor, part.as_bytes()).unwrap().tally.findings[0].cause.contains("tcf_vendor_id"));
}

#[test]
fn findings_give_the_line_and_no_coordinate() {
    let (fast, at_clinic) = (row(&[("speed", "10")]), row(&[("lat", "40.05"), ("lon", "-99.95")]));
    let pings = read(&format!("{0}\n\n{fast}\n{0}\n{at_clinic}\n{1}", header(), fast.replace(',', "\t"))).unwrap();
    let samples: Vec<_> = pings.tally.findings.iter().map(|finding| &finding.places[0]).collect();
    assert_eq!((pings.lines, pings.tally.rows), (5, 3));
    assert_eq!(samples.iter().map(|sample| sample.line).collect::<Vec<_>>(), [2, 3, 4, 5]);
    assert!(samples[0].text.contains(",IDFA,37.*,-122.*,10,10,200.9,10,"), "{}", samples[0].text);
    assert_eq!((&pings.tally.findings[1].cause[..], &samples[2].text[..]), (REPEATED_HEADER.cause, ""));
    assert!(pings.tally.findings[3].cause.contains("tabs"));
}

#[test]
fn a_faulty_header_is_named() {
    let error = |part: &str| read(part).unwrap_err();
    assert_eq!(error(&header().replace(",lmt", "")), "the header lacks the mandatory column lmt");
    assert!(error(&header().replace(",lat,lon", "").replace("gpdr_", "")).ends_with("columns lat, lon, gdpr_consent"));
    assert!(error(&(header() + ",LAT")).contains("lat more than once"));
    assert!(error(&header().replace(',', ";")).contains("semicolons"));
    assert!(error(&header().replace(',', "\t")).contains("tabs"));
    assert!(error(&row(&[])).starts_with("there is no header"));
    assert_eq!([error(""), error("\n \r\n,,")], ["empty"; 2]);
}

#[test]
fn a_missing_column_that_no_rule_reads_is_a_warning() {
    let above = format!("Title\r\n\r\n{}\r\n", header().replace(",va", "").replace(",coppa", ""));
    let mut tally = Tally::default();
    let found = Columns::find(format!("{above}0,1").as_bytes(), &mut tally).unwrap().unwrap();
    assert_eq!((found.bytes, found.lines, tally.count(Kind::Warning)), (above.len(), 3, 1));
    assert_eq!(tally.findings[0].cause, "the header lacks the mandatory column va");
}

#[test]
fn a_ping_is_seen_once_in_each_place_around_it_and_not_in_a_hole() {
    let at = |lat, lon| -> Vec<u32> {
        read_row(&[("lat", lat), ("lon", lon)]).sightings.iter().map(|sighting| sighting.place).collect()
    };
    assert_eq!([at("40", "-100.07"), at("40", "-100.14"), at("39.95", "-99.95")], [vec![1], vec![1], vec![1, 3]]);
    assert!(at("40", "-100").is_empty() && at("37.7992", "-122.41762").is_empty());
}

#[test]
fn a_visit_lasts_long_enough_without_a_long_gap_and_is_dated_by_its_end() {
    let rules = rules_of(places()).unwrap();
    let midnight = DAY.plus(1).start_unix_s() as u32;
    let visits = |pings: &[(u32, u32)]| {
        let mut sightings: Vec<_> = pings.iter().map(|&(place, after_s)| (place, midnight - 2000 + after_s)).collect();
        let mut visits = vec![];
        rules.visits(&mut sightings, |segment, day| visits.push((&rules.segments()[segment as usize].id[..], day)));
        visits
    };
    assert_eq!(visits(&[(1, 2400), (1, 0), (1, 1800)]), [("out", DAY.plus(1)), ("7", DAY.plus(1))]);
    assert_eq!(visits(&[(1, 2399), (1, 0), (1, 1800)]), []);
    assert_eq!(visits(&[(1, 2400), (1, 0), (1, 1801), (3, 900)]), [("kiosk", DAY)]);
    assert_eq!(visits(&[(3, 0), (3, 0), (3, 60), (3, 9000)]), [("kiosk", DAY), ("kiosk", DAY.plus(1))]);
}

#[test]
fn places_give_the_taxonomy() {
    let rules = rules_of(places()).unwrap();
    let found: Vec<_> = rules.segments().iter().map(|s| (&s.id[..], &s.name[..], s.cpm_micros, s.active)).collect();
    let expected = [
        ("coffee", "Café", 1_400_000, true),
        ("out", "out", 2_500_000, true),
        ("7", "Mall", 2_500_000, true),
        ("kiosk", "kiosk", 0, true),
    ];
    assert_eq!(found, expected);
}

#[test]
fn the_fingerprint_follows_meaning_and_not_form() {
    let of = |places: &[u8]| rules_of(places).unwrap().fingerprint();
    let clean = of(places().as_bytes());
    let spaced = format!("\u{feff}\r\n{}\r\n", places().replace(',', " ,\r\n"));
    assert_eq!(of(spaced.as_bytes()), clean);
    assert_eq!(of(&spaced.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), clean);
    assert_eq!(of(&spaced.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>()), clean);
    for (old, new) in [(":50", ":51"), ("2400", "2401"), ("kiosk", "stall"), ("39.95]", "39.96]"), ("true", "false")] {
        assert_ne!(of(places().replace(old, new).as_bytes()), clean, "{old}");
    }
    let with = |countries: [&str; 2], vendor| {
        Rules::new(places().as_bytes(), &countries.map(String::from), vendor).unwrap().fingerprint() == clean
    };
    assert!(with(["ca", "us"], Some(123)) && !with(["US", "MX"], Some(123)) && !with(["US", "CA"], None));
}

#[test]
fn a_name_that_is_not_utf8_keeps_its_place() {
    let latin1: Vec<u8> = places().chars().map(|c| c as u8).collect();
    assert_eq!(rules_of(latin1).unwrap().segments()[0].name, "Caf\u{fffd}");
}

#[test]
fn a_faulty_feature_is_named() {
    let point = || json!([-100, 40]);
    let cases = [
        ("Point", point(), json!({"radius_m": null}), "needs a radius_m"),
        ("Point", point(), json!({"radius_m": -5}), "radius_m is -5"),
        ("Point", point(), json!({"min_dwell_s": "NaN"}), "min_dwell_s"),
        ("Point", point(), json!({"segments": []}), "needs segments"),
        ("Point", point(), json!({"segments": "a"}), "needs segments"),
        ("Point", point(), json!({"segments": ["a b"]}), "\"a b\" is not a segment id"),
        ("Point", point(), json!({"sensitive": "yes"}), "not true or false"),
        ("Point", point(), json!({"price": -1}), "negative"),
        ("Point", json!([40, -100]), json!({}), "[longitude, latitude]"),
        ("Point", json!("here"), json!({}), "not a GeoJSON feature"),
        ("LineString", json!([[0, 0], [1, 1]]), json!({}), "it is a LineString"),
        ("Polygon", json!([]), json!({}), "no ring"),
        ("Polygon", json!([[[0, 0], [1, 0], [1, 1], [0, 1]]]), json!({}), "the last the same as the first"),
        ("Polygon", json!([[[0, 0], [1, 1], [2, 2], [0, 0]]]), json!({}), "no area"),
        ("Polygon", json!([[[179, 0], [-179, 0], [179, 1], [179, 0]]]), json!({}), "antimeridian"),
    ];
    for (kind, coordinates, changes, fault) in cases {
        let mut properties = json!({"name": "Depot\n", "radius_m": 5, "segments": ["a"]});
        let sound = feature("Point", point(), properties.clone());
        properties.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let error = rules_of(collection(&[sound, feature(kind, coordinates, properties)])).err().unwrap();
        assert!(error.starts_with(r#"features[1] ("Depot\n"): "#) && error.contains(fault), "{error}");
    }
    for other in ["", "[]", "{}", "name,lat,lon", r#"{"type": "Feature"}"#] {
        assert_eq!(rules_of(other).err().unwrap(), "the places are not a GeoJSON FeatureCollection");
    }
    assert!(rules_of(&places()[..100]).err().unwrap().starts_with("features[0]: EOF"));
}

#[test]
fn success_holds_one_number() {
    for text in ["1234567", "1234567\r\n", "\u{feff} 1,234,567\n", "\"1.234.567\"", "1 234 567", "1_234_567"] {
        assert_eq!(success_count(text), Some(1_234_567), "{text}");
    }
    assert_eq!(success_count("0\n"), Some(0));
    for text in ["", "done", "-1", "+123", "1.5", "12,34", "100\n200", "1,234.567", "99999999999999999999"] {
        assert_eq!(success_count(text), None, "{text}");
    }
}
