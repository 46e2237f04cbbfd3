//! Outages, deferral, schedules, and other waits.

mod deferral;
mod kafka;
mod on_purpose;
mod outages;
mod schedule;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// What the handlers call. It starts out down.
#[derive(Clone, Default)]
struct Service(Arc<AtomicBool>);

impl Service {
    fn is_down(&self) -> bool {
        !self.0.load(SeqCst)
    }

    fn mend(&self) {
        self.0.store(true, SeqCst);
    }
}
