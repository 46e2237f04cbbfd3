//! How a client that has no app gets to its cluster: what its builder was given, and the checks of that.

use crate::error::InvalidSetting;
use crate::oauth::{TokenProvider, TokenSource};
use crate::properties::Properties;

#[derive(Clone, Default)]
pub(crate) struct Access {
    /// The user's own, without the framework's defaults.
    pub(crate) properties: Properties,
    pub(crate) tokens: Option<TokenProvider>,
}

impl Access {
    /// `complete` has the defaults too. It isn't tried if a part of it is wrong by itself, a property
    /// or the name of the `group`, since that would be reported twice.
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
