//! Decodes a page's values, and writes each as the text that a CSV file would have for it.

use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{ConvertedType, Encoding, LogicalType, Repetition, Type as Physical};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, FloatType, Int32Type, Int64Type};
use parquet::errors::ParquetError;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor, ColumnPath, Type};

use super::limits::{MAX_PAGE_BYTES, MAX_SPELT_VALUES, corrupt, large_page, skip_deltas};
use crate::formats::text::TextError;
use crate::model::is_text;

/// Values as text, end to end.
#[derive(Default)]
pub struct Texts {
    /// Eight zeros follow the last value, since `RowReader::cell` is quicker when it can read past a cell's end.
    pub bytes: Vec<u8>,
    /// Where each starts, and where the last ends.
    starts: Vec<u32>,
}

/// Reads one column's values.
#[derive(Clone)]
pub struct Decoder {
    /// The column as if it had no nulls and no lists.
    flat: ColumnDescPtr,
    meaning: Meaning,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Meaning {
    Plain,
    Unsigned,
    /// With how many digits follow its point.
    Decimal(u32),
    Uuid,
    /// Bytes that are not said to be text.
    Binary,
}

struct OnePage(Option<Page>);

impl Texts {
    pub fn count(&self) -> usize {
        self.starts.len().saturating_sub(1)
    }

    #[inline(always)]
    pub fn range(&self, index: usize) -> Range<usize> {
        self.starts[index] as usize..self.starts[index + 1] as usize
    }
}

impl Decoder {
    /// An error says what the column holds that can be neither an id nor a segment id.
    pub fn new(column: &ColumnDescriptor) -> Result<Decoder, &'static str> {
        use ConvertedType::*;
        let meaning = match (column.physical_type(), column.converted_type(), column.logical_type_ref()) {
            (Physical::BOOLEAN, ..) => return Err("true and false"),
            (Physical::INT96, ..)
            | (_, DATE | TIME_MILLIS | TIME_MICROS | TIMESTAMP_MILLIS | TIMESTAMP_MICROS | INTERVAL, _)
            | (_, _, Some(LogicalType::Time { .. } | LogicalType::Timestamp { .. })) => return Err("dates or times"),
            (_, _, Some(LogicalType::Float16)) => return Err("16-bit fractions"),
            (_, _, Some(LogicalType::Uuid)) => Meaning::Uuid,
            (_, DECIMAL, _) => Meaning::Decimal(column.type_scale().clamp(0, 38) as u32),
            (_, UINT_8 | UINT_16 | UINT_32 | UINT_64, _) => Meaning::Unsigned,
            (Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY, NONE, None) => Meaning::Binary,
            _ => Meaning::Plain,
        };
        let flat = Type::primitive_type_builder("", column.physical_type()).with_repetition(Repetition::REQUIRED);
        let flat = flat.with_length(column.type_length()).build().map_err(|_| "values of no known type")?;
        Ok(Decoder { flat: Arc::new(ColumnDescriptor::new(Arc::new(flat), 0, 0, ColumnPath::new(vec![]))), meaning })
    }

    /// Sets `texts` to the `count` values that a page spells out.
    pub fn decode(&self, values: Bytes, encoding: Encoding, count: usize, texts: &mut Texts) -> Result<(), TextError> {
        if count > MAX_SPELT_VALUES {
            return Err(large_page());
        }
        let lists_of_deltas = match encoding {
            Encoding::DELTA_BYTE_ARRAY if count > 0 => 2,
            Encoding::DELTA_LENGTH_BYTE_ARRAY | Encoding::DELTA_BINARY_PACKED if count > 0 => 1,
            _ => 0,
        };
        let mut rest = &values[..];
        for _ in 0..lists_of_deltas {
            skip_deltas(&mut rest, count).ok_or_else(|| corrupt("a page is miscounted"))?;
        }
        texts.bytes.clear();
        texts.starts.clear();
        texts.starts.push(0);
        // In DELTA_BYTE_ARRAY each value is copied out, and may be as long as the page. So fewer are decoded at a step.
        let step = if lists_of_deltas == 2 { (MAX_PAGE_BYTES / 4 / (values.len() + 1)).clamp(1, 1024) } else { 1024 };
        let (num_values, def_level_encoding, rep_level_encoding) = (count as u32, Encoding::RLE, Encoding::RLE);
        let page = Page::DataPage {
            buf: values,
            num_values,
            encoding,
            def_level_encoding,
            rep_level_encoding,
            statistics: None,
        };
        let decode = AssertUnwindSafe(|| self.write_all(page, step, texts));
        catch_unwind(decode).map_err(|_| corrupt("a page's values cannot be read"))??;
        texts.bytes.extend([0; 8]);
        Ok(())
    }

    fn write_all(&self, page: Page, step: usize, texts: &mut Texts) -> Result<(), TextError> {
        let (meaning, is_unsigned) = (self.meaning, self.meaning == Meaning::Unsigned);
        match self.flat.physical_type() {
            Physical::INT32 => self.write::<Int32Type>(page, step, texts, |&value, out| {
                write_whole(if is_unsigned { value.cast_unsigned().into() } else { value.into() }, meaning, out)
            }),
            Physical::INT64 => self.write::<Int64Type>(page, step, texts, |&value, out| {
                write_whole(if is_unsigned { value.cast_unsigned().into() } else { value.into() }, meaning, out)
            }),
            Physical::FLOAT => self.write::<FloatType>(page, step, texts, |&value, out| {
                write_float(value.into(), f32::MANTISSA_DIGITS, out)
            }),
            Physical::DOUBLE => {
                self.write::<DoubleType>(page, step, texts, |&value, out| write_float(value, f64::MANTISSA_DIGITS, out))
            }
            Physical::FIXED_LEN_BYTE_ARRAY => self.write::<FixedLenByteArrayType>(page, step, texts, |value, out| {
                write_bytes(value.data(), meaning, out)
            }),
            _ => self.write::<ByteArrayType>(page, step, texts, |value, out| write_bytes(value.data(), meaning, out)),
        }
    }

    fn write<T: DataType>(
        &self,
        page: Page,
        step: usize,
        texts: &mut Texts,
        write: impl Fn(&T::T, &mut Vec<u8>),
    ) -> Result<(), TextError> {
        let (count, mut values) = (page.num_values() as usize, vec![]);
        let mut reader = ColumnReaderImpl::<T>::new(self.flat.clone(), Box::new(OnePage(Some(page))));
        while texts.count() < count {
            values.clear();
            if reader.read_records(step, None, None, &mut values).map_err(corrupt)?.1 == 0 {
                return Err(corrupt("a page has too few values"));
            }
            for value in &values {
                write(value, &mut texts.bytes);
                texts.starts.push(texts.bytes.len() as u32);
            }
            if texts.bytes.len() > MAX_PAGE_BYTES {
                return Err(large_page());
            }
        }
        Ok(())
    }
}

fn write_whole(value: i128, meaning: Meaning, out: &mut Vec<u8>) {
    let scale = if let Meaning::Decimal(scale) = meaning { scale } else { 0 };
    let (sign, unit) = (if value < 0 { "-" } else { "" }, 10_u128.pow(scale));
    _ = match (value.unsigned_abs() / unit, value.unsigned_abs() % unit) {
        (whole, 0) => write!(out, "{sign}{whole}"),
        (whole, fraction) => write!(out, "{sign}{whole}.{fraction:0digits$}", digits = scale as usize),
    };
}

/// Data frames hold a column of whole numbers as fractions once it has a null, which they hold as NaN. A number too
/// large to be exact is written so that its row is bad.
fn write_float(value: f64, exact_bits: u32, out: &mut Vec<u8>) {
    _ = match value {
        _ if !value.is_finite() => Ok(()),
        _ if value.abs() < (1_u64 << exact_bits) as f64 => write!(out, "{value}"),
        _ => write!(out, "{value:.5e}"),
    };
}

fn write_bytes(value: &[u8], meaning: Meaning, out: &mut Vec<u8>) {
    let is_raw = meaning == Meaning::Uuid || (meaning == Meaning::Binary && !is_text(value));
    match (meaning, value.len()) {
        (Meaning::Decimal(_), 1..=16) => {
            let sign = i128::from(value[0].cast_signed()) >> 8;
            write_whole(value.iter().fold(sign, |all, byte| all << 8 | i128::from(*byte)), meaning, out);
        }
        (_, 16) if is_raw => {
            let mut uuid = [b'-'; 36];
            for (bytes, start) in [(0..4, 0), (4..6, 9), (6..8, 14), (8..10, 19), (10..16, 24)] {
                _ = hex::encode_to_slice(&value[bytes.clone()], &mut uuid[start..][..2 * bytes.len()]);
            }
            out.extend(uuid);
        }
        // This is what a warehouse's SHA-256 function gives.
        (_, 32) if is_raw => out.extend(hex::encode(value).bytes()),
        _ => out.extend_from_slice(value),
    }
}

impl Iterator for OnePage {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageReader for OnePage {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        Ok(self.0.take())
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        Ok(None)
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.0 = None;
        Ok(())
    }
}
