//! A schema's text, and those that it refers to.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, derive_more::Display)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum Format {
    Avro,
    Protobuf,
    #[display("JSON Schema")]
    Json,
}

impl Format {
    pub(super) fn is_built_in(self) -> bool {
        match self {
            Self::Avro => cfg!(feature = "avro"),
            Self::Protobuf => cfg!(feature = "protobuf"),
            Self::Json => cfg!(feature = "json-schema"),
        }
    }
}

/// A schema that the program brings with it.
///
/// ```
/// use karafka_core::schema::Schema;
///
/// let money = Schema::avro(r#"{"type": "record", "name": "Money", "fields": [{"name": "cents", "type": "long"}]}"#);
/// let order = Schema::avro(r#"{"type": "record", "name": "Order", "fields": [{"name": "total", "type": "Money"}]}"#)
///     .reference("Money", money);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Schema {
    pub(super) format: Format,
    pub(super) text: Arc<str>,
    pub(super) references: Vec<Reference>,
}

#[derive(Clone, Debug)]
pub(super) struct Reference {
    pub(super) name: String,
    pub(super) subject: String,
    pub(super) schema: Schema,
}

impl Schema {
    fn new(format: Format, text: &str) -> Self {
        Self { format, text: text.trim_start_matches('\u{feff}').into(), references: Vec::new() }
    }

    /// The text of an `.avsc` file.
    pub fn avro(text: impl AsRef<str>) -> Self {
        Self::new(Format::Avro, text.as_ref())
    }

    /// The text of a `.proto` file.
    pub fn protobuf(text: impl AsRef<str>) -> Self {
        Self::new(Format::Protobuf, text.as_ref())
    }

    /// The text of a JSON Schema. Without `$schema`, it is draft 7.
    pub fn json(text: impl AsRef<str>) -> Self {
        Self::new(Format::Json, text.as_ref())
    }

    /// Adds a schema that this one refers to, by a full name in Avro, an import's path or a `$ref`. In the registry,
    /// its subject has that name too.
    pub fn reference(self, name: impl Into<String>, schema: Self) -> Self {
        let name = name.into();
        self.reference_in(name.clone(), name, schema)
    }

    /// Like [`reference`](Self::reference), for one with another subject.
    pub fn reference_in(mut self, subject: impl Into<String>, name: impl Into<String>, schema: Self) -> Self {
        self.references.push(Reference { name: name.into(), subject: subject.into(), schema });
        self
    }

    pub(super) fn sources(&self) -> Sources {
        let (mut references, mut pending) = (BTreeMap::new(), Vec::from_iter(&self.references));
        while let Some(Reference { name, schema, .. }) = pending.pop() {
            references.insert(name.clone(), schema.text.to_string());
            pending.extend(&schema.references);
        }
        Sources { format: self.format, text: self.text.to_string(), references }
    }
}

/// A schema's text, with that of each direct or indirect reference by its name.
pub(super) struct Sources {
    pub(super) format: Format,
    pub(super) text: String,
    pub(super) references: BTreeMap<String, String>,
}

impl Sources {
    pub(super) fn size(&self) -> usize {
        self.text.len() + self.references.values().map(String::len).sum::<usize>()
    }
}
