//! The fleet's topic as one process sees it: what it has read so far, and a way to write. Without a topic, what is written
//! goes straight into what has been read.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch::{self, Sender};

use super::control::{Answer, Code, Control};
use super::follower::Follower;
use super::record::{CONTROL, Change, REPORTS, State, Unreadable, parse_key};
use super::report::Reports;
use super::values::{Time, shortened};
use crate::kafka::producer_backend::KafkaProducerBackend;
use crate::kafka::reader::ReaderBuilder;
use crate::model::message::{Offset, Partition, Topic, TopicPartition};
use crate::producer::Pending;

/// How long the brokers may take over a read or a write.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Link {
    #[default]
    Loading,
    /// What has been read is up to date.
    Up,
    /// There is no such topic, or none that could have been written to. So it has no pauses.
    Absent(String),
    Down(String),
}

impl Link {
    pub(crate) fn problem(&self) -> Option<&str> {
        if let Self::Absent(problem) | Self::Down(problem) = self { Some(problem) } else { None }
    }
}

/// The records that were passed over.
#[derive(Clone, Debug, Default)]
pub(crate) struct Passed {
    foreign: u64,
    later: u64,
    /// The keys of some of ours whose latest value can't be read.
    damaged: BTreeSet<String>,
}

impl Passed {
    const MOST_DAMAGED: usize = 5;

    pub(crate) fn problems(&self, topic: &Topic) -> Vec<String> {
        let counts = [(self.foreign, "that are not the fleet's"), (self.later, "of a later release")];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0);
        let counts = counts.map(|(count, what)| format!("{topic} has records {what}, and {count} were passed over"));
        let damaged =
            self.damaged.iter().map(|key| format!("the record {key} of {topic} is damaged, and has no effect"));
        counts.chain(damaged).collect()
    }
}

/// One partition, as far as it has been read. While the link is down, it stays as it was.
#[derive(Clone, Debug, Default)]
pub(crate) struct Replica<S> {
    pub(crate) state: S,
    pub(crate) link: Link,
    /// The offset after the last record.
    pub(crate) next: Offset,
    /// When it was last known to be up to date.
    pub(crate) heard: Time,
    /// How many records are unread, if it has not kept up for seconds.
    pub(crate) behind: Option<u64>,
    pub(crate) passed: Passed,
}

impl<S> Replica<S> {
    pub(crate) fn problem(&self, topic: &Topic) -> Option<String> {
        let behind = |count| format!("{topic} gets records faster than they are read, and {count} are unread");
        self.link.problem().map(str::to_owned).or(self.behind.map(behind))
    }
}

impl<S: State> Replica<S> {
    /// Returns whether the record was the fleet's.
    pub(super) fn apply(&mut self, offset: Offset, key: Option<&[u8]>, value: Option<&[u8]>) -> bool {
        self.next = offset.next();
        let applied = parse_key(key).and_then(|(kind, id)| self.state.apply(kind, id, value));
        let name = || shortened(&String::from_utf8_lossy(key.unwrap_or_default()), 200);
        match applied {
            Ok(()) => _ = self.passed.damaged.is_empty() || self.passed.damaged.remove(&name()),
            Err(_) if value.is_none() => {}
            Err(Unreadable::Foreign) => self.passed.foreign += 1,
            Err(Unreadable::Later) => self.passed.later += 1,
            Err(Unreadable::Damaged) if self.passed.damaged.len() >= Passed::MOST_DAMAGED => {}
            Err(Unreadable::Damaged) => _ = self.passed.damaged.insert(name()),
        }
        applied != Err(Unreadable::Foreign)
    }

    fn append(&mut self, change: &Change) {
        self.apply(self.next, Some(change.key.as_bytes()), change.value.as_deref());
    }
}

#[derive(Clone)]
struct Replicas {
    control: Sender<Replica<Control>>,
    reports: Sender<Replica<Reports>>,
    /// When somebody last asked for the reports.
    wanted: Sender<Option<Instant>>,
}

impl Replicas {
    fn new(link: Link) -> Self {
        let control = Sender::new(Replica { link: link.clone(), ..Replica::default() });
        let reports = Sender::new(Replica { link, ..Replica::default() });
        Self { control, reports, wanted: Sender::new(None) }
    }
}

#[derive(Clone)]
pub(crate) struct FleetLog {
    replicas: Replicas,
    /// With a producer of its own, so that the app's never waits for this topic.
    kafka: Option<(Topic, Arc<KafkaProducerBackend>)>,
}

impl FleetLog {
    pub(crate) fn in_memory() -> Self {
        Self { replicas: Replicas::new(Link::Up), kafka: None }
    }

    /// Nothing is read unless the future is polled, on any runtime. It never ends.
    pub(crate) fn on(topic: Topic, reader: ReaderBuilder, writer: Arc<KafkaProducerBackend>) -> (Self, Pending<()>) {
        fn follower<S>(
            topic: &Topic,
            number: Partition,
            replica: &Sender<Replica<S>>,
            reader: &ReaderBuilder,
        ) -> Follower<S> {
            let (partition, runtime) = (TopicPartition::new(topic, number), tokio::runtime::Handle::current());
            Follower { partition, replica: replica.clone(), reader: reader.clone(), runtime }
        }
        // Somebody else's open transaction would hide the pauses that follow it.
        let reader = reader.timeout(TIMEOUT).memory_budget(8 << 20).kafka("isolation.level", "read_uncommitted");
        let (reader, replicas) = (reader.kafka("fetch.wait.max.ms", 1000), Replicas::new(Link::Loading));
        let control = follower(&topic, CONTROL, &replicas.control, &reader);
        let (reports, wanted) = (follower(&topic, REPORTS, &replicas.reports, &reader), replicas.wanted.subscribe());
        let reading = async move { _ = tokio::join!(control.run(), reports.run_on_demand(wanted)) };
        (Self { replicas, kafka: Some((topic, writer)) }, Box::pin(reading))
    }

    pub(crate) fn topic(&self) -> Option<&Topic> {
        self.kafka.as_ref().map(|(topic, _)| topic)
    }

    pub(crate) fn control(&self) -> watch::Receiver<Replica<Control>> {
        self.replicas.control.subscribe()
    }

    /// The reports are read from now on, until nobody has asked for some minutes.
    pub(crate) fn reports(&self) -> watch::Receiver<Replica<Reports>> {
        self.replicas.wanted.send_replace(Some(Instant::now()));
        self.replicas.reports.subscribe()
    }

    /// Writes in order, and waits until this process has read back what went to the control partition. Returns the
    /// offset after that.
    pub(crate) async fn write(&self, changes: Vec<Change>) -> Result<Offset, Answer> {
        let Some((topic, writer)) = &self.kafka else { return Ok(self.write_to_memory(&changes)) };
        let (unavailable, mut control) = (|text| Answer::new(Code::FleetUnavailable, text), self.control());
        if let Some(problem) = control.borrow().link.problem() {
            return Err(unavailable(problem.to_owned()));
        }
        let producer = writer.producer();
        let deliveries = Vec::from_iter(changes.into_iter().map(|change| producer.send(change.into_record(topic))));
        let mut next = Offset::default();
        for delivery in deliveries {
            let failed = |error| unavailable(format!("cannot write to the fleet's topic {topic}: {error}"));
            let delivered = delivery.await.map_err(failed)?;
            next = if delivered.partition() == CONTROL { delivered.offset().next() } else { next };
        }
        // It is stored, whether or not it comes back.
        _ = tokio::time::timeout(TIMEOUT, control.wait_for(|control| control.next >= next)).await;
        Ok(next)
    }

    fn write_to_memory(&self, changes: &[Change]) -> Offset {
        let (reports, control): (Vec<_>, Vec<_>) = changes.iter().partition(|change| change.is_report());
        self.replicas.reports.send_modify(|replica| reports.iter().for_each(|change| replica.append(change)));
        self.replicas
            .control
            .send_if_modified(|replica| control.iter().map(|change| replica.append(change)).count() > 0);
        self.replicas.control.borrow().next
    }

    /// Drops what is still unacknowledged.
    pub(crate) fn close(&self) {
        self.kafka.iter().for_each(|(_, writer)| _ = writer.close(Instant::now()));
    }
}
