//! Requests about topics.
//!
//! Each call copies its arguments, which are live and ours. Each result is read with its own request's accessors, and
//! all that is taken from it is copied.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_admin_op_t::*;

use super::{LIBRDKAFKA_TIMEOUT, NativeAdmin, Offsets, Pending, ReplyPath, Sent, offsets_of, pending};
use crate::kafka::cluster::{ConfigChange, PartitionInfo, TopicConfig, TopicInfo, TopicSpec};
use crate::kafka::ffi::list::List;
use crate::kafka::ffi::objects::{NativeBox, elements};
use crate::kafka::ffi::{
    c_string, check, check_with_message, configs, metadata, metadata_refresh, millis, offsets, spawn_thread, sys,
    take_error, text, with_error_buffer,
};
use crate::model::error::KafkaError;
use crate::model::message::{BrokerId, Partition, Topic, TopicPartition};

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
        let (client, on_ready) = (Arc::downgrade(self.handle()), Arc::clone(&self.on_ready));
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
        let options = self.options(RD_KAFKA_ADMIN_OP_DESCRIBETOPICS)?;
        metadata_refresh::describe_topics(&self.answers, topics, Some(&options))?;
        pending(|event| {
            let mut infos = Vec::new();
            // SAFETY: each description is part of the event.
            for (name, found) in metadata_refresh::read_topics(event, |topic| unsafe { partitions_of(topic) })? {
                let partitions = found.map_err(|error| error.during(&name))?;
                infos.extend(partitions.map(|partitions| TopicInfo { name, partitions }));
            }
            Ok(infos)
        })
    }

    pub(crate) fn create_topic(&self, spec: &TopicSpec) -> Sent<()> {
        let (name, options) = (c_string(&spec.name)?, self.options(RD_KAFKA_ADMIN_OP_CREATETOPICS)?);
        let partitions = c_int::try_from(spec.partitions).unwrap_or(c_int::MAX);
        let replication = spec.replication.map_or(-1, c_int::from);
        // SAFETY: see the module's documentation.
        unsafe {
            let topic = with_error_buffer(|errstr, size| {
                let topic = sys::rd_kafka_NewTopic_new(name.as_ptr(), partitions, replication, errstr, size);
                NativeBox::new(topic, sys::rd_kafka_NewTopic_destroy).ok()
            })?;
            for (name, value) in &spec.configs {
                let (name, value) = (c_string(name)?, c_string(value)?);
                check(sys::rd_kafka_NewTopic_set_config(topic.0, name.as_ptr(), value.as_ptr()) as i32)?;
            }
            self.answers.send(sys::rd_kafka_CreateTopics, topic, &options);
            pending(|event| {
                outcome(event.only(sys::rd_kafka_event_CreateTopics_result, sys::rd_kafka_CreateTopics_result_topics)?)
            })
        }
    }

    pub(crate) fn delete_topic(&self, topic: &Topic) -> Sent<()> {
        let (name, options) = (c_string(topic)?, self.options(RD_KAFKA_ADMIN_OP_DELETETOPICS)?);
        // SAFETY: see the module's documentation.
        unsafe {
            let topic =
                NativeBox::new(sys::rd_kafka_DeleteTopic_new(name.as_ptr()), sys::rd_kafka_DeleteTopic_destroy)?;
            self.answers.send(sys::rd_kafka_DeleteTopics, topic, &options);
            pending(|event| {
                outcome(event.only(sys::rd_kafka_event_DeleteTopics_result, sys::rd_kafka_DeleteTopics_result_topics)?)
            })
        }
    }

    pub(crate) fn grow_topic(&self, topic: &Topic, total: u32) -> Sent<()> {
        let (name, options) = (c_string(topic)?, self.options(RD_KAFKA_ADMIN_OP_CREATEPARTITIONS)?);
        // SAFETY: see the module's documentation.
        unsafe {
            let more = with_error_buffer(|errstr, size| {
                let more = sys::rd_kafka_NewPartitions_new(name.as_ptr(), total as usize, errstr, size);
                NativeBox::new(more, sys::rd_kafka_NewPartitions_destroy).ok()
            })?;
            self.answers.send(sys::rd_kafka_CreatePartitions, more, &options);
            pending(|event| {
                let topics = sys::rd_kafka_CreatePartitions_result_topics;
                outcome(event.only(sys::rd_kafka_event_CreatePartitions_result, topics)?)
            })
        }
    }

    pub(crate) fn topic_configs(&self, topic: &Topic) -> Sent<BTreeMap<String, TopicConfig>> {
        configs::ask(&self.answers, configs::resource(configs::TOPIC, topic)?, LIBRDKAFKA_TIMEOUT, 0)?;
        pending(|event| {
            // SAFETY: each entry is part of the event.
            let config = |(name, entry)| unsafe {
                let value = sys::rd_kafka_ConfigEntry_value(entry);
                let overridden = rd_kafka_ConfigEntry_source(entry) == SET_ON_THE_TOPIC;
                (name, TopicConfig { value: (!value.is_null()).then(|| text(value)), overridden })
            };
            Ok(configs::entries(event)?.into_iter().map(config).collect())
        })
    }

    pub(crate) fn alter_topic_configs(&self, topic: &Topic, changes: &[ConfigChange]) -> Sent<()> {
        use sys::rd_kafka_AlterConfigOpType_t::{
            RD_KAFKA_ALTER_CONFIG_OP_TYPE_DELETE as DELETE, RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET as SET,
        };
        let resource = configs::resource(configs::TOPIC, topic)?;
        let options = self.options(RD_KAFKA_ADMIN_OP_INCREMENTALALTERCONFIGS)?;
        // SAFETY: see the module's documentation. A returned error is ours.
        unsafe {
            for change in changes {
                let (name, value) = (c_string(&change.name)?, change.value.as_deref().map(c_string).transpose()?);
                let (kind, value) = value.as_ref().map_or((DELETE, ptr::null()), |value| (SET, value.as_ptr()));
                take_error(sys::rd_kafka_ConfigResource_add_incremental_config(
                    resource.0,
                    name.as_ptr(),
                    kind,
                    value,
                ))?;
            }
            self.answers.send(sys::rd_kafka_IncrementalAlterConfigs, resource, &options);
            pending(|event| {
                let resources = sys::rd_kafka_IncrementalAlterConfigs_result_resources;
                configs::outcome(event.only(sys::rd_kafka_event_IncrementalAlterConfigs_result, resources)?)
            })
        }
    }

    /// Sends ListOffsets. Timestamp -2 means the log's start, and -1 its end. A partition with no message at or after
    /// the timestamp is left out.
    pub(crate) fn find_offsets(&self, of: &[TopicPartition], timestamp: i64, read_committed: bool) -> Sent<Offsets> {
        let list = List::at(of.iter().map(|partition| (partition, timestamp)))?;
        offsets::ask(&self.answers, &list, read_committed, LIBRDKAFKA_TIMEOUT, 0)?;
        pending(|event| offsets_of(offsets::read(event)?))
    }
}

// The functions below share one precondition: their argument is part of a live event.

unsafe fn partitions_of(topic: *const sys::rd_kafka_TopicDescription_t) -> Vec<PartitionInfo> {
    // SAFETY: the shared precondition.
    unsafe {
        let id = |node| BrokerId::new(sys::rd_kafka_Node_id(node));
        let ids = |nodes: Vec<_>| nodes.into_iter().map(id).collect();
        let partition = |info| {
            let leader = sys::rd_kafka_TopicPartitionInfo_leader(info);
            PartitionInfo {
                partition: Partition::new(sys::rd_kafka_TopicPartitionInfo_partition(info)),
                leader: (!leader.is_null()).then(|| id(leader)),
                replicas: ids(elements(info, sys::rd_kafka_TopicPartitionInfo_replicas)),
                in_sync: ids(elements(info, sys::rd_kafka_TopicPartitionInfo_isr)),
            }
        };
        let infos = elements(topic, sys::rd_kafka_TopicDescription_partitions);
        let mut partitions: Vec<_> = infos.into_iter().map(partition).collect();
        partitions.sort_by_key(|info| info.partition);
        partitions
    }
}

unsafe fn outcome(result: *const sys::rd_kafka_topic_result_t) -> Result<(), KafkaError> {
    // SAFETY: the shared precondition.
    unsafe {
        check_with_message(rd_kafka_topic_result_error(result), text(sys::rd_kafka_topic_result_error_string(result)))
    }
}
