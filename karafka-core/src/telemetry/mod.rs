//! What an app tells of itself: events, metrics, status, insights and traces.

pub(crate) mod events;
pub(crate) mod insights;
pub(crate) mod meters;
pub(crate) mod run_error;
pub(crate) mod status;
pub(crate) mod traces;
