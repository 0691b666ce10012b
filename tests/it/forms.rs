//! Every kind of file, in the forms that people, Windows and spreadsheets give it.

use segmentd::ingest::Config;

use crate::harness::*;
use crate::partners::{CAFE, PINGS_HEADER, PLACES, WITH_PLACES, liveramp, liveramp_taxonomy, ping};

/// A file's header and rows, and what is between their cells.
struct Table {
    path: String,
    separator: &'static str,
    lines: Vec<String>,
}

type Form = (&'static str, fn(&str) -> Vec<u8>);

/// What any text file may be like.
const ENCODINGS: [Form; 8] = [
    ("clean", |text| text.into()),
    ("bom", |text| format!("\u{feff}{text}").into()),
    ("utf16le", |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
    ("utf16be", |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect()),
    ("crlf", |text| text.replace('\n', "\r\n").into()),
    ("cr", |text| text.replace('\n', "\r").into()),
    ("no-last-newline", |text| text.trim_end().into()),
    ("empty-lines", |text| format!("\n{}", text.replace('\n', "\n\n \n")).into()),
];

type Shape = (&'static str, fn(&Table) -> String);

/// What a table may be like.
const SHAPES: [Shape; 9] = [
    ("spaces", |table| table.with_cells(|cell| format!("  {cell} "))),
    ("quotes", |table| table.with_cells(|cell| format!("\"{cell}\""))),
    ("empty-rows", |table| table.text().replace('\n', &format!("\n{}\n", table.separator.repeat(3)))),
    ("upper-case-header", |table| table.with_header(str::to_uppercase)),
    ("underscores", |table| table.with_header(|header| header.replace([' ', '-'], "_"))),
    ("titles", |table| format!("Audience export\nMade on 2 January 2027\n\n{}", table.text())),
    ("upper-case-ids", |table| table.text().replace(ANN, &ANN.to_uppercase())),
    ("no-header", |table| if table.lines[0] == PINGS_HEADER { table.text() } else { table.lines[1..].join("\n") }),
    ("reversed-columns", |table| {
        let reversed = |line: &String| line.rsplit(table.separator).collect::<Vec<_>>().join(table.separator) + "\n";
        if table.lines[0].starts_with("listener") { table.text() } else { table.lines.iter().map(reversed).collect() }
    }),
];

impl Table {
    /// One file of each kind, for the feeds called `name`.
    fn all(name: &str) -> [Table; 6] {
        let table = |path: String, separator, text: String| Table {
            path: path.replace(ACCOUNT, name),
            separator,
            lines: text.lines().map(str::to_owned).collect(),
        };
        let listeners = |path, rows| table(path, "\t", format!("listener-id\tsegment-ids\n{rows}"));
        let taxonomy =
            "Segment ID\tSegment Name\tPrice\tStatus\n1\tCafé\t1.40\tActive\n2\tB\t2\tActive\n3\tC\t0\tActive";
        [
            table(TAXONOMY.into(), "\t", taxonomy.into()),
            listeners(triton("full.20270101.001.idfa"), format!("{BOB}\t3\n{ANN}\t1,2")),
            listeners(triton("inc.20270102.001.idfa"), format!("+{ANN}\t3\n-{ANN}\t2")),
            listeners(liveramp(name, "idfa", "20270101"), format!("{ANN}\t7,8")),
            table(
                liveramp_taxonomy(name, "20270101"),
                ",",
                "Segment ID,Field Label,Value Label\n7,Âge,25\n8,B,b".into(),
            ),
            table(format!("{name}/2027/01/02/part.csv.gz"), ",", format!("{PINGS_HEADER}\n{}", ping(ANN, CAFE, 0))),
        ]
    }

    fn text(&self) -> String {
        self.lines.join("\n") + "\n"
    }

    fn with_cells(&self, change: fn(&str) -> String) -> String {
        let line = |line: &String| line.split(self.separator).map(change).collect::<Vec<_>>().join(self.separator);
        self.lines.iter().map(|cells| line(cells) + "\n").collect()
    }

    fn with_header(&self, change: fn(&str) -> String) -> String {
        format!("{}\n{}\n", change(&self.lines[0]), self.lines[1..].join("\n"))
    }
}

fn site() -> Site {
    let site = crate::partners::with_places();
    site.settings(&format!("{WITH_PLACES}[accounts.all]\nfeeds = [\"triton/*/*\", \"liveramp/*\", \"groundtruth/*\"]"));
    site
}

/// Each named set of feeds must load with no finding, and give the clean files' segments, names and prices.
fn assert_all_read_as_clean(site: &Site, names: &[&str]) {
    let loaded = site.load();
    for delivery in loaded.json()["deliveries"].as_array().unwrap() {
        assert!(delivery["state"] == "APPLIED" && delivery["findings"].is_null(), "{delivery:#}");
    }
    let explained = site.serve().client().explain("all", &[format!("idfa:{ANN}")]).unwrap().segments;
    for name in names {
        let of_name = explained.iter().filter(|segment| segment.feed.ends_with(&format!("/{name}")));
        let mut found: Vec<_> =
            of_name.map(|one| format!("{} {} {}", one.segment_id, one.name, one.cpm_micros)).collect();
        found.sort();
        assert_eq!(found, ["1 Café 1400000", "3 C 0", "7 Âge: 25 0", "8 B: b 0", "coffee Café 1250000"], "{name}");
    }
}

#[test]
fn every_kind_of_file_reads_the_same_in_any_encoding() {
    let site = site();
    for (name, form) in ENCODINGS {
        Table::all(name).iter().for_each(|table| site.deliver(&table.path, form(&table.text())));
        site.deliver(&format!("{name}/2027/01/02/_SUCCESS"), form("1\n"));
    }
    assert_all_read_as_clean(&site, &ENCODINGS.map(|form| form.0));
}

#[test]
fn every_kind_of_file_reads_the_same_in_any_shape() {
    let site = site();
    for (name, shape) in SHAPES {
        Table::all(name).iter().for_each(|table| site.deliver(&table.path, shape(table)));
        site.deliver(&format!("{name}/2027/01/02/_SUCCESS"), "1");
    }
    assert_all_read_as_clean(&site, &SHAPES.map(|shape| shape.0));
}

#[test]
fn compression_is_told_from_the_bytes_and_every_gzip_member_is_read() {
    let site = site();
    let members: Form = ("members", |text| text.as_bytes().chunks(25).flat_map(gzip).collect());
    for (name, form) in [members, ("plain", |text| text.into())] {
        Table::all(name).iter().for_each(|table| site.deliver_bytes(&table.path, form(&table.text())));
        site.deliver(&format!("{name}/2027/01/02/_SUCCESS"), "1");
    }
    assert_all_read_as_clean(&site, &["members", "plain"]);
}

#[test]
fn every_kind_of_file_is_rejected_whole_with_the_cause_of_its_damage() {
    let site = site();
    let damages: [Form; 4] = [
        ("cut short", |text| gzip(text).split_last().unwrap().1.into()),
        ("corrupt", |text| {
            let mut bytes = gzip(text);
            *bytes.iter_mut().nth_back(5).unwrap() ^= 1;
            bytes
        }),
        ("semicolon", |text| gzip(text.replace(if text.contains('\t') { '\t' } else { ',' }, ";"))),
        ("1 MiB", |text| gzip(format!("{text}{}", "x".repeat((1 << 20) + 1)))),
    ];
    for (words, damage) in damages {
        Table::all(words).iter().for_each(|table| site.deliver_bytes(&table.path, damage(&table.text())));
        site.deliver(&format!("{words}/2027/01/02/_SUCCESS"), "1");
    }
    let loaded = site.load();
    for (words, _) in damages {
        for table in Table::all(words) {
            loaded.assert_state(table.path.trim_end_matches("/part.csv.gz"), "REJECTED", words);
        }
    }
}

#[test]
fn listener_columns_the_wrong_way_round_are_not_taken_for_cookies() {
    let (site, path) = (Site::new(), triton("full.20270101.001.cookie"));
    site.deliver(&path, format!("segment-ids\tlistener-id\n1,2\t{ANN}"));
    site.load().assert_state(&path, "REJECTED", "swap the two columns");
}

#[test]
fn settings_and_places_read_the_same_in_any_encoding() {
    let site = Site::new();
    let read = |form: fn(&str) -> Vec<u8>| {
        site.write("places.geojson", form(PLACES));
        let settings = site.write("segmentd.toml", form(&format!("history_days = 3\n{WITH_PLACES}")));
        let config = Config::read(Some(&settings), &Config::default()).unwrap();
        (config.settings.history_days, config.rules.unwrap().fingerprint())
    };
    let clean = (3, read(ENCODINGS[0].1).1);
    for (name, form) in ENCODINGS {
        assert_eq!(read(form), clean, "{name}");
    }
}
