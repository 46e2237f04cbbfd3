//! Scenarios of bad messages, bad settings and connections, and the client on its own.
