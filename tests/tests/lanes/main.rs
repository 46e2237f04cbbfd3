//! Scenarios of virtual partitions, parallel keys and lag compensation, through the public API.

mod lag;
mod offset_metadata;
mod parallel_keys;
mod refusals;
mod support;
mod virtual_partitions;
