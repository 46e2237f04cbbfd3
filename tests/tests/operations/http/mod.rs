//! Probes, metrics, the status, commands and the page, over HTTP on loopback.

mod browser;
mod commands;
mod metrics;
mod page;
mod privacy;
mod probes;
mod serving;
mod status;
mod support;
