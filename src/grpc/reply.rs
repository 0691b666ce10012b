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
use http::header::{ALLOW, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep_until};
use tonic::{Code, Status};

use super::protocol::{Protocol, end_of_stream, error_json, http_status};
use super::requests::{Requests, gone};
use super::room::Charge;
use crate::metrics::Calls;

/// What h2 holds for an answer, beside its bytes.
const ANSWER_OVERHEAD_BYTES: usize = 512;
/// A request's map of headers is used again only up to this size, since nobody is charged for it.
const MAX_SPARE_HEADERS: usize = 12;
const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

pub struct Reply<'a> {
    outlet: Outlet,
    pub protocol: Protocol,
    /// The response's body on HTTP/2, once its headers have been sent.
    body: Option<SendStream<Unsent>>,
    /// A bare answer waits here for the call's status, which goes before it.
    bare: Option<Box<Unsent>>,
    /// The request's emptied headers, to be used again for the response's.
    spare: HeaderMap,
    /// Where the call is counted. It is `None` for health and reflection, which are not.
    pub calls: Option<&'a Calls>,
    started: Instant,
    timeout: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
    charge: Charge,
    /// For a call that may go on for ever: what tells it that its connection is closing.
    pub is_ending: Option<Arc<AtomicBool>>,
}

pub enum Outlet {
    Http2(SendResponse<Unsent>),
    /// HTTP/1.1 takes one whole response, and the sender is gone once that has been sent.
    Http1(Option<oneshot::Sender<http::Response<Unsent>>>),
}

/// Bytes of an answer that have yet to be written.
#[derive(Default)]
pub struct Unsent {
    bytes: Vec<u8>,
    written: usize,
    _charge: Charge,
}

impl<'a> Reply<'a> {
    #[inline]
    pub fn new(
        outlet: Outlet,
        mut spare: HeaderMap,
        started: Instant,
        timeout: Option<Duration>,
        charge: Charge,
    ) -> Reply<'a> {
        spare.clear();
        if spare.capacity() > MAX_SPARE_HEADERS {
            spare = HeaderMap::new();
        }
        Reply {
            outlet,
            protocol: Protocol::Grpc,
            body: None,
            bare: None,
            spare,
            calls: None,
            started,
            timeout,
            timer: None,
            charge,
            is_ending: None,
        }
    }

    #[inline]
    pub fn check_deadline(&self, now: Instant) -> Result<(), Status> {
        if self.timeout.is_some_and(|timeout| now - self.started >= timeout) { Err(too_late()) } else { Ok(()) }
    }

    /// Runs `work` to its end. It fails sooner if the client goes away, the deadline passes or the connection closes.
    pub async fn wait<T>(&mut self, work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let mut work = pin!(work);
        poll_fn(|context| {
            if let Poll::Ready(result) = work.as_mut().poll(context) {
                return Poll::Ready(result);
            }
            let reset = match (&mut self.body, &mut self.outlet) {
                (Some(body), _) => body.poll_reset(context),
                (None, Outlet::Http2(response)) => response.poll_reset(context),
                (None, Outlet::Http1(_)) => Poll::Pending,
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
        let bytes = self.in_protocol(bytes);
        self.hand_over(self.charged(bytes))
    }

    /// Sends a unary call's framed answer, unless it is large and there is no room for it.
    #[inline]
    pub fn send_only(&mut self, bytes: Vec<u8>) -> Result<(), Status> {
        let bytes = self.in_protocol(bytes);
        let mut charge = std::mem::take(&mut self.charge).into_answer();
        charge.try_set(bytes.capacity() + ANSWER_OVERHEAD_BYTES)?;
        self.hand_over(Unsent { bytes, written: 0, _charge: charge })
    }

    /// Sends the call's status, and counts the call.
    #[inline]
    pub fn end(&mut self, result: Result<(), Status>, now: Instant) {
        let failure = result.err().map(|status| self.true_cause(status, now));
        let code = failure.as_ref().map_or(Code::Ok, Status::code);
        // Sending fails only if the client has gone.
        match self.protocol {
            Protocol::Grpc => self.end_grpc(failure),
            Protocol::ConnectStream => {
                let last = self.charged(end_of_stream(failure.as_ref()));
                if let Ok(body) = self.open() {
                    _ = body.send_data(last, true);
                }
            }
            _ => self.end_bare(http_status(code), failure),
        }
        if let Some(calls) = self.calls {
            calls.record(code as usize, now - self.started, 1);
        }
    }

    /// Sends a whole response: the answer that waits, or else the failure in JSON.
    #[inline(never)]
    pub fn end_bare(&mut self, status: StatusCode, failure: Option<Status>) {
        let mut response = self.response(failure.is_some());
        let body = match failure {
            Some(failure) => self.charged(error_json(&failure)),
            None => *self.bare.take().unwrap_or_default(),
        };
        *response.status_mut() = status;
        match status {
            StatusCode::METHOD_NOT_ALLOWED => {
                _ = response.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"))
            }
            StatusCode::UNAUTHORIZED => {
                _ = response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            _ => {}
        }
        match &mut self.outlet {
            Outlet::Http2(outlet) => {
                if let Ok(mut stream) = outlet.send_response(response, false) {
                    _ = stream.send_data(body, true);
                }
            }
            Outlet::Http1(outlet) => {
                if let Some(sender) = outlet.take() {
                    _ = sender.send(response.map(|()| body));
                }
            }
        }
    }

    /// Counts a cancellation in the last tenth of a call's time as a missed deadline. A client's clock starts first, so
    /// at a deadline its reset comes a little before the server's timer.
    pub fn true_cause(&self, status: Status, now: Instant) -> Status {
        let is_late = self.timeout.is_some_and(|timeout| now - self.started >= timeout.mul_f32(0.9));
        if status.code() == Code::Cancelled && is_late { too_late() } else { status }
    }

    /// Sends the response's headers, unless that has been done.
    #[inline]
    pub fn open(&mut self) -> Result<&mut SendStream<Unsent>, Status> {
        if self.body.is_none() {
            let response = self.response(false);
            if let Outlet::Http2(outlet) = &mut self.outlet {
                self.body = outlet.send_response(response, false).ok();
            }
        }
        self.body.as_mut().ok_or_else(gone)
    }

    #[inline]
    fn end_grpc(&mut self, failure: Option<Status>) {
        let mut trailers = HeaderMap::with_capacity(1);
        match failure {
            None => _ = trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0")),
            Some(status) => _ = status.add_header(&mut trailers),
        }
        if let Some(body) = &mut self.body {
            _ = body.send_trailers(trailers);
            return;
        }
        // Nothing has been sent, so the status goes in the response's headers, which end the call.
        trailers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        self.spare = trailers;
        let response = self.response(true);
        if let Outlet::Http2(outlet) = &mut self.outlet {
            _ = outlet.send_response(response, true);
        }
    }

    #[inline]
    fn in_protocol(&self, framed: Vec<u8>) -> Vec<u8> {
        if self.protocol.is_bare() { self.protocol.body(framed) } else { framed }
    }

    #[inline]
    fn charged(&self, bytes: Vec<u8>) -> Unsent {
        let mut charge = self.charge.another();
        charge.set(bytes.capacity() + ANSWER_OVERHEAD_BYTES);
        Unsent { bytes, written: 0, _charge: charge }
    }

    #[inline]
    fn hand_over(&mut self, answer: Unsent) -> Result<(), Status> {
        if self.protocol.is_bare() {
            self.bare = Some(Box::new(answer));
            return Ok(());
        }
        self.open()?.send_data(answer, false).map_err(|_| gone())
    }

    #[inline]
    fn response(&mut self, is_failure: bool) -> http::Response<()> {
        let mut response = http::Response::new(());
        *response.headers_mut() = std::mem::take(&mut self.spare);
        response.headers_mut().insert(CONTENT_TYPE, self.protocol.content_type(is_failure));
        response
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

fn too_late() -> Status {
    Status::deadline_exceeded("the call's deadline passed in the server")
}
