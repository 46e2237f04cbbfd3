//! What the broker has acknowledged for one partition, what is in doubt, and who waits for a commit.

use std::time::{Duration, Instant};

use crate::client::Straggler;
use crate::commit_metadata::Parts;
use crate::error::{CommandError, ErrorCode, KafkaError};
use crate::message::{Commit, Offset, TopicPartition};
use crate::reply::Replier;
use crate::time::earliest;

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
    acknowledged: Option<Commit>,
    /// A commit of new work was sent and not acknowledged, so the broker may have it or the one before.
    in_doubt: bool,
    renewal: Renewal,
    /// The last commit was rejected for the size of its metadata, so the next lists no done offsets.
    too_large: bool,
    error: Option<KafkaError>,
    /// Since when the group has been rejecting this member's commits as those of a non-member.
    rejected_since: Option<Instant>,
    straggler: Option<Straggler>,
    /// The partition has moved since the last commit was sent, so that commit must not be repeated.
    outdated: bool,
    waiters: Vec<Waiter>,
}

impl Commits {
    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([
            self.waiters.first().map(|waiter| waiter.deadline),
            self.straggler.as_ref().and_then(Straggler::deadline),
        ])
    }

    pub(crate) fn committed(&self) -> Option<Offset> {
        self.acknowledged.as_ref().map(Commit::offset)
    }

    /// Records the commit that a lookup found.
    pub(crate) fn found(&mut self, commit: Commit) {
        (self.acknowledged, self.in_doubt) = (Some(commit), false);
    }

    /// Whether the next owner would repeat work if `commit` weren't stored.
    pub(crate) fn is_new_work(&self, commit: &Commit) -> bool {
        self.in_doubt || !self.acknowledged.as_ref().is_some_and(|stored| Parts::same_work(stored, commit))
    }

    /// Whether the broker may have anything other than `commit`, if only in the notes.
    pub(crate) fn differs_from(&self, commit: &Commit) -> bool {
        self.in_doubt || self.acknowledged.as_ref() != Some(commit)
    }

    pub(crate) fn set_in_doubt(&mut self) {
        self.in_doubt = true;
    }

    pub(crate) fn is_too_large(&self) -> bool {
        self.too_large
    }

    pub(crate) fn straggler(&self) -> Option<&Straggler> {
        self.straggler.as_ref()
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
        (self.straggler, self.outdated) = (None, true);
    }

    pub(crate) fn is_outdated(&self) -> bool {
        self.outdated
    }

    pub(crate) fn sent_in_transaction(&mut self) {
        self.outdated = false;
    }

    pub(crate) fn sent(&mut self, is_new_work: bool) {
        // Until the answer comes, the broker may have this commit's notes or the last one's.
        (self.outdated, self.renewal) = (false, Renewal::Due);
        self.in_doubt |= is_new_work;
        self.waiters.iter_mut().for_each(|waiter| waiter.sent = true);
    }

    pub(crate) fn acknowledge(&mut self, commit: Commit, now: Instant) {
        self.straggler.iter_mut().for_each(|straggler| straggler.acknowledged(now));
        self.found(commit);
        (self.error, self.rejected_since, self.too_large, self.renewal) = (None, None, false, Renewal::Fresh);
        self.waiters.extract_if(.., |waiter| waiter.sent).for_each(|waiter| waiter.reply.send(Ok(())));
    }

    pub(crate) fn reject(&mut self, commit: &Commit, error: KafkaError, now: Instant) {
        self.rejected_since = error.code().questions_ownership().then(|| self.rejected_since.unwrap_or(now));
        if error.code() == ErrorCode::METADATA_TOO_LARGE {
            (self.too_large, self.straggler) = (true, None);
        } else if !self.outdated {
            self.straggler = Straggler::after(commit, &error).or(self.straggler.take());
        }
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

    /// Fails the waiters whose time is up. Returns whether a straggler has stopped holding newer commits back.
    pub(crate) fn expire(&mut self, partition: &TopicPartition, now: Instant) -> bool {
        while self.waiters.first().is_some_and(|waiter| waiter.deadline <= now) {
            let error = self.failure().during(format_args!("cannot commit {partition}"));
            self.waiters.remove(0).reply.send(Err(error.into()));
        }
        self.straggler.take_if(|straggler| straggler.has_landed(now)).is_some()
    }
}
