//! What support and legal ask: why a listener did not get an ad, what is held on them, and when it goes.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::asking::{BOTH_FEEDS, SHOES, gaid, shoes};
use crate::harness::*;

const REPLACED: &str = "no longer the listener's, and kept only as history";
const REMOVED: &str = "only its removal is kept";
const MARKUP: &str = "<i>שלום</i> Café";

/// Ann is in 1 by one file and in 2 and 3 by another, of which 3 is inactive. Bob is in 2, and both are in boots.
fn serve() -> (Site, Server) {
    let site = Site::new();
    site.settings(BOTH_FEEDS);
    site.deliver(
        TAXONOMY,
        format!("1\t{MARKUP}\t1.40\tActive\n2\tB\t1\tActive\n3\tC\t1\tInactive\n2345\tGroup\t1\tActive"),
    );
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1\n{CAT}\t1"));
    site.deliver(&triton("full.20270101.002.gaid"), format!("{BOB}\t2"));
    site.deliver(&triton("inc.20270102.001.gaid"), format!("+{ANN}\t2,3\n-{CAT}\t1"));
    site.deliver(&shoes("aaid", 1), format!("{ANN}\tboots\n{BOB}\tboots"));
    let server = site.serve();
    let targets = [
        ("both", format!("{FEED}:1 AND ({FEED}:3 OR {FEED}:2)")),
        ("new-buyers", format!("{FEED}:2 AND NOT {SHOES}:boots")),
        ("lapsed", format!("{FEED}:1 AND NOT {FEED}:404")),
    ];
    let file = site.write(
        "campaigns.json",
        Value::from_iter(targets.map(|(id, target)| json!({"id": id, "target": target}))).to_string(),
    );
    server.run(&["campaigns", "set", "--account", ACCOUNT, file.to_str().unwrap()]).assert(0, "3 campaigns");
    (site, server)
}

/// Each segment as `ID STATE DELIVERY`, with only the delivery's file name.
fn described(answer: &Value) -> Vec<String> {
    let describe = |segment: &Value| {
        let [id, hidden, delivery] = ["segment_id", "hidden", "delivery"].map(|name| segment[name].as_str().unwrap());
        format!("{id} ({hidden}) {}", delivery.rsplit('/').next().unwrap().trim_end_matches(".gaid.tsv.gz"))
    };
    answer["segments"].as_array().unwrap().iter().map(describe).collect()
}

fn export(server: &Server, id: &str) -> Vec<String> {
    described(&server.run(&["export", "--json", &gaid(id)]).assert(0, "").json())
}

#[test]
fn a_miss_is_explained_term_by_term_and_a_segment_by_its_delivery() {
    let (_site, server) = serve();
    let explain = |campaign, more: &[&str]| {
        server.run(&[&["match", "--account", ACCOUNT, "--explain", "--campaign", campaign], more].concat())
    };
    let ann = &gaid(ANN);
    explain("both", &[ann])
        .assert(0, &format!("both matches, at $1.40: the listener is in {FEED}:1, and is in {FEED}:2."));
    explain("both", &[&gaid(BOB)]).assert(0, &format!("does not match: the listener is not in {FEED}:1."));
    explain("new-buyers", &[ann]).assert(0, "does not match: the listener is in liveramp/shoes:boots.");
    explain("lapsed", &[ann]).assert(0, &format!("does not match: it is paused: it excludes {FEED}:404"));
    explain("lapsed", &[&gaid(BOB)]).assert(0, "; it is also paused");
    explain("both", &[ann, "--lmt"]).assert(0, "restricted (lmt), and the campaign lacks match_anonymous");
    explain("both", &[]).assert(0, "no usable id");
    explain("mistyped", &[ann]).assert(1, "NOT_FOUND: the account has no campaign");
    let terms = json!([
        {"segment": format!("{FEED}:1"), "member": true, "note": ""},
        {"segment": format!("{FEED}:3"), "member": false, "note": "the listener has it, but it is inactive in the taxonomy"},
        {"segment": format!("{FEED}:2"), "member": true, "note": ""},
    ]);
    assert_eq!(explain("both", &[ann, "--json"]).json()["terms"], terms);

    let found = described(&server.run(&["lookup", "--account", ACCOUNT, "--explain", "--json", ann]).json());
    assert_eq!(
        found[1..],
        ["1 () full.20270101.001", "2 () inc.20270102.001", "3 (inactive in the taxonomy) inc.20270102.001"]
    );
    assert!(!server.get("/metrics", &[]).1.contains("result=\"hit\"} 2"));
}

#[test]
fn an_export_has_history_too_and_the_receipts_day_holds() {
    let (mut site, server) = serve();
    server.run(&["write", "events/site", &gaid(CAT), "--add", "visited"]).assert(0, "");
    server.run(&["withdraw", &triton("full.20270101.002.gaid")]).assert(0, "");
    assert_eq!(export(&server, BOB)[1], "2 (its delivery is withdrawn) full.20270101.002");
    let replaced = "1 (no longer the listener's, and kept only as history) full.20270101.001";
    assert_eq!(export(&server, &CAT.to_uppercase()), ["visited () ", replaced]);
    server.run(&["write", "events/site", &gaid(&uuid(1)), "--add", "visited", "--remove", "visited"]).assert(0, "");
    assert_eq!(export(&server, &uuid(1)), ["visited (only its removal is kept) "]);
    server.run(&["erase", "ip:192.0.2.1"]);
    let mixed = server.run(&["export", &gaid(ANN), "ip:192.0.2.1"]);
    assert!(!mixed.assert(0, "Id 1 has not opted out.\nId 2 has opted out.").stdout.contains("listener has opted out"));
    server.run(&["export", "gaid:nonsense"]).assert(1, "id 1 is ignored");

    let ids = [gaid(ANN), gaid(BOB), gaid(CAT), "ip:192.0.2.1".into()];
    let erase = |more: &[&str]| server.run(&[&["erase"], &ids.each_ref().map(String::as_str)[..], more].concat());
    erase(&[]).assert(0, "by the end of 2027-01-03").assert(0, "silences everyone behind it");
    let receipt = &erase(&["--json"]).json()["receipt"];
    assert_eq!(
        (&receipt["time"], &receipt["found"][SHOES], &receipt["found"]["events/site"]),
        (&json!(site.now), &json!(2), &json!(1))
    );
    assert!(
        export(&server, ANN).iter().all(|segment| segment.contains("opted out")) && export(&server, ANN).len() == 4
    );

    drop(server);
    site.now = format!("{}T00:01:00Z", receipt["gone_by"].as_str().unwrap());
    let server = site.serve();
    assert_eq!([ANN, BOB, CAT].map(|id| export(&server, id).len()), [0; 3]);
    server.run(&["export", &gaid(ANN)]).assert(0, "has opted out");
}

#[test]
fn an_export_agrees_with_a_model_of_which_file_last_gave_each_segment() {
    let (site, mut random) = (Site::with_taxonomy(), Rng::with_seed(1));
    let mut model = vec![BTreeMap::<u8, (&str, &str)>::new(); 20];
    for name in ["full.20261230.001", "inc.20261230.001", "inc.20261231.001", "full.20270101.001", "inc.20270102.001"] {
        let mut rows = String::new();
        for listener in random.choose_multiple(0..model.len(), 12) {
            let sign = if name.starts_with("full") { "" } else { random.choice(["+", "-"]).unwrap() };
            let segments = random.choose_multiple(1..10, 3);
            rows += &format!("{sign}{}\t{},{},{}\n", uuid(listener), segments[0], segments[1], segments[2]);
            for (segment, (hidden, _)) in model[listener].iter_mut().filter(|(_, (hidden, _))| hidden.is_empty()) {
                *hidden = if sign == "+" || (sign == "-" && !segments.contains(segment)) { "" } else { REPLACED };
            }
            for segment in segments {
                if sign != "-" {
                    model[listener].insert(segment, ("", name));
                } else if model[listener].get(&segment).is_none_or(|(hidden, _)| *hidden == REMOVED) {
                    model[listener].insert(segment, (REMOVED, name));
                }
            }
        }
        site.deliver(&triton(&format!("{name}.gaid")), rows);
    }
    let server = site.serve();
    for (listener, segments) in model.iter().enumerate() {
        let describe = |(id, (hidden, name)): (&u8, &(&str, &str))| format!("{id} ({hidden}) {name}");
        assert_eq!(export(&server, &uuid(listener)), Vec::from_iter(segments.iter().map(describe)));
    }
}

#[test]
fn a_delivery_is_named_only_for_the_id_that_has_the_segment_and_lost_history_fails_an_export() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20261230.001.gaid"), format!("{ANN}\t1"));
    site.deliver(&triton("full.20261231.001.cookie"), "c1\t1,2");
    site.deliver(&triton("inc.20270101.001.cookie"), "-c1\t1");
    let server = Server::start(site.command("serve").args(["--scan-interval", "30h"]), &site);
    server.wait_ready();
    let found = described(
        &server.run(&["lookup", "--account", ACCOUNT, "--explain", "--json", &gaid(ANN), "cookie:c1"]).json(),
    );
    assert_eq!(found[0], "1 () full.20261230.001");
    server.run(&["erase", "cookie:other"]).assert(0, "by the end of 2027-01-04");

    with_ending(&site.data(), ".run").into_iter().for_each(|run| std::fs::remove_file(run).unwrap());
    server.run(&["export", "cookie:c1"]).assert(1, &format!("{FEED} is damaged"));
}

#[test]
fn the_pages_answer_from_the_keyboard_on_a_phone_and_a_desktop() {
    let Some((node, chromium)) = on_path(&["node"]).zip(on_path(&["chromium", "chromium-browser"])) else { return };
    let (site, server) = serve();
    server.segments(ANN);
    let expression = format!("{FEED}:1 AND {FEED}:2 AND NOT {SHOES}:boots");
    for width in ["390", "1280"] {
        let browse = |path: &str, keys: &str, words: &[&str]| {
            let (mut command, url) = (Command::new(&node), format!("http://{}/{path}", server.http));
            command
                .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browse.mjs"))
                .arg(&chromium)
                .arg(site.path("browser"));
            let shown = run(command.args([width, &url, keys])).json();
            let text = Vec::from_iter(shown["text"].as_str().unwrap().split_whitespace()).join(" ");
            assert!(
                words.iter().all(|words| text.contains(words)) && !shown["url"].to_string().contains(ANN),
                "{text}"
            );
            assert_eq!([&shown["foreign_elements"], &shown["off_screen"]], [0, 0], "{path} at {width}");
        };
        // The third Tab reaches the link to the page about a listener.
        let keys = format!("\t\t\t\n{ACCOUNT}\tgaid:{ANN}\tnew-buyers\n");
        browse("", &keys, &[MARKUP, "does not match", "is in liveramp/shoes:boots", "inc.20270102.001", "2027-02-07"]);
        browse("audience", &format!("{ACCOUNT}\t{expression}\n"), &["0 ids", "Only B and C 1", "Only A and B and C 1"]);
        browse("", "", &[MARKUP, "$1.40", "Lookup", "100.0% of 1 gaid ids"]);
    }
    assert!(!server.log().contains(ANN));
}

#[test]
fn the_pages_that_ask_need_an_admin_and_say_what_is_wrong() {
    let (site, server) = serve();
    let post = |path: &str, form: &str| {
        let (mut socket, mut response) = (TcpStream::connect(&server.http).unwrap(), String::new());
        let kind = "Content-Type: application/x-www-form-urlencoded";
        write!(socket, "POST {path} HTTP/1.0\r\n{kind}\r\nContent-Length: {}\r\n\r\n{form}", form.len()).unwrap();
        socket.read_to_string(&mut response).unwrap();
        response
    };
    assert!(
        post("/listener", &format!("account=12345&ids=gaid:{ANN}&consent=1YYN")).contains("restricted (us_privacy)")
    );
    assert!(post("/listener", "account=9&ids=x").contains("the account sees no feed"));
    let refused = post("/audience", "account=12345&expression=%22%3E%3Ci%3E");
    assert!(refused.contains("No answer: at character") && !refused.contains("<i>"), "{refused}");
    site.settings(&format!("[clients.one]\ntoken_sha256 = ['{}']\naccounts = ['*']", "0".repeat(64)));
    server.reload();
    assert!(["/listener", "/audience"].iter().all(|path| post(path, "account=12345").contains(" 401 ")));
}

#[test]
fn the_status_finds_what_people_search_for_and_a_listing_can_be_set_again() {
    let (site, server) = serve();
    let found = |words: &str, list: &str| {
        let status = server.run(&["status", "--json", words]).json();
        Vec::from_iter(status[list].as_array().unwrap().iter().map(|row| row["id"].as_str().unwrap().to_owned()))
            .join(",")
    };
    let searches = ["2345", "cafe", "acme CAFÉ", &format!("{FEED}:2"), "shoes"];
    assert_eq!(searches.map(|words| found(words, "segments")), ["2345", "1", "1", "2", "boots"]);
    assert_eq!([found("buyers", "running_campaigns"), found("paused", "paused_campaigns")], ["new-buyers", "lapsed"]);

    let command = |args: &[&str]| server.run(&[&["campaigns"], args, &["--json", "--account", ACCOUNT]].concat());
    let listed = command(&["list"]);
    command(&["set", site.write("listed.json", &listed.stdout).to_str().unwrap()]).assert(0, "");
    assert_eq!(command(&["list"]).json()["campaigns"], listed.json()["campaigns"]);

    let held = triton("full.20261201.001.idfa");
    site.deliver(&held, format!("{ANN}\t1\nno\t1\nnor\t1"));
    server.reload().assert_state(&held, "HELD", "");
    let page = server.get("/", &[]).1;
    assert!(page.contains(&format!("SEGMENTD_SERVER={} segmentd release {held}", server.grpc)), "{page}");
    assert!(
        page.contains(&format!("<a href=\"#unapplied\"><bdi>{held}"))
            && page.contains("Lookups leave a hidden segment out")
    );
    server.run(&["release", &held]).assert(0, "APPLIED");
    assert_eq!(server.run(&["status", "--json"]).json()["deliveries"][0]["path"], held);
    assert!(server.get("/", &[]).1.contains("2 bad, first at"));
}

#[test]
fn an_export_names_a_feed_whose_history_cannot_be_opened() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1\n"));
    let server = site.serve();
    for run in &with_ending(&site.data(), ".run") {
        let mut bytes = std::fs::read(run).unwrap();
        let operation = bytes.len() - 21;
        bytes[operation] = 9;
        std::fs::write(run, bytes).unwrap();
    }
    server.run(&["export", &gaid(ANN)]).assert(1, &format!("{FEED} is damaged"));
}

#[test]
fn damage_in_history_fails_an_export_by_name_and_no_explanation() {
    // A small file has its checksum tested. In a large one, only what is read can show the damage.
    for (listeners, is_large) in [(1, false), (40_000, true)] {
        let site = Site::with_taxonomy();
        let rows = (0..listeners).map(|nth| format!("{}\t1,2\n", uuid(nth))).collect::<String>();
        site.deliver(&triton("full.20270101.001.gaid"), rows + &format!("{ANN}\t1,2\n"));
        let server = site.serve();
        let run = &with_ending(&site.data(), ".run")[0];
        if is_large {
            let mut bytes = std::fs::read(run).unwrap();
            let among_entries = 32..bytes.len() * 9 / 10;
            bytes[among_entries].fill(0xff);
            std::fs::write(run, bytes).unwrap();
        } else {
            flip_a_bit(run, 20);
        }
        server.run(&["export", &gaid(ANN)]).assert(1, &format!("{FEED} is damaged"));
        server.run(&["lookup", "--explain", "--account", ACCOUNT, &gaid(ANN)]).assert(0, FEED);
    }
}
