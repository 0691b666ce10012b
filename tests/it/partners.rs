//! LiveRamp's and GroundTruth's files, and contracts across partners, through the real binary.

use std::io::{Cursor, Write};

use serde_json::json;
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::harness::*;

pub const DAY: &str = "acme/2027/01/02";
pub const PINGS_HEADER: &str = "recordtype,exptimestamp,id,os,uid,uidtype,lat,lon,ha,va,alt,speed,speedaccuracy,\
                                direction,directionaccuracy,floor,country,gdpr,gpdr_consent,lmt";
pub const CAFE: &str = "37.79867,-122.41762";
const GYM: &str = "40.005,-99.995";
const CLINIC: &str = "40.009,-99.991";
pub const PLACES: &str = r#"{"type": "FeatureCollection", "features": [
  {"type": "Feature", "properties": {"name": "Café", "segments": ["coffee"], "price": 1.25, "radius_m": 40},
   "geometry": {"type": "Point", "coordinates": [-122.41762, 37.79867]}},
  {"type": "Feature", "properties": {"name": "Gym", "segments": ["gym"], "min_dwell_s": 1200},
   "geometry": {"type": "Polygon", "coordinates": [[[-100, 40], [-99.99, 40], [-99.99, 40.01], [-100, 40.01], [-100, 40]]]}},
  {"type": "Feature", "properties": {"name": "Clinic", "sensitive": true, "radius_m": 30},
   "geometry": {"type": "Point", "coordinates": [-99.991, 40.009]}}
]}
"#;
pub const WITH_PLACES: &str = "[groundtruth]\nplaces = \"places.geojson\"\n";

/// A ping that every rule keeps, some minutes into 2027-01-02. Its other values are the spec's examples.
pub fn ping(uid: &str, position: &str, minute: u64) -> String {
    let unix_ms = 1_798_848_000_000 + minute * 60_000;
    format!("0,{unix_ms},com.appname,ios,{uid},IDFA,{position},10,10,200.9,1,1,90,10,12,us,0,Y29uc2VudF9zdHJpbmc=,0")
}

pub fn part(pings: &[String]) -> String {
    format!("{PINGS_HEADER}\n{}\n", pings.join("\n"))
}

pub fn liveramp(advertiser: &str, id_type: &str, day: &str) -> String {
    format!("liveramp/onboarding/{advertiser}/lr_{id_type}_segments_{day}_150815_1468649_part003.gz")
}

pub fn liveramp_taxonomy(advertiser: &str, day: &str) -> String {
    format!("liveramp/onboarding/{advertiser}/lr_onboarding_taxonomy_{day}_073917_651869.csv")
}

pub fn with_places() -> Site {
    let site = Site::new();
    site.write("places.geojson", PLACES);
    site.settings(WITH_PLACES);
    site
}

fn deliver_day(site: &Site, pings: &[String]) {
    site.deliver(&format!("{DAY}/part_0001.csv.gz"), part(pings));
    site.deliver(&format!("{DAY}/_SUCCESS"), pings.len().to_string());
}

fn visited(server: &Server, idfa: &str) -> String {
    server.lookup("groundtruth/acme", &[&format!("idfa:{idfa}")]).join(",").replace("groundtruth/acme:", "")
}

#[test]
fn one_lookup_gives_all_three_partners_and_a_contract_gives_exactly_its_feeds() {
    let site = with_places();
    site.deliver(TAXONOMY, "111\tAge > 25-30\t1.40\tTriton Digital\tAge\tActive");
    site.deliver(&triton("full.20270101.001.cookie"), format!("listener-id   segment-ids\n{ANN}   111,222,333,444"));
    site.deliver(&liveramp("shoes", "idfa", "20270101"), format!("{}\t1001,1002\n", BOB.to_uppercase()));
    site.deliver(&liveramp("hats", "idfa", "20270101"), format!("{BOB}\t2001\n"));
    deliver_day(&site, &[ping(BOB, CAFE, 0)]);
    let contracts = "[accounts.agency]\nfeeds = [\"triton/*/12345\", \"liveramp/shoes\", \"groundtruth/*\"]\n\
                     [accounts.12345]\nfeeds = [\"liveramp/hats\"]\n";
    site.settings(&format!("{WITH_PLACES}{contracts}"));

    let (server, cookie, idfa) = (site.serve(), format!("cookie:{ANN}"), format!("idfa:{BOB}"));
    let all = ["groundtruth/acme:coffee", "liveramp/shoes:1001", "liveramp/shoes:1002", "triton/Acme/12345:111"];
    assert_eq!(server.lookup("agency", &[&cookie, &idfa]), all);
    assert_eq!(server.lookup(ACCOUNT, &[&cookie, &idfa]), ["liveramp/hats:2001"]);
    assert_eq!(server.lookup("liveramp/shoes", &[&cookie, &idfa]), all[1..3]);
}

#[test]
fn liveramp_deliveries_add_in_any_order_and_each_membership_expires_alone() {
    let mut site = Site::new();
    site.deliver(&liveramp("shoes", "aaid", "20270102"), format!("{ANN}\t2,3"));
    assert_eq!(site.load().code, 0);
    site.deliver(&liveramp("shoes", "aaid", "20261215"), format!("{ANN}\t1,2"));
    for (now, segments) in [
        ("2027-01-19T23:59:59Z", "1,2,3"),
        ("2027-01-20T00:00:00Z", "2,3"),
        ("2027-02-06T23:59:59Z", "2,3"),
        ("2027-02-07T00:00:00Z", ""),
    ] {
        site.now = now.into();
        let found = site.serve().lookup("liveramp/shoes", &[&format!("gaid:{ANN}")]);
        assert_eq!(found.join(",").replace("liveramp/shoes:", ""), segments, "{now}");
    }
}

#[test]
fn liveramp_taxonomies_add_and_rename_and_unnamed_segments_are_served() {
    let (site, data) = (Site::new(), liveramp("shoes", "RampID", "20270102"));
    site.deliver(&liveramp_taxonomy("shoes", "20270101"), "Segment ID,Field Label,Value Label\n1,Age,25\n2,Shoe,Boot");
    let delta = "Segment ID,Field Label,Value Label,Delta\n2,Shoe,\"Boot, tall\",true";
    site.deliver(&liveramp_taxonomy("shoes", "20270102"), delta);
    site.deliver(&data, "XY1000bIP\t1,2,3");
    assert_eq!(site.load().delivery(&data)["unknown_segment_ids"], json!(["3"]));

    let server = site.serve();
    assert_eq!(server.lookup("liveramp/shoes", &["rampid:XY1000bIP"]).len(), 3);
    assert!(server.lookup("liveramp/shoes", &["rampid:xy1000bip"]).is_empty());
    let explained = server.run(&["lookup", "--account", "liveramp/shoes", "--explain", "rampid:XY1000bIP"]);
    explained.assert(0, "Age: 25").assert(0, "Shoe: Boot, tall");
}

#[test]
fn a_day_waits_for_places_and_success_and_is_held_until_the_count_fits() {
    let (site, success) = (with_places(), format!("{DAY}/_SUCCESS"));
    site.deliver(&format!("{DAY}/part_0001.csv"), part(&vec![ping(ANN, CAFE, 0); 1000]));
    site.load().assert(0, "").assert_state(DAY, "WAITING", "no _SUCCESS");
    site.deliver(&success, "");
    site.settings("");
    site.load().assert_state(DAY, "WAITING", "no places");
    site.settings(WITH_PLACES);
    site.load().assert(1, "").assert_state(DAY, "HELD", "holds no number");
    site.deliver(&success, "1,003\n");
    site.load().assert_state(DAY, "HELD", "says 1003 rows, but the parts have 1000 rows, or 1001");
    site.deliver(&format!("{DAY}/part_0002.csv.gz"), part(&[ping(BOB, CAFE, 0)]));
    site.load().assert(0, "").assert_state(DAY, "APPLIED", "");

    let server = site.serve();
    site.deliver(&format!("{DAY}/part_0003.csv"), part(&[ping(CAT, CAFE, 0)]));
    server.reload().assert_state(DAY, "HELD", "earlier self stays");
    assert_eq!([ANN, BOB, CAT].map(|id| visited(&server, id)), ["coffee", "coffee", ""]);
    site.deliver(&success, "1002\r\n");
    server.reload().assert_state(DAY, "APPLIED", "");
    assert_eq!([ANN, BOB, CAT].map(|id| visited(&server, id)), ["coffee"; 3]);
}

#[test]
fn dwell_spans_parts_and_the_report_counts_visits_and_dropped_pings() {
    let site = with_places();
    let limited = ping(CAT, CAFE, 0).replace("=,0", "=,1");
    let passing = ping(CAT, CAFE, 0).replace("200.9,1,", "200.9,10,");
    let first = [ping(ANN, GYM, 20), ping(BOB, GYM, 0), ping(CAT, CLINIC, 0), ping(CAT, CLINIC, 25), limited, passing];
    site.deliver(&format!("{DAY}/a.csv"), part(&first));
    site.deliver(&format!("{DAY}/b.gz"), part(&[ping(ANN, GYM, 0), ping(BOB, GYM, 31), ping(BOB, CAFE, 300)]));
    site.deliver(&format!("{DAY}/_SUCCESS"), "9");
    let report = site.load().delivery(DAY);
    assert_eq!(report["visits"], json!({"coffee": 1, "gym": 1}));
    let findings = report["findings"].as_array().unwrap().iter();
    let causes: Vec<_> = findings.map(|finding| format!("{} {}", finding["count"], finding["cause"])).collect();
    assert_eq!(
        causes,
        [r#"2 "the ping is at a sensitive place""#, r#"1 "lmt is not 0""#, r#"1 "speed is over 5 mph""#]
    );

    let server = site.serve();
    assert_eq!([ANN, BOB, CAT].map(|id| visited(&server, id)), ["gym", "coffee", ""]);
    for file in files(&site.data()) {
        let stored = String::from_utf8_lossy(&std::fs::read(&file).unwrap()).into_owned();
        assert!(["37.798", "99.99", ANN, CAT].iter().all(|secret| !stored.contains(secret)), "{file:?}");
    }
}

#[test]
fn zips_are_read_with_data_descriptors_and_without_their_clutter() {
    let (site, options) = (with_places(), SimpleFileOptions::default());
    let mut streamed = ZipWriter::new_stream(vec![]);
    streamed.start_file("pings.csv", options).unwrap();
    streamed.write_all(part(&[ping(ANN, CAFE, 0)]).as_bytes()).unwrap();
    let streamed = streamed.finish().unwrap().into_inner();
    assert!(streamed.windows(4).any(|bytes| bytes == b"PK\x07\x08"));
    let mut from_a_mac = ZipWriter::new(Cursor::new(vec![]));
    from_a_mac.add_directory("day", options).unwrap();
    let (bob, cat) = (part(&[ping(BOB, CAFE, 0)]), part(&[ping(CAT, CAFE, 0)]));
    for (name, text) in [("day/a.csv", &*bob), ("__MACOSX/day/._a.csv", "\0\u{5}"), (".DS_Store", "x"), ("b.csv", &cat)]
    {
        from_a_mac.start_file(name, options).unwrap();
        from_a_mac.write_all(text.as_bytes()).unwrap();
    }
    site.deliver_bytes(&format!("{DAY}/a.zip"), &streamed[..streamed.len() - 30]);
    site.deliver_bytes(&format!("{DAY}/b.ZIP"), from_a_mac.finish().unwrap().into_inner());
    site.deliver(&format!("{DAY}/_SUCCESS"), "3");
    site.load().assert_state(DAY, "REJECTED", "a.zip: the zip cannot be read");
    site.deliver_bytes(&format!("{DAY}/a.zip"), streamed);
    let server = site.serve();
    assert_eq!([ANN, BOB, CAT].map(|id| visited(&server, id)), ["coffee"; 3]);
}

#[test]
fn a_missing_column_rejects_a_day_and_dropping_every_ping_holds_it() {
    let site = with_places();
    deliver_day(&site, &[ping(ANN, "48.85,2.35", 0)]);
    site.load().assert_state(DAY, "HELD", "every ping is dropped, most because the ping is not in a supported country");
    site.deliver(&format!("{DAY}/part_0001.csv.gz"), part(&[ping(ANN, CAFE, 0)]).replace(",ha,", ",accuracy,"));
    site.load().assert_state(DAY, "REJECTED", "part_0001.csv.gz: the header lacks the mandatory column ha");
}

#[test]
fn faulty_places_are_refused_at_start_and_changed_ones_rebuild_the_feed() {
    let site = with_places();
    deliver_day(&site, &[ping(ANN, CAFE, 0)]);
    site.write("places.geojson", PLACES.replace(", \"radius_m\": 30", ""));
    let named = "places.geojson: features[2] (\"Clinic\"): a point needs a radius_m";
    site.load().assert(2, named);
    run(site.command("serve").args(["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"])).assert(2, named);

    site.write("places.geojson", PLACES);
    let server = site.serve();
    assert_eq!(visited(&server, ANN), "coffee");
    site.write("places.geojson", PLACES.replace("coffee", "tea"));
    server.reload().assert_state(DAY, "APPLIED", "");
    assert_eq!(visited(&server, ANN), "tea");
}
