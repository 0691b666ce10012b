//! Reads the text of an expression.
//!
//! ```text
//! any     = all { OR all }
//! all     = operand { AND operand }
//! operand = NOT operand | "(" any ")" | term
//! term    = part ":" part | quoted
//! part    = bare | quoted
//! ```

use std::borrow::Cow;

use winnow::Parser;
use winnow::combinator::{alt, delimited, preceded, repeat};
use winnow::error::EmptyError;
use winnow::token::{none_of, one_of, take_while};

use super::terms::Terms;
use super::tree::Node;
use crate::model::{MAX_SEGMENT_ID_BYTES, is_text};

/// How deep brackets and NOTs may nest. It bounds every recursion over an expression.
pub const MAX_DEPTH: usize = 64;
pub const MAX_TERMS: usize = 10_000;

/// What is wrong with an expression, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("at character {character}, {place}: {problem}")]
pub struct SyntaxError {
    /// Counted from 1.
    pub character: usize,
    place: String,
    problem: Problem,
}

pub(super) fn nodes(text: &str, terms: &mut Terms) -> Result<Vec<Node>, SyntaxError> {
    let mut parser = ExpressionParser { rest: text, terms, nodes: Vec::new(), term_count: 0 };
    match parser.whole() {
        Ok(()) => Ok(parser.nodes),
        Err(problem) => Err(SyntaxError::new(text, parser.rest, problem)),
    }
}

const EXCERPT_CHARS: usize = 32;
const MAX_FEED_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum Problem {
    #[error("expected FEED:SEGMENT_ID, NOT or a bracket; a name with spaces or signs goes in double quotes")]
    NoOperand,
    #[error("expected AND or OR; a name with spaces or signs goes in double quotes")]
    NoOperator,
    #[error("this bracket is never closed")]
    OpenBracket,
    #[error("this bracket closes nothing")]
    StrayBracket,
    #[error("this quote is never closed")]
    OpenQuote,
    #[error("a feed's name is text of 1 to {MAX_FEED_BYTES} bytes with no colon")]
    BadFeed,
    #[error("a segment id is text of 1 to {MAX_SEGMENT_ID_BYTES} bytes; one with signs goes in double quotes")]
    BadSegment,
    #[error("brackets and NOTs are nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("the expression has more than {MAX_TERMS} terms")]
    TooLong,
}

impl SyntaxError {
    fn new(text: &str, rest: &str, problem: Problem) -> SyntaxError {
        let character = text[..text.len() - rest.len()].chars().count() + 1;
        let excerpt: String = rest.chars().take(EXCERPT_CHARS).collect();
        let place = if rest.is_empty() { "the end".to_owned() } else { format!("before {excerpt:?}") };
        SyntaxError { character, place, problem }
    }
}

/// After a failure, `rest` starts at the place to point to.
struct ExpressionParser<'a> {
    rest: &'a str,
    terms: &'a mut Terms,
    nodes: Vec<Node>,
    term_count: usize,
}

impl<'a> ExpressionParser<'a> {
    fn whole(&mut self) -> Result<(), Problem> {
        self.any(0)?;
        match self.rest.chars().next() {
            None => Ok(()),
            Some(')') => Err(Problem::StrayBracket),
            Some(_) => Err(Problem::NoOperator),
        }
    }

    fn any(&mut self, depth: usize) -> Result<(), Problem> {
        self.joined("OR", Node::Or, |parser| parser.joined("AND", Node::And, |parser| parser.operand(depth)))
    }

    /// Reads branches with `word` between them. If there are several, they are put under one `operator`.
    fn joined(
        &mut self,
        word: &str,
        operator: fn(u32) -> Node,
        branch: impl Fn(&mut Self) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let start = self.nodes.len();
        branch(self)?;
        let first_end = self.nodes.len();
        while self.keyword(word) {
            branch(self)?;
        }
        if self.nodes.len() > first_end {
            self.put_over(start, operator);
        }
        Ok(())
    }

    fn operand(&mut self, depth: usize) -> Result<(), Problem> {
        self.rest = self.rest.trim_start();
        let (here, start) = (self.rest, self.nodes.len());
        let negated = self.keyword("NOT");
        if !negated && self.take('(').is_none() {
            let result = self.term();
            if result.is_err() {
                self.rest = here;
            }
            return result;
        }
        if depth == MAX_DEPTH {
            self.rest = here;
            return Err(Problem::TooDeep);
        }
        if negated {
            self.operand(depth + 1)?;
            self.put_over(start, Node::Not);
            return Ok(());
        }
        self.any(depth + 1)?;
        if self.rest.is_empty() {
            self.rest = here;
            return Err(Problem::OpenBracket);
        }
        self.take(')').map(drop).ok_or(Problem::NoOperator)
    }

    fn term(&mut self) -> Result<(), Problem> {
        let first = self.part(|c| c != ':' && is_bare(c))?;
        let second = self.take(':').map(|_| self.part(is_bare)).transpose()?;
        let (feed, segment_id) = match &second {
            Some(second) => (&*first, &**second),
            None => first.split_once(':').ok_or(Problem::NoOperand)?,
        };
        let fits = |name: &str, max_bytes| (1..=max_bytes).contains(&name.len()) && is_text(name.as_bytes());
        if !fits(feed, MAX_FEED_BYTES) || feed.contains(':') {
            return Err(Problem::BadFeed);
        }
        if !fits(segment_id, MAX_SEGMENT_ID_BYTES) {
            return Err(Problem::BadSegment);
        }
        self.term_count += 1;
        if self.term_count > MAX_TERMS {
            return Err(Problem::TooLong);
        }
        self.nodes.push(Node::Term(self.terms.intern(feed, segment_id)));
        Ok(())
    }

    fn part(&mut self, bare: fn(char) -> bool) -> Result<Cow<'a, str>, Problem> {
        if !self.rest.starts_with('"') {
            return Ok(self.take(take_while(0.., bare)).unwrap_or_default().into());
        }
        let character = alt((preceded('\\', one_of(['"', '\\'])), none_of('"')));
        self.take(delimited('"', repeat(0.., character), '"')).map(Cow::Owned).ok_or(Problem::OpenQuote)
    }

    /// Skips spaces, then takes `word` in any case, unless it only begins a longer name.
    fn keyword(&mut self, word: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.take(take_while(1..=word.len() + 1, is_bare).verify(|found: &str| found.eq_ignore_ascii_case(word)))
            .is_some()
    }

    /// Moves on only if `parser` succeeds.
    fn take<T>(&mut self, mut parser: impl Parser<&'a str, T, EmptyError>) -> Option<T> {
        let (rest, value) = parser.parse_peek(self.rest).ok()?;
        self.rest = rest;
        Some(value)
    }

    /// Inserts an operator whose branches are all the nodes from `start` on.
    fn put_over(&mut self, start: usize, operator: fn(u32) -> Node) {
        self.nodes.insert(start, operator((self.nodes.len() - start + 1) as u32));
    }
}

/// Whether a character may be in a name without quotes.
///
/// Signs that other languages use as operators are left out, so that `a:1&&a:2` is an error and not an unknown segment.
fn is_bare(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-' | '.' | '/' | ':' | '@' | '+' | '=' | '#' | '%' | '~' | '$')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<Node>, SyntaxError> {
        nodes(text, &mut Terms::default())
    }

    fn failure(text: &str) -> (usize, Problem) {
        parse(text).map_err(|error| (error.character, error.problem)).unwrap_err()
    }

    #[test]
    fn not_binds_tightest_and_then_and() {
        let bracketed = parse("f:1 OR ((NOT f:2) AND f:3)").unwrap();
        assert_eq!(parse("f:1 or not f:2 And f:3").unwrap(), bracketed);
        assert_eq!(parse("\n(f:1)OR\tNOT(f:2)AND\u{a0}f:3 ").unwrap(), bracketed);
        assert_ne!(parse("(f:1 OR NOT f:2) AND f:3").unwrap(), bracketed);
    }

    #[test]
    fn names_are_bare_or_quoted() {
        let cases = [
            ("triton/Acme/12345:111", "triton/Acme/12345", "111"),
            ("not/é:and:or", "not/é", "and:or"),
            ("not:1", "not", "1"),
            (r#"f:"a(b)&\"c\"\\\d""#, "f", r#"a(b)&"c"\\d"#),
            (r#""triton/A & B/1":7"#, "triton/A & B/1", "7"),
            (r#""triton/A & B/1:7:8""#, "triton/A & B/1", "7:8"),
        ];
        for (text, feed, segment_id) in cases {
            let mut terms = Terms::default();
            let [Node::Term(term)] = nodes(text, &mut terms).unwrap()[..] else { panic!("{text} is not one term") };
            assert_eq!((&*terms.feeds()[terms.feed(term)], terms.segment_id(term)), (feed, segment_id));
        }
    }

    #[test]
    fn an_error_points_at_the_place() {
        let cases = [
            ("", 1, Problem::NoOperand),
            ("f:1 AND", 8, Problem::NoOperand),
            ("é:1 AND OR f:2", 9, Problem::NoOperand),
            ("f:1 AND 111", 9, Problem::NoOperand),
            ("()", 2, Problem::NoOperand),
            ("f:1 f:2", 5, Problem::NoOperator),
            ("f:1 NOT f:2", 5, Problem::NoOperator),
            ("(f:1&&f:2)", 5, Problem::NoOperator),
            ("f:1 ANDf:2", 5, Problem::NoOperator),
            ("f:1 OR (f:2 ", 8, Problem::OpenBracket),
            ("f:1)", 4, Problem::StrayBracket),
            ("NOT f:\"1", 5, Problem::OpenQuote),
            (":1", 1, Problem::BadFeed),
            ("\"f:g\":1", 1, Problem::BadFeed),
            ("f: 1", 1, Problem::BadSegment),
            ("f:\"\x1b\"", 1, Problem::BadSegment),
        ];
        for (text, character, problem) in cases {
            assert_eq!(failure(text), (character, problem), "{text}");
        }
        let message = parse("f:1) \x1b[2J").unwrap_err().to_string();
        assert_eq!(message, r#"at character 4, before ") \u{1b}[2J": this bracket closes nothing"#);
    }

    #[test]
    fn limits_are_exact_and_hold_for_any_input() {
        let nested = |depth| format!("{}f:1{}", "(".repeat(depth), ")".repeat(depth));
        assert!(parse(&nested(64)).is_ok());
        assert_eq!(failure(&nested(65)), (65, Problem::TooDeep));
        assert_eq!(failure(&nested(1_000_000)), (65, Problem::TooDeep));
        assert_eq!(failure(&"NOT ".repeat(1_000_000)), (257, Problem::TooDeep));
        assert!(parse(&vec!["f:1"; 10_000].join(" OR ")).is_ok());
        assert_eq!(failure(&vec!["f:1"; 10_001].join(" OR ")), (70_001, Problem::TooLong));
    }

    #[test]
    fn any_text_parses_or_fails_at_a_place_inside_it() {
        let pieces = ["(", ")", "\"", "\\", ":", " ", "NOT ", " AND ", " OR ", "f:1", "é", "\0"];
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..9)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            match parse(&text) {
                Ok(nodes) => std::assert_matches!(nodes.last(), Some(Node::Term(_)), "{text}"),
                Err(error) => assert!(error.character <= text.chars().count() + 1, "{text}"),
            }
        }
    }
}
