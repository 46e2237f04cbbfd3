//! How many failing messages a route takes for bad ones, before it takes them for an outage.

use std::time::Duration;

use crate::model::error::InvalidSetting;

const IN_A_ROW: u64 = 9;
const BEYOND_SUCCESSES: u64 = 100;

pub(crate) const FIRST_PROBE_WAIT: Duration = Duration::from_millis(5);

/// The wait between an outage's probes grows by a quarter each time, up to a second. The first 25 take about five
/// seconds, so that a good message among bad ones is soon found.
pub(crate) fn next_probe_wait(last: Duration) -> Duration {
    (last + last / 4).clamp(FIRST_PROBE_WAIT, Duration::from_secs(1))
}

/// Tells an outage from bad messages, so that an outage neither empties a topic nor hammers what is down.
///
/// When more than a burst of different messages have failed with no success between them, the route has an outage.
/// Until a message succeeds, it runs only probes, about one a second, and failures spend no attempts.
///
/// ```
/// use karafka_core::prelude::*;
///
/// // This topic is known to have runs of up to 50 bad messages.
/// let route = Route::each("imports", |_: Message, _: Context| async { Ok(()) })
///     .dead_letter_queue(DeadLetterQueue::new("imports.dlq").max_retries(2))
///     .flood_guard(FloodGuard::new().burst(50));
/// ```
///
/// Each process counts the failures by itself, across all the partitions and lanes of the route that it has.
///
/// # The stages of an outage
/// - **Probing.** A probe is a single message, or a batch under manual offsets. Probes start 5 ms apart, and slow down
///   to about one a second.
/// - **Recovering.** After a success, four jobs may start, and each further success allows another.
/// - **Over.** The outage ends when the recovery has gone well for 5 s and its limit no longer holds jobs back, or when
///   no failing message is left.
///
/// If the failing messages have all been deferred to a topic, the outage is still shown, but it holds no job back and
/// failures count as usual, until they would begin an outage. The first success ends it. A partition's new owner has to
/// find the outage again.
///
/// A message that has failed waits for its backoff before it is a probe again. An outage lets that backoff grow to 30 s
/// at most, so that work resumes soon afterwards. A backoff that was longer already stays as it was.
///
/// An outage is reported once, as `route.outage`, and logged again each minute. The status and the metrics show the
/// outage, but it fails neither liveness nor readiness.
///
/// # Good messages that are given up on
/// On one lane, a partition reaches its next message only by giving up on the last. So with `max_retries` and fewer
/// than ten busy partitions, up to nine good messages are dead-lettered or skipped before the outage is noticed, and
/// then one more every 2 minutes. None is if the handler returns [`Failure::unavailable`](crate::Failure::unavailable).
///
/// # A run of bad messages
/// Ten bad messages in a row look like an outage. Probes go first to messages that haven't been tried, and parallel
/// keys pick those from all that is fetched. So a good message soon succeeds, and the bad messages that it has
/// overtaken then spend their attempts as usual.
///
/// If nothing else can be tried, as on one lane, the route gives up on one message that has had its retries every
/// [`refill_every`](Self::refill_every). Meanwhile the partition is reported as stuck. Make such failures permanent, or
/// raise the [`burst`](Self::burst).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct FloodGuard {
    pub(crate) burst: Option<u64>,
    pub(crate) refill: Duration,
    pub(crate) covers_permanent: bool,
}

impl Default for FloodGuard {
    fn default() -> Self {
        Self::new()
    }
}

impl FloodGuard {
    /// The tenth message in a row that fails begins an outage. Permanent failures don't count.
    pub fn new() -> Self {
        Self { burst: None, refill: Duration::from_secs(120), covers_permanent: false }
    }

    /// No guard. Only [`Failure::unavailable`](crate::Failure::unavailable) begins an outage.
    pub fn off() -> Self {
        Self::new().burst(u64::MAX)
    }

    /// How many different messages of the route may fail in a row without an outage. Default: 9.
    ///
    /// It also guards against an outage that spares some messages: a partition gives up on at most this many more
    /// messages than have succeeded. That is 100 unless it is set here.
    ///
    /// That count starts again with each assignment. Beyond it, the partition gives up on one message every
    /// [`refill_every`](Self::refill_every). Until then the message is retried at the longest backoff, and the
    /// partition is reported as stuck.
    pub fn burst(self, messages: u64) -> Self {
        Self { burst: Some(messages), ..self }
    }

    /// How often one more message may be given up on without any success, so that a long run of bad messages does
    /// get through. That happens only while there is no untried message to probe with. Default: 2 minutes.
    pub fn refill_every(self, interval: Duration) -> Self {
        Self { refill: interval, ..self }
    }

    /// Makes permanent failures count too, in case a bad release can't decode anything.
    pub fn including_permanent(self) -> Self {
        Self { covers_permanent: true, ..self }
    }

    /// `None` if the guard is off.
    pub(crate) fn most_in_a_row(self) -> Option<usize> {
        usize::try_from(self.burst.unwrap_or(IN_A_ROW)).ok().filter(|_| self.burst != Some(u64::MAX))
    }

    pub(crate) fn most_beyond_successes(self) -> u64 {
        self.burst.unwrap_or(BEYOND_SUCCESSES)
    }

    pub(crate) fn check(self) -> impl Iterator<Item = InvalidSetting> {
        let reasons = [
            (self.burst == Some(0)).then_some("the burst must be at least 1"),
            self.refill.is_zero().then_some("refill_every must be more than zero; FloodGuard::off() removes the guard"),
        ];
        reasons.into_iter().flatten().map(|reason| InvalidSetting::new("flood_guard", reason))
    }
}
