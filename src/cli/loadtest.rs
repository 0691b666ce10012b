//! `segmentd loadtest`: measures a running server's latency at a steady rate.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use indicatif::HumanCount;
use serde::Serialize;

use super::generate::{Population, share};
use super::options::positive_duration;
use super::output::{Output, exit, table};
use crate::generate::{Feed, events};
use crate::grpc::client::Target;
use crate::loadtest::open_loop::{Outcome, Percentiles};
use crate::loadtest::{Call, Plan};

#[derive(clap::Args)]
pub struct Args {
    /// The call to make
    #[arg(long, value_enum, default_value_t = Call::Lookup)]
    call: Call,
    /// Requests a second, over all connections
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=10_000_000))]
    rate: u32,
    /// How many connections share the requests. For stream-lookup, each has one stream
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=1_000))]
    connections: u16,
    /// How long to send for
    #[arg(long, default_value = "10s", value_parser = positive_duration)]
    duration: Duration,
    /// The share of ids that are in the generated files
    #[arg(long, value_name = "SHARE", default_value_t = 1.0, value_parser = share)]
    hit_ratio: f64,
    /// Ids in each batch-lookup, or changes in each write
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u16).range(1..=10_000))]
    batch: u16,
    /// Fail if the 99th percentile is over this, such as 1ms
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    max_p99: Option<Duration>,
    /// The generated feed
    #[arg(long, default_value_t = Feed::triton())]
    feed: Feed,
    /// The account to ask for [default: the feed's owner], or the feed to write [default: events/site]
    #[arg(long)]
    account: Option<String>,
    #[command(flatten)]
    target: Target,
    #[command(flatten, next_help_heading = "The listeners, as given to `generate`")]
    population: Population,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let workload = args.population.workload()?;
    let plan = Plan {
        workload: &workload,
        account: args
            .account
            .unwrap_or_else(|| if args.call == Call::Write { events::FEED.into() } else { args.feed.owner() }),
        feed: args.feed,
        call: args.call,
        rate: args.rate,
        connections: args.connections.into(),
        duration: args.duration,
        hit_ratio: args.hit_ratio,
        batch_ids: args.batch.into(),
    };
    let runtime = tokio::runtime::Runtime::new()?;
    // Ctrl-C ends the run early, with a report of what was sent.
    let outcome = runtime.block_on(plan.run(&args.target, async { _ = tokio::signal::ctrl_c().await }))?;
    let ids = outcome.answered * plan.ids_a_request() as u64;
    let report =
        Report { call: plan.call, rate: plan.rate, ids, problems: problems(&plan, &outcome, args.max_p99), outcome };
    args.output.print(&report, Report::text)?;
    Ok(exit(!report.problems.is_empty()))
}

#[derive(Serialize)]
struct Report {
    call: Call,
    rate: u32,
    /// How many ids the answered requests had.
    ids: u64,
    #[serde(flatten)]
    outcome: Outcome,
    /// Why the test failed. Empty if it passed.
    problems: Vec<String>,
}

impl Report {
    fn text(&self) -> Vec<String> {
        let Outcome { answered, found, seconds, latency_us, client_lag_us, .. } = &self.outcome;
        let row = |(name, of): (&str, &Percentiles)| {
            let cells = [of.p50, of.p90, of.p99, of.p999, of.max].map(|us| format!("{:.3}", us as f64 / 1e3));
            [name.to_owned()].into_iter().chain(cells).collect()
        };
        let mut lines = vec![format!(
            "{:?}: {} answers in {seconds:.1} s, {} a second of {} planned. {} {} of {} ids.",
            self.call,
            HumanCount(*answered),
            HumanCount((*answered as f64 / seconds).round() as u64),
            HumanCount(self.rate.into()),
            if self.call == Call::Write { "Wrote" } else { "Found" },
            HumanCount(*found),
            HumanCount(self.ids),
        )];
        let rows = [("latency", latency_us), ("client lag", client_lag_us)].map(row);
        lines.extend(table(&["ms", ">p50", ">p90", ">p99", ">p99.9", ">max"], rows));
        lines.extend(self.problems.iter().map(|problem| format!("FAILED: {problem}")));
        lines
    }
}

fn problems(plan: &Plan, outcome: &Outcome, max_p99: Option<Duration>) -> Vec<String> {
    let mut problems: Vec<_> = outcome.errors.iter().map(|(cause, count)| format!("{count} times: {cause}")).collect();
    if outcome.answered > 0 && outcome.found == 0 && plan.hit_ratio > 0.0 {
        let campaigns = if plan.call == Call::Match { ", and set the account's campaigns" } else { "" };
        problems.push(format!("every answer was empty; load what `generate` writes with these options{campaigns}"));
    }
    let p99 = Duration::from_micros(outcome.latency_us.p99);
    if let Some(max) = max_p99
        && p99 > max
    {
        problems.push(format!("p99 is {p99:?}, over {max:?}"));
    }
    problems
}
