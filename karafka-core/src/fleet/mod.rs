//! One view of all of an app's processes, and commands that reach them all, through one compacted topic.
//!
//! ```no_run
//! use karafka_core::fleet::Fleet;
//! use karafka_core::prelude::*;
//!
//! let app = App::builder("shop").fleet(Fleet::on("shop.fleet").version(env!("CARGO_PKG_VERSION")));
//! ```
//!
//! Each process writes its status to the topic, and reads the stored pauses and the commands from it. So any process's
//! page shows the whole fleet, and so does the command line.
//!
//! Without a topic, the same page and commands cover the one process, and its pauses and limits end when it restarts.
//! Then find the process that has a stuck partition by its `karafka_partition_stuck` or
//! `karafka_partition_failing_seconds`, and open that process's page.
//!
//! # Problems with the topic
//! The fleet has its own thread and its own clients, so nothing that is wrong with its topic holds up a running
//! consumer. Each of these problems shows in the console, in [`Health::problems`](crate::Health::problems) and as a
//! [`fleet.error`](crate::ErrorKind::FLEET):
//!
//! - **The topic can't be read.** A running process keeps the pauses that it knows, and still takes one-time commands
//!   for its own partitions over HTTP. A process that starts is not ready, and joins its groups once it has read the
//!   pauses, or after [`Fleet::start_anyway_after`].
//! - **The topic doesn't exist.** A running process goes on in the same way, and writes its pauses and limits back when
//!   the topic is recreated. A process that starts doesn't wait, since there are no pauses.
//! - **The topic is not compacted.** Processes go on, but retention will end the pauses.
//! - **The topic gets records faster than they are read.** A running process learns of pauses and commands late. A
//!   process that starts reads up to the end that it found.
//!
//! Other programs' records, damaged records and those of a later release are ignored, and the console counts them.
//!
//! # Cost
//! Every process reads the topic's small first partition. A process reads the second, which has the reports, only for
//! five minutes after somebody has looked at the fleet through it. Each process has one report and one history there,
//! of under 900 kB each, and the others erase those about an hour after the process has gone. Kafka compacts the rest,
//! except for the active segment, which `topics migrate` limits to 50 MiB and 10 minutes.
//!
//! A test simulates 200 processes with 10,000 partitions, and holds the console's JSON under 150 kB.

// Most of what is read here is read for the console.
#![cfg_attr(not(feature = "http"), allow(dead_code))]

pub(crate) mod control;
mod follower;
pub(crate) mod log;
pub(crate) mod record;
pub(crate) mod replays;
pub(crate) mod report;
pub(crate) mod reporter;
pub(crate) mod values;

use std::time::Duration;

use crate::kafka::cluster::TopicSpec;
use crate::model::error::InvalidSetting;
use crate::model::message::Topic;

const INTERVALS: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(60);
const LONGEST_NAME: usize = 200;

/// How an app's processes see each other. Each method has a setting of its name under `fleet`, and the topic's is
/// `fleet.topic`.
#[derive(Clone, Debug)]
#[must_use = "pass it to AppBuilder::fleet"]
pub struct Fleet {
    pub(crate) topic: Option<Topic>,
    pub(crate) process_name: Option<String>,
    pub(crate) version: Option<String>,
    pub(crate) report_interval: Duration,
    pub(crate) start_anyway_after: Option<Duration>,
}

impl Fleet {
    /// Through this topic, on the producer's cluster. `topics migrate` creates it. The processes that share a topic are
    /// one fleet, whichever apps they run.
    pub fn on(topic: impl Into<Topic>) -> Self {
        Self { topic: Some(topic.into()), ..Self::alone() }
    }

    /// A process without a topic, which keeps what would be there in memory.
    pub(crate) fn alone() -> Self {
        let report_interval = Duration::from_secs(5);
        Self { topic: None, process_name: None, version: None, report_interval, start_anyway_after: None }
    }

    /// What the console calls this process. It need not be unique. Default: the host's name.
    pub fn process_name(self, name: impl Into<String>) -> Self {
        Self { process_name: Some(name.into()), ..self }
    }

    /// Your app's version, which the console shows beside the framework's. Default: none.
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: Some(version.into()), ..self }
    }

    /// How often the process writes its status, besides after each rebalance and command. It counts as silent after
    /// three intervals and 5 s. From 100 ms to a minute. Default: 5 s.
    pub fn report_interval(self, interval: Duration) -> Self {
        Self { report_interval: interval, ..self }
    }

    /// A process joins its groups only once it has read the stored pauses, or found that the topic doesn't exist. With
    /// this, it joins after so long anyway, and may then handle messages that are paused. Default: never.
    pub fn start_anyway_after(self, wait: Duration) -> Self {
        Self { start_anyway_after: Some(wait), ..self }
    }

    pub(crate) fn check(&self) -> Vec<InvalidSetting> {
        let is_odd = |text: &Option<String>| {
            text.as_ref().is_some_and(|it| it.is_empty() || it.len() > LONGEST_NAME || it.contains(char::is_control))
        };
        let odd = "must have from 1 to 200 bytes, and no control character";
        let rules = [
            (is_odd(&self.process_name), "fleet.process_name", odd),
            (is_odd(&self.version), "fleet.version", odd),
            (!INTERVALS.contains(&self.report_interval), "fleet.report_interval", "must be from 100ms to 1m"),
        ];
        let flaw = self.topic.as_ref().and_then(Topic::flaw).map(|flaw| InvalidSetting::new("fleet.topic", flaw));
        rules.into_iter().filter(|rule| rule.0).map(|rule| InvalidSetting::new(rule.1, rule.2)).chain(flaw).collect()
    }

    /// Kafka never compacts the segment that is being written, so the segments are small and short-lived.
    /// It uses two partitions, and more do no harm.
    pub(crate) fn topic_spec(&self, partitions: u32) -> Option<TopicSpec> {
        let spec = TopicSpec::new(self.topic.as_ref()?, partitions.max(2)).config("cleanup.policy", "compact");
        Some(spec.config("segment.bytes", 50 << 20).config("segment.ms", 600_000))
    }
}
