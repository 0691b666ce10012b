//! Samples that release 0.1.0 wrote in store format 1. Every later build must open them, whole.
//!
//! `tests/format-1` is a data folder. `tests/format-1-published` is what a loader published from it, after it had also
//! erased the listeners that [`uuid`] numbers 0 to 17, the last two of them one by one.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::*;
use crate::partners::{PLACES, WITH_PLACES};

const CONTRACTS: &str = "history_days = 1\n[accounts.12345]\nfeeds = ['triton/*/*', 'liveramp/*', 'groundtruth/*']\n";
const WITHDRAWN: &str = "inc.20270102.002.gaid";

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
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
    copy_folder(&sample("format-1"), &site.data());
    run(segmentd().arg("verify").arg("--data").arg(site.data())).assert(0, "all whole");
    let server = site.serve();
    assert_answers(&server);
    assert_history(&server);
    run(segmentd().arg("verify").arg("--data").arg(site.data())).assert(0, "all whole");
}

#[track_caller]
fn assert_answers(server: &Server) {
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
}

/// It leaves Cat with 2 and 6.
#[track_caller]
fn assert_history(server: &Server) {
    server.run(&["release", &triton(WITHDRAWN)]).assert(0, "1 applied");
    server.run(&["withdraw", &triton("full.20270102.001.gaid")]).assert(0, "1 withdrawn");
    assert_eq!(server.segments(CAT), "2,6");
    server.run(&["withdraw", &triton("full.20261229.001.gaid")]).assert(1, "final");
}

#[test]
fn a_migration_that_is_killed_or_fails_at_any_step_loses_nothing() {
    let site = site().in_memory();
    let (mut migrated, mut unmigrated) = (0, 0);
    for (step, fault) in (0..).flat_map(|step| [(step, "return(crash)"), (step, "1*return(full)")]) {
        let _ = fs::remove_dir_all(site.data());
        copy_folder(&sample("format-1"), &site.data());
        let ran = run(site.command("load").env("FAILPOINTS", format!("disk={step}*off->{fault}")));
        if fs::read(site.data().join("manifest")).unwrap()[8] == 1 {
            // The release can still open such a folder, since every file of its own is as it was.
            let mut old_files = files(&sample("format-1")).into_iter();
            let copy = |file: &Path| site.data().join(file.strip_prefix(sample("format-1")).unwrap());
            assert!(old_files.all(|file| fs::read(&file).unwrap() == fs::read(copy(&file)).unwrap()), "step {step}");
            unmigrated += 1;
        } else {
            migrated += 1;
        }
        let server = site.serve();
        assert_answers(&server);
        assert_history(&server);
        if ran.code == 0 && fault.contains("crash") {
            break;
        }
    }
    assert!(migrated > 2 && unmigrated > 10, "{migrated} and {unmigrated}");
}

#[test]
fn a_replica_follows_the_published_sample_and_a_loader_on_a_new_disk_adopts_it() {
    let site = site();
    copy_folder(&sample("format-1-published"), &site.path("out"));
    let replica = follow(&site);
    assert_published_answers(&replica);

    let loader = publish(&site, &[]).unwrap();
    loader.wait_ready();
    assert_published_answers(&loader);
    assert_history(&loader);
    wait_until("the replica follows the upgraded loader", || replica.segments(CAT) == "2,6");
    assert_eq!(replica.run(&["status", "--json"]).json()["errors"], json!([]));
}

#[test]
fn a_loader_that_is_killed_at_any_step_of_taking_over_the_published_sample_loses_nothing() {
    let site = site().in_memory();
    for step in 0.. {
        ["data", "out", "replica"].iter().for_each(|folder| drop(fs::remove_dir_all(site.path(folder))));
        copy_folder(&sample("format-1"), &site.data());
        copy_folder(&sample("format-1-published"), &site.path("out"));
        let has_survived = publish(&site, &[("FAILPOINTS", &format!("disk={}*off->return(crash)", step))])
            .is_ok_and(|mut loader| loader.is_ready_or_ends() && loader.reload().code == 0);
        assert_published_answers(&follow(&site));
        let loader = publish(&site, &[]).unwrap();
        loader.wait_ready();
        assert_published_answers(&loader);
        assert_history(&loader);
        if has_survived {
            assert!(step > 10, "only {step} steps");
            break;
        }
    }
}

pub fn publish(site: &Site, variables: &[(&str, &str)]) -> Result<Server, Ran> {
    let mut command = site.command("serve");
    Server::try_start(command.arg("--publish").arg(site.path("out")).envs(variables.to_vec()), site, "127.0.0.1:0")
}

pub fn follow(site: &Site) -> Server {
    let mut command = segmentd();
    command.args(["serve", "--now", &site.now, "--poll-interval", "30ms", "--follow"]).arg(site.path("out"));
    command.arg("--data").arg(site.path("replica")).arg("--config").arg(site.path("segmentd.toml"));
    let replica = Server::start(&mut command, site);
    replica.wait_ready();
    replica
}

#[track_caller]
fn assert_published_answers(server: &Server) {
    assert_answers(server);
    assert_eq!([0, 16, 17, 18].map(|number| server.segments(&uuid(number))), ["", "", "", "5"]);
}
