//! How a test names a partition.

use karafka_core::{Partition, Topic, TopicPartition};

/// Names a partition to a [`Harness`](super::Harness): `("orders", 3)`, or just `3` in the first route's topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WhichPartition(pub(super) Option<Topic>, pub(super) i32);

impl From<i32> for WhichPartition {
    fn from(partition: i32) -> Self {
        Self(None, partition)
    }
}

impl From<Partition> for WhichPartition {
    fn from(partition: Partition) -> Self {
        partition.get().into()
    }
}

impl<T: Into<Topic>> From<(T, i32)> for WhichPartition {
    fn from((topic, partition): (T, i32)) -> Self {
        Self(Some(topic.into()), partition)
    }
}

impl From<&TopicPartition> for WhichPartition {
    fn from(partition: &TopicPartition) -> Self {
        (partition.topic(), partition.partition().get()).into()
    }
}

impl From<TopicPartition> for WhichPartition {
    fn from(partition: TopicPartition) -> Self {
        (&partition).into()
    }
}
