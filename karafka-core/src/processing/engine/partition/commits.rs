//! What a route adds to a partition's [`CommitTracker`]: renewals, the last error, and those who wait for a commit.

use std::time::{Duration, Instant};

use crate::kafka::client::{CommitTracker, NextCommit};
use crate::model::commit_metadata::Parts;
use crate::model::error::{CommandError, ErrorCode, KafkaError};
use crate::model::message::{Commit, Offset, TopicPartition};
use crate::model::reply::Replier;
use crate::model::time::earliest;

/// How long an awaited commit is retried before its caller gets the error.
const TIMEOUT: Duration = Duration::from_secs(10);

struct Waiter {
    reply: Replier,
    deadline: Instant,
    /// The commit in flight covers the waiter's marks.
    sent: bool,
}

/// Brokers delete an offset that isn't committed for a long time, so an idle one is sent again.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Renewal {
    Fresh,
    #[default]
    Aging,
    /// The commit is sent until it is acknowledged, even if it says nothing new.
    Due,
}

#[derive(Default)]
pub(crate) struct Commits {
    tracker: CommitTracker,
    renewal: Renewal,
    /// The last commit was rejected for the size of its metadata, so the next lists no done offsets.
    too_large: bool,
    error: Option<KafkaError>,
    /// Since when the group has been rejecting this member's commits as those of a non-member.
    rejected_since: Option<Instant>,
    waiters: Vec<Waiter>,
}

impl Commits {
    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.waiters.first().map(|waiter| waiter.deadline), self.tracker.deadline()])
    }

    pub(crate) fn committed(&self) -> Option<Offset> {
        self.tracker.acknowledged().map(Commit::offset)
    }

    /// Records the commit that a lookup found.
    pub(crate) fn found(&mut self, commit: Commit) {
        self.tracker.found(commit);
    }

    /// Whether the next owner would repeat work if `commit` weren't stored.
    pub(crate) fn is_new_work(&self, commit: &Commit) -> bool {
        self.tracker.is_in_doubt()
            || !self.tracker.acknowledged().is_some_and(|stored| Parts::same_work(stored, commit))
    }

    /// Whether the broker may have anything other than `commit`, if only in the notes.
    pub(crate) fn differs_from(&self, commit: &Commit) -> bool {
        self.tracker.is_in_doubt() || self.tracker.acknowledged() != Some(commit)
    }

    pub(crate) fn set_in_doubt(&mut self) {
        self.tracker.set_in_doubt();
    }

    pub(crate) fn is_too_large(&self) -> bool {
        self.too_large
    }

    pub(crate) fn next(&self) -> &NextCommit {
        self.tracker.next()
    }

    pub(crate) fn is_renewal_due(&self) -> bool {
        self.renewal == Renewal::Due
    }

    pub(crate) fn set_renewal_due(&mut self, is_due: bool) {
        self.renewal = if is_due { Renewal::Due } else { Renewal::Aging };
    }

    /// Makes a renewal due if no commit was acknowledged since the last call. Returns whether it did.
    pub(crate) fn renew_if_idle(&mut self) -> bool {
        self.set_renewal_due(self.renewal != Renewal::Fresh);
        self.is_renewal_due()
    }

    /// Makes the final commit due. Rejections of earlier commits don't count against it.
    pub(crate) fn begin_final(&mut self) {
        (self.rejected_since, self.renewal) = (None, Renewal::Due);
    }

    pub(crate) fn rejected_since(&self) -> Option<Instant> {
        self.rejected_since
    }

    pub(crate) fn partition_moved(&mut self) {
        self.tracker.partition_moved();
    }

    pub(crate) fn is_outdated(&self) -> bool {
        self.tracker.has_moved()
    }

    pub(crate) fn sent_in_transaction(&mut self) {
        self.tracker.sent(false);
    }

    pub(crate) fn sent(&mut self, is_new_work: bool) {
        // Until the answer comes, the broker may have this commit's notes or the last one's.
        self.renewal = Renewal::Due;
        self.tracker.sent(is_new_work);
        self.waiters.iter_mut().for_each(|waiter| waiter.sent = true);
    }

    pub(crate) fn acknowledge(&mut self, commit: Commit, now: Instant) {
        self.tracker.acknowledge(commit, now);
        (self.error, self.rejected_since, self.too_large, self.renewal) = (None, None, false, Renewal::Fresh);
        self.waiters.extract_if(.., |waiter| waiter.sent).for_each(|waiter| waiter.reply.send(Ok(())));
    }

    pub(crate) fn reject(&mut self, commit: &Commit, error: KafkaError, now: Instant) {
        self.rejected_since = error.code().means_ownership_in_doubt().then(|| self.rejected_since.unwrap_or(now));
        self.too_large |= error.code() == ErrorCode::METADATA_TOO_LARGE;
        self.tracker.reject(commit, &error);
        self.set_error(error);
    }

    pub(crate) fn set_error(&mut self, error: KafkaError) {
        self.error = Some(error);
    }

    pub(crate) fn error(&self) -> Option<&KafkaError> {
        self.error.as_ref()
    }

    /// Why the last commit isn't acknowledged.
    pub(crate) fn failure(&self) -> KafkaError {
        let unanswered =
            || KafkaError::new(ErrorCode::TIMED_OUT, "the broker did not answer; check that it can be reached");
        self.error.clone().unwrap_or_else(unanswered)
    }

    pub(crate) fn add_waiter(&mut self, reply: Option<Replier>, now: Instant) {
        self.waiters.extend(reply.map(|reply| Waiter { reply, deadline: now + TIMEOUT, sent: false }));
    }

    pub(crate) fn answer_waiters(&mut self, result: &Result<(), CommandError>) {
        self.waiters.drain(..).for_each(|waiter| waiter.reply.send(result.clone()));
    }

    /// Fails the waiters whose time is up. Returns whether a timed-out commit has stopped holding newer commits back.
    pub(crate) fn expire(&mut self, partition: &TopicPartition, now: Instant) -> bool {
        while self.waiters.first().is_some_and(|waiter| waiter.deadline <= now) {
            let error = self.failure().during(format_args!("cannot commit {partition}"));
            self.waiters.remove(0).reply.send(Err(error.into()));
        }
        self.tracker.expire(now)
    }
}
