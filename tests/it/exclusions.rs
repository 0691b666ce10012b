//! An exclusion never lapses in silence, through the real binary.

use serde_json::json;

use crate::asking::{SHOES, gaid};
use crate::harness::*;
use crate::partners::liveramp;

fn serve_excluding_9(site: &Site) -> Server {
    let server = site.serve();
    let file =
        site.write("campaigns.json", json!([{"id": "new-buyers", "target": "NOT liveramp/shoes:9"}]).to_string());
    server.run(&["campaigns", "set", "--account", SHOES, file.to_str().unwrap()]).assert(0, "");
    server
}

fn matches(server: &Server, id: &str) -> bool {
    server.run(&["match", "--account", SHOES, "--json", id]).json()["campaigns"] != json!([])
}

fn why_paused(server: &Server) -> String {
    server.run(&["status", "--json"]).json()["paused_campaigns"][0]["reason"].as_str().unwrap_or_default().to_owned()
}

/// Scans once a day, from the day after `from` through `to`, with a fresh file of cookies each day.
fn pass_days(site: &mut Site, from: u32, to: u32) {
    for day in from + 1..=to {
        site.now = format!("2027-01-{day:02}T12:00:00Z");
        site.deliver(&liveramp("shoes", "cookie", &format!("202701{day:02}")), "abc\t9\n");
        assert_eq!(site.load().code, 0);
    }
}

#[test]
fn a_campaign_is_paused_while_its_excluded_segment_is_empty_however_that_came_about() {
    for cause in ["withdrawn", "expired", "erased"] {
        let (mut site, with_9) = (Site::new(), liveramp("shoes", "aaid", "20261128"));
        site.deliver(&with_9, format!("{ANN}\t9\n"));
        site.deliver(&liveramp("shoes", "aaid", "20270102"), format!("{BOB}\t8\n"));
        let mut server = serve_excluding_9(&site);
        assert_eq!([ANN, BOB].map(|id| matches(&server, &gaid(id))), [false, true]);
        match cause {
            "withdrawn" => _ = server.run(&["withdraw", &with_9]).assert(0, "WITHDRAWN"),
            "erased" => {
                server.run(&["erase", &gaid(ANN)]).assert(0, "Erased 1 id.");
                wait_until("it is paused", || !matches(&server, &gaid(BOB)));
            }
            _ => {
                drop(server);
                site.now = "2027-01-03T00:00:00Z".into();
                server = site.serve();
            }
        }
        for _ in ["before a rebuild", "after it"] {
            assert_eq!([ANN, BOB].map(|id| matches(&server, &gaid(id))), [false, false], "{cause}");
            assert!(why_paused(&server).contains("may_be_empty"), "{cause}");
            site.settings("[feeds.'liveramp/*']\nmay_be_empty = ['9']");
            server.reload();
            assert_eq!((matches(&server, &gaid(BOB)), &*why_paused(&server)), (true, ""), "{cause}");
            site.settings("");
            server.run(&["rebuild", SHOES]).assert(0, "");
        }
    }
}

#[test]
fn an_expired_id_type_is_excluded_and_shown_until_it_is_retired() {
    let (mut site, gaids) = (Site::new().in_memory(), liveramp("shoes", "aaid", "20270102"));
    site.settings("history_days = 1\n[feeds.'liveramp/*']\nttl_days = 2");
    site.deliver(&gaids, format!("{ANN}\t9\n"));
    drop(serve_excluding_9(&site));
    pass_days(&mut site, 2, 9);
    site.remove(&gaids);
    pass_days(&mut site, 9, 10);

    let server = site.serve();
    for _ in ["before a rebuild", "after it"] {
        assert_eq!([&*gaid(ANN), "cookie:abc", "cookie:xyz"].map(|id| matches(&server, id)), [false, false, true]);
        assert!(why_paused(&server).contains("segmentd drop liveramp/shoes --id-type gaid"));
        server.run(&["status"]).assert(0, "1 stale id type");
        server.run(&["rebuild", SHOES]).assert(0, "");
    }
    server.run(&["drop", SHOES, "--id-type", "idfa"]).assert(1, "it has had: gaid, cookie");
    server.run(&["drop", SHOES, "--id-type", "aaid"]).assert(0, "");
    server.run(&["rebuild", SHOES]).assert(0, "");
    assert_eq!([&*gaid(ANN), "cookie:abc"].map(|id| matches(&server, id)), [true, false]);
    assert!(!server.run(&["status"]).stdout.contains("Needs attention"));
}

#[test]
fn a_first_start_knows_the_id_types_of_files_that_are_too_old_to_matter_unless_they_are_empty() {
    let site = Site::new();
    for day in (1..=9).map(|day| format!("2026060{day}")) {
        site.deliver(&liveramp("shoes", "aaid", &day), format!("{ANN}\t9\n"));
        site.deliver(&liveramp("shoes", "crmid", &day), "k1\t9\n");
        site.deliver(&liveramp("shoes", "ip", &day), "");
    }
    site.deliver(&liveramp("shoes", "cookie", "20270102"), "abc\t9\n");
    let server = serve_excluding_9(&site);
    for _ in ["before a rebuild", "after it"] {
        let matched = [&*gaid(ANN), "crmid:k1", "ip:192.0.2.1", "cookie:xyz"].map(|id| matches(&server, id));
        assert_eq!(matched, [false, false, true, true]);
        server.run(&["rebuild", SHOES]).assert(0, "");
    }
}

#[test]
fn an_id_type_that_the_release_had_forgotten_is_excluded_again() {
    let (Some(released), mut site) = (on_path(&["segmentd-0.1.0"]), Site::new().in_memory()) else { return };
    site.settings("history_days = 1\n[feeds.'liveramp/*']\nttl_days = 2");
    site.deliver(&liveramp("shoes", "aaid", "20270102"), format!("{ANN}\t9\n"));
    for day in 2..=10 {
        site.now = format!("2027-01-{day:02}T12:00:00Z");
        site.deliver(&liveramp("shoes", "cookie", &format!("202701{day:02}")), "abc\t9\n");
        run(isolated(&released).args(site.command("load").get_args())).assert(0, "");
    }
    let server = serve_excluding_9(&site);
    assert_eq!([&*gaid(ANN), "cookie:xyz"].map(|id| matches(&server, id)), [false, true]);
}

#[test]
fn withdrawing_the_only_file_of_an_id_type_is_as_if_it_had_never_come() {
    let (site, gaids) = (Site::new(), liveramp("shoes", "aaid", "20270102"));
    site.deliver(&gaids, format!("{ANN}\t9\n"));
    site.deliver(&liveramp("shoes", "cookie", "20270102"), "abc\t9\n");
    let server = serve_excluding_9(&site);
    server.run(&["withdraw", &gaids]).assert(0, "WITHDRAWN");
    assert_eq!((matches(&server, &gaid(ANN)), &*why_paused(&server)), (true, ""));
}
