//! Filters: what holds for all, and each built-in one.

mod age;
mod contract;
mod holding;
mod kafka;
mod sharing;
mod throttle;

use std::sync::Arc;
use std::time::Duration;

use karafka_core::AppBuilder;
use karafka_core::extension::{Filter, FilterContext, Verdict};
use karafka_core::prelude::*;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;
use tokio::time::Instant;

use crate::support::*;

/// Each way of scheduling.
const MODES: [fn(Route) -> Route; 3] = [
    |route| route,
    |route| route.virtual_partitions(VirtualPartitions::by_key().max_partitions(4)),
    |route| route.parallel_keys(ParallelKeys::by_key()),
];

struct Rule(Arc<dyn Fn(i64) -> Verdict + Send + Sync>);

impl Filter for Rule {
    fn check(&mut self, message: &Message, _: &FilterContext<'_>) -> Verdict {
        self.0(message.offset().get())
    }
}

/// Adds a filter that goes by the offset. Returns the offsets that it is asked about too.
fn ruled(route: Route, rule: impl Fn(i64) -> Verdict + Send + Sync + 'static) -> (Route, Log<i64>) {
    let asked = Log::default();
    let log = asked.clone();
    let rule = Arc::new(move |offset| {
        log.push(offset);
        rule(offset)
    });
    (route.filter(move |_| Rule(rule.clone())), asked)
}

/// A rule that gives a verdict the first time that it meets an offset, and passes all else.
fn once_at(at: i64, verdict: Verdict) -> impl Fn(i64) -> Verdict + Send + Sync + 'static {
    let verdict = parking_lot::Mutex::new(Some(verdict));
    move |offset| verdict.lock().take_if(|_| offset == at).unwrap_or(Verdict::Pass)
}

/// When handlers were given each message, with its partition and offset.
#[derive(Clone, Default)]
struct Times(Log<(Instant, i32, i64)>);

impl Times {
    fn note(&self, messages: &[Message]) {
        let now = Instant::now();
        messages.iter().for_each(|message| self.0.push((now, message.partition().get(), message.offset().get())));
    }

    /// A per-message route whose calls take as long as `takes` says for the offset.
    fn each(&self, topic: &str, takes: fn(i64) -> Duration) -> Route {
        Route::each_with(topic, self.clone(), move |times: Self, message: Message, _| async move {
            times.note(std::slice::from_ref(&message));
            spend(takes(message.offset().get())).await;
            Ok(())
        })
    }

    /// A batch route whose calls take as long as `takes` says for the partition.
    fn batches(&self, takes: fn(i32) -> Duration) -> Route {
        Route::batch_with(TOPIC, self.clone(), move |times: Self, batch: Batch, _| async move {
            times.note(&batch);
            spend(takes(batch[0].partition().get())).await;
            Ok(())
        })
    }

    fn of(&self, partition: i32) -> Vec<Instant> {
        self.0.pick(|(at, number, _)| (*number == partition).then_some(*at))
    }

    fn all(&self) -> Vec<Instant> {
        self.0.pick(|(at, ..)| Some(*at))
    }

    fn offsets(&self) -> Vec<i64> {
        self.0.pick(|(.., offset)| Some(*offset))
    }
}

async fn with_partitions(app: AppBuilder, count: u16) -> Harness {
    Harness::builder(app).partitions(count).start().await.unwrap()
}

async fn spend(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}

fn at_once<T>(_: T) -> Duration {
    Duration::ZERO
}

/// The most of these moments in any window of this length.
fn busiest(times: Vec<Instant>, window: Duration) -> usize {
    let times = sorted(times);
    let from = |index: usize| times[index..].partition_point(|later| *later < times[index] + window);
    (0..times.len()).map(from).max().unwrap_or(0)
}

/// So many records with keys of their own, for each partition.
fn backlog(partitions: std::ops::Range<i32>, count: usize) -> impl Iterator<Item = Record> {
    partitions.flat_map(move |partition| distinct(count).map(move |record| record.partition(partition)))
}
