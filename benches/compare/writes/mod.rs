//! Real-time writes: beside Valkey holding the same memberships as hash fields that expire, and under a steady load.

mod changes;
mod steady;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use segmentd::generate::events::FEED;
use segmentd::grpc::proto::lookup_service_client::LookupServiceClient;
use segmentd::grpc::proto::{BatchLookupRequest, StatusRequest};
use segmentd::settings::parse_duration;
use serde_json::{Value, json};

use crate::machine::{Cores, pin};
use crate::report::{self, Figures, MIB, SEGMENTD};
use crate::samples::{Samples, rounded};
use crate::server::{Server, Site};
use crate::{Options, resp, valkey};
use changes::{Changes, SEGMENTS_EACH, Sending};

const VALKEY: &str = "Valkey";
const DAY_S: u32 = 86_400;
const BULK: &str = "100 changes to a call, changes a CPU second";
const BULK_WALL: &str = "The same, changes a wall-clock second";
const SINGLE: &str = "One change to a call, 50 connections, changes a CPU second";
const SINGLE_SHARED: &str = "The same, with segmentd's 50 writers on one connection";
const MEMORY: &str = "Resident bytes a listener, after a snapshot";
const RESTART: &str = "Restart to serving, s";
const RESTART_UNSAVED: &str = "The same after a kill, with 400,000 changes in no table";
/// Each row, whether more is better, and the least ratio that it should have.
const ROWS: [(&str, bool, Option<f64>); 7] = [
    (BULK, true, Some(3.0)),
    (BULK_WALL, true, None),
    (SINGLE, true, Some(1.0)),
    (SINGLE_SHARED, true, None),
    (MEMORY, false, Some(6.0)),
    (RESTART, false, Some(30.0)),
    (RESTART_UNSAVED, false, Some(30.0)),
];
const IN_BULK: Sending = Sending { connections: 1, depth: 10, changes: 100 };
const SINGLY: Sending = Sending { connections: 50, depth: 1, changes: 1 };

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    /// Leave Valkey out
    #[arg(long)]
    alone: bool,
    /// How long each steady load lasts
    #[arg(long, default_value = "10m", value_parser = parse_duration)]
    steady_for: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Case {
    /// Five memberships for each listener, 100 to a call; then memory and restarts
    Bulk,
    /// One change to a call, from 50 writers
    Single,
    /// 50,000 changes a second to one server, which also answers lookups
    Steady,
    /// The same to a loader that publishes to S3 on loopback, with lookups on a replica
    Fleet,
}

/// Returns the tables, and every figure as JSON.
pub async fn run(options: &Options, args: &Args, cores: &Cores) -> Result<(String, Value)> {
    let (mut samples, mut figures) = (Samples::default(), Figures::default());
    let _pinned = pin(&cores.client)?;
    for case in if args.cases.is_empty() { Case::value_variants() } else { &args.cases } {
        match case {
            Case::Bulk => bulk(options, args, cores, &mut samples, &mut figures).await?,
            Case::Single => single(options, args, cores, &mut samples).await?,
            Case::Steady => steady::run(options, false, args.steady_for, cores, &mut figures).await?,
            Case::Fleet => steady::run(options, true, args.steady_for, cores, &mut figures).await?,
        }
    }
    let mut table = report::table(&["", SEGMENTD, VALKEY, "Ratio", "Target"]);
    for (measure, is_more_better, target) in ROWS {
        let Some(ours) = samples.median(measure, SEGMENTD) else { continue };
        let theirs = samples.median(measure, VALKEY);
        let ratio = theirs.map(|theirs| if is_more_better { ours / theirs } else { theirs / ours });
        let target =
            target.zip(ratio).map(|(least, ratio)| format!("{least}x{}", if ratio < least { ", MISSED" } else { "" }));
        let cells = [theirs.map(rounded), ratio.map(|ratio| format!("{}x", rounded(ratio))), target];
        table.add_row([measure.into(), rounded(ours)].into_iter().chain(cells.map(Option::unwrap_or_default)));
    }
    let (own_table, own) = figures.report()?;
    Ok((format!("{table}\n\n{own_table}"), json!({ "beside_valkey": samples, "alone": own })))
}

async fn bulk(
    options: &Options,
    args: &Args,
    cores: &Cores,
    samples: &mut Samples,
    figures: &mut Figures,
) -> Result<()> {
    let (listeners, changes) = (options.listeners, Changes::new(options.listeners, DAY_S..30 * DAY_S)?);
    let (all, site) = (0..SEGMENTS_EACH * listeners, Site::new(options, vec![])?);
    let mut server = site.start(&cores.server).await?;
    // Every snapshot is charged for, the last one too, but the wait until that is due is not in the wall clock's figure.
    let (started, cpu_before) = (Instant::now(), server.process.cpu_seconds()?);
    let (count, peak_bytes) =
        server.process.peak_anonymous(changes.to_segmentd(&server, IN_BULK, all.clone(), None)).await?;
    samples.add(BULK_WALL, SEGMENTD, count as f64 / started.elapsed().as_secs_f64());
    until_snapshot(&server).await?;
    samples.add(BULK, SEGMENTD, count as f64 / (server.process.cpu_seconds()? - cpu_before));
    samples.add(MEMORY, SEGMENTD, server.process.resident_bytes()? / listeners as f64);
    figures.add("Peak anonymous MiB while they are written", peak_bytes / MIB);
    for measure in [RESTART, RESTART_UNSAVED] {
        if measure == RESTART_UNSAVED {
            changes.to_segmentd(&server, IN_BULK, 0..400_000, None).await?;
        }
        for _ in 0..options.rounds {
            drop(server);
            let started = Instant::now();
            server = site.start(&cores.all).await?;
            samples.add(measure, SEGMENTD, started.elapsed().as_secs_f64());
            check(&server, &changes).await?;
        }
    }
    drop((server, site));
    if args.alone {
        return Ok(());
    }

    // Valkey is not made to rewrite its log, and restarts from a snapshot alone, which is its quickest way.
    let folder = tempfile::tempdir_in(&options.cache)?;
    let settings = ["--appendonly", "yes", "--appendfsync", "everysec", "--auto-aof-rewrite-percentage", "0"];
    let (process, address) = valkey::start(folder.path(), &settings, &cores.server).await?;
    let rate = process.rate(changes.to_valkey(address, IN_BULK, all, None)).await?;
    samples.add(BULK, VALKEY, rate.ids_a_cpu_second);
    samples.add(BULK_WALL, VALKEY, rate.ids_a_second);
    let loaded_bytes = process.resident_bytes()?;
    resp::ask(address, "SAVE").await?;
    drop(process);
    let started = Instant::now();
    let (process, address) = valkey::start(folder.path(), &["--appendonly", "no"], &cores.all).await?;
    let seconds = started.elapsed().as_secs_f64();
    valkey::has_keys(address, listeners).await?;
    [RESTART, RESTART_UNSAVED].iter().for_each(|measure| samples.add(measure, VALKEY, seconds));
    samples.add(MEMORY, VALKEY, loaded_bytes.min(process.resident_bytes()?) / listeners as f64);
    Ok(())
}

async fn single(options: &Options, args: &Args, cores: &Cores, samples: &mut Samples) -> Result<()> {
    let changes = Changes::new(options.listeners, DAY_S..30 * DAY_S)?;
    let until = || Some(Instant::now() + options.round_time());
    for _ in 0..options.rounds {
        for (measure, sending) in [(SINGLE, SINGLY), (SINGLE_SHARED, Sending { connections: 1, depth: 50, ..SINGLY })] {
            let site = Site::new(options, vec![])?;
            let server = site.start(&cores.server).await?;
            let rate = server.process.rate(changes.to_segmentd(&server, sending, 0..u64::MAX, until())).await?;
            samples.add(measure, SEGMENTD, rate.ids_a_cpu_second);
        }
        if !args.alone {
            let folder = tempfile::tempdir_in(&options.cache)?;
            let settings = ["--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0"];
            let (process, address) = valkey::start(folder.path(), &settings, &cores.server).await?;
            let rate = process.rate(changes.to_valkey(address, SINGLY, 0..u64::MAX, until())).await?;
            [SINGLE, SINGLE_SHARED].iter().for_each(|measure| samples.add(measure, VALKEY, rate.ids_a_cpu_second));
        }
    }
    Ok(())
}

/// Waits until every write is in a table.
async fn until_snapshot(server: &Server) -> Result<()> {
    for _ in 0..60 {
        // Each status samples the feed, which is charged to the writes, so it is asked for rarely.
        let request = StatusRequest::default();
        let status: Value = serde_json::from_str(&server.admin().await?.status(request).await?.into_inner().json)?;
        if status["feeds"][0]["live_bytes"] == 0 {
            return server.process.until_idle().await;
        }
        tokio::time::sleep(Duration::from_secs(15)).await;
    }
    anyhow::bail!("there was no snapshot in a quarter of an hour")
}

/// Checks some listeners, segment by segment.
async fn check(server: &Server, changes: &Changes) -> Result<()> {
    let workload = &changes.workload;
    let listeners = Vec::from_iter((0..2000).map(|_| fastrand::u64(..workload.shape().listeners)));
    let ids = listeners.iter().map(|listener| workload.id(*listener)).collect();
    let request = BatchLookupRequest { account: FEED.into(), ids, ..Default::default() };
    let answer = LookupServiceClient::new(server.target.channel().await?).batch_lookup(request).await?.into_inner();
    ensure!(answer.listeners.len() == listeners.len(), "a batch had {} answers", answer.listeners.len());
    for (listener, found) in listeners.into_iter().zip(answer.listeners) {
        let found = BTreeSet::from_iter(found.feeds.iter().flat_map(|feed| &feed.segment_ids).map(String::as_str));
        let expected = workload.segments(listener).into_iter().map(|rank| workload.segment_id(rank));
        ensure!(found == expected.collect(), "listener {listener} has {found:?}");
    }
    Ok(())
}
