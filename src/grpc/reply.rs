//! One call's way back to its client: its answers, its status, its deadline, and its place in the metrics.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Buf;
use h2::SendStream;
use h2::server::SendResponse;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::time::{Sleep, sleep_until};
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::{Code, Status};

use super::requests::{Requests, gone};
use super::room::Charge;
use crate::metrics::Calls;

/// What h2 holds for an answer, beside its bytes.
const ANSWER_OVERHEAD_BYTES: usize = 512;
/// A request's map of headers is used again only up to this size, since nobody is charged for it.
const MAX_SPARE_HEADERS: usize = 12;
const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

pub struct Reply<'a> {
    response: SendResponse<Unsent>,
    /// It is there once the response's headers have been sent.
    body: Option<SendStream<Unsent>>,
    /// The request's emptied headers, to be used again for the response's.
    spare: HeaderMap,
    /// Health and reflection are not counted.
    pub calls: Option<&'a Calls>,
    started: Instant,
    timeout: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
    charge: Charge,
    /// For a call that may go on for ever: what tells it that its connection is closing.
    pub is_ending: Option<Arc<AtomicBool>>,
}

/// Framed messages that h2 has yet to write.
pub struct Unsent {
    bytes: Vec<u8>,
    written: usize,
    _charge: Charge,
}

impl<'a> Reply<'a> {
    #[inline]
    pub fn new(
        response: SendResponse<Unsent>,
        mut spare: HeaderMap,
        started: Instant,
        timeout: Option<Duration>,
        charge: Charge,
    ) -> Reply<'a> {
        spare.clear();
        if spare.capacity() > MAX_SPARE_HEADERS {
            spare = HeaderMap::new();
        }
        Reply { response, body: None, spare, calls: None, started, timeout, timer: None, charge, is_ending: None }
    }

    #[inline]
    pub fn check_deadline(&self, now: Instant) -> Result<(), Status> {
        if self.timeout.is_some_and(|timeout| now - self.started >= timeout) { Err(too_late()) } else { Ok(()) }
    }

    /// Runs `work` until it ends, or the call has to.
    pub async fn wait<T>(&mut self, work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let mut work = pin!(work);
        poll_fn(|context| {
            if let Poll::Ready(result) = work.as_mut().poll(context) {
                return Poll::Ready(result);
            }
            let reset = match &mut self.body {
                Some(body) => body.poll_reset(context),
                None => self.response.poll_reset(context),
            };
            if reset.is_ready() { Poll::Ready(Err(gone())) } else { self.poll_stop(context).map(Err) }
        })
        .await
    }

    /// Waits until the call's deadline has passed, or its connection is closing.
    #[inline]
    pub fn poll_stop(&mut self, context: &mut Context) -> Poll<Status> {
        if self.is_ending.as_ref().is_some_and(|is_ending| is_ending.load(Ordering::Relaxed)) {
            return Poll::Ready(Status::unavailable(
                "the connection has aged out, or segmentd is shutting down; open a new stream",
            ));
        }
        let Some(deadline) = self.timeout.and_then(|timeout| self.started.checked_add(timeout)) else {
            return Poll::Pending;
        };
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline.into()))).as_mut().poll(context));
        Poll::Ready(too_late())
    }

    /// Waits until the client has taken enough of what was sent for more to be made. Meanwhile it takes in the
    /// requests that arrive, so that they are charged for.
    #[inline]
    pub fn poll_window(&mut self, context: &mut Context, requests: Option<&mut Requests>) -> Poll<Result<(), Status>> {
        let body = self.open()?;
        if body.capacity() > 0 {
            return Poll::Ready(Ok(()));
        }
        body.reserve_capacity(1);
        if let Poll::Ready(capacity) = body.poll_capacity(context) {
            return Poll::Ready(capacity.and_then(Result::ok).map(drop).ok_or_else(gone));
        }
        if let Some(requests) = requests {
            _ = requests.poll_any(context)?;
        }
        self.poll_stop(context).map(Err)
    }

    /// Sends some of a stream's framed messages.
    #[inline]
    pub fn send(&mut self, bytes: Vec<u8>) -> Result<(), Status> {
        let mut charge = self.charge.another();
        charge.set(bytes.capacity() + ANSWER_OVERHEAD_BYTES);
        self.open()?.send_data(Unsent { bytes, written: 0, _charge: charge }, false).map_err(|_| gone())
    }

    /// Sends a unary call's framed answer, unless it is large and there is no room for it.
    #[inline]
    pub fn send_only(&mut self, bytes: Vec<u8>) -> Result<(), Status> {
        let mut charge = std::mem::take(&mut self.charge).into_answer();
        charge.try_set(bytes.capacity() + ANSWER_OVERHEAD_BYTES)?;
        self.open()?.send_data(Unsent { bytes, written: 0, _charge: charge }, false).map_err(|_| gone())
    }

    /// Sends the call's status, and counts the call.
    #[inline]
    pub fn end(&mut self, result: Result<(), Status>, now: Instant) {
        let (took, mut trailers) = (now - self.started, HeaderMap::with_capacity(1));
        let code = match result {
            Ok(()) => {
                trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
                Code::Ok
            }
            Err(status) => {
                let status = self.true_cause(status, now);
                let _ = status.add_header(&mut trailers);
                status.code()
            }
        };
        // These fail only if the client has gone.
        if let Some(body) = &mut self.body {
            let _ = body.send_trailers(trailers);
        } else {
            trailers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
            let _ = self.response.send_response(response(trailers), true);
        }
        if let Some(calls) = self.calls {
            calls.record(code as usize, took, 1);
        }
    }

    /// A client's clock starts first, so at a deadline its reset comes a little before the server's timer.
    pub fn true_cause(&self, status: Status, now: Instant) -> Status {
        let is_late = self.timeout.is_some_and(|timeout| now - self.started >= timeout.mul_f32(0.9));
        if status.code() == Code::Cancelled && is_late { too_late() } else { status }
    }

    /// Sends the response's headers, unless that has been done.
    #[inline]
    pub fn open(&mut self) -> Result<&mut SendStream<Unsent>, Status> {
        if self.body.is_none() {
            self.body = self.response.send_response(response(std::mem::take(&mut self.spare)), false).ok();
        }
        self.body.as_mut().ok_or_else(gone)
    }
}

impl Buf for Unsent {
    #[inline]
    fn remaining(&self) -> usize {
        self.bytes.len() - self.written
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        &self.bytes[self.written..]
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.written += count;
    }
}

#[inline]
fn response(mut headers: HeaderMap) -> http::Response<()> {
    let mut response = http::Response::new(());
    headers.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    *response.headers_mut() = headers;
    response
}

fn too_late() -> Status {
    Status::deadline_exceeded("the call's deadline passed in the server")
}
