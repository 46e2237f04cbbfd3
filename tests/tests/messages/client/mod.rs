//! The client on its own.

mod commits;
mod lifecycle;
mod polling;
mod steering;

use std::time::Duration;

use karafka_core::extension::Observe;
use karafka_core::{Client, ClientBuilder, Event, Message, Source, TopicPartition};
use karafka_tests::{Fixture, Journal, Log, TIMEOUT};

use crate::support::wait_until;

fn builder(fixture: &Fixture) -> ClientBuilder {
    let client = Client::builder(&fixture.group).brokers(fixture.kafka.brokers()).topic(&fixture.topic);
    client.max_wait_time(Duration::from_millis(100))
}

/// A member of a classic group that notices rebalances quickly.
fn member(fixture: &Fixture) -> ClientBuilder {
    builder(fixture).kafka("heartbeat.interval.ms", 100)
}

/// A client that owns the whole topic, and has been handed no message.
fn joined(fixture: &Fixture, client: ClientBuilder) -> (Client, Journal) {
    let journal = Journal::default();
    let client = client.observer(journal.clone()).build().unwrap();
    serve_until(&[&client], "the assignment", || client.assignment().len() == fixture.partitions as usize);
    (client, journal)
}

#[track_caller]
fn serve_until(clients: &[&Client], what: &str, mut holds: impl FnMut() -> bool) {
    wait_until(what, || {
        clients.iter().for_each(|client| client.events_poll().unwrap());
        holds()
    });
}

/// Adds a member beside the owner of two partitions. Returns it, and the partition that it took.
fn share(first: &Client, second: ClientBuilder) -> (Client, TopicPartition) {
    let second = second.build().unwrap();
    serve_until(&[first, &second], "a partition each", || {
        first.assignment().len() == 1 && second.assignment().len() == 1
    });
    let moved = second.assignment().remove(0);
    (second, moved)
}

/// Stops the second member, and waits until the first owns both partitions again.
fn take_back(first: &Client, second: &Client) {
    assert!(second.stop(TIMEOUT));
    serve_until(&[first], "both partitions", || first.assignment().len() == 2);
}

/// Polls until at least `count` messages have come.
#[track_caller]
pub(crate) fn take(client: &Client, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    wait_until("messages", || {
        messages.extend(client.batch_poll(|| false).unwrap());
        messages.len() >= count
    });
    messages
}

pub(crate) fn offsets<'a>(messages: impl IntoIterator<Item = &'a Message>) -> Vec<i64> {
    messages.into_iter().map(|message| message.offset().get()).collect()
}

fn of<'a>(partition: &TopicPartition, messages: &'a [Message]) -> Vec<&'a Message> {
    messages.iter().filter(|message| message.topic_partition() == partition).collect()
}

fn partition(fixture: &Fixture, number: i32) -> TopicPartition {
    TopicPartition::new(&fixture.topic, number)
}

/// Keeps how many messages each partition has prefetched, as of the last statistics.
#[derive(Clone, Default)]
struct Prefetched(Log<Vec<u64>>);

impl Prefetched {
    fn watching(&self, client: ClientBuilder) -> ClientBuilder {
        client.kafka("statistics.interval.ms", 20).observer(self.clone())
    }

    /// Serves events until every partition has `count` messages waiting.
    fn wait_for(&self, client: &Client, count: u64) {
        let enough = |counts: Vec<u64>| !counts.is_empty() && counts.iter().all(|waiting| *waiting >= count);
        serve_until(&[client], "prefetched messages", || self.0.all().pop().is_some_and(enough));
    }
}

impl Observe for Prefetched {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        if let Event::Statistics { statistics, .. } = event {
            self.0.push(statistics.partitions().iter().map(|figures| figures.prefetched_messages()).collect());
        }
    }
}
