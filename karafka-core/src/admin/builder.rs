//! Settings for an [`Admin`] used without an app.

use std::fmt;

use super::Admin;
use crate::kafka::access::Access;
use crate::kafka::oauth::{OAuthToken, TokenProvider};
use crate::kafka::properties::Properties;
use crate::model::error::BuildError;
use crate::model::failure::Failure;

/// Builds an [`Admin`].
#[derive(Clone)]
#[must_use = "call build()"]
pub struct AdminBuilder {
    pub(super) access: Access,
}

impl AdminBuilder {
    /// The brokers to connect to first, as `host:port`, separated by commas.
    pub fn brokers(self, brokers: impl Into<String>) -> Self {
        self.kafka("bootstrap.servers", brokers.into())
    }

    /// Sets a librdkafka property. `isolation.level` decides where a partition ends.
    pub fn kafka(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.access.properties.set(name, value);
        self
    }

    /// Supplies tokens for SASL/OAUTHBEARER.
    pub fn oauth<F, Fut>(mut self, provider: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<OAuthToken, Failure>> + Send + 'static,
    {
        self.access.tokens = Some(TokenProvider::new(provider));
        self
    }

    /// Checks the settings. Nothing connects until the first call.
    ///
    /// # Errors
    /// Every invalid setting.
    pub fn build(self) -> Result<Admin, BuildError> {
        let properties = Admin::properties_from(&self.access.properties);
        BuildError::check(self.access.check(&properties, None))?;
        Ok(Admin::new(properties, self.access.tokens))
    }
}

impl Admin {
    /// The user's properties over a consumer's defaults. `admin` is a placeholder, as each call sets its own
    /// `group.id`.
    pub(crate) fn properties_from(user: &Properties) -> Properties {
        Properties::for_consumer("admin", 0, user)
    }
}

impl fmt::Debug for AdminBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdminBuilder").field("properties", &self.access.properties).finish_non_exhaustive()
    }
}
