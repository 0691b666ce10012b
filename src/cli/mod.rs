//! The command line: a file for each command. Results go to stdout; logs and progress go to stderr.

mod audiences;
mod audit;
mod campaigns;
mod check;
mod demo;
mod erase;
mod explain;
pub mod generate;
mod id_list;
mod load;
pub mod loadtest;
mod logging;
mod lookup;
mod operate;
mod options;
mod output;
mod report;
mod serve;
mod status;
mod token;
mod unerase;
mod verify;
mod write;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::model::printable;
use crate::settings::SettingsError;
use crate::store::StoreError;

/// Tells an ad server which audience segments a listener is in.
#[derive(Parser)]
#[command(
    name = "segmentd",
    version,
    after_help = "Exit status: 0 success, 1 the work found a problem, 2 wrong usage or settings."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How logs are written to stderr. SEGMENTD_LOG sets their level
    #[arg(long, global = true, value_enum, default_value_t, help_heading = "Logs", env = "SEGMENTD_LOG_FORMAT")]
    log_format: logging::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a small inbox of made-up files, and print calls to try
    Demo(demo::Args),
    /// Load the inboxes, keep scanning them, and answer over gRPC
    Serve(serve::Args),
    /// Scan the inboxes once, with no server
    Load(load::Args),
    /// Tell whether a partner's files conform to its spec
    Check(check::Args),
    /// Ask a server for a listener's segments
    Lookup(lookup::Args),
    /// Add a listener to segments of an events feed or remove it, or write a file of listeners
    Write(write::Args),
    /// Show a server's feeds and deliveries, and what needs attention
    Status(status::Args),
    /// Ask a server which campaigns target a listener, and at what data fee
    Match(campaigns::Match),
    /// Change or list an account's campaigns
    #[command(subcommand)]
    Campaigns(campaigns::Campaigns),
    /// Count the ids that match an expression
    Reach(audiences::Reach),
    /// List an account's segments with name, price, status and size
    Segments(audiences::Segments),
    /// Ask a server to scan now
    Reload(operate::Reload),
    /// Take a delivery back, as if it had never come
    Withdraw(operate::OnDelivery),
    /// Apply a held or withdrawn delivery
    Release(operate::OnDelivery),
    /// Load a feed again from the inbox
    Rebuild(operate::Rebuild),
    /// Withdraw a whole feed, or one of its id types, and delete that data
    Drop(operate::DropFeed),
    /// Opt listeners out, and delete what is held on them
    Erase(erase::Args),
    /// Lift opt-outs that were sent by mistake
    Unerase(unerase::Args),
    /// Show all that a server holds on a listener
    Export(explain::Export),
    /// List who made which admin change, when and why
    Audit(audit::Args),
    /// Check every stored file of a data folder
    Verify(verify::Args),
    /// Make a token for a client, and the settings that let it in
    Token(token::Args),
    /// Write a seeded synthetic inbox
    Generate(generate::Args),
    /// Measure a server's latency at a steady rate
    Loadtest(loadtest::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = if matches!(cli.command, Command::Serve(_)) { tracing::Level::INFO } else { tracing::Level::ERROR };
    logging::start(cli.log_format, level);
    run(cli.command).unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::FAILURE;
        }
        format!("error: {error:#}").lines().for_each(|line| eprintln!("{}", printable(line)));
        let is_usage =
            error.is::<SettingsError>() || matches!(error.downcast_ref(), Some(StoreError::Environment { .. }));
        ExitCode::from(if is_usage { 2 } else { 1 })
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Demo(args) => demo::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Load(args) => load::run(args),
        Command::Check(args) => check::run(args),
        Command::Lookup(args) => lookup::run(args),
        Command::Write(args) => write::run(args),
        Command::Status(args) => status::run(args),
        Command::Match(args) => args.run(),
        Command::Campaigns(args) => args.run(),
        Command::Reach(args) => args.run(),
        Command::Segments(args) => args.run(),
        Command::Reload(args) => args.run(),
        Command::Withdraw(args) => args.withdraw(),
        Command::Release(args) => args.release(),
        Command::Rebuild(args) => args.run(),
        Command::Drop(args) => args.run(),
        Command::Erase(args) => erase::run(args),
        Command::Unerase(args) => unerase::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Export(args) => args.run(),
        Command::Verify(args) => verify::run(args),
        Command::Token(args) => token::run(args),
        Command::Generate(args) => generate::run(args),
        Command::Loadtest(args) => loadtest::run(args),
        Command::Completions { shell } => {
            let mut script = vec![];
            clap_complete::generate(shell, &mut Cli::command(), "segmentd", &mut script);
            io::Write::write_all(&mut io::stdout(), &script)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_are_well_formed() {
        Cli::command().debug_assert();
    }
}
