//! The rules for expressions and fees, written the plain way on strings, for tests to compare against.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

#[derive(Debug)]
pub enum Naive {
    Term(String),
    Not(Box<Naive>),
    And(Vec<Naive>),
    Or(Vec<Naive>),
}

impl Naive {
    pub fn random(rng: &mut Rng, names: &[String], depth: u32) -> Naive {
        let branches = |rng: &mut Rng| (0..rng.usize(2..5)).map(|_| Naive::random(rng, names, depth - 1)).collect();
        match if depth == 0 { 0 } else { rng.u8(..8) } {
            0..3 => Naive::Term(names[rng.usize(..names.len())].clone()),
            3 => Naive::Not(Naive::random(rng, names, depth - 1).into()),
            4..6 => Naive::And(branches(rng)),
            _ => Naive::Or(branches(rng)),
        }
    }

    /// Writes the expression with keywords in any case, leaning on precedence where it can.
    pub fn text(&self, rng: &mut Rng) -> String {
        let quoted = rng.bool();
        let mut branch = |branch: &Naive| {
            let needless =
                matches!((self, branch), (_, Naive::Term(_) | Naive::Not(_)) | (Naive::Or(_), Naive::And(_)));
            if needless && rng.bool() { branch.text(rng) } else { format!("({})", branch.text(rng)) }
        };
        match self {
            Naive::Term(name) if quoted => format!("\"{name}\""),
            Naive::Term(name) => name.clone(),
            Naive::Not(operand) => format!("Not {}", branch(operand)),
            Naive::And(all) => all.iter().map(branch).collect::<Vec<_>>().join(" AND "),
            Naive::Or(any) => any.iter().map(branch).collect::<Vec<_>>().join(" or "),
        }
    }

    pub fn holds(&self, has: &impl Fn(&str) -> bool) -> bool {
        match self {
            Naive::Term(name) => has(name),
            Naive::Not(operand) => !operand.holds(has),
            Naive::And(all) => all.iter().all(|branch| branch.holds(has)),
            Naive::Or(any) => any.iter().any(|branch| branch.holds(has)),
        }
    }

    /// The segments that a true expression uses.
    pub fn used(&self, has: &impl Fn(&str) -> bool, price: &impl Fn(&str) -> u64) -> BTreeSet<&str> {
        match self {
            Naive::Term(_) | Naive::Not(_) => self.names(),
            Naive::And(all) => all.iter().flat_map(|branch| branch.used(has, price)).collect(),
            Naive::Or(any) => {
                let choices = any.iter().filter(|branch| branch.holds(has)).map(|branch| branch.used(has, price));
                choices.min_by_key(|used| Naive::fee(used, price)).unwrap()
            }
        }
    }

    pub fn fee(used: &BTreeSet<&str>, price: &impl Fn(&str) -> u64) -> u64 {
        let mut highest = BTreeMap::new();
        for name in used {
            let of_feed = highest.entry(name.split_once(':').unwrap().0).or_insert(0);
            *of_feed = price(name).max(*of_feed);
        }
        highest.values().sum()
    }

    pub fn negated(&self) -> BTreeSet<&str> {
        match self {
            Naive::Term(_) => BTreeSet::new(),
            Naive::Not(_) => self.names(),
            Naive::And(branches) | Naive::Or(branches) => branches.iter().flat_map(Naive::negated).collect(),
        }
    }

    fn names(&self) -> BTreeSet<&str> {
        match self {
            Naive::Term(name) => BTreeSet::from([name.as_str()]),
            Naive::Not(operand) => operand.names(),
            Naive::And(branches) | Naive::Or(branches) => branches.iter().flat_map(Naive::names).collect(),
        }
    }
}
