//! Keeps Valkey or memcached busy with one kind of read, and checks the answers as `grpc_load` does. It speaks their
//! protocols itself, to be as light a client as it can.

use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use segmentd::generate::Workload;
use segmentd::loadtest::open_loop::{self, Outcome};
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::grpc_load::{BATCH_IDS, BATCHES_IN_FLIGHT, CALLS_IN_FLIGHT, CHECK_EVERY, PACED_RATE};
use crate::machine::Process;
use crate::plain_client::Connection;
use crate::report::MEMCACHED;
use crate::valkey::Layout;
use crate::{memcached, resp};

/// A running Valkey or memcached.
pub struct Peer {
    pub store: Store,
    pub process: Process,
    pub address: SocketAddr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    Valkey(Layout),
    Memcached,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Get,
    Mget,
    Smembers,
    Smismember,
    /// memcached's `get`, with all of a write's keys.
    TextGet,
    /// memcached's `mg`, one for each key.
    MetaGet,
}

/// A way to read: each connection sends `depth` ids at once, and waits for their answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Read {
    pub command: Command,
    pub connections: usize,
    pub depth: usize,
}

/// A listener that is asked about, and how closely its answer is checked.
#[derive(Clone, Copy)]
pub struct Asked {
    pub listener: u64,
    pub in_full: bool,
}

impl Peer {
    /// Its resident memory, shared among this many listeners.
    pub fn bytes_each(&self, listeners: u64) -> Result<f64> {
        Ok(self.process.resident_bytes()? / listeners as f64)
    }
}

impl Command {
    pub fn name(self) -> &'static str {
        match self {
            Command::Get => "GET",
            Command::Mget => "MGET",
            Command::Smembers => "SMEMBERS",
            Command::Smismember => "SMISMEMBER",
            Command::TextGet => "get",
            Command::MetaGet => "mg",
        }
    }

    pub fn store(self) -> Store {
        match self {
            Command::Get | Command::Mget => Store::Valkey(Layout::Strings),
            Command::Smembers | Command::Smismember => Store::Valkey(Layout::Sets),
            Command::TextGet | Command::MetaGet => Store::Memcached,
        }
    }

    pub const fn pipelined(self) -> Read {
        Read { command: self, connections: BATCHES_IN_FLIGHT, depth: BATCH_IDS }
    }

    pub const fn on_one_connection(self) -> Read {
        Read { command: self, connections: 1, depth: CALLS_IN_FLIGHT }
    }

    pub const fn singly(self) -> Read {
        Read { command: self, connections: CALLS_IN_FLIGHT, depth: 1 }
    }
}

impl Read {
    /// Who its figures are of, in the report.
    pub fn name(self) -> String {
        let pipelined = self.depth > 1 && !matches!(self.command, Command::Mget | Command::TextGet);
        let name = format!("{}{}", if pipelined { "pipelined " } else { "" }, self.command.name());
        if self.command.store() == Store::Memcached { format!("{MEMCACHED}, {name}") } else { name }
    }
}

/// A listener's value where values are strings: its segments' 16-bit ranks.
pub fn packed(workload: &Workload, listener: u64) -> Vec<u8> {
    workload.segments(listener).into_iter().flat_map(|rank| (rank as u16).to_le_bytes()).collect()
}

/// Reads for this long, and returns how many ids were answered.
pub async fn run(address: SocketAddr, workload: &Arc<Workload>, read: Read, time: Duration) -> Result<u64> {
    let mut askers = JoinSet::new();
    let end = Instant::now() + time;
    for _ in 0..read.connections {
        let mut asker = Asker::new(address, workload).await?;
        askers.spawn(async move {
            while Instant::now() < end {
                asker.read(read.command, read.depth).await?;
            }
            anyhow::Ok(asker.answered)
        });
    }
    askers.join_all().await.into_iter().sum()
}

/// Reads one id at a time on a fixed schedule, through a pool of connections.
pub async fn paced(address: SocketAddr, workload: &Arc<Workload>, command: Command, time: Duration) -> Result<Outcome> {
    let mut pool = Vec::new();
    for _ in 0..CALLS_IN_FLIGHT {
        pool.push(Arc::new(Mutex::new(Asker::new(address, workload).await?)));
    }
    let ask = |nth: u64| {
        let asker = pool[nth as usize % pool.len()].clone();
        async move { asker.lock().await.read(command, 1).await.map(|()| 1) }
    };
    Ok(open_loop::run(PACED_RATE, time, pending(), ask).await)
}

struct Asker {
    connection: Connection,
    workload: Arc<Workload>,
    rng: Rng,
    answered: u64,
}

impl Asker {
    async fn new(address: SocketAddr, workload: &Arc<Workload>) -> Result<Asker> {
        Ok(Asker {
            connection: Connection::open(address).await?,
            workload: workload.clone(),
            rng: Rng::new(),
            answered: 0,
        })
    }

    async fn read(&mut self, command: Command, depth: usize) -> Result<()> {
        let Asker { connection, workload, rng, answered } = self;
        let draw = |nth: u64| Asked { listener: workload.draw(rng, 1.0), in_full: nth.is_multiple_of(CHECK_EVERY) };
        let asked: Vec<_> = (*answered + 1..).take(depth).map(draw).collect();
        match command.store() {
            Store::Valkey(_) => resp::read(connection, workload, command, &asked).await?,
            Store::Memcached => memcached::read(connection, workload, command, &asked).await?,
        }
        *answered += depth as u64;
        Ok(())
    }
}
