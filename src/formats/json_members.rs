//! Picks a few members out of JSON that has been found to be well formed, and builds nothing of the rest.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

/// The JSON of any value. One that is missing or null is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json<'a>(pub &'a str);

/// A JSON string, which is copied only if it has escapes.
#[derive(Deserialize)]
pub(super) struct JsonString<'a>(#[serde(borrow)] pub Cow<'a, str>);

struct Members<'n, const N: usize>([&'n str; N]);

struct Items<F>(F);

impl<'a> Json<'a> {
    /// An object's members of these names. Programs also write an empty object as `[]` or `""`. An error never has a value in it.
    pub fn members<const N: usize>(self, names: [&str; N]) -> Result<[Json<'a>; N], String> {
        match self.0.trim_ascii() {
            "" | "[]" | "\"\"" => Ok([Json::default(); N]),
            text if !text.starts_with('{') => Err("it is not a JSON object".into()),
            text => {
                let mut reader = Deserializer::from_str(text);
                let members = reader.deserialize_map(Members(names)).and_then(|members| reader.end().map(|()| members));
                members.map_err(|error| error.to_string())
            }
        }
    }

    /// Visits a list's items. Any other value is a list of itself.
    pub fn for_each(self, mut visit: impl FnMut(Json<'a>)) {
        if self.0.starts_with('[') {
            _ = Deserializer::from_str(self.0).deserialize_seq(Items(visit));
        } else {
            visit(self);
        }
    }

    /// A string's text, or any other value's JSON.
    pub fn text(self) -> Cow<'a, str> {
        match self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(inner) if inner.contains('\\') => serde_json::from_str(self.0).map_or(inner.into(), Cow::Owned),
            inner => inner.unwrap_or(self.0).into(),
        }
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_text_or_number(self) -> bool {
        self.0.starts_with(|first: char| first == '"' || first == '-' || first.is_ascii_digit())
    }

    fn of(value: Option<&'a RawValue>) -> Json<'a> {
        Json(value.map_or("", RawValue::get))
    }
}

impl<'a, const N: usize> Visitor<'a> for Members<'_, N> {
    type Value = [Json<'a>; N];

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = [None; N];
        while let Some(JsonString(name)) = map.next_key()? {
            let Some(at) = self.0.iter().position(|wanted| *wanted == name) else {
                map.next_value::<IgnoredAny>()?;
                continue;
            };
            let value = Json::of(map.next_value()?);
            if *found[at].get_or_insert(value) != value {
                return Err(serde::de::Error::custom(format!("{name} has two values")));
            }
        }
        Ok(found.map(Option::unwrap_or_default))
    }
}

impl<'a, F: FnMut(Json<'a>)> Visitor<'a> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            self.0(Json::of(item));
        }
        Ok(())
    }
}
