//! The commands for a running fleet: pauses, limits, and what a partition's owner does once.

use std::num::NonZeroU16;
use std::time::{Duration, SystemTime};

use clap::{Args, Subcommand, value_parser};
use serde_json::json;

use super::arguments::Confirmation;
use super::console::Console;
use super::error::{CliError, Exit};
use super::loaded_app::LoadedApp;
use crate::console::commands::{NewLimits, Outcome, Request, Subject, pause_text};
use crate::console::seek::seek_text;
use crate::console::{FleetConsole, RouteName, input};
use crate::fleet::control::{Action, Origin, Throttle};
use crate::fleet::values::Bytes;
use crate::model::message::{Offset, SeekTarget};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Pause a topic, a partition or a key in every process, across restarts and rebalances
    Pause {
        #[command(flatten)]
        part: Part,
        /// End the pause after this long, such as 15m [default: at a resume]
        #[arg(long = "for", value_name = "DURATION", value_parser = input::length)]
        length: Option<Duration>,
    },
    /// End the pause of just that topic, partition or key
    Resume(Part),
    /// Change a route's concurrency or throttle in every process, until it is changed back
    Limit {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        limits: Limits,
    },
    /// End a partition's backoffs, and have an outage probed at once
    Retry {
        #[command(flatten)]
        place: Place,
        /// Also run the messages that are deferred or postponed
        #[arg(long)]
        waiting: bool,
    },
    /// Move a partition while its group is running
    Seek {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        target: Target,
    },
    /// Discard one message for good
    Skip(OneMessage),
    /// Send one message to its route's dead letter queue
    DeadLetter(OneMessage),
}

#[derive(Args)]
pub(super) struct RouteChoice {
    /// A route's topic, or the name of a route with a pattern
    #[arg(long, value_name = "NAME")]
    topic: String,
    /// The route's group, if several consume the topic
    #[arg(long, value_name = "NAME")]
    consumer_group: Option<String>,
}

impl RouteChoice {
    pub(super) fn name(&self) -> RouteName {
        RouteName { topic: self.topic.trim().into(), consumer_group: self.consumer_group.clone() }
    }
}

#[derive(Args)]
#[group(multiple = false)]
pub(super) struct KeyChoice {
    /// Only this key
    #[arg(long, value_name = "TEXT")]
    key: Option<String>,
    /// Only this key, if it isn't text
    #[arg(long, value_name = "HEX", value_parser = Bytes::from_hex)]
    key_hex: Option<Bytes>,
}

impl KeyChoice {
    pub(super) fn bytes(&self) -> Option<Bytes> {
        self.key_hex.clone().or(self.key.as_deref().map(Bytes::from))
    }
}

#[derive(Args)]
pub(super) struct Common {
    #[command(flatten)]
    route: RouteChoice,
    /// Why, for the list of commands
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Who asks [default: your user and this host]
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
    #[command(flatten)]
    consent: Confirmation,
}

#[derive(Args)]
pub(super) struct Part {
    #[command(flatten)]
    common: Common,
    /// Only this partition
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(0..), conflicts_with_all = ["key", "key_hex"])]
    partition: Option<i32>,
    #[command(flatten)]
    key: KeyChoice,
}

#[derive(Args)]
pub(super) struct Place {
    #[command(flatten)]
    common: Common,
    /// The partition
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    partition: i32,
}

#[derive(Args)]
pub(super) struct OneMessage {
    #[command(flatten)]
    place: Place,
    /// The message's offset
    #[arg(long, value_name = "N", value_parser = input::offset)]
    offset: Offset,
}

/// `None` for `default`. Without these aliases, clap would take a second `Option` for an option without a value.
type Concurrency = Option<NonZeroU16>;
type Rate = Option<Throttle>;

#[derive(Args)]
#[group(required = true)]
pub(super) struct Limits {
    /// The most jobs at once in each process, or `default`
    #[arg(long, value_name = "N", value_parser = input::concurrency)]
    concurrency: Option<Concurrency>,
    /// The most messages in each process, such as 100/s or 5/10m, or `default`
    #[arg(long, value_name = "RATE", value_parser = input::throttle)]
    throttle: Option<Rate>,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
#[command(next_help_heading = "Where to (give one)")]
pub(super) struct Target {
    /// The oldest message that the broker still has
    #[arg(long)]
    to_start: bool,
    /// The next message to be written
    #[arg(long)]
    to_end: bool,
    /// This offset
    #[arg(long, value_name = "OFFSET", value_parser = input::offset)]
    to_offset: Option<Offset>,
    /// The first message at or after a time, such as 2025-03-01T14:30:00Z or '90m ago'
    #[arg(long, value_name = "TIME", value_parser = input::moment)]
    to_time: Option<SystemTime>,
}

impl Target {
    fn get(&self) -> SeekTarget {
        let end = if self.to_start { SeekTarget::Start } else { SeekTarget::End };
        self.to_offset.map(Into::into).or(self.to_time.map(Into::into)).unwrap_or(end)
    }
}

struct Operator<'a, 'b> {
    fleet: FleetConsole,
    console: &'a mut Console<'b>,
}

impl Operator<'_, '_> {
    async fn request(
        &mut self,
        common: &Common,
        partition: Option<i32>,
        key: Option<Bytes>,
        text: String,
    ) -> Result<Request, CliError> {
        let user = || {
            let name = std::env::var("USER").unwrap_or_else(|_| "somebody".into());
            format!("{name}@{}", gethostname::gethostname().to_string_lossy())
        };
        let origin = Origin::new(&common.by.clone().unwrap_or_else(user), common.reason.as_deref())?;
        let subject = Subject { route: common.route.name(), partition: partition.map(Into::into), key };
        Ok(self.fleet.request(subject, text, origin).await?)
    }

    /// Without `--yes`, prints the plan and fails.
    fn confirm(&mut self, common: &Common, request: &Request, effect: Option<&str>) -> Result<(), CliError> {
        let Request { target, text, .. } = request;
        if !common.consent.yes {
            self.console.say(format_args!("The plan is to {text}, for {target} in group {}.", target.consumer_group));
            effect.into_iter().for_each(|effect| self.console.say(format_args!("{effect}.")));
            self.console.json(json!({ "applied": false, "plan": text, "effect": effect }));
        }
        common.consent.require()
    }

    async fn agree(
        &mut self,
        common: &Common,
        partition: Option<i32>,
        key: Option<Bytes>,
        text: String,
    ) -> Result<Request, CliError> {
        let request = self.request(common, partition, key, text).await?;
        self.confirm(common, &request, None).map(|()| request)
    }

    async fn order(&mut self, Place { common, partition }: Place, action: Action) -> Result<Outcome, CliError> {
        let request = self.agree(&common, Some(partition), None, action.to_string()).await?;
        Ok(self.fleet.order(request, action).await?)
    }

    async fn execute(&mut self, command: Command) -> Result<Outcome, CliError> {
        match command {
            Command::Pause { part: Part { common, partition, key }, length } => {
                let request = self.agree(&common, partition, key.bytes(), pause_text(length)).await?;
                Ok(self.fleet.pause(request, length).await?)
            }
            Command::Resume(Part { common, partition, key }) => {
                let request = self.agree(&common, partition, key.bytes(), "resume".into()).await?;
                Ok(self.fleet.resume(request).await?)
            }
            Command::Limit { common, limits: Limits { concurrency, throttle } } => {
                let limits = NewLimits { concurrency, throttle };
                let request = self.request(&common, None, None, limits.text()?).await?.for_whole_route();
                self.confirm(&common, &request, None)?;
                Ok(self.fleet.limit(request, limits).await?)
            }
            Command::Retry { place, waiting } => self.order(place, Action::Retry { waiting }).await,
            Command::Skip(OneMessage { place, offset }) => self.order(place, Action::Skip { offset }).await,
            Command::DeadLetter(OneMessage { place, offset }) => self.order(place, Action::DeadLetter { offset }).await,
            Command::Seek { place: Place { common, partition }, target } => {
                let request = self.request(&common, Some(partition), None, seek_text(target.get())).await?;
                if !common.consent.yes {
                    let plan = self.fleet.plan_seek(&request, target.get()).await?;
                    self.confirm(&common, &request, Some(&plan.effect))?;
                }
                Ok(self.fleet.seek(request, target.get(), None).await?)
            }
        }
    }
}

pub(super) async fn run(command: Command, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    session.require_fleet()?;
    let outcome = Operator { fleet: session.console(), console }.execute(command).await?;
    console.say(format_args!("{}: {}.", if outcome.changed { "Done" } else { "Nothing to do" }, outcome.detail));
    let mut report = json!(outcome);
    report["applied"] = json!(true);
    console.json(report);
    let lines = outcome.unconfirmed.iter().map(|process| format!("warning: {process} has not confirmed it"));
    if lines.len() == 0 { Ok(()) } else { Err(CliError::of_lines(Exit::Incomplete, lines)) }
}
