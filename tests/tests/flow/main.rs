//! Scenarios of offsets, ownership, stalls and stopping, through the public API.

mod basics;
