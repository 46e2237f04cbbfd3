//! Decodes dead letters' payloads through the app's schema registry, if it has one.

use serde_json::Value;

use crate::cli::console::Console;
use crate::cli::error::CliError;
use crate::cli::loaded_app::LoadedApp;
use crate::model::message::Message;
#[cfg(feature = "schema-registry")]
use {crate::model::failure::FailureKind, crate::replay::Observer, crate::schema::SchemaRegistry};

#[derive(Default)]
pub(super) struct Decoder {
    #[cfg(feature = "schema-registry")]
    registry: Option<SchemaRegistry>,
}

#[cfg(feature = "schema-registry")]
impl Decoder {
    pub(super) fn of(LoadedApp { builder, .. }: &LoadedApp) -> Result<Self, CliError> {
        let is_named = builder.registry.is_none() && builder.settings.value_of("schema_registry.url").is_some();
        let named = is_named.then(|| SchemaRegistry::from_settings(builder.settings.clone()).build()).transpose()?;
        Ok(Self { registry: named.or(builder.registry.clone()) })
    }

    /// `None` for a payload that is shown as it is. Why one can't be decoded is its dead letter's error already.
    pub(super) async fn decode(&mut self, message: &Message, console: &mut Console<'_>) -> Option<Value> {
        let decoded = self.registry.as_ref()?.to_json(message).await;
        if let Some(outage) = decoded.as_ref().err().filter(|failure| failure.kind() != FailureKind::Permanent) {
            console.warn(format!("{outage}; payloads are shown as they are"));
            self.registry = None;
        }
        decoded.ok().filter(|_| message.payload().is_some())
    }
}

#[cfg(not(feature = "schema-registry"))]
impl Decoder {
    pub(super) fn of(_: &LoadedApp) -> Result<Self, CliError> {
        Ok(Self::default())
    }

    pub(super) async fn decode(&mut self, _: &Message, _: &mut Console<'_>) -> Option<Value> {
        None
    }
}
