//! A message as an operator sees it, decoded through the app's schema registry if it has one.

use serde::Serialize;
use serde_json::Value;

use crate::app::App;
use crate::fleet::values::{Bytes, Time};
use crate::model::error::BuildError;
use crate::model::message::{Message, Offset, TopicPartition};
#[cfg(feature = "__schema-registry")]
use {crate::model::failure::FailureKind, crate::schema::SchemaRegistry};

/// The bytes that a list shows of each payload, and that are shown of one that was asked for by its offset.
pub(super) const EXCERPT: usize = 2 << 10;
pub(super) const WHOLE: usize = 1 << 20;
const MOST_HEADERS: usize = 100;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct ShownHeader {
    name: Bytes,
    value: Option<Bytes>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Shown {
    #[serde(flatten)]
    pub(crate) partition: TopicPartition,
    pub(crate) offset: Offset,
    pub(crate) time: Option<Time>,
    pub(crate) key: Option<Bytes>,
    pub(crate) headers: Vec<ShownHeader>,
    pub(crate) payload: Option<Bytes>,
    /// What the registry makes of the payload. If that is too long, the start of its JSON, as a string.
    pub(crate) decoded: Option<Value>,
    /// The payload's whole size.
    pub(crate) size: usize,
    pub(crate) is_cut: bool,
}

/// Text stays text, so it is cut between two characters.
fn start_of(bytes: &[u8], most: usize) -> &[u8] {
    let Ok(text) = str::from_utf8(bytes) else { return &bytes[..most.min(bytes.len())] };
    &bytes[..(0..=most.min(text.len())).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0)]
}

#[derive(Default)]
pub(crate) struct Decoder {
    #[cfg(feature = "__schema-registry")]
    registry: Option<SchemaRegistry>,
    /// Why it has given up on the registry, until somebody takes that.
    pub(crate) warning: Option<String>,
}

#[cfg(feature = "__schema-registry")]
impl Decoder {
    pub(crate) fn of(app: &App) -> Result<Self, BuildError> {
        Ok(Self { registry: app.registry()?, warning: None })
    }

    /// `None` for a payload that is shown as it is.
    pub(crate) async fn decode(&mut self, message: &Message) -> Option<Value> {
        let decoded = self.registry.as_ref()?.to_json(message).await;
        if let Some(outage) = decoded.as_ref().err().filter(|failure| failure.kind() != FailureKind::Permanent) {
            (self.warning, self.registry) = (Some(format!("{outage}; payloads are shown as they are")), None);
        }
        decoded.ok().filter(|_| message.payload().is_some())
    }
}

#[cfg(not(feature = "__schema-registry"))]
impl Decoder {
    pub(crate) fn of(_: &App) -> Result<Self, BuildError> {
        Ok(Self::default())
    }

    pub(crate) async fn decode(&mut self, _: &Message) -> Option<Value> {
        None
    }
}

impl Decoder {
    /// With up to `most` bytes of the payload, and as many of the key and of the headers.
    pub(super) async fn show(&mut self, message: &Message, most: usize) -> Shown {
        let (decoded, mut is_cut) = (self.decode(message).await, message.headers().count() > MOST_HEADERS);
        let mut cut = |bytes: &[u8], most: usize| {
            is_cut |= bytes.len() > most;
            Bytes::from(start_of(bytes, most))
        };
        let each = (most / message.headers().count().max(1)).max(200);
        let headers = message.headers().take(MOST_HEADERS);
        let headers = headers
            .map(|it| ShownHeader { name: cut(it.name(), each), value: it.value().map(|value| cut(value, each)) });
        let headers = headers.collect();
        let decoded = decoded.map(|value| match value.to_string() {
            json if json.len() > most => cut(json.as_bytes(), most).to_string().into(),
            _ => value,
        });
        Shown {
            partition: message.topic_partition().clone(),
            offset: message.offset(),
            time: message.timestamp().map(Time::from),
            key: message.key().map(|key| cut(key, most)),
            headers,
            payload: message.payload().map(|payload| cut(payload, most)),
            decoded,
            size: message.payload().map_or(0, <[u8]>::len),
            is_cut,
        }
    }
}
