//! Starts a server, wires its parts together, and drains it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::node::{Node, Phase};
use crate::replica::FleetError;
use crate::status::Monitor;
use crate::{grpc, http};

/// How often the phase and the campaigns are reviewed, and the log is checked for whether it needs a snapshot.
const TICK: Duration = Duration::from_millis(250);
const REST_AFTER_FAILED_SNAPSHOT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Addresses {
    pub grpc: SocketAddr,
    pub http: SocketAddr,
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub scan_interval: Duration,
    /// How long it goes on taking calls after it has said that it is not ready.
    pub drain_delay: Duration,
    /// How long calls then have to finish.
    pub drain_deadline: Duration,
    pub max_connection_age: Duration,
}

/// Serves until SIGTERM or SIGINT. `bound` is told where, once it listens.
pub fn run(
    node: Arc<Node>,
    addresses: Addresses,
    timing: Timing,
    bound: impl FnOnce(Addresses) -> Result<()>,
) -> Result<()> {
    raise_file_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(node, addresses, timing, bound));
    // A load may be under way. Its commit is all or nothing, so it is not waited for.
    runtime.shutdown_background();
    result
}

async fn serve(
    node: Arc<Node>,
    addresses: Addresses,
    timing: Timing,
    bound: impl FnOnce(Addresses) -> Result<()>,
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangup = signal(SignalKind::hangup())?;
    // With a handler, a write past the limit on file size fails its load and does not end the process.
    let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let bind = async |address, flag| {
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} ({flag})"))
    };
    let grpc_listener = bind(addresses.grpc, "--listen").await?;
    let http_listener = bind(addresses.http, "--http-listen").await?;
    let addresses = Addresses { grpc: grpc_listener.local_addr()?, http: http_listener.local_addr()? };
    tracing::info!(grpc = %addresses.grpc, http = %addresses.http, "listening");
    bound(addresses)?;

    node.scan_interval.get_or_init(|| timing.scan_interval);
    let monitor = Monitor::new(node.clone());
    let mut grpc = tokio::spawn(grpc::serve(monitor.clone(), grpc_listener, timing.max_connection_age));
    let http = tokio::spawn(http::serve(monitor, http_listener, addresses.grpc));
    let scans = tokio::spawn(keep_scanning(node.clone(), timing.scan_interval, hangup));
    let keep_in_step = |lane: fn(&Node) -> Result<(), FleetError>| {
        let node = node.clone();
        async move { anyhow::Ok(spawn_blocking(move || lane(&node)).await??) }
    };
    tokio::spawn(keep_reviewing_phase(node.clone()));
    tokio::spawn(keep_reviewing_campaigns(node.clone()));
    tokio::spawn(keep_tidying_log(node.clone()));
    tokio::select! {
        Err(error) = keep_in_step(Node::keep_log_in_step) => return Err(error),
        Err(error) = keep_in_step(Node::keep_feeds_in_step) => return Err(error),
        ended = &mut grpc => return ended?,
        ended = http => ended?,
        ended = scans => return ended?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    tracing::info!("draining");
    node.enter(Phase::Draining);
    sleep(timing.drain_delay).await;
    node.enter(Phase::Closing);
    timeout(timing.drain_deadline, grpc).await.unwrap_or_else(|_| {
        tracing::warn!("calls were still open at the deadline");
        Ok(Ok(()))
    })?
}

async fn keep_scanning(node: Arc<Node>, interval: Duration, mut hangup: Signal) -> Result<()> {
    let starting = node.clone();
    spawn_blocking(move || starting.start()).await?;
    // The first scan, and one that SIGHUP asks for, do not wait for files that may still be being written.
    let mut is_timed = false;
    loop {
        let node = node.clone();
        // A panic has been logged, and has committed nothing. Lookups must outlive it.
        let _ = spawn_blocking(move || node.scan_every(is_timed.then_some(interval))).await;
        is_timed = timeout(interval, hangup.recv()).await.is_err();
    }
}

async fn keep_reviewing_campaigns(node: Arc<Node>) {
    loop {
        sleep(TICK).await;
        let node = node.clone();
        let _ = spawn_blocking(move || node.review_campaigns()).await;
    }
}

async fn keep_reviewing_phase(node: Arc<Node>) {
    loop {
        sleep(TICK).await;
        node.review_phase();
    }
}

async fn keep_tidying_log(node: Arc<Node>) {
    loop {
        let store = node.store().clone();
        let tidy = move || {
            // The allocator gives freed memory back only while it is in use, so an idle server would keep a snapshot's.
            mimalloc::collect(false);
            store.log().tidy()
        };
        if let Ok(Err(error)) = spawn_blocking(tidy).await {
            tracing::warn!(%error, "the log has to wait for its snapshot");
            sleep(REST_AFTER_FAILED_SNAPSHOT).await;
        } else {
            sleep(TICK).await;
        }
    }
}

/// The usual soft limit of 1,024 is below the bound on connections, and connections must not starve the loader of files.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
