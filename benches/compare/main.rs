//! Runs segmentd and Valkey side by side on the same rows, and prints how they compare. It needs Linux, two cores,
//! and `valkey-server` and `valkey-cli` on the PATH. The named modes but `writes` measure segmentd alone.
//!
//! ```text
//! cargo bench --bench compare
//! cargo bench --bench compare -- --listeners 1000000 --rows batch,stream --valkey strings
//! cargo bench --bench compare -- --earlier path/to/segmentd --memcached --idle-tonic
//! cargo bench --bench compare -- wide --cases reference,cookies
//! cargo bench --bench compare -- campaigns
//! cargo bench --bench compare -- bids
//! cargo bench --bench compare -- writes --cases bulk,single
//! cargo bench --bench compare -- growth --cases accounts,erases
//! cargo bench --bench compare -- opt-outs --listeners 100000000
//! cargo bench --bench compare -- support --listeners 100000000
//! ```

mod bids;
mod campaigns;
mod folder;
mod growth;
mod grpc_client;
mod grpc_load;
mod idle;
mod inputs;
mod machine;
mod memcached;
mod opt_outs;
mod plain_client;
mod plain_load;
mod reference;
mod report;
mod resp;
#[path = "../../tests/it/s3_server.rs"]
#[expect(dead_code, reason = "only tests make it fail")]
mod s3_server;
mod samples;
mod server;
mod side_by_side;
mod support;
mod truth;
mod valkey;
mod wide;
mod writes;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::Result;
use clap::{Parser, Subcommand, value_parser};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(about = "Measures segmentd beside Valkey")]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    side_by_side: side_by_side::Args,
    #[command(subcommand)]
    mode: Option<Mode>,
}

#[derive(Subcommand)]
enum Mode {
    /// Measures segmentd alone, on workloads of other shapes
    Wide(wide::Args),
    /// Measures Match with 10,000 campaigns, and reach
    Campaigns,
    /// Measures privacy signals, JSON, OpenRTB, and putting one campaign
    Bids,
    /// Measures how costs grow with accounts, feeds, files, days and opt-outs
    Growth(growth::Args),
    /// Measures how soon an opt-out reaches a replica that is fetching the reference workload
    OptOuts(opt_outs::Args),
    /// Measures export, unerase, the page's lookup, and a replica for a few accounts
    Support,
    /// Measures real-time writes, beside Valkey and under a steady load
    Writes(writes::Args),
    /// Is the idle server, for the comparison to start
    #[command(hide = true)]
    Idle,
}

#[derive(Clone, clap::Args)]
struct Options {
    /// How many listeners the reference workload has
    #[arg(long, global = true, default_value_t = 10_000_000, value_parser = value_parser!(u64).range(1_000..))]
    listeners: u64,
    /// How many times each figure is measured. The median is shown
    #[arg(long, global = true, default_value_t = 3, value_parser = value_parser!(u16).range(1..=20))]
    rounds: u16,
    /// How long each round of a call lasts
    #[arg(long, global = true, default_value_t = 2_000, value_parser = value_parser!(u64).range(200..))]
    millis: u64,
    /// Keeps generated inputs between runs, and the last results as JSON
    #[arg(long, global = true, default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/compare"))]
    cache: PathBuf,
    /// The program to measure
    #[arg(long, global = true, default_value = env!("CARGO_BIN_EXE_segmentd"))]
    segmentd: PathBuf,
    /// Who that program's figures are of, in the report.
    #[arg(skip = report::SEGMENTD)]
    build: &'static str,
    /// Print JSON, and not a table
    #[arg(long, global = true)]
    json: bool,
    /// `cargo bench` passes this
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

impl Options {
    fn round_time(&self) -> Duration {
        Duration::from_millis(self.millis)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // `cargo test --all-targets` runs a benchmark unoptimised, with no arguments.
    if env::args().len() == 1 {
        eprintln!("To measure, run: cargo bench --bench compare");
        return Ok(());
    }
    let Cli { options, side_by_side, mode } = Cli::parse();
    // It has one core, so it could not split them.
    if matches!(mode, Some(Mode::Idle)) {
        return idle::serve().await;
    }
    fs::create_dir_all(&options.cache)?;
    let cores = machine::Cores::split()?;
    let heading = match mode {
        Some(Mode::Growth(_)) => format!("Medians of {} rounds", options.rounds),
        Some(Mode::OptOuts(_) | Mode::Support | Mode::Writes(_)) => format!("{} listeners", options.listeners),
        _ => format!("{} listeners, medians of {} rounds", options.listeners, options.rounds),
    };
    let (name, (table, figures)) = match mode {
        None => ("compare.json", side_by_side::run(&options, &side_by_side, &cores).await?),
        Some(Mode::Idle) => unreachable!("it has returned"),
        Some(Mode::Campaigns) => ("campaigns.json", campaigns::run(&options, &cores).await?),
        Some(Mode::Support) => ("support.json", support::run(&options, &cores).await?),
        Some(Mode::Bids) => ("bids.json", bids::run(&options, &cores).await?),
        Some(Mode::Wide(args)) => ("wide.json", wide::run(&options, &args, &cores).await?),
        Some(Mode::Growth(args)) => ("growth.json", growth::run(&options, &args, &cores).await?),
        Some(Mode::Writes(args)) => ("writes.json", writes::run(&options, &args, &cores).await?),
        Some(Mode::OptOuts(args)) => ("opt-outs.json", opt_outs::run(&options, &args, &cores).await?),
    };
    let machine = machine::describe()?;
    let json = serde_json::to_string_pretty(&serde_json::json!({
        "machine": machine,
        "listeners": options.listeners,
        "rounds": options.rounds,
        "figures": figures,
    }))?;
    let path = options.cache.join(name);
    fs::write(&path, &json)?;
    if options.json {
        println!("{json}");
    } else {
        println!("{heading}, on {machine}\n\n{table}");
        eprintln!("As JSON: {}", path.display());
    }
    Ok(())
}
