//! One connection that makes any of the lookup calls, or a write, and says only how many listeners it found something for.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, ensure};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::client::Target;
use super::proto::lookup_service_client::LookupServiceClient;
use super::proto::write_service_client::WriteServiceClient;
use super::proto::{BatchLookupRequest, IsMemberRequest, LookupRequest, LookupResponse, MatchRequest, WriteRequest};
use crate::metrics::CODES;

/// A request, with the call that takes it.
pub enum LoadRequest {
    Lookup(LookupRequest),
    IsMember(IsMemberRequest),
    BatchLookup(BatchLookupRequest),
    /// Sent on the connection's one stream.
    StreamLookup(LookupRequest),
    Match(MatchRequest),
    Write(WriteRequest),
}

/// A connection. Its queues have no bound of their own: whoever asks bounds the questions in flight.
pub struct LoadClient {
    target: Target,
    client: LookupServiceClient<Channel>,
    writer: WriteServiceClient<Channel>,
    stream: Mutex<Option<Arc<Stream>>>,
}

impl LoadClient {
    pub async fn connect(target: &Target) -> Result<LoadClient> {
        let channel = target.channel().await?;
        let (writer, client) = (WriteServiceClient::new(channel.clone()), LookupServiceClient::new(channel));
        let client = client.max_decoding_message_size(usize::MAX);
        Ok(LoadClient { target: target.clone(), client, writer, stream: Mutex::default() })
    }

    /// Returns how many of the question's listeners had a segment, a membership or a campaign, or were written.
    /// An answer that ignored an id or lacked a feed is an error.
    pub async fn ask(&self, question: LoadRequest) -> Result<u64> {
        let (mut client, target) = (self.client.clone(), &self.target);
        match question {
            LoadRequest::Lookup(request) => {
                found(client.lookup(target.request(request)).await.map_err(failed)?.into_inner())
            }
            LoadRequest::StreamLookup(request) => found(self.ask_on_stream(request).await?),
            LoadRequest::IsMember(request) => {
                let answer = client.is_member(target.request(request)).await.map_err(failed)?.into_inner();
                whole(answer.ignored_ids, &[])?;
                ensure!(answer.unavailable_segments.is_empty(), "a segment that was asked for is unavailable");
                Ok(answer.members.contains(&true).into())
            }
            LoadRequest::BatchLookup(request) => {
                let asked = request.ids.len();
                let answer = client.batch_lookup(target.request(request)).await.map_err(failed)?.into_inner();
                whole(answer.ignored_ids, &answer.unavailable_feeds)?;
                ensure!(answer.listeners.len() == asked, "a batch's answer did not have one listener for each id");
                Ok(answer.listeners.iter().filter(|listener| !listener.feeds.is_empty()).count() as u64)
            }
            LoadRequest::Write(request) => {
                let count = request.changes.len() as u64;
                let answer = self.writer.clone().write(target.request(request)).await.map_err(failed)?.into_inner();
                whole(answer.ignored.len() as u32, &[]).map(|()| count)
            }
            LoadRequest::Match(request) => {
                let answer = client.r#match(target.request(request)).await.map_err(failed)?.into_inner();
                whole(answer.ignored_ids, &[])?;
                Ok((!answer.campaigns.is_empty()).into())
            }
        }
    }

    /// A stream ends as UNAVAILABLE when its connection ages out. What it left unanswered is sent once more, on a new one.
    async fn ask_on_stream(&self, request: LookupRequest) -> Result<LookupResponse> {
        let open = || Arc::new(Stream::open(self.client.clone(), &self.target));
        let stream = self.stream.lock().get_or_insert_with(open).clone();
        let answer = stream.ask(request.clone()).await;
        if answer.is_ok() || stream.failure.get().is_none_or(|failure| failure.code() != Code::Unavailable) {
            return answer;
        }
        self.stream.lock().take_if(|current| Arc::ptr_eq(current, &stream));
        let stream = self.stream.lock().get_or_insert_with(open).clone();
        stream.ask(request).await
    }
}

/// A StreamLookup call. Responses keep the order of requests, so each goes to whoever has waited longest.
struct Stream {
    requests: mpsc::UnboundedSender<LookupRequest>,
    /// It is `None` once the stream has ended.
    waiting: Arc<Mutex<Option<VecDeque<oneshot::Sender<LookupResponse>>>>>,
    failure: Arc<OnceLock<Status>>,
}

impl Stream {
    fn open(mut client: LookupServiceClient<Channel>, target: &Target) -> Stream {
        let (requests, unsent) = mpsc::unbounded_channel();
        let request = target.request(UnboundedReceiverStream::new(unsent));
        let stream = Stream { requests, waiting: Arc::new(Mutex::new(Some(VecDeque::new()))), failure: Arc::default() };
        let (waiting, failure) = (stream.waiting.clone(), stream.failure.clone());
        tokio::spawn(async move {
            let read = async {
                let mut responses = client.stream_lookup(request).await?.into_inner();
                while let Some(response) = responses.message().await? {
                    let reply = waiting.lock().as_mut().and_then(VecDeque::pop_front);
                    _ = reply.ok_or_else(|| Status::internal("a response had no request"))?.send(response);
                }
                Ok(())
            };
            if let Err(status) = read.await {
                _ = failure.set(status);
            }
            // Each caller who still waits learns of the end when its sender is dropped.
            waiting.lock().take();
        });
        stream
    }

    async fn ask(&self, request: LookupRequest) -> Result<LookupResponse> {
        let (reply, response) = oneshot::channel();
        match &mut *self.waiting.lock() {
            Some(waiting) => {
                waiting.push_back(reply);
                _ = self.requests.send(request);
            }
            None => drop(reply),
        }
        response.await.map_err(|_| self.failure.get().cloned().map_or_else(|| anyhow!("the stream ended"), failed))
    }
}

fn found(answer: LookupResponse) -> Result<u64> {
    ensure!(answer.error.is_empty(), "{}", answer.error);
    whole(answer.ignored_ids, &answer.unavailable_feeds)?;
    Ok((!answer.feeds.is_empty()).into())
}

fn whole(ignored_ids: u32, unavailable_feeds: &[String]) -> Result<()> {
    ensure!(ignored_ids == 0, "the server ignored an id");
    ensure!(unavailable_feeds.is_empty(), "unavailable: {}", unavailable_feeds.join(", "));
    Ok(())
}

fn failed(status: Status) -> anyhow::Error {
    anyhow!("{}: {}", CODES[status.code() as usize], status.message())
}
