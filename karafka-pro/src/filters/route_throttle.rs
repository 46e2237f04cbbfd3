//! The throttle that a route's partitions share.

use std::sync::Arc;

use karafka_core::extension::{Allowance, Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter};
use karafka_core::{InvalidSetting, Message};
use parking_lot::Mutex;

use super::line::{Line, SharerId};
use super::window::Rate;

pub(crate) struct RouteThrottle(pub(crate) Rate);

impl FilterPolicy for RouteThrottle {
    fn start(&self) -> MakeFilter {
        let line = Arc::new(Mutex::new(Line::new(self.0)));
        Box::new(move |_| Box::new(Share { id: line.lock().join(), line: Arc::clone(&line) }))
    }

    fn check(&self, _: &FilterOutline<'_>) -> Vec<InvalidSetting> {
        self.0.check("throttle_route")
    }
}

struct Share {
    line: Arc<Mutex<Line>>,
    id: SharerId,
}

impl Filter for Share {
    fn allowance(&mut self, cx: &FilterContext<'_>) -> Allowance {
        self.line.lock().allowance(self.id, cx.now().instant())
    }

    fn handed_out(&mut self, _: &Message, _: &FilterContext<'_>) {
        self.line.lock().hand_out(self.id);
    }

    fn begun(&mut self, count: usize, cx: &FilterContext<'_>) {
        self.line.lock().window.begun(count, cx.now().instant());
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.line.lock().leave(self.id);
    }
}
