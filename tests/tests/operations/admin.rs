//! The admin API, on real Kafka.
