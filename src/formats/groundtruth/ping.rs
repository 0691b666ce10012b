//! Reads rows of pings, drops those that a rule keeps out, and finds the places that the rest are at.

use std::ops::Range;

use geo::Coord;

use super::columns::Columns;
use super::consent::{self, NO_CONSENT_STRING};
use super::records::Records;
use super::rules::Rules;
use super::split::{Split, number};
use crate::formats::cells;
use crate::formats::exported::flag;
use crate::model::{Cause, Day, IdType, Key, Kind, Tally, is_missing};

/// A repeated header is noted, but is not counted as a row.
pub const REPEATED_HEADER: Cause =
    Cause::new(Kind::Warning, "the header comes again among the rows", "write the header once in each part");

const FRESH_BEFORE_DAY_S: i64 = 96 * 3600;
const FRESH_AFTER_DAY_S: i64 = 24 * 3600;
/// A timestamp from this on is in milliseconds, and a lower one in seconds. As seconds it would be in the year 5138,
/// and as milliseconds it is in 1973.
const FIRST_MILLISECONDS: f64 = 1e11;
const MAX_ACCURACY_M: f64 = 100.0;
const MAX_SPEED_MPH: f64 = 5.0;

const TOO_FEW_CELLS: Cause =
    bad("the row has fewer cells than the header", "keep each row on one line, with a comma for every column");
const TOO_MANY_CELLS: Cause =
    bad("the row has more cells than the header", "put a backslash before each comma in a value");
const WRONG_SEPARATOR: Cause =
    bad("the row is separated by tabs, semicolons or pipes", "separate cells by commas, as in the header");
const NOT_MOBILE: Cause = bad("uidtype is not a type of mobile advertising id", "send IDFA, GAID or AAID");
const BAD_TIME: Cause = bad("exptimestamp is not a number", "send Unix time in milliseconds");
const ROUNDED_TIME: Cause = bad(
    "exptimestamp is in a spreadsheet's scientific notation, and has lost digits",
    "export the column as text, or as a whole number",
);
const BAD_POSITION: Cause =
    bad("lat and lon are not a position", "send decimal degrees: lat from -90 to 90, and lon from -180 to 180");
const BAD_ACCURACY: Cause = bad("ha is not a number", "send metres, without the unit");
const BAD_SPEED: Cause = bad("speed is not a number", "send miles an hour without the unit, or leave it empty");

const NOT_APP: Cause = dropped("recordtype is not 0, an app", "send only pings from mobile apps, with recordtype 0");
const LIMITED: Cause = dropped("lmt is not 0", "leave out users who limit ad tracking, and send 0 for the rest");
const LMT_UNKNOWN: Cause =
    dropped("lmt is neither 0 nor 1", "send 1 for users who limit ad tracking, and 0 for the rest");
const COPPA_UNKNOWN: Cause = dropped("coppa is not 0, 1 or empty", "send 1 for pings that are subject to COPPA");
const NOT_FLAGGED: Cause = dropped(
    "the ping is from where the GDPR holds, but gdpr is 0 and there is no consent string",
    "send gdpr as 1, with the user's TCF v2 string, for pings from the EEA and the UK",
);
const CHILD: Cause = dropped("coppa is neither 0 nor empty", "leave out pings that are subject to COPPA");
const GDPR_UNKNOWN: Cause = dropped("gdpr is neither 0 nor 1", "send 1 for users in the EU or EEA, and 0 for the rest");
const NO_VENDOR: Cause = dropped(
    "the GDPR holds, and no tcf_vendor_id is set to check consent for",
    "leave out users under the GDPR, or ask the operator to set tcf_vendor_id",
);
const STALE: Cause = dropped("the ping is from over 96 hours before the folder's day", "deliver pings within 96 hours");
const EARLY: Cause =
    dropped("the ping is from over 24 hours after the folder's day", "check the clock, its unit and the folder's date");
const ABROAD: Cause = dropped(
    "the ping is not in a supported country",
    "leave out other countries, and check lat and lon are not swapped",
);
const INACCURATE: Cause =
    dropped("ha is not above 0 and at most 100 m", "send the device's accuracy, and leave out coarser fixes");
const PASSING: Cause = dropped("speed is over 5 mph", "nothing, if speed is in miles an hour: passing by is no visit");
const SENSITIVE: Cause = dropped("the ping is at a sensitive place", "nothing: such pings are never used");

/// What one chunk of rows gave.
#[derive(Debug, Default)]
pub struct Pings {
    /// Its lines count from 1 within the chunk.
    pub tally: Tally,
    pub lines: u64,
    pub sightings: Vec<Sighting>,
    /// The types of the pings that passed the rules, each once.
    pub id_types: Vec<IdType>,
}

/// A listener seen inside a place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub id_type: IdType,
    pub key: Key,
    pub place: u32,
    pub unix_s: u32,
}

/// Reads whole lines from below a part's header. A ping that breaks several rules is counted under the first.
pub fn read_pings(chunk: &[u8], columns: &Columns, rules: &Rules, folder_day: Day) -> Pings {
    let fresh_s = folder_day.start_unix_s() - FRESH_BEFORE_DAY_S..folder_day.plus(1).start_unix_s() + FRESH_AFTER_DAY_S;
    let mut pings = Pings::default();
    let mut split = Split::default();
    let mut places = Vec::new();
    let mut records = Records::new(chunk, columns);
    while let Some((line, further_lines)) = records.next(&mut split) {
        pings.lines += 1;
        let row = Row { line, split: &split, columns };
        let sighted = row.ping(rules, &fresh_s).and_then(|ping| ping.sight(rules, &mut places, &mut pings));
        match sighted {
            Ok(()) => pings.tally.rows += 1,
            Err(_) if split.cells(line).all(<[u8]>::is_empty) => {}
            Err(_) if row.is_header() => pings.tally.note(REPEATED_HEADER, pings.lines, line),
            Err(cause) => {
                pings.tally.rows += 1;
                // A sample would say who was at the sensitive place.
                pings.tally.note(cause, pings.lines, if cause == SENSITIVE { b"" } else { line });
            }
        }
        pings.lines += further_lines;
    }
    for sample in pings.tally.findings.iter_mut().flat_map(|finding| &mut finding.places) {
        sample.text = without_coordinates(&sample.text);
    }
    pings
}

/// Whether pings dropped for this cause are ones that the spec forbids. The rest are sound, and only of no use here.
pub fn breaks_spec(cause: &str) -> bool {
    let flags = [NOT_APP, LMT_UNKNOWN, COPPA_UNKNOWN, GDPR_UNKNOWN, NOT_FLAGGED];
    let others = [NO_CONSENT_STRING, consent::UNREADABLE, consent::INVALID, STALE, EARLY, ABROAD];
    flags.iter().chain(&others).any(|known| known.cause == cause)
}

struct Row<'a> {
    line: &'a [u8],
    split: &'a Split,
    columns: &'a Columns,
}

/// A ping that has passed every rule but the one on sensitive places.
struct Ping {
    id_type: IdType,
    key: Key,
    unix_s: u32,
    point: Coord,
}

impl Row<'_> {
    #[inline]
    fn ping(&self, rules: &Rules, fresh_s: &Range<i64>) -> Result<Ping, Cause> {
        let columns = self.columns;
        self.check_width()?;
        // First, because partners blank the id and position of users who opted out, and those rows are not bad.
        let has_consent = self.check_permission(rules.tcf_vendor_id)?;

        let id_type = mobile_type(self.cell(columns.uidtype)).ok_or(NOT_MOBILE)?;
        let key = id_type.key(self.cell(columns.uid)).map_err(cells::id_cause)?;
        let time = self.cell(columns.exptimestamp);
        require(!matches!(time, [.., b'E' | b'e', b'+', _, _]) || time.len() >= 15, ROUNDED_TIME)?;
        let time = number(time).ok_or(BAD_TIME)?;
        let lat = number(self.cell(columns.lat)).filter(|lat| lat.abs() <= 90.0).ok_or(BAD_POSITION)?;
        let lon = number(self.cell(columns.lon)).filter(|lon| lon.abs() <= 180.0).ok_or(BAD_POSITION)?;
        let accuracy_m = self.number_or_zero(columns.ha).ok_or(BAD_ACCURACY)?;
        let speed_mph = self.number_or_zero(columns.speed).ok_or(BAD_SPEED)?;

        let unix_s = if time < FIRST_MILLISECONDS { time as i64 } else { time as i64 / 1000 };
        require(unix_s >= fresh_s.start.max(0), STALE)?;
        let unix_s = u32::try_from(unix_s).ok().filter(|_| unix_s < fresh_s.end).ok_or(EARLY)?;
        require(rules.countries.contain(lat, lon), ABROAD)?;
        if !has_consent && rules.countries.is_under_gdpr(lat, lon) {
            self.check_consent(rules.tcf_vendor_id, NOT_FLAGGED)?;
        }
        require(accuracy_m > 0.0 && accuracy_m <= MAX_ACCURACY_M, INACCURATE)?;
        require(speed_mph <= MAX_SPEED_MPH, PASSING)?;
        Ok(Ping { id_type, key, unix_s, point: Coord { x: lon, y: lat } })
    }

    /// A cell too many or too few may have moved another value under `lmt`, so no such row is trusted.
    #[inline]
    fn check_width(&self) -> Result<(), Cause> {
        if self.split.count() < self.columns.named {
            let separators = self.line.iter().filter(|byte| b"\t;|".contains(byte)).count();
            return Err(if separators + 1 >= self.columns.named { WRONG_SEPARATOR } else { TOO_FEW_CELLS });
        }
        require(self.split.count() <= self.columns.width, TOO_MANY_CELLS)
    }

    /// Checks `recordtype` and the privacy flags. It returns whether a consent string had to be checked too.
    #[inline]
    fn check_permission(&self, tcf_vendor_id: Option<u16>) -> Result<bool, Cause> {
        let columns = self.columns;
        let recordtype = self.cell(columns.recordtype);
        require(recordtype == b"0" || number(recordtype) == Some(0.0), NOT_APP)?;
        require(!self.flag(columns.lmt).ok_or(LMT_UNKNOWN)?, LIMITED)?;
        if let Some(coppa) = columns.coppa {
            let is_child = self.flag(coppa).or_else(|| is_missing(self.cell(coppa)).then_some(false));
            require(!is_child.ok_or(COPPA_UNKNOWN)?, CHILD)?;
        }
        match self.flag(columns.gdpr) {
            Some(false) => Ok(false),
            Some(true) => self.check_consent(tcf_vendor_id, NO_CONSENT_STRING).map(|()| true),
            None => self.check_consent(tcf_vendor_id, GDPR_UNKNOWN).map(|()| true),
        }
    }

    fn check_consent(&self, tcf_vendor_id: Option<u16>, if_none: Cause) -> Result<(), Cause> {
        let mut strings = self.columns.consent.into_iter().map(|column| self.cell(column));
        consent::check(strings.find(|text| !is_missing(text)).ok_or(if_none)?, tcf_vendor_id.ok_or(NO_VENDOR)?)
    }

    /// Whether the row repeats the header. Every dropped row is asked, and most of a file may be dropped, so a look at
    /// `lat` comes before the costly comparison of names.
    fn is_header(&self) -> bool {
        self.split.count() == self.columns.width
            && self.cell(self.columns.lat).first().is_some_and(u8::is_ascii_alphabetic)
            && self.columns.is_repeated_by(self.split.cells(self.line))
    }

    #[inline(always)]
    fn cell(&self, column: usize) -> &[u8] {
        self.split.cell(self.line, column)
    }

    #[inline(always)]
    fn flag(&self, column: usize) -> Option<bool> {
        match self.cell(column) {
            b"0" => Some(false),
            b"" => None,
            cell => flag(cell),
        }
    }

    #[inline(always)]
    fn number_or_zero(&self, column: usize) -> Option<f64> {
        let cell = self.cell(column);
        if cell.is_empty() { Some(0.0) } else { number(cell).or_else(|| is_missing(cell).then_some(0.0)) }
    }
}

impl Ping {
    #[inline]
    fn sight(self, rules: &Rules, places: &mut Vec<u32>, pings: &mut Pings) -> Result<(), Cause> {
        let Ping { id_type, key, unix_s, point } = self;
        rules.places.index.find(point, places);
        require(!places.iter().any(|&place| rules.places.places[place as usize].is_sensitive()), SENSITIVE)?;
        if !pings.id_types.contains(&id_type) {
            pings.id_types.push(id_type.clone());
        }
        pings.sightings.extend(places.iter().map(|&place| Sighting { id_type: id_type.clone(), key, place, unix_s }));
        Ok(())
    }
}

/// Reads `uidtype`. The spec writes it in capitals, for which `IdType::parse` would allocate, so it is lowered here.
#[inline]
fn mobile_type(name: &[u8]) -> Option<IdType> {
    let mut buffer = [0; 12];
    let lower = buffer.get_mut(..name.len())?;
    lower.iter_mut().zip(name).for_each(|(lower, byte)| *lower = byte.to_ascii_lowercase());
    // GroundTruth's own Android SDK wrote `GIDFA`, and `|RAW` after the type of an id that is not hashed.
    match lower.strip_suffix(b"|raw").unwrap_or(lower) {
        b"gidfa" => Some(IdType::Gaid),
        name => IdType::parse(name).filter(IdType::is_mobile),
    }
}

/// A sample line with `37.79867` as `37.*`, and `37,79867` as `37,*`. It goes by shape, because a bad row's cells may be
/// under any column.
fn without_coordinates(line: &str) -> String {
    let (mut masked, mut rest) = (String::with_capacity(line.len()), line);
    while let Some(at) = rest.find(['.', ',']) {
        let (through_mark, after) = rest.split_at(at + 1);
        masked += through_mark;
        let whole_digits = masked.bytes().rev().skip(1).take_while(u8::is_ascii_digit).count();
        let (digits, tail) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
        let is_fraction = match digits.len() {
            0 | 1 => false,
            _ if through_mark.ends_with('.') => whole_digits > 0,
            _ if !(1..=3).contains(&whole_digits) || tail.starts_with('.') => false,
            // Between commas, these are far more likely to be a cell of their own: a small number, or a timestamp.
            2 | 10 | 13 => !tail.starts_with(','),
            _ => true,
        };
        masked += if is_fraction { "*" } else { digits };
        rest = tail;
    }
    masked + rest
}

#[inline(always)]
fn require(holds: bool, otherwise: Cause) -> Result<(), Cause> {
    if holds { Ok(()) } else { Err(otherwise) }
}

const fn bad(cause: &'static str, remedy: &'static str) -> Cause {
    Cause::new(Kind::Bad, cause, remedy)
}

const fn dropped(cause: &'static str, remedy: &'static str) -> Cause {
    Cause::new(Kind::Dropped, cause, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_has_only_whole_degrees_whatever_its_decimal_mark() {
        for (line, masked) in [
            ("a,37.79867,-122.41762,10,10,200.9", "a,37.*,-122.*,10,10,200.9"),
            (r#"a,"37,79867","-122,41",1,1798891200,b"#, r#"a,"37,*","-122,*",1,1798891200,b"#),
            ("a,37,79867,-122,41762,10", "a,37,*,-122,*,10"),
            ("a;37,79867;-122,41762", "a;37,*;-122,*"),
        ] {
            assert_eq!(without_coordinates(line), masked);
        }
    }
}
