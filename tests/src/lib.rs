//! What the scenario tests and the benchmarks share.

#[cfg(doctest)]
mod docs;
mod fixture;
mod gate;
mod journal;
mod peers;
mod site;
mod variants;
mod wait;

pub use fixture::{Fixture, Writer, older_release, shared_kafka};
pub use gate::Gate;
pub use journal::{Entry, Journal, Log};
pub use peers::{PEERS, Peer, fetch, output_of};
pub use site::{Identity, Site};
pub use variants::{SUITES, Suite, simulation};
pub use wait::{TIMEOUT, eventually, until, until_eq};
