//! The app, with the settings that the command line and the environment give it.

use std::sync::Arc;
use std::time::Duration;

use super::FallbackBrokers;
use super::arguments::Options;
use super::error::{CliError, Exit};
use crate::admin::Admin;
use crate::app::{App, AppBuilder};
use crate::console::FleetConsole;
use crate::model::subscription::SubscriptionGroup;

pub(super) struct LoadedApp {
    pub(super) app: Arc<App>,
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
        Ok(Self { app: Arc::new(app), builder, timeout: options.timeout })
    }

    pub(super) fn require_fleet(&self) -> Result<(), CliError> {
        let why = "this command reaches the app's processes through their fleet's topic; set fleet.topic";
        self.app.fleet_topic().map(drop).ok_or_else(|| CliError::new(Exit::Settings, why))
    }

    pub(super) fn console(&self) -> FleetConsole {
        FleetConsole::of_command_line(Arc::clone(&self.app), self.timeout.unwrap_or(Duration::from_secs(15)))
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
