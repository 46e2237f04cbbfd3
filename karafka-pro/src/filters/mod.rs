//! The built-in filters: throttles, a delay, an expiry, and the wait for insights.

mod age;
mod fair_share;
mod insights;
mod pace;
mod route_throttle;
mod throttle;
mod window;

pub(crate) use age::{Delay, Expiry};
pub(crate) use insights::RequireInsights;
pub(crate) use route_throttle::RouteThrottle;
pub(crate) use throttle::Throttle;
pub(crate) use window::Rate;
