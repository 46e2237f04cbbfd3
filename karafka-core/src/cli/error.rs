//! Why a command did not succeed, and the exit code that says so.

use std::fmt::Display;
use std::process::ExitCode;

use crate::admin::AdminError;
use crate::fleet::control::{Answer, Code};
use crate::model::error::{BuildError, InvalidSetting};
use crate::replay::ReplayError;
use crate::settings::environment::variable;
use crate::telemetry::run_error::RunError;

/// The settings that have no default, and that a program seldom gives in code.
const ADDRESSES: [&str; 2] = ["brokers", "schema_registry.url"];

/// Scripts rely on the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Settings = 3,
    /// A plan was printed, and `--yes` was not given.
    Unconfirmed = 4,
    /// The command did what it could, and something is left for a person.
    Incomplete = 5,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

#[derive(Debug)]
pub(super) struct CliError {
    pub(super) exit: Exit,
    /// The lines for standard error. They are separate so that line breaks inside quoted text can be escaped.
    pub(super) lines: Vec<String>,
}

impl CliError {
    pub(super) fn new(exit: Exit, why: impl Display) -> Self {
        Self::of_lines(exit, [format!("error: {why}")])
    }

    pub(super) fn of_lines(exit: Exit, lines: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { exit, lines: lines.into_iter().map(Into::into).collect() }
    }

    pub(super) fn failed(why: impl Display) -> Self {
        Self::new(Exit::Failed, why)
    }

    pub(super) fn usage(why: impl Display) -> Self {
        Self::new(Exit::Usage, why)
    }
}

impl From<BuildError> for CliError {
    fn from(error: BuildError) -> Self {
        let mut fault = Self::new(Exit::Settings, "invalid settings:");
        fault.lines.extend(error.settings().iter().map(|setting| format!("  - {setting}")));
        let keys = error.settings().iter().map(InvalidSetting::setting);
        let advice = |key| format!("Set {key} with {}, with --set {key}=..., or in a --config file.", variable(key));
        fault.lines.extend(keys.filter(|key| ADDRESSES.contains(key)).map(advice));
        fault
    }
}

impl From<ReplayError> for CliError {
    fn from(error: ReplayError) -> Self {
        let advice = "The next replay begins with it. --requeue-failed puts it back at the end, and goes on.";
        let mut fault = Self::failed(&error);
        fault.lines.extend(matches!(error, ReplayError::FailedAgain { .. }).then(|| advice.into()));
        fault
    }
}

impl From<Answer> for CliError {
    fn from(error: Answer) -> Self {
        Self::new(if error.code == Code::BadRequest { Exit::Usage } else { Exit::Failed }, error)
    }
}

impl From<AdminError> for CliError {
    fn from(error: AdminError) -> Self {
        Self::failed(error)
    }
}

impl From<RunError> for CliError {
    fn from(error: RunError) -> Self {
        Self::failed(error)
    }
}
