//! Scenarios of offsets, ownership, stalls and stopping, through the public API.

mod basics;
mod batches;
mod buffers;
mod commands;
mod drops;
mod groups;
mod health;
mod hooks;
mod loss;
mod outages;
mod overtaken;
mod ownership;
mod process;
mod promptness;
mod retention;
mod revocation;
mod simulation;
mod soak;
mod stalls;
mod stopping;
mod support;
mod transactions;
mod waits;
