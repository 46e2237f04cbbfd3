//! Hands fetched messages back to the thread that allocated them, to be freed there.
//!
//! librdkafka allocates each message on its broker's thread. If another thread frees them meanwhile, the two fight over
//! a lock in the allocator, which with glibc more than doubles the cost of a small message. So a drain leaves them here,
//! and the broker's thread frees them when it has sent its next fetch and would only wait.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::sys;

/// A message keeps its whole fetch response alive, which isn't worth it for fewer than these.
const FEWEST: usize = 32;
/// A thread that has sent no fetch for this long isn't allocating either.
const LONGEST_WAIT: Duration = Duration::from_millis(200);
/// What librdkafka spends on a fetched message besides its bytes.
pub(crate) const QUEUED_OVERHEAD: usize = 300;
/// The most that may wait, in multiples of `fetch.max.bytes`. It has room for one and a half fetches of small messages.
const LIMIT_IN_FETCHES: usize = 6;
const HIGHEST_LIMIT: usize = 32 << 20;

/// A message from a partition's queue. Dropping it frees it.
#[repr(transparent)]
pub(super) struct Fetched(pub(super) *mut sys::rd_kafka_message_t);

// SAFETY: a message may be freed on any thread.
unsafe impl Send for Fetched {}

impl Drop for Fetched {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the message is ours, and its client is destroyed only after `Spent::free_all`.
        unsafe { sys::rd_kafka_message_destroy(self.0) };
    }
}

struct Drain<M> {
    broker: i32,
    since: Instant,
    weight: usize,
    _messages: Vec<M>,
}

/// One consumer's messages that are copied and not yet freed. Nothing is freed under the lock.
pub(super) struct Spent<M = Fetched> {
    limit: usize,
    drains: Mutex<Vec<Drain<M>>>,
}

impl<M> Spent<M> {
    pub(super) fn new(fetch_max_bytes: usize) -> Self {
        Self { limit: fetch_max_bytes.saturating_mul(LIMIT_IN_FETCHES).min(HIGHEST_LIMIT), drains: Mutex::default() }
    }

    /// Takes messages of `size` bytes in all, which came from `broker`.
    pub(super) fn add(&self, broker: i32, messages: Vec<M>, size: usize, now: Instant) {
        if messages.len() < FEWEST {
            return;
        }
        let drain = Drain { broker, since: now, weight: size + messages.len() * QUEUED_OVERHEAD, _messages: messages };
        let mut drains = self.drains.lock();
        if drain.weight + drains.iter().map(|drain| drain.weight).sum::<usize>() <= self.limit {
            drains.push(drain);
        }
    }

    pub(super) fn free_from(&self, broker: i32) {
        self.free(|drain| drain.broker == broker);
    }

    /// Frees what no broker's thread has come for, because its partitions are paused or it has left the cluster.
    pub(super) fn free_overdue(&self, now: Instant) {
        self.free(|drain| now.saturating_duration_since(drain.since) >= LONGEST_WAIT);
    }

    /// A live message blocks its client's destruction.
    pub(super) fn free_all(&self) {
        self.free(|_| true);
    }

    fn free(&self, is_due: impl Fn(&Drain<M>) -> bool) {
        let due: Vec<_> = self.drains.lock().extract_if(.., |drain| is_due(drain)).collect();
        drop(due);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Adds `count` messages of 100 bytes, and returns how to count those that are not freed.
    fn add(spent: &Spent<Arc<()>>, broker: i32, count: usize, now: Instant) -> impl Fn() -> usize + use<> {
        let message = Arc::new(());
        spent.add(broker, vec![Arc::clone(&message); count], 100 * count, now);
        move || Arc::strong_count(&message) - 1
    }

    #[test]
    fn messages_wait_for_their_own_broker_and_not_for_ever() {
        let (spent, now) = (Spent::new(1 << 20), Instant::now());
        let [first, second] = [1, 2].map(|broker| add(&spent, broker, 100, now));
        let later = add(&spent, 2, 100, now + LONGEST_WAIT / 2);
        spent.free_from(1);
        assert_eq!([first(), second(), later()], [0, 100, 100]);
        spent.free_overdue(now + LONGEST_WAIT);
        assert_eq!([second(), later()], [0, 100]);
        spent.free_all();
        assert_eq!(later(), 0);
    }

    #[test]
    fn what_is_over_the_limit_or_not_worth_it_is_freed_at_once() {
        let (spent, now) = (Spent::new(10_000), Instant::now());
        let [few, fits, over] = [FEWEST - 1, 100, 51].map(|count| add(&spent, 1, count, now));
        assert_eq!([few(), fits(), over()], [0, 100, 0]);
        spent.free_from(1);
        assert_eq!(add(&spent, 1, 150, now)(), 150);
    }
}
