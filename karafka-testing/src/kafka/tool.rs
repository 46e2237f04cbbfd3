//! Kafka's own command-line tools.

use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

use super::java::{self, Tuning};
use super::process::Process;
use super::version::{LATEST, Version};
use super::{Kafka, jars};
use crate::error::Result;

const TOOL_TIMEOUT: Duration = Duration::from_secs(120);

/// A tool of Kafka's distribution, for [`Kafka::tool`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KafkaTool {
    /// `kafka-acls`
    Acls,
    /// `kafka-configs`
    Configs,
    /// `kafka-console-consumer`. Give it `--max-messages` or `--timeout-ms`, so that it ends.
    ConsoleConsumer,
    /// `kafka-consumer-groups`
    ConsumerGroups,
    /// `kafka-consumer-perf-test`
    ConsumerPerfTest,
    /// `kafka-get-offsets`
    GetOffsets,
    /// `kafka-leader-election`, which moves partitions' leaders.
    LeaderElection,
    /// `kafka-producer-perf-test`
    ProducerPerfTest,
    /// `kafka-reassign-partitions`, which moves partitions' replicas, and with them their leaders.
    ReassignPartitions,
    /// `kafka-topics`
    Topics,
    /// `kafka-transactions`
    Transactions,
    /// `kafka-verifiable-consumer`, which prints what it does as JSON until it is stopped.
    VerifiableConsumer,
}

impl KafkaTool {
    /// The tool's name, and its class inside `org.apache.kafka.tools`.
    fn name_and_class(self) -> (&'static str, &'static str) {
        match self {
            Self::Acls => ("kafka-acls", "AclCommand"),
            Self::Configs => ("kafka-configs", "ConfigCommand"),
            Self::ConsoleConsumer => ("kafka-console-consumer", "consumer.ConsoleConsumer"),
            Self::ConsumerGroups => ("kafka-consumer-groups", "consumer.group.ConsumerGroupCommand"),
            Self::ConsumerPerfTest => ("kafka-consumer-perf-test", "ConsumerPerformance"),
            Self::GetOffsets => ("kafka-get-offsets", "GetOffsetShell"),
            Self::LeaderElection => ("kafka-leader-election", "LeaderElectionCommand"),
            Self::ProducerPerfTest => ("kafka-producer-perf-test", "ProducerPerformance"),
            Self::ReassignPartitions => ("kafka-reassign-partitions", "reassign.ReassignPartitionsCommand"),
            Self::Topics => ("kafka-topics", "TopicCommand"),
            Self::Transactions => ("kafka-transactions", "TransactionsCommand"),
            Self::VerifiableConsumer => ("kafka-verifiable-consumer", "VerifiableConsumer"),
        }
    }
}

impl Kafka {
    /// Runs one of Kafka's tools against this cluster, and returns its standard output.
    ///
    /// `--bootstrap-server` is put before `args`. Each call starts a JVM, which takes a second or two, and is killed
    /// after two minutes. It needs Java even with `KARAFKA_BROKERS`.
    ///
    /// ```no_run
    /// # use karafka_testing::{Kafka, KafkaTool};
    /// # let kafka = Kafka::start()?;
    /// let topics = kafka.tool(KafkaTool::Topics, ["--list"])?;
    /// # Ok::<(), karafka_testing::BrokerError>(())
    /// ```
    ///
    /// # Errors
    /// If Java is missing, or the tool fails or times out. The error has the end of its output.
    pub fn tool(&self, tool: KafkaTool, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        self.run_tool(tool, args).map(|(stdout, _)| stdout)
    }

    /// The command that [`tool`](Self::tool) would run, for a tool that you start and stop yourself. The tools are
    /// those of [`Kafka::VERSION`], whatever the cluster's.
    ///
    /// # Errors
    /// If Kafka's jars can't be downloaded.
    pub fn tool_command(&self, tool: KafkaTool) -> Result<Command> {
        let (class, jars) =
            (format!("org.apache.kafka.tools.{}", tool.name_and_class().1), jars::resolve(Version::parse(LATEST)?)?);
        let mut command = java::class(&jars, &class, Tuning::QuickStart, "error", &Default::default());
        command.args(["--bootstrap-server", self.probe.brokers()]);
        Ok(command)
    }

    /// The tool's standard output and standard error.
    pub(super) fn run_tool(
        &self,
        tool: KafkaTool,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<(String, String)> {
        let mut command = self.tool_command(tool)?;
        command.args(args);
        let label = java::label(tool.name_and_class().0, "check its arguments, and that the brokers are up");
        Process::run(&mut command, label, TOOL_TIMEOUT)
    }
}
