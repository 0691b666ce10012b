//! The comparison with Valkey. In each round the contenders take turns, so that a slow minute falls on all of them.
//!
//! Loads and restarts may use every core, and read from the page cache. For calls, each server has one core and the
//! client another, and ids are drawn at random from all listeners.

use std::future::pending;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use segmentd::generate::{Deliveries, Feed, Shape, Workload};
use segmentd::loadtest::open_loop::Outcome;
use segmentd::model::{Clock, Day};
use serde_json::{Value, json};

use crate::Options;
use crate::grpc_load::{self, CALLS_IN_FLIGHT, Call, Method, PACED_RATE};
use crate::inputs::{self, KEPT_DAY};
use crate::machine::{Cores, Rate, pin};
use crate::report::{self, MIB, SEGMENTD, Samples};
use crate::server::{Scan, Server, Site};
use crate::truth::Truth;
use crate::valkey::{self, Dataset, Layout, Valkey};
use crate::valkey_load::{self, Command, Read};

const INCREMENTAL_SHARE: f64 = 0.01;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "load,incremental,restart,replica,batch,numbered,numbered-wall,stream,stream-apart,lookup,lookup-apart,is-member,token,p99,p99-loading"
    )]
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
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Row {
    /// The time of a load, and the memory after it
    #[value(alias = "memory")]
    Load,
    Incremental,
    Restart,
    Replica,
    Batch,
    Numbered,
    NumberedWall,
    Stream,
    StreamApart,
    Lookup,
    LookupApart,
    IsMember,
    /// What checking a token costs Lookup
    Token,
    P99,
    P99Loading,
}

/// Each call, and the reads that Valkey may answer it with.
const CALLS: [(Row, &str, Call, &[Read]); 9] = {
    use Command::{Get, Mget, Smembers, Smismember};
    const BATCHED: &[Read] = &[Mget.pipelined(), Get.pipelined(), Smembers.pipelined()];
    const SINGLY: &[Read] = &[Get.singly(), Smembers.singly()];
    [
        (Row::Batch, report::BATCH, Call::BATCH, BATCHED),
        (Row::Numbered, report::NUMBERED, Call::BATCH, BATCHED),
        // On one connection the client and the server would take turns, each idle while the other works.
        (Row::NumberedWall, report::NUMBERED_WALL, Call::BATCH.over(2), BATCHED),
        (Row::Stream, report::STREAM, Call::STREAM, &[Get.pipelined(), Smembers.pipelined()]),
        (
            Row::StreamApart,
            report::STREAM_APART,
            Call { connections: CALLS_IN_FLIGHT, depth: 1, ..Call::STREAM },
            SINGLY,
        ),
        (Row::Lookup, report::LOOKUP, Call::LOOKUP, SINGLY),
        (Row::Lookup, report::LOOKUP_PIPELINED, Call::LOOKUP, &[Get.on_one_connection()]),
        (Row::LookupApart, report::LOOKUP_APART, Call::LOOKUP.over(CALLS_IN_FLIGHT), SINGLY),
        (Row::IsMember, report::IS_MEMBER, Call::IS_MEMBER, &[Get.singly(), Smismember.singly()]),
    ]
};

/// Returns the table, and the same as JSON with every round's figures.
pub async fn run(options: &Options, args: &Args, cores: &Cores) -> Result<(String, Value)> {
    let version = (!args.alone).then(valkey::version).transpose()?;
    let reference = Reference::new(options, options.listeners)?;
    let layouts = if args.alone { &[] } else { &args.valkey[..] };
    let datasets = layouts.iter().map(|&layout| Dataset::new(&options.cache, &reference.truth.workload, layout));
    let datasets = datasets.collect::<Result<_>>()?;
    // Early enough for each round to deliver one more day.
    let day = Clock::default().today().minus(options.rounds);
    let mut bench = Bench { options, args, cores, reference, datasets, day, samples: Samples::default() };

    if args.scale || bench.wants(&[Row::Load, Row::Incremental, Row::Replica]) {
        for _ in 0..options.rounds {
            bench.load_round().await?;
        }
    }
    if args.scale || args.rows.iter().any(|row| ![Row::Load, Row::Incremental, Row::Replica, Row::Token].contains(row))
    {
        bench.serve().await?;
    }
    if bench.wants(&[Row::Replica]) {
        crate::replica::run(options, &bench.reference, day, cores, &mut bench.samples).await?;
    }
    if bench.wants(&[Row::Token]) {
        bench.token().await?;
    }
    if args.scale {
        bench.scale().await?;
    }
    let (table, rows) = bench.samples.comparison();
    Ok((table, json!({ "valkey": version, "rows": rows, "samples": bench.samples })))
}

/// The reference workload at some size, and its files.
pub struct Reference {
    pub truth: Truth,
    pub full: PathBuf,
}

impl Reference {
    pub fn new(options: &Options, listeners: u64) -> Result<Reference> {
        let truth = Truth::new(Workload::new(Shape { listeners, ..Shape::default() })?, vec![Feed::triton()]);
        let full = inputs::kept(&options.cache, &format!("reference-{listeners}"), |inbox| {
            Deliveries::new(&truth.workload, inbox, &truth.feeds[0], KEPT_DAY).full(4).map(drop)
        })?;
        Ok(Reference { truth, full })
    }

    fn listeners(&self) -> u64 {
        self.truth.workload.shape().listeners
    }

    /// Checks listeners from all over the population.
    pub async fn check(&self, server: &Server) -> Result<()> {
        grpc_load::check(server, &self.truth, (0..self.listeners()).step_by(self.listeners() as usize / 100)).await
    }
}

struct Bench<'a> {
    options: &'a Options,
    args: &'a Args,
    cores: &'a Cores,
    reference: Reference,
    datasets: Vec<Dataset>,
    day: Day,
    samples: Samples,
}

impl Bench<'_> {
    fn wants(&self, rows: &[Row]) -> bool {
        rows.iter().any(|row| self.args.rows.contains(row) || (self.args.scale && *row == Row::Batch))
    }

    /// Starts an empty server and loads it.
    async fn load(&self, reference: &Reference) -> Result<(Site, Server, Scan)> {
        let site = Site::new(self.options, Vec::new())?;
        let server = site.start(&self.cores.all).await?;
        // This waits out the scan at start, which must not find the files.
        server.scan(0).await?;
        site.deliver(&reference.full, self.day)?;
        let scan = server.scan(reference.listeners()).await?;
        reference.check(&server).await?;
        Ok((site, server, scan))
    }

    /// Bytes a listener, once lookups have touched the table all over.
    async fn memory(&self, reference: &Reference, server: &Server) -> Result<f64> {
        grpc_load::run(server, &reference.truth, Call::BATCH, self.options.round_time()).await?;
        Ok(server.process.resident_bytes()? / reference.listeners() as f64)
    }

    async fn load_round(&mut self) -> Result<()> {
        let (site, server, scan) = self.load(&self.reference).await?;
        self.samples.add(report::LOAD, SEGMENTD, scan.seconds);
        self.samples.add(report::LOAD_ANONYMOUS, SEGMENTD, scan.peak_anonymous_bytes / MIB);
        self.samples.add(report::MEMORY, SEGMENTD, self.memory(&self.reference, &server).await?);
        if self.wants(&[Row::Incremental]) {
            let truth = Truth { changed: |_| true, ..self.reference.truth.clone() };
            Deliveries::new(&truth.workload, &site.inbox(), &truth.feeds[0], self.day)
                .incremental(INCREMENTAL_SHARE, 1)?;
            let changed = truth.workload.changed(INCREMENTAL_SHARE);
            let rows = changed.len();
            self.samples.add(report::INCREMENTAL, SEGMENTD, server.scan(rows as u64).await?.seconds);
            grpc_load::check(&server, &truth, changed.step_by(rows.div_ceil(100))).await?;
        }
        drop((server, site));

        for dataset in self.datasets.iter().filter(|_| self.args.rows.contains(&Row::Load)) {
            let (valkey, seconds) = dataset.load(&self.cores.all).await?;
            let bytes = valkey.process.resident_bytes()? / self.reference.listeners() as f64;
            self.samples.add(report::LOAD, dataset.layout.name(), seconds);
            self.samples.add(report::MEMORY, dataset.layout.name(), bytes);
            if !dataset.has_snapshot() {
                dataset.save(&valkey).await?;
            }
        }
        Ok(())
    }

    /// Measures restarts, and then calls to the restarted servers.
    async fn serve(&mut self) -> Result<()> {
        for dataset in self.datasets.iter().filter(|dataset| !dataset.has_snapshot()) {
            dataset.save(&dataset.load(&self.cores.all).await?.0).await?;
        }
        let (site, server, _) = self.load(&self.reference).await?;
        server.stop().await?;
        let mut valkeys = Vec::new();
        for _ in 0..if self.wants(&[Row::Restart]) { self.options.rounds } else { 1 } {
            valkeys.clear();
            valkeys = self.restart_round(&site).await?;
        }

        // Started on one core, so that it has as many threads as it would on a machine of one.
        let server = site.start(&self.cores.server).await?;
        server.scan(0).await?;
        let _pinned = pin(&self.cores.client)?;
        grpc_load::run(&server, &self.reference.truth, Call::BATCH, self.options.round_time() / 2).await?;
        let numbered = self.reference.truth.numbered(&server).await?;
        for _ in 0..self.options.rounds {
            self.call_round(&server, numbered.as_ref(), &valkeys).await?;
        }
        for round in 1..=self.options.rounds {
            if self.wants(&[Row::P99, Row::P99Loading]) {
                self.latency_round(&server, &valkeys).await?;
            }
            if self.wants(&[Row::P99Loading]) {
                site.deliver(&self.reference.full, self.day.plus(round))?;
                let mut rows = Ok(0);
                let outcome = self.paced(&server, Duration::MAX, async { rows = server.reload().await }).await?;
                self.add_latency(report::P99_LOADING, SEGMENTD, &outcome)?;
                ensure!(rows? == self.reference.listeners(), "the next day's files were not loaded");
            }
        }
        Ok(())
    }

    /// Returns the Valkey servers, running on the server's core.
    async fn restart_round(&mut self, site: &Site) -> Result<Vec<(Layout, Valkey)>> {
        let started = Instant::now();
        let server = site.start(&self.cores.all).await?;
        grpc_load::check(&server, &self.reference.truth, 0..1).await?;
        self.samples.add(report::RESTART, SEGMENTD, started.elapsed().as_secs_f64());
        self.reference.check(&server).await?;
        server.stop().await?;

        let mut valkeys = Vec::new();
        for dataset in &self.datasets {
            let (valkey, seconds) = dataset.restart(&self.cores.all).await?;
            let bytes = valkey.process.resident_bytes()? / self.reference.listeners() as f64;
            self.samples.add(report::RESTART, dataset.layout.name(), seconds);
            self.samples.add(report::MEMORY, &format!("{}, restarted", dataset.layout.name()), bytes);
            valkey.process.move_to(&self.cores.server)?;
            valkeys.push((dataset.layout, valkey));
        }
        Ok(valkeys)
    }

    async fn call_round(
        &mut self,
        server: &Server,
        numbered: Option<&Truth>,
        valkeys: &[(Layout, Valkey)],
    ) -> Result<()> {
        let (truth, time) = (self.reference.truth.clone(), self.options.round_time());
        let mut measured: Vec<(Read, Rate)> = Vec::new();
        for (row, measure, call, reads) in CALLS {
            if !self.wants(&[row]) {
                continue;
            }
            let asked = if matches!(row, Row::Numbered | Row::NumberedWall) { numbered } else { Some(&truth) };
            let Some(asked) = asked else { continue };
            let rate = server.process.rate(grpc_load::run(server, asked, call, time)).await?;
            self.add_rate(measure, SEGMENTD, rate);
            for &read in reads {
                let Some((_, valkey)) = valkeys.iter().find(|(layout, _)| *layout == read.command.layout()) else {
                    continue;
                };
                let rate = match measured.iter().find(|(earlier, _)| *earlier == read) {
                    Some(&(_, rate)) => rate,
                    None => valkey.process.rate(valkey_load::run(valkey.address, &truth.workload, read, time)).await?,
                };
                measured.push((read, rate));
                self.add_rate(measure, &read.name(), rate);
            }
        }
        Ok(())
    }

    async fn latency_round(&mut self, server: &Server, valkeys: &[(Layout, Valkey)]) -> Result<()> {
        let time = self.options.round_time();
        self.add_latency(report::P99, SEGMENTD, &self.paced(server, time, pending()).await?)?;
        for (layout, valkey) in valkeys {
            let command = if *layout == Layout::Sets { Command::Smembers } else { Command::Get };
            let outcome = valkey_load::paced(valkey.address, &self.reference.truth.workload, command, PACED_RATE, time);
            self.add_latency(report::P99, command.name(), &outcome.await?)?;
        }
        Ok(())
    }

    async fn paced(&self, server: &Server, duration: Duration, stop: impl Future<Output = ()>) -> Result<Outcome> {
        grpc_load::paced(server, &self.reference.truth, Method::Lookup, duration, stop).await
    }

    /// The difference is small, so one store is served both ways, in many short turns.
    async fn token(&mut self) -> Result<()> {
        let (mut site, server, _) = self.load(&self.reference).await?;
        server.stop().await?;
        let (call, time) = (Call::LOOKUP, self.options.round_time() / 2);
        for _ in 0..3 * self.options.rounds {
            for (measure, required) in [(report::LOOKUP_OPEN, false), (report::LOOKUP_TOKEN, true)] {
                site.requires_token = required;
                let server = site.start(&self.cores.server).await?;
                let _pinned = pin(&self.cores.client)?;
                let ask = |time| grpc_load::run(&server, &self.reference.truth, call, time);
                ask(time / 2).await?;
                self.samples.add(measure, SEGMENTD, server.process.rate(ask(time)).await?.ids_a_cpu_second);
                server.stop().await?;
            }
        }
        Ok(())
    }

    async fn scale(&mut self) -> Result<()> {
        let large = Reference::new(self.options, 10 * self.options.listeners)?;
        for _ in 0..self.options.rounds {
            let (site, server, scan) = self.load(&large).await?;
            self.samples.add(report::SCALE_LOAD, SEGMENTD, scan.seconds);
            self.samples.add(report::SCALE_ANONYMOUS, SEGMENTD, scan.peak_anonymous_bytes / MIB);
            self.samples.add(report::SCALE_MEMORY, SEGMENTD, self.memory(&large, &server).await?);
            server.stop().await?;

            let server = site.start(&self.cores.server).await?;
            let _pinned = pin(&self.cores.client)?;
            let ask = || grpc_load::run(&server, &large.truth, Call::BATCH, self.options.round_time());
            ask().await?;
            self.add_rate(report::SCALE_BATCH, SEGMENTD, server.process.rate(ask()).await?);
        }
        Ok(())
    }

    fn add_rate(&mut self, measure: &str, who: &str, rate: Rate) {
        self.samples.add(&measure.replace("wall-clock", "CPU"), who, rate.ids_a_cpu_second);
        self.samples.add(&measure.replace("CPU", "wall-clock"), who, rate.ids_a_second);
    }

    fn add_latency(&mut self, measure: &str, who: &str, outcome: &Outcome) -> Result<()> {
        ensure!(outcome.errors.is_empty() && outcome.found == outcome.answered, "{who} failed: {outcome:?}");
        self.samples.add(measure, who, outcome.latency_us.p99 as f64);
        self.samples.add(&measure.replace("p99", "p50"), who, outcome.latency_us.p50 as f64);
        self.samples.add(&measure.replace("p99", "the client's own p99"), who, outcome.client_lag_us.p99 as f64);
        Ok(())
    }
}
