//! The app, with the settings that the command line and the environment give it.

use std::time::Duration;

use super::FallbackBrokers;
use super::arguments::Options;
use super::error::CliError;
use crate::admin::Admin;
use crate::app::{App, AppBuilder};
use crate::model::subscription::SubscriptionGroup;

pub(super) struct LoadedApp {
    pub(super) app: App,
    /// What `app` was built from, with the settings.
    pub(super) builder: AppBuilder,
    pub(super) timeout: Option<Duration>,
}

impl LoadedApp {
    pub(super) fn load(
        builder: AppBuilder,
        options: &Options,
        reads_env: bool,
        fallback: Option<FallbackBrokers<'_>>,
    ) -> Result<Self, CliError> {
        options.check()?;
        let mut builder = builder.settings(options.read_settings(reads_env));
        let app = match (builder.clone().build(), fallback) {
            (Err(error), Some(find)) if matches!(error.settings(), [only] if only.setting() == "brokers") => {
                let brokers = find().map_err(|why| CliError::failed(format_args!("cannot find brokers: {why}")))?;
                builder = builder.brokers(brokers);
                builder.clone().build()?
            }
            (built, _) => built?,
        };
        Ok(Self { app, builder, timeout: options.timeout })
    }

    /// An `Admin` with a subscription group's properties, which may set another isolation level or cluster.
    pub(super) fn admin_of(&self, group: &SubscriptionGroup) -> Admin {
        self.timed(self.app.admin_of(group))
    }

    /// Gives an `Admin` the command line's timeout.
    pub(super) fn timed(&self, admin: Admin) -> Admin {
        self.timeout.map_or(admin.clone(), |timeout| admin.with_timeout(timeout))
    }
}
