//! Scenarios of running in production: metrics, HTTP, settings, administration and the command line.

mod admin;
mod applications;
mod cli;
mod fleet;
mod http;
mod manual;
mod metrics;
mod reading;
mod replay;
mod schemas;
mod security;
mod settings;
mod structure;
mod traces;
mod traits;
