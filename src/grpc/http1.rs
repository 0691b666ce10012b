//! One HTTP/1.1 connection. hyper reads and writes it, and each request goes through the same door as one on HTTP/2.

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

use super::calls::{Door, Services, answer_due};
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
    let (door, started, is_working) = (Door::new(services), Instant::now(), AtomicBool::new(false));
    let service = service_fn(|request| async {
        let mut response = answer(&door, request, &is_working).await?;
        // A refusal may leave the body unread, and hyper then closes the connection without having said so.
        if !response.status().is_success() || started.elapsed() >= age || door.is_ending.load(Ordering::Relaxed) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, oneshot::error::RecvError>(response.map(Full::new))
    });
    let mut builder = Builder::new();
    builder.max_buf_size(MAX_HEADER_BYTES as usize).header_read_timeout(None).auto_date_header(false).half_close(true);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket.clone()), service));
    let mut closing = pin!(Some(until_closing(&door)));
    let mut abort = pin!(async {
        tokio::select! {
            () = door.holder.evicted() => {}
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
        let (outcome, mut socket) = (connection.as_mut().poll(context), socket.lock());
        if let Poll::Ready(Err(_)) = socket.poll_send(context) {
            return Poll::Ready(false);
        }
        socket.settle(&door.holder, 0);
        outcome.map(|_| true)
    })
    .await
}

async fn answer(
    door: &Door<'_>,
    request: Request<Incoming>,
    is_working: &AtomicBool,
) -> Result<Response<Unsent>, oneshot::error::RecvError> {
    // These may rightly take long, and only a caller with a token gets that far.
    let is_slow = matches!(Handler::of(request.uri().path()), Some((Handler::Admin | Handler::Audience, _)));
    is_working.store(is_slow, Ordering::Relaxed);
    let ((sender, response), mut due) = (oneshot::channel(), None);
    let mut call = Some((request.map(Body::Http1), Outlet::Http1(Some(sender))));
    let take = |context: &mut std::task::Context| {
        Poll::Ready(call.take().and_then(|call| door.take(context, call, Instant::now(), |whole| due = Some(whole))))
    };
    if let Some(waiting) = poll_fn(take).await {
        due = waiting.await;
    }
    while due.is_some() && answer_due(&door.services.node, due.iter_mut()) == 0 {}
    is_working.store(false, Ordering::Relaxed);
    response.await
}

/// It ends when an idle connection may be closed. Until then, a request that is on its way is still answered.
async fn until_closing(door: &Door<'_>) {
    _ = door.services.node.phase().wait_for(|phase| *phase == Phase::Closing).await;
    door.is_ending.store(true, Ordering::Relaxed);
    sleep(GRACE_TIME).await;
}

async fn until_silent(socket: &Socket, is_working: &AtomicBool) {
    let (mut ticks, mut moved_bytes) = (interval_at((Instant::now() + SILENT_TIME).into(), SILENT_TIME), 0);
    loop {
        ticks.tick().await;
        let now = socket.lock().moved_bytes();
        if std::mem::replace(&mut moved_bytes, now) == now && !is_working.load(Ordering::Relaxed) {
            return;
        }
    }
}
