//! Who made which admin change, when and why.
//!
//! An entry travels in a chunk of the log, and a snapshot moves it to a file named `DAY-WRITER-NUMBER`. Only the process
//! that began a file adds to it. So of two copies the longer is the newer, and two servers' audits are joined by taking
//! all of their files. An entry may be in several files, and is listed once.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::disk::{self, Folder};
use super::envelope::{self, FileKind};
use super::error::{At, Result};
use super::paths::AUDIT;
use crate::model::{Clock, Day, Second};
use crate::system;

const KEPT_DAYS: u16 = 731;
/// A file also stays until this many later months have entries, so that a jump of the clock removes nothing.
const KEPT_MONTHS: usize = 24;
/// A file is written and published whole each time it grows, so one of this size is left as it is.
const FULL_FILE_BYTES: usize = 256 << 10;
const DAY_CHARS: usize = "YYYY-MM-DD".len();
const MONTH_CHARS: usize = "YYYY-MM".len();

/// An admin's change. None of it may be a listener's id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Act {
    pub caller: String,
    pub action: String,
    /// What was changed, such as a delivery's path or a count of ids.
    pub subject: String,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditEntry {
    pub id: AuditId,
    /// An entry is recorded before its change is tried. If that is refused, a second entry with no act takes it back.
    pub act: Option<Act>,
}

/// Entries are listed in the order of these.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AuditId {
    pub time: Second,
    /// The number of the log's last chunk by then, which orders the entries of one second across a restart.
    pub after_chunk: u64,
    /// The process that made the entry, and how many it had made.
    pub writer: String,
    pub number: u64,
}

pub struct Audit {
    data: PathBuf,
    writer: String,
    clock: Clock,
    last_number: Mutex<u64>,
    /// The entries that are in chunks, and may be in no file.
    unfiled: Mutex<Vec<AuditEntry>>,
    /// Held while a file is written.
    newest: Mutex<NewestFile>,
}

/// The file that this process wrote last.
#[derive(Clone, Default)]
struct NewestFile {
    day: Day,
    number: u64,
    lines: Vec<u8>,
}

impl Audit {
    /// Visits the changes of the last two years that come after `after`, oldest first, until `visit` returns `false`.
    /// It returns why any file on the way could not be read.
    pub fn list(&self, after: &AuditId, mut visit: impl FnMut(AuditId, Act) -> bool) -> Vec<String> {
        // These are taken first, since a snapshot may file them at any moment.
        let unfiled = self.unfiled.lock().clone();
        let mut days = BTreeMap::<String, (Vec<String>, Vec<AuditEntry>)>::new();
        for name in self.files().into_keys() {
            days.entry(name[..DAY_CHARS].to_owned()).or_default().0.push(name);
        }
        for entry in unfiled {
            days.entry(entry.id.time.day().to_string()).or_default().1.push(entry);
        }
        let (first_day, mut faults) = (after.time.day().max(self.clock.today().minus(KEPT_DAYS)), vec![]);
        for (names, mut entries) in days.split_off(&first_day.to_string()).into_values() {
            for name in names {
                match read(&self.path(&name)) {
                    Ok(filed) => entries.extend(filed),
                    Err(error) => faults.push(error.to_string()),
                }
            }
            // An entry that takes another back sorts before it, and so is the one that stays.
            entries.sort_by(|a, b| (&a.id, a.act.is_some()).cmp(&(&b.id, b.act.is_some())));
            entries.dedup_by(|a, b| a.id == b.id);
            for AuditEntry { id, act } in entries {
                if let Some(act) = act.filter(|_| id > *after)
                    && !visit(id, act)
                {
                    return faults;
                }
            }
        }
        faults
    }

    /// The size of each of its files, by name.
    pub fn files(&self) -> BTreeMap<String, u64> {
        files(&self.data)
    }

    /// The name of the file at this path, if it is one of an audit.
    pub fn file_at(path: &str) -> Option<&str> {
        path.strip_prefix(AUDIT)?.strip_prefix('/').filter(|name| is_name(name))
    }

    /// Those of these files that need not be kept any longer.
    pub fn expired<'a>(&self, names: impl Iterator<Item = &'a str>) -> BTreeSet<&'a str> {
        let names = BTreeSet::from_iter(names);
        let months = BTreeSet::from_iter(names.iter().map(|name| &name[..MONTH_CHARS]));
        let Some(first_month) = months.into_iter().rev().nth(KEPT_MONTHS - 1) else { return BTreeSet::new() };
        let first_day = self.clock.today().minus(KEPT_DAYS).to_string();
        names.into_iter().take_while(|name| *name < first_month && **name < *first_day).collect()
    }

    /// Opens a file to be published, and checks it so that damage is not spread.
    pub fn open_file(&self, name: &str) -> Result<File> {
        let path = self.path(name);
        let file = File::open(&path).at("read", &path)?;
        envelope::check(&system::map(&file).at("read", &path)?, &path).map(|_| file)
    }

    /// Checks the bytes of a file, which came from `source`.
    pub fn check(bytes: &[u8], source: &Path) -> Result<()> {
        envelope::check(bytes, source).map(drop)
    }

    /// Stores a published file, which came from `source`. It can be fetched again, so its name need not be synced.
    pub fn take_file(&self, name: &str, bytes: &[u8], source: &Path) -> Result<()> {
        Audit::check(bytes, source)?;
        disk::replace(&self.data.join(AUDIT), name, bytes).map(drop)
    }

    /// Removes the files that are damaged, if they are among `published` and so can be fetched again.
    pub fn discard_damaged(&self, published: impl Fn(&str) -> bool) {
        let folder = Folder::new(self.data.join(AUDIT));
        for name in self.files().into_keys().filter(|name| published(name)) {
            if disk::read_sealed(&self.path(&name)).is_err_and(|error| error.is_loss()) {
                folder.discard(&name);
            }
        }
    }

    /// It removes what a crash left behind.
    pub(super) fn open(data: &Path, writer: String, clock: Clock) -> Audit {
        let folder = Folder::new(data.join(AUDIT));
        folder.names().filter(|name| name.starts_with(disk::TEMPORARY_PREFIX)).for_each(|name| folder.discard(&name));
        let (last_number, unfiled, newest) = Default::default();
        Audit { data: data.to_owned(), writer, clock, last_number, unfiled, newest }
    }

    pub(super) fn next_id(&self, after_chunk: u64) -> AuditId {
        let mut number = self.last_number.lock();
        *number += 1;
        AuditId { time: self.clock.now(), after_chunk, writer: self.writer.clone(), number: *number }
    }

    /// A replica keeps no audit.
    pub(super) fn forget_unfiled(&self) {
        self.unfiled.lock().clear();
    }

    pub(super) fn add<'a>(&self, entries: impl Iterator<Item = &'a AuditEntry>) {
        self.unfiled.lock().extend(entries.cloned());
    }

    /// Moves the entries so far to files, durably, and removes the files that have expired.
    pub fn file(&self) -> Result<()> {
        let (mut newest, folder) = (self.newest.lock(), Folder::new(self.data.join(AUDIT)));
        let entries = self.unfiled.lock().clone();
        if entries.is_empty() {
            return Ok(());
        }
        for of_day in entries.chunk_by(|a, b| a.id.time.day() == b.id.time.day()) {
            let day = of_day[0].id.time.day();
            if newest.day != day || newest.lines.len() >= FULL_FILE_BYTES {
                *newest = NewestFile { day, number: newest.number + 1, lines: vec![] };
            }
            let lines = [&newest.lines[..], &AuditEntry::encode(of_day)].concat();
            let name = format!("{day}-{}-{}", self.writer, newest.number);
            disk::replace(folder.path(), &name, &FileKind::Audit.seal(&lines))?;
            disk::sync_files(&[self.path(&name)])?;
            newest.lines = lines;
        }
        self.unfiled.lock().drain(..entries.len());
        for name in self.expired(self.files().keys().map(String::as_str)) {
            folder.discard(name);
        }
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.data.join(AUDIT).join(name)
    }
}

impl AuditEntry {
    /// The entry that takes this one back.
    pub fn retraction(&self) -> AuditEntry {
        AuditEntry { id: self.id.clone(), act: None }
    }

    /// One line of JSON for each.
    pub(super) fn encode(entries: &[AuditEntry]) -> Vec<u8> {
        entries.iter().flat_map(|entry| envelope::to_json(entry).into_iter().chain(*b"\n")).collect()
    }

    pub(super) fn decode(lines: &[u8], source: &Path) -> Result<Vec<AuditEntry>> {
        lines.split_inclusive(|byte| *byte == b'\n').map(|line| envelope::from_json(line, source)).collect()
    }
}

/// The size of each of the audit's files in a data folder, by name.
pub(super) fn files(data: &Path) -> BTreeMap<String, u64> {
    let folder = Folder::new(data.join(AUDIT));
    let with_size = |name: String| Some((name.clone(), folder.path().join(name).metadata().ok()?.len()));
    folder.names().filter(|name| is_name(name)).filter_map(with_size).collect()
}

pub(super) fn read(path: &Path) -> Result<Vec<AuditEntry>> {
    AuditEntry::decode(envelope::body(&disk::read_sealed(path)?), path)
}

/// A name may come from a bucket and become a path, so it must be one that an audit gives.
fn is_name(name: &str) -> bool {
    name.len() > DAY_CHARS && name.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY_S: i64 = 86_400;

    #[test]
    fn entries_stay_for_two_years_and_outlast_a_jump_of_the_clock() {
        let (data, clock) = (tempfile::tempdir().unwrap(), Clock::fixed(20_000 * DAY_S));
        let audit = Audit::open(data.path(), "ab".into(), clock.clone());
        let record = |day: i64| {
            clock.set((20_000 + day) * DAY_S);
            audit.add(
                [AuditEntry { id: audit.next_id(0), act: Some(Act { subject: day.to_string(), ..Act::default() }) }]
                    .iter(),
            );
            audit.file().unwrap();
        };
        let listed = || {
            let mut subjects = vec![];
            let faults = audit.list(&AuditId::default(), |_, act| {
                subjects.push(act.subject);
                true
            });
            assert_eq!(faults, [""; 0]);
            subjects
        };
        [0, 5000, 1].into_iter().for_each(record);
        assert_eq!(listed(), ["0", "1", "5000"]);

        (1..=40).for_each(|month| record(month * 25));
        assert_eq!(listed()[0], "275");
        assert_eq!(audit.files().keys().next().unwrap()[..DAY_CHARS], *Day::of_unix_s(20_275 * DAY_S).to_string());
    }
}
