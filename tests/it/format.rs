//! `tests/format-1` is a data folder of store format 1. Every later build must open it, whole.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::*;
use crate::partners::{CAFE, DAY, PLACES, WITH_PLACES, liveramp, liveramp_taxonomy, part, ping};

const CONTRACTS: &str = "history_days = 1\n[accounts.12345]\nfeeds = ['triton/*/*', 'liveramp/*', 'groundtruth/*']\n";
const WITHDRAWN: &str = "inc.20270102.002.gaid";

fn sample() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1")
}

fn copy(from: &Path, to: &Path) {
    for file in files(from).into_iter().filter(|file| !file.ends_with("lock")) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, fs::read(file).unwrap()).unwrap();
    }
}

fn site() -> Site {
    let site = Site::new();
    site.write("places.geojson", PLACES);
    site.settings(&format!("{CONTRACTS}{WITH_PLACES}"));
    site
}

#[test]
fn the_sample_of_format_1_opens_with_its_history() {
    let site = site();
    copy(&sample(), &site.data());
    run(segmentd().arg("verify").arg("--data").arg(site.data())).assert(0, "all whole");
    let server = site.serve();
    let ann = format!("maid:{ANN}");
    let expected = [
        "groundtruth/acme:coffee",
        "liveramp/shoes:8",
        "liveramp/shoes:9",
        "triton/Acme/12345:1",
        "triton/Acme/12345:3",
    ];
    assert_eq!(server.lookup(ACCOUNT, &[&ann]), expected);
    assert_eq!(server.lookup(ACCOUNT, &["cookie:aB3", "ip:10.1.2.3"]), ["liveramp/shoes:7", "triton/Acme/12345:2"]);
    assert_eq!([BOB, CAT, &uuid(19)].map(|id| server.segments(id)), ["", "2,4", "5"]);
    let explained = server.run(&["lookup", "--account", ACCOUNT, "--explain", &ann]);
    for words in ["Shoes: Red", "2027-02-03", "2027-02-06", "$1.25", "missing from the taxonomy"] {
        explained.assert(0, words);
    }
    server.run(&["lookup", "--account", ACCOUNT, "--explain", &format!("gaid:{BOB}")]).assert(0, "opted out");
    let matched = server.run(&["match", "--account", ACCOUNT, "--json", &ann]).json();
    assert_eq!(
        [&matched["campaigns"][0]["campaign_id"], &matched["campaigns"][0]["cpm_micros"]],
        [&json!("c1"), &json!(2_350_000)]
    );

    server.run(&["release", &triton(WITHDRAWN)]).assert(0, "1 applied");
    server.run(&["withdraw", &triton("full.20270102.001.gaid")]).assert(0, "1 withdrawn");
    assert_eq!(server.segments(CAT), "2,6");
    server.run(&["withdraw", &triton("full.20261229.001.gaid")]).assert(1, "final");
}

/// For a new format, run this into a new folder, and leave the samples of released formats as they are.
#[test]
#[ignore = "writes the sample, if there is none"]
fn write_the_sample() {
    assert!(!sample().exists());
    let mut site = site();
    site.deliver(
        TAXONOMY.replace("20270101", "20261229").as_str(),
        (1..=6).map(|id| format!("{id}\tSegment {id}\t1.{id}0\tActive\n")).collect::<String>(),
    );
    let others: String = (0..20).map(|n| format!("{}\t5\n", uuid(n))).collect();
    site.deliver(&triton("full.20261229.001.gaid"), format!("{ANN}\t1,2,99\n{BOB}\t1\n{CAT}\t2\n{others}"));
    site.deliver(&triton("full.20261229.001.ip"), "10.1.2.3\t2");
    site.deliver(&liveramp("shoes", "aaid", "20261230"), format!("{ANN}\t8,9"));
    site.deliver(&liveramp("shoes", "cookie", "20261230"), "aB3\t7");
    site.deliver(&liveramp_taxonomy("shoes", "20261230"), "9,Shoes,Red");
    for day in ["2026-12-30", "2026-12-31", "2027-01-01", "2027-01-02"] {
        site.now = format!("{day}T12:00:00Z");
        assert_eq!(site.load().code, 0);
    }
    site.deliver(&triton("full.20270102.001.gaid"), format!("{CAT}\t2,4\n{others}"));
    site.deliver(&liveramp("shoes", "aaid", "20270102"), format!("{ANN}\t9"));
    site.deliver(&format!("{DAY}/part_0001.csv"), part(&[ping(ANN, CAFE, 0)]));
    site.deliver(&format!("{DAY}/_SUCCESS"), "1");
    let server = site.serve();
    // So many rows make a pack whose entries leave out the top of their keys. It stays in the live map.
    site.deliver(&triton("inc.20270102.001.gaid"), format!("+{ANN}\t3\n-{ANN}\t2\n").repeat(90_000));
    site.deliver(&triton(WITHDRAWN), format!("+{CAT}\t6"));
    assert_eq!(server.reload().code, 0);
    server.run(&["withdraw", &triton(WITHDRAWN)]).assert(0, "1 withdrawn");
    server.run(&["erase", &format!("gaid:{BOB}")]).assert(0, "Erased 1 id");
    let campaigns =
        json!([{"id": "c1", "target": format!("{FEED}:1 AND groundtruth/acme:coffee AND NOT liveramp/shoes:7")}]);
    let campaigns = site.write("campaigns.json", campaigns.to_string());
    assert_eq!(server.run(&["campaigns", "set", "--account", ACCOUNT, campaigns.to_str().unwrap()]).code, 0);
    drop(server);
    copy(&site.data(), &sample());
}
