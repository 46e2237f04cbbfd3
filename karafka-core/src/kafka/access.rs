//! The connection settings that the admin, reader and client builders share, and their validation.

use std::sync::Arc;

use crate::kafka::client::{ClientSettings, ClientTraits};
use crate::kafka::oauth::{TokenProvider, TokenSource};
use crate::kafka::properties::Properties;
use crate::model::error::{BuildError, InvalidSetting};
use crate::model::subscription::SubscriptionGroup;

#[derive(Clone, Default)]
pub(crate) struct Access {
    /// The user's properties, without the framework's defaults.
    pub(crate) properties: Properties,
    pub(crate) tokens: Option<TokenProvider>,
}

impl Access {
    /// Validates the user's properties, and then `complete`, which includes the defaults. `group` is the error in the
    /// group's name, if any. `complete` is skipped after an earlier error, which it would only repeat.
    pub(crate) fn check(&self, complete: &Properties, group: Option<InvalidSetting>) -> Vec<InvalidSetting> {
        let mut invalid = self.properties.check();
        invalid.extend(group);
        if invalid.is_empty() {
            invalid.extend(complete.check_consumer());
        }
        invalid.extend((!complete.has_brokers()).then(|| InvalidSetting::new("brokers", "none is given")));
        invalid
    }

    /// The settings of a consumer outside an app, unless something is `invalid` or a rule is broken. A rule is whether
    /// it is broken, the setting's name, and the reason to give.
    pub(crate) fn client_settings(
        &self,
        group: SubscriptionGroup,
        properties: Properties,
        mut invalid: Vec<InvalidSetting>,
        rules: &[(bool, &str, &str)],
    ) -> Result<Arc<ClientSettings>, BuildError> {
        let (tokens, broken) = (self.token_source(), rules.iter().filter(|(is_broken, ..)| *is_broken));
        invalid.extend(broken.map(|&(_, setting, why)| InvalidSetting::new(setting, why)).chain(tokens.clone().err()));
        BuildError::check(invalid)?;
        let (group, traits) = (Arc::new(group), ClientTraits::of(&properties));
        Ok(Arc::new(ClientSettings { group, traits, properties, tokens: tokens? }))
    }

    /// The token provider, on the caller's runtime.
    pub(crate) fn token_source(&self) -> Result<Option<TokenSource>, InvalidSetting> {
        let outside = |_| InvalidSetting::new("oauth", "needs build() to be called inside a tokio runtime");
        let on_this_runtime =
            |provider: &TokenProvider| tokio::runtime::Handle::try_current().map(|it| provider.on(it));
        self.tokens.as_ref().map(on_this_runtime).transpose().map_err(outside)
    }
}
