//! The questions that have come together, answered from one moment of the server.

use std::cell::RefCell;

use super::privacy::Signals;
use super::unanswered::{Limit, Unanswered};
use crate::access::Need;
use crate::metrics::{HitTally, Hits, Metrics};
use crate::model::{Clock, Day, Id, Restriction, Second, SegmentNo};
use crate::node::Serving;
use crate::query::campaigns::{Candidate, Targeting};
use crate::query::{Account, Dictionary, Listener, Lookups, ServedFeed};
use crate::settings::TokenHash;

/// Some questions, and the one view that they are answered from. Ask about every listener, or until the round is full,
/// and only then read their answers, so that their cache misses overlap.
pub struct Round<'a> {
    pub serving: &'a Serving,
    pub today: Day,
    pub now: Second,
    is_confirmed: bool,
    pub(super) lookups: Lookups<'a>,
    /// The account that was last opened for lookups, and with which token.
    opened: Option<(Option<TokenHash>, Account<'a>)>,
    /// Hits that have yet to be added to an account's counters.
    tally: Option<(&'a Hits, HitTally)>,
    /// Working space for the segments that a caller's dictionary lacks.
    unlisted: Vec<SegmentNo>,
}

/// A listener who has been asked about. Their answer can be read until the round is cleared.
pub struct Asked<'a> {
    pub(super) listener: Listener<'a>,
    /// How many of its ids could not be read.
    pub ignored_ids: u32,
    /// Why the request's privacy signals forbid targeting, if they do.
    restriction: Option<Restriction>,
}

/// What becomes of the dictionary that a caller has named, if any.
#[derive(Default)]
pub struct Numbering {
    /// With none, every segment is answered by its id.
    pub dictionary: Option<Dictionary>,
    /// The named dictionary is unknown, or is not the account's latest.
    pub is_outdated: bool,
}

/// Some of a listener's served segments, never none. The receiver may use the vector as working space.
pub enum Segments<'s> {
    /// To be answered by their ids in this feed.
    Named(&'s ServedFeed, &'s mut Vec<SegmentNo>),
    /// Each is answered as `first` plus its number. Every such sum is less than `below`.
    Numbered { first: u32, below: u64, numbers: &'s mut Vec<SegmentNo> },
}

/// A part of the answer to which campaigns target a listener.
pub enum Matched<'s> {
    /// The listener's served segments in one feed. The receiver may use the vector as working space.
    Segments(&'s ServedFeed, &'s mut Vec<SegmentNo>),
    Campaign(Targeting<'s>),
}

/// Checks a token. A door calls this before it reads a request's body, with what is known of the call by then.
#[inline]
pub fn admit(serving: &Serving, token: Option<TokenHash>, need: Need) -> Result<(), Unanswered> {
    Ok(serving.setup.policy.identify(token).may(need)?)
}

thread_local! {
    static MATCHING: RefCell<Candidate> = RefCell::default();
}

impl<'a> Round<'a> {
    /// `listeners` is about how many will be asked about.
    #[inline]
    pub fn new(serving: &'a Serving, clock: &Clock, listeners: usize) -> Round<'a> {
        let unix_s = clock.unix_s();
        Round {
            serving,
            today: Day::of_unix_s(unix_s),
            now: Second::of_unix_s(unix_s),
            is_confirmed: serving.confirmation.holds(unix_s),
            lookups: Lookups::with_capacity(listeners),
            opened: None,
            tally: None,
            unlisted: vec![],
        }
    }

    /// Opens an account for lookups.
    #[inline(always)]
    pub fn account(&mut self, token: &Option<TokenHash>, name: &str) -> Result<Account<'a>, Unanswered> {
        match &self.opened {
            Some((opened_with, account)) if opened_with == token && account.name == name => Ok(*account),
            _ => Ok(self.opened.insert((*token, self.open(*token, name, Need::Lookup(name))?)).1),
        }
    }

    /// Opens an account for names, prices and sizes too, which are more than an anonymous lookup is given.
    pub fn account_in_full(&self, token: Option<TokenHash>, name: &str) -> Result<Account<'a>, Unanswered> {
        self.open(token, name, Need::Account(name))
    }

    /// Asks about the listener who has these ids, each written `type:value`.
    #[inline(always)]
    pub fn ask(&mut self, account: Account<'a>, ids: &[&[u8]]) -> Result<Asked<'a>, Unanswered> {
        Limit::LISTENER_IDS.check(ids.len())?;
        let listener = self.lookups.push(
            account,
            ids,
            #[inline(always)]
            |id| Some((Id::parse(id).ok()?, id)),
        );
        Ok(Asked { ignored_ids: (ids.len() - self.lookups.ids(&listener).len()) as u32, listener, restriction: None })
    }

    /// Leaves a listener with no segments if these signals say so. It must come before the answer is read.
    pub fn heed(&self, signals: &Signals, asked: &mut Asked) {
        let tcf_vendor_id = self.serving.setup.config.settings.privacy.tcf_vendor_id;
        asked.restriction = asked.restriction.or_else(|| signals.restriction(tcf_vendor_id));
    }

    /// Why a listener is not to be targeted. The cause is also counted in `metrics`. Call this after the answer has
    /// been read, when it is quickest.
    #[inline(always)]
    pub fn restricted(&self, asked: &Asked, metrics: &Metrics) -> Option<Restriction> {
        let restriction = self.restriction(asked)?;
        if !self.is_overtaken() {
            metrics.count_restriction(restriction);
        }
        Some(restriction)
    }

    /// Asks about as many of a batch's listeners as fit the round, from the one at `first` on. Each has one id.
    #[inline(always)]
    pub fn ask_each(
        &mut self,
        account: Account<'a>,
        ids: &[&[u8]],
        first: usize,
        asked: &mut Vec<Asked<'a>>,
    ) -> Result<(), Unanswered> {
        Limit::BATCH_IDS.check(ids.len())?;
        for id in ids[first..].chunks(1) {
            if self.is_full() {
                break;
            }
            asked.push(self.ask(account, id)?);
        }
        Ok(())
    }

    /// The name of an account's latest dictionary, and each feed's segments in the dictionary's order.
    pub fn dictionary(account: Account<'a>) -> (Vec<u8>, impl Iterator<Item = (&'a ServedFeed, Vec<SegmentNo>)>) {
        let listed = account.holdings.feeds.iter().map(|feed| (feed, feed.listed()));
        (Dictionary::latest_name(&account), listed.filter(|(_, numbers)| !numbers.is_empty()))
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.lookups.is_full()
    }

    /// Whether the last answer met a write that is newer than the round. A door must drop that answer, and ask again
    /// in a new round.
    #[inline(always)]
    pub fn is_overtaken(&self) -> bool {
        self.lookups.is_overtaken()
    }

    /// Lets the round go on, once the answer that was overtaken has been made in another.
    pub fn forget_overtaken(&mut self) {
        self.lookups.forget_overtaken();
    }

    /// Forgets who has been asked about.
    #[inline]
    pub fn clear(&mut self) {
        self.lookups.clear();
    }

    /// Hands `sink` a listener's segments, feed by feed.
    #[inline(always)]
    pub fn segments(&mut self, asked: &Asked<'a>, numbering: &Numbering, mut sink: impl FnMut(Segments)) {
        let mut unlisted = std::mem::take(&mut self.unlisted);
        self.read(
            asked,
            #[inline(always)]
            |place, feed, numbers| {
                let mut named = numbers;
                if let Some(dictionary) = &numbering.dictionary {
                    unlisted.clear();
                    let first = dictionary.translate(place, feed, named, &mut unlisted);
                    let numbers = std::mem::replace(&mut named, &mut unlisted);
                    if !numbers.is_empty() {
                        sink(Segments::Numbered { first, below: dictionary.size, numbers });
                    }
                }
                if !named.is_empty() {
                    sink(Segments::Named(feed, named));
                }
            },
        );
        self.unlisted = unlisted;
    }

    /// Hands `sink` a listener's segments, and then each of the account's campaigns that targets them.
    pub fn matches(&mut self, asked: &Asked<'a>, mut sink: impl FnMut(Matched)) -> Result<(), Unanswered> {
        let roster = self.serving.campaigns.roster(&asked.account().name);
        let roster = roster.map_err(|why| Unanswered::DamagedCampaigns(why.to_string()))?;
        MATCHING.with_borrow_mut(|candidate| {
            self.read(asked, |_, feed, numbers| {
                if let Some(roster) = roster {
                    roster.find_terms(feed.name(), numbers, candidate);
                }
                sink(Matched::Segments(feed, numbers));
            });
            // A listener who is restricted is as anonymous as one who came with no id.
            let ids = if self.restriction(asked).is_some() { &[] } else { self.lookups.ids(&asked.listener) };
            if let Some(roster) = roster {
                roster.matches(ids, self.today, candidate, |found| sink(Matched::Campaign(found)));
            }
        });
        Ok(())
    }

    /// Gives `sink` each feed that serves a listener some segments, and counts the listener as a hit or a miss.
    #[inline(always)]
    pub(super) fn read(&mut self, asked: &Asked<'a>, mut sink: impl FnMut(usize, &'a ServedFeed, &mut Vec<SegmentNo>)) {
        if asked.restriction.is_some() {
            return;
        }
        let mut is_hit = false;
        self.lookups.read(
            &asked.listener,
            (self.today, self.now),
            #[inline(always)]
            |place, feed, numbers| {
                feed.served.keep_served(numbers);
                if !numbers.is_empty() {
                    is_hit = true;
                    sink(place, feed, numbers);
                }
            },
        );
        if self.is_overtaken() {
            return;
        }
        let hits = &*asked.account().holdings.hits;
        if self.tally.as_ref().is_some_and(|(counted, _)| !std::ptr::eq(*counted, hits)) {
            self.add_tally();
        }
        let (_, tally) = self.tally.get_or_insert_with(|| (hits, HitTally::default()));
        self.lookups.ids(&asked.listener).iter().for_each(|id| tally.count(&id.id_type, is_hit));
    }

    #[inline(always)]
    pub(super) fn restriction(&self, asked: &Asked) -> Option<Restriction> {
        asked.restriction.or_else(|| self.lookups.is_erased(&asked.listener).then_some(Restriction::Erased))
    }

    /// The token is checked first, so that a caller cannot learn which other accounts exist.
    fn open(&self, token: Option<TokenHash>, name: &str, need: Need) -> Result<Account<'a>, Unanswered> {
        admit(self.serving, token, need)?;
        if !self.serving.accounts.has(name) {
            return Err(Unanswered::OtherReplicas);
        }
        if !self.serving.ready {
            return Err(Unanswered::Loading);
        }
        if !self.is_confirmed {
            return Err(Unanswered::Unconfirmed);
        }
        self.serving.directory.account(name).ok_or(Unanswered::NoAccount)
    }

    /// Drops the hits and misses that have not been counted yet, so that an explanation does not show in the metrics.
    pub(super) fn forget_hits(&mut self) {
        self.tally = None;
    }

    fn add_tally(&mut self) {
        if let Some((hits, tally)) = self.tally.take() {
            hits.add(&tally);
        }
    }
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        self.add_tally();
    }
}

impl<'a> Asked<'a> {
    #[inline(always)]
    pub fn account(&self) -> Account<'a> {
        self.listener.account
    }
}

impl Numbering {
    /// `name` is empty if the caller holds no dictionary.
    #[inline]
    pub fn new(name: &[u8], account: Account) -> Numbering {
        if name.is_empty() {
            return Numbering::default();
        }
        let dictionary = Dictionary::named(name, &account);
        Numbering { is_outdated: !dictionary.as_ref().is_some_and(|dictionary| dictionary.is_latest), dictionary }
    }
}
