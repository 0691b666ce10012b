//! The changes that both servers are sent, and the clients that send them.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use segmentd::generate::events::FEED;
use segmentd::generate::{SegmentsEach, Shape, Workload};
use segmentd::grpc::proto::WriteResponse;
use tokio::task::JoinSet;

use crate::grpc_client::{Connection, frame, only_message};
use crate::server::Server;
use crate::{plain_client, resp};

pub const SEGMENTS_EACH: u64 = 5;

/// Change N gives one listener one segment. All listeners get their first, then all their second, and so on, so no two
/// changes of a listener come near each other.
pub struct Changes {
    pub workload: Workload,
    pub ttl_s: Range<u32>,
}

/// How changes are sent: on so many connections, each with so many calls in flight, of so many changes.
#[derive(Clone, Copy)]
pub struct Sending {
    pub connections: usize,
    pub depth: usize,
    pub changes: u64,
}

/// Hands out changes to many senders, until they are all taken or the time is up.
struct Share {
    next: AtomicU64,
    end: u64,
    until: Option<Instant>,
}

impl Changes {
    pub fn new(listeners: u64, ttl_s: Range<u32>) -> Result<Arc<Changes>> {
        let shape = Shape { listeners, segments_each: SegmentsEach::Fixed(SEGMENTS_EACH as usize), ..Shape::default() };
        Ok(Arc::new(Changes { workload: Workload::new(shape)?, ttl_s }))
    }

    /// A framed Write request.
    pub fn request(&self, numbers: Range<u64>) -> Bytes {
        let field = |number, bytes: &[u8], out: &mut Vec<u8>| {
            encode_key(number, WireType::LengthDelimited, out);
            encode_varint(bytes.len() as u64, out);
            out.extend_from_slice(bytes);
        };
        let (mut out, mut id, mut change) = (vec![], vec![], vec![]);
        frame(&mut out, |out| {
            field(1, FEED.as_bytes(), out);
            for (listener, rank, ttl_s) in numbers.map(|number| self.nth(number)) {
                id.clear();
                change.clear();
                self.workload.write_id(listener, &mut id);
                field(1, &id, &mut change);
                field(2, self.workload.segment_id(rank).as_bytes(), &mut change);
                prost::encoding::uint32::encode(4, &ttl_s, &mut change);
                field(2, &change, out);
            }
        });
        out.into()
    }

    /// Sends these changes, or as many as it can by `until`, and returns how many were acknowledged.
    pub async fn to_segmentd(
        self: &Arc<Changes>,
        server: &Server,
        sending: Sending,
        numbers: Range<u64>,
        until: Option<Instant>,
    ) -> Result<u64> {
        let (share, mut senders) = (Share::new(numbers, until), JoinSet::new());
        for _ in 0..sending.connections {
            let connection = Connection::open(server, "Write").await?;
            for _ in 0..sending.depth {
                let (changes, share, mut connection) = (self.clone(), share.clone(), connection.clone());
                senders.spawn(async move {
                    let mut count = 0;
                    while let Some(numbers) = share.take(sending.changes) {
                        count += numbers.end - numbers.start;
                        write(&mut connection, changes.request(numbers)).await?;
                    }
                    anyhow::Ok(count)
                });
            }
        }
        senders.join_all().await.into_iter().sum()
    }

    /// The same, as pipelined HSETEX of a 16-bit field under a 16-byte key.
    pub async fn to_valkey(
        self: &Arc<Changes>,
        address: SocketAddr,
        sending: Sending,
        numbers: Range<u64>,
        until: Option<Instant>,
    ) -> Result<u64> {
        let (share, mut senders) = (Share::new(numbers, until), JoinSet::new());
        for _ in 0..sending.connections * sending.depth {
            let (changes, share, mut connection) =
                (self.clone(), share.clone(), plain_client::Connection::open(address).await?);
            senders.spawn(async move {
                let mut count = 0;
                while let Some(numbers) = share.take(sending.changes) {
                    for (listener, rank, ttl_s) in numbers.clone().map(|number| changes.nth(number)) {
                        let (key, ttl, field) =
                            (changes.workload.uuid(listener), ttl_s.to_string(), (rank as u16).to_le_bytes());
                        let words: [&[u8]; 8] = [b"HSETEX", &key, b"EX", ttl.as_bytes(), b"FIELDS", b"1", &field, b""];
                        resp::encode(&mut connection.unsent, &words);
                    }
                    connection.send().await?;
                    for _ in numbers {
                        ensure!(resp::number(&mut connection).await? == 1, "Valkey did not set a field");
                        count += 1;
                    }
                }
                anyhow::Ok(count)
            });
        }
        senders.join_all().await.into_iter().sum()
    }

    /// A change's listener, its segment's rank, and its ttl.
    fn nth(&self, number: u64) -> (u64, u32, u32) {
        let listeners = self.workload.shape().listeners;
        let (listener, pass) = (number % listeners, number / listeners % SEGMENTS_EACH);
        (
            listener,
            self.workload.segments(listener)[pass as usize],
            fastrand::Rng::with_seed(number).u32(self.ttl_s.clone()),
        )
    }
}

pub async fn write(connection: &mut Connection, request: Bytes) -> Result<()> {
    let answer = WriteResponse::decode(only_message(connection.send(request).await?).await?)?;
    ensure!(answer.version > 0 && answer.ignored.is_empty(), "a write was not made whole: {answer:?}");
    Ok(())
}

impl Share {
    fn new(numbers: Range<u64>, until: Option<Instant>) -> Arc<Share> {
        Arc::new(Share { next: numbers.start.into(), end: numbers.end, until })
    }

    fn take(&self, count: u64) -> Option<Range<u64>> {
        let first = self.next.fetch_add(count, Relaxed);
        (first < self.end && self.until.is_none_or(|until| Instant::now() < until))
            .then(|| first..self.end.min(first + count))
    }
}
