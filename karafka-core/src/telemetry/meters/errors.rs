//! Counts one client's errors by kind.

use litemap::LiteMap;
use metrics::Counter;
use parking_lot::Mutex;

use super::catalogue::{ERRORS, Labels};
use crate::telemetry::events::{ErrorKind, Event, Observe, Source};

pub(crate) struct ErrorMeters {
    labels: Labels,
    /// An extension's kinds are added as they come.
    counters: Mutex<LiteMap<ErrorKind, Counter>>,
}

impl ErrorMeters {
    /// The producer belongs to no group. To Prometheus, an empty label is none.
    pub(crate) fn of_producer() -> Self {
        Self::new(Labels::of_group(""), &[ErrorKind::PRODUCER])
    }

    #[cfg(feature = "fleet")]
    pub(crate) fn of_fleet() -> Self {
        Self::new(Labels::of_group(""), &[ErrorKind::FLEET])
    }

    pub(super) fn new(labels: Labels, kinds: &[ErrorKind]) -> Self {
        let counters = kinds.iter().map(|kind| (*kind, counter(&labels, *kind))).collect();
        Self { labels, counters: Mutex::new(counters) }
    }
}

fn counter(labels: &Labels, kind: ErrorKind) -> Counter {
    ERRORS.counter(&labels.and("kind", kind))
}

impl Observe for ErrorMeters {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        if let Event::Error(error) = event {
            let mut counters = self.counters.lock();
            counters.entry(error.kind()).or_insert_with(|| counter(&self.labels, error.kind())).increment(1);
        }
    }
}
