//! The throttle of each partition.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use karafka_core::extension::{Allowance, Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter, Setting};
use karafka_core::{InvalidSetting, Message, TopicPartition};
use parking_lot::Mutex;

use super::window::{Rate, Window};

/// The windows of revoked partitions, so that one which is assigned again gets no new allowance.
type RevokedWindows = Arc<Mutex<HashMap<TopicPartition, Window>>>;

pub(crate) struct Throttle(pub(crate) Rate);

impl FilterPolicy for Throttle {
    fn settings(&self) -> Vec<Setting<'_, dyn FilterPolicy>> {
        self.0.settings(["throttle.count", "throttle.per"], |rate| Arc::new(Self(rate)))
    }

    fn start(&self) -> MakeFilter {
        let (rate, revoked) = (self.0, RevokedWindows::default());
        Box::new(move |partition| {
            let window = revoked.lock().remove(partition).unwrap_or_else(|| Window::new(rate));
            let (partition, revoked) = (partition.clone(), Arc::clone(&revoked));
            Box::new(Throttled { rate, partition, window, last_used: None, revoked })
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
    revoked: RevokedWindows,
}

impl Filter for Throttled {
    fn allowance(&mut self, cx: &FilterContext<'_>) -> Allowance {
        if cx.has_operator_throttle() {
            return Allowance::Unlimited;
        }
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
        let mut revoked = self.revoked.lock();
        // Prune only now and then, or revoking many partitions would take quadratic time.
        if let Some(now) = self.last_used.filter(|_| revoked.len().is_power_of_two()) {
            revoked.retain(|_, window| !window.is_empty(now));
        }
        revoked.insert(self.partition.clone(), std::mem::replace(&mut self.window, Window::new(self.rate)));
    }
}
