//! JSON to protobuf. A value of the wrong type is refused where it starts, so nothing nests deeper than the messages do.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Unexpected, Visitor};

use super::schema::{Field, Kind, Message, SCHEMA};
use crate::formats::cells::without_bom;
use crate::grpc::wire::{write_bytes, write_nested};
use crate::model::write_varint;

struct Object<'a> {
    message: &'a Message,
    out: &'a mut Vec<u8>,
}

/// Finds a field by its name. An unknown one is refused, since a misspelt `privacy` must not be passed over.
struct Name<'a>(&'a Message);

struct Value<'a> {
    field: &'a Field,
    /// It is one of a repeated field's values, and not the list of them.
    is_item: bool,
    out: &'a mut Vec<u8>,
}

/// Appends the protobuf of a message's JSON. An empty body counts as `{}`.
pub fn message(message: &Message, json: &[u8], out: &mut Vec<u8>) -> Result<(), serde_json::Error> {
    let json = without_bom(json);
    let mut reader = serde_json::Deserializer::from_slice(if json.is_empty() { b"{}" } else { json });
    reader.deserialize_map(Object { message, out })?;
    reader.end()
}

impl<'de> Visitor<'de> for Object<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        // A bit for each field number.
        let mut given = 0_u16;
        while let Some(field) = map.next_key_seed(Name(self.message))? {
            if given >> field.number & 1 == 1 {
                return Err(Error::custom(format_args!("{} is given twice", field.json_name)));
            }
            given |= 1 << field.number;
            map.next_value_seed(Value { field, is_item: false, out: self.out })?;
        }
        Ok(())
    }
}

impl<'de, 'a> DeserializeSeed<'de> for Name<'a> {
    type Value = &'a Field;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<&'a Field, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<'a> Visitor<'_> for Name<'a> {
    type Value = &'a Field;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a field's name")
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<&'a Field, E> {
        self.0.fields.iter().find(|field| field.json_name == name || field.name == name).ok_or_else(|| {
            let names = Vec::from_iter(self.0.fields.iter().map(|field| &*field.json_name));
            let expected = if names.is_empty() { "none".into() } else { names.join(", ") };
            Error::custom(format_args!("unknown field {name:?}, expected {expected}"))
        })
    }
}

impl<'de> DeserializeSeed<'de> for Value<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl Value<'_> {
    /// The kind of value that is expected here, or `None` if a list is.
    fn kind(&self) -> Option<&Kind> {
        (self.is_item || !self.field.is_repeated).then_some(&self.field.kind)
    }

    fn write_number<E: Error>(self, number: u64) -> Result<(), E> {
        self.out.push(self.field.number << 3);
        write_varint(self.out, number as usize);
        Ok(())
    }
}

impl<'de> Visitor<'de> for Value<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let what = match self.kind() {
            None => "a list",
            Some(Kind::Text | Kind::Enum(_)) => "text",
            Some(Kind::Bytes) => "Base64",
            Some(Kind::Bool) => "true or false",
            Some(Kind::U32) => "a whole number from 0 to 4294967295",
            Some(Kind::U64) => "a whole number from 0",
            Some(Kind::Message(_) | Kind::Map(_)) => "an object",
        };
        write!(f, "{what} for {}", self.field.json_name)
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        if self.is_item { Err(Error::invalid_type(Unexpected::Unit, &self)) } else { Ok(()) }
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        match self.kind() {
            Some(Kind::Bool) => self.write_number(value.into()),
            _ => Err(Error::invalid_type(Unexpected::Bool(value), &self)),
        }
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        match self.kind() {
            Some(Kind::U32) if value <= u32::MAX.into() => self.write_number(value),
            Some(Kind::U64) => self.write_number(value),
            _ => Err(Error::invalid_value(Unexpected::Unsigned(value), &self)),
        }
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        match value.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(&value) {
            true => self.visit_u64(value as u64),
            false => Err(Error::invalid_value(Unexpected::Float(value), &self)),
        }
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        let base64 = || {
            [STANDARD_NO_PAD, URL_SAFE_NO_PAD].iter().find_map(|engine| engine.decode(text.trim_end_matches('=')).ok())
        };
        match self.kind() {
            Some(Kind::Text) => write_bytes(self.out, self.field.number, text.as_bytes()),
            Some(Kind::Bytes) if let Some(bytes) = base64() => write_bytes(self.out, self.field.number, &bytes),
            Some(Kind::U32 | Kind::U64) if let Ok(number) = text.parse() => return self.visit_u64(number),
            _ => return Err(Error::invalid_type(Unexpected::Other("text"), &self)),
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if self.kind().is_some() {
            return Err(Error::invalid_type(Unexpected::Seq, &self));
        }
        while items.next_element_seed(Value { field: self.field, is_item: true, out: self.out })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<(), A::Error> {
        let Some(&Kind::Message(place)) = self.kind() else { return Err(Error::invalid_type(Unexpected::Map, &self)) };
        write_nested(self.out, self.field.number, |out| Object { message: &SCHEMA.messages[place], out }.visit_map(map))
    }
}
