//! Runs Valkey as a process, and stores a workload in it as compactly as Valkey allows.
//!
//! A key is the 16 bytes of the listener's UUID, and expires in 35 days. A segment is its 16-bit rank, so the client
//! would have to keep the dictionary and the taxonomy. Valkey is not charged for that, for inflating or parsing, or for
//! making a load durable.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::thread::CpuSet;
use segmentd::generate::Workload;

use crate::inputs;
use crate::machine::{Process, free_address};
use crate::plain_load::{Peer, Store, packed};
use crate::resp::{self, encode};
use crate::wide::{DAYS, ranks_of_day};

const TTL_SECONDS: &[u8] = b"3024000";
const KEYS_A_COMMAND: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Layout {
    /// A string of packed 16-bit numbers for each listener
    Strings,
    /// A set of small integers for each listener
    Sets,
    /// A hash for each listener, with an empty field for each segment, which expires 35 days after the segment came
    #[value(skip)]
    Hashes,
}

/// One layout of a workload, as files: the commands that load it, and the snapshot that a server starts from.
pub struct Dataset {
    pub layout: Layout,
    listeners: u64,
    folder: PathBuf,
}

pub fn version() -> Result<String> {
    let advice = "cannot run valkey-server: put Valkey 9.1 or later on the PATH, or pass --alone";
    let output = Command::new("valkey-server").arg("--version").output().context(advice)?;
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.split_whitespace().find_map(|word| word.strip_prefix("v=")).context(advice)?.to_owned())
}

impl Layout {
    pub fn name(self) -> &'static str {
        match self {
            Layout::Strings => "strings",
            Layout::Sets => "sets",
            Layout::Hashes => "hashes",
        }
    }
}

impl Dataset {
    pub fn new(cache: &Path, workload: &Workload, layout: Layout) -> Result<Dataset> {
        let listeners = workload.shape().listeners;
        let folder = inputs::kept(cache, &format!("valkey-{}-{listeners}", layout.name()), |folder| {
            write_commands(&folder.join("commands.resp"), workload, layout)
        })?;
        Ok(Dataset { layout, listeners, folder })
    }

    /// Starts an empty server and pipes the commands into it. Also returns the seconds that the piping took.
    pub async fn load(&self, cores: &CpuSet) -> Result<(Peer, f64)> {
        let valkey = self.start("empty.rdb", 0, cores).await?;
        let seconds = self.fill(&valkey).await?;
        Ok((valkey, seconds))
    }

    /// Pipes every command into a server, and returns the seconds that it took.
    pub async fn fill(&self, valkey: &Peer) -> Result<f64> {
        let commands = self.folder.join("commands.resp");
        inputs::warm(&commands)?;
        let started = Instant::now();
        let mut pipe = Command::new("valkey-cli");
        pipe.args(["-h", "127.0.0.1", "-p", &valkey.address.port().to_string(), "--pipe"]);
        let output = pipe.stdin(File::open(commands)?).output().context("cannot run valkey-cli")?;
        let seconds = started.elapsed().as_secs_f64();
        ensure!(output.status.success(), "valkey-cli --pipe failed: {}", String::from_utf8_lossy(&output.stdout));
        has_keys(valkey.address, self.listeners).await?;
        Ok(seconds)
    }

    /// Whether there is a snapshot whose keys are far from expiring.
    pub fn has_snapshot(&self) -> bool {
        let age = fs::metadata(self.folder.join("dump.rdb")).ok().and_then(|file| file.modified().ok()?.elapsed().ok());
        age.is_some_and(|age| age.as_secs() < 30 * 86_400)
    }

    pub async fn save(&self, loaded: &Peer) -> Result<()> {
        resp::ask(loaded.address, "SAVE").await?;
        Ok(fs::rename(self.folder.join("empty.rdb"), self.folder.join("dump.rdb"))?)
    }

    /// Starts a server from the snapshot. Also returns the seconds until it answered.
    pub async fn restart(&self, cores: &CpuSet) -> Result<(Peer, f64)> {
        inputs::warm(&self.folder.join("dump.rdb"))?;
        let started = Instant::now();
        let valkey = self.start("dump.rdb", self.listeners, cores).await?;
        Ok((valkey, started.elapsed().as_secs_f64()))
    }

    async fn start(&self, snapshot: &str, keys: u64, cores: &CpuSet) -> Result<Peer> {
        let (process, address) = start(&self.folder, &["--dbfilename", snapshot, "--appendonly", "no"], cores).await?;
        has_keys(address, keys).await?;
        Ok(Peer { store: Store::Valkey(self.layout), process, address })
    }
}

/// Starts a server on the files in `folder`, with further `settings`, and returns once it answers.
pub async fn start(folder: &Path, settings: &[&str], cores: &CpuSet) -> Result<(Process, SocketAddr)> {
    // To Valkey, port 0 means no TCP at all.
    let address = free_address()?;
    let mut command = Command::new("valkey-server");
    command.args(["--bind", "127.0.0.1", "--port", &address.port().to_string()]).args(settings);
    command.args(["--save", "", "--rdbcompression", "no", "--latency-tracking", "no"]);
    let mut process = Process::spawn(command.arg("--dir").arg(folder).stdout(Stdio::null()), cores)?;
    // PING fails until the snapshot is loaded.
    process.until_ready(async || resp::ask(address, "PING").await).await?;
    Ok((process, address))
}

pub async fn has_keys(address: SocketAddr, keys: u64) -> Result<()> {
    let size = resp::ask(address, "DBSIZE").await?;
    ensure!(size == keys.to_string(), "Valkey has {size} keys, and not {keys}");
    Ok(())
}

fn write_commands(path: &Path, workload: &Workload, layout: Layout) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    let listeners = workload.shape().listeners;
    for first in (0..listeners).step_by(KEYS_A_COMMAND) {
        let group = (first..listeners).take(KEYS_A_COMMAND);
        let mut commands = Vec::new();
        match layout {
            Layout::Strings => {
                let mut words = vec![b"MSETEX".to_vec(), group.clone().count().to_string().into()];
                words.extend(group.flat_map(|listener| [workload.uuid(listener).into(), packed(workload, listener)]));
                words.extend([b"EX".into(), TTL_SECONDS.into()]);
                encode(&mut commands, &words);
            }
            Layout::Sets => {
                for listener in group {
                    let mut ranks = workload.segments(listener);
                    // In order, each member is appended to the set's array.
                    ranks.sort_unstable();
                    let mut words = vec![b"SADD".to_vec(), workload.uuid(listener).into()];
                    words.extend(ranks.iter().map(|rank| rank.to_string().into()));
                    encode(&mut commands, &words);
                    encode(&mut commands, &[b"EXPIRE", &words[1][..], TTL_SECONDS]);
                }
            }
            Layout::Hashes => group.for_each(|listener| encode_days(&mut commands, workload, listener)),
        }
        file.write_all(&commands)?;
    }
    Ok(file.flush()?)
}

/// Appends a command for each of the listener's rows in the daily LiveRamp files.
fn encode_days(out: &mut Vec<u8>, workload: &Workload, listener: u64) {
    for age in (0..DAYS).rev() {
        let Some(ranks) = ranks_of_day(workload, listener, age) else { continue };
        let seconds = u32::from(DAYS - age) * 86_400;
        let mut words = vec![b"HSETEX".to_vec(), workload.uuid(listener).into(), b"EX".into()];
        words.extend([seconds.to_string().into(), b"FIELDS".into(), ranks.len().to_string().into()]);
        words.extend(ranks.into_iter().flat_map(|rank| [(rank as u16).to_le_bytes().into(), Vec::new()]));
        encode(out, &words);
    }
}
