//! What operators have decided for a consumer group, and what outlasts any assignment: pauses and limits.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::time::{Duration, SystemTime};

use crate::model::message::{Partition, Topic};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Steering {
    /// By topic, or by the name of a route with a pattern.
    pub(crate) pauses: BTreeMap<Topic, Arc<Pauses>>,
    /// By route.
    pub(crate) limits: BTreeMap<Topic, Limits>,
}

/// The pauses of one topic, each with its end.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pauses {
    pub(crate) whole: Option<SystemTime>,
    pub(crate) partitions: BTreeMap<Partition, SystemTime>,
    pub(crate) keys: BTreeMap<Vec<u8>, SystemTime>,
}

impl Pauses {
    pub(crate) fn of_partition(&self, partition: Partition) -> Option<SystemTime> {
        self.whole.max(self.partitions.get(&partition).copied())
    }
}

/// A route's limits in each process, in place of those that its code and settings give.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Limits {
    pub(crate) concurrency: Option<NonZeroU16>,
    pub(crate) throttle: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rate {
    pub(crate) count: NonZeroU32,
    pub(crate) per: Duration,
}

/// What a route's strategy and filters can see of its [`Limits`].
#[derive(Debug, Default)]
pub(crate) struct SharedLimits {
    /// Zero for none.
    concurrency: AtomicU16,
    has_throttle: AtomicBool,
}

impl SharedLimits {
    pub(crate) fn set(&self, limits: Limits) {
        self.concurrency.store(limits.concurrency.map_or(0, NonZeroU16::get), Relaxed);
        self.has_throttle.store(limits.throttle.is_some(), Relaxed);
    }

    #[inline]
    pub(crate) fn concurrency(&self) -> Option<usize> {
        NonZeroU16::new(self.concurrency.load(Relaxed)).map(|jobs| jobs.get().into())
    }

    #[inline]
    pub(crate) fn has_throttle(&self) -> bool {
        self.has_throttle.load(Relaxed)
    }
}
