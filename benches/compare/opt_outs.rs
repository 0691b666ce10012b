//! How soon an opt-out reaches a replica with default settings: an idle one, and one that is fetching a large table.
//!
//! A fetch from a folder lasts only seconds. So the large feed is published once, and replica after replica starts from
//! a copy of a data folder that has only a small feed, whose listeners are the ones erased.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use segmentd::generate::{Deliveries, Feed, SegmentsEach, Shape, Workload};
use segmentd::grpc::proto::lookup_service_client::LookupServiceClient;
use segmentd::grpc::proto::{BatchLookupRequest, LookupRequest};
use segmentd::model::Clock;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::machine::Cores;
use crate::reference::Reference;
use crate::report;
use crate::samples::{percentile, rounded};
use crate::server::{Admin, Server, Site, erase};
use crate::{Options, folder, inputs};

const SMALL_LISTENERS: u64 = 100_000;
/// The small feed's listener who is never erased. It tells an opt-out from a feed that has gone missing.
const WITNESS: u64 = 0;
/// The wait between two erases is drawn evenly from below this.
const LONGEST_GAP_MS: u64 = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// An opt-out that has not arrived by then counts as taking this long.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const LONGEST_ROUND: Duration = Duration::from_secs(600);
const LONGEST_LOAD: Duration = Duration::from_secs(3_600);
/// No further replica starts after this many, or after this long.
const MOST_REPLICAS: usize = 50;
const REPLICAS_TIME: Duration = Duration::from_secs(1_800);

#[derive(clap::Args)]
pub struct Args {
    /// How many erases to time at least, for each state of the replica. There are at least --rounds fetches
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u16).range(1..=5_000))]
    erases: u16,
}

/// Returns the table, and the same as JSON with every delay.
pub async fn run(options: &Options, args: &Args, cores: &Cores) -> Result<(String, Value)> {
    let (large, wanted) = (Reference::new(options, options.listeners)?, usize::from(args.erases));
    // With its own seed it has none of the large feed's listeners. One account sees both feeds.
    let shape =
        Shape { listeners: SMALL_LISTENERS, seed: 2, segments_each: SegmentsEach::Fixed(2), ..Shape::default() };
    let (small, today) = (Workload::new(shape)?, Clock::default().today());
    let small_feed = Feed::Triton { provider: "Small".into(), publisher: Feed::triton().owner() };

    let published = tempfile::tempdir_in(&options.cache)?;
    let site = Site::new(options, vec![format!("--publish={}", published.path().display())])?;
    Deliveries::new(&small, &site.inbox(), &small_feed, today).full(1)?;
    let loader = site.start(&cores.all).await?;
    loader.scan(0).await?;
    let (admin, large_id) = (loader.admin().await?, large.truth.workload.id(0));
    let mut bench = Bench { admin, small, large_id, unerased: WITNESS + 1..SMALL_LISTENERS };

    let original = replica_site(options, published.path())?;
    let replica = original.start(&cores.all).await?;
    replica.process.until_idle().await?;
    let idle_ms = bench.round(&replica, wanted).await?.delays_ms;
    replica.stop().await?;

    eprintln!("Loading and publishing {} listeners", options.listeners);
    inputs::deliver(&large.full, &site.inbox(), today)?;
    timeout(LONGEST_LOAD, loader.scan(options.listeners)).await.context("the load took over an hour")??;
    loader.process.until_idle().await?;

    let (mut fetching_ms, mut fetch_seconds, first_started) = (Vec::new(), Vec::new(), Instant::now());
    while fetching_ms.len() < wanted || fetch_seconds.len() < usize::from(options.rounds) {
        if fetch_seconds.len() == MOST_REPLICAS || first_started.elapsed() > REPLICAS_TIME {
            eprintln!("Stopping short, with {} of {wanted} erases timed during a fetch", fetching_ms.len());
            break;
        }
        let site = replica_site(options, published.path())?;
        folder::copy(&original.data(), &site.data())?;
        // The disk must be done with the copy, and with removing the last replica's folder.
        rustix::fs::syncfs(File::open(site.data())?)?;
        let started = Instant::now();
        let replica = site.start(&cores.all).await?;
        let Round { delays_ms, fetched } = bench.round(&replica, usize::MAX).await?;
        let seconds = (fetched.context("the replica never served the large feed")? - started).as_secs_f64();
        large.check(&replica).await?;
        eprintln!("A fetch took {} s, and {} erases began during it", rounded(seconds), delays_ms.len());
        fetch_seconds.push(seconds);
        fetching_ms.extend(delays_ms);
    }
    ensure!(!fetching_ms.is_empty(), "no erase began while a replica was ready and fetching; raise --listeners");

    let (mut table, mut rows) = (report::table(&["", "Count", "p50", "p99", "Maximum"]), Vec::new());
    for (measure, figures) in [
        ("An opt-out to a fetching replica, ms", fetching_ms),
        ("An opt-out to an idle replica, ms", idle_ms),
        ("A fetch, s", fetch_seconds),
    ] {
        let (count, [p50, p99, most]) = (figures.len(), [50, 99, 100].map(|percent| percentile(&figures, percent)));
        table.add_row([measure.into(), count.to_string(), rounded(p50), rounded(p99), rounded(most)]);
        rows.push(
            json!({ "measure": measure, "count": count, "p50": p50, "p99": p99, "max": most, "samples": figures }),
        );
    }
    Ok((table.to_string(), json!({ "rows": rows })))
}

struct Bench {
    admin: Admin,
    small: Workload,
    /// A listener whom only the large feed has.
    large_id: String,
    unerased: Range<u64>,
}

/// What was seen of one replica.
struct Round {
    /// Of the erases that began while it lacked the large feed.
    delays_ms: Vec<f64>,
    /// When it first answered from the large feed.
    fetched: Option<Instant>,
}

/// What the side that erases and the side that polls tell each other.
#[derive(Default)]
struct Progress {
    /// The erases that the poller has yet to take up.
    begun: RefCell<Vec<Erase>>,
    /// Either side sets it. No erase begins afterwards.
    is_ending: Cell<bool>,
}

struct Erase {
    id: String,
    began: Instant,
}

impl Bench {
    /// Erases until the replica has the large feed, or `most_erases` have begun, and waits for those opt-outs.
    async fn round(&mut self, replica: &Server, most_erases: usize) -> Result<Round> {
        let progress = Progress::default();
        let ids = self.unerased.by_ref().take(most_erases).map(|listener| self.small.id(listener));
        let erasing = keep_erasing(&self.admin, ids, &progress);
        let polling = keep_polling(replica, [self.small.id(WITNESS), self.large_id.clone()], &progress);
        let both = timeout(LONGEST_ROUND, async { tokio::try_join!(erasing, polling) });
        let ((), round) = both.await.context("a replica's round took over ten minutes")??;
        ensure!(!self.unerased.is_empty(), "the small feed has no listener left to erase");
        Ok(round)
    }
}

fn replica_site(options: &Options, published: &Path) -> Result<Site> {
    let mut site = Site::new(options, Vec::new())?;
    site.follows = Some(published.to_owned());
    Ok(site)
}

/// No erase waits for an earlier one, or a slow spell would be sampled less than a quick one.
async fn keep_erasing(admin: &Admin, ids: impl Iterator<Item = String>, progress: &Progress) -> Result<()> {
    let mut calls = JoinSet::new();
    for id in ids {
        sleep(Duration::from_millis(fastrand::u64(..LONGEST_GAP_MS))).await;
        if progress.is_ending.get() {
            break;
        }
        progress.begun.borrow_mut().push(Erase { id: id.clone(), began: Instant::now() });
        calls.spawn(erase(admin.clone(), vec![id]));
    }
    progress.is_ending.set(true);
    calls.join_all().await.into_iter().collect()
}

/// One batch asks about all who are awaited, since a call for each would take the cores that the fetch needs. A Lookup
/// then confirms each opt-out. `markers` are the witness, and a listener of the large feed.
async fn keep_polling(replica: &Server, markers: [String; 2], progress: &Progress) -> Result<Round> {
    let (mut lookups, account) = (LookupServiceClient::new(replica.target.channel().await?), Feed::triton().owner());
    let (mut awaited, mut ended) = (Vec::<Erase>::new(), Vec::new());
    let (mut last_lacked, mut fetched) = (None, None);
    loop {
        awaited.extend(progress.begun.take());
        if awaited.is_empty() && progress.is_ending.get() {
            break;
        }
        let ids = markers.iter().chain(awaited.iter().map(|erase| &erase.id)).cloned().collect();
        let asked = Instant::now();
        let answers = lookups
            .batch_lookup(BatchLookupRequest { account: account.clone(), ids, ..Default::default() })
            .await?
            .into_inner();
        let served = Vec::from_iter(answers.listeners.iter().map(|listener| !listener.feeds.is_empty()));
        ensure!(served.len() == markers.len() + awaited.len(), "a batch had {} answers", served.len());
        let (has_small, has_large) = (served[0], served[1]);
        ensure!(has_small, "the replica does not serve the small feed");
        if has_large {
            fetched.get_or_insert_with(Instant::now);
            progress.is_ending.set(true);
        } else {
            last_lacked = Some(asked);
        }

        for (erase, &is_served) in std::mem::take(&mut awaited).into_iter().zip(&served[markers.len()..]) {
            if !is_served {
                let request =
                    LookupRequest { account: account.clone(), ids: vec![erase.id.clone()], ..Default::default() };
                let feeds = lookups.lookup(request).await?.into_inner().feeds;
                ensure!(feeds.is_empty(), "Lookup serves {}, after BatchLookup has stopped", erase.id);
            }
            let delay = erase.began.elapsed().min(LONGEST_DELAY);
            if is_served && delay < LONGEST_DELAY {
                awaited.push(erase);
            } else {
                ended.push((erase.began, delay));
            }
        }
        sleep(POLL_INTERVAL).await;
    }
    let counted = ended.into_iter().filter(|&(began, _)| last_lacked.is_some_and(|lacked| began <= lacked));
    Ok(Round { delays_ms: counted.map(|(_, delay)| delay.as_secs_f64() * 1e3).collect(), fetched })
}
