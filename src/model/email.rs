//! Email addresses and their hashes. An address is only ever hashed or masked.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};

/// The id type that hashed addresses have.
pub const HASH_TYPE: &str = "email_sha256";
/// The name under which an address is given to be hashed.
pub const ADDRESS_TYPE: &str = "email";
const MAX_ADDRESS_BYTES: usize = 320;
/// What an export writes for everybody who has no address.
const HASH_OF_NOTHING: &[u8; 64] = b"e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

/// The SHA-256 of an address that has been trimmed and put in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EmailHash([u8; 32]);

impl EmailHash {
    /// Reads 64 hex digits in either case, or Base64.
    pub fn parse(text: &[u8]) -> Option<EmailHash> {
        let mut bytes = [0; 32];
        let is_read = match text.strip_suffix(b"=").unwrap_or(text) {
            _ if text.len() == 64 => hex::decode_to_slice(text, &mut bytes).is_ok(),
            digits if digits.len() == 43 => {
                [STANDARD_NO_PAD, URL_SAFE_NO_PAD].iter().any(|engine| engine.decode_slice(digits, &mut bytes).is_ok())
            }
            _ => false,
        };
        is_read.then_some(EmailHash(bytes))
    }

    /// Hashes an address. A hash has no `@`, so one that is given in an address's place is taken as it is.
    pub fn of_address(text: &[u8]) -> Option<EmailHash> {
        match str::from_utf8(text).ok()?.trim() {
            address if is_address(address) => Some(EmailHash(Sha256::digest(address.to_lowercase()).into())),
            other => EmailHash::parse(other.as_bytes()),
        }
    }

    /// Its hex digits in lower case, which is the spelling that its key is made from.
    pub fn hex(self) -> [u8; 64] {
        let mut digits = [0; 64];
        hex::encode_to_slice(self.0, &mut digits).expect("there are two digits for each byte");
        digits
    }

    pub fn is_placeholder(self) -> bool {
        self.hex() == *HASH_OF_NOTHING
    }

    /// The hash as upper-case hex digits, and in Base64.
    pub fn other_spellings(self) -> [Vec<u8>; 2] {
        [self.hex().to_ascii_uppercase(), STANDARD.encode(self.0).into_bytes()]
    }
}

/// Whether a text is one address and nothing else.
fn is_address(text: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.contains(|c| c == '@' || ends_address(c));
    let has_parts = text.split_once('@').is_some_and(|(name, host)| is_part(name) && is_part(host));
    has_parts && text.len() <= MAX_ADDRESS_BYTES
}

/// A text with stars for the letters and digits of each word that has an `@`.
pub fn masked(text: &str) -> String {
    let words = text.split_inclusive(ends_address);
    words.map(|word| if word.contains('@') { starred(word) } else { word.to_owned() }).collect()
}

/// A text with stars for all its letters and digits, so that only its shape shows.
pub fn starred(text: &str) -> String {
    text.replace(char::is_alphanumeric, "*")
}

fn ends_address(c: char) -> bool {
    c.is_whitespace() || c.is_control() || matches!(c, ',' | ';' | ':' | '"' | '<' | '>' | '(' | ')' | '[' | ']' | '\\')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_and_each_spelling_of_its_hash_agree() {
        let hex = "973dfe463ec85785f5f95af5ba3906eedb2d931c24e69824a89ea65dba4e813b";
        let base64 = "lz3+Rj7IV4X1+Vr1ujkG7tstkxwk5pgkqJ6mXbpOgTs=";
        let url_safe = "lz3-Rj7IV4X1-Vr1ujkG7tstkxwk5pgkqJ6mXbpOgTs";
        for text in [" Test@Example.com\u{a0}", hex, &hex.to_uppercase(), base64, url_safe] {
            assert_eq!(EmailHash::of_address(text.as_bytes()).unwrap().hex(), hex.as_bytes(), "{text}");
        }
        for text in ["test", "@example.com", "a@b@c", "T <test@example.com>", "a@b.com;c@d.com", &hex[1..]] {
            assert_eq!(EmailHash::of_address(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn masking_leaves_all_but_the_addresses() {
        assert_eq!(masked("7,\"o'b+1@é.com\"\tgold b@c"), "7,\"*'*+*@*.***\"\tgold *@*");
    }
}
