//! The fleet among an app's settings, and the clients and the member that follow from them.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{Member, Unstarted};
use crate::app::{AppBuilder, AppPlan};
use crate::fleet::Fleet;
use crate::fleet::log::{FleetLog, TIMEOUT};
use crate::fleet::values::{ProcessId, Time};
use crate::kafka::producer_backend::KafkaProducerBackend;
use crate::kafka::properties::Properties;
use crate::kafka::reader::ReaderBuilder;
use crate::model::error::InvalidSetting;
use crate::producer::Pending;
use crate::telemetry::events::{Event, Monitor, OnEvent, Source};
use crate::telemetry::meters::ErrorMeters;

const UNAWAITED_BYTES: usize = 16 << 20;

impl AppBuilder {
    /// Makes the app's processes one [fleet](crate::fleet). Default: each is on its own.
    pub fn fleet(mut self, fleet: Fleet) -> Self {
        self.fleet = fleet;
        self
    }

    pub(in crate::app) fn check_fleet(&self) -> Vec<InvalidSetting> {
        let mut invalid = self.fleet.check();
        let Some(topic) = &self.fleet.topic else { return invalid };
        let user = self.routes.iter().find(|route| route.topic == *topic || route.side_topics().any(|it| it == topic));
        let reason = user.map(|route| format!("needs a topic of its own, and route {} uses {topic}", route.topic));
        invalid.extend(reason.map(|reason| InvalidSetting::new("fleet.topic", reason)));
        invalid
    }
}

impl AppPlan {
    /// With the future that reads it. Call it in the runtime that a provider of tokens is to run on.
    pub(crate) fn fleet_log(&self) -> (FleetLog, Pending<()>) {
        let Some(topic) = self.builder.fleet.topic.clone() else {
            return (FleetLog::in_memory(), Box::pin(std::future::pending()));
        };
        let (mut properties, provider) = self.builder.producer_access();
        for (name, millis) in [("message.timeout.ms", TIMEOUT.as_millis()), ("linger.ms", 0)] {
            properties.remove(name);
            properties.set(name, millis);
        }
        // Each write is awaited, and its failure reported as the fleet's.
        let mut monitor = Monitor::default();
        monitor.silence();
        let tokens = provider.map(|provider| provider.on(tokio::runtime::Handle::current()));
        let source = Source::new(monitor, None, drop);
        let writer = KafkaProducerBackend::new(Properties::for_producer(&properties), tokens, source, UNAWAITED_BYTES);
        let (properties, tokens) = self.producer_cluster();
        FleetLog::on(topic, ReaderBuilder::new(properties, tokens), Arc::new(writer))
    }

    /// Call it before the machines are made, which must have the observer that it adds.
    pub(in crate::app) fn member(&mut self) -> Arc<Member> {
        let (settings, changed, mut monitor) =
            (self.builder.fleet.clone(), Arc::new(Notify::new()), self.monitor.clone());
        if settings.topic.is_some() {
            monitor.observers.push(Arc::new(ErrorMeters::of_fleet()));
            let changed = Arc::clone(&changed);
            self.monitor.observers.push(Arc::new(OnEvent(move |event: &Event<'_>| {
                if matches!(event, Event::Assigned { .. } | Event::Revoked { .. } | Event::PhaseChanged { .. }) {
                    changed.notify_one();
                }
            })));
        }
        let name = settings.process_name.clone().unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into());
        let ((log, reading), logs) = (self.fleet_log(), self.logs(tokio::runtime::Handle::current()));
        Arc::new(Member {
            id: ProcessId::random(&name),
            log,
            replays: Default::default(),
            settings,
            started: Time::now(),
            source: Source::new(monitor, None, drop),
            reporter: Mutex::default(),
            problems: Mutex::default(),
            applied: AtomicI64::new(-1),
            changed,
            unstarted: Mutex::new(Some(Unstarted { reading, logs })),
            ending: watch::Sender::new(false),
            ended: Mutex::default(),
        })
    }
}
