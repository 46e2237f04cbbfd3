//! Gives each message its lane.

use std::sync::Arc;

use karafka_core::extension::{Groups, LaneQueues, Split};
use karafka_core::{ErrorEvent, ErrorKind, Failure, LaneId, Message, Source};

use super::balance::Balance;
use super::{Collapse, VirtualPartitions};
use crate::key::hash;

/// Spreads one partition's messages over its lanes.
///
/// [`virtual_partitions`](crate::RouteExt::virtual_partitions) pairs it with a [`Coordinator`](super::Coordinator),
/// which is what keeps the keys' order when the key function fails.
#[derive(Debug)]
pub struct Partitioner {
    settings: VirtualPartitions,
    collapse: Arc<Collapse>,
    balance: Balance,
    /// The lane for the next message without a key.
    next_lane: u16,
}

impl Partitioner {
    /// The kind of the error that is reported when a key function or a reducer fails or panics.
    pub const ERROR: ErrorKind = ErrorKind::new("virtual_partitions.partitioner.error");

    /// A partitioner for one assignment.
    pub fn new(settings: &VirtualPartitions) -> Self {
        Self {
            settings: settings.clone(),
            collapse: Arc::new(Collapse::new()),
            balance: Balance::default(),
            next_lane: 0,
        }
    }

    pub(super) fn collapse(&self) -> &Arc<Collapse> {
        &self.collapse
    }

    fn lane_of(&mut self, message: &Message) -> Result<LaneId, Failure> {
        let (key, lanes) = ((self.settings.key)(message)?, self.settings.lanes());
        let lane = match (key.as_bytes(), &self.settings.reducer) {
            (None, _) => {
                let next = (self.next_lane + 1) % lanes;
                usize::from(std::mem::replace(&mut self.next_lane, next))
            }
            (Some(key), None) => (hash(key) % u64::from(lanes)) as usize,
            (Some(key), Some(reduce)) => reduce(key, lanes.into())?,
        };
        let in_range = u16::try_from(lane).ok().filter(|lane| *lane < lanes);
        Ok(in_range
            .ok_or_else(|| format!("the reducer returned {lane}, and the lanes run from 0 to {}", lanes - 1))?
            .into())
    }

    fn deal<'a>(
        &mut self,
        messages: impl Iterator<Item = &'a Message>,
        queues: &LaneQueues,
    ) -> Result<Groups, Failure> {
        let keyed = messages.map(|message| Ok((message.offset(), (self.settings.key)(message)?.as_bytes().map(hash))));
        let keyed = keyed.collect::<Result<Vec<_>, Failure>>()?;
        Ok(self.balance.deal(&keyed, self.settings.lanes(), queues).into_iter().collect())
    }
}

impl Split for Partitioner {
    fn split(&mut self, messages: &[Message], source: &Source) -> Groups {
        self.split_among(messages, &LaneQueues::default(), source)
    }

    fn split_among(&mut self, messages: &[Message], queues: &LaneQueues, source: &Source) -> Groups {
        if self.settings.lanes() == 1 || self.collapse.is_collapsed() {
            return Groups::single();
        }
        let mut current = None;
        let visit = messages.iter().inspect(|message| current = Some(*message));
        let groups = Failure::catch(|| match self.settings.balanced {
            true => self.deal(visit, queues),
            false => visit.map(|message| self.lane_of(message)).collect(),
        });
        groups.and_then(|groups| groups).unwrap_or_else(|failure| {
            let mut error = ErrorEvent::new(Self::ERROR, failure).with_messages(messages.to_vec());
            if let Some(message) = current {
                error = error.with_partition(message.topic_partition()).with_offset(message.offset());
            }
            let consequence = format!("its key or lane is unknown, so {} messages run on one lane", messages.len());
            source.report(error.with_consequence(consequence));
            Groups::fallback()
        })
    }
}

#[cfg(test)]
mod tests {
    use karafka_core::{Event, TopicPartition};
    use parking_lot::Mutex;

    use super::*;

    fn messages<'a>(first: i64, keys: impl IntoIterator<Item = &'a str>) -> Vec<Message> {
        let message = |(offset, key): (i64, &str)| {
            let builder = Message::builder(TopicPartition::new("orders", 0), offset.into());
            if key == "-" { builder.build() } else { builder.key(key).build() }
        };
        (first..).zip(keys).map(message).collect()
    }

    fn lanes_with(partitioner: &mut Partitioner, messages: &[Message], queues: &LaneQueues) -> Vec<u16> {
        let split = partitioner.split_among(messages, queues, &Source::detached(|event| panic!("{event:?}")));
        assert!(!split.is_fallback());
        (0..messages.len()).map(|index| split.lane_of(index).get()).collect()
    }

    fn lanes(settings: VirtualPartitions, keys: &str) -> Vec<u16> {
        lanes_with(&mut Partitioner::new(&settings), &messages(0, keys.split(' ')), &LaneQueues::default())
    }

    /// The values are XXH3's of "", "a" and "abc". A release must not move a key to another lane.
    #[test]
    fn the_default_reducer_is_stable() {
        let expected =
            [0x2d06_8005_38d3_94c2_u64, 0xe6c6_32b6_1e96_4e1f, 0x78af_5f94_892f_3950].map(|hash| (hash % 1000) as u16);
        assert_eq!(lanes(VirtualPartitions::by_key().max_partitions(1000), " a abc"), expected);
    }

    #[test]
    fn similar_keys_are_well_mixed() {
        let keys: Vec<_> = (0..64_000).map(|number| format!("user-{}", number * 64)).collect();
        let lanes = lanes(VirtualPartitions::by_key().max_partitions(64), &keys.join(" "));
        assert!((0..64).all(|lane| (880..1120).contains(&lanes.iter().filter(|other| **other == lane).count())));
    }

    #[test]
    fn messages_without_a_key_are_spread_evenly_across_batches() {
        let mut partitioner = Partitioner::new(&VirtualPartitions::by_key().max_partitions(3));
        let batches =
            [0, 2, 4].map(|first| lanes_with(&mut partitioner, &messages(first, ["-", "-"]), &LaneQueues::default()));
        assert_eq!(batches.concat(), [0, 1, 2, 0, 1, 2]);
    }

    #[test]
    fn a_users_key_function_and_reducer_pick_the_lane() {
        let settings = VirtualPartitions::by(|message| Ok((message.offset().get() * 11).into())).max_partitions(4);
        let last_digit = settings.reducer(|key, lanes| Ok(usize::from(key[key.len() - 1] - b'0') % lanes));
        assert_eq!(lanes(last_digit, "x x x x x x"), [0, 1, 2, 3, 0, 1]);
    }

    #[test]
    fn it_yields_group_zero_when_off_single_or_collapsed() {
        let settings = VirtualPartitions::by(|_| panic!("the key is not needed"));
        assert_eq!(lanes(settings.clone().enabled(false), "a b c"), [0; 3]);
        assert_eq!(lanes(settings.clone().max_partitions(1), "a b c"), [0; 3]);
        let mut collapsed = Partitioner::new(&settings);
        collapsed.collapse().set_collapsed(true);
        assert_eq!(lanes_with(&mut collapsed, &messages(0, ["a", "b"]), &LaneQueues::default()), [0; 2]);
    }

    #[test]
    fn a_failure_a_panic_or_a_lane_out_of_range_puts_the_whole_batch_in_group_zero() {
        let on_b = |key: &[u8], fault: fn() -> Result<usize, Failure>| if key == b"b" { fault() } else { Ok(1) };
        let failing =
            VirtualPartitions::by(
                |message| if message.offset() == 1 { Err("no tenant".into()) } else { Ok("k".into()) },
            );
        for (settings, text) in [
            (failing.clone(), "no tenant"),
            (failing.balanced(), "no tenant"),
            (VirtualPartitions::by_key().reducer(move |key, _| on_b(key, || panic!("oops"))), "panicked: oops"),
            (VirtualPartitions::by_key().reducer(move |key, _| on_b(key, || Ok(8))), "the reducer returned 8"),
        ] {
            let errors = Arc::new(Mutex::new(Vec::new()));
            let seen = Arc::clone(&errors);
            let source = Source::detached(move |event| {
                if let Event::Error(error) = event {
                    seen.lock().push((*error).clone());
                }
            });
            let split = Partitioner::new(&settings).split(&messages(0, ["a", "b", "c"]), &source);
            assert_eq!((split.lane_of(2), split.is_fallback()), (LaneId::FIRST, true));
            let [error] = &errors.lock()[..] else { panic!("one error is reported") };
            assert_eq!((error.kind().as_str(), error.messages().len()), ("virtual_partitions.partitioner.error", 3));
            assert!(error.to_string().starts_with(&format!("orders/0 at offset 1: {text}")), "{error}");
        }
    }

    #[test]
    fn balancing_deals_the_largest_groups_first() {
        assert_eq!(lanes(VirtualPartitions::by_key().max_partitions(2).balanced(), "b a c a a -"), [1, 0, 1, 0, 0, 1]);
    }

    #[test]
    fn a_balanced_key_moves_only_when_its_earlier_work_is_done() {
        let mut partitioner = Partitioner::new(&VirtualPartitions::by_key().max_partitions(2).balanced());
        let lane_zero_has = |offsets: &[i64]| {
            let mut queues = LaneQueues::new(2);
            offsets.iter().for_each(|offset| queues.push(LaneId::FIRST, (*offset).into()));
            queues
        };
        assert_eq!(lanes_with(&mut partitioner, &messages(0, ["a"]), &lane_zero_has(&[])), [0]);
        assert_eq!(lanes_with(&mut partitioner, &messages(1, ["a"]), &lane_zero_has(&[0])), [0]);
        assert_eq!(lanes_with(&mut partitioner, &messages(3, ["a"]), &lane_zero_has(&[2])), [1]);
    }
}
