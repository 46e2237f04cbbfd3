//! What an operator can see of a running app.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Serialize, Serializer};

use crate::model::message::{LaneId, Offset, Topic, TopicPartition};
use crate::telemetry::events::{PauseReason, Phase};

/// An app at one moment.
///
/// Serialised, each duration is a number of seconds, under a key that ends in `_seconds`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The app's lifecycle phase.
    pub phase: Phase,
    /// The partitions that it owns.
    pub partitions: Vec<PartitionStatus>,
    /// The routes that have an outage.
    pub outages: Vec<OutageStatus>,
    /// The subscription groups whose listener didn't answer, and whose partitions are missing.
    pub unresponsive: Vec<String>,
    /// Why routes can't consume, besides their partitions' own errors: brokers that are down, a group that hasn't been joined, or a
    /// topic that is missing or may not be read.
    pub problems: Vec<String>,
}

/// One listener's part of the status.
#[derive(Debug)]
pub(crate) struct GroupStatus {
    pub(crate) routes: Vec<RouteStatus>,
    pub(crate) partitions: Vec<PartitionStatus>,
    pub(crate) outages: Vec<OutageStatus>,
    /// Why its client isn't ready for work.
    pub(crate) problems: Vec<String>,
    /// Each stalled partition, with the cause.
    pub(crate) stalled: Vec<String>,
}

/// One route in this process.
#[derive(Debug)]
#[cfg_attr(not(feature = "fleet"), expect(dead_code))]
pub(crate) struct RouteStatus {
    pub(crate) consumer_group: String,
    pub(crate) name: Topic,
    /// Of each of its topics that the cluster has described.
    pub(crate) partition_counts: BTreeMap<Topic, i32>,
    pub(crate) is_manually_assigned: bool,
    pub(crate) dead_letter_queue: Option<Topic>,
    /// What its strategy allows.
    pub(crate) concurrency: Option<usize>,
    /// The messages that it has handled, dropped or given up on since the app started.
    pub(crate) done: u64,
}

/// All that an app says of itself at one moment.
#[derive(Debug)]
pub(crate) struct Snapshot {
    pub(crate) status: Status,
    pub(crate) health: Health,
    #[cfg_attr(not(feature = "fleet"), expect(dead_code))]
    pub(crate) routes: Vec<RouteStatus>,
}

/// A route whose messages all fail, as if what they need is down. [`FloodGuard`](crate::FloodGuard) has the stages.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutageStatus {
    /// The route's group.
    pub consumer_group: String,
    /// The route's topic, or its name if it has a pattern.
    pub route: Topic,
    /// When it began. It is serialised as seconds since 1970.
    #[serde(serialize_with = "unix_seconds")]
    pub since: SystemTime,
    /// How long ago that is.
    #[serde(rename = "age_seconds", serialize_with = "seconds")]
    pub age: Duration,
    /// The last error.
    pub error: String,
    /// A message has succeeded, and the number of jobs is ramping up.
    pub recovering: bool,
    /// The time until the next probe, unless the route is recovering or has no message to probe with.
    #[serde(rename = "next_probe_seconds", serialize_with = "optional_seconds")]
    pub next_probe: Option<Duration>,
}

impl fmt::Display for OutageStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "route {} has had an outage for {:.0?}: {}", self.route, self.age, self.error)?;
        match self.next_probe {
            _ if self.recovering => f.write_str("; it is recovering"),
            Some(wait) => write!(f, "; the next probe is in {wait:.1?}"),
            None => Ok(()),
        }
    }
}

/// One partition at one moment.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The group that it is consumed in.
    pub consumer_group: String,
    /// The topic and the partition.
    #[serde(flatten)]
    pub partition: TopicPartition,
    /// What it is doing.
    pub state: PartitionState,
    /// Why it isn't being fetched, if it isn't.
    pub paused: Option<PauseReason>,
    /// The last commit that the broker acknowledged.
    pub committed: Option<Offset>,
    /// The first offset that isn't done, which the next commit will carry.
    pub done_until: Option<Offset>,
    /// The next offset to fetch.
    pub fetched_until: Option<Offset>,
    /// The partition's end, as last seen. librdkafka learns the end only from fetches, so its statistics freeze while
    /// the partition isn't fetched. This figure doesn't freeze, because the app asks the leader whenever it is 5 s old.
    pub end: Option<Offset>,
    /// The offsets from the commit to the end. Some of them may be done already.
    pub lag: Option<u64>,
    /// The age of the first message that isn't done, by its timestamp, or zero if there is none. Time that messages
    /// wait on purpose is left out. It is estimated for a message that hasn't been fetched, and `None` if there is nothing to go by.
    #[serde(rename = "lag_seconds", serialize_with = "optional_seconds")]
    pub lag_time: Option<Duration>,
    /// The work that is left: the lag, less the offsets that are done already or known to hold no message.
    pub remaining: Option<u64>,
    /// Messages in memory that are not done.
    pub unfinished: usize,
    /// How many of the `remaining` messages wait on purpose: for a delay, or for a time that their handler has chosen,
    /// with the later ones of their keys.
    pub waiting: u64,
    /// The messages in the deferral topic. They count towards no other figure until they are due.
    pub deferred: u64,
    /// The time until the first of those is due.
    #[serde(rename = "next_due_seconds", serialize_with = "optional_seconds")]
    pub next_due: Option<Duration>,
    /// What the messages in memory count for in the memory budget.
    pub held_bytes: usize,
    /// The partition could run more jobs, but waiting messages fill all the memory that it can get.
    pub memory_full: bool,
    /// Jobs that are running.
    pub running_jobs: usize,
    /// A message that is hung; or else the first that is stuck, or failing, or postponed by its handler; or else one
    /// that is still running while later ones are done.
    pub blocker: Option<Blocker>,
    /// Where its route's dead letters go, if anywhere.
    pub dead_letter_queue: Option<Topic>,
    /// Why the partition can't fetch or commit, for as long as that lasts; or else a warning that its done offsets
    /// don't fit in the commit's metadata.
    pub error: Option<String>,
}

impl PartitionStatus {
    /// The health problem to report if a handler is hung. It quotes no message and no error.
    pub(crate) fn describe_hang(&self) -> Option<String> {
        let hung = Some(self).filter(|status| status.state == PartitionState::Hung)?;
        let call = hung.blocker.as_ref().map(|call| format!(" at offset {}, for {:.0?}", call.offset, call.age));
        Some(format!("a handler of {} is hung{}", hung.partition, call.unwrap_or_default()))
    }
}

/// What a partition is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PartitionState {
    /// Finding where to start, or where a seek leads.
    Positioning,
    /// Nothing is waiting.
    Idle,
    /// Handling messages.
    Working,
    /// A message waits for a retry or for the dead letter topic.
    Retrying,
    /// Nothing is failing, and a message waits for a time that its handler has chosen, or for its key's pause to end.
    Waiting,
    /// A message will not get through until somebody acts, or a long time has passed.
    ///
    /// With a [`blocker`](PartitionStatus::blocker), follow its [`remedy`](Blocker::remedy). The usual causes are:
    ///
    /// - The message fails permanently, and the route has neither a dead letter queue nor a skip rule.
    /// - The flood guard holds the message back.
    /// - The broker refuses its dead letter.
    /// - The messages of a paused key fill the memory budget.
    ///
    /// With only an [`error`](PartitionStatus::error), a deferral topic or a schedule's topic can't be written or read,
    /// or a record batch is damaged. A batch that fails its checksum or can't be decompressed holds up its partition.
    /// The messages before the batch are handled, and the batch is fetched again each second. Make a broker with a
    /// sound replica the partition's leader, or [seek](crate::PartitionHandle::seek) past the batch.
    Stuck,
    /// The partition can't get messages, for a reason other than its handler. The status's `error` has the cause.
    Stalled,
    /// A handler call has run for longer than `hung_after`. Its message can't be skipped while the call runs.
    Hung,
    /// A handler or an operator has paused it, or it can't get past a message whose key is paused.
    Paused,
    /// A filter holds it.
    Held,
    /// The partition has messages to fetch, but other partitions hold the whole memory budget. Find those by their
    /// [`held_bytes`](PartitionStatus::held_bytes).
    WaitingForMemory,
    /// Finishing, for a revocation or a stop.
    Leaving,
    /// Finished, in an app that is quiet or stopping.
    Quiet,
}

/// A [`Blocker`]'s error, while the message waits for that reason.
pub(crate) const PAUSED_KEY: &str = "an operator has paused its key";

/// A message that holds its partition's commit back.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Blocker {
    /// Its offset.
    pub offset: Offset,
    /// The lane that last ran it.
    pub lane: LaneId,
    /// The start of its key, as text.
    pub key: Option<String>,
    /// How many attempts have failed.
    pub attempts: u32,
    /// The last error.
    pub error: Option<String>,
    /// What to do, if retries alone won't get it through.
    pub remedy: Option<String>,
    /// The time since its first failure, or since its handler was called.
    #[serde(rename = "age_seconds", serialize_with = "seconds")]
    pub age: Duration,
    /// The time until its next attempt.
    #[serde(rename = "next_retry_seconds", serialize_with = "optional_seconds")]
    pub next_retry: Option<Duration>,
}

/// Whether an app should be restarted, and whether it is working.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// False if a listener (a client's thread) hasn't answered in 5 s, a handler call has outlasted
    /// [`hung_after`](crate::AppBuilder::hung_after), or the app has stopped. Retries, pauses and a broker outage don't
    /// count, since a restart wouldn't fix them.
    pub live: bool,
    /// True while it is running, each of its clients has joined its group, its topics can be read,
    /// and no partition is stalled.
    pub ready: bool,
    /// Why `live` or `ready` is false. It also lists routes' outages and the partitions that a message blocks, which
    /// affect neither.
    pub problems: Vec<String>,
}

pub(crate) fn unix_seconds<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    let millis = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
    serializer.serialize_f64(millis as f64 / 1000.0)
}

fn seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    duration.as_secs_f64().serialize(serializer)
}

fn optional_seconds<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    duration.map(|duration| duration.as_secs_f64()).serialize(serializer)
}
