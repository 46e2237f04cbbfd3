//! Wakes a thread that waits for work from several sources.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

/// An event count. A waiter reads [`rings`](Self::rings), looks for work, and then passes that count to `wait`, so a
/// wakeup in between is not lost. Unlike in the `event-listener` crate, waking takes no lock while nobody sleeps.
#[derive(Debug, Default)]
pub(crate) struct Doorbell {
    rings: AtomicU64,
    sleeping: AtomicBool,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Doorbell {
    pub(crate) fn rings(&self) -> u64 {
        self.rings.load(SeqCst)
    }

    pub(crate) fn ring(&self) {
        self.rings.fetch_add(1, SeqCst);
        if self.sleeping.load(SeqCst) && self.sleeping.swap(false, SeqCst) {
            // A waiter holds the lock from its last read of `rings` until it sleeps, so this can't notify too early.
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }

    pub(crate) fn wait(&self, seen: u64, deadline: Instant) {
        let mut guard = self.lock.lock();
        self.sleeping.store(true, SeqCst);
        if self.rings() == seen {
            self.wake.wait_until(&mut guard, deadline);
        }
    }
}
