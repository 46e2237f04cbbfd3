//! Where a key or a value says which schema it was written with.

use std::fmt;

use crate::model::message::Message;
use crate::producer::Record;

const BY_ID: u8 = 0;
const BY_GUID: u8 = 1;

/// How a record that is written names its schema. Both framings are always read, and a header wins over a prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Framing {
    /// A zero byte and the schema's id come before the data. Every client reads this.
    #[default]
    Prefix,
    /// The schema's GUID is in the header `__value_schema_id` or `__key_schema_id`. The registry must give GUIDs, which
    /// Apicurio 3.3 doesn't. Whatever forwards the record must keep its headers.
    Header,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub(super) enum Part {
    Key,
    Value,
}

impl Part {
    fn header(self) -> &'static str {
        match self {
            Self::Key => "__key_schema_id",
            Self::Value => "__value_schema_id",
        }
    }

    pub(super) fn of(self, message: &Message) -> Option<&[u8]> {
        match self {
            Self::Key => message.key(),
            Self::Value => message.payload(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum SchemaId {
    Number(u32),
    Guid(u128),
}

impl SchemaId {
    pub(super) fn parse_guid(text: &str) -> Option<Self> {
        u128::from_str_radix(&text.replace('-', ""), 16).ok().map(Self::Guid)
    }
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(id) => id.fmt(f),
            Self::Guid(guid) => {
                let hex = format!("{guid:032x}");
                f.write_str(&[0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]).join("-"))
            }
        }
    }
}

/// A key or a value, taken apart.
#[derive(Clone, Copy)]
pub(super) struct Framed<'a> {
    pub(super) id: SchemaId,
    /// What follows the id in the header, if it is in one. For Protobuf, the message indexes follow the id.
    pub(super) in_header: Option<&'a [u8]>,
    pub(super) data: &'a [u8],
}

fn split_number(bytes: &[u8]) -> Option<(SchemaId, &[u8])> {
    let (id, rest) = bytes.strip_prefix(&[BY_ID])?.split_first_chunk()?;
    Some((SchemaId::Number(i32::from_be_bytes(*id).try_into().ok()?), rest))
}

fn split_guid(bytes: &[u8]) -> Option<(SchemaId, &[u8])> {
    let (guid, rest) = bytes.strip_prefix(&[BY_GUID])?.split_first_chunk()?;
    Some((SchemaId::Guid(u128::from_be_bytes(*guid)), rest))
}

/// `bytes` are the message's `part`. The error says what they look like.
#[inline]
pub(super) fn read<'a>(message: &'a Message, part: Part, bytes: &'a [u8]) -> Result<Framed<'a>, String> {
    let header = message.has_headers().then(|| message.header(part.header())?.value()).flatten();
    if let Some(header) = header {
        let damaged = || format!("its header {} holds no schema id", part.header());
        let (id, rest) = split_guid(header).or_else(|| split_number(header)).ok_or_else(damaged)?;
        return Ok(Framed { id, in_header: Some(rest), data: bytes });
    }
    let unframed = || format!("it names no schema, in its first five bytes or in a header; {}", guess(message, bytes));
    split_number(bytes).map(|(id, data)| Framed { id, in_header: None, data }).ok_or_else(unframed)
}

fn guess(message: &Message, bytes: &[u8]) -> &'static str {
    let is_text =
        || str::from_utf8(bytes).is_ok_and(|text| !text.contains(|c: char| c.is_control() && !c.is_whitespace()));
    match bytes.trim_ascii_start() {
        _ if bytes.is_empty() => "it is empty",
        _ if message.headers().any(|header| header.name().starts_with(b"apicurio.")) => {
            "it looks like Apicurio's own framing, which its serializers can be set to replace with Confluent's"
        }
        [b'O', b'b', b'j', 1, ..] => "it looks like an Avro container file",
        [0xc3, 0x01, ..] => "it looks like Avro's single-object encoding",
        [0x1f, 0x8b, ..] => "it looks like gzip",
        [3, 0 | 5, rest @ ..] if rest.len() >= 16 => "it looks like AWS Glue's framing",
        [b'{' | b'[' | b'"', ..] if is_text() => "it looks like plain JSON, which Message::json reads",
        [b'<', ..] if is_text() => "it looks like XML",
        _ if is_text() => "it looks like plain text",
        _ => "it looks like binary data, such as Avro or Protobuf that was written without a registry",
    }
}

/// Sets a record's key or value to what `encode` appends. `indexes` are a Protobuf message's.
pub(super) fn write(
    record: Record,
    (part, id, indexes): (Part, SchemaId, &[u8]),
    encode: impl FnOnce(&mut Vec<u8>) -> Result<(), String>,
) -> Result<Record, String> {
    // A header that was copied from another message would override the prefix.
    let (record, mut bytes) = (record.without_header(part.header()), Vec::with_capacity(128));
    let record = match id {
        SchemaId::Guid(guid) => record.header(part.header(), [&[BY_GUID][..], &guid.to_be_bytes(), indexes].concat()),
        SchemaId::Number(id) => {
            bytes.extend([BY_ID].iter().chain(&id.to_be_bytes()).chain(indexes));
            record
        }
    };
    encode(&mut bytes)?;
    Ok(if part == Part::Key { record.key(bytes) } else { record.payload(bytes) })
}
