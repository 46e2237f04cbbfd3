//! What can go wrong with a test broker.

use std::fmt::{self, Display};
use std::io;
use std::time::Duration;

pub(crate) type Result<T, E = BrokerError> = std::result::Result<T, E>;

/// A failure of [`Kafka`](crate::Kafka) or [`EmbeddedBroker`](crate::EmbeddedBroker).
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum BrokerError {
    /// An argument or a builder setting can't be used.
    #[error("invalid {what}: {remedy}")]
    #[non_exhaustive]
    Invalid {
        /// The argument, with its value unless that is secret.
        what: String,
        /// What is accepted instead.
        remedy: String,
    },

    /// Java or Maven is not installed.
    #[error("`{program}` was not found: {remedy}")]
    #[non_exhaustive]
    MissingProgram {
        /// The program that was looked for.
        program: String,
        /// What to install.
        remedy: String,
    },

    /// Maven, a broker or one of Kafka's tools ended in failure, or never finished.
    #[error("{program} {outcome}; {remedy}. Its output ends:\n{output}")]
    #[non_exhaustive]
    Program {
        /// What was run.
        program: String,
        /// How it ended.
        outcome: String,
        /// What to try.
        remedy: String,
        /// The last lines that it wrote.
        output: String,
    },

    /// The operating system refused a file, a thread or a process.
    #[error("could not {action}: {source}; check permissions, free space and process limits")]
    #[non_exhaustive]
    Io {
        /// What was attempted, and where.
        action: String,
        /// The system's error.
        source: io::Error,
    },

    /// The broker or the client refused a request.
    #[error("could not {action}: {reason}")]
    #[non_exhaustive]
    Refused {
        /// What was attempted, and where.
        action: String,
        /// The reason given, with a remedy where one is known.
        reason: String,
    },

    /// The broker did not answer, or did not reach the expected state, in time.
    #[error("could not {action} in {waited:?}: {last}; check that the brokers are up")]
    #[non_exhaustive]
    TimedOut {
        /// What was attempted, and where.
        action: String,
        /// How long it was tried for.
        waited: Duration,
        /// Why the last attempt failed.
        last: String,
    },

    /// The topic or the partition does not exist.
    #[error("{what} does not exist at {brokers}; create it first")]
    #[non_exhaustive]
    NotFound {
        /// The topic or the partition.
        what: String,
        /// The cluster's address.
        brokers: String,
    },

    /// The method controls a process, but the cluster came from `KARAFKA_BROKERS`.
    #[error(
        "the cluster at {brokers} came from KARAFKA_BROKERS, so its brokers can't be stopped or \
         started; give this test a cluster of its own with `Kafka::start()`"
    )]
    #[non_exhaustive]
    NotOurCluster {
        /// The cluster's address.
        brokers: String,
    },

    /// The cluster was started without the listener that was asked for.
    #[error("this cluster has no {listener} listener; start one with `Kafka::builder().{method}`")]
    #[non_exhaustive]
    NoListener {
        /// The kind of listener.
        listener: String,
        /// The builder method that adds it.
        method: String,
    },

    /// The embedded broker threw away the oldest messages of a full partition.
    #[error(
        "the embedded broker discarded the first {lost} messages of {topic}/{partition}, because \
         it keeps only 5 MiB or 100,000 batches a partition; produce less, add partitions, or \
         use `Kafka`"
    )]
    #[non_exhaustive]
    MessagesLost {
        /// The topic that overflowed.
        topic: String,
        /// The partition that overflowed.
        partition: i32,
        /// How many messages are gone.
        lost: i64,
    },
}

/// Prints the message, because `unwrap` shows this.
impl fmt::Debug for BrokerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl BrokerError {
    pub(crate) fn invalid(what: impl Display, remedy: impl Display) -> Self {
        Self::Invalid { what: what.to_string(), remedy: remedy.to_string() }
    }

    pub(crate) fn refused(action: impl Display, reason: impl Display) -> Self {
        Self::Refused { action: action.to_string(), reason: reason.to_string() }
    }

    /// An adapter for `map_err`.
    pub(crate) fn io(action: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action: action.to_string(), source }
    }
}
