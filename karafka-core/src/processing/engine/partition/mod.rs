//! The parts of one partition's state. Each keeps its fields private, and the
//! [`PartitionProcessor`](super::processor::PartitionProcessor) moves work between them.

pub(super) mod ages;
pub(super) mod commit_mode;
pub(super) mod commits;
pub(super) mod crashes;
pub(super) mod cursor;
pub(super) mod deferrals;
pub(super) mod filters;
pub(super) mod handover;
pub(super) mod hooks;
pub(super) mod job_builder;
pub(super) mod lanes;
pub(super) mod ledger;
pub(super) mod log_end;
pub(super) mod metadata;
pub(super) mod paused_keys;
pub(super) mod position;
pub(super) mod retries;
pub(super) mod scheduler;
pub(super) mod stalls;
pub(super) mod txn_parts;
mod unmarked;
mod waiting_keys;
