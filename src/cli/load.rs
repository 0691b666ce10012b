//! `segmentd load`: one scan, with no server.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::options::Configured;
use super::output::Output;
use super::report;

#[derive(clap::Args)]
pub struct Args {
    /// Where partners drop their files. It may repeat
    #[arg(long, value_name = "DIR|s3://BUCKET/PREFIX", required = true)]
    inbox: Vec<String>,
    /// Where the store is kept. It is made if need be
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    #[command(flatten)]
    configured: Configured,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let config = args.configured.read()?;
    report::print(&args.configured.open_loader(&config, &args.inbox, &args.data)?.scan(&config), args.output)
}
