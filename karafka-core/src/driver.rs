//! Runs an app's decisions on a simulated client, for `karafka-testing`.
//!
//! The listener drives the same [`Machine`] with a real client, so what the simulator sees is what
//! production does. This is the engine's own protocol, and no part of the API: any release may change it.
use std::fmt;
use std::sync::Arc;

use crate::app::{AppBuilder, Surroundings};
use crate::error::{BuildError, InvalidSetting};
use crate::handler::Threads;
pub use crate::machine::Machine;
pub use crate::message::TopicId;
use crate::producer::Producer;
pub use crate::producer::{Outlet, Receipt, Step, TransactionalOutlet};
pub use crate::protocol::{Action, Answer, Divergence, Drained, Notice, RequestId, TopicDescription};
use crate::time::Now;

/// Creates the [`Machine`]s of one simulated process.
#[must_use]
pub struct Driver {
    outlet: Arc<dyn Outlet>,
    wake: Arc<dyn Fn() + Send + Sync>,
    seed: u64,
}

impl Driver {
    /// What the app produces goes to `outlet`. `wake` is called, on any thread, when a machine
    /// should be polled.
    pub fn new(outlet: Arc<dyn Outlet>, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self { outlet, wake: Arc::new(wake), seed: 0 }
    }

    /// Seeds the backoff jitter, which is the machines' only randomness. Default: 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// A machine for each of the app's subscription groups. Errors reach observers, but not the log.
    ///
    /// Blocking handlers run on the runtime's own pool, so that a paused clock waits for them.
    ///
    /// # Errors
    /// Every invalid setting, though brokers needn't be given; or that there is no tokio runtime.
    pub fn machines(self, app: AppBuilder, now: Now) -> Result<Vec<Machine>, BuildError> {
        let mut blueprint = app.blueprint(false)?;
        blueprint.monitor.silence();
        let no_runtime = |_| BuildError::from(InvalidSetting::new("machines", "must be called inside a tokio runtime"));
        let runtime = tokio::runtime::Handle::try_current().map_err(no_runtime)?;
        let surroundings = Surroundings {
            runtime,
            threads: Threads::OfRuntime,
            producer: Producer::new(self.outlet),
            seed: self.seed,
        };
        let machines = blueprint.machines(&surroundings, |_| Arc::clone(&self.wake), now);
        Ok(machines.into_iter().map(|(machine, _)| machine).collect())
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("seed", &self.seed).finish_non_exhaustive()
    }
}
