//! Measures segmentd on workloads unlike the reference one, to show what is out of line with it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use segmentd::generate::{Deliveries, Export, Feed, SegmentsEach, Shape, Workload, groundtruth};
use segmentd::model::IdType;
use serde_json::{Value, json};

use crate::Options;
use crate::grpc_load::{self, Call};
use crate::inputs::{self, KEPT_DAY, now};
use crate::machine::{Cores, pin};
use crate::report::{self, MIB};
use crate::samples::{Samples, rounded};
use crate::server::{Scan, Server, Site};
use crate::truth::Truth;

pub const DAYS: u16 = 35;
const PLACES: u32 = 100_000;
/// How many files, each of another 1% of the listeners, fill the live map. One more would be merged.
const LIVE_FILES: u64 = 12;

const LOAD: &str = "Load, s";
const ROWS: &str = "Rows a second";
const CORES: &str = "Cores used";
const ANONYMOUS: &str = "Peak anonymous MiB";
const RESIDENT: &str = "Resident MiB";
const RESCAN: &str = "Idle scan, ms";
const RESTART: &str = "Restart, ms";
const BATCH: &str = "Batch ids a CPU second";
const LOOKUP: &str = "Lookups a CPU second";
const COMMAND: &str = "Command, ms";

#[derive(clap::Args)]
pub struct Args {
    /// The workloads to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Case {
    Reference,
    /// The reference rows, with `check`, `status` and `lookup` from the command line
    Commands,
    /// The reference rows in one file
    OneFile,
    /// The reference rows as LiveRamp's
    Liveramp,
    /// The reference memberships, spread over 35 daily LiveRamp files
    #[value(name = "liveramp-35-days")]
    LiverampDays,
    /// The reference rows as a team's own gzipped CSV
    OwnCsv,
    OwnJsonl,
    OwnParquet,
    /// The reference memberships in Parquet, each in a row of its own, and each listener's spread over four files
    OwnRows,
    /// A ping for each listener, among 100,000 places
    Groundtruth,
    #[value(name = "1000-listeners")]
    Tiny,
    #[value(name = "1-segment")]
    OneSegment,
    /// A twenty-fifth of the listeners, with 500 segments each
    #[value(name = "500-segments")]
    ManySegments,
    #[value(name = "200000-segment-ids")]
    ManyIds,
    /// A fifth of the listeners, with segment ids of 58 bytes
    LongIds,
    Cookies,
    Ips,
    #[value(name = "90-percent-misses")]
    Misses,
    /// A tenth of the listeners, each in all of one account's 10 feeds
    #[value(name = "10-feeds")]
    TenFeeds,
    /// One account's 100 feeds, each with another hundredth of the listeners
    #[value(name = "100-feeds")]
    HundredFeeds,
    /// After 12 scans that each change another 1% of the listeners. The load's figures are the last scan's
    LiveMap,
    /// Each of 1,000 listeners
    #[value(name = "1000-feeds")]
    SmallFeeds,
    /// Of one row each, in 100 feeds
    #[value(name = "50000-files")]
    ManyFiles,
}

/// Returns the tables, and every round's figures as JSON.
pub async fn run(options: &Options, args: &Args, cores: &Cores) -> Result<(String, Value)> {
    let cases = if args.cases.is_empty() { Case::value_variants() } else { &args.cases };
    let trials = cases.iter().map(|&case| Trial::new(options, case)).collect::<Result<Vec<_>>>()?;
    let mut samples = Samples::default();
    for _ in 0..options.rounds {
        for trial in &trials {
            trial.measure(options, cores, &mut samples).await?;
        }
    }

    let columns = [LOAD, ROWS, CORES, ANONYMOUS, RESIDENT, RESCAN, RESTART, BATCH, LOOKUP];
    let mut table = report::table(&[&[""], &columns[..]].concat());
    for Trial { name, .. } in &trials {
        let figures = columns.map(|measure| samples.median(measure, name).map(rounded).unwrap_or_default());
        table.add_row([name].into_iter().chain(&figures));
    }
    let mut text = table.to_string();
    let command = |name| Some(format!("\n`segmentd {name}`: {} ms", rounded(samples.median(COMMAND, name)?)));
    text.extend(["check", "status", "lookup", "export"].into_iter().filter_map(command));
    Ok((text, json!({ "samples": samples })))
}

/// A case, with its files.
pub struct Trial {
    case: Case,
    name: String,
    pub truth: Truth,
    files: PathBuf,
    rows: u64,
}

impl Trial {
    pub fn new(options: &Options, case: Case) -> Result<Trial> {
        let name = case.to_possible_value().expect("no case is hidden").get_name().to_owned();
        let truth = case.truth(options.listeners)?;
        let reference_files = matches!(case, Case::Commands | Case::Misses | Case::LiveMap);
        let folder = format!("{}-{}", if reference_files { "reference" } else { &name }, options.listeners);
        let files = inputs::kept(&options.cache, &folder, |inbox| case.write(&truth, inbox))?;
        let (workload, listeners) = (&truth.workload, truth.workload.shape().listeners);
        let rows = match case {
            Case::LiverampDays => (0..listeners).map(|n| workload.segment_count(n).min(DAYS.into()) as u64).sum(),
            Case::OwnRows => (0..listeners).map(|n| workload.segment_count(n) as u64).sum(),
            Case::HundredFeeds => listeners,
            _ => listeners * case.feeds().len() as u64,
        };
        Ok(Trial { case, name, truth, files, rows })
    }

    /// Starts an empty server and loads it.
    pub async fn load(&self, options: &Options, cores: &Cores) -> Result<(Site, Server, Scan)> {
        let mut arguments = vec!["--now".into(), now()];
        if self.case == Case::Groundtruth {
            arguments.extend(["--config".into(), self.files.join(".settings.toml").display().to_string()]);
        }
        let site = Site::new(options, arguments)?;
        let (server, scan) = site.load(&self.files, KEPT_DAY, self.rows, &cores.all).await?;
        Ok((site, server, scan))
    }

    async fn measure(&self, options: &Options, cores: &Cores, samples: &mut Samples) -> Result<()> {
        let (site, server, mut scan) = self.load(options, cores).await?;
        if self.case == Case::LiveMap {
            let Truth { workload, feeds, .. } = &self.truth;
            for file in 0..LIVE_FILES {
                let changed = (file..workload.shape().listeners).step_by(100);
                let rows = changed.clone().map(|listener| (listener, vec![workload.added_segment(listener)]));
                Deliveries::new(workload, &site.inbox(), &feeds[0], KEPT_DAY).additions(file as u32 + 1, rows)?;
                scan = server.scan(changed.count() as u64).await?;
            }
        }
        samples.add(LOAD, &self.name, scan.seconds);
        samples.add(ROWS, &self.name, scan.rows as f64 / scan.seconds);
        samples.add(CORES, &self.name, scan.cpu_seconds / scan.seconds);
        samples.add(ANONYMOUS, &self.name, scan.peak_anonymous_bytes / MIB);
        samples.add(RESCAN, &self.name, server.scan(0).await?.seconds * 1e3);
        if self.case == Case::Commands {
            self.time_commands(options, &site, &server, samples)?;
        }
        // Which places a listener visited is known only to the generator of the pings.
        let calls: &[_] = match self.case {
            Case::Groundtruth => &[],
            _ => &[(BATCH, Call::BATCH), (LOOKUP, Call::LOOKUP)],
        };
        for &(_, call) in calls.iter().take(1) {
            grpc_load::run(&server, &self.truth, call, options.round_time() / 2).await?;
        }
        samples.add(RESIDENT, &self.name, server.process.resident_bytes()? / MIB);
        server.stop().await?;

        let started = Instant::now();
        let server = site.start(&cores.all).await?;
        samples.add(RESTART, &self.name, started.elapsed().as_secs_f64() * 1e3);
        server.stop().await?;

        let server = site.start(&cores.server).await?;
        server.scan(0).await?;
        let _pinned = pin(&cores.client)?;
        for &(measure, call) in calls {
            let time = options.round_time();
            let rate = grpc_load::warm_rate(&server, &self.truth, call, self.case.warm_up(time), time).await?;
            samples.add(measure, &self.name, rate.ids_a_cpu_second);
        }
        Ok(())
    }

    fn time_commands(&self, options: &Options, site: &Site, server: &Server, samples: &mut Samples) -> Result<()> {
        let (account, id) = (self.truth.feeds[0].owner(), self.truth.workload.id(0));
        let commands: [&[&str]; 4] = [
            &["check", "--now", &now(), &site.inbox().display().to_string()],
            &["status", "--server", &server.address],
            &["lookup", "--server", &server.address, "--account", &account, &id],
            &["export", "--server", &server.address, &id],
        ];
        for arguments in commands {
            let started = Instant::now();
            let status = Command::new(&options.segmentd).args(arguments).stdout(Stdio::null()).status()?;
            ensure!(status.success(), "segmentd {} failed: {status}", arguments[0]);
            samples.add(COMMAND, arguments[0], started.elapsed().as_secs_f64() * 1e3);
        }
        Ok(())
    }
}

impl Case {
    /// How long a server is called before a round of this length.
    pub fn warm_up(self, round: Duration) -> Duration {
        // A server may need some calls to learn how best to search so many feeds.
        if self == Case::HundredFeeds { Duration::from_secs(1) } else { round / 4 }
    }

    fn truth(self, listeners: u64) -> Result<Truth> {
        let reference = Shape { listeners, ..Shape::default() };
        let shape = match self {
            Case::Tiny => Shape { listeners: 1_000, ..reference },
            Case::OneSegment => Shape { segments_each: SegmentsEach::Fixed(1), ..reference },
            Case::ManySegments => {
                Shape { listeners: listeners / 25, segments_each: SegmentsEach::Fixed(500), ..reference }
            }
            Case::ManyIds => Shape { segment_ids: 200_000, ..reference },
            Case::LongIds => Shape { listeners: listeners / 5, long_ids: true, ..reference },
            Case::Cookies => Shape { id_type: IdType::Cookie, ..reference },
            Case::Ips => Shape { id_type: IdType::Ip, ..reference },
            Case::TenFeeds => Shape { listeners: listeners / 10, ..reference },
            Case::SmallFeeds => Shape { listeners: 1_000, segment_ids: 500, ..reference },
            Case::ManyFiles => Shape { listeners: 500, segment_ids: 500, ..reference },
            _ => reference,
        };
        let mut feeds = self.feeds();
        let account = feeds[0].owner();
        feeds.retain(|feed| feed.owner() == account);
        let truth = Truth::new(Workload::new(shape)?, feeds);
        Ok(match self {
            Case::HundredFeeds => Truth { split: true, ..truth },
            Case::Misses => Truth { hit_ratio: 0.1, ..truth },
            Case::LiveMap => Truth { changed: |listener| listener % 100 < LIVE_FILES, ..truth },
            _ => truth,
        })
    }

    fn feeds(self) -> Vec<Feed> {
        let triton = |provider: u32, publisher: u32| Feed::Triton {
            provider: format!("Provider{provider}"),
            publisher: publisher.to_string(),
        };
        match self {
            Case::Liveramp | Case::LiverampDays => vec![Feed::liveramp()],
            Case::OwnCsv | Case::OwnJsonl | Case::OwnParquet | Case::OwnRows => vec![Feed::own()],
            Case::Groundtruth => vec![Feed::groundtruth()],
            Case::TenFeeds => (0..10).map(|provider| triton(provider, 0)).collect(),
            Case::HundredFeeds => (0..100).map(|provider| triton(provider, 0)).collect(),
            Case::SmallFeeds => (0..1_000).map(|publisher| triton(0, publisher)).collect(),
            Case::ManyFiles => (0..100).map(|publisher| triton(0, publisher)).collect(),
            _ => vec![Feed::triton()],
        }
    }

    fn write(self, truth: &Truth, inbox: &Path) -> Result<()> {
        let workload = &*truth.workload;
        let &Shape { listeners, seed, .. } = workload.shape();
        for feed in &self.feeds() {
            let deliveries = Deliveries::new(workload, inbox, feed, KEPT_DAY);
            match (self, feed) {
                (_, Feed::GroundTruth { partner }) => {
                    let id = |listener| workload.id_value(listener);
                    groundtruth::write(inbox, partner, KEPT_DAY, listeners, PLACES, seed, &id, listeners / 5)?;
                    fs::write(inbox.join(".places.geojson"), groundtruth::places_geojson(PLACES, seed))?;
                    fs::write(inbox.join(".settings.toml"), "[groundtruth]\nplaces = \".places.geojson\"\n")?;
                }
                (Case::LiverampDays, _) => {
                    deliveries.taxonomy()?;
                    for age in 0..DAYS {
                        let row = |listener| Some((listener, ranks_of_day(workload, listener, age)?));
                        Deliveries { day: KEPT_DAY.minus(age), ..deliveries }
                            .additions(1, (0..listeners).filter_map(row))?;
                    }
                }
                (Case::OwnJsonl, _) => _ = Deliveries { export: Export::Jsonl, ..deliveries }.full(4)?,
                (Case::OwnParquet, _) => _ = Deliveries { export: Export::Parquet, ..deliveries }.full(4)?,
                (Case::OwnRows, _) => _ = Deliveries { export: Export::ParquetRows, ..deliveries }.full(4)?,
                (Case::HundredFeeds, _) => _ = deliveries.taxonomy()?,
                (Case::OneFile | Case::Tiny | Case::SmallFeeds, _) => _ = deliveries.full(1)?,
                (Case::ManyFiles, _) => _ = deliveries.full(listeners as u32)?,
                _ => _ = deliveries.full(4)?,
            }
        }
        if truth.split {
            write_split(truth, inbox)?;
        }
        Ok(())
    }
}

/// The listener's row in the daily LiveRamp file of this age, if it has one there.
pub fn ranks_of_day(workload: &Workload, listener: u64, age: u16) -> Option<Vec<u32>> {
    let skipped = (listener + u64::from(age)) as usize % usize::from(DAYS);
    let ranks = || workload.segments(listener).into_iter().skip(skipped).step_by(DAYS.into()).collect();
    (skipped < workload.segment_count(listener)).then(ranks)
}

/// Writes the listeners as volumes of the first feed, and makes each volume the only one of a feed.
fn write_split(truth: &Truth, inbox: &Path) -> Result<()> {
    let Truth { workload, feeds, .. } = truth;
    let volumes = Deliveries::new(workload, inbox, &feeds[0], KEPT_DAY).listeners(feeds.len() as u32)?;
    let first = volumes[0].strip_prefix(inbox)?.to_string_lossy();
    for (provider, volume) in volumes.iter().enumerate().skip(1) {
        let path = inbox.join(first.replace("/Provider0/", &format!("/Provider{provider}/")));
        fs::create_dir_all(path.with_file_name(""))?;
        fs::rename(volume, path)?;
    }
    Ok(())
}
