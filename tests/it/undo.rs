//! `withdraw`, `release`, `rebuild` and `drop`, through the real binary.

use serde_json::json;

use crate::asking::*;
use crate::harness::*;

/// Ann has 1 and 2; then she gains 3, and then loses 1.
fn three_files() -> (Site, Server, [String; 3]) {
    let site = Site::with_taxonomy();
    let paths = ["full.20270101.001.gaid", "inc.20270101.001.gaid", "inc.20270102.001.gaid"].map(triton);
    site.deliver(&paths[0], format!("{ANN}\t1,2"));
    site.deliver(&paths[1], format!("+{ANN}\t1,3\n+{BOB}\t4"));
    site.deliver(&paths[2], format!("-{ANN}\t1"));
    let server = site.serve();
    assert_eq!(both(&server), ["2,3", "4"]);
    (site, server, paths)
}

fn both(server: &Server) -> [String; 2] {
    [ANN, BOB].map(|listener| server.segments(listener))
}

#[test]
fn a_withdrawn_delivery_stays_out_until_it_is_released_into_its_own_place() {
    let (site, server, [_, path, _]) = three_files();
    server.run(&["withdraw", &path, "--json"]).assert(0, "").assert_state(&path, "WITHDRAWN", "segmentd release");
    assert_eq!(both(&server), ["2", ""]);
    site.deliver(&path, format!("+{ANN}\t1,3\n+{BOB}\t4"));
    assert_eq!(server.reload().code, 0);
    drop(server);
    let server = site.serve();
    assert_eq!(both(&server), ["2", ""]);

    site.remove(&path);
    assert_eq!(server.reload().code, 0);
    server.run(&["release", &path]).assert(0, "APPLIED");
    assert_eq!(both(&server), ["2,3", "4"]);
    server.run(&["release", &path]).assert(0, "APPLIED");
    assert_eq!(both(&server), ["2,3", "4"]);

    let rejected = triton("inc.20270102.009.gaid");
    site.deliver(&rejected, "no\tsuch\trow\n");
    server.reload().assert_state(&rejected, "REJECTED", "");
    server.run(&["release", &rejected]).assert(1, "only a held or withdrawn delivery");
}

#[test]
fn a_repeated_release_leaves_a_waiting_correction_in_the_status() {
    let (site, path) = (Site::with_taxonomy(), triton("full.20270101.001.gaid"));
    let settle = |time| site.settings(&format!("[feeds.'triton/Acme/*']\nfull = 'replace-all'\nsettle = '{time}'"));
    settle("0s");
    site.deliver(&path, format!("{ANN}\t1"));
    let server = site.serve();
    settle("1h");
    site.deliver(&path, format!("{ANN}\t1,2"));
    server.reload().assert_state(&path, "WAITING", "");
    server.run(&["release", &path]).assert(0, "APPLIED");
    assert!(server.run(&["status", "--json"]).json().to_string().contains("WAITING"));
}

#[test]
fn an_inbox_that_is_away_holds_up_only_the_rebuilds_of_feeds_that_it_can_have() {
    let (site, server, _) = three_files();
    drop(server);
    for (at, code) in [
        ("liveramp/onboarding/shoes", 0),
        ("prod/Other", 0),
        ("prod/Acme/123", 0),
        ("preprod", 0),
        ("own", 0),
        ("PROD/Acme", 1),
        ("prod/Acme/12345/segments", 1),
    ] {
        let away = format!("{}?at={at}", site.path("away").display());
        let server = Server::start(site.command("serve").args(["--inbox", &away]), &site);
        server.wait_ready();
        server.run(&["rebuild", FEED]).assert(code, if code == 0 { "APPLIED" } else { "away" });
        assert_eq!(both(&server), ["2,3", "4"]);
    }
}

#[test]
fn a_correction_replaces_a_withdrawn_delivery_and_a_taxonomy_can_be_withdrawn() {
    let (site, server, [_, path, _]) = three_files();
    assert_eq!(server.run(&["withdraw", &path]).code, 0);
    site.deliver(&path, format!("+{BOB}\t5"));
    server.reload().assert_state(&path, "APPLIED", "");
    assert_eq!(both(&server), ["2", "5"]);
    assert_eq!(server.run(&["withdraw", TAXONOMY]).code, 0);
    assert_eq!(both(&server), ["", ""]);
    assert_eq!(server.run(&["release", TAXONOMY]).code, 0);
    assert_eq!(both(&server), ["2", "5"]);
}

#[test]
fn a_held_delivery_is_released_into_its_own_place_and_a_rebuild_keeps_it() {
    let (site, server, _) = three_files();
    let held = triton("inc.20270101.002.gaid");
    site.deliver(&held, format!("+{ANN}\t1,5\nbad\nworse"));
    server.reload().assert(1, "").assert_state(&held, "HELD", "segmentd release");
    assert_eq!(server.segments(ANN), "2,3");
    server.run(&["release", &held]).assert(0, "APPLIED");
    assert_eq!(server.segments(ANN), "2,3,5");
    server.run(&["rebuild", FEED, "--json"]).assert_state(&held, "APPLIED", "");
    assert_eq!(server.segments(ANN), "2,3,5");
}

#[test]
fn unknown_paths_and_feeds_are_not_found() {
    let (_site, server, _) = three_files();
    let unknown = triton("inc.20270102.009.gaid");
    for args in [["withdraw", &unknown], ["release", "../x"], ["rebuild", "triton/No/1"], ["drop", "opt-outs"]] {
        server.run(&args).assert(1, "NOT_FOUND");
    }
}

#[test]
fn a_rebuild_keeps_withdrawals_and_needs_force_to_lose_a_delivery() {
    let (site, server, [full, gain, loss]) = three_files();
    assert_eq!(server.run(&["withdraw", &loss]).code, 0);
    assert_eq!(server.run(&["rebuild", FEED]).code, 0);
    assert_eq!(both(&server), ["1,2,3", "4"]);

    site.deliver(&gain, "");
    server.reload().assert_state(&gain, "HELD", "it has no rows");
    server.run(&["rebuild", FEED]).assert(1, "can no longer be applied").assert(1, &gain);
    site.remove(&gain);
    let refused = server.run(&["rebuild", FEED]);
    refused.assert(1, "have left the inbox").assert(1, &gain).assert(1, "--force");
    assert!(!refused.stderr.contains(&full));
    assert_eq!(both(&server), ["1,2,3", "4"]);
    assert_eq!(server.run(&["rebuild", FEED, "--force"]).code, 0);
    assert_eq!(both(&server), ["1,2", ""]);
    assert_eq!(server.run(&["release", &loss]).code, 0);
    assert_eq!(both(&server), ["2", ""]);
}

#[test]
fn a_folded_delivery_is_final_but_for_a_rebuild() {
    let (mut site, server, [_, gain, _]) = three_files();
    drop(server);
    site.settings("history_days = 1");
    for day in 3..=4 {
        site.now = format!("2027-01-0{day}T12:00:00Z");
        assert_eq!(site.load().code, 0);
    }
    let server = site.serve();
    server.run(&["withdraw", &gain]).assert(1, "FAILED_PRECONDITION").assert(1, "segmentd rebuild");
    site.deliver(&gain, format!("+{BOB}\t5"));
    server.reload().assert_state(&gain, "REJECTED", "segmentd rebuild");
    assert_eq!(server.run(&["rebuild", FEED]).code, 0);
    assert_eq!(both(&server), ["2", "5"]);
}

#[test]
fn a_dropped_feed_is_deleted_and_stays_out_until_a_new_delivery() {
    let (site, server, _) = three_files();
    site.deliver(&triton("inc.20270102.002.gaid"), format!("+{BOB}\t6"));
    server.run(&["drop", FEED]).assert(0, "5 withdrawn");
    assert!(files(&site.data().join("feeds")).iter().all(|file| file.extension().unwrap() == "state"));
    assert_fails(server.client().lookup(ACCOUNT, &[gaid(ANN)]), "NOT_FOUND");
    drop(server);
    let server = site.serve();
    assert_fails(server.client().lookup(ACCOUNT, &[gaid(ANN)]), "NOT_FOUND");

    site.deliver(&triton("inc.20270102.003.gaid"), format!("+{BOB}\t7"));
    assert_eq!((server.reload().code, server.run(&["release", TAXONOMY]).code), (0, 0));
    assert_eq!(both(&server), ["", "7"]);
}

#[test]
fn changed_places_start_a_rebuild_and_faulty_ones_are_kept_out() {
    let site = Site::new();
    let places = |segment: &str| {
        let geometry = json!({"type": "Point", "coordinates": [-122.41762, 37.79867]});
        let place =
            json!({"type": "Feature", "geometry": geometry, "properties": {"segments": [segment], "radius_m": 50}});
        site.write("places.geojson", json!({"type": "FeatureCollection", "features": [place]}).to_string());
    };
    places("cafe");
    site.settings("[groundtruth]\nplaces = 'places.geojson'");
    let day = segmentd::model::Clock::fixed(1_798_804_800).today();
    segmentd::generate::groundtruth::write(&site.inbox(), "maps", day, 1, 1, 1, &|_| ANN.into(), 1).unwrap();
    let server = site.serve();
    let visits = || joined(&server.client().lookup("groundtruth/maps", &[gaid(ANN)]).unwrap().feeds);
    assert_eq!(visits(), "cafe");
    places("bakery");
    assert_eq!((server.reload().code, &*visits()), (0, "bakery"));
    site.write("places.geojson", "{");
    server.reload().assert(1, "the old ones stay");
    assert_eq!(visits(), "bakery");
}
