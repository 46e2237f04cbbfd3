//! `lag`: how far each route's group is behind, as the brokers see it.

use clap::Args;
use serde::Serialize;

use super::console::{Console, or_dash};
use super::error::{CliError, Exit};
use super::loaded_app::LoadedApp;
use super::selection::{Selection, by_subscription_group, topics_of};
use crate::admin::{AdminError, PartitionLag};
use crate::model::message::Topic;

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    routes: Selection,
}

#[derive(Default, Serialize)]
struct Report<'a> {
    total_lag: u64,
    partitions: Vec<Row<'a>>,
    missing_topics: Vec<Topic>,
}

#[derive(Serialize)]
struct Row<'a> {
    consumer_group: &'a str,
    #[serde(flatten)]
    lag: PartitionLag,
}

pub(super) async fn run(arguments: Arguments, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let (routes, mut report) = (arguments.routes.pick(&session.app)?, Report::default());
    for (subscription_group, routes) in by_subscription_group(&routes) {
        let (admin, group) = (session.admin_of(subscription_group), subscription_group.consumer_group());
        let mut topics: Vec<_> = topics_of(routes, &admin).await?.into_iter().map(|(_, topic)| topic).collect();
        let rows = loop {
            match admin.lag(group, topics.clone()).await {
                // One topic that is missing must not hide the lag of the rest.
                Err(AdminError::UnknownTopic(missing)) => {
                    topics.retain(|topic| *topic != missing);
                    report.missing_topics.push(missing);
                }
                other => break other?,
            }
        };
        let consumed = rows.into_iter().filter(|lag| subscription_group.route_of(&lag.partition).is_some());
        report.partitions.extend(consumed.map(|lag| Row { consumer_group: group, lag }));
    }
    report.total_lag = report.partitions.iter().filter_map(|row| row.lag.lag).fold(0, u64::saturating_add);
    report.missing_topics.sort();
    report.missing_topics.dedup();

    show(&report, console);
    console.json(&report);
    let errors = report.missing_topics.into_iter().map(|topic| format!("error: {}", AdminError::UnknownTopic(topic)));
    if errors.len() == 0 { Ok(()) } else { Err(CliError::of_lines(Exit::Incomplete, errors)) }
}

fn show(report: &Report<'_>, console: &mut Console<'_>) {
    let cells = |Row { consumer_group: group, lag: row }: &Row<'_>| {
        let (topic, partition) = (row.partition.topic().to_string(), row.partition.partition().to_string());
        let (start, end) = (row.start.to_string(), row.end.to_string());
        [(*group).to_owned(), topic, partition, start, or_dash(row.committed), end, or_dash(row.lag)]
    };
    let header = ["GROUP", "TOPIC", "PARTITION", "START", "COMMITTED", "END", "LAG"];
    console.table(header, report.partitions.iter().map(cells));
    console.say("");
    let uncommitted = report.partitions.iter().filter(|row| row.lag.committed.is_none());
    match uncommitted.map(|row| row.lag.end.since(row.lag.start)).fold(0, u64::saturating_add) {
        0 => console.say(format_args!("Total lag: {}", report.total_lag)),
        more => console.say(format_args!("Total lag: {}, and {more} in partitions with no commit", report.total_lag)),
    }
}
