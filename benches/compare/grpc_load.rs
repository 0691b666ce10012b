//! Keeps segmentd busy with one call, and checks the answers.
//!
//! Every answer is checked for its status and for being empty or not, and one in [`CHECK_EVERY`] segment by segment.
//! The others stay undecoded, because making their strings would cost the client more than the answer cost the server.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use fastrand::Rng;
use parking_lot::Mutex;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use segmentd::grpc::proto::{IsMemberRequest, IsMemberResponse, LookupRequest, MatchResponse};
use segmentd::loadtest::open_loop::{self, Outcome};
use tokio::task::JoinSet;

use crate::grpc_client::{Connection, Messages, frame, only_message};
use crate::machine::Rate;
use crate::server::Server;
use crate::truth::Truth;

pub const CHECK_EVERY: u64 = 32;
pub const BATCH_IDS: usize = 100;
pub const BATCHES_IN_FLIGHT: usize = 10;
pub const CALLS_IN_FLIGHT: usize = 50;
pub const PACED_RATE: u32 = 10_000;
const PACED_CONNECTIONS: usize = 4;
/// How long after a round's end its last answers may take.
const PATIENCE: Duration = Duration::from_secs(60);

/// Field numbers, which are the same in every message that has the field. A batch has its listeners for `FEEDS`.
const IDS: u8 = 2;
const FEEDS: u32 = 1;
const NUMBERS: u32 = 6;
const DICTIONARY: u32 = 7;
const UNAVAILABLE_FEEDS: u32 = 4;
const ERROR: u32 = 5;

/// Named as in the proto file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Lookup,
    BatchLookup,
    StreamLookup,
    IsMember,
    Match,
}

/// A way to ask: each connection keeps `depth` requests in flight.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call {
    pub method: Method,
    pub connections: usize,
    pub depth: usize,
}

impl Call {
    pub const BATCH: Call = Call { method: Method::BatchLookup, connections: 1, depth: BATCHES_IN_FLIGHT };
    /// One stream, with as many ids in flight as the batches have.
    pub const STREAM: Call = Call { method: Method::StreamLookup, depth: BATCHES_IN_FLIGHT * BATCH_IDS, ..Call::BATCH };
    pub const LOOKUP: Call = Call { method: Method::Lookup, connections: 1, depth: CALLS_IN_FLIGHT };
    pub const IS_MEMBER: Call = Call { method: Method::IsMember, ..Call::LOOKUP };

    /// As many requests in flight, shared among this many connections.
    pub const fn over(self, connections: usize) -> Call {
        Call { connections, depth: self.connections * self.depth / connections, ..self }
    }
}

/// Makes the call for this long, and returns how many ids were answered.
pub async fn run(server: &Server, truth: &Truth, call: Call, time: Duration) -> Result<u64> {
    let connections = connect(server, call.method, call.connections).await?;
    let (mut askers, end) = (JoinSet::new(), Instant::now() + time);
    for connection in connections {
        let mut asker = Asker::new(truth, call.method);
        askers.spawn(async move {
            match call.method {
                Method::StreamLookup => asker.stream(connection, call.depth, end).await?,
                _ => asker.unary(connection, call.depth, end).await?,
            }
            anyhow::Ok(asker.answered)
        });
    }
    let answered = tokio::time::timeout(time + PATIENCE, askers.join_all()).await;
    answered.context("the server has stopped answering")?.into_iter().sum()
}

/// Measures the call for `time`, after making it for `warm_up`.
pub async fn warm_rate(server: &Server, truth: &Truth, call: Call, warm_up: Duration, time: Duration) -> Result<Rate> {
    run(server, truth, call, warm_up).await?;
    server.process.rate(run(server, truth, call, time)).await
}

/// Calls Lookup or Match on a fixed schedule, for this long or until `stop`. The answers to check in full are kept
/// until the end, so that decoding them delays no other call. `found` counts the answers that were not empty.
pub async fn paced(
    server: &Server,
    truth: &Truth,
    method: Method,
    time: Duration,
    stop: impl Future<Output = ()>,
) -> Result<Outcome> {
    let (mut connections, mut asker) = (connect(server, method, PACED_CONNECTIONS).await?, Asker::new(truth, method));
    // The first call on a connection also pays for the handshake.
    for connection in &mut connections {
        only_message(connection.send(asker.requests(&[0])).await?).await?;
    }
    let kept = Arc::new(Mutex::new(Vec::new()));
    let ask = |nth: u64| {
        let (mut connection, listener) = (connections[nth as usize % connections.len()].clone(), asker.draw(1)[0]);
        let (request, kept) = (asker.requests(&[listener]), nth.is_multiple_of(CHECK_EVERY).then(|| kept.clone()));
        async move {
            let answer = only_message(connection.send(request).await?).await?;
            let found = has_segments(&answer)?;
            if let Some(kept) = kept {
                kept.lock().push((listener, answer));
            }
            Ok(found.into())
        }
    };
    let outcome = open_loop::run(PACED_RATE, time, stop, ask).await;
    ensure!(outcome.errors.is_empty() && outcome.found > 0, "calls failed: {outcome:?}");
    for (listener, answer) in kept.lock().iter() {
        if method == Method::Match {
            let answer = MatchResponse::decode(&answer[..])?;
            ensure!(answer.ignored_ids == 0 && answer.unavailable_feeds.is_empty(), "not a whole answer: {answer:?}");
        } else {
            truth.check(*listener, answer)?;
        }
    }
    Ok(outcome)
}

/// Checks these listeners, segment by segment.
pub async fn check(server: &Server, truth: &Truth, listeners: impl Iterator<Item = u64>) -> Result<()> {
    let (mut connection, asker) = (Connection::open(server, "Lookup").await?, Asker::new(truth, Method::Lookup));
    for listener in listeners {
        truth.check(listener, &only_message(connection.send(asker.requests(&[listener])).await?).await?)?;
    }
    Ok(())
}

async fn connect(server: &Server, method: Method, count: usize) -> Result<Vec<Connection>> {
    let mut connections = Vec::new();
    for _ in 0..count {
        connections.push(Connection::open(server, &format!("{method:?}")).await?);
    }
    Ok(connections)
}

/// Writes one connection's requests, and checks its answers.
struct Asker {
    truth: Truth,
    method: Method,
    /// The encoded fields that come before and after a request's ids.
    account: Vec<u8>,
    dictionary: Vec<u8>,
    rng: Rng,
    answered: u64,
}

impl Asker {
    fn new(truth: &Truth, method: Method) -> Asker {
        Asker {
            truth: truth.clone(),
            method,
            account: LookupRequest { account: truth.account(), ..Default::default() }.encode_to_vec(),
            dictionary: LookupRequest { dictionary: truth.dictionary_name().into(), ..Default::default() }
                .encode_to_vec(),
            rng: Rng::new(),
            answered: 0,
        }
    }

    async fn unary(&mut self, mut connection: Connection, depth: usize, end: Instant) -> Result<()> {
        let mut waiting = VecDeque::new();
        loop {
            while waiting.len() < depth && Instant::now() < end {
                let listeners = self.draw(self.ids_a_request());
                waiting.push_back((connection.send(self.requests(&listeners)).await?, listeners));
            }
            let Some((response, listeners)) = waiting.pop_front() else { return Ok(()) };
            self.take(&listeners, &only_message(response).await?)?;
        }
    }

    async fn stream(&mut self, mut connection: Connection, depth: usize, end: Instant) -> Result<()> {
        let (response, mut requests) = connection.begin().await?;
        let (mut waiting, group) = (VecDeque::new(), depth.min(BATCH_IDS));
        let mut top_up = |asker: &mut Asker, waiting: &mut VecDeque<u64>| {
            while waiting.len() + group <= depth && Instant::now() < end {
                let listeners = asker.draw(group);
                requests.send_data(asker.requests(&listeners), false)?;
                waiting.extend(listeners);
            }
            anyhow::Ok(())
        };
        top_up(self, &mut waiting)?;
        let mut answers = Messages::of(response).await?;
        while let Some(listener) = waiting.pop_front() {
            self.take(&[listener], &answers.next().await?.context("the stream ended early")?)?;
            top_up(self, &mut waiting)?;
        }
        requests.send_data(Bytes::new(), true)?;
        ensure!(answers.next().await?.is_none(), "the stream had more answers than requests");
        Ok(())
    }

    fn ids_a_request(&self) -> usize {
        if self.method == Method::BatchLookup { BATCH_IDS } else { 1 }
    }

    fn draw(&mut self, count: usize) -> Vec<u64> {
        (0..count).map(|_| self.truth.workload.draw(&mut self.rng, self.truth.hit_ratio)).collect()
    }

    /// As many framed requests as it takes to ask about these listeners.
    fn requests(&self, listeners: &[u64]) -> Bytes {
        let mut out = Vec::with_capacity(128 * listeners.len());
        for listeners in listeners.chunks(self.ids_a_request()) {
            frame(&mut out, |out| self.write_request(listeners, out));
        }
        out.into()
    }

    fn write_request(&self, listeners: &[u64], out: &mut Vec<u8>) {
        let Truth { workload, feeds, .. } = &self.truth;
        out.extend_from_slice(&self.account);
        for &listener in listeners {
            // An id is under 128 bytes, so its length takes one.
            out.extend_from_slice(&[IDS << 3 | WireType::LengthDelimited as u8, 0]);
            let start = out.len();
            workload.write_id(listener, out);
            out[start - 1] = (out.len() - start) as u8;
        }
        out.extend_from_slice(&self.dictionary);
        if self.method == Method::IsMember {
            let segments = workload.questions(listeners[0]).map(|(rank, _)| workload.segment_name(&feeds[0], rank));
            out.extend(IsMemberRequest { segments: segments.into(), ..Default::default() }.encode_to_vec());
        }
    }

    /// Checks the response to one request.
    fn take(&mut self, listeners: &[u64], response: &[u8]) -> Result<()> {
        if self.method == Method::IsMember {
            let expected = self.truth.workload.questions(listeners[0]).map(|(_, member)| member);
            let members = IsMemberResponse::decode(response)?.members;
            ensure!(members == expected, "listener {} has the wrong memberships", listeners[0]);
            self.answered += 1;
            return Ok(());
        }
        let (mut unread, mut unanswered, mut dictionary) = (response, listeners.iter(), &[][..]);
        while let Some((number, content)) = next_field(&mut unread)? {
            match number {
                FEEDS if self.method == Method::BatchLookup => {
                    self.count(*unanswered.next().context("a batch had too many answers")?, content)?;
                }
                DICTIONARY => dictionary = content,
                UNAVAILABLE_FEEDS | ERROR => bail!("not a whole answer: {}", content.escape_ascii()),
                _ => {}
            }
        }
        ensure!(dictionary == self.truth.dictionary_name(), "an answer does not name the request's dictionary");
        if self.method != Method::BatchLookup {
            return self.count(listeners[0], response);
        }
        ensure!(unanswered.next().is_none(), "a batch had too few answers");
        Ok(())
    }

    fn count(&mut self, listener: u64, answer: &[u8]) -> Result<()> {
        let known = listener < self.truth.listeners();
        ensure!(
            has_segments(answer)? == known,
            "listener {listener} has {} segments",
            if known { "no" } else { "some" }
        );
        self.answered += 1;
        if self.answered.is_multiple_of(CHECK_EVERY) { self.truth.check(listener, answer) } else { Ok(()) }
    }
}

/// For a `MatchResponse`, whether it has campaigns.
fn has_segments(mut answer: &[u8]) -> Result<bool> {
    while let Some((number, content)) = next_field(&mut answer)? {
        if matches!(number, FEEDS | NUMBERS) && !content.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Takes the next field that has a length, and returns its number and content. Integers are passed over.
fn next_field<'a>(message: &mut &'a [u8]) -> Result<Option<(u32, &'a [u8])>> {
    while !message.is_empty() {
        match (decode_key(message)?, decode_varint(message)?) {
            ((_, WireType::Varint), _) => {}
            ((number, WireType::LengthDelimited), length) => {
                return Ok(Some((number, message.split_off(..length as usize).context("an answer is cut short")?)));
            }
            ((number, other), _) => bail!("field {number} of an answer has the wire type {other:?}"),
        }
    }
    Ok(None)
}
