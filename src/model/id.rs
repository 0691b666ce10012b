//! Reads listener ids and their types. Files and requests both come through here, and `key` then hashes the value.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::email::{ADDRESS_TYPE, EmailHash, HASH_TYPE};
use super::key::{COOKIE_SEED, EMAIL_SEED, IdError, Key, MOBILE_SEED, ip_key};

/// The most ids that one question may give for a listener.
pub const MAX_LISTENER_IDS: usize = 64;
const MAX_TYPE_BYTES: usize = 64;
/// The advertising ids of Roku, Samsung, Vizio, LG and Fire TV, and hashed email addresses.
const WELL_KNOWN: [&str; 6] = ["rida", "tifa", "vida", "lgudid", "amazon_advertising_id", HASH_TYPE];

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

impl Id {
    /// Reads `type:value`.
    #[inline(always)]
    pub fn parse(text: &[u8]) -> Result<Id, IdError> {
        let (id_type, value) = Id::split(text)?;
        Id::new(id_type, value)
    }

    /// The index of each text that [`Id::parse`] refuses, with the error.
    pub fn unreadable(texts: &[impl AsRef<[u8]>]) -> impl Iterator<Item = (usize, IdError)> {
        texts.iter().enumerate().filter_map(|(index, text)| Some((index, Id::parse(text.as_ref()).err()?)))
    }

    /// Makes an id from a value that has no spaces around it. An address of the type `email` is hashed, and the id then
    /// has the type `email_sha256`.
    #[inline(always)]
    pub fn new(id_type: IdType, value: &[u8]) -> Result<Id, IdError> {
        if id_type.is_named(ADDRESS_TYPE)
            && let Some(hash) = EmailHash::of_address(value)
        {
            return Ok(Id { id_type: IdType::email_hash(), key: Key::of_email(hash)? });
        }
        Ok(Id { key: id_type.key(value)?, id_type })
    }

    /// The type and the value of `type:value`. A bare IPv6 address such as `fe80::1` is refused, since it has no type.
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

    /// Whether it is the [`IdType::Other`] of this name. It is never true of a type with a variant of its own.
    #[inline(always)]
    pub fn is_named(&self, wanted: &str) -> bool {
        matches!(self, IdType::Other(name) if **name == *wanted)
    }

    /// Reads the value of an `email_sha256`, or hashes that of an `email`. It is `None` for every other type.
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

    /// Reads a name that [`IdType::known`] does not match: one of those in another case, or any other type's.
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

    /// Whether ad servers are known to ask by this type. Any other name may be a partner's own word for one of these.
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
        Key::of_value(value, seed, self.is_mobile())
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
