//! Checks an app's settings, and divides its routes into subscription groups.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::AppBuilder;
use crate::kafka::client::{ClientSettings, ClientTraits};
use crate::kafka::oauth::TokenSource;
use crate::kafka::properties::Properties;
use crate::model::error::{BuildError, InvalidSetting};
use crate::model::message::Topic;
use crate::model::subscription::{SubscriptionGroup, check_group_name};
use crate::model::time::Now;
use crate::processing::engine::{EngineSettings, Isolation};
use crate::processing::machine::{Machine, Parts};
use crate::processing::workers::Workers;
use crate::producer::{Logs, Producer};
use crate::routing::RouteSpec;
use crate::routing::handler::{Clock, Mailbox, Services, Threads};
use crate::telemetry::events::Monitor;
use crate::telemetry::insights::InlineInsights;
use crate::telemetry::meters::Meters;

const MIN_MEMORY_BUDGET: usize = 1024;
const MAX_STATISTICS_INTERVAL: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub(crate) struct GroupPlan {
    pub(super) group: Arc<SubscriptionGroup>,
    pub(super) properties: Properties,
    pub(super) settings: EngineSettings,
    pub(super) routes: Vec<Arc<RouteSpec>>,
}

impl GroupPlan {
    pub(crate) fn client_settings(self, tokens: Option<TokenSource>) -> ClientSettings {
        ClientSettings { group: self.group, properties: self.properties, traits: self.settings.traits, tokens }
    }

    fn check_filters(&self) -> impl Iterator<Item = InvalidSetting> {
        // A value that isn't a plain number is reported by the check of the properties.
        let interval = self.properties.get("statistics.interval.ms").and_then(|millis| millis.trim().parse().ok());
        let insights = interval.is_none_or(|millis| InlineInsights::kept_alive_by(Duration::from_millis(millis)));
        self.routes.iter().flat_map(move |route| route.check_filters(insights))
    }

    /// An OffsetFetch waits for pending transactional commits only under `read_committed`.
    fn check_isolation(&self) -> Option<InvalidSetting> {
        let route =
            self.routes.iter().find(|route| route.transactions.is_some() && !self.settings.traits.read_committed)?;
        let reason = "needs isolation.level=read_committed, or a new owner could miss the last transaction's commit";
        Some(InvalidSetting::new("transactional", reason).within(format_args!("route {}", route.topic)))
    }
}

/// An app whose settings are valid.
#[derive(Clone)]
pub(crate) struct AppPlan {
    pub(crate) groups: Vec<GroupPlan>,
    #[cfg(feature = "admin")]
    pub(super) producer_properties: Properties,
    pub(crate) monitor: Monitor,
    /// With its settings applied. Its properties are the user's own, without the framework's defaults.
    pub(super) builder: AppBuilder,
}

/// What all the machines of one real or simulated process share.
pub(crate) struct MachineResources {
    pub(crate) runtime: tokio::runtime::Handle,
    pub(crate) threads: Threads,
    pub(crate) producer: Producer,
    pub(crate) logs: Arc<dyn Logs>,
    pub(crate) clock: Clock,
    pub(crate) seed: u64,
}

impl AppBuilder {
    /// Validates the settings. `connects` is false under the simulator, which needs no brokers or real clients.
    pub(crate) fn into_plan(self, connects: bool) -> Result<AppPlan, BuildError> {
        self.with_settings(|app, invalid| app.plan(connects, invalid))
    }

    /// Applies the settings, and gives `build` those that could not be applied. Its errors say where a value was set.
    pub(super) fn with_settings<T>(
        self,
        build: impl FnOnce(Self, Vec<InvalidSetting>) -> Result<T, BuildError>,
    ) -> Result<T, BuildError> {
        #[cfg(feature = "settings")]
        {
            let mut app = self;
            let applied = app.apply_settings().clone();
            build(app, applied.invalid.clone()).map_err(|error| error.map(|flaw| applied.attribute(flaw)))
        }
        #[cfg(not(feature = "settings"))]
        build(self, Vec::new())
    }

    /// `invalid` has the settings that could not be applied.
    fn plan(mut self, connects: bool, mut invalid: Vec<InvalidSetting>) -> Result<AppPlan, BuildError> {
        self.exclude_routed_topics();
        let complete = invalid.is_empty();
        invalid.extend(self.check());
        let groups = self.plan_groups();
        invalid.extend(groups.iter().filter_map(GroupPlan::check_isolation));
        invalid.extend(groups.iter().flat_map(GroupPlan::check_filters));
        let producer_properties = Properties::for_producer(&self.producer_access().0);
        invalid.extend(self.check_idempotence(&producer_properties));
        if connects {
            invalid.extend(self.check_shared_producer());
            let consumers = groups.iter().map(|plan| &plan.properties);
            if !consumers.clone().chain([&producer_properties]).all(Properties::has_brokers) {
                invalid.push(InvalidSetting::new("brokers", "none is given"));
            }
            // Creating trial clients would only repeat the error about an invalid property or group name.
            let is_property = |name: &str| name.contains("kafka(") || name.ends_with("group");
            if complete && !invalid.iter().map(InvalidSetting::setting).any(is_property) {
                invalid.extend(consumers.filter_map(Properties::check_consumer));
                invalid.extend(producer_properties.check_producer());
            }
        }
        BuildError::check(invalid)?;
        Ok(AppPlan {
            groups,
            #[cfg(feature = "admin")]
            producer_properties,
            monitor: std::mem::take(&mut self.monitor),
            builder: self,
        })
    }

    /// Transactions rest on it. A duplicate that came late would take the place of a deferred message's copy, and be
    /// erased as late.
    fn check_idempotence(&self, producer: &Properties) -> Vec<InvalidSetting> {
        let against = producer.against_idempotence();
        let check = |route: &RouteSpec| {
            let (setting, property) = if route.deferral.as_ref().is_some_and(|it| it.topic().is_some()) {
                ("defer", against.or((!producer.is_idempotent()).then_some("enable.idempotence"))?)
            } else {
                ("transactional", against.filter(|_| route.transactions.is_some())?)
            };
            let reason = format!("needs an idempotent producer, so leave the property {property} out");
            Some(InvalidSetting::new(setting, reason).within(format_args!("route {}", route.topic)))
        };
        self.routes.iter().filter_map(check).collect()
    }

    /// The user's properties for all consumers.
    pub(super) fn shared_by_consumers(&self) -> Properties {
        self.properties.clone().and(&self.consumer_properties)
    }

    pub(crate) fn fleet_topic(&self) -> Option<&Topic> {
        #[cfg(feature = "fleet")]
        return self.fleet.topic.as_ref();
        #[cfg(not(feature = "fleet"))]
        None
    }

    pub(crate) fn group_of<'a>(&'a self, route: &'a RouteSpec) -> &'a str {
        route.consumer_group.as_deref().unwrap_or(&self.name)
    }

    pub(crate) fn check(&self) -> Vec<InvalidSetting> {
        let mut invalid = self.refused.clone();
        invalid.extend(check_group_name("consumer group", &self.name));
        invalid.extend(
            [&self.properties, &self.consumer_properties, &self.producer_properties].map(Properties::check).concat(),
        );
        for (wrong, setting, reason) in [
            (self.routes.is_empty(), "route", "none is given"),
            (
                self.memory_budget < MIN_MEMORY_BUDGET,
                "memory_budget",
                "is in bytes, and must be at least 1024; 256 << 20 is 256 MiB",
            ),
            (self.concurrency == Some(0), "concurrency", "must be at least 1"),
            (self.commit_interval.is_zero(), "commit_interval", "must be more than zero"),
            (self.revoke_timeout.is_zero(), "revoke_timeout", "must be more than zero"),
            (self.shutdown_timeout.is_zero(), "shutdown_timeout", "must be more than zero"),
            (self.hung_after.is_zero(), "hung_after", "must be more than zero"),
            (self.statistics_interval > MAX_STATISTICS_INTERVAL, "statistics_interval", "must be at most a day"),
        ] {
            invalid.extend(wrong.then(|| InvalidSetting::new(setting, reason)));
        }
        #[cfg(feature = "admin")]
        invalid.extend(crate::admin::TopicSpec::check(&self.declared_topics));
        #[cfg(feature = "fleet")]
        invalid.extend(self.check_fleet());
        for (index, route) in self.routes.iter().enumerate() {
            invalid.extend(route.check());
            invalid.extend(self.check_route_conflict(route, &self.routes[..index]));
        }
        invalid
    }

    fn plan_groups(&self) -> Vec<GroupPlan> {
        let mut groups: Vec<Vec<&RouteSpec>> = Vec::new();
        for route in &self.routes {
            let shares_a_client = |other: &RouteSpec| {
                self.group_of(other) == self.group_of(route)
                    && (&other.subscription_group, &other.properties) == (&route.subscription_group, &route.properties)
            };
            match groups.iter_mut().find(|members| shares_a_client(members[0])) {
                Some(members) => members.push(route),
                None => groups.push(vec![route]),
            }
        }
        let half_budget = self.memory_budget / groups.len().max(1) / 2;
        let plan = |members: &Vec<&RouteSpec>| {
            let siblings =
                groups.iter().map(|other| other[0]).filter(|other| self.group_of(other) == self.group_of(members[0]));
            self.plan_group(members, &siblings.collect::<Vec<_>>(), half_budget)
        };
        groups.iter().map(plan).collect()
    }

    /// `siblings` has the first route of each subscription group in the same consumer group.
    fn plan_group(&self, routes: &[&RouteSpec], siblings: &[&RouteSpec], half_budget: usize) -> GroupPlan {
        let (first, consumer_group) = (routes[0], self.group_of(routes[0]));
        let mut name = first.subscription_group.as_deref().unwrap_or("default").to_owned();
        let same_name =
            siblings.iter().filter(|other| other.subscription_group.as_deref().unwrap_or("default") == name);
        if same_name.count() > 1 {
            name = format!("{name}-{}", first.topic);
        }

        let mut own = self.shared_by_consumers().and(&first.properties);
        if first.kind.fixed().is_some() {
            own = own.without_membership();
        }
        let mut statistics = Properties::default();
        statistics.set("statistics.interval.ms", self.statistics_interval.as_nanos().div_ceil(1_000_000));
        let mut properties = statistics.and(&Properties::for_consumer(consumer_group, half_budget, &own));
        // The engine looks up start offsets itself, and must hear of an offset that is out of range.
        properties.set("auto.offset.reset", "error");
        // Two clients with one instance id would fence each other.
        if let Some(id) = own.get("group.instance.id").filter(|id| siblings.len() > 1 && !id.is_empty()) {
            let legal = |c: char| if c.is_ascii_alphanumeric() || matches!(c, '.' | '-') { c } else { '_' };
            properties.set("group.instance.id", format!("{id}-{}", name.chars().map(legal).collect::<String>()));
        }

        let settings = EngineSettings {
            commit_interval: self.commit_interval,
            revoke_timeout: self.revoke_timeout,
            shutdown_timeout: self.shutdown_timeout,
            hung_after: self.hung_after,
            held_bytes: half_budget.max(1),
            prefetch_bytes: half_budget,
            traits: ClientTraits::of(&properties),
        };
        let subscriptions: Vec<_> = routes.iter().map(|route| route.subscription()).collect();
        let group = Arc::new(SubscriptionGroup::of_routes(name, consumer_group.to_owned(), &subscriptions));
        let routes = routes.iter().map(|route| Arc::new(route.within(&self.layers))).collect();
        GroupPlan { group, properties, settings, routes }
    }
}

impl AppPlan {
    /// A machine for each subscription group, with its mailbox. `wake(index)` returns that machine's waker.
    pub(crate) fn machines(
        &self,
        resources: &MachineResources,
        wake: impl Fn(usize) -> Arc<dyn Fn() + Send + Sync>,
        now: Now,
    ) -> Vec<(Machine, Mailbox)> {
        let MachineResources { runtime, threads, producer, logs, clock, seed } = resources;
        let (insights, mut monitor) = (Arc::new(InlineInsights::new()), self.monitor.clone());
        monitor.observers.insert(0, Arc::clone(&insights) as _);
        let permits = self.builder.concurrency.map(|jobs| Arc::new(Semaphore::new(jobs.min(Semaphore::MAX_PERMITS))));
        let isolation = Isolation::default();
        let machine = |(index, plan): (usize, &GroupPlan)| {
            let ((mailbox, notes), mut monitor) = (Mailbox::new(wake(index)), monitor.clone());
            let meters = Arc::new(Meters::new(&plan.group));
            monitor.observers.push(Arc::clone(&meters) as _);
            let services = Services {
                group: Arc::clone(&plan.group),
                mailbox: mailbox.clone(),
                producer: producer.clone(),
                logs: Arc::clone(logs),
                clock: Arc::clone(clock),
                insights: Arc::clone(&insights),
                threads: threads.clone(),
                meters,
                replays: false,
            };
            let workers = Workers { runtime: runtime.clone(), threads: threads.clone(), permits: permits.clone() };
            let (settings, routes, seed) = (plan.settings, &plan.routes, seed.wrapping_add(index as u64));
            let isolation = isolation.clone();
            (Machine::new(Parts { settings, routes, services, notes, monitor, workers, isolation, seed }, now), mailbox)
        };
        self.groups.iter().enumerate().map(machine).collect()
    }
}
