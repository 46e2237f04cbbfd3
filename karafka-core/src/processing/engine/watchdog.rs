//! Once a second, refreshes partitions' end offsets and checks for stalls. It sets no deadline, so it never wakes
//! an idle listener.

use std::time::Duration;

use litemap::LiteMap;

use super::Engine;
use crate::kafka::client::LONGEST_LIST;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::TopicPartition;
use crate::model::protocol::Answers;
use crate::telemetry::events::OffsetQuery;

const INTERVAL: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn watch_partitions(&mut self) {
        let now = self.env.instant();
        if now < self.next_watch {
            return;
        }
        self.next_watch = now + INTERVAL;
        self.end_idle_outages();
        self.remind_of_outages();
        let mut requests = LiteMap::<_, Vec<_>>::new();
        for (id, entry) in &mut self.partitions {
            entry.processor.check_for_stall(self.backpressure.status(*id), &self.env);
            self.dirty.extend(entry.processor.store_deadline(self.env.now).filter(|at| *at <= now).map(|_| *id));
            if let Some(request) = entry.processor.ask_for_end_if_due(now) {
                requests.entry(request).or_default().push(entry.processor.partition().clone());
            }
        }
        let lists = requests.values().flat_map(|partitions| partitions.chunks(LONGEST_LIST));
        lists.for_each(|partitions| self.env.ask_for_ends(partitions.to_vec(), None));
    }

    /// The answer to an observer's query also updates the partitions' end offsets, which delays their next query.
    pub(super) fn ends_found(&mut self, partitions: &[TopicPartition], asker: Option<OffsetQuery>, answers: &Answers) {
        let missing = || KafkaError::new(ErrorCode::FAILED, "the broker gave no end offset");
        for partition in partitions {
            let Some(entry) = self.names.get(partition).and_then(|id| self.partitions.get_mut(id)) else { continue };
            let end = answers.offset_of(partition).and_then(|end| end.ok_or_else(missing));
            entry.processor.end_found(end, &self.env);
        }
        asker.into_iter().for_each(|query| query.answer(|partition| answers.offset_of(partition), &self.env.source));
    }
}
