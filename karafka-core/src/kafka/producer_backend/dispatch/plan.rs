//! Chooses a record's client, codec and partition, so that its batch fits the topic.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Dispatcher, GRACE};
use crate::kafka::ffi::spawn_thread;
use crate::kafka::producer_backend::Shared;
use crate::kafka::producer_backend::client::Profile;
use crate::kafka::producer_backend::codec::Codec;
use crate::kafka::producer_backend::limits::Fit;
use crate::kafka::producer_backend::settings::Settings;
use crate::kafka::producer_backend::topic::{PartitionCount, Waiting};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::Partition;
use crate::producer::Record;

/// How long a topic's first records wait for its limit.
const LIMIT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct SendPlan {
    pub(super) profile: Profile,
    pub(super) codec: Codec,
    pub(super) fit: Fit,
    pub(super) partition: Option<Partition>,
}

impl Dispatcher {
    /// How to produce a record, or `None` if it must wait.
    pub(super) fn plan(
        &mut self,
        index: usize,
        send: &Waiting,
        now: Instant,
        shared: &Arc<Shared>,
    ) -> Result<Option<SendPlan>, KafkaError> {
        let settings = &shared.settings;
        let Some(mut fit) = self.fit(index, &send.record, now, shared)? else { return Ok(None) };
        fit.oversized |= send.codec > Codec::Configured;
        let codec =
            send.codec.max(if fit.needs_compression && !settings.compresses { Codec::Gzip } else { Codec::Configured });
        let (profile, codec, batch_size) = if settings.is_transactional {
            (Profile::Configured, self.fix_codec(index, codec, shared)?, settings.batch_size)
        } else if codec > Codec::Configured {
            (Profile::Compressing(codec), codec, settings.batch_size)
        } else if fit.batch < settings.batch_size {
            // Powers of two keep the clients few, however many limits there are.
            let batch_size = 1 << fit.batch.max(1).ilog2();
            (Profile::SmallBatches(batch_size), codec, batch_size)
        } else {
            (Profile::Configured, codec, settings.batch_size)
        };
        if !self.topics[index].may_produce(send.record.wire_size(), fit, profile, batch_size) {
            return Ok(None);
        }
        let partition = match (send.record.chosen_affinity(), self.topics[index].partitions) {
            (None, _) => send.record.chosen_partition(),
            (Some(affinity), PartitionCount::Known(count)) => Some(Partition::new((affinity % count).cast_signed())),
            (Some(_), PartitionCount::Asked) => return Ok(None),
            (Some(_), PartitionCount::Unknown) => return self.count_partitions(index, profile, shared).map(|()| None),
        };
        Ok(Some(SendPlan { profile, codec, fit, partition }))
    }

    /// librdkafka scatters records without a key over the partitions, which loses their order, and its partitioners
    /// can't apply an [affinity](Record::affinity). So the producer counts the partitions and picks one itself. The
    /// lookup blocks, so it gets its own thread: the polling thread may have to refresh an OAuth token for it.
    fn count_partitions(&mut self, index: usize, profile: Profile, shared: &Arc<Shared>) -> Result<(), KafkaError> {
        let native = Arc::clone(&self.client(profile, shared)?.native);
        let (topic, shared) = (self.topics[index].name.clone(), Arc::clone(shared));
        spawn_thread("karafka-lookup", move || {
            let count = native.count_partitions(&topic, shared.settings.message_timeout);
            shared.change(|state| state.dispatcher.on_partition_count(index, count));
            shared.wakeup.wake();
        })?;
        self.topics[index].partitions = PartitionCount::Asked;
        Ok(())
    }

    /// Compares a record with its topic's size limit, or returns `None` until that is read. Requests the limit when
    /// due.
    fn fit(&mut self, index: usize, record: &Record, now: Instant, shared: &Shared) -> Result<Option<Fit>, KafkaError> {
        // librdkafka may never complete a request whose connection was lost.
        if self.topics[index].requested_at.is_some_and(|at| now > at + LIMIT_TIMEOUT + GRACE) {
            self.on_size_limit(index, Err(KafkaError::new(ErrorCode::TIMED_OUT, "no answer")), now);
        }
        let topic = &self.topics[index];
        let limit = topic.limit.lock();
        let (fit, is_due) = (limit.fit(record, shared.settings.assumed_limit, now), limit.is_due(now));
        drop(limit);
        if is_due && topic.requested_at.is_none() {
            let name = topic.name.clone();
            self.client(Profile::Configured, shared)?.native.ask_size_limit(&name, index, LIMIT_TIMEOUT)?;
            self.topics[index].requested_at = Some(now);
        }
        Ok(fit)
    }

    /// The topic's codec in a transactional backend. The first record fixes it, at `wanted` or stronger.
    fn fix_codec(&mut self, index: usize, wanted: Codec, shared: &Shared) -> Result<Codec, KafkaError> {
        if let Some(codec) = self.topics[index].codec {
            return Ok(codec);
        }
        let (name, codec) =
            (self.topics[index].name.clone(), wanted.max(self.topics[index].limit.lock().transactional_codec));
        if codec > Codec::Configured {
            self.client(Profile::Configured, shared)?.native.configure_topic(&name, codec.settings())?;
        }
        Ok(*self.topics[index].codec.insert(codec))
    }

    /// The codec with which to resend a record that was too large with `tried`. `None` fails the record.
    pub(super) fn next_codec(&self, topic: usize, record: &Record, tried: Codec, settings: &Settings) -> Option<Codec> {
        let codec = tried.stronger()?;
        if !settings.is_transactional {
            return Some(codec);
        }
        // This transaction has failed, but later producers can use the codec. It then applies to every transactional
        // record for the topic, so zstd, which not every consumer reads, is kept for dead letter topics.
        if codec == Codec::Gzip || record.is_dead_letter {
            settings.app.raise_transactional_codec(&self.topics[topic].limit, codec);
        }
        None
    }
}
