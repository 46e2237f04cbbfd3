//! Scenarios of offsets, ownership, stalls and stopping, through the public API.

mod basics;
mod batches;
mod commands;
mod groups;
mod health;
mod hooks;
mod loss;
mod ownership;
mod process;
mod retention;
mod revocation;
mod simulation;
mod soak;
mod stalls;
mod stopping;
mod support;
mod transactions;
