//! Avro. `serde_avro_fast` reads and writes one schema's data. Reading by another schema is [resolution].

mod annotations;
mod plan;
mod resolution;

use std::io::BufRead;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_avro_fast::de::read::SliceRead;
use serde_avro_fast::de::{DatumDeserializer, DeserializerConfig, DeserializerState};
use serde_avro_fast::schema::{RegularType, SchemaKey, SchemaMut};
use serde_avro_fast::ser::SerializerConfig;

use self::annotations::Annotations;
use self::resolution::Resolution;
use super::codec::MOST_DEPTH;
use super::definition::Sources;

pub(super) struct Avro {
    schema: serde_avro_fast::Schema,
    graph: SchemaMut,
    annotations: Annotations,
    /// Set if some data takes no bytes, so that a few bytes can stand for any number of values. Resolving such a schema
    /// to itself counts them first.
    check: OnceLock<Resolution>,
    /// To each of the program's own schemas that has read this one, by its number.
    resolutions: RwLock<Vec<(usize, Arc<Resolution>)>>,
}

fn may_multiply(graph: &SchemaMut) -> bool {
    let may_be_empty = |key: SchemaKey| match &graph[key].type_ {
        RegularType::Null | RegularType::Record(_) => true,
        RegularType::Fixed(fixed) => fixed.size == 0,
        _ => false,
    };
    graph.nodes().iter().any(|node| match &node.type_ {
        RegularType::Record(record) => record.fields.iter().all(|field| may_be_empty(field.type_)),
        RegularType::Array(array) => {
            may_be_empty(array.items) && !matches!(graph[array.items].type_, RegularType::Record(_))
        }
        _ => false,
    })
}

impl Avro {
    pub(super) fn parse(sources: &Sources) -> Result<Self, String> {
        let graph =
            SchemaMut::from_schemata(&sources.text, sources.references.values()).map_err(|error| error.to_string())?;
        let schema = graph.clone().freeze().map_err(|error| error.to_string())?;
        let annotations = Annotations::of(sources.references.values().chain([&sources.text]));
        let avro = Self { schema, graph, annotations, check: OnceLock::new(), resolutions: RwLock::default() };
        if may_multiply(&avro.graph) {
            avro.check.get_or_init(|| Resolution::between(&avro, None));
        }
        Ok(avro)
    }

    pub(super) fn name(&self) -> Option<&str> {
        self.graph.root().type_.name().map(|name| name.fully_qualified_name())
    }

    #[inline]
    fn read<T, E: ToString>(
        &self,
        data: &[u8],
        most_items: usize,
        read: impl FnOnce(DatumDeserializer<'_, '_, SliceRead<'_>>) -> Result<T, E>,
    ) -> Result<T, String> {
        let mut config = DeserializerConfig::new(&self.schema);
        (config.max_seq_size, config.allowed_depth) = (most_items, MOST_DEPTH);
        let mut state = DeserializerState::with_config(SliceRead::new(data), config);
        let value = read(state.deserializer()).map_err(|error| error.to_string())?;
        resolution::require_end(state.into_reader().fill_buf().unwrap_or_default()).map(|()| value)
    }

    /// The most items that an array or a map may declare.
    #[inline]
    fn most_items(&self, data: &[u8]) -> Result<usize, String> {
        self.check.get().map_or(Ok(data.len()), |check| check.apply(data).map(|_| usize::MAX))
    }

    #[inline]
    pub(super) fn decode<T: DeserializeOwned>(&self, data: &[u8]) -> Result<T, String> {
        self.read(data, self.most_items(data)?, |data| T::deserialize(data))
    }

    /// Bytes become a list of numbers.
    pub(super) fn to_json(&self, data: &[u8]) -> Result<serde_json::Value, String> {
        self.read(data, self.most_items(data)?, |data| serde_transcode::transcode(data, serde_json::value::Serializer))
    }

    pub(super) fn decode_as<T: DeserializeOwned>(
        &self,
        data: &[u8],
        number: usize,
        reader: &Self,
    ) -> Result<T, String> {
        let known = self.resolutions.read().iter().find(|(other, _)| *other == number).map(|(_, it)| Arc::clone(it));
        let resolution = known.unwrap_or_else(|| {
            let resolution = Arc::new(Resolution::between(self, Some(reader)));
            self.resolutions.write().push((number, Arc::clone(&resolution)));
            resolution
        });
        reader.read(&resolution.apply(data)?, usize::MAX, |data| T::deserialize(data))
    }

    pub(super) fn encode<T: Serialize + ?Sized>(&self, value: &T, out: &mut Vec<u8>) -> Result<(), String> {
        let mut config = SerializerConfig::new(&self.schema);
        serde_avro_fast::to_datum(value, out, config.allow_slow_sequence_to_bytes())
            .map(drop)
            .map_err(|error| error.to_string())
    }
}
