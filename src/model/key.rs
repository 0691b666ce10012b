//! The keys that stand for listener ids in the store: how a value is normalised and hashed, or why it is refused.

use std::net::IpAddr;

use xxhash_rust::const_xxh3;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::email::{EmailHash, HASH_TYPE};
use super::text::{is_missing, is_text};

const MAX_OPAQUE_BYTES: usize = 256;

// An id type's seed is the hash of its name, so one value has different keys under different types. The mobile types
// share a seed.
pub(super) const MOBILE_SEED: u64 = const_xxh3::xxh3_64(b"maid");
const IP_SEED: u64 = const_xxh3::xxh3_64(b"ip");
pub(super) const EMAIL_SEED: u64 = const_xxh3::xxh3_64(HASH_TYPE.as_bytes());
pub(super) const COOKIE_SEED: u64 = const_xxh3::xxh3_64(b"cookie");

/// The low 80 bits of the xxh3-128 of a normalised id. Stored data depends on this never changing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub u128);

impl Key {
    pub const BITS: u32 = 80;
    pub const BYTES: usize = Key::BITS as usize / 8;

    #[inline]
    pub fn from_bytes(low: [u8; Key::BYTES]) -> Key {
        let mut bytes = [0; 16];
        bytes[..Key::BYTES].copy_from_slice(&low);
        Key(u128::from_le_bytes(bytes))
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; Key::BYTES] {
        self.0.to_le_bytes().as_chunks().0[0]
    }

    /// The key's first `bits` bits.
    #[inline]
    pub fn top(self, bits: u32) -> u64 {
        (self.0 >> (Key::BITS - bits)) as u64
    }

    pub fn of_email(hash: EmailHash) -> Result<Key, IdError> {
        if hash.is_placeholder() { Err(IdError::Placeholder) } else { Ok(Key::of(&hash.hex(), EMAIL_SEED)) }
    }

    /// The key of a value that is neither an IP address nor an email hash. `seed` is that of its id type.
    #[inline(always)]
    pub(super) fn of_value(value: &[u8], seed: u64, is_mobile: bool) -> Result<Key, IdError> {
        match (uuid_digits(value), is_mobile) {
            (Some(_), _) if value == b"00000000-0000-0000-0000-000000000000" => Err(IdError::Placeholder),
            (Some(digits), true) => Ok(Key::of(&digits, seed)),
            // Another seed keeps an opaque UUID apart from the same digits without dashes.
            (Some(digits), false) => Ok(Key::of(&digits, !seed)),
            (None, true) => mobile_key(value),
            (None, false) => opaque_key(value, seed),
        }
    }

    /// Hashes these bytes as they are, without normalising them.
    #[inline(always)]
    pub(super) fn of(value: &[u8], seed: u64) -> Key {
        Key(xxh3_128_with_seed(value, seed) & ((1 << Key::BITS) - 1))
    }
}

/// Why an id has no key. No message repeats the id, so all are safe to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.cause())]
pub enum IdError {
    NoType,
    Empty,
    Placeholder,
    NotMobile,
    NotIp,
    TooLong,
    NotText,
}

impl IdError {
    pub fn cause(self) -> &'static str {
        match self {
            IdError::NoType => "the id does not start with a type, as in gaid:VALUE",
            IdError::Empty => "the id is empty",
            IdError::Placeholder => "the id is a placeholder that many devices share",
            IdError::NotMobile => "the id is not 16 to 64 hex digits",
            IdError::NotIp => "the id is not an IP address",
            IdError::TooLong => "the id is longer than 256 bytes",
            IdError::NotText => "the id is not text",
        }
    }
}

/// The lower-case digits of a value shaped 8-4-4-4-12. They are checked eight at a time, in registers.
#[inline(always)]
pub fn uuid_digits(value: &[u8]) -> Option<[u8; 32]> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let value: &[u8; 36] = value.try_into().ok()?;
    let four = |at: usize| u64::from(u32::from_le_bytes(value[at..].as_chunks().0[0]));
    // Each byte's top bit says whether it is from `first` to `last`, as long as all are ASCII.
    let within = |word: u64, first: u8, last: u8| {
        word.wrapping_add(ONES * u64::from(0x80 - first)) & !word.wrapping_add(ONES * u64::from(0x7f - last))
    };
    let (mut digits, mut are_hex) = ([0; 32], u64::MAX);
    for (digits, (low, high)) in digits.as_chunks_mut().0.iter_mut().zip([(0, 4), (9, 14), (19, 24), (28, 32)]) {
        let word = four(low) | four(high) << 32;
        let lower = word | (ONES * 0x20);
        are_hex &= !word & (within(word, b'0', b'9') | within(lower, b'a', b'f'));
        *digits = lower.to_le_bytes();
    }
    let has_dashes = (value[8] == b'-') & (value[13] == b'-') & (value[18] == b'-') & (value[23] == b'-');
    (has_dashes && !are_hex & (ONES << 7) == 0).then_some(digits)
}

/// The key of a mobile id that is not shaped as a UUID. Its case and its dashes make no difference.
fn mobile_key(value: &[u8]) -> Result<Key, IdError> {
    refuse_blank(value)?;
    let mut digits = [0; 64];
    let mut count = 0;
    for byte in value.iter().filter(|&&byte| byte != b'-') {
        if !byte.is_ascii_hexdigit() || count == digits.len() {
            return Err(IdError::NotMobile);
        }
        digits[count] = byte.to_ascii_lowercase();
        count += 1;
    }
    if count < 16 || value.starts_with(b"-") || value.ends_with(b"-") {
        return Err(IdError::NotMobile);
    }
    Ok(Key::of(&digits[..count], MOBILE_SEED))
}

pub(super) fn ip_key(value: &[u8]) -> Result<Key, IdError> {
    refuse_blank(value)?;
    let text = str::from_utf8(value).map_err(|_| IdError::NotIp)?;
    let text = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
    let address = text.parse().ok().or_else(|| zero_padded_ipv4(text)).ok_or(IdError::NotIp)?;
    match address.to_canonical() {
        address if address.is_unspecified() => Err(IdError::Placeholder),
        IpAddr::V4(address) => Ok(Key::of(&address.octets(), IP_SEED)),
        IpAddr::V6(address) => Ok(Key::of(&address.octets(), IP_SEED)),
    }
}

/// Exports pad each number to three digits, as in `010.001.002.003`. They are decimal.
fn zero_padded_ipv4(text: &str) -> Option<IpAddr> {
    let number = |part: &str| (part.len() <= 3 && !part.starts_with('+')).then(|| part.parse::<u8>().ok())?;
    let octets: [u8; 4] = text.split('.').map(number).collect::<Option<Vec<_>>>()?.try_into().ok()?;
    Some(octets.into())
}

fn opaque_key(value: &[u8], seed: u64) -> Result<Key, IdError> {
    refuse_blank(value)?;
    if value.len() > MAX_OPAQUE_BYTES {
        return Err(IdError::TooLong);
    }
    if !is_text(value) {
        return Err(IdError::NotText);
    }
    Ok(Key::of(value, seed))
}

/// Refuses an empty value, and the zeros, words and macros that are sent in place of an id.
fn refuse_blank(value: &[u8]) -> Result<(), IdError> {
    const WORDS: [&[u8]; 3] = [b"unknown", b"0.0.0.0", b"::"];
    let is_word = || is_missing(value) || WORDS.iter().any(|word| value.eq_ignore_ascii_case(word));
    let zeros = || value[0] == b'0' && value.iter().all(|byte| matches!(byte, b'0' | b'-'));
    if value.is_empty() {
        Err(IdError::Empty)
    } else if zeros() || (value.len() <= "undefined".len() && is_word()) || is_macro(value) {
        Err(IdError::Placeholder)
    } else {
        Ok(())
    }
}

/// Whether it is a macro that an ad server has not filled in, such as `${USER_ID}`, `[IFA]` or `%%UID%%`.
#[inline(always)]
fn is_macro(value: &[u8]) -> bool {
    let ([b'$', b'{', name @ .., b'}'] | [b'{', name @ .., b'}'] | [b'[', name @ .., b']'] | [b'%', name @ .., b'%']) =
        value
    else {
        return false;
    };
    name.iter().all(|byte| byte.is_ascii_alphabetic() || b"_.{}%".contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uuid_has_only_hex_digits_and_its_four_dashes() {
        let uuid = *b"90468516-427e-453b-b8f7-fee93c539f76";
        for (at, byte) in (0..36).flat_map(|at| (0..=255).map(move |byte: u8| (at, byte))) {
            let mut changed = uuid;
            changed[at] = byte;
            let fits = if uuid[at] == b'-' { byte == b'-' } else { byte.is_ascii_hexdigit() };
            let digits: Vec<_> = changed.to_ascii_lowercase().into_iter().filter(|&byte| byte != b'-').collect();
            assert_eq!(uuid_digits(&changed).map(Vec::from), fits.then_some(digits));
        }
    }
}
