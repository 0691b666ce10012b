//! Writes reach every replica from the log, and none that was acknowledged is lost with a disk.

use std::fs;

use super::rig::*;
use crate::asking::{assert_fails, gaid, gaids};
use crate::harness::*;
use crate::s3_server::{Fault, Seen};
use crate::writes::{SITE, change, events_of};

fn write(loader: &Server, listener: &str, add: &[&str], remove: &[&str]) -> anyhow::Result<u64> {
    Ok(loader.client().write(SITE, vec![change(&gaid(listener), add, remove, 0)])?.version)
}

#[track_caller]
fn wait_events(server: &Server, listener: &str, expected: &str) {
    let client = server.client();
    wait_until(expected, || {
        client.lookup(SITE, &[gaid(listener)]).is_ok() && events_of(&client, &gaid(listener)) == expected
    });
}

fn is_table_download(seen: &Seen) -> bool {
    seen.is_download() && seen.key.ends_with(".table") && !seen.key.contains("opt-outs/")
}

/// Ann is in `a` and `b` in a published table, and the chunks that said so have gone.
fn with_snapshot(fleet: &mut Fleet) -> Server {
    write(&fleet.loader("data"), ANN, &["a", "b"], &[]).unwrap();
    fleet.site.now = "2027-01-03T06:00:00Z".into();
    let loader = Server::start(fleet.loader_command("data").args(["--publish-grace", "0s"]), &fleet.site);
    loader.wait_ready();
    (0..2).for_each(|_| assert_eq!(loader.client().reload().unwrap().errors, [""; 0]));
    loader
}

#[test]
fn while_the_bucket_is_away_writes_fail_unseen_and_lookups_and_erases_go_on() {
    let fleet = Fleet::in_s3();
    let (loader, replica) = (fleet.loader("data"), fleet.replica("replica"));
    let acknowledged = write(&loader, ANN, &["a"], &[]).unwrap();
    wait_until("the replica has that version", || version(&replica) >= acknowledged);
    assert_eq!(events_of(&replica.client(), &gaid(ANN)), "a");
    assert_fails(write(&replica, ANN, &["b"], &[]), "FAILED_PRECONDITION: this is a read-only replica");

    fleet.s3.fail(Fault::Outage);
    assert_fails(write(&loader, ANN, &["b"], &[]), "UNAVAILABLE: not yet published");
    assert_fails(write(&loader, ANN, &["c"], &[]), "UNAVAILABLE: nothing is written");
    assert_fails(loader.client().erase(vec![gaid(BOB)]), "UNAVAILABLE");
    assert_eq!((events_of(&loader.client(), &gaid(ANN)), loader.segments(BOB)), ("a".into(), String::new()));
    assert_eq!(version(&loader), acknowledged);

    fleet.s3.mend();
    [&loader, &replica].into_iter().for_each(|server| wait_events(server, ANN, "a,b"));
    assert_in_step(&loader, &[&replica], ["1,2", ""]);
}

#[test]
fn a_loader_on_a_new_disk_takes_writes_and_erases_before_it_has_any_table() {
    let mut fleet = Fleet::in_s3();
    let loader = with_snapshot(&mut fleet);
    let replica = fleet.replica("replica");
    assert_eq!(events_of(&replica.client(), &gaid(ANN)), "a,b");
    drop(loader);

    fleet.s3.fail_when(Fault::StallBody, usize::MAX, is_table_download);
    let loader = fleet.start_loader("new");
    wait_until("it takes a write", || write(&loader, ANN, &["c"], &["a"]).is_ok());
    erase(&loader, BOB);
    wait_events(&replica, ANN, "b,c");
    wait_erased(&replica, BOB);
    assert_eq!(loader.get("/health/ready", &[]).0, 503);

    drop(loader);
    fleet.s3.mend();
    assert_eq!(events_of(&fleet.loader("new").client(), &gaid(ANN)), "b,c");
}

#[test]
fn a_replica_without_a_feeds_table_lists_it_as_unavailable_and_keeps_up_with_the_log() {
    let mut fleet = Fleet::in_folder();
    let loader = with_snapshot(&mut fleet);
    let table = with_ending(&fleet.site.path("out/events"), "table").remove(0);
    let whole = fs::read(&table).unwrap();
    flip_a_bit(&table, 200);
    let replica = fleet.replica("replica");
    write(&loader, ANN, &["c"], &["a"]).unwrap();
    erase(&loader, BOB);
    wait_erased(&replica, BOB);
    let answer = replica.client().lookup(SITE, &[gaid(ANN)]).unwrap();
    assert_eq!((answer.feeds, answer.unavailable_feeds), (vec![], vec![SITE.to_owned()]));

    fs::write(&table, whole).unwrap();
    wait_events(&replica, ANN, "b,c");
}

#[test]
fn no_loader_goes_on_in_a_way_that_would_lose_writes() {
    let mut fleet = Fleet::in_folder();
    drop(fleet.loader("data"));
    fleet.back_up("data", "old");
    let alone = Server::start(fleet.command("data").arg("--inbox").arg(fleet.site.inbox()), &fleet.site);
    assert_fails(write(&alone, ANN, &["a"], &[]), "start the server with --publish");
    drop(alone);

    write(&fleet.loader("data"), BOB, &["a"], &[]).unwrap();
    drop(with_snapshot(&mut fleet));
    fs::remove_file(fleet.site.path("out/current")).unwrap();
    let restored = fleet.start_loader("old");
    wait_error(&restored, "does not follow this loader's log");
    drop(restored);
    assert_eq!(events_of(&fleet.loader("data").client(), &gaid(ANN)), "a,b");
}

#[test]
fn a_loader_keeps_its_writes_and_unerases_at_a_location_that_has_only_its_past() {
    for is_restored in [false, true] {
        let mut fleet = Fleet::in_folder();
        let loader = fleet.loader("data");
        write(&loader, ANN, &["a"], &[]).unwrap();
        erase(&loader, BOB);
        drop((fleet.replica("replica"), loader));

        // It publishes elsewhere for a while, or its location is later restored from a copy.
        let first = fleet.published.clone();
        fleet.back_up("out", "copy");
        if !is_restored {
            fleet.published = fleet.site.path("elsewhere").to_str().unwrap().into();
        }
        write(&fleet.loader("data"), ANN, &["b"], &["a"]).unwrap();
        fleet.loader("data").client().because("a mistake").unerase(vec![gaid(BOB)]).unwrap();
        fs::remove_dir_all(&first).unwrap();
        fleet.back_up("copy", "out");
        fleet.published = first;

        let (loader, replica) = (fleet.loader("data"), fleet.replica("replica"));
        write(&loader, BOB, &["c"], &[]).unwrap();
        drop(loader);
        let on_a_new_disk = fleet.loader("empty");
        for server in [&on_a_new_disk, &replica] {
            wait_events(server, BOB, "c");
            wait_events(server, ANN, "b");
        }
        on_a_new_disk.run(&["audit"]).assert(0, "a mistake");
    }
}

#[test]
fn a_loader_keeps_its_writes_when_its_location_is_restored_while_it_runs() {
    for has_restarted in [false, true] {
        let fleet = Fleet::in_folder();
        let mut loader = fleet.loader("data");
        write(&loader, ANN, &["a"], &[]).unwrap();
        fleet.back_up("out", "copy");
        if has_restarted {
            drop(loader);
            loader = fleet.loader("data");
        }
        write(&loader, ANN, &["b"], &["a"]).unwrap();
        fs::remove_dir_all(&fleet.published).unwrap();
        fleet.back_up("copy", "out");
        // This puts a chunk beyond the restored log's end, whether or not it is acknowledged.
        let _ = write(&loader, BOB, &["c"], &[]);
        drop(loader);

        write(&fleet.loader("data"), BOB, &["c"], &[]).unwrap();
        let replica = fleet.replica("replica");
        wait_events(&replica, BOB, "c");
        wait_events(&replica, ANN, "b");
    }
}

#[test]
fn a_loaders_late_chunk_at_a_restored_location_hides_no_erase_of_another_loader() {
    let fleet = Fleet::in_folder();
    let first = fleet.loader("first");
    fleet.back_up("out", "copy");
    let second = fleet.loader("second");
    (0..4).for_each(|number| erase(&second, &uuid(number)));
    fs::remove_dir_all(&fleet.published).unwrap();
    fleet.back_up("copy", "out");
    erase(&first, BOB);
    drop(first);
    assert!(second.client().erase(vec![gaid(ANN)]).is_err());
    drop(second);

    let second = fleet.start_loader("second");
    wait_error(&second, "give-up");
    // The chunks run from 1 up to the gap, and one lies beyond it.
    let gap = format!("{:012}", files(&fleet.site.path("out/chunks")).len());
    fleet.site.write("out/give-up", gap.as_bytes());
    second.wait_ready();
    wait_erased(&fleet.replica("replica"), BOB);
}

#[test]
fn a_loader_that_comes_back_to_a_location_takes_what_another_has_written_there() {
    let mut fleet = Fleet::in_folder();
    write(&fleet.loader("data"), ANN, &["a"], &[]).unwrap();
    let first = std::mem::replace(&mut fleet.published, fleet.site.path("elsewhere").to_str().unwrap().into());
    for segment in ["b", "c", "d", "e"] {
        write(&fleet.loader("data"), ANN, &[segment], &[]).unwrap();
    }
    fleet.published = first;
    write(&fleet.loader("other"), ANN, &["z"], &[]).unwrap();
    wait_events(&fleet.loader("data"), ANN, "a,z");
}

#[test]
fn writers_share_chunks_so_that_puts_stay_few() {
    let fleet = Fleet::in_s3();
    let loader = fleet.loader("data");
    fleet.s3.take_requests();
    let (client, started) = (loader.client(), std::time::Instant::now());
    let calls = gaids(300).into_iter().map(|id| {
        let mut writes = client.writes();
        let changes = vec![change(&id, &["a"], &[], 0)];
        async move { writes.write(segmentd::grpc::proto::WriteRequest { feed: SITE.into(), changes }).await }
    });
    client.block_on(futures_util::future::try_join_all(calls)).unwrap();
    let puts = fleet.s3.take_requests().iter().filter(|seen| seen.method == http::Method::PUT).count();
    assert!(puts as f64 <= 2.0 + 10.0 * started.elapsed().as_secs_f64(), "{puts} puts");
}
