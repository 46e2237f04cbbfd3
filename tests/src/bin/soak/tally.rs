//! The figures of a clean round.

use std::fmt;
use std::time::Duration;

use karafka_testing::{Entry, Fact};

/// How much a clean round put to the test.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) messages: u64,
    pub(crate) faults: u32,
    successes: u64,
    failures: u64,
    dead_letters: u64,
    pub(crate) commits: u64,
    released: u64,
    lost: u64,
    hindered: u64,
    outputs: usize,
    aborted: usize,
    judged_in: Duration,
}

impl Tally {
    pub(crate) fn of(entries: &[Entry], faults: u32, outputs: usize, aborted: usize, judged_in: Duration) -> Self {
        let mut tally = Self { faults, outputs, aborted, judged_in, ..Self::default() };
        for entry in entries {
            *match entry.fact {
                Fact::Written { .. } => &mut tally.messages,
                Fact::Done { .. } => &mut tally.successes,
                Fact::Failed { .. } => &mut tally.failures,
                Fact::GivenUp { .. } => &mut tally.dead_letters,
                Fact::CommitStored { .. } => &mut tally.commits,
                Fact::Released => &mut tally.released,
                Fact::Lost => &mut tally.lost,
                Fact::Hindered => &mut tally.hindered,
                _ => continue,
            } += 1;
        }
        tally
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages, faults, successes, failures, dead_letters, commits, released, lost, hindered, .. } = self;
        write!(f, "{messages} messages, {faults} faults, {successes} successes, {failures} failures, ")?;
        write!(f, "{dead_letters} dead letters, {commits} commits, {released} partitions released, {lost} lost, ")?;
        write!(f, "{hindered} drains cut short, {} outputs committed, {} aborted; ", self.outputs, self.aborted)?;
        write!(f, "read and checked in {:.1?}", self.judged_in)
    }
}
