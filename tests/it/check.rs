//! `segmentd check`, on inboxes, folders inside them, loose files and S3.

use std::ffi::OsStr;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;
use crate::partners::{CAFE, DAY, liveramp, part, ping};
use crate::s3_server::S3Server;

fn command(site: &Site, path: impl AsRef<OsStr>) -> Command {
    let mut command = segmentd();
    command.current_dir(site.path("")).env("TMPDIR", site.path("tmp")).arg("check").arg(path);
    command.args(["--config", "segmentd.toml", "--now", &site.now]);
    std::fs::create_dir_all(site.path("tmp")).unwrap();
    command
}

fn check(site: &Site, path: &str) -> Ran {
    run(command(site, path).arg("--json"))
}

/// Each finding as its effect and count, if its cause has these words.
fn found(delivery: &Value, words: &str) -> Vec<String> {
    let findings = delivery["findings"].as_array().unwrap().iter();
    let meant = findings.filter(|finding| finding["cause"].as_str().unwrap().contains(words));
    meant.map(|finding| format!("{} {}", finding["effect"].as_str().unwrap(), finding["count"])).collect()
}

#[test]
fn a_sound_inbox_is_on_spec_with_its_statistics_and_nothing_is_kept() {
    let (site, full) = (Site::with_taxonomy(), triton("full.20270101.001.gaid"));
    site.deliver(&full, format!("{ANN}\t1,2\n{BOB}\t2\n{CAT}\t2,3\nnull\t4"));
    site.deliver(&format!("{DAY}/a.csv"), part(&[ping(ANN, CAFE, 0), ping(ANN, CAFE, 5), ping(BOB, "45,-75", 0)]));
    site.deliver(&format!("{DAY}/_SUCCESS"), "3");
    let checked = check(&site, "inbox");
    let delivery = checked.delivery(&full);
    assert_eq!([&delivery["rows"], &delivery["listeners"], &checked.delivery(DAY)["listeners"]], [4, 3, 2]);
    assert_eq!(delivery["largest_segments"][0], json!({"id": "2", "listeners": 3}));
    assert_eq!(found(&delivery, ""), ["left_out 1"]);
    run(command(&site, "inbox").arg("--strict")).assert(0, "Passed: 3 on spec.");
    assert_eq!(std::fs::read_dir(site.path("tmp")).unwrap().count(), 0);
}

#[test]
fn what_loses_data_is_told_from_what_is_tolerated() {
    let site = Site::with_taxonomy();
    let [first, third] = ["001", "003"].map(|volume| triton(&format!("full.20270101.{volume}.gaid")));
    site.deliver(&first, format!("{ANN}\t1\n{BOB}\t1\n{ANN}\t2"));
    site.deliver_bytes(&third, format!("{ANN}\t3\n{CAT}\t3,77"));
    site.deliver(&triton("full.20270102.001.gaid"), format!("{ANN}\t1"));
    site.deliver(&liveramp("shoes", "aaid", "20270101"), format!("{ANN}\t5"));
    let no_consent = ping(BOB, CAFE, 0).replace("0,Y29uc2VudF9zdHJpbmc=", "1,");
    let pings = part(&[ping(ANN, CAFE, 0), no_consent, ping(CAT, CAFE, 0).replace("=,0", "=,1")]);
    site.deliver(&format!("{DAY}/a.csv"), pings.replace("floor", "storey"));
    site.deliver(&format!("{DAY}/_SUCCESS"), "3");

    let checked = check(&site, "inbox");
    let expected = [
        (&*first, "", &["tolerated 1"][..]),
        (&third, "repeated", &["loses_data 1"]),
        (&third, "taxonomy", &["loses_data 1"]),
        (&third, "volume 2 is missing", &["tolerated 1"]),
        (&third, "not gzip", &["tolerated 1"]),
        (&triton("full.20270102.001.gaid"), "", &[]),
        (&liveramp("shoes", "aaid", "20270101"), "taxonomy", &["tolerated 1"]),
        (DAY, "", &["loses_data 1", "tolerated 1", "left_out 1"]),
    ];
    for (path, words, findings) in expected {
        assert_eq!(found(&checked.delivery(path), words), findings, "{path}: {words}");
    }
    let text = run(&mut command(&site, "inbox"));
    text.assert(0, "line 3 of a.csv: 0,").assert(0, "To mend: send the user's TCF").assert(0, "2 losing data");
    assert!(!text.stdout.contains(CAT) && !text.stdout.contains("37.79867"), "{}", text.stdout);
    run(command(&site, "inbox").arg("--strict")).assert(1, "Failed");
}

#[test]
fn it_gives_each_delivery_the_loaders_state_and_counts() {
    let site = crate::partners::with_places();
    let places = crate::partners::WITH_PLACES;
    site.settings(&format!("{places}[feeds.\"triton/*/*\"]\nfull = \"replace-all\"\nsettle = \"0s\""));
    site.deliver(&triton("full.20270101.002.gaid"), format!("{ANN}\t1"));
    site.deliver(&triton("full.20270101.001.idfa"), format!("+{ANN}\t1"));
    site.deliver(&triton("full.20270101.002.idfa"), format!("{ANN}\t1"));
    site.deliver(&triton("inc.20270101.001.ip"), "+1.2.3.4\t1\n1.2.3.5\t1\n1.2.3.6\t1");
    site.deliver(&triton("inc.20270102.001.ip"), "+1.2.3.4\t1\n+1.2.3.5\t1\n\u{1b}[2J\t1");
    site.deliver(&triton("inc.20270109.001.ip"), "+1.2.3.4\t1");
    site.deliver_bytes(&liveramp("shoes", "aaid", "20270101"), "");
    site.deliver("prod/Acme/segments/full.20270101.001.gaid.tsv.gz", "");
    site.deliver(&format!("{DAY}/a.csv"), part(&[ping(ANN, CAFE, 0)]));
    site.deliver(&format!("{DAY}/_SUCCESS"), "5");
    site.deliver("acme/2027/01/01/a.csv", part(&[ping(ANN, CAFE, 0)]));

    let (checked, loaded) = (check(&site, "inbox"), site.load().json());
    assert_eq!((checked.code, checked.json()["deliveries"].as_array().unwrap().len()), (1, 10));
    for delivery in loaded["deliveries"].as_array().unwrap() {
        let ours = checked.delivery(delivery["path"].as_str().unwrap());
        assert_eq!([&ours["state"], &ours["bad_rows"]], [&delivery["state"], &delivery["bad_rows"]], "{ours:#}");
        assert_eq!(ours["fails"], ours["path"] != triton("inc.20270109.001.ip"), "{ours:#}");
    }
    assert!(!run(&mut command(&site, "inbox")).stdout.contains('\u{1b}'));
}

#[test]
fn a_path_may_be_anywhere_inside_an_inbox() {
    let (site, full) = (Site::with_taxonomy(), triton("full.20270101.001.gaid"));
    site.deliver(&full, format!("{ANN}\t1,77"));
    for (path, missing) in [("prod", 1), ("prod/Acme/12345/", 1), ("prod/Acme/12345/segments/20270101", 0), (&full, 0)]
    {
        let checked = check(&site, &format!("inbox/{path}"));
        assert_eq!((checked.code, found(&checked.delivery(&full), "taxonomy").len()), (0, missing), "{path}");
    }
    site.deliver(&format!("{DAY}/a.csv"), part(&[ping(ANN, CAFE, 0)]));
    check(&site, &format!("inbox/{DAY}")).assert(1, "").assert_state(DAY, "WAITING", "_SUCCESS");
    check(&site, &format!("inbox/{DAY}/a.csv")).assert(0, "").assert_state(DAY, "APPLIED", "");
    site.deliver(&full.replace("prod", "preprod"), "rubbish");
    check(&site, "inbox/preprod").assert(1, "was read as preprod");
    check(&site, "inbox").assert(1, "The preprod tree was passed over");
}

#[test]
fn loose_files_go_by_their_names() {
    let site = Site::new();
    site.write("out/full.20270101.001.gaid.tsv.gz", gzip(format!("{ANN}\t1,77")));
    site.write("out/20270101.001.taxonomy.tsv.gz", gzip("1\tA\t1\tActive"));
    check(&site, "out/full.20270101.001.gaid.tsv.gz").assert(0, "No taxonomy of triton was given");
    assert_eq!(found(&check(&site, "out").delivery("out/full.20270101.001.gaid.tsv.gz"), "taxonomy"), ["loses_data 1"]);
    site.write("pings.csv", part(&[ping(ANN, CAFE, 0)]));
    check(&site, "pings.csv").assert(0, "taken for 2027-01-02's").assert_state("pings.csv", "APPLIED", "");
    site.write("full.2027.gaid.tsv.gz", "");
    check(&site, "full.2027.gaid.tsv.gz").assert(1, "").assert_state("full.2027.gaid.tsv.gz", "UNRECOGNIZED", "VOLUME");
    check(&site, "inbox").assert(1, "there is no file to check");
    check(&site, "nowhere").assert(2, "nowhere");
}

#[test]
fn s3_prefixes_and_objects_are_checked_like_folders_and_files() {
    let (site, s3, full) = (Site::new(), S3Server::start(), triton("full.20270101.001.gaid"));
    s3.put(&format!("in/{full}"), gzip(format!("{ANN}\t1\n{BOB}\t1\nphone\t1")));
    for prefix in ["in".to_owned(), "in/prod/Acme/".into(), format!("in/{full}")] {
        let checked = run(s3.configure(&mut command(&site, s3.location(&prefix))).arg("--json"));
        let findings = &checked.assert(1, "").delivery(&full)["findings"];
        let mut samples = findings.as_array().unwrap().iter().map(|finding| &finding["samples"][0]);
        assert!(samples.any(|sample| *sample == json!({"line": 3, "text": "phone\t1"})), "{prefix}: {findings:#}");
    }
}
