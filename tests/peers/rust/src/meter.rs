//! Measures the process from its first message to its last.

use std::error::Error;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

#[derive(Default)]
pub struct Meter {
    wanted: usize,
    handled: AtomicUsize,
    /// The time, and the CPU that the process had used.
    began: OnceLock<(Instant, Duration)>,
    ended: OnceLock<(Instant, Duration)>,
    done: Notify,
}

impl Meter {
    pub fn new(wanted: usize) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// Call it before handling a message.
    pub fn begin(&self) {
        self.began.get_or_init(clocks);
    }

    pub fn count(&self, messages: usize) {
        if self.handled.fetch_add(messages, Relaxed) + messages >= self.wanted {
            self.ended.get_or_init(clocks);
            self.done.notify_one();
        }
    }

    pub async fn done(&self) {
        self.done.notified().await;
    }

    pub fn report(&self) -> Result<(), Box<dyn Error>> {
        let (began, ended) = self.began.get().zip(self.ended.get()).ok_or("it stopped before the last message")?;
        let status = std::fs::read_to_string("/proc/self/status")?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        println!(
            r#"{{"handled":{},"seconds":{},"cpu_seconds":{},"peak_resident_bytes":{}}}"#,
            self.handled.load(Relaxed),
            (ended.0 - began.0).as_secs_f64(),
            (ended.1 - began.1).as_secs_f64(),
            peak.ok_or("/proc/self/status has no VmHWM")?.trim().parse::<u64>()? * 1024,
        );
        Ok(())
    }
}

fn clocks() -> (Instant, Duration) {
    (Instant::now(), clock_gettime(ClockId::ProcessCPUTime).try_into().expect("CPU time is never negative"))
}
