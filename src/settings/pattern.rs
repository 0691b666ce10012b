//! Feed names with `*` in them.

use serde::Deserialize;

use crate::model::Partner;

/// A feed's name in which `*` stands for any text inside one folder name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(String);

impl Pattern {
    pub fn matches(&self, feed: &str) -> bool {
        let (parts, names) = (self.0.split('/'), feed.split('/'));
        parts.clone().count() == names.clone().count() && parts.zip(names).all(|(part, name)| fits(part, name))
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
        if ["triton/", "liveramp/", "groundtruth/"].into_iter().any(could_match) && !parts.contains(&"") {
            return Ok(Pattern(text));
        }
        Err(format!(
            "{text:?} can match no feed: feeds are named triton/PROVIDER/PUBLISHER, liveramp/ADVERTISER or \
             groundtruth/PARTNER, and * stays inside one folder name"
        ))
    }
}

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
}
