//! Reads a day of a team's own files. All of them go through one pipeline into one run for each id type, so a listener's
//! rows are joined wherever they lie.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indicatif::ProgressBar;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3Default;

use super::arrival::Arrival;
use super::reader::{Contents, FileColumns, Reader, Stop, Verdict, fetch, judge};
use crate::bucket::{Bucket, Object};
use crate::formats::layout::is_success;
use crate::formats::own::{
    Context, Delimited, Format, JsonLines, MAX_ID_TYPES, Naming, ParquetFile, Plan, RowReader, too_many_id_types,
};
use crate::formats::text::{Chunk, Text, TextError, allowance};
use crate::model::email::ADDRESS_TYPE;
use crate::model::{Day, IdType, Key, Op, SegmentNo, Tally, printable};
use crate::settings::Full;
use crate::store::{BatchBuilder, Payload, Sorter};
use crate::system::{in_order, vectorized};

/// Hands out the day's files in pieces.
struct Pieces<'a> {
    naming: Naming<'a>,
    bar: &'a ProgressBar,
    files: std::vec::IntoIter<(&'a str, &'a (Bucket, Object))>,
    open: Option<(&'a str, Open<'a>)>,
    /// How each kind of file was understood, under the first such file's name.
    columns: Vec<FileColumns>,
}

enum Open<'a> {
    /// Its layout is known once some text has been read.
    Text(Box<Text<'a>>, Format, Option<Arc<TextLayout>>),
    /// With the next row group.
    Parquet(Arc<ParquetFile<'a>>, usize),
}

enum TextLayout {
    Delimited(Delimited),
    JsonLines(JsonLines),
}

enum Piece<'a> {
    /// The thread's chunk, from `start` on. `skipped_lines` come before that in it.
    Text {
        layout: Arc<TextLayout>,
        start: usize,
        skipped_lines: u64,
    },
    RowGroup(Arc<ParquetFile<'a>>, usize),
    /// A file has no more. `content` is the hash of what no piece has had, and of how the file was understood.
    End {
        content: u128,
    },
}

/// What a piece held, beside its records.
#[derive(Default)]
struct Outcome<'a> {
    part: &'a str,
    tally: Tally,
    /// Lines, or a Parquet file's rows.
    lines: u64,
    content: Option<u128>,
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
        let mut pieces = Pieces { naming, bar, files: files.into_iter(), open: None, columns: vec![] };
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
                    return Err(Stop::from(fault).within(&format!(
                        "{} line {}",
                        printable(outcome.part),
                        lines + line
                    )));
                }
                tally.append(outcome.tally, outcome.part, lines);
                lines += outcome.lines;
                outcome.content.iter().for_each(|content| file_hash.update(&content.to_le_bytes()));
                if outcome.is_end {
                    // A sum, since an export that is run again gives the same files other names.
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

impl<'a> Pieces<'a> {
    /// A piece of text is left in `chunk`.
    fn next(&mut self, chunk: &mut Chunk) -> Result<Option<(&'a str, Piece<'a>)>, Stop> {
        let (part, mut open) = match self.open.take() {
            Some(open) => open,
            None => match self.files.next() {
                Some((part, file)) => (part, self.open(part, file).map_err(|stop| stop.within(&printable(part)))?),
                None => return Ok(None),
            },
        };
        let piece = match &mut open {
            Open::Text(text, format, layout) => self
                .next_text(part, text, *format, layout, chunk)
                .map_err(|error| Stop::from(error).within(&printable(part)))?,
            Open::Parquet(file, next) if *next == file.row_groups() => self.end(part, Some(&file.plan), 0),
            Open::Parquet(file, next) => Piece::RowGroup(file.clone(), std::mem::replace(next, *next + 1)),
        };
        if !matches!(piece, Piece::End { .. }) {
            self.open = Some((part, open));
        }
        Ok(Some((part, piece)))
    }

    fn open(&self, part: &str, file: &'a (Bucket, Object)) -> Result<Open<'a>, Stop> {
        let ((bucket, object), bar) = (file, self.bar);
        let format =
            Format::of(part.rsplit('/').next().unwrap_or(part)).expect("a day has only files of known formats");
        if format == Format::Parquet {
            let ranges = Box::new(move |range| Ok(Box::new(bar.wrap_read(bucket.read_range(object, range)?)) as _));
            return Ok(Open::Parquet(Arc::new(ParquetFile::open(self.naming, ranges, object.size, part)?), 0));
        }
        Ok(Open::Text(Box::new(Text::open_zstd_too(part, fetch(file, bar)?, allowance(object.size))?), format, None))
    }

    fn next_text(
        &mut self,
        part: &str,
        text: &mut Text,
        format: Format,
        known: &mut Option<Arc<TextLayout>>,
        chunk: &mut Chunk,
    ) -> Result<Piece<'a>, TextError> {
        let (mut start, mut skipped_lines) = (0, 0);
        let layout = loop {
            if !text.next_chunk(chunk)? {
                return Ok(self.end(part, known.as_deref().map(TextLayout::plan), text.content()));
            }
            if let Some(layout) = known {
                break layout.clone();
            }
            let found = match format {
                Format::Delimited(usual) => {
                    Delimited::find(self.naming, chunk.text(), usual, part)?.map(TextLayout::Delimited)
                }
                _ => JsonLines::find(self.naming, chunk.text(), part)?.map(TextLayout::JsonLines),
            };
            if let Some(TextLayout::Delimited(delimited)) = &found {
                start = delimited.start;
                skipped_lines += delimited.title_lines;
            }
            match found {
                Some(layout) => break known.insert(Arc::new(layout)).clone(),
                None => skipped_lines += crate::formats::cells::lines(chunk.text()).count() as u64,
            }
        };
        // A chunk with no whole row is left as it is, and reading it finds the quote that is not closed.
        if let TextLayout::Delimited(delimited) = &*layout
            && let whole @ 1.. = start + delimited.whole_rows(&chunk.text()[start..])
        {
            text.give_back(chunk, whole);
        }
        Ok(Piece::Text { layout, start, skipped_lines })
    }

    fn end(&mut self, part: &str, plan: Option<&Plan>, content: u128) -> Piece<'a> {
        let mut hash = Xxh3Default::new();
        hash.update(&content.to_le_bytes());
        if let Some(plan) = plan {
            hash.update(plan.fingerprint().as_bytes());
            match self.columns.iter_mut().find(|known| known.columns == plan.uses) {
                Some(known) => known.alike += 1,
                None => self.columns.push(FileColumns { file: part.to_owned(), alike: 0, columns: plan.uses.clone() }),
            }
        }
        Piece::End { content: hash.digest128() }
    }
}

impl TextLayout {
    fn plan(&self) -> &Plan {
        match self {
            TextLayout::Delimited(layout) => &layout.plan,
            TextLayout::JsonLines(layout) => &layout.plan,
        }
    }
}

impl Worker {
    fn read<'a>(&mut self, piece: Piece, context: &Context, sorters: &Sorters) -> Result<Outcome<'a>, Stop> {
        let Worker { chunk, rows, batches } = self;
        match piece {
            Piece::Text { layout, start, skipped_lines } => {
                let text = &chunk.text()[start..];
                let read = vectorized(
                    #[inline(always)]
                    || {
                        let record = batches.recorder(sorters);
                        match &*layout {
                            TextLayout::Delimited(layout) => layout.read(text, context, rows, record),
                            TextLayout::JsonLines(layout) => layout.read(text, context, rows, record),
                        }
                    },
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

impl Sorters<'_> {
    /// Takes all that a thread has read. The id types share one budget.
    fn take(&self, rows: &mut RowReader, batches: &mut Batches) -> Result<(), Stop> {
        rows.flush(&mut batches.recorder(self));
        let Reader { folder, opt_outs, sort_bytes, .. } = *self.reader;
        for (id_type, builder) in batches.0.iter_mut().filter(|(_, builder)| !builder.is_empty()) {
            let (batch, mut by_type) = (builder.take(), self.by_type.lock());
            by_type
                .entry(id_type.clone())
                .or_insert_with(|| Sorter::new(folder, opt_outs, sort_bytes, None))
                .push(batch)?;
            if by_type.len() > MAX_ID_TYPES {
                return Err(too_many_id_types().into());
            }
            if by_type.values().map(Sorter::held_bytes).sum::<u64>() > sort_bytes {
                by_type.values_mut().max_by_key(|sorter| sorter.held_bytes()).map(Sorter::spill).transpose()?;
            }
        }
        Ok(())
    }
}
