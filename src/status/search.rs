//! Narrows and shortens the status's lists.

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// The most that any list holds. Deliveries have this many for each state, so that no state crowds out another.
pub const MAX_LISTED: usize = 1_000;

/// Words that must all be found in a row, in any case and with or without accents.
pub(super) struct Search(Vec<String>);

impl Search {
    const MAX_WORDS: usize = 8;

    pub fn new(text: &str) -> Search {
        Search(text.split_whitespace().take(Search::MAX_WORDS).map(simplified).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn finds(&self, fields: &[&str]) -> bool {
        self.is_empty() || {
            let row = simplified(&fields.join("\n"));
            self.0.iter().all(|word| row.contains(word))
        }
    }

    /// The search for one feed's segments, without the words that name the feed. Such a word must be whole parts of the
    /// name, between slashes: otherwise `2345` would find every segment of `triton/Acme/12345`.
    pub fn within(&self, feed: &str) -> SegmentSearch<'_> {
        let (feed, mut rest) = (simplified(feed), SegmentSearch { id: None, words: vec![] });
        for word in &self.0 {
            match word.strip_prefix(&feed).and_then(|id| id.strip_prefix(':')) {
                Some(id) => rest.id = Some(id),
                None if format!("/{feed}/").contains(&format!("/{}/", word.trim_matches('/'))) => {}
                None => rest.words.push(word),
            }
        }
        rest
    }
}

pub(super) struct SegmentSearch<'a> {
    /// The one segment wanted, if a word was `FEED:SEGMENT_ID`.
    id: Option<&'a str>,
    words: Vec<&'a str>,
}

impl SegmentSearch<'_> {
    pub fn finds<'n>(&self, id: &str, name: impl FnOnce() -> &'n str) -> bool {
        self.id.is_none_or(|wanted| wanted == simplified(id))
            && (self.words.is_empty() || {
                let row = simplified(&[id, name()].join("\n"));
                self.words.iter().all(|word| row.contains(word))
            })
    }
}

/// The text in lower case and without accents, which is how words and rows are compared.
fn simplified(text: &str) -> String {
    match text.is_ascii() {
        true => text.to_ascii_lowercase(),
        false => text.nfd().filter(|letter| !is_combining_mark(*letter)).flat_map(char::to_lowercase).collect(),
    }
}

/// Shortens a list, and returns how many rows it lost.
pub(super) fn cap<T>(list: &mut Vec<T>, most: usize) -> usize {
    let lost = list.len().saturating_sub(most);
    list.truncate(most);
    lost
}
