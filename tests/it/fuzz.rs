//! Seeded damage to sound input, for each parser written here. `SEGMENTD_FUZZ_SECONDS` makes each test run that long.

use std::time::Instant;

use fastrand::Rng;
use parking_lot::Mutex;
use segmentd::formats::first_lines;
use segmentd::formats::groundtruth::{Columns, Rules, read_pings, success_count};
use segmentd::formats::layout::{Layout, Rows, recognize, recognize_alone};
use segmentd::formats::listeners::{ListenerFile, Parser};
use segmentd::formats::price::parse_micros;
use segmentd::formats::taxonomy::{self, Dialect};
use segmentd::formats::text::Text;
use segmentd::model::{Day, Environment, Id, IdType, Kind, SegmentIds, Tally, dollars, is_segment_id};
use segmentd::query::expression::{Expression, Terms};

use crate::bid_time::strings::{GPP_OF_TWO_STATES, GPP_WITH_GPC, TC_FOR_VENDOR};

const ROUNDS: u64 = 300;
const PIECES: [&str; 28] = [
    ",",
    "\t",
    "\"",
    "\\",
    "\r",
    "\n",
    " ",
    "\u{a0}",
    "\u{feff}",
    "é",
    "\0",
    "+",
    "-",
    ".",
    "/",
    ":",
    "_",
    "e",
    "0",
    "9",
    "(",
    ")",
    "[",
    "]",
    "id",
    "NaN",
    "1e308",
    "99999999999999999999",
];
const PLACES: &str = r#"{"type":"FeatureCollection","features":[
    {"type":"Feature","properties":{"radius_m":50,"segments":["a"],"price":1.4},
     "geometry":{"type":"Point","coordinates":[-122.41762,37.79867]}},
    {"type":"Feature","properties":{"sensitive":true,"min_dwell_s":60},
     "geometry":{"type":"Polygon","coordinates":[[[-100,40],[-99.9,40],[-99.9,40.1],[-100,40]]]}}]}"#;

/// Gives `test` damaged copies of the samples, and names the one on which it panics.
fn fuzz(samples: &[&str], mut test: impl FnMut(&[u8])) {
    let seconds = std::env::var("SEGMENTD_FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let (mut random, started, mut rounds) = (Rng::with_seed(1), Instant::now(), 0);
    while rounds < ROUNDS || started.elapsed().as_secs() < seconds {
        let mut bytes = random.choice(samples).unwrap().as_bytes().to_vec();
        for _ in 0..random.usize(1..6) {
            let (at, from) = (random.usize(..=bytes.len()), random.usize(..=bytes.len()));
            let new = match random.u8(..8) {
                0 => vec![random.u8(..)],
                1 => bytes[from..bytes.len().min(from + random.usize(..40))].to_vec(),
                _ => random.choice(PIECES).unwrap().repeat(random.usize(..3)).into_bytes(),
            };
            let cut = if random.u8(..16) == 0 { random.usize(..60) } else { random.usize(..3) };
            bytes.splice(at..bytes.len().min(at + cut), new);
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(&bytes)));
        assert!(outcome.is_ok(), "on b\"{}\"", bytes.escape_ascii());
        rounds += 1;
    }
    println!("{rounds} inputs in {} s", started.elapsed().as_secs());
}

/// A second pass knows every segment id, so it takes the fast path wherever that will have a row.
#[test]
fn listener_rows_read_the_same_by_the_fast_path_and_the_slow() {
    let samples = [
        "Title\nlistener-id\tsegment-ids\n90468516-427e-453b-b8f7-fee93c539f76\t111,222,a-long-segment\n10.1.2.3\t7\nc1   8\n",
        "+90468516-427e-453b-b8f7-fee93c539f76\t1,2\r\n-10.1.2.3\t2\r\n\"+abc=\"\t\"1,12345678\"\r\n+x9\t\r\n",
    ];
    fuzz(&samples, |text| {
        for (rows, id_type) in
            [(Rows::Full, IdType::Gaid), (Rows::Incremental, IdType::Cookie), (Rows::LiveRamp, IdType::Ip)]
        {
            let segment_ids = Mutex::new(SegmentIds::default());
            let (file, mut parser) = (
                ListenerFile {
                    rows,
                    id_type: &id_type,
                    segment_ids: &segment_ids,
                    is_listed: &|_| false,
                    is_erased_otherwise: None,
                    full: segmentd::model::Op::Set,
                },
                Parser::default(),
            );
            let [first, second] = [(); 2].map(|()| {
                let mut records = vec![];
                let record = |key, op, numbers: &[_]| records.push((key, op, numbers.to_vec()));
                let tally =
                    parser.parse(&file, text, first_lines::title_lines(file.id_type, text), record).unwrap().tally;
                assert_eq!(tally.rows, records.len() as u64 + tally.count(Kind::Bad) + tally.count(Kind::Skipped));
                (records, tally)
            });
            assert_eq!(first, second);
            assert!(segment_ids.lock().by_number().all(is_segment_id));
        }
    });
}

#[test]
fn taxonomies_give_only_valid_segments() {
    let samples = [
        "Title\nSegment ID\tSegment Name\tPrice\tCompany\tStatus\n1\t\"A \"\"b\"\"\"\t$1.40\tX\tActive\n2\tB\t1,40\tInactive\n",
        "Segment ID,Field Label,Value Label,Delta\n1, \"Age, years\",25-30,Y\n2,\"Two\nlines\",b\n",
    ];
    fuzz(&samples, |bytes| {
        for dialect in [Dialect::Triton, Dialect::LiveRamp] {
            if let Ok((segments, tally)) = taxonomy::read(dialect, &mut Text::open("a", bytes, 1 << 20).unwrap()) {
                assert!(segments.len() as u64 + tally.count(Kind::Bad) <= tally.rows);
                assert!(segments.iter().all(|one| is_segment_id(&one.id) && !(one.active && one.name.is_empty())));
            }
        }
    });
}

#[test]
fn a_path_reaches_only_a_feed_that_it_names() {
    let samples = [
        "prod/Acme/12345/segments/20270101/full.20270101.001.gaid.tsv.gz",
        "prod/Acme/12345/taxonomy/20270101/20270101.001.taxonomy.tsv.gz",
        "liveramp/onboarding/shoes/lr_aaid_segments_20180821_150815_1468649_part003.gz",
        "acme/2027/01/02/part_0001.csv",
    ];
    fuzz(&samples, |bytes| {
        let path = String::from_utf8_lossy(bytes);
        if let Layout::Delivery(named) = recognize(&path, Environment::Prod) {
            assert!(path.starts_with(&named.order.path) && path.contains(named.feed.split_once('/').unwrap().1));
        }
        assert!(
            recognize_alone(&path, Day(1), || true)
                .is_none_or(|named| named.feed == "own/NAME" || !named.feed.contains('/'))
        );
    });
}

#[test]
fn prices_and_counts_read_back_as_they_are_written() {
    fuzz(&["$1.40", "1,400.50", "1.0E-4", "USD 2", "1,234,567\n"], |bytes| {
        let text = String::from_utf8_lossy(bytes);
        assert!(parse_micros(&text).ok().is_none_or(|micros| parse_micros(&dollars(micros)) == Ok(micros)));
        let digits: String = text.matches(|c: char| c.is_ascii_digit()).collect();
        assert!(success_count(&text).is_none_or(|count| digits.parse() == Ok(count)));
    });
}

#[test]
fn ids_do_not_depend_on_spaces_around_them() {
    let samples = ["gaid:90468516-427e-453b-b8f7-fee93c539f76", "ip:010.1.2.3", "ipv6:[::ffff:1.2.3.4]", "RampID:XY1="];
    fuzz(&samples, |id| assert_eq!(Id::parse(id), Id::parse(&[b" ", id, b" "].concat())));
}

#[test]
fn every_ping_is_accounted_for() {
    let part = "recordtype,exptimestamp,uid,uidtype,lat,lon,ha,speed,gdpr,gdpr_consent,lmt,ua\n\
        0,1467843086186,46ab0a92-8497-46dd-b70a-d640a225ec24,IDFA,37.79867,-122.41762,10,1,0,,0,a\\,b\n\
        0,1467843086,46ab0a92849746dd,gaid,40.01,-99.91,9,,1,COutSEYOutSEYDNAFAENATDAAKlAAKlAAAhoAAAAAABggAMAAgAICQAYADAASHAAgAHAAA,0,\"a,b\"\n";
    let rules = Rules::new(PLACES.as_bytes(), &["US".into()], Some(7)).unwrap();
    fuzz(&[part], |text| {
        if let Ok(Some(header)) = Columns::find(text, &mut Tally::default()) {
            let pings = read_pings(&text[header.bytes..], &header.columns, &rules, Day(16_988));
            let not_kept: u64 =
                [Kind::Bad, Kind::Skipped, Kind::Dropped].map(|kind| pings.tally.count(kind)).iter().sum();
            assert!(not_kept + pings.sightings.len() as u64 <= pings.tally.rows && pings.tally.rows <= pings.lines);
        }
    });
}

#[test]
fn consent_strings_and_bids_give_what_their_readers_promise() {
    let json = r#"{"account": "1", "ids": ["ip:1.2.3.4"], "privacy": {"gppSid": [7, "8"], "lmt": true}}"#;
    let samples = [include_str!("bid_time/bid.json"), json, TC_FOR_VENDOR, GPP_WITH_GPC, GPP_OF_TWO_STATES];
    fuzz(&samples, crate::bid_time::readers::read_as_each);
}

#[test]
fn places_give_only_valid_segments() {
    fuzz(&[PLACES], |bytes| match Rules::new(bytes, &["US".into()], None) {
        Ok(rules) => assert!(rules.segments().iter().all(|segment| is_segment_id(&segment.id))),
        Err(error) => assert!(!error.is_empty()),
    });
}

#[test]
fn an_expression_means_the_same_in_brackets() {
    fuzz(&["(111 OR 222) AND NOT liveramp/shoes:7", r#"NOT ("a b":"c\"d" AND triton/Acme/12345:x)"#], |bytes| {
        let parse = |text: &str| Expression::parse(text, &mut Terms::default()).ok();
        let text = String::from_utf8_lossy(bytes);
        assert!(parse(&text).is_none_or(|expression| parse(&format!("({text})")) == Some(expression)));
    });
}
