//! Works out what an erase must opt out, and whether each of its ids can have been meant.
//!
//! An opt-out that misses its listener looks just like one that works. So a UUID or a hash, which is nobody else's under
//! any type, is erased under every type and in every spelling, and an id that finds nobody is looked at with suspicion.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::formats::exported::unquoted;
use crate::formats::id_shape::{flaw, is_uuid_or_hash};
use crate::model::email::{ADDRESS_TYPE, EmailHash, HASH_TYPE};
use crate::model::{Id, IdType, Key, Second, uuid_digits};
use crate::settings::Settings;
use crate::store::{Feed, KeyRange, Memberships};

const UNKNOWN_TYPE: &str = "no feed has the id's type, and it is not a known one";
const WRONG_SHAPE: &str = "nobody has this id, and it does not have the shape that its type has";
const MORE_THAN_AN_ID: &str = "nobody has this id, and it looks like an id with something else before or after it";
/// The built-in types that a UUID or a hash can have. All mobile types share their keys.
const BUILT_IN: [IdType; 2] = [IdType::Maid, IdType::Cookie];
/// A dataset with fewer bytes than this for each key is read through, which is then quicker than a search for each.
const ENTRY_BYTES: u64 = 16;

/// The id types that a listener may be stored under.
pub struct TypesInUse<'a> {
    types: BTreeSet<IdType>,
    /// Partners' own names for types, each with its meaning.
    meanings: BTreeSet<(&'a IdType, &'a IdType)>,
}

#[derive(Debug, Default)]
pub struct Erasure {
    pub keys: Vec<Key>,
    /// How many ids could be read.
    pub ids: u64,
    /// How many of them some feed has an entry for.
    pub found: u64,
    /// By feed, how many of the ids it has an entry for. A feed that has none is left out.
    pub found_by_feed: BTreeMap<String, u64>,
    /// How many of the ids are IP addresses.
    pub ip_addresses: u64,
    /// Each id that is recorded but may have missed its listener, by index, with why.
    pub doubts: Vec<(usize, &'static str)>,
}

/// One of an erase's ids that could be read.
struct GivenId<'a> {
    /// Its index among all of the ids, unreadable ones included.
    index: usize,
    id: Id,
    /// Without any quotes around it.
    value: &'a str,
    /// The type as it was written, which for an email address is not that of `id`.
    named: IdType,
}

impl<'a> TypesInUse<'a> {
    /// `delivered` are the types that any delivery is named for, applied or not.
    pub fn new(feeds: &[Arc<Feed>], delivered: BTreeSet<IdType>, settings: &'a Settings) -> TypesInUse<'a> {
        let meanings = settings.id_type_meanings();
        let mut types = delivered;
        types.extend(feeds.iter().flat_map(|feed| feed.state.stored_id_types()).cloned());
        types.extend(feeds.iter().flat_map(|feed| &feed.events).flat_map(|events| &events.id_types).cloned());
        types.extend(meanings.iter().flat_map(|&(name, meaning)| [name.clone(), meaning.clone()]));
        TypesInUse { types, meanings }
    }

    pub fn with_well_known(mut self) -> TypesInUse<'a> {
        self.types.extend(IdType::other_well_known());
        self
    }

    /// The index of each id that can be read, with the keys that an erase of it takes.
    pub fn keys_by_id(&self, ids: &[String]) -> Vec<(usize, Vec<Key>)> {
        GivenId::read_all(ids).iter().map(|id| (id.index, id.keys(self))).collect()
    }
}

impl Erasure {
    /// Ids that cannot be read are left out.
    pub fn of(ids: &[String], feeds: &[Arc<Feed>], in_use: &TypesInUse) -> Erasure {
        let given = GivenId::read_all(ids);
        // For each key, the places in `given` of the ids that have it.
        let mut owners = AHashMap::<Key, SmallVec<usize, 1>>::new();
        for (place, id) in given.iter().enumerate() {
            for key in id.keys(in_use) {
                owners.entry(key).or_default().push(place);
            }
        }
        let keys = owners.keys().copied().collect();
        let mut erasure = Erasure { keys, ids: given.len() as u64, ..Erasure::default() };
        let mut are_found = vec![false; given.len()];
        for feed in feeds {
            let places = BTreeSet::from_iter(stored(&owners, feed).iter().flat_map(|key| &owners[key]).copied());
            for &place in &places {
                are_found[place] = true;
            }
            if !places.is_empty() {
                erasure.found_by_feed.insert(feed.name().to_owned(), places.len() as u64);
            }
        }
        for (given, is_found) in given.iter().zip(are_found) {
            erasure.ip_addresses += u64::from(given.id.id_type == IdType::Ip);
            erasure.found += u64::from(is_found);
            if let Some(cause) = given.doubt(is_found, &in_use.types) {
                erasure.doubts.push((given.index, cause));
            }
        }
        erasure
    }
}

impl GivenId<'_> {
    fn read_all(ids: &[String]) -> Vec<GivenId<'_>> {
        ids.iter().enumerate().filter_map(|(index, text)| GivenId::read(index, text)).collect()
    }

    fn read(index: usize, text: &str) -> Option<GivenId<'_>> {
        let (named, _) = Id::split(text.as_bytes()).ok()?;
        let value = unquoted(text.split_once(':')?.1);
        let hashed = named.hash_of(value.as_bytes()).and_then(|_| Id::new(named.clone(), value.as_bytes()).ok());
        Some(GivenId { index, id: hashed.or_else(|| Id::parse(text.as_bytes()).ok())?, value, named })
    }

    fn is_of_known_type(&self, in_use: &BTreeSet<IdType>) -> bool {
        self.id.id_type.is_well_known() || in_use.contains(&self.id.id_type)
    }

    /// Every key that its listener may be stored under. Each one costs memory for good, so rare spellings are taken
    /// only for types that are in use.
    fn keys(&self, TypesInUse { types: in_use, meanings }: &TypesInUse) -> Vec<Key> {
        let (own_type, value) = (&self.id.id_type, self.value);
        let mut keys = vec![self.id.key];
        let mut add = |id_type: &IdType, spelling: &str| {
            if let Ok(key) = id_type.key(spelling.as_bytes()) {
                keys.push(key);
            }
            let former = id_type.former_ids(spelling.as_bytes()).into_iter();
            keys.extend(former.filter(|id| in_use.contains(&id.id_type)).map(|id| id.key));
        };
        // An unerase of its hash could not lift the key of an address as it is written, so that needs a reason to be taken.
        if !self.named.is_named(ADDRESS_TYPE) || in_use.contains(&self.named) {
            add(&self.named, value);
        }
        for (_, meaning) in meanings.iter().filter(|(name, _)| **name == self.named) {
            add(meaning, value);
        }
        // From here on, an email address is spelled as its hash.
        let hex = self.named.hash_of(value.as_bytes()).map(EmailHash::hex);
        let value = hex.as_ref().and_then(|hex| str::from_utf8(hex).ok()).unwrap_or(value);
        if is_uuid_or_hash(value.as_bytes()) {
            let (lower, upper) = (value.to_ascii_lowercase(), value.to_ascii_uppercase());
            // A type that is unknown, or of unknown platform, may be a TV's.
            let is_vague = *own_type == IdType::Maid || !self.is_of_known_type(in_use);
            let guessed = if is_vague { Vec::from_iter(IdType::other_well_known()) } else { vec![] };
            for id_type in BUILT_IN.iter().chain(in_use).chain(&guessed).chain([own_type]) {
                for spelling in [value, &lower, &upper] {
                    add(id_type, spelling);
                }
            }
            for id_type in in_use.iter().filter(|id_type| !id_type.is_mobile()) {
                for spelling in [&lower, &upper] {
                    add(id_type, &with_or_without_dashes(spelling));
                }
            }
        }
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    /// Why its opt-out may have missed the listener who was meant. `is_found` says whether some feed has the id.
    fn doubt(&self, is_found: bool, in_use: &BTreeSet<IdType>) -> Option<&'static str> {
        // An email address that can be hashed takes the hash's type, so one that still has its own is malformed.
        if self.id.id_type.is_named(ADDRESS_TYPE) && !is_found {
            return Some(WRONG_SHAPE);
        }
        if !self.is_of_known_type(in_use) {
            return Some(UNKNOWN_TYPE);
        }
        if is_found { None } else { self.oddity() }
    }

    /// Why the id is unlikely to be what a device has.
    fn oddity(&self) -> Option<&'static str> {
        let (id_type, value) = (&self.id.id_type, self.value);
        let is_whole = is_uuid_or_hash(value.as_bytes());
        let has_type =
            |(first, _): (&str, &str)| IdType::parse(first.as_bytes()).is_some_and(|inner| inner.is_well_known());
        let has_more = value.contains(|c: char| !c.is_ascii_graphic() || ",;|\"`<>#(){}[]".contains(c))
            || value.split_once(':').is_some_and(has_type)
            || value.as_bytes().windows(36).any(|part| uuid_digits(part).is_some());
        let is_nearly_uuid =
            value.matches('-').count() == 4 && value.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
        match id_type {
            IdType::Ip => None,
            _ if self.named.hash_of(value.as_bytes()).is_some() => None,
            _ if id_type.is_named(HASH_TYPE) => Some(WRONG_SHAPE),
            IdType::Other(_) if id_type.is_well_known() => (!is_whole || value.len() > 36).then_some(WRONG_SHAPE),
            _ if is_whole => None,
            _ if let Some(flaw) = flaw(id_type, value.as_bytes()) => Some(flaw.cause),
            _ if id_type.is_mobile() => None,
            _ if has_more => Some(MORE_THAN_AN_ID),
            _ => is_nearly_uuid.then_some(WRONG_SHAPE),
        }
    }
}

/// The other way to write a UUID. A longer hash has none, and stays as it is.
fn with_or_without_dashes(value: &str) -> String {
    match value.len() {
        32 => [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &value[part]).join("-"),
        _ => value.replace('-', ""),
    }
}

/// Those of the keys that a feed has an entry for. A key is listed once for each of the feed's datasets that has it.
fn stored<T>(keys: &AHashMap<Key, T>, feed: &Arc<Feed>) -> Vec<Key> {
    let scanned_bytes = ENTRY_BYTES * keys.len() as u64;
    let mut found = vec![];
    if let Some(events) = &feed.events
        && events.table_bytes() + events.map_bytes() >= scanned_bytes
    {
        let mut listener = Memberships::default();
        for key in keys.keys() {
            events.read(*key, &mut listener);
            if !listener.all().is_empty() {
                found.push(*key);
            }
        }
        return found;
    }
    for dataset in &feed.for_counting(Second(0)).datasets {
        if dataset.table_bytes() + dataset.live_bytes() < scanned_bytes {
            dataset.scan(KeyRange::ALL, |key, _| {
                if keys.contains_key(&key) {
                    found.push(key);
                }
            });
        } else {
            found.extend(keys.keys().filter(|key| dataset.find(**key).is_some()));
        }
    }
    found
}
