//! Runs the check, one partition at a time, and words what it finds.

use std::collections::BTreeMap;
use std::fmt;

use super::Entry;
use super::partition::Replay;

/// One of the framework's promises, numbered as in the manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Guarantee {
    /// No commit covers a message that isn't done.
    NothingLost = 1,
    /// One handler at a time for each key, in offset order.
    Order = 2,
    /// No repeats after a graceful stop or rebalance, and never from below the last commit.
    NoRepeats = 3,
    /// Commits never go back, and come only from the owner.
    CommitsGoForward = 4,
    /// Once faults stop, every partition catches up.
    NoSilentStall = 5,
    /// A slow or failing partition delays no other.
    Independence = 6,
    /// Memory stays within the budget.
    BoundedMemory = 7,
    /// A stop takes no longer than its limit.
    StopMeansStop = 8,
    /// What a [`Variant`](crate::Variant) promises of its own. The manual has no number for it.
    OwnPromise = 0,
}

/// A broken guarantee.
#[derive(Clone, PartialEq, Eq)]
pub struct Violation {
    guarantee: Guarantee,
    what: String,
    evidence: Vec<Entry>,
}

impl Violation {
    pub(crate) fn new(guarantee: Guarantee, what: impl Into<String>) -> Self {
        Self { guarantee, what: what.into(), evidence: Vec::new() }
    }

    /// Which guarantee it is.
    pub fn guarantee(&self) -> Guarantee {
        self.guarantee
    }

    /// The few entries that show it.
    pub fn evidence(&self) -> &[Entry] {
        &self.evidence
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.guarantee {
            Guarantee::OwnPromise => write!(f, "a variant's promise is broken: {}", self.what)?,
            numbered => write!(f, "guarantee {} ({numbered:?}) is broken: {}", numbered as u8, self.what)?,
        }
        self.evidence.iter().try_for_each(|entry| write!(f, "\n{entry}"))
    }
}

/// Prints the message, because `unwrap` shows this.
impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Violation {}

/// A violation within one partition's entries, with the indexes of those that show it.
pub(super) struct Finding(pub(super) Guarantee, pub(super) String, pub(super) Vec<usize>);

pub(super) fn check(entries: &[Entry]) -> Result<(), Violation> {
    let mut by_partition = BTreeMap::<_, Vec<_>>::new();
    for entry in entries {
        if let Some(partition) = &entry.partition {
            by_partition.entry(partition).or_default().push(entry);
        }
    }
    let violations = by_partition.into_iter().filter_map(|(partition, entries)| {
        let Finding(guarantee, what, mut shown) = Replay::run(&entries).err()?;
        shown.sort_unstable();
        shown.dedup();
        let evidence = shown.into_iter().map(|index| entries[index].clone()).collect();
        Some(Violation { guarantee, what: format!("{partition}: {what}"), evidence })
    });
    violations.min_by_key(|violation| violation.evidence.last().map(|entry| entry.at)).map_or(Ok(()), Err)
}
