//! Typed numbers: offsets, partitions, brokers and lanes.

use std::cmp::Ordering;

use derive_more::{Debug, Display, From, FromStr, Into};
use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($integer:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(Debug, Display, From, FromStr, Into)]
        #[debug("{:?}", self.0)]
        #[serde(transparent)]
        pub struct $name($integer);

        impl $name {
            /// Wraps a number.
            #[inline]
            pub const fn new(number: $integer) -> Self {
                Self(number)
            }

            /// The number.
            #[inline]
            pub const fn get(self) -> $integer {
                self.0
            }
        }

        impl PartialEq<$integer> for $name {
            #[inline]
            fn eq(&self, other: &$integer) -> bool {
                self.0 == *other
            }
        }

        impl PartialOrd<$integer> for $name {
            #[inline]
            fn partial_cmp(&self, other: &$integer) -> Option<Ordering> {
                self.0.partial_cmp(other)
            }
        }
    };
}

number! {
    /// A place in a partition's log.
    Offset(i64)
}

number! {
    /// A partition's number within its topic.
    Partition(i32)
}

number! {
    /// A broker's id within its cluster.
    BrokerId(i32)
}

number! {
    /// Counts the elections of a partition's leader. Beside an offset, it lets a broker say whether
    /// the log below that offset is still the one that was read.
    LeaderEpoch(i32)
}

number! {
    /// Kafka's topic id, which tells a recreated topic from an earlier one with the same name.
    TopicId(u128)
}

number! {
    /// The number of a lane: a sequence of one partition's messages that is handled in order.
    LaneId(u16)
}

impl Offset {
    /// The offset after this one.
    #[inline]
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// How many offsets lie from `earlier` up to this one; 0 if `earlier` is not earlier.
    #[inline]
    pub fn since(self, earlier: Self) -> u64 {
        u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0)
    }
}

impl LaneId {
    /// The only lane of a partition that isn't split.
    pub const FIRST: Self = Self(0);

    /// The number, for indexing.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}
