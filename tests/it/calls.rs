//! The lookup calls, readiness and SIGHUP, through the real binary.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;

use crate::asking::*;
use crate::harness::*;

fn two_feeds() -> (Site, Server) {
    let site = Site::with_taxonomy();
    site.settings(BOTH_FEEDS);
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1,2,77\n{BOB}\t3"));
    site.deliver(&triton("full.20270101.001.idfa"), format!("{ANN}\t4"));
    site.deliver(&triton("full.20270101.001.cookie"), "crumb\t2,5");
    site.deliver(&shoes("maid", 1), format!("{ANN}\tboots"));
    site.deliver(&shoes("maid", 1).replace("shoes", "hats"), format!("{ANN}\tcaps"));
    let server = site.serve();
    (site, server)
}

#[test]
fn a_lookup_is_the_union_of_its_ids_and_counts_those_it_cannot_read() {
    let (_site, server) = two_feeds();
    let client = server.client();
    let ask = |ids: &[&str]| {
        let ids: Vec<_> = ids.iter().map(|id| id.replace("ANN", ANN)).collect();
        let answer = client.lookup(ACCOUNT, &ids).unwrap();
        assert!(answer.version > 0 && answer.feeds.iter().all(|feed| !feed.segment_ids.is_empty()));
        (joined(&answer.feeds), answer.ignored_ids)
    };
    assert_eq!(ask(&["gaid:ANN"]), ("1,2,boots".into(), 0));
    assert_eq!(ask(&["IDFA:ANN"]), ("4,boots".into(), 0));
    assert_eq!(ask(&["maid:ANN"]), ("1,2,4,boots".into(), 0));
    assert_eq!(ask(&["aaid:ANN", "cookie:crumb", "gaid:ANN"]), ("1,2,5,boots".into(), 0));
    assert_eq!(ask(&["cookie:CRUMB", "cookie:ANN", "other:crumb"]), (String::new(), 0));
    assert_eq!(ask(&["ANN", "gaid:xyz", "cookie:null", "", "cookie:crumb"]), ("2,5".into(), 4));
    assert_eq!(ask(&[]), (String::new(), 0));
}

#[test]
fn an_account_sees_only_its_feeds() {
    let (_site, server) = two_feeds();
    assert_eq!(server.lookup(SHOES, &[&gaid(ANN)]), ["liveramp/shoes:boots"]);
    assert_eq!(server.lookup("liveramp/hats", &[&gaid(ANN)]), ["liveramp/hats:caps"]);
    for stranger in ["999", "", "*", FEED] {
        assert_fails(server.client().lookup(stranger, &[gaid(ANN)]), "NOT_FOUND");
        assert_fails(batch(&server.client(), stranger, &[]), "NOT_FOUND");
    }
}

#[test]
fn is_member_answers_in_order_and_names_what_it_cannot_judge() {
    let (_site, server) = two_feeds();
    let judged = ["FEED:2", "FEED:3", "liveramp/shoes:boots", "FEED:9", "FEED:2"];
    let unavailable = ["FEED:77", "FEED:404", "liveramp/hats:caps", "2"].map(|name| name.replace("FEED", FEED));
    let segments = [&judged.map(|name| name.replace("FEED", FEED))[..], &unavailable].concat();
    let answer = is_member(&server.client(), &[gaid(ANN), "nonsense".into()], &segments).unwrap();
    assert_eq!(answer.members, [true, false, true, false, true, false, false, false, false]);
    assert_eq!((answer.unavailable_segments, answer.ignored_ids), (unavailable.into(), 1));
}

#[test]
fn a_batch_has_one_listener_for_each_id_in_order() {
    let (_site, server) = two_feeds();
    let ids = [gaid(BOB), "nonsense".into(), gaid(CAT), gaid(ANN), gaid(BOB)];
    let ids: Vec<_> = ids.into_iter().cycle().take(500).collect();
    assert_eq!(each(&server.client(), ACCOUNT, &ids).unwrap(), ["3", "", "", "1,2,boots", "3"].repeat(100));
    assert_eq!(batch(&server.client(), ACCOUNT, &ids).unwrap().ignored_ids, 100);
}

#[test]
fn a_stream_keeps_order_and_outlives_requests_that_fail() {
    let (_site, server) = two_feeds();
    let mut stream = Stream::open(&server);
    let story = [
        (ACCOUNT, vec![gaid(ANN)], "1,2,boots", ""),
        ("999", vec![gaid(ANN)], "", "NOT_FOUND"),
        (SHOES, vec![gaid(ANN)], "boots", ""),
        (ACCOUNT, vec![gaid(ANN); 65], "", "INVALID_ARGUMENT"),
        (ACCOUNT, vec![gaid(BOB), "cookie:crumb".into()], "2,3,5", ""),
    ];
    let repeated = || story.iter().cycle().take(400);
    repeated().for_each(|(account, ids, ..)| stream.send(account, ids));
    for (_, _, segments, code) in repeated() {
        let answer = stream.receive().unwrap();
        assert_eq!((&*joined(&answer.feeds), answer.error.split(':').next().unwrap()), (*segments, *code));
    }
}

#[test]
fn a_first_start_is_unavailable_until_its_inbox_is_scanned_and_a_restart_is_not() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1"));
    fs::rename(site.inbox(), site.path("away")).unwrap();
    let server = Server::start(&mut site.command("serve"), &site);
    server.reload().assert(1, "inbox");
    assert_fails(server.client().lookup(ACCOUNT, &[gaid(ANN)]), "UNAVAILABLE");
    assert!(Stream::open(&server).ask(ACCOUNT, &gaid(ANN)).unwrap().error.starts_with("UNAVAILABLE"));
    assert!(!is_serving(&server.client()));
    assert_eq!((server.get("/health/live", &[]).0, server.get("/health/ready", &[]).0), (200, 503));

    fs::rename(site.path("away"), site.inbox()).unwrap();
    assert_eq!(server.reload().code, 0);
    wait_until("health says SERVING", || is_serving(&server.client()));
    drop(server);
    fs::remove_dir_all(site.inbox()).unwrap();
    assert_eq!(site.serve().segments(ANN), "1");
}

#[test]
fn sighup_starts_a_scan() {
    let (site, server) = two_feeds();
    site.deliver(&triton("inc.20270102.001.gaid"), format!("+{BOB}\t6"));
    server.signal(Signal::HUP);
    wait_until("the file is served", || server.segments(BOB) == "3,6");
}

#[test]
fn lookups_during_loads_never_fail_and_never_see_half_of_a_change() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), rows(4000, "1,2"));
    let (server, done) = (site.serve(), AtomicBool::new(false));
    let tables = || files(&site.data()).into_iter().filter(|file| file.extension().is_some_and(|end| end == "table"));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let (client, ids, mut version) = (server.client(), gaids(50), 0);
            wait_until("the loads end", || {
                let answer = batch(&client, ACCOUNT, &ids).unwrap();
                assert!(answer.version >= std::mem::replace(&mut version, answer.version));
                for segments in answer.listeners.iter().map(|listener| joined(&listener.feeds)) {
                    assert!(segments == "1,2" || segments == "3,4", "{segments}");
                }
                done.load(Ordering::SeqCst)
            });
        });
        for (volume, count) in (1..).zip([50, 50, 50, 4000, 50, 50, 4000, 50]) {
            let (old, new) = if volume % 2 == 1 { ("1,2", "3,4") } else { ("3,4", "1,2") };
            let signed =
                |sign: &str, rows: String| rows.lines().map(|row| format!("{sign}{row}\n")).collect::<String>();
            let before: Vec<_> = tables().collect();
            let text = signed("-", rows(count, old)) + &signed("+", rows(count, new));
            site.deliver(&triton(&format!("inc.20270102.{volume}.gaid")), text);
            assert_eq!((server.reload().code, &*server.segments(&uuid(0))), (0, new));
            assert_eq!(tables().eq(before), count == 50, "only a small run goes into the live map");
        }
        done.store(true, Ordering::SeqCst);
        reader.join().unwrap();
    });
}
