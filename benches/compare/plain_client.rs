//! A connection for a protocol of lines and counted strings, as Valkey's, memcached's and HTTP/1.1 are.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct Connection {
    socket: TcpStream,
    unread: BytesMut,
    /// What [`Connection::send`] will write.
    pub unsent: Vec<u8>,
}

impl Connection {
    pub async fn open(address: SocketAddr) -> Result<Connection> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        Ok(Connection { socket, unread: BytesMut::new(), unsent: Vec::new() })
    }

    pub async fn send(&mut self) -> Result<()> {
        self.socket.write_all(&self.unsent).await?;
        self.unsent.clear();
        Ok(())
    }

    /// Hands over the next line, without its CR LF.
    pub async fn line<T>(&mut self, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        loop {
            match self.unread.iter().position(|&byte| byte == b'\n') {
                Some(end) => return self.take(end.saturating_sub(1), take),
                None => self.fill().await?,
            }
        }
    }

    /// Hands over this many bytes, and passes the CR LF after them.
    pub async fn string<T>(&mut self, length: usize, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        while self.unread.len() < length + 2 {
            self.fill().await?;
        }
        self.take(length, take)
    }

    /// Takes this many bytes.
    pub async fn bytes(&mut self, length: usize) -> Result<BytesMut> {
        while self.unread.len() < length {
            self.fill().await?;
        }
        Ok(self.unread.split_to(length))
    }

    fn take<T>(&mut self, length: usize, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let taken = take(&self.unread[..length]);
        self.unread.advance(length + 2);
        taken
    }

    async fn fill(&mut self) -> Result<()> {
        self.unread.reserve(32 << 10);
        ensure!(self.socket.read_buf(&mut self.unread).await? > 0, "the server closed the connection");
        Ok(())
    }
}
