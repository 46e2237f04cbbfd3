//! One run of one contender, as it is passed to the contender's process.

use serde::{Deserialize, Serialize};

use crate::data::Data;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Contender {
    /// A tuned `BaseConsumer::poll` loop.
    Bare,
    /// The framework with its defaults and a batch handler.
    Batches,
    /// The framework with its defaults and a per-message handler.
    Each,
    /// A per-message handler on this many virtual partitions.
    Lanes(usize),
}

/// What is done with each message.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Handler {
    Nothing,
    /// Waiting for this many milliseconds, as for a database.
    Wait(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub(crate) contender: Contender,
    pub(crate) handler: Handler,
    pub(crate) brokers: String,
    pub(crate) topic: String,
    pub(crate) group: String,
    pub(crate) data: Data,
}
