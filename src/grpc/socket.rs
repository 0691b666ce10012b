//! The socket as h2 and hyper see it. h2 flushes after every frame of more than a few hundred bytes, and each flush would be a
//! system call. So what it writes is gathered, and its connection sends all of a turn's answers in one call.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::room::{Holder, LARGE_BYTES};

/// How long a new connection has for each of its handshakes.
pub const GREETING_TIME: Duration = Duration::from_secs(10);
/// When a connection is to close: how long streams have to end by themselves, and calls that are on their way have to arrive.
pub const GRACE_TIME: Duration = Duration::from_secs(1);
/// Once the outbox has this many bytes, h2 waits until they have been sent.
const FULL_BYTES: usize = 256 << 10;
/// Once a turn has read this many bytes, other connections have theirs. This also keeps one turn's frames within h2's
/// budget for small ones.
const READ_BYTES: usize = 256 << 10;

pub trait Io: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

/// h2 has one clone, and the connection's task the other.
#[derive(Clone)]
pub struct Socket(Arc<Mutex<Buffered>>);

pub struct Buffered {
    io: Pin<Box<dyn Io>>,
    /// What was read to tell the protocol, and has yet to be passed on.
    first_bytes: Vec<u8>,
    outbox: Vec<u8>,
    /// How much of the outbox has been sent.
    sent: usize,
    /// The outbox is freed when it is empty, and the next one starts at the size of the last.
    last_outbox_bytes: usize,
    needs_flush: bool,
    /// h2 has written all that it has, so the outbox ends with a whole frame.
    is_whole: bool,
    /// How large the outbox may grow in this turn.
    full_bytes: usize,
    /// What h2 may still read in this turn.
    allowance: usize,
    /// The socket has nothing more for this turn, and will wake the task when it has.
    is_drained: bool,
    read_bytes: u64,
    written_bytes: u64,
    /// What those two counts were when the room was last told that the connection had made progress.
    read_at_progress: u64,
    written_at_progress: u64,
}

impl Socket {
    pub fn new(io: Pin<Box<dyn Io>>, first_bytes: Vec<u8>) -> Socket {
        Socket(Arc::new(Mutex::new(Buffered {
            io,
            first_bytes,
            outbox: vec![],
            sent: 0,
            last_outbox_bytes: 0,
            needs_flush: false,
            is_whole: true,
            full_bytes: FULL_BYTES,
            allowance: READ_BYTES,
            is_drained: false,
            read_bytes: 0,
            written_bytes: 0,
            read_at_progress: 0,
            written_at_progress: 0,
        })))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Buffered> {
        self.0.lock()
    }

    /// Runs `work` that uses the socket outside a connection's own turns, such as the handshake. Each poll of it is a
    /// turn, after which what it wrote is sent.
    pub async fn in_turns<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        poll_fn(|context| {
            self.lock().begin_turn();
            let result = work.as_mut().poll(context);
            _ = self.lock().poll_send(context);
            result
        })
        .await
    }
}

impl Buffered {
    #[inline]
    pub fn begin_turn(&mut self) {
        self.full_bytes = FULL_BYTES;
        self.allowance = READ_BYTES;
        self.is_drained = false;
    }

    /// For the rest of this turn, lets h2 read nothing and write all that it has.
    pub fn gather_all(&mut self) {
        self.allowance = 0;
        self.full_bytes = usize::MAX;
    }

    /// Sends what has been gathered.
    pub fn poll_send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while self.sent < self.outbox.len() {
            let count = ready!(self.io.as_mut().poll_write(context, &self.outbox[self.sent..]))?;
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.sent += count;
            self.written_bytes += count as u64;
        }
        if self.sent > 0 {
            self.last_outbox_bytes = self.outbox.len();
            self.outbox = vec![];
            self.sent = 0;
            self.needs_flush = true;
            if !self.is_whole {
                context.waker().wake_by_ref();
            }
        }
        if self.needs_flush {
            ready!(self.io.as_mut().poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    pub fn moved_bytes(&self) -> u64 {
        self.read_bytes + self.written_bytes
    }

    /// Tells the room what the connection holds. While answers are unread, only reading them counts as progress.
    #[inline]
    pub fn settle(&mut self, holder: &Arc<Holder>, open_calls: usize) {
        let read = if holder.has_unsent_answers() { 0 } else { self.read_bytes - self.read_at_progress };
        let has_moved = read + self.written_bytes - self.written_at_progress >= LARGE_BYTES as u64;
        if has_moved {
            self.read_at_progress = self.read_bytes;
            self.written_at_progress = self.written_bytes;
        }
        holder.settle(self.outbox.capacity(), open_calls, has_moved);
    }

    /// The outbox, if it ends with a whole frame. Its start may have been sent already.
    pub fn whole_frames(&mut self) -> Option<&mut Vec<u8>> {
        self.is_whole.then_some(&mut self.outbox)
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut socket = self.lock();
        if !socket.first_bytes.is_empty() {
            let count = socket.first_bytes.len().min(buffer.remaining());
            buffer.put_slice(socket.first_bytes.drain(..count).as_slice());
            return Poll::Ready(Ok(()));
        }
        if socket.is_drained {
            return Poll::Pending;
        }
        if socket.allowance == 0 {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        let result = socket.io.as_mut().poll_read(context, buffer);
        let count = buffer.filled().len() - before;
        socket.is_drained = result.is_pending();
        socket.allowance = socket.allowance.saturating_sub(count);
        socket.read_bytes += count as u64;
        result
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    /// If the outbox is full, [`Buffered::poll_send`] wakes the task once it has been sent.
    fn poll_write_vectored(self: Pin<&mut Self>, _: &mut Context, slices: &[io::IoSlice]) -> Poll<io::Result<usize>> {
        let socket = &mut *self.lock();
        socket.is_whole = false;
        let before = socket.outbox.len();
        if before == 0 {
            socket.outbox.reserve(socket.last_outbox_bytes);
        }
        for slice in slices {
            let room = socket.full_bytes.saturating_sub(socket.outbox.len());
            socket.outbox.extend_from_slice(&slice[..slice.len().min(room)]);
        }
        if before >= socket.full_bytes { Poll::Pending } else { Poll::Ready(Ok(socket.outbox.len() - before)) }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.lock().is_whole = true;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let mut socket = self.lock();
        ready!(socket.poll_send(context))?;
        socket.io.as_mut().poll_shutdown(context)
    }
}
