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
    /// The same for each feed that has any.
    pub found_by_feed: BTreeMap<String, u64>,
    pub ip_addresses: u64,
    /// Each id that is recorded but may have missed its listener, by index, with why.
    pub doubts: Vec<(usize, &'static str)>,
}

struct Asked<'a> {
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
        let (mut types, meanings) = (delivered, settings.id_type_meanings());
        types.extend(feeds.iter().flat_map(|feed| feed.state.stored_id_types()).cloned());
        types.extend(feeds.iter().flat_map(|feed| &feed.events).flat_map(|events| &events.id_types).cloned());
        types.extend(meanings.iter().flat_map(|&(name, meaning)| [name.clone(), meaning.clone()]));
        TypesInUse { types, meanings }
    }

    /// The index of each id that can be read, with the keys that an erase of it takes.
    pub fn keys_by_id(&self, ids: &[String]) -> Vec<(usize, Vec<Key>)> {
        Asked::read_all(ids).iter().map(|asked| (asked.index, asked.keys(self))).collect()
    }
}

impl Erasure {
    /// Ids that cannot be read are left out.
    pub fn of(ids: &[String], feeds: &[Arc<Feed>], in_use: &TypesInUse) -> Erasure {
        let (asked, mut owners) = (Asked::read_all(ids), AHashMap::<Key, SmallVec<[usize; 1]>>::new());
        for (place, asked) in asked.iter().enumerate() {
            for key in asked.keys(in_use) {
                owners.entry(key).or_default().push(place);
            }
        }
        let (keys, mut are_found) = (owners.keys().copied().collect(), vec![false; asked.len()]);
        let mut erasure = Erasure { keys, ids: asked.len() as u64, ..Erasure::default() };
        for feed in feeds {
            let places = BTreeSet::from_iter(stored(&owners, feed).iter().flat_map(|key| &owners[key]));
            places.iter().for_each(|place| are_found[**place] = true);
            if !places.is_empty() {
                erasure.found_by_feed.insert(feed.name().to_owned(), places.len() as u64);
            }
        }
        for (asked, is_found) in asked.iter().zip(are_found) {
            erasure.ip_addresses += u64::from(asked.id.id_type == IdType::Ip);
            let doubt = match asked.is_of_known_type(&in_use.types) {
                _ if asked.id.id_type.is_named(ADDRESS_TYPE) && !is_found => Some(WRONG_SHAPE),
                true => asked.oddity().filter(|_| !is_found),
                false => Some(UNKNOWN_TYPE),
            };
            erasure.found += u64::from(is_found);
            erasure.doubts.extend(doubt.map(|cause| (asked.index, cause)));
        }
        erasure
    }
}

impl Asked<'_> {
    fn read_all(ids: &[String]) -> Vec<Asked<'_>> {
        ids.iter().enumerate().filter_map(|(index, text)| Asked::read(index, text)).collect()
    }

    fn read(index: usize, text: &str) -> Option<Asked<'_>> {
        let (named, value) = (Id::split(text.as_bytes()).ok()?.0, unquoted(text.split_once(':')?.1));
        let hashed = named.hash_of(value.as_bytes()).and_then(|_| Id::new(named.clone(), value.as_bytes()).ok());
        Some(Asked { index, id: hashed.or_else(|| Id::parse(text.as_bytes()).ok())?, value, named })
    }

    fn is_of_known_type(&self, in_use: &BTreeSet<IdType>) -> bool {
        self.id.id_type.is_well_known() || in_use.contains(&self.id.id_type)
    }

    /// Each spelling costs memory for good, so the rare ones are only for types that are in use.
    fn keys(&self, TypesInUse { types: in_use, meanings }: &TypesInUse) -> Vec<Key> {
        let (own_type, value) = (&self.id.id_type, self.value);
        let mut keys = vec![self.id.key];
        let mut add = |id_type: &IdType, spelling: &str| {
            keys.extend(id_type.key(spelling.as_bytes()));
            let former = id_type.former_ids(spelling.as_bytes()).into_iter();
            keys.extend(former.filter(|id| in_use.contains(&id.id_type)).map(|id| id.key));
        };
        add(&self.named, value);
        meanings.iter().filter(|(name, _)| **name == self.named).for_each(|(_, meaning)| add(meaning, value));
        let hex = self.named.hash_of(value.as_bytes()).map(EmailHash::hex);
        let value = hex.as_ref().and_then(|hex| str::from_utf8(hex).ok()).unwrap_or(value);
        if is_uuid_or_hash(value.as_bytes()) {
            let (lower, upper) = (value.to_ascii_lowercase(), value.to_ascii_uppercase());
            // A type that is unknown, or of unknown platform, may be a TV's.
            let is_vague = *own_type == IdType::Maid || !self.is_of_known_type(in_use);
            let guessed = Vec::from_iter(IdType::other_well_known().filter(|_| is_vague));
            for id_type in BUILT_IN.iter().chain(in_use).chain(&guessed).chain([own_type]) {
                [value, &lower, &upper].iter().for_each(|spelling| add(id_type, spelling));
            }
            for id_type in in_use.iter().filter(|id_type| !id_type.is_mobile()) {
                [&lower, &upper].iter().for_each(|spelling| add(id_type, &with_or_without_dashes(spelling)));
            }
        }
        keys.sort_unstable();
        keys.dedup();
        keys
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

/// Those of the keys that a feed has an entry for. One may come more than once.
fn stored<T>(keys: &AHashMap<Key, T>, feed: &Arc<Feed>) -> Vec<Key> {
    let (scanned_bytes, mut found) = (ENTRY_BYTES * keys.len() as u64, vec![]);
    if let Some(events) =
        feed.events.as_ref().filter(|events| events.table_bytes() + events.map_bytes() >= scanned_bytes)
    {
        let mut listener = Memberships::default();
        for key in keys.keys() {
            events.read(*key, &mut listener);
            found.extend((!listener.all().is_empty()).then_some(*key));
        }
        return found;
    }
    for dataset in &feed.for_counting(Second(0)).datasets {
        if dataset.table_bytes() + dataset.live_bytes() < scanned_bytes {
            dataset.scan(KeyRange::ALL, |key, _| found.extend(keys.contains_key(&key).then_some(key)));
        } else {
            found.extend(keys.keys().filter(|key| dataset.find(**key).is_some()));
        }
    }
    found
}
