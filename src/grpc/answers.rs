//! The lookup calls, each from a request's bytes to its answer's.

use std::cell::RefCell;
use std::ops::Range;

use bytes::Bytes;
use prost::Message;
use tonic::{Code, Status};

use super::proto::{ExplainRequest, ExplainResponse, ExplainedSegment, IgnoredId};
use super::wire::{Question, read_question, write_framed, write_nested, write_number, write_text};
use crate::access::{Caller, Denied, Need};
use crate::metrics::{CODES, HitTally};
use crate::model::{Clock, Day, Id};
use crate::node::Serving;
use crate::query::{Account, Membership, Scratch};
use crate::settings::TokenHash;
use crate::system::vectorized;

pub const MAX_LISTENER_IDS: usize = 64;
const MAX_BATCH_IDS: usize = 10_000;
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// How many of a batch's lookups overlap. More would push the first ones' lines out of the cache again.
const PREFETCH_WINDOW: usize = 50;

/// One call's view of the server.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub serving: &'a Serving,
    pub caller: Caller<'a>,
    pub today: Day,
    is_confirmed: bool,
}

#[derive(Default)]
pub struct Buffers {
    pub ids: Vec<Id>,
    pub scratch: Scratch,
    batch: Vec<Option<Id>>,
}

/// One of a stream's requests, read.
struct Listener<'a> {
    account: Account<'a>,
    /// Where its ids are among the batch's.
    ids: Range<usize>,
    ignored_ids: u32,
}

thread_local! {
    pub static BUFFERS: RefCell<Buffers> = RefCell::default();
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(serving: &'a Serving, token: Option<TokenHash>, clock: &Clock) -> Call<'a> {
        let (caller, unix_s) = (serving.setup.policy.identify(token), clock.unix_s());
        Call { serving, caller, today: Day::of_unix_s(unix_s), is_confirmed: serving.confirmation.holds(unix_s) }
    }

    pub fn lookup(self, request: &[u8], buffers: &mut Buffers) -> Result<Vec<u8>, Status> {
        buffers.ids.clear();
        let (question, account) = self.listener(request, &mut buffers.ids)?;
        let mut out = Vec::with_capacity(1024);
        account.prefetch(buffers.ids.iter());
        let hit = self.write_lookup(account, &buffers.ids, question.ignored_ids, &mut buffers.scratch, &mut out);
        self.count(account, &buffers.ids, hit);
        Ok(out)
    }

    /// Answers a stream's waiting requests as one prefetched batch, each as a framed message, and tells `failed` of
    /// those that fail. It stops early once `out` has `enough_bytes`, and returns how many it answered.
    #[inline(always)]
    pub fn lookups(
        self,
        requests: &[Bytes],
        buffers: &mut Buffers,
        out: &mut Vec<u8>,
        enough_bytes: usize,
        mut failed: impl FnMut(Code),
    ) -> usize {
        let Buffers { ids, scratch, .. } = buffers;
        ids.clear();
        let (mut listeners, mut last) =
            (Vec::<Result<Listener, Status>>::with_capacity(requests.len()), None::<Account>);
        for request in requests {
            let start = ids.len();
            listeners.push(read_question(request, MAX_LISTENER_IDS, |id| ids.extend(id)).and_then(|question| {
                let account = match last {
                    Some(account) if account.name == question.account => account,
                    _ => *last.insert(self.account(question.account, Need::Lookup(question.account))?),
                };
                Ok(Listener { account, ids: start..ids.len(), ignored_ids: question.ignored_ids })
            }));
        }
        let account = |listener: &Result<Listener, Status>| {
            listener.as_ref().ok().map(|listener| std::ptr::from_ref(listener.account.holdings))
        };
        let mut answered = 0;
        for run in listeners.chunk_by(|a, b| account(a) == account(b)).flat_map(|run| run.chunks(PREFETCH_WINDOW)) {
            let (ends, mut tally) = (run[0].as_ref().ok().zip(run[run.len() - 1].as_ref().ok()), HitTally::default());
            if let Some((first, last)) = ends {
                first.account.prefetch(ids[first.ids.start..last.ids.end].iter());
            }
            for listener in run {
                if out.len() >= enough_bytes {
                    break;
                }
                write_framed(
                    out,
                    #[inline(always)]
                    |out| match listener {
                        Ok(Listener { account, ids: range, ignored_ids }) => {
                            let hit = self.write_lookup(*account, &ids[range.clone()], *ignored_ids, scratch, out);
                            ids[range.clone()].iter().for_each(|id| tally.count(&id.id_type, hit));
                        }
                        Err(status) => {
                            write_text(out, 5, &format!("{}: {}", CODES[status.code() as usize], status.message()));
                            failed(status.code());
                        }
                    },
                );
                answered += 1;
            }
            ends.iter().for_each(|(first, _)| first.account.hits.add(&tally));
        }
        answered
    }

    pub fn batch_lookup(self, request: &[u8], buffers: &mut Buffers) -> Result<Vec<u8>, Status> {
        vectorized(
            #[inline(always)]
            || self.answer_batch(request, buffers),
        )
    }

    #[inline(always)]
    fn answer_batch(self, request: &[u8], buffers: &mut Buffers) -> Result<Vec<u8>, Status> {
        let Buffers { batch, scratch, .. } = buffers;
        batch.clear();
        let question = read_question(request, MAX_BATCH_IDS, |id| batch.push(id))?;
        let account = self.account(question.account, Need::Lookup(question.account))?;
        let (mut out, mut tally) = (Vec::with_capacity(256 * batch.len() + 2048), HitTally::default());
        for window in batch.chunks(PREFETCH_WINDOW) {
            account.prefetch(window.iter().flatten());
            for id in window {
                let hit = write_nested(
                    &mut out,
                    1,
                    #[inline(always)]
                    |out| self.write_feeds(account, id.as_slice(), scratch, out),
                );
                id.iter().for_each(|id| tally.count(&id.id_type, hit));
                if out.len() > MAX_ANSWER_BYTES {
                    return Err(Status::resource_exhausted("the answer would pass 64 MiB; ask for fewer ids at once"));
                }
            }
        }
        account.hits.add(&tally);
        self.write_ending(question.ignored_ids, &account.unavailable, &mut out);
        Ok(out)
    }

    pub fn is_member(self, request: &[u8], buffers: &mut Buffers) -> Result<Vec<u8>, Status> {
        buffers.ids.clear();
        let (question, account) = self.listener(request, &mut buffers.ids)?;
        account.prefetch(buffers.ids.iter());
        let (answers, known) = account.is_member(&buffers.ids, &question.segments, self.today, &mut buffers.scratch);
        self.count(account, &buffers.ids, known);
        let mut out = Vec::with_capacity(answers.len() + 32);
        write_nested(&mut out, 1, |out| {
            out.extend(answers.iter().map(|answer| u8::from(*answer == Membership::Member)))
        });
        let unavailable =
            question.segments.iter().zip(answers).filter(|(_, answer)| *answer == Membership::Unavailable);
        self.write_ending(question.ignored_ids, unavailable.map(|(segment, _)| segment), &mut out);
        Ok(out)
    }

    pub fn explain(self, request: &[u8], buffers: &mut Buffers) -> Result<Vec<u8>, Status> {
        buffers.ids.clear();
        let (question, account) = self.listener(request, &mut buffers.ids)?;
        // Names and prices are more than an anonymous lookup is given.
        self.caller.may(Need::Account(question.account)).map_err(denied)?;
        let asked = ExplainRequest::decode(request).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let segments = account.explain(&buffers.ids, self.today).into_iter().map(|segment| ExplainedSegment {
            feed: segment.feed.into(),
            segment_id: segment.segment_id.into(),
            name: segment.record.map(|record| record.name.clone()).unwrap_or_default(),
            cpm_micros: segment.record.map_or(0, |record| record.cpm_micros),
            served_through: segment.served_through.to_string(),
            hidden: segment.hidden.map(|why| why.to_string()).unwrap_or_default(),
        });
        let answer = ExplainResponse {
            segments: segments.collect(),
            version: self.serving.version,
            ignored: ignored(&asked.ids),
            unavailable_feeds: account.unavailable.clone(),
            erased: account.is_erased(&buffers.ids),
        };
        Ok(answer.encode_to_vec())
    }

    /// Reads a request about one listener, appending its ids to `ids`.
    #[inline(always)]
    pub fn listener<'r>(self, request: &'r [u8], ids: &mut Vec<Id>) -> Result<(Question<'r>, Account<'a>), Status> {
        let question = read_question(request, MAX_LISTENER_IDS, |id| ids.extend(id))?;
        let account = self.account(question.account, Need::Lookup(question.account))?;
        Ok((question, account))
    }

    /// The token is checked first, so that a caller cannot learn which other accounts exist.
    #[inline]
    pub fn account(self, name: &str, need: Need) -> Result<Account<'a>, Status> {
        self.caller.may(need).map_err(denied)?;
        if !self.serving.ready {
            return Err(Status::unavailable("segmentd is still loading its data"));
        }
        if !self.is_confirmed {
            return Err(Status::unavailable("this server has not confirmed its opt-outs within --max-lag"));
        }
        let unknown = || {
            Status::not_found(
                "the account sees no feed: it owns none that has been loaded, and has no contract for one",
            )
        };
        self.serving.directory.account(name).ok_or_else(unknown)
    }

    /// Fields 2 to 4, which the answers number alike.
    #[inline(always)]
    pub fn write_ending(
        self,
        ignored_ids: u32,
        unavailable: impl IntoIterator<Item = impl AsRef<str>>,
        out: &mut Vec<u8>,
    ) {
        write_number(out, 2, self.serving.version);
        write_number(out, 3, ignored_ids.into());
        unavailable.into_iter().for_each(|name| write_text(out, 4, name.as_ref()));
    }

    #[inline]
    pub fn count(self, account: Account, ids: &[Id], hit: bool) {
        ids.iter().for_each(|id| account.hits.count(&id.id_type, hit));
    }

    #[inline(always)]
    fn write_lookup(
        self,
        account: Account,
        ids: &[Id],
        ignored_ids: u32,
        scratch: &mut Scratch,
        out: &mut Vec<u8>,
    ) -> bool {
        let hit = self.write_feeds(account, ids, scratch, out);
        self.write_ending(ignored_ids, &account.unavailable, out);
        hit
    }

    /// Writes a listener's `feeds`, and returns whether there were any.
    #[inline(always)]
    fn write_feeds(self, account: Account, ids: &[Id], scratch: &mut Scratch, out: &mut Vec<u8>) -> bool {
        let start = out.len();
        account.lookup(
            ids,
            self.today,
            scratch,
            #[inline(always)]
            |_, feed, numbers| {
                let before = out.len();
                let any_served = write_nested(
                    out,
                    1,
                    #[inline(always)]
                    |out| {
                        write_text(out, 1, feed.name());
                        let named = out.len();
                        feed.served.write_served(numbers, out);
                        out.len() > named
                    },
                );
                if !any_served {
                    out.truncate(before);
                }
            },
        );
        out.len() > start
    }
}

/// Those of a request's ids that cannot be read, with why.
pub fn ignored(ids: &[String]) -> Vec<IgnoredId> {
    let causes = ids.iter().zip(0..).filter_map(|(id, index)| Some((index, Id::parse(id.as_bytes()).err()?)));
    causes.map(|(index, cause)| IgnoredId { index, cause: cause.to_string() }).collect()
}

pub fn denied(denied: Denied) -> Status {
    match denied {
        Denied::Unauthenticated => Status::unauthenticated(denied.to_string()),
        Denied::OtherAccount | Denied::NotAdmin => Status::permission_denied(denied.to_string()),
    }
}
