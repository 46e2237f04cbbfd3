//! A stream of the messages in topics or partitions, without a group and without commits.

mod builder;
mod last;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use karafka_core::{Message, ReadError, Reader, TopicPartition};

pub use builder::{Start, TopicIteratorBuilder};

/// The messages of some topics or partitions, as a [`Stream`]. It joins no group and commits nothing.
///
/// Each partition's messages come in order, and partitions are interleaved. It ends when every
/// partition has reached the end that it had at the start, unless it [tails](TopicIteratorBuilder::tail).
///
/// ```no_run
/// use karafka_core::Reader;
/// use karafka_pro::{Start, TopicIterator};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let reader = Reader::builder().brokers("localhost:9092").build()?;
/// let mut orders = TopicIterator::builder(reader).topic("orders", Start::Last(10)).start().await?;
/// while let Some(message) = orders.next().await {
///     println!("{}", message?.text()?);
/// }
/// # Ok(())
/// # }
/// ```
///
/// The client needs the right to read the topics, and no right to any group.
///
/// # Limits
///
/// - Under `isolation.level=read_committed`, the default, a partition's end is where its first open transaction began.
/// - Partitions that are added after [`start`](TopicIteratorBuilder::start) are not read, even when tailing.
#[must_use = "call next(), or use it as a stream"]
pub struct TopicIterator {
    reader: Reader,
    /// Fetched messages that are yet to be returned, all of one partition.
    ready: std::vec::IntoIter<Message>,
}

impl TopicIterator {
    /// Starts a builder, which chooses the topics and partitions that `reader` reads.
    pub fn builder(reader: Reader) -> TopicIteratorBuilder {
        TopicIteratorBuilder::new(reader)
    }

    /// The next message, or `None` at the end. Cancelling the call loses nothing.
    ///
    /// It may be called again after an error; each [`ReadError`] says what follows it.
    pub async fn next(&mut self) -> Option<Result<Message, ReadError>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// Ends one partition early, so that no more of its messages come. The stream ends with the
    /// last partition, even if it tails.
    pub fn stop_partition(&mut self, partition: &TopicPartition) {
        self.reader.stop(partition);
        if self.ready.as_slice().first().is_some_and(|message| message.topic_partition() == partition) {
            self.ready = Default::default();
        }
    }
}

impl Stream for TopicIterator {
    type Item = Result<Message, ReadError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(message) = self.ready.next() {
                return Poll::Ready(Some(Ok(message)));
            }
            let Some(fetched) = ready!(self.reader.poll_next(cx)?) else { return Poll::Ready(None) };
            self.ready = fetched.into_messages().into_iter();
        }
    }
}

impl fmt::Debug for TopicIterator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopicIterator").field("reader", &self.reader).finish_non_exhaustive()
    }
}
