//! `dlq replay`: the plan, the consent, and the report.

use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;

use super::criteria::Criteria;
use super::plan::{Counts, Plan, Wish};
use super::run::{self, Means, Tally, count};
use super::stop::Stop;
use super::{Sender, lock};
use crate::cli::arguments::Consent;
use crate::cli::console::Console;
use crate::cli::fault::{Exit, Fault};
use crate::cli::session::Session;
use crate::message::Topic;
use crate::reader::{GroupClient, Reader};

/// How long the end waits for records that a handler sent and did not await.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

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
    consent: Consent,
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
    #[serde(flatten)]
    tally: &'a Tally,
}

pub(super) async fn run(arguments: Arguments, session: &Session, console: &mut Console<'_>) -> Result<(), Fault> {
    let mut routes = Vec::new();
    for sender in arguments.criteria.senders(session)? {
        let client = if arguments.consent.is_given() { lock::ask(session, &sender) } else { sender.onlooker(session) };
        routes.push((client?, sender));
    }
    let departures = Vec::from_iter(routes.iter().map(|(client, _)| client.departure()));
    let outcome = plan_and_replay(routes, &arguments, session, console).await;
    // If the process ended first, the next replay would have to wait out its session.
    for departure in departures {
        departure.await;
    }
    outcome
}

async fn plan_and_replay(
    routes: Vec<(GroupClient, Sender)>,
    arguments: &Arguments,
    session: &Session,
    console: &mut Console<'_>,
) -> Result<(), Fault> {
    let (mut reader, mut plans) = (super::reader(session).build()?, Vec::new());
    let mut limit = arguments.limit.unwrap_or(u64::MAX);
    for (client, sender) in routes {
        if arguments.consent.is_given() {
            lock::wait(&client, &sender, &reader.partitions(&sender.queue).await?).await?;
        }
        let wish = Wish { criteria: &arguments.criteria, again: arguments.again, limit };
        let plan = Plan::make(client, sender, wish, &mut reader, console).await?;
        limit -= plan.counts.to_replay;
        plans.push((plan, Tally::default()));
    }
    show(&plans, console);

    let outcome = match arguments.consent.require() {
        Ok(()) => carry_out(&mut plans, arguments.requeue_failed, session, &mut reader, console).await,
        Err(unconfirmed) if plans.iter().any(|(plan, _)| plan.counts.to_replay > 0) => Err(unconfirmed),
        Err(_) => {
            console.say("There is nothing to replay.");
            Ok(())
        }
    };
    let reports = plans.iter().map(|(Plan { sender, counts, .. }, tally)| RouteReport {
        topic: &sender.route.topic,
        consumer_group: sender.group.consumer_group(),
        dead_letter_queue: &sender.queue,
        progress_group: sender.progress_group(),
        counts,
        tally,
    });
    console.json(&Report { applied: arguments.consent.is_given(), routes: reports.collect() });
    outcome
}

fn show(plans: &[(Plan, Tally)], console: &mut Console<'_>) {
    let row = |(Plan { sender, counts, .. }, _): &(Plan, Tally)| {
        [
            sender.route.topic.to_string(),
            sender.group.consumer_group().to_owned(),
            sender.queue.to_string(),
            counts.to_replay.to_string(),
            counts.left_out.to_string(),
            counts.of_other_routes.to_string(),
            counts.unreadable.to_string(),
        ]
    };
    let header = ["TOPIC", "GROUP", "DEAD LETTERS", "TO REPLAY", "LEFT OUT", "OF OTHER ROUTES", "UNREADABLE"];
    console.table(header, plans.iter().map(row));
}

async fn carry_out(
    plans: &mut [(Plan, Tally)],
    requeue: bool,
    session: &Session,
    reader: &mut Reader,
    console: &mut Console<'_>,
) -> Result<(), Fault> {
    let (outlet, patience) = (session.app.outlet(), session.app.shutdown_timeout());
    let stop =
        Stop::listen(patience).map_err(|error| Fault::failed(format_args!("cannot listen for signals: {error}")))?;
    let means = Means { producer: outlet.producer(), stop, requeue, patience };
    let mut outcome = Ok(());
    for (plan, tally) in &mut *plans {
        if outcome.is_ok() && !means.stop.is_asked() {
            (*tally, outcome) = run::replay(plan, &means, reader, console).await;
        }
    }
    // It fails only if the runtime is shutting down.
    let flushed = tokio::task::spawn_blocking(move || outlet.close(Instant::now() + FLUSH_TIMEOUT)).await;
    let outcome = outcome.and(flushed.unwrap_or(Ok(())).map_err(Fault::from));

    let sum = |of: fn(&(Plan, Tally)) -> u64| plans.iter().map(of).sum::<u64>();
    let (planned, unreadable) = (sum(|(plan, _)| plan.counts.to_replay), sum(|(plan, _)| plan.counts.unreadable));
    let (replayed, requeued) = (sum(|(_, tally)| tally.replayed), sum(|(_, tally)| tally.requeued));
    console.say(format_args!("Replayed {replayed} of {}.", count(planned)));
    outcome?;
    let left = [
        (means.stop.is_asked() && replayed + requeued < planned)
            .then(|| "A signal stopped the replay. The next one goes on from here.".to_owned()),
        (!means.stop.is_asked() && replayed + requeued < planned)
            .then(|| format!("Retention or compaction removed {} first.", count(planned - replayed - requeued))),
        (requeued > 0).then(|| format!("Requeued {} that failed again.", count(requeued))),
        (unreadable > 0).then(|| "Unreadable messages were passed over; `dlq list` shows them.".to_owned()),
    ];
    if left.iter().all(Option::is_none) {
        Ok(())
    } else {
        Err(Fault::of_lines(Exit::Incomplete, left.into_iter().flatten()))
    }
}
