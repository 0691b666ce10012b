//! Works out a node's status, off the serving threads and one at a time.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::task::{JoinError, spawn_blocking};

use super::deliveries::{Dates, Deliveries};
use super::feeds::expiry;
use super::memo::Memo;
use super::segments::{Census, Largest};
use super::{
    AccountCampaigns, FeedStatus, Fleet, Freshness, MAX_LISTED, Omitted, Search, Status, Summary, campaigns, cap,
};
use crate::ingest::{LastScan, Loader};
use crate::node::{Node, Phase, Serving};

pub struct Monitor {
    node: Arc<Node>,
    dates: Memo<(), Dates>,
    census: Census,
    /// Scrapes have a queue of their own, so that they never wait for a scan of the tables.
    status_turn: Arc<Mutex<()>>,
    scrape_turn: Arc<Mutex<()>>,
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
        Arc::new(Monitor { node, dates: Memo::default(), census: Census::default(), status_turn, scrape_turn })
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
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
            let (serving, scan) = (monitor.node.serving().clone(), monitor.last_scan());
            let Survey { summary, mut feeds, .. } = monitor.survey(&serving, &scan);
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
        let (serving, scan, search) = (self.node.serving().clone(), self.last_scan(), Search::new(&text));
        let Survey { mut summary, mut feeds, deliveries, mut campaigns } = self.survey(&serving, &scan);
        feeds.retain(|feed| search.finds(&[&feed.name, feed.state.name()]));
        let (deliveries, omitted_deliveries) = deliveries.list(&search);
        let Largest { segments, omitted: omitted_segments, uncounted_feeds } =
            self.census.largest(&serving.directory.view, summary.today, &search);
        campaigns.retain(|counts| search.finds(&[&counts.account]));
        let mut paused = campaigns::paused(&serving.campaigns, summary.today, &search);
        let paused_campaigns = paused.by_ref().take(MAX_LISTED).collect();
        let omitted = Omitted {
            errors: cap(&mut summary.errors, MAX_LISTED),
            feeds: cap(&mut feeds, MAX_LISTED),
            deliveries: omitted_deliveries,
            segments: omitted_segments,
            campaigns: cap(&mut campaigns, MAX_LISTED),
            paused_campaigns: paused.count(),
        };
        Status {
            summary,
            search: text,
            feeds,
            deliveries,
            segments,
            uncounted_feeds,
            campaigns,
            paused_campaigns,
            omitted,
        }
    }

    /// A replica never scans.
    fn last_scan(&self) -> LastScan {
        self.node.loader().map(Loader::last_scan).unwrap_or_default()
    }

    fn survey<'a>(&self, serving: &'a Serving, scan: &'a LastScan) -> Survey<'a> {
        let (node, view) = (&self.node, &*serving.directory.view);
        let environment = view.manifest.environment;
        let (phase, today, fleet) = (*node.phase().borrow(), node.clock.today(), node.fleet());
        let dated = self.dates.of(view, (), |feed| Some(Dates::of(feed, environment)));
        let dated: Vec<_> = dated.into_iter().filter_map(|(feed, dates)| Some((feed, dates?))).collect();
        let existing = dated.iter().filter(|(feed, _)| feed.state.exists);
        let mut feeds: Vec<_> = existing.map(|(feed, dates)| FeedStatus::new(feed, &dates.delivered, today)).collect();
        feeds.sort_by_key(|feed| feed.state);
        let deliveries = Deliveries::new(&dated, &scan.unsettled);
        let campaigns = campaigns::by_account(&serving.campaigns, today);

        let mut errors: Vec<_> = node.settings_error().into_iter().collect();
        errors.extend(fleet.as_ref().and_then(|fleet| fleet.error.clone()));
        errors.extend(campaigns::errors(&serving.campaigns));
        errors.extend(scan.errors.iter().cloned());
        let count = |state| feeds.iter().filter(|feed| feed.state == state).count() as u64;
        let time = |unix_s| Timestamp::from_second(unix_s).unwrap_or_default();
        let summary = Summary {
            version: view.version(),
            release: env!("CARGO_PKG_VERSION").into(),
            environment,
            ready: phase == Phase::Ready,
            phase: format!("{phase:?}").to_lowercase(),
            now: time(node.clock.unix_s()),
            today,
            errors,
            scanning: scan.running,
            last_scan: scan.ended_unix_s.map(time),
            fleet: fleet.map(|fleet| Fleet {
                role: fleet.role.into(),
                location: fleet.location,
                published_version: fleet.published_version,
                lag_s: fleet.lag_s,
            }),
            listeners: feeds.iter().map(|feed| feed.listeners).sum(),
            bytes: feeds.iter().map(FeedStatus::bytes).sum(),
            opt_outs: view.opt_outs.count(),
            feed_counts: Freshness::ALL.into_iter().map(|state| (state, count(state))).collect(),
            delivery_counts: deliveries.counts(),
            campaign_count: campaigns.iter().map(|account| account.campaigns).sum(),
            paused_campaign_count: campaigns.iter().map(|account| account.paused).sum(),
            expiry: expiry(dated.iter().map(|(feed, _)| *feed), today),
        };
        Survey { summary, feeds, deliveries, campaigns }
    }
}
