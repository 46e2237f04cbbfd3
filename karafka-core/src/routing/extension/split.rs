//! Splitting a partition's messages into lanes.

use litemap::LiteMap;

use super::LaneQueues;
use crate::model::message::{LaneId, Message};
use crate::telemetry::events::Source;

/// Splits one partition's messages into numbered groups. Each group is a lane: its messages are
/// handled in order, beside those of other lanes.
///
/// ```
/// use karafka_core::extension::{Groups, Split};
/// use karafka_core::prelude::*;
/// use karafka_core::{LaneId, Source};
///
/// struct UrgentApart;
///
/// impl Split for UrgentApart {
///     fn split(&mut self, messages: &[Message], _: &Source) -> Groups {
///         messages.iter().map(|message| LaneId::new(message.header("urgent").is_some().into())).collect()
///     }
/// }
///
/// let route = Route::each("emails", |_: Message, _: Context| async { Ok(()) }).partitioner(|_| UrgentApart);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a partitioner",
    note = "`Route::partitioner` takes no key function: its closure gets a partition, and returns a value that implements `Split`",
    note = "to keep order by a key, see `virtual_partitions` and `parallel_keys` in karafka-pro"
)]
pub trait Split: Send + 'static {
    /// Called with messages in offset order. Messages that must keep their order must always get
    /// the same lane.
    fn split(&mut self, messages: &[Message], source: &Source) -> Groups;

    /// Like [`split`](Self::split), for a partitioner that looks at the lanes' unfinished work.
    /// The framework calls this one.
    fn split_among(&mut self, messages: &[Message], lanes: &LaneQueues, source: &Source) -> Groups {
        let _ = lanes;
        self.split(messages, source)
    }
}

/// The lane of each message in a slice. Collect one [`LaneId`] for each to make it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Groups {
    lanes: Vec<LaneId>,
    fallback: bool,
}

impl Groups {
    /// All the messages in group 0.
    pub fn single() -> Self {
        Self::from_iter([])
    }

    /// All the messages in group 0, because their keys are unknown.
    pub fn fallback() -> Self {
        Self { fallback: true, ..Self::single() }
    }

    /// Whether the keys are unknown. To keep their order, a strategy must run these messages
    /// beside no others. [`Route::partitioner`](crate::Route::partitioner) can't, and stops the app.
    pub fn is_fallback(&self) -> bool {
        self.fallback
    }

    /// The lane of the message at `index`; lane 0 past the end.
    #[inline]
    pub fn lane_of(&self, index: usize) -> LaneId {
        self.lanes.get(index).copied().unwrap_or(LaneId::FIRST)
    }

    /// How many messages were given a lane by name. The rest are in lane 0.
    pub(super) fn named(&self) -> usize {
        self.lanes.len()
    }

    /// The groups that have messages, by number, each with its messages in order.
    pub fn group<'a>(&self, messages: &'a [Message]) -> Vec<(LaneId, Vec<&'a Message>)> {
        let mut groups = LiteMap::<_, Vec<_>>::new();
        for (index, message) in messages.iter().enumerate() {
            groups.entry(self.lane_of(index)).or_default().push(message);
        }
        groups.into_iter().collect()
    }
}

impl FromIterator<LaneId> for Groups {
    fn from_iter<I: IntoIterator<Item = LaneId>>(lanes: I) -> Self {
        Self { lanes: lanes.into_iter().collect(), fallback: false }
    }
}

/// The partitioner of a route that sets none: it yields a single group, 0.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Partitioner;

impl Split for Partitioner {
    fn split(&mut self, _: &[Message], _: &Source) -> Groups {
        Groups::single()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Offset, TopicPartition};

    #[test]
    fn the_base_partitioner_yields_group_zero() {
        let message = |offset| {
            Message::builder(TopicPartition::new("orders", 0), Offset::new(offset)).key(offset.to_string()).build()
        };
        let messages: Vec<_> = (0..5).map(message).collect();
        let groups = Partitioner.split(&messages, &Source::detached(|_| {})).group(&messages);
        let sizes: Vec<_> = groups.iter().map(|(lane, messages)| (lane.get(), messages.len())).collect();
        assert_eq!(sizes, [(0, 5)]);
    }
}
