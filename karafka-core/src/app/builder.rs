//! An app's settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::App;
use crate::kafka::oauth::{OAuthToken, TokenProvider};
use crate::kafka::properties::Properties;
use crate::model::error::{BuildError, InvalidSetting};
use crate::model::failure::Failure;
use crate::producer::Producer;
use crate::routing::handler::{IntoLayer, Wrap, wrap};
use crate::routing::{Route, RouteSpec};
use crate::telemetry::events::{DecorateStatistics, ErrorEvent, Event, Monitor, Observe, OnEvent};
#[cfg(feature = "settings")]
use {super::settings::Applied, crate::settings::Settings};

/// Builds an [`App`]. Nothing is checked until [`build`](Self::build), which reports all that is wrong.
///
/// ```
/// use karafka_core::prelude::*;
///
/// let error = App::builder("shop")
///     .brokers("localhost:9092")
///     .kafka("enable.auto.commit", true)
///     .route(Route::each("orders", |_: Message, _: Context| async { Ok(()) }).max_messages(0))
///     .build()
///     .unwrap_err();
/// assert_eq!(error.settings().len(), 2);
/// ```
#[derive(Clone)]
#[must_use = "call build()"]
pub struct AppBuilder {
    pub(crate) name: String,
    pub(crate) routes: Vec<RouteSpec>,
    pub(super) layers: Vec<Wrap>,
    pub(super) shared_producer: Option<Producer>,
    pub(crate) properties: Properties,
    pub(crate) consumer_properties: Properties,
    pub(crate) producer_properties: Properties,
    pub(crate) memory_budget: usize,
    pub(crate) concurrency: Option<usize>,
    pub(crate) commit_interval: Duration,
    pub(crate) revoke_timeout: Duration,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) statistics_interval: Duration,
    pub(crate) hung_after: Duration,
    #[cfg(feature = "settings")]
    pub(crate) settings: Settings,
    /// `None` until `settings` have been applied to the other fields.
    #[cfg(feature = "settings")]
    pub(crate) applied: Option<Applied>,
    #[cfg(all(feature = "http", feature = "__schema-registry"))]
    pub(crate) registry: Option<crate::schema::SchemaRegistry>,
    pub(super) monitor: Monitor,
    pub(super) tokens: Option<TokenProvider>,
    pub(super) refused: Vec<InvalidSetting>,
    #[cfg(feature = "admin")]
    pub(crate) declared_topics: Vec<crate::admin::TopicSpec>,
    #[cfg(feature = "fleet")]
    pub(crate) fleet: crate::fleet::Fleet,
}

impl AppBuilder {
    pub(super) fn new(name: String) -> Self {
        Self {
            name,
            routes: Vec::new(),
            layers: Vec::new(),
            shared_producer: None,
            properties: Properties::default(),
            consumer_properties: Properties::default(),
            producer_properties: Properties::default(),
            memory_budget: 256 << 20,
            concurrency: None,
            commit_interval: Duration::from_secs(1),
            revoke_timeout: Duration::from_secs(20),
            shutdown_timeout: Duration::from_secs(25),
            statistics_interval: Duration::from_secs(5),
            hung_after: Duration::from_secs(5 * 60),
            #[cfg(feature = "settings")]
            settings: Settings::new(),
            #[cfg(feature = "settings")]
            applied: None,
            #[cfg(all(feature = "http", feature = "__schema-registry"))]
            registry: None,
            monitor: Monitor::default(),
            tokens: None,
            refused: Vec::new(),
            #[cfg(feature = "admin")]
            declared_topics: Vec::new(),
            #[cfg(feature = "fleet")]
            fleet: crate::fleet::Fleet::alone(),
        }
    }

    /// The brokers to connect to first, as `host:port`, separated by commas.
    pub fn brokers(self, brokers: impl Into<String>) -> Self {
        self.kafka("bootstrap.servers", brokers.into())
    }

    /// Sets a librdkafka property for the consumers and the producer. The few that would break a
    /// guarantee, such as `enable.auto.commit`, are refused.
    pub fn kafka(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.properties.set(name, value);
        self
    }

    /// Sets a librdkafka property for the consumers alone, over [`kafka`](Self::kafka).
    pub fn consumer_kafka(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.consumer_properties.set(name, value);
        self
    }

    /// Sets a librdkafka property for the producer alone, over [`kafka`](Self::kafka).
    pub fn producer_kafka(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.producer_properties.set(name, value);
        self
    }

    /// Adds settings from files and the environment. They override the code, even code that comes
    /// later. A second call adds to the first, and [the kind of source](Settings) decides which wins.
    #[cfg(feature = "settings")]
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = self.settings.and(settings);
        self
    }

    /// Adds a route. A topic has one route in each consumer group.
    pub fn route(mut self, route: Route) -> Self {
        self.routes.push(route.0);
        self
    }

    /// Adds a [`Layer`](crate::Layer) around the handler of every route, whenever that is added. The first is the outermost.
    pub fn layer<Form>(mut self, layer: impl IntoLayer<Form>) -> Self {
        self.layers.push(wrap(layer));
        self
    }

    /// Sends through a [producer of your own](Producer::builder), dead letters too. A stop waits for the records that
    /// the producer has been given, and leaves it open. Its errors reach the app's observers.
    ///
    /// Share a producer with code that outlives the app, such as an API that is not one of the app's
    /// [tasks](crate::Running::spawn). The app's own producer closes with the app, which would fail that API's last
    /// requests.
    ///
    /// A shared producer takes its properties from its own builder, so give both builders the same settings.
    /// [`build`](Self::build) refuses a [`producer_kafka`](Self::producer_kafka) property that the shared producer
    /// doesn't have too. It likewise refuses brokers or a `kafka` property that come from the app's settings and that
    /// the shared producer lacks.
    pub fn producer(mut self, producer: Producer) -> Self {
        self.shared_producer = Some(producer);
        self
    }

    /// The registry that the console, `find` and `dlq list --payloads` decode with, and that `check` tries.
    /// Default: the one that the settings name.
    #[cfg(all(feature = "http", feature = "__schema-registry"))]
    pub fn schema_registry(mut self, registry: crate::schema::SchemaRegistry) -> Self {
        self.registry = Some(registry);
        self
    }

    /// The bytes that fetched messages may take, whatever the backlog and the number of partitions. Half is for
    /// librdkafka's prefetching. Too small a budget costs throughput, but never stalls: a message of any size is still
    /// fetched. Produced records that are unacknowledged and not awaited may take as much again, and at least 16 MiB;
    /// beyond that, sends fail. Default: 256 MiB.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.memory_budget = bytes;
        self
    }

    /// The most jobs that run at once in this process. Jobs wait in FIFO order, so with a cap a slow handler can delay
    /// other partitions. Default: no cap beyond the lanes.
    pub fn concurrency(mut self, jobs: usize) -> Self {
        self.concurrency = Some(jobs);
        self
    }

    /// How often finished work is committed, which bounds what a crash repeats. Default: 1 s.
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.commit_interval = interval;
        self
    }

    /// How long a partition's [revocation](App#rebalances) may take: its jobs, its `revoked` hooks and its last commit.
    /// The group's rebalance waits for that. Default: 20 s.
    ///
    /// # Deadlines
    /// A tenth of the time, up to 2 s, is kept for each stage after the jobs. By default, jobs must end within 16 s,
    /// the `revoked` hooks within 18 s and the last commit within 20 s. Function handlers have no hooks, so their jobs
    /// get the hooks' time too. If the process oversleeps one stage's deadline, the later stages still get their time.
    ///
    /// Past its deadline, an async job is cancelled and a blocking job is abandoned. Both are reported as
    /// [`job.abandoned`](crate::ErrorKind::ABANDONED), and the job's marks so far count. An abandoned job may overlap
    /// the next owner's jobs.
    ///
    /// # Limits
    /// The timeout is capped at [`shutdown_timeout`](Self::shutdown_timeout), and cut to fit under
    /// `max.poll.interval.ms`. Except under KIP-848, `heartbeat.interval.ms` is taken off the poll interval first,
    /// since the group may have been waiting that long when a member hears of the rebalance.
    pub fn revoke_timeout(mut self, limit: Duration) -> Self {
        self.revoke_timeout = limit;
        self
    }

    /// How long a [stop](crate::Handle::stop) may take, even with the broker gone or a handler hung. Default: 25 s,
    /// since Kubernetes kills at 30 s.
    ///
    /// # Deadlines
    /// A tenth of the time, up to 2 s, is kept for each stage after the jobs. With the default:
    ///
    /// | Stage | Must end within |
    /// |---|---|
    /// | Jobs | 19 s |
    /// | The `shutdown` hooks | 21 s |
    /// | The last commit, and your [tasks](crate::Running::spawn) | 23 s |
    /// | Leaving the group, and flushing the producer | 25 s |
    ///
    /// Function handlers have no hooks, so their jobs get the hooks' time too. A job that misses its deadline is
    /// cancelled or abandoned, as in a [revocation](Self::revoke_timeout).
    pub fn shutdown_timeout(mut self, limit: Duration) -> Self {
        self.shutdown_timeout = limit;
        self
    }

    /// How often librdkafka reports the statistics behind insights and lag. Zero turns them off.
    /// Default: 5 s.
    pub fn statistics_interval(mut self, interval: Duration) -> Self {
        self.statistics_interval = interval;
        self
    }

    /// How long one handler call may run before it is reported as hung, which fails [liveness](crate::Health::live).
    /// The call is not cancelled: a route's [`timeout`](Route::timeout) does that. Default: 5 minutes.
    ///
    /// Set it above your slowest normal call. With a liveness probe that allows three failures 10 s apart, Kubernetes
    /// restarts the pod about 30 s later.
    pub fn hung_after(mut self, limit: Duration) -> Self {
        self.hung_after = limit;
        self
    }

    /// Supplies tokens for SASL/OAUTHBEARER to all the app's clients.
    pub fn oauth<F, Fut>(mut self, provider: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<OAuthToken, Failure>> + Send + 'static,
    {
        self.tokens = Some(TokenProvider::new(provider));
        self
    }

    /// Calls `watch` for every event, on a listener's thread. It must be quick.
    pub fn on_event(self, watch: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.observer(OnEvent(watch))
    }

    /// Calls `watch` for every error, on a listener's thread. It must be quick. Errors are logged
    /// through `tracing` too, or to standard error if there is no subscriber.
    ///
    /// The log has the target `karafka`, and takes 20 distinct lines of each [kind](crate::ErrorKind) in 30 s, while
    /// `watch` gets every error. The failures [during an outage](ErrorEvent::is_part_of_outage) are logged only at
    /// `DEBUG`.
    ///
    /// [`Failure::retry_after`], [`Failure::retry_at`] and [`Failure::interrupted`] are not reported as errors.
    pub fn on_error(self, watch: impl Fn(&ErrorEvent) + Send + Sync + 'static) -> Self {
        self.on_event(move |event| {
            if let Event::Error(error) = event {
                watch(error);
            }
        })
    }

    /// Adds an observer.
    pub fn observer(mut self, observer: impl Observe) -> Self {
        self.monitor.observers.push(Arc::new(observer));
        self
    }

    /// Adds a decorator of statistics.
    pub fn statistics_decorator(mut self, decorator: impl DecorateStatistics) -> Self {
        self.monitor.decorators.push(Arc::new(decorator));
        self
    }

    /// For extensions: makes `build()` fail, naming this setting among any others.
    pub fn refuse(mut self, setting: InvalidSetting) -> Self {
        self.refused.push(setting);
        self
    }

    /// Checks the settings. Nothing connects until the app is started.
    ///
    /// # Errors
    /// Every invalid setting.
    pub fn build(self) -> Result<App, BuildError> {
        self.into_plan(true).map(App)
    }
}

impl fmt::Debug for AppBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AppBuilder").field("name", &self.name).field("routes", &self.routes).finish_non_exhaustive()
    }
}
