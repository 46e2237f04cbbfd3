//! A registry client's settings.

use std::any::TypeId;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::client::{Client, RegistryTransport};
use super::codec::Codec;
use super::http::{ClientCertificate, Connection, Login};
use super::registry::{OwnSchema, Writing};
use super::{Framing, Schema, SchemaRegistry, SubjectNaming};
use crate::kafka::oauth::{OAuthToken, TokenProvider};
use crate::model::error::{BuildError, InvalidSetting};
use crate::model::failure::Failure;

/// Builds a [`SchemaRegistry`].
#[derive(Clone, derive_more::Debug)]
#[debug("SchemaRegistryBuilder {{ .. }}")]
#[must_use = "call build()"]
pub struct SchemaRegistryBuilder {
    pub(super) connection: Connection,
    pub(super) writing: Writing,
    pub(super) cache_size: usize,
    /// Each with its type's name, and the ids of the type and of its `Option`.
    schemas: Vec<(&'static str, [TypeId; 2], Schema)>,
    transport: Option<Arc<dyn RegistryTransport>>,
    #[cfg(feature = "settings")]
    pub(super) settings: crate::settings::Settings,
}

impl SchemaRegistryBuilder {
    pub(super) fn new(urls: String) -> Self {
        let (login, headers, ca_file, certificate) = Default::default();
        Self {
            connection: Connection {
                urls,
                login,
                headers,
                ca_file,
                certificate,
                ca_password: None,
                key_password: None,
                key_store_password: None,
                timeout: Duration::from_secs(10),
            },
            writing: Writing::default(),
            cache_size: 16 << 20,
            schemas: Vec::new(),
            transport: None,
            #[cfg(feature = "settings")]
            settings: crate::settings::Settings::new(),
        }
    }

    /// Logs in with a user name and a password, or an API key and its secret.
    pub fn basic_auth(mut self, username: impl Into<String>, password: impl Into<String>) -> Self {
        self.connection.login = Some(Login::Basic(username.into(), password.into()));
        self
    }

    /// Logs in with a bearer token that doesn't change.
    pub fn bearer_token(mut self, token: impl Into<String>) -> Self {
        self.connection.login = Some(Login::Token(token.into()));
        self
    }

    /// Logs in with a bearer token that `provider` gives for each request.
    pub fn oauth<F, Fut>(mut self, provider: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<OAuthToken, Failure>> + Send + 'static,
    {
        self.connection.login = Some(Login::Provider(TokenProvider::new(provider)));
        self
    }

    /// Sets a header of every request.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let name = name.into();
        self.connection.headers.retain(|(other, _)| !other.eq_ignore_ascii_case(&name));
        self.connection.headers.push((name, value.into()));
        self
    }

    /// Trusts the authorities in this PEM file, in place of the system's.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.connection.ca_file = Some(path.into());
        self
    }

    /// For mutual TLS: the PEM files of the client's certificate chain and of its key, which may be one file.
    pub fn client_certificate(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.connection.certificate = Some(ClientCertificate::Pem { certificate: certificate.into(), key: key.into() });
        self
    }

    /// The password of a [`ca_file`](Self::ca_file) that is a PKCS12 or JKS store.
    pub fn ca_password(mut self, password: impl Into<String>) -> Self {
        self.connection.ca_password = Some(password.into());
        self
    }

    /// For mutual TLS: a PKCS12, JKS or PEM file with both.
    pub fn key_store(mut self, path: impl Into<PathBuf>) -> Self {
        self.connection.certificate = Some(ClientCertificate::KeyStore(path.into()));
        self
    }

    /// The password of the [`key_store`](Self::key_store). It serves for the key too, unless that is given
    /// [its own](Self::key_password).
    pub fn key_store_password(mut self, password: impl Into<String>) -> Self {
        self.connection.key_store_password = Some(password.into());
        self
    }

    /// The password of the key. It serves for the key store too, unless that is given
    /// [its own](Self::key_store_password).
    pub fn key_password(mut self, password: impl Into<String>) -> Self {
        self.connection.key_password = Some(password.into());
        self
    }

    /// How long one request to one server may take. Default: 10 s.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.connection.timeout = limit;
        self
    }

    /// About how many bytes of schema text are kept for reading, and again for writing. Each schema counts as at least
    /// 4 KiB, and the least recently used goes first. Default: 16 MiB.
    pub fn cache_size(mut self, bytes: usize) -> Self {
        self.cache_size = bytes;
        self
    }

    /// Gives a type its schema. The type is then written with it, and not with its subject's latest. In Avro it is
    /// also the reader's schema, whose defaults and aliases apply to what any other version wrote.
    pub fn schema<T>(mut self, schema: Schema) -> Self {
        let ids = [typeid::of::<T>(), typeid::of::<Option<T>>()];
        self.schemas.retain(|(_, other, _)| *other != ids);
        self.schemas.push((std::any::type_name::<T>(), ids, schema));
        self
    }

    /// Lets encoding register a type's [schema](Self::schema) if its subject lacks it. Default: off, so that a deploy
    /// can't change a contract by accident.
    pub fn register_schemas(mut self, may_register: bool) -> Self {
        self.writing.may_register = may_register;
        self
    }

    /// How records that are written name their schema. Default: by a prefix.
    pub fn framing(mut self, framing: Framing) -> Self {
        self.writing.framing = framing;
        self
    }

    /// How the subjects of values are named. Default: by their topic.
    pub fn subject_naming(mut self, naming: SubjectNaming) -> Self {
        self.writing.values = naming;
        self
    }

    /// How the subjects of keys are named. Default: by their topic.
    pub fn key_subject_naming(mut self, naming: SubjectNaming) -> Self {
        self.writing.keys = naming;
        self
    }

    /// For `karafka-testing`. It is not API.
    #[cfg(feature = "__driver")]
    #[doc(hidden)]
    pub fn transport(mut self, transport: Arc<dyn RegistryTransport>) -> Self {
        self.transport = Some(transport);
        self
    }

    /// Checks the settings and the schemas, and reads the TLS files. Nothing connects yet.
    ///
    /// # Errors
    /// What is invalid.
    pub fn build(self) -> Result<SchemaRegistry, BuildError> {
        #[cfg(feature = "settings")]
        let Self { connection, writing, cache_size, schemas, transport, .. } = self.with_settings_applied()?;
        #[cfg(not(feature = "settings"))]
        let Self { connection, writing, cache_size, schemas, transport } = self;
        let parse = |(name, ids, schema): (_, _, Schema)| match Codec::parse(&schema.sources()) {
            Ok(codec) => Ok(OwnSchema { ids, codec: Arc::new(codec), schema }),
            Err(why) => Err(InvalidSetting::new(format!("the schema of {name}"), why)),
        };
        let schemas = schemas.into_iter().map(parse).collect::<Result<_, _>>()?;
        let transport = transport.map_or_else(|| connection.open().map(|http| Arc::new(http) as _), Ok)?;
        Ok(SchemaRegistry::new(Client(transport), schemas, writing, cache_size))
    }
}
