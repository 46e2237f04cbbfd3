//! True lag for partitions that aren't being fetched.

mod events;
mod kafka;
mod state;
