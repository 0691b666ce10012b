//! Boolean expressions over segments, in a flat form that campaigns and reach both evaluate.

#[cfg(test)]
pub(super) mod naive;
mod parse;
mod terms;
mod tree;

pub use parse::{MAX_DEPTH, MAX_TERMS, SyntaxError};
pub use terms::{TermMap, TermNo, Terms};
pub use tree::{Node, Tree};

/// A parsed expression. Its terms are numbers in the [`Terms`] that it was parsed with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expression(Box<[Node]>);

impl Expression {
    /// Parses `text`, adding the segments that it names to `terms`.
    pub fn parse(text: &str, terms: &mut Terms) -> Result<Expression, SyntaxError> {
        parse::nodes(text, terms).map(|nodes| Expression(nodes.into()))
    }

    #[inline]
    pub fn tree(&self) -> Tree<'_> {
        Tree(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::naive::Naive;
    use super::*;

    #[test]
    fn random_expressions_evaluate_as_the_naive_evaluator_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let names: Vec<String> = (0..8).map(|n| format!("feed/{}:{n}", n % 3)).collect();
        for _ in 0..2_000 {
            let naive = Naive::random(&mut rng, &names, 4);
            let (text, mut terms) = (naive.text(&mut rng), Terms::default());
            let expression = Expression::parse(&text, &mut terms).unwrap();
            let members: Vec<u64> = terms.all().map(|_| rng.u64(..)).collect();
            let found = expression.tree().evaluate(&members);
            for listener in 0..64 {
                let has = |name: &str| {
                    terms.all().any(|term| terms.name(term) == name && members[term.index()] >> listener & 1 == 1)
                };
                assert_eq!(found >> listener & 1 == 1, naive.holds(&has), "{text}");
            }
        }
    }
}
