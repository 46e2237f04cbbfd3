//! Writes events to `tracing`, with a rate limit for each kind of line.

use std::io::Write;
use std::time::Instant;

use litemap::LiteMap;
use parking_lot::Mutex;

use super::text::{one_line, summary};
use super::throttle::Throttle;
use super::{ErrorEvent, ErrorKind, Event, Observe, Phase, PositionCause, Source};
use crate::model::message::{Offset, TopicPartition};

/// Kinds of line that are not errors, but need a rate limit too.
const DEAD_LETTERED: &str = "message.dead_lettered";
const SKIPPED: &str = "message.skipped";
const MOVED: &str = "partition.moved";
const RECOVERED: &str = "partition.recovered";

/// A period in which a partition is stuck. It ends when the commit passes `offset`.
struct Stuck {
    offset: Offset,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Logger {
    silent: bool,
    throttles: Mutex<LiteMap<&'static str, Throttle>>,
    /// By consumer group and partition.
    stuck: Mutex<LiteMap<(String, TopicPartition), Stuck>>,
}

impl Logger {
    pub(super) fn silent() -> Self {
        Self { silent: true, ..Self::default() }
    }

    /// Writes a line, unless there have been too many of its kind.
    fn write(&self, kind: &'static str, group: &str, line: impl FnOnce() -> String) {
        let now = Instant::now();
        let admitted =
            self.throttles.lock().entry(kind).or_insert_with(|| Throttle::new(now)).admit(now, || one_line(&line()));
        if let Some((line, suppressed)) = admitted {
            write(kind, Some(group), suppressed, &line);
        }
    }

    /// Logs how many lines were suppressed at the end of a burst, where no later line would carry the count.
    fn report_suppressed(&self, stopping: bool) {
        let (now, mut counts) = (Instant::now(), Vec::new());
        for (kind, throttle) in self.throttles.lock().iter_mut().filter(|(_, at)| stopping || at.is_over(now)) {
            counts.extend(Some((*kind, throttle.take_suppressed())).filter(|(_, suppressed)| *suppressed > 0));
        }
        for (kind, suppressed) in counts {
            write(kind, None, suppressed, &format!("{suppressed} more lines of this kind were left out"));
        }
    }

    fn error(&self, error: &ErrorEvent, group: &str) {
        self.write(error.kind().as_str(), group, || error.to_string());
        if let (ErrorKind::STUCK, Some(partition), Some(offset)) = (error.kind(), error.partition(), error.offset()) {
            let mut stuck = self.stuck.lock();
            let period =
                stuck.entry((group.into(), partition.clone())).or_insert(Stuck { offset, since: Instant::now() });
            period.offset = period.offset.max(offset);
        }
    }

    fn clear_stuck(&self, group: &str, partition: &TopicPartition, ends: impl FnOnce(&Stuck) -> bool) -> Option<Stuck> {
        let mut stuck = self.stuck.lock();
        let key = (!stuck.is_empty()).then(|| (group.to_owned(), partition.clone()))?;
        if ends(stuck.get(&key)?) { stuck.remove(&key) } else { None }
    }

    fn committed(&self, group: &str, partition: &TopicPartition, offset: Offset) {
        tracing::debug!(target: "karafka", group, %partition, %offset, "committed");
        if let Some(Stuck { offset, since }) = self.clear_stuck(group, partition, |period| period.offset < offset) {
            self.write(RECOVERED, group, || {
                format!(
                    "{partition}: the commit has passed offset {offset}, after it was stuck for {:.1?}",
                    since.elapsed()
                )
            });
        }
    }
}

fn write(kind: &str, group: Option<&str>, suppressed: u64, line: &str) {
    let suppressed = Some(suppressed).filter(|count| *count > 0);
    if !tracing::dispatcher::has_been_set() {
        // Without a subscriber a stall would be silent. A closed stderr is no reason to panic.
        let _ = writeln!(std::io::stderr(), "karafka [{kind}] {line}");
    } else if [ErrorKind::FATAL, ErrorKind::STUCK, ErrorKind::OUTAGE].map(ErrorKind::as_str).contains(&kind) {
        tracing::error!(target: "karafka", %kind, group, suppressed, "{line}");
    } else if [MOVED, RECOVERED].contains(&kind) {
        tracing::info!(target: "karafka", %kind, group, suppressed, "{line}");
    } else {
        tracing::warn!(target: "karafka", %kind, group, suppressed, "{line}");
    }
}

impl Observe for Logger {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        if self.silent {
            return;
        }
        let group = source.subscription_group().map_or("", |group| group.consumer_group());
        match *event {
            Event::Error(error) if error.is_part_of_outage() => {
                tracing::debug!(target: "karafka", group, "{}", one_line(&error.to_string()));
            }
            Event::Error(error) => self.error(error, group),
            Event::OutageContinues { outage } => self.write(ErrorKind::OUTAGE.as_str(), group, || outage.to_string()),
            Event::OutageEnded { route, lasted } => {
                self.write(RECOVERED, group, || format!("the outage of route {route} is over, after {lasted:.0?}"));
            }
            Event::DeadLettered { partition, offset, topic } => {
                self.write(DEAD_LETTERED, group, || {
                    format!("{partition} at offset {offset}: dead-lettered to {topic}")
                });
            }
            Event::Skipped { partition, offset, filtered: false } => {
                self.write(SKIPPED, group, || format!("{partition} at offset {offset}: skipped"));
            }
            Event::Assigned { partitions } if !partitions.is_empty() => {
                let count = partitions.len();
                tracing::info!(target: "karafka", group, count, partitions = summary(partitions), "assigned");
            }
            Event::Revoked { partitions, lost } => {
                partitions.iter().for_each(|partition| _ = self.clear_stuck(group, partition, |_| true));
                let count = partitions.len();
                if lost {
                    tracing::warn!(target: "karafka", group, count, partitions = summary(partitions), "lost");
                } else {
                    tracing::info!(target: "karafka", group, count, partitions = summary(partitions), "revoked");
                }
            }
            Event::PhaseChanged { phase } => {
                self.report_suppressed(phase == Phase::Stopped);
                tracing::info!(target: "karafka", group, ?phase, "phase changed");
            }
            Event::EventsPolled { .. } => self.report_suppressed(false),
            // A seek is not a problem, so it is not written to standard error when there is no subscriber.
            Event::Positioned { partition, offset, cause: PositionCause::Seek }
                if tracing::dispatcher::has_been_set() =>
            {
                self.write(MOVED, group, || format!("{partition}: a seek has moved it to offset {offset}"));
            }
            Event::Positioned { partition, offset, cause } => {
                tracing::debug!(target: "karafka", group, %partition, %offset, ?cause, "positioned");
            }
            Event::Paused { partition, reason, .. } => {
                tracing::debug!(target: "karafka", group, %partition, ?reason, "paused");
            }
            Event::Resumed { partition } => tracing::debug!(target: "karafka", group, %partition, "resumed"),
            Event::Committed { partition, commit } => self.committed(group, partition, commit.offset()),
            _ => {}
        }
    }
}
