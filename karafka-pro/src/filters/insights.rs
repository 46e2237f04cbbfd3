//! Starts no job of a partition whose statistics aren't known.

use std::time::Duration;

use karafka_core::InvalidSetting;
use karafka_core::extension::{Allowance, Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter};

const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct RequireInsights;

impl FilterPolicy for RequireInsights {
    fn start(&self) -> MakeFilter {
        Box::new(|_| Box::new(Self))
    }

    fn check(&self, route: &FilterOutline<'_>) -> Vec<InvalidSetting> {
        let reason = "needs statistics: set statistics_interval() to more than zero and less than 5 minutes, \
            which is how long insights last";
        Vec::from_iter((!route.has_insights()).then(|| InvalidSetting::new("require_insights", reason)))
    }
}

impl Filter for RequireInsights {
    fn allowance(&mut self, cx: &FilterContext<'_>) -> Allowance {
        // A report from before the first fetch has no end, and so no lag.
        match cx.insights().and_then(|figures| figures.end_offset()) {
            Some(_) => Allowance::Unlimited,
            None => Allowance::Wait(RECHECK_INTERVAL),
        }
    }
}
