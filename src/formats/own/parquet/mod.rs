//! A team's own Parquet files. Only the footer and the columns that are used are fetched, a row group at a time.
//!
//! The parquet crate reads the footer, the page headers and the values. Pages are unpacked here, since the crate
//! trusts the sizes that a file claims, and its gzip would replace flate2's backend. Levels and dictionary indexes are
//! decoded here too, so that a row of any length takes little memory and a repeated value is looked up only once.

mod column;
mod hybrid;
mod limits;
mod pages;
mod values;

use std::io::Read;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use xxhash_rust::xxh3::Xxh3Default;

use super::plan::{Naming, Plan, Source, shown};
use super::rows::{Context, Record, RowReader};
use crate::formats::container::{GZIP_MAGIC, foreign_format};
use crate::formats::text::{Fetched, TextError};
use column::Column;
use limits::{Allowance, VALUE_BYTES, corrupt};
use pages::Pages;
pub use pages::Ranges;
use values::Decoder;

const MAGIC: &[u8; 4] = b"PAR1";
const MAX_FOOTER_BYTES: u64 = 64 << 20;
/// The crate reads a schema by recursion, so its fields are counted first, and it is given stack for this many.
const MAX_FIELDS: usize = 5000;
const FOOTER_STACK_BYTES: usize = 64 << 20;
/// [`RowGroup::read_some`] returns to its caller after about this many values.
const VALUES_BETWEEN_PAUSES: u64 = 256 << 10;

pub struct ParquetFile<'a> {
    pub plan: Plan,
    ranges: Box<Ranges<'a>>,
    size: u64,
    metadata: ParquetMetaData,
    /// For each of the plan's steps that has a column: its place among the leaves, and how to read its values.
    columns: Vec<Option<(usize, Decoder)>>,
    allowance: Allowance,
}

/// One row group that is being read.
pub struct RowGroup<'a> {
    plan: &'a Plan,
    columns: Vec<Option<Column<'a>>>,
    rows_left: u64,
    pub rows_read: u64,
}

impl<'a> ParquetFile<'a> {
    /// Reads the footer. It refuses a file whose footer already shows that it cannot be read, or would unpack to too much.
    pub fn open(naming: Naming, ranges: Box<Ranges<'a>>, size: u64, part: &str) -> Result<ParquetFile<'a>, TextError> {
        let metadata = read_footer(&ranges, size)?;
        let schema = metadata.file_metadata().schema_descr();
        let names = Vec::from_iter(schema.root_schema().get_fields().iter().map(|field| field.name().to_owned()));
        // Unless it is told to keep their names, Snowflake calls columns _COL_0, _COL_1 and so on.
        let listed = naming.columns.in_order();
        let is_unnamed = listed.len() == names.len() && !naming.is_header(&names);
        let plan = Plan::new(naming, if is_unnamed { listed } else { &names }, part).map_err(TextError::Faulty)?;

        let column = |root: usize| {
            let leaves =
                Vec::from_iter((0..schema.num_columns()).filter(|leaf| schema.get_column_root_idx(*leaf) == root));
            let decoder =
                if let [leaf] = leaves[..] { Decoder::new(&schema.column(leaf)) } else { Err("several fields") };
            let refusal = |holds| {
                format!("the column {} holds {holds}; export text, numbers or a list of those", shown(&names[root]))
            };
            decoder.map(|decoder| (leaves[0], decoder)).map_err(|holds| TextError::Faulty(refusal(holds)))
        };
        let of_step = |(_, source): &(_, Source)| {
            if let Source::Column(root) = source { column(*root).map(Some) } else { Ok(None) }
        };
        let columns = plan.steps.iter().map(of_step).collect::<Result<_, _>>()?;
        let file = ParquetFile { plan, ranges, size, metadata, columns, allowance: Allowance::of(size) };
        file.check_claims()?;
        Ok(file)
    }

    pub fn row_groups(&self) -> usize {
        self.metadata.num_row_groups()
    }

    pub fn row_group(&self, index: usize) -> Result<RowGroup<'_>, TextError> {
        let group = self.metadata.row_group(index);
        let open = |(leaf, decoder): &'_ (usize, Decoder)| {
            let chunk = group.column(*leaf);
            let pages = Pages::open(chunk, &self.ranges, self.size, &self.allowance)?;
            Ok::<_, TextError>(Column::new(pages, chunk.column_descr(), decoder.clone(), &self.allowance))
        };
        // A group with no rows has nothing to fetch.
        let used = if group.num_rows() > 0 { &self.columns[..] } else { &[] };
        let columns = used.iter().map(|column| column.as_ref().map(open).transpose()).collect::<Result<_, _>>()?;
        Ok(RowGroup { plan: &self.plan, columns, rows_left: group.num_rows() as u64, rows_read: 0 })
    }

    fn check_claims(&self) -> Result<(), TextError> {
        let (claimed, mut rows) = (Allowance::of(self.size), 0_i64);
        for group in self.metadata.row_groups() {
            rows = rows
                .checked_add(group.num_rows())
                .filter(|_| group.num_rows() >= 0)
                .ok_or(corrupt("its rows are miscounted"))?;
            for (leaf, _) in self.columns.iter().flatten() {
                let chunk = group.columns().get(*leaf).ok_or_else(|| corrupt("a row group lacks a column"))?;
                pages::check_codec(chunk.compression())?;
                claimed.spend(chunk.uncompressed_size().max(0) as u64)?;
                claimed.spend((chunk.num_values().max(group.num_rows()) as u64).saturating_mul(VALUE_BYTES))?;
            }
        }
        if rows == self.metadata.file_metadata().num_rows() { Ok(()) } else { Err(corrupt("its rows are miscounted")) }
    }
}

impl RowGroup<'_> {
    /// Reads some rows, and returns whether there are more. Their line numbers count from the group's first row.
    #[inline(always)]
    pub fn read_some(
        &mut self,
        context: &Context,
        rows: &mut RowReader,
        mut record: impl Record,
    ) -> Result<bool, TextError> {
        let mut values = 0;
        while self.rows_left > 0 && values < VALUES_BETWEEN_PAUSES {
            for ((role, source), column) in self.plan.steps.iter().zip(&mut self.columns) {
                match (column, source) {
                    (Some(column), _) => values += column.read_row(role, context, rows)? + 8,
                    (None, Source::Constant(value)) => rows.constant(context, role, value)?,
                    (None, Source::Column(_)) => {}
                }
            }
            self.rows_left -= 1;
            self.rows_read += 1;
            rows.end_row(context, self.rows_read, &mut record);
        }
        Ok(self.rows_left > 0)
    }

    /// Checks that no column has more rows, and returns the hash of what was read.
    pub fn finish(self) -> Result<u128, TextError> {
        let mut hash = Xxh3Default::new();
        for column in self.columns.into_iter().flatten() {
            hash.update(&column.finish()?.to_le_bytes());
        }
        Ok(hash.digest128())
    }
}

fn read_footer(ranges: &Ranges, size: u64) -> Result<ParquetMetaData, TextError> {
    let fetch = |range: Range<u64>| {
        let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
        Fetched(ranges(range).map_err(|error| TextError::of_fetch(&error))?).read_to_end(&mut bytes)?;
        Ok::<_, TextError>(bytes)
    };
    let tail = fetch(size.saturating_sub(8)..size)?;
    let Some((length, _)) = tail.split_first_chunk().filter(|(_, magic)| magic == MAGIC) else {
        return Err(not_parquet(&fetch(0..size.min(512))?));
    };
    let length = u64::from(u32::from_le_bytes(*length));
    if length + 12 > size {
        return Err(corrupt("its footer is longer than the file"));
    }
    if length > MAX_FOOTER_BYTES {
        return Err(TextError::Faulty("its Parquet footer is longer than 64 MiB; split the file".into()));
    }
    let footer = fetch(size - 8 - length..size - 8)?;
    if limits::schema_fields(&footer).ok_or_else(|| corrupt("its footer does not start with a schema"))? > MAX_FIELDS {
        return Err(TextError::Faulty(format!("its schema has more than {MAX_FIELDS} fields; export fewer columns")));
    }
    let decode = || catch_unwind(AssertUnwindSafe(|| ParquetMetaDataReader::decode_metadata(&footer)));
    let decoded = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(FOOTER_STACK_BYTES).spawn_scoped(scope, decode);
        thread.map(|thread| thread.join().and_then(|caught| caught))
    });
    let no_thread = |error| TextError::Unreachable(format!("no thread could be started to read its footer: {error}"));
    match decoded.map_err(no_thread)? {
        Ok(metadata) => metadata.map_err(|error| corrupt(format!("its footer cannot be read: {error}"))),
        Err(_) => Err(corrupt("its footer cannot be read")),
    }
}

/// Why a file that starts with these bytes does not end as Parquet does.
fn not_parquet(start: &[u8]) -> TextError {
    match foreign_format(start) {
        _ if start.starts_with(b"PARE") => TextError::Faulty("it is encrypted Parquet; export it unencrypted".into()),
        _ if start.starts_with(MAGIC) || MAGIC.starts_with(start) => TextError::CutShort("the Parquet file"),
        _ if start.starts_with(&GZIP_MAGIC) => {
            TextError::Faulty("it is compressed with gzip as a whole; send the Parquet file itself".into())
        }
        Some(format) => TextError::Faulty(format!("it is {format}, not Parquet; send the Parquet file itself")),
        None => TextError::Faulty("it is not a Parquet file; if it is text, name it .csv, .tsv or .jsonl".into()),
    }
}
