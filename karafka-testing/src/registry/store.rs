//! The subjects and schemas of a registry, behind its REST API. It checks neither syntax nor compatibility.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// A status and a body.
pub(super) type Answer = (u16, Value);

#[derive(Debug, Default)]
pub(super) struct Store {
    /// Each with its type and its references. An id is an index plus one.
    schemas: Vec<Value>,
    /// Each version's id.
    subjects: BTreeMap<String, Vec<usize>>,
}

pub(super) fn refusal(code: u32, message: &str) -> Answer {
    let status = if code > 999 { code / 100 } else { code };
    (u16::try_from(status).unwrap_or(500), json!({ "error_code": code, "message": message }))
}

fn guid(id: usize) -> String {
    format!("00000000-0000-4000-8000-{id:012x}")
}

/// Schemas in JSON are the same whatever their spacing.
fn identity(schema: &Value) -> (Value, &Value, &Value) {
    let parsed = schema["schema"].as_str().and_then(|text| serde_json::from_str(text).ok());
    (parsed.unwrap_or_else(|| schema["schema"].clone()), &schema["schemaType"], &schema["references"])
}

fn normalise(body: &Value) -> Value {
    let references = body["references"].as_array().cloned().unwrap_or_default();
    json!({ "schema": body["schema"], "schemaType": body["schemaType"].as_str().unwrap_or("AVRO"), "references": references })
}

impl Store {
    pub(super) fn answer(&mut self, path: &[&str], body: Option<&Value>) -> Answer {
        let found = match (path, body.map(normalise)) {
            (["schemas", "ids", id], None) => self.schema(id.parse().ok()),
            (["schemas", "guids", wanted], None) => {
                self.schema((1..=self.schemas.len()).find(|id| guid(*id) == *wanted))
            }
            (["schemas", "types"], None) => Ok(["AVRO", "JSON", "PROTOBUF"].into()),
            (["subjects"], None) => Ok(self.subjects.keys().cloned().collect()),
            (["subjects", subject, "versions", "latest"], None) => self.version(subject, |ids| Some(ids.len())),
            (["subjects", subject, "versions", number], None) => self.version(subject, |_| number.parse().ok()),
            (["subjects", _, ..], Some(schema)) if !schema["schema"].is_string() => {
                Err(refusal(42201, "Invalid schema"))
            }
            (["subjects", subject], Some(schema)) => self.lookup(subject, &schema),
            (["subjects", subject, "versions"], Some(schema)) => self.register(subject, &schema),
            _ => Err(refusal(404, "HTTP 404 Not Found")),
        };
        found.map_or_else(|refusal| refusal, |body| (200, body))
    }

    fn schema(&self, id: Option<usize>) -> Result<Value, Answer> {
        let found = id.and_then(|id| Some((id, self.schemas.get(id.checked_sub(1)?)?.clone())));
        let (id, mut schema) = found.ok_or_else(|| refusal(40403, "Schema not found"))?;
        (schema["id"], schema["guid"]) = (id.into(), guid(id).into());
        Ok(schema)
    }

    fn version(&self, subject: &str, number: impl FnOnce(&[usize]) -> Option<usize>) -> Result<Value, Answer> {
        let ids = self.subjects.get(subject).ok_or_else(|| refusal(40401, "Subject not found"))?;
        let found = number(ids).and_then(|number| Some((number, *ids.get(number.checked_sub(1)?)?)));
        let (number, id) = found.ok_or_else(|| refusal(40402, "Version not found"))?;
        let mut version = self.schema(Some(id))?;
        (version["subject"], version["version"]) = (subject.into(), number.into());
        Ok(version)
    }

    fn id_of(&self, schema: &Value) -> Option<usize> {
        let wanted = identity(schema);
        self.schemas.iter().position(|known| identity(known) == wanted).map(|index| index + 1)
    }

    fn lookup(&self, subject: &str, schema: &Value) -> Result<Value, Answer> {
        let wanted = self.id_of(schema);
        let number = self.subjects.get(subject).map(|ids| ids.iter().position(|id| Some(*id) == wanted));
        if number == Some(None) {
            return Err(refusal(40403, "Schema not found"));
        }
        self.version(subject, |_| Some(number?? + 1))
    }

    fn register(&mut self, subject: &str, schema: &Value) -> Result<Value, Answer> {
        let id = self.id_of(schema).unwrap_or_else(|| {
            self.schemas.push(schema.clone());
            self.schemas.len()
        });
        let ids = self.subjects.entry(subject.to_owned()).or_default();
        ids.extend((!ids.contains(&id)).then_some(id));
        self.lookup(subject, schema)
    }

    pub(super) fn subjects(&self) -> Vec<String> {
        self.subjects.keys().cloned().collect()
    }
}
