//! The keys, and what each does to an app or a route.

use crate::app::AppBuilder;
use crate::model::subscription::InitialOffset;
use crate::routing::{Backoff, DeadLetterQueue, OutOfRange, RouteSpec};
use crate::settings::values::{Parsed, address, count, duration, flag, one_of, or_none, size, token};

pub(super) type Setter<T> = fn(&mut T, &str) -> Parsed<()>;

pub(super) const INITIAL_OFFSETS: [(&str, InitialOffset); 2] =
    [("earliest", InitialOffset::Earliest), ("latest", InitialOffset::Latest)];
pub(super) const OUT_OF_RANGE: [(&str, OutOfRange); 3] =
    [("earliest", OutOfRange::Earliest), ("latest", OutOfRange::Latest), ("stop", OutOfRange::Stop)];

pub(super) const APP: &[(&str, Setter<AppBuilder>)] = &[
    ("consumer_group", |app, value| put(&mut app.name, value.into())),
    ("name", |app, value| put(&mut app.name, value.into())),
    ("memory_budget", |app, value| put(&mut app.memory_budget, size(value)?)),
    ("concurrency", |app, value| put(&mut app.concurrency, or_none(value, count)?)),
    ("commit_interval", |app, value| put(&mut app.commit_interval, duration(value)?)),
    ("revoke_timeout", |app, value| put(&mut app.revoke_timeout, duration(value)?)),
    ("shutdown_timeout", |app, value| put(&mut app.shutdown_timeout, duration(value)?)),
    ("hung_after", |app, value| put(&mut app.hung_after, duration(value)?)),
    ("statistics_interval", |app, value| {
        // Otherwise `statistics.interval.ms` would override this setting, though it came from a weaker source.
        app.forget_property("statistics.interval.ms");
        put(&mut app.statistics_interval, duration(value)?)
    }),
    // Whoever serves HTTP reads these three from the settings.
    ("http.address", |_, value| address(value).map(drop)),
    ("http.token", |_, value| token(value).map(drop)),
    ("http.read_token", |_, value| token(value).map(drop)),
    #[cfg(feature = "fleet")]
    ("fleet.topic", |app, value| put(&mut app.fleet.topic, or_none(value, |name| Ok(name.into()))?)),
    #[cfg(feature = "fleet")]
    ("fleet.process_name", |app, value| put(&mut app.fleet.process_name, Some(value.into()))),
    #[cfg(feature = "fleet")]
    ("fleet.version", |app, value| put(&mut app.fleet.version, Some(value.into()))),
    #[cfg(feature = "fleet")]
    ("fleet.report_interval", |app, value| put(&mut app.fleet.report_interval, duration(value)?)),
    #[cfg(feature = "fleet")]
    ("fleet.start_anyway_after", |app, value| put(&mut app.fleet.start_anyway_after, or_none(value, duration)?)),
];

/// If one kind of source sets two keys that overlap, the one further down wins.
pub(super) const ROUTE: [(&str, Setter<RouteSpec>); 23] = [
    ("consumer_group", |route, value| put(&mut route.consumer_group, Some(value.into()))),
    ("subscription_group", |route, value| put(&mut route.subscription_group, Some(value.into()))),
    ("max_messages", |route, value| put(&mut route.max_messages, count(value)?)),
    ("max_bytes", |route, value| put(&mut route.max_bytes, size(value)?)),
    ("min_messages", |route, value| put(&mut route.min_messages, count(value)?)),
    ("max_wait_time", |route, value| put(&mut route.max_wait_time, duration(value)?)),
    ("timeout", |route, value| put(&mut route.timeout, or_none(value, duration)?)),
    ("tick_interval", |route, value| put(&mut route.tick_interval, duration(value)?)),
    ("discovery_interval", |route, value| put(&mut route.discovery_interval, duration(value)?)),
    ("offset_metadata_limit", |route, value| put(&mut route.offset_metadata_limit, size(value)?)),
    ("initial_offset", |route, value| put(&mut route.initial_offset, one_of(&INITIAL_OFFSETS, value)?)),
    ("out_of_range", |route, value| put(&mut route.out_of_range, one_of(&OUT_OF_RANGE, value)?)),
    ("backoff", |route, value| put(&mut route.backoff, Backoff::fixed(duration(value)?))),
    ("backoff.first", |route, value| put(&mut route.backoff.first, duration(value)?)),
    ("backoff.longest", |route, value| put(&mut route.backoff.longest, duration(value)?)),
    ("backoff.jitter", |route, value| put(&mut route.backoff.jitter, flag(value)?)),
    ("dead_letter_queue", dead_letter_topic),
    ("dead_letter_queue.topic", dead_letter_topic),
    ("dead_letter_queue.max_retries", |route, value| {
        let queue = route.give_up.first_mut().filter(|rule| rule.topic.is_some());
        let queue = queue.ok_or("the route has no dead letter queue; set its dead_letter_queue.topic too")?;
        put(&mut queue.max_retries, or_none(value, count)?)
    }),
    ("skip.max_retries", |route, value| {
        let rule = route.give_up.first_mut().filter(|rule| rule.topic.is_none());
        put(&mut rule.ok_or("the route has no skip rule")?.max_retries, or_none(value, count)?)
    }),
    ("flood_guard.burst", |route, value| put(&mut route.flood_guard.burst, or_none(value, count)?.or(Some(u64::MAX)))),
    ("flood_guard.refill_every", |route, value| put(&mut route.flood_guard.refill, duration(value)?)),
    ("flood_guard.including_permanent", |route, value| put(&mut route.flood_guard.covers_permanent, flag(value)?)),
];

/// Route settings that the handler's code depends on. Changing them without the code could lose messages.
pub(super) const ONLY_IN_CODE: [&str; 5] = ["assign", "manual_offsets", "matching", "skip", "start_from"];

/// What `karafka-pro` can add to a route. Settings change these, and only code adds or removes them.
pub(super) const ADDED_IN_CODE: [&str; 7] =
    ["defer", "delay", "expire_after", "parallel_keys", "throttle", "throttle_route", "virtual_partitions"];

/// Whether the key creates a dead letter queue. Other keys depend on that, so it applies first, whatever its source.
pub(super) fn makes_a_queue(key: &str) -> bool {
    matches!(key, "dead_letter_queue" | "dead_letter_queue.topic")
}

fn put<T>(field: &mut T, value: T) -> Parsed<()> {
    *field = value;
    Ok(())
}

/// A skip rule becomes a dead letter queue with the same limits.
fn dead_letter_topic(route: &mut RouteSpec, topic: &str) -> Parsed<()> {
    if flag(topic).is_ok() || topic.eq_ignore_ascii_case("none") {
        return Err("must be a topic's name; a dead letter queue can be removed only in code".into());
    }
    match route.give_up.first_mut() {
        Some(rule) => rule.topic = Some(topic.into()),
        None => route.give_up.push(DeadLetterQueue::new(topic).0),
    }
    Ok(())
}
