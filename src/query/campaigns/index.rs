//! The inverted index, from a listener's segments to the campaigns worth evaluating.
//!
//! A campaign has up to four *gates*: sets of terms, of each of which a listener needs one for the campaign to match.
//! `(a OR b) AND c AND NOT d` has the gates `{c}` and `{a, b}`. Each term has a roaring bitmap of the gates that it
//! opens, and a campaign is a candidate once all of its gates are open.
//!
//! A campaign has no gate exactly when it matches a listener with no segments, as `NOT a` does. That answer *stands*
//! for everybody who has none of its terms, so it is a candidate only for those who have one.

use roaring::RoaringBitmap;

use crate::query::expression::{Expression, Node, TermNo, Terms, Tree};

#[derive(Debug)]
pub struct Index {
    /// For each term, `campaign * GATES + gate` of every gate that it opens.
    postings: Vec<RoaringBitmap>,
    /// The gates that campaigns with fewer than four leave unused, which count as open.
    unused: Vec<[u64; BLOCK_WORDS]>,
    standing: Vec<u32>,
}

/// The gates that one listener has opened. All are closed again between listeners.
#[derive(Debug, Default)]
pub struct OpenGates {
    blocks: Vec<[u64; BLOCK_WORDS]>,
    touched: Vec<bool>,
}

const GATES: usize = 4;
/// The bit of each campaign's first gate, in a word that has the gates of 16 campaigns.
const FIRST_GATES: u64 = 0x1111_1111_1111_1111;
/// Gates are kept in blocks, so that those of campaigns that the listener has no term of are never read.
const BLOCK_WORDS: usize = 8;
const BLOCK_GATES: usize = BLOCK_WORDS * 64;

impl Index {
    pub fn new(targets: &[Expression], terms: &Terms) -> Index {
        let mut postings = vec![RoaringBitmap::new(); terms.all().len()];
        let mut unused = vec![[0; BLOCK_WORDS]; (targets.len() * GATES).div_ceil(BLOCK_GATES)];
        let mut standing = Vec::new();
        for (campaign, target) in targets.iter().enumerate() {
            let mut gates = gates(target.tree(), true);
            if gates.is_empty() {
                standing.push(campaign as u32);
                gates.push(target.tree().terms().collect());
            }
            let first = campaign * GATES;
            for (gate, terms) in (first..).zip(&gates) {
                for term in terms {
                    postings[term.index()].insert(gate as u32);
                }
            }
            (first + gates.len()..first + GATES).for_each(|gate| set_bit(unused.as_flattened_mut(), gate));
        }
        Index { postings, unused, standing }
    }

    /// The campaigns that match a listener with no segments, in order.
    pub fn standing(&self) -> &[u32] {
        &self.standing
    }

    /// Appends, in order, the campaigns whose answer may differ from that for a listener with no segments.
    pub fn candidates(&self, terms: &[TermNo], open: &mut OpenGates, found: &mut Vec<u32>) {
        if open.blocks.len() < self.unused.len() {
            open.blocks.resize(self.unused.len(), [0; BLOCK_WORDS]);
            open.touched.resize(self.unused.len(), false);
        }
        let (words, touched) = (open.blocks.as_flattened_mut(), &mut open.touched[..self.unused.len()]);
        for term in terms {
            self.postings[term.index()].iter().for_each(|gate| {
                set_bit(words, gate as usize);
                touched[gate as usize / BLOCK_GATES] = true;
            });
        }
        for (block, touched) in touched.iter_mut().enumerate().filter(|(_, touched)| **touched) {
            *touched = false;
            let words = std::mem::take(&mut open.blocks[block]).into_iter().zip(self.unused[block]);
            for (first_gate, (opened, unused)) in (block * BLOCK_GATES..).step_by(64).zip(words) {
                let gates = opened | unused;
                let pairs = gates & gates >> 1;
                let mut passed = pairs & pairs >> 2 & FIRST_GATES;
                while passed != 0 {
                    found.push(((first_gate + passed.trailing_zeros() as usize) / GATES) as u32);
                    passed &= passed - 1;
                }
            }
        }
    }
}

/// Gates that a listener must pass for `tree` to have the value `wanted`, the narrowest first.
fn gates(tree: Tree, wanted: bool) -> Vec<Vec<TermNo>> {
    let of_branches = tree.branches().map(|branch| gates(branch, wanted));
    match (tree.root(), wanted) {
        (Node::Term(term), true) => vec![vec![term]],
        (Node::Term(_), false) => Vec::new(),
        (Node::Not(_), _) => gates(tree.operand(), !wanted),
        (Node::And(_), true) | (Node::Or(_), false) => {
            let mut all: Vec<_> = of_branches.flatten().collect();
            all.sort_by_key(Vec::len);
            all.truncate(GATES);
            all
        }
        // One branch is enough, so a gate of the whole joins one gate from each.
        (Node::Or(_), true) | (Node::And(_), false) => {
            let branches: Vec<_> = of_branches.collect();
            if branches.iter().any(Vec::is_empty) {
                return Vec::new();
            }
            let joined = |nth: usize| branches.iter().flat_map(|gates| &gates[nth % gates.len()]).copied().collect();
            (0..branches.iter().map(Vec::len).max().unwrap_or(0)).map(joined).collect()
        }
    }
}

#[inline]
fn set_bit(words: &mut [u64], bit: usize) {
    words[bit / 64] |= 1 << (bit % 64);
}
