//! The registry's REST API, and what its answers mean.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::definition::{Format, Schema, Sources};
use super::framing::SchemaId;
use crate::model::failure::Failure;
use crate::producer::Pending;

/// The most schemas that one may refer to, directly or not.
const MOST_REFERENCES: usize = 1000;
/// The most bytes of a schema with its references, and of an answer.
pub(super) const LARGEST: usize = 8 << 20;
/// One node of a registry may not have heard yet of a schema that another has just registered.
const WAITS_FOR_A_NEW_SCHEMA: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];

/// A GET, or with a body a POST.
#[derive(Clone, Debug)]
#[allow(missing_docs, clippy::exhaustive_structs, reason = "not API")]
pub struct RegistryRequest {
    pub path: Vec<String>,
    pub query: Option<&'static str>,
    pub body: Option<Value>,
}

/// An HTTP status, and a body.
pub type RegistryResponse = (u16, Vec<u8>);

/// Where requests go: to a server, or to `karafka-testing`'s registry.
pub trait RegistryTransport: Send + Sync + 'static {
    /// Fails if no answer comes.
    fn send(self: Arc<Self>, request: RegistryRequest) -> Pending<Result<RegistryResponse, Failure>>;
}

#[derive(Deserialize, Serialize)]
struct Reference {
    name: String,
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct Stored {
    schema: String,
    #[serde(rename = "schemaType")]
    format: Option<Value>,
    references: Option<Vec<Reference>>,
}

/// A schema under a subject.
#[derive(Deserialize)]
pub(super) struct Version {
    pub(super) id: u32,
    pub(super) guid: Option<String>,
    version: i64,
}

#[derive(Default, Deserialize)]
struct Refusal {
    error_code: Option<u32>,
    message: Option<String>,
}

/// Whether the answer is a registry's own, and not a proxy's.
pub(super) fn is_refusal((status, body): &RegistryResponse) -> bool {
    *status < 500 && serde_json::from_slice::<Refusal>(body).is_ok_and(|refusal| refusal.error_code.is_some())
}

/// Its failures are outages, but for those that say that they are permanent.
pub(super) struct Client(pub(super) Arc<dyn RegistryTransport>);

impl Client {
    /// `None` if the registry itself says that there is no such thing. Any other 404 may come from a wrong URL or a proxy.
    async fn ask<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: Option<&'static str>,
        body: Option<Value>,
    ) -> Result<Option<T>, Failure> {
        let asked = format!("{} /{}", if body.is_some() { "POST" } else { "GET" }, path.join("/"));
        let outage = |why: String| Failure::unavailable(format!("the schema registry {why}"));
        let request = RegistryRequest { path: path.iter().map(ToString::to_string).collect(), query, body };
        let sent = Arc::clone(&self.0).send(request).await;
        let (status, body) = sent.map_err(|error| outage(format!("did not answer {asked:.300}: {error}")))?;
        if (200..300).contains(&status) && body.len() > LARGEST {
            return Err(Failure::permanent(format!("the registry's answer has more than {} MiB", LARGEST >> 20)));
        } else if (200..300).contains(&status) {
            let odd =
                |error| outage(format!("gave an answer to {asked:.300} that is no registry's; check its URL: {error}"));
            return serde_json::from_slice(&body).map(Some).map_err(odd);
        }
        let Refusal { error_code, message } = serde_json::from_slice(&body).unwrap_or_default();
        let advice = match (status, error_code) {
            (404, Some(40401..=40403)) => return Ok(None),
            (401, _) => "; check the credentials",
            (403, _) => "; check what the credentials are allowed",
            (300..=399 | 404, _) => "; check its URL",
            _ => "",
        };
        // A registry that works and doesn't know this request will never resolve the message's GUID.
        if matches!((path, status), (["schemas", "guids", _], 400 | 404 | 422)) && Box::pin(self.ping()).await.is_ok() {
            return Err(Failure::permanent("the registry has no GUIDs"));
        }
        let said = message.map(|message| format!(": {message:.500}")).unwrap_or_default();
        Err(outage(format!("answered {status} to {asked:.300}{said}{advice}")))
    }

    /// Asks for the formats that it has, which needs no schema and no permission on a subject.
    pub(super) async fn ping(&self) -> Result<(), Failure> {
        let formats = self.ask::<Vec<String>>(&["schemas", "types"], None, None).await?;
        formats.map(drop).ok_or_else(|| Failure::unavailable("the schema registry lists no formats; check its URL"))
    }

    pub(super) async fn by_id(&self, id: SchemaId) -> Result<Sources, Failure> {
        let (kind, text) = (if matches!(id, SchemaId::Guid(_)) { "guids" } else { "ids" }, id.to_string());
        let mut waits = WAITS_FOR_A_NEW_SCHEMA.into_iter();
        loop {
            if let Some(stored) = self.ask(&["schemas", kind, &text], None, None).await? {
                return self.with_references(stored).await;
            }
            tokio::time::sleep(waits.next().ok_or_else(|| Failure::permanent("the registry has no such schema"))?)
                .await;
        }
    }

    async fn with_references(&self, Stored { schema, format, references }: Stored) -> Result<Sources, Failure> {
        let format = format.as_ref().map_or(Ok(Format::Avro), Format::deserialize);
        let format = format.map_err(|_| Failure::permanent("that is not Avro, Protobuf or JSON Schema"))?;
        let mut sources = Sources { format, text: schema, references: BTreeMap::new() };
        // The nearest reference of a name counts.
        let mut pending = VecDeque::from(references.unwrap_or_default());
        while let Some(Reference { name, subject, version }) = pending.pop_front() {
            if sources.references.contains_key(&name) {
                continue;
            }
            let path = ["subjects", &subject, "versions", &version.to_string()];
            let missing =
                || format!("it refers to version {version} of the subject {subject:.300}, which the registry lacks");
            let stored: Stored =
                self.ask(&path, Some("deleted=true"), None).await?.ok_or_else(|| Failure::permanent(missing()))?;
            sources.references.insert(name, stored.schema);
            pending.extend(stored.references.unwrap_or_default());
            if sources.references.len() > MOST_REFERENCES || sources.size() > LARGEST {
                let limits = format!("{MOST_REFERENCES} schemas or {} MiB", LARGEST >> 20);
                return Err(Failure::permanent(format!("its references have more than {limits}")));
            }
        }
        Ok(sources)
    }

    pub(super) async fn latest(&self, subject: &str) -> Result<(Version, Sources), Failure> {
        #[derive(Deserialize)]
        struct Latest {
            #[serde(flatten)]
            version: Version,
            #[serde(flatten)]
            stored: Stored,
        }

        let found = self.ask(&["subjects", subject, "versions", "latest"], None, None).await?;
        let Latest { version, stored } = found.ok_or_else(|| {
            Failure::unavailable(format!("the schema registry has no subject {subject}; register a schema there"))
        })?;
        Ok((version, self.with_references(stored).await?))
    }

    /// Looks a schema up, and its references before it. Those that are missing are registered if `may_register`.
    pub(super) async fn find(&self, subject: &str, schema: &Schema, may_register: bool) -> Result<Version, Failure> {
        let mut references = Vec::new();
        for reference in &schema.references {
            let version = Box::pin(self.find(&reference.subject, &reference.schema, may_register)).await?.version;
            references.push(Reference { name: reference.name.clone(), subject: reference.subject.clone(), version });
        }
        let body = Some(json!({ "schema": *schema.text, "schemaType": schema.format, "references": references }));
        let mut found = self.ask(&["subjects", subject], None, body.clone()).await?;
        if found.is_none() && may_register {
            self.ask::<Value>(&["subjects", subject, "versions"], None, body.clone()).await?;
            found = self.ask(&["subjects", subject], None, body).await?;
        }
        let advice = if may_register { "" } else { "; register it, or turn on register_schemas" };
        found.ok_or_else(|| {
            Failure::unavailable(format!(
                "the schema registry lacks this program's schema under the subject {subject}{advice}"
            ))
        })
    }
}
