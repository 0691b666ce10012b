//! Unerases and the audit in a fleet: both are published before they are acknowledged, and outlast the loader's disk.

use std::fs;

use segmentd::store::Store;

use super::rig::*;
use crate::asking::{assert_fails, gaid};
use crate::audit::changes;
use crate::harness::*;
use crate::s3_server::Fault;
use crate::writes::{SITE, change, events_of};

fn unerase(loader: &Server, listener: &str) -> anyhow::Result<u64> {
    Ok(loader.client().because("a slip").unerase(vec![gaid(listener)])?.unerased)
}

/// Starts the loader on a later day. Its daily fold puts the log in tables, and the chunks before them are removed.
fn on_day(fleet: &mut Fleet, day: u8) -> Server {
    fleet.site.now = format!("2027-01-{day:02}T06:00:00Z");
    let loader = Server::start(fleet.loader_command("data").args(["--publish-grace", "0s"]), &fleet.site);
    loader.wait_ready();
    (0..2).for_each(|_| assert_eq!(loader.client().reload().unwrap().errors, [""; 0]));
    loader
}

#[test]
fn an_erase_an_unerase_and_a_second_erase_hold_everywhere_through_a_lost_disk_and_a_rebuild() {
    let mut fleet = Fleet::in_s3();
    let loader = fleet.loader("data");
    loader.client().write(SITE, vec![change(&gaid(ANN), &["old"], &[], 0)]).unwrap();
    [ANN, BOB].iter().for_each(|listener| erase(&loader, listener));
    drop(fleet.replica("sleeper"));
    drop(loader);

    let (loader, replica) = (on_day(&mut fleet, 3), fleet.replica("replica"));
    assert_eq!([ANN, BOB].map(|listener| unerase(&loader, listener).unwrap()), [1, 1]);
    assert_in_step(&loader, &[&replica], ["", ""]);
    loader.run(&["rebuild", FEED, "--reason", "to bring them back"]).assert(0, "applied");
    assert_in_step(&loader, &[&replica], ["1,2", "1,2"]);
    loader.client().write(SITE, vec![change(&gaid(ANN), &["new"], &[], 0)]).unwrap();
    erase(&loader, BOB);
    assert_fails(unerase(&replica, BOB), "FAILED_PRECONDITION: this is a read-only replica");
    replica.run(&["audit"]).assert(1, "this is a read-only replica");

    drop(loader);
    fs::remove_dir_all(fleet.site.data()).unwrap();
    let loader = on_day(&mut fleet, 4);
    let replicas = [&replica, &fleet.replica("sleeper"), &fleet.replica("new")];
    assert_in_step(&loader, &replicas, ["1,2", ""]);
    for server in replicas.into_iter().chain([&loader]) {
        wait_until("only the later event is served", || events_of(&server.client(), &gaid(ANN)) == "new");
        assert_eq!(status(server)["errors"], serde_json::json!([]));
    }
    let (erased, unerased) = ("erase|1 id|", "unerase|1 id|a slip");
    assert_eq!(
        changes(&loader),
        [erased, erased, unerased, unerased, "rebuild|triton/Acme/12345|to bring them back", erased]
    );
}

#[test]
fn an_unerase_that_was_never_published_does_not_undo_a_later_erase() {
    let fleet = Fleet::in_s3();
    let loader = fleet.loader("data");
    erase(&loader, BOB);
    fleet.s3.fail(Fault::Outage);
    assert_fails(unerase(&loader, BOB), "UNAVAILABLE: not yet published");
    assert_eq!(loader.segments(BOB), "");
    drop(loader);
    fleet.s3.mend();

    erase(&fleet.loader("successor"), BOB);
    assert_in_step(&fleet.loader("data"), &[&fleet.replica("replica")], ["1,2", ""]);
}

#[test]
fn an_erase_outlasts_an_unerase_that_is_published_with_it() {
    let fleet = Fleet::in_s3();
    let (loader, replica) = (fleet.loader("data"), fleet.replica("replica"));
    [ANN, BOB].iter().for_each(|listener| erase(&loader, listener));
    fleet.s3.fail(Fault::Outage);
    assert_fails(loader.client().because("a slip").unerase(vec![gaid(ANN), gaid(BOB)]), "UNAVAILABLE");
    assert_fails(loader.client().erase(vec![gaid(BOB)]), "UNAVAILABLE");
    fleet.s3.mend();
    wait_until("the unerase is published", || loader.segments(ANN) == "1,2");
    assert_in_step(&loader, &[&replica], ["1,2", ""]);
}

#[test]
fn an_erase_on_a_loader_that_runs_alone_outlasts_an_unerase_that_it_has_not_seen() {
    let fleet = Fleet::in_s3();
    erase(&fleet.loader("data"), BOB);
    unerase(&fleet.loader("successor"), BOB).unwrap();
    let alone = fleet.site.serve();
    assert_fails(unerase(&alone, BOB), "FAILED_PRECONDITION: this data folder has published");
    erase(&alone, BOB);
    drop(alone);

    let (loader, replica) = (fleet.loader("data"), fleet.replica("replica"));
    assert_in_step(&loader, &[&replica], ["1,2", ""]);
    unerase(&loader, BOB).unwrap();
    drop(loader);
    assert_in_step(&fleet.loader("data"), &[&replica], ["1,2", "1,2"]);
}

#[test]
fn a_loader_that_finds_no_pointer_and_another_loaders_chunks_keeps_no_unerase() {
    let fleet = Fleet::in_folder();
    let loader = fleet.loader("data");
    [ANN, BOB].iter().for_each(|listener| erase(&loader, listener));
    unerase(&loader, ANN).unwrap();
    drop(loader);
    fs::remove_file(fleet.site.path("out/current")).unwrap();
    let loader = fleet.loader("data");
    assert_eq!(loader.segments(ANN), "1,2");

    // The bucket is as if this unerase had never reached it.
    fleet.back_up("out", "before");
    unerase(&loader, BOB).unwrap();
    drop(loader);
    fs::remove_dir_all(fleet.site.path("out")).unwrap();
    fs::rename(fleet.site.path("before"), fleet.site.path("out")).unwrap();
    erase(&fleet.loader("successor"), BOB);
    fs::remove_file(fleet.site.path("out/current")).unwrap();
    assert_eq!(fleet.loader("data").segments(BOB), "");
}

#[test]
fn a_damaged_published_file_of_the_audit_is_sent_again_and_a_replica_keeps_none() {
    let mut fleet = Fleet::in_folder();
    erase(&fleet.loader("data"), BOB);
    drop(fleet.replica("replica"));
    let loader = on_day(&mut fleet, 3);
    let [file] = &files(&fleet.site.path("out/audit"))[..] else { panic!("the daily fold writes one file") };
    let whole = fs::read(file).unwrap();
    flip_a_bit(file, 200);
    loader.reload().assert(0, "");
    assert_eq!(fs::read(file).unwrap(), whole);
    assert_in_step(&loader, &[&fleet.replica("replica")], ["1,2", ""]);
    assert!(files(&fleet.site.path("replica/audit")).is_empty());
}

#[test]
fn an_erase_made_alone_also_outlasts_an_unerase_behind_a_lost_chunk() {
    let fleet = Fleet::in_folder();
    erase(&fleet.loader("data"), BOB);
    let successor = fleet.loader("successor");
    erase(&successor, CAT);
    let lost = files(&fleet.site.path("out/chunks")).into_iter().max().unwrap();
    unerase(&successor, BOB).unwrap();
    drop(successor);
    erase(&fleet.site.serve(), BOB);
    fs::remove_file(&lost).unwrap();
    fleet.site.write("out/give-up", lost.file_name().unwrap().as_encoded_bytes());
    assert_in_step(&fleet.loader("data"), &[&fleet.replica("replica")], ["1,2", ""]);
}

#[test]
fn a_promoted_replica_has_the_audit_of_chunks_that_it_had_let_go() {
    let fleet = Fleet::in_s3();
    erase(&fleet.loader("data"), BOB);
    drop(fleet.replica("replica"));
    let store = Store::open(&fleet.site.path("replica"), Default::default(), Default::default(), Default::default());
    store.unwrap().log().snapshot().unwrap();
    assert_eq!(changes(&fleet.loader("replica")), ["erase|1 id|"]);
}
