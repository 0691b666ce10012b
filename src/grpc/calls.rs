//! Takes in each new call: checks its token before its body is read, and hands it to what will answer it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll};
use std::time::Instant;

use http::Version;
use http::header::HOST;
use http::request::Parts;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Status;
use tonic::service::Routes;

use super::answers::{Request, answer_each, take_bytes};
use super::head::{CALLS, ContentType, Handler, Head, Method};
use super::messages::Messages;
use super::protocol::Protocol;
use super::reply::{Outlet, Reply};
use super::requests::{Body, Requests};
use super::room::{Charge, Holder, Room};
use super::socket::GRACE_TIME;
use super::{explain, generated, stream, writes};
use crate::answer::{Unanswered, WriteQueue, admit};
use crate::metrics::Calls;
use crate::node::Node;
use crate::settings::TokenHash;

const MAX_OPEN_STREAMS: usize = 1024;

/// What all connections share.
pub struct Services {
    pub node: Arc<Node>,
    pub(super) room: Arc<Room>,
    generated: Routes,
    /// The metrics of each of [`CALLS`], in the same order.
    counters: [Arc<Calls>; CALLS.len()],
    bids: Arc<Calls>,
    open_streams: Semaphore,
    writes: WriteQueue,
}

/// Takes in one connection's calls, and has what they share.
pub struct Intake<'a> {
    pub services: &'a Services,
    pub holder: Arc<Holder>,
    /// Once it is set, streams end when they are next polled.
    pub is_ending: Arc<AtomicBool>,
}

/// A unary lookup call whose request is whole.
pub struct Due<'a> {
    pub method: Method,
    pub token: Option<TokenHash>,
    pub messages: Messages,
    pub reply: Reply<'a>,
}

/// A call that has to wait for something. It may end by becoming due.
pub type Waiting<'a> = Pin<Box<dyn Future<Output = Option<Due<'a>>> + Send + 'a>>;

impl Services {
    pub fn new(node: Arc<Node>, generated: Routes) -> Services {
        let counters = CALLS.map(|(path, _)| node.metrics.calls(path.rsplit('/').next().unwrap_or(path)));
        let open_streams = Semaphore::new(MAX_OPEN_STREAMS);
        let writes = WriteQueue::new(node.clone());
        let bids = node.metrics.calls("OpenRTB");
        Services { node, room: Arc::default(), generated: generated.prepare(), counters, bids, open_streams, writes }
    }

    /// What all connections hold, of requests and answers.
    pub fn held_bytes(&self) -> usize {
        self.room.held_bytes()
    }
}

impl<'a> Intake<'a> {
    pub fn new(services: &'a Services) -> Intake<'a> {
        Intake { services, holder: Holder::new(services.room.clone()), is_ending: Arc::default() }
    }

    /// Starts a call. Most come whole, and are handed to `due` at once. A call that must wait is returned, for the
    /// connection to poll. So is a refused one whose body is still to be read.
    #[inline]
    pub fn take(
        &self,
        context: &mut Context,
        (request, outlet): (http::Request<Body>, Outlet),
        now: Instant,
        due: impl FnOnce(Due<'a>),
    ) -> Option<Waiting<'a>> {
        let services = self.services;
        let (parts, body) = request.into_parts();
        let head = Head::read(&parts.headers);
        let is_plain_grpc =
            head.content_type == ContentType::Grpc && !head.has_origin && parts.version == Version::HTTP_2;
        let (protocol, sender) = match is_plain_grpc {
            true => (Ok(Protocol::Grpc), Ok(())),
            false => (Protocol::of(&parts, head.content_type), self.check_sender(&parts, &head)),
        };
        let route = match protocol {
            Ok(Protocol::Bid) => Some((Handler::Direct(Method::Match), Some(&*services.bids))),
            _ => Handler::of(parts.uri.path())
                .map(|(handler, place)| (handler, place.map(|place| &*services.counters[place]))),
        };
        // An admin call is not charged, so that other clients cannot crowd out an operator.
        let charge =
            if matches!(route, Some((Handler::Admin, _))) { Charge::default() } else { Charge::to(&self.holder) };
        let token = head.token;
        let mut reply = Reply::new(outlet, parts.headers, now, head.timeout, charge.another());
        reply.protocol = match protocol {
            Ok(protocol) => protocol,
            Err((http_status, status)) => {
                reply.protocol = Protocol::Proto;
                reply.end_bare(http_status, Some(status));
                return let_finish(body);
            }
        };
        let Some((handler, calls)) = route else {
            return refuse(reply, Status::unimplemented("segmentd has no such call"));
        };
        reply.calls = calls;
        let admitted = || handler.need().map_or(Ok(()), |need| admit(&services.node.serving(), token, need));
        if let Err(denied) = sender.and_then(|()| admitted()) {
            let finishing = if reply.protocol.is_bare() { let_finish(body) } else { None };
            return refuse(reply, denied.into()).or(finishing);
        }
        let mut requests = Requests::new(body, Messages::new(head.encoding, handler.max_request_bytes(), charge));
        if reply.protocol.is_bare() {
            let translation =
                reply.protocol.translation(parts.uri.path(), || services.node.setup().config.settings.clone());
            if let Err(status) = translation.and_then(|translate| requests.expect_bare(translate, head.body_bytes)) {
                return refuse(reply, status);
            }
        } else if matches!(handler, Handler::StreamLookup | Handler::Open) {
            reply.is_ending = Some(self.is_ending.clone());
        }
        match handler {
            Handler::Direct(method) => {
                match requests.poll_only(context) {
                    Poll::Ready(Ok(())) => due(Due { method, token, messages: requests.into_messages(), reply }),
                    Poll::Ready(Err(status)) => return refuse(reply, status),
                    Poll::Pending => return Some(Box::pin(await_request(method, token, requests, reply))),
                }
                None
            }
            Handler::StreamLookup => {
                let Ok(permit) = services.open_streams.try_acquire() else {
                    let advice = format!("{MAX_OPEN_STREAMS} streams are open; close some, or share one");
                    return refuse(reply, Status::resource_exhausted(advice));
                };
                Some(Box::pin(async move {
                    stream::serve(&services.node, token, requests, reply).await;
                    drop(permit);
                    None
                }))
            }
            Handler::Explain => Some(Box::pin(async move {
                let result = explain::serve(&services.node, token, requests, &mut reply).await;
                reply.end(result, Instant::now());
                None
            })),
            Handler::Write => Some(Box::pin(async move {
                let result = writes::serve(&services.node, &services.writes, token, requests, &mut reply).await;
                reply.end(result, Instant::now());
                None
            })),
            Handler::Audience | Handler::Admin | Handler::Open => {
                // Only the path is kept, since the rest of the URI may be long and nobody is charged for it.
                let uri = parts.uri.path().parse().unwrap_or_default();
                Some(Box::pin(async move {
                    let result = generated::serve(&services.generated, uri, token, requests, &mut reply).await;
                    reply.end(result, Instant::now());
                    None
                }))
            }
        }
    }

    /// Whether a call that a browser may have sent is let in.
    #[cold]
    fn check_sender(&self, request: &Parts, head: &Head) -> Result<(), Unanswered> {
        let named = request.headers.get(HOST).map(|host| host.as_bytes());
        let host = request.uri.authority().map(|host| host.as_str().as_bytes()).or(named);
        // A gRPC call's host is not checked, since its client may give any name. A browser that sent one would also
        // send an Origin header, which is checked.
        let host = host.filter(|_| !matches!(head.content_type, ContentType::Grpc | ContentType::None));
        Ok(self.services.node.serving().setup.policy.identify(head.token).may_come_from(head.has_origin, host)?)
    }

    /// Has a call wait until its client has read enough of the answers before it.
    pub fn put_off(&self, mut due: Due<'a>) -> Waiting<'a> {
        let holder = self.holder.clone();
        Box::pin(async move {
            let caught_up = async {
                holder.caught_up().await;
                Ok(())
            };
            match due.reply.wait(caught_up).await {
                Ok(()) => Some(due),
                Err(status) => refuse(due.reply, status),
            }
        })
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        self.holder.leave();
    }
}

/// Answers a turn's worth of calls as one round, and returns how many. The rest must be given again.
#[inline]
pub fn answer_due<'d, 'a: 'd>(node: &Node, due: impl Iterator<Item = &'d mut Due<'a>>) -> usize {
    let mut answered = 0;
    let requests = due.map(|Due { method, token, messages, reply }| {
        (Request { method: *method, token, bytes: messages.ready().next().unwrap_or_default() }, reply)
    });
    answer_each(
        node,
        &node.serving(),
        requests,
        |_| (),
        |reply, result, out| {
            let now = Instant::now();
            let bytes = take_bytes(out);
            answered += 1;
            let result = result.and_then(|()| reply.check_deadline(now)).and_then(|()| reply.send_only(bytes));
            reply.end(result, now);
        },
    );
    answered
}

/// Gives a request that has been refused a moment to end. Its stream would otherwise be reset, and curl then reports
/// that in place of the refusal.
#[cold]
fn let_finish<'a>(body: Body) -> Option<Waiting<'a>> {
    let Body::Http2(mut body) = body else { return None };
    Some(Box::pin(async move {
        _ = timeout(GRACE_TIME, async { while let Some(Ok(_)) = body.data().await {} }).await;
        None
    }))
}

async fn await_request(
    method: Method,
    token: Option<TokenHash>,
    mut requests: Requests,
    mut reply: Reply<'_>,
) -> Option<Due<'_>> {
    match reply.wait(poll_fn(|context| requests.poll_only(context))).await {
        Ok(()) => Some(Due { method, token, messages: requests.into_messages(), reply }),
        Err(status) => refuse(reply, status),
    }
}

/// Ends a call with a failure. It always returns `None`, since nothing of the call is left to wait for.
#[cold]
fn refuse<T>(mut reply: Reply, status: Status) -> Option<T> {
    reply.end(Err(status), Instant::now());
    None
}
