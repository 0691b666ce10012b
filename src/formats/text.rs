//! From a file's bytes to chunks of whole lines: inflating, decoding, the content hash, and the limits on size.

use std::io::{self, BufReader, Cursor, Read};

use xxhash_rust::xxh3::Xxh3Default;

use super::container::{GZIP_MAGIC, Members, TrailingBytes, ZSTD_MAGIC, foreign_format};
use crate::model::decoded;

/// Small enough that a chunk is still in the core's cache when it is parsed.
const CHUNK_BYTES: usize = 512 << 10;
const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    /// The bytes could not be fetched. Another try may work.
    #[error("{0}")]
    Unreachable(String),
    /// The bytes are in an archive's cold storage, until someone restores them.
    #[error("{0}")]
    Archived(String),
    /// The bytes end too soon. This names what is cut short, such as "the compressed data".
    #[error("{0} is cut short; send the file again")]
    CutShort(&'static str),
    /// The bytes are at fault in another way.
    #[error("{0}")]
    Faulty(String),
}

/// A file that is being read as text, a chunk at a time.
pub struct Text<'a> {
    reader: Box<dyn Read + Send + 'a>,
    /// The start of a line whose end has not been read yet.
    carry: Vec<u8>,
    hash: Xxh3Default,
    /// How many more bytes it may inflate to.
    allowance: u64,
    ended: bool,
    /// The last byte so far.
    last_byte: Option<u8>,
}

/// A buffer for [`Text::next_chunk`], kept so that it is zeroed only once.
#[derive(Default)]
pub struct Chunk {
    buffer: Vec<u8>,
    len: usize,
}

/// Marks a reader's errors as failures to fetch, so that they are told from those of the bytes that it gave.
pub struct Fetched<R>(pub R);

/// What a file of this size may inflate to.
pub fn allowance(size: u64) -> u64 {
    size.saturating_mul(200).max(1 << 30)
}

/// A file's first bytes, and a reader that still starts with them.
pub fn peek<R: Read>(mut bytes: R) -> Result<(Vec<u8>, impl Read + use<R>), TextError> {
    let mut first = vec![];
    bytes.by_ref().take(4).read_to_end(&mut first)?;
    Ok((first.clone(), Cursor::new(first).chain(bytes)))
}

impl<'a> Text<'a> {
    /// Compression is told from the first bytes; `name` only decides whether no bytes at all are a fault.
    pub fn open(name: &str, bytes: impl Read + Send + 'a, allowance: u64) -> Result<Text<'a>, TextError> {
        let (first, bytes) = peek(bytes)?;
        let named = |ending: &str| name.to_ascii_lowercase().ends_with(ending);
        if first.is_empty() && [".gz", ".zip", ".zst"].into_iter().any(named) {
            return Err(TextError::Faulty(
                "the file is zero bytes long, so the upload did not finish; send it again".into(),
            ));
        }
        let reader: Box<dyn Read + Send> = match first.starts_with(&GZIP_MAGIC) {
            true => Box::new(decoded(Members::new(BufReader::with_capacity(128 << 10, bytes)))),
            false => Box::new(decoded(bytes)),
        };
        Ok(Text { reader, carry: vec![], hash: Xxh3Default::new(), allowance, ended: false, last_byte: None })
    }

    /// The same for a file that may also be compressed with zstd, which no partner's spec allows.
    pub fn open_zstd_too(name: &str, bytes: impl Read + Send + 'a, allowance: u64) -> Result<Text<'a>, TextError> {
        match peek(bytes)? {
            (first, bytes) if first == ZSTD_MAGIC => Text::open("", zstd::Decoder::new(bytes)?, allowance),
            (_, bytes) => Text::open(name, bytes, allowance),
        }
    }

    /// Fills `chunk` with the next lines. It returns false at the end.
    pub fn next_chunk(&mut self, chunk: &mut Chunk) -> Result<bool, TextError> {
        let Chunk { buffer, len } = chunk;
        *len = 0;
        while *len == 0 && !self.ended {
            let start = self.carry.len();
            buffer.resize(buffer.len().max(start + CHUNK_BYTES), 0);
            buffer[..start].copy_from_slice(&self.carry);
            let filled = start + self.fill(&mut buffer[start..start + CHUNK_BYTES])?;
            let text = &buffer[..filled];
            // Only the first line can be longer than one read.
            if memchr::memchr2(b'\n', b'\r', text).unwrap_or(filled) > MAX_LINE_BYTES {
                return Err(TextError::Faulty("a line is longer than 1 MiB; end each row with a newline".into()));
            }
            // A last CR may be half of a CRLF, so it waits for the next read.
            let settled = text.strip_suffix(b"\r").unwrap_or(text);
            *len = if self.ended { filled } else { memchr::memrchr2(b'\n', b'\r', settled).map_or(0, |end| end + 1) };
            self.carry.clear();
            self.carry.extend_from_slice(&text[*len..]);
        }
        Ok(*len > 0)
    }

    /// Ends the chunk that was just read at `len`, so that the lines after that begin the next. It does nothing to the
    /// file's last chunk, or if `len` is 0.
    pub fn give_back(&mut self, chunk: &mut Chunk, len: usize) {
        if !self.ended && len > 0 {
            self.carry.splice(..0, chunk.text()[len..].iter().copied());
            chunk.len = len;
        }
    }

    /// Whether the text so far stops with no line ending, as a file that is still being written may.
    pub fn ends_mid_line(&self) -> bool {
        self.last_byte.is_some_and(|byte| byte != b'\n' && byte != b'\r')
    }

    /// The hash of the text so far.
    pub fn content(&self) -> u128 {
        self.hash.digest128()
    }

    pub fn allowance_left(&self) -> u64 {
        self.allowance
    }

    fn fill(&mut self, room: &mut [u8]) -> Result<usize, TextError> {
        let mut filled = 0;
        while filled < room.len() && !self.ended {
            let count = self.reader.read(&mut room[filled..])?;
            self.ended = count == 0;
            filled += count;
        }
        if self.last_byte.is_none()
            && let Some(format) = foreign_format(&room[..filled])
        {
            return Err(TextError::Faulty(format!("it is {format}; send the text itself, plain or in one gzip")));
        }
        self.last_byte = room[..filled].last().copied().or(self.last_byte);
        self.hash.update(&room[..filled]);
        let too_large = || TextError::Faulty("it inflates past both 1 GiB and 200 times its size; split it".into());
        self.allowance = self.allowance.checked_sub(filled as u64).ok_or_else(too_large)?;
        Ok(filled)
    }
}

impl Chunk {
    pub fn text(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

impl<R: Read> Read for Fetched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| io::Error::other(TextError::of_fetch(&error)))
    }
}

impl TextError {
    /// The error for bytes that could not be fetched. A reader reports a file in cold storage as `ResourceBusy`.
    pub fn of_fetch(error: &io::Error) -> TextError {
        match error.kind() {
            io::ErrorKind::ResourceBusy => TextError::Archived(error.to_string()),
            _ => TextError::Unreachable(error.to_string()),
        }
    }
}

impl From<io::Error> for TextError {
    fn from(error: io::Error) -> TextError {
        error.downcast().unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => TextError::CutShort("the compressed data"),
            _ if error.get_ref().is_some_and(|cause| cause.is::<TrailingBytes>()) => {
                TextError::Faulty(error.to_string())
            }
            _ => TextError::Faulty(format!("the compressed data is corrupt ({error}); send the file again")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::cells::lines;

    fn count_lines(bytes: &[u8], allowance: u64) -> Result<usize, String> {
        let mut text = Text::open("a.gz", bytes, allowance).map_err(|error| error.to_string())?;
        let (mut chunk, mut count) = (Chunk::default(), 0);
        while text.next_chunk(&mut chunk).map_err(|error| error.to_string())? {
            count += lines(chunk.text()).count();
        }
        Ok(count)
    }

    #[test]
    fn a_crlf_across_two_reads_is_one_line_ending() {
        for length in CHUNK_BYTES - 3..CHUNK_BYTES + 2 {
            assert_eq!(count_lines(&[&vec![b'a'; length][..], b"\r\nb\r\n"].concat(), u64::MAX), Ok(2));
        }
    }

    #[test]
    fn limits_are_exact() {
        let line = |length| [&b"x\n"[..], &vec![b'a'; length], b"\n"].concat();
        assert_eq!(count_lines(&line(MAX_LINE_BYTES), u64::MAX), Ok(2));
        assert!(count_lines(&line(MAX_LINE_BYTES + 1), u64::MAX).unwrap_err().contains("1 MiB"));
        assert!(count_lines(&line(100), 102).unwrap_err().contains("200 times"));
        assert!(count_lines(b"", 1).unwrap_err().contains("zero bytes"));
    }
}
