//! The methods that this crate adds to core's types.

use std::time::Duration;

use karafka_core::extension::FixedPartitions;
use karafka_core::{
    AppBuilder, Context, Delivered, Delivery, KafkaError, Message, Offset, Partition, Record, Route, Topic,
};

use crate::filters::{Delay, Expiry, Rate, RequireInsights, RouteThrottle, Throttle};
use crate::virtual_partitions::Collapse;
use crate::{Defer, LagCompensation, ParallelKeys, Refresher, TopicPattern, Transactions, VirtualPartitions};

/// Pro's settings on a [`Route`].
///
/// # Filters
///
/// [`throttle`](Self::throttle), [`throttle_route`](Self::throttle_route), [`delay`](Self::delay),
/// [`expire_after`](Self::expire_after) and [`require_insights`](Self::require_insights) add filters, which stand
/// between a partition and its handlers. A route takes any number of them, with any form of handler and any lanes.
///
/// A partition that waits for a filter has the state [`Held`](karafka_core::PartitionState::Held), and its `done_until`
/// is the offset at which it waits. A pause or a seek, by a handler or an operator, overrides any filter. A stop or a
/// rebalance waits for no filter.
///
/// ## What a hold costs
///
/// A held partition sleeps on a timer and keeps the messages that it has fetched. Fetching stops once they fill its
/// share of the memory budget. If other partitions can get no memory at all, a partition that is held for a second or
/// more drops its fetched messages, and fetches them again when its wait is over. A larger
/// [`memory_budget`](AppBuilder::memory_budget) avoids that.
///
/// ## Filters with lanes
///
/// Filters see a partition in offset order, before it is split, so a hold stops the later messages of every key. A
/// throttle lets only about its allowance into the lanes, which keeps the lanes close together.
///
/// A stop finishes the unfinished messages below finished ones only as far as a throttle allows at that moment. If some
/// are left, a `job.abandoned` error says so, and the next owner repeats what was done beyond them. Parallel keys avoid
/// the repeats as far as their commit's metadata has room.
pub trait RouteExt: sealed::Sealed {
    /// Spreads each partition over lanes.
    fn virtual_partitions(self, settings: VirtualPartitions) -> Route;

    /// Handles many keys of each partition at once.
    fn parallel_keys(self, settings: ParallelKeys) -> Route;

    /// Moves long waits to a topic, so that they survive restarts and hold up only their own keys.
    fn defer(self, settings: Defer) -> Route;

    /// Gives handlers at most `count` messages of each partition in any window of `per`. The whole count may pass at
    /// once, and again a period later. `build()` refuses a count or a period of zero.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use karafka_core::prelude::*;
    /// use karafka_pro::prelude::*;
    ///
    /// let route = Route::each("emails", |_: Message, _: Context| async { Ok(()) })
    ///     .throttle(100, Duration::from_secs(1))
    ///     .expire_after(Duration::from_secs(3600));
    /// ```
    ///
    /// # What counts
    ///
    /// The limit is on the messages in the handler calls that begin within a window. A message counts from when it is
    /// put into a job until `per` after its call has begun. So messages don't run in a burst because they have waited
    /// for a slow message, the app's `concurrency` or a consumer's factory.
    ///
    /// A message counts each time that a handler gets it, as in a retry or after a seek. A message that is dropped, or
    /// only fetched again, doesn't count.
    ///
    /// # Limits
    ///
    /// - A partition that is revoked and comes back to this process keeps the allowance that it had. After a restart or
    ///   a move to another process it starts afresh, so a window that spans the change can have twice the count.
    /// - A batch is no larger than the allowance, whatever `min_messages` says.
    /// - A per-message handler gets one message in each job, and each job costs a trip to the listener's thread. For
    ///   tens of thousands of messages a second, use a batch handler.
    /// - The rate that is reached is slightly lower, since each period is stretched by up to 10 ms and a 256th of its
    ///   length.
    /// - A throttle remembers about 256 points in time, which take 10 to 20 KiB whatever the count.
    fn throttle(self, count: usize, per: Duration) -> Route;

    /// Like [`throttle`](Self::throttle), for all the route's partitions in this process together. Each process has its
    /// own limit, so divide the count by the number of processes.
    ///
    /// # How partitions share the count
    ///
    /// After a quiet period, the whole count goes at once to whichever partitions ask first. Once they ask for more
    /// than the limit allows, the partitions that have messages take turns, and what one can't use goes to the others.
    ///
    /// - If the route's jobs are single messages, or batches of up to an eighth of the count, the turns are small and
    ///   spread evenly over the period.
    /// - With larger batches, each turn is an equal part of the count, so that slow batches get as much as quick ones.
    ///   A partition whose calls outlast the period gets less.
    fn throttle_route(self, count: usize, per: Duration) -> Route;

    /// Holds each message, and those behind it, until its timestamp is `age` old by this machine's wall clock.
    ///
    /// A message is never early. It is at most 100 ms late if its lane is free, the messages before it have passed, and
    /// the memory budget lets the partition keep it. The delay doesn't count towards the lag in seconds.
    ///
    /// # Timestamps
    ///
    /// - A message without a timestamp isn't held.
    /// - A message stamped in the future waits until `age` after that time, however far off. An operator's skip or seek
    ///   gets past it. If you can't trust the producers' clocks, give the topic `message.timestamp.type=LogAppendTime`.
    /// - If timestamps are out of order, an older message waits behind a younger one.
    /// - If the wall clock jumps, either way, the delay follows it within a second.
    fn delay(self, age: Duration) -> Route;

    /// Drops messages whose timestamp is `age` old by the time of their handler call, or of a retry. `build()` refuses
    /// an age of zero, or one that isn't longer than the route's [`delay`](Self::delay).
    ///
    /// A dropped message counts as done and is committed, even with manual offsets. It is not dead-lettered, and
    /// `karafka_messages_filtered_total` counts it.
    ///
    /// A message that waits in a job behind slow ones is checked again, so no call begins more than about 10 ms after
    /// its message has expired. A call that has begun is not interrupted.
    ///
    /// # Timestamps
    ///
    /// Each message is judged alone, by this machine's wall clock. A jump of that clock takes effect from the next job
    /// on. A message without a timestamp never expires, and one that is stamped in the future passes.
    fn expire_after(self, age: Duration) -> Route;

    /// Holds each partition until it has [insights](Context::insights) that give its end.
    ///
    /// Handlers then have the partition's end and lag from their first call on. The first report can take one
    /// [`statistics_interval`](AppBuilder::statistics_interval), which is 5 s by default. `build()` refuses an interval
    /// of zero, or of 5 minutes or more. In the test harness, the report comes when you call `set_insights`.
    fn require_insights(self) -> Route;

    /// Commits each job's records and offsets in one transaction. It takes the prefix of the
    /// transactional ids, or [`Transactions`].
    fn transactional(self, settings: impl Into<Transactions>) -> Route;

    /// Consumes the topics whose whole name matches, including those that are created later. It takes a regular
    /// expression, or a [`TopicPattern`]. What the route was given as its topic is then only its name.
    ///
    /// [`TopicPattern`] says how topics are found, and which are left out.
    fn matching(self, pattern: impl Into<TopicPattern>) -> Route;

    /// Consumes these partitions without joining the consumer group, and so without rebalances.
    /// The group keeps the commits, and must have no members.
    ///
    /// ```
    /// use karafka_core::prelude::*;
    /// use karafka_pro::prelude::*;
    ///
    /// let shard = Route::each("orders", |_: Message, _: Context| async { Ok(()) }).assign([0, 2]);
    /// ```
    ///
    /// The route has its partitions from the start until the stop, on a client apart from the routes that do join a
    /// group. Nothing keeps two processes from consuming one partition, and nothing takes over from a process that
    /// dies.
    ///
    /// After a restart, the route goes on from the group's commits. Processes with different partitions may share a
    /// group, but processes that each read everything need a group each.
    ///
    /// # When the cluster doesn't match
    ///
    /// - If the group has members, the broker rejects the route's commits. A `commit.error` says so, and the commits
    ///   are retried until the members have left. A partition without a commit doesn't start meanwhile.
    /// - If the topic or a partition doesn't exist, a `client.error` names it and the app is not ready. The other
    ///   partitions are consumed.
    /// - If one of the route's partitions is created later, it is taken within
    ///   [`discovery_interval`](Route::discovery_interval).
    /// - A topic that is deleted or recreated is dealt with as on any route.
    ///
    /// # On the command line
    ///
    /// `lag` and `offsets reset` keep to the route's partitions. `offsets reset` can't tell that such a route is
    /// running, so stop the route first. `dlq replay` takes the dead letters of all the topic's partitions.
    ///
    /// # Limits
    ///
    /// `build()` refuses:
    ///
    /// - an empty list of partitions, or a negative partition;
    /// - [`matching`](Self::matching) on the same route;
    /// - [`transactional`](Self::transactional), since only a group can fence a process that has been replaced;
    /// - a consumer group that has both assigned routes and routes that join it;
    /// - two routes for one topic in one consumer group, even with different partitions.
    fn assign(self, partitions: impl IntoIterator<Item = impl Into<Partition>>) -> Route;

    /// Like [`assign`](Self::assign), with every partition, and those that are added later.
    fn assign_all(self) -> Route;
}

impl RouteExt for Route {
    fn virtual_partitions(self, settings: VirtualPartitions) -> Route {
        self.strategy(settings)
    }

    fn parallel_keys(self, settings: ParallelKeys) -> Route {
        self.strategy(settings)
    }

    fn defer(self, settings: Defer) -> Route {
        self.deferral(settings)
    }

    fn throttle(self, count: usize, per: Duration) -> Route {
        self.filter_policy(Throttle(Rate::new(count, per)))
    }

    fn throttle_route(self, count: usize, per: Duration) -> Route {
        self.filter_policy(RouteThrottle(Rate::new(count, per)))
    }

    fn delay(self, age: Duration) -> Route {
        self.filter_policy(Delay(age))
    }

    fn expire_after(self, age: Duration) -> Route {
        self.filter_policy(Expiry(age))
    }

    fn require_insights(self) -> Route {
        self.filter_policy(RequireInsights)
    }

    fn transactional(self, settings: impl Into<Transactions>) -> Route {
        settings.into().install(self)
    }

    fn matching(self, pattern: impl Into<TopicPattern>) -> Route {
        pattern.into().install(self)
    }

    fn assign(self, partitions: impl IntoIterator<Item = impl Into<Partition>>) -> Route {
        self.fixed_partitions(FixedPartitions::only(partitions))
    }

    fn assign_all(self) -> Route {
        self.fixed_partitions(FixedPartitions::all())
    }
}

/// Pro's settings on an [`AppBuilder`].
pub trait AppBuilderExt: sealed::Sealed {
    /// Keeps lag true while partitions aren't being fetched.
    fn lag_compensation(self, settings: LagCompensation) -> AppBuilder;
}

impl AppBuilderExt for AppBuilder {
    fn lag_compensation(self, settings: LagCompensation) -> AppBuilder {
        let refresher = Refresher::new(settings);
        settings
            .check()
            .into_iter()
            .fold(self, Self::refuse)
            .observer(refresher.clone())
            .statistics_decorator(refresher)
    }
}

/// What pro adds to a handler's [`Context`].
pub trait ContextExt: sealed::Sealed {
    /// Whether the partition's virtual partitions are collapsed, so that this job has messages of
    /// all its lanes. It doesn't change while a job has messages, unless the partition is moved.
    fn is_collapsed(&self) -> bool;

    /// Asks for the partition's unfinished messages, up to and including `offset`, to run on one lane in offset order.
    /// The offset needn't exist yet. Running jobs end first, and the highest request wins. The call does nothing on a
    /// route without virtual partitions.
    fn collapse_until(&self, offset: impl Into<Offset>);

    /// Sends a message on to another topic, as the record that [`piped`](Self::piped) returns. Await the result.
    ///
    /// ```
    /// use karafka_core::prelude::*;
    /// use karafka_pro::prelude::*;
    ///
    /// async fn archive(message: Message, ctx: Context) -> Result<(), Failure> {
    ///     ctx.pipe(&message, "orders.archive").await?;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// Piping is at least once, since a retry sends again what had been stored. On a
    /// [transactional](RouteExt::transactional) route it is exactly once.
    ///
    /// # Order
    ///
    /// The target topic may have any number of partitions.
    ///
    /// - A message with a key goes to that key's partition, as from any producer. It keeps order with the messages of
    ///   its source partition that have the same key.
    /// - A message without a key goes to its source partition's number, modulo the target's partitions. It keeps order
    ///   with the other messages of its source partition that have no key.
    ///
    /// A producer would normally scatter messages without a key. Making up a key would keep them together, but the
    /// target's consumers would see that key, and compaction would keep only the last message. So the record gets an
    /// [`affinity`](Record::affinity) instead.
    ///
    /// # Limits
    ///
    /// - The order is that in which handlers send, so lanes keep it only within each of their keys.
    /// - Adding partitions to the target moves keys, as it always does. Messages without a key move only when the
    ///   process restarts or their source partition goes to another process.
    fn pipe(&self, message: &Message, topic: impl Into<Topic>) -> Delivery;

    /// Sends messages on to another topic now, in order, and returns a future for all their
    /// acknowledgements. If one fails, so does the future, though others may have been stored.
    ///
    /// This is much faster than awaiting [`pipe`](Self::pipe) for each message.
    fn pipe_all<'a>(
        &self,
        messages: impl IntoIterator<Item = &'a Message>,
        topic: impl Into<Topic>,
    ) -> impl Future<Output = Result<Vec<Delivered>, KafkaError>> + Send;

    /// The record that [`pipe`](Self::pipe) sends, to change and send yourself. It has the message's
    /// key, value and headers, and [those that name its source](Record::forwarding). Messages
    /// with one key keep their order, and so do those of one partition that have none.
    ///
    /// A null key or value stays null, and an empty one stays empty. The record's timestamp is the time of sending.
    fn piped(&self, message: &Message, topic: impl Into<Topic>) -> Record;
}

impl ContextExt for Context {
    fn is_collapsed(&self) -> bool {
        self.extension().is_some_and(Collapse::is_collapsed)
    }

    fn collapse_until(&self, offset: impl Into<Offset>) {
        if let Some(collapse) = self.extension::<Collapse>() {
            collapse.request(offset.into());
        }
    }

    fn pipe(&self, message: &Message, topic: impl Into<Topic>) -> Delivery {
        self.producer().send(self.piped(message, topic))
    }

    fn pipe_all<'a>(
        &self,
        messages: impl IntoIterator<Item = &'a Message>,
        topic: impl Into<Topic>,
    ) -> impl Future<Output = Result<Vec<Delivered>, KafkaError>> + Send {
        let topic = topic.into();
        self.producer().send_all(Vec::from_iter(messages.into_iter().map(|message| self.piped(message, &topic))))
    }

    fn piped(&self, message: &Message, topic: impl Into<Topic>) -> Record {
        Record::to(topic).forwarding(message, self.consumer_group()).affinity(message.partition().get().unsigned_abs())
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for karafka_core::Route {}
    impl Sealed for karafka_core::AppBuilder {}
    impl Sealed for karafka_core::Context {}
}
