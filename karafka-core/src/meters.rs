//! Counts events through the `metrics` facade. Without a recorder it costs next to nothing.

use metrics::{Counter, Histogram, counter, histogram};

use crate::events::{Event, Source};
use crate::extension::Observe;
use crate::message::{Topic, TopicPartition};
use crate::routing::SubscriptionGroup;

/// Looked up once, since a route with parallel keys may end a hundred thousand jobs a second.
struct TopicMeters {
    topic: Topic,
    handled: Counter,
    job_time: Histogram,
    dead_letters: Counter,
    skipped: Counter,
}

/// The meters of one subscription group.
pub(crate) struct Meters {
    group: String,
    topics: Vec<TopicMeters>,
}

impl Meters {
    pub(crate) fn new(group: &SubscriptionGroup) -> Self {
        let of_topic = |topic: &Topic| {
            let labels = [("group", group.consumer_group().to_owned()), ("topic", topic.to_string())];
            TopicMeters {
                topic: topic.clone(),
                handled: counter!("karafka_messages_handled_total", &labels),
                job_time: histogram!("karafka_job_duration_seconds", &labels),
                dead_letters: counter!("karafka_dead_letters_total", &labels),
                skipped: counter!("karafka_messages_skipped_total", &labels),
            }
        };
        Self { group: group.consumer_group().to_owned(), topics: group.topics().iter().map(of_topic).collect() }
    }

    fn with(&self, partition: &TopicPartition, record: impl FnOnce(&TopicMeters)) {
        if let Some(meters) = self.topics.iter().find(|meters| meters.topic == *partition.topic()) {
            record(meters);
        }
    }
}

impl Observe for Meters {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        match *event {
            Event::Handled { partition, offsets, .. } => {
                self.with(partition, |meters| meters.handled.increment(offsets.len() as u64))
            }
            Event::JobEnded { partition, elapsed, .. } => {
                self.with(partition, |meters| meters.job_time.record(elapsed))
            }
            Event::DeadLettered { partition, .. } => self.with(partition, |meters| meters.dead_letters.increment(1)),
            Event::Skipped { partition, .. } => self.with(partition, |meters| meters.skipped.increment(1)),
            Event::Error(error) => {
                counter!("karafka_errors_total", "group" => self.group.clone(), "kind" => error.kind().as_str())
                    .increment(1)
            }
            _ => {}
        }
    }
}
