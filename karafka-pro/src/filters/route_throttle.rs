//! The throttle that a route's partitions share.

use std::sync::Arc;

use karafka_core::extension::{Allowance, Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter, Setting};
use karafka_core::{InvalidSetting, Message};
use parking_lot::Mutex;

use super::fair_share::{FairShare, ShareId};
use super::window::Rate;

pub(crate) struct RouteThrottle(pub(crate) Rate);

impl FilterPolicy for RouteThrottle {
    fn settings(&self) -> Vec<Setting<'_, dyn FilterPolicy>> {
        self.0.settings(["throttle_route.count", "throttle_route.per"], |rate| Arc::new(Self(rate)))
    }

    fn start(&self) -> MakeFilter {
        let fair_share = Arc::new(Mutex::new(FairShare::new(self.0)));
        Box::new(move |_| Box::new(Share { id: fair_share.lock().join(), fair_share: Arc::clone(&fair_share) }))
    }

    fn check(&self, _: &FilterOutline<'_>) -> Vec<InvalidSetting> {
        self.0.check("throttle_route")
    }
}

struct Share {
    fair_share: Arc<Mutex<FairShare>>,
    id: ShareId,
}

impl Filter for Share {
    fn allowance(&mut self, cx: &FilterContext<'_>) -> Allowance {
        if cx.has_operator_throttle() {
            return Allowance::Unlimited;
        }
        self.fair_share.lock().allowance(self.id, cx.now().instant())
    }

    fn handed_out(&mut self, _: &Message, _: &FilterContext<'_>) {
        self.fair_share.lock().hand_out(self.id);
    }

    fn begun(&mut self, count: usize, cx: &FilterContext<'_>) {
        self.fair_share.lock().window.begun(count, cx.now().instant());
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.fair_share.lock().leave(self.id);
    }
}
