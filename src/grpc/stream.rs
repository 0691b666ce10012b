//! StreamLookup: whatever requests are waiting are answered together, so that their cache misses overlap.
//!
//! It is polled only while the client has room for answers, so a client that never reads holds bounded memory.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use tokio_stream::Stream;
use tonic::{Code, Status, Streaming};

use super::answers::{BUFFERS, Call, denied};
use crate::access::Need;
use crate::metrics::Calls;
use crate::node::{Node, Phase};
use crate::settings::TokenHash;
use crate::system::vectorized;

const BATCH_REQUESTS: usize = 128;
const BATCH_BYTES: usize = 256 << 10;

/// The response's body. Each batch's answers are framed as they are written, and sent as one piece.
pub struct Answers {
    node: Arc<Node>,
    calls: Arc<Calls>,
    token: Option<TokenHash>,
    /// It is `None` once it has ended.
    requests: Option<Streaming<Bytes>>,
    waiting: Vec<Bytes>,
    /// What ends the stream, once the answers before it are sent. It is `None` once it has been sent.
    ending: Option<Status>,
    closing: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Answers {
    pub fn new(node: Arc<Node>, calls: Arc<Calls>, token: Option<TokenHash>, requests: Streaming<Bytes>) -> Answers {
        let mut phase = node.phase();
        let closing = Box::pin(async move { drop(phase.wait_for(|phase| *phase == Phase::Closing).await) });
        Answers { node, calls, token, requests: Some(requests), waiting: vec![], ending: Some(Status::ok("")), closing }
    }

    fn receive(&mut self, context: &mut Context) {
        let mut bytes: usize = self.waiting.iter().map(Bytes::len).sum();
        while let Some(requests) =
            self.requests.as_mut().filter(|_| self.waiting.len() < BATCH_REQUESTS && bytes < BATCH_BYTES)
        {
            match Pin::new(requests).poll_next(context) {
                Poll::Ready(Some(Ok(request))) => {
                    bytes += request.len();
                    self.waiting.push(request);
                }
                Poll::Ready(Some(Err(failure))) => self.end(failure),
                Poll::Ready(None) => self.requests = None,
                Poll::Pending => return,
            }
        }
    }

    /// The token is checked for each batch, so one that is taken out of the settings ends its streams.
    fn answer(&mut self) -> Option<Bytes> {
        let (started, serving) = (Instant::now(), self.node.serving());
        let call = Call::new(&serving, self.token, &self.node.clock);
        if let Err(refusal) = call.caller.may(Need::AnyLookup) {
            self.calls.record(Code::Unauthenticated as usize, started.elapsed(), 1);
            self.waiting.clear();
            self.end(denied(refusal));
            return None;
        }
        let (mut out, mut failed) = (Vec::with_capacity(256 * self.waiting.len() + 2048), 0);
        let count_failure = |code: Code| {
            self.calls.record(code as usize, started.elapsed(), 1);
            failed += 1;
        };
        let answered = BUFFERS.with_borrow_mut(|buffers| {
            vectorized(
                #[inline(always)]
                || call.lookups(&self.waiting, buffers, &mut out, BATCH_BYTES, count_failure),
            )
        });
        self.calls.record(Code::Ok as usize, started.elapsed(), answered as u64 - failed);
        self.waiting.drain(..answered);
        Some(out.into())
    }

    fn end(&mut self, failure: Status) {
        (self.requests, self.ending) = (None, Some(failure));
    }
}

impl Body for Answers {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        loop {
            self.receive(context);
            if !self.waiting.is_empty() {
                if let Some(answers) = self.answer() {
                    return Poll::Ready(Some(Ok(Frame::data(answers))));
                }
            } else if self.requests.is_none() {
                let mut trailers = HeaderMap::new();
                let written = self.ending.take().map(|status| status.add_header(&mut trailers));
                return Poll::Ready(written.map(|written| written.map(|()| Frame::trailers(trailers))));
            } else {
                std::task::ready!(self.closing.as_mut().poll(context));
                self.end(Status::unavailable("segmentd is shutting down; open a new stream"));
            }
        }
    }
}
