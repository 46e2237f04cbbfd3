//! Counts events through the `metrics` facade. Without a recorder it costs next to nothing.

use metrics::{counter, histogram};

use crate::events::{Event, Source};
use crate::extension::Observe;
use crate::message::TopicPartition;

pub(crate) struct Meters;

impl Observe for Meters {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        let group = || source.subscription_group().map_or("", |group| group.consumer_group()).to_owned();
        let labels = |partition: &TopicPartition| [("group", group()), ("topic", partition.topic().to_string())];
        match *event {
            Event::Handled { partition, offsets, .. } => {
                counter!("karafka_messages_handled_total", &labels(partition)).increment(offsets.len() as u64)
            }
            Event::JobEnded { partition, elapsed, .. } => {
                histogram!("karafka_job_duration_seconds", &labels(partition)).record(elapsed)
            }
            Event::DeadLettered { partition, .. } => {
                counter!("karafka_dead_letters_total", &labels(partition)).increment(1)
            }
            Event::Skipped { partition, .. } => {
                counter!("karafka_messages_skipped_total", &labels(partition)).increment(1)
            }
            Event::Error(error) => {
                counter!("karafka_errors_total", "group" => group(), "kind" => error.kind().as_str()).increment(1)
            }
            _ => {}
        }
    }
}
