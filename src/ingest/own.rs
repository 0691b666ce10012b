//! Reads a day of a team's own files. All of them go through one pipeline into one run for each id type, so a listener's
//! rows are joined wherever they lie.

use std::collections::{BTreeMap, BTreeSet};

use indicatif::ProgressBar;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3Default;

use super::arrival::Arrival;
use super::own_pieces::{Piece, Pieces};
use super::reader::{Contents, Reader, Stop, Verdict, judge};
use crate::formats::layout::is_success;
use crate::formats::own::{Context, MAX_ID_TYPES, Naming, RowReader, too_many_id_types};
use crate::formats::text::{Chunk, TextError};
use crate::model::email::ADDRESS_TYPE;
use crate::model::{Day, IdType, Key, Op, SegmentNo, Tally, printable};
use crate::settings::Full;
use crate::store::{BatchBuilder, Payload, Sorter};
use crate::system::{in_order, vectorized};

/// Records shorter than this have a segment or two. An export of those has many times more rows than listeners, and
/// would fill any budget, so it is given only a share, and spills early.
const SHORT_RECORD_BYTES: u64 = 18;
const SHORT_RECORDS_SHARE: u64 = 8;
/// A new feed's day of this size is sampled first, to number its segments by popularity. A smaller one is not worth
/// reading twice.
const SAMPLE_FROM_BYTES: u64 = 256 << 10;

/// What a piece held, beside its records.
#[derive(Default)]
struct Outcome<'a> {
    part: &'a str,
    tally: Tally,
    /// Lines, or a Parquet file's rows.
    lines: u64,
    /// What the piece adds to its file's hash.
    content: Option<u128>,
    /// It is its file's last piece.
    is_end: bool,
    /// Why the file is refused, and at which of the piece's lines.
    fault: Option<(u64, TextError)>,
}

/// One thread's state.
#[derive(Default)]
struct Worker {
    chunk: Chunk,
    rows: RowReader,
    batches: Batches,
}

#[derive(Default)]
struct Batches(Vec<(IdType, BatchBuilder)>);

/// The day's records so far. Their order makes no difference, so each thread adds its own as it goes.
struct Sorters<'a> {
    reader: &'a Reader<'a>,
    by_type: Mutex<BTreeMap<IdType, Sorter<'a>>>,
    op: Op,
    day: Day,
}

impl Reader<'_> {
    pub(super) fn own_day(&self, arrival: &Arrival, bar: &ProgressBar) -> Result<Contents, Stop> {
        let naming = Naming { columns: &self.settings.columns, id_types: &self.settings.id_types };
        let context = Context {
            naming,
            segment_ids: self.segment_ids,
            taxonomy: self.taxonomy,
            is_erased_otherwise: &|named, value| self.is_erased_otherwise(named, value),
            empty_rows_count: self.settings.full == Full::OverwriteListeners,
        };
        let files = Vec::from_iter(
            arrival.parts.iter().map(String::as_str).zip(&arrival.files).filter(|file| !is_success(file.0)),
        );
        if arrival.bytes() >= SAMPLE_FROM_BYTES && self.segment_ids.lock().count() == 0 {
            number_by_popularity(Pieces::new(naming, &ProgressBar::hidden(), files.clone()), &context)?;
        }
        let mut pieces = Pieces::new(naming, bar, files);
        let sorters = Sorters { reader: self, by_type: Mutex::default(), op: self.full_op(), day: arrival.order().day };
        let (mut tally, mut lines, mut file_hash, mut hash) = (Tally::default(), 0, Xxh3Default::new(), 0_u128);
        let workers = in_order(
            |worker: &mut Worker| pieces.next(&mut worker.chunk),
            |worker, (part, piece)| {
                let outcome = worker.read(piece, &context, &sorters).map_err(|stop| stop.within(&printable(part)))?;
                Ok(Outcome { part, tally: std::mem::take(&mut worker.rows.tally), ..outcome })
            },
            |outcome| {
                if let Some((line, fault)) = outcome.fault {
                    let place = format!("{} line {}", printable(outcome.part), lines + line);
                    return Err(Stop::from(fault).within(&place));
                }
                tally.append(outcome.tally, outcome.part, lines);
                lines += outcome.lines;
                if let Some(content) = outcome.content {
                    file_hash.update(&content.to_le_bytes());
                }
                if outcome.is_end {
                    // The files' hashes are summed, since an export that is run again gives them other names and
                    // another order.
                    hash = hash.wrapping_add(std::mem::take(&mut file_hash).digest128());
                    lines = 0;
                }
                Ok(())
            },
        )?;

        let mut payload = Payload::default();
        payload.named.extend(workers.iter().flat_map(|worker| worker.rows.named()).map(|number| number.0));
        let types_of_hashes: BTreeSet<_> = workers.into_iter().flat_map(|worker| worker.rows.types_of_hashes).collect();
        let by_type = sorters.by_type.into_inner();
        let mut unknown_types = types_of_hashes.iter().filter(|named| !named.is_named(ADDRESS_TYPE));
        let verdict = match judge(&tally) {
            // Every row has an id that cannot be read, but some have another that can.
            Verdict::Faulty(reason) if !by_type.is_empty() => Verdict::Suspect(reason),
            Verdict::Good if let Some(file) = &pieces.empty_file => {
                Verdict::Suspect(format!("{file} has no rows and no header, as if its export had failed"))
            }
            Verdict::Good => {
                unknown_types.find_map(|named| self.unfindable_type(named)).map_or(Verdict::Good, Verdict::Suspect)
            }
            verdict => verdict,
        };
        let id_types = by_type.keys().cloned().collect();
        for (id_type, sorter) in by_type {
            payload.runs.push((id_type, sorter.finish()?));
        }
        let (hash, columns) = (format!("{hash:032x}"), pieces.columns);
        Ok(Contents { hash, tally, payload, id_types, columns, verdict, ..Contents::default() })
    }
}

/// Gives a new feed's most named segments the lowest numbers, going by the day's first piece. Whatever is wrong with
/// that piece is reported when it is read again.
fn number_by_popularity(mut pieces: Pieces, context: &Context) -> Result<(), Stop> {
    let (as_met, mut chunk, mut rows, mut named) = (Mutex::default(), Chunk::default(), RowReader::default(), vec![]);
    let sample = Context { segment_ids: &as_met, ..*context };
    let record = |_: &IdType, _, numbers: &[SegmentNo]| named.extend_from_slice(numbers);
    match pieces.next(&mut chunk)? {
        Some((_, Piece::Text { layout, start, .. })) => {
            _ = layout.read(&chunk.text()[start..], &sample, &mut rows, record)
        }
        Some((_, Piece::RowGroup(file, index))) => {
            _ = file.row_group(index).and_then(|mut group| group.read_some(&sample, &mut rows, record));
        }
        _ => {}
    }
    Ok(context.segment_ids.lock().intern_by_popularity(&as_met.into_inner(), &named)?)
}

impl Worker {
    fn read<'a>(&mut self, piece: Piece, context: &Context, sorters: &Sorters) -> Result<Outcome<'a>, Stop> {
        let Worker { chunk, rows, batches } = self;
        match piece {
            Piece::Text { layout, start, skipped_lines } => {
                let text = &chunk.text()[start..];
                let read = vectorized(
                    #[inline(always)]
                    || layout.read(text, context, rows, batches.recorder(sorters)),
                );
                sorters.take(rows, batches)?;
                // Lines were counted from `start`.
                let found = std::mem::take(&mut rows.tally);
                rows.tally.append(found, "", skipped_lines);
                Ok(match read {
                    Ok(lines) => Outcome { lines: skipped_lines + lines, ..Outcome::default() },
                    Err((line, fault)) => Outcome { fault: Some((skipped_lines + line, fault)), ..Outcome::default() },
                })
            }
            Piece::RowGroup(file, index) => {
                let (mut group, mut has_more) = (file.row_group(index)?, true);
                while has_more {
                    has_more = vectorized(
                        #[inline(always)]
                        || group.read_some(context, rows, batches.recorder(sorters)),
                    )?;
                    sorters.take(rows, batches)?;
                }
                Ok(Outcome { lines: group.rows_read, content: Some(group.finish()?), ..Outcome::default() })
            }
            Piece::End { content } => Ok(Outcome { content: Some(content), is_end: true, ..Outcome::default() }),
        }
    }
}

impl Batches {
    #[inline(always)]
    fn recorder(&mut self, &Sorters { op, day, .. }: &Sorters) -> impl FnMut(&IdType, Key, &[SegmentNo]) + use<'_> {
        #[inline(always)]
        move |id_type, key, numbers| {
            let place = self.0.iter().position(|(known, _)| known == id_type).unwrap_or_else(|| {
                self.0.push((id_type.clone(), BatchBuilder::default()));
                self.0.len() - 1
            });
            self.0[place].1.push(key, op, day, numbers);
        }
    }
}

impl<'a> Sorters<'a> {
    /// Takes all that a thread has read. The id types share one budget.
    fn take(&self, rows: &mut RowReader, batches: &mut Batches) -> Result<(), Stop> {
        rows.flush(&mut batches.recorder(self));
        let Reader { folder, opt_outs, may_hold, sort_bytes, .. } = *self.reader;
        for (id_type, builder) in batches.0.iter_mut().filter(|(_, builder)| !builder.is_empty()) {
            let (batch, mut by_type) = (builder.take(), self.by_type.lock());
            by_type
                .entry(id_type.clone())
                .or_insert_with(|| Sorter::new(folder, opt_outs, sort_bytes, None).onto(id_type, may_hold))
                .push(batch)?;
            if by_type.len() > MAX_ID_TYPES {
                return Err(too_many_id_types().into());
            }
            let sum = |held: fn(&Sorter<'a>) -> u64| by_type.values().map(held).sum::<u64>();
            let (bytes, records) = (sum(Sorter::held_bytes), sum(Sorter::held_records));
            let are_short = bytes < records * SHORT_RECORD_BYTES;
            let budget_bytes = if are_short { sort_bytes / SHORT_RECORDS_SHARE } else { sort_bytes };
            if bytes > budget_bytes
                && let Some(largest) = by_type.values_mut().max_by_key(|sorter| sorter.held_bytes())
            {
                largest.spill()?;
            }
        }
        Ok(())
    }
}
