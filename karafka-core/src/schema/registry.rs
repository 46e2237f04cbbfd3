//! Decoding and encoding: finds the schema, and names the message in every failure.

use std::any::TypeId;
use std::sync::Arc;

use serde::Serialize;
use serde::de::{DeserializeOwned, IntoDeserializer};

use super::cache::{Cache, ReadCache};
use super::client::Client;
use super::codec::Codec;
use super::framing::{self, Framed, Part, SchemaId};
use super::{Framing, Schema, SchemaRegistryBuilder, SubjectNaming};
use crate::model::decoding::without_value;
use crate::model::failure::{Failure, FailureKind};
use crate::model::message::{Message, Topic};
use crate::producer::Record;

/// An error may quote the data.
const LONGEST_CAUSE: usize = 500;

#[derive(Clone, Copy, Default)]
pub(super) struct Writing {
    pub(super) framing: Framing,
    pub(super) keys: SubjectNaming,
    pub(super) values: SubjectNaming,
    pub(super) may_register: bool,
}

/// The schema that the program has for a type.
pub(super) struct OwnSchema {
    pub(super) ids: [TypeId; 2],
    pub(super) schema: Schema,
    pub(super) codec: Arc<Codec>,
}

/// A subject, and the number of the program's own schema.
type TargetKey = (String, Option<usize>);

/// The schema that a type is written with.
pub(super) struct Target {
    pub(super) id: SchemaId,
    pub(super) codec: Arc<Codec>,
}

fn without_indexes(codec: &Codec) -> Result<Vec<u8>, String> {
    codec.takes_serde().map(|()| Vec::new())
}

/// A handler clones its registry for each message. The alignment keeps that count out of the cache lines that it reads.
#[repr(align(128))]
struct Shared {
    client: Client,
    schemas: Vec<OwnSchema>,
    writing: Writing,
    by_id: ReadCache<SchemaId, Codec>,
    targets: Cache<TargetKey, Target>,
}

/// A client of a schema registry, which decodes and encodes keys and values. Cheap to clone, and clones share one
/// cache.
///
/// A schema is fetched once, however many calls wait for it. A blocking handler calls the client through
/// `tokio::runtime::Handle::current().block_on(..)`. The [module](crate::schema) says how each format maps to Rust's
/// types.
///
/// # Failures
/// Each failure has the kind that says what should follow, so a handler just passes it on with `?`.
///
/// | Cause | Kind |
/// |---|---|
/// | The registry doesn't answer, throttles, refuses the credentials, or gives any other error. | Unavailable |
/// | The URL is wrong. | Unavailable |
/// | The route's `timeout`, or a layer's, ends a call that is waiting for the registry. | Unavailable |
/// | The subject or the schema to write with isn't registered, or the registry refuses to register it. | Unavailable |
/// | The schema's format needs a Cargo feature that is off, or is not the one that the method writes. | Unavailable |
/// | The bytes name no schema. The error says what they look like, such as plain JSON. | Permanent |
/// | The registry says that it lacks the message's schema, or one that the schema refers to. | Permanent |
/// | The message's schema is invalid or too large, or is named by a GUID and the registry has no GUIDs. | Permanent |
/// | The data is damaged or doesn't fit the type, or a value to write doesn't fit its schema. | Permanent |
///
/// An [`Unavailable`](FailureKind::Unavailable) failure is an outage: it spends no attempt, dead-letters nothing, and
/// is never cached. Messages whose schemas are in the cache still decode.
///
/// An unknown id is asked for three times over half a second, in case it has only just been registered. The
/// [`Permanent`](FailureKind::Permanent) failure is then cached for 10 s. So a client that is pointed at another
/// environment's registry can dead-letter every message.
/// [`FloodGuard::including_permanent`](crate::FloodGuard::including_permanent) makes that an outage instead.
#[derive(Clone, derive_more::Debug)]
#[debug("SchemaRegistry {{ .. }}")]
pub struct SchemaRegistry(Arc<Shared>);

impl SchemaRegistry {
    /// Starts a client of the registry at `url`, such as `https://registry.example.com`. Several servers of one
    /// registry are separated by commas, and tried in turn.
    pub fn builder(url: impl Into<String>) -> SchemaRegistryBuilder {
        SchemaRegistryBuilder::new(url.into())
    }

    pub(super) fn new(client: Client, schemas: Vec<OwnSchema>, writing: Writing, cache_size: usize) -> Self {
        Self(Arc::new(Shared {
            client,
            schemas,
            writing,
            by_id: ReadCache::new(cache_size),
            targets: Cache::new(cache_size),
        }))
    }

    /// Decodes a message's value, in whichever format its schema has. A tombstone is `None` to an `Option`.
    ///
    /// A `serde_json::Value` takes a value of any schema, with Avro's bytes as a list of numbers.
    /// Decoding follows the references that the registry has for the schema.
    ///
    /// # Errors
    /// As the [table](Self) says.
    pub async fn decode<T: DeserializeOwned>(&self, message: &Message) -> Result<T, Failure> {
        self.decode_part(message, Part::Value).await
    }

    /// Like [`decode`](Self::decode), for the key. A null key is `None` to an `Option`.
    ///
    /// # Errors
    /// As the [table](Self) says.
    pub async fn decode_key<T: DeserializeOwned>(&self, message: &Message) -> Result<T, Failure> {
        self.decode_part(message, Part::Key).await
    }

    #[cfg(feature = "cli")]
    pub(crate) async fn ping(&self) -> Result<(), Failure> {
        self.0.client.ping().await
    }

    /// A message's value as JSON, as it was written, even if the app has given that type a schema.
    #[cfg(feature = "http")]
    pub(crate) async fn to_json(&self, message: &Message) -> Result<serde_json::Value, Failure> {
        if message.payload().is_none() {
            return Ok(serde_json::Value::Null);
        }
        self.read(message, Part::Value, |codec, framed| codec.decode(framed, None)).await
    }

    /// The [name](SubjectNaming) of the record in a message's value, for a topic with several kinds.
    ///
    /// # Errors
    /// As the [table](Self) says.
    pub async fn record_name(&self, message: &Message) -> Result<Option<String>, Failure> {
        self.read(message, Part::Value, Codec::name_of).await
    }

    /// Sets a record's value, in Avro or JSON. The schema is the [type's own](SchemaRegistryBuilder::schema), or else
    /// the subject's latest as of its first use.
    ///
    /// The client keeps that latest schema, so restart the process to take up a new version. A type's own schema must
    /// be [registered](Self::register) under the subject, unless
    /// [`register_schemas`](SchemaRegistryBuilder::register_schemas) is on.
    ///
    /// # Errors
    /// As the [table](Self) says.
    pub async fn encode<T: Serialize + Sync + ?Sized>(&self, record: Record, value: &T) -> Result<Record, Failure> {
        self.write::<T>(record, Part::Value, None, without_indexes, |codec, out| codec.encode(value, out)).await
    }

    /// Like [`encode`](Self::encode), for the key. The partition goes by the encoded bytes, so with a prefix a new
    /// version of the key's schema moves the keys.
    ///
    /// # Errors
    /// As the [table](Self) says.
    pub async fn encode_key<T: Serialize + Sync + ?Sized>(&self, record: Record, key: &T) -> Result<Record, Failure> {
        self.write::<T>(record, Part::Key, None, without_indexes, |codec, out| codec.encode(key, out)).await
    }

    /// Registers a schema and its references, unless the subject has it already, and returns its id. It is meant for a
    /// migration, and needs no [`register_schemas`](SchemaRegistryBuilder::register_schemas).
    ///
    /// # Errors
    /// If the registry doesn't answer, or refuses the schema as invalid or incompatible.
    pub async fn register(&self, subject: &str, schema: &Schema) -> Result<u32, Failure> {
        Ok(self.0.client.find(subject, schema, true).await?.id)
    }

    #[inline]
    fn own_schema<T: ?Sized>(&self) -> Option<(usize, &OwnSchema)> {
        self.0.schemas.iter().enumerate().find(|(_, own)| own.ids.contains(&typeid::of::<T>()))
    }

    async fn decode_part<T: DeserializeOwned>(&self, message: &Message, part: Part) -> Result<T, Failure> {
        if part.of(message).is_none()
            && let Ok(nothing) = T::deserialize(IntoDeserializer::<serde::de::value::Error>::into_deserializer(()))
        {
            return Ok(nothing);
        }
        let reader = self.own_schema::<T>().map(|(number, own)| (number, &*own.codec));
        self.read(message, part, |writer, framed| writer.decode(framed, reader)).await
    }

    pub(super) async fn read<T>(
        &self,
        message: &Message,
        part: Part,
        read: impl FnOnce(&Codec, Framed<'_>) -> Result<T, String>,
    ) -> Result<T, Failure> {
        let bad = |why: String| {
            let place = format!("{} at offset {}", message.topic_partition(), message.offset());
            Failure::permanent(format!("cannot decode the {part} of {place}: {why:.LONGEST_CAUSE$}")).at(message)
        };
        let bytes = part
            .of(message)
            .ok_or_else(|| bad("it is null; decode into an Option, or look for a tombstone first".into()))?;
        let framed = framing::read(message, part, bytes).map_err(bad)?;
        let id = framed.id;
        let load = || {
            let shared = Arc::clone(&self.0);
            async move {
                let sources = shared.client.by_id(id).await?;
                // A format that this build lacks is no fault of the message.
                let failure = if sources.format.is_built_in() { Failure::permanent } else { Failure::unavailable };
                Ok((Codec::parse(&sources).map_err(failure)?, sources.size()))
            }
        };
        let read = |codec: &Codec| {
            read(codec, framed)
                .map_err(|why| bad(format!("it names the {} schema {id}, but {}", codec.format(), without_value(why))))
        };
        match self.0.by_id.read(id, load, read).await {
            Ok(read) => read,
            Err(failure) if failure.kind() == FailureKind::Permanent => {
                Err(bad(format!("it names schema {id}, but {failure}")))
            }
            Err(outage) => Err(outage),
        }
    }

    /// `name` is a Protobuf message's.
    pub(super) async fn write<T: ?Sized>(
        &self,
        record: Record,
        part: Part,
        name: Option<&str>,
        indexes: impl FnOnce(&Codec) -> Result<Vec<u8>, String>,
        encode: impl FnOnce(&Codec, &mut Vec<u8>) -> Result<(), String>,
    ) -> Result<Record, Failure> {
        let topic = record.topic().clone();
        let (key, target) = self.target::<T>(&topic, part, name).await?;
        let Target { id, codec } = &*target;
        let failed = |why: String| {
            format!("cannot encode a {part} for {topic} with the {} schema {id}: {why:.LONGEST_CAUSE$}", codec.format())
        };
        match indexes(codec) {
            Ok(indexes) => framing::write(record, (part, *id, &indexes), |out| encode(codec, out))
                .map_err(|why| Failure::permanent(failed(why))),
            // No value could be written, until the subject gets another schema.
            Err(why) => {
                self.0.targets.forget(&key).await;
                Err(Failure::unavailable(failed(why)))
            }
        }
    }

    /// No failure here is the fault of a message.
    async fn target<T: ?Sized>(
        &self,
        topic: &Topic,
        part: Part,
        name: Option<&str>,
    ) -> Result<(TargetKey, Arc<Target>), Failure> {
        let (own, writing) = (self.own_schema::<T>(), self.0.writing);
        let (naming, number) =
            (if part == Part::Key { writing.keys } else { writing.values }, own.map(|(number, _)| number));
        let subject = naming.subject(topic, part, name.or_else(|| own?.1.codec.name())).ok_or_else(|| {
            let name = std::any::type_name::<T>();
            Failure::unavailable(format!(
                "subjects are named by their record, so {name} needs a schema with a name or a title"
            ))
        })?;
        let load = || {
            let (shared, subject) = (Arc::clone(&self.0), subject.clone());
            async move { shared.find_target(&subject, number).await.map_err(Failure::unavailable) }
        };
        let target = self.0.targets.get((subject.clone(), number), load).await?;
        Ok(((subject, number), target))
    }
}

impl Shared {
    async fn find_target(&self, subject: &str, own: Option<usize>) -> Result<(Target, usize), Failure> {
        let (version, codec, size) = match own.map(|number| &self.schemas[number]) {
            Some(own) => {
                (self.client.find(subject, &own.schema, self.writing.may_register).await?, Arc::clone(&own.codec), 0)
            }
            None => {
                let (version, sources) = self.client.latest(subject).await?;
                let codec = Codec::parse(&sources)
                    .map_err(|why| format!("cannot use the latest schema of {subject}: {why}"))?;
                (version, Arc::new(codec), sources.size())
            }
        };
        let id = match self.writing.framing {
            Framing::Prefix => Some(SchemaId::Number(version.id)),
            Framing::Header => version.guid.as_deref().and_then(SchemaId::parse_guid),
        };
        let id = id.ok_or("the schema registry gives no GUIDs, which framing in a header needs; use a prefix")?;
        Ok((Target { id, codec }, size))
    }
}
