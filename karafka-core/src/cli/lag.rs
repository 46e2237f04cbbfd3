//! `lag`: how far each route's group is behind, as the brokers see it and as its fleet reports.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;
use serde_json::json;

use super::console::{Console, or_dash};
use super::error::{CliError, Exit};
use super::loaded_app::LoadedApp;
use super::selection::{Selection, by_subscription_group, topics_of};
use super::status::show_routes;
use crate::admin::{AdminError, PartitionLag};
use crate::console::view::View;
use crate::fleet::values::RouteId;
use crate::replay::Observer;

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
    let is_chosen =
        |id: &RouteId| routes.iter().any(|(group, route)| *id == RouteId::new(&route.topic, group.consumer_group()));
    let view = if session.require_fleet().is_ok() { Some(session.console().view().await) } else { None };
    view.iter().flat_map(|view| &view.problems).for_each(|problem| console.warn(problem.clone()));
    let view = view.filter(|view| view.is_complete);
    view.iter().for_each(|view| take_owners_word(&mut rows, view));
    let reported = Vec::from_iter(view.iter().flat_map(|view| &view.routes).filter(|route| is_chosen(&route.id)));

    let total = |figure: fn(&PartitionLag) -> Option<u64>| {
        rows.iter().filter_map(|row| figure(&row.lag)).fold(0, u64::saturating_add)
    };
    let (total_lag, total_remaining) = (total(|it| it.lag), total(|it| it.remaining));
    show(&rows, total_lag, total_remaining, console);
    if let Some(view) = &view {
        console.say("");
        show_routes(reported.iter().copied(), view.time, console);
    }
    console.json(json!({
        "total_lag": total_lag,
        "total_remaining": total_remaining,
        "partitions": rows,
        "routes": reported,
        "missing_topics": missing_topics,
    }));
    let errors = missing_topics.into_iter().map(|topic| format!("error: {}", AdminError::UnknownTopic(topic)));
    if errors.len() == 0 { Ok(()) } else { Err(CliError::of_lines(Exit::Incomplete, errors)) }
}

/// A commit's metadata may have no room for all that is done beyond it. The owner knows, as of its last report.
fn take_owners_word(rows: &mut [Row<'_>], view: &View) {
    let owned = view.partitions.iter().filter(|partition| partition.owners.len() == 1);
    let reports = HashMap::<_, _>::from_iter(
        owned.map(|it| ((&*it.route.consumer_group, &it.topic, it.report.partition), &it.report)),
    );
    for Row { consumer_group, lag } in rows {
        let report = reports.get(&(*consumer_group, lag.partition.topic(), lag.partition.partition()));
        let reported = report.and_then(|it| Some(it.remaining?.saturating_add(lag.end.since(it.end?))));
        lag.remaining = lag.remaining.map(|remaining| reported.map_or(remaining, |reported| reported.min(remaining)));
    }
}

fn show(rows: &[Row<'_>], total_lag: u64, total_remaining: u64, console: &mut Console<'_>) {
    let cells = |Row { consumer_group: group, lag: row }: &Row<'_>| {
        let (topic, partition) = (row.partition.topic().to_string(), row.partition.partition().to_string());
        let (start, end) = (row.start.to_string(), row.end.to_string());
        [
            (*group).to_owned(),
            topic,
            partition,
            start,
            or_dash(row.committed),
            end,
            or_dash(row.lag),
            or_dash(row.remaining),
        ]
    };
    console.table(
        &["GROUP", "TOPIC", "PARTITION", "START", "COMMITTED", "END", "LAG", "REMAINING"],
        rows.iter().map(cells),
    );
    console.say("");
    let uncommitted = rows.iter().filter(|row| row.lag.committed.is_none());
    match uncommitted.map(|row| row.lag.end.since(row.lag.start)).fold(0, u64::saturating_add) {
        0 => console.say(format_args!("Total lag: {total_lag}")),
        more => console.say(format_args!("Total lag: {total_lag}, and {more} in partitions with no commit")),
    }
    if total_remaining < total_lag {
        console.say(format_args!(
            "Remaining: {total_remaining}. The rest is done, and the commits have not passed it yet."
        ));
    }
}
