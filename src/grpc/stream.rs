//! StreamLookup: whatever requests are waiting are answered together, while the client has room for the answers.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tonic::{Code, Status};

use super::answers::{Request, answer_each, take_bytes, write_failure};
use super::head::Method;
use super::reply::Reply;
use super::requests::Requests;
use crate::access::Need;
use crate::answer::admit;
use crate::node::Node;
use crate::settings::TokenHash;

pub async fn serve(node: &Node, token: Option<TokenHash>, mut requests: Requests, mut reply: Reply<'_>) {
    let result = poll_fn(|context| take_turn(context, node, token, &mut requests, &mut reply)).await;
    // Each request has been counted as a call. A stream that fails counts as one more, which took no time.
    let calls = reply.calls.take();
    let now = Instant::now();
    let result = result.map_err(|status| reply.true_cause(status, now));
    if let (Some(calls), Err(status)) = (calls, &result)
        && !matches!(status.code(), Code::Cancelled | Code::Unavailable)
    {
        calls.record(status.code() as usize, Duration::ZERO, 1);
    }
    reply.end(result, now);
}

fn take_turn(
    context: &mut Context,
    node: &Node,
    token: Option<TokenHash>,
    requests: &mut Requests,
    reply: &mut Reply,
) -> Poll<Result<(), Status>> {
    reply.open()?;
    let mut has_more = requests.poll_any(context)?;
    if has_more == Poll::Ready(true) {
        ready!(reply.poll_window(context, Some(requests)))?;
        answer(node, token, requests, reply)?;
        has_more = requests.poll_any(context)?;
    }
    match has_more {
        Poll::Ready(false) => return Poll::Ready(Ok(())),
        Poll::Ready(true) => context.waker().wake_by_ref(),
        Poll::Pending => {}
    }
    reply.poll_stop(context).map(Err)
}

/// Answers a turn's worth of the requests that are ready. The token is checked each time, so one that is taken out of
/// the settings ends its streams.
fn answer(node: &Node, token: Option<TokenHash>, requests: &mut Requests, reply: &mut Reply) -> Result<(), Status> {
    let (started, serving, calls) = (Instant::now(), node.serving(), reply.calls);
    admit(&serving, token, Need::AnyLookup)?;
    let record = |code: Code, count| {
        if let Some(calls) = calls {
            calls.record(code as usize, started.elapsed(), count);
        }
    };
    let (mut answered, mut failed) = (0, 0);
    let ready = requests.messages.ready().map(|bytes| (Request { method: Method::Lookup, token: &token, bytes }, ()));
    let bytes = answer_each(node, &serving, ready, take_bytes, |(), result, out| {
        if let Err(status) = result {
            write_failure(out, &status);
            record(status.code(), 1);
            failed += 1;
        }
        answered += 1;
    });
    record(Code::Ok, answered - failed);
    requests.messages.consume(answered as usize);
    if bytes.is_empty() { Ok(()) } else { reply.send(bytes) }
}
