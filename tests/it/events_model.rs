//! One store's events feeds against a plain map, through snapshots, restarts, erases, drops and a clock that jumps.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use segmentd::model::{Clock, Environment, Id};
use segmentd::query::Directory;
use segmentd::query::sizes::segment_sizes;
use segmentd::store::{Refused, Store, Tuning, Write, verify};
use segmentd::system::Step;

use crate::harness::bytes_in;
use crate::steps::{scratch, watch};

const FEED: &str = "events/site";
const NOON: i64 = 1_798_891_200;

fn open(data: &Path, clock: &Clock) -> Arc<Store> {
    Arc::new(Store::open(data, Environment::Prod, clock.clone(), Tuning::default()).unwrap())
}

fn id(listener: usize) -> Id {
    Id::parse(format!("cookie:listener-{listener}").as_bytes()).unwrap()
}

fn directory(store: &Store) -> Directory {
    Directory::new(store.view(), store.log().state(), &Default::default(), &Default::default())
}

fn segments(directory: &Directory, clock: &Clock, listener: usize) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    if let Some(account) = directory.account(FEED) {
        account.lookup(&[id(listener)], clock.now(), |feed, numbers| {
            found.extend(numbers.iter().map(|number| feed.catalog.ids.id(*number).to_owned()));
        });
    }
    found
}

fn write_each(store: &Store, listeners: std::ops::Range<usize>, ttl_s: u32, adds: &[&str], removals: &[&str]) {
    let mut write = Write::to(FEED);
    listeners.for_each(|listener| write.push(id(listener), ttl_s, adds, removals).unwrap());
    assert_eq!(store.log().write(&[write]).unwrap().outcomes, [Ok(())]);
}

#[test]
fn answers_and_counts_are_those_of_a_plain_map() {
    const LISTENERS: usize = 30;
    for seed in 0..8 {
        let (data, clock, mut random) = (scratch(), Clock::fixed(NOON), Rng::with_seed(seed));
        let (mut store, mut erased) = (open(data.path(), &clock), BTreeSet::new());
        let mut expiries = BTreeMap::<(usize, String), i64>::new();
        // A large old table stays apart from the later ones, so that removals have something to hide.
        if seed % 2 == 0 {
            write_each(&store, 0..70_000, 90 * 86_400, &["0", "1"], &[]);
            let old = (0..LISTENERS).flat_map(|listener| ["0", "1"].map(|segment| (listener, segment.to_owned())));
            expiries.extend(old.map(|membership| (membership, NOON + 90 * 86_400)));
            store.log().snapshot().unwrap();
        }
        for step in 0..60 {
            match random.u32(..43) {
                0..22 => {
                    let mut write = Write::to(FEED);
                    for _ in 0..random.usize(..8) {
                        let (listener, ttl_s) =
                            (random.usize(..LISTENERS), random.choice([1, 50, 9000, 900_000]).unwrap());
                        let [adds, removals] = [9, 3].map(|most| {
                            Vec::from_iter((0..random.usize(..most)).map(|_| random.u32(..3 + step / 3).to_string()))
                        });
                        let [added, removed] =
                            [&adds, &removals].map(|ids| Vec::from_iter(ids.iter().map(String::as_str)));
                        write.push(id(listener), ttl_s, &added, &removed).unwrap();
                        expiries
                            .extend(adds.into_iter().map(|add| ((listener, add), clock.unix_s() + i64::from(ttl_s))));
                        removals.into_iter().for_each(|removal| _ = expiries.remove(&(listener, removal)));
                    }
                    store.log().write(&[write]).unwrap();
                }
                22..29 => store.log().snapshot().unwrap(),
                29..33 => clock.pass(random.choice([1, 49, 5000, 5000, 90_000]).unwrap()),
                33..35 => {
                    drop(store);
                    store = open(data.path(), &clock);
                }
                35..37 => {
                    let listener = random.usize(..LISTENERS);
                    store.log().erase(&[id(listener).key], None).unwrap();
                    erased.insert(listener);
                }
                40..43 => {
                    let listener = erased.pop_first().unwrap_or(0);
                    store.log().unerase(&[id(listener).key], None).unwrap();
                }
                37 if seed % 2 == 1 => {
                    store.log().drop_feed(FEED).unwrap();
                    expiries.clear();
                }
                _ => {
                    // Only what has truly expired may go, so the steady time is brought up to date first.
                    clock.pass(3600);
                    store.log().snapshot().unwrap();
                    let true_unix_s = clock.unix_s();
                    clock.set(true_unix_s + 400 * 86_400);
                    store.log().snapshot().unwrap();
                    clock.set(true_unix_s);
                }
            }
            expiries.retain(|(listener, _), expiry| !erased.contains(listener) && clock.unix_s() < *expiry);
            let directory = directory(&store);
            for listener in 0..LISTENERS {
                let expected = expiries.keys().filter(|(own, _)| *own == listener).map(|(_, segment)| segment.clone());
                assert_eq!(segments(&directory, &clock, listener), expected.collect(), "seed {seed}, step {step}");
            }
            if let Some(feed) = directory.events.get(FEED).filter(|_| seed % 2 == 1) {
                let sizes =
                    segment_sizes(&feed.for_counting(clock.now()), &directory.log.opt_outs, clock.today(), true);
                for (number, segment) in feed.catalog.ids.iter() {
                    assert_eq!(
                        sizes.of(number).count as usize,
                        expiries.keys().filter(|(_, own)| own == segment).count()
                    );
                }
            }
        }
        assert!(verify(data.path()).unwrap().faults.is_empty());
    }
}

#[test]
fn what_has_expired_leaves_memory_and_the_disk_by_itself() {
    let (data, clock) = (scratch(), Clock::fixed(NOON));
    let store = open(data.path(), &clock);
    write_each(&store, 0..3000, 60, &["brief"], &[]);
    write_each(&store, 2900..3000, 7200, &["lasting"], &[]);
    store.log().snapshot().unwrap();
    let stored_bytes = || bytes_in(&data.path().join("events"));
    assert!(stored_bytes() > 40_000 && store.log().state().events.map_bytes() == 0);

    clock.pass(60);
    store.log().snapshot().unwrap();
    assert!((1000..4000).contains(&stored_bytes()));
    assert_eq!(segments(&directory(&store), &clock, 2900), ["lasting".to_owned()].into());
    clock.pass(7200);
    store.log().snapshot().unwrap();
    assert!(stored_bytes() < 200);
}

#[test]
fn a_disk_with_no_room_for_a_second_copy_still_takes_writes_and_a_drop_frees_it() {
    let (data, clock) = (scratch(), Clock::fixed(NOON));
    let store = open(data.path(), &clock);
    write_each(&store, 0..80_000, 90 * 86_400, &["old"], &[]);
    write_each(&store, 0..1, 60, &["brief"], &[]);
    store.log().snapshot().unwrap();
    let _full = watch(data.path(), |step, _| match step {
        Step::Grow(1_000_000..) => Err(std::io::ErrorKind::StorageFull.into()),
        _ => Ok(()),
    });
    clock.pass(86_400);
    write_each(&store, 0..1, 60, &["new"], &["old"]);
    store.log().snapshot().unwrap();
    assert_eq!(store.log().state().events.map_bytes(), 0);
    assert_eq!(segments(&directory(&store), &clock, 0), ["new".to_owned()].into());
    store.log().drop_feed(FEED).unwrap();
    store.log().tidy().unwrap();
    assert_eq!(bytes_in(&data.path().join("events")), 0);
}

#[test]
fn the_steady_time_makes_up_for_a_stop_however_often_snapshots_come() {
    let (data, clock) = (scratch(), Clock::fixed(NOON));
    let store = open(data.path(), &clock);
    clock.set(NOON - 10);
    write_each(&store, 0..1, 9000, &["a"], &[]);
    clock.set(NOON);
    for _ in 0..20 {
        clock.pass(10);
        write_each(&store, 0..1, 9000, &["a"], &[]);
        store.log().snapshot().unwrap();
    }
    assert_eq!(store.log().base().unwrap().events.steady_unix_s, NOON + 200);
}

#[test]
fn a_call_past_a_limit_changes_nothing_and_those_around_it_are_made() {
    let (data, clock) = (scratch(), Clock::fixed(NOON));
    let store = open(data.path(), &clock);
    let names = Vec::from_iter((0..10_002).map(|number| number.to_string()));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let call = |feed: &str, listener: usize, adds: &[&str], removals: &[&str]| {
        let mut write = Write::to(feed);
        write.push(id(listener + 100), 60, &["beside"], &[]).unwrap();
        write.push(id(0), 60, adds, removals).unwrap();
        write
    };
    write_each(&store, 0..1, 60, &names[..6000], &[]);
    store.log().snapshot().unwrap();
    let calls = [
        call(FEED, 1, &names[5000..10_000], &[]),
        call(FEED, 2, &names[10_000..10_001], &[]),
        call(FEED, 3, &names[10_001..], &["7"]),
    ];
    assert_eq!(store.log().write(&calls).unwrap().outcomes, [Ok(()), Err(Refused::TooManyMemberships), Ok(())]);
    let held = directory(&store);
    assert_eq!([0, 101, 102, 103].map(|listener| segments(&held, &clock, listener).len()), [10_000, 1, 0, 1]);
    assert_eq!(held.events[FEED].catalog.ids.number("10000"), None);

    // Memberships that have expired do not count.
    clock.pass(60);
    write_each(&store, 0..1, 60, &names[10_000..], &[]);

    let calls = Vec::from_iter((0..1001).map(|feed| call(&format!("events/{}", feed % 1000), 0, &[], &[])));
    let outcomes = store.log().write(&calls).unwrap().outcomes;
    assert_eq!(outcomes[998..], [Ok(()), Err(Refused::TooManyFeeds), Ok(())]);
}
