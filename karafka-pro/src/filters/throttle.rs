//! The throttle of each partition.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use karafka_core::extension::{Allowance, Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter};
use karafka_core::{InvalidSetting, Message, TopicPartition};
use parking_lot::Mutex;

use super::window::{Rate, Window};

/// The windows of partitions that have left, so that one which comes back gets no new allowance.
type Absent = Arc<Mutex<HashMap<TopicPartition, Window>>>;

pub(crate) struct Throttle(pub(crate) Rate);

impl FilterPolicy for Throttle {
    fn start(&self) -> MakeFilter {
        let (rate, absent) = (self.0, Absent::default());
        Box::new(move |partition| {
            let window = absent.lock().remove(partition).unwrap_or_else(|| Window::new(rate));
            let (partition, absent) = (partition.clone(), Arc::clone(&absent));
            Box::new(Throttled { rate, partition, window, last_used: None, absent })
        })
    }

    fn check(&self, _: &FilterOutline<'_>) -> Vec<InvalidSetting> {
        self.0.check("throttle")
    }
}

struct Throttled {
    rate: Rate,
    partition: TopicPartition,
    window: Window,
    last_used: Option<Instant>,
    absent: Absent,
}

impl Filter for Throttled {
    fn allowance(&mut self, cx: &FilterContext<'_>) -> Allowance {
        self.window.allowance(*self.last_used.insert(cx.now().instant()))
    }

    fn handed_out(&mut self, _: &Message, _: &FilterContext<'_>) {
        self.window.hand_out();
    }

    fn begun(&mut self, count: usize, cx: &FilterContext<'_>) {
        self.window.begun(count, cx.now().instant());
    }
}

impl Drop for Throttled {
    fn drop(&mut self) {
        let mut absent = self.absent.lock();
        // Only now and then, or revoking many partitions would take quadratic time.
        if let Some(now) = self.last_used.filter(|_| absent.len().is_power_of_two()) {
            absent.retain(|_, window| !window.is_empty(now));
        }
        absent.insert(self.partition.clone(), std::mem::replace(&mut self.window, Window::new(self.rate)));
    }
}
