//! Feed names with `*` in them.

use std::collections::HashMap;

use serde::Deserialize;

use crate::model::Partner;

/// A feed's name in which `*` stands for any text inside one folder name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(String);

/// Many patterns, each with a value. Finding those that match a feed does not try them all.
///
/// Each folder name of a pattern gives a clue: its text up to the first `*`, with which a matching name must start.
/// A pattern is filed under the clue that the fewest others share.
#[derive(Clone, Debug)]
pub(super) struct Patterns<T>(HashMap<Clue, Vec<(Pattern, T)>>);

/// A folder's depth, and the start of its name.
type Clue = (usize, String);

impl<T> Patterns<T> {
    pub fn new(all: Vec<(Pattern, T)>) -> Patterns<T> {
        let (mut shared_by, mut filed) = (HashMap::<Clue, usize>::new(), HashMap::<_, Vec<_>>::new());
        for clue in all.iter().flat_map(|(pattern, _)| pattern.clues()) {
            *shared_by.entry(clue).or_default() += 1;
        }
        for (pattern, value) in all {
            let rarest = pattern.clues().min_by_key(|clue| (clue.1.is_empty(), shared_by[clue])).unwrap_or_default();
            filed.entry(rarest).or_default().push((pattern, value));
        }
        Patterns(filed)
    }

    /// The patterns that match a feed, with their values, in no order.
    pub fn matching(&self, feed: &str) -> Vec<&(Pattern, T)> {
        let mut found = vec![];
        for (depth, name) in feed.split('/').enumerate().filter(|_| !self.0.is_empty()) {
            let mut clue = (depth, name.to_owned());
            loop {
                found.extend(self.0.get(&clue).into_iter().flatten().filter(|(pattern, _)| pattern.matches(feed)));
                if clue.1.pop().is_none() {
                    break;
                }
            }
        }
        found
    }
}

impl Pattern {
    pub fn matches(&self, feed: &str) -> bool {
        let (parts, names) = (self.0.split('/'), feed.split('/'));
        parts.clone().count() == names.clone().count() && parts.zip(names).all(|(part, name)| fits(part, name))
    }

    /// Whether it can match an events feed.
    pub(super) fn may_be_events(&self) -> bool {
        self.0.split_once('/').is_some_and(|(first, rest)| fits(first, "events") && !rest.contains('/'))
    }

    fn clues(&self) -> impl Iterator<Item = Clue> {
        self.0.split('/').map(|part| part.split('*').next().unwrap_or_default().to_owned()).enumerate()
    }

    /// Of overlapping patterns the longest wins; of equally long ones, that with fewer stars.
    pub(super) fn precedence(&self) -> (usize, usize) {
        (self.0.len(), self.0.bytes().filter(|&byte| byte != b'*').count())
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    /// A pattern that no feed could match is a slip that would otherwise go unnoticed.
    fn try_from(text: String) -> Result<Pattern, String> {
        let parts: Vec<_> = text.split('/').collect();
        let could_match = |feed: &str| {
            let folders = if Partner::of(feed) == Some(Partner::Triton) { 3 } else { 2 };
            parts.len() == folders && fits(parts[0], feed.trim_end_matches('/'))
        };
        if ["triton/", "liveramp/", "groundtruth/", "own/", "events/"].into_iter().any(could_match)
            && !parts.contains(&"")
        {
            return Ok(Pattern(text));
        }
        Err(format!(
            "{text:?} can match no feed: feeds are named triton/PROVIDER/PUBLISHER, liveramp/ADVERTISER, \
             groundtruth/PARTNER, own/NAME or events/NAME, and * stays inside one folder name"
        ))
    }
}

/// Whether one folder name of a pattern matches one of a feed.
fn fits(part: &str, name: &str) -> bool {
    let Some((first, rest)) = part.split_once('*') else { return part == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, piece| Some(left.split_once(piece)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stays_inside_one_folder_name() {
        let matches = |pattern: &str, feed| Pattern::try_from(pattern.to_owned()).unwrap().matches(feed);
        assert!(matches("triton/*/12345", "triton/Acme/12345") && matches("liveramp/s*o*s", "liveramp/shoes"));
        assert!(!matches("triton/*/12345", "triton/Acme/123456") && !matches("*/*", "triton/Acme/1"));
        assert!(!matches("liveramp/ab*ba", "liveramp/aba"));
        assert!(Pattern::try_from("triton/*".to_owned()).is_err());
    }

    #[test]
    fn the_index_finds_what_trying_every_pattern_finds() {
        let parts = ["*", "a", "ab", "a*", "*b", "a*b", "é*"];
        let texts = parts.iter().flat_map(|one| parts.map(|other| format!("*/{one}/{other}")));
        let all: Vec<_> = texts.map(|text| Pattern::try_from(text).unwrap()).zip(0..).collect();
        let index = Patterns::new(all.clone());
        for feed in ["triton/a/ab", "triton/abb/b", "triton/éa/x", "liveramp/a"] {
            let mut found = index.matching(feed);
            found.sort_by_key(|(_, number)| *number);
            assert_eq!(found, Vec::from_iter(all.iter().filter(|(pattern, _)| pattern.matches(feed))), "{feed}");
        }
    }
}
