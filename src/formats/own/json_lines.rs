//! A team's own JSON Lines: one object on each line, whose keys are its columns.

use std::borrow::Cow;
use std::fmt;

use ahash::{AHashMap, AHashSet};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::plan::{Naming, Plan, Role, Source};
use super::rows::{Context, Record, RowReader};
use crate::formats::cells::{lines, without_bom};
use crate::formats::json_members::JsonString;
use crate::formats::text::TextError;
use crate::model::{Cause, Kind};

/// Keys beyond this many are not listed among a file's columns.
const MAX_COLUMNS: usize = 1000;
const ONE_A_LINE: &str = r#"write one object on each line, in pandas with orient="records", lines=True"#;
const NOT_AN_OBJECT: Cause = Cause::new(Kind::Bad, "the line is not one JSON object", ONE_A_LINE);
const NOT_A_VALUE: Cause = Cause::new(Kind::Bad, "a value is not text, a number or a list of those", ONE_A_LINE);

/// One file's layout, as far as its first chunk shows it.
#[derive(Debug)]
pub struct JsonLines {
    pub plan: Plan,
    has_main_segment_key: bool,
}

/// One line's keys and values, in the order in which they are written.
struct Object<'a>(Vec<(JsonString<'a>, &'a RawValue)>);

/// A value of one row.
enum Cell<'a> {
    Json(&'a RawValue),
    /// It comes from the file's path.
    Constant(&'a str),
}

impl JsonLines {
    /// A text with only empty lines has no layout.
    pub fn find(naming: Naming, first_chunk: &[u8], part: &str) -> Result<Option<JsonLines>, TextError> {
        let (mut names, mut known) = (vec![], AHashSet::new());
        let objects = lines(first_chunk).filter_map(|line| serde_json::from_slice::<Object>(line).ok());
        for (JsonString(key), _) in objects.flat_map(|object| object.0) {
            if names.len() < MAX_COLUMNS && known.insert(key.clone()) {
                names.push(key.into_owned());
            }
        }
        match names.is_empty() {
            true if first_chunk.trim_ascii().is_empty() => Ok(None),
            true => Err(TextError::Faulty(format!("it is not JSON Lines; {ONE_A_LINE}"))),
            false => Ok(Some(JsonLines {
                plan: Plan::new(naming, &names, part).map_err(TextError::Faulty)?,
                has_main_segment_key: names.iter().any(|name| naming.is_main_segment_column(name)),
            })),
        }
    }

    /// Reads whole lines, and returns how many there were. Line numbers count from the text's start.
    pub fn read(
        &self,
        text: &[u8],
        context: &Context,
        rows: &mut RowReader,
        mut record: impl Record,
    ) -> Result<u64, (u64, TextError)> {
        let (mut roles, mut count) = (AHashMap::new(), 0);
        for line in lines(text) {
            count += 1;
            match serde_json::from_slice(without_bom(line)) {
                Ok(object) => self.read_object(object, &mut roles, context, rows).map_err(|error| (count, error))?,
                Err(_) if line.trim_ascii().is_empty() => continue,
                Err(_) => rows.spoil_line(NOT_AN_OBJECT, line, true),
            }
            rows.end_row(context, count, &mut record);
        }
        Ok(count)
    }

    /// Gives `rows` one line's values. Programs leave out the keys of nulls, so a line may have a key that the first
    /// chunk lacked. Roles therefore go by each key's name, and `roles` remembers those that have been looked up.
    fn read_object<'a>(
        &self,
        Object(members): Object<'a>,
        roles: &mut AHashMap<Cow<'a, str>, Option<Role>>,
        context: &Context,
        rows: &mut RowReader,
    ) -> Result<(), TextError> {
        let is_read = |key: &str| !(self.has_main_segment_key && context.naming.is_second_segment_column(key));
        let mut cells = vec![];
        for (JsonString(key), value) in members {
            match roles.entry(key).or_insert_with_key(|key| context.naming.role(key).filter(|_| is_read(key))) {
                Some(Role::Segments) if self.plan.is_named_for_segment => {
                    return Err(TextError::Faulty(
                        "this line has segments, but the first lines have none; give every line the key".into(),
                    ));
                }
                Some(role) => cells.push((role.clone(), Cell::Json(value))),
                None => {}
            }
        }
        for (role, source) in &self.plan.steps {
            if let Source::Constant(value) = source {
                cells.push((role.clone(), Cell::Constant(value)));
            }
        }
        // As in `Plan::new`, an `id` with no `id_type` beside it is the team's own number for a customer.
        if !self.plan.steps.iter().any(|(role, _)| *role == Role::TypedId)
            && !cells.iter().any(|(role, _)| *role == Role::TypeOfId)
        {
            cells.retain(|(role, _)| *role != Role::TypedId);
        }
        cells.sort_by(|one, other| one.0.cmp(&other.0));
        for (role, cell) in cells {
            match cell {
                Cell::Json(list) if role == Role::Segments && read_known_segments(list.get(), rows) => {}
                Cell::Json(list) if list.get().starts_with('[') => {
                    let items: Vec<&RawValue> = serde_json::from_str(list.get()).unwrap_or_default();
                    items.into_iter().try_for_each(|item| read_value(item, &role, context, rows))?;
                }
                Cell::Json(value) => read_value(value, &role, context, rows)?,
                Cell::Constant(constant) => rows.constant(context, &role, constant)?,
            }
        }
        Ok(())
    }
}

/// Takes a list that has only segment ids which have been met before, as nearly every list has. It returns `false`, and
/// takes nothing, for any other value.
fn read_known_segments(json: &str, rows: &mut RowReader) -> bool {
    let [b'[', items @ .., b']'] = json.as_bytes() else { return false };
    // The JSON is well formed and has no escape, so a piece with a quote at each end is one whole string.
    let ids = items.split(|byte| *byte == b',').map(|item| match item.trim_ascii() {
        [b'"', id @ .., b'"'] => Some(id),
        number @ [b'0'..=b'9', ..] => Some(number),
        _ => None,
    });
    memchr::memchr(b'\\', items).is_none() && rows.push_known(ids)
}

/// A number is taken as it is written, so that a long one loses no digits.
fn read_value(value: &RawValue, role: &Role, context: &Context, rows: &mut RowReader) -> Result<(), TextError> {
    let text = match value.get().as_bytes() {
        b"null" => return Ok(()),
        [b'-' | b'0'..=b'9', ..] => Ok(JsonString(value.get().into())),
        _ => serde_json::from_str(value.get()),
    };
    match text {
        Ok(JsonString(text)) => rows.cell(context, role, text.as_bytes(), 0..text.len())?,
        Err(_) => rows.spoil_line(NOT_A_VALUE, value.get().as_bytes(), true),
    }
    Ok(())
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Object<'de>, D::Error> {
        deserializer.deserialize_map(Object(vec![]))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Object<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Object<'de>, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
