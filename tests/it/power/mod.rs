//! Power cuts. Stories are recorded step by step, of a loader's disk, a replica's, and a shared folder that is
//! published to. Whatever a cut could leave must open whole, and show the state before or after the operation under way.

mod disk;

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use segmentd::bucket::Bucket;
use segmentd::ingest::{Config, Loader};
use segmentd::model::{Clock, Environment, Id, Key};
use segmentd::query::Directory;
use segmentd::replica::{Follower, Publisher};
use segmentd::store::{Act, AuditId, Extent, Store, Tuning, Write, verify};
use segmentd::system::Step;

use crate::asking::{SHOES, gaid, rows, shoes};
use crate::harness::{Site, copy_folder, files, uuid};
use crate::steps::{Watch, scratch, watch};
use disk::{Image, Recording, SyncSite, lay_out};

const EVENTS: &str = "events/site";
const NOON: i64 = 1_798_891_200;
/// What a store that has nothing shows.
const BLANK: &str = "|| ";

/// What a folder shows, or why it cannot be used. `None` is a server that refuses to answer, which is always safe.
type Shown = Result<Option<String>, String>;
/// Says whether a step fails, and how.
type Fault = Box<dyn FnMut(Step, &Path) -> Option<ErrorKind> + Send>;

struct Story {
    root: tempfile::TempDir,
    recording: Arc<Mutex<Recording>>,
    fault: Arc<Mutex<Option<Fault>>>,
    /// What may show while each operation is under way.
    allowed: Vec<Vec<String>>,
    show: fn(&Path) -> Shown,
    seen: HashMap<Image, Shown>,
    _watch: Watch,
}

#[test]
fn a_power_cut_loses_nothing_acknowledged_and_every_sync_is_needed_for_that() {
    let mut stories = [
        a_loaders_disk(),
        a_backlog(),
        many_feeds(),
        a_migration(),
        a_replicas_disk(),
        a_shared_folder(),
        writes(),
        published_writes(),
        replicated_writes(),
        an_unerase_and_its_audit(),
    ];
    for story in &mut stories {
        assert_eq!(story.first_harm(None), None);
    }
    let sites: BTreeSet<_> = stories.iter().flat_map(|story| story.recording.lock().unwrap().sync_sites()).collect();
    assert_eq!(Vec::from_iter(sites.iter().map(|(file, line)| format!("{file}:{line}"))), syncs_in_the_source());
    for site in sites {
        let harm = stories.iter_mut().find_map(|story| story.first_harm(Some(site)));
        println!("without the sync at {site:?}: {}", harm.as_deref().unwrap_or("no harm"));
        assert!(harm.is_some(), "nothing shows that the sync at {site:?} is needed");
    }
}

fn a_loaders_disk() -> Story {
    let (site, mut story) = (Site::new(), Story::new(show_store));
    let data = story.root.path().join("data");
    let start = || loader(&site, open(&data).unwrap());
    let mut server = start();
    let config = Config::default();

    site.deliver(&shoes("aaid", 1), rows(3, "a"));
    story.step("a|a|a ", || assert!(server.scan(&config).errors.is_empty()));
    story.step("|a|a ", || server.store().log().erase(&[key(0)], None).unwrap());
    story.step("|a|a layer", || server.store().set_layers(&[("campaigns/1".into(), Some(b"layer"))]).unwrap());
    site.deliver(&shoes("aaid", 2), rows(3, "b"));
    story.step("|a,b|a,b layer", || assert!(server.scan(&config).errors.is_empty()));
    story.step("|a,b|a,b layer", || server.store().log().snapshot().unwrap());
    story.step("|a,b|a,b layer", || drop(server.rebuild(&config, SHOES, false).unwrap()));

    // A process is killed just before a sync. The next one finds the change made, and acknowledges it.
    let kill_at_sync_of = |name: &'static str| -> Fault {
        let mut is_dead = false;
        Box::new(move |step, path| {
            is_dead |= matches!(step, Step::Sync(_)) && path.ends_with(name);
            is_dead.then_some(ErrorKind::Other)
        })
    };
    let faults = story.fault.clone();
    story.step("|a|a layer", || {
        *faults.lock().unwrap() = Some(kill_at_sync_of("data"));
        server.withdraw(&config, &shoes("aaid", 2)).unwrap_err();
    });
    story.not_acknowledged();
    drop(server);
    *faults.lock().unwrap() = None;
    server = start();
    story.step("|a|a layer", || drop(server.withdraw(&config, &shoes("aaid", 2)).unwrap()));
    story.step("||a layer", || {
        *faults.lock().unwrap() = Some(kill_at_sync_of("log"));
        server.store().log().erase(&[key(1)], None).unwrap_err();
    });
    story.not_acknowledged();
    drop(server);
    *faults.lock().unwrap() = None;
    server = start();
    story.step("||a layer", || server.store().log().erase(&[key(1)], None).unwrap());

    // A sync fails, and the same process is asked again.
    story.step("||a,b layer", || {
        *faults.lock().unwrap() = Some(kill_at_sync_of("data"));
        server.release(&config, &shoes("aaid", 2)).unwrap_err();
    });
    story.not_acknowledged();
    *faults.lock().unwrap() = None;
    story.step("||a,b layer", || drop(server.release(&config, &shoes("aaid", 2)).unwrap()));
    story.step("||a layer", || drop(server.withdraw(&config, &shoes("aaid", 2)).unwrap()));

    story.step("||a layer", || server.store().log().snapshot().unwrap());
    server.store().clock().set(NOON + 86_400);
    story.step("||a layer", || assert!(server.scan(&config).errors.is_empty()));
    story.step("|| layer", || drop(server.drop_feed(&config, SHOES).unwrap()));
    story
}

fn writes() -> Story {
    let mut story = Story::new(show_store);
    let store = open(&story.root.path().join("data")).unwrap();
    let log = store.log();
    story.step("a,b|a,b| ", || write(&store, &[0, 1], &["a", "b"], &[], 3600));
    story.step("a,b|a,b| ", || log.snapshot().unwrap());
    story.step("a,b|b,c|c ", || write(&store, &[1, 2], &["c"], &["a"], 3600));
    story.step("|b,c|c ", || log.erase(&[key(0)], None).unwrap());
    story.step("|b,c|c ", || log.snapshot().unwrap());
    story.step("|b,c,d|c ", || write(&store, &[1], &["d"], &[], 60));
    // What a cut leaves is opened at noon, so a membership shows there until a snapshot has dropped it.
    store.clock().pass(61);
    story.step("|b,c|c ", || log.snapshot().unwrap());
    story.step("|| ", || _ = log.drop_feed(EVENTS).unwrap());
    story.step("|| ", || log.snapshot().unwrap());
    story
}

fn an_unerase_and_its_audit() -> Story {
    let mut story = Story::new(show_audit);
    let store = open(&story.root.path().join("data")).unwrap();
    let log = store.log();
    story.step("1 erased, 1 entries", || log.erase(&[key(0)], Some(Act::default())).unwrap());
    story.step("1 erased, 1 entries", || log.snapshot().unwrap());
    story.step("1 erased, 2 entries", || drop(log.record(Act::default()).unwrap()));
    story.step("0 erased, 2 entries", || drop(log.unerase(&[key(0)], None).unwrap()));
    story.step("0 erased, 2 entries", || log.snapshot().unwrap());
    story
}

fn show_audit(root: &Path) -> Shown {
    let (store, mut entries) = (open(&root.join("data"))?, 0);
    store.log().audit().list(&AuditId::default(), |_, _| {
        entries += 1;
        true
    });
    let erased = store.log().state().opt_outs.count();
    Ok(Some(if entries == 0 && erased == 0 { BLANK.into() } else { format!("{erased} erased, {entries} entries") }))
}

fn published_writes() -> Story {
    let (site, mut story) = (Site::new(), Story::new(show_published));
    let (server, publisher) = publishing(&site, story.root.path());
    for (after, adds, removals) in [("a,b|a,b| ", ["a", "b"], "c"), ("b,c|b,c| ", ["b", "c"], "a")] {
        write(server.store(), &[0, 1], &adds, &[removals], 3600);
        story.step(after, || publisher.publish_log().unwrap());
        server.store().log().snapshot().unwrap();
        story.step(after, || publisher.publish_and_tidy().unwrap());
    }
    story
}

/// The replica jumps to a base, fetches its table, and takes a later write.
fn replicated_writes() -> Story {
    let (site, mut story) = (Site::new(), Story::new(show_events_replica));
    let (server, publisher) = publishing(&site, &site.path("out"));
    server.scan(&Config::default());
    write(server.store(), &[0, 1], &["a", "b"], &[], 3600);
    publisher.publish_log().unwrap();
    server.store().log().snapshot().unwrap();
    (0..2).for_each(|_| publisher.publish_and_tidy().unwrap());

    let replica = follower(open(&story.root.path().join("data")).unwrap(), &site.path("out"));
    let poll = || replica.poll_log().and_then(|()| replica.poll_feeds()).unwrap();
    story.step("a,b|a,b| ", poll);
    write(server.store(), &[1], &["c"], &["a"], 3600);
    publisher.publish_log().unwrap();
    story.step("a,b|b,c| ", poll);
    story.step("a,b|b,c| ", || replica.store().log().snapshot().unwrap());
    story
}

/// So many files are synced in one call.
fn a_backlog() -> Story {
    let (site, mut story) = (Site::new(), Story::new(show_store));
    let server = loader(&site, open(&story.root.path().join("data")).unwrap());
    (0..260).for_each(|part| site.deliver(&shoes("aaid", part), rows(3 + part, "a")));
    story.recording.lock().unwrap().skips_writes = true;
    story.step("a|a|a ", || assert!(server.scan(&Config::default()).errors.is_empty()));
    story
}

/// So many feeds are listed in pages, beside the manifest.
fn many_feeds() -> Story {
    let site = Site::new();
    (0..130).for_each(|feed| site.deliver(&shoes("aaid", 1).replace("shoes", &format!("hats{feed}")), rows(1, "a")));
    let prepare = |root: &Path| drop(loader(&site, open(&root.join("data")).unwrap()).scan(&Config::default()));
    let mut story = Story::after(prepare, show_store);
    let server = loader(&site, open(&story.root.path().join("data")).unwrap());
    site.deliver(&shoes("aaid", 1), rows(3, "a"));
    story.recording.lock().unwrap().skips_writes = true;
    story.step("a|a|a ", || assert!(server.scan(&Config::default()).errors.is_empty()));
    assert!(!files(&story.root.path().join("data/pages")).is_empty());
    story
}

fn a_migration() -> Story {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    let mut story = Story::after(|root| copy_folder(&sample, &root.join("data")), show_counts);
    let (data, whole) = (story.root.path().join("data"), story.allowed[0][0].clone());
    story.step(&whole, || drop(open(&data).unwrap()));
    story
}

fn a_replicas_disk() -> Story {
    let (site, mut story) = (Site::new(), Story::new(show_replica));
    // It was first started as a loader, with nothing to load. So it needs no base, and syncs no folder for one.
    let store = open(&story.root.path().join("data")).unwrap();
    Publisher::new(store.clone(), bucket(&site.path("out")), Duration::ZERO, None).join().unwrap();
    let (server, publisher) = publishing(&site, &site.path("out"));
    let publish = |change: &dyn Fn()| {
        change();
        publisher.publish().unwrap();
    };
    site.deliver(&shoes("aaid", 1), rows(3, "a"));
    publish(&|| drop(server.scan(&Config::default())));

    let replica = follower(store, &site.path("out"));
    let poll = || replica.poll_log().and_then(|()| replica.poll_feeds());
    story.step("a|a|a ", || poll().unwrap());
    publish(&|| server.store().log().erase(&[key(0)], None).unwrap());
    story.step("|a|a ", || poll().unwrap());
    publish(&|| server.store().log().erase(&[key(1)], None).unwrap());
    *story.fault.lock().unwrap() =
        Some(Box::new(|step, _| matches!(step, Step::Grow(_)).then_some(ErrorKind::StorageFull)));
    story.step("||a ", || poll().unwrap());
    story
}

fn a_shared_folder() -> Story {
    let (site, mut story) = (Site::new(), Story::new(show_published));
    let (server, publisher) = publishing(&site, story.root.path());
    site.deliver(&shoes("aaid", 1), rows(3, "a"));
    server.scan(&Config::default());
    story.step("a|a|a ", || publisher.publish().unwrap());
    server.store().log().erase(&[key(0)], None).unwrap();
    story.step("|a|a ", || publisher.publish_log().unwrap());
    server.store().log().snapshot().unwrap();
    story.step("|a|a ", || publisher.publish_and_tidy().unwrap());
    story
}

impl Story {
    fn new(show: fn(&Path) -> Shown) -> Story {
        Story { allowed: vec![vec![BLANK.into()]], ..Story::after(|_| {}, show) }
    }

    /// What `prepare` leaves in the folder counts as durable.
    fn after(prepare: impl FnOnce(&Path), show: fn(&Path) -> Shown) -> Story {
        let (root, copy) = (scratch(), scratch());
        prepare(root.path());
        copy_folder(root.path(), copy.path());
        let allowed = vec![Vec::from_iter(show(copy.path()).unwrap())];
        let (recording, fault) =
            (Arc::new(Mutex::new(Recording::new(root.path()))), Arc::<Mutex<Option<Fault>>>::default());
        let (recorder, faults) = (recording.clone(), fault.clone());
        let _watch = watch(root.path(), move |step, path| {
            if let Some(kind) = faults.lock().unwrap().as_mut().and_then(|fault| fault(step, path)) {
                return Err(io::Error::from(kind));
            }
            recorder.lock().unwrap().record(step, path);
            Ok(())
        });
        Story { root, recording, fault, allowed, show, seen: HashMap::new(), _watch }
    }

    /// Records an operation that leads to `after`, and that is acknowledged when it returns.
    fn step(&mut self, after: &str, operation: impl FnOnce()) {
        let before = self.allowed.last().unwrap().clone();
        self.begin([before, vec![after.to_owned()]].concat());
        operation();
        self.begin(vec![after.to_owned()]);
    }

    /// The last operation failed, so what came before it may still show.
    fn not_acknowledged(&mut self) {
        self.allowed.pop();
        self.allowed.push(self.allowed.last().unwrap().clone());
    }

    fn begin(&mut self, allowed: Vec<String>) {
        let mut recording = self.recording.lock().unwrap();
        recording.operation = self.allowed.len();
        recording.mark();
        self.allowed.push(allowed);
    }

    /// The first wrong thing that a cut could leave, if the sync at `left_out` did nothing.
    fn first_harm(&mut self, left_out: Option<SyncSite>) -> Option<String> {
        let recording = self.recording.lock().unwrap();
        if left_out.is_some_and(|site| !recording.sync_sites().contains(&site)) {
            return None;
        }
        let mut durable = recording.start();
        for moment in &recording.moments {
            for image in durable.images(moment) {
                let shown = self.seen.entry(image).or_insert_with_key(|image| {
                    let folder = scratch();
                    lay_out(image, folder.path());
                    (self.show)(folder.path())
                });
                match (shown, &self.allowed[moment.operation]) {
                    (Ok(None), _) => {}
                    (Ok(Some(shown)), allowed) if allowed.contains(shown) => {}
                    (shown, allowed) => return Some(format!("{shown:?} in place of {allowed:?}")),
                }
            }
            durable.take_step(moment, left_out);
        }
        None
    }
}

fn key(listener: usize) -> Key {
    Id::parse(gaid(&uuid(listener)).as_bytes()).unwrap().key
}

fn write(store: &Store, listeners: &[usize], adds: &[&str], removals: &[&str], ttl_s: u32) {
    let mut write = Write::to(EVENTS);
    for listener in listeners {
        write.push(Id::parse(gaid(&uuid(*listener)).as_bytes()).unwrap(), ttl_s, adds, removals).unwrap();
    }
    assert_eq!(store.log().write(&[write]).unwrap().outcomes, [Ok(())]);
}

fn open(data: &Path) -> Result<Arc<Store>, String> {
    let tuning = Tuning { reserve_bytes: 0, ..Tuning::default() };
    Store::open(data, Environment::Prod, Clock::fixed(NOON), tuning).map(Arc::new).map_err(|error| error.to_string())
}

fn bucket(folder: &Path) -> Bucket {
    Bucket::open(folder.to_str().unwrap()).unwrap()
}

fn loader(site: &Site, store: Arc<Store>) -> Loader {
    Loader::new(store, vec![bucket(&site.inbox())], Default::default())
}

fn publishing(site: &Site, to: &Path) -> (Loader, Publisher) {
    let store = open(&site.data()).unwrap();
    let publisher = Publisher::new(store.clone(), bucket(to), Duration::ZERO, None);
    publisher.join().unwrap();
    (loader(site, store), publisher)
}

fn follower(store: Arc<Store>, from: &Path) -> Follower {
    Follower::new(store, bucket(from), Duration::from_secs(1), None).unwrap()
}

/// Three listeners' segments, and then the layers' bodies.
fn answers(store: &Store) -> Shown {
    if let Some(fault) = verify(store.data()).map_err(|error| error.to_string())?.faults.pop() {
        return Err(fault.error);
    }
    let directory = Directory::new(store.view(), store.log().state(), &Default::default(), &Default::default());
    let segments = (0..3).map(|listener| {
        let (ids, mut found) = ([Id::parse(gaid(&uuid(listener)).as_bytes()).unwrap()], vec![]);
        for account in [SHOES, EVENTS].into_iter().filter_map(|name| directory.account(name)) {
            account.lookup(&ids, store.clock().now(), |feed, numbers| {
                found.extend(numbers.iter().map(|number| feed.catalog.ids.id(*number).to_owned()));
            });
        }
        found.sort();
        found.join(",")
    });
    let layers =
        directory.view.layers.values().map(|layer| String::from_utf8_lossy(layer.body.as_ref().unwrap()).into_owned());
    Ok(Some(format!("{} {}", Vec::from_iter(segments).join("|"), String::from_iter(layers))))
}

fn show_store(root: &Path) -> Shown {
    answers(&*open(&root.join("data"))?)
}

/// It is enough for a store that must not change: `answers` verifies every file.
fn show_counts(root: &Path) -> Shown {
    let store = open(&root.join("data"))?;
    answers(&store)?;
    Ok(Some(format!("{} feeds, {} opt-outs", store.view().feeds.size(), store.log().state().opt_outs.count())))
}

fn show_replica(root: &Path) -> Shown {
    let store = open(&root.join("data"))?;
    if !store.is_blank() && Extent::of(store.data()) == Extent::Whole {
        return Err("it passes for a loader's folder".into());
    }
    answers(&store).map(|shown| shown.filter(|_| store.log().confirmed_unix_s().is_some()))
}

/// One that has yet to fetch a table lists its feed as unavailable, and is not ready before it has its first manifest.
fn show_events_replica(root: &Path) -> Shown {
    let is_ready = open(&root.join("data"))?.view().manifest.scanned;
    if is_ready { show_replica(root) } else { Ok(None) }
}

fn show_published(root: &Path) -> Shown {
    let data = scratch();
    let replica = follower(open(data.path())?, root);
    match replica.poll_log().and_then(|()| replica.poll_feeds()).map_err(|error| error.to_string()) {
        Err(error) if !error.contains("nothing is published") && !error.contains("first scan") => Err(error),
        _ => answers(replica.store()),
    }
}

/// Each line of the product that syncs, as `FILE:LINE`. All must go through `system`, where tests can see them.
fn syncs_in_the_source() -> Vec<String> {
    let (root, mut found) = (Path::new(env!("CARGO_MANIFEST_DIR")), BTreeSet::new());
    for file in files(&root.join("src")).iter().filter(|file| !file.starts_with(root.join("src/system"))) {
        for (line, number) in fs::read_to_string(file).unwrap().lines().zip(1..) {
            let is_here = cfg!(target_os = "linux") || !line.contains("sync_all(");
            if is_here && ["system::sync", ".sync_all()", ".sync_data()"].iter().any(|call| line.contains(call)) {
                found.insert((file.strip_prefix(root).unwrap().display().to_string(), number));
            }
        }
    }
    found.into_iter().map(|(file, number): (String, u32)| format!("{file}:{number}")).collect()
}
