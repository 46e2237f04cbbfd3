//! What one partition has committed, what it should, and who waits for that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Owned;
use crate::commit_metadata::{self, Decoded, Encoded};
use crate::engine::env::Env;
use crate::engine::offset_set::OffsetSet;
use crate::error::{CommandError, ErrorCode, KafkaError};
use crate::events::{ErrorKind, Event};
use crate::handler::Remark;
use crate::message::{Commit, Offset};
use crate::reply::Replier;
use crate::time::earliest;

/// How long an awaited commit is tried before its caller is told of the failure.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long the copies of an unanswered commit have to land, once the broker answers again.
const STRAGGLERS_LAND: Duration = Duration::from_millis(500);

/// A commit that got no answer. Copies of it may wait on a broken connection, and the broker
/// would store them over any later one. So nothing else is sent until they have had their time.
struct Straggler {
    commit: Commit,
    /// Set once the same commit has been acknowledged.
    until: Option<Instant>,
}

struct Waiter {
    reply: Replier,
    deadline: Instant,
    /// The commit in flight covers its marks.
    sent: bool,
}

#[derive(Default)]
pub(super) struct Commits {
    pub(super) acknowledged: Option<Commit>,
    /// A commit was sent and not acknowledged, so the broker may have either.
    pub(super) in_doubt: bool,
    /// The last commit was refused for the size of its metadata, so the next describes no offsets.
    too_large: bool,
    pub(super) error: Option<KafkaError>,
    /// Since when the group has been answering that this member's place in it is in doubt.
    pub(super) refused_since: Option<Instant>,
    straggler: Option<Straggler>,
    /// The partition has been moved since the last commit was sent, so that one must not be repeated.
    pub(super) outdated: bool,
    /// The message that the consumer's text was stored with, unless it is from before the last move.
    text_at: Option<Offset>,
    waiters: Vec<Waiter>,
}

impl Commits {
    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest([self.waiters.first().map(|waiter| waiter.deadline), self.straggler.as_ref().and_then(|at| at.until)])
    }

    pub(super) fn outdate(&mut self) {
        (self.straggler, self.outdated, self.text_at) = (None, true, None);
    }

    pub(super) fn answer_all(&mut self, result: &Result<(), CommandError>) {
        self.waiters.drain(..).for_each(|waiter| waiter.reply.send(result.clone()));
    }

    /// Why the last commit isn't acknowledged.
    pub(super) fn failure(&self) -> KafkaError {
        let unanswered =
            || KafkaError::new(ErrorCode::TIMED_OUT, "the broker did not answer; check that it can be reached");
        self.error.clone().unwrap_or_else(unanswered)
    }
}

impl Owned {
    /// The commit that says all that is done, as far as `limit` bytes of metadata allow.
    pub(super) fn describe(&self, limit: usize) -> Encoded {
        let offset = self.done_until();
        let done = self.ledger.done_ranges(offset).take(if limit == 0 { 0 } else { usize::MAX });
        commit_metadata::encode(self.partition(), offset, done, &self.scope.text.lock(), limit)
    }

    /// A commit that describes no offsets beyond it, with the text of `remark` or else the current one.
    pub(super) fn commit_at(&self, offset: Offset, remark: Option<&Remark>) -> Commit {
        let current = self.scope.text.lock();
        let text = remark.map_or(&*current, |remark| &remark.text);
        commit_metadata::encode(self.partition(), offset, std::iter::empty(), text, 0).commit
    }

    /// Makes a mark's text the partition's, unless a later message has stored one.
    #[inline]
    pub(super) fn adopt(&mut self, remark: Option<Remark>) {
        let Some(Remark { offset, text }) = remark else { return };
        if Some(offset) >= self.commits.text_at && text.len() <= self.scope.longest_text.load(SeqCst) {
            (self.commits.text_at, *self.scope.text.lock()) = (Some(offset), text);
        }
    }

    /// What the broker should have, unless it is known to.
    pub(super) fn uncommitted(&self, env: &Env) -> Option<Commit> {
        let limit = if self.commits.too_large { 0 } else { env.routes[self.route].metadata_limit };
        let wanted = (self.positioned && !self.transactions.is_unsure()).then(|| self.describe(limit).commit)?;
        (self.commits.in_doubt || self.commits.acknowledged.as_ref() != Some(&wanted)).then_some(wanted)
    }

    pub(in crate::engine) fn has_uncommitted_work(&self, env: &Env) -> bool {
        self.uncommitted(env).is_some()
    }

    /// Takes in the commit that an assignment found, and returns what it says is done beyond it.
    pub(super) fn inherit(&mut self, found: Option<Commit>, env: &Env) -> OffsetSet {
        let (mut done, Some(commit)) = (OffsetSet::default(), found) else { return OffsetSet::default() };
        match commit_metadata::decode(self.partition(), &commit) {
            Ok(Decoded { done: ranges, text }) => {
                done.extend(ranges);
                *self.scope.text.lock() = text.into();
            }
            Err(cause) => {
                let error = self.error(ErrorKind::METADATA, cause).with_offset(commit.offset());
                env.source.report(error.with_consequence("whatever was done beyond this offset comes again"));
            }
        }
        // Metadata that this route wouldn't write is no reason for a commit.
        let ours = env.routes[self.route].metadata_limit > 0 && done != OffsetSet::default();
        self.commits.acknowledged = Some(if ours { commit } else { self.commit_at(commit.offset(), None) });
        self.commits.in_doubt = false;
        done
    }

    /// Its part of a commit that is about to be sent. No other may be in flight.
    pub(in crate::engine) fn prepare_commit(&mut self, env: &mut Env) -> Option<Commit> {
        self.harvest(env);
        if self.is_transactional() {
            self.commit_alone(env);
            return None;
        }
        // A last commit can't wait.
        if let Some(straggler) = self.commits.straggler.as_ref().filter(|_| self.leaving.is_none()) {
            return straggler.until.is_none().then(|| straggler.commit.clone());
        }
        let Some(commit) = self.uncommitted(env).filter(|_| !self.has_left()) else {
            self.commits.answer_all(&Ok(()));
            return None;
        };
        if Some(commit.offset()) > self.commits.acknowledged.as_ref().map(Commit::offset) {
            self.recovery.failures = 0;
        }
        self.scope.coordinator.mark(commit.offset());
        self.given_up.remove_below(commit.offset());
        self.forget_troubles_below(commit.offset());
        (self.commits.in_doubt, self.commits.outdated) = (true, false);
        self.commits.waiters.iter_mut().for_each(|waiter| waiter.sent = true);
        Some(commit)
    }

    pub(in crate::engine) fn commit_answered(&mut self, commit: Commit, result: Result<(), KafkaError>, env: &mut Env) {
        self.meters().failed_commits.increment(result.is_err().into());
        let too_large = result.as_ref().is_err_and(|error| error.code() == ErrorCode::METADATA_TOO_LARGE);
        if too_large && self.commits.too_large && !commit.metadata().is_empty() {
            self.drop_text(&commit, env);
        }
        let commits = &mut self.commits;
        commits.error = result.err();
        if too_large {
            let limit = &mut env.routes[self.route].metadata_limit;
            (*limit, commits.too_large) = ((commit.metadata().len() / 2).min(*limit), true);
            commits.straggler = None;
        } else if !commits.outdated && commits.error.as_ref().is_some_and(|error| error.code().means_no_answer()) {
            commits.straggler = Some(Straggler { commit: commit.clone(), until: None });
        }
        let refused = commits.error.as_ref().is_some_and(|error| error.code().questions_ownership());
        commits.refused_since = refused.then(|| commits.refused_since.unwrap_or(env.instant()));
        if commits.error.is_none() {
            commits.straggler.iter_mut().for_each(|straggler| straggler.until = Some(env.instant() + STRAGGLERS_LAND));
            env.source.emit(Event::Committed { partition: self.scope.partition(), commit: &commit });
            (commits.acknowledged, commits.in_doubt, commits.too_large) = (Some(commit), false, false);
            commits.waiters.extract_if(.., |waiter| waiter.sent).for_each(|waiter| waiter.reply.send(Ok(())));
        }
    }

    /// The broker has refused a commit whose metadata was the consumer's text alone.
    fn drop_text(&mut self, refused: &Commit, env: &Env) {
        let length = refused.metadata().len().saturating_sub(commit_metadata::TEXT_OVERHEAD);
        self.scope.longest_text.fetch_min(length.saturating_sub(1), SeqCst);
        *self.scope.text.lock() = Arc::default();
        let error =
            self.error(ErrorKind::METADATA, format!("the broker has no room for {length} bytes of offset metadata"));
        env.source.report(error.with_consequence(
            "offsets are committed without it; set the route's offset_metadata_limit() to the broker's offset.metadata.max.bytes",
        ));
    }

    pub(super) fn await_commit(&mut self, reply: Option<Replier>, env: &mut Env) {
        self.commits.waiters.extend(reply.map(|reply| Waiter {
            reply,
            deadline: env.instant() + PATIENCE,
            sent: false,
        }));
        env.commit_wanted = true;
    }

    pub(super) fn expire_commit_waits(&mut self, env: &mut Env) {
        let now = env.instant();
        env.commit_wanted |= self.commits.straggler.take_if(|at| at.until.is_some_and(|until| until <= now)).is_some();
        while self.commits.waiters.first().is_some_and(|waiter| waiter.deadline <= now) {
            let error = self.commits.failure().during(format_args!("cannot commit {}", self.partition()));
            self.commits.waiters.remove(0).reply.send(Err(error.into()));
        }
    }

    /// Whether anything here waits on a commit's answer.
    pub(in crate::engine) fn follows_commits(&self) -> bool {
        self.leaving.is_some()
            || self.moving.is_some()
            || self.filters.seek.is_some()
            || self.commits.straggler.is_some()
    }
}
