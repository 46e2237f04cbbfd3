//! What users write against: routes and their policies, handlers, the [`Coordinator`](crate::Coordinator) and the
//! extension traits.

mod backoff;
pub(crate) mod coordinator;
pub mod extension;
pub(crate) mod flood_guard;
mod give_up;
pub(crate) mod handler;
mod route;
mod spec;
pub(crate) mod steering;

pub use backoff::Backoff;
pub use flood_guard::FloodGuard;
pub(crate) use give_up::GiveUp;
pub use give_up::{DeadLetterQueue, SkipRule};
pub use route::Route;
pub(crate) use spec::RouteSpec;

/// What to do when the offset to read is not in the log, because retention has removed it or the topic was recreated.
/// The gap is always reported, with both offsets. [`Route::out_of_range`] covers truncated logs and recreated topics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OutOfRange {
    /// Go on from the oldest message.
    #[default]
    Earliest,
    /// Go on from the next message to be written.
    Latest,
    /// Stop the app.
    Stop,
}
