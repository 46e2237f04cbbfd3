//! The producer's transactional calls, which block.

use std::ptr;
use std::time::Duration;

use super::list::List;
use super::{NativeProducer, c_string, millis, sys, take_error};
use crate::producer::{GroupCommit, Step, StepError};

impl NativeProducer {
    /// Runs one step of a transaction. Another thread must poll the producer's events meanwhile.
    pub(crate) fn take(&self, step: &Step, timeout: Duration) -> Result<(), StepError> {
        let (client, timeout) = (self.handle().as_ptr(), millis(timeout));
        // SAFETY: the client is live, and a returned error is ours.
        unsafe {
            classify(match step {
                Step::Init => sys::rd_kafka_init_transactions(client, timeout),
                Step::Begin => sys::rd_kafka_begin_transaction(client),
                Step::Offer(commit) => return self.send_offsets(commit, timeout),
                Step::Commit => sys::rd_kafka_commit_transaction(client, timeout),
                Step::Abort => sys::rd_kafka_abort_transaction(client, timeout),
            })
        }
    }

    fn send_offsets(&self, GroupCommit { member, commits }: &GroupCommit, timeout: i32) -> Result<(), StepError> {
        let list = List::of_commits(commits).map_err(StepError::Abortable)?;
        let name = |text: &str| c_string(text).map_err(StepError::Abortable);
        let (group, id) = (name(&member.group)?, name(&member.member_id)?);
        let instance = member.instance_id.as_deref().map(name).transpose()?;
        // SAFETY: each call copies its arguments, the metadata is ours, and so is a returned error. The metadata is
        // built from its fields, because librdkafka can't deserialise one whose names aren't ASCII.
        unsafe {
            let instance = instance.as_ref().map_or(ptr::null(), |instance| instance.as_ptr());
            let metadata = sys::rd_kafka_consumer_group_metadata_new_with_genid(
                group.as_ptr(),
                member.generation,
                id.as_ptr(),
                instance,
            );
            let error =
                sys::rd_kafka_send_offsets_to_transaction(self.handle().as_ptr(), list.as_ptr(), metadata, timeout);
            sys::rd_kafka_consumer_group_metadata_destroy(metadata);
            classify(error)
        }
    }
}

/// # Safety
/// `error` must be null or an error object that the caller owns.
unsafe fn classify(error: *mut sys::rd_kafka_error_t) -> Result<(), StepError> {
    // SAFETY: the caller's promise. These accessors accept null.
    unsafe {
        let kind = match () {
            () if sys::rd_kafka_error_is_fatal(error) != 0 => StepError::Fatal,
            () if sys::rd_kafka_error_txn_requires_abort(error) != 0 => StepError::Abortable,
            () if sys::rd_kafka_error_is_retriable(error) != 0 => StepError::Retriable,
            () => StepError::Fatal,
        };
        take_error(error).map_err(kind)
    }
}
