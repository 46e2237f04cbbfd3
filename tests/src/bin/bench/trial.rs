//! One run of one contender, as it is passed to the contender's process.

use serde::{Deserialize, Serialize};

use crate::data::Data;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Contender {
    /// A tuned `BaseConsumer::poll` loop.
    Bare,
    /// This many tasks that only wait, without Kafka: the most that any consumer could reach.
    Ideal(usize),
    /// The framework with a batch handler.
    Batches,
    /// The same, with each job in a transaction.
    Transactions,
    /// The framework with a per-message handler: alone, on virtual partitions, or on parallel keys.
    Each,
    Lanes(usize),
    Keys(usize),
    /// A per-message handler inside a layer that does nothing.
    Layered,
    /// A program under `target/peers`, and the concurrency that it gets.
    Peer(String, usize),
}

/// What is done with each message, or by a batch handler that waits, with each batch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Handler {
    Nothing,
    Json,
    /// Decoding Avro through a schema registry. With true, the reader's schema has another field than the writer's.
    Avro(bool),
    /// Waiting for this many milliseconds, as for a database.
    Wait(u64),
    /// Keeping a core busy for this many microseconds.
    Burn(u64),
    /// Nothing is consumed, and the contender only sends.
    Produce,
    /// Sending it on to another topic, acknowledged.
    Forward,
    /// Noting how long ago it was due to be sent.
    Latency,
    /// None comes.
    Idle,
}

/// Messages that never get through, and aren't counted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Trouble {
    None,
    /// The handler of partition 0 hangs.
    StuckPartition,
    /// One key in a hundred fails.
    FailingKeys,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) contender: Contender,
    pub(crate) handler: Handler,
    pub(crate) data: Data,
    pub(crate) trouble: Trouble,
    /// The framework's memory budget, if not the default.
    pub(crate) budget: Option<usize>,
    /// Whether to report how much was fetched, and how memory grew.
    pub(crate) watches_memory: bool,
    /// Whether to report how long the first message took.
    pub(crate) watches_start: bool,
    /// Whether a Prometheus recorder is installed, and scraped each second.
    pub(crate) records_metrics: bool,
    /// If the route defers, how many messages wait in its deferral topic from the start.
    pub(crate) deferred: Option<u64>,
    /// Whether the app reports to a fleet's topic.
    pub(crate) reports: bool,
}

impl Setup {
    /// Whether the contender writes an [output](Trial::output).
    pub(crate) fn sends(&self) -> bool {
        matches!(self.handler, Handler::Forward | Handler::Produce)
    }

    /// How many messages must be handled.
    pub(crate) fn wanted(&self) -> u64 {
        match self.trouble {
            Trouble::None => self.data.messages,
            Trouble::StuckPartition => {
                self.data.messages - self.data.messages.div_ceil(self.data.partitions.unsigned_abs().into())
            }
            Trouble::FailingKeys => self.data.messages - self.data.messages.div_ceil(100),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub(crate) setup: Setup,
    pub(crate) brokers: String,
    pub(crate) topic: String,
    pub(crate) group: String,
}

impl Trial {
    pub(crate) fn deferral_topic(&self) -> String {
        format!("{}-deferred", self.group)
    }

    pub(crate) fn fleet_topic(&self) -> Option<String> {
        self.setup.reports.then(|| format!("{}-fleet", self.group))
    }

    /// Where a forwarding handler sends.
    pub(crate) fn output(&self) -> String {
        format!("{}-output", self.group)
    }
}
