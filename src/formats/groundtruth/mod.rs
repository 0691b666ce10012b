//! GroundTruth's location pings, and the rules that turn them into visits to places. Coordinates stop here: what comes
//! out is a listener, a place's number and a time.

mod columns;
mod consent;
mod countries;
mod ping;
mod places;
mod records;
mod rules;
mod shapes;
mod split;
#[cfg(test)]
mod tests;

pub use columns::{Columns, Header, names_pings};
pub use ping::{Pings, REPEATED_HEADER, Sighting, breaks_spec, read_pings};
pub use records::last_record_start;
pub use rules::Rules;

use crate::formats::cells;

/// The number of rows that a `_SUCCESS` file gives, if it holds one number and nothing else.
pub fn success_count(text: &str) -> Option<u64> {
    let text = cells::bare(text);
    let text = text.strip_suffix(".0").unwrap_or(text);
    let Some(separator) = text.chars().find(|c| !c.is_ascii_digit()) else { return text.parse().ok() };
    let groups: Vec<&str> = text.split(separator).collect();
    let in_thousands = ",._' \u{a0}\u{202f}".contains(separator)
        && (1..=3).contains(&groups[0].len())
        && groups[1..].iter().all(|group| group.len() == 3);
    in_thousands.then(|| groups.concat().parse().ok())?
}
