//! A schema's aliases and defaults, which only resolution needs and the parsed schema leaves out.

use std::collections::HashMap;

use serde_avro_fast::schema::{Name, RegularType, SchemaKey};
use serde_json::Value;

use super::Avro;
use super::resolution::write_long;
use crate::schema::codec::MOST_DEPTH;

/// The JSON of each named type, by its full name.
pub(super) struct Annotations(HashMap<String, Value>);

pub(super) fn aliases(definition: &Value) -> impl Iterator<Item = &str> {
    definition["aliases"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

impl Annotations {
    pub(super) fn of<'a>(texts: impl Iterator<Item = &'a String>) -> Self {
        let mut annotations = Self(HashMap::new());
        texts
            .filter_map(|text| serde_json::from_str(text).ok())
            .for_each(|mut schema| annotations.collect(&mut schema, ""));
        annotations
    }

    fn collect(&mut self, schema: &mut Value, namespace: &str) {
        let definition = match schema {
            Value::Array(branches) => return branches.iter_mut().for_each(|branch| self.collect(branch, namespace)),
            Value::Object(definition) => definition,
            _ => return,
        };
        let name = definition.get("name").and_then(Value::as_str).map(|name| {
            let namespace = definition.get("namespace").and_then(Value::as_str).unwrap_or(namespace);
            if name.contains('.') { name.to_owned() } else { format!("{namespace}.{name}") }
        });
        let inner = name.as_deref().and_then(|name| name.rsplit_once('.')).map_or(namespace, |(space, _)| space);
        let fields = definition.get_mut("fields").and_then(Value::as_array_mut).into_iter().flatten();
        fields.filter_map(|field| field.get_mut("type")).for_each(|nested| self.collect(&mut nested.take(), inner));
        for key in ["type", "items", "values"] {
            definition.get_mut(key).into_iter().for_each(|nested| self.collect(nested, inner));
        }
        self.0.extend(name.as_ref().map(|name| (name.trim_start_matches('.').to_owned(), schema.take())));
    }

    pub(super) fn named(&self, name: &Name) -> &Value {
        self.0.get(name.fully_qualified_name()).unwrap_or(&Value::Null)
    }

    /// A record's field, by its place.
    pub(super) fn field(&self, record: &Name, index: usize) -> &Value {
        &self.named(record)["fields"][index]
    }
}

/// Appends a default as data. `None` if it doesn't fit its type.
pub(super) fn write_default(avro: &Avro, key: SchemaKey, value: &Value, out: &mut Vec<u8>, depth: usize) -> Option<()> {
    let inner = |key, value, out: &mut Vec<u8>| write_default(avro, key, value, out, depth + 1);
    let sized = |bytes: &[u8], out: &mut Vec<u8>| {
        write_long(bytes.len() as i64, out);
        out.extend(bytes);
    };
    // Bytes are written as the characters from 0 to 255.
    let bytes = || value.as_str()?.chars().map(|c| u8::try_from(c).ok()).collect::<Option<Vec<_>>>();
    match &avro.graph[key].type_ {
        _ if depth > MOST_DEPTH => return None,
        RegularType::Null => value.as_null()?,
        RegularType::Boolean => out.push(value.as_bool()?.into()),
        RegularType::Int | RegularType::Long => write_long(value.as_i64()?, out),
        RegularType::Float => out.extend((value.as_f64()? as f32).to_le_bytes()),
        RegularType::Double => out.extend(value.as_f64()?.to_le_bytes()),
        RegularType::String => sized(value.as_str()?.as_bytes(), out),
        RegularType::Bytes => sized(&bytes()?, out),
        RegularType::Fixed(fixed) => out.extend(bytes().filter(|bytes| bytes.len() == fixed.size)?),
        RegularType::Enum(it) => write_long(it.symbols.iter().position(|symbol| value == symbol)? as i64, out),
        RegularType::Array(array) => {
            for item in value.as_array()? {
                write_long(1, out);
                inner(array.items, item, out)?;
            }
            out.push(0);
        }
        RegularType::Map(map) => {
            for (name, item) in value.as_object()? {
                write_long(1, out);
                sized(name.as_bytes(), out);
                inner(map.values, item, out)?;
            }
            out.push(0);
        }
        RegularType::Record(record) => {
            for (index, field) in record.fields.iter().enumerate() {
                let own = || avro.annotations.field(&record.name, index).get("default");
                inner(field.type_, value.as_object()?.get(&field.name).or_else(own)?, out)?;
            }
        }
        RegularType::Union(union) => {
            let start = out.len();
            (0..).zip(&union.variants).find_map(|(index, branch)| {
                out.truncate(start);
                write_long(index, out);
                inner(*branch, value, out)
            })?;
        }
    }
    Some(())
}
