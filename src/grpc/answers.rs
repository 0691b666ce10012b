//! The lookup calls, each from a request's bytes to its answer's. The rules are all in [`crate::answer`].

use std::cell::RefCell;

use tonic::Status;

use super::head::Method;
use super::wire::{
    Question, field, signals, write_bytes, write_framed, write_nested, write_number, write_packed, write_text,
};
use crate::answer::{Asked, Limit, Matched, Membership, Numbering, Round, Segments};
use crate::metrics::CODES;
use crate::model::SegmentNo;
use crate::node::{Node, Serving};
use crate::query::{Account, ServedFeed};
use crate::settings::TokenHash;
use crate::system::vectorized;

const MAX_ANSWER_BYTES: usize = 64 << 20;
/// Once a turn's answers have this many bytes no more are begun, so that the client and other calls can get on.
const TURN_BYTES: usize = 192 << 10;
/// Once they have this many, even the answers that have been begun wait for the next turn.
const MAX_TURN_BYTES: usize = 384 << 10;
/// The protobuf key of `FeedSegments.segment_ids`.
const SEGMENT_IDS_KEY: u8 = field::FEED_SEGMENT_IDS << 3 | 2;

#[derive(Clone, Copy)]
pub struct Request<'r> {
    pub method: Method,
    pub token: &'r Option<TokenHash>,
    pub bytes: &'r [u8],
}

/// A request that has joined the round, and whose answer has yet to be written.
struct Begun<'r, 'a> {
    request: Request<'r>,
    dictionary: &'r [u8],
    includes_segments: bool,
    /// The listener that was queued. It is `None` for BatchLookup and GetDictionary, which are read only when finished.
    asked: Option<Asked<'a>>,
}

/// Answers a round's requests, and remembers the last dictionary, since the next request is likely to name it too.
struct Answerer<'r, 'a> {
    node: &'a Node,
    round: Round<'a>,
    question: Question<'r>,
    /// The dictionary's name and the account that `numbering` was made for.
    numbered_for: (&'r [u8], &'a str),
    numbering: Numbering,
}

thread_local! {
    /// The buffer that answers are written to, kept from turn to turn for its capacity.
    static OUT: RefCell<Vec<u8>> = RefCell::default();
}

/// Answers a turn's worth of requests in order, as one round. Each framed answer is appended to a buffer, which
/// `done` is then given with the request's `T`; a request that fails appends nothing. The caller must come again for
/// any request that is left. At the end `finish` is given the buffer.
#[inline]
pub fn answer_each<'r, T, R>(
    node: &Node,
    serving: &Serving,
    mut requests: impl Iterator<Item = (Request<'r>, T)>,
    finish: impl FnOnce(&mut Vec<u8>) -> R,
    mut done: impl FnMut(T, Result<(), Status>, &mut Vec<u8>),
) -> R {
    let expected = requests.size_hint().1.unwrap_or(usize::MAX).min(256);
    let mut answerer = Answerer::new(node, serving, expected);
    let mut out = OUT.take();
    let mut queued = Vec::with_capacity(expected);
    let mut answered_bytes = 0;
    vectorized(
        #[inline(always)]
        || {
            while answered_bytes < TURN_BYTES {
                answerer.round.clear();
                for (request, tag) in requests.by_ref() {
                    queued.push((answerer.begin(request), tag));
                    // A batch clears the round, so no listener may be waiting behind it.
                    if answerer.round.is_full() || request.method == Method::BatchLookup || queued.len() == expected {
                        break;
                    }
                }
                if queued.is_empty() {
                    return;
                }
                for (begun, tag) in queued.drain(..) {
                    let start = out.len();
                    let result = match begun {
                        Ok(begun) => write_framed(
                            &mut out,
                            #[inline(always)]
                            |out| answerer.finish(&begun, out),
                        ),
                        Err(status) => Err(status),
                    };
                    if answerer.round.is_overtaken() {
                        // This request and those behind it are left for the caller, who comes again with a newer view.
                        out.truncate(start);
                        return;
                    }
                    if result.is_err() {
                        out.truncate(start);
                    }
                    answered_bytes += out.len() - start;
                    done(tag, result, &mut out);
                    if answered_bytes >= MAX_TURN_BYTES {
                        return;
                    }
                }
            }
        },
    );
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
    let error = format!("{}: {}", CODES[status.code() as usize], status.message());
    write_framed(out, |out| write_text(out, field::LOOKUP_ERROR, &error));
}

impl<'r, 'a> Answerer<'r, 'a> {
    #[inline(always)]
    fn new(node: &'a Node, serving: &'a Serving, listeners: usize) -> Answerer<'r, 'a> {
        Answerer {
            node,
            round: Round::new(serving, &node.clock, listeners),
            question: Question::default(),
            numbered_for: (&[], ""),
            numbering: Numbering::default(),
        }
    }

    #[inline(always)]
    fn begin(&mut self, request: Request<'r>) -> Result<Begun<'r, 'a>, Status> {
        if matches!(request.method, Method::BatchLookup | Method::GetDictionary) {
            return Ok(Begun { request, dictionary: &[], includes_segments: false, asked: None });
        }
        let account = self.read(request)?;
        let mut asked = self.round.ask(account, &self.question.ids)?;
        for privacy in &self.question.privacy {
            self.round.heed(&signals(privacy)?, &mut asked);
        }
        let Question { dictionary, includes_segments, .. } = self.question;
        Ok(Begun { request, dictionary, includes_segments, asked: Some(asked) })
    }

    #[inline(always)]
    fn finish(&mut self, begun: &Begun<'r, 'a>, out: &mut Vec<u8>) -> Result<(), Status> {
        let (Method::Lookup, Some(asked)) = (begun.request.method, &begun.asked) else {
            return self.finish_other(begun, out);
        };
        self.use_dictionary(begun.dictionary, asked.account());
        self.write_listener(asked, out);
        self.write_ending(asked.ignored_ids, &asked.account().unavailable, out);
        self.write_numbering(out);
        self.write_restricted(asked, out);
        Ok(())
    }

    #[inline(never)]
    fn finish_other(&mut self, begun: &Begun<'r, 'a>, out: &mut Vec<u8>) -> Result<(), Status> {
        if let (Method::Match, Some(asked)) = (begun.request.method, &begun.asked) {
            return self.matches(asked, begun.includes_segments, out);
        }
        let account = self.read(begun.request)?;
        match (begun.request.method, &begun.asked) {
            (Method::BatchLookup, _) => self.batch(begun.request.token, account, out),
            (Method::IsMember, Some(asked)) => self.is_member(asked, out),
            _ => write_dictionary(account, out),
        }
    }

    /// Reads a request into `question`, and opens its account.
    #[inline(always)]
    fn read(&mut self, Request { method, token, bytes }: Request<'r>) -> Result<Account<'a>, Status> {
        self.question
            .read(bytes, if method == Method::BatchLookup { Limit::BATCH_IDS } else { Limit::LISTENER_IDS })?;
        Ok(self.round.account(token, self.question.account)?)
    }

    #[inline(always)]
    fn use_dictionary(&mut self, name: &'r [u8], account: Account<'a>) {
        let wanted = (name, &*account.holdings.name);
        let stays_unnumbered = name.is_empty() && self.numbered_for.0.is_empty();
        if !stays_unnumbered && self.numbered_for != wanted {
            self.numbering = Numbering::new(name, account);
            self.numbered_for = wanted;
        }
    }

    fn batch(&mut self, token: &Option<TokenHash>, account: Account<'a>, out: &mut Vec<u8>) -> Result<(), Status> {
        self.use_dictionary(self.question.dictionary, account);
        let (count, mut next, mut ignored_ids) = (self.question.ids.len(), 0, 0);
        let mut queued = Vec::with_capacity(count.min(256));
        vectorized(
            #[inline(always)]
            || {
                while next < count {
                    self.round.clear();
                    queued.clear();
                    self.round.ask_each(account, &self.question.ids, next, &mut queued)?;
                    for asked in &queued {
                        let start = out.len();
                        write_nested(
                            out,
                            field::BATCH_LISTENERS,
                            #[inline(always)]
                            |out| self.write_listener(asked, out),
                        );
                        if self.round.is_overtaken() {
                            out.truncate(start);
                            self.write_afresh(token, account, self.question.ids[next], out)?;
                        }
                        next += 1;
                        ignored_ids += asked.ignored_ids;
                        check_size(out, "ask for fewer ids at once")?;
                    }
                }
                Ok::<_, Status>(())
            },
        )?;
        self.write_ending(ignored_ids, &account.unavailable, out);
        self.write_numbering(out);
        Ok(())
    }

    /// Answers one listener of a batch from the newest view, by segment ids. If the whole batch began again, writers
    /// who keep adding segments could keep it from ever ending.
    #[cold]
    fn write_afresh(
        &mut self,
        token: &Option<TokenHash>,
        account: Account,
        id: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), Status> {
        let start = out.len();
        loop {
            let serving = self.node.serving();
            let mut fresh = Answerer::new(self.node, &serving, 1);
            let newer = fresh.round.account(token, &account.name)?;
            if newer.unavailable != account.unavailable {
                // An answer has one list of unavailable feeds for all its listeners, so the whole batch must begin
                // again. The round stays overtaken, which makes `answer_each` drop this status unsent.
                return Err(Status::aborted(""));
            }
            let asked = fresh.round.ask(newer, &[id])?;
            write_nested(out, field::BATCH_LISTENERS, |out| fresh.write_listener(&asked, out));
            if !fresh.round.is_overtaken() {
                self.round.forget_overtaken();
                self.numbering.is_outdated |= self.numbering.dictionary.is_some();
                return Ok(());
            }
            out.truncate(start);
        }
    }

    fn matches(&mut self, asked: &Asked<'a>, includes_segments: bool, out: &mut Vec<u8>) -> Result<(), Status> {
        self.round.matches(asked, |matched| match matched {
            Matched::Segments(feed, numbers) if includes_segments => write_feed(field::MATCH_FEEDS, feed, numbers, out),
            Matched::Segments(..) => {}
            Matched::Campaign(found) => write_nested(out, field::MATCH_CAMPAIGNS, |out| {
                write_text(out, field::CAMPAIGN_ID, found.campaign_id());
                write_number(out, field::CAMPAIGN_CPM_MICROS, found.cpm_micros());
                found.segments_used().for_each(|segment| write_text(out, field::CAMPAIGN_SEGMENTS_USED, segment));
                for (feed, cpm_micros) in found.fees() {
                    write_nested(out, field::CAMPAIGN_FEES, |out| {
                        write_text(out, field::FEE_FEED, feed);
                        write_number(out, field::FEE_CPM_MICROS, cpm_micros);
                    });
                }
            }),
        })?;
        self.write_ending(asked.ignored_ids, &asked.account().unavailable, out);
        self.write_restricted(asked, out);
        Ok(())
    }

    fn is_member(&mut self, asked: &Asked<'a>, out: &mut Vec<u8>) -> Result<(), Status> {
        let segments = &self.question.segments;
        let answers = self.round.memberships(asked, segments)?;
        write_nested(out, field::MEMBERS, |out| {
            out.extend(answers.iter().map(|answer| u8::from(*answer == Membership::Member)))
        });
        let unavailable = segments.iter().zip(answers).filter(|(_, answer)| *answer == Membership::Unavailable);
        self.write_ending(asked.ignored_ids, unavailable.map(|(segment, _)| segment), out);
        self.write_restricted(asked, out);
        Ok(())
    }

    /// Writes `feeds` and `numbers`, which are the same fields in a batch's listener and in a Lookup's answer.
    #[inline(always)]
    fn write_listener(&mut self, asked: &Asked<'a>, out: &mut Vec<u8>) {
        self.round.segments(
            asked,
            &self.numbering,
            #[inline(always)]
            |segments| match segments {
                Segments::Named(feed, numbers) => write_feed(field::LISTENER_FEEDS, feed, numbers, out),
                Segments::Numbered { first, below, numbers } => {
                    write_packed(out, field::LISTENER_NUMBERS, first, below, numbers)
                }
            },
        );
    }

    #[inline(always)]
    fn write_numbering(&self, out: &mut Vec<u8>) {
        if self.numbering.dictionary.is_some() {
            write_bytes(out, field::DICTIONARY, self.numbered_for.0);
        }
        write_number(out, field::DICTIONARY_OUTDATED, self.numbering.is_outdated.into());
    }

    #[inline(always)]
    fn write_restricted(&self, asked: &Asked, out: &mut Vec<u8>) {
        if let Some(restriction) = self.round.restricted(asked, &self.node.metrics) {
            write_text(out, field::RESTRICTED, restriction.name());
        }
    }

    /// Writes the three fields that every answer about listeners has.
    #[inline(always)]
    fn write_ending(&self, ignored_ids: u32, unavailable: impl IntoIterator<Item: AsRef<str>>, out: &mut Vec<u8>) {
        write_number(out, field::VERSION, self.round.serving.version);
        write_number(out, field::IGNORED_IDS, ignored_ids.into());
        unavailable.into_iter().for_each(|name| write_text(out, field::UNAVAILABLE, name.as_ref()));
    }
}

fn write_dictionary(account: Account, out: &mut Vec<u8>) -> Result<(), Status> {
    let (name, feeds) = Round::dictionary(account);
    write_bytes(out, field::DICTIONARY_NAME, &name);
    for (feed, mut numbers) in feeds {
        write_feed(field::DICTIONARY_FEEDS, feed, &mut numbers, out);
        check_size(out, "the account has too many segments for a dictionary")?;
    }
    Ok(())
}

/// Writes a `FeedSegments`.
#[inline(always)]
fn write_feed(in_field: u8, feed: &ServedFeed, numbers: &mut Vec<SegmentNo>, out: &mut Vec<u8>) {
    write_nested(
        out,
        in_field,
        #[inline(always)]
        |out| {
            write_text(out, field::FEED_NAME, feed.name());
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use prost::Message;

    use super::*;
    use crate::grpc::proto::{BatchLookupRequest, BatchLookupResponse};
    use crate::ingest::{Config, Loader};
    use crate::model::{Clock, Environment, Id};
    use crate::node::{Role, Setup};
    use crate::store::{Store, Write};

    #[test]
    fn a_batch_that_a_write_overtakes_is_answered_whole_in_its_turn() {
        let data = tempfile::tempdir().unwrap();
        let store = Store::open(data.path(), Environment::Prod, Clock::fixed(1 << 30), Default::default()).unwrap();
        let role = Role::Alone(Loader::new(Arc::new(store), vec![], Default::default()));
        let node =
            Node::new(role, Setup::new(Config::default(), Default::default()).unwrap(), None, Default::default());
        node.start();
        node.scan();
        let add = |id: &str, segments: &[&str]| {
            let mut write = Write::to("events/site");
            write.push(Id::parse(id.as_bytes()).unwrap(), 60, segments, &[]).unwrap();
            node.write(&[write]).unwrap();
        };
        add("cookie:a", &["old"]);
        let earlier = node.serving();
        let (dictionary, _) = Round::dictionary(earlier.directory.account("events/site").unwrap());
        add("cookie:b", &["old", "new"]);

        let ids = ["cookie:a", "cookie:b", "cookie:a"].map(String::from).into();
        let bytes = BatchLookupRequest { account: "events/site".into(), ids, dictionary }.encode_to_vec();
        let request = Request { method: Method::BatchLookup, token: &None, bytes: &bytes };
        let framed =
            answer_each(&node, &earlier, [(request, ())].into_iter(), take_bytes, |(), result, _| result.unwrap());
        let answer = BatchLookupResponse::decode(&framed[5..]).unwrap();
        let [first, overtaken, last] = &answer.listeners[..] else { panic!("{answer:?}") };
        assert_eq!((first.numbers.len(), overtaken.feeds[0].segment_ids.len(), last.numbers.len()), (1, 2, 1));
        assert!(answer.dictionary_outdated);
    }
}
