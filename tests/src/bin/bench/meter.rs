//! Measures a contender from inside its process, from its first message to its last, so that
//! joining and leaving the group don't count.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

/// An idle contender has this long to join its group, and is then measured for as long again.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) handled: u64,
    pub(crate) seconds: f64,
    /// Of all the process's threads.
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_resident_bytes: u64,
    /// Figures that only some workloads have, by name.
    #[serde(default)]
    pub(crate) others: BTreeMap<String, f64>,
}

impl Outcome {
    pub(crate) fn rate(&self) -> f64 {
        self.handled as f64 / self.seconds
    }

    pub(crate) fn cpu_nanos_each(&self) -> f64 {
        self.cpu_seconds * 1e9 / self.handled.max(1) as f64
    }

    pub(crate) fn resident_mebibytes(&self) -> f64 {
        self.peak_resident_bytes as f64 / f64::from(1 << 20)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, cpu, resident) = (self.rate(), self.cpu_nanos_each(), self.resident_mebibytes());
        write!(f, "{rate:.0} messages/s for {:.1} s, {cpu:.0} ns of CPU each, {resident:.0} MiB", self.seconds)?;
        self.others.iter().try_for_each(|(name, figure)| write!(f, ", {name} {figure:.2}"))
    }
}

#[derive(Default)]
pub(crate) struct Meter {
    wanted: u64,
    handled: AtomicU64,
    /// The time, and the CPU that the process had used.
    began: OnceLock<(Duration, Duration)>,
    ended: OnceLock<(Duration, Duration)>,
    latencies: Mutex<Vec<Duration>>,
    done: Notify,
}

impl Meter {
    /// It lives as long as the process, so that a handler's hold on it costs nothing.
    pub(crate) fn new(wanted: u64) -> &'static Self {
        Box::leak(Box::new(Self { wanted, ..Self::default() }))
    }

    /// Call it before handling a message.
    #[inline]
    pub(crate) fn begin(&self) {
        self.began.get_or_init(clocks);
    }

    /// Counts handled messages, and says whether that was the last.
    #[inline]
    pub(crate) fn count(&self, messages: usize) -> bool {
        let done = self.handled.fetch_add(messages as u64, Relaxed) + messages as u64 >= self.wanted;
        if done {
            self.ended.get_or_init(clocks);
            self.done.notify_one();
        }
        done
    }

    /// The time from `start`, on the [`monotonic`] clock, to the first message.
    pub(crate) fn wait_since(&self, start: Duration) -> Duration {
        self.began.get().map_or(Duration::ZERO, |(began, _)| began.saturating_sub(start))
    }

    /// The part of the messages that has been handled.
    pub(crate) fn progress(&self) -> f64 {
        self.handled.load(Relaxed) as f64 / self.wanted as f64
    }

    /// Notes how late a value is that begins with the time it was due.
    pub(crate) fn note_latency(&self, value: &[u8]) {
        let due = value.first_chunk().map_or(0, |due| u64::from_le_bytes(*due));
        self.latencies.lock().push(monotonic().saturating_sub(Duration::from_nanos(due)));
    }

    pub(crate) async fn done(&self) {
        self.done.notified().await;
    }

    pub(crate) fn outcome(&self) -> Result<Outcome> {
        let (began, ended) = self.began.get().zip(self.ended.get()).context("it stopped before the last message")?;
        let (seconds, cpu_seconds) = ((ended.0 - began.0).as_secs_f64(), (ended.1 - began.1).as_secs_f64());
        let mut others = BTreeMap::new();
        // The first third arrives while the contender joins its group and catches up.
        let mut latencies = self.latencies.lock();
        let warm = latencies.len() / 3;
        let latencies = &mut latencies[warm..];
        latencies.sort_unstable();
        for (name, percent) in [("p50 ms", 50), ("p99 ms", 99)] {
            others.extend(
                latencies.get(latencies.len() * percent / 100).map(|late| (name.into(), late.as_secs_f64() * 1e3)),
            );
        }
        others.extend((self.wanted == 0).then(|| ("% of a core".into(), cpu_seconds / seconds * 100.0)));
        Ok(Outcome {
            handled: self.handled.load(Relaxed),
            seconds,
            cpu_seconds,
            peak_resident_bytes: peak_resident_bytes()?,
            others,
        })
    }
}

pub(crate) fn peak_resident_bytes() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status").context("the benchmark needs Linux's /proc")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    Ok(peak.context("/proc/self/status has no VmHWM")? * 1024)
}

/// Uses this much of the thread's CPU time, however often it is interrupted. The clock is a system call, so it is read
/// only twice if it isn't.
pub(crate) fn burn(micros: u64) {
    let until = read(libc::CLOCK_THREAD_CPUTIME_ID) + Duration::from_micros(micros);
    let mut left = Duration::from_micros(micros);
    while !left.is_zero() {
        let end = monotonic() + left;
        while monotonic() < end {}
        left = until.saturating_sub(read(libc::CLOCK_THREAD_CPUTIME_ID));
    }
}

/// A clock that all processes share.
pub(crate) fn monotonic() -> Duration {
    read(libc::CLOCK_MONOTONIC)
}

fn clocks() -> (Duration, Duration) {
    (monotonic(), read(libc::CLOCK_PROCESS_CPUTIME_ID))
}

#[allow(unsafe_code)]
fn read(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    Duration::from_secs(time.tv_sec.unsigned_abs()) + Duration::from_nanos(time.tv_nsec.unsigned_abs())
}
