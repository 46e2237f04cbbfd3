//! Scenarios of virtual partitions, parallel keys, filters, piping and lag compensation, through the public API.

mod coordinator;
mod direct;
mod fallback;
mod filters;
mod insights;
mod lag;
mod offset_metadata;
mod parallel_keys;
mod patterns;
mod piping;
mod refusals;
mod room;
mod support;
mod transactions;
mod virtual_partitions;
mod waits;
