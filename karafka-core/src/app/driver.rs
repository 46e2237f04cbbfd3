//! Runs an app's decisions on a model of librdkafka, for `karafka-testing`.
//!
//! Production runs the same [`Listener`] on librdkafka, so the simulator replaces only the
//! [`ConsumerBackend`]. Nothing here is API: any release may change it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use super::listener::{Listener, Next};
use crate::app::{AppBuilder, AppPlan, MachineResources};
pub use crate::kafka::client::GroupProtocol;
pub use crate::kafka::client::backend::*;
use crate::kafka::client::{ClientCore, StaleRequests};
use crate::model::error::{BuildError, InvalidSetting, KafkaError};
pub use crate::model::message::TopicId;
pub use crate::model::protocol::{
    Action, Answer, Descriptions, Divergence, Drained, Notice, RequestId, TopicDescription,
};
use crate::model::subscription::SubscriptionGroup;
use crate::model::time::Now;
pub use crate::processing::machine::Machine;
use crate::producer::{Logs, Producer};
pub use crate::producer::{ProducerBackend, Receipt, Step, TransactionalBackend};
use crate::routing::handler::{Clock, Threads};

/// How the simulated clients take part in their groups, whatever the app's properties say.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, clippy::exhaustive_structs, reason = "not API")]
pub struct MemberSettings {
    pub protocol: GroupProtocol,
    pub is_static: bool,
    pub session_timeout: Duration,
}

/// Makes the listeners of one process.
#[must_use]
pub struct Driver {
    backend: Arc<dyn ProducerBackend>,
    wake: Arc<dyn Fn() + Send + Sync>,
    seed: u64,
    logs: Option<Arc<dyn Logs>>,
    clock: Clock,
}

impl Driver {
    /// What the app produces goes to `backend`. `wake` is called, on any thread, when a machine
    /// should be polled.
    pub fn new(backend: Arc<dyn ProducerBackend>, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self { backend, wake: Arc::new(wake), seed: 0, logs: None, clock: Arc::new(SystemTime::now) }
    }

    /// Where extensions read topics from. Default: the app's brokers.
    pub fn logs(self, logs: Arc<dyn Logs>) -> Self {
        Self { logs: Some(logs), ..self }
    }

    /// The wall clock that handlers see. Default: the system's.
    pub fn clock(self, clock: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    /// Seeds the backoff jitter, which is the machines' only randomness. Default: 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// A listener for each of the app's subscription groups, on the backend that `connect` makes. Errors reach observers, but not the log.
    ///
    /// Blocking handlers run on the runtime's own pool, so that a paused clock waits for them.
    ///
    /// # Errors
    /// Every invalid setting, though brokers needn't be given; or that there is no tokio runtime.
    pub fn listeners<B: ConsumerBackend>(
        self,
        app: AppBuilder,
        member: MemberSettings,
        now: Now,
        mut connect: impl FnMut(&SubscriptionGroup, MemberSettings) -> B,
    ) -> Result<Vec<Listener<B>>, BuildError> {
        let (app_plan, machines) = self.build(app, now)?;
        let listeners = app_plan.groups.into_iter().zip(machines).map(|(plan, machine)| {
            let mut settings = plan.client_settings(None);
            // A client with fixed partitions has none of the settings of a group's member.
            if !settings.group.is_direct() {
                let traits = &mut settings.traits;
                (traits.protocol, traits.static_member) = (member.protocol, member.is_static);
                traits.session_timeout = member.session_timeout;
            }
            let (protocol, is_static) = (settings.traits.protocol, settings.traits.static_member);
            let backend = connect(&settings.group, MemberSettings { protocol, is_static, ..member });
            Listener::new(ClientCore::new(backend, &Arc::new(settings), StaleRequests::None, now.instant()), machine)
        });
        Ok(listeners.collect())
    }

    /// The machines alone, for a test that plays the client itself.
    ///
    /// # Errors
    /// As [`listeners`](Self::listeners).
    pub fn machines(self, app: AppBuilder, now: Now) -> Result<Vec<Machine>, BuildError> {
        self.build(app, now).map(|(_, machines)| machines)
    }

    fn build(self, app: AppBuilder, now: Now) -> Result<(AppPlan, Vec<Machine>), BuildError> {
        let mut app_plan = app.into_plan(false)?;
        app_plan.monitor.silence();
        let no_runtime = |_| BuildError::from(InvalidSetting::new("machines", "must be called inside a tokio runtime"));
        let runtime = tokio::runtime::Handle::try_current().map_err(no_runtime)?;
        let resources = MachineResources {
            logs: self.logs.unwrap_or_else(|| app_plan.logs(runtime.clone())),
            clock: self.clock,
            runtime,
            threads: Threads::OfRuntime,
            producer: Producer::new(self.backend),
            seed: self.seed,
        };
        let machines = app_plan.machines(&resources, |_| Arc::clone(&self.wake), now);
        Ok((app_plan, machines.into_iter().map(|(machine, _)| machine).collect()))
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("seed", &self.seed).finish_non_exhaustive()
    }
}

/// A producer that needs no app.
pub fn producer(backend: Arc<dyn ProducerBackend>) -> Producer {
    Producer::new(backend)
}

/// An error after which a backend is of no use.
pub fn fatal(error: KafkaError) -> KafkaError {
    error.into_fatal()
}
