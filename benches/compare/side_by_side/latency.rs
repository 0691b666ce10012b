//! The rows for latency at a steady rate. A noisy machine spoils some rounds for any server, so there are many short
//! ones, and the idle server takes its turn in each.

use std::future::pending;
use std::time::Duration;

use anyhow::{Result, ensure};
use segmentd::loadtest::open_loop::Outcome;

use super::{Bench, Contender, Row};
use crate::grpc_load::{self, Method};
use crate::plain_load::{self, Command, Peer};
use crate::report;
use crate::samples::Samples;

pub async fn run(bench: &Bench<'_>, contenders: &[Contender], peers: &[Peer], samples: &mut Samples) -> Result<()> {
    if bench.wants(&[Row::P99, Row::P99Loading]) {
        for _ in 0..bench.args.p99_rounds {
            quiet_round(bench, contenders, peers, samples).await?;
        }
    }
    if bench.wants(&[Row::P99Loading]) {
        for round in 1..=bench.args.p99_loading_rounds {
            loading_round(bench, round, contenders, samples).await?;
        }
    }
    Ok(())
}

async fn quiet_round(bench: &Bench<'_>, contenders: &[Contender], peers: &[Peer], samples: &mut Samples) -> Result<()> {
    let time = bench.options.round_time() / 4;
    for Contender { who, server, truth, .. } in contenders {
        add(samples, report::P99, who, &grpc_load::paced(server, truth, Method::Lookup, time, pending()).await?)?;
    }
    for command in [Command::Get, Command::Smembers, Command::MetaGet] {
        let Some(peer) = peers.iter().find(|peer| peer.store == command.store()) else { continue };
        let outcome = plain_load::paced(peer.address, &bench.reference.truth.workload, command, time).await?;
        add(samples, report::P99, &command.singly().name(), &outcome)?;
    }
    Ok(())
}

async fn loading_round(bench: &Bench<'_>, round: u16, contenders: &[Contender], samples: &mut Samples) -> Result<()> {
    for Contender { who, server, truth, site, .. } in contenders {
        let Some(site) = site else { continue };
        site.deliver(&bench.reference.full, bench.day.plus(round))?;
        let mut rows = Ok(0);
        let load = async { rows = server.reload().await };
        let outcome = grpc_load::paced(server, truth, Method::Lookup, Duration::MAX, load).await?;
        ensure!(rows? == truth.listeners(), "the next day's files were not loaded");
        add(samples, report::P99_LOADING, who, &outcome)?;
    }
    Ok(())
}

fn add(samples: &mut Samples, measure: &str, who: &str, outcome: &Outcome) -> Result<()> {
    ensure!(outcome.errors.is_empty() && outcome.found == outcome.answered, "{who} failed: {outcome:?}");
    samples.add(measure, who, outcome.latency_us.p99 as f64);
    samples.add(&measure.replace("p99", "p50"), who, outcome.latency_us.p50 as f64);
    samples.add(&report::client_lag(measure), who, outcome.client_lag_us.p99 as f64);
    Ok(())
}
