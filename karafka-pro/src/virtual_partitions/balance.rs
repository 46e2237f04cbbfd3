//! Deals keys to the least loaded lanes, and keeps each on its lane while it has work there.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use karafka_core::extension::LaneQueues;
use karafka_core::{LaneId, Offset};

/// Keys that are done are forgotten when there are this many more than twice the live ones.
const SLACK: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Balance {
    /// By the key's hash: its lane, and its last message there.
    homes: HashMap<u64, (LaneId, Offset)>,
    live: usize,
}

impl Balance {
    /// A lane for each message, given as its offset and its key's hash.
    pub(super) fn deal(&mut self, messages: &[(Offset, Option<u64>)], lanes: u16, queues: &LaneQueues) -> Vec<LaneId> {
        let is_live = |(lane, last): &(LaneId, Offset)| queues.oldest(*lane).is_some_and(|oldest| oldest <= *last);
        if self.homes.len() > 2 * self.live + SLACK {
            self.homes.retain(|_, home| is_live(home));
            self.live = self.homes.len();
        }
        let mut loads: Vec<_> = (0..lanes).map(|lane| queues.load(lane.into())).collect();
        let mut dealt = vec![LaneId::FIRST; messages.len()];
        let (mut groups, mut group_of) = (Vec::<Vec<usize>>::new(), HashMap::new());
        for (index, (_, key)) in messages.iter().enumerate() {
            if let Some((lane, _)) = key.and_then(|key| self.homes.get(&key)).filter(|home| is_live(home)) {
                dealt[index] = *lane;
                loads[lane.index()] += 1;
                continue;
            }
            let group = key.map_or(groups.len(), |key| *group_of.entry(key).or_insert(groups.len()));
            groups.resize_with(groups.len().max(group + 1), Vec::new);
            groups[group].push(index);
        }
        // The largest first, so that the small ones can fill the gaps.
        groups.sort_by_key(|group| Reverse(group.len()));
        let mut by_load: BTreeSet<_> = loads.into_iter().zip((0..lanes).map(LaneId::new)).collect();
        for group in groups {
            let Some((load, lane)) = by_load.pop_first() else { break };
            by_load.insert((load + group.len(), lane));
            group.into_iter().for_each(|index| dealt[index] = lane);
        }
        self.homes
            .extend(messages.iter().zip(&dealt).filter_map(|((offset, key), lane)| Some(((*key)?, (*lane, *offset)))));
        dealt
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_remembers_only_keys_that_have_work() {
        let (mut balance, idle) = (Balance::default(), LaneQueues::new(4));
        for number in 0..100_000 {
            balance.deal(&[(number.into(), Some(number.unsigned_abs()))], 4, &idle);
        }
        assert!(balance.homes.len() <= SLACK + 1);
    }
}
