//! Lists the cluster's topics, and describes some of them to notice deletion and recreation. The calls block.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::NativeEvent;
use super::objects::{NativeBox, Options, elements};
use super::queue::Queue;
use super::{Handle, c_string, error_of, metadata, millis, read_error, sys, text};
use crate::kafka::client::backend::{MetadataQuery, TopicMetadata};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::failure::Failure;
use crate::model::message::{Topic, TopicId};
use crate::model::protocol::{Descriptions, TopicDescription};
use crate::model::subscription::SubscriptionGroup;

/// A topic's name, and its description: `None` if it doesn't exist.
type Described<T> = (Topic, Result<Option<T>, KafkaError>);

/// `group` has the patterns that a list of topics is filtered by.
pub(super) fn run(
    query: &MetadataQuery,
    group: &SubscriptionGroup,
    client: &Arc<Handle>,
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
pub(super) fn describe_topics(answers: &Queue, topics: &[Topic], options: Option<&Options>) -> Result<(), KafkaError> {
    let names = topics.iter().map(|topic| c_string(topic)).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    let options = options.map_or(std::ptr::null_mut(), |options| options.0);
    // SAFETY: null options are the defaults. The names outlive the collection, which is ours and is copied.
    unsafe {
        let all = sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let all = NativeBox::new(all, sys::rd_kafka_TopicCollection_destroy)?;
        sys::rd_kafka_DescribeTopics(answers.client.as_ptr(), all.0, options, answers.as_ptr());
    }
    Ok(())
}

/// Each topic in a DescribeTopics result, copied by `read`. That is given a live description of a topic that exists.
pub(super) fn read_topics<T>(
    event: &NativeEvent,
    read: impl Fn(*const sys::rd_kafka_TopicDescription_t) -> T,
) -> Result<Vec<Described<T>>, KafkaError> {
    // SAFETY: the accessors are this request's, and all that is read is part of the event.
    unsafe {
        let copy = |topic| {
            let description = match read_error(sys::rd_kafka_TopicDescription_error(topic)) {
                Err(error) if error.code() == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => Ok(None),
                outcome => outcome.map(|()| Some(read(topic))),
            };
            (text(sys::rd_kafka_TopicDescription_name(topic)).into(), description)
        };
        let all =
            event.results(sys::rd_kafka_event_DescribeTopics_result, sys::rd_kafka_DescribeTopics_result_topics)?;
        Ok(all.into_iter().map(copy).collect())
    }
}

/// DescribeTopics is the only librdkafka call that returns topic ids.
fn describe(client: &Arc<Handle>, topics: &[Topic], timeout: Duration) -> Result<Descriptions, KafkaError> {
    /// How long to wait beyond the request's own timeout, so that librdkafka's error arrives first.
    const GRACE: Duration = Duration::from_secs(1);

    // SAFETY: the queue is ours, and a request keeps its queue alive by itself.
    let answers = unsafe { Queue::new(client, sys::rd_kafka_queue_new(client.as_ptr()), Arc::new(|| {})) }?;
    let options = answers.options(sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, timeout, 0)?;
    describe_topics(&answers, topics, Some(&options))?;
    let event =
        NativeEvent::next(&answers, millis(timeout + GRACE)).ok_or_else(|| error_of(ErrorCode::TIMED_OUT.get()))?;
    // SAFETY: the description is live. The id is a field of it, and so never null.
    let described = read_topics(&event, |topic| unsafe {
        let id = sys::rd_kafka_TopicDescription_topic_id(topic);
        let halves = [sys::rd_kafka_Uuid_most_significant_bits(id), sys::rd_kafka_Uuid_least_significant_bits(id)];
        let id = halves.into_iter().fold(0, |id, half| id << 64 | u128::from(half.cast_unsigned()));
        // A broker before Kafka 2.8 gives zero for every topic.
        let id = (id != 0).then_some(TopicId::new(id));
        let count = elements(topic, sys::rd_kafka_TopicDescription_partitions).len();
        TopicDescription { id, partitions: i32::try_from(count).unwrap_or(i32::MAX) }
    })?;
    Ok(described.into_iter().collect())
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
