//! Holds matches and paused campaigns to a model that knows only which files are in effect, so that no answer can depend
//! on a fold, a rebuild or a restart.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use segmentd::access::Exposure;
use segmentd::bucket::Bucket;
use segmentd::ingest::{Config, Loader, Refusal};
use segmentd::model::Second;
use segmentd::model::{Clock, Day, Environment, Id, IdType, Report};
use segmentd::node::{Node, Setup};
use segmentd::query::campaigns::{Book, Campaign, Candidate};
use segmentd::settings::Settings;
use segmentd::store::{Store, Tuning};

use crate::asking::SHOES;
use crate::harness::{Site, uuid};

const TTL_DAYS: u16 = 4;
const HISTORY_DAYS: u16 = 2;
const LISTENERS: usize = 5;
const TYPES: [&str; 2] = ["gaid", "cookie"];
/// Campaign N excludes the segment N. The last may be empty.
const SEGMENTS: [usize; 4] = [1, 2, 3, 4];

/// It also has listener 0, who never opts out, in the segment 0.
struct File {
    path: String,
    day: Day,
    id_type: &'static str,
    /// Listeners, each with one segment.
    rows: Vec<(usize, usize)>,
    is_in_effect: bool,
}

struct World {
    site: Site,
    clock: Clock,
    node: Option<Arc<Node>>,
    files: Vec<File>,
    erased: BTreeSet<usize>,
}

#[test]
fn campaigns_pause_and_match_by_the_data_in_effect_however_it_came_to_be() {
    let seeds = std::env::var("PROPTEST_CASES").map_or(24, |cases| cases.parse().unwrap());
    let mut seen = BTreeSet::new();
    for seed in 0..seeds {
        println!("seed {seed}");
        let (mut random, mut world) = (Rng::with_seed(seed), World::new());
        world.deliver(&mut random);
        let campaign = |segment| Campaign {
            id: format!("{segment}"),
            target: format!("NOT {SHOES}:{segment}"),
            match_anonymous: false,
        };
        Book::save(world.node().store(), SHOES, &SEGMENTS.map(campaign)).unwrap();
        for _ in 0..50 {
            world.undergo(&mut random);
            seen.extend(world.compare());
        }
    }
    assert_eq!(Vec::from_iter(seen), ["empty", "expired", "runs", "type expired"]);
}

fn id(id_type: &str, listener: usize) -> Id {
    Id::parse(format!("{id_type}:{}", uuid(listener)).as_bytes()).unwrap()
}

impl World {
    fn new() -> World {
        let (site, clock) = (Site::new().in_memory(), Clock::fixed(Day(20_820).start_unix_s()));
        let mut world = World { site, clock, node: None, files: vec![], erased: BTreeSet::new() };
        world.restart();
        world
    }

    fn undergo(&mut self, random: &mut Rng) {
        let (today, event) = (self.clock.today(), random.u8(..20));
        let recent = (0..self.files.len()).filter(|&at| self.files[at].day.plus(HISTORY_DAYS) >= today);
        let recent = random.choice(Vec::from_iter(recent));
        println!("event {event} on {today}");
        match (event, recent) {
            (0..6, _) => self.deliver(random),
            (6..11, _) => (0..random.u8(1..4)).for_each(|_| {
                self.clock.set(self.clock.unix_s() + 86_400);
                assert_eq!(self.node().scan().errors, [""; 0]);
            }),
            (11..15, Some(at)) => {
                let (path, was_in_effect) = (self.files[at].path.clone(), self.files[at].is_in_effect);
                self.change(|loader, config| match was_in_effect {
                    true => loader.withdraw(config, &path),
                    false => loader.release(config, &path),
                });
                self.files[at].is_in_effect = !was_in_effect;
            }
            (15..17, _) => self.change(|loader, config| loader.rebuild(config, SHOES, false)),
            (17, _) => {
                let listener = random.usize(1..LISTENERS);
                self.node().erase(&TYPES.map(|id_type| id(id_type, listener).key), None).unwrap();
                self.node().review_campaigns();
                self.erased.insert(listener);
            }
            (18, _) => {
                let retired = random.choice(&self.files).unwrap().id_type;
                let id_type = IdType::parse(retired.as_bytes()).unwrap();
                self.change(|loader, config| loader.drop_id_type(config, SHOES, &id_type));
                self.files.iter_mut().filter(|file| file.id_type == retired).for_each(|file| file.is_in_effect = false);
            }
            _ => self.restart(),
        }
    }

    fn deliver(&mut self, random: &mut Rng) {
        let (day, id_type) = (self.clock.today().minus(random.u16(..2)), random.choice(TYPES).unwrap());
        let rows = Vec::from_iter((0..3).map(|_| (random.usize(1..LISTENERS), random.choice(SEGMENTS).unwrap())));
        let path = format!(
            "liveramp/onboarding/shoes/lr_{id_type}_segments_{}_{:06}_1_part1.gz",
            day.compact(),
            self.files.len()
        );
        let lines = rows.iter().chain([&(0, 0)]).map(|(listener, segment)| format!("{}\t{segment}\n", uuid(*listener)));
        self.site.deliver(&path, String::from_iter(lines));
        self.files.push(File { path, day, id_type, rows, is_in_effect: true });
        assert_eq!(self.node().scan().errors, [""; 0]);
    }

    /// It returns how each campaign stands.
    fn compare(&self) -> [&'static str; 4] {
        let (today, serving) = (self.clock.today(), self.node().serving().clone());
        let in_effect = || self.files.iter().filter(|file| file.is_in_effect);
        let unexpired = || in_effect().filter(|file| file.day.plus(TTL_DAYS) >= today);
        let has_expired = |id_type| {
            in_effect().any(|file| file.id_type == id_type) && !unexpired().any(|file| file.id_type == id_type)
        };
        let is_member = |id_type, listener, segment| {
            !self.erased.contains(&listener)
                && unexpired().any(|file| file.id_type == id_type && file.rows.contains(&(listener, segment)))
        };
        let everyone = || TYPES.into_iter().flat_map(|id_type| (0..LISTENERS).map(move |listener| (id_type, listener)));
        let standings = SEGMENTS.map(|segment| match segment {
            _ if unexpired().count() == 0 => "expired",
            1..4 if !everyone().any(|(id_type, listener)| is_member(id_type, listener, segment)) => "empty",
            _ if TYPES.into_iter().any(has_expired) => "type expired",
            _ => "runs",
        });

        let roster = serving.campaigns.roster(SHOES).unwrap().unwrap();
        let paused = Vec::from_iter(roster.all().map(|campaign| campaign.why_paused(today).is_some()));
        assert_eq!(paused, standings.map(|standing| standing != "runs"), "{standings:?}");
        for (id_type, listener) in everyone() {
            let (ids, mut candidate, mut matched) = ([id(id_type, listener)], Candidate::default(), vec![]);
            serving.directory.account(SHOES).unwrap().lookup(
                &ids,
                Second::of_unix_s(today.start_unix_s()),
                |feed, numbers| {
                    roster.find_terms(feed.name(), numbers, &mut candidate);
                },
            );
            roster.matches(&ids, today, &mut candidate, |found| matched.push(found.campaign_id().to_owned()));
            let matches = |&at: &usize| {
                !matches!(standings[at], "expired" | "empty")
                    && !has_expired(id_type)
                    && !is_member(id_type, listener, SEGMENTS[at])
            };
            assert_eq!(
                matched,
                Vec::from_iter((0..SEGMENTS.len()).filter(matches).map(|at| SEGMENTS[at].to_string())),
                "{id_type} {listener}"
            );
        }
        standings
    }

    fn restart(&mut self) {
        self.node = None;
        let tuning = Tuning { live_share: 1.0, reserve_bytes: 0, ..Tuning::default() };
        let store = Store::open(&self.site.data(), Environment::Prod, self.clock.clone(), tuning).unwrap();
        let loader = Loader::new(
            store.into(),
            vec![Bucket::open(self.site.inbox().to_str().unwrap()).unwrap()],
            Default::default(),
        );
        let settings =
            format!("history_days = {HISTORY_DAYS}\n[feeds.'{SHOES}']\nttl_days = {TTL_DAYS}\nmay_be_empty = ['4']");
        let config = Config::new(Settings::parse(&settings).unwrap(), &Config::default()).unwrap();
        self.node =
            Some(Node::new(loader, Setup::new(config, Exposure::default()).unwrap(), None, Exposure::default()));
    }

    fn change(&self, work: impl FnOnce(&Loader, &Config) -> Result<Report, Refusal>) {
        self.node().change(work).unwrap();
    }

    fn node(&self) -> &Node {
        self.node.as_ref().unwrap()
    }
}
