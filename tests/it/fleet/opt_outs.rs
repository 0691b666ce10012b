//! Opt-outs reach every server whatever holds up the feeds, and no acknowledged change is lost with a disk.

use std::fs;

use rustix::process::{Resource, Signal};

use super::rig::*;
use crate::asking::{assert_fails, gaid, is_serving, rows};
use crate::harness::*;
use crate::s3_server::{Fault, Seen};

fn is_table(seen: &Seen) -> bool {
    seen.key.contains("feeds/") && seen.key.ends_with(".table")
}

#[track_caller]
fn assert_lagging(server: &Server) {
    wait_until("it is lagging", || status(server)["phase"] == "lagging" && !is_serving(&server.client()));
    assert_fails(server.client().lookup(ACCOUNT, &[gaid(BOB)]), "UNAVAILABLE: this server has not confirmed");
    assert_eq!(server.get("/health/ready", &[]).0, 503);
}

#[test]
fn a_replica_that_starts_has_the_opt_outs_before_it_has_any_new_table() {
    let fleet = Fleet::in_s3();
    let loader = fleet.loader("data");
    drop(fleet.replica("replica"));
    erase(&loader, BOB);
    fleet.deliver_full(NEXT_FULL, "3");
    loader.reload().assert(0, "APPLIED");

    fleet.s3.fail_when(Fault::StallBody, usize::MAX, |seen| seen.is_download() && is_table(seen));
    let replica = fleet.replica("replica");
    assert_eq!([replica.segments(ANN), replica.segments(BOB)], ["1,2", ""]);
    erase(&loader, ANN);
    wait_erased(&replica, ANN);
    assert!(version(&replica) < version(&loader));
}

#[test]
fn a_replica_that_is_behind_the_oldest_chunk_fetches_the_table_of_opt_outs() {
    let mut fleet = Fleet::in_folder();
    erase(&fleet.loader("data"), CAT);
    drop(fleet.replica("replica"));
    erase(&fleet.loader("data"), BOB);
    fleet.site.now = "2027-01-03T06:00:00Z".into();
    let loader = Server::start(fleet.loader_command("data").args(["--publish-grace", "0s"]), &fleet.site);
    wait_until("the daily fold has trimmed the log", || {
        loader.reload().code == 0 && files(&fleet.site.path("out/chunks")).len() == 1
    });

    // Its first scan may be still to come, and would send the spoiled tables again.
    loader.signal(Signal::STOP);
    with_ending(&fleet.site.path("out/feeds"), "table").iter().for_each(|table| flip_a_bit(table, 20));
    let replica = fleet.replica("replica");
    assert_eq!([replica.segments(ANN), replica.segments(BOB)], ["1,2", ""]);
    wait_error(&replica, "is damaged");
    loader.signal(Signal::CONT);
    erase(&loader, ANN);
    wait_erased(&replica, ANN);
}

#[test]
fn an_erase_does_not_wait_for_a_table_that_cannot_be_sent() {
    let fleet = Fleet::in_s3();
    let (loader, replica) = (fleet.loader("data"), fleet.replica("replica"));
    fleet.s3.fail_when(Fault::Outage, usize::MAX, is_table);
    fleet.deliver_full(NEXT_FULL, "3");
    loader.reload().assert(1, "not yet published");
    erase(&loader, BOB);
    wait_erased(&replica, BOB);
    assert_eq!(replica.segments(ANN), "1,2");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux can limit another process")]
fn a_replica_that_cannot_write_applies_opt_outs_in_memory_and_then_does_not_start_from_its_disk() {
    let fleet = Fleet::in_folder();
    let (loader, replica) = (fleet.loader("data"), fleet.replica("replica"));
    replica.limit(Resource::Fsize, Some(0));
    fleet.site.deliver(&triton(NEXT_FULL), rows(500, "3"));
    loader.reload().assert(0, "APPLIED");
    erase(&loader, BOB);
    wait_erased(&replica, BOB);
    wait_error(&replica, "only in memory");

    drop(replica);
    fleet.set_link(false);
    let replica = fleet.start_replica("replica");
    assert_lagging(&replica);
    fleet.set_link(true);
    replica.wait_ready();
    assert_eq!(replica.segments(BOB), "");
}

#[test]
fn while_the_bucket_is_away_a_replica_or_a_restored_loader_serves_only_within_the_max_lag() {
    let mut fleet = Fleet::in_s3();
    drop(fleet.loader("data"));
    drop(fleet.replica("replica"));
    fleet.back_up("data", "backup");
    erase(&fleet.loader("data"), BOB);
    fleet.s3.fail(Fault::RefuseCredentials);

    fleet.site.now = "2027-01-03T12:00:00Z".into();
    for server in [fleet.start_replica("replica"), fleet.start_loader("backup")] {
        server.wait_ready();
        assert!(server.get("/metrics", &[]).1.contains("segmentd_opt_outs_unconfirmed_seconds 86400"));
    }
    fleet.site.now = "2027-01-03T12:00:01Z".into();
    Server::start(fleet.replica_command("replica").args(["--max-lag", "off"]), &fleet.site).wait_ready();
    let servers = [fleet.start_replica("replica"), fleet.start_loader("backup")];
    for server in &servers {
        assert_lagging(server);
        wait_error(server, "within --max-lag");
    }
    fleet.s3.mend();
    for server in &servers {
        server.wait_ready();
        assert_eq!([server.segments(ANN), server.segments(BOB)], ["1,2", ""]);
    }
}

#[test]
fn a_running_replica_stops_answering_at_the_max_lag_and_an_idle_loader_does_not() {
    let fleet = Fleet::in_folder();
    drop(fleet.loader("data"));
    let on_the_real_clock = |role: [&str; 2], data: &str, more: &[&str]| {
        let mut command = segmentd();
        command.args(["serve", "--max-lag", "2s", "--data"]).arg(fleet.site.path(data)).args(role).args(more);
        Server::start(&mut command, &fleet.site)
    };
    let inbox = fleet.site.inbox();
    let loader = on_the_real_clock(["--publish", &fleet.published], "data", &["--inbox", inbox.to_str().unwrap()]);
    let replica = on_the_real_clock(["--follow", &format!("{}.link", fleet.published)], "replica", &[]);
    [&loader, &replica].iter().for_each(|server| server.wait_ready());
    fleet.set_link(false);
    assert_lagging(&replica);
    loader.wait_ready();
    fleet.set_link(true);
    replica.wait_ready();
}

#[test]
fn no_admin_call_succeeds_until_it_is_published() {
    let fleet = Fleet::in_s3();
    let loader = fleet.loader("lost");
    let campaigns = fleet.site.write("campaigns.json", format!(r#"[{{"id": "shoes", "target": "{FEED}:2"}}]"#));
    let set = ["campaigns", "set", "--account", ACCOUNT, campaigns.to_str().unwrap()];
    let calls: [&[&str]; 4] = [&set, &["rebuild", FEED], &["withdraw", &triton(FULL)], &["drop", FEED]];
    for call in calls {
        fleet.s3.fail(Fault::RefuseCredentials);
        for _ in 0..2 {
            loader.run(call).assert(1, "UNAVAILABLE").assert(1, "not yet published");
        }
        fleet.s3.mend();
        assert_eq!(loader.run(call).code, 0);
    }
    drop(loader);
    let loader = fleet.loader("empty");
    assert_fails(loader.client().lookup(ACCOUNT, &[gaid(ANN)]), "NOT_FOUND");
    loader.run(&["campaigns", "list", "--account", ACCOUNT]).assert(0, "shoes");
}

#[test]
fn a_loader_that_is_killed_at_any_step_of_adopting_keeps_the_opt_outs_that_only_it_has() {
    let fleet = Fleet::in_folder();
    drop(fleet.loader("live"));
    fleet.back_up("live", "data");
    fleet.deliver_full(NEXT_FULL, "3");
    erase(&fleet.loader("live"), ANN);
    erase(&fleet.site.serve(), BOB);
    ["data", "out"].iter().for_each(|folder| fleet.back_up(folder, &format!("{folder}.before")));

    for step in (0..).step_by(2) {
        for folder in ["data", "out"] {
            fs::remove_dir_all(fleet.site.path(folder)).unwrap();
            copy_folder(&fleet.site.path(&format!("{folder}.before")), &fleet.site.path(folder));
        }
        let mut command = fleet.loader_command("data");
        let killed = Server::try_start(
            command.env("FAILPOINTS", format!("disk={step}*off->return(crash)")),
            &fleet.site,
            "127.0.0.1:0",
        );
        let has_survived = killed.is_ok_and(|mut loader| loader.is_ready_or_ends());
        let servers = [fleet.loader("data"), fleet.replica(&format!("replica-{step}"))];
        for server in servers {
            assert_eq!([ANN, BOB, &uuid(0)].map(|listener| server.segments(listener)), ["", "", "3"], "step {step}");
        }
        if has_survived {
            assert!(step > 20, "only {step} steps");
            break;
        }
    }
}

#[test]
fn an_old_backup_behind_a_damaged_or_lost_pointer_finds_the_opt_outs_in_the_log() {
    let fleet = Fleet::in_folder();
    drop(fleet.loader("live"));
    fleet.back_up("live", "backup");
    erase(&fleet.loader("live"), BOB);
    let (replica, pointer) = (fleet.replica("replica"), fleet.site.path("out/current"));

    flip_a_bit(&pointer, 20);
    let backup = fleet.start_loader("backup");
    wait_error(&backup, "until the file is restored");
    backup.reload().assert(1, "until the file is restored");
    assert_eq!(backup.get("/health/ready", &[]).0, 503);

    fs::remove_file(pointer).unwrap();
    backup.wait_ready();
    assert_eq!(backup.segments(BOB), "");
    erase(&backup, ANN);
    wait_until("the loader has joined", || backup.reload().code == 0);
    assert_in_step(&backup, &[&replica], ["", ""]);
}

#[test]
fn a_replica_keeps_the_opt_outs_that_its_loader_has_lost_and_takes_newer_ones() {
    let fleet = Fleet::in_folder();
    drop(fleet.loader("live"));
    fleet.back_up("live", "backup");
    erase(&fleet.loader("live"), BOB);
    let replica = fleet.replica("replica");
    fs::remove_dir_all(&fleet.published).unwrap();

    let backup = fleet.loader("backup");
    erase(&backup, ANN);
    wait_erased(&replica, ANN);
    wait_error(&replica, "lacks 2 of this replica's opt-outs");
    assert_eq!([backup.segments(BOB), replica.segments(BOB)], ["1,2", ""]);
    erase(&backup, BOB);
    wait_until("the error is gone", || status(&replica)["errors"] == serde_json::json!([]));
}

#[test]
fn a_damaged_chunk_is_sent_again_and_stops_a_loader_that_has_no_copy_until_it_is_given_up() {
    let fleet = Fleet::in_folder();
    let loader = fleet.loader("data");
    drop(fleet.replica("replica"));
    erase(&loader, BOB);
    let chunk = files(&fleet.site.path("out/chunks")).pop().unwrap();
    flip_a_bit(&chunk, 20);
    let replica = fleet.start_replica("replica");
    wait_error(&replica, "is damaged");
    assert_eq!(replica.get("/health/ready", &[]).0, 503);
    assert_eq!(loader.reload().code, 0);
    replica.wait_ready();
    assert_eq!(replica.segments(BOB), "");

    flip_a_bit(&chunk, 20);
    fleet.site.write("out/give-up", "another");
    let (first, loader) = (loader, fleet.start_loader("empty"));
    let name = chunk.file_name().unwrap().to_str().unwrap();
    wait_error(&loader, &format!("To go on without it, write {name} in the file"));
    (0..5).for_each(|listener| erase(&first, &uuid(listener)));
    let last_version = version(&first);
    drop(first);
    let given_up = fleet.site.write("out/give-up", format!("{name}\n"));
    loader.wait_ready();
    assert!(!given_up.exists());
    assert!(version(&loader) > last_version, "a version is never given out twice");
    wait_error(&replica, "lacks 2 of this replica's opt-outs");
}

#[test]
fn a_loader_that_has_a_lost_chunk_sends_it_again_though_another_loader_has_come_between() {
    for is_deleted in [false, true] {
        let fleet = Fleet::in_folder();
        erase(&fleet.loader("data"), BOB);
        let chunk = files(&fleet.site.path("out/chunks")).pop().unwrap();
        drop(fleet.loader("other"));
        if is_deleted {
            fs::remove_file(&chunk).unwrap()
        } else {
            flip_a_bit(&chunk, 20)
        }
        assert_eq!(fleet.loader("data").reload().code, 0);
        assert_eq!(fleet.replica("replica").segments(BOB), "");
    }
}

#[test]
fn an_erase_is_published_while_the_loader_checks_the_earlier_chunks() {
    let fleet = Fleet::in_s3();
    let loader = fleet.loader("data");
    erase(&loader, BOB);
    let is_check = |seen: &Seen| seen.is_download() && seen.key.contains("chunks/");
    fleet.s3.take_requests();
    fleet.s3.fail_when(Fault::StallBody, usize::MAX, is_check);
    let client = loader.client();
    let reload = std::thread::spawn(move || client.reload().is_ok());
    wait_until("a chunk is being checked", || fleet.s3.take_requests().iter().any(is_check));
    erase(&loader, CAT);
    assert!(!reload.is_finished());
}

#[test]
fn a_loader_mends_its_damaged_files_from_the_bucket_and_one_that_cannot_holds_up_no_opt_out() {
    let fleet = Fleet::in_folder();
    let spoil_state = || flip_a_bit(&with_ending(&fleet.site.data(), "state")[0], 20);
    drop(fleet.loader("data"));
    spoil_state();
    assert_eq!(fleet.loader("data").segments(ANN), "1,2");

    fleet.deliver_full(NEXT_FULL, "3");
    assert_eq!(fleet.site.load().code, 0);
    spoil_state();
    let loader = Server::start(fleet.loader_command("data").args(["--publish-grace", "0s"]), &fleet.site);
    loader.wait_ready();
    loader.reload().assert(1, "no feed is published while");
    erase(&loader, BOB);
    let replica = fleet.replica("replica");
    assert_eq!([replica.segments(ANN), replica.segments(BOB)], ["1,2", ""]);
}

#[test]
fn a_replica_is_not_promoted_onto_an_empty_location() {
    let mut fleet = Fleet::in_folder();
    drop(fleet.loader("data"));
    drop(fleet.replica("replica"));
    fleet.published = fleet.site.path("elsewhere").to_str().unwrap().into();
    assert_stops(fleet.start_loader("replica"), "has no store to fetch the history from");
    assert!(!fleet.site.path("elsewhere").exists());
}

#[test]
fn a_store_whose_feeds_are_still_to_be_published_is_not_taken_over_for_an_empty_one() {
    let mut fleet = Fleet::in_s3();
    fleet.loader("data").client().withdraw(&triton(FULL)).unwrap();
    drop(fleet.replica("replica"));
    fleet.published = fleet.s3.location("moved");
    fleet.s3.fail_when(Fault::RefuseCredentials, usize::MAX, |seen| seen.key.contains("feeds/"));
    let loader = fleet.start_loader("data");
    loader.wait_ready();
    wait_until("it takes an erase", || loader.client().erase(vec![gaid(CAT)]).is_ok());
    drop(loader);

    fleet.s3.mend();
    for data in ["replica", "empty"] {
        assert_stops(fleet.start_loader(data), "has not yet published its feeds");
    }
    assert_eq!(fleet.loader("data").segments(ANN), "");
}

#[test]
fn a_change_after_the_location_was_emptied_is_acknowledged_only_once_all_is_there_again() {
    let fleet = Fleet::in_folder();
    let loader = fleet.loader("lost");
    fleet.deliver_full(NEXT_FULL, "3");
    loader.reload().assert(0, "APPLIED");
    erase(&loader, BOB);
    fs::remove_dir_all(&fleet.published).unwrap();
    loader.client().withdraw(&triton(NEXT_FULL)).unwrap();
    drop(loader);
    assert_in_step(&fleet.loader("empty"), &[], ["1,2", ""]);
}

#[test]
fn a_loader_that_may_read_the_bucket_but_not_write_serves_what_it_has() {
    let fleet = Fleet::in_s3();
    erase(&fleet.loader("data"), BOB);
    fleet.s3.fail_when(Fault::RefuseCredentials, usize::MAX, |seen| seen.method == http::Method::PUT);
    let loader = fleet.start_loader("data");
    loader.wait_ready();
    assert_eq!([loader.segments(ANN), loader.segments(BOB)], ["1,2", ""]);
    loader.run(&["erase", &gaid(ANN)]).assert(1, "S3 refused the credentials");
}

#[test]
fn damaged_pieces_of_a_state_are_replaced_at_the_next_commit_on_both_sides() {
    let fleet = Fleet::in_folder();
    let path = |volume| triton(&format!("inc.20270102.{volume}.gaid"));
    (0..120).for_each(|volume| fleet.site.deliver(&path(volume), format!("+{}\t4", uuid(volume))));
    let (loader, replica) = (fleet.loader("data"), fleet.replica("replica"));
    let pieces = ["data", "replica"].map(|data| with_ending(&fleet.site.path(data), ".piece")).concat();
    assert!(pieces.len() > 10);
    pieces.iter().for_each(|piece| flip_a_bit(piece, 20));
    loader.client().withdraw(&path(7)).unwrap();
    wait_until("the replica follows", || replica.segments(&uuid(7)) == "1,2");
    run(segmentd().args(["verify", "--data"]).arg(fleet.site.data())).assert(0, "all whole");
}

#[test]
fn a_replica_sends_an_operator_to_the_loader() {
    let (fleet, held) = (Fleet::in_folder(), triton("full.20270102.001.idfa"));
    fleet.site.deliver(&held, format!("{ANN}\t1\nno\t1\nnor\t1"));
    let (loader, replica) = (fleet.loader("data"), fleet.replica("replica"));
    loader.run(&["export", &gaid(ANN)]).assert(0, "served");
    replica.run(&["export", &gaid(ANN)]).assert(1, "served").assert(1, "Ask the loader");
    let refused = replica.run(&["erase", &gaid(ANN)]);
    assert!(!refused.assert(1, "read-only replica").stderr.contains("safe to run again"));
    assert!(replica.get("/", &[]).1.contains(&format!("run on the loader: segmentd release {held}")));
}
