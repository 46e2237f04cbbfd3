//! Under which subject a record's schema is registered.

use super::framing::Part;
use crate::model::message::Topic;

/// How the subject of a key or a value that is written is named. A record's name is an Avro record's or a Protobuf
/// message's full name, or a JSON Schema's `title`.
///
/// With `Record` or `TopicRecord`, a type that is written in Avro or JSON needs a [schema of its
/// own](super::SchemaRegistryBuilder::schema), which gives the name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SubjectNaming {
    /// `orders-value` or `orders-key`, like Java's `TopicNameStrategy`.
    #[default]
    Topic,
    /// `shop.Order`, like Java's `RecordNameStrategy`.
    Record,
    /// `orders-shop.Order`, like Java's `TopicRecordNameStrategy`.
    TopicRecord,
}

impl SubjectNaming {
    /// `None` if it needs a record's name, and there is none.
    pub(super) fn subject(self, topic: &Topic, part: Part, record: Option<&str>) -> Option<String> {
        match self {
            Self::Topic => Some(format!("{topic}-{part}")),
            Self::Record => record.map(str::to_owned),
            Self::TopicRecord => record.map(|record| format!("{topic}-{record}")),
        }
    }
}
