//! Inflates gzip, and names the other formats that turn up under a text file's name.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

pub const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
pub const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// Reads every member of a gzip. Zeros and line ends may follow one, as tapes and some uploaders leave them.
pub struct Members<R>(Option<GzDecoder<R>>);

/// Bytes other than padding follow the last member. They fail the file, since they may be rows that were meant to load.
#[derive(Debug, thiserror::Error)]
#[error("other bytes follow the end of the gzip data; compress the whole file again")]
pub struct TrailingBytes;

/// What a file is, by its first bytes once any gzip is inflated, if it is not text.
pub fn foreign_format(start: &[u8]) -> Option<&'static str> {
    const SIGNATURES: [(usize, &[u8], &str); 14] = [
        (0, &ZSTD_MAGIC, "compressed with zstd"),
        (0, b"\xfd7zXZ\0", "compressed with xz"),
        (4, b"1AY&SY", "compressed with bzip2"),
        (0, b"\x04\x22\x4d\x18", "compressed with LZ4"),
        (0, b"\xff\x06\0\0sNaPpY", "compressed with Snappy"),
        (0, b"\x1f\x8b\x08", "compressed with gzip twice"),
        (0, b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive"),
        (0, b"Rar!\x1a\x07", "a RAR archive"),
        (0, b"PK\x03\x04", "a zip archive or an Excel workbook"),
        (0, b"\xd0\xcf\x11\xe0", "an Excel workbook"),
        (0, b"PAR1\x15", "a Parquet file"),
        (0, b"Obj\x01", "an Avro file"),
        (257, b"ustar\0", "a tar archive"),
        (257, b"ustar  \0", "a tar archive"),
    ];
    let found =
        SIGNATURES.iter().find(|(at, signature, _)| start.get(*at..).is_some_and(|rest| rest.starts_with(signature)));
    found.map(|(_, _, name)| *name)
}

impl<R: BufRead> Members<R> {
    pub fn new(bytes: R) -> Members<R> {
        Members(Some(GzDecoder::new(bytes)))
    }
}

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            self.0 = match first_past_padding(member.get_mut())? {
                None => None,
                Some(byte) if byte == GZIP_MAGIC[0] => self.0.take().map(|last| GzDecoder::new(last.into_inner())),
                Some(_) => return Err(io::Error::other(TrailingBytes)),
            };
        }
        Ok(0)
    }
}

/// Consumes padding, and returns the byte after it without consuming that.
fn first_past_padding(bytes: &mut impl BufRead) -> io::Result<Option<u8>> {
    loop {
        let ready = bytes.fill_buf()?;
        let padding = ready.iter().take_while(|byte| matches!(byte, 0 | b'\n' | b'\r')).count();
        if padding == 0 {
            return Ok(ready.first().copied());
        }
        bytes.consume(padding);
    }
}
