//! Ids, messages, errors, stored formats, and the protocol between a client and the engine. Nothing here does I/O.

pub(crate) mod commit_metadata;
#[cfg(any(feature = "json", feature = "__schema-registry"))]
#[cfg_attr(not(feature = "json"), allow(dead_code))]
pub(crate) mod decoding;
pub(crate) mod error;
pub(crate) mod failure;
pub(crate) mod ids;
pub(crate) mod message;
pub(crate) mod protocol;
pub(crate) mod reply;
pub(crate) mod statistics;
pub(crate) mod subscription;
pub(crate) mod suggest;
pub(crate) mod time;
pub(crate) mod wakeup;
