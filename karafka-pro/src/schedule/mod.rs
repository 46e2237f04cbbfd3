//! Scheduled and recurring messages: a compacted topic of commands, and a route that sends what is due.

mod agenda;
mod cron;
mod format;
mod store;

use std::time::{Duration, SystemTime};

use karafka_core::extension::{Deferral, DeferredStore, StoreContext};
use karafka_core::{Context, Delivery, ErrorKind, Failure, Message, Producer, Record, Route, Topic};

use crate::compacted::Millis;
use crate::{ParallelKeys, RouteExt};
pub use cron::{Cron, Missed};
use format::When;

/// Sends records later, once or again and again. Each has an id, by which it can be replaced or cancelled.
///
/// Records are sent at least once, never early, and by one [dispatcher](Self::dispatcher) at a time. Each gets two
/// headers, which are the same if it is sent twice: `schedule_id` is its id, and `schedule_at` is the time that it was
/// due, in milliseconds since the epoch.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::prelude::*;
/// use karafka_pro::prelude::*;
///
/// let schedule = Schedule::on("shop.schedule");
/// let carts = Route::each_with("carts", schedule.clone(), async |schedule: Schedule, cart: Message, ctx: Context| {
///     let (id, tomorrow) = (format!("remind-{}", cart.text()?), ctx.now() + Duration::from_secs(24 * 3600));
///     schedule.send_at(ctx.producer(), &id, tomorrow, Record::to("reminders").content_of(&cart)).await?;
///     Ok(())
/// });
/// let app = App::builder("shop").route(carts).route(schedule.dispatcher());
/// ```
///
/// # Order
///
/// Records with the same topic and key in one partition of the schedule are sent one at a time, in the order of their
/// times. The id picks the partition, so give the schedule one partition if order matters across ids. A record without
/// a key keeps order only with the other runs of its own id.
///
/// # Limits
///
/// - Don't add partitions to the schedule's topic while anything is scheduled. An id would pick another partition, and
///   its new commands would neither replace nor cancel the old one.
/// - While a transaction is open on a partition of the schedule, that partition sends nothing, since a cancellation
///   could lie behind the transaction. Scheduling through a transactional route's `ctx.producer()` opens such a
///   transaction.
/// - Each scheduled record has an index entry in memory, outside the memory budget.
#[derive(Clone, Debug)]
#[must_use]
pub struct Schedule {
    topic: Topic,
}

impl Schedule {
    /// The kind of the error that is reported when the topic can't be used, a record there can't be read, or runs were
    /// missed. A topic that can't be used has the same effects as for [`Defer::ERROR`](crate::Defer::ERROR).
    ///
    /// A command that the dispatcher can't read, such as one with a time zone that it doesn't know, is reported and not
    /// sent. That command still replaces its id's earlier command, and stays in the topic until it is replaced or
    /// cancelled.
    pub const ERROR: ErrorKind = ErrorKind::new("schedule.error");

    /// A schedule in this topic, which must exist with `cleanup.policy=compact`. It may have any number of partitions,
    /// but don't add any while something is scheduled.
    ///
    /// If the topic is missing and the app doesn't declare it, the command `topics migrate` creates it with 4
    /// partitions.
    pub fn on(topic: impl Into<Topic>) -> Self {
        Self { topic: topic.into() }
    }

    /// The route that sends what is due. Run it in one consumer group, with as many processes as you like. The app's
    /// layers don't apply to it.
    ///
    /// # Failures
    ///
    /// A record that can't be delivered is an ordinary failing message of this route, and holds up only the records
    /// that keep order with it. By default it is retried for ever. Cancel or replace the record, or give the route a
    /// dead letter queue or a skip rule. An operator's [`retry_waiting_now`](karafka_core::PartitionHandle::retry_waiting_now)
    /// sends no scheduled record early.
    ///
    /// If failing records fill the memory that due records may take, they wait out their backoffs in the topic and take
    /// turns with the others. Meanwhile such a record is not the status's `blocker`, and the commands to retry, skip
    /// and dead-letter don't reach it.
    pub fn dispatcher(&self) -> Route {
        // The store keeps the order, by giving out one record of a key at a time.
        Route::each(&self.topic, dispatch)
            .parallel_keys(ParallelKeys::unordered())
            .deferral(Dispatcher)
            .without_app_layers()
    }

    /// Has `record` sent at `time`, in place of whatever has this id. The record is scheduled once the delivery
    /// succeeds, and is sent at once if its time has passed.
    pub fn send_at(&self, producer: &Producer, id: &str, time: SystemTime, record: Record) -> Delivery {
        producer.send(format::command(&self.topic, id, Some((&When::At(Millis::not_before(time)), &record))))
    }

    /// Has `record` sent at each of the times of `cron`, in place of whatever has this id.
    ///
    /// Calling it again with the same expression and zone, as each process may when it starts, neither repeats a run
    /// nor forgets one. A new expression or zone owes no runs from before it was set.
    pub fn send_every(&self, producer: &Producer, id: &str, cron: &Cron, record: Record) -> Delivery {
        producer.send(format::command(&self.topic, id, Some((&When::Every(cron.clone()), &record))))
    }

    /// Cancels whatever has this id, if anything has. If the delivery succeeds before the record's time, the record is
    /// not sent. A record whose time has come may be sent all the same.
    pub fn cancel(&self, producer: &Producer, id: &str) -> Delivery {
        producer.send(format::command(&self.topic, id, None))
    }
}

async fn dispatch(due: Message, ctx: Context) -> Result<(), Failure> {
    let record = format::outgoing(&due).ok_or_else(|| Failure::permanent("it is not a scheduled record"))?;
    ctx.producer().send(record).await?;
    Ok(())
}

struct Dispatcher;

impl Deferral for Dispatcher {
    fn topic(&self) -> Option<&Topic> {
        None
    }

    /// A record that can't be sent is a failing message like any other, unless those leave no room for the rest.
    fn longest_in_memory(&self) -> Duration {
        Duration::MAX
    }

    fn open(&self, context: StoreContext) -> Box<dyn DeferredStore> {
        Box::new(store::Store::new(context))
    }
}
