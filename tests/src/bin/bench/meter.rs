//! Measures a contender from inside its process, from its first message to its last, so that
//! joining and leaving the group don't count.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) handled: u64,
    pub(crate) seconds: f64,
    /// Of all the process's threads.
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_resident_bytes: u64,
}

impl Outcome {
    pub(crate) fn rate(&self) -> f64 {
        self.handled as f64 / self.seconds
    }

    pub(crate) fn cpu_nanos_each(&self) -> f64 {
        self.cpu_seconds * 1e9 / self.handled as f64
    }

    pub(crate) fn resident_mebibytes(&self) -> f64 {
        self.peak_resident_bytes as f64 / f64::from(1 << 20)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, cpu, resident) = (self.rate(), self.cpu_nanos_each(), self.resident_mebibytes());
        write!(f, "{rate:.0} messages/s for {:.1} s, {cpu:.0} ns of CPU each, {resident:.0} MiB", self.seconds)
    }
}

pub(crate) struct Meter {
    wanted: u64,
    handled: AtomicU64,
    began: OnceLock<(Instant, Duration)>,
    ended: OnceLock<(Instant, Duration)>,
    done: Notify,
}

impl Meter {
    /// It lives as long as the process, so that a handler's hold on it costs nothing.
    pub(crate) fn new(wanted: u64) -> &'static Self {
        Box::leak(Box::new(Self {
            wanted,
            handled: AtomicU64::new(0),
            began: OnceLock::new(),
            ended: OnceLock::new(),
            done: Notify::new(),
        }))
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

    pub(crate) async fn done(&self) {
        self.done.notified().await;
    }

    pub(crate) fn outcome(&self) -> Result<Outcome> {
        let (began, ended) = self.began.get().zip(self.ended.get()).context("it stopped before the last message")?;
        let status = std::fs::read_to_string("/proc/self/status").context("the benchmark needs Linux's /proc")?;
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
        Ok(Outcome {
            handled: self.handled.load(Relaxed),
            seconds: (ended.0 - began.0).as_secs_f64(),
            cpu_seconds: (ended.1 - began.1).as_secs_f64(),
            peak_resident_bytes: peak.context("/proc/self/status has no VmHWM")? * 1024,
        })
    }
}

/// The time, and the CPU that the process has used.
#[allow(unsafe_code)]
fn clocks() -> (Instant, Duration) {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    (
        Instant::now(),
        Duration::from_secs(time.tv_sec.unsigned_abs()) + Duration::from_nanos(time.tv_nsec.unsigned_abs()),
    )
}
