//! StreamLookup: whatever requests are waiting are answered together, so that their cache misses overlap.
//!
//! It is polled only while the client has room for answers, so a client that never reads holds bounded memory.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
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

pub struct Answers {
    node: Arc<Node>,
    calls: Arc<Calls>,
    token: Option<TokenHash>,
    /// It is `None` once it has ended.
    requests: Option<Streaming<Bytes>>,
    waiting: Vec<Bytes>,
    /// Answers not yet sent, end to end, and their lengths.
    answered: Bytes,
    lengths: VecDeque<usize>,
    /// What ends the stream, once the answers before it are sent.
    failure: Option<Status>,
    closing: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Answers {
    pub fn new(node: Arc<Node>, calls: Arc<Calls>, token: Option<TokenHash>, requests: Streaming<Bytes>) -> Answers {
        let mut phase = node.phase();
        let closing = Box::pin(async move { drop(phase.wait_for(|phase| *phase == Phase::Closing).await) });
        let (waiting, answered, lengths, failure) = Default::default();
        Answers { node, calls, token, requests: Some(requests), waiting, answered, lengths, failure, closing }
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
                Poll::Ready(end) => (self.requests, self.failure) = (None, end.and_then(Result::err)),
                Poll::Pending => return,
            }
        }
    }

    /// The token is checked for each batch, so one that is taken out of the settings ends its streams.
    fn answer(&mut self) {
        let (started, serving) = (Instant::now(), self.node.serving());
        let caller = serving.setup.policy.identify(self.token);
        if let Err(refusal) = caller.may(Need::AnyLookup) {
            self.calls.record(Code::Unauthenticated as usize, started.elapsed(), 1);
            (self.requests, self.waiting, self.failure) = (None, vec![], Some(denied(refusal)));
            return;
        }
        let call = Call { serving: &serving, caller, today: self.node.clock.today() };
        let (mut out, mut start, mut good) = (Vec::with_capacity(256 * self.waiting.len() + 1024), 0, 0);
        BUFFERS.with_borrow_mut(|buffers| {
            let done = |end, failure: Option<&Status>| {
                self.lengths.push_back(end - std::mem::replace(&mut start, end));
                match failure {
                    Some(status) => self.calls.record(status.code() as usize, started.elapsed(), 1),
                    None => good += 1,
                }
            };
            vectorized(
                #[inline(always)]
                || call.lookups(&self.waiting, buffers, &mut out, BATCH_BYTES, done),
            );
        });
        self.calls.record(Code::Ok as usize, started.elapsed(), good);
        self.waiting.drain(..self.lengths.len());
        self.answered = out.into();
    }
}

impl Stream for Answers {
    type Item = Result<Bytes, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(length) = self.lengths.pop_front() {
                return Poll::Ready(Some(Ok(self.answered.split_to(length))));
            }
            self.receive(context);
            if !self.waiting.is_empty() {
                self.answer();
            } else if self.requests.is_none() {
                return Poll::Ready(self.failure.take().map(Err));
            } else {
                std::task::ready!(self.closing.as_mut().poll(context));
                (self.requests, self.failure) =
                    (None, Some(Status::unavailable("segmentd is shutting down; open a new stream")));
            }
        }
    }
}
