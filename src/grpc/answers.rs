//! The lookup calls, each from a request's bytes to its answer's. The rules are all in [`crate::answer`].

use std::cell::RefCell;

use prost::Message;
use smallvec::SmallVec;
use tonic::Status;

use super::head::Method;
use super::proto::{ExplainResponse, ExplainedSegment, IgnoredId};
use super::wire::{Question, write_bytes, write_framed, write_nested, write_number, write_packed, write_text};
use crate::answer::{Asked, Explanation, Limit, Membership, Numbering, Round, Segments};
use crate::metrics::CODES;
use crate::model::{Clock, Id, SegmentNo};
use crate::node::Serving;
use crate::query::{Account, Dictionary, ServedFeed};
use crate::settings::TokenHash;
use crate::system::vectorized;

const MAX_ANSWER_BYTES: usize = 64 << 20;
/// Once a turn's answers have this many bytes no more are begun, so that the client and other calls can get on.
const TURN_BYTES: usize = 64 << 10;
/// From this many, even those that have been begun wait for the next turn.
const MAX_TURN_BYTES: usize = 256 << 10;
/// The protobuf key of `FeedSegments.segment_ids`.
const SEGMENT_IDS_KEY: u8 = 2 << 3 | 2;

#[derive(Clone, Copy)]
pub struct Request<'r> {
    pub method: Method,
    pub token: Option<TokenHash>,
    pub bytes: &'r [u8],
}

/// A request that has been read, and whose listener is on its way from memory.
struct Begun<'r, 'a> {
    method: Method,
    question: Question<'r>,
    account: Account<'a>,
    /// Only a call about one listener has it.
    asked: Option<Asked<'a>>,
}

/// Answers a round's requests, and remembers the last dictionary, since the next request is likely to name it too.
struct Answerer<'r, 'a> {
    round: Round<'a>,
    numbered_for: (&'r [u8], &'a str),
    numbering: Numbering,
}

thread_local! {
    static OUT: RefCell<Vec<u8>> = RefCell::default();
}

/// Answers a turn's worth of requests in order, as one batch. Each framed answer is appended to a buffer, which `done` is
/// then given with the request's `T`; a request that fails appends nothing. At the end `finish` is given the buffer.
#[inline]
pub fn answer_each<'r, T, R>(
    serving: &Serving,
    clock: &Clock,
    mut requests: impl Iterator<Item = (Request<'r>, T)>,
    finish: impl FnOnce(&mut Vec<u8>) -> R,
    mut done: impl FnMut(T, Result<(), Status>, &mut Vec<u8>),
) -> R {
    let round = Round::new(serving, clock, 16);
    let mut answerer = Answerer { round, numbered_for: Default::default(), numbering: Numbering::default() };
    let (mut out, mut window, mut answered_bytes) = (OUT.take(), SmallVec::<[_; 1]>::new(), 0);
    'turn: while answered_bytes < TURN_BYTES {
        for (request, tag) in requests.by_ref() {
            window.push((answerer.begin(request), tag));
            // A batch clears the round, so no listener may be waiting behind it.
            if answerer.round.is_full() || request.method == Method::BatchLookup {
                break;
            }
        }
        if window.is_empty() {
            break;
        }
        for (begun, tag) in window.drain(..) {
            let start = out.len();
            let result = begun.and_then(|begun| write_framed(&mut out, |out| answerer.finish(&begun, out)));
            if result.is_err() {
                out.truncate(start);
            }
            answered_bytes += out.len() - start;
            done(tag, result, &mut out);
            if answered_bytes >= MAX_TURN_BYTES {
                break 'turn;
            }
        }
        answerer.round.clear();
    }
    let result = finish(&mut out);
    out.clear();
    OUT.set(out);
    result
}

/// Empties the buffer into a vector with no spare room.
#[inline]
pub fn take_bytes(out: &mut Vec<u8>) -> Vec<u8> {
    let mut bytes = if out.capacity() > 2 * MAX_TURN_BYTES { std::mem::take(out) } else { out.clone() };
    bytes.shrink_to_fit();
    out.clear();
    bytes
}

/// Appends a stream's framed answer to a request that failed.
pub fn write_failure(out: &mut Vec<u8>, status: &Status) {
    write_framed(out, |out| write_text(out, 5, &format!("{}: {}", CODES[status.code() as usize], status.message())));
}

/// Those of a request's ids that cannot be read, with why.
pub fn ignored(ids: &[impl AsRef<[u8]>]) -> Vec<IgnoredId> {
    let causes = ids.iter().zip(0..).filter_map(|(id, index)| Some((index, Id::parse(id.as_ref()).err()?)));
    causes.map(|(index, cause)| IgnoredId { index, cause: cause.to_string() }).collect()
}

impl<'r, 'a> Answerer<'r, 'a> {
    fn begin(&mut self, Request { method, token, bytes }: Request<'r>) -> Result<Begun<'r, 'a>, Status> {
        let limit = if method == Method::BatchLookup { Limit::BATCH_IDS } else { Limit::LISTENER_IDS };
        let question = Question::read(bytes, limit)?;
        let account = match method {
            Method::Explain => self.round.account_in_full(token, question.account)?,
            _ => self.round.account(token, question.account)?,
        };
        let is_of_one = !matches!(method, Method::BatchLookup | Method::GetDictionary);
        let asked = is_of_one.then(|| self.round.ask(account, &question.ids)).transpose()?;
        Ok(Begun { method, question, account, asked })
    }

    fn finish(&mut self, begun: &Begun<'r, 'a>, out: &mut Vec<u8>) -> Result<(), Status> {
        let Begun { method, question, account, asked } = begun;
        let numbered_for = (question.dictionary, &*account.holdings.name);
        if !(question.dictionary.is_empty() && self.numbered_for.0.is_empty()) && self.numbered_for != numbered_for {
            self.numbering = Numbering::new(question.dictionary, *account);
            self.numbered_for = numbered_for;
        }
        let ignored_ids = match (method, asked) {
            (Method::BatchLookup, _) => self.batch(*account, &question.ids, out)?,
            (Method::GetDictionary, _) | (_, None) => return write_dictionary(*account, out),
            (Method::Lookup, Some(asked)) => self.lookup(asked, out),
            (Method::Match, Some(asked)) => self.matches(asked, out)?,
            (Method::IsMember, Some(asked)) => return self.is_member(asked, &question.segments, out),
            (Method::Explain, Some(asked)) => {
                self.explain(asked, &question.ids, out);
                return Ok(());
            }
        };
        self.write_ending(ignored_ids, &account.unavailable, out);
        if *method != Method::Match {
            if self.numbering.dictionary.is_some() {
                write_bytes(out, 7, question.dictionary);
            }
            write_number(out, 8, self.numbering.is_outdated.into());
        }
        Ok(())
    }

    /// This and the next two return how many ids they ignored.
    fn lookup(&mut self, asked: &Asked<'a>, out: &mut Vec<u8>) -> u32 {
        vectorized(
            #[inline(always)]
            || self.write_listener(asked, out),
        );
        asked.ignored_ids
    }

    fn batch(&mut self, account: Account<'a>, mut ids: &[&[u8]], out: &mut Vec<u8>) -> Result<u32, Status> {
        let (mut window, mut ignored_ids) = (Vec::with_capacity(ids.len().min(256)), 0);
        vectorized(
            #[inline(always)]
            || {
                while !ids.is_empty() {
                    self.round.clear();
                    window.clear();
                    while !self.round.is_full()
                        && let Some(id) = ids.split_off(..1)
                    {
                        window.push(self.round.ask(account, id)?);
                    }
                    for asked in &window {
                        write_nested(
                            out,
                            1,
                            #[inline(always)]
                            |out| self.write_listener(asked, out),
                        );
                        ignored_ids += asked.ignored_ids;
                        check_size(out, "ask for fewer ids at once")?;
                    }
                }
                Ok(ignored_ids)
            },
        )
    }

    fn matches(&mut self, asked: &Asked<'a>, out: &mut Vec<u8>) -> Result<u32, Status> {
        self.round.matches(asked, |set, found| {
            write_nested(out, 1, |out| {
                write_text(out, 1, &set.campaigns()[found.campaign].id);
                write_number(out, 2, found.cpm_micros);
                found.used.iter().for_each(|term| write_text(out, 3, set.terms().name(*term)));
            });
        })?;
        Ok(asked.ignored_ids)
    }

    fn is_member(&mut self, asked: &Asked<'a>, segments: &[&str], out: &mut Vec<u8>) -> Result<(), Status> {
        let answers = self.round.memberships(asked, segments)?;
        write_nested(out, 1, |out| out.extend(answers.iter().map(|answer| u8::from(*answer == Membership::Member))));
        let unavailable = segments.iter().zip(answers).filter(|(_, answer)| *answer == Membership::Unavailable);
        self.write_ending(asked.ignored_ids, unavailable.map(|(segment, _)| segment), out);
        Ok(())
    }

    fn explain(&self, asked: &Asked<'a>, ids: &[&[u8]], out: &mut Vec<u8>) {
        let Explanation { segments, is_erased } = self.round.explain(asked);
        let segments = segments.into_iter().map(|segment| ExplainedSegment {
            feed: segment.feed.into(),
            segment_id: segment.segment_id.into(),
            name: segment.record.map(|record| record.name.clone()).unwrap_or_default(),
            cpm_micros: segment.record.map_or(0, |record| record.cpm_micros),
            served_through: segment.served_through.to_string(),
            hidden: segment.hidden.map(|why| why.to_string()).unwrap_or_default(),
        });
        let answer = ExplainResponse {
            segments: segments.collect(),
            version: self.round.serving.version,
            ignored: ignored(ids),
            unavailable_feeds: asked.account().unavailable.clone(),
            erased: is_erased,
        };
        out.extend(answer.encode_to_vec());
    }

    /// Writes `feeds` and `numbers`, which a listener and a Lookup's answer number alike.
    #[inline(always)]
    fn write_listener(&mut self, asked: &Asked<'a>, out: &mut Vec<u8>) {
        self.round.segments(
            asked,
            &self.numbering,
            #[inline(always)]
            |segments| match segments {
                Segments::Named(feed, numbers) => write_feed(1, feed, numbers, out),
                Segments::Numbered { first, below, numbers } => write_packed(out, 6, first, below, numbers),
            },
        );
    }

    /// Fields 2 to 4, which the answers number alike.
    #[inline(always)]
    fn write_ending(&self, ignored_ids: u32, unavailable: impl IntoIterator<Item: AsRef<str>>, out: &mut Vec<u8>) {
        write_number(out, 2, self.round.serving.version);
        write_number(out, 3, ignored_ids.into());
        unavailable.into_iter().for_each(|name| write_text(out, 4, name.as_ref()));
    }
}

fn write_dictionary(account: Account, out: &mut Vec<u8>) -> Result<(), Status> {
    write_bytes(out, 1, &Dictionary::latest_name(&account));
    for feed in &account.feeds {
        let mut numbers = feed.listed();
        if !numbers.is_empty() {
            write_feed(2, feed, &mut numbers, out);
        }
        check_size(out, "the account has too many segments for a dictionary")?;
    }
    Ok(())
}

/// Writes a `FeedSegments`.
#[inline(always)]
fn write_feed(field: u8, feed: &ServedFeed, numbers: &mut Vec<SegmentNo>, out: &mut Vec<u8>) {
    write_nested(
        out,
        field,
        #[inline(always)]
        |out| {
            write_text(out, 1, feed.name());
            feed.served.write_ids(numbers, SEGMENT_IDS_KEY, out);
        },
    );
}

#[inline(always)]
fn check_size(out: &[u8], advice: &str) -> Result<(), Status> {
    if out.len() > MAX_ANSWER_BYTES {
        return Err(Status::resource_exhausted(format!("the answer would pass 64 MiB; {advice}")));
    }
    Ok(())
}
