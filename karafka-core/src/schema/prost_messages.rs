//! Protobuf with the types that prost generates.

use prost::Name;

use super::SchemaRegistry;
use super::codec::Codec;
use super::definition::Format;
use super::framing::Part;
use super::protobuf::Protobuf;
use crate::model::failure::Failure;
use crate::model::message::Message;
use crate::producer::Record;

fn protobuf(codec: &Codec) -> Result<&Protobuf, String> {
    #[allow(irrefutable_let_patterns)]
    if let Codec::Protobuf(protobuf) = codec { Ok(protobuf) } else { Err(codec.is_not(Format::Protobuf)) }
}

/// The types need their names, which `prost_build::Config::enable_type_names` generates. Each method fails as the
/// [table](Self) says.
#[expect(clippy::missing_errors_doc, reason = "the type's page has the table")]
impl SchemaRegistry {
    /// Decodes a message's value into a generated type. A message of another name is a permanent failure, since its
    /// bytes might decode all the same.
    ///
    /// A tombstone fails too, so look at [`Message::payload`] first if the topic has tombstones.
    pub async fn decode_protobuf<M: Name + Default>(&self, message: &Message) -> Result<M, Failure> {
        self.read_protobuf(message, Part::Value).await
    }

    /// Like [`decode_protobuf`](Self::decode_protobuf), for the key.
    pub async fn decode_protobuf_key<M: Name + Default>(&self, message: &Message) -> Result<M, Failure> {
        self.read_protobuf(message, Part::Key).await
    }

    /// Like [`encode`](Self::encode), from a generated type. The schema must have a message of its name.
    pub async fn encode_protobuf<M: Name>(&self, record: Record, value: &M) -> Result<Record, Failure> {
        self.write_protobuf(record, Part::Value, value).await
    }

    /// Like [`encode_protobuf`](Self::encode_protobuf), for the key.
    pub async fn encode_protobuf_key<M: Name>(&self, record: Record, key: &M) -> Result<Record, Failure> {
        self.write_protobuf(record, Part::Key, key).await
    }

    async fn read_protobuf<M: Name + Default>(&self, message: &Message, part: Part) -> Result<M, Failure> {
        let expected = full_name::<M>();
        self.read(message, part, |codec, framed| match protobuf(codec)?.split(framed, Some(&expected))? {
            (name, data) if name == expected => M::decode(data).map_err(|error| error.to_string()),
            (name, _) => Err(format!("it is a {name}, and this program expects a {expected}")),
        })
        .await
    }

    async fn write_protobuf<M: Name>(&self, record: Record, part: Part, value: &M) -> Result<Record, Failure> {
        let name = full_name::<M>();
        let indexes = |codec: &Codec| protobuf(codec)?.indexes_of(&name);
        self.write::<M>(record, part, Some(&name), indexes, |_, out| {
            value.encode(out).map_err(|error| error.to_string())
        })
        .await
    }
}

/// Without a package, prost's own begins with a dot.
fn full_name<M: Name>() -> String {
    M::full_name().trim_start_matches('.').to_owned()
}
