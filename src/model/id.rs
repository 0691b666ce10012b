//! Listener ids, and the keys that stand for them in the store. Files and requests both come through here.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use xxhash_rust::const_xxh3;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::email::{ADDRESS_TYPE, EmailHash, HASH_TYPE};
use super::text::is_missing;

const MAX_OPAQUE_BYTES: usize = 256;
const MAX_TYPE_BYTES: usize = 64;
/// The advertising ids of Roku, Samsung, Vizio, LG and Fire TV, and hashed email addresses.
const WELL_KNOWN: [&str; 6] = ["rida", "tifa", "vida", "lgudid", "amazon_advertising_id", HASH_TYPE];
const MOBILE_SEED: u64 = const_xxh3::xxh3_64(b"maid");
const IP_SEED: u64 = const_xxh3::xxh3_64(b"ip");
const EMAIL_SEED: u64 = const_xxh3::xxh3_64(HASH_TYPE.as_bytes());
const COOKIE_SEED: u64 = const_xxh3::xxh3_64(b"cookie");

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

    #[inline(always)]
    fn of(value: &[u8], seed: u64) -> Key {
        Key(xxh3_128_with_seed(value, seed) & ((1 << Key::BITS) - 1))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum IdType {
    Gaid,
    Idfa,
    /// A mobile advertising id of unknown platform.
    Maid,
    Ip,
    Cookie,
    /// Any other type, by its lower-case name.
    Other(Box<str>),
}

/// A listener id, reduced to what the store needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Id {
    pub id_type: IdType,
    pub key: Key,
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

impl Id {
    /// Reads `type:value`.
    #[inline(always)]
    pub fn parse(text: &[u8]) -> Result<Id, IdError> {
        let (id_type, value) = Id::split(text)?;
        Id::new(id_type, value)
    }

    /// The index of each of these that [`Id::parse`] refuses, with why.
    pub fn unreadable(texts: &[impl AsRef<[u8]>]) -> impl Iterator<Item = (usize, IdError)> {
        texts.iter().enumerate().filter_map(|(index, text)| Some((index, Id::parse(text.as_ref()).err()?)))
    }

    /// An address of the type `email` becomes an `email_sha256`. The value has no spaces around it.
    #[inline(always)]
    pub fn new(id_type: IdType, value: &[u8]) -> Result<Id, IdError> {
        if id_type.is_named(ADDRESS_TYPE)
            && let Some(hash) = EmailHash::of_address(value)
        {
            return Ok(Id { id_type: IdType::email_hash(), key: Key::of_email(hash)? });
        }
        Ok(Id { key: id_type.key(value)?, id_type })
    }

    /// The type and the value of `type:value`. An IPv6 address only looks like that.
    #[inline(always)]
    pub fn split(text: &[u8]) -> Result<(IdType, &[u8]), IdError> {
        let colon = text.iter().position(|&byte| byte == b':').ok_or(IdError::NoType)?;
        let id_type = IdType::parse(text[..colon].trim_ascii()).ok_or(IdError::NoType)?;
        let is_address = || str::from_utf8(text).is_ok_and(|text| text.trim().parse::<IpAddr>().is_ok());
        if matches!(&id_type, IdType::Other(name) if name.bytes().all(|byte| byte.is_ascii_hexdigit())) && is_address()
        {
            return Err(IdError::NoType);
        }
        Ok((id_type, text[colon + 1..].trim_ascii()))
    }
}

impl IdType {
    #[inline(always)]
    pub fn parse(name: &[u8]) -> Option<IdType> {
        match IdType::known(name) {
            None => IdType::unusual(name),
            known => known,
        }
    }

    pub fn email_hash() -> IdType {
        IdType::Other(HASH_TYPE.into())
    }

    /// Whether it is the type of this name, which has no variant of its own.
    #[inline(always)]
    pub fn is_named(&self, wanted: &str) -> bool {
        matches!(self, IdType::Other(name) if **name == *wanted)
    }

    /// The hash that a value of one of the two email types is, or has.
    pub fn hash_of(&self, value: &[u8]) -> Option<EmailHash> {
        match self.name() {
            HASH_TYPE => EmailHash::parse(value),
            ADDRESS_TYPE => EmailHash::of_address(value),
            _ => None,
        }
    }

    /// Release 0.1.0 made the key of an address or its hash from the text as it was written. These are the other ids
    /// under which it may have stored this listener, or its opt-out.
    pub fn former_ids(&self, value: &[u8]) -> Vec<Id> {
        let Some(hash) = self.hash_of(value) else { return vec![] };
        let id = |id_type: IdType, text: &[u8]| Id { key: Key::of(text, xxh3_64(id_type.name().as_bytes())), id_type };
        let mut ids = Vec::from(hash.other_spellings().map(|text| id(IdType::email_hash(), &text)));
        if self.is_named(ADDRESS_TYPE) || value != hash.hex() {
            ids.push(id(self.clone(), value));
        }
        if self.is_named(ADDRESS_TYPE) && value.iter().any(u8::is_ascii_uppercase) {
            ids.push(id(self.clone(), &value.to_ascii_lowercase()));
        }
        ids
    }

    fn unusual(name: &[u8]) -> Option<IdType> {
        let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        if !name.first()?.is_ascii_alphabetic() || name.len() > MAX_TYPE_BYTES || !name.iter().all(plain) {
            return None;
        }
        let lower = str::from_utf8(name).ok()?.to_ascii_lowercase();
        IdType::known(lower.as_bytes()).or(Some(IdType::Other(lower.into())))
    }

    pub fn name(&self) -> &str {
        match self {
            IdType::Gaid => "gaid",
            IdType::Idfa => "idfa",
            IdType::Maid => "maid",
            IdType::Ip => "ip",
            IdType::Cookie => "cookie",
            IdType::Other(name) => name,
        }
    }

    #[inline]
    pub fn is_mobile(&self) -> bool {
        matches!(self, IdType::Gaid | IdType::Idfa | IdType::Maid)
    }

    /// Whether it is a type that ad servers are known to ask by, and so no partner's own word for another.
    pub fn is_well_known(&self) -> bool {
        !matches!(self, IdType::Other(name) if !WELL_KNOWN.contains(&&**name))
    }

    /// The well-known types that have no variant of their own.
    pub fn other_well_known() -> impl Iterator<Item = IdType> {
        WELL_KNOWN.into_iter().map(|name| IdType::Other(name.into()))
    }

    /// Whether a lookup by this type finds listeners stored under `stored`.
    #[inline(always)]
    pub fn finds(&self, stored: &IdType) -> bool {
        self == stored || (self.is_mobile() && stored.is_mobile() && (*self == IdType::Maid || *stored == IdType::Maid))
    }

    /// Normalises and hashes a value that has no spaces around it.
    #[inline(always)]
    pub fn key(&self, value: &[u8]) -> Result<Key, IdError> {
        let seed = match self {
            IdType::Gaid | IdType::Idfa | IdType::Maid => MOBILE_SEED,
            IdType::Ip => return ip_key(value),
            IdType::Cookie => COOKIE_SEED,
            IdType::Other(name) if **name == *HASH_TYPE => match EmailHash::parse(value) {
                Some(hash) => return Key::of_email(hash),
                None => EMAIL_SEED,
            },
            IdType::Other(name) => xxh3_64(name.as_bytes()),
        };
        match (uuid_digits(value), self.is_mobile()) {
            (Some(_), _) if value == b"00000000-0000-0000-0000-000000000000" => Err(IdError::Placeholder),
            (Some(digits), true) => Ok(Key::of(&digits, seed)),
            // Another seed keeps an opaque UUID apart from the same digits without dashes.
            (Some(digits), false) => Ok(Key::of(&digits, !seed)),
            (None, true) => mobile_key(value),
            (None, false) => opaque_key(value, seed),
        }
    }

    #[inline(always)]
    fn known(name: &[u8]) -> Option<IdType> {
        Some(match name {
            b"gaid" | b"aaid" | b"adid" => IdType::Gaid,
            b"idfa" => IdType::Idfa,
            b"maid" | b"ifa" => IdType::Maid,
            b"ip" | b"ipv4" | b"ipv6" => IdType::Ip,
            b"cookie" => IdType::Cookie,
            _ => return None,
        })
    }
}

impl fmt::Display for IdType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl From<IdType> for String {
    fn from(id_type: IdType) -> String {
        id_type.name().to_owned()
    }
}

impl TryFrom<String> for IdType {
    type Error = IdError;

    fn try_from(name: String) -> Result<IdType, IdError> {
        IdType::parse(name.as_bytes()).ok_or(IdError::NoType)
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

fn ip_key(value: &[u8]) -> Result<Key, IdError> {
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

/// Whether these bytes are UTF-8 with no control character.
pub fn is_text(bytes: &[u8]) -> bool {
    let printable_ascii = bytes.iter().fold(true, |all, byte| all & (b' '..=b'~').contains(byte));
    printable_ascii || str::from_utf8(bytes).is_ok_and(|text| !text.contains(char::is_control))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(id: &str) -> Result<Key, IdError> {
        Id::parse(id.as_bytes()).map(|id| id.key)
    }

    #[test]
    fn spellings_of_one_id_share_a_key() {
        let same = [
            ["gaid:90468516-427e-453b-b8f7-fee93c539f76", "IDFA:90468516427E453BB8F7FEE93C539F76"],
            ["aaid:6158409-e724-b35b-7f8b-76f935c39eef", " ifa: 6158409e724b35b7f8b76f935c39eef "],
            ["ip:1.2.3.4", "ipv6:::ffff:1.2.3.4"],
            ["ip:10.1.2.3", "ipv4:010.001.002.003"],
            ["ip:2001:cdba::3257:9652", "ip:[2001:CDBA:0000:0000:0000:0000:3257:9652]"],
            ["cookie:90468516-427e-453b-b8f7-fee93c539f76", "Cookie:90468516-427E-453B-B8F7-FEE93C539F76"],
            ["rampid:XY1", "RampID:XY1"],
        ];
        for [one, other] in same {
            assert_eq!(key(one).unwrap(), key(other).unwrap(), "{one}");
        }
    }

    #[test]
    fn other_ids_have_other_keys() {
        let different = [
            ["cookie:abc", "cookie:ABC"],
            ["cookie:abc", "rampid:abc"],
            ["cookie:90468516-427e-453b-b8f7-fee93c539f76", "gaid:90468516-427e-453b-b8f7-fee93c539f76"],
            ["cookie:90468516-427e-453b-b8f7-fee93c539f76", "cookie:90468516427e453bb8f7fee93c539f76"],
        ];
        for [one, other] in different {
            assert_ne!(key(one).unwrap(), key(other).unwrap(), "{one}");
        }
    }

    #[test]
    fn ids_that_cannot_be_used_say_why() {
        let cases = [
            ("90468516-427e-453b-b8f7-fee93c539f76", IdError::NoType),
            ("2001:cdba::1", IdError::NoType),
            ("gaid:", IdError::Empty),
            ("gaid:00000000-0000-0000-0000-000000000000", IdError::Placeholder),
            ("cookie:Undefined", IdError::Placeholder),
            ("cookie:-", IdError::Placeholder),
            ("ip:::ffff:0.0.0.0", IdError::Placeholder),
            ("gaid:-90468516-427e-453b-b8f7-fee93c539f76", IdError::NotMobile),
            ("gaid:\u{10}0468516-427e-453b-b8f7-fee93c539f76", IdError::NotMobile),
            ("gaid:123456789abcdef", IdError::NotMobile),
            ("ip:1.2.3", IdError::NotIp),
            ("cookie:a\0b", IdError::NotText),
            (&format!("cookie:{}", "a".repeat(257)), IdError::TooLong),
        ];
        for (id, error) in cases {
            assert_eq!(key(id), Err(error), "{id}");
        }
    }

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

    /// Stored data depends on these.
    #[test]
    fn keys_never_change() {
        let ids = [
            "gaid:90468516-427e-453b-b8f7-fee93c539f76",
            "cookie:90468516-427e-453b-b8f7-fee93c539f76",
            "ip:1.2.3.4",
            "rampid:XY1",
        ];
        assert_eq!(
            ids.map(|id| format!("{:020x}", key(id).unwrap().0)),
            ["73418b4b43aa6bae24c9", "d5f7ca600f38b1de0c12", "43b30e3b49d73ffc8ed1", "1b61270fc0b4a5e533a7"]
        );
    }

    #[test]
    fn maid_finds_every_mobile_type_and_gaid_does_not_find_idfa() {
        assert!(IdType::Maid.finds(&IdType::Idfa) && IdType::Gaid.finds(&IdType::Maid));
        assert!(!IdType::Gaid.finds(&IdType::Idfa) && !IdType::Maid.finds(&IdType::Cookie));
    }
}
