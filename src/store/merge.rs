//! Streams a table and runs into a new table.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use super::disk::Folder;
use super::envelope::{FileKind, Stored};
use super::error::{Result, StoreError};
use super::gather::{Gather, Item};
use super::history::Run;
use super::opt_outs::OptOuts;
use super::pack::{KeyRange, Pack};
use super::pack_writer::{Outline, range_bits, write_pack};
use crate::model::{Coded, Day, Effect, Entry, Op};
use crate::system::in_order;

/// What one run did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    pub added: u64,
    pub changed: u64,
}

/// A table and runs, opened to be applied in order.
pub(super) struct Merge {
    /// The runs, and then the table if there is one.
    packs: Vec<Pack>,
    /// For each run: what is dated before this had expired when it came.
    cutoffs: Vec<Day>,
    /// The day of the last run that replaces all. What is dated before it counts as expired.
    floor: Day,
    ttl_days: u16,
    outline: Outline,
}

impl Merge {
    pub fn open(folder: &Folder, table: Option<&Stored>, runs: &[&Run], ttl_days: u16) -> Result<Merge> {
        let files = || runs.iter().map(|run| &run.file).chain(table);
        let (mut floor, mut floor_before) = (Day::default(), Day::default());
        let mut cutoffs = Vec::with_capacity(runs.len());
        for run in runs {
            if run.floor && run.order.day > floor {
                floor_before = floor;
                floor = run.order.day;
            }
            // A full file's own floor is no reason to count the listeners that it names as new.
            let floor_met = if run.floor { floor_before } else { floor };
            cutoffs.push(run.order.day.minus(ttl_days).max(floor_met));
        }
        let (max_keys, bytes) = files().fold((0, 0), |(keys, bytes), file| (keys + file.keys(), bytes + file.bytes));
        let outline = Outline {
            kind: FileKind::Table,
            max_keys,
            range_bits: range_bits(bytes),
            usual: (usual_day(files()), Op::Set),
        };
        let packs = files().map(|file| Pack::open(folder, file)).collect::<Result<_>>()?;
        Ok(Merge { packs, cutoffs, floor, ttl_days, outline })
    }

    /// Writes the table, without opt-outs and what had expired by `horizon`. It also returns what each run did.
    pub fn write(&self, folder: &Folder, horizon: Day, opt_outs: &OptOuts) -> Result<(Stored, Vec<Effects>)> {
        let cutoff = horizon.minus(self.ttl_days).max(self.floor);
        let outline = Outline { max_keys: self.about_keys(), ..self.outline };
        let (table, states) =
            write_pack(folder, outline, |state: &mut (Gather, Entry, Vec<Effects>), range, section| {
                let (gather, entry, effects) = state;
                effects.resize(self.cutoffs.len(), Effects::default());
                gather.push_packs(&self.packs, range);
                gather.drain(range, |key, items| {
                    if !opt_outs.contains(key) {
                        self.apply(items, entry, |run, effect| effects[run] += effect);
                        entry.expire(cutoff);
                        section.push(key, entry.coded());
                    }
                });
            })?;
        let mut effects = vec![Effects::default(); self.cutoffs.len()];
        for (_, _, of_thread) in states {
            for (sum, part) in effects.iter_mut().zip(of_thread) {
                *sum += part;
            }
        }
        Ok((table, effects))
    }

    /// Counts the listeners who are unexpired on `day`. It returns how many of them no pack of `named` has, and how
    /// many there are in all.
    pub fn count_unnamed(&self, named: &[Pack], day: Day) -> (u64, u64) {
        let cutoff = day.minus(self.ttl_days).max(self.floor);
        let mut ranges = KeyRange::split(self.outline.range_bits);
        let states = in_order(
            |_| Ok::<_, StoreError>(ranges.next()),
            |(gather, entry, (unnamed, all)): &mut (Gather, Entry, (u64, u64)), range| {
                gather.push_packs(&self.packs, range);
                gather.drain(range, |key, items| {
                    self.apply(items, entry, |_, _| ());
                    if entry.newest() >= Some(cutoff) {
                        *all += 1;
                        *unnamed += u64::from(named.iter().all(|pack| pack.get(key).is_none()));
                    }
                });
                Ok(())
            },
            Ok,
        );
        states.into_iter().flatten().fold((0, 0), |sum, (_, _, counts)| (sum.0 + counts.0, sum.1 + counts.1))
    }

    /// Estimates how many distinct keys the inputs have, since they may share most of them. Keys are uniform, so the
    /// first range is a fair sample.
    fn about_keys(&self) -> u64 {
        let (range, mut gather, mut keys) =
            (KeyRange { bits: self.outline.range_bits, index: 0 }, Gather::default(), 0);
        if range.bits < 4 {
            return self.outline.max_keys;
        }
        gather.push_packs(&self.packs, range);
        gather.drain(range, |_, _| keys += 1);
        // The margin is for a small sample, such as a few listeners with very many segments give.
        self.outline.max_keys.min((keys + keys / 8 + 64) << range.bits)
    }

    /// Sets `entry` to what the table has for one key, and applies the runs' records to it. `done` is told each run's
    /// index and what it did.
    #[inline(always)]
    fn apply<'a>(&self, mut items: &[Item<'a>], entry: &mut Entry<'a>, mut done: impl FnMut(usize, Effect)) {
        let in_table = items.last().is_some_and(|item| item.source == self.cutoffs.len());
        entry.reset(if in_table {
            items.split_off_last().map(|item| item.coded).unwrap_or_default()
        } else {
            Coded::default()
        });
        items.iter().for_each(|item| done(item.source, entry.apply(item.coded, self.cutoffs[item.source])));
    }
}

/// Writes a table or run again without opt-outs, dropping nothing else. One that has none is left as it is.
pub(super) fn scrub(folder: &Folder, file: &Stored, kind: FileKind, opt_outs: &OptOuts) -> Result<Stored> {
    let pack = Pack::open(folder, file)?;
    let range_bits = range_bits(file.bytes);
    if !opt_outs.overlaps(&pack, file.keys()) {
        return Ok(file.clone());
    }
    let (clean, _) = write_pack(
        folder,
        Outline { kind, max_keys: file.keys(), range_bits, usual: pack.usual() },
        |(): &mut (), range, section| {
            pack.for_each(range, |key, coded| {
                if !opt_outs.contains(key) {
                    section.push(key, coded);
                }
            });
        },
    )?;
    Ok(clean)
}

/// The day that most of the listeners in these files will have. A day's runs usually name again those whom the earlier
/// days had, so the newest day wins if it has at least half as many listeners as the largest.
fn usual_day<'a>(files: impl Iterator<Item = &'a Stored>) -> Day {
    let mut days = BTreeMap::<Day, u64>::new();
    files.flat_map(|file| &file.days).for_each(|(day, count)| *days.entry(*day).or_default() += count);
    let most = days.values().copied().max().unwrap_or(0);
    days.into_iter().rfind(|(_, count)| 2 * count >= most).map(|(day, _)| day).unwrap_or_default()
}

impl AddAssign<Effect> for Effects {
    #[inline]
    fn add_assign(&mut self, effect: Effect) {
        self.added += u64::from(effect == Effect::Added);
        self.changed += u64::from(effect == Effect::Changed);
    }
}

impl AddAssign for Effects {
    fn add_assign(&mut self, other: Effects) {
        self.added += other.added;
        self.changed += other.changed;
    }
}
