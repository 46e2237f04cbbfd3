//! Checks on arguments, made before the rdkafka crate can panic on them.

use crate::error::{BrokerError, Result};

const LONGEST_TOPIC: usize = 249;
const MOST_PARTITIONS: i32 = 100_000;

pub(crate) fn check_topic(name: &str) -> Result<()> {
    let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    if matches!(name, "" | "." | "..") || name.len() > LONGEST_TOPIC || !name.chars().all(legal) {
        return Err(BrokerError::invalid(
            format_args!("topic name {name:?}"),
            format_args!("use 1 to {LONGEST_TOPIC} ASCII letters, digits, `.`, `_` and `-`"),
        ));
    }
    Ok(())
}

pub(crate) fn check_group(name: &str) -> Result<()> {
    // The protocol gives a string's length as an i16.
    if name.is_empty() || name.len() > i16::MAX as usize || name.contains('\0') {
        return Err(BrokerError::invalid(format_args!("group name {name:?}"), "use 1 to 32,767 bytes without a NUL"));
    }
    Ok(())
}

pub(crate) fn check_partition_count(topic: &str, count: i32) -> Result<()> {
    if !(1..=MOST_PARTITIONS).contains(&count) {
        return Err(BrokerError::invalid(
            format_args!("partition count {count} for topic {topic}"),
            format_args!("use 1 to {MOST_PARTITIONS}"),
        ));
    }
    Ok(())
}

pub(crate) fn check_offset(offset: i64) -> Result<()> {
    if offset < 0 {
        return Err(BrokerError::invalid(format_args!("offset {offset}"), "use 0 or more"));
    }
    Ok(())
}
