//! Everything that talks to librdkafka. All of the crate's `unsafe` is in [`ffi`].

pub(crate) mod access;
pub(crate) mod api;
pub(crate) mod client;
#[cfg(feature = "admin")]
pub(crate) mod cluster;
pub(crate) mod ffi;
pub(crate) mod login;
pub(crate) mod oauth;
pub(crate) mod producer_backend;
pub(crate) mod properties;
pub(crate) mod reader;
#[cfg(feature = "tls")]
pub(crate) mod tls;
