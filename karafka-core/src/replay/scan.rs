//! Reads a dead letter topic one partition after the other, so that the order is always the same.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Observer;
use crate::kafka::reader::{ReadError, Reader};
use crate::model::error::KafkaError;
use crate::model::message::{Message, Offset, SeekTarget, Topic, TopicPartition};

pub(crate) type Ranges = BTreeMap<TopicPartition, Range<Offset>>;

/// Each partition's offsets, from its log's start to its current end.
pub(crate) async fn watermarks(reader: &Reader, topic: &Topic) -> Result<Ranges, KafkaError> {
    let partitions = reader.partitions(topic).await?;
    let starts = reader.offsets(&partitions, SeekTarget::Start).await?;
    let ends = reader.offsets(&partitions, SeekTarget::End).await?;
    Ok(starts.into_iter().zip(ends.into_values()).map(|((partition, start), end)| (partition, start..end)).collect())
}

pub(crate) struct Scan<'a> {
    reader: &'a mut Reader,
    unread: Ranges,
    fetched: std::vec::IntoIter<Message>,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(reader: &'a mut Reader, ranges: Ranges) -> Self {
        reader.stop_all();
        Self { reader, unread: ranges, fetched: Default::default() }
    }

    /// Cancel safe.
    pub(crate) async fn next(&mut self, observer: &mut dyn Observer) -> Result<Option<Message>, ReadError> {
        while self.fetched.as_slice().is_empty() {
            match self.reader.next().await {
                Some(Err(removed @ ReadError::Removed { .. })) => observer.warn(removed.to_string()),
                Some(fetched) => self.fetched = fetched?.into_messages().into_iter(),
                None => {
                    let Some((partition, offsets)) = self.unread.pop_first() else { break };
                    self.reader.read(&partition, offsets);
                }
            }
        }
        Ok(self.fetched.next())
    }
}
