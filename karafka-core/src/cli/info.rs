//! `info`: what the app is made of, without connecting.

use std::collections::BTreeMap;

use serde::Serialize;

use super::console::{Console, or_dash};
use super::loaded_app::LoadedApp;
use crate::admin::TopicSpec;
use crate::model::message::Topic;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize)]
struct Info<'a> {
    karafka_version: &'a str,
    routes: &'a [RouteInfo<'a>],
    declared_topics: &'a [TopicSpec],
    settings: BTreeMap<&'a str, &'a str>,
}

#[derive(Serialize)]
struct RouteInfo<'a> {
    topic: &'a Topic,
    consumer_group: &'a str,
    subscription_group: &'a str,
    dead_letter_queue: Option<&'a Topic>,
    matching: Option<String>,
    assigned_partitions: Option<String>,
}

pub(super) fn run(session: &LoadedApp, console: &mut Console<'_>) {
    let routes = session.app.routes().map(|(group, route)| RouteInfo {
        topic: &route.topic,
        consumer_group: group.consumer_group(),
        subscription_group: group.name(),
        dead_letter_queue: route.give_up().and_then(|rule| rule.topic.as_ref()),
        matching: route.kind.pattern().map(ToString::to_string),
        assigned_partitions: route.kind.fixed().map(ToString::to_string),
    });
    let (routes, declared_topics) = (&routes.collect::<Vec<_>>(), session.app.declared_topics());
    let settings = session.builder.describe();

    console.say(format_args!("karafka {VERSION}"));
    console.say("");
    let row = |route: &RouteInfo<'_>| {
        let RouteInfo { topic, consumer_group, subscription_group, dead_letter_queue, .. } = *route;
        let name = match (&route.matching, &route.assigned_partitions) {
            (Some(pattern), _) => format!("{topic} (matching {pattern})"),
            (_, Some(partitions)) => format!("{topic} (assigned {partitions})"),
            _ => topic.to_string(),
        };
        [name, consumer_group.into(), subscription_group.into(), or_dash(dead_letter_queue)]
    };
    console.table(["ROUTE", "CONSUMER GROUP", "SUBSCRIPTION GROUP", "DEAD LETTERS"], routes.iter().map(row));
    if !declared_topics.is_empty() {
        console.say("");
        let rows = declared_topics.iter().map(|spec| [spec.name().to_string(), spec.summary()]);
        console.table(["DECLARED TOPIC", "WITH"], rows);
    }
    console.say("");
    console.table(["SETTING", "VALUE"], settings.iter().cloned().map(<[String; 2]>::from));

    let settings = settings.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
    console.json(&Info { karafka_version: VERSION, routes, declared_topics, settings });
}
