//! Keeps Valkey busy with one kind of read, and checks the answers as `grpc_load` does. It speaks RESP itself, to be
//! as light a client as it can.

use std::future::pending;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytes::{Buf, BytesMut};
use fastrand::Rng;
use segmentd::generate::Workload;
use segmentd::loadtest::open_loop::{self, Outcome};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::grpc_load::{BATCH_IDS, BATCHES_IN_FLIGHT, CALLS_IN_FLIGHT, CHECK_EVERY};
use crate::valkey::{Layout, packed};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Get,
    Mget,
    Smembers,
    Smismember,
}

/// A way to read: each connection sends `depth` ids at once, and waits for their answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Read {
    pub command: Command,
    pub connections: usize,
    pub depth: usize,
}

pub struct Connection {
    socket: TcpStream,
    unread: BytesMut,
    unsent: Vec<u8>,
    rng: Rng,
    answered: u64,
}

impl Command {
    pub fn name(self) -> &'static str {
        match self {
            Command::Get => "GET",
            Command::Mget => "MGET",
            Command::Smembers => "SMEMBERS",
            Command::Smismember => "SMISMEMBER",
        }
    }

    pub fn layout(self) -> Layout {
        if matches!(self, Command::Get | Command::Mget) { Layout::Strings } else { Layout::Sets }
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
    pub fn name(self) -> String {
        let pipelined = self.depth > 1 && self.command != Command::Mget;
        format!("{}{}", if pipelined { "pipelined " } else { "" }, self.command.name())
    }
}

/// Reads for this long, and returns how many ids were answered.
pub async fn run(address: SocketAddr, workload: &Arc<Workload>, read: Read, time: Duration) -> Result<u64> {
    let mut askers = JoinSet::new();
    let end = Instant::now() + time;
    for _ in 0..read.connections {
        let (mut connection, workload) = (Connection::open(address).await?, workload.clone());
        askers.spawn(async move {
            while Instant::now() < end {
                connection.read(&workload, read.command, read.depth).await?;
            }
            anyhow::Ok(connection.answered)
        });
    }
    askers.join_all().await.into_iter().sum()
}

/// Reads one id at a time on a fixed schedule, through a pool of connections.
pub async fn paced(
    address: SocketAddr,
    workload: &Arc<Workload>,
    command: Command,
    rate: u32,
    time: Duration,
) -> Result<Outcome> {
    let mut pool = Vec::new();
    for _ in 0..CALLS_IN_FLIGHT {
        pool.push(Arc::new(Mutex::new(Connection::open(address).await?)));
    }
    let ask = |nth: u64| {
        let (connection, workload) = (pool[nth as usize % pool.len()].clone(), workload.clone());
        async move { connection.lock().await.read(&workload, command, 1).await.map(|()| 1) }
    };
    Ok(open_loop::run(rate, time, pending(), ask).await)
}

/// Appends a command.
pub fn encode(out: &mut Vec<u8>, words: &[impl AsRef<[u8]>]) {
    write!(out, "*{}\r\n", words.len()).expect("a vector takes every byte");
    for word in words {
        write!(out, "${}\r\n", word.as_ref().len()).expect("a vector takes every byte");
        out.extend_from_slice(word.as_ref());
        out.extend_from_slice(b"\r\n");
    }
}

impl Connection {
    pub async fn open(address: SocketAddr) -> Result<Connection> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        Ok(Connection { socket, unread: BytesMut::new(), unsent: Vec::new(), rng: Rng::new(), answered: 0 })
    }

    /// Sends a command whose answer is one line.
    pub async fn ask(&mut self, words: &[&[u8]]) -> Result<String> {
        encode(&mut self.unsent, words);
        self.send().await?;
        self.line(|line| Ok(String::from_utf8_lossy(line).into_owned())).await
    }

    async fn read(&mut self, workload: &Workload, command: Command, depth: usize) -> Result<()> {
        let listeners: Vec<_> = (0..depth).map(|_| workload.draw(&mut self.rng, 1.0)).collect();
        let keys: Vec<_> = listeners.iter().map(|&listener| workload.uuid(listener)).collect();
        let name = command.name().as_bytes();
        match command {
            Command::Get | Command::Smembers => keys.iter().for_each(|key| encode(&mut self.unsent, &[name, key])),
            Command::Mget => {
                encode(
                    &mut self.unsent,
                    &[name].into_iter().chain(keys.iter().map(|key| &key[..])).collect::<Vec<_>>(),
                );
            }
            Command::Smismember => {
                for (&listener, key) in listeners.iter().zip(&keys) {
                    let [a, b, c] = workload.questions(listener).map(|(rank, _)| rank.to_string());
                    encode(&mut self.unsent, &[name, key, a.as_bytes(), b.as_bytes(), c.as_bytes()]);
                }
            }
        }
        self.send().await?;
        if command == Command::Mget {
            ensure!(self.number().await? == depth, "MGET had the wrong number of answers");
        }
        for listener in listeners {
            self.answered += 1;
            ensure!(self.is_right(workload, command, listener).await?, "Valkey has listener {listener} wrong");
        }
        Ok(())
    }

    async fn is_right(&mut self, workload: &Workload, command: Command, listener: u64) -> Result<bool> {
        let in_full = self.answered.is_multiple_of(CHECK_EVERY);
        if command.layout() == Layout::Strings {
            return self.string(|value| Ok(!in_full || value == packed(workload, listener))).await;
        }
        let mut numbers = Vec::new();
        for _ in 0..self.number().await? {
            numbers.push(match command {
                Command::Smembers => self.string(|member| Ok(str::from_utf8(member)?.parse()?)).await?,
                _ => self.number().await? as u32,
            });
        }
        Ok(match command {
            Command::Smembers if in_full => {
                let mut expected = workload.segments(listener);
                expected.sort_unstable();
                numbers == expected
            }
            Command::Smembers => !numbers.is_empty(),
            _ => numbers == workload.questions(listener).map(|(_, member)| u32::from(member)),
        })
    }

    async fn send(&mut self) -> Result<()> {
        self.socket.write_all(&self.unsent).await?;
        self.unsent.clear();
        Ok(())
    }

    /// Reads an integer, or the length of an array or a string. A missing key's -1 is an error.
    async fn number(&mut self) -> Result<usize> {
        self.line(|line| Ok(str::from_utf8(line)?.parse()?)).await
    }

    async fn string<T>(&mut self, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let length = self.number().await?;
        while self.unread.len() < length + 2 {
            self.fill().await?;
        }
        let taken = take(&self.unread[..length]);
        self.unread.advance(length + 2);
        taken
    }

    /// Hands over a line without the byte that gives its type.
    async fn line<T>(&mut self, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        loop {
            match self.unread.iter().position(|&byte| byte == b'\n') {
                None => self.fill().await?,
                Some(end) if self.unread[0] == b'-' => bail!("Valkey said {}", self.unread[1..end - 1].escape_ascii()),
                Some(end) => {
                    let taken = take(&self.unread[1..end - 1]);
                    self.unread.advance(end + 1);
                    return taken;
                }
            }
        }
    }

    async fn fill(&mut self) -> Result<()> {
        self.unread.reserve(32 << 10);
        ensure!(self.socket.read_buf(&mut self.unread).await? > 0, "Valkey closed the connection");
        Ok(())
    }
}
