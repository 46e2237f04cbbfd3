//! Goes through a dead letter topic, one partition after the other, so that the order is always the same.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::cli::console::Console;
use crate::cli::fault::Fault;
use crate::message::{Message, Offset, SeekTarget, Topic, TopicPartition};
use crate::reader::{ReadError, Reader};

const BEAT: Duration = Duration::from_secs(2);

/// Some offsets of each partition.
pub(super) type Ranges = BTreeMap<TopicPartition, Range<Offset>>;

/// What the topic holds now.
pub(super) async fn logs(reader: &Reader, topic: &Topic) -> Result<Ranges, Fault> {
    let partitions = reader.partitions(topic).await?;
    let starts = reader.offsets(&partitions, SeekTarget::Start).await?;
    let ends = reader.offsets(&partitions, SeekTarget::End).await?;
    Ok(starts.into_iter().zip(ends.into_values()).map(|((partition, start), end)| (partition, start..end)).collect())
}

/// Says when a line of progress is due.
pub(super) struct Beat(Instant);

impl Beat {
    pub(super) fn new() -> Self {
        Self(Instant::now())
    }

    pub(super) fn is_due(&mut self) -> bool {
        let due = self.0.elapsed() >= BEAT;
        if due {
            self.0 = Instant::now();
        }
        due
    }
}

pub(super) struct Scan<'a> {
    reader: &'a mut Reader,
    left: Ranges,
    ready: std::vec::IntoIter<Message>,
    /// Set if it shows its own progress.
    beat: Option<Beat>,
}

impl<'a> Scan<'a> {
    pub(super) fn new(reader: &'a mut Reader, ranges: Ranges) -> Self {
        Self { beat: Some(Beat::new()), ..Self::quiet(reader, ranges) }
    }

    pub(super) fn quiet(reader: &'a mut Reader, ranges: Ranges) -> Self {
        reader.stop_all();
        Self { reader, left: ranges, ready: Default::default(), beat: None }
    }

    /// Cancelling it loses nothing.
    pub(super) async fn next(&mut self, console: &mut Console<'_>) -> Result<Option<Message>, Fault> {
        loop {
            if let Some(message) = self.ready.next() {
                if self.beat.as_mut().is_some_and(Beat::is_due) {
                    console.note(format_args!("reading {} at offset {}", message.topic_partition(), message.offset()));
                }
                return Ok(Some(message));
            }
            match self.reader.next().await {
                Some(Ok(fetched)) => self.ready = fetched.into_messages().into_iter(),
                Some(Err(removed @ ReadError::Removed { .. })) => console.note(format_args!("warning: {removed}")),
                Some(Err(error)) => return Err(Fault::failed(error)),
                None => {
                    let Some((partition, offsets)) = self.left.pop_first() else { return Ok(None) };
                    self.reader.read(&partition, offsets);
                }
            }
        }
    }
}
