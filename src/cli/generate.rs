//! `segmentd generate`: writes a seeded synthetic inbox.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;

use super::output::{Output, counted};
use crate::generate::{Deliveries, Export, Feed, SegmentsEach, Shape, Workload, events, ghz, groundtruth};
use crate::model::{Day, IdType};
use crate::settings::SettingsError;

// Dot files, so that a scan of the inbox passes over them.
const PLACES_FILE: &str = ".places.geojson";
const SETTINGS_FILE: &str = ".settings.toml";

#[derive(clap::Args)]
pub struct Args {
    /// The inbox to write to. Files of the same names are replaced
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    population: Population,
    /// Whose files to write
    #[arg(long, value_enum, default_value_t = Partner::Triton)]
    partner: Partner,
    /// The feed to write, in place of the partner's default: triton/Acme/12345, liveramp/shoes, groundtruth/acme or
    /// own/customers
    #[arg(long, conflicts_with = "partner")]
    feed: Vec<Feed>,
    /// The format of a team's own files
    #[arg(long, value_enum, default_value_t)]
    format: Export,
    /// Date the files by this time, and not today
    #[arg(long, value_name = "RFC3339")]
    now: Option<Timestamp>,
    /// How many files the listeners are split over
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..1000))]
    volumes: u32,
    /// Write only an incremental file, which adds a segment to this share of the listeners, such as 0.01
    #[arg(long, value_name = "SHARE", value_parser = share)]
    incremental: Option<f64>,
    /// GroundTruth's pings [default: 5 for each listener]
    #[arg(long, value_name = "N")]
    pings: Option<u64>,
    /// GroundTruth's places
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    places: u32,
    /// Also write the listeners to this file, as rows for `segmentd write --file`
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Also write a data file for each of ghz's calls to this folder
    #[arg(long, value_name = "DIR")]
    ghz: Option<PathBuf>,
    /// How many listeners each of ghz's data files asks for
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    ghz_ids: u32,
    /// The share of those that are in the files
    #[arg(long, value_name = "SHARE", default_value_t = 1.0, value_parser = share)]
    hit_ratio: f64,
    /// How many campaigns to write beside them, for Match
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=100_000))]
    ghz_campaigns: u32,
    #[command(flatten)]
    output: Output,
}

/// The options that decide who the listeners are. `loadtest` needs the same ones as `generate` had.
#[derive(clap::Args)]
pub struct Population {
    /// How many listeners the files have. The reference workload has 10000000
    #[arg(long, value_name = "N")]
    listeners: u64,
    /// The same seed gives the same listeners
    #[arg(long, value_name = "N", default_value_t = Shape::default().seed)]
    seed: u64,
    /// The mean number of segments a listener
    #[arg(long, value_name = "N", default_value_t = 20)]
    segments: usize,
    /// Give every listener exactly that many
    #[arg(long)]
    fixed: bool,
    /// How many segments the taxonomy has
    #[arg(long, value_name = "N", default_value_t = Shape::default().segment_ids)]
    segment_ids: usize,
    /// Make segment ids long text, and not six digits
    #[arg(long)]
    long_ids: bool,
    /// The listeners' type of id: gaid, idfa, cookie or ip
    #[arg(long, value_name = "TYPE", default_value = "gaid", value_parser = id_type)]
    id_type: IdType,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let workload = args.population.workload()?;
    let feeds = if args.feed.is_empty() { args.partner.feeds() } else { args.feed.clone() };
    let day = Day::of_unix_s(args.now.unwrap_or_else(Timestamp::now).as_second());
    let has_pings = feeds.iter().any(|feed| matches!(feed, Feed::GroundTruth { .. }));
    let ghz_feed = feeds.iter().find(|feed| !matches!(feed, Feed::GroundTruth { .. }));
    let has_own = feeds.iter().any(|feed| matches!(feed, Feed::Own { .. }));
    let refuse_if = |wrong: bool, why: &str| if wrong { Err(SettingsError(why.into())) } else { Ok(()) };
    for feed in &feeds {
        feed.takes(&workload.shape().id_type).map_err(SettingsError)?;
    }
    refuse_if(has_pings && args.incremental.is_some(), "GroundTruth has no incremental files")?;
    refuse_if(has_own && args.incremental.is_some(), "a team's own feed has no incremental files")?;
    refuse_if(args.ghz.is_some() && ghz_feed.is_none(), "--ghz needs a feed that is not GroundTruth's")?;

    let mut written = Written {
        inbox: args.out.clone(),
        day,
        feeds: Vec::new(),
        settings: None,
        events: args.events.clone(),
        ghz: Vec::new(),
    };
    for feed in &feeds {
        let rows = write_feed(&args, &workload, feed, day)?;
        written.feeds.push(WrittenFeed { feed: feed.to_string(), account: feed.owner(), rows, id: workload.id(0) });
    }
    if has_pings {
        written.settings = Some(write_settings(&args, &feeds, workload.shape().seed)?);
    }
    if let Some(path) = &args.events {
        events::write_rows(path, &workload)?;
    }
    if let (Some(folder), Some(feed)) = (&args.ghz, ghz_feed) {
        written.ghz =
            ghz::write(folder, &workload, feed, args.ghz_ids as usize, args.hit_ratio, args.ghz_campaigns as usize)?;
    }
    args.output.print(&written, Written::text)?;
    Ok(ExitCode::SUCCESS)
}

/// Reads a number from 0 to 1.
pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("a share is a number from 0 to 1")
}

impl Population {
    pub fn workload(&self) -> Result<Workload, SettingsError> {
        let each = if self.fixed { SegmentsEach::Fixed } else { SegmentsEach::Mean };
        Workload::new(Shape {
            listeners: self.listeners,
            seed: self.seed,
            segments_each: each(self.segments),
            segment_ids: self.segment_ids,
            long_ids: self.long_ids,
            id_type: self.id_type.clone(),
        })
        .map_err(|error| SettingsError(error.to_string()))
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Partner {
    Triton,
    Liveramp,
    Groundtruth,
    /// A team's own audiences
    Own,
    /// The three partners
    All,
}

impl Partner {
    fn feeds(self) -> Vec<Feed> {
        match self {
            Partner::Triton => vec![Feed::triton()],
            Partner::Liveramp => vec![Feed::liveramp()],
            Partner::Groundtruth => vec![Feed::groundtruth()],
            Partner::Own => vec![Feed::own()],
            Partner::All => vec![Feed::triton(), Feed::liveramp(), Feed::groundtruth()],
        }
    }
}

#[derive(Serialize)]
struct Written {
    inbox: PathBuf,
    day: Day,
    feeds: Vec<WrittenFeed>,
    settings: Option<PathBuf>,
    events: Option<PathBuf>,
    ghz: Vec<PathBuf>,
}

#[derive(Serialize)]
struct WrittenFeed {
    feed: String,
    account: String,
    rows: u64,
    /// A listener to try.
    id: String,
}

impl Written {
    fn text(&self) -> Vec<String> {
        let mut lines = vec![format!("Wrote to {}, dated {}:", self.inbox.display(), self.day)];
        lines.extend(self.feeds.iter().map(|feed| format!("  {}: {}", feed.feed, counted(feed.rows, "row"))));
        lines.extend(self.events.iter().chain(&self.ghz).map(|path| format!("Wrote {}", path.display())));
        let config = self.settings.as_ref().map(|path| format!(" --config {}", path.display())).unwrap_or_default();
        lines.push("Try:".into());
        lines.push(format!("  segmentd serve --inbox {} --data data{config}", self.inbox.display()));
        lines.push(format!("  segmentd lookup --account {} {}", self.feeds[0].account, self.feeds[0].id));
        if let Some(path) = &self.events {
            lines.push(format!("  segmentd write {} --file {}", events::FEED, path.display()));
        }
        lines
    }
}

fn id_type(name: &str) -> Result<IdType, &'static str> {
    IdType::parse(name.as_bytes()).ok_or("a type is a word such as gaid, idfa, cookie or ip")
}

/// Returns the number of rows written.
fn write_feed(args: &Args, workload: &Workload, feed: &Feed, day: Day) -> Result<u64> {
    let &Shape { listeners, seed, .. } = workload.shape();
    let rows = match (feed, args.incremental) {
        (Feed::GroundTruth { .. }, _) => args.pings.unwrap_or(5 * listeners),
        (_, Some(share)) => workload.changed(share).len() as u64,
        (_, None) => listeners,
    };
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {human_pos}/{human_len} rows, {eta} left")?;
    let bar =
        ProgressBar::new(rows).with_style(style).with_prefix(feed.to_string()).with_finish(ProgressFinish::AndClear);
    let deliveries =
        Deliveries { workload, inbox: &args.out, feed, day, export: args.format, progress: &|rows| bar.inc(rows) };
    match (feed, args.incremental) {
        (Feed::GroundTruth { partner }, _) => {
            let id = |listener| {
                bar.inc(1);
                workload.id_value(listener)
            };
            groundtruth::write(&args.out, partner, day, rows, args.places, seed, &id, listeners)?;
        }
        (_, Some(share)) => drop(deliveries.incremental(share, 1)?),
        (_, None) => drop(deliveries.full(args.volumes)?),
    }
    Ok(rows)
}

/// Writes the places, and settings that name them and let the first feed's owner see every feed.
fn write_settings(args: &Args, feeds: &[Feed], seed: u64) -> Result<PathBuf> {
    let write = |name: &str, text: String| {
        let path = args.out.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        anyhow::Ok(path)
    };
    write(PLACES_FILE, groundtruth::places_geojson(args.places, seed))?;
    let account = toml::Value::from(feeds[0].owner());
    let feeds = toml::Value::from(feeds.iter().map(Feed::to_string).collect::<Vec<_>>());
    write(
        SETTINGS_FILE,
        format!("[accounts.{account}]\nfeeds = {feeds}\n\n[groundtruth]\nplaces = \"{PLACES_FILE}\"\n"),
    )
}
