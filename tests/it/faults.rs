//! Crashes, full disks, damaged files and SIGTERM, through the real binary.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Instant;

use rustix::process::{Resource, Signal};
use segmentd::model::{Clock, Environment, Key};
use segmentd::store::{Store, Tuning, feed_folder};
use tonic::Code;

use crate::asking::*;
use crate::harness::*;

const LISTENERS: usize = 40;
const ANY_PORT: &str = "127.0.0.1:0";
const CRASHED: i32 = 86;
const DISK_FULL: &str = "no storage space";

/// One kind of commit. Its states are the segments of listeners 0 and 1, and then those of all the others.
struct Commit<'a> {
    command: &'a [&'a str],
    before: [&'a str; 2],
    after: [&'a str; 2],
    /// The clock for the restart that follows a crash.
    restart_at: &'a str,
}

const SCAN: Commit =
    Commit { command: &["reload"], before: ["1,2", "1"], after: ["1,2", "1"], restart_at: "2027-01-02T14:00:00Z" };

fn with_table() -> Site {
    let site = Site::with_taxonomy().in_memory();
    site.deliver(&triton("full.20270101.001.gaid"), rows(LISTENERS, "1"));
    assert_eq!(site.load().code, 0);
    site
}

fn deliver_small(site: &Site, day: &str) -> String {
    let path = triton(&format!("inc.{day}.001.gaid"));
    site.deliver(&path, format!("+{}\t2\n+{}\t2", uuid(0), uuid(1)));
    path
}

fn with_live_map() -> (Site, String) {
    let site = with_table();
    let path = deliver_small(&site, "20270102");
    assert_eq!(site.load().code, 0);
    (site, path)
}

fn verify(site: &Site) -> Ran {
    run(segmentd().args(["verify", "--json", "--data"]).arg(site.data()))
}

/// Reads the data folder, and returns what puts it back.
fn backup(site: &Site) -> impl Fn() + use<> {
    let data = site.data();
    let kept = files(&data).into_iter().filter(|file| !file.ends_with("reserve"));
    let saved: Vec<_> = kept.map(|file| (fs::read(&file).unwrap(), file)).collect();
    move || {
        let _ = fs::remove_dir_all(&data);
        for (bytes, file) in &saved {
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, bytes)).unwrap();
        }
    }
}

/// A server that shows only what was stored: its first scan found the inbox empty. It has no leftovers.
fn restart(site: &Site) -> Server {
    fs::rename(site.inbox(), site.path("aside")).and_then(|()| fs::create_dir(site.inbox())).unwrap();
    let server = site.serve();
    let on_disk = write_once_files(&site.data());
    let verified = segmentd::store::verify(&site.data()).unwrap();
    assert!(verified.faults.is_empty() && verified.files as usize == on_disk.len(), "{verified:?} {on_disk:#?}");
    fs::rename(site.path("aside"), site.inbox()).unwrap();
    server
}

impl Commit<'_> {
    /// Crashes at each step, fails each once, and fails all from each on.
    fn survives(&self, mut site: Site) {
        let (restore, now, mut outcomes) = (backup(&site), site.now.clone(), BTreeSet::new());
        let mut is_last = false;
        for step in 0.. {
            let start = |site: &Site, fault: &str| {
                restore();
                let fail_points = format!("disk={step}*off->{fault}");
                Server::try_start(site.command("serve").env("FAILPOINTS", fail_points), site, ANY_PORT)
            };
            site.now.clone_from(&now);
            for fault in ["return(full)", "1*return(full)"] {
                match start(&site, fault) {
                    Ok(server) => self.fail(&server, fault.starts_with('1'), step),
                    Err(ended) => drop(ended.assert(1, DISK_FULL)),
                }
            }
            match start(&site, "return(crash)") {
                Ok(server) if server.run(self.command).code == 0 => is_last = true,
                Ok(mut server) => assert_eq!(server.wait_exit(), Some(CRASHED), "step {step}"),
                Err(ended) => assert_eq!(ended.code, CRASHED),
            }
            site.now = self.restart_at.into();
            let server = restart(&site);
            self.assert_shows(&server, is_last, step);
            server.run(self.command).assert(0, "");
            self.assert_shows(&server, true, step);
            let mut kinds: Vec<_> =
                files(&site.data()).iter().map(|file| file.extension().map(PathBuf::from)).collect();
            kinds.sort();
            outcomes.insert(kinds);
            if is_last {
                assert!(step > 5, "only {step} steps");
                break;
            }
        }
        assert_eq!(outcomes.len(), 1, "the work was not always finished: {outcomes:?}");
    }

    fn fail(&self, server: &Server, only_once: bool, step: usize) {
        let ran = server.run(self.command);
        if ran.code != 0 {
            ran.assert(1, DISK_FULL);
        }
        self.assert_shows(server, ran.code == 0, step);
        if only_once && ran.code != 0 {
            server.run(self.command).assert(0, "");
            self.assert_shows(server, true, step);
        }
    }

    #[track_caller]
    fn assert_shows(&self, server: &Server, must_be_done: bool, step: usize) {
        let is_first = self.before == ["", ""];
        if !is_first {
            server.wait_ready();
        }
        let shown = each(&server.client(), ACCOUNT, &gaids(LISTENERS)).unwrap_or_else(|error| {
            assert!(is_first, "step {step}: {error}");
            vec![String::new(); LISTENERS]
        });
        let is = |[two, others]: [&str; 2]| shown == [vec![two; 2], vec![others; LISTENERS - 2]].concat();
        assert!(is(self.after) || (is(self.before) && !must_be_done), "step {step}: {shown:?}");
    }
}

#[test]
fn a_first_load_survives_a_fault_at_each_step() {
    let site = Site::with_taxonomy().in_memory();
    site.deliver(&triton("full.20270101.001.gaid"), rows(LISTENERS, "1"));
    deliver_small(&site, "20270102");
    Commit { before: ["", ""], ..SCAN }.survives(site);
}

#[test]
fn a_small_load_survives_a_fault_at_each_step() {
    let site = with_table();
    deliver_small(&site, "20270102");
    Commit { before: ["1", "1"], restart_at: "2027-01-02T12:00:00Z", ..SCAN }.survives(site);
}

#[test]
fn a_snapshot_survives_a_fault_at_each_step() {
    let (mut site, _) = with_live_map();
    site.now = SCAN.restart_at.into();
    SCAN.survives(site);
}

#[test]
fn a_daily_fold_survives_a_fault_at_each_step() {
    let mut site = with_table();
    site.settings("history_days = 1");
    site.now = "2027-01-03T12:00:00Z".into();
    deliver_small(&site, "20270104");
    assert_eq!(site.load().code, 0);
    site.now = "2027-01-04T12:00:00Z".into();
    // What a crash leaves of the fold is done at the next start, on the same day.
    Commit { restart_at: "2027-01-04T12:00:00Z", ..SCAN }.survives(site);
}

#[test]
fn a_withdrawal_survives_a_fault_at_each_step() {
    let site = Site::with_taxonomy().in_memory();
    site.deliver(&triton("full.20270101.001.gaid"), rows(LISTENERS, "1"));
    let path = deliver_small(&site, "20270102");
    assert_eq!(site.load().code, 0);
    Commit { command: &["withdraw", &path], after: ["1", "1"], ..SCAN }.survives(site);
}

#[test]
fn a_rebuild_survives_a_fault_at_each_step() {
    let (site, path) = with_live_map();
    site.remove(&path);
    let command = &["rebuild", FEED, "--force"];
    Commit { command, after: ["1", "1"], restart_at: "2027-01-02T12:00:00Z", ..SCAN }.survives(site);
}

#[test]
fn an_erasure_survives_a_fault_at_each_step() {
    let ids = gaids(2);
    Commit { command: &["erase", &ids[0], &ids[1]], before: ["1", "1"], after: ["", "1"], ..SCAN }
        .survives(with_table());
}

/// The test below goes on past its count, by at most this many kills, until one has interrupted a load.
const MOST_FURTHER_KILLS: usize = 30;

/// SEGMENTD_TEST_KILLS sets how many. Delivery N adds the segment N to all listeners, or to a few.
#[test]
fn random_kills_lose_nothing_and_leave_nothing_half_applied() {
    let kills = std::env::var("SEGMENTD_TEST_KILLS").map_or(6, |count| count.parse().unwrap());
    let (mut site, ids, mut random) = (Site::new(), gaids(3000), fastrand::Rng::with_seed(9));
    let (mut span, mut erased, mut expected) = (None, BTreeSet::new(), vec![BTreeSet::new(); ids.len()]);
    let mut loads_cut = 0;
    for round in 0..=kills + MOST_FURTHER_KILLS {
        if round > kills && loads_cut > 0 {
            break;
        }
        let earlier_files = files(&site.data().join("feeds"));
        let has_new_file =
            |site: &Site| files(&site.data().join("feeds")).iter().any(|file| !earlier_files.contains(file));
        let (count, leaving) = (if round % 4 == 0 { ids.len() } else { 100 }, [2 * round, 2 * round + 1]);
        site.deliver(&shoes("aaid", round), rows(count, &round.to_string()));
        // Each move of the clock makes a snapshot due.
        site.now = format!("2027-01-02T{}:00:00Z", if round / 3 % 2 == 0 { 12 } else { 14 });
        let (victim, started) = (Server::start(&mut site.command("serve"), &site), Instant::now());
        let (loader, eraser) = (victim.client(), victim.client());
        let (is_loaded, is_erased) = std::thread::scope(|scope| {
            let load = scope.spawn(|| loader.reload().is_ok());
            let erasure = scope.spawn(|| eraser.erase(leaving.map(|at| ids[at].clone()).into()).is_ok());
            if let Some(span) = span {
                // Every other kill comes as soon as the load has written something.
                let pause = std::time::Duration::mul_f64(span, random.f64().powi(2));
                while if round % 2 == 0 {
                    started.elapsed() < pause
                } else {
                    !has_new_file(&site) && !load.is_finished()
                } {
                    std::thread::yield_now();
                }
                victim.signal(Signal::KILL);
            }
            (load.join().unwrap(), erasure.join().unwrap())
        });
        span.get_or_insert(started.elapsed());
        drop(victim);
        let had_begun = has_new_file(&site);

        let server = restart(&site);
        let shown = || each(&server.client(), SHOES, &ids).unwrap();
        let found = shown();
        if is_erased || server.client().explain(SHOES, &ids[2 * round..][..1]).unwrap().erased {
            erased.extend(leaving);
        }
        let picture = |expected: &[BTreeSet<String>]| -> Vec<String> {
            let kept =
                |at, segments: &BTreeSet<_>| Vec::from_iter(segments.iter().filter(|_| !erased.contains(&at)).cloned());
            expected.iter().enumerate().map(|(at, segments)| kept(at, segments).join(",")).collect()
        };
        let before = picture(&expected);
        expected[..count].iter_mut().for_each(|segments| segments.extend([round.to_string()]));
        let after = picture(&expected);
        assert!(found == after || (found == before && !is_loaded), "round {round}");
        loads_cut += usize::from(had_begun && found != after);
        assert!(server.reload().code == 0 && shown() == after, "round {round}");
    }
    println!("{loads_cut} kills came between a load's first write and its commit");
    assert!(loads_cut > 0, "no kill interrupted any work, so nothing was shown");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux can limit another process")]
fn a_write_that_the_kernel_refuses_fails_only_that_load() {
    let site = with_table();
    let server = site.serve();
    server.limit(Resource::Fsize, Some(100));
    let path = deliver_small(&site, "20270102");
    server.reload().assert(1, "").assert_state(&path, "WAITING", "File too large");
    assert_eq!(server.segments(&uuid(0)), "1");
    server.limit(Resource::Fsize, None);
    assert_eq!((server.reload().code, &*server.segments(&uuid(0))), (0, "1,2"));
}

#[test]
fn a_log_on_a_full_disk_stops_nothing() {
    let site = with_table();
    deliver_small(&site, "20270102");
    let full = File::options().write(true).open("/dev/full").unwrap();
    run(site.command("load").env("SEGMENTD_LOG", "info").stderr(full)).assert(0, "1 applied");
}

fn damage(file: &Path, truncate: bool) {
    let mut bytes = fs::read(file).unwrap();
    let middle = bytes.len() / 2;
    if truncate {
        bytes.truncate(middle);
    } else {
        bytes[middle] ^= 0x10;
    }
    fs::write(file, bytes).unwrap();
}

#[test]
fn a_damaged_file_of_any_kind_is_named_and_never_served() {
    let (site, _) = with_live_map();
    site.settings(BOTH_FEEDS);
    site.deliver(&shoes("aaid", 1), rows(1, "boots"));
    assert_eq!(site.serve().run(&["erase", &gaid(ANN)]).code, 0);
    let store = Store::open(&site.data(), Environment::Prod, Clock::default(), Tuning::default()).unwrap();
    store.log().snapshot().unwrap();
    store.log().erase(&[Key(7)], None).unwrap();
    store.set_layers(&[("notes".into(), Some(b"some other layer's bytes"))]).unwrap();
    drop(store);
    let (restore, mut unserved) = (backup(&site), BTreeSet::new());
    let is_in = |file: &Path, folder: &str| file.starts_with(site.data().join(feed_folder(folder)));
    let stored = files(&site.data())
        .into_iter()
        .filter(|file| !file.ends_with("lock") && !file.ends_with("reserve") && !is_in(file, SHOES));
    for (file, truncate) in stored.flat_map(|file| [(file.clone(), false), (file, true)]) {
        restore();
        damage(&file, truncate);
        let named = format!("{} is damaged", file.display());
        verify(&site).assert(1, &named);
        if file.ends_with("manifest") || file.ends_with("log") || file.starts_with(site.data().join("opt-outs")) {
            Server::try_start(&mut site.command("serve"), &site, ANY_PORT).err().expect("it served").assert(1, &named);
            continue;
        }
        let server = site.serve();
        let answer = server.client().lookup(ACCOUNT, &gaids(1)).unwrap();
        if answer.unavailable_feeds.is_empty() {
            assert_eq!(joined(&answer.feeds), "1,2,boots", "only history is damaged");
        } else {
            assert_eq!((&*joined(&answer.feeds), &answer.unavailable_feeds[..]), ("boots", &[FEED.to_owned()][..]));
            assert_eq!(batch(&server.client(), ACCOUNT, &[]).unwrap().unavailable_feeds, [FEED]);
            let segment = [format!("{FEED}:1")];
            assert_eq!(is_member(&server.client(), &gaids(1), &segment).unwrap().unavailable_segments, segment);
            server.reload().assert(1, &named);
            assert!(server.client().status().unwrap().contains(&named));
            unserved.insert(file.extension().unwrap().to_str().unwrap().to_owned());
        }
        if is_in(&file, FEED) {
            if file.extension().unwrap() == "state" {
                server.run(&["rebuild", FEED]).assert(1, "the feed's ledger is damaged");
                server.run(&["rebuild", FEED, "--force"]).assert(0, "3 applied");
            } else {
                server.run(&["rebuild", FEED]).assert(0, "3 applied");
            }
            assert_eq!((&*server.segments(&uuid(0)), verify(&site).code), ("liveramp/shoes:boots,1,2", 0));
        }
        assert!(!server.log().contains("panicked"));
    }
    assert_eq!(Vec::from_iter(unserved), ["ids", "run", "state", "table", "taxonomy"]);
}

#[test]
fn a_newer_format_and_a_lost_manifest_are_refused_by_name() {
    let site = with_table();
    let (manifest, stored) = (site.data().join("manifest"), files(&site.data().join("feeds")));
    let mut bytes = fs::read(&manifest).unwrap();
    bytes.truncate(bytes.len() - 16);
    bytes[8] = 99;
    bytes.extend(xxhash_rust::xxh3::xxh3_128(&bytes).to_le_bytes());
    fs::write(&manifest, bytes).unwrap();
    site.load().assert(1, "has store format 99");
    verify(&site).assert(1, "use a newer segmentd");
    fs::remove_file(manifest).unwrap();
    site.load().assert(1, "it is missing, though the folder has data");
    assert_eq!(files(&site.data().join("feeds")), stored);
}

#[test]
fn sigterm_turns_readiness_off_and_goes_on_answering_through_the_delay() {
    let site = with_table();
    let server = Server::start(site.command("serve").args(["--drain-delay", "1h"]), &site);
    server.wait_ready();
    server.signal(Signal::TERM);
    wait_until("it is not ready", || server.get("/health/ready", &[]).0 == 503 && !is_serving(&server.client()));
    assert_eq!((server.get("/health/live", &[]).0, &*server.segments(&uuid(0))), (200, "1"));
}

#[test]
fn sigterm_ends_open_streams_and_does_not_wait_past_the_deadline_for_a_stalled_client() {
    let site = with_table();
    let mut server = Server::start(site.command("serve").args(["--drain-deadline", "2s"]), &site);
    server.wait_ready();
    let (mut stream, _stalled) = (Stream::open(&server), Stream::open(&server));
    assert_eq!(joined(&stream.ask(ACCOUNT, &gaids(1)[0]).unwrap().feeds), "1");
    server.signal(Signal::TERM);
    let ending = stream.receive().unwrap_err();
    assert!(ending.code() == Code::Unavailable && ending.message().contains("shutting down"), "{ending}");
    assert_eq!(server.wait_exit(), Some(0));
}
