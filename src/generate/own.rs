//! Writes a workload as a team's warehouse would export it.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::workload::Workload;

const ROW_GROUP_ROWS: u64 = 122_880;
/// When each segment has a row, this many listeners take turns.
const SPREAD_LISTENERS: u64 = 24_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Export {
    /// Gzipped, with a listener's segments in one quoted cell
    #[default]
    Csv,
    /// Gzipped, with an array of segments
    Jsonl,
    /// With snappy, and a list of segments
    Parquet,
    /// Parquet with a row for each segment, and each listener's rows spread over the files
    ParquetRows,
}

/// One file of a day.
pub(super) struct Part<'a> {
    pub workload: &'a Workload,
    /// Which of how many files it is, and the listeners that fall to it.
    pub index: usize,
    pub count: usize,
    pub listeners: Range<u64>,
    pub progress: &'a (dyn Fn(u64) + Sync),
}

/// One row group's columns. A repetition level of 0 starts a list, and 1 goes on with it.
#[derive(Default)]
struct Group {
    ids: Vec<ByteArray>,
    ranks: Vec<u32>,
    repetition: Vec<i16>,
}

impl Export {
    pub(super) fn ending(self) -> &'static str {
        match self {
            Export::Csv => "csv.gz",
            Export::Jsonl => "jsonl.gz",
            Export::Parquet | Export::ParquetRows => "snappy.parquet",
        }
    }

    pub(super) fn write(self, part: &Part, out: &mut (dyn Write + Send)) -> io::Result<()> {
        match self {
            Export::Csv | Export::Jsonl => {
                part.write_text(self == Export::Csv, &mut io::BufWriter::with_capacity(256 << 10, out))
            }
            Export::Parquet | Export::ParquetRows => Ok(part.write_parquet(self == Export::Parquet, out)?),
        }
    }
}

impl Part<'_> {
    fn write_text(&self, is_csv: bool, out: &mut impl Write) -> io::Result<()> {
        let id_type = &self.workload.shape().id_type;
        if is_csv {
            writeln!(out, "{id_type},segments")?;
        }
        for listener in self.listeners.clone() {
            let (id, ranks) = (self.workload.id_value(listener), self.workload.segments(listener));
            let segments = Vec::from_iter(ranks.into_iter().map(|rank| self.workload.segment_id(rank)));
            match is_csv {
                true => writeln!(out, "{id},\"{}\"", segments.join(","))?,
                false => writeln!(out, "{}", serde_json::json!({ id_type.name(): id, "segments": segments }))?,
            }
            (self.progress)(1);
        }
        out.flush()
    }

    fn write_parquet(&self, has_lists: bool, out: &mut (dyn Write + Send)) -> parquet::errors::Result<()> {
        let shape = self.workload.shape();
        let segments = match has_lists {
            true => "required group segments (LIST) { repeated group list { required binary element (STRING); } }",
            false => "required binary segment (STRING);",
        };
        let schema = parse_message_type(&format!(
            "message export {{ required binary {} (STRING); {segments} }}",
            shape.id_type
        ))?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let mut file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?;
        let segment_id = |rank| ByteArray::from(self.workload.segment_id(rank));
        let segment_ids = Vec::from_iter((0..shape.segment_ids as u32).map(segment_id));
        let (all, step) =
            if has_lists { (self.listeners.clone(), ROW_GROUP_ROWS) } else { (0..shape.listeners, SPREAD_LISTENERS) };
        for first in all.clone().step_by(step as usize) {
            let listeners = first..all.end.min(first + step);
            (self.progress)((listeners.end - first) / if has_lists { 1 } else { self.count as u64 });
            let Group { ids, ranks, repetition } =
                if has_lists { self.lists(listeners) } else { self.spread(listeners) };
            let segments = Vec::from_iter(ranks.into_iter().map(|rank| segment_ids[rank as usize].clone()));
            let definition = vec![1; repetition.len()];
            let mut group = file.next_row_group()?;
            for (values, is_list) in [(ids, false), (segments, has_lists)] {
                let mut column = group.next_column()?.expect("the schema has two columns");
                let [definition, repetition] = [&definition, &repetition].map(|levels| is_list.then_some(&levels[..]));
                column.typed::<ByteArrayType>().write_batch(&values, definition, repetition)?;
                column.close()?;
            }
            group.close()?;
        }
        file.close().map(drop)
    }

    fn lists(&self, listeners: Range<u64>) -> Group {
        let mut group = Group::default();
        for listener in listeners {
            let ranks = self.workload.segments(listener);
            group.ids.push(self.workload.id_value(listener).into_bytes().into());
            group.repetition.extend((0..ranks.len()).map(|nth| i16::from(nth > 0)));
            group.ranks.extend(ranks);
        }
        group
    }

    /// Each listener's first segment of this file, then each one's second, and so on.
    fn spread(&self, listeners: Range<u64>) -> Group {
        let mut rows = vec![];
        for listener in listeners {
            let id = ByteArray::from(self.workload.id_value(listener).into_bytes());
            let ranks = self.workload.segments(listener).into_iter().skip(self.index).step_by(self.count);
            rows.extend(ranks.enumerate().map(|(nth, rank)| (nth, id.clone(), rank)));
        }
        rows.sort_by_key(|row| row.0);
        let (ids, ranks) = rows.into_iter().map(|(_, id, rank)| (id, rank)).unzip();
        Group { ids, ranks, repetition: vec![] }
    }
}
