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
//! The binary then has `server`, `info`, `check`, `topics plan`, `topics migrate`, `lag`, `find`,
//! `offsets reset`, `dlq list` and `dlq replay`, and `--help` for each. With a [fleet](crate::fleet), it also has `status`,
//! `console`, `pause`, `resume`, `limit`, `retry`, `seek`, `skip` and `dead-letter`.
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
mod check;
mod console;
mod dlq;
mod error;
mod find;
mod info;
mod lag;
mod loaded_app;
mod offsets;
mod operate;
mod selection;
mod server;
mod status;
mod topics;

use std::ffi::OsString;
use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use crate::app::{AppBuilder, Handle, Running};
use crate::model::error::BuildError;
use crate::model::failure::Failure;
use arguments::{Action, CommandLine};
pub use arguments::{Command, Options};
use console::{Console, Writer};
use error::{CliError, Exit};
use loaded_app::LoadedApp;

type FallbackBrokers<'a> = Box<dyn FnOnce() -> Result<String, Failure> + Send + 'a>;
type OnStart<'a> = Box<dyn FnOnce(&Running) + Send + 'a>;

/// Does what the process's arguments say, with the settings that they and the environment name.
pub async fn run(app: AppBuilder) -> ExitCode {
    Cli::new(app).run().await
}

/// For a program that can't make its app from the [settings](Command::settings): prints why, as the commands do, and
/// returns the exit code for invalid settings.
pub fn invalid_settings(error: impl Into<Failure>) -> ExitCode {
    let failure = error.into();
    let error =
        failure.find::<BuildError>().cloned().map_or_else(|| CliError::new(Exit::Settings, &failure), CliError::from);
    Console::new(Box::new(io::stdout()), Box::new(io::stderr())).finish(Err(error)).into()
}

impl Command {
    /// Does what the command says. [`Cli::command`] does so with options.
    pub async fn run(self, app: AppBuilder) -> ExitCode {
        Cli::new(app).command(self).run().await
    }
}

enum Input {
    Arguments(Vec<OsString>),
    Parsed(Command),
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
    input: Input,
    reads_env: bool,
    output: Option<(Writer<'a>, Writer<'a>)>,
    fallback_brokers: Option<FallbackBrokers<'a>>,
    on_start: Vec<OnStart<'a>>,
}

impl<'a> Cli<'a> {
    /// With the process's arguments, environment and output.
    pub fn new(app: AppBuilder) -> Self {
        let input = Input::Arguments(std::env::args_os().skip(1).collect());
        Self { app, input, reads_env: true, output: None, fallback_brokers: None, on_start: Vec::new() }
    }

    /// Replaces the process's arguments. The program's name is not among them.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.input = Input::Arguments(args.into_iter().map(Into::into).collect());
        self
    }

    /// Runs a command that has been parsed already, in place of the process's arguments.
    pub fn command(mut self, command: Command) -> Self {
        self.input = Input::Parsed(command);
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

    /// Calls `started` once `server` has started the app, to hand out its producer or its status. A stop waits
    /// only for a [`task`](Self::task).
    pub fn on_start(mut self, started: impl FnOnce(Handle) + Send + 'a) -> Self {
        self.on_start.push(Box::new(|running| started(running.handle())));
        self
    }

    /// Runs a task beside `server`, as [`Running::spawn`] does: it is told of a stop through [`Handle::stopping`], and
    /// awaited before the producer closes. Other commands don't run it.
    pub fn task<Fut>(mut self, name: impl Into<String>, task: impl FnOnce(Handle) -> Fut + Send + 'a) -> Self
    where
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let name = name.into();
        self.on_start.push(Box::new(|running| running.spawn(name, task(running.handle()))));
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
        let parsed = match self.input {
            Input::Arguments(args) => {
                CommandLine::try_parse_from([program].into_iter().chain(args)).map(|it| it.command)
            }
            Input::Parsed(command) => Ok(command),
        };
        let Command { action, options } = match parsed {
            Ok(arguments) => arguments,
            Err(error) if error.use_stderr() => return Err(CliError::of_lines(Exit::Usage, error.to_string().lines())),
            Err(help) => {
                help.to_string().lines().for_each(|line| console.say(line));
                return Ok(());
            }
        };
        console.as_json = options.json;
        if logs {
            server::install_log(matches!(*action, Action::Server(_) | Action::Console(_)));
        }
        let session = LoadedApp::load(self.app, &options, self.reads_env, self.fallback_brokers)?;
        match *action {
            Action::Server(arguments) => server::run(arguments, session, self.on_start).await,
            Action::Info => {
                info::run(&session, console);
                Ok(())
            }
            Action::Check => check::run(&session, console).await,
            Action::Topics(command) => topics::run(command, &session, console).await,
            Action::Lag(routes) => lag::run(routes, &session, console).await,
            Action::Status(arguments) => status::run(arguments, &session, console).await,
            Action::Console(address) => server::serve_console(address, session).await,
            Action::Find(arguments) => find::run(arguments, &session, console).await,
            Action::Operate(command) => operate::run(command, &session, console).await,
            Action::Offsets(offsets::Command::Reset(reset)) => offsets::run(reset, &session, console).await,
            Action::Dlq(command) => dlq::run(command, &session, console).await,
        }
    }
}

impl fmt::Debug for Cli<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // An argument may be a secret.
        f.debug_struct("Cli").field("app", &self.app).finish_non_exhaustive()
    }
}
