//! Evaluates one campaign for one listener, and works out which segments it used and what they cost.

use crate::query::expression::{Node, TermNo, Tree};

#[derive(Clone, Copy, Debug)]
pub struct Price {
    pub cpm_micros: u64,
    /// The feed's place among those that the campaigns name.
    pub feed: usize,
}

/// Working space for pricing a campaign, kept from one campaign to the next so that none allocates.
#[derive(Debug, Default)]
pub struct Bill {
    used: Vec<TermNo>,
    /// By feed, the highest price met. All zero between sums.
    highest: Vec<u64>,
    /// By term, whether it is in `used`. All false between campaigns.
    listed: Vec<bool>,
}

impl Bill {
    pub fn make_room(&mut self, terms: usize, feeds: usize) {
        self.listed.resize(terms.max(self.listed.len()), false);
        self.highest.resize(feeds.max(self.highest.len()), 0);
    }

    /// The fee and the segments used, each once, if `target` holds. `members` is all ones for the listener's terms.
    #[inline]
    pub fn charge(&mut self, target: Tree, members: &[u64], prices: &[Price]) -> Option<(u64, &[TermNo])> {
        self.used.clear();
        if !self.add(target, members, prices) {
            return None;
        }
        if self.used.len() > 1 {
            // Keeps the first of each term, and then clears the marks.
            self.used.retain(|term| !std::mem::replace(&mut self.listed[term.index()], true));
            self.used.iter().for_each(|term| self.listed[term.index()] = false);
        }
        Some((self.fee_from(0, prices), &self.used))
    }

    /// Whether `tree` holds. If so, what it uses has been added to `used`; if not, the caller drops what was added.
    #[inline(always)]
    fn add(&mut self, tree: Tree, members: &[u64], prices: &[Price]) -> bool {
        match tree.root() {
            Node::Term(term) => {
                self.used.push(term);
                members[term.index()] != 0
            }
            Node::Not(_) => {
                tree.terms().for_each(|term| self.used.push(term));
                tree.operand().evaluate(members) == 0
            }
            Node::And(_) => self.add_all(tree, members, prices),
            Node::Or(_) => self.add_cheapest(tree, members, prices),
        }
    }

    fn add_all(&mut self, tree: Tree, members: &[u64], prices: &[Price]) -> bool {
        tree.branches().all(|branch| self.add(branch, members, prices))
    }

    /// Like [`Bill::add`], for an OR: only its cheapest true branch stays in `used`, and the first on a tie.
    fn add_cheapest(&mut self, tree: Tree, members: &[u64], prices: &[Price]) -> bool {
        let start = self.used.len();
        let mut cheapest = None;
        for branch in tree.branches() {
            let end = self.used.len();
            let fee = self.add(branch, members, prices).then(|| self.fee_from(end, prices));
            if fee.is_some_and(|fee| cheapest.is_none_or(|cheapest| fee < cheapest)) {
                if cheapest.is_some() {
                    self.used.drain(start..end);
                }
                cheapest = fee;
            } else {
                self.used.truncate(end);
            }
        }
        cheapest.is_some()
    }

    /// The highest price in each feed, summed over feeds, of `used[start..]`.
    #[inline]
    fn fee_from(&mut self, start: usize, prices: &[Price]) -> u64 {
        let used = &self.used[start..];
        if let [only] = used {
            return prices[only.index()].cpm_micros;
        }
        let prices = used.iter().map(|term| prices[term.index()]);
        prices.clone().for_each(|price| self.highest[price.feed] = self.highest[price.feed].max(price.cpm_micros));
        // Taking a feed's highest price leaves 0, so each feed is added once.
        prices.map(|price| std::mem::take(&mut self.highest[price.feed])).sum()
    }
}
