//! The commands that ask a running server to change its deliveries: `reload`, `withdraw`, `release`, `rebuild`, `drop`.

use std::process::ExitCode;

use anyhow::Result;

use super::output::Output;
use super::report;
use crate::grpc::client::{Client, Target};
use crate::model::Report;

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
    asking: Asking,
}

#[derive(clap::Args)]
pub struct OnFeed {
    /// The feed, such as triton/Acme/12345
    feed: String,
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
struct Asking {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Reload {
    pub fn run(self) -> Result<ExitCode> {
        self.asking.ask(Client::reload)
    }
}

impl OnDelivery {
    pub fn withdraw(self) -> Result<ExitCode> {
        self.asking.ask(|client| client.withdraw(&self.path))
    }

    pub fn release(self) -> Result<ExitCode> {
        self.asking.ask(|client| client.release(&self.path))
    }
}

impl OnFeed {
    pub fn drop_feed(self) -> Result<ExitCode> {
        self.asking.ask(|client| client.drop_feed(&self.feed))
    }
}

impl Rebuild {
    pub fn run(self) -> Result<ExitCode> {
        self.on.asking.ask(|client| client.rebuild(&self.on.feed, self.force))
    }
}

impl Asking {
    fn ask(&self, call: impl FnOnce(&Client) -> Result<Report>) -> Result<ExitCode> {
        report::print(&call(&self.target.connect()?)?, self.output)
    }
}
