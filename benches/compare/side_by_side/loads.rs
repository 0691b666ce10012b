//! The rows for filling a server and for starting one: loads, memory, restarts and replicas.

use std::time::Instant;

use anyhow::Result;
use segmentd::generate::Deliveries;

use super::{Bench, Row};
use crate::Options;
use crate::grpc_load::{self, Call};
use crate::plain_load::Peer;
use crate::reference::Reference;
use crate::report::{self, MEMCACHED, MIB};
use crate::samples::Samples;
use crate::server::{Scan, Server, Site};
use crate::truth::Truth;

const INCREMENTAL_SHARE: f64 = 0.01;

pub async fn run(bench: &Bench<'_>, samples: &mut Samples) -> Result<()> {
    for _ in 0..bench.options.rounds {
        for build in &bench.builds {
            // These other rows are set against the load.
            if bench.args.scale || bench.wants(&[Row::Load, Row::Incremental, Row::Replica]) {
                first_day(bench, build, samples).await?;
            }
            if bench.wants(&[Row::NextDay]) {
                next_day(bench, build, samples).await?;
            }
        }
        if bench.wants(&[Row::Load, Row::NextDay]) {
            load_peers(bench, samples).await?;
        }
    }
    Ok(())
}

/// Starts an empty server and loads it.
pub async fn first(bench: &Bench<'_>, build: &Options, reference: &Reference) -> Result<(Site, Server, Scan)> {
    let site = Site::new(build, Vec::new())?;
    let (server, scan) = site.load(&reference.full, bench.day, reference.listeners(), &bench.cores.all).await?;
    reference.check(&server).await?;
    Ok((site, server, scan))
}

/// Bytes a listener, once lookups have touched the table all over.
pub async fn memory(bench: &Bench<'_>, truth: &Truth, server: &Server) -> Result<f64> {
    grpc_load::run(server, truth, Call::BATCH, bench.options.round_time()).await?;
    Ok(server.process.resident_bytes()? / truth.listeners() as f64)
}

/// Restarts each site's server, and each Valkey. Returns the Valkeys, running on the server's core.
pub async fn restarts(bench: &Bench<'_>, sites: &[(&str, Site)], samples: &mut Samples) -> Result<Vec<Peer>> {
    let (Bench { reference, cores, .. }, datasets, mut valkeys) = (bench, bench.valkey_datasets()?, Vec::new());
    for dataset in datasets.iter().filter(|dataset| !dataset.has_snapshot()) {
        dataset.save(&dataset.load(&cores.all).await?.0).await?;
    }
    for _ in 0..if bench.wants(&[Row::Restart]) { bench.options.rounds } else { 1 } {
        valkeys.clear();
        for (who, site) in sites {
            let started = Instant::now();
            let server = site.start(&cores.all).await?;
            grpc_load::check(&server, &reference.truth, 0..1).await?;
            samples.add(report::RESTART, who, started.elapsed().as_secs_f64());
            reference.check(&server).await?;
            server.stop().await?;
        }
        for dataset in &datasets {
            let (valkey, seconds) = dataset.restart(&cores.all).await?;
            samples.add(report::RESTART, dataset.layout.name(), seconds);
            let who = format!("{}, restarted", dataset.layout.name());
            samples.add(report::MEMORY, &who, valkey.bytes_each(reference.listeners())?);
            valkey.process.move_to(&cores.server)?;
            valkeys.push(valkey);
        }
    }
    Ok(valkeys)
}

/// How soon a new replica serves. It follows a folder, so that it reads from the page cache as the load does, and no
/// network is measured.
pub async fn replica(bench: &Bench<'_>, samples: &mut Samples) -> Result<()> {
    let Bench { reference, cores, .. } = bench;
    for build in &bench.builds {
        let published = tempfile::tempdir_in(&build.cache)?;
        let site = Site::new(build, vec![format!("--publish={}", published.path().display())])?;
        site.load(&reference.full, bench.day, reference.listeners(), &cores.all).await?.0.stop().await?;
        for _ in 0..build.rounds {
            let mut site = Site::new(build, Vec::new())?;
            site.follows = Some(published.path().to_owned());
            let started = Instant::now();
            let replica = site.start(&cores.all).await?;
            samples.add(report::REPLICA, build.build, started.elapsed().as_secs_f64());
            reference.check(&replica).await?;
            replica.stop().await?;
        }
    }
    Ok(())
}

async fn first_day(bench: &Bench<'_>, build: &Options, samples: &mut Samples) -> Result<()> {
    let (site, server, scan) = first(bench, build, &bench.reference).await?;
    samples.add(report::LOAD, build.build, scan.seconds);
    samples.add(report::LOAD_ANONYMOUS, build.build, scan.peak_anonymous_bytes / MIB);
    samples.add(report::MEMORY, build.build, memory(bench, &bench.reference.truth, &server).await?);
    if bench.wants(&[Row::Incremental]) {
        let truth = Truth { changed: |_| true, ..bench.reference.truth.clone() };
        Deliveries::new(&truth.workload, &site.inbox(), &truth.feeds[0], bench.day)
            .incremental(INCREMENTAL_SHARE, 1)?;
        let changed = truth.workload.changed(INCREMENTAL_SHARE);
        let rows = changed.len();
        samples.add(report::INCREMENTAL, build.build, server.scan(rows as u64).await?.seconds);
        grpc_load::check(&server, &truth, changed.step_by(rows.div_ceil(100))).await?;
    }
    Ok(())
}

async fn next_day(bench: &Bench<'_>, build: &Options, samples: &mut Samples) -> Result<()> {
    let (site, server, _) = first(bench, build, &bench.reference).await?;
    site.deliver(&bench.reference.full, bench.day.plus(1))?;
    samples.add(report::NEXT_DAY, build.build, server.scan(bench.reference.listeners()).await?.seconds);
    bench.reference.check(&server).await
}

async fn load_peers(bench: &Bench<'_>, samples: &mut Samples) -> Result<()> {
    let (listeners, next_day) = (bench.reference.listeners(), bench.wants(&[Row::NextDay]));
    for dataset in bench.valkey_datasets()? {
        let ((valkey, seconds), who) = (dataset.load(&bench.cores.all).await?, dataset.layout.name());
        samples.add(report::LOAD, who, seconds);
        samples.add(report::MEMORY, who, valkey.bytes_each(listeners)?);
        if !dataset.has_snapshot() {
            dataset.save(&valkey).await?;
        }
        if next_day {
            samples.add(report::NEXT_DAY, who, dataset.fill(&valkey).await?);
        }
    }
    if let Some(dataset) = bench.memcached_dataset()? {
        let (memcached, seconds) = dataset.load(&bench.cores.all).await?;
        samples.add(report::LOAD, MEMCACHED, seconds);
        samples.add(report::MEMORY, MEMCACHED, memcached.bytes_each(listeners)?);
        if next_day {
            samples.add(report::NEXT_DAY, MEMCACHED, dataset.fill(&memcached).await?);
        }
    }
    Ok(())
}
