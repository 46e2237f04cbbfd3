//! The table `schema_registry` of the settings.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::http::Login;
use super::{Framing, SchemaRegistry, SchemaRegistryBuilder, SubjectNaming};
use crate::kafka::login::Method;
use crate::kafka::oauth::TokenProvider;
use crate::kafka::properties::Properties;
use crate::model::error::{BuildError, InvalidSetting};
use crate::settings::{REGISTRY, Settings, values};

#[derive(Deserialize)]
struct Table {
    url: Option<String>,
    username: Option<String>,
    password: Option<String>,
    token: Option<String>,
    oauth_url: Option<String>,
    oauth_client_id: Option<String>,
    oauth_client_secret: Option<String>,
    oauth_scope: Option<String>,
    logical_cluster: Option<String>,
    identity_pool: Option<String>,
    ca_file: Option<PathBuf>,
    ca_password: Option<String>,
    certificate_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    key_password: Option<String>,
    key_store: Option<PathBuf>,
    key_store_password: Option<String>,
    timeout: Option<Duration>,
    cache_size: Option<String>,
    register_schemas: Option<bool>,
    framing: Option<Framing>,
    subject_naming: Option<SubjectNaming>,
    key_subject_naming: Option<SubjectNaming>,
}

fn invalid(key: &str, reason: impl Into<String>) -> InvalidSetting {
    InvalidSetting::new(format!("{REGISTRY}.{key}"), reason)
}

fn both<T>(one: (&str, Option<T>), other: (&str, Option<T>)) -> Result<Option<(T, T)>, InvalidSetting> {
    match (one, other) {
        ((given, Some(_)), (missing, None)) | ((missing, None), (given, Some(_))) => {
            Err(invalid(given, format!("needs {missing} too")))
        }
        ((_, one), (_, other)) => Ok(one.zip(other)),
    }
}

impl SchemaRegistry {
    /// Like [`builder`](Self::builder), with the URL and the rest from the settings: their table `schema_registry`,
    /// and a vendor's `schema.registry.*` and `basic.auth.*` properties. They override what the builder is then given.
    pub fn from_settings(settings: Settings) -> SchemaRegistryBuilder {
        let mut builder = Self::builder("");
        builder.settings = settings;
        builder
    }
}

impl SchemaRegistryBuilder {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }

    pub(super) fn with_settings_applied(mut self) -> Result<Self, BuildError> {
        let table: Table = self.settings.read_section(REGISTRY)?;
        let login = both(("username", table.username), ("password", table.password))?;
        let certificate = both(("certificate_file", table.certificate_file), ("key_file", table.key_file))?;
        let cache_size =
            table.cache_size.map(|size| values::size(&size)).transpose().map_err(|why| invalid("cache_size", why))?;
        if login.is_some() && table.token.is_some() {
            return Err(invalid("token", "cannot be used with a username and a password").into());
        }
        if table.oauth_url.is_some() {
            let (mut oidc, values) = (
                Properties::default(),
                [table.oauth_url, table.oauth_client_id, table.oauth_client_secret, table.oauth_scope],
            );
            for (name, value) in ["token.endpoint.url", "client.id", "client.secret", "scope"].iter().zip(values) {
                value.into_iter().for_each(|value| oidc.set(format!("sasl.oauthbearer.{name}"), value));
            }
            let in_our_names = |why: String| {
                why.replace("sasl.oauthbearer.client.", "oauth_client_")
                    .replace("sasl.oauthbearer.token.endpoint.url", "it")
            };
            Method::Oidc.check(&oidc).map_err(|why| invalid("oauth_url", in_our_names(why)))?;
            self.connection.login = Some(Login::Provider(TokenProvider::of_login(Method::Oidc, oidc)));
        }
        self.connection.urls = table.url.unwrap_or(self.connection.urls);
        Ok(self
            .with(login, |it, (username, password)| it.basic_auth(username, password))
            .with(table.token, Self::bearer_token)
            .with(table.logical_cluster, |it, id| it.header("target-sr-cluster", id))
            .with(table.identity_pool, |it, id| it.header("Confluent-Identity-Pool-Id", id))
            .with(table.ca_file, Self::ca_file)
            .with(table.ca_password, Self::ca_password)
            .with(certificate, |it, (certificate, key)| it.client_certificate(certificate, key))
            .with(table.key_store, Self::key_store)
            .with(table.key_store_password, Self::key_store_password)
            .with(table.key_password, Self::key_password)
            .with(table.timeout, Self::timeout)
            .with(cache_size, Self::cache_size)
            .with(table.register_schemas, Self::register_schemas)
            .with(table.framing, Self::framing)
            .with(table.subject_naming, Self::subject_naming)
            .with(table.key_subject_naming, Self::key_subject_naming))
    }
}
