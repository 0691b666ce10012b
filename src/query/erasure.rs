//! Works out what an erase must opt out, and whether each of its ids can have been meant.
//!
//! An opt-out that misses its listener looks just like one that works. So a UUID or a hash, which is nobody else's under
//! any type, is erased under every type and in every spelling, and an id that finds nobody is looked at with suspicion.

use std::collections::BTreeSet;

use ahash::AHashMap;

use crate::formats::exported::unquoted;
use crate::formats::id_shape::{flaw, is_uuid_or_hash};
use crate::model::{Id, IdType, Key, uuid_digits};
use crate::store::{KeyRange, View};

const UNKNOWN_TYPE: &str = "no feed has the id's type, and it is not a known one";
const MORE_THAN_AN_ID: &str = "nobody has this id, and it looks like an id with something else before or after it";
/// A dataset with fewer bytes than this for each key is read through, which is then quicker than a search for each.
const ENTRY_BYTES: u64 = 16;

#[derive(Debug, Default)]
pub struct Erasure {
    pub keys: Vec<Key>,
    /// How many ids could be read.
    pub ids: u64,
    /// How many of them some feed has an entry for.
    pub found: u64,
    /// Each id that is recorded but may have missed its listener, by index, with why.
    pub doubts: Vec<(usize, &'static str)>,
}

impl Erasure {
    /// Ids that cannot be read are left out.
    pub fn of(ids: &[String], view: &View) -> Erasure {
        let stored: BTreeSet<&IdType> = view.feeds.values().flat_map(|feed| feed.state.stored_id_types()).collect();
        let (mut types, mut read) = (BTreeSet::from([IdType::Maid, IdType::Cookie]), vec![]);
        types.extend(
            stored.iter().filter(|id_type| matches!(id_type, IdType::Other(_))).map(|&id_type| id_type.clone()),
        );
        for (index, text) in ids.iter().enumerate() {
            if let (Ok(id), Some((_, value))) = (Id::parse(text.as_bytes()), text.split_once(':')) {
                let is_known = id.id_type.is_well_known() || stored.contains(&id.id_type);
                read.push((index, keys_of(&id, unquoted(value), &types, is_known), id.id_type, value.trim(), is_known));
            }
        }
        let mut is_stored: AHashMap<Key, bool> = read.iter().flat_map(|id| &id.1).map(|key| (*key, false)).collect();
        mark_stored(&mut is_stored, view);

        let mut erasure =
            Erasure { keys: is_stored.keys().copied().collect(), ids: read.len() as u64, ..Erasure::default() };
        for (index, keys, id_type, value, is_known) in read {
            let is_found = keys.iter().any(|key| is_stored[key]);
            erasure.found += u64::from(is_found);
            let doubt = if is_known { oddity(&id_type, value).filter(|_| !is_found) } else { Some(UNKNOWN_TYPE) };
            erasure.doubts.extend(doubt.map(|cause| (index, cause)));
        }
        erasure
    }
}

/// `value` is the id's, without any quotes around it. `types` are those whose keys differ, among the ones in use.
fn keys_of(id: &Id, value: &str, types: &BTreeSet<IdType>, is_type_known: bool) -> Vec<Key> {
    let mut keys = vec![id.key];
    keys.extend(id.id_type.key(value.as_bytes()));
    if is_uuid_or_hash(value.as_bytes()) {
        // A UUID's key is the same in either case.
        let is_uuid = uuid_digits(value.as_bytes()).is_some();
        let cases = if is_uuid { vec![] } else { vec![value.to_ascii_lowercase(), value.to_ascii_uppercase()] };
        let guessed = Vec::from_iter(IdType::other_well_known().filter(|_| !is_type_known));
        for id_type in types.iter().chain([&id.id_type]).chain(&guessed) {
            let spellings = cases.iter().map(String::as_str).chain([value]);
            keys.extend(spellings.filter_map(|spelling| id_type.key(spelling.as_bytes()).ok()));
        }
    }
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// Why an id is unlikely to be what a device has.
fn oddity(id_type: &IdType, value: &str) -> Option<&'static str> {
    let value = unquoted(value);
    let has_type = value
        .split_once(':')
        .is_some_and(|(first, _)| IdType::parse(first.as_bytes()).is_some_and(|inner| inner.is_well_known()));
    let has_more = value.contains(|c: char| c.is_whitespace() || ",;|\"<>#".contains(c));
    match flaw(id_type, value.as_bytes()) {
        _ if is_uuid_or_hash(value.as_bytes()) => None,
        Some(flaw) => Some(flaw.cause),
        None => (has_type || has_more).then_some(MORE_THAN_AN_ID),
    }
}

fn mark_stored(is_stored: &mut AHashMap<Key, bool>, view: &View) {
    for dataset in view.feeds.values().flat_map(|feed| &feed.datasets) {
        if dataset.table_bytes() + dataset.live_bytes() < ENTRY_BYTES * is_stored.len() as u64 {
            dataset.scan(KeyRange::ALL, |key, _| _ = is_stored.entry(key).and_modify(|is_stored| *is_stored = true));
        } else {
            is_stored.iter_mut().for_each(|(key, is_stored)| *is_stored = *is_stored || dataset.find(*key).is_some());
        }
    }
}
