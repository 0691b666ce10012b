//! Measures costs that must not grow, or must grow only in step, with accounts, feeds, files, days and opt-outs. Each
//! is taken at several sizes, with the clock fixed and every core free to the server.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use segmentd::generate::{Deliveries, Feed, SegmentsEach, Shape, Workload};
use segmentd::grpc::proto::lookup_service_client::LookupServiceClient;
use segmentd::grpc::proto::{DeliveryState, LookupRequest, RebuildRequest, WithdrawRequest};
use serde_json::Value;

use crate::Options;
use crate::folder::Listing;
use crate::grpc_load;
use crate::inputs::{self, KEPT_DAY};
use crate::machine::{Cores, peak};
use crate::report::Figures;
use crate::samples::percentile;
use crate::server::{Server, Site, erase};
use crate::truth::Truth;

const SMALL_FEED_LISTENERS: u64 = 10;
const FURTHER_FILES: u64 = 9;
const BACKLOG_DAYS: u16 = 36;
const EXPIRED_LISTENERS: u64 = 10_000;
const IDS_AN_ERASE: u64 = 100_000;
/// A snapshot of the opt-outs is due after this many erases.
const ERASES_A_SNAPSHOT: u64 = 256;
/// How many calls a mean is taken over. It is enough for two snapshots.
const CALLS: u64 = 600;
/// Beside many accounts a call may take seconds, so there the mean is of as many calls as begin within this time.
const CALLING_TIME: Duration = Duration::from_secs(30);
const DISK_INTERVAL: Duration = Duration::from_millis(2);
const LONGEST_CASE: Duration = Duration::from_secs(3_600);

#[derive(clap::Args)]
pub struct Args {
    /// What to grow [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    /// Divides every size, to try the benchmark itself
    #[arg(long, hide = true, default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    shrink: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// An erase, a withdrawal and a restart, with a contract for each of many feeds
    Accounts,
    /// The first load of many small feeds
    Feeds,
    /// One more row, in a feed that has had many files
    Files,
    /// The disk that a first start and a rebuild take, on 36 days of full files
    Backlog,
    /// What is read and kept of full files that are mostly expired
    Expired,
    /// Single erases, beside many opt-outs
    Erases,
}

/// Returns the table, and every round's figures as JSON.
pub async fn run(options: &Options, args: &Args, cores: &Cores) -> Result<(String, Value)> {
    let cases = if args.cases.is_empty() { Case::value_variants() } else { &args.cases };
    let mut bench = Bench { options, cores, shrink: args.shrink, figures: Figures::default() };
    for _ in 0..options.rounds {
        for &case in cases {
            for size in case.sizes() {
                let measured = bench.measure(case, size.div_ceil(args.shrink));
                tokio::time::timeout(LONGEST_CASE, measured).await.context("a case took over an hour")??;
            }
        }
    }
    bench.figures.report()
}

impl Case {
    fn sizes(self) -> &'static [u64] {
        match self {
            Case::Accounts => &[500, 5_000],
            Case::Feeds => &[500, 2_000, 5_000],
            Case::Files => &[500, 5_000, 17_000],
            Case::Backlog => &[100_000, 1_000_000],
            Case::Expired => &[40, 400],
            Case::Erases => &[10, 1_000_000, 10_000_000],
        }
    }
}

struct Bench<'a> {
    options: &'a Options,
    cores: &'a Cores,
    shrink: u64,
    figures: Figures,
}

impl Bench<'_> {
    async fn measure(&mut self, case: Case, size: u64) -> Result<()> {
        match case {
            Case::Accounts => self.accounts(size).await,
            Case::Feeds => self.feeds(size).await,
            Case::Files => self.files(size).await,
            Case::Backlog => self.backlog(size).await,
            Case::Expired => self.expired(size.try_into()?).await,
            Case::Erases => self.erases(size).await,
        }
    }

    async fn accounts(&mut self, count: u64) -> Result<()> {
        let contract = |number: u64| {
            let provider = if number.is_multiple_of(2) { "Acme" } else { "*" };
            format!("[accounts.account{number}]\nfeeds = ['triton/{provider}/{number}']\n")
        };
        let settings = tempfile::NamedTempFile::new_in(&self.options.cache)?;
        fs::write(&settings, (0..count).map(contract).collect::<String>())?;
        let workload = small_workload(SMALL_FEED_LISTENERS)?;
        let site = self.site([format!("--config={}", settings.path().display())])?;
        let server = self.start_empty(&site).await?;
        site.deliver(&self.small_feeds(&workload, count)?, KEPT_DAY)?;
        let deliveries = server.reload_allowing(&[DeliveryState::Applied]).await?;
        ensure!(deliveries.len() as u64 == count, "{} feeds were loaded, and not {count}", deliveries.len());
        server.stop().await?;

        // A reload would also wait out the first scan, but would add the cost of a second.
        let server = site.start(&self.cores.all).await?;
        server.process.until_idle().await?;
        self.figures.add(&format!("{count} accounts: a restart, CPU s"), server.process.cpu_seconds()?);
        let mut lookups = LookupServiceClient::new(server.target.channel().await?);
        for number in (0..count).take(2) {
            let request =
                LookupRequest { account: format!("account{number}"), ids: vec![workload.id(0)], ..Default::default() };
            let feeds = lookups.lookup(request).await?.into_inner().feeds;
            ensure!(feeds.len() == 1, "account{number} sees {} feeds, and not one", feeds.len());
        }

        let mut admin = server.admin().await?;
        let erase_one = async |nth| erase(admin.clone(), vec![workload.id(SMALL_FEED_LISTENERS + nth)]).await;
        let cpu_ms = mean_cpu_ms(&server, CALLS.div_ceil(self.shrink), erase_one).await?;
        self.figures.add(&format!("{count} accounts: an erase, CPU ms"), cpu_ms);

        let withdraw_one = async |nth| {
            let path = deliveries[nth as usize].path.clone();
            let report = admin.withdraw(WithdrawRequest { path, ..Default::default() }).await?.into_inner().deliveries;
            ensure!(report.iter().any(|delivery| delivery.state() == DeliveryState::Withdrawn), "kept: {report:?}");
            Ok(())
        };
        // Each call withdraws another feed's file. Half keep theirs, so that no call meets a nearly empty server.
        let cpu_ms = mean_cpu_ms(&server, count.div_ceil(2).min(CALLS), withdraw_one).await?;
        self.figures.add(&format!("{count} accounts: a withdrawal, CPU ms"), cpu_ms);
        Ok(())
    }

    async fn feeds(&mut self, count: u64) -> Result<()> {
        let site = self.site([])?;
        let server = self.start_empty(&site).await?;
        site.deliver(&self.small_feeds(&small_workload(SMALL_FEED_LISTENERS)?, count)?, KEPT_DAY)?;
        let bytes_before = server.process.written_bytes()?;
        let scan = server.scan(count * SMALL_FEED_LISTENERS).await?;
        let bytes = server.process.written_bytes()? - bytes_before;
        self.figures.add(&format!("{count} feeds: the first load, CPU s"), scan.cpu_seconds);
        self.figures.add(&format!("{count} feeds: the first load, s"), scan.seconds);
        self.figures.add(&format!("{count} feeds: the first load, MB written"), bytes / 1e6);
        Ok(())
    }

    async fn files(&mut self, count: u64) -> Result<()> {
        let (workload, feed) = (small_workload(count + FURTHER_FILES)?, Feed::triton());
        let write = |deliveries: Deliveries, listener: u64| {
            deliveries.additions(listener as u32 + 1, iter::once((listener, workload.segments(listener))))
        };
        let kept = inputs::kept(&self.options.cache, &format!("one-row-files-{count}"), |inbox| {
            let dated = |age: u64| Deliveries::new(&workload, inbox, &feed, KEPT_DAY.minus(age as u16));
            dated(6).taxonomy()?;
            (0..count).try_for_each(|listener| write(dated(6 - listener * 7 / count), listener).map(drop))
        })?;
        let published = tempfile::tempdir_in(&self.options.cache)?;
        let site = self.site([format!("--publish={}", published.path().display())])?;
        let server = self.start_empty(&site).await?;
        site.deliver(&kept, KEPT_DAY)?;
        server.scan(count).await?;
        server.process.until_idle().await?;

        let (mut stored_kb, mut published_kb) = (Vec::new(), Vec::new());
        for listener in count..count + FURTHER_FILES {
            let (data_before, published_before) = (Listing::of(&site.data())?, Listing::of(published.path())?);
            write(Deliveries::new(&workload, &site.inbox(), &feed, KEPT_DAY), listener)?;
            server.scan(1).await?;
            server.process.until_idle().await?;
            stored_kb.push(Listing::of(&site.data())?.bytes_since(&data_before) / 1e3);
            published_kb.push(Listing::of(published.path())?.bytes_since(&published_before) / 1e3);
        }
        for (what, kb) in [("stored", stored_kb), ("published", published_kb)] {
            self.figures.add(&format!("{count} files: one more, median kB {what}"), percentile(&kb, 50));
            self.figures.add(&format!("{count} files: one more, most kB {what}"), percentile(&kb, 100));
        }
        Ok(())
    }

    async fn backlog(&mut self, listeners: u64) -> Result<()> {
        let (table_bytes, site) = (self.table_bytes(listeners).await?, self.site([])?);
        let truth = self.deliver_days(&site, listeners, BACKLOG_DAYS)?;
        let (server, seconds, peak_bytes) = watch_disk(&site, site.start(&self.cores.all)).await?;
        server.process.until_idle().await?;
        grpc_load::check(&server, &truth, [0, listeners - 1].into_iter()).await?;
        let name = format!("{BACKLOG_DAYS} days of {listeners} listeners");
        self.figures.add(&format!("{name}: a table, MB"), table_bytes / 1e6);
        self.figures.add(&format!("{name}: a first start, peak disk in tables"), peak_bytes / table_bytes);
        self.figures.add(&format!("{name}: a first start, s"), seconds);

        let request = RebuildRequest { feed: Feed::triton().to_string(), force: false, ..Default::default() };
        let rebuild = async { Ok(server.admin().await?.rebuild(request).await?) };
        let (_, seconds, peak_bytes) = watch_disk(&site, rebuild).await?;
        grpc_load::check(&server, &truth, [0, listeners - 1].into_iter()).await?;
        self.figures.add(&format!("{name}: a rebuild, peak disk in tables"), peak_bytes / table_bytes);
        self.figures.add(&format!("{name}: a rebuild, s"), seconds);
        Ok(())
    }

    async fn expired(&mut self, days: u16) -> Result<()> {
        // Only a reload reports on each file, so the files come once the empty server has started.
        let site = self.site([])?;
        let server = self.start_empty(&site).await?;
        let truth = self.deliver_days(&site, EXPIRED_LISTENERS, days)?;
        let deliveries = server.reload_allowing(&[DeliveryState::Applied, DeliveryState::Expired]).await?;
        ensure!(deliveries.len() == usize::from(days), "{} files were reported, and not {days}", deliveries.len());
        grpc_load::check(&server, &truth, 0..1).await?;
        server.process.until_idle().await?;
        let read = deliveries.iter().filter(|delivery| delivery.state() == DeliveryState::Applied).count();
        let tables = Listing::of(&site.data())?.disk_bytes() / self.table_bytes(EXPIRED_LISTENERS).await?;
        self.figures.add(&format!("{days} days of files: files read"), read as f64);
        self.figures.add(&format!("{days} days of files: disk in tables"), tables);
        Ok(())
    }

    async fn erases(&mut self, opt_outs: u64) -> Result<()> {
        let (site, workload) = (self.site([])?, small_workload(opt_outs + CALLS)?);
        let server = self.start_empty(&site).await?;
        let (admin, process) = (server.admin().await?, &server.process);
        for first in (0..opt_outs).step_by(IDS_AN_ERASE as usize) {
            let listeners = first..opt_outs.min(first + IDS_AN_ERASE);
            erase(admin.clone(), listeners.map(|listener| workload.id(listener)).collect()).await?;
        }
        process.until_idle().await?;

        let (cpu_before, bytes_before) = (process.cpu_seconds()?, process.written_bytes()?);
        for nth in 1..=CALLS {
            erase(admin.clone(), vec![workload.id(opt_outs + nth - 1)]).await?;
            // Snapshots are taken in the background. Erases that outran them would share fewer than slow ones do.
            if nth.is_multiple_of(ERASES_A_SNAPSHOT) || nth == CALLS {
                process.until_idle().await?;
            }
        }
        let (cpu_seconds, bytes) = (process.cpu_seconds()? - cpu_before, process.written_bytes()? - bytes_before);
        self.figures.add(&format!("{opt_outs} opt-outs: an erase, CPU ms"), cpu_seconds * 1e3 / CALLS as f64);
        self.figures.add(&format!("{opt_outs} opt-outs: an erase, kB written"), bytes / 1e3 / CALLS as f64);
        Ok(())
    }

    fn site(&self, arguments: impl IntoIterator<Item = String>) -> Result<Site> {
        Site::new(self.options, ["--now".into(), inputs::now()].into_iter().chain(arguments).collect())
    }

    /// It waits out the scan at start, which must not find the files that come next.
    async fn start_empty(&self, site: &Site) -> Result<Server> {
        let server = site.start(&self.cores.all).await?;
        server.scan(0).await?;
        Ok(server)
    }

    /// The unit of disk: the table that one day's file makes. One that is merged from many days may be larger.
    async fn table_bytes(&self, listeners: u64) -> Result<f64> {
        let site = self.site([])?;
        self.deliver_days(&site, listeners, 1)?;
        site.start(&self.cores.all).await?.stop().await?;
        Listing::of(&site.data())?.table_bytes()
    }

    /// Returns a kept folder with a taxonomy and a full file for each of the publishers from 0 to `count`.
    fn small_feeds(&self, workload: &Workload, count: u64) -> Result<PathBuf> {
        inputs::kept(&self.options.cache, &format!("small-feeds-{count}"), |inbox| {
            for publisher in 0..count {
                let feed = Feed::Triton { provider: "Acme".into(), publisher: publisher.to_string() };
                Deliveries::new(workload, inbox, &feed, KEPT_DAY).full(1)?;
            }
            Ok(())
        })
    }

    /// Delivers one taxonomy, and the same full file of the reference workload for each of the last `days`.
    fn deliver_days(&self, site: &Site, listeners: u64, days: u16) -> Result<Truth> {
        let truth = Truth::new(Workload::new(Shape { listeners, ..Shape::default() })?, vec![Feed::triton()]);
        let (workload, feed) = (&*truth.workload, &truth.feeds[0]);
        let kept = inputs::kept(&self.options.cache, &format!("one-day-{listeners}"), |inbox| {
            Deliveries::new(workload, inbox, feed, KEPT_DAY).listeners(1).map(drop)
        })?;
        Deliveries::new(workload, &site.inbox(), feed, KEPT_DAY.minus(days - 1)).taxonomy()?;
        for age in 0..days {
            inputs::deliver(&kept, &site.inbox(), KEPT_DAY.minus(age))?;
        }
        Ok(truth)
    }
}

/// Listeners whose rows and taxonomy are too small to hide what a feed or a file costs in itself.
fn small_workload(listeners: u64) -> Result<Workload> {
    Workload::new(Shape { listeners, segment_ids: 10, segments_each: SegmentsEach::Fixed(2), ..Shape::default() })
}

/// What a call costs the server, with the work that it leaves to the background. `call` is told how many came before.
async fn mean_cpu_ms(server: &Server, most_calls: u64, mut call: impl AsyncFnMut(u64) -> Result<()>) -> Result<f64> {
    let (started, cpu_before, mut calls) = (Instant::now(), server.process.cpu_seconds()?, 0);
    while calls < most_calls && started.elapsed() < CALLING_TIME {
        call(calls).await?;
        calls += 1;
    }
    server.process.until_idle().await?;
    Ok((server.process.cpu_seconds()? - cpu_before) * 1e3 / calls as f64)
}

/// Runs `work`, and also returns its seconds and the most bytes of disk that the data folder took meanwhile.
async fn watch_disk<T>(site: &Site, work: impl Future<Output = Result<T>>) -> Result<(T, f64, f64)> {
    let (data, started) = (site.data(), Instant::now());
    let (result, peak_bytes) = peak(DISK_INTERVAL, move || Ok(Listing::of(&data)?.disk_bytes()), work).await?;
    Ok((result, started.elapsed().as_secs_f64(), peak_bytes))
}
