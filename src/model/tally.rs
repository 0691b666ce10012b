//! What reading a delivery found: how many rows, and what was amiss with which of them.

use serde::{Deserialize, Serialize};

use super::email::masked;

/// How many places are kept for each cause.
pub const SAMPLES: usize = 20;
const SAMPLE_TEXT_BYTES: usize = 400;

/// Something that can be amiss. The texts never hold anything from the file, so they are safe to store and log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause {
    pub kind: Kind,
    pub cause: &'static str,
    /// What the partner should do about it.
    pub remedy: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The row could not be read.
    Bad,
    /// The row is for a placeholder id.
    Skipped,
    /// The ping was read, and a rule keeps it out.
    Dropped,
    /// Off spec, but nothing is lost.
    Warning,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Data rows, bad ones included, without titles, headers and empty lines.
    pub rows: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub cause: String,
    pub remedy: String,
    pub count: u64,
    pub places: Vec<Place>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// For a delivery of several files: which one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub part: String,
    pub line: u64,
    /// The start of the line, with email addresses masked. It may hold a raw id, so it is never serialised.
    #[serde(skip)]
    pub text: String,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["bad", "skipped", "dropped", "warning"][self as usize]
    }
}

impl Cause {
    pub const fn new(kind: Kind, cause: &'static str, remedy: &'static str) -> Cause {
        Cause { kind, cause, remedy }
    }
}

impl Tally {
    /// Counts one finding at a line.
    pub fn note(&mut self, cause: Cause, line: u64, text: &[u8]) {
        self.note_words(cause.kind, cause.cause, cause.remedy, line, text);
    }

    /// Like [`Tally::note`], for a cause and a remedy whose texts are known only at run time.
    pub fn note_words(&mut self, kind: Kind, cause: &str, remedy: &str, line: u64, text: &[u8]) {
        let finding = self.finding(kind, cause, remedy);
        finding.count += 1;
        if finding.places.len() < SAMPLES {
            // More is masked than is kept, since an address that the cut falls in may have its `@` after the cut.
            let mut text = masked(&String::from_utf8_lossy(&text[..text.len().min(2 * SAMPLE_TEXT_BYTES)]));
            text.truncate(text.floor_char_boundary(SAMPLE_TEXT_BYTES));
            finding.places.push(Place { part: String::new(), line, text });
        }
    }

    /// Counts one warning about the delivery as a whole.
    pub fn warn(&mut self, cause: &str, remedy: &str) {
        self.finding(Kind::Warning, cause, remedy).count += 1;
    }

    /// Adds the tally of a later piece of text, which came after `lines_before` lines of `part`.
    pub fn append(&mut self, later: Tally, part: &str, lines_before: u64) {
        self.rows += later.rows;
        for found in later.findings {
            let finding = self.finding(found.kind, &found.cause, &found.remedy);
            finding.count += found.count;
            let room = SAMPLES - finding.places.len();
            let moved = |place: Place| Place { part: part.to_owned(), line: place.line + lines_before, ..place };
            finding.places.extend(found.places.into_iter().take(room).map(moved));
        }
    }

    pub fn count(&self, kind: Kind) -> u64 {
        self.findings.iter().filter(|finding| finding.kind == kind).map(|finding| finding.count).sum()
    }

    pub fn commonest(&self, kind: Kind) -> Option<&Finding> {
        self.findings.iter().filter(|finding| finding.kind == kind).max_by_key(|finding| finding.count)
    }

    /// The finding of this kind and cause, which is added with a count of 0 if it is new.
    fn finding(&mut self, kind: Kind, cause: &str, remedy: &str) -> &mut Finding {
        let index = self.findings.iter().position(|known| known.kind == kind && known.cause == cause);
        let index = index.unwrap_or_else(|| {
            self.findings.push(Finding { kind, cause: cause.into(), remedy: remedy.into(), count: 0, places: vec![] });
            self.findings.len() - 1
        });
        &mut self.findings[index]
    }
}
