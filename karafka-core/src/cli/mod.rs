//! A command line for the application's own binary.
//!
//! ```no_run
//! use karafka_core::prelude::*;
//!
//! #[tokio::main]
//! async fn main() -> std::process::ExitCode {
//!     let orders = Route::each("orders", |_: Message, _: Context| async { Ok(()) });
//!     karafka_core::cli::run(App::builder("shop").route(orders)).await
//! }
//! ```
//!
//! The binary then has `server`, `info`, `topics plan`, `topics migrate`, `lag`,
//! `offsets reset`, `dlq list` and `dlq replay`, and `--help` for each.
//!
//! | Exit code | Means |
//! |---|---|
//! | 0 | Done. |
//! | 1 | Failed: the brokers refused or did not answer, or the app stopped with an error. |
//! | 2 | The arguments are wrong. |
//! | 3 | The settings are invalid. |
//! | 4 | There is a plan, and nothing was changed because `--yes` is missing. |
//! | 5 | The command finished, but something needs an operator's attention. |

mod arguments;
mod console;
mod dlq;
mod error;
mod info;
mod lag;
mod loaded_app;
mod offsets;
mod selection;
mod server;
mod time;
mod topics;

use std::ffi::OsString;
use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use crate::app::{AppBuilder, Handle};
use crate::model::failure::Failure;
use arguments::{Command, CommandLine};
use console::{Console, Writer};
use error::{CliError, Exit};
use loaded_app::LoadedApp;

type FallbackBrokers<'a> = Box<dyn FnOnce() -> Result<String, Failure> + Send + 'a>;
type OnStart<'a> = Box<dyn FnOnce(Handle) + Send + 'a>;

/// Does what the process's arguments say, with the settings that they and the environment name.
pub async fn run(app: AppBuilder) -> ExitCode {
    Cli::new(app).run().await
}

/// [`run`] with options: hooks for a program, and arguments and writers for a test.
///
/// ```
/// use karafka_core::cli::Cli;
/// use karafka_core::prelude::*;
///
/// # #[tokio::main] async fn main() {
/// let app = App::builder("shop").route(Route::each("orders", |_: Message, _: Context| async { Ok(()) }));
/// let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
/// let cli = Cli::new(app).args(["info", "--brokers", "localhost:9092"]).ignore_env();
/// assert_eq!(cli.output(&mut stdout, &mut stderr).run().await, std::process::ExitCode::SUCCESS);
/// assert!(String::from_utf8_lossy(&stdout).contains("orders"));
/// # }
/// ```
#[must_use = "call run()"]
pub struct Cli<'a> {
    app: AppBuilder,
    args: Vec<OsString>,
    reads_env: bool,
    output: Option<(Writer<'a>, Writer<'a>)>,
    fallback_brokers: Option<FallbackBrokers<'a>>,
    on_start: Option<OnStart<'a>>,
}

impl<'a> Cli<'a> {
    /// With the process's arguments, environment and output.
    pub fn new(app: AppBuilder) -> Self {
        let args = std::env::args_os().skip(1).collect();
        Self { app, args, reads_env: true, output: None, fallback_brokers: None, on_start: None }
    }

    /// Replaces the process's arguments. The program's name is not among them.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args = args.into_iter().map(Into::into).collect();
        self
    }

    /// Takes no settings from the environment.
    pub fn ignore_env(mut self) -> Self {
        self.reads_env = false;
        self
    }

    /// Replaces standard output and standard error. No log subscriber is installed then.
    pub fn output(mut self, stdout: impl Write + Send + 'a, stderr: impl Write + Send + 'a) -> Self {
        self.output = Some((Box::new(stdout), Box::new(stderr)));
        self
    }

    /// Asks `find` for the brokers if neither the code nor any setting names them. It may start a
    /// broker for development, say.
    pub fn fallback_brokers(mut self, find: impl FnOnce() -> Result<String, Failure> + Send + 'a) -> Self {
        self.fallback_brokers = Some(Box::new(find));
        self
    }

    /// Calls `started` once `server` has started the app, for tasks that need its producer or its status.
    pub fn on_start(mut self, started: impl FnOnce(Handle) + Send + 'a) -> Self {
        self.on_start = Some(Box::new(started));
        self
    }

    /// Runs the command. Errors are printed, and the [exit code](self) says what kind they were.
    pub async fn run(mut self) -> ExitCode {
        let logs = self.output.is_none();
        let (stdout, stderr) = self.output.take().unwrap_or_else(|| (Box::new(io::stdout()), Box::new(io::stderr())));
        let mut console = Console::new(stdout, stderr);
        let outcome = self.execute(&mut console, logs).await;
        console.finish(outcome).into()
    }

    async fn execute(self, console: &mut Console<'_>, logs: bool) -> Result<(), CliError> {
        let program = std::env::args_os().next().unwrap_or_else(|| "app".into());
        let parsed = CommandLine::try_parse_from([program].into_iter().chain(self.args));
        let CommandLine { command, options } = match parsed {
            Ok(arguments) => arguments,
            Err(error) if error.use_stderr() => return Err(CliError::of_lines(Exit::Usage, error.to_string().lines())),
            Err(help) => {
                help.to_string().lines().for_each(|line| console.say(line));
                return Ok(());
            }
        };
        console.as_json = options.json;
        if logs {
            server::install_log(matches!(command, Command::Server(_)));
        }
        let session = LoadedApp::load(self.app, &options, self.reads_env, self.fallback_brokers)?;
        match command {
            Command::Server(arguments) => server::run(arguments, session, self.on_start).await,
            Command::Info => {
                info::run(&session, console);
                Ok(())
            }
            Command::Topics(command) => topics::run(command, &session, console).await,
            Command::Lag(routes) => lag::run(routes, &session, console).await,
            Command::Offsets(offsets::Command::Reset(reset)) => offsets::run(reset, &session, console).await,
            Command::Dlq(command) => dlq::run(command, &session, console).await,
        }
    }
}

impl fmt::Debug for Cli<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // An argument may be a secret.
        f.debug_struct("Cli").field("app", &self.app).finish_non_exhaustive()
    }
}
