//! The producer on Kafka: an app's own, or one that stands alone and that apps may share.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{AppBuilder, AppPlan};
use crate::kafka::ffi::spawn_thread;
use crate::kafka::oauth::{OAuthToken, TokenProvider};
use crate::kafka::producer_backend::{KafkaProducerBackend, Loan};
use crate::kafka::properties::{Properties, same_property};
use crate::model::error::{BuildError, ErrorCode, InvalidSetting, KafkaError};
use crate::model::failure::Failure;
use crate::model::time::after;
use crate::producer::{Producer, closed};
use crate::telemetry::events::{ErrorEvent, Event, Monitor, Observe, Source};
use crate::telemetry::meters::ErrorMeters;

/// However small the budget, this much may be sent and not awaited.
const MIN_UNAWAITED_BYTES: usize = 16 << 20;

/// Builds a [`Producer`] that needs no app.
///
/// ```no_run
/// use std::time::Duration;
///
/// use karafka_core::{Failure, Producer, Record};
///
/// # async fn example() -> Result<(), Failure> {
/// let producer = Producer::builder().brokers("localhost:9092").build()?;
/// producer.send(Record::to("orders").key("ann").payload("one book")).await?;
/// producer.close(Duration::from_secs(10)).await?;
/// # Ok(())
/// # }
/// ```
///
/// The producer has the same defaults, logins and metrics as an app's.
///
/// Call [`Producer::close`] before the process ends. Dropping the last clone delivers the remaining records in the
/// background, but only while the process lives.
#[derive(Clone, derive_more::Debug)]
#[debug("ProducerBuilder {{ .. }}")]
#[must_use = "call build()"]
pub struct ProducerBuilder(AppBuilder);

impl ProducerBuilder {
    /// As [`AppBuilder::brokers`].
    pub fn brokers(self, brokers: impl Into<String>) -> Self {
        Self(self.0.brokers(brokers))
    }

    /// Sets a librdkafka property. The few that would break a guarantee are refused.
    pub fn kafka(self, name: impl Into<String>, value: impl ToString) -> Self {
        Self(self.0.kafka(name, value))
    }

    /// Takes `brokers`, `kafka`, `producer_kafka` and `memory_budget` from an app's settings, over the code. The keys
    /// of routes are ignored.
    #[cfg(feature = "settings")]
    pub fn settings(self, settings: crate::settings::Settings) -> Self {
        Self(self.0.settings(settings.without_routes()))
    }

    /// As [`AppBuilder::oauth`]. The provider runs on the runtime that `build` is called in.
    pub fn oauth<F, Fut>(self, provider: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<OAuthToken, Failure>> + Send + 'static,
    {
        Self(self.0.oauth(provider))
    }

    /// The bytes that unacknowledged records may take while nobody awaits them, and at least 16 MiB. Beyond that,
    /// sends fail. Default: 256 MiB.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self(self.0.memory_budget(bytes))
    }

    /// Calls `watch` for every error that no sender is told of. It must be quick. They are logged and counted too.
    pub fn on_error(self, watch: impl Fn(&ErrorEvent) + Send + Sync + 'static) -> Self {
        Self(self.0.on_error(watch))
    }

    /// Checks the settings. The producer connects when it is first used.
    ///
    /// # Errors
    /// Every invalid setting.
    pub fn build(self) -> Result<Producer, BuildError> {
        let app = self.0.with_settings(|app, mut invalid| {
            invalid.extend([&app.properties, &app.producer_properties].map(Properties::check).concat());
            let properties = Properties::for_producer(&app.producer_access().0);
            if !properties.has_brokers() {
                invalid.push(InvalidSetting::new("brokers", "none is given"));
            } else if invalid.is_empty() {
                invalid.extend(properties.check_producer());
            }
            let lacks_runtime = app.tokens.is_some() && Handle::try_current().is_err();
            invalid.extend(
                lacks_runtime.then(|| InvalidSetting::new("oauth", "build() must be called in a tokio runtime")),
            );
            BuildError::check(invalid).map(|()| app)
        })?;
        let (observers, mut monitor) = (Arc::new(SharedObservers::default()), app.monitor.clone());
        monitor.observers.push(Arc::clone(&observers) as _);
        let backend = app.backend(monitor);
        Ok(backend.producer().standing_alone(Arc::new(Standalone {
            access: app.producer_access(),
            backend,
            observers,
        })))
    }
}

struct Standalone {
    access: Access,
    backend: Arc<KafkaProducerBackend>,
    observers: Arc<SharedObservers>,
}

impl Drop for Standalone {
    fn drop(&mut self) {
        self.backend.linger();
    }
}

/// The user's properties, and the provider of tokens.
pub(super) type Access = (Properties, Option<TokenProvider>);

/// The observers of the running apps that share a producer.
#[derive(Default)]
struct SharedObservers(Mutex<Vec<Weak<Monitor>>>);

impl Observe for SharedObservers {
    fn observe(&self, event: &Event<'_>, source: &Source) {
        // The metrics' recorder may have been installed after the producer was built.
        ErrorMeters::of_producer().observe(event, source);
        let apps = Vec::from_iter(self.0.lock().iter().filter_map(Weak::upgrade));
        apps.iter().flat_map(|app| &app.observers).for_each(|observer| observer.observe(event, source));
    }
}

impl Producer {
    /// Starts a producer that needs no app, and that [apps may share](AppBuilder::producer).
    pub fn builder() -> ProducerBuilder {
        ProducerBuilder(AppBuilder::new("producer".into()))
    }

    /// Refuses further sends, by all clones, and waits up to `timeout` for the earlier ones. Call it before the process
    /// ends. An app's own producer closes with its app, so for that this is only a [flush](Self::flush).
    ///
    /// On a job's [producer](crate::Context::producer), this waits only for that job's records.
    ///
    /// # Errors
    /// As `flush`, and if records are still unacknowledged after the timeout. A producer that closes drops them.
    pub async fn close(&self, timeout: Duration) -> Result<(), KafkaError> {
        if let Some(Standalone { backend, .. }) = self.standalone() {
            let (backend, (done, outcome)) = (Arc::clone(backend), tokio::sync::oneshot::channel());
            spawn_thread("karafka-close", move || _ = done.send(backend.close(after(Instant::now(), timeout))))?;
            outcome.await.unwrap_or_else(|_| Err(closed()))?;
            return self.flush().await;
        }
        let late =
            |_| Err(KafkaError::new(ErrorCode::TIMED_OUT, format!("records are unacknowledged after {timeout:?}")));
        tokio::time::timeout(timeout, self.flush()).await.unwrap_or_else(late)
    }
}

impl AppBuilder {
    fn standalone(&self) -> Option<&Standalone> {
        self.shared_producer.as_ref()?.standalone()
    }

    pub(super) fn producer_access(&self) -> Access {
        let own = || (self.properties.clone().and(&self.producer_properties), self.tokens.clone());
        self.standalone().map_or_else(own, |shared| shared.access.clone())
    }

    pub(super) fn check_shared_producer(&self) -> Vec<InvalidSetting> {
        let Some(shared) = self.standalone() else {
            let reason = "only one from Producer::builder() can be shared";
            return self.shared_producer.iter().map(|_| InvalidSetting::new("producer", reason)).collect();
        };
        let differs = |(name, value): &(&str, &str)| {
            !shared.access.0.in_effect().any(|(other, has)| same_property(name, other) && has == *value)
        };
        let reason = "would have no effect, since the app shares a producer; give it to Producer::builder()";
        let ignored = self.producer_properties.in_effect().filter(differs);
        let invalid = ignored.map(|(name, _)| InvalidSetting::new(format!("producer_kafka({name:?})"), reason));
        // Otherwise `--brokers` would move the consumers to another cluster, and leave their dead letters behind.
        #[cfg(feature = "settings")]
        let invalid = {
            let is_overridden = |name| self.producer_properties.in_effect().any(|(own, _)| same_property(name, own));
            let missed = self.properties.in_effect().filter(|(name, _)| !is_overridden(name)).filter(differs);
            let places = Vec::from_iter(missed.filter_map(|(name, _)| self.applied.as_ref()?.place_of(name)));
            let reason = "would not reach the shared producer; give the same settings to Producer::builder()";
            invalid.chain(places.into_iter().map(move |place| InvalidSetting::new(place, reason)))
        };
        invalid.collect()
    }

    /// A provider of tokens runs on the current runtime.
    fn backend(&self, monitor: Monitor) -> Arc<KafkaProducerBackend> {
        let (properties, provider) = self.producer_access();
        properties.risk().into_iter().for_each(|risk| tracing::warn!(target: "karafka", "{risk}"));
        let tokens = provider.zip(Handle::try_current().ok()).map(|(provider, runtime)| provider.on(runtime));
        let (source, unawaited) = (Source::new(monitor, None, drop), self.memory_budget.max(MIN_UNAWAITED_BYTES));
        Arc::new(KafkaProducerBackend::new(Properties::for_producer(&properties), tokens, source, unawaited))
    }
}

/// A running app's producer.
pub(super) enum AppProducer {
    Own(Arc<KafkaProducerBackend>),
    /// With the app's observers, which hear of its errors for as long as this lives.
    Shared {
        producer: Producer,
        loan: Arc<Loan>,
        _observers: Arc<Monitor>,
    },
}

impl AppPlan {
    pub(super) fn own_backend(&self) -> Arc<KafkaProducerBackend> {
        let mut monitor = self.monitor.clone();
        monitor.observers.push(Arc::new(ErrorMeters::of_producer()));
        self.builder.backend(monitor)
    }

    pub(super) fn producer(&self) -> AppProducer {
        let Some((producer, shared)) = self.builder.shared_producer.clone().zip(self.builder.standalone()) else {
            return AppProducer::Own(self.own_backend());
        };
        // This shows the counter from the start.
        drop(ErrorMeters::of_producer());
        let (observers, mut apps) = (Arc::new(self.monitor.clone()), shared.observers.0.lock());
        apps.retain(|app| app.strong_count() > 0);
        apps.push(Arc::downgrade(&observers));
        let loan = Loan::of(&shared.backend);
        AppProducer::Shared { producer: producer.through(Arc::clone(&loan) as _), loan, _observers: observers }
    }
}

impl AppProducer {
    pub(super) fn producer(&self) -> Producer {
        match self {
            Self::Own(backend) => backend.producer(),
            Self::Shared { producer, .. } => producer.clone(),
        }
    }

    /// Waits until `deadline` for what has been sent, and closes the app's own producer.
    pub(super) fn stop(&self, deadline: Instant) -> Result<(), KafkaError> {
        match self {
            Self::Own(backend) => backend.close(deadline),
            Self::Shared { producer, loan, .. } => {
                loan.end(deadline);
                producer.await_answers(deadline)
            }
        }
    }
}
