//! Members of a group inside the test's process, and handlers that many tests use.

use std::ops::Range;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Handle, PartitionState, PartitionStatus, Running};
use karafka_tests::{Entry, Fixture, Gate, Journal, Log, eventually, until_eq};

pub(crate) const HOUR: Duration = Duration::from_secs(3600);

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Cooperative,
    Eager,
    Kip848,
}

impl Protocol {
    pub(crate) const ALL: [Self; 3] = [Self::Cooperative, Self::Eager, Self::Kip848];

    pub(crate) fn app(self, fixture: &Fixture) -> AppBuilder {
        // A session outlasts a test's patience, so a member that leaves without telling the group fails the test.
        let classic = fixture.app().consumer_kafka("session.timeout.ms", 200_000);
        match self {
            Self::Cooperative => classic,
            Self::Eager => classic.consumer_kafka("partition.assignment.strategy", "range"),
            Self::Kip848 => fixture.app_of_kip_848(),
        }
    }

    /// An app that the group soon gives up on, if it falls silent or stops polling.
    pub(crate) fn impatient_app(self, fixture: &Fixture) -> AppBuilder {
        let app = self.app(fixture).consumer_kafka("max.poll.interval.ms", 3000);
        if self == Self::Kip848 && karafka_tests::older_release().is_none() {
            app
        } else {
            app.consumer_kafka("session.timeout.ms", 3000)
        }
    }
}

/// Makes a test for each group protocol out of an `async fn(Protocol)`.
macro_rules! under_each_protocol {
    ($scenario:ident) => {
        mod $scenario {
            $crate::support::under_each_protocol!($scenario, cooperative, Cooperative);
            $crate::support::under_each_protocol!($scenario, eager, Eager);
            $crate::support::under_each_protocol!($scenario, kip_848, Kip848);
        }
    };
    ($scenario:ident, $name:ident, $protocol:ident) => {
        #[tokio::test(flavor = "multi_thread")]
        #[ignore = "needs Java; run tests/run"]
        async fn $name() {
            super::$scenario($crate::support::Protocol::$protocol).await;
        }
    };
}
pub(crate) use under_each_protocol;

/// A running app, and its events.
pub(crate) struct Member {
    pub(crate) running: Running,
    pub(crate) handle: Handle,
    pub(crate) journal: Journal,
}

impl Member {
    pub(crate) async fn start(app: AppBuilder, route: Route) -> Self {
        let journal = Journal::default();
        let running = app.route(route).observer(journal.clone()).build().unwrap().start().await.unwrap();
        Self { handle: running.handle(), running, journal }
    }

    /// Waits until it owns so many partitions, and returns their numbers.
    pub(crate) async fn owns(&self, count: usize) -> Vec<i32> {
        let owned = async || Some(self.journal.assignment()).filter(|owned| owned.len() == count);
        let owned = eventually(&format!("an assignment of {count} partitions"), owned).await;
        owned.iter().map(|partition| partition.partition().get()).collect()
    }

    /// Waits until a partition is in a state.
    pub(crate) async fn reaches(&self, partition: i32, state: PartitionState) -> PartitionStatus {
        let wanted = |status: &PartitionStatus| status.partition.partition() == partition && status.state == state;
        let look = async || self.handle.status().await.partitions.into_iter().find(wanted);
        eventually(&format!("partition {partition} to be {state:?}"), look).await
    }

    /// Stops it, which must go well, and returns its events.
    pub(crate) async fn stop(self) -> Journal {
        self.running.stop().await.unwrap();
        self.journal
    }
}

/// For each partition that was taken away, whether it was lost.
pub(crate) fn revocations(journal: &Journal) -> Vec<bool> {
    journal.pick(|entry| if let Entry::Revoked { lost, .. } = entry { Some(*lost) } else { None })
}

pub(crate) async fn commit_reaches(fixture: &Fixture, partition: i32, offset: i64) {
    until_eq(&format!("the commit of partition {partition}"), Some(offset), || fixture.committed(partition)).await;
}

pub(crate) fn offsets(range: Range<i64>) -> Vec<i64> {
    range.collect()
}

/// The messages that handlers have noted, in order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Seen(Log<(i32, i64)>);

impl Seen {
    pub(crate) fn note(&self, message: &Message) {
        self.0.push((message.partition().get(), message.offset().get()));
    }

    pub(crate) fn of(&self, partition: i32) -> Vec<i64> {
        self.0.pick(|(which, offset)| (*which == partition).then_some(*offset))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// A route that notes each message.
    pub(crate) fn route(&self, topic: &str) -> Route {
        Route::each_with(topic, self.clone(), |seen: Self, message: Message, _| async move {
            seen.note(&message);
            Ok(())
        })
    }

    /// A route that notes each message, and then waits at one offset for a gate.
    pub(crate) fn gated_route(&self, topic: &str, offset: i64, gate: &Gate) -> Route {
        let handler = move |(seen, gate): (Self, Gate), message: Message, _| async move {
            seen.note(&message);
            if message.offset() == offset {
                gate.pass().await;
            }
            Ok(())
        };
        Route::each_with(topic, (self.clone(), gate.clone()), handler)
    }

    /// Requires that each partition's first `count` messages were noted once, in order.
    #[track_caller]
    pub(crate) fn assert_once_each(&self, partitions: i32, count: i64) {
        for partition in 0..partitions {
            let seen = self.of(partition);
            let stray = seen.iter().zip(0..).find(|(seen, wanted)| *seen != wanted);
            assert_eq!(stray, None, "partition {partition}: the offset seen, and the one that was due");
            assert_eq!(seen.len() as i64, count, "messages seen of partition {partition}");
        }
    }
}
