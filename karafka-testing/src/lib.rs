//! karafka-testing
