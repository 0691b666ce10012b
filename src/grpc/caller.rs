//! One connection that makes any of the lookup calls, and says only how many listeners it found something for.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, ensure};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

use super::client::Target;
use super::proto::lookup_service_client::LookupServiceClient;
use super::proto::{BatchLookupRequest, IsMemberRequest, LookupRequest, LookupResponse, MatchRequest};
use crate::metrics::CODES;

/// A request, with the call that takes it.
pub enum Question {
    Lookup(LookupRequest),
    IsMember(IsMemberRequest),
    BatchLookup(BatchLookupRequest),
    /// Sent on the connection's one stream.
    StreamLookup(LookupRequest),
    Match(MatchRequest),
}

/// A connection. Its queues have no bound of their own: whoever asks bounds the questions in flight.
pub struct Caller {
    target: Target,
    client: LookupServiceClient<Channel>,
    stream: OnceLock<Stream>,
}

impl Caller {
    pub async fn connect(target: &Target) -> Result<Caller> {
        let client = LookupServiceClient::new(target.channel().await?).max_decoding_message_size(usize::MAX);
        Ok(Caller { target: target.clone(), client, stream: OnceLock::new() })
    }

    /// Returns how many of the question's listeners had a segment, a membership or a campaign. An answer that
    /// ignored an id or lacked a feed is an error.
    pub async fn ask(&self, question: Question) -> Result<u64> {
        let (mut client, target) = (self.client.clone(), &self.target);
        match question {
            Question::Lookup(request) => {
                found(client.lookup(target.request(request)).await.map_err(failed)?.into_inner())
            }
            Question::StreamLookup(request) => {
                found(self.stream.get_or_init(|| Stream::open(client, target)).ask(request).await?)
            }
            Question::IsMember(request) => {
                let answer = client.is_member(target.request(request)).await.map_err(failed)?.into_inner();
                whole(answer.ignored_ids, &[])?;
                ensure!(answer.unavailable_segments.is_empty(), "a segment that was asked for is unavailable");
                Ok(answer.members.contains(&true).into())
            }
            Question::BatchLookup(request) => {
                let asked = request.ids.len();
                let answer = client.batch_lookup(target.request(request)).await.map_err(failed)?.into_inner();
                whole(answer.ignored_ids, &answer.unavailable_feeds)?;
                ensure!(answer.listeners.len() == asked, "a batch's answer did not have one listener for each id");
                Ok(answer.listeners.iter().filter(|listener| !listener.feeds.is_empty()).count() as u64)
            }
            Question::Match(request) => {
                let answer = client.r#match(target.request(request)).await.map_err(failed)?.into_inner();
                whole(answer.ignored_ids, &[])?;
                Ok((!answer.campaigns.is_empty()).into())
            }
        }
    }
}

/// A StreamLookup call. Responses keep the order of requests, so each goes to whoever has waited longest.
struct Stream {
    requests: mpsc::UnboundedSender<(LookupRequest, oneshot::Sender<LookupResponse>)>,
    failure: Arc<OnceLock<Status>>,
}

impl Stream {
    fn open(mut client: LookupServiceClient<Channel>, target: &Target) -> Stream {
        let (requests, unsent) = mpsc::unbounded_channel::<(_, oneshot::Sender<_>)>();
        let (sent, mut waiting) = mpsc::unbounded_channel();
        let request = target.request(UnboundedReceiverStream::new(unsent).map(move |(request, reply)| {
            // Once the stream has ended, dropping `reply` is what tells the asker.
            _ = sent.send(reply);
            request
        }));
        let failure = Arc::new(OnceLock::new());
        let stream = Stream { requests, failure: failure.clone() };
        tokio::spawn(async move {
            let read = async {
                let mut responses = client.stream_lookup(request).await?.into_inner();
                while let Some(response) = responses.message().await? {
                    let reply = waiting.try_recv().map_err(|_| Status::internal("a response had no request"))?;
                    _ = reply.send(response);
                }
                Ok(())
            };
            if let Err(status) = read.await {
                _ = failure.set(status);
            }
        });
        stream
    }

    async fn ask(&self, request: LookupRequest) -> Result<LookupResponse> {
        let (reply, response) = oneshot::channel();
        _ = self.requests.send((request, reply));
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
