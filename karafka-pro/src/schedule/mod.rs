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
/// They are sent at least once, never early, and by one [dispatcher](Self::dispatcher) at a time. Each gets the headers
/// `schedule_id` and `schedule_at`, which are the same if it is sent twice.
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
#[derive(Clone, Debug)]
#[must_use]
pub struct Schedule {
    topic: Topic,
}

impl Schedule {
    /// The kind of the error that is reported when the topic can't be used, a record there can't be read, or runs were missed.
    pub const ERROR: ErrorKind = ErrorKind::new("schedule.error");

    /// A schedule in this topic, which must exist with `cleanup.policy=compact`. An id picks its partition, so don't
    /// add partitions while anything is scheduled.
    pub fn on(topic: impl Into<Topic>) -> Self {
        Self { topic: topic.into() }
    }

    /// The route that sends what is due. Run it in one consumer group, with as many processes as you like. The app's
    /// layers don't apply to it.
    pub fn dispatcher(&self) -> Route {
        // The store keeps the order, by giving out one record of a key at a time.
        Route::each(&self.topic, dispatch)
            .parallel_keys(ParallelKeys::unordered())
            .deferral(Dispatcher)
            .without_app_layers()
    }

    /// Has `record` sent at `time`, in place of whatever has this id. It is scheduled once the delivery succeeds.
    pub fn send_at(&self, producer: &Producer, id: &str, time: SystemTime, record: Record) -> Delivery {
        producer.send(format::command(&self.topic, id, Some((&When::At(Millis::not_before(time)), &record))))
    }

    /// Has `record` sent at each of the times of `cron`, in place of whatever has this id. Calling it again with the same
    /// times, as each process may when it starts, neither repeats a run nor forgets one.
    pub fn send_every(&self, producer: &Producer, id: &str, cron: &Cron, record: Record) -> Delivery {
        producer.send(format::command(&self.topic, id, Some((&When::Every(cron.clone()), &record))))
    }

    /// Cancels whatever has this id, if anything has. If the delivery succeeds before the record's time, it is not sent.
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
