//! The JVMs and files of a cluster that we launched.

use std::path::Path;
use std::thread;

use tempfile::TempDir;

use super::node::{Jvm, Node};
use super::port::Port;
use super::process::Watchdog;
use super::security::Certificate;
use super::settings::{Listener, Ports, Settings};
use super::version::{Quorum, Version};
use super::{KafkaBuilder, jars};
use crate::error::{BrokerError, Result};

pub(super) struct Cluster {
    // Fields drop in this order: the JVMs end before their folder is removed.
    /// The brokers, whose ids are their indexes, then the controller or ZooKeeper if that is apart from them.
    nodes: Vec<Node>,
    folder: TempDir,
    _folder_watchdog: Watchdog,
    broker_count: usize,
    pub(super) certificate: Option<Certificate>,
    pub(super) version: Version,
    pub(super) coordinator_partitions: usize,
}

impl Cluster {
    pub(super) fn start(plan: &KafkaBuilder) -> Result<Self> {
        let (version, quorum) = (plan.chosen_version()?, plan.quorum()?);
        let jvm = Jvm { jars: jars::resolve(version)?, tuning: plan.tuning, properties: plan.java_properties.clone() };
        let folder =
            TempDir::with_prefix("karafka-kafka-").map_err(BrokerError::io("make a temporary folder for Kafka"))?;
        let folder_watchdog = Watchdog::removing(folder.path())?;
        let certificate = plan.tls.then(|| Certificate::create(folder.path()));
        let certificate = certificate.transpose()?;

        let (ports, voter) = reserve_ports(plan, quorum)?;
        let settings = Settings::new(plan, quorum, &voter, certificate.as_ref());
        let nodes = ports
            .into_iter()
            .enumerate()
            .map(|(id, ports)| Node::create(id, ports, &settings, folder.path(), &jvm))
            .collect::<Result<_>>()?;
        let cluster = Self {
            nodes,
            folder,
            _folder_watchdog: folder_watchdog,
            broker_count: plan.brokers,
            certificate,
            version,
            coordinator_partitions: settings.coordinator_partitions(),
        };

        let id = random_cluster_id();
        match quorum {
            Quorum::KRaft => cluster.on_all_nodes(|node| node.format(&id, &plan.users))?,
            Quorum::ZooKeeper => cluster.nodes[plan.brokers].start()?,
        }
        cluster.on_all_nodes(Node::start)?;
        Ok(cluster)
    }

    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(super) fn brokers(&self) -> &[Node] {
        &self.nodes[..self.broker_count]
    }

    pub(super) fn broker(&self, index: usize) -> Result<&Node> {
        self.brokers().get(index).ok_or_else(|| {
            BrokerError::invalid(
                format_args!("broker index {index}"),
                format_args!("use 0 to {}", self.broker_count - 1),
            )
        })
    }

    /// Every broker's address for `listener`, if they have it.
    pub(super) fn addresses(&self, listener: Listener) -> Option<String> {
        let addresses = self.brokers().iter().map(|node| node.address(listener));
        Some(addresses.collect::<Option<Vec<_>>>()?.join(","))
    }

    fn on_all_nodes(&self, step: impl Fn(&Node) -> Result<()> + Sync) -> Result<()> {
        thread::scope(|scope| {
            let runs: Vec<_> = self.nodes.iter().map(|node| scope.spawn(|| step(node))).collect();
            // The controller's error first: if it failed, that is why the brokers did.
            runs.into_iter()
                .rev()
                .try_for_each(|run| run.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

/// Each node's ports, and the controller or ZooKeeper as `id@host:port`.
///
/// A lone broker is its own controller, which saves a JVM. Several share a separate one, as
/// otherwise stopping brokers could cost the cluster its quorum.
fn reserve_ports(plan: &KafkaBuilder, quorum: Quorum) -> Result<(Vec<Ports>, String)> {
    let broker_ports =
        |_| Listener::wanted(plan).map(|listener| Ok((listener, Port::reserve()?))).collect::<Result<Ports>>();
    let mut nodes: Vec<Ports> = (0..plan.brokers).map(broker_ports).collect::<Result<_>>()?;
    if plan.brokers > 1 || quorum == Quorum::ZooKeeper {
        nodes.push(Ports::new());
    }
    let (id, port) = (nodes.len() - 1, Port::reserve()?);
    let voter = format!("{id}@{}", port.address());
    nodes[id].insert(Listener::Controller, port);
    Ok((nodes, voter))
}

/// Sixteen bytes in Base64, whose last character carries only two bits.
fn random_cluster_id() -> String {
    let random = std::iter::repeat_with(fastrand::alphanumeric);
    random.take(21).chain(['A']).collect()
}
