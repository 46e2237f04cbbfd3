//! A command line for the application's own binary.
