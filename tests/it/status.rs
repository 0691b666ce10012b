//! `segmentd status`, the metrics, and the alerts that are written against them.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::*;

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/prometheus");

fn status(server: &Server, words: &[&str]) -> Value {
    server.run(&[&["status", "--json"], words].concat()).json()
}

/// Some fields of each row of a list.
fn columns(list: &Value, fields: &[&str]) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|row| fields.iter().map(|field| row[field].clone()).collect::<Value>())
        .collect()
}

fn metrics(server: &Server) -> String {
    let (code, response) = server.get("/metrics", &[]);
    assert_eq!(code, 200, "{response}");
    response.split_once("\r\n\r\n").unwrap().1.to_owned()
}

fn value(text: &str, series: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(&format!("segmentd_{series} "))?.parse().ok())
}

#[track_caller]
fn assert_metrics(text: &str, expected: &[(&str, f64)]) {
    for (series, expected) in expected {
        assert_eq!(value(text, series), Some(*expected), "{series} in\n{text}");
    }
}

#[test]
fn it_shows_freshness_expiry_and_sizes() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20261120.001.gaid"), format!("{}\t1", uuid(1)));
    site.deliver(&triton("full.20261128.001.gaid"), format!("{ANN}\t1,2"));
    site.deliver(&triton("full.20270102.001.idfa"), format!("{BOB}\t2,77\n{CAT}\t2"));
    for day in ["20261227", "20261228"] {
        site.deliver(&triton(&format!("full.{day}.001.ip")).replace("Acme", "Late"), "8.8.8.8\t1");
    }
    site.deliver(&TAXONOMY.replace("Acme", "Late"), "1\tOne\t1\tActive");
    let server = site.serve();

    let all = status(&server, &[]);
    assert_eq!([&all["ready"], &all["today"], &all["errors"]], [&json!(true), &json!("2027-01-02"), &json!([])]);
    assert_eq!(
        columns(&all["feeds"], &["name", "state", "newest_delivery", "listeners"]),
        json!([[FEED, "STALE", "2027-01-02", 3], ["triton/Late/12345", "STALE", "2026-12-28", 1]])
    );
    assert_eq!(columns(&all["feeds"][0]["id_types"], &["id_type", "stale"]), json!([["gaid", true], ["idfa", false]]));
    let mut expiry = all["expiry"].as_array().unwrap().clone();
    assert_eq!((expiry.len(), &expiry[35]["day"]), (36, &json!("2027-02-06")));
    expiry.retain(|day| day["listeners"] != 0);
    assert_eq!(
        columns(&expiry.into(), &["day", "listeners"]),
        json!([["2027-01-02", 1], ["2027-02-01", 1], ["2027-02-06", 2]])
    );
    assert_eq!(all["deliveries"][0]["path"], triton("full.20270102.001.idfa"));

    let sizes = || columns(&status(&server, &["acme"])["segments"], &["id", "listeners", "served"]);
    assert_eq!(
        sizes().as_array().unwrap()[..3],
        [json!(["2", 3, true]), json!(["1", 1, true]), json!(["77", 1, false])]
    );
    server.run(&["erase", &format!("idfa:{CAT}")]).assert(0, "");
    assert_eq!(sizes()[0], json!(["2", 2, true]));
    server.run(&["withdraw", &triton("full.20270102.001.idfa")]).assert(0, "");
    assert_eq!(
        (&sizes()[1], &status(&server, &["acme"])["feeds"][0]["state"]),
        (&json!(["2", 1, true]), &json!("STALE"))
    );
    server.run(&["status"]).assert(0, "Needs attention: 2 stale feeds.").assert(0, "35 days ago");
}

#[test]
fn long_lists_are_capped_and_hide_no_held_delivery() {
    let (site, held) = (Site::new(), triton("full.20261225.001.gaid"));
    site.deliver(TAXONOMY, (0..300).map(|id| format!("{id}\tName {id}!\t1\tActive\n")).collect::<String>());
    site.deliver(&held, format!("{ANN}\t1\nno\t1\nnor\t1"));
    (0..1_005).for_each(|number| site.deliver(&format!("stray/{number}.txt"), "?"));
    let server = site.serve();

    let all = status(&server, &[]);
    assert_eq!([&all["deliveries"][0]["path"], &all["deliveries"][1_001]["path"]], [&held, TAXONOMY]);
    assert_eq!([&all["omitted"]["deliveries"], &all["omitted"]["segments"]], [5, 200]);
    assert_eq!([&all["delivery_counts"]["UNRECOGNIZED"], &all["delivery_counts"]["HELD"]], [1_005, 1]);
    assert_eq!(columns(&status(&server, &["999.TXT"])["deliveries"], &["path"]), json!([["stray/999.txt"]]));
    assert_eq!(columns(&status(&server, &["name", "299!"])["segments"], &["id"]), json!([["299"]]));
    server.run(&["status", "held"]).assert(0, &format!("segmentd release {held}"));
    server.run(&["status"]).assert(0, "and 5 more");
}

#[test]
fn the_command_that_it_suggests_is_safe_to_paste_into_a_shell() {
    let (site, held) = (Site::new(), triton("full.20270101.001.gaid").replace("Acme", "Jo's $(echo x); DMP"));
    site.deliver(&held, format!("{ANN}\t1\nno\t1\nnor\t1"));
    let all = status(&site.serve(), &[]);
    let (_, words) = all["deliveries"][0]["reason"].as_str().unwrap().split_once("run: segmentd release ").unwrap();
    assert_eq!(run(Command::new("sh").args(["-c", &format!("printf %s {words}")])).stdout, held);
}

#[test]
fn a_replica_shows_its_feeds_and_its_lag() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1"));
    let published = site.path("published");
    fs::create_dir(&published).unwrap();
    let loader = Server::start(site.command("serve").arg("--publish").arg(&published), &site);
    loader.wait_ready();
    let mut follow = segmentd();
    follow.args(["serve", "--now", &site.now]).arg("--follow").arg(&published).arg("--data").arg(site.path("replica"));
    let replica = Server::start(&mut follow, &site);
    wait_until("the replica has the feed", || status(&replica, &[])["feeds"][0]["state"] == "FRESH");
    assert!(replica.get("/", &[]).1.contains(&format!("A replica of {}", published.display())));

    drop(loader);
    fs::write(published.join("current"), "damaged").unwrap();
    wait_until("it has an error", || status(&replica, &[])["errors"] != json!([]));
    wait_until("it has a lag", || value(&metrics(&replica), "replica_lag_seconds").unwrap() > 0.0);
}

#[test]
fn a_waiting_correction_stands_in_for_its_row_and_errors_are_shown() {
    let (site, path) = (Site::with_taxonomy(), triton("full.20270101.001.gaid"));
    site.deliver(&path, format!("{ANN}\t1"));
    assert_eq!(site.load().code, 0);
    let is_ids = |file: &std::path::PathBuf| fs::read(file).unwrap().windows(5).any(|bytes| bytes == br#"["1"]"#);
    fs::write(files(&site.data()).into_iter().find(is_ids).unwrap(), "damaged").unwrap();
    site.deliver(&path, format!("{ANN}\t1,2,3"));
    let server = site.serve();
    site.settings("nonsense = 1");
    fs::rename(site.inbox().join(TAXONOMY), site.path("gone")).unwrap();
    server.reload();

    let all = status(&server, &["gaid"]);
    assert_eq!(columns(&all["deliveries"], &["path", "state"]), json!([[path, "WAITING"]]));
    server.run(&["status"]).assert(0, "DAMAGED").assert(0, "the new settings are faulty");
    assert_metrics(&metrics(&server), &[(&format!(r#"feed_damaged{{feed="{FEED}"}}"#), 1.0), ("errors", 2.0)]);
    fs::remove_dir_all(site.inbox()).unwrap();
    server.reload();
    server.run(&["status"]).assert(0, site.inbox().to_str().unwrap());
}

#[test]
fn it_says_which_campaigns_are_paused_and_why() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1\n{BOB}\t2"));
    let server = site.serve();
    let campaigns = json!([
        {"id": "open", "target": format!("{FEED}:1")},
        {"id": "<b>shut", "target": format!("{FEED}:1 AND NOT {FEED}:2")},
    ]);
    let file = site.write("campaigns.json", campaigns.to_string());
    server.run(&["campaigns", "set", "--account", ACCOUNT, file.to_str().unwrap()]).assert(0, "");
    assert!(server.get("/", &[]).1.contains("All is well"));
    site.deliver(&TAXONOMY.replace(".001.", ".002."), "2\tTwo\t1\tInactive");
    server.reload();

    let all = status(&server, &[]);
    assert_eq!(all["campaigns"], json!([{"account": ACCOUNT, "campaigns": 2, "paused": 1}]));
    let why = format!("it excludes {FEED}:2, but the segment is inactive");
    assert_eq!(columns(&all["paused_campaigns"], &["id", "reason"]), json!([["<b>shut", why]]));
    let (_, page) = server.get("/", &[]);
    assert!(page.contains(&why) && page.contains("1 paused campaign") && !page.contains("<b>shut"), "{page}");
    assert_metrics(&metrics(&server), &[("campaigns", 2.0), ("paused_campaigns", 1.0)]);
}

#[test]
fn metrics_count_calls_and_no_caller_adds_a_label() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1"));
    site.deliver(&triton("full.20270102.001.gaid"), format!("{ANN}\t1\nno\t1\nnor\t1"));
    site.deliver(&TAXONOMY.replace("Acme", r#"a"}\{b"#), "1\tOne\t1\tActive");
    let server = site.serve();
    let client = server.client();
    let ask = |number: usize| {
        client.lookup(&format!("account{number}"), &[format!("gaid:{ANN}")]).unwrap_err();
        client.lookup(ACCOUNT, &[format!("type{number}:{ANN}")]).unwrap();
        client.lookup(ACCOUNT, &[format!("gaid:{ANN}")]).unwrap();
        assert_eq!(server.get(&format!("/path{number}"), &[]).0, 404);
    };
    ask(0);
    let lines = metrics(&server).lines().count();
    (1..20).for_each(ask);

    let text = metrics(&server);
    assert_eq!((text.lines().count(), text.contains(ANN)), (lines, false));
    assert_metrics(
        &text,
        &[
            (r#"calls_total{method="Lookup",code="OK"}"#, 40.0),
            (r#"calls_total{method="Lookup",code="NOT_FOUND"}"#, 20.0),
            (r#"call_duration_seconds_bucket{method="Lookup",code="OK",le="+Inf"}"#, 40.0),
            (r#"ids_total{account="12345",id_type="gaid",result="hit"}"#, 20.0),
            (r#"ids_total{account="12345",id_type="other",result="miss"}"#, 20.0),
            (r#"feed_listeners{feed="triton/Acme/12345"}"#, 1.0),
            (r#"feed_age_seconds{feed="triton/Acme/12345"}"#, 36.0 * 3600.0),
            (r#"feed_stale{feed="triton/Acme/12345"}"#, 0.0),
            (r#"feed_stale{feed="triton/a\"}\\{b/12345"}"#, 1.0),
            (r#"deliveries{state="HELD"}"#, 1.0),
        ],
    );
    let Some(promtool) = on_path(&["promtool"]) else { return };
    let mut check = Command::new(promtool).args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    check.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    assert!(check.wait().unwrap().success());
}

#[test]
fn the_alerts_pass_their_tests_and_name_only_metrics_that_exist() {
    let site = Site::with_taxonomy();
    let server = Server::start(site.command("serve").arg("--publish").arg(site.path("out")), &site);
    server.wait_ready();
    server.client().write("events/site", vec![]).unwrap();
    let (text, alerts) = (metrics(&server), fs::read_to_string(format!("{ALERTS}/alerts.yaml")).unwrap());
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("segmentd_")).collect();
    assert!(names.len() >= alerts.matches("- alert:").count());
    for name in names {
        assert!(text.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "no {name} in\n{text}");
    }
    let Some(promtool) = on_path(&["promtool"]) else { return };
    run(Command::new(promtool).args(["test", "rules", "alerts.test.yaml"]).current_dir(ALERTS)).assert(0, "SUCCESS");
}
