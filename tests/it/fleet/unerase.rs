//! Unerases and the audit in a fleet: both are published before they are acknowledged, and outlast the loader's disk.

use std::fs;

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
