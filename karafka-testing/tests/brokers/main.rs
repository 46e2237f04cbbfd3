//! Both test brokers, used through their public API with plain rdkafka clients.

mod clients;
mod embedded;
mod kafka;
mod launcher;
mod proxy;
