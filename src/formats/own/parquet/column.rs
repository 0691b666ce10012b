//! Walks one column chunk row by row, a block of its values at a time.

use parquet::basic::Encoding;
use parquet::schema::types::ColumnDescriptor;

use super::hybrid::Hybrid;
use super::limits::{Allowance, VALUE_BYTES, corrupt};
use super::pages::{Page, Pages};
use super::values::{Decoder, Texts};
use crate::formats::own::plan::Role;
use crate::formats::own::rows::{Context, RowReader};
use crate::formats::text::TextError;
use crate::model::SegmentNo;
use crate::system::vectorized;

const BLOCK: usize = 4096;
/// Stands in place of a value's index for a null or an empty list.
const NULL: u32 = u32::MAX;
/// Stands in place of a segment's number for a dictionary value that is not yet known to be exactly one segment id.
const UNKNOWN: SegmentNo = SegmentNo::MAX;
/// A dictionary's value that is longer than this counts against the file's allowance each time that it is used.
const SHORT_BYTES: usize = 64;

pub struct Column<'a> {
    pages: Pages<'a>,
    decoder: Decoder,
    allowance: &'a Allowance,
    max_repetition: u32,
    max_definition: u32,
    dictionary: Texts,
    has_long_values: bool,
    /// The segment number of each of the dictionary's values, or `UNKNOWN`.
    numbers: Vec<SegmentNo>,
    page: OpenPage,
    /// The block in hand, and the place in it. A repetition level of 0 starts a row.
    repetition: Vec<u32>,
    indexes: Vec<u32>,
    at: usize,
    /// Working space.
    definition: Vec<u32>,
    present: Vec<u32>,
    row: Vec<SegmentNo>,
}

/// What is left of the data page in hand.
#[derive(Default)]
struct OpenPage {
    left: usize,
    repetition: Hybrid,
    definition: Hybrid,
    /// The values' places in the dictionary. A page that has none spells its values out: they are in `spelt`, and
    /// `next` is the first that has not been read.
    indexes: Option<Hybrid>,
    spelt: Texts,
    next: u32,
}

impl<'a> Column<'a> {
    pub fn new(pages: Pages<'a>, column: &ColumnDescriptor, decoder: Decoder, allowance: &'a Allowance) -> Column<'a> {
        Column {
            pages,
            decoder,
            allowance,
            max_repetition: column.max_rep_level() as u32,
            max_definition: column.max_def_level() as u32,
            dictionary: Texts::default(),
            has_long_values: false,
            numbers: vec![],
            page: OpenPage::default(),
            repetition: vec![],
            indexes: vec![],
            at: 0,
            definition: vec![],
            present: vec![],
            row: vec![],
        }
    }

    /// Gives `rows` each value of the next row, and returns how many values and nulls that had.
    #[inline(always)]
    pub fn read_row(&mut self, role: &Role, context: &Context, rows: &mut RowReader) -> Result<u64, TextError> {
        if (self.at == self.indexes.len() && !self.next_block()?) || self.repetition[self.at] != 0 {
            return Err(corrupt("a column has too few rows"));
        }
        let mut count = 0;
        loop {
            let further = self.repetition[self.at + 1..].iter().take_while(|level| **level != 0).count();
            self.read_values(further + 1, role, context, rows)?;
            count += further as u64 + 1;
            // Only a list can go on in the next block.
            let may_go_on = self.at == self.indexes.len() && self.max_repetition > 0;
            if !may_go_on || !self.next_block()? || self.repetition[0] == 0 {
                return Ok(count);
            }
        }
    }

    /// Checks that no row is left, and returns the hash of its pages.
    pub fn finish(mut self) -> Result<u128, TextError> {
        if self.at < self.indexes.len() || self.next_block()? {
            return Err(corrupt("a column has too many rows"));
        }
        Ok(self.pages.content())
    }

    #[inline(always)]
    fn read_values(
        &mut self,
        count: usize,
        role: &Role,
        context: &Context,
        rows: &mut RowReader,
    ) -> Result<(), TextError> {
        let indexes = &self.indexes[self.at..self.at + count];
        self.at += count;
        let is_numbered = self.page.indexes.is_some() && *role == Role::Segments;
        if is_numbered {
            let numbers = &self.numbers[..];
            self.row.clear();
            self.row.extend(indexes.iter().map(|index| numbers.get(*index as usize).copied().unwrap_or(UNKNOWN)));
            if !self.row.iter().fold(false, |any, number| any | (*number == UNKNOWN)) {
                rows.push_numbers(&self.row);
                return Ok(());
            }
        }
        let texts = if self.page.indexes.is_some() { &self.dictionary } else { &self.page.spelt };
        for index in indexes.iter().filter(|index| **index != NULL).map(|index| *index as usize) {
            rows.cell(context, role, &texts.bytes, texts.range(index))?;
            if is_numbered && self.numbers[index] == UNKNOWN {
                self.numbers[index] = rows.number_of(&texts.bytes[texts.range(index)]).unwrap_or(UNKNOWN);
            }
        }
        Ok(())
    }

    /// Decodes the next block, and opens further pages if it must. It returns false at the column's end.
    #[inline(never)]
    fn next_block(&mut self) -> Result<bool, TextError> {
        while self.page.left == 0 {
            match self.pages.next()? {
                Some(page) if page.is_dictionary => self.open_dictionary(page)?,
                Some(page) => self.open_page(page)?,
                None => return Ok(false),
            }
        }
        vectorized(
            #[inline(always)]
            || self.decode_block(),
        )
        .ok_or_else(|| corrupt("a page's levels or indexes are wrong"))?;
        if self.has_long_values && self.page.indexes.is_some() {
            self.allowance
                .spend(self.present.iter().map(|index| self.dictionary.range(*index as usize).len() as u64).sum())?;
        }
        Ok(true)
    }

    #[inline(always)]
    fn decode_block(&mut self) -> Option<()> {
        let Column { page, definition, present, indexes, .. } = self;
        let (count, max_definition) = (page.left.min(BLOCK), self.max_definition);
        page.left -= count;
        page.repetition.read(count, &mut self.repetition)?;
        page.definition.read(count, definition)?;
        let values = definition.iter().filter(|level| **level == max_definition).count();
        if let Some(hybrid) = &mut page.indexes {
            hybrid.read(values, present)?;
            if present.iter().copied().max().is_some_and(|highest| highest as usize >= self.dictionary.count()) {
                return None;
            }
        } else {
            present.clear();
            present.extend(page.next..page.next + values as u32);
            page.next += values as u32;
        }
        indexes.clear();
        if values == count {
            indexes.extend_from_slice(present);
        } else {
            let mut present = present.iter().copied();
            let index = |level: &u32| if *level == max_definition { present.next().unwrap_or(NULL) } else { NULL };
            indexes.extend(definition.iter().map(index));
        }
        self.at = 0;
        Some(())
    }

    fn open_dictionary(&mut self, page: Page) -> Result<(), TextError> {
        self.decoder.decode(page.values, Encoding::PLAIN, page.count, &mut self.dictionary)?;
        self.has_long_values = (0..page.count).any(|index| self.dictionary.range(index).len() > SHORT_BYTES);
        self.numbers = vec![UNKNOWN; page.count];
        Ok(())
    }

    fn open_page(
        &mut self,
        Page { count, encoding, repetition, definition, mut values, .. }: Page,
    ) -> Result<(), TextError> {
        self.allowance.spend(count as u64 * VALUE_BYTES)?;
        let (page, width) = (&mut self.page, |highest: u32| (u32::BITS - highest.leading_zeros()) as usize);
        page.repetition = Hybrid::new(repetition, width(self.max_repetition));
        page.definition = Hybrid::new(definition, width(self.max_definition));
        page.left = count;
        page.next = 0;
        if matches!(encoding, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY) {
            let width = values.split_to(values.len().min(1)).first().map_or(1, |width| usize::from(*width));
            page.indexes = Some(Hybrid::new(values, width));
            return if width <= 32 { Ok(()) } else { Err(corrupt("a page's indexes are too wide")) };
        }
        page.indexes = None;
        let (mut levels, mut present) = (page.definition.clone(), 0);
        for start in (0..count).step_by(BLOCK) {
            levels
                .read(BLOCK.min(count - start), &mut self.definition)
                .ok_or_else(|| corrupt("a page has too few levels"))?;
            present += self.definition.iter().filter(|level| **level == self.max_definition).count();
        }
        let packed_bytes = values.len();
        self.decoder.decode(values, encoding, present, &mut page.spelt)?;
        self.allowance.spend(page.spelt.bytes.len().saturating_sub(packed_bytes) as u64)
    }
}
