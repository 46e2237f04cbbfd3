//! `offsets reset`.

use std::time::SystemTime;

use clap::{Args, Subcommand, value_parser};
use serde_json::json;

use super::arguments::Confirmation;
use super::console::{Console, or_dash};
use super::error::CliError;
use super::loaded_app::LoadedApp;
use super::selection::{Selection, by_subscription_group, topics_of};
use crate::admin::{Admin, AdminError, OffsetMove, OffsetReset, ResetPlan};
use crate::console::input;
use crate::model::message::{SeekTarget, Topic};
use crate::replay::Observer;
use crate::routing::RouteSpec;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Set where a group goes on reading; it must have no members
    Reset(Reset),
}

#[derive(Args)]
pub(super) struct Reset {
    /// The routes' topics, separated by commas; the name of a route with a pattern means all its topics
    #[arg(long, required = true, value_name = "NAME", value_delimiter = ',')]
    topic: Vec<String>,
    /// Only these partitions, separated by commas [default: all, or those that a route is assigned]
    #[arg(long, value_name = "NUMBER", value_delimiter = ',', value_parser = value_parser!(i32).range(0..))]
    partition: Vec<i32>,
    /// The group to move, if several read the topics
    #[arg(long, value_name = "NAME")]
    consumer_group: Option<String>,
    #[command(flatten)]
    consent: Confirmation,
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
#[command(next_help_heading = "Where to (give one)")]
struct Target {
    /// The oldest message that the broker still has
    #[arg(long)]
    to_start: bool,
    /// The next message to be written
    #[arg(long)]
    to_end: bool,
    /// This offset, which must be in the log of each partition
    #[arg(long, value_name = "OFFSET", value_parser = value_parser!(i64).range(0..))]
    to_offset: Option<i64>,
    /// The first message at or after a time, such as 2025-03-01T14:30:00Z or '90m ago'
    #[arg(long, value_name = "TIME", value_parser = input::moment)]
    to_time: Option<SystemTime>,
    /// This many offsets forward from the commit, or back if negative, as far as the log goes
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    shift: Option<i64>,
}

impl Reset {
    fn includes(&self, topic: &Topic) -> bool {
        self.topic.iter().any(|name| *topic == name.trim())
    }

    fn for_topic(&self, route: &RouteSpec, topic: &Topic) -> OffsetReset {
        let reset = match self.target {
            Target { shift: Some(by), .. } => OffsetReset::shift(topic, by),
            Target { to_offset: Some(offset), .. } => OffsetReset::to(topic, offset),
            Target { to_time: Some(time), .. } => OffsetReset::to(topic, time),
            Target { to_start: true, .. } => OffsetReset::to(topic, SeekTarget::Start),
            _ => OffsetReset::to(topic, SeekTarget::End),
        };
        match route.kind.fixed().and_then(|fixed| fixed.0.as_ref()) {
            _ if !self.partition.is_empty() => reset.partitions(self.partition.iter().copied()),
            Some(assigned) => reset.partitions(assigned.iter().copied()),
            None => reset,
        }
    }
}

pub(super) async fn run(reset: Reset, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let (group, routes) = Selection::in_one_group(&session.app, &reset.topic, reset.consumer_group.as_deref())?;
    let (mut plans, mut found) = (Vec::new(), Vec::new());
    for (subscription_group, routes) in by_subscription_group(&routes) {
        let admin = session.admin_of(subscription_group);
        let mut topics = topics_of(routes, &admin).await?;
        topics.retain(|(route, topic)| reset.includes(&route.topic) || reset.includes(topic));
        found.extend(topics.iter().flat_map(|(route, topic)| [route.topic.clone(), topic.clone()]));
        let resets: Vec<_> = topics.iter().map(|(route, topic)| reset.for_topic(route, topic)).collect();
        if resets.is_empty() {
            continue;
        }
        let plan = admin.plan_reset(group, &resets).await?;
        plans.push((admin, plan));
    }
    if let Some(name) = reset.topic.iter().find(|name| !found.iter().any(|topic| *topic == name.trim())) {
        return Err(CliError::failed(format_args!("the cluster has no topic for {name:?}")));
    }
    let moves: Vec<_> = plans.iter().flat_map(|(_, plan)| plan.moves()).collect();
    if moves.is_empty() {
        return Err(CliError::failed(format_args!("group {group:?} has no commit to shift in those partitions")));
    }

    let header = ["GROUP", "TOPIC", "PARTITION", "FROM", "TO", "EFFECT", "NEW LAG"];
    console.table(&header, moves.iter().map(|step| row(group, step)));
    for (_, route) in routes.iter().filter(|(_, route)| route.start_from.is_some()) {
        console.warn(format!("route {} has start_from(), whose offset wins over a commit", route.topic));
    }
    let applied = apply(&plans, &reset.consent, console).await;
    console.json(json!({ "applied": applied.is_ok(), "consumer_group": group, "moves": moves }));
    applied?;
    console.say("");
    console.say("The offsets were moved.");
    Ok(())
}

async fn apply(
    plans: &[(Admin, ResetPlan)],
    consent: &Confirmation,
    console: &mut Console<'_>,
) -> Result<(), CliError> {
    if let (Err(unconfirmed), Some((admin, plan))) = (consent.require(), plans.first()) {
        // The warning is best effort, so a failure to describe the group is ignored.
        if admin.members(plan.group()).await.is_ok_and(|members| !members.is_empty()) {
            console.warn(AdminError::GroupInUse(plan.group().into()).to_string());
        }
        return Err(unconfirmed);
    }
    for (admin, plan) in plans {
        admin.apply_reset(plan).await?;
    }
    Ok(())
}

fn row(group: &str, step: &OffsetMove) -> [String; 7] {
    let effect = match step.from {
        None => "first commit".into(),
        Some(from) if from < step.to => format!("skips {}", step.to.since(from)),
        Some(from) if from > step.to => format!("repeats {}", from.since(step.to)),
        Some(_) => "stays".into(),
    };
    let (topic, partition) = (step.partition.topic().to_string(), step.partition.partition().to_string());
    [group.into(), topic, partition, or_dash(step.from), step.to.to_string(), effect, step.lag.to_string()]
}
