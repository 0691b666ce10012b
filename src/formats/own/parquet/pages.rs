//! Streams one column chunk's pages, and unpacks each within the limits.

use std::fmt::Display;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use parking_lot::Mutex;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{self, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length, SerializedPageReader};
use xxhash_rust::xxh3::Xxh3Default;

use super::limits::{Allowance, MAX_PAGE_BYTES, corrupt, large_page};
use crate::formats::text::TextError;

/// Fetches some of a file's bytes.
pub type Ranges<'a> = dyn Fn(Range<u64>) -> io::Result<Box<dyn Read + Send>> + Send + Sync + 'a;

/// An unpacked page.
pub struct Page {
    pub is_dictionary: bool,
    /// How many values and nulls it has.
    pub count: usize,
    pub encoding: Encoding,
    /// A repetition level of 0 starts a row. A definition level below the column's highest is a null or an empty list.
    pub repetition: Bytes,
    pub definition: Bytes,
    pub values: Bytes,
}

pub struct Pages<'a> {
    reader: SerializedPageReader<Stream>,
    stream: Stream,
    codec: Compression,
    /// Whether the column has repetition levels, and whether it has definition levels.
    has_levels: [bool; 2],
    hash: Xxh3Default,
    allowance: &'a Allowance,
}

/// A column chunk's bytes. The crate asks for them in order, so the places that it names can be ignored.
#[derive(Clone)]
struct Stream(Arc<Mutex<StreamState>>);

struct StreamState {
    bytes: BufReader<Box<dyn Read + Send>>,
    /// Why a read failed. It is kept here since the parquet crate would report any failure as a corrupt file.
    failure: Option<TextError>,
}

pub fn check_codec(codec: Compression) -> Result<(), TextError> {
    let name = match codec {
        Compression::UNCOMPRESSED | Compression::SNAPPY | Compression::GZIP(_) | Compression::ZSTD(_) => return Ok(()),
        Compression::BROTLI(_) => "Brotli",
        Compression::LZO => "LZO",
        Compression::LZ4 | Compression::LZ4_RAW => "LZ4",
    };
    Err(TextError::Faulty(format!("its pages are compressed with {name}; export it with snappy, gzip or zstd")))
}

impl<'a> Pages<'a> {
    pub fn open(
        chunk: &ColumnChunkMetaData,
        ranges: &Ranges,
        size: u64,
        allowance: &'a Allowance,
    ) -> Result<Pages<'a>, TextError> {
        // Some writers give 0 for a dictionary that is not there.
        let start = chunk.dictionary_page_offset().filter(|start| *start > 0).unwrap_or(chunk.data_page_offset());
        let range = u64::try_from(start).ok().zip(u64::try_from(chunk.compressed_size()).ok());
        let range = range.map(|(start, len)| start..start + len).filter(|range| range.end <= size);
        let bytes = ranges(range.ok_or_else(|| corrupt("a column lies outside the file"))?);
        let bytes = BufReader::new(bytes.map_err(|error| TextError::of_fetch(&error))?);
        let stream = Stream(Arc::new(Mutex::new(StreamState { bytes, failure: None })));
        let as_stored = chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED);
        let as_stored =
            as_stored.set_dictionary_page_offset(None).set_data_page_offset(start).build().map_err(corrupt)?;
        let reader = SerializedPageReader::new(Arc::new(stream.clone()), &as_stored, 0, None).map_err(corrupt)?;
        let has_levels = [chunk.column_descr().max_rep_level() > 0, chunk.column_descr().max_def_level() > 0];
        Ok(Pages { reader, stream, codec: chunk.compression(), has_levels, hash: Xxh3Default::new(), allowance })
    }

    pub fn next(&mut self) -> Result<Option<Page>, TextError> {
        let read = catch_unwind(AssertUnwindSafe(|| self.reader.get_next_page()));
        if let Some(failure) = self.stream.0.lock().failure.take() {
            return Err(failure);
        }
        let unreadable = |why: &dyn Display| corrupt(format!("a page cannot be read, or is encrypted: {why}"));
        let Some(page) = read.map_err(|_| unreadable(&"it is misshapen"))?.map_err(|error| unreadable(&error))? else {
            return Ok(None);
        };
        self.hash.update(page.buffer());
        let (count, encoding, is_dictionary) = (page.num_values() as usize, page.encoding(), page.is_dictionary_page());
        let take = |bytes: &mut Bytes, len: usize| {
            if len <= bytes.len() { Ok(bytes.split_to(len)) } else { Err(corrupt("a page is shorter than its levels")) }
        };
        let (repetition, definition, values) = match page {
            page::Page::DictionaryPage { buf, .. } => (Bytes::new(), Bytes::new(), self.unpack(buf)?),
            page::Page::DataPageV2 { mut buf, rep_levels_byte_len, def_levels_byte_len, is_compressed, .. } => {
                let repetition = take(&mut buf, rep_levels_byte_len as usize)?;
                let definition = take(&mut buf, def_levels_byte_len as usize)?;
                (repetition, definition, if is_compressed { self.unpack(buf)? } else { buf })
            }
            page::Page::DataPage { buf, rep_level_encoding, def_level_encoding, .. } => {
                let mut bytes = self.unpack(buf)?;
                let mut levels = |is_there: bool, encoding| match encoding {
                    _ if !is_there => Ok(Bytes::new()),
                    Encoding::RLE => {
                        let len = u32::from_le_bytes(take(&mut bytes, 4)?.as_chunks().0[0]);
                        take(&mut bytes, len as usize)
                    }
                    _ => {
                        Err(TextError::Faulty(format!("its levels have the old encoding {encoding}; export it again")))
                    }
                };
                (
                    levels(self.has_levels[0], rep_level_encoding)?,
                    levels(self.has_levels[1], def_level_encoding)?,
                    bytes,
                )
            }
        };
        Ok(Some(Page { is_dictionary, count, encoding, repetition, definition, values }))
    }

    /// The hash of the pages so far.
    pub fn content(&self) -> u128 {
        self.hash.digest128()
    }

    fn unpack(&self, packed: Bytes) -> Result<Bytes, TextError> {
        let within_limit = |decoder: &mut dyn Read| {
            let mut bytes = Vec::with_capacity(MAX_PAGE_BYTES.min(3 * packed.len()));
            decoder.take(MAX_PAGE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(corrupt)?;
            if bytes.len() > MAX_PAGE_BYTES { Err(large_page()) } else { Ok(Bytes::from(bytes)) }
        };
        let bytes = match self.codec {
            _ if packed.is_empty() => packed,
            Compression::SNAPPY if snap::raw::decompress_len(&packed).map_err(corrupt)? > MAX_PAGE_BYTES => {
                return Err(large_page());
            }
            Compression::SNAPPY => snap::raw::Decoder::new().decompress_vec(&packed).map_err(corrupt)?.into(),
            Compression::GZIP(_) => within_limit(&mut MultiGzDecoder::new(&packed[..]))?,
            Compression::ZSTD(_) => within_limit(&mut zstd::Decoder::with_buffer(&packed[..]).map_err(corrupt)?)?,
            _ => packed,
        };
        self.allowance.spend(bytes.len() as u64).map(|()| bytes)
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut source = self.0.lock();
        source.bytes.read(buffer).inspect_err(|error| source.failure = Some(TextError::of_fetch(error)))
    }
}

impl Length for Stream {
    fn len(&self) -> u64 {
        u64::MAX
    }
}

impl ChunkReader for Stream {
    type T = Stream;

    fn get_read(&self, _: u64) -> Result<Stream, ParquetError> {
        Ok(self.clone())
    }

    fn get_bytes(&self, _: u64, length: usize) -> Result<Bytes, ParquetError> {
        if length > MAX_PAGE_BYTES {
            self.0.lock().failure = Some(large_page());
            return Err(ParquetError::General(String::new()));
        }
        let mut bytes = vec![0; length];
        self.clone().read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
