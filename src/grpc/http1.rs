//! One HTTP/1.1 connection. hyper reads and writes it, and each request goes through the same intake as one on HTTP/2.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use http::header::CONNECTION;
use http::{HeaderValue, Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;
use tokio::time::{interval_at, sleep};

use super::calls::{Intake, Services, answer_due};
use super::head::{Handler, MAX_HEADER_BYTES};
use super::reply::{Outlet, Unsent};
use super::requests::Body;
use super::socket::{GRACE_TIME, Socket};
use crate::node::Phase;

/// HTTP/1.1 has no PING, so a connection is closed once it has moved no byte for between one and two of these.
const SILENT_TIME: Duration = Duration::from_secs(60);

/// Serves until the connection closes, and returns whether it did so in order. After `age`, or once the server is
/// closing, the next answer tells the client to connect again.
pub async fn serve(socket: Socket, services: &Services, age: Duration) -> bool {
    let intake = Intake::new(services);
    let started = Instant::now();
    // While a slow call is being worked on, silence does not close the connection.
    let is_working = AtomicBool::new(false);
    let service = service_fn(|request| async {
        let mut response = answer(&intake, request, &is_working).await?;
        // A refusal may leave the body unread, and hyper then closes the connection without having said so.
        if !response.status().is_success() || started.elapsed() >= age || intake.is_ending.load(Ordering::Relaxed) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, oneshot::error::RecvError>(response.map(Full::new))
    });
    let mut builder = Builder::new();
    builder.max_buf_size(MAX_HEADER_BYTES as usize).header_read_timeout(None).auto_date_header(false).half_close(true);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket.clone()), service));
    let mut closing = pin!(Some(until_closing(&intake)));
    let mut abort = pin!(async {
        tokio::select! {
            () = intake.holder.evicted() => {}
            () = until_silent(&socket, &is_working) => {}
        }
    });
    poll_fn(|context| {
        if abort.as_mut().poll(context).is_ready() {
            return Poll::Ready(false);
        }
        if closing.as_mut().as_pin_mut().is_some_and(|closing| closing.poll(context).is_ready()) {
            closing.set(None);
            connection.as_mut().graceful_shutdown();
        }
        socket.lock().begin_turn();
        let outcome = connection.as_mut().poll(context);
        let mut socket = socket.lock();
        if let Poll::Ready(Err(_)) = socket.poll_send(context) {
            return Poll::Ready(false);
        }
        socket.settle(&intake.holder, 0);
        outcome.map(|_| true)
    })
    .await
}

async fn answer(
    intake: &Intake<'_>,
    request: Request<Incoming>,
    is_working: &AtomicBool,
) -> Result<Response<Unsent>, oneshot::error::RecvError> {
    // Admin and audience calls may rightly take long, and only a caller with a token gets that far.
    let is_slow = matches!(Handler::of(request.uri().path()), Some((Handler::Admin | Handler::Audience, _)));
    is_working.store(is_slow, Ordering::Relaxed);
    let (sender, response) = oneshot::channel();
    let mut due = None;
    let mut call = Some((request.map(Body::Http1), Outlet::Http1(Some(sender))));
    let take = |context: &mut std::task::Context| {
        Poll::Ready(call.take().and_then(|call| intake.take(context, call, Instant::now(), |whole| due = Some(whole))))
    };
    if let Some(waiting) = poll_fn(take).await {
        due = waiting.await;
    }
    // A write that overtakes the round leaves the call unanswered, and it is then tried again with the newer view.
    let mut is_answered = due.is_none();
    while !is_answered {
        is_answered = answer_due(&intake.services.node, due.iter_mut()) > 0;
    }
    is_working.store(false, Ordering::Relaxed);
    response.await
}

/// Waits until the server is closing, and then for the grace time, in which a request that is on its way is still
/// answered. After that an idle connection may be closed.
async fn until_closing(intake: &Intake<'_>) {
    _ = intake.services.node.phase().wait_for(|phase| *phase == Phase::Closing).await;
    intake.is_ending.store(true, Ordering::Relaxed);
    sleep(GRACE_TIME).await;
}

/// Waits until the connection has moved no byte from one tick to the next, unless a slow call is being worked on.
async fn until_silent(socket: &Socket, is_working: &AtomicBool) {
    let mut ticks = interval_at((Instant::now() + SILENT_TIME).into(), SILENT_TIME);
    let mut bytes_at_last_tick = 0;
    loop {
        ticks.tick().await;
        let moved_bytes = socket.lock().moved_bytes();
        if moved_bytes == bytes_at_last_tick && !is_working.load(Ordering::Relaxed) {
            return;
        }
        bytes_at_last_tick = moved_bytes;
    }
}
