//! The flat form of an expression, and how it is walked and evaluated.

use super::terms::TermNo;

/// An expression or a part of one: a node, then the nodes of each of its branches.
#[derive(Clone, Copy, Debug)]
pub struct Tree<'a>(pub(super) &'a [Node]);

/// An operator holds the number of nodes in its tree, so that a branch is skipped in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    Term(TermNo),
    Not(u32),
    And(u32),
    Or(u32),
}

impl<'a> Tree<'a> {
    #[inline]
    pub fn root(self) -> Node {
        self.0[0]
    }

    /// What a NOT applies to.
    #[inline]
    pub fn operand(self) -> Tree<'a> {
        Tree(&self.0[1..])
    }

    #[inline]
    pub fn branches(self) -> impl Iterator<Item = Tree<'a>> {
        let mut rest = &self.0[1..];
        std::iter::from_fn(move || {
            let len = match *rest.first()? {
                Node::Term(_) => 1,
                Node::Not(len) | Node::And(len) | Node::Or(len) => len as usize,
            };
            rest.split_off(..len).map(Tree)
        })
    }

    /// Every term in the order written, repeats included.
    #[inline]
    pub fn terms(self) -> impl Iterator<Item = TermNo> + 'a {
        self.0.iter().filter_map(|node| if let Node::Term(term) = node { Some(*term) } else { None })
    }

    /// Calls `visit` for each term that is under a NOT.
    pub fn for_each_negated(self, visit: &mut impl FnMut(TermNo)) {
        match self.root() {
            Node::Not(_) => self.terms().for_each(visit),
            _ => self.branches().for_each(|branch| branch.for_each_negated(visit)),
        }
    }

    /// The terms that are under a NOT.
    pub fn negated(self) -> Vec<TermNo> {
        let mut terms = vec![];
        self.for_each_negated(&mut |term| terms.push(term));
        terms
    }

    /// Evaluates for 64 listeners at once. Bit `n` of `members[term]` says whether listener `n` is in that segment,
    /// and bit `n` of the result whether the expression holds for them.
    pub fn evaluate(self, members: &[u64]) -> u64 {
        let value = |branch: Tree| match branch.root() {
            Node::Term(term) => members[term.index()],
            _ => branch.evaluate(members),
        };
        match self.root() {
            Node::Term(_) => value(self),
            Node::Not(_) => !value(self.operand()),
            Node::And(_) => self.branches().fold(u64::MAX, |all, branch| all & value(branch)),
            Node::Or(_) => self.branches().fold(0, |any, branch| any | value(branch)),
        }
    }
}
