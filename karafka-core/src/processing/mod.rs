//! The engine, which decides without I/O, and the workers, which run its jobs.

pub(crate) mod engine;
pub(crate) mod machine;
pub(crate) mod operator;
pub(crate) mod transactions;
pub(crate) mod workers;
