//! Works out a node's status, off the serving threads and one at a time.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::task::{JoinError, spawn_blocking};

use super::campaigns::{self, AccountCampaigns};
use super::concerns::Concerns;
use super::deliveries::Deliveries;
use super::feeds::{FeedStatus, Freshness, expiry};
use super::search::{MAX_LISTED, Search, cap};
use super::segments::{Largest, SegmentSizes};
use super::summary::{Fleet, Omitted, Status, Summary};
use super::traffic::{SAMPLE_INTERVAL, Samples};
use crate::ingest::{LastScan, Ledger, Loader};
use crate::node::{Node, Phase, Serving};

/// A survey samples about this many entries of all events feeds together, and at least a few of each.
const CENSUS_ENTRIES: usize = 200_000;
const LEAST_CENSUS_ENTRIES: usize = 1_000;

pub struct Monitor {
    node: Arc<Node>,
    segment_sizes: SegmentSizes,
    samples: Samples,
    /// Scrapes have a queue of their own, so that they never wait for a scan of the tables.
    status_turn: Arc<Mutex<()>>,
    scrape_turn: Arc<Mutex<()>>,
}

/// What a status is made from, all taken at one time.
struct Sources {
    serving: Arc<Serving>,
    /// One for each of the view's feeds.
    ledgers: Vec<Arc<Ledger>>,
    /// It is empty on a replica, which never scans.
    scan: LastScan,
}

/// All that is known without reading a table.
struct Survey<'a> {
    summary: Summary,
    /// The worst first.
    feeds: Vec<FeedStatus>,
    deliveries: Deliveries<'a>,
    campaigns: Vec<AccountCampaigns>,
}

impl Monitor {
    pub fn new(node: Arc<Node>) -> Arc<Monitor> {
        let (status_turn, scrape_turn) = Default::default();
        Arc::new(Monitor {
            samples: Samples::new(&node.metrics),
            node,
            segment_sizes: SegmentSizes::default(),
            status_turn,
            scrape_turn,
        })
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Notes the counters now and then, for the status's traffic.
    pub async fn keep_sampling(&self) -> ! {
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            self.samples.take(&self.node.metrics);
        }
    }

    /// What `show` makes of the status, with its lists narrowed to the rows that have every word of `search`.
    pub async fn status<T: Send + 'static>(
        self: &Arc<Self>,
        search: String,
        show: impl FnOnce(Status) -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        self.in_turn(&self.status_turn, |monitor| show(monitor.describe(search))).await
    }

    /// What `show` makes of the summary and the feeds, the worst first. It reads no table.
    pub async fn summary<T: Send + 'static>(
        self: &Arc<Self>,
        show: impl FnOnce(Summary, Vec<FeedStatus>) -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let work = |monitor: &Monitor| {
            let sources = monitor.sources();
            let Survey { summary, mut feeds, .. } = monitor.survey(&sources);
            cap(&mut feeds, MAX_LISTED);
            show(summary, feeds)
        };
        self.in_turn(&self.scrape_turn, work).await
    }

    /// The turn is held by the work, not by its caller, so callers who hang up cannot pile work up.
    async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        turn: &Arc<Mutex<()>>,
        work: impl FnOnce(&Monitor) -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let (turn, monitor) = (turn.clone().lock_owned().await, self.clone());
        spawn_blocking(move || {
            let _turn = turn;
            work(&monitor)
        })
        .await
    }

    fn describe(&self, text: String) -> Status {
        let (sources, search) = (self.sources(), Search::new(&text));
        let serving = &sources.serving;
        let Survey { mut summary, mut feeds, deliveries, mut campaigns } = self.survey(&sources);
        feeds.retain(|feed| search.finds(&[&feed.name, feed.state.name()]));
        let (deliveries, omitted_deliveries) = deliveries.list(&search);
        let Largest { segments, omitted: omitted_segments, uncounted_feeds } = self.segment_sizes.largest(
            &serving.directory,
            &serving.setup.config.settings,
            self.node.clock.now(),
            &search,
        );
        campaigns.retain(|counts| search.finds(&[&counts.account]));
        let mut paused = campaigns::paused(&serving.campaigns, summary.today, &search);
        let paused_campaigns = paused.by_ref().take(MAX_LISTED).collect();
        let mut running = campaigns::running(&serving.campaigns, summary.today, &search);
        let running_campaigns = running.by_ref().take(MAX_LISTED).collect();
        let omitted = Omitted {
            errors: cap(&mut summary.errors, MAX_LISTED),
            feeds: cap(&mut feeds, MAX_LISTED),
            deliveries: omitted_deliveries,
            segments: omitted_segments,
            campaigns: cap(&mut campaigns, MAX_LISTED),
            paused_campaigns: paused.count(),
            running_campaigns: running.count(),
        };
        let mut status = Status {
            summary,
            search: text,
            feeds,
            deliveries,
            segments,
            uncounted_feeds,
            campaigns,
            paused_campaigns,
            running_campaigns,
            traffic: self.samples.traffic(&self.node.metrics),
            omitted,
        };
        status.send_commands_to_loader();
        status
    }

    fn sources(&self) -> Sources {
        let serving = self.node.serving().clone();
        let ledgers = serving.directory.view.feeds.values().map(|feed| Ledger::of(feed)).collect();
        Sources { serving, ledgers, scan: self.node.loader().map(Loader::last_scan).unwrap_or_default() }
    }

    fn survey<'a>(&self, Sources { serving, ledgers, scan }: &'a Sources) -> Survey<'a> {
        let (node, view) = (&self.node, &*serving.directory.view);
        let environment = view.manifest.environment;
        let (phase, today, fleet) = (*node.phase().borrow(), node.clock.today(), node.fleet());
        let existing = view.feeds.values().zip(ledgers).filter(|(feed, _)| feed.state.exists);
        let config = &serving.setup.config;
        let mut feeds: Vec<_> = existing
            .map(|(feed, ledger)| FeedStatus::new(feed, ledger, &config.settings.feed(feed.name()), today))
            .collect();
        let (events, now) = (&serving.directory.log.events.feeds, node.clock.now());
        let sample = (CENSUS_ENTRIES / events.size().max(1)).max(LEAST_CENSUS_ENTRIES) as u64;
        let censuses = Vec::from_iter(events.values().map(|feed| feed.census(now, sample)));
        for (feed, census) in events.values().zip(&censuses) {
            feeds.push(FeedStatus::of_events(feed, census, &config.settings.feed(&feed.name), now));
        }
        feeds.sort_by_key(|feed| feed.state);
        let deliveries = Deliveries::new(ledgers, &scan.unsettled);
        let campaigns = campaigns::by_account(&serving.campaigns, today);

        let mut errors: Vec<_> = node.settings_error().into_iter().collect();
        errors.extend(fleet.iter().flat_map(|fleet| fleet.errors.clone()));
        errors.extend(campaigns::errors(&serving.campaigns));
        errors.extend(scan.errors.iter().cloned());
        let count = |state| feeds.iter().filter(|feed| feed.state == state).count() as u64;
        let time = |unix_s| Timestamp::from_second(unix_s).unwrap_or_default();
        let mut summary = Summary {
            version: serving.version,
            release: env!("CARGO_PKG_VERSION").into(),
            environment,
            ready: phase == Phase::Ready,
            phase: format!("{phase:?}").to_lowercase(),
            now: time(node.clock.unix_s()),
            today,
            concerns: vec![],
            concern_counts: Default::default(),
            errors,
            scanning: scan.running,
            last_scan: scan.ended_unix_s.map(time),
            fleet: fleet.map(|fleet| Fleet {
                role: fleet.role.into(),
                location: fleet.location,
                published_version: fleet.published_version,
                lag_s: fleet.lag_s,
                opt_outs_confirmed: fleet.confirmed_unix_s.map(time),
                max_lag_s: fleet.max_lag_s,
                loader_seen: fleet.loader_seen_unix_s.map(time),
            }),
            listeners: feeds.iter().map(|feed| feed.listeners).sum(),
            bytes: feeds.iter().map(FeedStatus::bytes).sum(),
            opt_outs: serving.directory.log.opt_outs.count(),
            tables: serving.directory.residence(),
            feed_counts: Freshness::ALL.into_iter().map(|state| (state, count(state))).collect(),
            delivery_counts: deliveries.counts(),
            campaign_count: campaigns.iter().map(|account| account.campaigns).sum(),
            paused_campaign_count: campaigns.iter().map(|account| account.paused).sum(),
            expiry: expiry(view.feeds.values().map(|feed| &**feed), &censuses, today),
        };

        let mut concerns = Concerns::default();
        concerns.add_server(&summary, config.rules.as_ref().and_then(|rules| rules.warning()));
        feeds.iter().for_each(|feed| concerns.add_feed(feed));
        let has_listeners = |name: &str| view.feeds.get(name).is_some_and(|feed| feed.served_through() >= Some(today));
        concerns.add_deliveries(&deliveries, &summary, has_listeners);
        concerns.add_campaigns(&serving.campaigns, today);
        (summary.concerns, summary.concern_counts) = concerns.finish();
        Survey { summary, feeds, deliveries, campaigns }
    }
}
