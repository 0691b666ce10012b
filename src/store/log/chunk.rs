//! One numbered addition to the log. Its bytes are the same in a data folder and where it is published.

use std::path::Path;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::model::Key;
use crate::store::audit::AuditEntry;
use crate::store::envelope::{self, FileKind, Stored};
use crate::store::error::{Result, StoreError};
use crate::store::events::{EventsBase, Record};
use crate::store::part::Part;

/// The kind of record that holds the marks of listeners who opt out. [`Record`] has the kinds 2 to 4.
const ERASE: u8 = 1;
/// The kind of record that holds entries of the audit.
const AUDIT: u8 = 5;

/// Where a log stands after a chunk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub number: u64,
    /// The chunk's checksum, in hex. The next chunk names it.
    pub checksum: String,
    /// The process that wrote the chunk. All of one writer's chunks are on one chain.
    pub writer: String,
    pub version: u64,
    /// The version of the last commit before the chunk.
    pub commit: u64,
    /// How many marks of opt-outs the log has up to here.
    pub opt_outs: u64,
}

/// A snapshot: tables that hold all of the log up to a place.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub place: Place,
    /// The tables of opt-outs. They may also hold some opt-outs that came after `place`.
    pub tables: Vec<Stored>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifts: Option<Stored>,
    #[serde(default, skip_serializing_if = "EventsBase::is_empty")]
    pub events: EventsBase,
}

/// ```text
/// body:    the head, as JSON │ a line feed │ records
/// record:  kind: u8 │ length: u32 │ content
/// ```
/// A chunk with no record is a loader's claim to the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub place: Place,
    pub bytes: Bytes,
    previous: String,
    /// The content of its erase records.
    erased: Vec<Bytes>,
    pub(super) events: Vec<Record>,
    pub(super) audit: Vec<AuditEntry>,
}

/// What a new chunk holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Content<'a> {
    /// Marks of opt-outs, none of which the log has yet.
    pub erased: &'a [Key],
    pub events: &'a [Record],
    pub audit: &'a [AuditEntry],
}

#[derive(Serialize, Deserialize)]
struct Head {
    number: u64,
    previous: String,
    writer: String,
    version: u64,
    commit: u64,
    opt_outs: u64,
}

impl Place {
    /// A place that no chunk leads to, so that only a base can bring a log there. Another `seed` gives another place.
    pub(in crate::store) fn start(seed: &str) -> Place {
        Place { checksum: format!("{:032x}", xxh3_128(seed.as_bytes())), ..Place::default() }
    }

    /// Whether two logs that stand at these places have the same past.
    pub fn is(&self, other: &Place) -> bool {
        self.number == other.number && self.checksum == other.checksum
    }
}

impl Base {
    /// All of its files.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.opt_out_files().map(Part::of_opt_outs).chain(self.events.files().map(Part::of_events))
    }

    pub fn opt_out_files(&self) -> impl Iterator<Item = &Stored> {
        self.tables.iter().chain(&self.lifts)
    }
}

impl Chunk {
    /// The chunk after `last`.
    pub(super) fn new(last: &Place, writer: &str, version: u64, commit: u64, content: Content) -> Chunk {
        let Content { erased: keys, events, audit } = content;
        let (number, opt_outs) = (last.number + 1, last.opt_outs + keys.len() as u64);
        let head = Head { number, previous: last.checksum.clone(), writer: writer.into(), version, commit, opt_outs };
        let mut body = envelope::to_json(&head);
        body.push(b'\n');
        if !keys.is_empty() {
            write_record(&mut body, |out| {
                keys.iter().for_each(|key| out.extend_from_slice(&key.to_bytes()));
                ERASE
            });
        }
        events.iter().for_each(|record| write_record(&mut body, |out| record.write(out)));
        if !audit.is_empty() {
            write_record(&mut body, |out| {
                out.extend(AuditEntry::encode(audit));
                AUDIT
            });
        }
        Chunk::read(FileKind::Chunk.seal(&body).into(), Path::new("")).expect("a new chunk can be read")
    }

    /// Checks and reads bytes that came from `source`.
    pub fn read(bytes: Bytes, source: &Path) -> Result<Chunk> {
        let checksum = format!("{:032x}", envelope::check(&bytes, source)?);
        let unreadable = || StoreError::damaged(source, "it is not a chunk of the log that this segmentd can read");
        let body = envelope::body(&bytes);
        let (head, rest) = body.split_at(memchr::memchr(b'\n', body).ok_or_else(unreadable)?);
        let Head { number, previous, writer, version, commit, opt_outs } = envelope::from_json(head, source)?;
        let (mut records, mut erased, mut events, mut audit) = (&rest[1..], vec![], vec![], vec![]);
        while !records.is_empty() {
            let Some((&[kind, a, b, c, d], rest)) = records.split_first_chunk() else { return Err(unreadable()) };
            let (content, rest) =
                rest.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize).ok_or_else(unreadable)?;
            match kind {
                ERASE => erased.push(bytes.slice_ref(content)),
                AUDIT => audit.extend(AuditEntry::decode(content, source)?),
                Record::WRITE | Record::DROP | Record::UNERASE => {
                    events.push(Record::read(kind, bytes.slice_ref(content), source)?)
                }
                _ => return Err(unreadable()),
            }
            records = rest;
        }
        Ok(Chunk {
            place: Place { number, checksum, writer, version, commit, opt_outs },
            previous,
            erased,
            events,
            audit,
            bytes,
        })
    }

    pub fn follows(&self, place: &Place) -> bool {
        self.place.number == place.number + 1 && self.previous == place.checksum
    }

    /// Whether it has a write, a drop or an unerase. Unlike opt-outs, those count only in their place in the log.
    pub fn has_writes(&self) -> bool {
        !self.events.is_empty()
    }

    /// The marks of the opt-outs in it.
    pub fn erased(&self) -> impl Iterator<Item = Key> {
        self.erased.iter().flat_map(|content| content.as_chunks().0).copied().map(Key::from_bytes)
    }
}

/// Appends a record whose `content` returns its kind.
fn write_record(out: &mut Vec<u8>, content: impl FnOnce(&mut Vec<u8>) -> u8) {
    let start = out.len();
    out.extend_from_slice(&[0; 5]);
    out[start] = content(out);
    let length = (out.len() - start - 5) as u32;
    out[start + 1..start + 5].copy_from_slice(&length.to_le_bytes());
}
