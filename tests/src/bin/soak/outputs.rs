//! Checks a transactional route by what a `read_committed` reader sees of its work.
//!
//! Its handler is rightly called again after each abort, so the history checker's rules don't apply.

use std::collections::{BTreeMap, BTreeSet};

use karafka_core::TopicPartition;
use karafka_testing::{Entry, Fact};

/// What the output topic says of the message that an output was made from.
pub(crate) struct Output {
    pub(crate) partition: TopicPartition,
    pub(crate) offset: i64,
}

/// What is wrong, and in which partition of the input.
pub(crate) type Finding = (TopicPartition, String);

/// Each message must have one output or one dead letter, outputs must keep their partition's order,
/// and the commit must be at the end. `entries` are those of the transactional topic.
pub(crate) fn check(entries: &[&Entry], outputs: &[Output]) -> Result<(), Finding> {
    let named = entries.iter().filter_map(|entry| entry.partition.as_ref());
    let partitions: BTreeSet<_> = named.chain(outputs.iter().map(|output| &output.partition)).collect();
    partitions.into_iter().try_for_each(|partition| {
        let facts = entries.iter().filter(|entry| entry.partition.as_ref() == Some(partition)).map(|entry| &entry.fact);
        let outputs = outputs.iter().filter(|output| output.partition == *partition).map(|output| output.offset);
        check_partition(&facts.collect::<Vec<_>>(), &outputs.collect::<Vec<_>>())
            .map_err(|what| (partition.clone(), format!("exactly-once is broken: {partition}: {what}")))
    })
}

fn check_partition(facts: &[&Fact], outputs: &[i64]) -> Result<(), String> {
    let (mut results, mut letters, mut stored) = (BTreeMap::new(), Vec::new(), 0);
    for fact in facts {
        match **fact {
            Fact::Written { offset, .. } => _ = results.insert(offset, 0),
            Fact::GivenUp { offset } => letters.push(offset),
            Fact::CommitStored { offset } if offset < stored => {
                return Err(format!("the commit went back from {stored} to {offset}"));
            }
            Fact::CommitStored { offset } => stored = offset,
            Fact::Settled { committed, end } if committed != Some(end) => {
                return Err(format!("the commit is {committed:?}, and has not reached the end, {end}"));
            }
            _ => {}
        }
    }
    for offset in outputs.iter().chain(&letters) {
        *results.get_mut(offset).ok_or_else(|| format!("offset {offset} has a result, and is not in the log"))? += 1;
    }
    if let Some((offset, count)) = results.into_iter().find(|(_, count)| *count != 1) {
        return Err(format!("offset {offset} has {count} committed outputs and dead letters"));
    }
    match outputs.windows(2).find(|pair| pair[0] > pair[1]) {
        Some(pair) => Err(format!("the output of offset {} came before that of {}", pair[0], pair[1])),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of three messages, of which the last is dead-lettered.
    fn verdict(outputs: &[i64], more: &[Fact]) -> String {
        let written = (0..3).map(|offset| Fact::Written { offset, order: None });
        let facts = written.chain([Fact::GivenUp { offset: 2 }]).chain(more.iter().cloned());
        let partition = || TopicPartition::new("orders", 0);
        let entries: Vec<_> = facts.map(|fact| Entry::new(Default::default(), 0, Some(partition()), fact)).collect();
        let outputs: Vec<_> = outputs.iter().map(|&offset| Output { partition: partition(), offset }).collect();
        check(&entries.iter().collect::<Vec<_>>(), &outputs).err().map(|(_, what)| what).unwrap_or_default()
    }

    #[test]
    fn anything_but_one_result_each_in_order_is_found() {
        assert_eq!(verdict(&[0, 1], &[Fact::Settled { committed: Some(3), end: 3 }]), "");
        for (outputs, more, finding) in [
            (&[0][..], &[][..], "offset 1 has 0"),
            (&[0, 1, 1], &[], "offset 1 has 2"),
            (&[0, 1, 2], &[], "offset 2 has 2"),
            (&[0, 1], &[Fact::GivenUp { offset: 2 }], "offset 2 has 2"),
            (&[0, 1, 7], &[], "not in the log"),
            (&[1, 0], &[], "came before"),
            (&[0, 1], &[Fact::CommitStored { offset: 2 }, Fact::CommitStored { offset: 1 }], "went back"),
            (&[0, 1], &[Fact::Settled { committed: Some(2), end: 3 }], "not reached the end"),
        ] {
            assert!(verdict(outputs, more).contains(finding), "{finding}: {}", verdict(outputs, more));
        }
    }
}
