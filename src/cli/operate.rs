//! The commands that ask a running server to change its deliveries: `reload`, `withdraw`, `release`, `rebuild`, `drop`.

use std::process::ExitCode;

use anyhow::Result;

use super::options::Reason;
use super::output::Output;
use super::report;
use crate::grpc::client::{Client, Target};
use crate::model::{Report, is_events_feed};

#[derive(clap::Args)]
pub struct Reload {
    #[command(flatten)]
    asking: Asking,
}

#[derive(clap::Args)]
pub struct OnDelivery {
    /// The delivery's path from its inbox, as `status` shows it
    path: String,
    #[command(flatten)]
    why: Reason,
    #[command(flatten)]
    asking: Asking,
}

#[derive(clap::Args)]
struct OnFeed {
    /// The feed, such as triton/Acme/12345
    feed: String,
    #[command(flatten)]
    why: Reason,
    #[command(flatten)]
    asking: Asking,
}

#[derive(clap::Args)]
pub struct Rebuild {
    /// Go on though deliveries that still matter can no longer be read from the inbox
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    on: OnFeed,
}

#[derive(clap::Args)]
pub struct DropFeed {
    /// Retire only this id type. The feed then excludes no id of it from any campaign
    #[arg(long, value_name = "TYPE")]
    id_type: Option<String>,
    #[command(flatten)]
    on: OnFeed,
}

#[derive(clap::Args)]
struct Asking {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Reload {
    pub fn run(self) -> Result<ExitCode> {
        self.asking.ask("", Client::reload)
    }
}

impl OnDelivery {
    pub fn withdraw(self) -> Result<ExitCode> {
        self.asking.ask(&self.why.reason, |client| client.withdraw(&self.path))
    }

    pub fn release(self) -> Result<ExitCode> {
        self.asking.ask(&self.why.reason, |client| client.release(&self.path))
    }
}

impl DropFeed {
    pub fn run(self) -> Result<ExitCode> {
        let OnFeed { feed, why, asking } = &self.on;
        if is_events_feed(feed) && self.id_type.is_none() {
            let report = asking.target.connect()?.because(&why.reason).drop_feed(feed)?;
            asking.output.print(&report, |report| {
                vec![format!("Dropped {feed}. The store is at version {}.", report.version)]
            })?;
            return Ok(ExitCode::SUCCESS);
        }
        asking.ask(&why.reason, |client| match &self.id_type {
            Some(id_type) => client.drop_id_type(feed, id_type),
            None => client.drop_feed(feed),
        })
    }
}

impl Rebuild {
    pub fn run(self) -> Result<ExitCode> {
        self.on.asking.ask(&self.on.why.reason, |client| client.rebuild(&self.on.feed, self.force))
    }
}

impl Asking {
    fn ask(&self, reason: &str, call: impl FnOnce(&Client) -> Result<Report>) -> Result<ExitCode> {
        report::print(&call(&self.target.connect()?.because(reason))?, self.output)
    }
}
