//! The commands, and the options that they share. The doc comments are the help.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use clap::{ArgMatches, Args, FromArgMatches, Parser, Subcommand};

use super::error::{CliError, Exit};
use super::selection::Selection;
use super::{dlq, find, offsets, operate, server, status, topics};
use crate::console::input;
use crate::settings::Settings;

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 wrong arguments, 3 invalid settings, 4 needs --yes, \
                          5 something is left to look at.";

/// Runs and administers a Kafka application.
#[derive(Parser)]
#[command(after_help = EXIT_CODES)]
pub(super) struct CommandLine {
    #[command(subcommand)]
    pub(super) command: Command,
    // So that they may also come before the command.
    #[command(flatten)]
    _options: Options,
}

/// One of the framework's commands with its [`Options`], as a clap `Subcommand` to flatten into your own.
///
/// ```no_run
/// use clap::{Parser, Subcommand};
/// use karafka_core::prelude::*;
///
/// #[derive(Parser)]
/// enum Command {
///     /// Bring the database up to date
///     Migrate,
///     #[command(flatten)]
///     Kafka(karafka_core::cli::Command),
/// }
///
/// #[tokio::main]
/// async fn main() -> std::process::ExitCode {
///     match Command::parse() {
///         Command::Migrate => std::process::ExitCode::SUCCESS,
///         Command::Kafka(command) => {
///             let orders = Route::each("orders", |_: Message, _: Context| async { Ok(()) });
///             command.run(App::builder("shop").route(orders)).await
///         }
///     }
/// }
/// ```
#[derive(derive_more::Debug)]
#[debug("Command {{ .. }}")]
pub struct Command {
    pub(super) action: Box<Action>,
    pub(super) options: Box<Options>,
}

impl Command {
    /// The process's command, for a program that has none of its own, and needs the [settings](Self::settings) to make
    /// its app. On wrong arguments or `--help`, it prints and exits.
    pub fn parse() -> Self {
        CommandLine::parse().command
    }

    /// As [`Options::settings`]. The command runs with these.
    pub fn settings(&self) -> Settings {
        self.options.settings()
    }

    /// Whether the command is `server`. A program can use this to let the other commands do without what only the
    /// handlers need, such as a database.
    pub fn is_server(&self) -> bool {
        matches!(*self.action, Action::Server(_))
    }
}

impl Subcommand for Command {
    fn augment_subcommands(parent: clap::Command) -> clap::Command {
        let options = Options::augment_args(clap::Command::new("options"));
        let ours = Action::augment_subcommands(clap::Command::new("actions"));
        parent.subcommands(ours.get_subcommands().map(|it| it.clone().args(options.get_arguments()).display_order(999)))
    }

    fn augment_subcommands_for_update(parent: clap::Command) -> clap::Command {
        Self::augment_subcommands(parent)
    }

    fn has_subcommand(name: &str) -> bool {
        Action::has_subcommand(name)
    }
}

impl FromArgMatches for Command {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let action = Box::new(Action::from_arg_matches(matches)?);
        let options = Options::from_arg_matches(matches.subcommand().map_or(matches, |(_, own)| own))?;
        Ok(Self { action, options: Box::new(options) })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|command| *self = command)
    }
}

#[derive(Subcommand)]
pub(super) enum Action {
    /// Consume until SIGTERM or SIGINT
    Server(server::Arguments),
    /// Show the routes, the declared topics and the settings in effect, without connecting
    Info,
    /// Connect, and look for missing topics, missing permissions and what the brokers can't do
    Check,
    /// Compare the declared topics with the cluster, or make it match them
    #[command(subcommand)]
    Topics(topics::Command),
    /// Show how far each route's group is behind
    Lag(Selection),
    /// Show the fleet: its processes, its routes, what is in trouble and what is paused
    Status(status::Arguments),
    /// Serve the fleet's console, without consuming
    Console(server::Address),
    /// Find a route's messages, and say what became of them
    Find(find::Arguments),
    #[command(flatten)]
    Operate(operate::Command),
    /// Move a stopped group's offsets
    #[command(subcommand)]
    Offsets(offsets::Command),
    /// List dead letters, or replay them
    #[command(subcommand)]
    Dlq(dlq::Command),
}

/// `--config`, `--brokers` and the other options of every [`Command`]. Flatten them into a command of your own that
/// needs the settings.
#[derive(Args, derive_more::Debug)]
#[debug("Options {{ .. }}")]
#[command(next_help_heading = "Options of every command", about = None, long_about = None)]
#[group(skip)]
// clap copies values between arguments of one id, whatever their types, so the ids must be none of the user's.
pub struct Options {
    /// A TOML file of settings
    #[arg(id = "karafka_config", long = "config", global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A .properties file of Kafka client properties
    #[arg(id = "karafka_properties", long = "properties", global = true, value_name = "FILE")]
    properties: Option<PathBuf>,
    /// The brokers to connect to first, separated by commas
    #[arg(id = "karafka_brokers", long = "brokers", global = true, value_name = "HOST:PORT")]
    brokers: Option<String>,
    /// One setting, over the files and the environment; may be repeated
    #[arg(id = "karafka_set", long = "set", global = true, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// How long each administrative call to the cluster may take [default: 15s]
    #[arg(id = "karafka_timeout", long = "timeout", global = true, value_name = "DURATION", value_parser = input::length)]
    pub(super) timeout: Option<Duration>,
    /// Print one JSON object, and nothing else, on standard output
    #[arg(id = "karafka_json", long = "json", global = true)]
    pub(super) json: bool,
    #[arg(skip)]
    settings: OnceLock<Settings>,
}

impl Options {
    /// The settings from the files that the options name, the environment, `--set` and `--brokers`. They are read once.
    pub fn settings(&self) -> Settings {
        self.read_settings(true)
    }

    pub(super) fn read_settings(&self, reads_env: bool) -> Settings {
        let read = || {
            let settings = self.properties.iter().fold(Settings::new(), Settings::properties_file);
            let settings = self.config.iter().fold(settings, Settings::toml_file);
            let mut settings = if reads_env { settings.env() } else { settings };
            if self.check().is_err() {
                settings.refuse("--set", "takes KEY=VALUE");
            }
            let pairs = self.set.iter().filter_map(|pair| pair.split_once('='));
            let pairs = pairs.chain(self.brokers.as_deref().map(|brokers| ("brokers", brokers)));
            pairs.fold(settings, |settings, (key, value)| settings.set(key, value))
        };
        self.settings.get_or_init(read).clone()
    }

    /// clap's own error would print the argument, which may be a secret.
    pub(super) fn check(&self) -> Result<(), CliError> {
        self.set
            .iter()
            .all(|pair| pair.contains('='))
            .then_some(())
            .ok_or_else(|| CliError::usage("--set takes KEY=VALUE"))
    }
}

// Flattened into each command that destroys or moves something.
#[derive(Args)]
pub(super) struct Confirmation {
    /// Carry the plan out; without this it is only printed
    #[arg(long)]
    pub(super) yes: bool,
}

impl Confirmation {
    /// Fails without `--yes`. Call it once the plan is printed, and before anything is changed.
    pub(super) fn require(&self) -> Result<(), CliError> {
        if self.yes {
            return Ok(());
        }
        Err(CliError::of_lines(Exit::Unconfirmed, ["Nothing was changed. Add --yes to carry this plan out."]))
    }
}
