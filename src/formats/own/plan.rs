//! Works out from their names what a file's columns hold, and where its segments come from.

use std::collections::BTreeMap;
use std::net::IpAddr;

use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::names::is_made_by_machine;
use crate::formats::cells::header_name;
use crate::formats::id_shape::is_uuid_or_hash;
use crate::model::email::{ADDRESS_TYPE, EmailHash, masked};
use crate::model::{ColumnNames, IdType, is_segment_id, printable};

/// A message lists this many of a file's columns.
const LISTED: usize = 30;
const NAME_CHARS: usize = 64;
/// What Spark and DuckDB write in a folder's name for a null.
const NULL_FOLDERS: [&str; 2] = ["__HIVE_DEFAULT_PARTITION__", "NULL"];

/// A feed's settings that say what its own names for columns and id types mean.
#[derive(Clone, Copy)]
pub struct Naming<'a> {
    pub columns: &'a ColumnNames,
    pub id_types: &'a BTreeMap<IdType, IdType>,
}

/// What a column holds. A row's cells are read in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The type of the row's `TypedId`.
    TypeOfId,
    TypedId,
    /// The type is named as the file names it, so it may be `email` or a key of `id_types`.
    Id(IdType),
    Segments,
}

#[derive(Clone, Debug)]
pub enum Source {
    Column(usize),
    /// The same for every row. It comes from the file's path.
    Constant(String),
}

/// How to read one file's rows.
#[derive(Debug)]
pub struct Plan {
    pub(super) steps: Vec<(Role, Source)>,
    /// No column has segments, so the file's name is one.
    pub(super) is_named_for_segment: bool,
    pub uses: Vec<ColumnUse>,
}

/// How a column was understood, in words.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ColumnUse {
    pub column: String,
    pub read_as: String,
}

/// A column, or a part of the file's path that serves as one.
struct Input {
    /// What a report calls it.
    label: String,
    /// `None` if it is not read.
    role: Option<Role>,
    source: Source,
}

impl Naming<'_> {
    pub(super) fn role(&self, column: &str) -> Option<Role> {
        let name = header_name(column);
        if let Some((_, meaning)) = self.columns.meanings().find(|(own, _)| header_name(own) == name) {
            return self
                .role_by_name(&header_name(meaning))
                .or_else(|| IdType::parse(meaning.as_bytes()).map(Role::Id));
        }
        self.role_by_name(&name)
    }

    /// Whether a line of text may be a header that has an id column.
    pub(super) fn is_header(&self, names: &[String]) -> bool {
        let roles = Vec::from_iter(names.iter().filter_map(|name| self.role(name)));
        let has_pair = roles.contains(&Role::TypedId) && roles.len() > 1;
        (has_pair || roles.iter().any(|role| matches!(role, Role::Id(_)))) && !names.iter().any(|name| is_an_id(name))
    }

    pub(super) fn is_main_segment_column(&self, column: &str) -> bool {
        matches!(&*header_name(column), "segment" | "segments") && self.role(column) == Some(Role::Segments)
    }

    /// Whether a column holds segments only where there is no main column for them.
    pub(super) fn is_second_segment_column(&self, column: &str) -> bool {
        let name = header_name(column);
        matches!(&*name, "segmentid" | "segmentids") && self.columns.meanings().all(|(own, _)| header_name(own) != name)
    }

    fn role_by_name(&self, name: &str) -> Option<Role> {
        Some(match name {
            "id" => Role::TypedId,
            "idtype" => Role::TypeOfId,
            "segment" | "segments" | "segmentid" | "segmentids" => Role::Segments,
            ADDRESS_TYPE => Role::Id(IdType::Other(ADDRESS_TYPE.into())),
            _ => {
                let built_in = IdType::parse(name.as_bytes()).filter(IdType::is_well_known);
                let configured = self.id_types.iter().flat_map(|(own, meaning)| [own.clone(), meaning.clone()]);
                let mut others = IdType::other_well_known().chain(configured);
                Role::Id(built_in.or_else(|| others.find(|id_type| header_name(id_type.name()) == name))?)
            }
        })
    }
}

impl Plan {
    /// `part` is the file's path below its day's folder. A folder named `KEY=VALUE` in it serves as a column.
    pub(super) fn new(naming: Naming, names: &[String], part: &str) -> Result<Plan, String> {
        let (folders, file_name) = part.rsplit_once('/').unwrap_or(("", part));
        let of_column = |(at, name): (usize, &String)| Input {
            label: shown(name),
            role: naming.role(name),
            source: Source::Column(at),
        };
        let mut inputs = Vec::from_iter(names.iter().enumerate().map(of_column));
        for (key, value) in folders.split('/').filter_map(|folder| folder.split_once('=')) {
            let role = naming.role(key).filter(|role| matches!(role, Role::Segments | Role::TypeOfId));
            let value =
                if NULL_FOLDERS.contains(&value) { "".into() } else { percent_decode_str(value).decode_utf8_lossy() };
            let label = format!("the folder {}=", shown(key));
            inputs.push(Input { label, role, source: Source::Constant(value.into_owned()) });
        }
        pass_over_unpaired_id(&mut inputs);
        pass_over_second_segment_column(naming, names, &mut inputs);
        if !inputs.iter().any(|input| matches!(input.role, Some(Role::Id(_) | Role::TypedId))) {
            return Err(no_id_column(names));
        }
        let is_named_for_segment = !inputs.iter().any(|input| input.role == Some(Role::Segments));
        if is_named_for_segment {
            let source = Source::Constant(segment_of(file_name, names)?);
            inputs.push(Input { label: "the file's name".into(), role: Some(Role::Segments), source });
        }
        let use_of = |input: &Input| ColumnUse {
            column: input.label.clone(),
            read_as: describe(naming, input.role.as_ref(), &input.source),
        };
        let uses = inputs.iter().map(use_of).collect();
        let mut steps = Vec::from_iter(inputs.into_iter().filter_map(|input| Some((input.role?, input.source))));
        steps.sort_by(|one, other| one.0.cmp(&other.0));
        Ok(Plan { steps, is_named_for_segment, uses })
    }

    /// Whether a column may hold plain email addresses.
    pub(super) fn may_have_addresses(&self) -> bool {
        self.steps
            .iter()
            .any(|(role, _)| *role == Role::TypedId || matches!(role, Role::Id(named) if !named.is_well_known()))
    }

    /// The plan as text. The same bytes can give other rows under another plan, as when the file is renamed.
    pub fn fingerprint(&self) -> String {
        let step = |(role, source): &(Role, Source)| {
            let role = match role {
                Role::TypeOfId => "id_type",
                Role::TypedId => "id",
                Role::Id(id_type) => id_type.name(),
                Role::Segments => "segments",
            };
            match source {
                Source::Column(at) => format!("{role}@{at}\n"),
                Source::Constant(value) => format!("{role}={value}\n"),
            }
        };
        self.steps.iter().map(step).collect()
    }
}

/// `id` and `id_type` are read only as a pair. An `id` alone is the team's own number for a customer.
fn pass_over_unpaired_id(inputs: &mut [Input]) {
    let pair = [Role::TypedId, Role::TypeOfId].map(Some);
    if pair.iter().all(|half| inputs.iter().any(|input| input.role == *half)) {
        return;
    }
    for input in inputs {
        if pair.contains(&input.role) {
            input.role = None;
        }
    }
}

/// Beside a `segment` column, a `segment_id` is not read, unless the feed's `columns` gives it a meaning.
fn pass_over_second_segment_column(naming: Naming, names: &[String], inputs: &mut [Input]) {
    if names.iter().any(|name| naming.is_main_segment_column(name)) {
        for input in inputs.iter_mut().filter(|input| naming.is_second_segment_column(&input.label)) {
            input.role = None;
        }
    }
}

/// Why a file with these names, or this first row, cannot be read. A row is never quoted, since messages are stored.
pub(super) fn no_id_column(names: &[String]) -> String {
    let has_digits = |name: &String| name.bytes().filter(u8::is_ascii_digit).count() > 3 || name.parse::<f64>().is_ok();
    let example = names.iter().find(|name| !name.trim().is_empty()).map_or("COLUMN".into(), |name| shown(name));
    if names.iter().any(|name| is_an_id(name))
        || names.iter().filter(|name| has_digits(name)).count() * 2 >= names.len()
    {
        return format!(
            "it has no id column, and seems to have no header. Add a line of names, or name its {} column{} in order \
             under [feeds.\"own/NAME\"], as in columns = [\"gaid\", \"segment\"]",
            names.len(),
            if names.len() == 1 { "" } else { "s" }
        );
    }
    format!(
        "it has no id column; its columns are {}. Name one email, email_sha256, gaid, idfa, cookie or ip, or say what \
         one holds under [feeds.\"own/NAME\"], as in columns = {{ {example:?} = \"gaid\" }}",
        listed(names)
    )
}

/// Whether a cell is plainly some listener's id, and so no column's name.
fn is_an_id(cell: &str) -> bool {
    let cell = cell.trim();
    let is_base64 = cell.ends_with('=') && EmailHash::parse(cell.as_bytes()).is_some();
    cell.rfind('@').is_some_and(|at| at > 0)
        || is_uuid_or_hash(cell.as_bytes())
        || is_base64
        || cell.parse::<IpAddr>().is_ok()
}

fn segment_of(file_name: &str, names: &[String]) -> Result<String, String> {
    let stem = file_name.split('.').next().unwrap_or_default();
    let fault = match stem {
        _ if is_made_by_machine(stem) => "is one that an export job makes up",
        _ if !is_segment_id(stem) || stem.contains([',', ';', '|', '@']) => {
            "cannot be a segment id, which is up to 128 bytes with no space and none of , ; | @"
        }
        _ => return Ok(stem.to_owned()),
    };
    Err(format!(
        "it has no segment column, and its name {fault}. Name the file for its segment, or say which column has \
         segments, as in columns = {{ COLUMN = \"segment\" }}; its columns are {}",
        listed(names)
    ))
}

fn describe(naming: Naming, role: Option<&Role>, source: &Source) -> String {
    match (role, source) {
        (None, _) => "not read".into(),
        (Some(Role::Segments), Source::Constant(id)) => format!("the segment {}", shown(id)),
        (Some(Role::Segments), _) => "segment ids".into(),
        (Some(Role::TypeOfId), _) => "each id's type".into(),
        (Some(Role::TypedId), _) => "ids, of the type that each row gives".into(),
        (Some(Role::Id(named)), _) => match naming.id_types.get(named).unwrap_or(named) {
            id_type if id_type.is_named(ADDRESS_TYPE) => "email addresses, which are hashed to email_sha256".into(),
            id_type => format!("ids of the type {id_type}"),
        },
    }
}

fn listed(names: &[String]) -> String {
    let more = if names.len() > LISTED { format!(", and {} more", names.len() - LISTED) } else { String::new() };
    Vec::from_iter(names.iter().take(LISTED).map(|name| shown(name))).join(", ") + &more
}

pub(super) fn shown(name: &str) -> String {
    match name.trim() {
        "" => "(no name)".into(),
        name => printable(&masked(name)).chars().take(NAME_CHARS).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uses(columns: &str, names: &str, part: &str) -> String {
        let columns = toml::from_str(columns).map(ColumnNames::Meanings).unwrap();
        let names = Vec::from_iter(names.split(',').map(str::to_owned));
        match Plan::new(Naming { columns: &columns, id_types: &BTreeMap::new() }, &names, part) {
            Ok(plan) => Vec::from_iter(plan.uses.into_iter().map(|used| used.read_as)).join("; "),
            Err(why) => why,
        }
    }

    #[test]
    fn columns_go_by_their_names_and_the_path_fills_in() {
        let hashed = "email addresses, which are hashed to email_sha256";
        assert_eq!(uses("", "ID,E-mail", "vip.2027.csv"), format!("not read; {hashed}; the segment vip"));
        assert_eq!(uses("", "segment_id,segment,ip", "a.csv"), "not read; segment ids; ids of the type ip");
        assert_eq!(uses("", "Segments,AAID", "part-0.csv"), "segment ids; ids of the type gaid");
        assert_eq!(
            uses("dev = 'ramp_id'\nip = ''", "DEV,ip", "segment=a%3Ab/part-0.csv"),
            "ids of the type ramp_id; not read; the segment a:b"
        );
        assert!(uses("", "id", "id_type=gaid/a.csv").starts_with("ids, of the type that each row gives; each id's"));
    }

    #[test]
    fn a_refusal_lists_names_and_never_values() {
        assert!(uses("", "dev,aud", "a.csv").contains("its columns are dev, aud."));
        assert!(uses("", "gaid,aud", "part-0.csv").contains("an export job makes up"));
        for row in ["Ann,ann@example.com", "Ann,1234", "Ann,10.1.2.3"] {
            let why = uses("", row, "a.csv");
            assert!(why.contains("its 2 columns") && !why.contains("Ann"), "{why}");
        }
    }
}
