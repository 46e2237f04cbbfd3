//! `status`: the fleet, as its processes report it.

use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::console::{Console, or_dash};
use super::error::{CliError, Exit};
use super::loaded_app::LoadedApp;
use crate::console::partitions::{PartitionView, Trouble};
use crate::console::view::{CommandView, PauseView, ProcessView, RouteView, View};
use crate::fleet::report::Presence;
use crate::fleet::values::{Time, shortened};

const WIDEST_CELL: usize = 100;
const MOST_TROUBLED: usize = 20;
const MOST_COMMANDS: usize = 5;

#[derive(Args)]
pub(super) struct Arguments {
    /// List every partition, and not only those in trouble
    #[arg(long)]
    partitions: bool,
}

fn ago(time: Time, now: Time) -> String {
    humantime::format_duration(Duration::from_secs(now.since(time).as_secs())).to_string()
}

fn process_row(view: &ProcessView, now: Time) -> [String; 7] {
    let process = &view.process;
    let health = match view.presence {
        Presence::Silent => format!("silent for {}", ago(process.reported, now)),
        Presence::Stopped => "-".into(),
        Presence::Reporting if !process.live => "not live".into(),
        Presence::Reporting => if process.ready { "ready" } else { "not ready" }.into(),
    };
    let version = process.version.iter().map(|own| format!("{own} on ")).collect::<String>()
        + "karafka "
        + &process.karafka_version;
    let (partitions, problem) = match view.presence {
        Presence::Stopped => ("-".into(), None),
        _ => (if view.consumes { view.partitions.to_string() } else { "console".into() }, process.problems.first()),
    };
    let problem = or_dash(problem.map(|problem| shortened(problem, WIDEST_CELL)));
    [process.id.to_string(), version, process.phase.clone(), health, partitions, format!("{:.1}", view.rate), problem]
}

pub(super) fn show_routes<'a>(routes: impl Iterator<Item = &'a RouteView>, now: Time, console: &mut Console<'_>) {
    let row = |route: &RouteView| {
        let outage = route
            .outage
            .as_ref()
            .map(|it| format!("for {}: {}", ago(it.since, now), shortened(&it.error, WIDEST_CELL)));
        let limits = route.limits.as_ref().map(|limits| {
            let parts = [
                limits.concurrency.map(|it| format!("concurrency {it}")),
                limits.throttle.map(|it| format!("throttle {it}")),
            ];
            Vec::from_iter(parts.into_iter().flatten()).join(", ")
        });
        let names = [route.id.consumer_group.clone(), route.id.route.to_string(), format!("{:.1}", route.rate)];
        let figures = [route.remaining, route.waiting, route.deferred].map(|figure| figure.to_string());
        [&names[..], &figures, &[route.catch_up.to_string(), or_dash(limits), or_dash(outage)]].concat()
    };
    let header = ["GROUP", "ROUTE", "RATE/S", "REMAINING", "WAITING", "DEFERRED", "CATCH-UP", "LIMITS", "OUTAGE"];
    console.table(&header, routes.map(row));
}

fn partition_row(view: &PartitionView, now: Time) -> [String; 6] {
    let owners = Vec::from_iter(view.owners.iter().map(ToString::to_string)).join(", ");
    let owners =
        Some(owners).filter(|it| !it.is_empty()).or(view.last_owner.as_ref().map(|last| format!("was {last}")));
    let at = view.report.blocker.as_ref().map(|it| format!("offset {} for {}: ", it.offset, ago(it.since, now)));
    let note = view.error().map(|error| at.unwrap_or_default() + &shortened(error, WIDEST_CELL));
    let (group, state) = (view.route.consumer_group.clone(), view.report.state.replace('_', " "));
    [group, view.name(), state, or_dash(owners), or_dash(view.report.remaining), or_dash(note)]
}

fn pause_row(PauseView { pause, .. }: &PauseView) -> [String; 5] {
    let (group, until) =
        (pause.target.consumer_group.clone(), pause.until.map_or("resumed".into(), |until| until.to_string()));
    [group, pause.target.to_string(), until, pause.origin.by.clone(), or_dash(pause.origin.reason.as_ref())]
}

fn command_row(CommandView { command, answer, .. }: &CommandView) -> [String; 5] {
    let answer = answer.as_ref().map_or("no answer".into(), |answer| shortened(&answer.text, WIDEST_CELL));
    [
        command.origin.time.to_string(),
        command.origin.by.clone(),
        command.text.clone(),
        command.target.to_string(),
        answer,
    ]
}

fn section<R: AsRef<[String]>>(console: &mut Console<'_>, header: &[&str], rows: impl ExactSizeIterator<Item = R>) {
    if rows.len() > 0 {
        console.say("");
        console.table(header, rows);
    }
}

pub(super) async fn run(arguments: Arguments, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    session.require_fleet()?;
    let view = session.console().view().await;
    let View { time: now, processes, routes, pauses, commands, problems, .. } = &view;
    if !view.is_complete {
        return Err(CliError::of_lines(Exit::Failed, problems.iter().map(|problem| format!("error: {problem}"))));
    }
    let mut listed =
        Vec::from_iter(view.partitions.iter().filter(|it| arguments.partitions || it.trouble < Trouble::Paused));
    listed.sort_by_key(|partition| partition.urgency());
    let more = if arguments.partitions { 0 } else { listed.drain(MOST_TROUBLED.min(listed.len())..).count() };

    if processes.is_empty() {
        console.say("No process has reported.");
    } else {
        let header = ["PROCESS", "VERSION", "PHASE", "HEALTH", "PARTITIONS", "RATE/S", "PROBLEM"];
        console.table(&header, processes.iter().map(|process| process_row(process, *now)));
    }
    console.say("");
    show_routes(routes.iter(), *now, console);
    let header = ["GROUP", "PARTITION", "STATE", "OWNER", "REMAINING", "HELD UP BY"];
    section(console, &header, listed.iter().map(|partition| partition_row(partition, *now)));
    if more > 0 {
        console.say(format_args!("{more} more are in trouble. --partitions lists them."));
    }
    section(console, &["GROUP", "PAUSED", "UNTIL", "BY", "REASON"], pauses.iter().map(pause_row));
    section(console, &["TIME", "BY", "COMMAND", "FOR", "ANSWER"], commands.iter().take(MOST_COMMANDS).map(command_row));

    let mut report = json!(view);
    (report["partitions"], report["history"]) = (json!(view.partitions), json!(view.history(|_| true)));
    console.json(report);
    let held_up = view.partitions.iter().filter(|partition| partition.trouble == Trouble::Bad).count();
    let held_up = (held_up > 0).then(|| format!("{held_up} of the partitions won't go on by themselves"));
    let lines = Vec::from_iter(problems.iter().cloned().chain(held_up).map(|problem| format!("warning: {problem}")));
    if lines.is_empty() { Ok(()) } else { Err(CliError::of_lines(Exit::Incomplete, lines)) }
}
