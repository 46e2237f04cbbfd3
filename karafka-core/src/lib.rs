//! karafka-core
