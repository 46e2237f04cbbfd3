//! JSON Schema. Data is validated both ways.

use std::collections::BTreeMap;

use jsonschema::{Draft, Retrieve, Uri, Validator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::definition::Sources;
use crate::model::decoding::trim_json;
use crate::model::failure::BoxError;

pub(super) struct Json {
    validator: Validator,
    title: Option<String>,
}

/// Serves `$ref`s from the registry's references, and from nowhere else.
struct References(BTreeMap<String, Value>);

impl Retrieve for References {
    fn retrieve(&self, uri: &Uri<String>) -> Result<Value, BoxError> {
        // A relative name has been resolved against a base by now.
        let fits = |name: &str| {
            uri.as_str() == name || uri.as_str().ends_with(&format!("/{}", name.trim_start_matches(['.', '/'])))
        };
        let found = self.0.iter().filter(|(name, schema)| fits(name) || schema["$id"] == uri.as_str());
        Ok(found.max_by_key(|(name, _)| name.len()).ok_or("it is not among the schema's references")?.1.clone())
    }
}

fn parse_json(text: &[u8]) -> Result<Value, String> {
    serde_json::from_slice(trim_json(text)).map_err(|error| format!("it is not JSON: {error}"))
}

impl Json {
    pub(super) fn parse(sources: &Sources) -> Result<Self, String> {
        let references = sources.references.iter().map(|(name, text)| Ok((name.clone(), parse_json(text.as_bytes())?)));
        let (schema, references) = (parse_json(sources.text.as_bytes())?, references.collect::<Result<_, String>>()?);
        let options = jsonschema::options().with_retriever(References(references)).should_validate_formats(false);
        let options = if schema.get("$schema").is_some() { options } else { options.with_draft(Draft::Draft7) };
        let validator = options.build(&schema).map_err(|error| error.to_string())?;
        Ok(Self { validator, title: schema["title"].as_str().map(str::to_owned) })
    }

    pub(super) fn title(&self) -> Option<&str> {
        self.title.as_deref()
    }

    fn validate(&self, value: &Value) -> Result<(), String> {
        self.validator
            .validate(value)
            .map_err(|error| format!("at {:?}, {}", error.instance_path().as_str(), error.masked()))
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, data: &[u8]) -> Result<T, String> {
        let value = parse_json(data)?;
        self.validate(&value)?;
        T::deserialize(value).map_err(|error| error.to_string())
    }

    pub(super) fn encode<T: Serialize + ?Sized>(&self, value: &T, out: &mut Vec<u8>) -> Result<(), String> {
        let start = out.len();
        serde_json::to_writer(&mut *out, value).map_err(|error| error.to_string())?;
        self.validate(&parse_json(&out[start..])?)
    }
}
