//! A record of handler calls, and the small things that most of these tests use.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Handle, Running};
use karafka_pro::prelude::*;
use karafka_tests::eventually;
use parking_lot::Mutex;

pub(crate) const TOPIC: &str = "orders";
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
/// The wait before each retry on a route of [`Calls`].
pub(crate) const BACKOFF: Duration = Duration::from_secs(10);

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A record for each word, with the word as its key. `-` has no key.
pub(crate) fn keyed(keys: &str) -> Vec<Record> {
    let record = |key| if key == "-" { Record::to(TOPIC) } else { Record::to(TOPIC).key(key) };
    keys.split_whitespace().map(record).collect()
}

/// Records that each have a key of their own.
pub(crate) fn distinct(count: usize) -> impl Iterator<Item = Record> {
    (0..count).map(|number| Record::to(TOPIC).key(format!("key-{number}")))
}

/// Virtual partitions in which a key's first digit is its lane.
pub(crate) fn by_digit(lanes: usize) -> VirtualPartitions {
    VirtualPartitions::by_key().max_partitions(lanes).reducer(|key, _| Ok(usize::from(key[0] - b'0')))
}

pub(crate) fn app(route: Route) -> AppBuilder {
    App::builder("lanes").route(route)
}

pub(crate) async fn start(app: AppBuilder) -> Running {
    app.build().unwrap().start().await.unwrap()
}

pub(crate) async fn ready(handle: &Handle) {
    eventually("readiness", async || handle.health().await.ready.then_some(())).await;
}

pub(crate) fn offsets(batch: &Batch) -> Vec<i64> {
    batch.iter().map(|message| message.offset().get()).collect()
}

pub(crate) fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

pub(crate) fn fail_if(fails: bool) -> Result<(), Failure> {
    if fails { Err("the database is away".into()) } else { Ok(()) }
}

/// One call of a per-message handler. `began` and `ended` are on a counter that all calls share.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) partition: i32,
    pub(crate) offset: i64,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) lane: u16,
    pub(crate) attempt: u32,
    pub(crate) collapsed: bool,
    pub(crate) began: usize,
    pub(crate) ended: Option<usize>,
    pub(crate) succeeded: bool,
}

#[derive(Debug, Default)]
struct Book {
    calls: Vec<Call>,
    clock: usize,
    running: usize,
    peak: usize,
}

/// The calls of a handler, in the order that they began.
#[derive(Clone, Debug, Default)]
pub(crate) struct Calls(Arc<Mutex<Book>>);

/// Ends a call in the book, also if it panics or is cancelled.
struct Open(Calls, usize);

impl Drop for Open {
    fn drop(&mut self) {
        let book = &mut *self.0.0.lock();
        (book.clock, book.running) = (book.clock + 1, book.running - 1);
        book.calls[self.1].ended = Some(book.clock);
    }
}

impl Calls {
    fn begin(&self, message: &Message, ctx: &Context) -> Open {
        let book = &mut *self.0.lock();
        (book.clock, book.running) = (book.clock + 1, book.running + 1);
        book.peak = book.peak.max(book.running);
        book.calls.push(Call {
            partition: message.partition().get(),
            offset: message.offset().get(),
            key: message.key().map(<[u8]>::to_vec),
            lane: ctx.lane().id().get(),
            attempt: ctx.attempt(),
            collapsed: ctx.is_collapsed(),
            began: book.clock,
            ended: None,
            succeeded: false,
        });
        Open(self.clone(), book.calls.len() - 1)
    }

    /// A route whose handler is given each message's offset.
    pub(crate) fn route<F, Fut>(&self, handler: F) -> Route
    where
        F: Fn(i64, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.route_for(TOPIC, move |message, ctx| handler(message.offset().get(), ctx))
    }

    pub(crate) fn route_for<F, Fut>(&self, topic: &str, handler: F) -> Route
    where
        F: Fn(Message, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let record = move |calls: Self, message: Message, ctx: Context| {
            let (open, call) = (calls.begin(&message, &ctx), handler(message, ctx));
            async move {
                call.await?;
                calls.0.lock().calls[open.1].succeeded = true;
                drop(open);
                Ok(())
            }
        };
        Route::each_with(topic, self.clone(), record).backoff(Backoff::fixed(BACKOFF))
    }

    /// A route that succeeds after as many seconds as `seconds` gives for the offset.
    pub(crate) fn taking(&self, seconds: fn(i64) -> u32) -> Route {
        self.route(move |offset, _| async move {
            work(seconds(offset)).await;
            Ok(())
        })
    }

    pub(crate) fn all(&self) -> Vec<Call> {
        self.0.lock().calls.clone()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().calls.len()
    }

    pub(crate) fn pick<T>(&self, pick: impl FnMut(&Call) -> Option<T>) -> Vec<T> {
        self.0.lock().calls.iter().filter_map(pick).collect()
    }

    /// The offsets of all calls.
    pub(crate) fn begun(&self) -> Vec<i64> {
        self.pick(|call| Some(call.offset))
    }

    /// The offsets that have succeeded, lowest first, with any repeats.
    pub(crate) fn done(&self) -> Vec<i64> {
        sorted(self.pick(|call| call.succeeded.then_some(call.offset)))
    }

    /// The offsets in the handler now, lowest first.
    pub(crate) fn running(&self) -> Vec<i64> {
        sorted(self.pick(|call| call.ended.is_none().then_some(call.offset)))
    }

    /// The offsets that have run collapsed, in order.
    pub(crate) fn collapsed(&self) -> Vec<i64> {
        self.pick(|call| call.collapsed.then_some(call.offset))
    }

    pub(crate) fn attempts(&self, offset: i64) -> Vec<u32> {
        self.pick(|call| (call.offset == offset).then_some(call.attempt))
    }

    /// The most calls at once.
    pub(crate) fn peak(&self) -> usize {
        self.0.lock().peak
    }

    /// Requires that each key had one call at a time, and that none went back.
    #[track_caller]
    pub(crate) fn assert_key_order(&self) {
        let mut last = HashMap::new();
        for call in self.all().into_iter().filter(|call| call.key.is_some()) {
            if let Some(before) = last.insert((call.partition, call.key.clone()), call.clone()) {
                let in_order = before.offset + i64::from(before.succeeded) <= call.offset;
                assert!(in_order && before.ended.is_some_and(|ended| ended < call.began), "{before:?}, then {call:?}");
            }
        }
    }
}

/// Takes so many seconds. With none, it doesn't wait at all.
pub(crate) async fn work(seconds: u32) {
    if seconds > 0 {
        tokio::time::sleep(SECOND * seconds).await;
    }
}
