//! Turns a call's JSON into its protobuf and back, as proto3's JSON mapping has it, going by the proto file's descriptors.
//!
//! Bytes become bytes with no message built between them. Libraries that build one take many times a large request's or
//! answer's size in memory, which the bound on memory could not count.

mod read;
mod schema;
mod write;

pub use schema::Call;
pub use write::{end, write_number, write_string};

use self::schema::SCHEMA;

impl Call {
    /// The unary call that has this path, if there is one.
    pub fn of(path: &str) -> Option<Call> {
        SCHEMA.calls.get(path).copied()
    }

    /// Appends the protobuf of a request. An error says what is wrong with the JSON.
    pub fn read_request(self, json: &[u8], out: &mut Vec<u8>) -> Result<(), serde_json::Error> {
        read::message(&SCHEMA.messages[self.request], json, out)
    }

    /// Appends the JSON of an answer that this server has made.
    pub fn write_answer(self, protobuf: &[u8], out: &mut Vec<u8>) {
        write::message(&SCHEMA.messages[self.answer], protobuf, out);
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MapKey, MessageDescriptor, SerializeOptions, Value};

    use super::*;
    use crate::grpc::proto::DESCRIPTORS;

    fn random_message(descriptor: &MessageDescriptor, random: &mut fastrand::Rng) -> DynamicMessage {
        let mut message = DynamicMessage::new(descriptor.clone());
        for field in descriptor.fields() {
            let (count, mut random) = (random.usize(..3), random.fork());
            let mut one = || match field.kind() {
                Kind::String => Value::String(
                    (0..random.usize(..4)).map(|_| random.choice(['a', '"', '\\', '\n', 'é']).unwrap()).collect(),
                ),
                Kind::Bytes => Value::Bytes(random.u64(..).to_le_bytes()[random.usize(..8)..].to_vec().into()),
                Kind::Bool => Value::Bool(random.bool()),
                Kind::Uint32 => Value::U32(random.u32(..) >> random.u32(..32)),
                Kind::Uint64 => Value::U64(random.u64(..) >> random.u32(..64)),
                Kind::Enum(_) => Value::EnumNumber(random.i32(0..8)),
                Kind::Message(inner) => Value::Message(random_message(&inner, &mut random)),
                other => panic!("{other:?}"),
            };
            match (field.is_map(), field.is_list()) {
                (true, _) => message.set_field(
                    &field,
                    Value::Map((0..count).map(|at| (MapKey::String("k".repeat(at)), Value::U64(at as u64))).collect()),
                ),
                (_, true) => message.set_field(&field, Value::List((0..count).map(|_| one()).collect())),
                _ if count > 0 => message.set_field(&field, one()),
                _ => {}
            }
        }
        message
    }

    #[test]
    fn every_calls_messages_are_turned_as_another_library_turns_them() {
        let (pool, mut random) = (DescriptorPool::decode(DESCRIPTORS).unwrap(), fastrand::Rng::with_seed(1));
        let methods = Vec::from_iter(pool.services().flat_map(|service| Vec::from_iter(service.methods())));
        for (round, method) in
            methods.iter().filter(|method| !method.is_server_streaming()).cycle().take(2000).enumerate()
        {
            let call = Call::of(&format!("/{}/{}", method.parent_service().full_name(), method.name())).unwrap();
            let (request, mut json, mut protobuf) = (random_message(&method.input(), &mut random), vec![], vec![]);
            let options =
                SerializeOptions::new().use_proto_field_name(round % 2 == 0).skip_default_fields(round % 3 == 0);
            request.serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options).unwrap();
            call.read_request(&json, &mut protobuf).unwrap();
            assert_eq!(
                DynamicMessage::decode(method.input(), &protobuf[..]).unwrap().encode_to_vec(),
                request.encode_to_vec()
            );

            let (answer, mut json) = (random_message(&method.output(), &mut random), vec![]);
            call.write_answer(&answer.encode_to_vec(), &mut json);
            assert_eq!(
                serde_json::from_slice::<serde_json::Value>(&json).unwrap(),
                serde_json::to_value(&answer).unwrap()
            );
        }
    }

    #[test]
    fn a_field_that_is_unknown_repeated_or_of_another_type_is_named() {
        let call = Call::of("/segmentd.v1.LookupService/Lookup").unwrap();
        for (json, words) in [
            (r#"{"privcy": {}}"#, "unknown field \"privcy\", expected account, ids"),
            (r#"{"privacy": {"lmt": true}, "privacy": null}"#, "privacy is given twice"),
            (r#"{"privacy": {"lmt": 1}}"#, "true or false for lmt"),
            (r#"{"privacy": {"gppSid": [4294967296]}}"#, "for gppSid"),
            (r#"{"ids": "gaid:1"}"#, "a list for ids"),
            (r#"{"ids": [null]}"#, "text for ids"),
            ("[]", "an object"),
            ("{} {}", "trailing characters"),
        ] {
            let error = call.read_request(json.as_bytes(), &mut vec![]).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
