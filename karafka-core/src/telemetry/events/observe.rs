//! The traits of event observers and statistics decorators.

use std::sync::Arc;

use super::{Event, Source};
use crate::model::statistics::Statistics;

/// Watches events.
#[diagnostic::on_unimplemented(note = "for a closure, use `AppBuilder::on_event` or `AppBuilder::on_error`")]
pub trait Observe: Send + Sync + 'static {
    /// Called for each event of each of the app's clients, on that client's thread.
    fn observe(&self, event: &Event<'_>, source: &Source);
}

impl<T: Observe + ?Sized> Observe for Arc<T> {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        T::observe(self, event, source);
    }
}

/// Changes statistics before insights, metrics and observers see them.
pub trait DecorateStatistics: Send + Sync + 'static {
    /// Called for each report, in the order that the decorators were added.
    fn decorate(&self, statistics: &mut Statistics, source: &Source);
}

impl<T: DecorateStatistics + ?Sized> DecorateStatistics for Arc<T> {
    fn decorate(&self, statistics: &mut Statistics, source: &Source) {
        T::decorate(self, statistics, source);
    }
}

/// Makes an observer of a closure.
pub(crate) struct OnEvent<F>(pub(crate) F);

impl<F: Fn(&Event<'_>) + Send + Sync + 'static> Observe for OnEvent<F> {
    fn observe(&self, event: &Event<'_>, _: &Source) {
        self.0(event);
    }
}
