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

/// After a commit of several calls, the next waits as long as that one took, but at most this. Their writers then come
/// back to one sync, where the first of them would otherwise have one to itself.
const MAX_GATHERING: Duration = Duration::from_millis(1);

type Outcome = Result<u64, Unanswered>;

/// Its thread starts with the first write, and ends when this is dropped.
pub struct WriteQueue {
    node: Arc<Node>,
    sender: OnceLock<Sender<(Write, oneshot::Sender<Outcome>)>>,
    waiting_bytes: Arc<AtomicUsize>,
}

impl WriteQueue {
    pub fn new(node: Arc<Node>) -> WriteQueue {
        WriteQueue { node, sender: OnceLock::new(), waiting_bytes: Arc::default() }
    }

    /// Returns the version from which answers have the write, once it would survive the loss of this server.
    pub async fn submit(&self, write: Write) -> Outcome {
        let (bytes, (reply, outcome)) = (write.bytes(), oneshot::channel());
        if self.waiting_bytes.fetch_add(bytes, Relaxed) + bytes > MAX_WAITING_BYTES {
            self.waiting_bytes.fetch_sub(bytes, Relaxed);
            return Err(Unanswered::Busy);
        }
        let _ = self.sender.get_or_init(|| self.start()).send((write, reply));
        outcome
            .await
            .unwrap_or_else(|_| Err(Refusal::Failed("the thread for writes has ended; see the log".into()).into()))
    }

    fn start(&self) -> Sender<(Write, oneshot::Sender<Outcome>)> {
        let ((sender, queue), node, counted) =
            (crossbeam_channel::unbounded(), self.node.clone(), self.waiting_bytes.clone());
        let thread =
            std::thread::Builder::new().name("writes".into()).spawn(move || keep_committing(&node, &queue, &counted));
        if let Err(error) = thread {
            tracing::error!(%error, "cannot start the thread for writes");
        }
        sender
    }
}

fn keep_committing(node: &Node, queue: &Receiver<(Write, oneshot::Sender<Outcome>)>, waiting_bytes: &AtomicUsize) {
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
