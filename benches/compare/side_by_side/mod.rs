//! The comparison with Valkey and other peers. In each round the contenders take turns, so that a slow minute falls on
//! all of them.
//!
//! Loads and restarts may use every core, and read from the page cache. For calls, each server has one core and the
//! client another, and ids are drawn at random from all listeners.

mod calls;
mod latency;
mod loads;
mod shapes;

use std::path::PathBuf;

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use segmentd::model::{Clock, Day};
use serde_json::{Value, json};

use crate::grpc_load::{self, Call};
use crate::machine::{Cores, pin};
use crate::plain_load::Peer;
use crate::reference::Reference;
use crate::report::{self, EARLIER};
use crate::samples::Samples;
use crate::server::{Server, Site};
use crate::truth::Truth;
use crate::valkey::{self, Layout};
use crate::{Options, memcached};

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Row>,
    /// Also measure segmentd with ten times the listeners. At 100 million that takes 20 GB of disk
    #[arg(long)]
    scale: bool,
    /// The ways of storing the rows in Valkey, of which each figure takes the best
    #[arg(long, value_delimiter = ',', default_value = "strings,sets")]
    valkey: Vec<Layout>,
    /// Leave Valkey out
    #[arg(long, conflicts_with = "valkey")]
    alone: bool,
    /// Also measure this other build of segmentd, such as an earlier release
    #[arg(long, value_name = "PATH")]
    earlier: Option<PathBuf>,
    /// Also measure memcached, which must be on the PATH
    #[arg(long)]
    memcached: bool,
    /// Also measure the rates of Lookup on a tonic server with a fixed answer. Its p99 is always measured
    #[arg(long)]
    idle_tonic: bool,
    /// How many times the p99 is measured, each for a quarter of --millis
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u16).range(1..=1_000))]
    p99_rounds: u16,
    /// How many times the p99 during a load is measured
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..=20))]
    p99_loading_rounds: u16,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Row {
    /// The time of a load, and the memory after it
    #[value(alias = "memory")]
    Load,
    /// The next day's full load, on top of the first
    NextDay,
    Incremental,
    Restart,
    Replica,
    Batch,
    /// BatchLookup with numbered answers
    Numbered,
    /// The same by the wall clock
    NumberedWall,
    Stream,
    /// StreamLookup on 50 connections
    StreamApart,
    Lookup,
    /// Lookup on 50 connections
    LookupApart,
    IsMember,
    /// What checking a token costs Lookup
    Token,
    P99,
    P99Loading,
    /// The memory for 35 daily LiveRamp files
    Liveramp,
    /// What BatchLookup costs an account of 100 feeds, with each listener in one
    #[value(name = "100-feeds")]
    HundredFeeds,
}

/// Returns the tables, and the same as JSON with every round's figures.
pub async fn run(options: &Options, args: &Args, cores: &Cores) -> Result<(String, Value)> {
    let valkey = (!args.alone).then(valkey::version).transpose()?;
    let memcached = args.memcached.then(memcached::version).transpose()?;
    let earlier = args.earlier.clone().map(|segmentd| Options { segmentd, build: EARLIER, ..options.clone() });
    let bench = Bench {
        options,
        args,
        cores,
        builds: [options.clone()].into_iter().chain(earlier).collect(),
        reference: Reference::new(options, options.listeners)?,
        day: Clock::default().today().minus(args.p99_loading_rounds),
    };
    let mut samples = Samples::default();
    loads::run(&bench, &mut samples).await?;
    if bench.wants(&[Row::Restart, Row::P99, Row::P99Loading]) || calls::any_wanted(&bench) {
        bench.serve(&mut samples).await?;
    }
    if bench.wants(&[Row::Replica]) {
        loads::replica(&bench, &mut samples).await?;
    }
    if bench.wants(&[Row::Token]) {
        calls::token(&bench, &mut samples).await?;
    }
    if bench.wants(&[Row::Liveramp]) {
        shapes::liveramp(&bench, &mut samples).await?;
    }
    if bench.wants(&[Row::HundredFeeds]) {
        shapes::hundred_feeds(&bench, &mut samples).await?;
    }
    if args.scale {
        shapes::scale(&bench, &mut samples).await?;
    }
    let (tables, rows) = report::comparison(&samples);
    Ok((tables, json!({ "valkey": valkey, "memcached": memcached, "rows": rows, "samples": samples })))
}

struct Bench<'a> {
    options: &'a Options,
    args: &'a Args,
    cores: &'a Cores,
    /// The options for each build of segmentd that is measured.
    builds: Vec<Options>,
    reference: Reference,
    /// The day of the first load. It is early enough for each round of latency to deliver one more.
    day: Day,
}

/// A gRPC server that is ready for calls, on the server's core.
struct Contender {
    who: &'static str,
    server: Server,
    truth: Truth,
    /// `None` if it has no numbered answers.
    numbered: Option<Truth>,
    /// `None` for the idle server.
    site: Option<Site>,
}

impl Bench<'_> {
    fn wants(&self, rows: &[Row]) -> bool {
        let Args { rows: chosen, scale, .. } = self.args;
        // The figures at scale are set against those for a batch.
        chosen.is_empty() || rows.iter().any(|row| chosen.contains(row) || (*scale && *row == Row::Batch))
    }

    /// Each build once for each round, in turn.
    fn turns(&self) -> impl Iterator<Item = &Options> {
        (0..self.options.rounds).flat_map(|_| &self.builds)
    }

    fn valkey_datasets(&self) -> Result<Vec<valkey::Dataset>> {
        let layouts = self.args.valkey.iter().filter(|_| !self.args.alone);
        layouts
            .map(|&layout| valkey::Dataset::new(&self.options.cache, &self.reference.truth.workload, layout))
            .collect()
    }

    fn memcached_dataset(&self) -> Result<Option<memcached::Dataset>> {
        let dataset = || memcached::Dataset::new(&self.options.cache, &self.reference.truth.workload);
        self.args.memcached.then(dataset).transpose()
    }

    /// Measures restarts, and then calls to the restarted servers.
    async fn serve(&self, samples: &mut Samples) -> Result<()> {
        let mut sites = Vec::new();
        for build in &self.builds {
            let (site, server, _) = loads::first(self, build, &self.reference).await?;
            server.stop().await?;
            sites.push((build.build, site));
        }
        let mut peers: Vec<Peer> = loads::restarts(self, &sites, samples).await?;
        if let Some(dataset) = self.memcached_dataset()? {
            peers.push(dataset.load(&self.cores.server).await?.0);
        }

        let _pinned = pin(&self.cores.client)?;
        let mut contenders = Vec::new();
        for (who, site) in sites {
            // Started on one core, so that it has as many threads as it would on a machine of one.
            let (server, truth) = (site.start(&self.cores.server).await?, self.reference.truth.clone());
            server.scan(0).await?;
            grpc_load::run(&server, &truth, Call::BATCH, self.options.round_time() / 2).await?;
            let numbered = truth.numbered(&server).await?;
            contenders.push(Contender { who, server, truth, numbered, site: Some(site) });
        }
        let (server, truth) = crate::idle::start(&self.reference.truth, &self.cores.server)?;
        grpc_load::run(&server, &truth, Call::LOOKUP, self.options.round_time() / 4).await?;
        contenders.push(Contender { who: report::IDLE, server, truth, numbered: None, site: None });

        for _ in 0..self.options.rounds {
            calls::round(self, &contenders, &peers, samples).await?;
        }
        latency::run(self, &contenders, &peers, samples).await
    }
}
