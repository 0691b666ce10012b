//! Turns the cells of a row, in any format, into records. Every rule about a value is here.

use std::collections::BTreeSet;
use std::ops::Range;

use parking_lot::Mutex;

use super::plan::{Naming, Role};
use crate::formats::cells::{ERASED, id_cause};
use crate::formats::exported::unquoted;
use crate::formats::id_shape::{flaw, is_uuid_or_hash, looks_like_email};
use crate::formats::segment_cache::SegmentCache;
use crate::formats::segment_list;
use crate::formats::text::TextError;
use crate::model::email::{ADDRESS_TYPE, EmailHash, HASH_TYPE, starred};
use crate::model::{
    Cause, IdError, IdType, Key, Kind, SegmentIds, SegmentNo, Tally, is_missing, is_null, sort_distinct,
};

/// Each id type is sorted and stored apart, so one delivery may have only so many.
pub const MAX_ID_TYPES: usize = 16;
const MAX_IDS_IN_A_ROW: usize = 1000;
/// Once a row has this many segments, repeats are dropped as they come, which bounds its memory.
const MANY_SEGMENTS: usize = 2 << 20;
/// A listener's rows are joined only up to this many segments. Sorting joins the rest.
const JOINED_SEGMENTS: usize = 4096;
/// A data frame holds whole numbers exactly up to this many digits.
const EXACT_DIGITS: usize = 15;

/// How much of a bad value is kept for the report, which shows less than this.
const SAMPLE_BYTES: usize = 1024;

const NO_ID: Cause = Cause::new(Kind::Skipped, "the row has no id", "nothing: such rows are passed over");
const NO_SEGMENT: Cause = Cause::new(Kind::Skipped, "the row has no segment", NO_ID.remedy);
const NO_TYPE: Cause =
    Cause::new(Kind::Bad, "the id_type is empty or not a type's name", "give each id a type such as gaid or email");
const NOT_ADDRESS: Cause =
    Cause::new(Kind::Bad, "the email cell is not one address", "put one address in each cell, and nothing else");
const NOT_HASH: Cause = Cause::new(
    Kind::Bad,
    "the email_sha256 is neither 64 hex digits nor the Base64 of 32 bytes",
    "send the SHA-256 of each address; if these are plain addresses, name the column email",
);
const MANY_IDS: Cause = Cause::new(Kind::Bad, "the row has more than 1,000 ids", "give each id a row of its own");
const ADDRESS_AS_SEGMENT: Cause =
    Cause::new(Kind::Bad, "a segment id is an email address", "check that the columns are named in the right order");
const NOT_TEXT: Cause = Cause::new(Kind::Bad, "a cell is not UTF-8 text", "save the file as UTF-8");

/// What all of a delivery's rows are read with.
pub struct Context<'a> {
    pub naming: Naming<'a>,
    pub segment_ids: &'a Mutex<SegmentIds>,
    /// The segment ids in the feed's taxonomy.
    pub taxonomy: &'a BTreeSet<String>,
    /// Whether an id, of the type that its file names, has opted out under a key other than the one it is stored by.
    pub is_erased_otherwise: &'a (dyn Fn(&IdType, &[u8]) -> bool + Sync),
    /// Whether a row with no segment takes its listener's segments away.
    pub empty_rows_count: bool,
}

/// Takes a listener's segments, in order and each once. A listener may come more than once.
pub trait Record: FnMut(&IdType, Key, &[SegmentNo]) {}

impl<F: FnMut(&IdType, Key, &[SegmentNo])> Record for F {}

/// One thread's reader. Give it a row's cells in the order of their roles, and then end the row.
#[derive(Default)]
pub struct RowReader {
    pub tally: Tally,
    /// The types, as `id_type` cells name them, that have had a UUID or a hash.
    pub types_of_hashes: BTreeSet<IdType>,
    cache: SegmentCache,
    types: Vec<NamedType>,
    /// About the row in hand: its ids by their type's place in `types`, its segments, and what is amiss with which text.
    ids: Vec<(usize, Key)>,
    numbers: Vec<SegmentNo>,
    id_type: Option<IdType>,
    amiss: Option<(Cause, Vec<u8>)>,
    is_spoiled: bool,
    /// Working space.
    listed: Vec<SegmentNo>,
}

/// An id type as files name it, with how its ids are read and stored.
struct NamedType {
    named: IdType,
    stored: IdType,
    form: Form,
    /// The last listener, whose record waits in case the next row is also theirs, as it is in a sorted export.
    last: Option<Key>,
    numbers: Vec<SegmentNo>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Plain,
    Address,
    Hash,
}

pub fn too_many_id_types() -> TextError {
    TextError::Faulty(format!("it has more than {MAX_ID_TYPES} id types; check what its id_type column holds"))
}

impl RowReader {
    /// Takes one value of the row in hand: `text[cell]`. It is quicker if 8 bytes follow that.
    #[inline(always)]
    pub fn cell(&mut self, context: &Context, role: &Role, text: &[u8], cell: Range<usize>) -> Result<(), TextError> {
        match role {
            Role::TypeOfId => {
                self.id_type = IdType::parse(trimmed(&text[cell]));
                Ok(())
            }
            Role::TypedId => self.typed_id(context, &text[cell]),
            Role::Id(named) => self.id(context, named, &text[cell]),
            // A row that nobody is in must not add segment ids to the feed.
            Role::Segments if self.ids.is_empty() => Ok(()),
            Role::Segments => self.segments(context, text, cell),
        }
    }

    /// Takes a value that the file's path gives every row. As a segment id it stands as written, even if it is `NA`.
    #[inline(always)]
    pub fn constant(&mut self, context: &Context, role: &Role, value: &str) -> Result<(), TextError> {
        if *role == Role::Segments && !self.ids.is_empty() {
            if let Some(number) = self.cache.get(value.as_bytes()) {
                self.numbers.push(number);
                return Ok(());
            }
            // Once it is in the cache, `cell` takes it for a segment id and not for a null.
            if is_missing(value.as_bytes()) && !value.is_empty() {
                self.intern(context, value)?;
            }
        }
        self.cell(context, role, value.as_bytes(), 0..value.len())
    }

    /// The number of a cell that is just one segment id which has been met before.
    pub fn number_of(&self, cell: &[u8]) -> Option<SegmentNo> {
        self.cache.get(cell)
    }

    /// Takes what [`RowReader::number_of`] has given.
    #[inline(always)]
    pub fn push_numbers(&mut self, numbers: &[SegmentNo]) {
        self.numbers.extend_from_slice(numbers);
        if self.numbers.len() > MANY_SEGMENTS {
            sort_distinct(&mut self.numbers);
        }
    }

    /// Takes these segments if each has an id that has been met before. Otherwise it takes none, and returns `false`.
    #[inline(always)]
    pub fn push_known<'a>(&mut self, ids: impl Iterator<Item = Option<&'a [u8]>>) -> bool {
        self.listed.clear();
        for id in ids {
            let Some(number) = id.and_then(|id| self.cache.get(id)) else { return false };
            self.listed.push(number);
        }
        let listed = std::mem::take(&mut self.listed);
        self.push_numbers(&listed);
        self.listed = listed;
        true
    }

    /// Makes the row in hand bad as a whole.
    pub fn spoil(&mut self, cause: Cause, text: &[u8]) {
        self.is_spoiled = true;
        self.note(cause, text);
    }

    /// The same for a line that cannot be cut into cells. An email address could be anywhere in such a line, and could
    /// be mistyped, so the sample of a line that may have one is all stars.
    pub fn spoil_line(&mut self, cause: Cause, line: &[u8], may_have_address: bool) {
        let line = &line[..line.len().min(SAMPLE_BYTES)];
        match may_have_address {
            true => self.spoil(cause, starred(&String::from_utf8_lossy(line)).as_bytes()),
            false => self.spoil(cause, line),
        }
    }

    /// Gives the row's segments to each of its ids that could be read.
    #[inline(always)]
    pub fn end_row(&mut self, context: &Context, line: u64, record: &mut impl Record) {
        self.tally.rows += 1;
        if self.ids.is_empty() {
            self.note(NO_ID, b"");
        } else if self.numbers.is_empty() && !context.empty_rows_count {
            self.amiss.get_or_insert((NO_SEGMENT, vec![]));
        } else if !self.is_spoiled {
            // Another id of the row stands, so the row has not been passed over.
            self.amiss.take_if(|(cause, _)| cause.kind == Kind::Skipped);
            for &(place, key) in &self.ids {
                let of_type = &mut self.types[place];
                if of_type.last != Some(key) || of_type.numbers.len() > JOINED_SEGMENTS {
                    of_type.flush(record);
                }
                of_type.last = Some(key);
                of_type.numbers.extend_from_slice(&self.numbers);
            }
        }
        if let Some((cause, text)) = self.amiss.take() {
            self.tally.note(cause, line, &text);
        }
        self.ids.clear();
        self.numbers.clear();
        self.id_type = None;
        self.is_spoiled = false;
    }

    /// Hands over the records that still wait.
    pub fn flush(&mut self, record: &mut impl Record) {
        for of_type in &mut self.types {
            of_type.flush(record);
        }
    }

    /// The segments that the rows so far have named.
    pub fn named(&self) -> impl Iterator<Item = SegmentNo> {
        self.cache.numbers()
    }

    /// A row is counted once, under the gravest thing that is amiss with it.
    #[cold]
    fn note(&mut self, cause: Cause, text: &[u8]) {
        if self.amiss.as_ref().is_none_or(|(known, _)| cause.kind < known.kind) {
            self.amiss = Some((cause, text[..text.len().min(SAMPLE_BYTES)].to_vec()));
        }
    }

    fn typed_id(&mut self, context: &Context, cell: &[u8]) -> Result<(), TextError> {
        match self.id_type.take().filter(|named| !is_missing(named.name().as_bytes())) {
            Some(named) => {
                if matches!(named, IdType::Other(_))
                    && !self.types_of_hashes.contains(&named)
                    && is_uuid_or_hash(trimmed(cell))
                {
                    self.types_of_hashes.insert(named.clone());
                }
                self.id(context, &named, cell)?;
                self.id_type = Some(named);
            }
            None if is_missing(trimmed(cell)) => {}
            None => self.note(NO_TYPE, b""),
        }
        Ok(())
    }

    #[inline(always)]
    fn id(&mut self, context: &Context, named: &IdType, cell: &[u8]) -> Result<(), TextError> {
        let value = trimmed(cell);
        if value.len() <= "undefined".len() && is_missing(value) {
            return Ok(());
        }
        let place = match self.types.iter().position(|of_type| of_type.named == *named) {
            Some(place) => place,
            None => self.add_type(context, named)?,
        };
        let of_type = &self.types[place];
        let value = if of_type.form == Form::Plain { without_zero_fraction(value) } else { value };
        let (key, warning) = match of_type.key(value) {
            Ok(_) if matches!(named, IdType::Other(_)) && (context.is_erased_otherwise)(named, value) => {
                (None, Some(ERASED))
            }
            Ok(_) if self.ids.len() == MAX_IDS_IN_A_ROW => (None, Some(MANY_IDS)),
            Ok((key, warning)) => (Some(key), warning),
            Err(cause) => (None, Some(cause)),
        };
        match warning {
            // The value may be a mistyped address, which `masked` would not recognise, so its sample is all stars.
            Some(cause) if of_type.form != Form::Plain => {
                self.note(cause, starred(&String::from_utf8_lossy(value)).as_bytes())
            }
            Some(cause) => self.note(cause, value),
            None => {}
        }
        if let Some(key) = key {
            self.ids.push((place, key));
        }
        Ok(())
    }

    #[cold]
    fn add_type(&mut self, context: &Context, named: &IdType) -> Result<usize, TextError> {
        // Several names may stand for one type.
        if self.types.len() == 4 * MAX_ID_TYPES {
            return Err(too_many_id_types());
        }
        let (stored, form) = match context.naming.id_types.get(named).unwrap_or(named) {
            meant if meant.is_named(ADDRESS_TYPE) => (IdType::email_hash(), Form::Address),
            meant if meant.is_named(HASH_TYPE) => (IdType::email_hash(), Form::Hash),
            meant => (meant.clone(), Form::Plain),
        };
        self.types.push(NamedType { named: named.clone(), stored, form, last: None, numbers: vec![] });
        Ok(self.types.len() - 1)
    }

    #[inline(always)]
    fn segments(&mut self, context: &Context, text: &[u8], cell: Range<usize>) -> Result<(), TextError> {
        let mut listed = std::mem::take(&mut self.listed);
        let is_bracketed = text[cell.clone()].starts_with(b"[") && text[cell.clone()].ends_with(b"]");
        let inner = if is_bracketed { cell.start + 1..cell.end - 1 } else { cell.clone() };
        if self.cache.read_list(text, inner.start, inner.end, &mut listed).is_none() {
            listed.clear();
            self.any_segments(context, &text[cell], &mut listed)?;
        }
        self.push_numbers(&listed);
        self.listed = listed;
        Ok(())
    }

    #[inline(never)]
    fn any_segments(&mut self, context: &Context, cell: &[u8], listed: &mut Vec<SegmentNo>) -> Result<(), TextError> {
        if let Some(number) = self.cache.get(cell) {
            listed.push(number);
            return Ok(());
        }
        let Ok(text) = str::from_utf8(cell) else {
            self.spoil(NOT_TEXT, cell);
            return Ok(());
        };
        if is_null(trimmed(cell)) && !context.taxonomy.contains(text) {
            return Ok(());
        }
        // Spark puts a backslash before a quote in a cell, and Snowflake before a comma.
        let unescaped = text.contains('\\').then(|| text.replace("\\\"", "\"").replace("\\,", ","));
        let is_whole_number = |id: &str| without_zero_fraction(id.as_bytes()).len() < id.len();
        let is_known = |id: &str| context.taxonomy.contains(id) || is_whole_number(id);
        let (ids, warning) = match segment_list::read(unescaped.as_deref().unwrap_or(text), is_known) {
            Ok((ids, _)) if ids.iter().any(|id| looks_like_email(id) && !is_known(id)) => {
                (vec![], Some(ADDRESS_AS_SEGMENT))
            }
            Ok(read) => read,
            Err(cause) => (vec![], Some(cause)),
        };
        match warning {
            Some(cause) if cause.kind == Kind::Bad => self.spoil(cause, cell),
            Some(cause) => self.note(cause, cell),
            None => {}
        }
        for id in ids {
            let id = if context.taxonomy.contains(id) { id } else { &id[..without_zero_fraction(id.as_bytes()).len()] };
            listed.push(self.intern(context, id)?);
        }
        Ok(())
    }

    fn intern(&mut self, context: &Context, id: &str) -> Result<SegmentNo, TextError> {
        self.cache.get_or_intern(id, context.segment_ids).map_err(|error| TextError::Faulty(error.to_string()))
    }
}

impl NamedType {
    /// A value's key, with any warning.
    #[inline(always)]
    fn key(&self, value: &[u8]) -> Result<(Key, Option<Cause>), Cause> {
        let hash = match self.form {
            Form::Address => EmailHash::of_address(value).ok_or(NOT_ADDRESS),
            Form::Hash => EmailHash::parse(value).ok_or(NOT_HASH),
            Form::Plain => {
                let key = self.stored.key(value).map_err(id_cause)?;
                return match flaw(&self.stored, value) {
                    Some(cause) if cause.kind == Kind::Bad => Err(cause),
                    warning => Ok((key, warning)),
                };
            }
        };
        let is_placeholder = |_: &Cause| self.stored.key(value) == Err(IdError::Placeholder);
        let hash = hash.map_err(|cause| if is_placeholder(&cause) { id_cause(IdError::Placeholder) } else { cause })?;
        Ok((Key::of_email(hash).map_err(id_cause)?, None))
    }

    #[inline(always)]
    fn flush(&mut self, record: &mut impl Record) {
        if let Some(key) = self.last.take() {
            if self.numbers.len() > 1 {
                sort_distinct(&mut self.numbers);
            }
            record(&self.stored, key, &self.numbers);
            self.numbers.clear();
        }
    }
}

/// A value without the spaces and quotes around it.
#[inline(always)]
fn trimmed(cell: &[u8]) -> &[u8] {
    match cell {
        [first, .., last] if first.is_ascii_alphanumeric() && last.is_ascii_alphanumeric() => cell,
        // Snowflake may escape the backslash of its null.
        br"\\N" => &cell[1..],
        _ => str::from_utf8(cell).map_or(cell, |text| unquoted(text).as_bytes()),
    }
}

/// Data frames write a column of whole numbers as `111.0` once it has a null.
#[inline(always)]
fn without_zero_fraction(value: &[u8]) -> &[u8] {
    let is_whole = |digits: &&[u8]| (1..=EXACT_DIGITS).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    value.strip_suffix(b".0").filter(is_whole).unwrap_or(value)
}
