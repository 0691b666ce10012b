//! The messages of every unary call, in the form that turning them to and from JSON needs.

use std::sync::LazyLock;

use ahash::AHashMap;
use prost::Message as _;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorSet};

use crate::grpc::proto::DESCRIPTORS;

pub static SCHEMA: LazyLock<Schema> = LazyLock::new(Schema::new);

pub struct Schema {
    pub messages: Vec<Message>,
    /// By path.
    pub calls: AHashMap<String, Call>,
}

/// A unary call's two messages, by their places in the schema.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub(super) request: usize,
    pub(super) answer: usize,
}

pub struct Message {
    pub fields: Vec<Field>,
}

pub struct Field {
    /// It is below 16, so its key takes one byte.
    pub number: u8,
    /// As the proto file has it, and in lower camel case. JSON may have either.
    pub name: String,
    pub json_name: String,
    pub kind: Kind,
    pub is_repeated: bool,
}

/// The kinds that the proto file uses. Only answers have enums and maps.
pub enum Kind {
    Text,
    Bytes,
    Bool,
    U32,
    U64,
    Enum(Vec<(u64, String)>),
    /// It has the message's place in the schema.
    Message(usize),
    /// It has the place of its entries' message, whose first field is the key and is text.
    Map(usize),
}

/// Every type in the descriptors, by its full name.
#[derive(Default)]
struct Types {
    messages: Vec<(String, DescriptorProto)>,
    enums: AHashMap<String, EnumDescriptorProto>,
}

impl Schema {
    fn new() -> Schema {
        let sets = [DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET].map(FileDescriptorSet::decode);
        let files = Vec::from_iter(sets.into_iter().flat_map(|set| set.expect("the descriptors are built in").file));
        let mut types = Types::default();
        for file in &files {
            types.add(&format!(".{}", file.package()), &file.message_type, &file.enum_type);
        }
        let mut calls = AHashMap::new();
        for (file, service) in files.iter().flat_map(|file| file.service.iter().map(move |service| (file, service))) {
            for method in
                service.method.iter().filter(|method| !method.client_streaming() && !method.server_streaming())
            {
                let call =
                    Call { request: types.place(method.input_type()), answer: types.place(method.output_type()) };
                calls.insert(format!("/{}.{}/{}", file.package(), service.name(), method.name()), call);
            }
        }
        let fields = |message: &DescriptorProto| message.field.iter().map(|field| types.field(field)).collect();
        Schema {
            messages: types.messages.iter().map(|(_, message)| Message { fields: fields(message) }).collect(),
            calls,
        }
    }
}

impl Types {
    fn add(&mut self, scope: &str, messages: &[DescriptorProto], enums: &[EnumDescriptorProto]) {
        self.enums.extend(enums.iter().map(|found| (format!("{scope}.{}", found.name()), found.clone())));
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.add(&name, &message.nested_type, &message.enum_type);
            self.messages.push((name, message.clone()));
        }
    }

    fn place(&self, name: &str) -> usize {
        self.messages.iter().position(|(known, _)| known == name).expect("the descriptors are whole")
    }

    fn field(&self, field: &FieldDescriptorProto) -> Field {
        let kind = match field.r#type() {
            Type::String => Kind::Text,
            Type::Bytes => Kind::Bytes,
            Type::Bool => Kind::Bool,
            Type::Uint32 => Kind::U32,
            Type::Uint64 => Kind::U64,
            Type::Enum => {
                let values = self.enums[field.type_name()].value.iter();
                Kind::Enum(values.map(|value| (value.number() as u64, value.name().to_owned())).collect())
            }
            Type::Message => match self.place(field.type_name()) {
                place if self.messages[place].1.options.as_ref().is_some_and(|options| options.map_entry()) => {
                    Kind::Map(place)
                }
                place => Kind::Message(place),
            },
            other => panic!("JSON has no case for {}, which is of {other:?}", field.name()),
        };
        Field {
            number: u8::try_from(field.number())
                .ok()
                .filter(|number| *number < 16)
                .expect("fields are numbered below 16"),
            name: field.name().to_owned(),
            json_name: field.json_name().to_owned(),
            kind,
            is_repeated: field.label() == Label::Repeated,
        }
    }
}
