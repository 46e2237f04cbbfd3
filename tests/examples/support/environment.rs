//! The examples' own settings, which are environment variables. The command line reads Kafka's.

use std::env::{self, VarError};
use std::fmt::Display;
use std::process::ExitCode;
use std::str::FromStr;

use karafka_core::{App, AppBuilder, Failure, Route};

/// No error quotes the value, which may hold a password.
pub(crate) fn optional<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>, Failure> {
    match env::var(name) {
        Ok(text) if !text.is_empty() => Ok(Some(text.parse().map_err(|error| format!("{name}: {error}"))?)),
        Ok(_) | Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(format!("{name} is not UTF-8").into()),
    }
}

pub(crate) fn required<T: FromStr<Err: Display>>(name: &str) -> Result<T, Failure> {
    optional(name)?.ok_or_else(|| format!("set the environment variable {name}").into())
}

/// Gives the command line an app of these routes, or exits as that does on invalid settings.
pub(crate) async fn run<const N: usize>(name: &str, routes: Result<[Route; N], Failure>) -> ExitCode {
    match routes {
        Ok(routes) => karafka_core::cli::run(routes.into_iter().fold(App::builder(name), AppBuilder::route)).await,
        Err(error) => {
            eprintln!("{name}: {error}");
            ExitCode::from(3)
        }
    }
}
