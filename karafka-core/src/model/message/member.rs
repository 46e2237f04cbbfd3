//! A consumer's group metadata.

/// A member's id and generation at one moment, for sending offsets in a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMetadata {
    pub(crate) group: String,
    pub(crate) member_id: String,
    pub(crate) generation: i32,
    pub(crate) instance_id: Option<String>,
    pub(crate) serialised: Vec<u8>,
}

impl GroupMetadata {
    /// Creates group metadata for a simulated client. It has no [serialised](Self::as_bytes) form.
    pub fn new(group: impl Into<String>, member_id: impl Into<String>, generation: i32) -> Self {
        Self { group: group.into(), member_id: member_id.into(), generation, instance_id: None, serialised: Vec::new() }
    }

    /// The consumer group.
    pub fn consumer_group(&self) -> &str {
        &self.group
    }

    /// The id that the group knows the member by; empty before it has joined.
    pub fn member_id(&self) -> &str {
        &self.member_id
    }

    /// The group's generation, or under KIP-848 the member's epoch; below 1 before it has joined.
    pub fn generation(&self) -> i32 {
        self.generation
    }

    /// The form that librdkafka's `rd_kafka_consumer_group_metadata_read` takes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.serialised
    }
}
