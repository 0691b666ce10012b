//! Writes wait here for the one thread that commits them. All that wait together share a sync, and in a fleet a put.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use tokio::sync::oneshot;

use super::unanswered::Unanswered;
use crate::ingest::Refusal;
use crate::node::Node;
use crate::store::Write;

/// Past this, writers are refused.
const MAX_WAITING_BYTES: usize = 64 << 20;
/// Past this, the other calls wait for the next chunk, so that an erase never waits long behind one.
const CHUNK_BYTES: usize = 8 << 20;

/// After a commit of several calls, the next commit waits as long as that one took, but at most this. The writers who
/// were just answered then have time to send again and share one sync. Otherwise the first would have a sync to itself.
const MAX_GATHERING: Duration = Duration::from_millis(1);

type Outcome = Result<u64, Unanswered>;
/// A write, and where its outcome is sent.
type Waiting = (Write, oneshot::Sender<Outcome>);

/// Its thread starts with the first write, and ends when this is dropped.
pub struct WriteQueue {
    node: Arc<Node>,
    sender: OnceLock<Sender<Waiting>>,
    waiting_bytes: Arc<AtomicUsize>,
}

impl WriteQueue {
    pub fn new(node: Arc<Node>) -> WriteQueue {
        WriteQueue { node, sender: OnceLock::new(), waiting_bytes: Arc::default() }
    }

    /// Returns the version from which answers have the write, once it would survive the loss of this server.
    pub async fn submit(&self, write: Write) -> Outcome {
        let bytes = write.bytes();
        if self.waiting_bytes.fetch_add(bytes, Relaxed) + bytes > MAX_WAITING_BYTES {
            self.waiting_bytes.fetch_sub(bytes, Relaxed);
            return Err(Unanswered::Busy);
        }
        let (reply, outcome) = oneshot::channel();
        // If the thread has ended, `reply` is dropped here, and `outcome` fails.
        if self.sender.get_or_init(|| self.start()).send((write, reply)).is_err() {
            self.waiting_bytes.fetch_sub(bytes, Relaxed);
        }
        outcome
            .await
            .unwrap_or_else(|_| Err(Refusal::Failed("the thread for writes has ended; see the log".into()).into()))
    }

    fn start(&self) -> Sender<Waiting> {
        let (sender, queue) = crossbeam_channel::unbounded();
        let node = self.node.clone();
        let counted = self.waiting_bytes.clone();
        let thread =
            std::thread::Builder::new().name("writes".into()).spawn(move || keep_committing(&node, &queue, &counted));
        if let Err(error) = thread {
            tracing::error!(%error, "cannot start the thread for writes");
        }
        sender
    }
}

fn keep_committing(node: &Node, queue: &Receiver<Waiting>, waiting_bytes: &AtomicUsize) {
    let (mut calls, mut replies, mut next_chunk) = (vec![], vec![], Instant::now());
    while let Ok(first) = queue.recv() {
        std::thread::sleep(next_chunk.saturating_duration_since(Instant::now()));
        let (started, mut bytes) = (Instant::now(), 0);
        for (write, reply) in [first].into_iter().chain(queue.try_iter()) {
            bytes += write.bytes();
            // A caller who has given up may have sent later changes since, which this one must not undo.
            if !reply.is_closed() {
                calls.push(write);
                replies.push(reply);
            }
            if bytes >= CHUNK_BYTES {
                break;
            }
        }
        let wrote = node.write(&calls);
        let gathering = if calls.len() > 1 { started.elapsed().min(MAX_GATHERING) } else { Duration::ZERO };
        next_chunk = (started + node.role().time_between_writes()).max(Instant::now() + gathering);
        waiting_bytes.fetch_sub(bytes, Relaxed);
        for (at, (call, reply)) in calls.drain(..).zip(replies.drain(..)).enumerate() {
            let outcome = match &wrote {
                Ok(wrote) => wrote.outcomes[at].clone().map(|()| wrote.version).map_err(Unanswered::from),
                Err(refusal) => Err(refusal.clone().into()),
            };
            if outcome.is_ok() {
                node.metrics.count_changes(call.change_count());
            }
            let _ = reply.send(outcome);
        }
    }
}
