//! A harness's settings.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use karafka_core::driver::{GroupProtocol, MemberSettings};
use karafka_core::{AppBuilder, BuildError, InvalidSetting, Producer};
use tokio::runtime::{Handle, RuntimeFlavor};

use super::Harness;
use crate::simulated_cluster::SimulatedCluster;

/// Builds a [`Harness`].
#[derive(Clone)]
#[must_use = "call start()"]
pub struct HarnessBuilder {
    pub(super) app: Arc<dyn Fn(Producer) -> AppBuilder + Send + Sync>,
    pub(super) partitions: i32,
    pub(super) commits_eagerly: bool,
}

impl HarnessBuilder {
    /// How many partitions each topic has: at least 1, which is the default.
    pub fn partitions(self, count: u16) -> Self {
        Self { partitions: count.into(), ..self }
    }

    /// Commits only when the app would, so that a [`crash`](Harness::crash) repeats what it would
    /// live. By default each of the harness's calls ends with a commit.
    pub fn commit_on_interval(self) -> Self {
        Self { commits_eagerly: false, ..self }
    }

    /// Pauses the runtime's clock, starts the app, and lets it get its partitions.
    ///
    /// # Errors
    /// Every invalid setting of the app's, though it needs no brokers; or that there are no partitions.
    ///
    /// # Panics
    /// On a multi-threaded runtime, whose clock can't be paused.
    pub async fn start(self) -> Result<Harness, BuildError> {
        if self.partitions == 0 {
            return Err(InvalidSetting::new("partitions", "must be at least 1").into());
        }
        pause_clock();
        let member = MemberSettings {
            protocol: GroupProtocol::Cooperative,
            is_static: false,
            session_timeout: Duration::from_secs(45),
        };
        let cluster = SimulatedCluster::new(member, 0).spawn();
        let producer = cluster.lock().producer();
        let harness =
            Harness { cluster, producer, settings: self, topics: Default::default(), errors: Default::default() };
        harness.start_process()?;
        let named = harness.cluster.lock().topics();
        let deferral_topics = harness.cluster.lock().deferral_topics();
        named.into_iter().chain(deferral_topics).for_each(|topic| harness.add_topic(topic));
        harness.cluster.lock().announce_topics();
        harness.settle().await;
        Ok(harness)
    }
}

impl fmt::Debug for HarnessBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HarnessBuilder").field("partitions", &self.partitions).finish_non_exhaustive()
    }
}

fn pause_clock() {
    let single = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
    assert!(
        single,
        "a Harness runs on virtual time, so it needs a plain #[tokio::test], without flavor = \"multi_thread\""
    );
    // tokio panics if its clock is paused twice, and has no way to ask.
    let (before, real) = (tokio::time::Instant::now(), Instant::now());
    while Instant::now() == real {}
    if tokio::time::Instant::now() != before {
        tokio::time::pause();
    }
}
