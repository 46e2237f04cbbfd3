//! Follows pauses through events, queries the end offsets of paused partitions, and corrects statistics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use karafka_core::extension::{DecorateStatistics, Observe};
use karafka_core::{ErrorEvent, ErrorKind, Event, Phase, Source, Statistics};
use parking_lot::Mutex;

use super::LagCompensation;
use super::registry::Registry;

/// The observer and the decorator behind [`LagCompensation`]. Clones share their state.
///
/// [`lag_compensation`](crate::AppBuilderExt::lag_compensation) installs one on an app. On a
/// [`Client`](karafka_core::Client), add one clone as an observer and another as a decorator. The refresher then works
/// only while you poll.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::Client;
/// use karafka_pro::{LagCompensation, Refresher};
///
/// let refresher = Refresher::new(LagCompensation::every(Duration::from_secs(10)));
/// let client = Client::builder("audit")
///     .kafka("statistics.interval.ms", 5000)
///     .observer(refresher.clone())
///     .statistics_decorator(refresher);
/// ```
#[derive(Clone, Debug)]
pub struct Refresher {
    settings: LagCompensation,
    /// By client name. Each subscription group has its own client.
    clients: Arc<Mutex<HashMap<Arc<str>, Registry>>>,
}

impl Refresher {
    /// The kind of the errors that it reports. After one, the next interval tries again.
    pub const ERROR: ErrorKind = ErrorKind::new("lag_compensation.refresher.error");

    /// A refresher that knows of no pause yet.
    pub fn new(settings: LagCompensation) -> Self {
        Self { settings, clients: Arc::default() }
    }

    /// Runs `change` on a client's registry, if it has one.
    fn with<T>(&self, client: &str, change: impl FnOnce(&mut Registry) -> T) -> Option<T> {
        self.clients.lock().get_mut(client).map(change)
    }

    fn refresh(&self, source: &Source, now: Instant) {
        let client = source.client_name();
        let Some(asked) = self.with(&client, |registry| registry.begin_query(&self.settings, now)).flatten() else {
            return;
        };
        let refresher = self.clone();
        source.find_end_offsets(asked.keys().cloned().collect(), move |ends, source| {
            let mut failures = Vec::new();
            refresher.with(&client, |registry| {
                registry.answered();
                for (partition, end) in ends {
                    if asked.get(&partition).is_some_and(|pause| registry.is_current(&partition, *pause)) {
                        match end {
                            Ok(end) => registry.record(partition, end),
                            Err(error) => failures.push((partition, error)),
                        }
                    }
                }
            });
            for (partition, error) in failures {
                let error = ErrorEvent::new(Self::ERROR, error).with_partition(&partition);
                source.report(error.with_consequence("its lag may be too low until the next refresh"));
            }
        });
    }
}

impl Observe for Refresher {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        let client = || source.client_name();
        match *event {
            Event::Paused { partition, now, .. } => {
                self.clients.lock().entry(client()).or_default().pause(partition, now.instant());
            }
            Event::Resumed { partition, .. } => _ = self.with(&client(), |registry| registry.resume(partition)),
            Event::Revoked { partitions, .. } => _ = self.with(&client(), |registry| registry.revoke(partitions)),
            Event::Reset | Event::PhaseChanged { phase: Phase::Stopped, .. } => {
                self.clients.lock().remove(&client());
            }
            Event::PhaseChanged { phase, .. } => {
                self.clients.lock().entry(client()).or_default().winding_down = phase > Phase::Running;
            }
            Event::EventsPolled { now, .. } => self.refresh(source, now.instant()),
            _ => {}
        }
    }
}

impl DecorateStatistics for Refresher {
    fn decorate(&self, statistics: &mut Statistics, source: &Source) {
        self.with(&source.client_name(), |registry| registry.compensate(statistics));
    }
}
