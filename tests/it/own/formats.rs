//! CSV, JSON Lines and Parquet as real programs write them, and as they are when something has gone wrong.

use std::fs;
use std::path::Path;
use std::process::Command;

use segmentd::generate::{Deliveries, Export, Feed, Shape, Workload};
use segmentd::model::Day;

use super::*;

fn check(site: &Site, path: impl AsRef<Path>) -> Ran {
    run(segmentd().args(["check", "--now", &site.now]).arg(path.as_ref()))
}

#[test]
fn what_pyarrow_pandas_and_duckdb_write_agrees_or_is_refused_by_name() {
    let (Some(python), site) = (python_with("duckdb, pandas, pyarrow"), Site::new().in_memory()) else { return };
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/warehouses.py");
    run(Command::new(python).arg(script).arg(site.path("made"))).assert(0, "");
    let cases = Vec::from_iter(
        fs::read_dir(site.path("made/same")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    for case in &cases {
        copy_folder(&site.path(&format!("made/same/{case}")), &site.inbox().join(format!("own/{case}/20270102")));
        site.deliver(&format!("own/{case}/20270102/_SUCCESS"), "");
    }
    let (report, server) = (site.load(), site.serve());
    assert!(cases.len() > 50);
    for case in &cases {
        let delivery = report.delivery(&format!("own/{case}/20270102"));
        assert!(delivery["bad_rows"] == 0 && delivery["listeners_added"] == 2250, "{delivery:#}");
        for n in (0..3000).step_by(111).chain([2999]) {
            let id = if case.starts_with("email") {
                format!("email:listener{n}@example.com")
            } else {
                format!("gaid:{}", uuid(n))
            };
            let expected = Vec::from_iter((0..n % 4).map(|nth| format!("own/{case}:{}", 100 + n % 7 + nth)));
            assert_eq!(server.lookup(&format!("own/{case}"), &[&id]), expected, "{n}");
        }
    }
    let refusals = [
        ("brotli", "compressed with Brotli"),
        ("flags", "the column segment holds true and false"),
        ("struct", "the column gaid holds several fields"),
        ("rows", "unpacks past both 1 GiB"),
        ("text", "unpacks past both 1 GiB"),
    ];
    for (name, words) in refusals {
        check(&site, site.path(&format!("made/refused/{name}.parquet"))).assert(1, words);
    }
}

#[test]
fn csv_as_spreadsheets_save_it_reads_the_same() {
    let utf16 = |text: &str| Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
    let texts = [
        "email,segments\na@example.com,\"1,2\"\nb@example.com,3".into(),
        "\u{feff}Name;E-Mail;Segments;\r\n\"A; \"\"a\"\"\r\nand more\";a@example.com;1,2;\r\n;;;\r\n\r\nB;b@example.com;3;\r\n".into(),
        "sep=;\nCustomers, by email;\nSent by;c@example.com\n;\nemail;segment\na@example.com;1\nb@example.com;3\na@example.com;2\n".into(),
        b"name,email,segments\r\xc9,a@example.com, \"1, 2\"\rname,email,segments\r5\" tv, b@example.com ,3\r".to_vec(),
        utf16("email\tsegments\r\na@example.com\t\"1,2\"\r\nb@example.com\t3\r\n"),
        "Email,,\n@timestamp,email,segments\n1,a@example.com,\"1,2\"\n2,b@example.com,3\n".into(),
        "Report,Ours\nChannel,Email\nsegments,email\n\"1,2\",a@example.com\n3,b@example.com\n".into(),
        b"email,segments\na@example.com,[\"1\"\\,\"2\"]\nb@example.com,3\nc@example.com,\\\\N\n".to_vec(),
        b"email,segments\na@example.com,\"[\\\"1\\\",\\\"2\\\"]\"\nb@example.com,3.0\n".to_vec(),
    ];
    let site = Site::new();
    site.settings("[feeds.'own/*']\nsettle = '0s'");
    (0..).zip(&texts).for_each(|(at, text)| site.deliver(&format!("own/{at}/20270102/list.csv"), text));
    let (report, server) = (site.load(), site.serve());
    for feed in (0..texts.len()).map(|at| format!("own/{at}")) {
        let found = ["a", "b", "c"].map(|name| {
            server.lookup(&feed, &[&format!("email:{name}@example.com")]).join(",").replace(&format!("{feed}:"), "")
        });
        assert_eq!(
            (found, &report.delivery(&format!("{feed}/20270102"))["bad_rows"]),
            (["1,2", "3", ""].map(String::from), &0.into()),
            "{feed}"
        );
    }
}

#[test]
fn rows_of_several_lines_are_whole_wherever_a_chunk_ends_and_an_open_quote_is_named() {
    let site = Site::new();
    let rows =
        (0..20_000).map(|n| format!("\"{0},x\n{0},y\n\",{1},a\n", uuid(n + 50_000), uuid(n))).collect::<String>();
    let day = export(&site, "20270101", &[("a.csv", &format!("note,gaid,segment\n{rows}x,zz,a\n"))]);
    let delivery = site.load().delivery(&day);
    assert_eq!([&delivery["listeners_added"], &delivery["bad_rows"]], [20_000, 1]);
    assert!(delivery["findings"].to_string().contains("60002"), "{delivery}");
    let day = export(&site, "20270102", &[("a.csv", "note,gaid\na,ANN\n\"b,ANN\nc,BOB\n\"d\",BOB\n")]);
    site.load().assert_state(&day, "REJECTED", "a.csv line 3: a quote is not closed");
}

#[test]
fn each_generated_format_loads_and_a_spoiled_parquet_file_changes_nothing() {
    let (site, workload) = (
        Site::new().in_memory(),
        Workload::new(Shape { listeners: 60, segment_ids: 200, ..Shape::default() }).unwrap(),
    );
    let mut parquet = vec![];
    for (at, export) in [Export::Csv, Export::Jsonl, Export::ParquetRows, Export::Parquet].into_iter().enumerate() {
        let feed = Feed::Own { name: at.to_string() };
        let written =
            Deliveries { export, ..Deliveries::new(&workload, &site.inbox(), &feed, Day(20_819)) }.full(2).unwrap();
        parquet = fs::read(&written[1]).unwrap();
    }
    let server = site.serve();
    let assert_served = |feed: &str| {
        for listener in 0..60 {
            let mut expected = Vec::from_iter(
                workload.segments(listener).into_iter().map(|rank| format!("{feed}:{}", workload.segment_id(rank))),
            );
            expected.sort();
            assert_eq!(server.lookup(feed, &[&workload.id(listener)]), expected);
        }
    };
    ["own/0", "own/1", "own/2", "own/3"].into_iter().for_each(assert_served);

    let deliver = |day: &str, bytes: &[u8]| {
        site.deliver_bytes(&format!("{day}/a.parquet"), bytes);
        site.deliver(&format!("{day}/_SUCCESS"), "");
    };
    let mut zeroed = parquet.clone();
    zeroed[4..400].fill(0);
    for (bytes, words) in [
        (&parquet[..parquet.len() - 1], "cut short"),
        (&[], "cut short"),
        (&zeroed, "corrupt"),
        (b"gaid\n", "not a Parquet"),
    ] {
        deliver("own/3/20270102", bytes);
        server.reload().assert_state("own/3/20270102", "REJECTED", words);
    }
    assert_served("own/3");

    // A changed value may go unnoticed, since few writers add checksums. Nothing may crash or hang.
    let mut random = fastrand::Rng::with_seed(1);
    for case in 0..300 {
        let mut bytes = parquet.clone();
        let at = if case % 2 == 0 { random.usize(..bytes.len()) } else { bytes.len() - random.usize(1..400) };
        bytes[at] = random.u8(..);
        deliver(&format!("own/spoiled{case}/20270102"), &bytes);
    }
    let report = server.reload().json();
    assert_eq!((report["errors"].as_array().unwrap().len(), report["deliveries"].as_array().unwrap().len()), (0, 301));
}

#[test]
fn a_word_that_could_be_a_null_or_a_columns_name_is_read_by_where_it_stands() {
    let site = Site::new();
    site.settings("[feeds.'own/*']\ncolumns = ['cookie', 'segment']");
    let late = r#"{"cookie": "c9", "segment": "a"}"#.to_owned()
        + &"\n".repeat(600_000)
        + r#"{"id": "c4", "id_type": "cookie", "segment": "b"}"#;
    export(
        &site,
        "20270102",
        &[("vip.csv", "c1,gold\nc2,cookie\nc3,email\n"), ("NA.csv", "cookie\nc1\n"), ("a.jsonl", &late)],
    );
    let server = site.serve();
    assert_eq!([1, 2, 3, 4].map(|n| segments(&server, &format!("cookie:c{n}"))), ["NA,gold", "cookie", "email", "b"]);
}

#[test]
fn a_segment_id_beside_a_segment_is_not_read_in_any_format() {
    let site = Site::new();
    let json = r#"{"gaid": "BOB", "segment": "vip", "segment_id": "7"}"#;
    export(&site, "20270102", &[("a.csv", "gaid,segment,segment_id\nANN,vip,7\n"), ("b.jsonl", json)]);
    let server = site.serve();
    assert_eq!([ANN, BOB].map(|listener| of_gaid(&server, listener)), ["vip", "vip"]);
}

#[test]
fn a_json_list_is_read_alike_whether_or_not_its_segments_have_been_met() {
    let lists = [
        (r#"["a","b",7]"#, "7,a,b"),
        (r#"[ "b" , 7.0, "c" ]"#, "7,b,c"),
        (r#"["a,b", null]"#, "a,b"),
        (r#"["\u0061", "true"]"#, "a,true"),
        (r#"["a", true]"#, ""),
        (r#"[["a"], "b"]"#, ""),
    ];
    let site = Site::new();
    let row = |(nth, (list, _)): (usize, &(&str, &str))| format!("{{\"cookie\": \"c{nth}\", \"segments\": {list}}}\n");
    let others = (0..400).map(|nth| format!("{{\"cookie\": \"other{nth}\", \"segments\": \"z\"}}\n"));
    let text: String = lists.iter().chain(&lists).enumerate().map(row).chain(others).collect();
    export(&site, "20270102", &[("a.jsonl", &text)]);
    let server = site.serve();
    for (nth, (list, expected)) in lists.iter().chain(&lists).enumerate() {
        assert_eq!(segments(&server, &format!("cookie:c{nth}")), *expected, "{list}");
    }
}

#[test]
fn check_says_how_it_understood_each_column() {
    let site = Site::new();
    let list = site.write("loose/subscribers.csv", "id,Name,Email\n7,A,a@example.com\n");
    let expected = "Columns of subscribers.csv:\n    id: not read\n    Name: not read\n    \
                    Email: email addresses, which are hashed to email_sha256\n    the file's name: the segment subscribers\n";
    check(&site, list).assert(0, expected).assert(0, "ON SPEC");
    check(&site, site.write("loose/a.jsonl", "{\"dev\": 1}\n")).assert(1, "its columns are dev");
    export(&site, "20270102", &[("segment=a/part-0.csv", "gaid\nANN\n"), ("segment=a/part-1.csv", "gaid\nBOB\n")]);
    check(&site, site.inbox()).assert(0, "part-0.csv, and 1 file like it").assert(0, "a (2)");
    check(&site, site.inbox().join("own/crm/20270102/segment=a/part-1.csv")).assert(0, "a (1)");
}
