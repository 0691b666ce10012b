//! What Linux says of this machine and of a server's process, and which cores each side runs on.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub struct Cores {
    /// For loads and restarts.
    pub all: CpuSet,
    /// For calls: one core for whichever server is being asked, and another for the client.
    pub server: CpuSet,
    pub client: CpuSet,
}

/// A child process, which is killed when this is dropped.
pub struct Process(pub Child);

/// How fast a server answered.
#[derive(Clone, Copy)]
pub struct Rate {
    pub ids_a_cpu_second: f64,
    pub ids_a_second: f64,
}

pub fn describe() -> Result<String> {
    let cpu = field("/proc/cpuinfo", "model name").unwrap_or_else(|_| std::env::consts::ARCH.into());
    let gib = kib_field("/proc/meminfo", "MemTotal")? / f64::from(1 << 30);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!("{} cores of {cpu}, {gib:.0} GiB, Linux {}", thread::available_parallelism()?, kernel.trim()))
}

/// A loopback address for a server that cannot choose its own port.
pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// Runs `work`, and also returns the most that `sample` gave meanwhile, on a thread of its own.
pub async fn peak<T>(
    interval: Duration,
    sample: impl Fn() -> Result<f64> + Send + 'static,
    work: impl Future<Output = Result<T>>,
) -> Result<(T, f64)> {
    let (running, done) = mpsc::channel::<()>();
    let watcher = thread::spawn(move || {
        let mut peak = 0f64;
        loop {
            let ended = done.recv_timeout(interval) != Err(RecvTimeoutError::Timeout);
            peak = peak.max(sample()?);
            if ended {
                return anyhow::Ok(peak);
            }
        }
    });
    let result = work.await?;
    drop(running);
    Ok((result, watcher.join().expect("the watcher does not panic")?))
}

/// Holds this thread, and the threads and processes that it starts, to some cores until the result is dropped.
pub fn pin(cores: &CpuSet) -> Result<Pinned> {
    let before = sched_getaffinity(None)?;
    sched_setaffinity(None, cores)?;
    Ok(Pinned(before))
}

pub struct Pinned(CpuSet);

impl Drop for Pinned {
    fn drop(&mut self) {
        _ = sched_setaffinity(None, &self.0);
    }
}

impl Cores {
    pub fn split() -> Result<Cores> {
        let all = sched_getaffinity(None)?;
        let numbers: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core)).collect();
        ensure!(numbers.len() >= 2, "the server and the client need a core each, and there is only one");
        let only = |core| {
            let mut set = CpuSet::new();
            set.set(core);
            set
        };
        Ok(Cores { all, server: only(numbers[0]), client: only(numbers[1]) })
    }
}

impl Process {
    pub fn spawn(command: &mut Command, cores: &CpuSet) -> Result<Process> {
        let _pinned = pin(cores)?;
        Ok(Process(command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?))
    }

    /// Moves every thread.
    pub fn move_to(&self, cores: &CpuSet) -> Result<()> {
        for task in fs::read_dir(self.proc("task"))? {
            sched_setaffinity(Pid::from_raw(task?.file_name().to_string_lossy().parse()?), cores)?;
        }
        Ok(())
    }

    /// User and system time, of all threads that it has had. `/proc` has this only in ticks of 10 ms.
    #[allow(unsafe_code)]
    pub fn cpu_seconds(&self) -> Result<f64> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call only writes to the local variable that it is given.
        let read = unsafe {
            libc::clock_getcpuclockid(self.0.id() as libc::pid_t, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        ensure!(read, "cannot read the CPU time of process {}", self.0.id());
        Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
    }

    /// All that it has passed to `write` and its like: for files, and also for its log and its sockets.
    pub fn written_bytes(&self) -> Result<f64> {
        Ok(field(&self.proc("io"), "wchar")?.parse()?)
    }

    /// The whole process, with the pages of the files that it maps.
    pub fn resident_bytes(&self) -> Result<f64> {
        kib_field(&self.proc("status"), "VmRSS")
    }

    /// Measures the server while `ask` runs, which returns how many ids it had answered.
    pub async fn rate(&self, ask: impl Future<Output = Result<u64>>) -> Result<Rate> {
        let (started, cpu_before) = (Instant::now(), self.cpu_seconds()?);
        let ids = ask.await? as f64;
        let cpu = self.cpu_seconds()? - cpu_before;
        ensure!(cpu > 0.0, "the round was too short to show in the server's CPU time");
        Ok(Rate { ids_a_cpu_second: ids / cpu, ids_a_second: ids / started.elapsed().as_secs_f64() })
    }

    /// Runs `work`, and also returns the most anonymous memory that the process had meanwhile, in bytes.
    pub async fn peak_anonymous<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(T, f64)> {
        let status = self.proc("status");
        peak(Duration::from_millis(10), move || kib_field(&status, "RssAnon"), work).await
    }

    /// Returns once the process has used next to no CPU and written next to nothing for a second.
    pub async fn until_idle(&self) -> Result<()> {
        for _ in 0..1_800 {
            let (cpu_seconds, written_bytes) = (self.cpu_seconds()?, self.written_bytes()?);
            tokio::time::sleep(Duration::from_secs(1)).await;
            // An idle server's threads still write a few bytes, to wake each other.
            if self.cpu_seconds()? - cpu_seconds < 0.01 && self.written_bytes()? - written_bytes < 1e3 {
                return Ok(());
            }
        }
        bail!("the server was still busy after half an hour")
    }

    /// Tries `attempt` until it succeeds, while the process lives.
    pub async fn until_ready<T>(&mut self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            let error = match attempt().await {
                Ok(ready) => return Ok(ready),
                Err(error) => error,
            };
            if let Some(status) = self.0.try_wait()? {
                bail!("the server ended while starting: {status}");
            }
            ensure!(started.elapsed() < Duration::from_secs(1_800), "the server never became ready: {error:#}");
            // This adds at most a hundredth to the time that is being measured.
            tokio::time::sleep(started.elapsed() / 100).await;
        }
    }

    /// Asks the process to end, and waits.
    pub fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.0), Signal::TERM)?;
        self.0.wait()?;
        Ok(())
    }

    fn proc(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0.id())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let value = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    Ok(value.with_context(|| format!("{path} has no {name}"))?.1.trim().into())
}

/// Returns bytes.
fn kib_field(path: &str, name: &str) -> Result<f64> {
    Ok(field(path, name)?.trim_end_matches(" kB").parse::<f64>()? * 1024.0)
}
