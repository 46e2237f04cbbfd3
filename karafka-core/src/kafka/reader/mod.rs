//! Reading partitions without joining a group, and without committing.

mod builder;
mod cursors;
mod fetched;
#[cfg(feature = "http")]
mod member;
mod queries;
mod worker;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use crossbeam_channel::Sender;
use tokio::sync::{mpsc, oneshot};

pub use builder::ReaderBuilder;
pub use fetched::{Fetched, ReadError};
#[cfg(feature = "http")]
pub(crate) use member::GroupClient;

use crate::kafka::client::Request;
use crate::kafka::client::position_resolver::{LogPosition, Lookup, PositionResolver, Resolution};
use crate::kafka::properties::Properties;
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Offset, SeekTarget, Topic, TopicPartition};
use crate::model::wakeup::Wakeup;
use cursors::{Cursor, ReadId};
use queries::Found;
use worker::{Instruction, Output};

/// Reads chosen partitions from chosen offsets, for example to look into a topic from a script, or to load a topic into
/// memory at startup. A reader joins no group and commits nothing, so it disturbs no consumer. It needs the right to
/// read the topic, and no right to a group.
///
/// Each call may be cancelled, as in a `select!`, without losing a message. The reader has a thread of its own, and
/// dropping the reader never blocks.
///
/// ```no_run
/// use karafka_core::{Reader, SeekTarget};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let mut reader = Reader::builder().brokers("localhost:9092").build()?;
/// let partitions = reader.partitions("orders").await?;
/// let ends = reader.offsets(&partitions, SeekTarget::End).await?;
/// for (partition, start) in reader.offsets(&partitions, SeekTarget::Start).await? {
///     reader.read(&partition, start..ends[&partition]);
/// }
/// while let Some(fetched) = reader.next().await {
///     println!("{} messages", fetched?.messages().len());
/// }
/// # Ok(())
/// # }
/// ```
///
/// librdkafka looks for the coordinator of a group named `karafka-reader`, though the reader never joins that group. A
/// broker that denies the lookup may log it, and reading is not affected.
#[derive(derive_more::Debug)]
#[debug("Reader {{ reading: {:?}, .. }}", reading.keys())]
pub struct Reader {
    instructions: Sender<Instruction>,
    outputs: mpsc::UnboundedReceiver<Output>,
    /// The weight of the outputs that wait, which is what bounds their channel.
    held: Arc<AtomicUsize>,
    wakeup: Arc<Wakeup>,
    reading: BTreeMap<TopicPartition, ReadId>,
    reads: u64,
}

impl Reader {
    /// Starts a reader's settings. [`App::reader`](crate::App::reader) starts them from an app's.
    pub fn builder() -> ReaderBuilder {
        ReaderBuilder::new(Properties::default(), None)
    }

    /// A topic's partitions, in order.
    ///
    /// # Errors
    /// If the topic doesn't exist or may not be seen, or no broker answers within the timeout.
    pub async fn partitions(&self, topic: impl Into<Topic>) -> Result<Vec<TopicPartition>, KafkaError> {
        Ok(self.ask(Request::Partitions(topic.into())).await?.into_keys().collect())
    }

    /// Where `target` lies in each of the partitions. An offset is given back as it is, and a time
    /// later than every message gives the end. Under `read_committed`, which is the default, the
    /// end is where the first open transaction begins.
    ///
    /// # Errors
    /// If a partition doesn't exist or may not be seen, or its leader doesn't answer within the timeout.
    pub async fn offsets(
        &self,
        partitions: &[TopicPartition],
        target: impl Into<SeekTarget>,
    ) -> Result<BTreeMap<TopicPartition, Offset>, KafkaError> {
        let target = target.into();
        if let SeekTarget::Offset(offset) = target {
            return Ok(partitions.iter().map(|partition| (partition.clone(), offset)).collect());
        }
        let mut pending: BTreeMap<_, _> =
            partitions.iter().map(|it| (it.clone(), PositionResolver::seek(target))).collect();
        let mut offsets = BTreeMap::new();
        // The resolvers take the same steps, so one request serves them all.
        while let Some(Lookup::InLog(target)) = pending.values().next().map(PositionResolver::lookup) {
            let mut found = self.ask(Request::Offsets(pending.keys().map(|it| (it.clone(), target)).collect())).await?;
            for (partition, mut resolver) in std::mem::take(&mut pending) {
                match resolver.offset_found(found.remove(&partition).flatten().as_ref().map(LogPosition::from)) {
                    Resolution::Pending => _ = pending.insert(partition, resolver),
                    Resolution::At(position, _) => _ = offsets.insert(partition, position.offset),
                    _ => return Err(no_offset(&partition)),
                }
            }
        }
        Ok(offsets)
    }

    /// Reads a partition's messages within `offsets`, in place of what was being read of it.
    /// Offsets that are not written yet are waited for, but the first must lie in the log or be its end.
    pub fn read(&mut self, partition: &TopicPartition, offsets: Range<Offset>) {
        if offsets.is_empty() {
            return self.stop(partition);
        }
        self.reads += 1;
        let cursor = Cursor { read_id: ReadId(self.reads), offsets };
        self.reading.insert(partition.clone(), cursor.read_id);
        self.instruct(Instruction::Read(partition.clone(), cursor));
    }

    /// Like [`read`](Self::read), without an end.
    ///
    /// ```no_run
    /// use karafka_core::{App, SeekTarget};
    ///
    /// async fn watch(app: &App) -> Result<(), Box<dyn std::error::Error>> {
    ///     let mut reader = app.reader().build()?; // the app's brokers, security and token provider
    ///     let partitions = reader.partitions("prices").await?;
    ///     for (partition, start) in reader.offsets(&partitions, SeekTarget::Start).await? {
    ///         reader.follow(&partition, start);
    ///     }
    ///     while let Some(fetched) = reader.next().await {
    ///         let fetched = fetched?;
    ///         println!("{} messages of {}", fetched.messages().len(), fetched.partition());
    ///         if let Some(end) = fetched.end() {
    ///             println!("caught up at {end}");
    ///         }
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn follow(&mut self, partition: &TopicPartition, from: Offset) {
        self.read(partition, from..Offset::new(i64::MAX));
    }

    /// Stops reading a partition. Nothing more comes of it, not even what has been fetched.
    pub fn stop(&mut self, partition: &TopicPartition) {
        if self.reading.remove(partition).is_some() {
            self.instruct(Instruction::Stop(partition.clone()));
        }
    }

    /// Stops reading every partition.
    pub fn stop_all(&mut self) {
        std::mem::take(&mut self.reading).into_keys().for_each(|partition| self.instruct(Instruction::Stop(partition)));
    }

    /// The next messages of some partition, or its end. `None` when no partition is being read.
    ///
    /// It may be called again after an error; each [`ReadError`] says what follows it.
    pub async fn next(&mut self) -> Option<Result<Fetched, ReadError>> {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    /// [`next`](Self::next), for those who write a future or a stream.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Fetched, ReadError>>> {
        while !self.reading.is_empty() {
            let Some(Output { content, read_id, weight }) = ready!(self.outputs.poll_recv(cx)) else {
                let ended = |(partition, _)| Err(ReadError::Partition { partition, error: closed() });
                return Poll::Ready(self.reading.pop_first().map(ended));
            };
            self.held.fetch_sub(weight, SeqCst);
            self.wakeup.wake();
            let (partition, is_last) = match &content {
                Ok(fetched) => (fetched.partition(), fetched.is_last()),
                Err(ReadError::Removed { partition, .. }) => (partition, false),
                Err(ReadError::Partition { partition, .. }) => (partition, true),
                Err(ReadError::Kafka(_)) => return Poll::Ready(Some(content)),
            };
            // The partition may have been stopped or moved since this was fetched.
            if self.reading.get(partition) == read_id.as_ref() {
                if is_last {
                    self.reading.remove(partition);
                }
                return Poll::Ready(Some(content));
            }
        }
        Poll::Ready(None)
    }

    /// A partition's last stable offset and its high watermark, as a future that doesn't keep the reader from being read.
    pub(crate) fn ends(
        &self,
        partition: TopicPartition,
    ) -> impl Future<Output = Result<Range<Offset>, KafkaError>> + use<> {
        let highest = self.ask(Request::HighWatermark(partition.clone()));
        let stable = self.ask(Request::Offsets(vec![(partition.clone(), SeekTarget::End)]));
        let offset = move |mut found: Found| {
            found.remove(&partition).flatten().map(|end| end.offset()).ok_or_else(|| no_offset(&partition))
        };
        async move { Ok(offset(stable.await?)?..offset(highest.await?)?) }
    }

    fn ask(&self, question: Request) -> impl Future<Output = Result<Found, KafkaError>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.instruct(Instruction::Ask(question, reply));
        async { answer.await.unwrap_or_else(|_| Err(closed())) }
    }

    /// If the thread has ended, whoever waits next is told so.
    fn instruct(&self, instruction: Instruction) {
        let _ = self.instructions.send(instruction);
        self.wakeup.wake();
    }
}

fn no_offset(partition: &TopicPartition) -> KafkaError {
    KafkaError::new(ErrorCode::FAILED, format!("the broker gave no offset for {partition}"))
}

fn closed() -> KafkaError {
    KafkaError::new(ErrorCode::CLOSED, "the reader's thread has ended")
}
