//! Puts a steady load of one call on a running server, asking about a generated workload's listeners.

pub mod open_loop;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use serde::Serialize;

use crate::generate::{Feed, Workload, events};
use crate::grpc::client::Target;
use crate::grpc::load_client::{LoadClient, LoadRequest};
use crate::grpc::proto::{BatchLookupRequest, Change, IsMemberRequest, LookupRequest, MatchRequest, WriteRequest};
use open_loop::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Call {
    Lookup,
    IsMember,
    BatchLookup,
    StreamLookup,
    Match,
    Write,
}

/// What to ask, and how hard.
pub struct Plan<'a> {
    pub workload: &'a Workload,
    /// The feed whose segments IsMember asks about.
    pub feed: Feed,
    /// The account that asks, or for Write the events feed that is written.
    pub account: String,
    pub call: Call,
    /// Requests a second, over all connections.
    pub rate: u32,
    pub connections: usize,
    pub duration: Duration,
    /// The share of ids that are in the workload's files.
    pub hit_ratio: f64,
    pub batch_ids: usize,
}

impl Plan<'_> {
    /// Runs for the plan's duration, or until `stop`. Fails at once if a connection's first request does.
    pub async fn run(&self, target: &Target, stop: impl Future<Output = ()>) -> Result<Outcome> {
        // Unseeded, so that a second run does not find its listeners in the server's CPU caches.
        let mut rng = Rng::new();
        let mut callers = Vec::new();
        for _ in 0..self.connections {
            let caller = LoadClient::connect(target).await?;
            open_loop::in_time(caller.ask(self.question(&mut rng))).await.context("the first request failed")?;
            callers.push(Arc::new(caller));
        }
        let ask = |nth: u64| {
            let (caller, question) = (callers[nth as usize % callers.len()].clone(), self.question(&mut rng));
            async move { caller.ask(question).await }
        };
        Ok(open_loop::run(self.rate, self.duration, stop, ask).await)
    }

    pub fn ids_a_request(&self) -> usize {
        if matches!(self.call, Call::BatchLookup | Call::Write) { self.batch_ids } else { 1 }
    }

    fn question(&self, rng: &mut Rng) -> LoadRequest {
        let workload = self.workload;
        let listeners: Vec<_> = (0..self.ids_a_request()).map(|_| workload.draw(rng, self.hit_ratio)).collect();
        let ids: Vec<_> = listeners.iter().map(|&listener| workload.id(listener)).collect();
        let account = self.account.clone();
        match self.call {
            Call::Lookup => LoadRequest::Lookup(LookupRequest { account, ids, ..Default::default() }),
            Call::StreamLookup => LoadRequest::StreamLookup(LookupRequest { account, ids, ..Default::default() }),
            Call::BatchLookup => LoadRequest::BatchLookup(BatchLookupRequest { account, ids, ..Default::default() }),
            Call::Match => LoadRequest::Match(MatchRequest { account, ids, ..Default::default() }),
            Call::Write => {
                let change = |(id, listener)| {
                    let (segment, ttl_s) = events::draw(workload, listener, rng);
                    Change { id, add: vec![segment.to_owned()], remove: vec![], ttl_s }
                };
                LoadRequest::Write(WriteRequest {
                    feed: account,
                    changes: ids.into_iter().zip(listeners).map(change).collect(),
                })
            }
            Call::IsMember => {
                let segments =
                    workload.questions(listeners[0]).map(|(rank, _)| workload.segment_name(&self.feed, rank));
                LoadRequest::IsMember(IsMemberRequest { account, ids, segments: segments.into(), privacy: None })
            }
        }
    }
}
