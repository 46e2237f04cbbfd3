//! A record of what a consumer group did, and the check of the guarantees against it.

mod checker;
mod partition;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt;
use std::time::Duration;

use karafka_core::TopicPartition;

pub use checker::{Guarantee, Violation};
pub(crate) use writer::HistoryWriter;

/// Something that happened to one partition. Offsets are plain numbers, and a `job` is any number
/// that names one handler call within its member.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Fact {
    /// A message entered the log. Those with equal `order` must be handled one at a time, in order.
    Written { offset: i64, order: Option<u64> },
    /// Retention removed the messages below an offset.
    Expired { below: i64 },
    /// The log lost its messages from an offset on, by an unclean election or its topic's deletion, and
    /// others take their offsets. An offset no longer names one message, so from here on the check
    /// of this partition only looks for two owners, and for what is not done in the end.
    Truncated { from: i64 },
    /// The broker deleted the commit, and no member could have prevented that.
    CommitExpired,
    /// The member got the partition.
    Assigned,
    /// The member gave the partition up in good order.
    Released,
    /// The member found that it had lost the partition, or crashed.
    Lost,
    /// The member's assignment may be void, even from its start, without its ever finding out: as
    /// when it was frozen for longer than its session.
    Doubted,
    /// A seek or a reported reset moved the partition.
    Moved { offset: i64 },
    /// With manual offsets, a failure sent the partition back to its lowest unmarked offset.
    Rewound { offset: i64 },
    /// A handler was called with these messages; a hook, with none.
    Started { job: u64, offsets: Vec<i64> },
    /// With manual offsets, the call took these messages without marking them.
    Buffered { job: u64, offsets: Vec<i64> },
    /// The call handled these messages in a transaction that has yet to commit.
    Uncommitted { job: u64, offsets: Vec<i64> },
    /// The call marked these messages, or its success did.
    Done { job: u64, offsets: Vec<i64> },
    /// The call returned or was cancelled.
    Ended { job: u64 },
    /// A message failed. Until it is done, a stop needn't get past it.
    Failed { offset: i64 },
    /// A pause, a deadline or a failed last commit keeps this assignment from ending without repeats.
    Hindered,
    /// The dead letter topic has the message, or a rule or a command skipped it.
    GivenUp { offset: i64 },
    /// A copy of the message was sent to the deferral topic, which refused it. From then on, a seek doesn't pass it.
    DeferralRefused { offset: i64 },
    /// The deferral topic has a copy of the message, so a commit may pass it. It must still be done, in its key's order.
    Deferred { offset: i64 },
    /// The member asked for a commit.
    CommitSent { offset: i64 },
    /// The broker stored a commit. If its sender is unknown, it is a fact of the cluster's own.
    CommitStored { offset: i64 },
    /// The group took this offset into a transaction of the member's, which was committed in the end.
    /// What the member has below it, running or [uncommitted](Self::Uncommitted), is done.
    Transacted { offset: i64 },
    /// Faults have stopped, and the time for catching up is over. The broker has this commit, and
    /// the log this end.
    Settled { committed: Option<i64>, end: i64 },
    /// A remark for the reader, such as a fault. The check ignores it.
    Note(String),
}

/// A [`Fact`], with when, where and by whom.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The time since the run began.
    pub at: Duration,
    /// The process. A restarted one gets a new number. Facts of the cluster's own have 0.
    pub member: u32,
    /// The partition, unless it is a note on the whole group.
    pub partition: Option<TopicPartition>,
    /// What happened.
    pub fact: Fact,
}

impl Entry {
    /// For a history of your own. The arguments are the fields, in their order.
    pub fn new(at: Duration, member: u32, partition: Option<TopicPartition>, fact: Fact) -> Self {
        Self { at, member, partition, fact }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = if self.member == 0 { "cluster".to_owned() } else { format!("member {}", self.member) };
        let place = self.partition.as_ref().map(ToString::to_string).unwrap_or_default();
        write!(f, "{:>9.3} {who:<9} {place:<10} ", self.at.as_secs_f64())?;
        let list = |offsets: &[i64]| match offsets {
            [first, _, _, _, _, _, .., last] => format!("[{first}, … {last}] ({} messages)", offsets.len()),
            few => format!("{few:?}"),
        };
        match &self.fact {
            Fact::Started { job, offsets } => write!(f, "job {job} started {}", list(offsets)),
            Fact::Uncommitted { job, offsets } => write!(f, "job {job} left {} to its transaction", list(offsets)),
            Fact::Buffered { job, offsets } => write!(f, "job {job} buffered {}", list(offsets)),
            Fact::Done { job, offsets } => write!(f, "job {job} finished {}", list(offsets)),
            Fact::Ended { job } => write!(f, "job {job} ended"),
            Fact::Note(note) => f.write_str(note),
            other => write!(f, "{other:?}"),
        }
    }
}

/// What one consumer group did, in the order that it happened.
///
/// [`check`](Self::check) shares no code with the framework, and takes its word for nothing that
/// a handler or a broker can say instead.
///
/// ```
/// use std::time::Duration;
///
/// use karafka_core::TopicPartition;
/// use karafka_testing::{Entry, Fact, Guarantee, History};
///
/// let entry = |member, fact| Entry::new(Duration::ZERO, member, Some(TopicPartition::new("orders", 0)), fact);
/// let history = History::from_iter([
///     entry(0, Fact::Written { offset: 0, order: None }),
///     entry(1, Fact::Assigned),
///     entry(1, Fact::CommitSent { offset: 1 }), // and nothing has handled offset 0
/// ]);
/// assert_eq!(history.check().unwrap_err().guarantee(), Guarantee::NothingLost);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History(Vec<Entry>);

impl History {
    /// An empty history.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an entry at the end.
    pub fn push(&mut self, entry: Entry) {
        self.0.push(entry);
    }

    /// The entries.
    pub fn entries(&self) -> &[Entry] {
        &self.0
    }

    /// Checks guarantees 1 to 5.
    ///
    /// # Errors
    /// The first violation, with the entries that show it.
    pub fn check(&self) -> Result<(), Violation> {
        checker::check(&self.0)
    }
}

impl FromIterator<Entry> for History {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl Extend<Entry> for History {
    fn extend<I: IntoIterator<Item = Entry>>(&mut self, entries: I) {
        self.0.extend(entries);
    }
}

/// One entry a line.
impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|entry| writeln!(f, "{entry}"))
    }
}
