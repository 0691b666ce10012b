//! Why one campaign does or does not match a listener. Whether it does is left to Match itself, so the two cannot differ.

use std::collections::BTreeSet;

use super::explained::Explained;
use super::round::{Asked, Matched, Round};
use super::unanswered::Unanswered;
use crate::query::campaigns::Listed;
use crate::query::expression::{Node, TermNo, Tree};

/// A reason names at most this many terms.
const TERMS_NAMED: usize = 5;

pub struct Verdict {
    pub campaign_id: String,
    pub target: String,
    pub matches: bool,
    pub cpm_micros: u64,
    pub reason: String,
    /// The target's terms, each once, in the order written.
    pub terms: Vec<TermValue>,
}

pub struct TermValue {
    /// As `FEED:SEGMENT_ID`.
    pub segment: String,
    pub is_member: bool,
    /// Why it is false, if there is more to say than that the listener lacks it.
    pub note: String,
}

impl<'a> Round<'a> {
    /// `stored` is all that the account's feeds have for the listener.
    pub(super) fn judge(&mut self, asked: &Asked<'a>, id: &str, stored: &[Explained]) -> Result<Verdict, Unanswered> {
        let (mut held, mut fee) = (BTreeSet::new(), None);
        self.matches(asked, |matched| match matched {
            Matched::Segments(feed, numbers) => {
                held.extend(numbers.iter().map(|number| format!("{}:{}", feed.name(), feed.catalog.ids.id(*number))));
            }
            Matched::Campaign(found) if found.campaign_id() == id => fee = Some(found.cpm_micros()),
            Matched::Campaign(_) => {}
        })?;
        let roster = self.serving.campaigns.roster(&asked.account().name).ok().flatten();
        let listed = roster.and_then(|roster| roster.get(id)).ok_or(Unanswered::NoCampaign)?;
        let (tree, terms) = listed.target();
        let is_member = |term| held.contains(terms.name(term));

        let mut seen = BTreeSet::new();
        let mut values = vec![];
        for term in tree.terms() {
            if !seen.insert(term) {
                continue;
            }
            let wanted = (&*terms.feeds()[terms.feed(term)], terms.segment_id(term));
            let place = stored.binary_search_by(|one| (&*one.feed, &*one.segment_id).cmp(&wanted));
            let note = match (place.map(|at| stored[at].hidden), listed.why_unavailable(term, self.today)) {
                _ if is_member(term) => String::new(),
                (Ok(Some(hidden)), _) => format!("the listener has it, but it is {hidden}"),
                (Ok(None), _) => "the listener has it, but is restricted".into(),
                (_, why) => why.unwrap_or_default(),
            };
            values.push(TermValue { segment: terms.name(term).into(), is_member: is_member(term), note });
        }
        Ok(Verdict {
            campaign_id: id.into(),
            target: listed.campaign().target.clone(),
            matches: fee.is_some(),
            cpm_micros: fee.unwrap_or(0),
            terms: values,
            reason: self.reason(asked, listed, fee.is_some(), &is_member),
        })
    }

    fn reason(&self, asked: &Asked, listed: Listed, matches: bool, is_member: &dyn Fn(TermNo) -> bool) -> String {
        let anonymity = match self.restriction(asked) {
            Some(cause) => Some(format!("the listener is restricted ({})", cause.name())),
            None => self.lookups.ids(&asked.listener).is_empty().then(|| "the listener has no usable id".into()),
        };
        let (tree, terms) = listed.target();
        let mut deciding = vec![];
        let holds = decide(tree, is_member, &mut deciding);
        let fact = |term: &TermNo| format!("is {}in {}", if is_member(*term) { "" } else { "not " }, terms.name(*term));
        let mut facts = Vec::from_iter(deciding.iter().take(TERMS_NAMED).map(fact));
        if deciding.len() > TERMS_NAMED {
            facts.push("so on".into());
        }
        match anonymity {
            Some(why) if !listed.campaign().match_anonymous => format!("{why}, and the campaign lacks match_anonymous"),
            _ if holds && !matches => format!("it is paused: {}", listed.why_paused(self.today).unwrap_or_default()),
            Some(why) if matches => format!("{why}, but the campaign has match_anonymous and needs no segment"),
            Some(why) => format!("{why}, and the campaign needs a segment"),
            None => {
                let pause =
                    listed.why_paused(self.today).filter(|_| !matches).map(|why| format!("; it is also paused: {why}"));
                format!("the listener {}{}", facts.join(", and "), pause.unwrap_or_default())
            }
        }
    }
}

/// Returns whether an expression holds, and appends the terms that settle that.
fn decide(tree: Tree, is_member: &dyn Fn(TermNo) -> bool, deciding: &mut Vec<TermNo>) -> bool {
    // One branch with this value settles the whole.
    let settling = match tree.root() {
        Node::Term(term) => {
            deciding.push(term);
            return is_member(term);
        }
        Node::Not(_) => return !decide(tree.operand(), is_member, deciding),
        Node::And(_) => false,
        Node::Or(_) => true,
    };
    let start = deciding.len();
    for branch in tree.branches() {
        let own_start = deciding.len();
        if decide(branch, is_member, deciding) == settling {
            deciding.drain(start..own_start);
            return settling;
        }
    }
    !settling
}
