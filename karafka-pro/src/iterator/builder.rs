//! What an iterator goes through, and where each partition starts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use karafka_core::{ErrorCode, KafkaError, Offset, Partition, ReadError, Reader, SeekTarget, Topic, TopicPartition};

use super::{TopicIterator, last};

/// Where an iterator starts in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest message.
    Earliest,
    /// At the next message to be written, which is of use only when tailing.
    Latest,
    /// At this offset, which must lie in the log or be its end.
    Offset(Offset),
    /// At the first message whose timestamp is at or after this time; at the end if there is none.
    Time(SystemTime),
    /// At the last N messages, or the oldest if there are fewer. Offsets that compaction or transactions have left
    /// without a message don't count, so [`start`](TopicIteratorBuilder::start) reads back from the end to find the
    /// position.
    Last(u64),
}

/// Builds a [`TopicIterator`].
#[derive(Debug)]
#[must_use = "call start()"]
pub struct TopicIteratorBuilder {
    reader: Reader,
    topics: BTreeMap<Topic, Start>,
    partitions: BTreeMap<TopicPartition, Start>,
    tails: bool,
}

impl TopicIteratorBuilder {
    pub(super) fn new(reader: Reader) -> Self {
        Self { reader, topics: BTreeMap::new(), partitions: BTreeMap::new(), tails: false }
    }

    /// Adds each partition that a topic has at the start.
    pub fn topic(mut self, topic: impl Into<Topic>, start: Start) -> Self {
        self.topics.insert(topic.into(), start);
        self
    }

    /// Adds one partition. Its start wins over its topic's.
    pub fn partition(mut self, topic: impl Into<Topic>, partition: impl Into<Partition>, start: Start) -> Self {
        self.partitions.insert(TopicPartition::new(topic, partition), start);
        self
    }

    /// Waits for new messages at each partition's end, in place of ending there. The stream then ends only when every
    /// partition has been [stopped](TopicIterator::stop_partition).
    pub fn tail(mut self) -> Self {
        self.tails = true;
        self
    }

    /// Finds where each partition starts and ends, and begins to fetch. What the reader was
    /// reading is stopped.
    ///
    /// # Errors
    /// If a topic or a partition doesn't exist or may not be read, an offset is outside its log,
    /// or the brokers don't answer within the reader's timeout.
    pub async fn start(self) -> Result<TopicIterator, ReadError> {
        let Self { mut reader, topics, partitions: mut starts, tails } = self;
        reader.stop_all();
        for (topic, start) in topics {
            for partition in reader.partitions(topic).await? {
                starts.entry(partition).or_insert(start);
            }
        }
        let partitions: Vec<_> = starts.keys().cloned().collect();
        // Read the start offsets first, so that none can be beyond its end offset.
        let oldest = reader.offsets(&partitions, SeekTarget::Start).await?;
        let ends = reader.offsets(&partitions, SeekTarget::End).await?;

        let (mut firsts, mut times, mut searches) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for (partition, start) in starts {
            let log = oldest[&partition]..ends[&partition];
            match start {
                Start::Earliest => firsts.extend([(partition, log.start)]),
                Start::Latest => firsts.extend([(partition, log.end)]),
                Start::Offset(offset) => firsts.extend([(partition.clone(), within(&partition, offset, &log)?)]),
                Start::Time(time) => times.entry(time).or_default().push(partition),
                Start::Last(count) => searches.extend([(partition, last::Search::new(count, log))]),
            }
        }
        for (time, partitions) in times {
            firsts.extend(reader.offsets(&partitions, time).await?);
        }
        firsts.extend(last::find(&mut reader, searches).await?);

        for (partition, first) in firsts {
            if tails { reader.follow(&partition, first) } else { reader.read(&partition, first..ends[&partition]) }
        }
        Ok(TopicIterator { reader, ready: Default::default() })
    }
}

fn within(partition: &TopicPartition, offset: Offset, log: &Range<Offset>) -> Result<Offset, KafkaError> {
    if (log.start..=log.end).contains(&offset) {
        return Ok(offset);
    }
    let text = format!("cannot start {partition} at offset {offset}: the log runs from {} to {}", log.start, log.end);
    Err(KafkaError::new(ErrorCode::OFFSET_OUT_OF_RANGE, text))
}
