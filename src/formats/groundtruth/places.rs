//! Reads the operator's GeoJSON file of places, one feature at a time, and refuses it at the first fault.

use std::collections::HashMap;
use std::fmt;
use std::io::Read;

use geo::{Area, Coord, LineString, Polygon};
use geojson::{Feature, GeometryValue, Position};
use serde::Deserialize;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde_json::Value;
use smallvec::SmallVec;
use xxhash_rust::xxh3::Xxh3;

use super::countries::Countries;
use super::shapes::{Index, Shapes};
use crate::formats::cells::header_name;
use crate::formats::exported::list_items;
use crate::formats::price;
use crate::model::{MAX_SEGMENTS, Segment, decoded, is_null, is_segment_id};

/// How much of a name or value a message repeats.
const QUOTED_CHARS: usize = 80;

pub struct Places {
    /// In the file's order.
    pub places: Vec<Place>,
    pub segments: Vec<Segment>,
    pub index: Index,
    pub fingerprint: u64,
    /// The names of the places that lie in none of the countries, and so can have no visit.
    pub abroad: Vec<String>,
}

pub struct Place {
    /// A sensitive place has none, whatever the file gives it.
    pub segments: SmallVec<u32, 4>,
    pub min_dwell_s: u32,
}

impl Place {
    #[inline]
    pub fn is_sensitive(&self) -> bool {
        self.segments.is_empty()
    }
}

impl Places {
    pub fn read(geojson: impl Read, countries: &Countries) -> Result<Places, String> {
        let mut text = Vec::new();
        decoded(geojson).read_to_end(&mut text).map_err(|error| format!("the places cannot be read: {error}"))?;
        let text = String::from_utf8_lossy(&text);
        let not_collection = || "the places are not a GeoJSON FeatureCollection".to_owned();
        if !text.trim_start().starts_with('{') {
            return Err(not_collection());
        }
        let collection: Collection = serde_json::from_str(&text).map_err(|error| error.to_string())?;
        match collection.features {
            Some(features) if collection.r#type == "FeatureCollection" => features.finish(countries),
            _ => Err(not_collection()),
        }
    }
}

#[derive(Deserialize)]
struct Collection {
    #[serde(default)]
    r#type: String,
    features: Option<Features>,
}

/// What the features read so far add up to.
#[derive(Default)]
struct Features {
    places: Vec<Place>,
    segments: Vec<Segment>,
    segment_numbers: HashMap<String, u32>,
    shapes: Shapes,
    /// For each place: what messages call it, and its centre or the corners of each of its polygons.
    outlines: Vec<(String, Vec<Vec<Coord>>)>,
    hash: Xxh3,
}

impl<'de> Deserialize<'de> for Features {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Features, D::Error> {
        deserializer.deserialize_seq(Features::default())
    }
}

impl<'de> Visitor<'de> for Features {
    type Value = Features;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of features")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Features, A::Error> {
        loop {
            let index = self.places.len();
            let next = list.next_element::<Value>();
            let Some(feature) = next.map_err(|error| Error::custom(format!("features[{index}]: {error}")))? else {
                return Ok(self);
            };
            let name = [&feature["properties"]["name"], &feature["id"]].into_iter().find(|name| !name.is_null());
            let name =
                format!("features[{index}]{}", name.map(|name| format!(" ({})", quoted(name))).unwrap_or_default());
            self.outlines.push((name.clone(), vec![]));
            self.add(&feature).map_err(|fault| Error::custom(format!("{name}: {fault}")))?;
        }
    }
}

impl Features {
    fn add(&mut self, feature: &Value) -> Result<(), String> {
        let parsed = Feature::deserialize(feature).map_err(|error| format!("it is not a GeoJSON feature: {error}"))?;
        let properties = &feature["properties"];
        check_keys(feature)?;
        self.add_geometry(parsed.geometry.ok_or("it has no geometry")?.value, properties)?;
        let min_dwell_s = number(properties, "min_dwell_s")?.unwrap_or(0.0).ceil() as u32;
        let segments = match &properties["sensitive"] {
            Value::Bool(true) => SmallVec::new(),
            Value::Bool(false) | Value::Null => self.add_segments(properties)?,
            other => return Err(format!("sensitive is {}, not true or false", quoted(other))),
        };
        for number in [min_dwell_s, segments.len() as u32].iter().chain(&segments) {
            self.hash.update(&number.to_le_bytes());
        }
        self.places.push(Place { segments, min_dwell_s });
        Ok(())
    }

    fn add_geometry(&mut self, geometry: GeometryValue, properties: &Value) -> Result<(), String> {
        match geometry {
            GeometryValue::Point { coordinates } => {
                let radius_m = number(properties, "radius_m")?.filter(|&radius_m| radius_m > 0.0);
                let radius_m = radius_m.ok_or("a point needs a radius_m above 0")?;
                let centre = self.coord(&coordinates)?;
                self.hash.update(&radius_m.to_le_bytes());
                self.add_outline(vec![centre]);
                self.shapes.add_circle(self.places.len() as u32, centre, radius_m);
                Ok(())
            }
            GeometryValue::Polygon { coordinates } => self.add_polygon(&coordinates),
            GeometryValue::MultiPolygon { coordinates } if coordinates.is_empty() => Err("it has no polygon".into()),
            GeometryValue::MultiPolygon { coordinates } => {
                coordinates.iter().try_for_each(|rings| self.add_polygon(rings))
            }
            other => Err(format!("it is a {}; use a Polygon, a MultiPolygon or a Point", other.type_name())),
        }
    }

    fn add_polygon(&mut self, rings: &[Vec<Position>]) -> Result<(), String> {
        self.hash.update(&(rings.len() as u64).to_le_bytes());
        let (outline, holes) = rings.split_first().ok_or("a polygon has no ring")?;
        let outline = self.ring(outline)?;
        self.add_outline(outline.0.clone());
        let polygon = Polygon::new(outline, holes.iter().map(|hole| self.ring(hole)).collect::<Result<_, _>>()?);
        if polygon.unsigned_area() == 0.0 {
            return Err("a polygon has no area, or crosses itself".into());
        }
        self.shapes.add_polygon(self.places.len() as u32, polygon);
        Ok(())
    }

    fn add_outline(&mut self, corners: Vec<Coord>) {
        self.outlines.last_mut().expect("a feature is named before it is read").1.push(corners);
    }

    fn ring(&mut self, positions: &[Position]) -> Result<LineString, String> {
        self.hash.update(&(positions.len() as u64).to_le_bytes());
        let ring = LineString(positions.iter().map(|position| self.coord(position)).collect::<Result<_, _>>()?);
        if ring.0.len() < 4 || !ring.is_closed() {
            return Err("a ring needs at least four positions, the last the same as the first".into());
        }
        // Read as GeoJSON says, such an edge goes the long way round the world.
        if ring.lines().any(|edge| edge.dx().abs() > 180.0 && edge.dx().abs() < 360.0) {
            return Err("an edge spans over 180° of longitude; cut the polygon at the antimeridian".into());
        }
        Ok(ring)
    }

    fn coord(&mut self, position: &Position) -> Result<Coord, String> {
        match *position.as_slice() {
            [x, y, ..] if x.abs() <= 180.0 && y.abs() <= 90.0 => {
                self.hash.update(&x.to_le_bytes());
                self.hash.update(&y.to_le_bytes());
                Ok(Coord { x, y })
            }
            _ => Err(format!("{} is not [longitude, latitude] in degrees", quoted(&position.as_slice().into()))),
        }
    }

    fn add_segments(&mut self, properties: &Value) -> Result<SmallVec<u32, 4>, String> {
        let ids = properties["segments"].as_array().filter(|ids| !ids.is_empty());
        let ids = ids.ok_or("it needs segments, a list of one or more ids, or else sensitive: true")?;
        let name = text(&properties["name"]).unwrap_or_default();
        let cpm_micros = match &properties["price"] {
            Value::Null => 0,
            given => price::parse_micros(&text(given).unwrap_or_default())
                .map_err(|wrong| format!("{}: {}", wrong.cause, quoted(given)))?,
        };
        let mut numbers = SmallVec::new();
        for given in ids {
            let id = text(given).filter(|id| is_one_id(id) && !given.is_f64());
            let id = id.ok_or_else(|| {
                format!("{} is not a segment id: 1 to 128 bytes, no space, and no list or null", quoted(given))
            })?;
            let number = *self.segment_numbers.entry(id).or_insert_with_key(|id| {
                self.segments.push(Segment { id: id.clone(), active: true, ..Segment::default() });
                self.segments.len() as u32 - 1
            });
            if self.segments.len() > MAX_SEGMENTS {
                return Err(format!("the places have more than {MAX_SEGMENTS} distinct segments"));
            }
            let segment = &mut self.segments[number as usize];
            segment.cpm_micros = segment.cpm_micros.max(cpm_micros);
            segment.is_free |= cpm_micros == 0 && !properties["price"].is_null();
            // One shop's name would mislead for a segment of many, so where names differ the id serves.
            if !name.is_empty() && segment.name != name {
                segment.name = if segment.name.is_empty() { name.clone() } else { segment.id.clone() };
            }
            numbers.push(number);
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    fn finish(mut self, countries: &Countries) -> Result<Places, String> {
        let mut abroad = vec![];
        for ((name, parts), place) in self.outlines.into_iter().zip(&self.places) {
            if !parts.iter().any(|corners| countries.miss(corners)) {
                continue;
            }
            if place.is_sensitive() {
                return Err(format!(
                    "{name}: it is sensitive and lies outside `countries`, so it guards nobody; check that \
                     [longitude, latitude] are not swapped, or add its country"
                ));
            }
            abroad.push(name);
        }
        for segment in &mut self.segments {
            if segment.name.is_empty() {
                segment.name = segment.id.clone();
            }
            let Segment { id, name, cpm_micros, .. } = segment;
            self.hash.update(format!("{id} {cpm_micros} {} {name}", name.len()).as_bytes());
        }
        let fingerprint = self.hash.digest();
        Ok(Places { places: self.places, segments: self.segments, index: self.shapes.index(), fingerprint, abroad })
    }
}

/// Refuses a key that looks like a misspelt or misplaced `sensitive` or `min_dwell_s`, since the rule that it was meant
/// for would silently be off. Any other key is the operator's own.
fn check_keys(feature: &Value) -> Result<(), String> {
    let properties = &feature["properties"];
    let is_sensitive = |name: &str| name.strip_prefix("is").unwrap_or(name).starts_with("sensitiv");
    let is_dwell = |name: &str| {
        let unit = name.trim_start_matches("minimum").trim_start_matches("min").strip_prefix("dwell");
        unit.is_some_and(|unit| !unit.starts_with("ing") && !unit.starts_with("er"))
    };
    for (meant, is_alike) in [("sensitive", &is_sensitive as &dyn Fn(&str) -> bool), ("min_dwell_s", &is_dwell)] {
        let is_near = |key: &str| {
            is_alike(&header_name(key)) || strsim::damerau_levenshtein(&header_name(key), &header_name(meant)) <= 2
        };
        let is_off = |value: &Value| value.is_null() || *value == false || *value == 0;
        // Where the right key is there and turns the rule off, text under a similar key is only a remark on that.
        let turns_on = |value: &Value| !is_off(value) && (properties[meant].is_null() || !value.is_string());
        let inside = properties.as_object().into_iter().flatten().filter(|(key, _)| *key != meant);
        let mut keys = inside.chain(feature.as_object().into_iter().flatten());
        if is_off(&properties[meant])
            && let Some((key, _)) = keys.find(|(key, value)| turns_on(value) && is_near(key))
        {
            let key = quoted(&key.as_str().into());
            return Err(format!(
                "the key {key} is not read; write \"{meant}\" in its properties, or give the key another name"
            ));
        }
    }
    Ok(())
}

fn is_one_id(id: &str) -> bool {
    is_segment_id(id) && !is_null(id.as_bytes()) && !id.contains([',', ';']) && list_items(id).is_none()
}

/// A string or a number as text. Files made from spreadsheets have either where the other is meant.
fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

fn number(properties: &Value, name: &str) -> Result<Option<f64>, String> {
    let given = &properties[name];
    match text(given).and_then(|text| text.parse::<f64>().ok()) {
        Some(number) if number.is_finite() && number >= 0.0 => Ok(Some(number)),
        _ if given.is_null() => Ok(None),
        _ => Err(format!("{name} is {}, not a number of 0 or more", quoted(given))),
    }
}

/// The start of a value, as JSON with no control character.
fn quoted(value: &Value) -> String {
    value.to_string().chars().filter(|c| !c.is_control()).take(QUOTED_CHARS).collect()
}
