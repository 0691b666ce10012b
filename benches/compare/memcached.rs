//! Runs memcached as a process, with the keys and the packed values that Valkey has as strings, and reads from it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{process, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::CpuSet;
use segmentd::generate::Workload;

use crate::inputs;
use crate::machine::{Process, free_address};
use crate::plain_client::Connection;
use crate::plain_load::{Asked, Command, Peer, Store, packed};

/// Thirty days. memcached would take any more for a date.
const TTL_SECONDS: u32 = 2_592_000;
/// A load has this many connections, so that several of the server's threads can share it.
const PARTS: usize = 4;

/// The commands that load a workload, as files.
pub struct Dataset {
    listeners: u64,
    folder: PathBuf,
}

pub fn version() -> Result<String> {
    let output = process::Command::new("memcached").arg("--version").output().context("cannot run memcached")?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().trim_start_matches("memcached ").to_owned())
}

impl Dataset {
    pub fn new(cache: &Path, workload: &Workload) -> Result<Dataset> {
        let listeners = workload.shape().listeners;
        let folder = inputs::kept(cache, &format!("memcached-{listeners}"), |folder| {
            (0..PARTS).try_for_each(|part| write_commands(folder, part, workload))
        })?;
        Ok(Dataset { listeners, folder })
    }

    /// Starts an empty server with a thread for each core, and fills it. Also returns the seconds that filling took.
    pub async fn load(&self, cores: &CpuSet) -> Result<(Peer, f64)> {
        let address = free_address()?;
        let mut command = process::Command::new("memcached");
        command.args(["--listen=127.0.0.1", &format!("--port={}", address.port()), "--user=nobody"]);
        command.args([&format!("--threads={}", cores.count()), "--max-reqs-per-event=1000"]);
        // Items have no CAS number, and their sizes are rounded up as little as 63 classes allow.
        command.args(["--disable-cas", "--slab-min-size=16", "--slab-growth-factor=1.05"]);
        command.args([&format!("--memory-limit={}", 1_024 + self.listeners / 2_000), "--disable-evictions"]);
        // The hash table starts at the size that it would grow to, which is a bucket for each one and a half items.
        let hash_power = (self.listeners * 2 / 3).next_power_of_two().ilog2().max(16);
        command.arg(format!("--extended=hashpower={hash_power},hash_algorithm=xxh3,no_lru_crawler,no_lru_maintainer"));
        let mut process = Process::spawn(&mut command, cores)?;
        process.until_ready(async || Connection::open(address).await).await?;
        let peer = Peer { store: Store::Memcached, process, address };
        let seconds = self.fill(&peer).await?;
        Ok((peer, seconds))
    }

    /// Sends every command, and returns the seconds that it took.
    pub async fn fill(&self, peer: &Peer) -> Result<f64> {
        let parts: Vec<_> = (0..PARTS).map(|part| part_path(&self.folder, part)).collect();
        parts.iter().try_for_each(|part| inputs::warm(part))?;
        let started = Instant::now();
        thread::scope(|scope| {
            let senders: Vec<_> = parts.iter().map(|part| scope.spawn(|| send_file(part, peer.address))).collect();
            senders.into_iter().try_for_each(|sender| sender.join().expect("a sender does not panic"))
        })?;
        let seconds = started.elapsed().as_secs_f64();
        let items = count_items(peer.address).await?;
        ensure!(items == self.listeners, "memcached has {items} keys, and not {}", self.listeners);
        Ok(seconds)
    }
}

/// Asks about all of these listeners in one write, and checks the answers.
pub async fn read(connection: &mut Connection, workload: &Workload, command: Command, asked: &[Asked]) -> Result<()> {
    // The flag `u` spares the server from moving the item to the head of its list.
    let [start, before_key, after_key, end] =
        if command == Command::TextGet { ["get", " ", "", "\r\n"] } else { ["", "mg ", " v u\r\n", ""] };
    let out = &mut connection.unsent;
    out.extend_from_slice(start.as_bytes());
    for asked in asked {
        out.extend_from_slice(before_key.as_bytes());
        out.extend_from_slice(&key(workload, asked.listener));
        out.extend_from_slice(after_key.as_bytes());
    }
    out.extend_from_slice(end.as_bytes());
    connection.send().await?;
    for &Asked { listener, in_full } in asked {
        let length = connection.line(value_length).await?;
        let right = connection.string(length, |value| Ok(!in_full || value == packed(workload, listener))).await?;
        ensure!(right, "memcached has listener {listener} wrong");
    }
    if command == Command::TextGet {
        ensure!(connection.line(|line| Ok(line == b"END")).await?, "get had too many answers");
    }
    Ok(())
}

/// Reads `VALUE key flags length` or `VA length`. A missing key has another line, which is an error.
fn value_length(line: &[u8]) -> Result<usize> {
    match line.rsplit(|&byte| byte == b' ').next() {
        Some(length) if line.starts_with(b"VA") => Ok(str::from_utf8(length)?.parse()?),
        _ => bail!("memcached said {}", line.escape_ascii()),
    }
}

/// The UUID's 16 bytes, with others in place of the four that a key cannot have in the text protocol.
fn key(workload: &Workload, listener: u64) -> [u8; 16] {
    workload.uuid(listener).map(|byte| if matches!(byte, 0 | b'\n' | b'\r' | b' ') { byte | 0x80 } else { byte })
}

fn part_path(folder: &Path, part: usize) -> PathBuf {
    folder.join(format!("commands-{part}"))
}

fn write_commands(folder: &Path, part: usize, workload: &Workload) -> Result<()> {
    let mut file = BufWriter::new(File::create(part_path(folder, part))?);
    for listener in (part as u64..workload.shape().listeners).step_by(PARTS) {
        let value = packed(workload, listener);
        let sizes = format!(" 0 {TTL_SECONDS} {} noreply\r\n", value.len());
        file.write_all(&[b"set ", &key(workload, listener)[..], sizes.as_bytes(), &value, b"\r\n"].concat())?;
    }
    // Only this last command is answered.
    file.write_all(b"mn\r\n")?;
    Ok(file.flush()?)
}

fn send_file(path: &Path, address: SocketAddr) -> Result<()> {
    let (mut socket, mut answer) = (TcpStream::connect(address)?, String::new());
    io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut socket)?;
    BufReader::new(socket).read_line(&mut answer)?;
    ensure!(answer == "MN\r\n", "memcached said {answer:?} to a load");
    Ok(())
}

async fn count_items(address: SocketAddr) -> Result<u64> {
    let mut connection = Connection::open(address).await?;
    connection.unsent.extend_from_slice(b"stats\r\n");
    connection.send().await?;
    loop {
        let line = connection.line(|line| Ok(String::from_utf8_lossy(line).into_owned())).await?;
        ensure!(line.starts_with("STAT "), "memcached does not say how many keys it has");
        if let Some(count) = line.strip_prefix("STAT curr_items ") {
            return Ok(count.parse()?);
        }
    }
}
