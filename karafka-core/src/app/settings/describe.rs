//! Lists the settings that are in effect.

use super::keys::{INITIAL_OFFSETS, OUT_OF_RANGE};
use crate::app::AppBuilder;
use crate::kafka::properties::{Checker, Properties, is_secret, names_brokers, shown_name};
use crate::routing::RouteSpec;
use crate::settings::values::{show_duration as duration, show_size as size};
use crate::telemetry::events::text::printable;

const HIDDEN: &str = "[hidden]";

type Lines = Vec<(String, String)>;

impl AppBuilder {
    /// Each dotted key with its value, as `Settings::set` would take it. Secrets are hidden. librdkafka's properties
    /// appear only if they were set.
    pub(crate) fn describe(&self) -> Lines {
        let mut app = self.clone();
        app.apply_settings();
        let mut lines = owned([
            ("brokers", shown("bootstrap.servers", app.properties.brokers())),
            ("consumer_group", app.name.clone()),
            ("memory_budget", size(app.memory_budget)),
            ("concurrency", or_none(app.concurrency)),
            ("commit_interval", duration(app.commit_interval)),
            ("revoke_timeout", duration(app.revoke_timeout)),
            ("shutdown_timeout", duration(app.shutdown_timeout)),
            ("hung_after", duration(app.hung_after)),
            ("statistics_interval", duration(app.statistics_interval)),
        ]);
        lines.extend(app.settings.http_address().map(|address| ("http.address".into(), address.to_string())));
        lines.extend(app.settings.http_token().map(|_| ("http.token".into(), HIDDEN.into())));
        lines.extend(app.settings.http_read_token().map(|_| ("http.read_token".into(), HIDDEN.into())));
        if let Some(topic) = &app.fleet.topic {
            lines.extend(owned([
                ("fleet.topic", topic.to_string()),
                ("fleet.report_interval", duration(app.fleet.report_interval)),
                ("fleet.start_anyway_after", or_none(app.fleet.start_anyway_after.map(duration))),
            ]));
        }
        lines.extend(app.fleet.process_name.clone().map(|name| ("fleet.process_name".into(), name)));
        lines.extend(app.fleet.version.clone().map(|version| ("fleet.version".into(), version)));
        lines.extend(properties("kafka", &app.properties).filter(|(key, _)| !names_brokers(&key["kafka.".len()..])));
        lines.extend(properties("consumer_kafka", &app.consumer_properties));
        lines.extend(properties("producer_kafka", &app.producer_properties));
        for (route, in_code) in app.routes.iter().zip(&self.routes) {
            let mut table = format!("routes.{}", route.topic);
            if app.routes.iter().filter(|other| other.topic == route.topic).count() > 1 {
                table = format!("{table}@{}", self.group_of(in_code));
            }
            let own = of_route(route, app.group_of(route));
            lines.extend(own.into_iter().map(|(key, value)| (format!("{table}.{key}"), value)));
        }
        lines.iter().map(|(key, value)| (printable(key), printable(value))).collect()
    }
}

fn of_route(route: &RouteSpec, group: &str) -> Lines {
    let mut lines = owned([
        ("consumer_group", group.to_owned()),
        ("subscription_group", route.subscription_group.as_deref().unwrap_or("default").to_owned()),
        ("max_messages", route.max_messages.to_string()),
        ("max_bytes", size(route.max_bytes)),
        ("min_messages", route.min_messages.to_string()),
        ("max_wait_time", duration(route.max_wait_time)),
        ("timeout", or_none(route.timeout.map(duration))),
        ("tick_interval", duration(route.tick_interval)),
        ("discovery_interval", duration(route.discovery_interval)),
        ("offset_metadata_limit", size(route.offset_metadata_limit)),
        ("initial_offset", name_of(&INITIAL_OFFSETS, &route.initial_offset)),
        ("out_of_range", name_of(&OUT_OF_RANGE, &route.out_of_range)),
        ("backoff.first", duration(route.backoff.first)),
        ("backoff.longest", duration(route.backoff.longest)),
        ("backoff.jitter", route.backoff.jitter.to_string()),
    ]);
    if let Some(rule) = route.give_up() {
        lines.extend(rule.topic.iter().map(|topic| ("dead_letter_queue.topic".into(), topic.to_string())));
        let retries = if rule.topic.is_some() { "dead_letter_queue.max_retries" } else { "skip.max_retries" };
        lines.push((retries.into(), or_none(rule.max_retries)));
    }
    let guard = route.flood_guard;
    lines.extend(guard.burst.map(|_| ("flood_guard.burst".into(), or_none(guard.most_in_a_row()))));
    lines.extend(owned([
        ("flood_guard.refill_every", duration(guard.refill)),
        ("flood_guard.including_permanent", guard.covers_permanent.to_string()),
    ]));
    lines.extend(super::extensions::list(route));
    lines.extend(properties("kafka", &route.properties));
    lines
}

fn owned<const N: usize>(lines: [(&str, String); N]) -> Lines {
    lines.map(|(key, value)| (key.to_owned(), value)).into()
}

fn properties(table: &str, properties: &Properties) -> impl Iterator<Item = (String, String)> {
    properties.in_effect().map(move |(name, value)| (format!("{table}.{}", shown_name(name)), shown(name, value)))
}

/// Hides secrets, and also invalid values, which may hold a secret by mistake.
fn shown(name: &str, value: &str) -> String {
    let hidden = is_secret(name) || Checker::new().flaw(name, value, str::to_owned).is_some();
    if hidden { HIDDEN } else { value }.to_owned()
}

fn or_none(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "none".into(), |value| value.to_string())
}

fn name_of<T: PartialEq>(choices: &[(&str, T)], chosen: &T) -> String {
    choices.iter().filter(|(_, choice)| choice == chosen).map(|(name, _)| *name).collect()
}
