//! `info`: what the app is made of, without connecting.

use std::collections::BTreeMap;

use serde_json::json;

use super::console::{Console, or_dash};
use super::loaded_app::LoadedApp;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) fn run(session: &LoadedApp, console: &mut Console<'_>) {
    let (declared_topics, settings) = (session.app.declared_topics(), session.builder.describe());
    let (mut rows, mut routes) = (Vec::new(), Vec::new());
    for (group, route) in session.app.routes() {
        let (topic, queue) = (&route.topic, route.give_up().and_then(|rule| rule.topic.as_ref()));
        let name = match (route.kind.pattern(), route.kind.fixed()) {
            (Some(pattern), _) => format!("{topic} (matching {pattern})"),
            (_, Some(partitions)) => format!("{topic} (assigned {partitions})"),
            _ => topic.to_string(),
        };
        rows.push([name, group.consumer_group().into(), group.name().into(), or_dash(queue)]);
        routes.push(json!({
            "topic": topic,
            "consumer_group": group.consumer_group(),
            "subscription_group": group.name(),
            "dead_letter_queue": queue,
            "matching": route.kind.pattern().map(ToString::to_string),
            "assigned_partitions": route.kind.fixed().map(ToString::to_string),
        }));
    }

    console.say(format_args!("karafka {VERSION}"));
    console.say("");
    console.table(&["ROUTE", "CONSUMER GROUP", "SUBSCRIPTION GROUP", "DEAD LETTERS"], rows);
    if !declared_topics.is_empty() {
        console.say("");
        let rows = declared_topics.iter().map(|spec| [spec.name().to_string(), spec.summary()]);
        console.table(&["DECLARED TOPIC", "WITH"], rows);
    }
    console.say("");
    console.table(&["SETTING", "VALUE"], settings.iter().cloned().map(<[String; 2]>::from));
    console.json(json!({
        "karafka_version": VERSION,
        "routes": routes,
        "declared_topics": declared_topics,
        "settings": BTreeMap::from_iter(settings),
    }));
}
