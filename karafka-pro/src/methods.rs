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
pub trait RouteExt: sealed::Sealed {
    /// Spreads each partition over lanes.
    fn virtual_partitions(self, settings: VirtualPartitions) -> Route;

    /// Handles many keys of each partition at once.
    fn parallel_keys(self, settings: ParallelKeys) -> Route;

    /// Moves long waits to a topic, so that they survive restarts and hold up only their own keys.
    fn defer(self, settings: Defer) -> Route;

    /// Gives handlers at most `count` messages of each partition in any window of `per`. Retries
    /// count. A partition that moves to another process starts afresh there.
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
    fn throttle(self, count: usize, per: Duration) -> Route;

    /// Like [`throttle`](Self::throttle), for all the route's partitions in this process together. Partitions that have
    /// messages waiting take turns.
    fn throttle_route(self, count: usize, per: Duration) -> Route;

    /// Holds each message, and those behind it, until its timestamp is `age` old. A message without a timestamp isn't
    /// held.
    fn delay(self, age: Duration) -> Route;

    /// Drops messages whose timestamp is `age` old by the time of their handler call, or of a retry. Dropped messages
    /// count as done. A message without a timestamp never expires.
    fn expire_after(self, age: Duration) -> Route;

    /// Holds each partition until it has [insights](Context::insights) that give its end.
    fn require_insights(self) -> Route;

    /// Commits each job's records and offsets in one transaction. It takes the prefix of the
    /// transactional ids, or [`Transactions`].
    fn transactional(self, settings: impl Into<Transactions>) -> Route;

    /// Consumes the topics whose whole name matches, including those that are created later. It takes a regular
    /// expression, or a [`TopicPattern`]. What the route was given as its topic is then only its name.
    /// [`Route::topic_matcher`] says which topics are left out.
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

    /// Asks for the partition's unfinished messages, up to and including `offset`, to run on one
    /// lane in offset order. Jobs that are running end first. The highest request wins. It does
    /// nothing on a route without virtual partitions.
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
    fn pipe(&self, message: &Message, topic: impl Into<Topic>) -> Delivery;

    /// Sends messages on to another topic now, in order, and returns a future for all their
    /// acknowledgements. If one fails, so does the future, though others may have been stored.
    fn pipe_all<'a>(
        &self,
        messages: impl IntoIterator<Item = &'a Message>,
        topic: impl Into<Topic>,
    ) -> impl Future<Output = Result<Vec<Delivered>, KafkaError>> + Send;

    /// The record that [`pipe`](Self::pipe) sends, to change and send yourself. It has the message's
    /// key, value and headers, and [those that name its source](Record::forwarding). Messages
    /// with one key keep their order, and so do those of one partition that have none.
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
