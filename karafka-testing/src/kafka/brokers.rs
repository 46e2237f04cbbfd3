//! Stopping and starting brokers, and knowing when they are ready.

use std::time::Duration;

use rdkafka::metadata::Metadata;

use super::Kafka;
use super::cluster::Cluster;
use crate::error::{BrokerError, Result};
use crate::wait::AttemptError;

/// Brokers count from 0, and a broker's index is also its id in Kafka.
impl Kafka {
    /// Shuts a broker down cleanly with SIGTERM, so the broker hands its partitions over first. Returns when the JVM
    /// has ended, and does nothing if the broker is already stopped.
    ///
    /// # Errors
    /// If there is no such broker, or the cluster came from `KARAFKA_BROKERS`.
    pub fn stop_broker(&self, index: usize) -> Result<()> {
        self.own_cluster()?.broker(index)?.stop()
    }

    /// Ends a broker with SIGKILL. The cluster takes 5 s to notice and choose new leaders.
    ///
    /// # Errors
    /// If there is no such broker, or the cluster came from `KARAFKA_BROKERS`.
    pub fn kill_broker(&self, index: usize) -> Result<()> {
        self.own_cluster()?.broker(index)?.kill();
        Ok(())
    }

    /// Suspends a broker with SIGSTOP, as a long garbage collection would, and returns when it runs again. Its
    /// connections stay open.
    ///
    /// # Errors
    /// If there is no such broker, or the cluster came from `KARAFKA_BROKERS`.
    pub fn freeze_broker(&self, index: usize, time: Duration) -> Result<()> {
        self.own_cluster()?.broker(index)?.freeze(time)
    }

    /// Starts a broker again, unless it runs, with its data and on its ports.
    ///
    /// Returns when it has joined the cluster. If all brokers then run, it also waits until every
    /// replica is in sync and the group coordinators answer, so another can safely be stopped.
    ///
    /// # Errors
    /// If it doesn't come up, and as [`stop_broker`](Self::stop_broker).
    pub fn start_broker(&self, index: usize) -> Result<()> {
        let cluster = self.own_cluster()?;
        cluster.broker(index)?.start()?;
        if cluster.brokers().iter().all(|broker| broker.is_running()) {
            self.await_ready()?;
        }
        Ok(())
    }

    /// Does [`stop_broker`](Self::stop_broker), then [`start_broker`](Self::start_broker).
    ///
    /// # Errors
    /// The errors of those two methods.
    pub fn restart_broker(&self, index: usize) -> Result<()> {
        self.stop_broker(index)?;
        self.start_broker(index)
    }

    pub(super) fn await_ready(&self) -> Result<()> {
        let cluster = self.own_cluster()?;
        self.probe
            .retry("see all brokers in sync", || all_in_sync(&self.probe.metadata(None)?, cluster.brokers().len()))?;
        // Kafka picks a coordinator by the Java hash of the group's name, so names that differ by
        // one in their last character reach one partition after another.
        for last in ('A'..='Z').take(cluster.coordinator_partitions) {
            let group = format!("karafka-ready-{last}");
            self.probe.committed(&group, "karafka-ready", 0)?;
        }
        Ok(())
    }

    fn own_cluster(&self) -> Result<&Cluster> {
        self.cluster.as_ref().ok_or_else(|| BrokerError::NotOurCluster { brokers: self.brokers() })
    }
}

fn all_in_sync(metadata: &Metadata, brokers: usize) -> Result<(), AttemptError> {
    let joined = metadata.brokers().len();
    if joined < brokers {
        return Err(AttemptError::NotYet(format!("{joined} of {brokers} brokers have joined")));
    }
    for topic in metadata.topics() {
        for partition in topic.partitions() {
            if partition.leader() < 0 || partition.isr().len() < partition.replicas().len() {
                return Err(AttemptError::NotYet(format!(
                    "{}/{} lacks a leader or a replica",
                    topic.name(),
                    partition.id()
                )));
            }
        }
    }
    Ok(())
}
