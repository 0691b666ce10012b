//! A team's `taxonomy.csv`, which gives segments names and prices.

use std::collections::BTreeMap;

use super::delimited::{Delimited, first_records};
use super::records::Records;
use crate::formats::price::parse_micros;
use crate::formats::taxonomy::{REPEATED, column_name, unless_null, valid_id, whole_text};
use crate::formats::text::{Text, TextError};
use crate::model::{Cause, Kind, MAX_SEGMENTS, Segment, Tally, TooManySegments};

const WRONG_CELLS: Cause = Cause::new(
    Kind::Bad,
    "the row has more cells than the header, or a stray quote",
    "put double quotes around a cell that has the separator in it",
);

/// The taxonomy's segments, each id once, and what reading them found.
pub fn read(text: &mut Text) -> Result<(Vec<Segment>, Tally), TextError> {
    let (text, mut segments, mut tally) = (whole_text(text)?, BTreeMap::new(), Tally::default());
    let is_id = |name: &String| name == "id" || name == "segment";
    let names_of = |cells: &[String]| Vec::from_iter(cells.iter().map(|cell| column_name(cell)));
    let first = first_records(&text, b',');
    let Some(header) = first.iter().find(|record| names_of(&record.cells).iter().any(is_id)) else {
        let lacks = TextError::Faulty("it has no id column; start it with the line id,name,price".into());
        return if first.is_empty() { Ok((vec![], tally)) } else { Err(lacks) };
    };
    let names = names_of(&header.cells);
    let [name, price] = ["name", "price"].map(|wanted| names.iter().position(|name| name == wanted));
    let places = [names.iter().position(|name| name == "id").or(names.iter().position(is_id)), name, price];

    let rows = &text[header.next..];
    let mut records = Records::new(rows, header.separator);
    while records.advance().is_some() {
        let (cells, line) = (records.texts(), header.lines + records.line);
        if cells.is_empty() || cells == header.cells {
            continue;
        }
        tally.rows += 1;
        let is_misshapen = records.has_stray_quote || cells.len() > names.len();
        if is_misshapen && records.spans_lines() {
            return Err(TextError::Faulty(format!("line {line}: {}", Delimited::unclosed_quote())));
        }
        let cell = |place: Option<usize>| place.and_then(|at| cells.get(at)).map_or("", |cell| unless_null(cell));
        let row = if is_misshapen { Err(WRONG_CELLS) } else { segment(places.map(cell)) };
        let amiss = match row {
            Ok(segment) => {
                let is_repeated = segments.insert(segment.id.clone(), segment).is_some();
                is_repeated.then_some(REPEATED)
            }
            Err(cause) => Some(cause),
        };
        if let Some(cause) = amiss {
            tally.note(cause, line, &rows[records.whole.clone()]);
        }
        if segments.len() > MAX_SEGMENTS {
            return Err(TextError::Faulty(TooManySegments.to_string()));
        }
    }
    Ok((segments.into_values().collect(), tally))
}

fn segment([id, name, price]: [&str; 3]) -> Result<Segment, Cause> {
    let price = (!price.is_empty()).then(|| parse_micros(price)).transpose()?;
    let (cpm_micros, is_free) = (price.unwrap_or(0), price == Some(0));
    Ok(Segment { id: valid_id(id)?, name: name.to_owned(), cpm_micros, is_free, active: true, ..Segment::default() })
}
