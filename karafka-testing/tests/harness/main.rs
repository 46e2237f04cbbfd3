//! The harness and the simulator, as a user meets them.

mod assertions;
mod buffers;
mod commits;
mod failures;
mod membership;
mod messages;
mod simulation;
mod support;
