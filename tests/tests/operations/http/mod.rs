//! Probes, metrics, the status, commands and the page, over HTTP on loopback.

pub(crate) mod browser;
mod commands;
mod dialog;
mod metrics;
mod page;
mod privacy;
mod probes;
mod serving;
mod status;
pub(crate) mod support;
