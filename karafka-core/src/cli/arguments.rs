//! The commands, and the options that they share. The doc comments are the help.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use super::error::{CliError, Exit};
use super::selection::Selection;
use super::{dlq, offsets, server, time, topics};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 wrong arguments, 3 invalid settings, 4 needs --yes, \
                          5 something is left to look at.";

/// Runs and administers a Kafka application.
#[derive(Parser)]
#[command(after_help = EXIT_CODES)]
pub(super) struct CommandLine {
    #[command(subcommand)]
    pub(super) command: Command,
    #[command(flatten)]
    pub(super) options: Options,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Consume until SIGTERM or SIGINT
    Server(server::Arguments),
    /// Show the routes, the declared topics and the settings in effect, without connecting
    Info,
    /// Compare the declared topics with the cluster, or make it match them
    #[command(subcommand)]
    Topics(topics::Command),
    /// Show how far each route's group is behind
    Lag(Selection),
    /// Move a group's offsets
    #[command(subcommand)]
    Offsets(offsets::Command),
    /// List dead letters, or replay them
    #[command(subcommand)]
    Dlq(dlq::Command),
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub(super) struct Options {
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// A .properties file of Kafka client properties
    #[arg(long, global = true, value_name = "FILE")]
    pub(super) properties: Option<PathBuf>,
    /// The brokers to connect to first, separated by commas
    #[arg(long, global = true, value_name = "HOST:PORT")]
    pub(super) brokers: Option<String>,
    /// One setting, over the files and the environment; may be repeated
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
    /// How long each administrative call to the cluster may take [default: 15s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = time::limit)]
    pub(super) timeout: Option<Duration>,
    /// Print one JSON object, and nothing else, on standard output
    #[arg(long, global = true)]
    pub(super) json: bool,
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
