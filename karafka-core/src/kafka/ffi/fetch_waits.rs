//! Shortens librdkafka's waits between fetches, while some partition empties its queue faster than they allow.
//!
//! librdkafka looks at a full queue again after `fetch.queue.backoff.ms`, and leaves its partition out of the fetches
//! until then. If the broker's other partitions are idle, it holds such a fetch for `fetch.wait.max.ms`, and only one is
//! in flight. So with fixed waits, a backlog gets one queueful for each wait, however fast the handler is. A compressed
//! fetch fills the queue alone. Larger queues would cost that memory for every partition, and waits that are always
//! short would have an idle consumer poll its brokers hundreds of times a second.
//!
//! So both properties are upper limits. Of the partitions whose queues may have been full, the fastest decides: each wait
//! is at most a quarter of the time that a queueful lasts it. That costs each broker at most four more fetches for each
//! queueful, and for each turn that a reader gives while other partitions wait.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Config, c_string, sys};

const FETCH_WAIT: &CStr = c"fetch.wait.max.ms";
const QUEUE_BACKOFF: &CStr = c"fetch.queue.backoff.ms";
/// The backoff and a held fetch then take half of a queueful's time, and leave half for the fetch that refills it.
const WAITS_PER_QUEUEFUL: f64 = 4.0;
const SHORTEST_WAIT_MS: u32 = 1;

/// How many queuefuls were drained lately. The count fades exponentially, so it is their rate times the memory.
#[derive(Clone, Copy)]
struct Turnover {
    queuefuls: f64,
    at: Instant,
}

impl Turnover {
    fn none(now: Instant) -> Self {
        Self { queuefuls: 0.0, at: now }
    }

    fn add(&mut self, queuefuls: f64, memory: Duration, now: Instant) {
        *self = Self { queuefuls: self.faded(memory, now) + queuefuls, at: now };
    }

    fn faded(self, memory: Duration, now: Instant) -> f64 {
        self.queuefuls * (-now.saturating_duration_since(self.at).div_duration_f64(memory)).exp()
    }
}

/// What has left one partition's queue.
#[derive(Clone)]
pub(super) struct Outflow {
    /// The queuefuls since the queue was last empty. While that is less than one, it may never have been full.
    since_empty: f64,
    turnover: Turnover,
}

impl Outflow {
    pub(super) fn none(now: Instant) -> Self {
        Self { since_empty: 0.0, turnover: Turnover::none(now) }
    }

    pub(super) fn on_empty(&mut self) {
        self.since_empty = 0.0;
    }
}

/// In milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Waits {
    fetch: u32,
    queue_backoff: u32,
}

/// The waits of one consumer, which librdkafka applies to all of its brokers.
pub(crate) struct FetchWaits {
    queue_messages: f64,
    queue_bytes: f64,
    longest: Waits,
    /// Both waits together. With less, a drain would be forgotten by the next fetch, and with more, the waits fall later.
    memory: Duration,
    fastest: Mutex<Turnover>,
    in_force: Mutex<Waits>,
}

impl FetchWaits {
    pub(super) fn new(config: &Config, now: Instant) -> Self {
        let number = |name: &CStr| config.number::<u32>(&name.to_string_lossy());
        let longest = Waits { fetch: number(FETCH_WAIT), queue_backoff: number(QUEUE_BACKOFF) };
        Self {
            queue_messages: number(c"queued.min.messages").into(),
            queue_bytes: f64::from(number(c"queued.max.messages.kbytes")) * 1000.0,
            longest,
            memory: Duration::from_millis(SHORTEST_WAIT_MS.max(longest.fetch + longest.queue_backoff).into()),
            fastest: Mutex::new(Turnover::none(now)),
            in_force: Mutex::new(longest),
        }
    }

    /// Counts messages of `size` bytes in all. A consumer that keeps up never fills the queue, and gains nothing from
    /// shorter waits, so they count only once a whole queueful has left without a break.
    pub(super) fn on_drain(&self, outflow: &mut Outflow, messages: usize, size: usize, now: Instant) {
        let drained = f64::max(messages as f64 / self.queue_messages, size as f64 / self.queue_bytes);
        let uncounted = if outflow.since_empty < 1.0 { outflow.since_empty } else { 0.0 };
        outflow.since_empty += drained;
        if outflow.since_empty < 1.0 {
            return;
        }
        outflow.turnover.add(uncounted + drained, self.memory, now);
        let mut fastest = self.fastest.lock();
        if outflow.turnover.queuefuls > fastest.faded(self.memory, now) {
            *fastest = outflow.turnover;
        }
    }

    /// Partitions that are fetched in turns wait for a held fetch at each turn, so a turn counts as a queueful.
    pub(crate) fn on_turn(&self, now: Instant) {
        self.fastest.lock().add(1.0, self.memory, now);
    }

    fn wanted(&self, now: Instant) -> Waits {
        let queueful_ms = self.memory.as_secs_f64() * 1000.0 / self.fastest.lock().faded(self.memory, now);
        // The cast saturates, so without any turnover there is no limit.
        let limit = SHORTEST_WAIT_MS.max((queueful_ms / WAITS_PER_QUEUEFUL).ceil() as u32);
        Waits { fetch: self.longest.fetch.min(limit), queue_backoff: self.longest.queue_backoff.min(limit) }
    }

    /// Sets the waits for the fetches that follow. Each request calls this, so heartbeats and metadata refreshes lengthen
    /// them again even if every queue is full and nobody polls.
    ///
    /// # Safety
    /// The client must be live, and the one whose configuration this was made from.
    pub(super) unsafe fn apply(&self, client: *mut sys::rd_kafka_t, now: Instant) {
        let (mut in_force, wanted) = (self.in_force.lock(), self.wanted(now));
        if std::mem::replace(&mut *in_force, wanted) == wanted {
            return;
        }
        for (name, millis) in [(FETCH_WAIT, wanted.fetch), (QUEUE_BACKOFF, wanted.queue_backoff)] {
            let Ok(value) = c_string(&millis.to_string()) else { continue };
            // SAFETY: librdkafka calls a live client's configuration read-only, so this rests on the source of the version
            // that `headers::check_version` demands. The configuration is part of the client's own allocation. For these
            // two properties the call stores one aligned `int`, sets a flag that our defaults have set already, and frees
            // nothing. The lock keeps writers apart. Other brokers' threads read the `int` without a lock, which C calls
            // a data race, but they only copy it into a request or a deadline, and either value will do. librdkafka's own
            // `rd_kafka_set_log_level` has the same race. The value is at most the one that librdkafka accepted.
            unsafe {
                let config = sys::rd_kafka_conf(client).cast_mut();
                sys::rd_kafka_conf_set(config, name.as_ptr(), value.as_ptr(), std::ptr::null_mut(), 0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Handle, text};
    use super::*;

    const QUEUE_BYTES: usize = 1_000_000;
    const QUEUE_MESSAGES: usize = 10_000;

    fn waits_of(fetch: u32, queue_backoff: u32, now: Instant) -> FetchWaits {
        FetchWaits::new(&config_of(fetch, queue_backoff), now)
    }

    fn config_of(fetch: u32, queue_backoff: u32) -> Config {
        let mut config = Config::new();
        config.set("queued.max.messages.kbytes", &(QUEUE_BYTES / 1000).to_string()).unwrap();
        config.set("queued.min.messages", &QUEUE_MESSAGES.to_string()).unwrap();
        config.set("fetch.wait.max.ms", &fetch.to_string()).unwrap();
        config.set("fetch.queue.backoff.ms", &queue_backoff.to_string()).unwrap();
        config
    }

    fn millis(count: u32) -> Duration {
        Duration::from_millis(count.into())
    }

    /// Drains so much from each of the partitions in each millisecond of two seconds, and returns the end.
    fn drain_steadily(
        waits: &FetchWaits,
        partitions: usize,
        (messages, size): (usize, usize),
        from: Instant,
    ) -> Instant {
        let mut outflows = vec![Outflow::none(from); partitions];
        for now in (1..=2000).map(|step| from + millis(step)) {
            outflows.iter_mut().for_each(|outflow| waits.on_drain(outflow, messages, size, now));
        }
        from + millis(2000)
    }

    #[test]
    fn each_wait_is_a_quarter_of_the_time_that_a_queueful_lasts_one_partition() {
        for (partitions, each_milli, fetch, queue_backoff) in [
            (1, (1, QUEUE_BYTES / 20), 5, 5),
            (1, (QUEUE_MESSAGES / 20, 0), 5, 5),
            (1, (1, QUEUE_BYTES / 200), 50, 10),
            (1, (1, QUEUE_BYTES * 10), 1, 1),
            // A slow handler, or little traffic, however much that is in all.
            (1, (1, QUEUE_BYTES / 500), 100, 10),
            (100, (1, QUEUE_BYTES / 500), 100, 10),
        ] {
            let start = Instant::now();
            let waits = waits_of(100, 10, start);
            let end = drain_steadily(&waits, partitions, each_milli, start);
            assert_eq!(waits.wanted(end), Waits { fetch, queue_backoff }, "{partitions} of {each_milli:?}");
        }
    }

    #[test]
    fn a_slow_partition_does_not_lengthen_the_waits_of_a_fast_one_but_time_does() {
        let start = Instant::now();
        let waits = waits_of(100, 10, start);
        assert_eq!(waits.wanted(start), waits.longest);
        let end = drain_steadily(&waits, 1, (1, QUEUE_BYTES / 20), start);
        waits.on_drain(&mut Outflow::none(end), 1, QUEUE_BYTES, end);
        assert_eq!(waits.wanted(end).fetch, 5);
        assert_eq!(waits.wanted(end + millis(1000)), waits.longest);
    }

    #[test]
    fn a_backlog_that_gets_one_queueful_for_each_wait_works_its_way_out_of_any_wait() {
        for (fetch, queue_backoff) in [(100, 10), (500, 1000), (10_000, 10), (0, 1000)] {
            let mut now = Instant::now();
            let (waits, mut outflow) = (waits_of(fetch, queue_backoff, now), Outflow::none(now));
            let mut in_force = waits.longest;
            for _ in 0..50 {
                waits.on_drain(&mut outflow, 1, QUEUE_BYTES, now);
                now += millis(in_force.fetch + in_force.queue_backoff);
                in_force = waits.wanted(now);
            }
            let (before, after) = (fetch + queue_backoff, in_force.fetch + in_force.queue_backoff);
            assert!(after * 25 < before && in_force.fetch <= fetch, "from {:?} to {in_force:?}", waits.longest);
        }
    }

    #[test]
    fn a_burst_costs_a_broker_at_most_four_more_fetches_for_each_queueful() {
        for queuefuls in [1, 10, 1000] {
            let start = Instant::now();
            let waits = waits_of(100, 10, start);
            waits.on_drain(&mut Outflow::none(start), 1, queuefuls * QUEUE_BYTES, start);
            let next = |now: &Instant| Some(*now + millis(waits.wanted(*now).fetch));
            let fetches =
                std::iter::successors(Some(start), next).take_while(|now| *now < start + millis(5000)).count();
            assert!((51..=50 + 4 * queuefuls).contains(&fetches), "{fetches} fetches after {queuefuls}");
        }
    }

    #[test]
    fn a_partition_whose_queue_never_fills_leaves_the_waits_alone() {
        let now = Instant::now();
        let (waits, mut outflow) = (waits_of(100, 10, now), Outflow::none(now));
        let drain_quarters = |outflow: &mut Outflow, count| {
            (0..count).for_each(|_| waits.on_drain(outflow, 1, QUEUE_BYTES / 4, now));
            outflow.on_empty();
            waits.wanted(now).fetch
        };
        assert_eq!([3, 3, 3, 4, 3, 8].map(|count| drain_quarters(&mut outflow, count)), [100, 100, 100, 28, 28, 10]);
    }

    #[test]
    fn both_waits_reach_a_live_client_and_come_back() {
        let client = Handle::new(sys::rd_kafka_type_t::RD_KAFKA_CONSUMER, config_of(100, 10), 0).unwrap();
        let (waits, start) = (client.fetch_waits(), Instant::now());
        let applied_at = |now| {
            // SAFETY: the client is live, the waits are its own, and the buffer has the size given.
            [FETCH_WAIT, QUEUE_BACKOFF].map(|name| unsafe {
                waits.apply(client.as_ptr(), now);
                let (config, mut value, mut size) = (sys::rd_kafka_conf(client.as_ptr()), [0; 16], 16);
                sys::rd_kafka_conf_get(config, name.as_ptr(), value.as_mut_ptr(), &raw mut size);
                text(value.as_ptr())
            })
        };
        (0..10).for_each(|_| waits.on_turn(start));
        assert_eq!(applied_at(start), ["3", "3"]);
        assert_eq!(applied_at(start + millis(1000)), ["100", "10"]);
    }
}
