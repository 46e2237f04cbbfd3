//! Wakes a thread that waits for work from several sources.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

/// An event count. A waiter reads [`count`](Self::count), looks for work, and then passes that count to `wait`, so a
/// wakeup in between is not lost. Unlike in the `event-listener` crate, waking takes no lock while nobody sleeps.
#[derive(Debug, Default)]
pub(crate) struct Wakeup {
    count: AtomicU64,
    sleeping: AtomicBool,
    lock: Mutex<()>,
    condvar: Condvar,
}

impl Wakeup {
    pub(crate) fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub(crate) fn wake(&self) {
        self.count.fetch_add(1, SeqCst);
        if self.sleeping.load(SeqCst) && self.sleeping.swap(false, SeqCst) {
            // A waiter holds the lock from its last read of `count` until it sleeps, so this can't notify too early.
            drop(self.lock.lock());
            self.condvar.notify_all();
        }
    }

    pub(crate) fn wait(&self, seen: u64, deadline: Instant) {
        let mut guard = self.lock.lock();
        self.sleeping.store(true, SeqCst);
        if self.count() == seen {
            self.condvar.wait_until(&mut guard, deadline);
        }
    }
}
