//! `generate`, `loadtest` and `demo`, through the binary.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::harness::{ACCOUNT, Ran, Server, Site, files, on_path, run, segmentd, triton};

pub const LISTENERS: u64 = 200;
const POPULATION: [&str; 4] = ["--listeners", "200", "--segment-ids", "100"];

/// A server with generated listeners and their campaigns. ghz's data is in the site's `ghz/data`.
pub fn serve_generated() -> (Site, Server) {
    let site = Site::new();
    let data = site.path("ghz/data");
    generate(&site, &["--ghz", data.to_str().unwrap(), "--ghz-ids", "200", "--ghz-campaigns", "50"])
        .assert(0, "200 rows");
    let server = site.serve();
    server
        .run(&["campaigns", "set", "--account", ACCOUNT, data.join("campaigns.json").to_str().unwrap()])
        .assert(0, "");
    (site, server)
}

fn generate(site: &Site, args: &[&str]) -> Ran {
    run(segmentd()
        .arg("generate")
        .arg("--out")
        .arg(site.inbox())
        .args(["--now", &site.now])
        .args(POPULATION)
        .args(args))
}

fn loadtest(server: &Server, args: &[&str]) -> Ran {
    server.run(&[&["loadtest", "--rate", "200", "--duration", "100ms"], &POPULATION[..], args].concat())
}

fn feeds(segments: Vec<String>) -> Vec<String> {
    let mut feeds: Vec<_> = segments.iter().map(|segment| segment.split(':').next().unwrap().to_owned()).collect();
    feeds.dedup();
    feeds
}

#[test]
fn the_same_seed_writes_the_same_bytes() {
    let written = |seed| {
        let site = Site::new();
        generate(&site, &["--partner", "all", "--seed", seed, "--places", "20"])
            .assert(0, "groundtruth/acme: 1,000 rows");
        files(&site.inbox()).iter().map(|path| fs::read(path).unwrap()).collect::<Vec<_>>()
    };
    assert!(written("7") == written("7") && written("7") != written("8"));
}

#[test]
fn all_three_partners_files_load_with_the_generated_settings() {
    let site = Site::new();
    let written = generate(&site, &["--partner", "all", "--places", "20", "--json"]).json();
    let mut serve = segmentd();
    serve.arg("serve").arg("--inbox").arg(site.inbox()).arg("--data").arg(site.data());
    let server =
        Server::start(serve.args(["--now", &site.now, "--config", written["settings"].as_str().unwrap()]), &site);
    server.wait_ready();
    server.reload().assert(0, "");
    let found = server.lookup(ACCOUNT, &[written["feeds"][0]["id"].as_str().unwrap()]);
    assert_eq!(feeds(found), ["groundtruth/acme", "liveramp/shoes", "triton/Acme/12345"]);
}

#[test]
fn an_incremental_file_changes_its_share_of_the_listeners() {
    let site = Site::new();
    generate(&site, &[]).assert(0, "200 rows");
    site.load().assert(0, "APPLIED");
    generate(&site, &["--incremental", "0.1"]).assert(0, "20 rows");
    let delivery = site.load().delivery(&triton("inc.20270102.001.gaid"));
    assert!(delivery["listeners_changed"] == 20 && delivery["listeners_added"] == 0, "{delivery}");
}

#[test]
fn what_cannot_be_generated_is_wrong_usage_and_writes_nothing() {
    let site = Site::new();
    generate(&site, &["--segments", "51"]).assert(2, "1 to 50 segments, not 51");
    generate(&site, &["--feed", "triton/../x"]).assert(2, "each part of a feed");
    generate(&site, &["--partner", "all", "--id-type", "ip"]).assert(2, "mobile");
    generate(&site, &["--id-type", "maid"]).assert(2, "Triton's id types");
    generate(&site, &["--incremental", "2"]).assert(2, "from 0 to 1");
    assert_eq!(files(&site.inbox()).len(), 0);
}

#[test]
fn a_load_test_makes_each_call_as_often_as_planned() {
    let (_site, server) = serve_generated();
    for (call, ids) in [("lookup", 20), ("is-member", 20), ("stream-lookup", 20), ("batch-lookup", 2_000)] {
        let report = loadtest(&server, &["--call", call, "--json"]).assert(0, "p999").json();
        assert!(report["answered"] == 20 && report["ids"] == ids && report["found"] == ids, "{report}");
    }
    loadtest(&server, &["--call", "match"]).assert(0, "Match: 20 answers");
    loadtest(&server, &["--hit-ratio", "0"]).assert(0, "Found 0 of 20 ids");
}

#[test]
fn a_load_test_fails_on_errors_on_empty_answers_and_on_a_missed_p99() {
    let (_site, mut server) = serve_generated();
    loadtest(&server, &["--account", "nobody"]).assert(1, "NOT_FOUND");
    loadtest(&server, &["--account", "nobody", "--call", "stream-lookup"]).assert(1, "sees no feed");
    loadtest(&server, &["--seed", "2"]).assert(1, "every answer was empty");
    loadtest(&server, &["--max-p99", "1ns"]).assert(1, "over 1ns");
    server.signal(Signal::TERM);
    server.wait_exit();
    loadtest(&server, &[]).assert(1, "cannot reach segmentd");
}

#[test]
fn the_demo_serves_all_kinds_of_feed_and_the_commands_that_it_prints_work() {
    let site = Site::new();
    let mut demo = Server::start(segmentd().arg("demo").env("TMPDIR", site.data().parent().unwrap()), &site);
    demo.wait_ready();
    let text = |name: &str| demo.printed[name].as_str().unwrap().to_owned();
    assert_eq!(feeds(demo.lookup(&text("account"), &[&text("id")])).len(), 5);
    assert_eq!(demo.lookup(&text("account"), &["email:Listener0@example.com"]), ["own/customers:subscribers"]);

    for command in demo.printed["commands"].as_array().unwrap().iter().map(|command| command.as_str().unwrap()) {
        let program = command.split(' ').next().unwrap();
        if !program.ends_with("curl") || on_path(&[program]).is_some() {
            let ran = run(Command::new("sh").args(["-c", command]).env_remove("SEGMENTD_TOKEN"));
            assert!(ran.code == 0 && !ran.stdout.trim().is_empty(), "{command}: {ran:?}");
            assert!(!command.starts_with("curl") || ran.stdout.contains("triton/"), "{command}: {ran:?}");
        }
    }
    let inbox = text("inbox");
    demo.signal(Signal::INT);
    assert_eq!((demo.wait_exit(), fs::exists(inbox).unwrap()), (Some(0), false));
}
