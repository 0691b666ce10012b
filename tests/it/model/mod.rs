//! Drives the real store and a plain model with the same random events, and compares every answer after each.

mod campaigns;
mod plain;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use segmentd::bucket::Bucket;
use segmentd::ingest::{Config, Loader};
use segmentd::model::Second;
use segmentd::model::{Clock, Day, Environment, Id};
use segmentd::query::Directory;
use segmentd::settings::Settings;
use segmentd::store::{Store, Tuning, verify};

use crate::harness::{ACCOUNT, FEED, Site, triton, uuid, write_once_files};
use plain::{HISTORY_DAYS, Kind, Name, Row, State};

const FIRST_DAY: i32 = 20_820;
const TTL_DAYS: i32 = 5;
const LISTENERS: u8 = 8;
const FEEDS: [(&str, &str); 2] = [(ACCOUNT, FEED), ("liveramp/shoes", "liveramp/shoes")];

#[derive(Clone, Debug)]
enum Event {
    /// A file arrives, dated from today. One of the same name is corrected. Without a scan, a backlog grows.
    Arrive {
        name: Name,
        rows: Vec<Row>,
        scan: bool,
    },
    Leave(Index),
    Days(i32),
    /// An hour passes, so that live maps are snapshotted.
    Hour,
    /// No scan runs for this many days.
    Outage(i32),
    ClockWrongForADay(i32),
    TtlMistypedForADay(i32),
    Restart,
    Withdraw(Index),
    Release(Index),
    Erase(u8),
}

struct World {
    site: Site,
    tuning: Tuning,
    clock: Clock,
    loader: Option<Loader>,
    feeds: [plain::Feed; 2],
    today: i32,
    fold_day: i32,
    ttl_days: i32,
    hour: i64,
    /// Files that have left the inbox. They do not come back.
    gone: BTreeSet<Name>,
    deliveries: usize,
}

proptest! {
    // PROPTEST_CASES makes it longer.
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(48, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(20_270_102),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_store_and_the_model_always_agree(tuning in tuning(), replace_all in prop::bool::weighted(0.25), events in vec(event(), 1..60)) {
        let mut world = World::new(tuning, replace_all);
        events.into_iter().for_each(|event| world.undergo(event));
        world.scan();
        let verified = verify(&world.site.data()).unwrap();
        prop_assert!(verified.faults.is_empty());
        prop_assert_eq!(write_once_files(&world.site.data()).len() as u64, verified.files);
    }
}

fn tuning() -> impl Strategy<Value = Tuning> {
    let choices = (select(&[0, 1 << 20][..]), select(&[1500, 1 << 20][..]), select(&[0.0, 1.0, 100.0][..]));
    choices.prop_map(|(sort_bytes, live_bytes, live_share)| Tuning {
        sort_bytes,
        live_bytes,
        live_share,
        ..Tuning::default()
    })
}

fn event() -> impl Strategy<Value = Event> {
    let row = (0..LISTENERS, prop::bool::weighted(0.6), btree_set(1..=9u8, 0..4));
    let row = row.prop_map(|(listener, adds, segments)| Row { listener, adds, segments });
    let kind = select(&[Kind::Full, Kind::Incremental, Kind::Incremental, Kind::LiveRamp][..]);
    let day = prop_oneof![4 => Just(0), 3 => -3..=2, 1 => -9..0];
    let name = (day, kind, select(&[1, 9, 10][..])).prop_map(|(day, kind, volume)| Name { day, kind, volume });
    prop_oneof![
        20 => (name, vec(row, 1..7), prop::bool::weighted(0.7)).prop_map(|(name, rows, scan)| Event::Arrive { name, rows, scan }),
        2 => any::<Index>().prop_map(Event::Leave),
        8 => (1..4).prop_map(Event::Days),
        1 => Just(Event::Hour),
        1 => (2..12).prop_map(Event::Outage),
        1 => select(&[-400, -2, 3, 400][..]).prop_map(Event::ClockWrongForADay),
        1 => select(&[0, 2, 50][..]).prop_map(Event::TtlMistypedForADay),
        3 => Just(Event::Restart),
        3 => any::<Index>().prop_map(Event::Withdraw),
        2 => any::<Index>().prop_map(Event::Release),
        1 => (0..LISTENERS).prop_map(Event::Erase),
    ]
}

fn path(name: Name) -> String {
    let (day, volume) = (Day(name.day as u16).compact(), name.volume);
    match name.kind {
        Kind::Full => triton(&format!("full.{day}.{volume}.gaid")),
        Kind::Incremental => triton(&format!("inc.{day}.{volume}.gaid")),
        Kind::LiveRamp => format!("liveramp/onboarding/shoes/lr_aaid_segments_{day}_{volume:06}_1_part1.gz"),
    }
}

fn id(listener: u8) -> Id {
    Id::parse(format!("gaid:{}", uuid(listener.into())).as_bytes()).unwrap()
}

impl World {
    fn new(tuning: Tuning, replace_all: bool) -> World {
        let (site, clock) = (Site::with_taxonomy(), Clock::fixed(Day(FIRST_DAY as u16).start_unix_s()));
        let (today, fold_day, ttl_days) = (FIRST_DAY, FIRST_DAY, TTL_DAYS);
        let (loader, feeds, gone) = Default::default();
        let mut world =
            World { site, tuning, clock, loader, feeds, today, fold_day, ttl_days, hour: 0, gone, deliveries: 0 };
        world.feeds[0].replace_all = replace_all;
        world.restart();
        world.scan();
        world
    }

    fn undergo(&mut self, event: Event) {
        match event {
            Event::Arrive { name, rows, scan } => {
                // One volume a day keeps the model free of the rules on a day's volumes, which have tests of their own.
                let volume = if self.feeds[0].replace_all && name.kind == Kind::Full { 1 } else { name.volume };
                self.arrive(Name { day: self.today + name.day, volume, ..name }, rows);
                if scan {
                    self.scan();
                }
            }
            Event::Leave(index) => {
                if let Some(name) = self.pick(index, &[State::Applied]) {
                    self.site.remove(&path(name));
                    self.feed(name).inbox.remove(&name);
                    self.gone.insert(name);
                }
            }
            Event::Days(days) => (0..days).for_each(|_| self.pass(1)),
            Event::Hour => {
                self.hour = (self.hour + 1) % 24;
                self.scan();
            }
            Event::Outage(days) => self.pass(days),
            Event::ClockWrongForADay(error) => {
                self.pass(error);
                self.pass(1 - error);
            }
            Event::TtlMistypedForADay(ttl_days) => {
                self.ttl_days = ttl_days;
                self.pass(1);
                self.ttl_days = TTL_DAYS;
                self.scan();
            }
            Event::Restart => self.restart(),
            Event::Withdraw(index) => {
                if let Some(name) = self.pick(index, &[State::Applied]) {
                    let done = self.loader().withdraw(&self.config(), &path(name));
                    assert_eq!(done.is_ok(), self.feed(name).withdraw(name), "{done:?}");
                }
            }
            Event::Release(index) => {
                if let Some(name) = self.pick(index, &[State::Withdrawn, State::Held]) {
                    let today = self.today;
                    self.loader().release(&self.config(), &path(name)).unwrap();
                    self.feed(name).apply(name, today, true);
                }
            }
            // Until the next daily fold, an erased listener still counts among those whom a full file would drop.
            Event::Erase(_) if self.feeds[0].replace_all => {}
            Event::Erase(listener) => {
                self.loader().store().log().erase(&[id(listener).key], None).unwrap();
                self.feeds.iter_mut().for_each(|feed| _ = feed.erased.insert(listener));
            }
        }
        self.compare();
    }

    fn arrive(&mut self, name: Name, rows: Vec<Row>) {
        if self.gone.contains(&name) {
            return;
        }
        let line = |row: &Row| {
            let sign = [["", ""], ["-", "+"]][usize::from(name.kind == Kind::Incremental)][usize::from(row.adds)];
            format!(
                "{sign}{}\t{}\n",
                uuid(row.listener.into()),
                row.segments.iter().map(u8::to_string).collect::<Vec<_>>().join(",")
            )
        };
        // Empty lines make each content, and each size, differ from all before it.
        self.deliveries += 1;
        self.site.deliver_bytes(
            &path(name),
            rows.iter().map(line).collect::<String>() + &"\n".repeat(300 * self.deliveries),
        );
        self.feed(name).inbox.insert(name, (rows, State::Unread));
    }

    fn pass(&mut self, days: i32) {
        self.today += days;
        self.scan();
    }

    fn scan(&mut self) {
        self.clock.set(Day(self.today as u16).start_unix_s() + self.hour * 3600);
        let report = self.loader().scan(&self.config());
        assert_eq!(report.errors, [""; 0]);
        let is_new_day = std::mem::replace(&mut self.fold_day, self.today) != self.today;
        self.feeds.iter_mut().for_each(|feed| feed.scan(self.today, self.ttl_days, is_new_day));
        let states = self.feeds.iter().flat_map(|feed| &feed.inbox).map(|(name, file)| (path(*name), file.1));
        let refused = states.filter(|(_, state)| matches!(state, State::Held | State::Rejected));
        let reported = report.deliveries.iter().filter(|delivery| delivery.state.is_problem());
        assert_eq!(
            reported.map(|delivery| (delivery.path.clone(), format!("{:?}", delivery.state))).collect::<BTreeSet<_>>(),
            refused.map(|(path, state)| (path, format!("{state:?}"))).collect(),
        );
        self.compare();
    }

    fn restart(&mut self) {
        self.loader = None;
        let store = Store::open(&self.site.data(), Environment::Prod, self.clock.clone(), self.tuning).unwrap();
        let inbox = Bucket::open(self.site.inbox().to_str().unwrap()).unwrap();
        self.loader = Some(Loader::new(Arc::new(store), vec![inbox], Default::default()));
    }

    fn compare(&self) {
        let (store, today) = (self.loader().store(), self.clock.today());
        let directory = Directory::new(store.view(), store.log().state(), &self.config().settings, &Default::default());
        for ((account, name), model) in FEEDS.into_iter().zip(&self.feeds) {
            let mut answers = BTreeMap::new();
            for (account, listener) in
                directory.account(account).into_iter().flat_map(|account| (0..LISTENERS).map(move |n| (account, n)))
            {
                account.lookup(&[id(listener)], Second::of_unix_s(today.start_unix_s()), |feed, numbers| {
                    let segments: BTreeSet<u8> =
                        numbers.iter().map(|&number| feed.catalog.ids.id(number).parse().unwrap()).collect();
                    assert_eq!((feed.name(), segments.len()), (name, numbers.len()));
                    answers.insert(listener, segments);
                });
            }
            assert_eq!(answers, model.answers(self.today), "{name} on {today}");
            if let Some(feed) = directory.view.feeds.get(name).filter(|_| model.erased.is_empty()) {
                let counted = feed
                    .datasets
                    .iter()
                    .flat_map(|dataset| dataset.days().split_off(&feed.cutoff(today)).into_values());
                assert_eq!(counted.sum::<u64>(), answers.len() as u64, "the count of {name} on {today}");
            }
        }
    }

    /// Scans, and then chooses a file in one of these states that is not dated ahead.
    fn pick(&mut self, index: Index, states: &[State]) -> Option<Name> {
        self.scan();
        let files = self.feeds.iter().flat_map(|feed| &feed.inbox);
        let names: Vec<_> = files
            .filter(|(name, file)| states.contains(&file.1) && name.day <= self.today + 1)
            .map(|file| *file.0)
            .collect();
        (!names.is_empty()).then(|| *index.get(&names))
    }

    fn config(&self) -> Config {
        let (full, ttl_days) =
            (if self.feeds[0].replace_all { "replace-all" } else { "overwrite-listeners" }, self.ttl_days);
        let triton = format!("[feeds.'{FEED}']\nttl_days = {ttl_days}\nfull = '{full}'\nsettle = '0s'");
        let text = format!("history_days = {HISTORY_DAYS}\n{triton}\n[feeds.'liveramp/*']\nttl_days = {ttl_days}");
        Config::new(Settings::parse(&text).unwrap(), &Config::default()).unwrap()
    }

    fn loader(&self) -> &Loader {
        self.loader.as_ref().unwrap()
    }

    fn feed(&mut self, name: Name) -> &mut plain::Feed {
        &mut self.feeds[usize::from(name.kind == Kind::LiveRamp)]
    }
}
