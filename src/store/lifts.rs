//! The opt-outs that have been lifted.
//!
//! The set of opt-outs only grows, so that two copies of it can always be added up. An unerase therefore removes nothing
//! from it. Each erase of a key stores a *mark*: the key itself the first time, and a hash of the key and a count after
//! that. An unerase records how many of the key's marks it lifts, and the key is opted out while the next mark is stored.
//!
//! Lifts are never added up. A server takes them only from the log's one published order, as it takes writes.

use std::path::Path;

use rpds::HashTrieMapSync;
use xxhash_rust::xxh3::xxh3_128;

use super::disk::Folder;
use super::envelope::{self, FileKind, Stored};
use super::error::Result;
use crate::model::Key;

const LIFT_BYTES: usize = Key::BYTES + 4;

#[derive(Clone, Default)]
pub struct Lifts {
    marks: HashTrieMapSync<Key, u32>,
    total_marks: u64,
    fingerprint: u64,
    /// The file on this disk that has exactly these lifts, if there is one yet.
    pub(super) file: Option<Stored>,
}

/// ```text
/// key: 10 bytes │ marks: u32
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lift {
    pub key: Key,
    /// How many of the key's marks no longer count, with those of earlier lifts.
    pub marks: u32,
}

impl Lifts {
    /// Checks the bytes of a published file, which came from `source`.
    pub fn fetched(file: &Stored, bytes: &[u8], source: &Path) -> Result<Lifts> {
        file.check(bytes, source).map(|()| Lifts::read(bytes))
    }

    /// It changes when the lifts do.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub(super) fn open(folder: &Folder, file: &Stored) -> Result<Lifts> {
        Ok(Lifts { file: Some(file.clone()), ..Lifts::read(&folder.read(file)?) })
    }

    /// How many of a key's marks are lifted.
    #[inline]
    pub(super) fn marks_of(&self, key: Key) -> u32 {
        if self.total_marks == 0 { 0 } else { self.marks.get(&key).copied().unwrap_or(0) }
    }

    pub(super) fn total_marks(&self) -> u64 {
        self.total_marks
    }

    pub(super) fn add(&mut self, Lift { key, marks }: Lift) {
        let more = u64::from(marks.saturating_sub(self.marks_of(key)));
        if more > 0 {
            self.marks.insert_mut(key, marks);
            self.total_marks += more;
            self.fingerprint = self.fingerprint.wrapping_add((key.0 as u64 | 1).wrapping_mul(more));
            self.file = None;
        }
    }

    /// The same lifts, with a file in `folder` unless there are none. A new file is not yet synced.
    pub(super) fn written(&self, folder: &Folder) -> Result<Lifts> {
        if self.file.is_some() || self.total_marks == 0 {
            return Ok(self.clone());
        }
        let mut lifts = Vec::from_iter(self.marks.iter().map(|(&key, &marks)| Lift { key, marks }));
        lifts.sort_unstable_by_key(|lift| lift.key);
        Ok(Lifts { file: Some(folder.write(FileKind::Lifts, &Lift::encode(&lifts))?), ..self.clone() })
    }

    fn read(checked: &[u8]) -> Lifts {
        let mut lifts = Lifts::default();
        for lift in Lift::decode(envelope::body(checked)) {
            lifts.add(lift);
        }
        lifts
    }
}

impl Lift {
    pub(super) fn encode(lifts: &[Lift]) -> Vec<u8> {
        lifts.iter().flat_map(|lift| lift.to_bytes()).collect()
    }

    pub(super) fn decode(bytes: &[u8]) -> impl Iterator<Item = Lift> {
        let lift = |&[key @ .., a, b, c, d]: &[u8; LIFT_BYTES]| Lift {
            key: Key::from_bytes(key),
            marks: u32::from_le_bytes([a, b, c, d]),
        };
        bytes.as_chunks().0.iter().map(lift)
    }

    /// The first of the key's marks that this lift leaves in force.
    #[inline]
    pub(super) fn next_mark(self) -> Key {
        if self.marks == 0 { self.key } else { Key(xxh3_128(&self.to_bytes()) >> (u128::BITS - Key::BITS)) }
    }

    fn to_bytes(self) -> [u8; LIFT_BYTES] {
        let mut bytes = [0; LIFT_BYTES];
        bytes[..Key::BYTES].copy_from_slice(&self.key.to_bytes());
        bytes[Key::BYTES..].copy_from_slice(&self.marks.to_le_bytes());
        bytes
    }
}
