//! Sends each call to its handler, checks its token before its body is read, and counts it.
//!
//! The lookup calls go straight to their answers. The others take tonic's generated services.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::{Grpc, UnaryService};
use tonic::service::Routes;
use tonic::{Code, Request, Response, Status, Streaming};

use super::answers::{BUFFERS, Buffers, Call, denied};
use super::codec::RawCodec;
use super::room::{self, Requests};
use super::stream::Answers;
use crate::access::{Need, bearer};
use crate::metrics::Calls;
use crate::node::Node;
use crate::settings::TokenHash;

/// Room for a batch of the longest ids.
const MAX_REQUEST_BYTES: usize = 4 << 20;

type Answer = fn(Call, &[u8], &mut Buffers) -> Result<Vec<u8>, Status>;

#[derive(Clone, Copy)]
enum Handler {
    Unary(Answer),
    Stream,
    /// A generated service, for callers who meet this need.
    Generated(Need<'static>),
}

/// Every call that needs a token, the commonest first. One that is not here is refused.
const METHODS: &[(&str, Handler)] = &[
    ("LookupService/Lookup", Handler::Unary(|call, request, buffers| call.lookup(request, buffers))),
    ("LookupService/IsMember", Handler::Unary(|call, request, buffers| call.is_member(request, buffers))),
    ("LookupService/Match", Handler::Unary(|call, request, buffers| call.match_campaigns(request, buffers))),
    ("LookupService/BatchLookup", Handler::Unary(|call, request, buffers| call.batch_lookup(request, buffers))),
    ("LookupService/StreamLookup", Handler::Stream),
    ("LookupService/Explain", Handler::Unary(|call, request, buffers| call.explain(request, buffers))),
    // These two check the account themselves, once they have read it.
    ("AudienceService/Reach", Handler::Generated(Need::AnyLookup)),
    ("AudienceService/ListSegments", Handler::Generated(Need::AnyLookup)),
    ("AdminService/SetCampaigns", Handler::Generated(Need::Admin)),
    ("AdminService/ListCampaigns", Handler::Generated(Need::Admin)),
    ("AdminService/Reload", Handler::Generated(Need::Admin)),
    ("AdminService/Status", Handler::Generated(Need::Admin)),
    ("AdminService/Withdraw", Handler::Generated(Need::Admin)),
    ("AdminService/Release", Handler::Generated(Need::Admin)),
    ("AdminService/Rebuild", Handler::Generated(Need::Admin)),
    ("AdminService/DropFeed", Handler::Generated(Need::Admin)),
    ("AdminService/DropIdType", Handler::Generated(Need::Admin)),
    ("AdminService/Erase", Handler::Generated(Need::Admin)),
];

#[derive(Clone)]
pub struct Router(Arc<Shared>);

struct Shared {
    node: Arc<Node>,
    generated: Routes,
    /// For each of [`METHODS`].
    calls: Vec<Arc<Calls>>,
}

impl Router {
    pub fn new(node: Arc<Node>, generated: Routes) -> Router {
        let method = |path: &'static str| path.rsplit('/').next().unwrap_or(path);
        let calls = METHODS.iter().map(|(path, _)| node.metrics.calls(method(path))).collect();
        Router(Arc::new(Shared { node, generated: generated.prepare(), calls }))
    }
}

impl Service<http::Request<Body>> for Router {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let (started, shared) = (Instant::now(), self.0.clone());
        let Some(path) = request.uri().path().strip_prefix("/segmentd.v1.") else {
            return Box::pin(shared.generated.clone().call(request));
        };
        let Some(method) = METHODS.iter().position(|(known, _)| *known == path) else {
            return Box::pin(ready(Ok(Status::unimplemented("segmentd has no such call").into_http())));
        };
        let (handler, node) = (METHODS[method].1, &shared.node);
        let token = request.headers().get(http::header::AUTHORIZATION).and_then(|header| bearer(header.as_bytes()));
        let need = if let Handler::Generated(need) = handler { need } else { Need::AnyLookup };
        if let Err(refusal) = node.serving().setup.policy.identify(token).may(need) {
            return Box::pin(ready(Ok(shared.counted(method, started, denied(refusal).into_http()))));
        }
        let bounded = |request: http::Request<Body>| request.map(|body| Requests::new(body, MAX_REQUEST_BYTES));
        match handler {
            Handler::Unary(answer) => Box::pin(async move {
                let mut grpc = Grpc::new(RawCodec).max_decoding_message_size(MAX_REQUEST_BYTES);
                let response = grpc.unary(Unary { node: &shared.node, token, answer }, bounded(request)).await;
                Ok(shared.counted(method, started, room::hold(response)))
            }),
            // A stream counts each of its requests itself.
            Handler::Stream => {
                let requests =
                    Streaming::new_request(RawCodec, bounded(request).into_body(), None, Some(MAX_REQUEST_BYTES));
                let answers = Answers::new(node.clone(), shared.calls[method].clone(), token, requests);
                let refused = |status: Status| shared.counted(method, started, status.into_http());
                Box::pin(ready(Ok(room::for_stream(Body::new(answers)).unwrap_or_else(refused))))
            }
            Handler::Generated(_) => Box::pin(async move {
                // Other clients must not be able to crowd out an operator.
                let request = if matches!(need, Need::Admin) { request } else { bounded(request).map(Body::new) };
                let response = shared.generated.clone().call(request).await?;
                Ok(shared.counted(method, started, response))
            }),
        }
    }
}

impl Shared {
    /// A call that fails has its status among the headers.
    fn counted(&self, method: usize, started: Instant, response: http::Response<Body>) -> http::Response<Body> {
        let code =
            response.headers().get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
        self.calls[method].record(code as usize, started.elapsed(), 1);
        response
    }
}

/// One call on its way to its answer.
struct Unary<'a> {
    node: &'a Node,
    token: Option<TokenHash>,
    answer: Answer,
}

impl UnaryService<Bytes> for Unary<'_> {
    type Response = Bytes;
    type Future = Ready<Result<Response<Bytes>, Status>>;

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        let Unary { node, token, answer } = self;
        let serving = node.serving();
        let call = Call::new(&serving, *token, &node.clock);
        ready(BUFFERS.with_borrow_mut(|buffers| answer(call, request.get_ref(), buffers)).and_then(room::for_answer))
    }
}
