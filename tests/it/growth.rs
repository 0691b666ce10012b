//! What a change writes, and what a backlog reads and keeps, does not grow with the store. These count bytes and files;
//! the benchmarks have the times.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use segmentd::bucket::Bucket;
use segmentd::ingest::{Config, Loader};
use segmentd::model::{Clock, Day, Environment, Key};
use segmentd::store::{Store, Tuning};
use segmentd::system::Step;

use crate::asking::rows;
use crate::harness::*;
use crate::steps::watch;

const TODAY: Day = Day(20_820);

fn days_ago(kind: &str, days: u16) -> String {
    triton(&format!("{kind}.{}.1.gaid", TODAY.minus(days).compact()))
}

fn loader(site: &Site) -> Loader {
    let tuning = Tuning { reserve_bytes: 0, ..Tuning::default() };
    let store = Store::open(&site.data(), Environment::Prod, Clock::fixed(TODAY.start_unix_s()), tuning).unwrap();
    Loader::new(store.into(), vec![Bucket::open(site.inbox().to_str().unwrap()).unwrap()], Default::default())
}

/// How many bytes `work` writes under a folder, and the most that the folder holds meanwhile if `with_peak`.
fn measure(folder: &Path, with_peak: bool, work: impl FnOnce()) -> (u64, u64) {
    let (counts, root) = (Arc::new([AtomicU64::new(0), AtomicU64::new(0)]), folder.to_owned());
    let counted = counts.clone();
    let _watch = watch(folder, move |step, _| {
        if let Step::Grow(bytes) = step {
            counted[0].fetch_add(bytes, Ordering::Relaxed);
            counted[1].fetch_max(if with_peak { bytes_in(&root) + bytes } else { 0 }, Ordering::Relaxed);
        }
        Ok(())
    });
    work();
    (counts[0].load(Ordering::Relaxed), counts[1].load(Ordering::Relaxed))
}

#[test]
fn a_first_load_writes_about_as_much_for_each_feed_however_many_there_are() {
    let bytes_for_each = |feeds: u64| {
        let site = Site::new().in_memory();
        for feed in 0..feeds {
            site.deliver(&format!("liveramp/onboarding/f{feed}/lr_aaid_segments_20270102_1_1_part1.gz"), rows(1, "a"));
        }
        let written =
            measure(&site.data(), false, || assert!(loader(&site).scan(&Config::default()).errors.is_empty())).0;
        assert_eq!(segmentd::store::verify(&site.data()).unwrap().files as usize, write_once_files(&site.data()).len());
        assert_eq!(loader(&site).store().view().feeds.size() as u64, feeds);
        written / feeds
    };
    let (few, many) = (bytes_for_each(200), bytes_for_each(1_000));
    assert!(many * 2 < few * 3, "{few} and then {many} bytes for each feed");
}

#[test]
fn one_more_row_in_a_feed_of_many_files_writes_and_publishes_little() {
    let site = Site::with_taxonomy().in_memory();
    let deliver = |number| {
        site.deliver(&triton(&format!("inc.20270102.{number}.gaid")), format!("+{}\t1,s{number}", uuid(number)))
    };
    (0..2_000).for_each(deliver);
    let server = Server::start(site.command("serve").arg("--publish").arg(site.path("out")), &site);
    server.wait_ready();
    assert_eq!(server.reload().code, 0);

    let before: BTreeSet<PathBuf> = files(&site.path("")).into_iter().collect();
    deliver(2_000);
    assert_eq!((server.reload().code, &*server.segments(&uuid(2_000))), (0, "1"));
    for folder in [site.data(), site.path("out")] {
        let new = files(&folder).into_iter().filter(|file| !before.contains(file));
        let (new_bytes, all_bytes) = (new.map(|file| file.metadata().unwrap().len()).sum::<u64>(), bytes_in(&folder));
        assert!(new_bytes < 80_000 && all_bytes > 1_000_000, "{new_bytes} of {all_bytes}");
    }
}

#[test]
fn a_single_erase_writes_as_little_beside_many_opt_outs_as_beside_ten() {
    let bytes_for_600 = |earlier: usize| {
        let (site, mut random) = (Site::new().in_memory(), fastrand::Rng::with_seed(1));
        let (loader, mut key) = (loader(&site), || Key(random.u128(..1 << Key::BITS)));
        let log = loader.store().log();
        log.erase(&Vec::from_iter((0..earlier).map(|_| key())), None).and_then(|()| log.snapshot()).unwrap();
        let erase_singly = || (0..600).for_each(|_| log.erase(&[key()], None).and_then(|()| log.tidy()).unwrap());
        measure(&site.data(), false, erase_singly).0
    };
    let (beside_ten, beside_many) = (bytes_for_600(10), bytes_for_600(200_000));
    assert!(beside_many < beside_ten * 11 / 10, "{beside_ten} and {beside_many}");
}

#[test]
fn a_backlog_and_its_rebuild_are_folded_as_they_load() {
    let (site, config) = (Site::with_taxonomy().in_memory(), Config::default());
    for days in 0..36 {
        site.deliver(
            &days_ago("full", days),
            rows(8_000, &format!("{}", days % 9 + 1)) + &format!("{}\t1", uuid(9_000 + days as usize)),
        );
    }
    let loader = loader(&site);
    let (_, first_peak) = measure(&site.data(), true, || {
        let report = loader.scan(&config);
        let added: u64 = report.deliveries.iter().map(|delivery| delivery.listeners_added).sum();
        assert!(!report.has_problem() && report.deliveries.len() == 37 && added == 8_036, "{report:?}");
    });
    let (_, rebuild_peak) =
        measure(&site.data(), true, || assert!(!loader.rebuild(&config, FEED, false).unwrap().has_problem()));
    let table_bytes = loader.store().view().feeds[FEED].datasets[0].table_bytes() as f64;
    let tables = [first_peak, rebuild_peak].map(|bytes| bytes as f64 / table_bytes);
    assert!(tables[0] < 12.5 && tables[1] < 13.5, "{tables:?}");

    drop(loader);
    let server = site.serve();
    assert_eq!([0, 9_000, 9_035].map(|listener| server.segments(&uuid(listener))), ["1"; 3]);
    server.run(&["withdraw", &days_ago("full", 30)]).assert(1, "final");
    server.run(&["withdraw", &days_ago("full", 7)]).assert(0, "1 withdrawn");
}

#[test]
fn a_held_file_of_a_backlog_is_let_in_by_a_release_and_a_rebuild() {
    let (site, held) = (Site::with_taxonomy().in_memory(), days_ago("inc", 30));
    (0..32).for_each(|days| site.deliver(&days_ago("full", days), rows(3_000, "1")));
    site.deliver(&held, format!("+{ANN}\t2\nbad\nworse"));
    let server = site.serve();
    server.run(&["release", &held, "--json"]).assert_state(&held, "REJECTED", "segmentd rebuild");
    server.run(&["rebuild", FEED, "--json"]).assert_state(&held, "APPLIED", "");
    assert_eq!(server.segments(ANN), "2");
}

#[test]
fn a_first_start_reads_only_the_files_that_can_matter() {
    let site = Site::with_taxonomy();
    (0..120).for_each(|days| site.deliver(&days_ago("full", days), format!("{}\t1", uuid(days.into()))));
    // These rows carry the listener of 70 days ago into today's answers.
    [20, 50].iter().for_each(|days| site.deliver(&days_ago("inc", *days), format!("+{}\t2", uuid(70))));
    let first = site.load();
    first.assert(0, "").assert_state(&days_ago("full", 85), "APPLIED", "");
    first.assert_state(&days_ago("full", 86), "EXPIRED", "it was not read");
    let server = site.serve();
    assert_eq!([35, 36, 70].map(|days| server.segments(&uuid(days))), ["1", "", "1,2"]);
    server.run(&["reload"]).assert(0, "Nothing new");
    server.run(&["rebuild", FEED]).assert(0, "89 applied, 34 expired");

    site.settings("[feeds.'triton/*/*']\nttl_days = 100");
    server.run(&["reload"]).assert(0, "34 applied");
    assert_eq!([100, 101].map(|days| server.segments(&uuid(days))), ["1", ""]);
}

#[test]
fn a_rebuild_forgets_the_segments_of_a_withdrawn_file() {
    let (site, wrong) = (Site::with_taxonomy(), days_ago("full", 1));
    site.deliver(&wrong, format!("{ANN}\tmistake"));
    site.deliver(&days_ago("full", 0), format!("{BOB}\t1"));
    let server = site.serve();
    assert_eq!((server.run(&["withdraw", &wrong]).code, server.run(&["rebuild", FEED]).code), (0, 0));
    assert_eq!(server.run(&["status", "--json"]).json()["feeds"][0]["segments"], 1);
    let has_it = |file: &PathBuf| {
        file.extension().unwrap() == "ids" && std::fs::read(file).unwrap().windows(7).any(|id| id == b"mistake")
    };
    assert!(!write_once_files(&site.data()).iter().any(has_it) && server.segments(BOB) == "1");
}

#[test]
fn a_backlog_is_not_folded_past_the_files_of_an_inbox_that_is_away() {
    let (site, late) = (Site::with_taxonomy().in_memory(), days_ago("inc", 25));
    (0..30).for_each(|days| site.deliver(&days_ago("full", days), rows(3_000, "1")));
    let load = || run(site.command("load").args(["--json", "--inbox"]).arg(site.path("second")));
    assert_eq!(load().code, 1);
    site.write(&format!("second/{late}"), format!("+{ANN}\t2"));
    load().assert_state(&late, "APPLIED", "");
}
