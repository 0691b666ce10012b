//! How long support's questions take, and what a replica for a few accounts saves.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use anyhow::{Result, ensure};
use segmentd::generate::{Deliveries, Feed, Shape, Workload};
use segmentd::grpc::proto::{ExportRequest, UneraseRequest};
use segmentd::model::Clock;
use serde_json::Value;

use crate::Options;
use crate::folder::Listing;
use crate::inputs::{self, KEPT_DAY};
use crate::machine::{Cores, free_address};
use crate::reference::Reference;
use crate::report::Figures;
use crate::samples::percentile;
use crate::server::{Site, erase};

const FEEDS: u64 = 1_000;
const FEED_LISTENERS: u64 = 10_000;
/// How many listeners each question is asked about.
const ASKED: u64 = 50;

pub async fn run(options: &Options, cores: &Cores) -> Result<(String, Value)> {
    let mut figures = Figures::default();
    many_listeners(options, cores, &mut figures).await?;
    many_feeds(options, cores, &mut figures).await?;
    figures.report()
}

async fn many_listeners(options: &Options, cores: &Cores, figures: &mut Figures) -> Result<()> {
    let (reference, site) = (Reference::new(options, options.listeners)?, Site::new(options, vec![])?);
    let (server, _) = site.load(&reference.full, Clock::default().today(), options.listeners, &cores.all).await?;
    server.process.until_idle().await?;
    let mut admin = server.admin().await?;
    let ids = |nth: u64| vec![reference.truth.workload.id(nth * (options.listeners / ASKED))];
    time(figures, "Export", async |nth| {
        let answer = admin.export(ExportRequest { ids: ids(nth) }).await?.into_inner();
        ensure!(answer.segments.first().is_some_and(|segment| !segment.delivery.is_empty()), "not whole: {answer:?}");
        Ok(())
    })
    .await?;
    time(figures, "Erase", async |nth| erase(admin.clone(), ids(nth)).await).await?;
    time(figures, "Unerase", async |nth| {
        let answer = admin.unerase(UneraseRequest { ids: ids(nth), reason: "a benchmark".into() }).await?;
        ensure!(answer.get_ref().unerased == 1, "not unerased: {answer:?}");
        Ok(())
    })
    .await?;
    server.stop().await
}

/// Every publisher's feed has the same listeners, and the account `all` sees them all.
async fn many_feeds(options: &Options, cores: &Cores, figures: &mut Figures) -> Result<()> {
    let workload = Workload::new(Shape { listeners: FEED_LISTENERS, segment_ids: 100, ..Shape::default() })?;
    let kept = inputs::kept(&options.cache, "support-feeds", |inbox| {
        (0..FEEDS).try_for_each(|publisher| {
            let feed = Feed::Triton { provider: "Acme".into(), publisher: publisher.to_string() };
            Deliveries::new(&workload, inbox, &feed, KEPT_DAY).full(1).map(drop)
        })
    })?;
    let published = tempfile::tempdir_in(&options.cache)?;
    let mut site = Site::new(options, vec![format!("--publish={}", published.path().display())])?;
    let page = free_address()?;
    site.http_listen = page.to_string();
    site.settings = "[accounts.all]\nfeeds = ['triton/*/*']".into();
    let (loader, _) = site.load(&kept, Clock::default().today(), FEEDS * FEED_LISTENERS, &cores.all).await?;
    loader.process.until_idle().await?;
    for (account, measure) in
        [("7", "The page's lookup in one of 1,000 feeds"), ("all", "The page's lookup in all 1,000")]
    {
        time(figures, measure, async |nth| {
            let form = format!("account={account}&ids={}", workload.id(nth));
            let head = "POST /listener HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\
                        content-type: application/x-www-form-urlencoded";
            let (mut connection, mut answer) = (TcpStream::connect(page)?, String::new());
            connection.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{form}", form.len()).as_bytes())?;
            connection.read_to_string(&mut answer)?;
            ensure!(answer.contains("triton/Acme/7"), "the page has no segments: {answer:.300}");
            Ok(())
        })
        .await?;
    }

    let few = Vec::from_iter((0..10).map(|publisher| publisher.to_string())).join(",");
    for (whose, arguments) in [("all accounts", vec![]), ("10 accounts", vec![format!("--accounts={few}")])] {
        let mut site = Site::new(options, arguments)?;
        site.follows = Some(published.path().to_owned());
        let replica = site.start(&cores.all).await?;
        replica.process.until_idle().await?;
        figures.add(&format!("A replica for {whose}: disk, MB"), Listing::of(&site.data())?.disk_bytes() / 1e6);
        figures.add(&format!("A replica for {whose}: resident, MB"), replica.process.resident_bytes()? / 1e6);
        replica.stop().await?;
    }
    loader.stop().await
}

/// `ask` is told how many came before.
async fn time(figures: &mut Figures, measure: &str, mut ask: impl AsyncFnMut(u64) -> Result<()>) -> Result<()> {
    let mut times_ms = vec![];
    for nth in 0..ASKED {
        let started = Instant::now();
        ask(nth).await?;
        times_ms.push(started.elapsed().as_secs_f64() * 1e3);
    }
    figures.add(&format!("{measure}, median ms"), percentile(&times_ms, 50));
    figures.add(&format!("{measure}, slowest ms"), percentile(&times_ms, 100));
    Ok(())
}
