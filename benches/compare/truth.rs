//! Whom to ask about, and what segmentd's answers must be.

use std::sync::Arc;

use ahash::HashMap;
use anyhow::{Context, Result, ensure};
use prost::Message;
use segmentd::generate::{Feed, Workload};
use segmentd::grpc::proto::lookup_service_client::LookupServiceClient;
use segmentd::grpc::proto::{FeedSegments, GetDictionaryRequest, Listener};
use tonic::Code;

use crate::server::Server;

#[derive(Clone)]
pub struct Truth {
    pub workload: Arc<Workload>,
    /// The feeds that have the workload. The first one's owner sees them all.
    pub feeds: Arc<[Feed]>,
    /// Whether each feed has an equal run of the listeners, and not all of them.
    pub split: bool,
    pub hit_ratio: f64,
    /// Whether an incremental file has given this listener its added segment.
    pub changed: fn(u64) -> bool,
    /// The listener whose segments are the answer, whoever is asked about.
    pub always: Option<u64>,
    /// What requests name, if answers are to be numbered.
    pub dictionary: Option<Arc<Dictionary>>,
    /// Each segment id's rank.
    pub ranks: Arc<HashMap<String, u32>>,
}

pub struct Dictionary {
    name: Vec<u8>,
    segments: Vec<Segment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Segment {
    /// A place in [`Truth::feeds`].
    feed: u32,
    rank: u32,
}

impl Truth {
    pub fn new(workload: Workload, feeds: Vec<Feed>) -> Truth {
        let ranks = (0..workload.shape().segment_ids as u32).map(|rank| (workload.segment_id(rank).to_owned(), rank));
        Truth {
            ranks: Arc::new(ranks.collect()),
            workload: Arc::new(workload),
            feeds: feeds.into(),
            split: false,
            hit_ratio: 1.0,
            changed: |_| false,
            always: None,
            dictionary: None,
        }
    }

    pub fn listeners(&self) -> u64 {
        self.workload.shape().listeners
    }

    pub fn account(&self) -> String {
        self.feeds[0].owner()
    }

    /// Empty if answers are not numbered.
    pub fn dictionary_name(&self) -> &[u8] {
        self.dictionary.as_ref().map_or(&[], |dictionary| &dictionary.name)
    }

    /// The same with the server's dictionary, or `None` if the server has no numbered answers.
    pub async fn numbered(&self, server: &Server) -> Result<Option<Truth>> {
        let mut client = LookupServiceClient::new(server.target.channel().await?).max_decoding_message_size(usize::MAX);
        let request = server.target.request(GetDictionaryRequest { account: self.account() });
        let answer = match client.get_dictionary(request).await {
            Err(status) if status.code() == Code::Unimplemented => return Ok(None),
            answer => answer?.into_inner(),
        };
        ensure!(!answer.name.is_empty(), "the dictionary has no name");
        let dictionary = Dictionary { segments: self.segments(&answer.feeds)?, name: answer.name };
        Ok(Some(Truth { dictionary: Some(Arc::new(dictionary)), ..self.clone() }))
    }

    /// Checks a `Listener` or a `LookupResponse` segment by segment. The two have their segments in the same fields.
    pub fn check(&self, listener: u64, answer: &[u8]) -> Result<()> {
        let Listener { feeds, numbers } = Listener::decode(answer)?;
        let mut found = self.segments(&feeds)?;
        let dictionary = self.dictionary.as_ref().map_or(&[][..], |dictionary| &dictionary.segments);
        ensure!(dictionary.is_empty() || feeds.is_empty(), "listener {listener} has segments that are not numbered");
        found.reserve(numbers.len());
        for number in numbers {
            found.push(*dictionary.get(number as usize).with_context(|| format!("no segment is number {number}"))?);
        }
        found.sort_unstable();
        let expected = self.expected(self.always.unwrap_or(listener));
        ensure!(found == expected, "listener {listener} has {found:?}, and not {expected:?}");
        Ok(())
    }

    /// Sorted.
    fn expected(&self, listener: u64) -> Vec<Segment> {
        let mut ranks = self.workload.segments(listener);
        ranks.extend((self.changed)(listener).then(|| self.workload.added_segment(listener)));
        ranks.sort_unstable();
        let mut feeds = 0..self.feeds.len() as u32;
        if self.split {
            // The runs are those of a full file's volumes.
            let feed = (((listener + 1) * u64::from(feeds.end) - 1) / self.listeners()) as u32;
            feeds = feed..feed + 1;
        }
        feeds.flat_map(|feed| ranks.iter().map(move |&rank| Segment { feed, rank })).collect()
    }

    fn segments(&self, feeds: &[FeedSegments]) -> Result<Vec<Segment>> {
        let mut segments = Vec::new();
        for FeedSegments { feed: name, segment_ids } in feeds {
            let feed = self.feeds.iter().position(|feed| feed.to_string() == *name);
            let feed = feed.with_context(|| format!("the account has no feed {name}"))? as u32;
            for id in segment_ids {
                let rank = *self.ranks.get(id).with_context(|| format!("{name} has no segment {id}"))?;
                segments.push(Segment { feed, rank });
            }
        }
        Ok(segments)
    }
}
