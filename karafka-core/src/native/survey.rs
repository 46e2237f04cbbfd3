//! Asks the cluster which topics there are, and what has become of some. The calls block.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::time::{Duration, Instant};

use super::owned::{Owned, elements, garbled, options};
use super::{Handle, c_string, error_of, event, metadata, millis, read_error, sys, text};
use crate::error::{ErrorCode, KafkaError};
use crate::failure::Failure;
use crate::message::Topic;

/// How much longer than a request's own timeout its answer is waited for.
const GRACE: Duration = Duration::from_secs(1);

pub(crate) type Wanted = Box<dyn Fn(&Topic) -> bool + Send>;

pub(crate) struct Survey {
    /// Asks for a list of all the topics that this picks.
    pub(crate) list: Option<Wanted>,
    /// No name may come twice.
    pub(crate) describe: Vec<Topic>,
}

pub(crate) struct Findings {
    /// Each with its number of partitions.
    pub(crate) listed: Option<BTreeMap<Topic, i32>>,
    /// `None` for a topic that doesn't exist.
    pub(crate) described: BTreeMap<Topic, Result<Option<Description>, KafkaError>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Description {
    pub(crate) id: TopicId,
    pub(crate) partitions: i32,
}

/// Tells a topic from an earlier one of its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TopicId(i64, i64);

impl TopicId {
    /// What a broker before Kafka 2.8 gives for every topic.
    const UNKNOWN: Self = Self(0, 0);

    /// An upgrade of the cluster gives a topic an id, and doesn't make it another.
    pub(crate) fn is_other_than(self, other: Self) -> bool {
        self != other && self != Self::UNKNOWN && other != Self::UNKNOWN
    }
}

impl Survey {
    pub(super) fn carry_out(&self, client: &Handle, deadline: Instant) -> Result<Findings, KafkaError> {
        let left = || deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        let list = |wanted: &Wanted| {
            let all = metadata::topics(client, millis(left()))?;
            Failure::catch(|| all.into_iter().filter(|(topic, _)| wanted(topic)).collect())
                .map_err(|panic| KafkaError::new(ErrorCode::FAILED, format!("a route's pattern {panic}")).into_fatal())
        };
        let listed = self.list.as_ref().map(list).transpose()?;
        let described =
            if self.describe.is_empty() { BTreeMap::new() } else { describe(client, &self.describe, left())? };
        Ok(Findings { listed, described })
    }
}

/// Sends a request to describe topics. No name may come twice.
///
/// # Safety
/// The queue must be live and the client's, and so must the options, or null for the defaults.
pub(super) unsafe fn ask_to_describe(
    client: &Handle,
    topics: &[Topic],
    options: *const sys::rd_kafka_AdminOptions_t,
    answers: *mut sys::rd_kafka_queue_t,
) -> Result<(), KafkaError> {
    let names = topics.iter().map(|topic| c_string(topic)).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the caller's promise. The names outlive the collection, which is ours and is copied.
    unsafe {
        let all = sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let all = Owned::new(all, sys::rd_kafka_TopicCollection_destroy).ok_or_else(garbled)?;
        sys::rd_kafka_DescribeTopics(client.as_ptr(), all.0, options, answers);
    }
    Ok(())
}

/// Only this request shows topics' ids.
fn describe(
    client: &Handle,
    topics: &[Topic],
    timeout: Duration,
) -> Result<BTreeMap<Topic, Result<Option<Description>, KafkaError>>, KafkaError> {
    let options = options(client, sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, timeout)?;
    // SAFETY: the queue and the event are ours, and a request keeps its queue alive by itself.
    // The event is read only as the type that it is, and copied before it is destroyed.
    unsafe {
        let answers = sys::rd_kafka_queue_new(client.as_ptr());
        let answers = Owned::new(answers, sys::rd_kafka_queue_destroy).ok_or_else(garbled)?;
        ask_to_describe(client, topics, options.0, answers.0)?;
        let answer = sys::rd_kafka_queue_poll(answers.0, millis(timeout + GRACE));
        let answer =
            Owned::new(answer, sys::rd_kafka_event_destroy).ok_or_else(|| error_of(ErrorCode::TIMED_OUT.get()))?;
        event::error(answer.0)?;
        let result = sys::rd_kafka_event_DescribeTopics_result(answer.0);
        if result.is_null() {
            return Err(garbled());
        }
        let topics = elements(|count| sys::rd_kafka_DescribeTopics_result_topics(result, count));
        Ok(topics.into_iter().map(|at| (text(sys::rd_kafka_TopicDescription_name(at)).into(), read(at))).collect())
    }
}

/// # Safety
/// `topic` must be part of a live event.
unsafe fn read(topic: *const sys::rd_kafka_TopicDescription_t) -> Result<Option<Description>, KafkaError> {
    // SAFETY: the caller's promise. The id is a field of the description, and so never null.
    unsafe {
        match read_error(sys::rd_kafka_TopicDescription_error(topic)) {
            Err(error) if error.code() == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => return Ok(None),
            other => other?,
        }
        let id = sys::rd_kafka_TopicDescription_topic_id(topic);
        let id = TopicId(sys::rd_kafka_Uuid_most_significant_bits(id), sys::rd_kafka_Uuid_least_significant_bits(id));
        let count = elements(|count| sys::rd_kafka_TopicDescription_partitions(topic, count)).len();
        Ok(Some(Description { id, partitions: i32::try_from(count).unwrap_or(i32::MAX) }))
    }
}

#[cfg(test)]
mod tests {
    use super::TopicId;

    #[test]
    fn a_topic_that_gains_or_loses_its_id_is_the_same_topic() {
        let (first, second) = (TopicId(1, 2), TopicId(1, 3));
        assert!(first.is_other_than(second) && !first.is_other_than(first));
        assert!(!TopicId::UNKNOWN.is_other_than(first) && !first.is_other_than(TopicId::UNKNOWN));
    }
}
