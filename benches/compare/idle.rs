//! The idle server: plain tonic on one thread, which gives every Lookup the same answer. It shows what gRPC and the
//! machine cost with no store behind them. The benchmark runs its own program for it.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use futures_util::stream::Empty;
use rustix::thread::CpuSet;
use segmentd::generate::{Feed, Shape, Workload};
use segmentd::grpc::client::Target;
use segmentd::grpc::proto::lookup_service_server::{LookupService, LookupServiceServer};
use segmentd::grpc::proto::*;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::machine::Process;
use crate::server::{Server, bound_address};
use crate::truth::Truth;

/// The mean of the reference workload.
const USUAL_SEGMENTS: usize = 20;

/// Starts it as a process. Also returns what its answers must be, given those for the reference workload.
pub fn start(reference: &Truth, cores: &CpuSet) -> Result<(Server, Truth)> {
    let mut process = Process::spawn(Command::new(env::current_exe()?).arg("idle").stdout(Stdio::piped()), cores)?;
    let address = bound_address(&mut process).context("the idle server did not start")?;
    let truth = Truth { always: Some(usual_listener(&reference.workload)?), ..reference.clone() };
    Ok((Server { process, target: Target::plain(&address), address }, truth))
}

/// Prints its address as segmentd does, and serves until it is killed.
pub async fn serve() -> Result<()> {
    let workload = Workload::new(Shape::default())?;
    let ranks = workload.segments(usual_listener(&workload)?);
    let segment_ids = ranks.into_iter().map(|rank| workload.segment_id(rank).to_owned()).collect();
    let feeds = vec![FeedSegments { feed: Feed::triton().to_string(), segment_ids }];
    let service = LookupServiceServer::new(Idle(LookupResponse { feeds, version: 1, ..Default::default() }));
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    println!("{}", serde_json::json!({ "grpc": incoming.local_addr()? }));
    Ok(tonic::transport::Server::builder().serve_with_incoming(service, incoming).await?)
}

/// The first that has the usual number of segments. It is the same however many listeners there are.
fn usual_listener(workload: &Workload) -> Result<u64> {
    let usual = (0..workload.shape().listeners).find(|&listener| workload.segment_count(listener) == USUAL_SEGMENTS);
    usual.context("no listener has the usual number of segments")
}

struct Idle(LookupResponse);

type Answer<T> = Result<Response<T>, Status>;

fn only_lookup<T>() -> Answer<T> {
    Err(Status::unimplemented("the idle server answers only Lookup"))
}

#[tonic::async_trait]
impl LookupService for Idle {
    type StreamLookupStream = Empty<Result<LookupResponse, Status>>;

    async fn lookup(&self, _: Request<LookupRequest>) -> Answer<LookupResponse> {
        Ok(Response::new(self.0.clone()))
    }

    async fn is_member(&self, _: Request<IsMemberRequest>) -> Answer<IsMemberResponse> {
        only_lookup()
    }

    async fn batch_lookup(&self, _: Request<BatchLookupRequest>) -> Answer<BatchLookupResponse> {
        only_lookup()
    }

    async fn stream_lookup(&self, _: Request<Streaming<LookupRequest>>) -> Answer<Self::StreamLookupStream> {
        only_lookup()
    }

    async fn r#match(&self, _: Request<MatchRequest>) -> Answer<MatchResponse> {
        only_lookup()
    }

    async fn explain(&self, _: Request<ExplainRequest>) -> Answer<ExplainResponse> {
        only_lookup()
    }

    async fn get_dictionary(&self, _: Request<GetDictionaryRequest>) -> Answer<GetDictionaryResponse> {
        only_lookup()
    }
}
