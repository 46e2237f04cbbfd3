//! The connection settings that the admin, reader and client builders share, and their validation.

use crate::kafka::oauth::{TokenProvider, TokenSource};
use crate::kafka::properties::Properties;
use crate::model::error::InvalidSetting;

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

    /// The token provider, on the caller's runtime.
    pub(crate) fn token_source(&self) -> Result<Option<TokenSource>, InvalidSetting> {
        let outside = |_| InvalidSetting::new("oauth", "needs build() to be called inside a tokio runtime");
        let on_this_runtime =
            |provider: &TokenProvider| tokio::runtime::Handle::try_current().map(|it| provider.on(it));
        self.tokens.as_ref().map(on_this_runtime).transpose().map_err(outside)
    }
}
