//! Carries events from a client to the app's observers.

use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;

use super::logger::Logger;
use super::{DecorateStatistics, ErrorEvent, ErrorKind, Event, Observe, OnEvent};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::failure::Failure;
use crate::model::message::{Offset, TopicPartition};
use crate::model::statistics::Statistics;
use crate::model::subscription::SubscriptionGroup;
use crate::model::time::Now;

/// An app's observers and decorators.
#[derive(Clone, Default)]
pub(crate) struct Monitor {
    pub(crate) observers: Vec<Arc<dyn Observe>>,
    pub(crate) decorators: Vec<Arc<dyn DecorateStatistics>>,
    logger: Arc<Logger>,
}

impl Monitor {
    /// Keeps errors out of the log, for runs that cause them by the thousand on purpose.
    pub(crate) fn silence(&mut self) {
        self.logger = Arc::new(Logger::silent());
    }
}

type EndOffsets = Vec<(TopicPartition, Result<Offset, KafkaError>)>;
type Callback = Box<dyn FnOnce(EndOffsets, &Source) + Send>;

/// An observer's request for partitions' end offsets.
pub(crate) struct OffsetQuery {
    pub(crate) partitions: Vec<TopicPartition>,
    then: Callback,
}

impl OffsetQuery {
    /// Partitions that the answer leaves out get an error.
    pub(crate) fn answer(self, found: impl Fn(&TopicPartition) -> Result<Option<Offset>, KafkaError>, source: &Source) {
        let missing = || KafkaError::new(ErrorCode::FAILED, "the broker gave no end offset");
        let end_of = |partition: TopicPartition| {
            let end = found(&partition).transpose().unwrap_or_else(|| Err(missing()));
            (partition, end)
        };
        let ends = self.partitions.into_iter().map(end_of).collect();
        if let Err(error) = guarded("an offset query's callback", || (self.then)(ends, source)) {
            source.report(error);
        }
    }
}

/// The client that an event came from, through which an observer can query offsets and report errors. Cheap to clone.
#[derive(Clone)]
pub struct Source(Arc<Inner>);

struct Inner {
    group: Option<Arc<SubscriptionGroup>>,
    client_name: RwLock<Arc<str>>,
    monitor: Monitor,
    ask: Box<dyn Fn(OffsetQuery) + Send + Sync>,
}

impl Source {
    pub(crate) fn new(
        monitor: Monitor,
        group: Option<Arc<SubscriptionGroup>>,
        ask: impl Fn(OffsetQuery) + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Inner { group, client_name: RwLock::new("".into()), monitor, ask: Box::new(ask) }))
    }

    /// A source with no client behind it, for testing an extension alone. `on_event` sees what is
    /// reported to it, and its offset queries are never answered.
    pub fn detached(on_event: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        let mut monitor = Monitor { observers: vec![Arc::new(OnEvent(on_event))], ..Monitor::default() };
        monitor.silence();
        Self::new(monitor, None, drop)
    }

    /// The client's subscription group. The producer has none.
    pub fn subscription_group(&self) -> Option<&SubscriptionGroup> {
        self.0.group.as_deref()
    }

    /// librdkafka's name for the client, which is unique in the process. Empty until it connects.
    pub fn client_name(&self) -> Arc<str> {
        Arc::clone(&self.0.client_name.read())
    }

    /// Queries partitions' end offsets, with the client's credentials and isolation level, in one request to each
    /// broker. It doesn't wait: `then` runs on the listener when the answer comes, and never if the client stops first.
    pub fn find_end_offsets(
        &self,
        mut partitions: Vec<TopicPartition>,
        then: impl FnOnce(Vec<(TopicPartition, Result<Offset, KafkaError>)>, &Source) + Send + 'static,
    ) {
        partitions.sort();
        partitions.dedup();
        (self.0.ask)(OffsetQuery { partitions, then: Box::new(then) });
    }

    /// Puts an error on the app's error stream. Observers see it before this returns, so hold no
    /// lock that one of them takes.
    pub fn report(&self, error: ErrorEvent) {
        self.emit(Event::Error(&error));
    }

    pub(crate) fn set_client_name(&self, name: &str) {
        *self.0.client_name.write() = name.into();
    }

    pub(crate) fn emit(&self, event: Event<'_>) {
        self.0.monitor.logger.observe(&event, self);
        for observer in &self.0.monitor.observers {
            if let Err(error) = guarded("an observer", || observer.observe(&event, self)) {
                // An observer that panics on errors would panic on this one too, without end.
                if matches!(event, Event::Error(_)) {
                    self.0.monitor.logger.observe(&Event::Error(&error), self);
                } else {
                    self.report(error);
                }
            }
        }
    }

    /// Decorates statistics and then shows them to the observers.
    pub(crate) fn publish(&self, mut statistics: Statistics, now: Now) -> Statistics {
        for decorator in &self.0.monitor.decorators {
            if let Err(error) = guarded("a statistics decorator", || decorator.decorate(&mut statistics, self)) {
                self.report(error);
            }
        }
        self.emit(Event::Statistics { statistics: &statistics, now });
        statistics
    }
}

/// Runs an extension's code, and turns its panic into an error event.
fn guarded(what: &str, code: impl FnOnce()) -> Result<(), ErrorEvent> {
    let consequence = || format!("the panic was in {what}; the app goes on");
    Failure::catch(code).map_err(|panic| ErrorEvent::new(ErrorKind::EXTENSION, panic).with_consequence(consequence()))
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source")
            .field("group", &self.0.group)
            .field("client_name", &self.client_name())
            .finish_non_exhaustive()
    }
}
