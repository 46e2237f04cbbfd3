//! Scenarios of bad messages, bad settings and connections, and the client on its own.

mod client;
mod clusters;
mod connecting;
mod dead_letters;
mod failures;
mod flood_guard;
mod insights;
mod latest;
mod memory;
mod oddities;
mod offsets;
mod producer;
mod recreated;
mod security;
mod settings;
mod size_limits;
mod support;
mod unawaited;
