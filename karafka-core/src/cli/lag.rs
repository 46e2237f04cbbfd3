//! `lag`: how far each route's group is behind, as the brokers see it.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::json;

use super::console::{Console, or_dash};
use super::error::{CliError, Exit};
use super::loaded_app::LoadedApp;
use super::selection::{Selection, by_subscription_group, topics_of};
use crate::admin::{AdminError, PartitionLag};

#[derive(Serialize)]
struct Row<'a> {
    consumer_group: &'a str,
    #[serde(flatten)]
    lag: PartitionLag,
}

pub(super) async fn run(routes: Selection, session: &LoadedApp, console: &mut Console<'_>) -> Result<(), CliError> {
    let (routes, mut rows, mut missing_topics) = (routes.pick(&session.app)?, Vec::new(), BTreeSet::new());
    for (subscription_group, routes) in by_subscription_group(&routes) {
        let (admin, group) = (session.admin_of(subscription_group), subscription_group.consumer_group());
        let mut topics: Vec<_> = topics_of(routes, &admin).await?.into_iter().map(|(_, topic)| topic).collect();
        let lags = loop {
            match admin.lag(group, topics.clone()).await {
                // One topic that is missing must not hide the lag of the rest.
                Err(AdminError::UnknownTopic(missing)) => {
                    topics.retain(|topic| *topic != missing);
                    missing_topics.insert(missing);
                }
                other => break other?,
            }
        };
        let consumed = lags.into_iter().filter(|lag| subscription_group.route_of(&lag.partition).is_some());
        rows.extend(consumed.map(|lag| Row { consumer_group: group, lag }));
    }
    let total_lag = rows.iter().filter_map(|row| row.lag.lag).fold(0, u64::saturating_add);
    show(&rows, total_lag, console);
    console.json(json!({ "total_lag": total_lag, "partitions": rows, "missing_topics": missing_topics }));
    let errors = missing_topics.into_iter().map(|topic| format!("error: {}", AdminError::UnknownTopic(topic)));
    if errors.len() == 0 { Ok(()) } else { Err(CliError::of_lines(Exit::Incomplete, errors)) }
}

fn show(rows: &[Row<'_>], total_lag: u64, console: &mut Console<'_>) {
    let cells = |Row { consumer_group: group, lag: row }: &Row<'_>| {
        let (topic, partition) = (row.partition.topic().to_string(), row.partition.partition().to_string());
        let (start, end) = (row.start.to_string(), row.end.to_string());
        [(*group).to_owned(), topic, partition, start, or_dash(row.committed), end, or_dash(row.lag)]
    };
    console.table(&["GROUP", "TOPIC", "PARTITION", "START", "COMMITTED", "END", "LAG"], rows.iter().map(cells));
    console.say("");
    let uncommitted = rows.iter().filter(|row| row.lag.committed.is_none());
    match uncommitted.map(|row| row.lag.end.since(row.lag.start)).fold(0, u64::saturating_add) {
        0 => console.say(format_args!("Total lag: {total_lag}")),
        more => console.say(format_args!("Total lag: {total_lag}, and {more} in partitions with no commit")),
    }
}
