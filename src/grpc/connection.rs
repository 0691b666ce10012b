//! One HTTP/2 connection, in one task. In each turn it reads what has come, sends what h2 has written, and answers the calls
//! that are due as one round. No call has a task of its own, and one that comes whole has no future either.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::calls::{Due, Intake, Services, Waiting, answer_due};
use super::head::{MAX_HEADER_BYTES, Method};
use super::reply::{Outlet, Unsent};
use super::requests::Body;
use super::socket::{GRACE_TIME, GREETING_TIME, Socket};
use crate::node::Phase;

const MAX_CALLS: u32 = 1024;
/// What each stalled stream can leave unread, and unsent.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// It is more than all the streams' windows together, so stalled streams cannot use it up. h2 also closes a connection
/// whose unread small frames cost half of this.
const CONNECTION_WINDOW_BYTES: u32 = (MAX_CALLS + 1) * STREAM_WINDOW_BYTES;
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PING_TIME: Duration = Duration::from_secs(20);
/// The size of each of the frames that `graceful_shutdown` writes: GOAWAY, and then PING.
const FAREWELL_FRAME_BYTES: usize = 17;

struct Connection<'a> {
    h2: h2::server::Connection<Socket, Unsent>,
    socket: Socket,
    intake: Intake<'a>,
    due: VecDeque<Due<'a>>,
    waiting: FuturesUnordered<Waiting<'a>>,
    /// Each alarm has a waker of its own, so a turn does not poll them all.
    alarms: FuturesUnordered<BoxFuture<'a, Alarm>>,
    stage: Stage,
}

enum Alarm {
    /// The connection has aged out, or the server is closing.
    Retire,
    GraceEnded,
    /// The client has gone silent, or other connections need this one's memory.
    Abort,
}

/// Closing takes two GOAWAYs. The first tells the client to open no more calls, and h2 sends the last when the client
/// answers a PING. But grpcio may still send a new call behind that answer, and h2 0.4 then closes the connection with
/// the calls that it has accepted. So the PING is held back until the client has long acted on the first GOAWAY.
enum Stage {
    Open,
    Retiring,
    InGrace { ping: Vec<u8> },
    Closing { ping: Vec<u8> },
}

/// Serves until the connection closes, and returns whether it did so in order. The client is told to reconnect after
/// `age`.
pub async fn serve(socket: Socket, services: &Services, age: Duration) -> bool {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_CALLS)
        .max_local_error_reset_streams(Some(MAX_CALLS as usize))
        .max_pending_accept_reset_streams(MAX_CALLS as usize)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_send_buffer_size(STREAM_WINDOW_BYTES as usize)
        .initial_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .handshake(socket.clone());
    let Ok(Ok(mut h2)) = timeout(GREETING_TIME, socket.in_turns(handshake)).await else {
        tracing::debug!("a connection did not begin HTTP/2");
        return false;
    };
    let intake = Intake::new(services);
    let holder = intake.holder.clone();
    let mut phase = services.node.phase();
    let pings = h2.ping_pong();
    let retire = async move {
        _ = timeout(age, phase.wait_for(|phase| *phase == Phase::Closing)).await;
        Alarm::Retire
    };
    let abort = async move {
        tokio::select! {
            () = holder.evicted() => Alarm::Abort,
            () = keep_pinging(pings) => Alarm::Abort,
        }
    };
    let alarms = FuturesUnordered::from_iter([Box::pin(retire) as BoxFuture<_>, Box::pin(abort)]);
    let (due, waiting) = (VecDeque::new(), FuturesUnordered::new());
    let mut connection = Connection { h2, socket, intake, due, waiting, alarms, stage: Stage::Open };
    poll_fn(|context| connection.take_turn(context)).await
}

impl<'a> Connection<'a> {
    /// Whatever is handed to h2 wakes the task again, and is sent in the next turn. When the connection is over, the
    /// result is true if h2 closed it in order.
    fn take_turn(&mut self, context: &mut Context) -> Poll<bool> {
        self.socket.lock().begin_turn();
        while let Poll::Ready(Some(alarm)) = self.alarms.poll_next_unpin(context) {
            match alarm {
                Alarm::Retire => self.stage = Stage::Retiring,
                Alarm::GraceEnded => self.end_grace(),
                Alarm::Abort => return Poll::Ready(false),
            }
        }
        let mut now = None;
        while let Poll::Ready(call) = self.h2.poll_accept(context) {
            let Some(Ok((request, response))) = call else { return Poll::Ready(true) };
            let call = (request.map(Body::Http2), Outlet::Http2(response));
            let now = *now.get_or_insert_with(Instant::now);
            if let Some(waiting) = self.intake.take(context, call, now, |due| self.due.push_back(due)) {
                self.waiting.push(waiting);
            }
        }
        if !matches!(self.stage, Stage::Open) {
            self.go_on_closing(context);
        }
        if let Poll::Ready(Err(_)) = self.socket.lock().poll_send(context) {
            return Poll::Ready(false);
        }
        if !self.waiting.is_empty() {
            self.intake.holder.wake_if_caught_up();
        }
        while !self.waiting.is_empty()
            && let Poll::Ready(Some(outcome)) = self.waiting.poll_next_unpin(context)
        {
            if let Some(due) = outcome {
                self.due.push_back(due);
            }
        }
        if !self.due.is_empty() && self.intake.holder.is_backed_up() {
            self.put_off_bulky_calls(context);
        }
        if !self.due.is_empty() {
            let answered = answer_due(&self.intake.services.node, self.due.iter_mut());
            self.due.drain(..answered);
            if self.due.is_empty() {
                self.due.shrink_to(64);
            } else {
                context.waker().wake_by_ref();
            }
        }
        self.socket.lock().settle(&self.intake.holder, self.waiting.len() + self.due.len());
        Poll::Pending
    }

    /// Has batches and dictionaries wait until the client has read more of its answers. A call about one listener
    /// stays due, however much else is still to be sent.
    #[cold]
    fn put_off_bulky_calls(&mut self, context: &mut Context) {
        for due in std::mem::take(&mut self.due) {
            if matches!(due.method, Method::BatchLookup | Method::GetDictionary) {
                self.waiting.push(self.intake.put_off(due));
                context.waker().wake_by_ref();
            } else {
                self.due.push_back(due);
            }
        }
    }

    fn go_on_closing(&mut self, context: &mut Context) {
        match &mut self.stage {
            Stage::Retiring => {
                self.stage = Stage::InGrace { ping: self.go_away(context) };
                self.alarms.push(Box::pin(async {
                    sleep(GRACE_TIME).await;
                    Alarm::GraceEnded
                }));
                context.waker().wake_by_ref();
            }
            Stage::Closing { ping } => {
                if let Some(frames) = self.socket.lock().whole_frames() {
                    frames.append(ping);
                }
            }
            Stage::Open | Stage::InGrace { .. } => {}
        }
    }

    /// Has h2 write its first GOAWAY, and takes its PING out of the outbox. All that h2 can send is gathered first, so
    /// that those two frames are the outbox's last.
    fn go_away(&mut self, context: &mut Context) -> Vec<u8> {
        self.socket.lock().gather_all();
        _ = self.h2.poll_closed(context);
        let before = self.socket.lock().whole_frames().map(|frames| frames.len());
        self.h2.graceful_shutdown();
        _ = self.h2.poll_closed(context);
        match (before, self.socket.lock().whole_frames()) {
            (Some(before), Some(frames)) if frames.len() == before + 2 * FAREWELL_FRAME_BYTES => {
                frames.split_off(before + FAREWELL_FRAME_BYTES)
            }
            _ => vec![],
        }
    }

    fn end_grace(&mut self) {
        if let Stage::InGrace { ping } = &mut self.stage {
            self.stage = Stage::Closing { ping: std::mem::take(ping) };
        }
        self.intake.is_ending.store(true, Ordering::Relaxed);
        // Moving the waiting calls to a new set has each polled again, so that streams see the flag.
        self.waiting = std::mem::take(&mut self.waiting).into_iter().collect();
    }
}

/// Pings the client now and then, and returns once a PING has gone unanswered.
async fn keep_pinging(pings: Option<h2::PingPong>) {
    let Some(mut pings) = pings else { return };
    loop {
        sleep(PING_INTERVAL).await;
        let Ok(Ok(_)) = timeout(PING_TIME, pings.ping(h2::Ping::opaque())).await else { return };
    }
}
