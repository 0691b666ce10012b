//! The rows for workloads other than the reference one: of many days, of many feeds, and of more listeners.

use anyhow::Result;
use segmentd::generate::{Shape, Workload};

use super::{Bench, calls, loads};
use crate::grpc_load::{self, Call};
use crate::machine::pin;
use crate::reference::Reference;
use crate::report::{self, MIB};
use crate::samples::Samples;
use crate::valkey::{Dataset, Layout};
use crate::wide::{Case, Trial};

pub async fn liveramp(bench: &Bench<'_>, samples: &mut Samples) -> Result<()> {
    let trial = Trial::new(bench.options, Case::LiverampDays)?;
    for build in bench.turns() {
        let (_site, server, _) = trial.load(build, bench.cores).await?;
        samples.add(report::LIVERAMP, build.build, loads::memory(bench, &trial.truth, &server).await?);
    }
    if bench.args.alone {
        return Ok(());
    }
    // A hash whose fields expire is so large that all of the listeners would not fit in a usual machine's memory.
    let listeners = bench.options.listeners / 10;
    let tenth = Workload::new(Shape { listeners, ..Shape::default() })?;
    let dataset = Dataset::new(&bench.options.cache, &tenth, Layout::Hashes)?;
    let (loaded, _) = dataset.load(&bench.cores.all).await?;
    samples.add(report::LIVERAMP, "hashes, a tenth of the listeners", loaded.bytes_each(listeners)?);
    // An earlier run's snapshot would have lost the fields that have expired since.
    dataset.save(&loaded).await?;
    drop(loaded);
    let (restarted, _) = dataset.restart(&bench.cores.all).await?;
    samples.add(report::LIVERAMP, "hashes, a tenth of the listeners, restarted", restarted.bytes_each(listeners)?);
    Ok(())
}

/// Serves the same listeners from one feed and from a hundred, in turn.
pub async fn hundred_feeds(bench: &Bench<'_>, samples: &mut Samples) -> Result<()> {
    let mut served = Vec::new();
    for (measure, case) in [(report::ONE_FEED, Case::Reference), (report::HUNDRED_FEEDS, Case::HundredFeeds)] {
        let trial = Trial::new(bench.options, case)?;
        for build in &bench.builds {
            let (site, server, _) = trial.load(build, bench.cores).await?;
            server.stop().await?;
            let server = site.start(&bench.cores.server).await?;
            server.scan(0).await?;
            served.push((measure, build.build, trial.truth.clone(), server, site));
        }
    }
    let (_pinned, time) = (pin(&bench.cores.client)?, bench.options.round_time());
    for _ in 0..bench.options.rounds {
        for (measure, who, truth, server, _) in &served {
            let rate = grpc_load::warm_rate(server, truth, Call::BATCH, Case::HundredFeeds.warm_up(time), time).await?;
            samples.add(measure, who, 1e9 / rate.ids_a_cpu_second);
        }
    }
    Ok(())
}

pub async fn scale(bench: &Bench<'_>, samples: &mut Samples) -> Result<()> {
    let (large, time) = (Reference::new(bench.options, 10 * bench.options.listeners)?, bench.options.round_time());
    for build in bench.turns() {
        let (site, server, scan) = loads::first(bench, build, &large).await?;
        samples.add(report::SCALE_LOAD, build.build, scan.seconds);
        samples.add(report::SCALE_ANONYMOUS, build.build, scan.peak_anonymous_bytes / MIB);
        samples.add(report::SCALE_MEMORY, build.build, loads::memory(bench, &large.truth, &server).await?);
        server.stop().await?;

        let server = site.start(&bench.cores.server).await?;
        let _pinned = pin(&bench.cores.client)?;
        let rate = grpc_load::warm_rate(&server, &large.truth, Call::BATCH, time, time).await?;
        calls::add_rate(samples, report::SCALE_BATCH, build.build, rate);
    }
    Ok(())
}
