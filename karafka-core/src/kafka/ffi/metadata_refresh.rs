//! Lists the cluster's topics, and describes some of them to notice deletion and recreation. The calls block.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::time::{Duration, Instant};

use super::objects::{NativeBox, call, elements, unexpected_result};
use super::{Handle, c_string, metadata, millis, read_error, sys, text};
use crate::kafka::client::backend::{MetadataQuery, TopicMetadata};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::failure::Failure;
use crate::model::message::{Topic, TopicId};
use crate::model::protocol::{Descriptions, TopicDescription};
use crate::model::subscription::SubscriptionGroup;

/// `group` has the patterns that a list of topics is filtered by.
pub(super) fn run(
    query: &MetadataQuery,
    group: &SubscriptionGroup,
    client: &Handle,
    deadline: Instant,
) -> Result<TopicMetadata, KafkaError> {
    let left = || deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
    let list = || {
        let all = metadata::topics(client, millis(left()))?;
        Failure::catch(|| all.into_iter().filter(|(topic, _)| group.matches(topic)).collect())
            .map_err(|panic| KafkaError::new(ErrorCode::FAILED, format!("a route's pattern {panic}")).into_fatal())
    };
    let listed = query.list.then(list).transpose()?;
    let timeout = left();
    let described = match &query.describe[..] {
        [] => BTreeMap::new(),
        topics => describe(client, topics, timeout).or_else(|error| match &query.unseen[..] {
            [] => Err(error),
            unseen => describe_without_ids(client, unseen, timeout),
        })?,
    };
    Ok(TopicMetadata { listed, described, cluster: cluster_id(client) })
}

/// Sends a DescribeTopics request. librdkafka rejects a duplicate name.
///
/// # Safety
/// The queue must be live and the client's, and so must the options, or null for the defaults.
pub(super) unsafe fn describe_topics(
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
        let all = NativeBox::new(all, sys::rd_kafka_TopicCollection_destroy)?;
        sys::rd_kafka_DescribeTopics(client.as_ptr(), all.0, options, answers);
    }
    Ok(())
}

/// DescribeTopics is the only librdkafka call that returns topic ids.
fn describe(client: &Handle, topics: &[Topic], timeout: Duration) -> Result<Descriptions, KafkaError> {
    let operation = sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
    // SAFETY: the event is read only as the type that it is, and copied before it is destroyed.
    unsafe {
        let answer =
            call(client, operation, timeout, |options, queue| describe_topics(client, topics, options, queue))?;
        let result = sys::rd_kafka_event_DescribeTopics_result(answer.0);
        if result.is_null() {
            return Err(unexpected_result());
        }
        let topics = elements(|count| sys::rd_kafka_DescribeTopics_result_topics(result, count));
        Ok(topics.into_iter().map(|at| (text(sys::rd_kafka_TopicDescription_name(at)).into(), read(at))).collect())
    }
}

/// librdkafka sends DescribeTopics only to the controller, which may be unreachable. Metadata goes to any broker.
fn describe_without_ids(client: &Handle, topics: &[Topic], timeout: Duration) -> Result<Descriptions, KafkaError> {
    let deadline = Instant::now() + timeout;
    let describe = |topic: &Topic| {
        let found = metadata::partitions(client, topic, millis(deadline.saturating_duration_since(Instant::now())));
        let answer = match found.map(|partitions| i32::try_from(partitions.len()).unwrap_or(i32::MAX)) {
            Ok(partitions) => Ok(Some(TopicDescription { id: None, partitions })),
            Err(error) if error.code().means_no_such_topic() => Ok(None),
            Err(error) if error.code() == ErrorCode::TOPIC_AUTHORIZATION => Err(error),
            Err(error) => return Err(error),
        };
        Ok((topic.clone(), answer))
    };
    topics.iter().map(describe).collect()
}

/// # Safety
/// `topic` must be part of a live event.
unsafe fn read(topic: *const sys::rd_kafka_TopicDescription_t) -> Result<Option<TopicDescription>, KafkaError> {
    // SAFETY: the caller's promise. The id is a field of the description, and so never null.
    unsafe {
        match read_error(sys::rd_kafka_TopicDescription_error(topic)) {
            Err(error) if error.code() == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => return Ok(None),
            other => other?,
        }
        let id = sys::rd_kafka_TopicDescription_topic_id(topic);
        let halves = [sys::rd_kafka_Uuid_most_significant_bits(id), sys::rd_kafka_Uuid_least_significant_bits(id)];
        let id = halves.into_iter().fold(0, |id, half| id << 64 | u128::from(half.cast_unsigned()));
        // A broker before Kafka 2.8 gives zero for every topic.
        let id = (id != 0).then_some(TopicId::new(id));
        let count = elements(|count| sys::rd_kafka_TopicDescription_partitions(topic, count)).len();
        Ok(Some(TopicDescription { id, partitions: i32::try_from(count).unwrap_or(i32::MAX) }))
    }
}

/// The cluster id from the last metadata response.
fn cluster_id(client: &Handle) -> Option<String> {
    // SAFETY: the client is live. The text is ours, and is freed after the copy.
    unsafe {
        let id = sys::rd_kafka_clusterid(client.as_ptr(), 0);
        let copy = (!id.is_null()).then(|| text(id));
        sys::rd_kafka_mem_free(client.as_ptr(), id.cast());
        copy
    }
}
