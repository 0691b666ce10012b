//! Opens the files of a team's own day one after another, and cuts them into pieces that threads can read side by side.

use std::sync::Arc;

use indicatif::ProgressBar;
use xxhash_rust::xxh3::Xxh3Default;

use super::reader::{FileColumns, Stop, fetch};
use crate::bucket::{Bucket, Object};
use crate::formats::cells::lines;
use crate::formats::own::{
    Context, Delimited, Format, JsonLines, Naming, ParquetFile, Plan, Record, RowReader, is_made_by_machine,
};
use crate::formats::text::{Chunk, Text, TextError, allowance};
use crate::model::printable;

/// Hands out the day's files in pieces.
pub(super) struct Pieces<'a> {
    naming: Naming<'a>,
    bar: &'a ProgressBar,
    files: std::vec::IntoIter<(&'a str, &'a (Bucket, Object))>,
    open: Option<(&'a str, Open<'a>)>,
    /// How each kind of file was understood, under the first such file's name.
    pub columns: Vec<FileColumns>,
    /// A file that has not even a header, and whose name may be a segment's. It makes the day suspect.
    pub empty_file: Option<String>,
}

enum Open<'a> {
    /// Its layout is known once some text has been read.
    Text(Box<Text<'a>>, Format, Option<Arc<TextLayout>>),
    /// With the next row group.
    Parquet(Arc<ParquetFile<'a>>, usize),
}

pub(super) enum TextLayout {
    Delimited(Delimited),
    JsonLines(JsonLines),
}

pub(super) enum Piece<'a> {
    /// The thread's chunk, from `start` on. `skipped_lines` come before that in it.
    Text {
        layout: Arc<TextLayout>,
        start: usize,
        skipped_lines: u64,
    },
    RowGroup(Arc<ParquetFile<'a>>, usize),
    /// The end of a file. `content` is the hash of how the file was understood and of its text. Parquet has no text,
    /// and each of its row groups gives a hash of its own.
    End {
        content: u128,
    },
}

impl<'a> Pieces<'a> {
    pub fn new(naming: Naming<'a>, bar: &'a ProgressBar, files: Vec<(&'a str, &'a (Bucket, Object))>) -> Pieces<'a> {
        Pieces { naming, bar, files: files.into_iter(), open: None, columns: vec![], empty_file: None }
    }

    /// The next piece, with its file's path below the day's folder. The bytes of a piece of text are left in `chunk`.
    pub fn next(&mut self, chunk: &mut Chunk) -> Result<Option<(&'a str, Piece<'a>)>, Stop> {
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
            Open::Parquet(file, next) => {
                let piece = Piece::RowGroup(file.clone(), *next);
                *next += 1;
                piece
            }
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
        if format == Format::Foreign {
            return Err(Stop::Faulty("its format is not read; save it as CSV, JSON Lines or Parquet".into()));
        }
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
                None => skipped_lines += lines(chunk.text()).count() as u64,
            }
        };
        // A quoted cell can span lines, so what follows the last whole row is given back for the next chunk. A chunk
        // with no whole row is left as it is, and reading it finds the quote that is not closed.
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
        } else if !is_made_by_machine(part.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or(part)) {
            self.empty_file = Some(printable(part).into_owned());
        }
        Piece::End { content: hash.digest128() }
    }
}

impl TextLayout {
    #[inline(always)]
    pub fn read(
        &self,
        text: &[u8],
        context: &Context,
        rows: &mut RowReader,
        record: impl Record,
    ) -> Result<u64, (u64, TextError)> {
        match self {
            TextLayout::Delimited(layout) => layout.read(text, context, rows, record),
            TextLayout::JsonLines(layout) => layout.read(text, context, rows, record),
        }
    }

    fn plan(&self) -> &Plan {
        match self {
            TextLayout::Delimited(layout) => &layout.plan,
            TextLayout::JsonLines(layout) => &layout.plan,
        }
    }
}
