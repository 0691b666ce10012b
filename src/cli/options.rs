//! Options that several commands share.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::logging::PROGRESS;
use super::output::Output;
use crate::bucket::Bucket;
use crate::grpc::client::Target;
use crate::ingest::{Config, Loader};
use crate::model::Clock;
use crate::settings::SettingsError;
use crate::store::Store;

#[derive(Clone, Default, clap::Args)]
pub struct Configured {
    /// The settings, in TOML
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Fix the clock at this time, for old samples and for tests
    #[arg(long, value_name = "RFC3339")]
    pub now: Option<Timestamp>,
}

/// A question to a server about one account.
#[derive(clap::Args)]
pub struct ForAccount {
    /// The account, such as a Triton publisher's id
    #[arg(long)]
    pub account: String,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub target: Target,
}

impl Configured {
    pub fn read(&self) -> Result<Config, SettingsError> {
        Config::read(self.config.as_deref(), &Config::default())
    }

    pub fn clock(&self) -> Clock {
        self.now.map(|now| Clock::fixed(now.as_second())).unwrap_or_default()
    }

    pub fn open_loader(&self, config: &Config, inboxes: &[String], data: &Path) -> Result<Loader> {
        let inboxes = inboxes.iter().map(|location| bucket(location)).collect::<Result<_, _>>()?;
        let store = Store::open(data, config.settings.environment, self.clock(), config.tuning())?;
        Ok(Loader::new(Arc::new(store), inboxes, PROGRESS.clone()))
    }
}

pub fn bucket(location: &str) -> Result<Bucket, SettingsError> {
    Bucket::open(location).map_err(|error| SettingsError(error.to_string()))
}
