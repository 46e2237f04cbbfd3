//! The builder of one route.

use std::sync::Arc;
use std::time::Duration;

use super::{Backoff, DeadLetterQueue, FloodGuard, GiveUp, OutOfRange, RouteSpec, SkipRule};
use crate::model::error::InvalidSetting;
use crate::model::failure::Failure;
use crate::model::message::{Batch, Message, SeekTarget, Topic, TopicPartition};
use crate::model::subscription::{FixedPartitions, InitialOffset, MatchTopics, Pattern, SubscriptionKind};
use crate::producer::{Producer, Transact};
use crate::routing::extension::{Coordinate, Deferral, Filter, FilterPolicy, Plain, Split, SplitLanes, Strategy};
use crate::routing::handler::{self, BlockingConsumer, Consumer, Context, Handler, HandlerFuture, IntoLayer, Lane};

/// A topic, its handler and its policies.
///
/// | Handler | Async | Blocks or burns CPU |
/// |---|---|---|
/// | a function of one message | [`each`](Self::each), [`each_with`](Self::each_with) | [`each_blocking`](Self::each_blocking) |
/// | a function of a batch | [`batch`](Self::batch), [`batch_with`](Self::batch_with) | |
/// | an instance for each lane, with hooks | [`consumer`](Self::consumer), [`consumer_with`](Self::consumer_with) | [`blocking_consumer`](Self::blocking_consumer) |
///
/// A *job* is one run of the handler over a batch from one partition. A *lane* is a sequence of messages that is
/// handled in order, one job at a time. Each partition is one lane unless the route splits it, and lanes run side by
/// side.
#[derive(Clone, Debug)]
#[must_use = "add the route to an app with AppBuilder::route"]
pub struct Route(pub(crate) RouteSpec);

// Handlers are bound by `Fn` itself, as nothing else lets rustc infer an async closure's arguments.
// `FnOnce + Clone` would let one capture its state, but also fill a buffer that each call drops.
// The comments beside the bounds are for rustc's errors, which quote those lines.
impl Route {
    fn new(topic: impl Into<Topic>, handler: impl Handler) -> Self {
        Self(RouteSpec::new(topic.into(), Arc::new(handler)))
    }

    /// Calls `handler` for each message. Each call that succeeds marks its message.
    ///
    /// A handler can't borrow what its closure captures: pass state with [`each_with`](Self::each_with).
    pub fn each<Fut: HandlerFuture + Send + 'static>(
        topic: impl Into<Topic>,
        handler: impl Fn(Message, Context) -> Fut + Send + Sync + 'static, // to pass state, use `each_with`
    ) -> Self {
        Self::new(topic, handler::Each(handler))
    }

    /// Like [`each`](Self::each), with a clone of `state` for each call. What calls must share goes
    /// behind an `Arc`, as it does already in most pools and clients.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use std::sync::atomic::{AtomicUsize, Ordering};
    ///
    /// use karafka_core::prelude::*;
    ///
    /// let route = Route::each_with("clicks", Arc::new(AtomicUsize::new(0)), async |bytes, message, _| {
    ///     bytes.fetch_add(message.size(), Ordering::Relaxed);
    ///     Ok(())
    /// });
    /// ```
    pub fn each_with<S, Fut: HandlerFuture + Send + 'static>(
        topic: impl Into<Topic>,
        state: S,
        handler: impl Fn(S, Message, Context) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        S: Clone + Send + Sync + 'static, // an `Arc` makes any state `Clone`
    {
        Self::each(topic, move |message, ctx| handler(state.clone(), message, ctx))
    }

    /// Like [`each`](Self::each), on threads that may block and can't hold up the process's exit.
    ///
    /// Unlike an async handler, a blocking one may borrow what its closure captures.
    pub fn each_blocking(
        topic: impl Into<Topic>,
        handler: impl Fn(Message, Context) -> Result<(), Failure> + Send + Sync + 'static, // if async, use `each`
    ) -> Self {
        Self::new(topic, handler::EachBlocking(handler))
    }

    /// Calls `handler` for each batch. Success marks the whole batch.
    pub fn batch<Fut: HandlerFuture + Send + 'static>(
        topic: impl Into<Topic>,
        handler: impl Fn(Batch, Context) -> Fut + Send + Sync + 'static, // to pass state, use `batch_with`
    ) -> Self {
        Self::new(topic, handler::Batches(handler))
    }

    /// Like [`batch`](Self::batch), with a clone of `state` for each call.
    pub fn batch_with<S, Fut: HandlerFuture + Send + 'static>(
        topic: impl Into<Topic>,
        state: S,
        handler: impl Fn(S, Batch, Context) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        S: Clone + Send + Sync + 'static, // an `Arc` makes any state `Clone`
    {
        Self::batch(topic, move |batch, ctx| handler(state.clone(), batch, ctx))
    }

    /// Gives each lane a [`Consumer`] of its own, which `open` makes when it is first needed, and again after a panic
    /// or a timeout. If `open` fails it is tried again after a backoff, and no message's attempt is counted.
    ///
    /// With [manual offsets](Self::manual_offsets), the instance is also recreated after any failure or seek. A failure
    /// of `open`, like a panic in the instance's `Drop`, is reported as `hook.error`.
    pub fn consumer<C: Consumer, Fut: HandlerFuture<C> + Send + 'static>(
        topic: impl Into<Topic>,
        open: impl Fn(Lane) -> Fut + Send + Sync + 'static, // to pass state, use `consumer_with`
    ) -> Self {
        Self::new(topic, handler::Instances::new(open))
    }

    /// Like [`consumer`](Self::consumer), with a clone of `state` for each call of `open`.
    ///
    /// ```
    /// use std::path::PathBuf;
    ///
    /// use karafka_core::prelude::*;
    /// use tokio::fs::File;
    /// use tokio::io::AsyncWriteExt;
    ///
    /// struct Journal(File);
    ///
    /// async fn open(folder: PathBuf, lane: Lane) -> Result<Journal, Failure> {
    ///     let path = folder.join(lane.partition().to_string());
    ///     Ok(Journal(File::options().create(true).append(true).open(path).await?))
    /// }
    ///
    /// impl Consumer for Journal {
    ///     async fn consume(&mut self, batch: &Batch, _: &Context) -> Result<(), Failure> {
    ///         for message in batch {
    ///             self.0.write_all(message.payload().unwrap_or_default()).await?;
    ///         }
    ///         self.0.flush().await?;
    ///         Ok(self.0.sync_data().await?)
    ///     }
    /// }
    ///
    /// let route = Route::consumer_with("events", PathBuf::from("journals"), open);
    /// ```
    pub fn consumer_with<S, C: Consumer, Fut: HandlerFuture<C> + Send + 'static>(
        topic: impl Into<Topic>,
        state: S,
        open: impl Fn(S, Lane) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        S: Clone + Send + Sync + 'static, // an `Arc` makes any state `Clone`
    {
        Self::consumer(topic, move |lane| open(state.clone(), lane))
    }

    /// Like [`consumer`](Self::consumer), on threads that may block and can't hold up the
    /// process's exit.
    pub fn blocking_consumer<C: BlockingConsumer>(
        topic: impl Into<Topic>,
        open: impl Fn(Lane) -> Result<C, Failure> + Send + Sync + 'static, // if async, use `consumer`
    ) -> Self {
        Self::new(topic, handler::BlockingInstances::new(open))
    }

    /// The topic, or the name of a route with a [pattern](Self::topic_matcher).
    pub fn topic(&self) -> &Topic {
        &self.0.topic
    }

    /// Adds a [`Layer`](crate::Layer) around the handler, inside the app's layers and those that were added before.
    ///
    /// ```
    /// use std::time::Instant;
    ///
    /// use karafka_core::prelude::*;
    /// use karafka_core::{Call, Next};
    ///
    /// async fn timed(call: Call, next: Next) -> Result<(), Failure> {
    ///     let began = Instant::now();
    ///     next.run(call).await.inspect(|()| println!("it took {:?}", began.elapsed()))
    /// }
    ///
    /// let route = Route::each("orders", |_: Message, _: Context| async { Ok(()) }).layer(timed);
    /// ```
    pub fn layer<Form>(mut self, layer: impl IntoLayer<Form>) -> Self {
        self.0.layers.push(handler::wrap(layer));
        self
    }

    /// Leaves out the [app's layers](crate::AppBuilder::layer).
    pub fn without_app_layers(mut self) -> Self {
        self.0.takes_app_layers = false;
        self
    }

    /// Consumes in this group, in place of the app's.
    pub fn consumer_group(mut self, name: impl Into<String>) -> Self {
        self.0.consumer_group = Some(name.into());
        self
    }

    /// Shares a client and a listener thread only with routes that give the same name. The memory
    /// budget is divided evenly among the subscription groups.
    pub fn subscription_group(mut self, name: impl Into<String>) -> Self {
        self.0.subscription_group = Some(name.into());
        self
    }

    /// Sets a librdkafka property for this route's consumer. Routes with different properties get
    /// different clients.
    pub fn kafka(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.0.properties.set(name, value);
        self
    }

    /// The most messages in one job. Default: 500.
    pub fn max_messages(mut self, count: usize) -> Self {
        self.0.max_messages = count;
        self
    }

    /// The most bytes in one job, though it always gets one message. A partition reads twice this
    /// far ahead when the budget allows. Default: 2 MiB.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.0.max_bytes = bytes;
        self
    }

    /// Makes a free lane wait for this many messages, up to [`max_wait_time`](Self::max_wait_time).
    /// Default: 1, so that it gets what is waiting at once.
    pub fn min_messages(mut self, count: usize) -> Self {
        self.0.min_messages = count;
        self
    }

    /// The longest that a message waits for [`min_messages`](Self::min_messages). Default: 1 s.
    pub fn max_wait_time(mut self, wait: Duration) -> Self {
        self.0.max_wait_time = wait;
        self
    }

    /// The waits between attempts. A retry starts at the first unmarked message, and the attempt counts for that
    /// message.
    ///
    /// Attempts and waits are kept in memory. They start again with each assignment, restart or seek, unless the
    /// message is deferred.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.0.backoff = backoff;
        self
    }

    /// Makes a handler call that takes longer a retryable failure. An async one is cancelled; a
    /// blocking one is abandoned, and may still run beside its retry. Default: none.
    ///
    /// The limit also covers the route's layers, a consumer's hooks and [`start_from`](Self::start_from).
    ///
    /// # Limits
    /// An abandoned blocking call keeps its thread and its batch, outside the memory budget. While a partition has 16
    /// such calls that haven't returned, the partition starts no more. That is reported as `hook.error` after each
    /// backoff, and spends no attempt.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.0.timeout = Some(limit);
        self
    }

    /// Sends messages that can't be handled to another topic. Without this or a
    /// [skip rule](Self::skip), such a message is tried for ever and holds its partition.
    ///
    /// A route has one dead letter queue or one skip rule, and `build()` refuses a second.
    pub fn dead_letter_queue(self, queue: DeadLetterQueue) -> Self {
        self.give_up(queue.0)
    }

    /// Discards messages that can't be handled.
    pub fn skip(self, rule: SkipRule) -> Self {
        self.give_up(rule.0)
    }

    fn give_up(mut self, mut rule: GiveUp) -> Self {
        self.0.flood_guard = rule.guard.take().unwrap_or(self.0.flood_guard);
        self.0.give_up.push(rule);
        self
    }

    /// Changes how many failing messages make an outage.
    pub fn flood_guard(mut self, guard: FloodGuard) -> Self {
        self.0.flood_guard = guard;
        self
    }

    /// Counts only marks as done, for consumers that buffer. Handled messages leave memory even if
    /// unmarked. After a failure, reading goes back to the lowest unmarked offset, with fresh
    /// consumer instances.
    ///
    /// Unmarked messages hold the commit back. A seek recreates the instances too, and runs no last hook, so what the
    /// instances had buffered is dropped.
    ///
    /// # Failures
    /// A failure in a hook rewinds the partition as one in `consume` does. A buffered message keeps its attempts until
    /// it is marked.
    ///
    /// A flush can fail on a message that an earlier call buffered. So a message is dead-lettered or skipped only if
    /// the failure names it with [`Failure::at`], which accepts a buffered message's position, or if nothing else is
    /// buffered. Otherwise the partition is reported as stuck.
    ///
    /// After a failed send that the handler didn't await, no later mark counts, and the unmarked messages come again.
    /// The same holds for a task that outlives its job. If such a task sees the failure between jobs, its marks since
    /// that send count only once it marks again.
    pub fn manual_offsets(mut self) -> Self {
        self.0.manual_offsets = true;
        self
    }

    /// The broker's `offset.metadata.max.bytes`, so that [`Context::mark_with_metadata`] can refuse
    /// what the broker would. The text may have 20 bytes less. Default: 4,096, as in Kafka.
    pub fn offset_metadata_limit(mut self, bytes: usize) -> Self {
        self.0.offset_metadata_limit = bytes;
        self
    }

    /// How often a consumer's [`tick`](Consumer::tick) runs. Default: 5 s.
    pub fn tick_interval(mut self, interval: Duration) -> Self {
        self.0.tick_interval = interval;
        self
    }

    /// Where a partition starts when the group has no commit for it. Default: earliest.
    ///
    /// The starting position is committed before anything is fetched. Otherwise a crash under [`InitialOffset::Latest`]
    /// would skip what was written in between.
    pub fn initial_offset(mut self, initial: InitialOffset) -> Self {
        self.0.initial_offset = initial;
        self
    }

    /// What to do when the offset to read is not in the log, because retention has removed it or the commit lies beyond
    /// the log's end. Default: go on from the earliest.
    ///
    /// Each case is reported as `offset.out_of_range`, with the offset and the log's bounds.
    ///
    /// # A truncated log
    /// An unclean leader election can truncate a log, and other messages then take the lost offsets. So commits carry
    /// leader epochs, and the position is validated with the leader at each start, resume, seek and change of leader.
    ///
    /// If the log has diverged, that is reported as `offset.out_of_range`, and reading goes on from the divergence.
    /// Under [`OutOfRange::Stop`] the app stops instead. Fetched messages from the divergence on that aren't handled
    /// yet are dropped, and the offsets that the commit described as done there are forgotten.
    ///
    /// A commit without an epoch, such as Kafka's tools write, can't be validated. Such a commit gets an epoch when it
    /// is first read.
    ///
    /// # A deleted or recreated topic
    /// A recreated topic's offsets have nothing to do with the old topic's. So each client asks for its topics' ids
    /// every [`discovery_interval`](Self::discovery_interval), when an offset is out of range, at each rebalance and
    /// when it stops. Each commit names its topic's id too, so that the next owner isn't misled by a process that died
    /// before it noticed. Brokers before Kafka 2.8 have no topic ids.
    ///
    /// - If the topic is gone, its partitions are treated as lost and the app is not ready. A `client.error` is
    ///   reported if a route names the topic. Once the topic is back, its partitions are read from their start. If the
    ///   app was stopped meanwhile they start at the [`initial_offset`](Self::initial_offset), since Kafka drops a
    ///   deleted topic's commits.
    /// - If the topic has a new id, that is reported as `offset.out_of_range`. Offset 0 is committed and reading goes
    ///   on from there, also under [`OutOfRange::Latest`]. Under [`OutOfRange::Stop`] the app stops after that commit.
    ///   Messages that were read from the new topic in between come again.
    ///
    /// Either way, once the new topic exists, the client gives up all its partitions and is replaced by a new client,
    /// which costs a rebalance. Otherwise librdkafka would never fetch from a topic whose predecessor had changed
    /// leaders.
    ///
    /// A route with [`start_from`](Self::start_from) is asked again where to start, so correct the offset that you have
    /// stored. A commit that a mirroring tool has copied from another cluster keeps its offset and its metadata text,
    /// although the topic ids differ.
    pub fn out_of_range(mut self, policy: OutOfRange) -> Self {
        self.0.out_of_range = policy;
        self
    }

    /// For apps that store offsets in their own database: `find` runs on each assignment, before fetching, and returns
    /// where to read next, or `None` for the group's commit. A failure is tried again after a backoff, and holds up
    /// only its partition.
    ///
    /// Return the *next* offset to read, or any other [`SeekTarget`]: [`SeekTarget::Start`] suits an empty database. If
    /// `find` returns `None` and the group has no commit, the [`initial_offset`](Self::initial_offset) applies.
    ///
    /// # Limits
    /// A call of `find` fails if it outlasts the route's [`timeout`](Self::timeout) or, without one, the app's
    /// `hung_after`. A fatal failure stops the app. `build()` refuses `start_from` together with lanes, deferral or
    /// transactions.
    pub fn start_from<Fut: HandlerFuture<Option<SeekTarget>> + Send + 'static>(
        mut self,
        find: impl Fn(TopicPartition) -> Fut + Send + Sync + 'static, // to pass state, use `start_from_with`
    ) -> Self {
        self.0.start_from = Some(Arc::new(move |partition| Box::pin(find(partition))));
        self
    }

    /// Like [`start_from`](Self::start_from), with a clone of `state` for each call.
    pub fn start_from_with<S, Fut: HandlerFuture<Option<SeekTarget>> + Send + 'static>(
        self,
        state: S,
        find: impl Fn(S, TopicPartition) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        S: Clone + Send + Sync + 'static, // an `Arc` makes any state `Clone`
    {
        self.start_from(move |partition| find(state.clone(), partition))
    }

    /// Splits each partition into lanes, with a partitioner that `make` returns for each
    /// assignment. A lane that fails waits alone, and only the memory budget limits how far the others run ahead.
    pub fn partitioner<S: Split>(self, make: impl Fn(&TopicPartition) -> S + Send + Sync + 'static) -> Self {
        struct Splitting<F>(F);

        impl<S: Split, F: Fn(&TopicPartition) -> S + Send + Sync + 'static> Strategy for Splitting<F> {
            fn coordinate(&self, partition: &TopicPartition) -> Box<dyn Coordinate> {
                Box::new(SplitLanes::new(Box::new(self.0(partition))))
            }
        }

        self.strategy(Splitting(make))
    }

    /// Replaces the way that jobs are scheduled. A route takes one strategy or one [partitioner](Self::partitioner).
    pub fn strategy(mut self, strategy: impl Strategy) -> Self {
        self.0.strategies.push(Arc::new(strategy));
        self
    }

    /// Adds a filter, which `make` returns for each assignment. A route takes any number of filters.
    pub fn filter<F: Filter>(self, make: impl Fn(&TopicPartition) -> F + Send + Sync + 'static) -> Self {
        self.filter_policy(Plain(Arc::new(make)))
    }

    /// Adds a filter whose settings `build()` checks, or whose state the route's partitions share.
    pub fn filter_policy(mut self, policy: impl FilterPolicy) -> Self {
        self.0.filters.push(Arc::new(policy));
        self
    }

    /// Moves long waits out of memory. The later messages of a waiting key wait too, and those of other keys go on.
    pub fn deferral(mut self, deferral: impl Deferral) -> Self {
        self.0.deferral = Some(Arc::new(deferral));
        self
    }

    /// Commits only through transactions, which come from what `make` returns when the app starts. `make` gets the
    /// app's producer, to create [transactional](Producer::transactional) ones from.
    pub fn transaction_source<T: Transact>(mut self, make: impl Fn(&Producer) -> T + Send + Sync + 'static) -> Self {
        self.0.transactions = Some(Arc::new(move |producer| Arc::new(make(producer))));
        self
    }

    /// Consumes the topics that `pattern` matches, including those that are created later. What the route was given as
    /// its topic is then only its name, in settings, metrics and the command line.
    ///
    /// The route leaves out Kafka's internal topics, and the app's dead letter, deferral and fleet topics. In its consumer
    /// group it also leaves out the topics that routes name, and those that earlier patterns match.
    pub fn topic_matcher(mut self, pattern: impl MatchTopics) -> Self {
        self.0.set_kind(SubscriptionKind::Matching(Pattern::new(pattern)));
        self
    }

    /// Consumes these partitions without joining the consumer group, which only keeps the commits and must have no
    /// members. This is Kafka's manual assignment: nothing keeps another process from consuming them too.
    pub fn fixed_partitions(mut self, partitions: FixedPartitions) -> Self {
        self.0.set_kind(SubscriptionKind::Fixed(partitions));
        self
    }

    /// How often the route refreshes its metadata, to notice deleted or recreated topics. A route with a
    /// [pattern](Self::topic_matcher) then looks for new topics too, and one with [fixed
    /// partitions](Self::fixed_partitions) for new partitions. Default: 10 s.
    pub fn discovery_interval(mut self, interval: Duration) -> Self {
        self.0.discovery_interval = interval;
        self
    }

    /// For extensions: makes `build()` fail, naming this setting among any others.
    pub fn refuse(mut self, setting: InvalidSetting) -> Self {
        self.0.refused.push(setting);
        self
    }
}
