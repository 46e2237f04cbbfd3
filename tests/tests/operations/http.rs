//! Probes, status, the page and commands over HTTP.
