//! `dlq replay`: the plan, the consent, and the report.

use std::time::Duration;

use clap::Args;
use serde_json::json;
use tokio::task::JoinSet;

use super::criteria::Criteria;
use crate::app::Signals;
use crate::cli::arguments::Confirmation;
use crate::cli::console::Console;
use crate::cli::error::{CliError, Exit};
use crate::cli::loaded_app::LoadedApp;
use crate::kafka::reader::{GroupClient, Reader};
use crate::replay::{self, Counts, DlqRoute, Options, Plan, Progress, Request, Stop, letters};

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    /// Replay at most this many dead letters
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Start over: forget that the chosen dead letters were replayed before
    #[arg(long)]
    again: bool,
    /// Put a dead letter that fails again at the end of its topic, and go on
    #[arg(long)]
    requeue_failed: bool,
    /// Also replay the dead letters of topics, partitions and keys that the fleet has paused
    #[arg(long)]
    despite_pauses: bool,
    /// Call the handler at most this many times a second
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rate: Option<u32>,
    #[command(flatten)]
    consent: Confirmation,
    #[command(flatten)]
    criteria: Criteria,
}

pub(super) async fn run(arguments: Arguments, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let mut routes = Vec::new();
    // A new group takes seconds to form, so every route begins to join before any waits for its lock.
    for route in arguments.criteria.routes(session)? {
        let subscription = arguments.consent.yes.then(|| route.queue.clone());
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
    let (mut limit, filter) = (arguments.limit.unwrap_or(u64::MAX), arguments.criteria.filter());
    let fleet = session.console();
    let stored = fleet.pauses_for_replay(arguments.despite_pauses).await?;
    let pauses = &|route: &_, message: &_| stored.of(route, message);
    for (client, route) in routes {
        if arguments.consent.yes {
            Progress::lock(&client, &route, &reader).await?;
        }
        let filter = &|message: &_, letter: &_| filter.matches(message, Some(letter));
        let request = Request { filter, pauses: &stored.snapshot(), again: arguments.again, limit };
        let plan = Plan::make(client, route, request, &mut reader, console).await?;
        limit -= plan.counts.to_replay;
        plans.push(plan);
    }
    Plan::check_pauses(&plans)?;
    let header = ["TOPIC", "GROUP", "DEAD LETTERS", "TO REPLAY", "LEFT OUT", "OF OTHER ROUTES", "UNREADABLE"];
    console.table(&header, plans.iter().map(row));

    let pace = arguments.rate.map(|rate| Duration::from_secs(1) / rate);
    let options = Options { pauses, requeue: arguments.requeue_failed, pace };
    let outcome = match arguments.consent.require() {
        Ok(()) => apply(&mut plans, options, session, &mut reader, console).await,
        Err(unconfirmed) if plans.iter().any(|plan| plan.counts.to_replay > 0) => Err(unconfirmed),
        Err(_) => {
            console.say("There is nothing to replay.");
            Ok(())
        }
    };
    let reports = plans.iter().map(|Plan { route, counts, .. }| {
        let mut report = json!(counts);
        report["topic"] = json!(route.spec.topic);
        report["consumer_group"] = json!(route.group.consumer_group());
        report["dead_letter_queue"] = json!(route.queue);
        report["progress_group"] = json!(route.progress_group());
        report
    });
    console.json(json!({ "applied": arguments.consent.yes, "routes": Vec::from_iter(reports) }));
    outcome
}

fn row(Plan { route, counts, .. }: &Plan) -> Vec<String> {
    let names = [&route.spec.topic, route.group.consumer_group(), &route.queue].map(str::to_owned);
    let counts = [counts.to_replay, counts.left_out, counts.of_other_routes, counts.unreadable];
    names.into_iter().chain(counts.map(|count| count.to_string())).collect()
}

async fn apply(
    plans: &mut [Plan],
    options: Options<'_>,
    session: &LoadedApp,
    reader: &mut Reader,
    console: &mut Console<'_>,
) -> Result<(), CliError> {
    let (stop, mut listener) = (Stop::new(session.app.shutdown_timeout()), JoinSet::new());
    let on_signal = stop.clone();
    listener.spawn(Signals::listen(false)?.forward(move || on_signal.request(), || {}));
    let errors = replay::run(&session.app, plans, options, &stop, reader, console).await;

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
