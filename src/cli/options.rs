//! Options that several commands share.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::logging::PROGRESS;
use super::output::Output;
use crate::bucket::Bucket;
use crate::formats::text::Text;
use crate::grpc::client::Target;
use crate::ingest::{Config, Loader};
use crate::model::Clock;
use crate::node::Accounts;
use crate::settings::{SettingsError, parse_duration};
use crate::store::{Extent, Store};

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

#[derive(clap::Args)]
pub struct Reason {
    /// Why, for the audit
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub reason: String,
}

impl Configured {
    pub fn read(&self) -> Result<Config, SettingsError> {
        Config::read(self.config.as_deref(), &Config::default())
    }

    pub fn clock(&self) -> Clock {
        self.now.map(|now| Clock::fixed(now.as_second())).unwrap_or_default()
    }

    pub fn open_loader(&self, config: &Config, inboxes: &[String], data: &Path) -> Result<Loader> {
        if Extent::of(data) == Extent::Served {
            let remedy = "load into another, or serve it with --publish, which fetches the history";
            return Err(SettingsError(format!("{} is a replica's data folder; {remedy}", data.display())).into());
        }
        let inboxes = buckets(inboxes)?;
        Ok(Loader::new(self.open_store(config, data)?, inboxes, PROGRESS.clone()))
    }

    /// Refuses a loader's data folder. Following would replace what only that has: its history, and opt-outs not yet
    /// published.
    pub fn open_replica(&self, config: &Config, data: &Path, accounts: &Accounts) -> Result<Arc<Store>> {
        let (settings, scope) = (&config.settings, accounts.scope(std::slice::from_ref(&config.settings)));
        let store = Store::open_within(data, settings.environment, self.clock(), config.tuning(), &scope)?;
        if !store.is_blank() && Extent::of(data) == Extent::Whole {
            let remedy = "give a replica an empty one";
            return Err(SettingsError(format!("{} is a loader's data folder; {remedy}", data.display())).into());
        }
        store.become_replica()?;
        store.set_scope(scope)?;
        Ok(Arc::new(store))
    }

    pub fn open_store(&self, config: &Config, data: &Path) -> Result<Arc<Store>> {
        Ok(Arc::new(Store::open(data, config.settings.environment, self.clock(), config.tuning())?))
    }
}

pub fn buckets(locations: &[String]) -> Result<Vec<Bucket>, SettingsError> {
    locations.iter().map(|location| bucket(location)).collect()
}

/// The place that a store is published to, or followed from.
pub fn published(location: &str) -> Result<Bucket, SettingsError> {
    let bucket = bucket(location)?;
    if !bucket.at().is_empty() {
        return Err(SettingsError(format!("{location}: only an inbox takes the option at")));
    }
    Ok(bucket)
}

fn bucket(location: &str) -> Result<Bucket, SettingsError> {
    Bucket::open(location).map_err(|error| SettingsError(error.to_string()))
}

/// A file's text, gzipped or not. `-` is standard input.
pub fn open_text(path: &Path) -> Result<Text<'static>> {
    let bytes: Box<dyn Read + Send> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    Ok(Text::open(&path.to_string_lossy(), bytes, u64::MAX)?)
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    let time = parse_duration(text)?;
    if time.is_zero() { Err("the time must be above zero".into()) } else { Ok(time) }
}
