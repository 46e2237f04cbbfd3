//! Probes, metrics, status and commands over HTTP.
