//! Deliveries that would do harm are held or refused, and say why. `check` agrees with the loader on each.

use std::io::Write;

use serde_json::Value;

use crate::asking::{SHOES, gaid, rows, shoes};
use crate::harness::*;
use crate::partners::{CAFE, DAY, PLACES, WITH_PLACES, liveramp, liveramp_taxonomy, part, ping, with_places};

/// Loads the inbox, and returns `check`'s report on one delivery, once it has been seen to agree with the loader's.
fn judged(site: &Site, path: &str) -> Value {
    let mut check = segmentd();
    check.arg("check").arg(site.inbox()).arg("--config").arg(site.path("segmentd.toml"));
    let (checked, loaded) =
        (run(check.args(["--now", &site.now, "--json"])).delivery(path), site.load().delivery(path));
    for field in ["state", "rows", "bad_rows"] {
        assert_eq!(checked[field], loaded[field], "{checked:#} {loaded:#}");
    }
    checked
}

#[track_caller]
fn assert_judged(site: &Site, path: &str, state: &str, words: &str) -> Value {
    let checked = judged(site, path);
    assert!(checked["state"] == state && checked.to_string().contains(words), "{checked:#}");
    checked
}

fn deliver_pings(site: &Site, name: &str, bytes: impl AsRef<[u8]>, rows: usize) {
    site.deliver_bytes(&format!("{DAY}/{name}"), bytes);
    site.deliver_bytes(&format!("{DAY}/_SUCCESS"), rows.to_string());
}

fn with_a_good_day() -> Site {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1,2\n{BOB}\t2\n"));
    assert_eq!(site.load().code, 0);
    site
}

#[test]
fn a_wrong_separator_between_segments_is_named_row_by_row_and_wipes_nothing() {
    for (separator, name) in [(';', "semicolon"), ('|', "pipe")] {
        let (site, path) = (with_a_good_day(), triton("full.20270102.001.gaid"));
        site.deliver(&path, format!("{ANN}\t1{separator}2\n{BOB}\t1{separator}2\n"));
        assert_eq!(assert_judged(&site, &path, "REJECTED", name)["bad_rows"], 2);
        assert_eq!(site.serve().segments(ANN), "1,2");
    }
}

#[test]
fn a_renumbered_full_file_is_held_until_a_taxonomy_has_its_ids() {
    let (site, path) = (with_a_good_day(), triton("full.20270102.001.gaid"));
    site.deliver(&path, format!("{ANN}\t701,702\n{BOB}\t702\n"));
    site.deliver(&triton("inc.20270101.001.gaid"), format!("+{CAT}\t701,702\n"));
    assert_judged(
        &site,
        &path,
        "HELD",
        "0% of its listeners have a segment id that the taxonomy lists, where 100% had",
    );
    let server = site.serve();
    server.run(&["rebuild", FEED]).assert(1, "HELD");
    assert_eq!(server.segments(ANN), "1,2");
    site.deliver(&TAXONOMY.replace("20270101", "20270102"), "701\tA\t1\tActive\n702\tB\t1\tActive\n");
    server.reload().assert_state(&path, "APPLIED", "");
    assert_eq!(server.segments(ANN), "701,702");
}

#[test]
fn a_full_file_is_judged_by_its_listeners_and_not_by_its_segment_ids() {
    let many_new = Vec::from_iter((900..930).map(|id| id.to_string())).join(",");
    for (text, state) in [
        (rows(500, "1") + &format!("{ANN}\t{many_new}\n"), "APPLIED"),
        (rows(20, "901") + &format!("{ANN}\t1,2\n"), "HELD"),
        (rows(500, "nan"), "HELD"),
        (rows(500, ""), "APPLIED"),
    ] {
        let (site, path) = (with_a_good_day(), triton("full.20270102.001.gaid"));
        site.deliver(&path, text);
        assert_judged(&site, &path, state, "");
    }
}

#[test]
fn what_the_release_misread_or_refused_is_judged_by_todays_rules() {
    let (Some(released), site) = (on_path(&["segmentd-0.1.0"]), Site::with_taxonomy()) else { return };
    site.deliver(&triton("full.20261231.001.gaid"), format!("{ANN}\t1;2\n"));
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1,2\n"));
    site.deliver(&shoes("ios", 1), format!("{ANN}\tage|25\n{ANN}\t[1]\n{BOB}\t1\n"));
    site.deliver_bytes(&shoes("aaid", 1), [gzip(rows(1, "1")), vec![0; 99]].concat());
    run(isolated(&released).args(site.command("load").get_args())).assert(1, "REJECTED");
    let old = Server::start(isolated(&released).args(site.command("serve").get_args()), &site);
    old.wait_ready();
    old.run(&["erase", &format!("ios:{BOB}")]).assert(0, "Erased 1 id.");
    drop(old);

    site.deliver(&triton("full.20270102.001.gaid"), format!("{ANN}\t1;2\n"));
    site.deliver(&shoes("ios", 2), format!("{CAT}\tage|25\n{CAT}\t[1]\n"));
    let report = site.load();
    report.assert_state(&triton("full.20270102.001.gaid"), "REJECTED", "semicolon").assert_state(
        &shoes("aaid", 1),
        "APPLIED",
        "",
    );
    let server = site.serve();
    assert_eq!(server.lookup(SHOES, &[&format!("ios:{CAT}")]), ["liveramp/shoes:1", "liveramp/shoes:age|25"]);

    site.settings("[feeds.'liveramp/*']\nid_types = { ios = 'idfa' }");
    server.run(&["rebuild", SHOES]).assert(0, "");
    assert_eq!([CAT, BOB].map(|id| server.lookup(SHOES, &[&format!("idfa:{id}")]).len()), [2, 0]);
}

#[test]
fn an_odd_segment_id_stands_once_the_taxonomy_lists_it_and_from_then_on() {
    let site = Site::new();
    site.deliver(&shoes("aaid", 1), format!("{ANN}\tage|25,2.0\n"));
    assert_judged(&site, &shoes("aaid", 1), "REJECTED", "list it in the taxonomy");
    site.deliver(&liveramp_taxonomy("shoes", "20270102"), "age|25,Age,25\n2.0,Tier,Two\n");
    assert_judged(&site, &shoes("aaid", 1), "APPLIED", "");
    assert_eq!(site.serve().lookup(SHOES, &[&gaid(ANN)]), ["liveramp/shoes:2.0", "liveramp/shoes:age|25"]);
}

#[test]
fn lists_and_nulls_are_read_and_spoiled_numbers_are_bad_rows() {
    let (site, path) = (Site::with_taxonomy(), triton("full.20270101.001.cookie"));
    let good = "a1\t{1,2,3}\nb1\t['1', '2']\nc1\t\\N\nd1\t1\ne1\t1\n";
    site.deliver(&path, format!("{good}\\N\t1\nnan\t2\n4.5678E+17\t1\n12345.0\t1\nf1\t1.0\n"));
    let checked = assert_judged(&site, &path, "APPLIED", "scientific notation");
    assert!(checked["bad_rows"] == 3 && checked.to_string().contains("decimal number"), "{checked:#}");
    let server = site.serve();
    let count = |id| server.lookup(ACCOUNT, &[&format!("cookie:{id}")]).len();
    assert_eq!(["a1", "b1", "c1", "\\N", "nan", "4.5678E+17", "f1"].map(count), [3, 2, 0, 0, 0, 0, 0]);
}

#[test]
fn an_unknown_id_type_of_uuids_or_hashes_is_held_until_the_settings_say_what_it_is() {
    let (site, hash) = (Site::new(), "AB".repeat(32));
    for (id_type, id, state) in [
        ("ios", ANN, "HELD"),
        ("andriod", BOB, "HELD"),
        ("hem", &hash, "HELD"),
        ("rida", ANN, "APPLIED"),
        ("amazon_advertising_id", ANN, "APPLIED"),
        ("rampid", "XY1005wXyWPB1SgpMUKIpzA0I3UaLEz", "APPLIED"),
    ] {
        site.deliver(&shoes(id_type, 1), format!("{id}\t1\n"));
        assert_judged(&site, &shoes(id_type, 1), state, if state == "HELD" { "id_types" } else { "" });
    }
    site.settings("[feeds.'liveramp/*']\nid_types = { ios = 'idfa', hem = 'email_sha256' }");
    let server = site.serve();
    assert_eq!(server.lookup(SHOES, &[&format!("email_sha256:{}", hash.to_lowercase())]), ["liveramp/shoes:1"]);
    assert_eq!(server.lookup(SHOES, &[&format!("idfa:{ANN}")]), ["liveramp/shoes:1"]);

    server.run(&["release", &shoes("andriod", 1)]).assert(0, "APPLIED");
    site.deliver(&shoes("andriod", 2), format!("{CAT}\t1\n"));
    server.reload().assert_state(&shoes("andriod", 2), "APPLIED", "");
    server.run(&["rebuild", SHOES]);
    assert_eq!(server.lookup(SHOES, &[&format!("andriod:{CAT}")]), ["liveramp/shoes:1"]);
}

#[test]
fn ids_of_the_wrong_shape_load_and_are_named() {
    for (id_type, id, words) in [
        ("idfa", &*"ab".repeat(20), "SHA-1"),
        ("idfa", &ANN[1..], "too few or too many digits"),
        ("cookie", "ann@example.com", "plain email address"),
        ("cookie", "192.0.2.1", "IP address"),
    ] {
        let site = Site::new();
        site.deliver(&shoes(id_type, 1), format!("{id}\t1\n").repeat(3));
        assert_eq!(assert_judged(&site, &shoes(id_type, 1), "APPLIED", words)["findings"][0]["count"], 3);
    }
}

#[test]
fn a_header_with_digits_in_its_names_is_no_listener() {
    for header in [
        "email_sha256\tsegment",
        "md5\taudience_ids",
        "column0\tcolumn1",
        "tdid\tsegment_name",
        "email\tseg_ids",
        "cookie_id\tlist_id",
    ] {
        let (site, path) = (Site::new(), shoes("email_sha256", 1));
        site.deliver(&path, format!("{header}\n{}\t1\n", "ab".repeat(32)));
        assert_eq!(assert_judged(&site, &path, "APPLIED", "")["rows"], 1, "{header}");
    }
}

#[test]
fn a_timed_scan_waits_for_a_file_that_is_still_being_written() {
    for pack in [|text: &str| text.as_bytes().to_vec(), |text: &str| gzip(text)] {
        let site = Site::new();
        let server = Server::start(site.command("serve").args(["--scan-interval", "50ms"]), &site);
        server.wait_ready();
        let file = site.write(&format!("inbox/{}", shoes("aaid", 1)), pack(&format!("{ANN}\t11")));
        let waits = || server.run(&["status"]).stdout.contains("may still be being written");
        wait_until("it waits", waits);
        wait_until("it has been still for a while", || {
            file.metadata().unwrap().modified().unwrap().elapsed().unwrap().as_secs() > 2
        });
        assert!(waits());
        std::fs::File::options().append(true).open(file).unwrap().write_all(&pack("1,333\n")).unwrap();
        wait_until("it is applied", || server.run(&["status"]).stdout.contains("APPLIED"));
        assert_eq!(server.lookup(SHOES, &[&gaid(ANN)]), ["liveramp/shoes:111", "liveramp/shoes:333"]);

        site.deliver(&shoes("aaid", 2), format!("{BOB}\t1"));
        server.reload();
        assert_eq!(server.lookup(SHOES, &[&gaid(BOB)]), ["liveramp/shoes:1"]);
    }
}

#[test]
fn a_day_with_a_cut_volume_asks_for_it_again_and_says_what_a_release_would_drop() {
    let (site, [first, second]) =
        (Site::with_taxonomy(), ["001", "002"].map(|n| triton(&format!("full.20270102.{n}.gaid"))));
    site.settings("[feeds.'triton/*/*']\nfull = 'replace-all'\nsettle = '0s'");
    site.deliver(&triton("full.20270101.001.gaid"), rows(10, "1"));
    site.deliver(&first, rows(2, "1"));
    site.deliver_bytes(&second, &gzip(rows(10, "1"))[..40]);
    let server = site.serve();
    let report = server.reload();
    report.assert_state(&first, "HELD", &format!("{second} cannot be applied; have the partner send it again"));
    report.assert_state(&first, "HELD", "which would drop 8 of 10 unexpired listeners, run: segmentd release");
    server.run(&["release", &first]).assert(1, "dropped 8 of 10");
}

#[test]
fn padding_after_a_gzip_is_read_and_other_containers_are_named() {
    let row = format!("{ANN}\t1\n");
    let mut tar = vec![0; 512];
    tar[..5].copy_from_slice(b"a.tsv");
    tar[257..262].copy_from_slice(b"ustar");
    for (bytes, state, words) in [
        ([gzip(&row), vec![0; 700], gzip(format!("{BOB}\t1\n")), vec![0; 9]].concat(), "APPLIED", r#""rows":2"#),
        ([gzip(&row), row.clone().into()].concat(), "REJECTED", "other bytes follow the end of the gzip"),
        (gzip([tar, row.repeat(4).into()].concat()), "REJECTED", "a tar archive"),
        (gzip(gzip(&row)), "REJECTED", "gzip twice"),
        (b"BZh91AY&SYabc".to_vec(), "REJECTED", "bzip2"),
        (b"PAR1\x15\x04".to_vec(), "REJECTED", "Parquet"),
    ] {
        let site = Site::new();
        site.deliver_bytes(&shoes("aaid", 1), bytes);
        assert_judged(&site, &shoes("aaid", 1), state, words);
    }
}

#[test]
fn a_part_of_pings_that_cannot_be_read_names_its_format_or_its_member() {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(vec![]));
    for (name, text) in [("pings.csv", part(&[ping(ANN, CAFE, 1)])), ("README.txt", "These are today's pings.".into())]
    {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(text.as_bytes()).unwrap();
    }
    let zipped = zip.finish().unwrap().into_inner();
    for (name, bytes, words) in
        [("a.zip", zipped, "its member README.txt"), ("a.csv.gz", b"\x28\xb5\x2f\xfd\x04".into(), "zstd")]
    {
        let site = with_places();
        deliver_pings(&site, name, bytes, 1);
        assert_judged(&site, DAY, "REJECTED", words);
    }
}

#[test]
fn a_quoted_line_break_stays_in_its_ping_wherever_the_text_is_cut_and_a_stray_quote_swallows_none() {
    let (site, with_app) = (with_places(), |number, app| ping(&uuid(number), CAFE, 1).replace("com.appname", app));
    let broken = format!("\"{}\"", "a long name, on many lines\n".repeat(20));
    let mut pings = Vec::from_iter((0..3000).map(|number| with_app(number, &broken)));
    pings.extend([with_app(3000, "\"open"), with_app(3001, "plain"), with_app(3002, "shut\"")]);
    deliver_pings(&site, "a.csv", part(&pings), pings.len());
    let checked = assert_judged(&site, DAY, "APPLIED", "");
    assert_eq!([&checked["rows"], &checked["bad_rows"], &checked["listeners"]], [3003, 0, 3003]);
}

#[test]
fn flags_and_id_types_of_pings_are_read_as_programs_write_them() {
    let (site, with_lmt) =
        (with_places(), |number, lmt| format!("{}{lmt}", ping(&uuid(number), CAFE, 1).trim_end_matches('0')));
    let mut pings = vec![with_lmt(0, "false"), with_lmt(1, "True"), with_lmt(2, "\\N")];
    pings.extend(
        [(3, "GIDFA"), (4, "GIDFA|RAW"), (5, "IDFA|RAW")].map(|(n, name)| with_lmt(n, "0").replace("IDFA", name)),
    );
    deliver_pings(&site, "a.csv", part(&pings), pings.len());
    let finding = &assert_judged(&site, DAY, "APPLIED", "")["findings"][0];
    assert_eq!([&finding["cause"], &finding["effect"]], ["lmt is neither 0 nor 1", "loses_data"]);
    let server = site.serve();
    let is_seen = |(id_type, n)| !server.lookup("groundtruth/acme", &[&format!("{id_type}:{}", uuid(n))]).is_empty();
    let asked = [("idfa", 0), ("idfa", 1), ("idfa", 2), ("gaid", 3), ("gaid", 4), ("idfa", 5)];
    assert_eq!(asked.map(is_seen), [true, false, false, true, true, true]);
}

#[test]
fn a_ping_from_where_the_gdpr_holds_needs_consent_whatever_its_flag_says() {
    let site = with_places();
    site.settings(&format!("{WITH_PLACES}countries = ['US', 'DE']\ntcf_vendor_id = 7"));
    let in_berlin = ping(BOB, "52.52,13.405", 1).replace("Y29uc2VudF9zdHJpbmc=", "");
    deliver_pings(&site, "a.csv", part(&[ping(ANN, CAFE, 1), in_berlin]), 2);
    assert_judged(&site, DAY, "APPLIED", "where the GDPR holds, but gdpr is 0");
}

#[test]
fn a_mistake_in_the_places_that_would_turn_a_rule_off_stops_the_start() {
    for (right, wrong, words) in [
        ("\"sensitive\"", "\"segments\": [\"x\"], \"Sensitive\"", "the key \"Sensitive\" is not read"),
        ("\"sensitive\"", "\"segments\": [\"x\"], \"sensative\"", "the key \"sensative\" is not read"),
        (
            "\"sensitive\": true",
            "\"segments\": [\"x\"], \"sensitivity\": \"high\"",
            "the key \"sensitivity\" is not read",
        ),
        ("\"coffee\"", "\"nan\"", "no list or null"),
        ("\"min_dwell_s\"", "\"min_dwell_seconds\"", "write \"min_dwell_s\""),
        ("[-99.991, 40.009]", "[40.009, -79.991]", "(\"Clinic\"): it is sensitive and lies outside `countries`"),
    ] {
        let site = with_places();
        site.write("places.geojson", PLACES.replace(right, wrong));
        site.load().assert(2, words);
    }
    let site = with_places();
    let square = |x: f64, y: f64| serde_json::json!([[[x, y], [x + 0.1, y], [x, y + 0.1], [x, y]]]);
    let clinics = serde_json::json!({"type": "FeatureCollection", "features": [{"type": "Feature", "properties": {"sensitive": true},
        "geometry": {"type": "MultiPolygon", "coordinates": [square(-87.6, 41.8), square(40.7, -74.0)]}}]});
    site.write("places.geojson", clinics.to_string());
    site.load().assert(2, "lies outside `countries`");

    let remarks = "\"dwelling_type\": \"shop\", \"sensitive\": false, \"sensitive_reason\": \"none\", \"radius_m\": 50";
    site.write(
        "places.geojson",
        PLACES.replace("[-122.41762, 37.79867]", "[13.405, 52.52]").replacen("\"radius_m\": 50", remarks, 1),
    );
    site.deliver(&liveramp("shoes", "aaid", "20270102"), rows(1, "1"));
    site.serve().run(&["status"]).assert(0, "lies outside `countries`");
}
