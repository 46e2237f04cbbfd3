//! `dlq replay`: the plan, the consent, and the report.

use std::io;

use clap::Args;
use serde::Serialize;
use tokio::task::JoinSet;

use super::Printer;
use super::criteria::Criteria;
use crate::cli::arguments::Confirmation;
use crate::cli::console::Console;
use crate::cli::error::{CliError, Exit};
use crate::cli::loaded_app::LoadedApp;
use crate::kafka::reader::{GroupClient, Reader};
use crate::model::message::Topic;
use crate::replay::{self, Counts, DlqRoute, Plan, Progress, Request, Stop, letters};

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    /// Replay at most this many letters
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Start over: forget that the chosen letters were replayed before
    #[arg(long)]
    again: bool,
    /// Put a letter that fails again at the end of its topic, and go on
    #[arg(long)]
    requeue_failed: bool,
    #[command(flatten)]
    consent: Confirmation,
    #[command(flatten)]
    criteria: Criteria,
}

#[derive(Serialize)]
struct Report<'a> {
    applied: bool,
    routes: Vec<RouteReport<'a>>,
}

#[derive(Serialize)]
struct RouteReport<'a> {
    topic: &'a Topic,
    consumer_group: &'a str,
    dead_letter_queue: &'a Topic,
    progress_group: String,
    #[serde(flatten)]
    counts: &'a Counts,
}

pub(super) async fn run(arguments: Arguments, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let mut routes = Vec::new();
    // A new group takes seconds to form, so every route begins to join before any waits for its lock.
    for route in arguments.criteria.routes(session)? {
        let subscription = arguments.consent.is_given().then(|| route.queue.clone());
        routes.push((super::reader(session).for_group(route.progress_group(), subscription)?, route));
    }
    let departures = Vec::from_iter(routes.iter().map(|(client, _)| client.departure()));
    let outcome = plan_and_replay(routes, &arguments, session, console).await;
    // Leave the groups before the process ends, or the next replay would wait for the session timeout.
    for departure in departures {
        departure.await;
    }
    outcome
}

async fn plan_and_replay(
    routes: Vec<(GroupClient, DlqRoute)>,
    arguments: &Arguments,
    session: &LoadedApp,
    console: &mut Console<'_>,
) -> Result<(), CliError> {
    let (mut reader, mut plans) = (super::reader(session).build()?, Vec::new());
    let mut limit = arguments.limit.unwrap_or(u64::MAX);
    for (client, route) in routes {
        if arguments.consent.is_given() {
            Progress::lock(&client, &route, &reader).await?;
        }
        let request = Request {
            filter: &|message, letter| arguments.criteria.matches(message, Some(letter)),
            again: arguments.again,
            limit,
        };
        let plan = Plan::make(client, route, request, &mut reader, &mut Printer::new(console)).await?;
        limit -= plan.counts.to_replay;
        plans.push(plan);
    }
    let header = ["TOPIC", "GROUP", "DEAD LETTERS", "TO REPLAY", "LEFT OUT", "OF OTHER ROUTES", "UNREADABLE"];
    console.table(header, plans.iter().map(row));

    let outcome = match arguments.consent.require() {
        Ok(()) => apply(&mut plans, arguments.requeue_failed, session, &mut reader, console).await,
        Err(unconfirmed) if plans.iter().any(|plan| plan.counts.to_replay > 0) => Err(unconfirmed),
        Err(_) => {
            console.say("There is nothing to replay.");
            Ok(())
        }
    };
    let reports = plans.iter().map(|Plan { route, counts, .. }| RouteReport {
        topic: &route.spec.topic,
        consumer_group: route.group.consumer_group(),
        dead_letter_queue: &route.queue,
        progress_group: route.progress_group(),
        counts,
    });
    console.json(&Report { applied: arguments.consent.is_given(), routes: reports.collect() });
    outcome
}

fn row(Plan { route, counts, .. }: &Plan) -> [String; 7] {
    let [a, b, c] = [&route.spec.topic, route.group.consumer_group(), &route.queue].map(str::to_owned);
    let [d, e, f, g] =
        [counts.to_replay, counts.left_out, counts.of_other_routes, counts.unreadable].map(|n| n.to_string());
    [a, b, c, d, e, f, g]
}

async fn apply(
    plans: &mut [Plan],
    requeue: bool,
    session: &LoadedApp,
    reader: &mut Reader,
    console: &mut Console<'_>,
) -> Result<(), CliError> {
    let signal = signal().map_err(|error| CliError::failed(format_args!("cannot listen for signals: {error}")))?;
    let (stop, mut listener) = (Stop::new(session.app.shutdown_timeout()), JoinSet::new());
    let on_signal = stop.clone();
    listener.spawn(async move {
        signal.await;
        on_signal.request();
    });
    let errors = replay::run(&session.app, plans, requeue, &stop, reader, &mut Printer::new(console)).await;

    let sum = |of: fn(&Counts) -> u64| plans.iter().map(|plan| of(&plan.counts)).sum::<u64>();
    let (planned, replayed, requeued) = (sum(|it| it.to_replay), sum(|it| it.replayed), sum(|it| it.requeued));
    console.say(format_args!("Replayed {replayed} of {}.", letters(planned)));
    if !errors.is_empty() {
        let mut lines = Vec::from_iter(errors.into_iter().flat_map(|error| CliError::from(error).lines));
        lines.dedup();
        return Err(CliError::of_lines(Exit::Failed, lines));
    }
    let (missed, stopped) = (planned.saturating_sub(replayed + requeued), stop.is_requested());
    let lines = [
        (missed > 0 && stopped).then(|| "A signal stopped the replay. The next one goes on from here.".into()),
        (missed > 0 && !stopped).then(|| format!("Retention or compaction removed {} first.", letters(missed))),
        (requeued > 0).then(|| format!("Requeued {} that failed again.", letters(requeued))),
        (sum(|it| it.unreadable) > 0).then(|| "Unreadable messages were passed over; `dlq list` shows them.".into()),
    ];
    let lines = Vec::from_iter(lines.into_iter().flatten());
    if lines.is_empty() { Ok(()) } else { Err(CliError::of_lines(Exit::Incomplete, lines)) }
}

#[cfg(unix)]
fn signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async {
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    })
}
