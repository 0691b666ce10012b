//! A socket whose writes are gathered and sent by a task of their own.
//!
//! h2 flushes after every frame of more than a few hundred bytes, and each flush is a system call. The sending task
//! runs only after those that were ready before it, so all the answers of one round go out in one call, with no timer.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;

/// Past this, writers wait for the socket.
const FULL_BYTES: usize = 128 << 10;
/// A peer that takes none of what is sent for this long has gone.
const STALL_TIME: Duration = Duration::from_secs(60);

pub struct Gathering {
    reader: OwnedReadHalf,
    outbox: Arc<Mutex<Outbox>>,
}

#[derive(Default)]
struct Outbox {
    bytes: Vec<u8>,
    /// Nothing more will be written.
    closed: bool,
    /// How the sending task ended.
    ended: Option<Result<(), io::ErrorKind>>,
    sender: Option<Waker>,
    writer: Option<Waker>,
}

impl Gathering {
    /// `held` is dropped once the socket is.
    pub fn new(socket: TcpStream, held: impl Send + 'static) -> Gathering {
        let ((reader, writer), outbox) = (socket.into_split(), Arc::<Mutex<Outbox>>::default());
        let shared = outbox.clone();
        tokio::spawn(async move {
            let ended = send(writer, &shared).await.map_err(|error| error.kind());
            let mut outbox = shared.lock();
            outbox.ended = Some(ended);
            wake(&mut outbox.writer);
            drop(held);
        });
        Gathering { reader, outbox }
    }
}

async fn send(mut socket: OwnedWriteHalf, outbox: &Mutex<Outbox>) -> io::Result<()> {
    loop {
        let bytes = poll_fn(|context| outbox.lock().poll_take(context)).await;
        if bytes.is_empty() {
            return socket.shutdown().await;
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match socket.try_write(rest) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    timeout(STALL_TIME, socket.writable()).await??
                }
                sent => rest = &rest[sent?..],
            }
        }
    }
}

impl Outbox {
    /// All that has been gathered. It is empty only once the outbox is closed.
    fn poll_take(&mut self, context: &Context) -> Poll<Vec<u8>> {
        if self.bytes.is_empty() && !self.closed {
            self.sender = Some(context.waker().clone());
            return Poll::Pending;
        }
        wake(&mut self.writer);
        let like_the_last = Vec::with_capacity(self.bytes.len());
        Poll::Ready(std::mem::replace(&mut self.bytes, like_the_last))
    }

    fn close(&mut self) {
        self.closed = true;
        wake(&mut self.sender);
    }
}

fn wake(waiting: &mut Option<Waker>) {
    waiting.take().into_iter().for_each(Waker::wake);
}

impl AsyncRead for Gathering {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

impl AsyncWrite for Gathering {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        let mut outbox = self.outbox.lock();
        if let Some(ended) = outbox.ended {
            return Poll::Ready(Err(ended.err().unwrap_or(io::ErrorKind::BrokenPipe).into()));
        }
        if outbox.bytes.len() >= FULL_BYTES {
            outbox.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        wake(&mut outbox.sender);
        Poll::Ready(io::Write::write_vectored(&mut outbox.bytes, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// What has been written is on its way, and needs no more polling to get there.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let mut outbox = self.outbox.lock();
        outbox.close();
        outbox.writer = Some(context.waker().clone());
        outbox.ended.map_or(Poll::Pending, |ended| Poll::Ready(ended.map_err(Into::into)))
    }
}

impl Drop for Gathering {
    fn drop(&mut self) {
        self.outbox.lock().close();
    }
}
