//! Requests about topics.
//!
//! Each call copies its arguments. Each `read` function gets a live event of the type named beside
//! it, and copies all that it takes from it.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_admin_op_t::*;

use super::{
    NativeAdmin, NativeBox, Pending, RawEvent, ReplyPath, Sent, elements, offsets_of, only, with_error_buffer,
};
use crate::kafka::cluster::{ConfigChange, PartitionInfo, TopicConfig, TopicInfo, TopicSpec};
use crate::kafka::ffi::list::List;
use crate::kafka::ffi::{
    c_string, check, configs, error_of, metadata, metadata_refresh, millis, offsets, rd_kafka_ConfigResource_error,
    read_error, spawn_thread, sys, take_error, text,
};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{BrokerId, Offset, Partition, Topic, TopicPartition};

// These return numbers from a broker, which the bindings' enums may lack.
unsafe extern "C" {
    fn rd_kafka_ConfigEntry_source(entry: *const sys::rd_kafka_ConfigEntry_t) -> c_int;
    fn rd_kafka_topic_result_error(result: *const sys::rd_kafka_topic_result_t) -> c_int;
}

const SET_ON_THE_TOPIC: c_int = sys::rd_kafka_ConfigSource_t::RD_KAFKA_CONFIG_SOURCE_DYNAMIC_TOPIC_CONFIG as c_int;

impl NativeAdmin {
    /// librdkafka lists topics only in a blocking call, so this runs on a thread. The call can't be interrupted, so
    /// it is retried with doubling timeouts, until it succeeds or the client has been dropped.
    pub(crate) fn topic_names(&self) -> Sent<Vec<Topic>> {
        let (sender, answer) = crossbeam_channel::bounded(1);
        let (client, on_ready) = (Arc::downgrade(&self.handle), Arc::clone(&self.on_ready));
        let work = move || {
            let mut timeout = Duration::from_secs(1);
            while let Some(client) = client.upgrade() {
                let topics = metadata::topics(&client, millis(timeout));
                match topics.map(|topics| topics.into_iter().map(|(topic, _)| topic).collect()) {
                    Err(error) if error.code().means_no_answer() => timeout = Self::LONGEST_WAIT.min(timeout * 2),
                    names => {
                        // The caller may have stopped waiting.
                        let _ = sender.send(names);
                        return on_ready();
                    }
                }
            }
        };
        spawn_thread("karafka-admin", work).map(|()| Pending(ReplyPath::Thread(answer)))
    }

    /// Topics that don't exist are left out. librdkafka rejects a duplicate name.
    pub(crate) fn describe_topics(&self, topics: &[Topic]) -> Sent<Vec<TopicInfo>> {
        unsafe fn read(event: RawEvent) -> Result<Vec<TopicInfo>, KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_DescribeTopics_result(event);
                let topics = elements(|count| sys::rd_kafka_DescribeTopics_result_topics(result, count));
                topics.into_iter().filter_map(|topic| read_topic(topic).transpose()).collect()
            }
        }
        let options = self.options(RD_KAFKA_ADMIN_OP_DESCRIBETOPICS)?;
        // SAFETY: the options and the queue are live, and the client's.
        unsafe { metadata_refresh::describe_topics(&self.handle, topics, options.0, self.answers.as_ptr()) }?;
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_DESCRIBETOPICS_RESULT, read)))
    }

    pub(crate) fn create_topic(&self, spec: &TopicSpec) -> Sent<()> {
        unsafe fn read(event: RawEvent) -> Result<(), KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_CreateTopics_result(event);
                outcome(only(|count| sys::rd_kafka_CreateTopics_result_topics(result, count))?)
            }
        }
        let (name, options) = (c_string(&spec.name)?, self.options(RD_KAFKA_ADMIN_OP_CREATETOPICS)?);
        let partitions = c_int::try_from(spec.partitions).unwrap_or(c_int::MAX);
        let replication = spec.replication.map_or(-1, c_int::from);
        // SAFETY: the new topic is ours, and copies the strings.
        unsafe {
            let mut topic = with_error_buffer(|errstr, size| {
                let topic = sys::rd_kafka_NewTopic_new(name.as_ptr(), partitions, replication, errstr, size);
                NativeBox::new(topic, sys::rd_kafka_NewTopic_destroy).ok()
            })?;
            for (name, value) in &spec.configs {
                let (name, value) = (c_string(name)?, c_string(value)?);
                check(sys::rd_kafka_NewTopic_set_config(topic.0, name.as_ptr(), value.as_ptr()) as i32)?;
            }
            sys::rd_kafka_CreateTopics(self.client(), &raw mut topic.0, 1, options.0, self.answers.as_ptr());
        }
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_CREATETOPICS_RESULT, read)))
    }

    pub(crate) fn delete_topic(&self, topic: &Topic) -> Sent<()> {
        unsafe fn read(event: RawEvent) -> Result<(), KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_DeleteTopics_result(event);
                outcome(only(|count| sys::rd_kafka_DeleteTopics_result_topics(result, count))?)
            }
        }
        let (name, options) = (c_string(topic)?, self.options(RD_KAFKA_ADMIN_OP_DELETETOPICS)?);
        // SAFETY: the request is ours, and copies the name.
        unsafe {
            let topic = sys::rd_kafka_DeleteTopic_new(name.as_ptr());
            let mut topic = NativeBox::new(topic, sys::rd_kafka_DeleteTopic_destroy)?;
            sys::rd_kafka_DeleteTopics(self.client(), &raw mut topic.0, 1, options.0, self.answers.as_ptr());
        }
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_DELETETOPICS_RESULT, read)))
    }

    pub(crate) fn grow_topic(&self, topic: &Topic, total: u32) -> Sent<()> {
        unsafe fn read(event: RawEvent) -> Result<(), KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_CreatePartitions_result(event);
                outcome(only(|count| sys::rd_kafka_CreatePartitions_result_topics(result, count))?)
            }
        }
        let (name, options) = (c_string(topic)?, self.options(RD_KAFKA_ADMIN_OP_CREATEPARTITIONS)?);
        // SAFETY: the request is ours, and copies the name.
        unsafe {
            let mut more = with_error_buffer(|errstr, size| {
                let more = sys::rd_kafka_NewPartitions_new(name.as_ptr(), total as usize, errstr, size);
                NativeBox::new(more, sys::rd_kafka_NewPartitions_destroy).ok()
            })?;
            sys::rd_kafka_CreatePartitions(self.client(), &raw mut more.0, 1, options.0, self.answers.as_ptr());
        }
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_CREATEPARTITIONS_RESULT, read)))
    }

    pub(crate) fn topic_configs(&self, topic: &Topic) -> Sent<BTreeMap<String, TopicConfig>> {
        unsafe fn read(event: RawEvent) -> Result<BTreeMap<String, TopicConfig>, KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_DescribeConfigs_result(event);
                let resource = only(|count| sys::rd_kafka_DescribeConfigs_result_resources(result, count))?;
                resource_outcome(resource)?;
                let config = |entry| {
                    let value = sys::rd_kafka_ConfigEntry_value(entry);
                    let value = (!value.is_null()).then(|| text(value));
                    let overridden = rd_kafka_ConfigEntry_source(entry) == SET_ON_THE_TOPIC;
                    (text(sys::rd_kafka_ConfigEntry_name(entry)), TopicConfig { value, overridden })
                };
                let entries = elements(|count| sys::rd_kafka_ConfigResource_configs(resource, count));
                Ok(entries.into_iter().map(config).collect())
            }
        }
        let (mut resource, options) = (resource(topic)?, self.options(RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS)?);
        // SAFETY: the client, the resource and the options are live.
        unsafe {
            sys::rd_kafka_DescribeConfigs(self.client(), &raw mut resource.0, 1, options.0, self.answers.as_ptr());
        }
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_DESCRIBECONFIGS_RESULT, read)))
    }

    pub(crate) fn alter_topic_configs(&self, topic: &Topic, changes: &[ConfigChange]) -> Sent<()> {
        use sys::rd_kafka_AlterConfigOpType_t::{
            RD_KAFKA_ALTER_CONFIG_OP_TYPE_DELETE as DELETE, RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET as SET,
        };
        unsafe fn read(event: RawEvent) -> Result<(), KafkaError> {
            // SAFETY: see the module's documentation.
            unsafe {
                let result = sys::rd_kafka_event_IncrementalAlterConfigs_result(event);
                resource_outcome(only(|count| sys::rd_kafka_IncrementalAlterConfigs_result_resources(result, count))?)
            }
        }
        let (mut resource, options) = (resource(topic)?, self.options(RD_KAFKA_ADMIN_OP_INCREMENTALALTERCONFIGS)?);
        for change in changes {
            let (name, value) = (c_string(&change.name)?, change.value.as_deref().map(c_string).transpose()?);
            let (operation, value) = value.as_ref().map_or((DELETE, ptr::null()), |value| (SET, value.as_ptr()));
            // SAFETY: the resource copies the strings, and a returned error is ours.
            unsafe {
                take_error(sys::rd_kafka_ConfigResource_add_incremental_config(
                    resource.0,
                    name.as_ptr(),
                    operation,
                    value,
                ))
            }?;
        }
        let answers = self.answers.as_ptr();
        // SAFETY: the client, the resource and the options are live.
        unsafe { sys::rd_kafka_IncrementalAlterConfigs(self.client(), &raw mut resource.0, 1, options.0, answers) };
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_INCREMENTALALTERCONFIGS_RESULT, read)))
    }

    /// Sends ListOffsets. Timestamp -2 means the log's start, and -1 its end. A partition with no message at or after
    /// the timestamp is left out.
    pub(crate) fn find_offsets(
        &self,
        partitions: &[TopicPartition],
        timestamp: i64,
        read_committed: bool,
    ) -> Sent<BTreeMap<TopicPartition, Offset>> {
        unsafe fn read(event: RawEvent) -> Result<BTreeMap<TopicPartition, Offset>, KafkaError> {
            // SAFETY: see the module's documentation.
            offsets_of(unsafe { offsets::read(event) })
        }
        let list = List::at(partitions.iter().map(|partition| (partition, timestamp)))?;
        let options = self.options(RD_KAFKA_ADMIN_OP_LISTOFFSETS)?;
        // SAFETY: the options and the queue are live, and the client's.
        unsafe { offsets::ask(&self.handle, &list, read_committed, options.0, self.answers.as_ptr()) }?;
        Ok(Pending(ReplyPath::Event(sys::RD_KAFKA_EVENT_LISTOFFSETS_RESULT, read)))
    }
}

fn resource(topic: &Topic) -> Result<NativeBox<sys::rd_kafka_ConfigResource_t>, KafkaError> {
    configs::new_resource(sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, topic)
}

// The functions below share one precondition: their argument is part of a live event.

unsafe fn read_topic(topic: *const sys::rd_kafka_TopicDescription_t) -> Result<Option<TopicInfo>, KafkaError> {
    // SAFETY: the shared precondition.
    unsafe {
        let name = Topic::from(text(sys::rd_kafka_TopicDescription_name(topic)));
        match read_error(sys::rd_kafka_TopicDescription_error(topic)) {
            Err(error) if error.code() == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => return Ok(None),
            other => other.map_err(|error| error.during(&name))?,
        }
        let id = |node| BrokerId::new(sys::rd_kafka_Node_id(node));
        let ids = |nodes: Vec<_>| nodes.into_iter().map(id).collect();
        let partition = |info| {
            let leader = sys::rd_kafka_TopicPartitionInfo_leader(info);
            PartitionInfo {
                partition: Partition::new(sys::rd_kafka_TopicPartitionInfo_partition(info)),
                leader: (!leader.is_null()).then(|| id(leader)),
                replicas: ids(elements(|count| sys::rd_kafka_TopicPartitionInfo_replicas(info, count))),
                in_sync: ids(elements(|count| sys::rd_kafka_TopicPartitionInfo_isr(info, count))),
            }
        };
        let infos = elements(|count| sys::rd_kafka_TopicDescription_partitions(topic, count));
        let mut partitions: Vec<_> = infos.into_iter().map(partition).collect();
        partitions.sort_by_key(|info| info.partition);
        Ok(Some(TopicInfo { name, partitions }))
    }
}

unsafe fn outcome(result: *const sys::rd_kafka_topic_result_t) -> Result<(), KafkaError> {
    // SAFETY: the shared precondition.
    unsafe { to_result(rd_kafka_topic_result_error(result), text(sys::rd_kafka_topic_result_error_string(result))) }
}

unsafe fn resource_outcome(resource: *const sys::rd_kafka_ConfigResource_t) -> Result<(), KafkaError> {
    // SAFETY: the shared precondition.
    unsafe {
        to_result(rd_kafka_ConfigResource_error(resource), text(sys::rd_kafka_ConfigResource_error_string(resource)))
    }
}

/// Prefers the broker's error message, which says more than the code.
fn to_result(code: c_int, message: String) -> Result<(), KafkaError> {
    match code {
        0 => Ok(()),
        _ if message.is_empty() => Err(error_of(code)),
        _ => Err(KafkaError::new(ErrorCode::new(code), message)),
    }
}
