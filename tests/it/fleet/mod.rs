//! A loader and its replicas as real processes, with an S3 server or a folder between them.

mod accounts;
mod clients;
mod opt_outs;
mod rig;
mod unerase;
mod upgrade;
mod writes;

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use crate::harness::*;
use crate::s3_server::Fault;
use rig::*;

#[test]
fn replicas_follow_every_kind_of_change_and_fail_no_call() {
    let fleet = Fleet::in_s3();
    let early = fleet.start_replica("early");
    wait_error(&early, "nothing is published at s3://partners/out");
    assert_eq!(early.get("/health/ready", &[]).0, 503);
    let loader = fleet.loader("data");
    let replicas = [&early, &fleet.replica("late")];
    early.wait_ready();
    under_lookups(&replicas, || {
        fleet.deliver_full(NEXT_FULL, "3");
        loader.reload().assert(0, "APPLIED");
        assert_in_step(&loader, &replicas, ["3", "3"]);

        fleet.s3.take_requests();
        fleet.site.deliver(&triton("inc.20270102.001.gaid"), format!("+{ANN}\t4"));
        loader.reload().assert(0, "APPLIED");
        assert_in_step(&loader, &replicas, ["3,4", "3"]);
        let fetched = downloads(&fleet.s3);
        assert!(fetched.contains(&"run".into()) && !fetched.contains(&"table".into()), "{fetched:?}");

        loader.client().withdraw(&triton(NEXT_FULL)).unwrap();
        assert_in_step(&loader, &replicas, ["1,2,4", "1,2"]);

        fleet.site.deliver("prod/Acme/12345/taxonomy/20270102/20270102.001.taxonomy.tsv.gz", "1\tOne\t1\tInactive");
        loader.reload().assert(0, "APPLIED");
        assert_in_step(&loader, &replicas, [&loader.segments(ANN), &loader.segments(BOB)]);
        assert!(!early.segments(ANN).contains('1'));

        let campaigns = fleet.site.write("campaigns.json", format!(r#"[{{"id": "shoes", "target": "{FEED}:2"}}]"#));
        let set = ["campaigns", "set", "--account", ACCOUNT, campaigns.to_str().unwrap()];
        early.run(&set).assert(1, "read-only replica");
        loader.run(&set).assert(0, "1 campaign");

        erase(&loader, BOB);
        assert_eq!(standing(&loader)["published_version"], version(&loader));
        assert_in_step(&loader, &replicas, [&loader.segments(ANN), ""]);
    });

    let ann = format!("gaid:{ANN}");
    early.run(&["match", "--account", ACCOUNT, &ann]).assert(0, "shoes");
    for call in [&["erase", &ann][..], &["reload"], &["withdraw", &triton(FULL)], &["drop", FEED]] {
        early.run(call).assert(1, "send the call to the loader that publishes to s3://partners/out");
    }
    let (replica_data, loader_data) = (fleet.site.path("early"), fleet.site.data());
    run(segmentd().args(["verify", "--data"]).arg(&replica_data)).assert(0, "all whole");
    assert!(with_ending(&replica_data, "run").len() < with_ending(&loader_data, "run").len());
    drop(early);
    run(segmentd().args(["load", "--inbox", "none", "--data"]).arg(replica_data)).assert(2, "a replica's data folder");
}

#[test]
fn kills_while_publishing_and_fetching_lose_nothing() {
    let fleet = Fleet::in_s3();
    let loader = fleet.loader("data");
    let (steady, killed) = (fleet.replica("steady"), fleet.replica("killed"));
    under_lookups(&[&steady], || {
        // The files are up and the pointer is not. Then the pointer is up, and the loader does not know.
        let mut loader = loader;
        for (fault, volume, segment) in [(Fault::Outage, 1, "3"), (Fault::LoseAnswer, 2, "4")] {
            fleet.s3.take_requests();
            fleet.s3.fail_when(fault, usize::MAX, is_pointer_write);
            fleet.site.deliver(&triton(&format!("inc.20270101.00{volume}.gaid")), format!("+{ANN}\t{segment}"));
            loader.signal(Signal::HUP);
            wait_until("the pointer is written", || fleet.s3.take_requests().iter().any(is_pointer_write));
            drop(loader);
            fleet.s3.mend();
            loader = fleet.loader("data");
        }
        assert_in_step(&loader, &[&steady, &killed], ["1,2,3,4", "1,2"]);
        assert!(!loader.log().contains("adopting"), "{}", loader.log());

        fleet.s3.fail_when(Fault::StallBody, usize::MAX, |seen| seen.is_download() && seen.key.ends_with(".table"));
        fleet.deliver_full(NEXT_FULL, "5");
        loader.reload().assert(0, "APPLIED");
        let has_partial =
            || files(&fleet.site.path("killed")).iter().any(|path| path.to_str().unwrap().contains("/.seg"));
        let has_state = || with_ending(&fleet.site.path("killed"), "state").len() == 2;
        wait_until("the replica is fetching the table", || has_state() && has_partial());
        drop(killed);
        let killed = fleet.replica("killed");
        assert_eq!(killed.segments(ANN), "1,2,3,4");
        fleet.s3.mend();
        assert_in_step(&loader, &[&steady, &killed], ["5", "5"]);
        wait_until("the partial file is gone", || !has_partial());
    });
}

#[test]
fn while_s3_is_away_everyone_answers_and_then_catches_up() {
    let fleet = Fleet::in_s3();
    let loader = fleet.loader("data");
    let (steady, restarted) = (fleet.replica("steady"), fleet.replica("restarted"));
    under_lookups(&[&steady], || {
        fleet.s3.fail(Fault::Outage);
        wait_error(&steady, "S3 is unavailable");
        assert!(standing(&steady)["lag_s"].as_f64().unwrap() > 0.0);
        loader.run(&["erase", &format!("gaid:{BOB}")]).assert(1, "not yet published");
        drop((restarted, loader));

        let (restarted, loader) = (fleet.replica("restarted"), fleet.start_loader("data"));
        loader.wait_ready();
        assert_eq!([restarted.segments(BOB), loader.segments(BOB)], ["1,2", ""]);
        loader.reload().assert(1, "nothing changes until this loader has caught up");
        fleet.s3.mend();
        assert_in_step(&loader, &[&steady, &restarted], ["1,2", ""]);
        wait_until("the lag is gone", || standing(&steady)["lag_s"] == 0.0);
    });
}

#[test]
fn a_damaged_published_file_is_never_served_and_the_loader_mends_it() {
    let fleet = Fleet::in_folder();
    let loader = fleet.loader("data");
    let replica = fleet.replica("replica");
    let published = Path::new(&fleet.published);
    under_lookups(&[&replica], || {
        for (volume, ending, before, after) in
            [(1, "table", "1,2", "3"), (2, "state", "3", "4"), (3, "current", "4", "5")]
        {
            // The replica's own pointer stands still while the loader moves on and the damage is done.
            fleet.set_link(false);
            wait_error(&replica, "nothing is published");
            fleet.deliver_full(&format!("full.20270102.00{volume}.gaid"), after);
            loader.reload().assert(0, "APPLIED");
            with_ending(published, ending).iter().for_each(|path| flip_a_bit(path, 20));
            fleet.set_link(true);
            wait_error(&replica, "is damaged");
            assert_eq!(replica.segments(ANN), before);
            assert_eq!(loader.reload().code, 0);
            assert_in_step(&loader, &[&replica], [after, after]);
        }
    });

    drop(replica);
    flip_a_bit(&with_ending(&fleet.site.path("replica"), "table")[0], 20);
    assert_eq!(fleet.replica("replica").segments(ANN), "5");
}

#[test]
fn old_files_go_only_after_their_grace() {
    let fleet = Fleet::in_folder();
    let stranger = fleet.site.write("out/notes/keep.txt", "not the store's");
    let states = || with_ending(Path::new(&fleet.published), "state").len();
    let loader = fleet.loader("data");
    fleet.deliver_full(NEXT_FULL, "3");
    loader.reload().assert(0, "APPLIED");
    assert_eq!(states(), 2);
    drop(loader);
    let loader = Server::start(fleet.loader_command("data").args(["--publish-grace", "0s"]), &fleet.site);
    wait_until("the old state is removed", || states() == 1);
    assert_in_step(&loader, &[&fleet.replica("replica")], ["3", "3"]);
    assert!(stranger.exists());
}

#[test]
fn a_loader_that_has_lost_its_disk_adopts_the_history_too() {
    let fleet = Fleet::in_s3();
    let loader = fleet.loader("lost");
    fleet.deliver_full(NEXT_FULL, "3");
    loader.reload().assert(0, "APPLIED");
    erase(&loader, BOB);
    drop((fleet.replica("promoted"), loader));
    fs::remove_dir_all(fleet.site.inbox().join("prod")).unwrap();

    let replica = fleet.replica("replica");
    let loader = fleet.loader("empty");
    assert_in_step(&loader, &[&replica], ["3", ""]);
    drop(loader);
    let loader = fleet.loader("promoted");
    loader.client().withdraw(&triton(NEXT_FULL)).unwrap();
    assert_in_step(&loader, &[&replica], ["1,2", ""]);
}

#[test]
fn an_old_backup_adopts_though_its_version_has_passed_the_pointers_and_keeps_its_opt_outs() {
    let fleet = Fleet::in_folder();
    drop(fleet.loader("live"));
    fleet.back_up("live", "data");
    let published = fleet.loader("live").client().erase(vec![format!("gaid:{ANN}")]).unwrap().version;
    let replica = fleet.replica("replica");

    let alone = fleet.site.serve();
    for gaid in [BOB, CAT] {
        alone.client().erase(vec![format!("gaid:{gaid}")]).unwrap();
    }
    assert!(version(&alone) > published);
    drop(alone);
    assert_in_step(&fleet.loader("data"), &[&replica], ["", ""]);
}

#[test]
fn the_loader_that_loses_the_pointer_stops() {
    let fleet = Fleet::in_s3();
    let (first, second) = (fleet.loader("first"), fleet.loader("second"));
    second.client().erase(vec![format!("gaid:{ANN}")]).unwrap();
    first.client().erase(vec![format!("gaid:{BOB}")]).unwrap_err();
    assert_stops(first, "error: another loader has published version");
    assert_in_step(&second, &[&fleet.replica("replica")], ["", "1,2"]);
}

#[test]
fn another_store_or_an_older_version_is_refused() {
    let fleet = Fleet::in_folder();
    let (loader, pointer) = (fleet.loader("first"), Path::new(&fleet.published).join("current"));
    let (replica, older) = (fleet.replica("replica"), fs::read(&pointer).unwrap());
    erase(&loader, BOB);
    fleet.deliver_full(NEXT_FULL, "3");
    loader.reload().assert(0, "APPLIED");
    assert_in_step(&loader, &[&replica], ["3", ""]);
    drop(loader);
    fleet.site.write("out/current", older);
    wait_error(&replica, "has gone back to version");

    assert_eq!(fleet.site.load().code, 0);
    assert_stops(fleet.start_loader("data"), "holds another store");

    fs::remove_dir_all(&fleet.published).unwrap();
    let _stranger = fleet.loader("data");
    wait_error(&replica, "holds another store");
    assert_eq!(replica.segments(BOB), "");
}

#[test]
fn no_store_is_published_over_or_followed_into() {
    let mut fleet = Fleet::in_folder();
    drop(fleet.loader("first"));
    let follower = Server::try_start(&mut fleet.replica_command("first"), &fleet.site, "127.0.0.1:0");
    follower.err().unwrap().assert(2, "is a loader's data folder");

    fs::remove_file(fleet.site.path("out/current")).unwrap();
    assert_stops(fleet.start_loader("second"), "has a store's files but no pointer");
    assert_in_step(&fleet.loader("first"), &[&fleet.replica("replica")], ["1,2", "1,2"]);

    fleet.published = fleet.site.path("first").to_str().unwrap().into();
    assert_stops(fleet.start_loader("second"), "is a data folder");
}
