//! Completes a member's own account of what it owned with what it couldn't know.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use karafka_testing::{Entry, Fact};

use crate::fleet::Life;
use crate::journal;
use crate::options::SESSION;

struct Tenure {
    since: Duration,
    worked: bool,
}

impl Tenure {
    fn is_in_doubt(&self, until: Duration, life: &Life) -> bool {
        // After a freeze it may yet act on what the group told it before.
        let near = |freeze: &Range<Duration>| self.since < freeze.end + SESSION && freeze.start < until;
        // A KIP-848 group takes partitions back without waiting if it hasn't heard that the member has them.
        !self.worked || life.freezes.iter().any(near)
    }
}

/// A member's entries, in order for each partition.
pub(crate) fn entries_of(life: &Life) -> Result<Vec<Entry>> {
    let (mut entries, mut owned) = (Vec::new(), HashMap::new());
    for entry in journal::read(&life.journal, life.member)? {
        match (&entry.fact, &entry.partition) {
            (Fact::Assigned, Some(partition)) => {
                owned.insert(partition.clone(), Tenure { since: entry.at, worked: false });
            }
            (Fact::Started { .. }, Some(partition)) => {
                owned.get_mut(partition).into_iter().for_each(|tenure| tenure.worked = true)
            }
            (Fact::Released | Fact::Lost, Some(partition)) => {
                let doubted = owned.remove(partition).is_some_and(|tenure| tenure.is_in_doubt(entry.at, life));
                entries.extend(
                    doubted.then(|| Entry::new(entry.at, entry.member, entry.partition.clone(), Fact::Doubted)),
                );
            }
            _ => {}
        }
        entries.push(entry);
    }
    for (partition, tenure) in owned {
        let facts = tenure.is_in_doubt(life.ended, life).then_some(Fact::Doubted).into_iter().chain([Fact::Lost]);
        let entry = |fact| Entry::new(life.ended, life.member, Some(partition.clone()), fact);
        entries.extend(facts.map(entry));
    }
    Ok(entries)
}
