//! The records that a process writes about itself: its status, and an hour of its routes' figures.
//!
//! They are stored formats. A field that is null, zero or empty may be left out. States and kinds are plain strings,
//! since a later release may add some.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::record::{Kind, State, Unreadable, update};
use super::values::{Id, ProcessId, RouteId, Seconds, Time, is_default};
use crate::model::message::{LaneId, Offset, Partition, Topic, TopicPartition};

/// How far back a history goes, and the time between its samples.
pub(crate) const HISTORY: Duration = Duration::from_secs(3600);
pub(crate) const SAMPLE_INTERVAL: Duration = Duration::from_secs(15);
pub(crate) const STOPPED: &str = "stopped";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    pub(crate) process: Process,
    #[serde(rename = "interval_seconds")]
    pub(crate) interval: Seconds,
    /// The pauses and limits below this offset of the control partition are in force.
    pub(crate) applied: Offset,
    pub(crate) routes: Vec<RouteReport>,
    pub(crate) errors: Vec<ErrorReport>,
    pub(crate) dead_letters: Vec<DeadLetterReport>,
    pub(crate) replays: Vec<ReplayReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Process {
    pub(crate) id: ProcessId,
    pub(crate) pid: u32,
    pub(crate) version: Option<String>,
    pub(crate) karafka_version: String,
    pub(crate) started: Time,
    pub(crate) reported: Time,
    pub(crate) phase: String,
    pub(crate) live: bool,
    pub(crate) ready: bool,
    pub(crate) problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub(crate) enum Presence {
    /// It has missed its reports without saying that it stops.
    Silent,
    Reporting,
    Stopped,
}

impl Report {
    /// A listener that doesn't answer lists no routes, whichever it has.
    pub(crate) fn may_run(&self, route: &RouteId) -> bool {
        let is_stalled = !self.process.live && self.applied == Offset::default();
        is_stalled || self.routes.iter().any(|it| it.id == *route)
    }

    pub(crate) fn presence(&self, now: Time) -> Presence {
        /// A report waits this long for a listener that doesn't answer.
        const SLOWEST: Duration = Duration::from_secs(5);
        if self.process.phase == STOPPED {
            Presence::Stopped
        } else if now.since(self.process.reported) > *self.interval * 3 + SLOWEST {
            Presence::Silent
        } else {
            Presence::Reporting
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RouteReport {
    #[serde(flatten)]
    pub(crate) id: RouteId,
    pub(crate) dead_letter_queue: Option<Topic>,
    /// What its code and settings allow.
    pub(crate) concurrency: Option<usize>,
    #[serde(default)]
    pub(crate) manually_assigned: bool,
    /// The messages that it finishes in a second.
    #[serde(default)]
    pub(crate) rate: f64,
    /// By how many messages its backlog shrinks in a second, once that has been measured.
    pub(crate) drain: Option<f64>,
    pub(crate) outage: Option<OutageReport>,
    #[serde(default)]
    pub(crate) topics: BTreeMap<Topic, TopicReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct OutageReport {
    pub(crate) since: Time,
    pub(crate) error: String,
    pub(crate) recovering: bool,
    pub(crate) next_probe: Option<Time>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TopicReport {
    /// How many partitions the topic has, whoever owns them.
    pub(crate) partition_count: i32,
    pub(crate) partitions: Vec<PartitionReport>,
}

/// The fields are those of a [`PartitionStatus`](crate::PartitionStatus).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PartitionReport {
    pub(crate) partition: Partition,
    pub(crate) state: String,
    /// The first report that had it.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) owned_since: Time,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) paused: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) committed: Option<Offset>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) done_until: Option<Offset>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) end: Option<Offset>,
    #[serde(rename = "lag_seconds", skip_serializing_if = "is_default")]
    pub(crate) lag_time: Option<Seconds>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) remaining: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) waiting: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) deferred: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) held_bytes: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) memory_full: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) running_jobs: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) blocker: Option<Box<BlockerReport>>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) error: Option<String>,
}

impl PartitionReport {
    /// The work that is left, less what waits on purpose.
    pub(crate) fn backlog(&self) -> Option<u64> {
        Some(self.remaining?.saturating_sub(self.waiting))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BlockerReport {
    pub(crate) offset: Offset,
    pub(crate) lane: LaneId,
    pub(crate) key: Option<String>,
    pub(crate) attempts: u32,
    pub(crate) error: Option<String>,
    pub(crate) remedy: Option<String>,
    pub(crate) since: Time,
    pub(crate) next_retry: Option<Time>,
}

/// The fields are those of a [`RecentError`](crate::RecentError).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ErrorReport {
    pub(crate) kind: String,
    pub(crate) consumer_group: Option<String>,
    pub(crate) topic: Option<Topic>,
    pub(crate) partition: Option<Partition>,
    pub(crate) offset: Option<Offset>,
    pub(crate) error: String,
    pub(crate) consequence: Option<String>,
    pub(crate) count: u64,
    pub(crate) partitions: usize,
    pub(crate) first_seen: Time,
    pub(crate) last_seen: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DeadLetterReport {
    pub(crate) time: Time,
    pub(crate) consumer_group: String,
    #[serde(flatten)]
    pub(crate) partition: TopicPartition,
    pub(crate) offset: Offset,
    pub(crate) dead_letter_queue: Topic,
    pub(crate) error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReplayState {
    /// It takes the lock and chooses the dead letters.
    Starting,
    Stopping,
    Done,
    Stopped,
    Failed,
    #[serde(other)]
    Running,
}

impl ReplayState {
    pub(crate) fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Stopped | Self::Failed)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ReplayReport {
    /// That of the command that began it.
    pub(crate) id: Id,
    #[serde(flatten)]
    pub(crate) route: RouteId,
    pub(crate) started: Time,
    pub(crate) state: ReplayState,
    pub(crate) chosen: u64,
    pub(crate) replayed: u64,
    pub(crate) requeued: u64,
    /// Its last warning, or why it failed.
    pub(crate) note: Option<String>,
}

/// A time that is a multiple of [`SAMPLE_INTERVAL`], the messages finished since the sample before, the remaining and the
/// deferred messages then, and the partitions that those are of. All processes sample at the same times, so their figures
/// add up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sample(pub(crate) Time, pub(crate) u64, pub(crate) u64, pub(crate) u64, pub(crate) u64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct History {
    pub(crate) routes: Vec<RouteHistory>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RouteHistory {
    #[serde(flatten)]
    pub(crate) id: RouteId,
    pub(crate) samples: Vec<Sample>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Reports {
    pub(crate) latest: BTreeMap<ProcessId, Arc<Report>>,
    pub(crate) histories: BTreeMap<ProcessId, Arc<History>>,
}

impl State for Reports {
    fn apply(&mut self, kind: Kind, id: &str, value: Option<&[u8]>) -> Result<(), Unreadable> {
        match kind {
            Kind::Report => update(&mut self.latest, id, value),
            Kind::History => update(&mut self.histories, id, value),
            _ => Err(Unreadable::Foreign),
        }
    }
}
