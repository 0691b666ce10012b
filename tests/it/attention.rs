//! Whatever needs attention shows on the page, in `status` and in the metrics, with its subject and what to do.

use std::fs;

use segmentd::status::KINDS;

use crate::asking::{SHOES, rows, shoes};
use crate::harness::*;
use crate::partners::{CAFE, liveramp, part, ping, with_places};

/// Asserts that these are all the kinds of concern, and that the first is about `subject`.
#[track_caller]
fn assert_concerns(server: &Server, kinds: &[&str], subject: &str) {
    let (status, text) = (server.run(&["status", "--json"]).json(), server.run(&["status"]).stdout);
    let (page, metrics) = (server.get("/", &[]).1, server.get("/metrics", &[]).1);
    let concerns = status["concerns"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(concerns.iter().map(|concern| concern["kind"].as_str().unwrap())),
        kinds,
        "{concerns:#?}"
    );
    assert_eq!([&text, &page].map(|shown| shown.contains("Needs attention")), [!kinds.is_empty(); 2]);
    for kind in KINDS {
        let count = kinds.iter().filter(|shown| **shown == kind).count();
        assert!(metrics.contains(&format!("segmentd_concerns{{kind=\"{kind}\"}} {count}")), "{metrics}");
    }
    if let Some(first) = concerns.first() {
        assert!(first["subject"] == subject && first["remedy"] != "", "{first:#}");
        assert!(text.contains(subject) && page.contains(subject) && !page.contains("All is well"), "{text}");
    }
}

#[test]
fn a_triton_feed_with_no_taxonomy_is_a_concern_until_one_comes() {
    let site = Site::new();
    site.deliver(&triton("full.20270102.001.gaid"), rows(1, "1"));
    let server = site.serve();
    assert_concerns(&server, &["no_taxonomy"], FEED);
    site.deliver(TAXONOMY, "1\tA\t1\tActive\n");
    server.reload();
    assert_concerns(&server, &[], "");
}

#[test]
fn a_waiting_delivery_is_a_concern_if_it_is_overdue_or_its_feed_has_no_other() {
    let site = with_places();
    let deliver = |day: &str| site.deliver(&format!("acme/{day}/a.csv"), part(&[ping(ANN, CAFE, 1)]));
    deliver("2027/01/02");
    let server = site.serve();
    assert_concerns(&server, &["delivery_waiting"], "acme/2027/01/02");

    deliver("2027/01/01");
    site.deliver("acme/2027/01/01/_SUCCESS", "1");
    server.reload();
    assert_concerns(&server, &[], "");
    deliver("2026/12/10");
    server.reload();
    assert_concerns(&server, &["delivery_waiting"], "acme/2026/12/10");
}

#[test]
fn an_id_type_that_has_stopped_coming_is_stale_while_another_is_fresh() {
    let site = Site::new();
    for day in 20..=31 {
        site.deliver(&liveramp("shoes", "cookie", &format!("202612{day}")), "abc\t1\n");
    }
    (20..=22).for_each(|day| site.deliver(&liveramp("shoes", "aaid", &format!("202612{day}")), rows(9, "1")));
    site.deliver(&liveramp("shoes", "aaid", "20270102"), "00000000-0000-0000-0000-000000000000\t1\n");
    let server = site.serve();
    assert_concerns(&server, &["id_type_stale"], SHOES);
    server.run(&["status"]).assert(0, "its gaid ids are stale: none has come since 2026-12-22");
    server.run(&["drop", SHOES, "--id-type", "gaid"]).assert(0, "WITHDRAWN");
    assert_concerns(&server, &[], "");
}

#[test]
fn empty_files_keep_no_feed_fresh_and_pings_without_visits_do() {
    let site = with_places();
    site.deliver(&liveramp("shoes", "aaid", "20261220"), rows(1, "1"));
    for day in 21..=31 {
        site.deliver(&liveramp("shoes", "aaid", &format!("202612{day}")), "");
        let unix_ms = (1_798_848_060_000_u64 - (33 - day) * 86_400_000).to_string();
        let seen = ping(ANN, if day == 21 { CAFE } else { "41.0,-100.0" }, 1).replace("1798848060000", &unix_ms);
        site.deliver(&format!("acme/2026/12/{day}/a.csv"), part(&[seen]));
        site.deliver(&format!("acme/2026/12/{day}/_SUCCESS"), "1");
    }
    assert_concerns(&site.serve(), &["feed_stale"], SHOES);
}

#[test]
fn a_file_that_is_settling_is_no_concern() {
    let site = Site::new();
    site.settings("[feeds.'triton/*/*']\nfull = 'replace-all'");
    site.deliver(&triton("full.20270102.001.gaid"), rows(1, "1"));
    assert_concerns(&site.serve(), &[], "");
}

#[test]
fn a_paused_campaign_is_a_concern_of_its_account() {
    let site = Site::new();
    site.deliver(&shoes("aaid", 1), rows(1, "1"));
    let (server, file) = (site.serve(), site.write("c.json", r#"[{"id": "c", "target": "NOT liveramp/shoes:9"}]"#));
    server.run(&["campaigns", "set", "--account", SHOES, file.to_str().unwrap()]);
    assert_concerns(&server, &["campaign_paused"], SHOES);
}

#[test]
fn a_replica_can_tell_that_its_loader_is_dead() {
    let site = Site::new();
    site.deliver(&shoes("aaid", 1), rows(1, "1"));
    let (published, loader) =
        (site.path("out"), Server::start(site.command("serve").arg("--publish").arg(site.path("out")), &site));
    loader.wait_ready();
    assert_eq!(loader.reload().code, 0);
    drop(loader);
    for (now, kinds) in [("2027-01-02T12:02:00Z", &[][..]), ("2027-01-02T12:04:00Z", &["loader_silent"])] {
        let mut command = segmentd();
        command.args(["serve", "--now", now, "--follow"]).arg(&published).arg("--data").arg(site.path("replica"));
        let replica = Server::start(&mut command, &site);
        replica.wait_ready();
        assert_concerns(&replica, kinds, published.to_str().unwrap());
    }
}

#[test]
fn a_rebuilt_feed_is_no_longer_called_damaged() {
    let site = Site::new();
    site.deliver(&shoes("aaid", 1), rows(1, "1"));
    assert_eq!(site.load().code, 0);
    files(&site.data())
        .iter()
        .filter(|file| file.extension().is_some_and(|ending| ending == "table"))
        .for_each(|table| flip_a_bit(table, 20));
    let server = site.serve();
    server.run(&["status"]).assert(0, "1 damaged feed");
    server.run(&["rebuild", SHOES]).assert(0, "APPLIED");
    assert_concerns(&server, &[], "");
}

#[test]
fn a_first_start_is_not_ready_while_a_folder_of_the_inbox_is_out_of_sight() {
    let site = Site::with_taxonomy();
    std::os::unix::fs::symlink(site.path("volume"), site.inbox().join("liveramp")).unwrap();
    let server = Server::start(&mut site.command("serve"), &site);
    server.reload().assert(1, "liveramp");
    assert_eq!(server.get("/health/ready", &[]).0, 503);
    server.run(&["status"]).assert(0, "Needs attention: not ready, 1 current error");
    fs::create_dir(site.path("volume")).unwrap();
    server.reload();
    server.wait_ready();
}

#[test]
fn every_kind_of_concern_has_an_alert_and_every_alert_a_test_that_fires_and_one_that_does_not() {
    let read = |name| fs::read_to_string(format!("{}/deploy/prometheus/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let (alerts, tests) = (read("alerts.yaml"), read("alerts.test.yaml"));
    for kind in KINDS {
        assert!(alerts.lines().any(|line| line.contains("segmentd_concerns") && line.contains(kind)), "{kind}");
    }
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("- alertname: {alert}\n")), "{alert} never fires");
        assert!(tests.contains(&format!("- {{alertname: {alert},")), "{alert} is never quiet");
    }
}
