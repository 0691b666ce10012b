//! Narrows and shortens the status's lists.

/// The most that any list holds. Deliveries have this many for each state, so that no state crowds out another.
pub const MAX_LISTED: usize = 1_000;

/// Words that must all be found in a row, in any case.
pub(super) struct Search(Vec<String>);

impl Search {
    const MAX_WORDS: usize = 8;

    pub fn new(text: &str) -> Search {
        Search(text.split_whitespace().take(Search::MAX_WORDS).map(str::to_lowercase).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn finds(&self, fields: &[&str]) -> bool {
        self.is_empty() || {
            let row = fields.join("\n").to_lowercase();
            self.0.iter().all(|word| row.contains(word))
        }
    }
}

/// Shortens a list, and returns how many rows it lost.
pub(super) fn cap<T>(list: &mut Vec<T>, most: usize) -> usize {
    list.drain(most.min(list.len())..).count()
}
