//! Runs `segmentd serve` as a process, with an inbox and a data folder of its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::thread::CpuSet;
use segmentd::grpc::client::Target;
use segmentd::grpc::proto::admin_service_client::AdminServiceClient;
use segmentd::grpc::proto::{Delivery, DeliveryState, EraseRequest, ReloadRequest};
use segmentd::model::Day;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::machine::Process;
use crate::s3_server::S3Server;
use crate::{Options, inputs};

const TOKEN: &str = "a-token-of-the-usual-length-for-a-benchmark-0123";

/// What outlasts a restart. It is deleted when dropped.
pub struct Site {
    folder: TempDir,
    options: Options,
    arguments: Vec<String>,
    /// Whether, from the next start, every lookup must carry a token.
    pub requires_token: bool,
    /// Any other settings, from the next start.
    pub settings: String,
    /// What it is a replica of, if it does not load its inbox.
    pub follows: Option<PathBuf>,
    /// The one S3 server that it may reach.
    pub s3: Option<Arc<S3Server>>,
    pub http_listen: String,
}

pub struct Server {
    pub process: Process,
    pub address: String,
    pub target: Target,
}

pub type Admin = AdminServiceClient<Channel>;

/// What one scan cost.
pub struct Scan {
    pub rows: u64,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_anonymous_bytes: f64,
}

impl Site {
    /// `arguments` are added to those of `serve`.
    pub fn new(options: &Options, arguments: Vec<String>) -> Result<Site> {
        let folder = tempfile::tempdir_in(&options.cache)?;
        let site = Site {
            folder,
            options: options.clone(),
            arguments,
            requires_token: false,
            settings: String::new(),
            follows: None,
            s3: None,
            http_listen: "127.0.0.1:0".into(),
        };
        fs::create_dir(site.inbox())?;
        Ok(site)
    }

    pub fn inbox(&self) -> PathBuf {
        self.folder.path().join("inbox")
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Replaces the inbox's files. Another link to an earlier day's file would make that one look changed too.
    pub fn deliver(&self, kept: &Path, day: Day) -> Result<()> {
        fs::remove_dir_all(self.inbox())?;
        inputs::deliver(kept, &self.inbox(), day)
    }

    /// Starts the server with nothing to serve, and measures its load of a kept folder that has this many rows.
    pub async fn load(&self, kept: &Path, day: Day, rows: u64, cores: &CpuSet) -> Result<(Server, Scan)> {
        let server = self.start(cores).await?;
        // This waits out the scan at start, which must not find the files.
        server.scan(0).await?;
        self.deliver(kept, day)?;
        let scan = server.scan(rows).await?;
        Ok((server, scan))
    }

    /// Returns once the server is serving.
    pub async fn start(&self, cores: &CpuSet) -> Result<Server> {
        let mut command = Command::new(&self.options.segmentd);
        command.args(["serve", "--listen", "127.0.0.1:0", "--http-listen", &self.http_listen, "--json"]);
        // The benchmark's client does not reconnect, and a steady load outlasts the usual age.
        command.args(["--scan-interval", "24h", "--max-connection-age", "24h"]).args(&self.arguments);
        match &self.follows {
            Some(published) => command.arg("--follow").arg(published),
            None => command.arg("--inbox").arg(self.inbox()),
        };
        command.arg("--data").arg(self.data());
        self.s3.iter().for_each(|s3| _ = s3.configure(&mut command));
        let (path, mut settings) = (self.folder.path().join("segmentd.toml"), self.settings.clone());
        if self.requires_token {
            let hash = hex::encode(Sha256::digest(TOKEN));
            settings += &format!("\n[clients.adserver]\ntoken_sha256 = ['{hash}']\naccounts = ['*']\n");
        }
        if !settings.is_empty() {
            fs::write(&path, settings)?;
            command.arg("--config").arg(path);
        }
        // A replica may run beside its loader, and one build beside another.
        let name = if self.follows.is_some() { "replica" } else { self.options.build };
        let log = self.options.cache.join(format!("{name}.log"));
        let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(File::create(&log)?), cores)?;

        let see_log = || format!("segmentd did not start; see {}", log.display());
        let address = bound_address(&mut process).with_context(see_log)?;
        let target = Target::plain(&address).with_token(if self.requires_token { TOKEN } else { "" });
        let serving = async || {
            let health = HealthClient::new(target.channel().await?).check(HealthCheckRequest::default()).await?;
            ensure!(health.get_ref().status() == ServingStatus::Serving, "not serving");
            Ok(())
        };
        process.until_ready(serving).await.with_context(see_log)?;
        Ok(Server { process, address, target })
    }
}

impl Server {
    pub async fn admin(&self) -> Result<Admin> {
        Ok(AdminServiceClient::new(self.target.channel().await?).max_decoding_message_size(usize::MAX))
    }

    /// Has the inbox scanned, and returns once that is durable and served. Every delivery must apply cleanly.
    pub async fn reload(&self) -> Result<u64> {
        Ok(self.reload_allowing(&[DeliveryState::Applied]).await?.iter().map(|delivery| delivery.rows).sum())
    }

    /// Like [`Server::reload`], for deliveries that may end in any of these states. It returns all but the taxonomies.
    pub async fn reload_allowing(&self, states: &[DeliveryState]) -> Result<Vec<Delivery>> {
        let mut scan = self.admin().await?.reload(ReloadRequest {}).await?.into_inner();
        ensure!(scan.errors.is_empty(), "the scan failed: {:?}", scan.errors);
        for delivery in &scan.deliveries {
            ensure!(states.contains(&delivery.state()) && delivery.bad_rows == 0, "not clean: {delivery:?}");
        }
        scan.deliveries.retain(|delivery| !delivery.path.contains("taxonomy"));
        Ok(scan.deliveries)
    }

    /// Measures [`Server::reload`], which must read this many rows of listeners or pings.
    pub async fn scan(&self, rows: u64) -> Result<Scan> {
        let cpu_before = self.process.cpu_seconds()?;
        let timed = async {
            let started = Instant::now();
            let read = self.reload().await?;
            ensure!(read == rows, "the scan read {read} rows, and not {rows}");
            Ok(started.elapsed().as_secs_f64())
        };
        let (seconds, peak_anonymous_bytes) = self.process.peak_anonymous(timed).await?;
        Ok(Scan { rows, seconds, cpu_seconds: self.process.cpu_seconds()? - cpu_before, peak_anonymous_bytes })
    }

    pub async fn stop(self) -> Result<()> {
        // Off this thread, so that the client's connections can close and the server need not wait for them.
        tokio::task::spawn_blocking(|| self.process.stop()).await?
    }
}

/// Reads the gRPC address from the first line that a server prints, which must be to a pipe.
pub fn bound_address(process: &mut Process) -> Result<String> {
    let mut line = String::new();
    BufReader::new(process.0.stdout.as_mut().expect("stdout is piped")).read_line(&mut line)?;
    let bound: serde_json::Value = serde_json::from_str(&line).unwrap_or_default();
    Ok(bound["grpc"].as_str().context("it printed no address")?.to_owned())
}

/// Opts listeners out with one call, which must take every id.
pub async fn erase(mut admin: Admin, ids: Vec<String>) -> Result<()> {
    let count = ids.len() as u64;
    let erased = admin.erase(EraseRequest { ids, ..Default::default() }).await?.into_inner().erased;
    ensure!(erased == count, "{erased} ids were erased, and not {count}");
    Ok(())
}
