//! The calls that the command line does not make: batches, streams and health.

use segmentd::grpc::client::Client;
use segmentd::grpc::proto::*;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::*;

pub const SHOES: &str = "liveramp/shoes";
pub const BOTH_FEEDS: &str = "[accounts.12345]\nfeeds = ['triton/*/12345', 'liveramp/shoes']\n";

/// An open StreamLookup.
pub struct Stream {
    client: Client,
    requests: UnboundedSender<LookupRequest>,
    answers: Streaming<LookupResponse>,
}

/// The path of a listener file of [`SHOES`].
pub fn shoes(id_type: &str, part: usize) -> String {
    format!("liveramp/onboarding/shoes/lr_{id_type}_segments_20270101_120000_1_part{part}.gz")
}

pub fn gaid(value: &str) -> String {
    format!("gaid:{value}")
}

/// The ids of the first listeners that [`uuid`] numbers.
pub fn gaids(count: usize) -> Vec<String> {
    (0..count).map(|number| gaid(&uuid(number))).collect()
}

/// A row for each of those listeners.
pub fn rows(count: usize, segments: &str) -> String {
    (0..count).map(|number| format!("{}\t{segments}\n", uuid(number))).collect()
}

pub fn question(account: &str, ids: &[String]) -> LookupRequest {
    LookupRequest { account: account.into(), ids: ids.into(), ..Default::default() }
}

/// The segment ids of all feeds, as `1,2,3`.
pub fn joined(feeds: &[FeedSegments]) -> String {
    let mut ids: Vec<_> = feeds.iter().flat_map(|feed| &feed.segment_ids).map(String::as_str).collect();
    ids.sort();
    ids.join(",")
}

pub fn batch(client: &Client, account: &str, ids: &[String]) -> anyhow::Result<BatchLookupResponse> {
    let request = client.request(BatchLookupRequest { account: account.into(), ids: ids.into(), ..Default::default() });
    client.wait(client.lookups().batch_lookup(request))
}

/// Each listener's segments, as [`joined`] writes them.
pub fn each(client: &Client, account: &str, ids: &[String]) -> anyhow::Result<Vec<String>> {
    Ok(batch(client, account, ids)?.listeners.iter().map(|listener| joined(&listener.feeds)).collect())
}

pub fn is_member(client: &Client, ids: &[String], segments: &[String]) -> anyhow::Result<IsMemberResponse> {
    let request =
        IsMemberRequest { account: ACCOUNT.into(), ids: ids.into(), segments: segments.into(), privacy: None };
    client.wait(client.lookups().is_member(client.request(request)))
}

pub fn is_serving(client: &Client) -> bool {
    let answer = client.wait(HealthClient::new(client.channel()).check(HealthCheckRequest::default()));
    answer.unwrap().status() == ServingStatus::Serving
}

/// Asserts words that a call's failure must have. It reads `CODE: message`.
#[track_caller]
pub fn assert_fails<T>(result: anyhow::Result<T>, words: &str) {
    let error = result.err().unwrap_or_else(|| panic!("it did not fail with {words}")).to_string();
    assert!(error.contains(words), "{error}");
}

impl Stream {
    pub fn open(server: &Server) -> Stream {
        let (client, (requests, unsent)) = (server.client(), unbounded_channel());
        let request = client.request(UnboundedReceiverStream::new(unsent));
        Stream { answers: client.wait(client.lookups().stream_lookup(request)).unwrap(), client, requests }
    }

    pub fn send(&self, account: &str, ids: &[String]) {
        // A stream that has ended says why to `receive`.
        let _ = self.requests.send(question(account, ids));
    }

    pub fn receive(&mut self) -> Result<LookupResponse, Status> {
        self.client.block_on(self.answers.message()).map(Option::unwrap)
    }

    pub fn ask(&mut self, account: &str, id: &str) -> Result<LookupResponse, Status> {
        self.send(account, &[id.into()]);
        self.receive()
    }
}
