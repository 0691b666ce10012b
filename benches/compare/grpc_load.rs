//! Keeps segmentd busy with one call, and checks the answers.
//!
//! Every answer is checked for being empty or not, and one in [`CHECK_EVERY`] segment by segment. The others stay
//! undecoded, because making their strings would cost the client more than the answer cost the server.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fastrand::Rng;
use futures_util::StreamExt;
use http::uri::PathAndQuery;
use prost::Message;
use segmentd::generate::{Feed, Workload};
use segmentd::grpc::client::Target;
use segmentd::grpc::proto::lookup_service_client::LookupServiceClient;
use segmentd::grpc::proto::{BatchLookupRequest, FeedSegments, IsMemberRequest, LookupRequest};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic_prost::ProstCodec;

pub const CHECK_EVERY: u64 = 32;
pub const BATCH_IDS: usize = 100;
pub const BATCHES_IN_FLIGHT: usize = 10;
pub const CALLS_IN_FLIGHT: usize = 50;

#[derive(Clone, Copy)]
pub enum Call {
    Batch,
    /// One stream, with as many ids in flight as the batches have.
    Stream,
    Lookup {
        connections: usize,
    },
    IsMember,
}

/// Whom to ask about, and what the answers must be.
#[derive(Clone)]
pub struct Truth {
    pub workload: Arc<Workload>,
    /// The feeds that have the workload. The first one's owner sees them all.
    pub feeds: Arc<[Feed]>,
    pub hit_ratio: f64,
    /// Whether an incremental file has given this listener its added segment.
    pub changed: fn(u64) -> bool,
}

/// Makes the call for this long, and returns how many ids were answered.
pub async fn run(target: &Target, truth: &Truth, call: Call, time: Duration) -> Result<u64> {
    let (askers, connections) = match call {
        Call::Batch => (BATCHES_IN_FLIGHT, 1),
        Call::Stream => (1, 1),
        Call::Lookup { connections } => (CALLS_IN_FLIGHT, connections),
        Call::IsMember => (CALLS_IN_FLIGHT, 1),
    };
    let mut channels = Vec::new();
    for _ in 0..connections {
        channels.push(target.channel().await?);
    }
    let end = Instant::now() + time;
    let ask = |channel: &Channel| Asker::new(target, channel.clone(), truth).until(call, end);
    channels.iter().cycle().take(askers).map(ask).collect::<JoinSet<_>>().join_all().await.into_iter().sum()
}

/// Checks these listeners, segment by segment.
pub async fn check(target: &Target, truth: &Truth, listeners: impl Iterator<Item = u64>) -> Result<()> {
    let mut asker = Asker::new(target, target.channel().await?, truth);
    for listener in listeners {
        let answer = asker.unary("/segmentd.v1.LookupService/Lookup", asker.lookup_request(listener)).await?;
        truth.check(listener, &answer)?;
    }
    Ok(())
}

impl Truth {
    pub fn new(workload: Workload, feeds: Vec<Feed>) -> Truth {
        Truth { workload: Arc::new(workload), feeds: feeds.into(), hit_ratio: 1.0, changed: |_| false }
    }

    fn check(&self, listener: u64, feeds: &[Bytes]) -> Result<()> {
        let mut ranks = self.workload.segments(listener);
        ensure!(
            feeds.len() == if ranks.is_empty() { 0 } else { self.feeds.len() },
            "listener {listener} has the wrong feeds"
        );
        ranks.extend((self.changed)(listener).then(|| self.workload.added_segment(listener)));
        let mut expected: Vec<_> = ranks.into_iter().map(|rank| self.workload.segment_id(rank)).collect();
        expected.sort_unstable();
        for feed in feeds {
            let mut found = FeedSegments::decode(&feed[..])?.segment_ids;
            found.sort_unstable();
            ensure!(found == expected, "listener {listener} has {found:?}, and not {expected:?}");
        }
        Ok(())
    }
}

/// Field 1 of a response, left encoded: a listener's feeds, or a batch's listeners.
#[derive(Message)]
struct Parts {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    parts: Vec<Bytes>,
}

struct Asker {
    target: Target,
    channel: Channel,
    truth: Truth,
    account: String,
    rng: Rng,
    answered: u64,
}

impl Asker {
    fn new(target: &Target, channel: Channel, truth: &Truth) -> Asker {
        Asker {
            target: target.clone(),
            channel,
            truth: truth.clone(),
            account: truth.feeds[0].owner(),
            rng: Rng::new(),
            answered: 0,
        }
    }

    async fn until(mut self, call: Call, end: Instant) -> Result<u64> {
        while Instant::now() < end {
            match call {
                Call::Batch => self.batch().await?,
                Call::Stream => self.stream(end).await?,
                Call::Lookup { .. } => self.lookup().await?,
                Call::IsMember => self.is_member().await?,
            }
        }
        Ok(self.answered)
    }

    async fn batch(&mut self) -> Result<()> {
        let listeners: Vec<_> = (0..BATCH_IDS).map(|_| self.draw()).collect();
        let ids = listeners.iter().map(|&listener| self.truth.workload.id(listener)).collect();
        let request = BatchLookupRequest { account: self.account.clone(), ids, ..Default::default() };
        let answers = self.unary("/segmentd.v1.LookupService/BatchLookup", request).await?;
        ensure!(answers.len() == BATCH_IDS, "a batch had {} answers", answers.len());
        for (listener, answer) in listeners.into_iter().zip(answers) {
            if self.count(listener, answer.is_empty())? {
                self.truth.check(listener, &Parts::decode(answer)?.parts)?;
            }
        }
        Ok(())
    }

    async fn stream(&mut self, end: Instant) -> Result<()> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut waiting = VecDeque::new();
        let top_up = |asker: &mut Asker, waiting: &mut VecDeque<u64>| {
            while waiting.len() <= BATCH_IDS * (BATCHES_IN_FLIGHT - 1) && Instant::now() < end {
                let listeners: Vec<_> = (0..BATCH_IDS).map(|_| asker.draw()).collect();
                _ = sender.send(listeners.iter().map(|&listener| asker.lookup_request(listener)).collect::<Vec<_>>());
                waiting.extend(listeners);
            }
        };
        top_up(self, &mut waiting);
        let requests = self.target.request(UnboundedReceiverStream::new(receiver).flat_map(futures_util::stream::iter));
        let path = PathAndQuery::from_static("/segmentd.v1.LookupService/StreamLookup");
        let codec = ProstCodec::<LookupRequest, Parts>::default();
        let mut responses = self.grpc().await?.streaming(requests, path, codec).await?.into_inner();
        while let Some(listener) = waiting.pop_front() {
            self.take(listener, &responses.message().await?.context("the stream ended early")?.parts)?;
            top_up(self, &mut waiting);
        }
        Ok(())
    }

    async fn lookup(&mut self) -> Result<()> {
        let listener = self.draw();
        let answer = self.unary("/segmentd.v1.LookupService/Lookup", self.lookup_request(listener)).await?;
        self.take(listener, &answer)
    }

    async fn is_member(&mut self) -> Result<()> {
        let listener = self.draw();
        let Truth { workload, feeds, .. } = &self.truth;
        let questions = workload.questions(listener);
        let segments = questions.map(|(rank, _)| workload.segment_name(&feeds[0], rank)).into();
        let request = IsMemberRequest { account: self.account.clone(), ids: vec![workload.id(listener)], segments };
        let answer =
            LookupServiceClient::new(self.channel.clone()).is_member(self.target.request(request)).await?.into_inner();
        ensure!(answer.members == questions.map(|(_, member)| member), "listener {listener} has the wrong memberships");
        self.answered += 1;
        Ok(())
    }

    fn draw(&mut self) -> u64 {
        self.truth.workload.draw(&mut self.rng, self.truth.hit_ratio)
    }

    fn lookup_request(&self, listener: u64) -> LookupRequest {
        LookupRequest {
            account: self.account.clone(),
            ids: vec![self.truth.workload.id(listener)],
            ..Default::default()
        }
    }

    fn take(&mut self, listener: u64, feeds: &[Bytes]) -> Result<()> {
        if self.count(listener, feeds.is_empty())? { self.truth.check(listener, feeds) } else { Ok(()) }
    }

    /// Counts an answer, and says whether it is one to check in full.
    fn count(&mut self, listener: u64, empty: bool) -> Result<bool> {
        let stranger = listener >= self.truth.workload.shape().listeners;
        ensure!(empty == stranger, "listener {listener} has {} segments", if empty { "no" } else { "a stranger's" });
        self.answered += 1;
        Ok(self.answered.is_multiple_of(CHECK_EVERY))
    }

    async fn unary<M: Message + 'static>(&mut self, path: &'static str, request: M) -> Result<Vec<Bytes>> {
        let (path, codec) = (PathAndQuery::from_static(path), ProstCodec::<M, Parts>::default());
        Ok(self.grpc().await?.unary(self.target.request(request), path, codec).await?.into_inner().parts)
    }

    async fn grpc(&self) -> Result<Grpc<Channel>> {
        let mut grpc = Grpc::new(self.channel.clone());
        grpc.ready().await?;
        Ok(grpc)
    }
}
