//! The ids that `erase` and `unerase` are given, on the command line or in a file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::options::open_text;
use super::output::counted;
use crate::formats::cells::{bare, header_name, lines};
use crate::formats::exported::unquoted;
use crate::formats::text::Chunk;
use crate::grpc::client::CallError;
use crate::model::{Cause, Id, IdError, IdType, Kind, Tally};

pub const REMEDY: &str = "write one id on each line, as TYPE:VALUE";
const SEVERAL: &str = "the line has more than one cell";

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub struct IdList {
    /// Each as TYPE:VALUE
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// A file with one id on each line, gzipped or not; - is standard input
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
}

impl IdList {
    /// Hands `call` the ids with their line numbers, at most `most` at a time, and notes the unreadable ones in `tally`.
    /// If the file breaks off, the ids before that are still sent.
    pub fn send(
        &self,
        most: usize,
        tally: &mut Tally,
        mut call: impl FnMut(Vec<String>, Vec<u64>, &mut Tally) -> Result<()>,
    ) -> Result<()> {
        let (mut ids, mut numbers) = (vec![], vec![]);
        let mut take = |line: &[u8], number: u64| {
            match read_id(line) {
                Ok(Some(id)) => {
                    ids.push(id);
                    numbers.push(number);
                }
                Ok(None) => {}
                Err((kind, cause)) => tally.note(Cause::new(kind, cause, REMEDY), number, b""),
            }
            if ids.len() == most { call(std::mem::take(&mut ids), std::mem::take(&mut numbers), tally) } else { Ok(()) }
        };
        self.ids.iter().zip(1..).try_for_each(|(id, number)| take(id.as_bytes(), number))?;
        let read = match &self.file {
            Some(path) => for_each_line(path, take).with_context(|| path.display().to_string()),
            None => Ok(()),
        };
        let sent = call(ids, numbers, tally);
        read.and(sent)
    }
}

/// Says how far a command got. `doing` is such as "erasing".
pub fn stopped(error: anyhow::Error, doing: &str, done: u64) -> anyhow::Error {
    if done == 0 && error.downcast_ref().is_some_and(CallError::is_refusal) {
        return error;
    }
    error.context(format!("stopped after {doing} {}; it is safe to run again", counted(done, "id")))
}

fn for_each_line(path: &Path, mut take: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
    let (mut text, mut chunk, mut number) = (open_text(path)?, Chunk::default(), 0);
    while text.next_chunk(&mut chunk)? {
        for line in lines(chunk.text()) {
            number += 1;
            take(line, number)?;
        }
    }
    Ok(())
}

/// An empty line and a header have no id.
fn read_id(line: &[u8]) -> Result<Option<String>, (Kind, &'static str)> {
    let text = String::from_utf8_lossy(line);
    let cell = unquoted(bare(&text).trim_end_matches([',', ';']));
    // The quotes may be around the value alone.
    let is_never_quoted =
        |name: &str| IdType::parse(name.as_bytes()).is_some_and(|one| one.is_mobile() || one == IdType::Ip);
    let id = match cell.split_once(':').map(|(id_type, value)| (bare(id_type), value)) {
        Some((id_type, value)) if is_never_quoted(id_type) => format!("{id_type}:{}", unquoted(value)),
        Some((id_type, value)) => format!("{id_type}:{}", bare(value)),
        None if cell.is_empty() || matches!(&*header_name(cell), "id" | "ids" | "listenerid") => return Ok(None),
        None => cell.to_owned(),
    };
    // An opaque id with a second cell after it would read as another id, and its listener would be missed.
    if id.contains(['\t', ',', ';']) {
        return Err((Kind::Bad, SEVERAL));
    }
    match if str::from_utf8(line).is_ok() { Id::parse(id.as_bytes()) } else { Err(IdError::NotText) } {
        Ok(_) => Ok(Some(id)),
        Err(error @ IdError::Placeholder) => Err((Kind::Skipped, error.cause())),
        Err(error) => Err((Kind::Bad, error.cause())),
    }
}
