//! A day's folder as a delivery: when it is read, what it replaces, and how it is undone.

use super::*;
use crate::s3_server::S3Server;

fn many(column: &str, numbers: std::ops::Range<usize>) -> String {
    format!("{column}\n{}", numbers.map(|number| uuid(number) + "\n").collect::<String>())
}

#[test]
fn a_listener_has_the_rows_of_all_of_a_days_files_and_only_those_of_the_last_day() {
    let site = Site::new();
    let rows =
        [("a.csv", "gaid,segment\nANN,1\nBOB,1\nANN,2\n"), ("b.jsonl.gz", r#"{"gaid": "ANN", "segments": [3]}"#)];
    export(
        &site,
        "2027-01-01",
        &[rows[0], rows[1], ("vip.tsv", "GAID\nANN\n"), ("_committed_1", "{}"), (".a.csv.crc", "")],
    );
    let server = site.serve();
    assert_eq!([of_gaid(&server, ANN), of_gaid(&server, BOB)], ["1,2,3,vip", "1"]);

    let next = export(&site, "dt=20270102", &[("segment=4/part-0.csv", "gaid\nANN\n")]);
    server.reload().assert_state(&next, "APPLIED", "");
    assert_eq!([of_gaid(&server, ANN), of_gaid(&server, BOB)], ["4", ""]);
    server.run(&["withdraw", &next]).assert(0, "WITHDRAWN");
    assert_eq!([of_gaid(&server, ANN), of_gaid(&server, BOB)], ["1,2,3,vip", "1"]);
    server.run(&["rebuild", OWN]).assert(0, "");
    assert_eq!(of_gaid(&server, BOB), "1");
    server.run(&["release", &next]).assert(0, "APPLIED");
    assert_eq!([of_gaid(&server, ANN), of_gaid(&server, BOB)], ["4", ""]);
}

#[test]
fn rows_of_one_segment_are_joined_across_spills() {
    let site = Site::new();
    site.settings("[memory]\nsort_mib = 1");
    let rows = |segment| (0..20_000).map(move |number| format!("{},{segment}\n", uuid(number)));
    let day = export(
        &site,
        "20270102",
        &[("a.csv", &("gaid,segment\n".to_owned() + &(1..4).flat_map(rows).collect::<String>()))],
    );
    assert_eq!(site.load().delivery(&day)["listeners_added"], 20_000);
    let server = site.serve();
    assert_eq!([0, 9_999, 19_999].map(|number| of_gaid(&server, &uuid(number))), ["1,2,3"; 3]);
}

#[test]
fn a_day_replaces_the_id_types_that_it_lacks_in_whatever_order_the_days_come() {
    let days = [("20270101", "gaid,cookie\nANN,\nBOB,c1\n"), ("20270102", "gaid\nANN\nBOB\n")];
    for order in [[0, 1], [1, 0]] {
        let site = Site::new();
        let server = site.serve();
        for (day, text) in order.map(|at| days[at]) {
            export(&site, day, &[("vip.csv", text)]);
            server.reload().assert(0, "APPLIED");
        }
        assert_eq!([segments(&server, "cookie:c1"), of_gaid(&server, BOB)], ["", "vip"]);
        for (command, day, expected) in
            [("withdraw", 2, "vip"), ("release", 2, ""), ("withdraw", 1, ""), ("release", 1, "")]
        {
            server.run(&[command, &format!("{OWN}/2027010{day}")]).assert(0, "");
            assert_eq!(segments(&server, "cookie:c1"), expected, "{command} {day}");
        }
    }
}

#[test]
fn a_day_that_would_drop_most_listeners_or_most_of_one_type_is_held() {
    let site = Site::new();
    export(&site, "20270101", &[("a.csv", &many("gaid", 0..300)), ("b.csv", &many("idfa", 0..100))]);
    let server = site.serve();
    let day = export(&site, "20270102", &[("a.csv", &many("gaid", 0..100))]);
    server.reload().assert_state(&day, "HELD", "would drop 300 of 400");
    export(&site, "20270102", &[("a.csv", &many("gaid", 0..300))]);
    server.reload().assert_state(&day, "HELD", "100 of 100 unexpired idfa listeners");
    export(&site, "20270102", &[("a.csv", &many("gaid,segment", 0..300).replace("cafe", "cafe,\\N"))]);
    server.reload().assert_state(&day, "HELD", "would drop 400 of 400");
    assert_eq!(of_gaid(&server, &uuid(1)), "a");
    server.run(&["release", &day]).assert(0, "dropped 400 of 400");
    assert_eq!([of_gaid(&server, &uuid(1)), segments(&server, &format!("idfa:{}", uuid(1)))], ["", ""]);
}

#[test]
fn a_day_with_no_marker_waits_until_it_has_settled() {
    let site = Site::new();
    site.deliver("own/crm/20270102/vip.csv", format!("gaid\n{ANN}\n"));
    site.deliver("own/crm/20270102/other/_SUCCESS", "");
    site.load().assert_state("own/crm/20270102", "WAITING", "no _SUCCESS");
    site.settings("[feeds.'own/*']\nsettle = '0s'");
    site.load().assert_state("own/crm/20270102", "APPLIED", "");
}

#[test]
fn the_other_meanings_of_a_full_file_keep_listeners_or_segments() {
    for (full, expected) in [("overwrite-listeners", ["2", "", "1"]), ("add", ["1,2", "1", "1"])] {
        let site = Site::with_taxonomy();
        site.settings(&format!("[feeds.'own/*']\nfull = '{full}'\n[feeds.'triton/*/*']\nfull = '{full}'"));
        for (day, rows) in
            [("20270101", format!("{ANN}\t1\n{BOB}\t1\n{CAT}\t1\n")), ("20270102", format!("{ANN}\t2\n{BOB}\t\n"))]
        {
            export(&site, day, &[("a.tsv", &format!("gaid\tsegment\n{rows}"))]);
            site.deliver(&triton(&format!("full.{day}.001.gaid")), rows);
        }
        let server = site.serve();
        assert_eq!([ANN, BOB, CAT].map(|id| of_gaid(&server, id)), expected, "{full}");
        assert_eq!([ANN, BOB, CAT].map(|id| server.segments(id)), expected, "{full}");
    }
}

#[test]
fn a_refused_day_names_its_columns_and_loads_once_they_are_set() {
    let site = Site::new();
    let named = export(&site, "20270101", &[("part-0.csv", "DEV,AUD\nANN,1\n")]);
    site.load().assert_state(&named, "REJECTED", "its columns are DEV, AUD").assert_state(
        &named,
        "REJECTED",
        "columns = {",
    );
    site.settings("[feeds.'own/*']\ncolumns = { dev = 'gaid', aud = 'segmnt' }");
    site.load().assert(2, "did you mean \"segment\"");
    site.settings("[feeds.'own/*']\ncolumns = { dev = 'gaid', aud = 'segment' }");
    site.load().assert_state(&named, "APPLIED", "");

    let rows = "gaid,ANN,1\\,2\ncookie,c1,3\nios,BOB,\\N\nios,BOB,4\n";
    let snowflake = export(&site, "20270102", &[("data_0_0_0.csv.gz", rows)]);
    site.load().assert_state(&snowflake, "REJECTED", "name its 3 columns in order");
    let columns = "[feeds.'own/*']\ncolumns = ['id_type', 'id', 'segments']\n";
    site.settings(columns);
    site.load().assert_state(&snowflake, "HELD", "ios is not a known id type");
    site.settings(&format!("{columns}id_types = {{ ios = 'idfa' }}"));
    let server = site.serve();
    let ids = [format!("gaid:{ANN}"), "cookie:c1".into(), format!("idfa:{BOB}")];
    assert_eq!(ids.map(|id| segments(&server, &id)), ["1,2", "3", "4"]);
}

#[test]
fn two_folders_of_one_day_and_files_of_other_kinds_are_named() {
    let site = Site::new();
    let twins = ["20270102", "2027-01-02"].map(|day| export(&site, day, &[("vip.csv", "gaid\nANN\n")]));
    let with_workbook = export(&site, "20270101", &[("vip.csv", "gaid\nANN\n"), ("gone.xlsx", ""), ("notes.txt", "")]);
    let with_empty = export(&site, "20261231", &[("vip.csv", "gaid\nANN\n"), ("gone.csv", "")]);
    let with_empty_part = export(&site, "20261230", &[("vip.csv", "gaid\nANN\n"), ("part-00001.csv", "")]);
    let report = site.load();
    twins.iter().for_each(|twin| _ = report.assert_state(twin, "UNRECOGNIZED", "more than one folder"));
    report.assert_state("own/crm/20270101/notes.txt", "UNRECOGNIZED", ".parquet");
    report.assert_state(&with_workbook, "REJECTED", "gone.xlsx: its format is not read");
    report.assert_state(&with_empty, "HELD", "gone.csv has no rows").assert_state(&with_empty_part, "APPLIED", "");
}

#[test]
fn a_day_that_was_applied_is_not_held_by_a_rebuild_for_a_retired_id_type() {
    let site = Site::new();
    for (day, gaids) in [("20270101", 0..50), ("20270102", 30..80)] {
        export(&site, day, &[("a.csv", &many("gaid", gaids)), ("b.csv", &many("cookie", 0..200))]);
    }
    let server = site.serve();
    server.run(&["drop", OWN, "--id-type", "cookie"]).assert(0, "");
    server.run(&["rebuild", OWN]).assert(0, "");
    assert_eq!([of_gaid(&server, &uuid(0)), of_gaid(&server, &uuid(79))], ["", "a"]);
    assert_eq!(segments(&server, &format!("cookie:{}", uuid(0))), "");
}

#[test]
fn a_price_serves_the_segments_that_have_none_and_the_taxonomy_can_be_edited_for_good() {
    let mut site = Site::new();
    site.settings("[feeds.'*/*']\nprice = 1.25\n[accounts.a]\nfeeds = ['*/*']");
    export(&site, "20270102", &[("a.csv", "gaid,segments\nANN,\"dear,free,named,plain\"\n")]);
    site.deliver("own/crm/taxonomy.csv", "Our segments\nID;Name;Price\ndear;Dear;2,50\nfree;;0\nnamed;\"A; b\";\n");
    site.deliver(&crate::partners::liveramp("shoes", "gaid", "20270102"), format!("{ANN}\t9\n"));
    let ids = ["own/crm:dear", "own/crm:free", "own/crm:named", "own/crm:plain", "liveramp/shoes:9"];
    let campaigns = Vec::from_iter(
        (0..).zip(ids).map(|(id, target)| serde_json::json!({"id": format!("c{id}"), "target": target})),
    );
    let campaigns = site.write("campaigns.json", serde_json::to_string(&campaigns).unwrap());
    let fees = |server: &Server| {
        let answer = server.run(&["match", "--account", "a", &format!("gaid:{ANN}"), "--json"]).json();
        Vec::from_iter(
            answer["campaigns"].as_array().unwrap().iter().map(|found| found["cpm_micros"].as_u64().unwrap() / 10_000),
        )
    };
    let server = site.serve();
    server.run(&["campaigns", "set", "--account", "a", campaigns.to_str().unwrap()]).assert(0, "");
    assert_eq!(fees(&server), [250, 0, 125, 125, 125]);
    server.run(&["segments", "--account", "a", "--csv"]).assert(0, "named,A; b,1.25");
    site.settings("[feeds.'*/*']\nprice = 3\n[accounts.a]\nfeeds = ['*/*']");
    server.reload();
    assert_eq!(fees(&server), [250, 0, 300, 300, 300]);
    drop(server);

    for day in 3..14 {
        site.now = format!("2027-01-{day:02}T12:00:00Z");
        site.load().assert(0, "");
    }
    site.deliver("own/crm/taxonomy.csv", "id,price\nplain,1\n");
    assert_eq!(fees(&site.serve()), [300, 300, 300, 100, 300]);
}

#[test]
fn a_backlog_in_s3_loads_and_a_day_behind_a_final_one_needs_a_rebuild() {
    let (mut site, s3) = (Site::new(), S3Server::start());
    for day in 10..14 {
        let now = format!("2026-12-{day}T00:00:00Z");
        let mut generate = segmentd();
        generate.args(["generate", "--feed", OWN, "--format", "parquet", "--listeners", "500", "--now", &now]);
        run(generate.arg("--out").arg(site.inbox())).assert(0, "500 rows");
    }
    for file in files(&site.inbox()) {
        s3.put(file.strip_prefix(site.inbox()).unwrap().to_str().unwrap(), std::fs::read(&file).unwrap());
    }
    let mut load = segmentd();
    load.args(["load", "--json", "--now", &site.now, "--inbox", &s3.location(""), "--data"]).arg(site.path("from-s3"));
    assert_eq!(run(s3.configure(&mut load)).assert(0, "").delivery("own/crm/20261213")["rows"], 500);

    for day in 2..12 {
        site.now = format!("2027-01-{day:02}T12:00:00Z");
        site.load().assert(0, "");
    }
    let late = export(&site, "20261209", &[("vip.csv", "cookie\nc1\n")]);
    site.load().assert_state(&late, "REJECTED", "too late");
}
