//! What anyone may read: names of groups and topics, states and figures, and no free text.
//!
//! Only what is listed here gets through, so a field that is added to the status is hidden until
//! somebody decides that it can quote neither a message nor an error.

use serde_json::Value;

use crate::telemetry::events::Phase;
use crate::telemetry::status::{Health, PartitionStatus, Status};

/// Replaces a value, so that a reader can tell a hidden error from none. `page/api.js` has the same constant.
const HIDDEN: &str = "(hidden)";

/// The public fields of a JSON object, or of each object in an array.
pub(super) struct Public {
    /// Each is a number, a name or a list of those.
    plain: &'static [&'static str],
    nested: &'static [(&'static str, Public)],
}

/// The body of `/status`.
pub(super) const REPORT: Public = Public {
    plain: &["time", "commands", "hidden", "phase", "unresponsive"],
    nested: &[("health", HEALTH), ("partitions", PARTITION), ("outages", OUTAGE), ("recent_errors", RECENT_ERROR)],
};
/// The body of a probe. Its `problems` must come from [`public_health`].
pub(super) const HEALTH: Public = Public { plain: &["live", "ready", "problems"], nested: &[] };
const PARTITION: Public = Public {
    plain: &[
        "consumer_group",
        "topic",
        "partition",
        "state",
        "paused",
        "committed",
        "done_until",
        "fetched_until",
        "end",
        "lag",
        "lag_seconds",
        "remaining",
        "unfinished",
        "waiting",
        "deferred",
        "next_due_seconds",
        "held_bytes",
        "memory_full",
        "running_jobs",
        "dead_letter_queue",
        "route",
        "owners",
        "last_owner",
        "owned_since",
        "pause",
        "trouble",
    ],
    nested: &[("blocker", BLOCKER)],
};
const OUTAGE: Public = Public {
    plain: &["consumer_group", "route", "since", "age_seconds", "recovering", "next_probe_seconds"],
    nested: &[],
};
const BLOCKER: Public =
    plain(&["offset", "lane", "attempts", "age_seconds", "next_retry_seconds", "since", "next_retry"]);
const RECENT_ERROR: Public = Public {
    plain: &[
        "kind",
        "consumer_group",
        "topic",
        "partition",
        "offset",
        "count",
        "partitions",
        "first_seen",
        "last_seen",
    ],
    nested: &[],
};

/// The body of `/fleet`.
pub(super) const FLEET: Public = Public {
    plain: &[
        "access",
        "takes_commands",
        "has_tokens",
        "hidden",
        "time",
        "topic",
        "is_complete",
        "served_by",
        "matching",
        "matching_troubled",
    ],
    nested: &[
        ("processes", PROCESS),
        ("routes", ROUTE),
        ("partitions", PARTITION),
        ("trouble", PARTITION),
        ("furthest_behind", PARTITION),
        ("states", plain(&["state", "partitions", "troubled"])),
        ("history", plain(&["time", "rate", "remaining", "deferred"])),
        ("pauses", plain(&["id", "consumer_group", "topic", "partition", "until", "time"])),
        ("replays", REPLAY),
        ("recent_errors", RECENT_ERROR),
        (
            "recent_dead_letters",
            plain(&["time", "consumer_group", "topic", "partition", "offset", "dead_letter_queue"]),
        ),
    ],
};
const PROCESS: Public = plain(&[
    "id",
    "pid",
    "version",
    "karafka_version",
    "started",
    "reported",
    "phase",
    "live",
    "ready",
    "presence",
    "partitions",
    "rate",
    "remaining",
    "consumes",
]);
const ROUTE: Public = Public {
    plain: &[
        "route",
        "consumer_group",
        "topics",
        "processes",
        "partitions",
        "rate",
        "remaining",
        "waiting",
        "deferred",
        "processes_in_outage",
        "dead_letter_queue",
        "concurrency",
    ],
    nested: &[
        ("catch_up", plain(&["state", "seconds"])),
        ("outage", plain(&["since", "recovering", "next_probe"])),
        ("limits", LIMITS),
    ],
};
const LIMITS: Public = Public {
    plain: &["route", "consumer_group", "concurrency", "time"],
    nested: &[("throttle", plain(&["count", "per_seconds"]))],
};
const REPLAY: Public = plain(&[
    "id",
    "route",
    "consumer_group",
    "started",
    "state",
    "chosen",
    "replayed",
    "requeued",
    "process",
    "presence",
]);

const fn plain(plain: &'static [&'static str]) -> Public {
    Public { plain, nested: &[] }
}

impl Public {
    pub(super) fn redact(&self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.redact(item)),
            Value::Object(fields) => {
                for (name, field) in fields {
                    match self.nested.iter().find(|(nested, _)| nested == name) {
                        Some((_, public)) => public.redact(field),
                        None if self.plain.contains(&name.as_str()) && is_plain(field) => {}
                        None => hide(field),
                    }
                }
            }
            other => hide(other),
        }
    }
}

/// An allowed field that has become an object is hidden, because its new fields were never reviewed.
fn is_plain(value: &Value) -> bool {
    value.as_array().map_or(!value.is_object(), |items| items.iter().all(is_plain))
}

fn hide(value: &mut Value) {
    match value {
        Value::Null => {}
        // An array stays an array, so that programs can still parse it.
        Value::Array(items) => items.iter_mut().for_each(hide),
        other => *other = HIDDEN.into(),
    }
}

/// A problem is free text that can quote an error. So the problems that the public fields explain are rebuilt from
/// those fields, and the others are only counted.
pub(super) fn public_health(health: Health, status: &Status) -> Health {
    let silent = status.unresponsive.iter().map(|name| format!("the listener of {name} has not answered"));
    let hung = status.partitions.iter().filter_map(PartitionStatus::describe_hang);
    let phase = match status.phase {
        Phase::Running => None,
        Phase::Quieting | Phase::Quiet => Some("the app is quiet"),
        Phase::Stopping => Some("the app is stopping"),
        Phase::Stopped => Some("the app has stopped"),
    };
    let mut problems: Vec<_> = silent.chain(hung).chain(phase.map(str::to_owned)).collect();
    match health.problems.len().saturating_sub(problems.len()) {
        0 => {}
        1 => problems.push("1 problem is hidden; send the app's token to read it".into()),
        count => problems.push(format!("{count} problems are hidden; send the app's token to read them")),
    }
    Health { problems, ..health }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_that_is_not_listed_is_hidden_at_any_depth() {
        let mut report = json!({
            "phase": "running",
            "added": { "anna": 1 },
            "health": { "live": true, "added": ["anna"] },
            "partitions": [{ "lag": 1, "added": 7, "paused": { "by": "anna" }, "blocker": { "added": "anna" } }],
            "recent_errors": ["anna", { "count": 2, "added": null }],
        });
        REPORT.redact(&mut report);
        let expected = json!({
            "phase": "running",
            "added": HIDDEN,
            "health": { "live": true, "added": [HIDDEN] },
            "partitions": [{ "lag": 1, "added": HIDDEN, "paused": HIDDEN, "blocker": { "added": HIDDEN } }],
            "recent_errors": [HIDDEN, { "count": 2, "added": null }],
        });
        assert_eq!(report, expected);
    }
}
