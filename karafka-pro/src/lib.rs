//! karafka-pro
