//! A parsed schema of any format. The errors here say what is wrong with a schema or with data, which no retry changes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::definition::{Format, Sources};
use super::framing::Framed;
use crate::model::failure::Failure;

/// The deepest that data may nest.
pub(super) const MOST_DEPTH: usize = 128;

pub(super) enum Codec {
    #[cfg(feature = "avro")]
    Avro(super::avro::Avro),
    #[cfg(feature = "protobuf")]
    Protobuf(super::protobuf::Protobuf),
    #[cfg(feature = "json-schema")]
    Json(super::json::Json),
}

impl Codec {
    pub(super) fn parse(sources: &Sources) -> Result<Self, String> {
        let format = sources.format;
        let parse = || match format {
            #[cfg(feature = "avro")]
            Format::Avro => Some(super::avro::Avro::parse(sources).map(Self::Avro)),
            #[cfg(feature = "protobuf")]
            Format::Protobuf => Some(super::protobuf::Protobuf::parse(sources).map(Self::Protobuf)),
            #[cfg(feature = "json-schema")]
            Format::Json => Some(super::json::Json::parse(sources).map(Self::Json)),
            #[allow(unreachable_patterns)]
            _ => None::<Result<Self, String>>,
        };
        let feature = || format.to_string().to_lowercase().replace(' ', "-");
        let parsed = Failure::catch(parse).map_err(|panic| format!("its {format} parser {panic}"))?;
        let parsed = parsed
            .ok_or_else(|| format!("the schema is {format}, and karafka-core's feature `{}` is off", feature()))?;
        parsed.map_err(|why| format!("it is not valid {format}: {why}"))
    }

    pub(super) fn format(&self) -> Format {
        match *self {
            #[cfg(feature = "avro")]
            Self::Avro(_) => Format::Avro,
            #[cfg(feature = "protobuf")]
            Self::Protobuf(_) => Format::Protobuf,
            #[cfg(feature = "json-schema")]
            Self::Json(_) => Format::Json,
        }
    }

    /// The record's name. A Protobuf schema has several.
    pub(super) fn name(&self) -> Option<&str> {
        match *self {
            #[cfg(feature = "avro")]
            Self::Avro(ref avro) => avro.name(),
            #[cfg(feature = "protobuf")]
            Self::Protobuf(_) => None,
            #[cfg(feature = "json-schema")]
            Self::Json(ref json) => json.title(),
        }
    }

    pub(super) fn name_of(&self, framed: Framed<'_>) -> Result<Option<String>, String> {
        match *self {
            #[cfg(feature = "protobuf")]
            Self::Protobuf(ref protobuf) => protobuf.split(framed, None).map(|(name, _)| Some(name.to_owned())),
            #[allow(unreachable_patterns)]
            _ => Ok(self.name().map(str::to_owned)),
        }
    }

    /// `reader` is the program's own schema for `T`, with its number among those.
    #[inline]
    pub(super) fn decode<T: DeserializeOwned>(
        &self,
        framed: Framed<'_>,
        reader: Option<(usize, &Self)>,
    ) -> Result<T, String> {
        match (self, reader) {
            (_, Some((_, reader))) if reader.format() != self.format() => Err(self.is_not(reader.format())),
            #[cfg(feature = "avro")]
            (Self::Avro(writer), Some((number, Self::Avro(reader)))) => writer.decode_as(framed.data, number, reader),
            _ => match *self {
                #[cfg(feature = "avro")]
                Self::Avro(ref avro) => avro.decode(framed.data),
                #[cfg(feature = "protobuf")]
                Self::Protobuf(ref protobuf) => protobuf.decode(framed),
                #[cfg(feature = "json-schema")]
                Self::Json(ref json) => json.decode(framed.data),
            },
        }
    }

    /// Whether [`encode`](Self::encode) can write it.
    pub(super) fn takes_serde(&self) -> Result<(), String> {
        if self.format() == Format::Protobuf {
            Err("it is Protobuf, which encode_protobuf writes".into())
        } else {
            Ok(())
        }
    }

    #[cfg_attr(not(any(feature = "avro", feature = "json-schema")), allow(clippy::ptr_arg, reason = "only they write"))]
    pub(super) fn encode<T: Serialize + ?Sized>(&self, value: &T, out: &mut Vec<u8>) -> Result<(), String> {
        match *self {
            #[cfg(feature = "avro")]
            Self::Avro(ref avro) => avro.encode(value, out),
            #[cfg(feature = "protobuf")]
            Self::Protobuf(_) => self.takes_serde(),
            #[cfg(feature = "json-schema")]
            Self::Json(ref json) => json.encode(value, out),
        }
    }

    pub(super) fn is_not(&self, expected: Format) -> String {
        format!("that schema is {}, and this program expects {expected}", self.format())
    }
}
