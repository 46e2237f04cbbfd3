//! The command line, inside this process. Its `server` is tested with the examples.

mod cluster;
mod subscriptions;
mod usage;

use std::process::ExitCode;

use karafka_core::AppBuilder;
use karafka_core::cli::Cli;

/// What came of a command.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: u8,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// The arguments are split at white space.
pub(crate) async fn run(app: &AppBuilder, args: &str) -> Ran {
    run_with(app, &Vec::from_iter(args.split_whitespace())).await
}

pub(crate) async fn run_with(app: &AppBuilder, args: &[&str]) -> Ran {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let exit = Cli::new(app.clone()).args(args).ignore_env().output(&mut stdout, &mut stderr).run().await;
    let code = (0..=u8::MAX).find(|code| exit == ExitCode::from(*code)).unwrap();
    Ran { code, stdout: String::from_utf8(stdout).unwrap(), stderr: String::from_utf8(stderr).unwrap() }
}

impl Ran {
    /// Checks the exit code, and that standard error has these words.
    #[track_caller]
    pub(crate) fn ended(self, code: u8, words: &str) -> Self {
        assert!(self.code == code && self.stderr.contains(words), "expected {code} and {words:?}, and got {self:#?}");
        self
    }

    /// Checks that standard output has this line, however its columns are padded.
    #[track_caller]
    pub(crate) fn printed(self, line: &str) -> Self {
        let found = self.stdout.lines().any(|printed| printed.split_whitespace().eq(line.split_whitespace()));
        assert!(found, "{line:?} is missing from:\n{}", self.stdout);
        self
    }

    /// All of standard output must be one JSON value.
    #[track_caller]
    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}
