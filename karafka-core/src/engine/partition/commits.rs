//! What one partition has committed, what it should, and who waits for that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Owned;
use crate::client::Straggler;
use crate::commit_metadata::Parts;
use crate::engine::env::Env;
use crate::error::{CommandError, ErrorCode, KafkaError};
use crate::events::{ErrorKind, Event};
use crate::handler::OffsetMetadata;
use crate::message::{Commit, Offset};
use crate::reply::Replier;
use crate::time::earliest;

/// How long an awaited commit is tried before its caller is told of the failure.
const PATIENCE: Duration = Duration::from_secs(10);

struct Waiter {
    reply: Replier,
    deadline: Instant,
    /// The commit in flight covers its marks.
    sent: bool,
}

/// How long ago the broker was last sent the commit, which it deletes when that is too long.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Renewal {
    Fresh,
    #[default]
    Aging,
    /// It is sent until it is acknowledged, even if it says nothing new.
    Due,
}

#[derive(Default)]
pub(super) struct Commits {
    pub(super) acknowledged: Option<Commit>,
    /// A commit of new work was sent and not acknowledged, so the broker may have either.
    pub(super) in_doubt: bool,
    renewal: Renewal,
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
        earliest([
            self.waiters.first().map(|waiter| waiter.deadline),
            self.straggler.as_ref().and_then(Straggler::deadline),
        ])
    }

    /// The commit that the broker was found to have.
    pub(super) fn found(&mut self, commit: Commit) {
        (self.acknowledged, self.in_doubt) = (Some(commit), false);
    }

    fn is_new_work(&self, commit: &Commit) -> bool {
        self.in_doubt || !self.acknowledged.as_ref().is_some_and(|stored| Parts::same_work(stored, commit))
    }

    pub(super) fn is_too_large(&self) -> bool {
        self.too_large
    }

    pub(super) fn renew(&mut self) {
        self.renewal = Renewal::Due;
    }

    pub(super) fn is_renewal_due(&self) -> bool {
        self.renewal == Renewal::Due
    }

    pub(super) fn forgo_renewal(&mut self) {
        self.renewal = Renewal::Aging;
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
    /// Makes a mark's text the partition's, unless a later message has stored one.
    #[inline]
    pub(super) fn adopt(&mut self, remark: Option<OffsetMetadata>) {
        let Some(OffsetMetadata { offset, text }) = remark else { return };
        if Some(offset) >= self.commits.text_at && text.len() <= self.scope.metadata_capacity.load(SeqCst) {
            (self.commits.text_at, *self.scope.text.lock()) = (Some(offset), text);
        }
    }

    /// The commit that the broker should have, and where its description of done offsets ends.
    fn wanted(&mut self, env: &Env) -> Option<(Commit, Option<Offset>)> {
        let limit = if self.commits.too_large { 0 } else { env.routes[self.route].metadata_limit };
        (self.positioned && !self.transactions.is_unsure()).then(|| self.describe(limit, env))
    }

    /// What the broker should have, if the next owner would otherwise repeat work.
    pub(super) fn uncommitted(&mut self, env: &Env) -> Option<Commit> {
        self.wanted(env).map(|(commit, _)| commit).filter(|commit| self.commits.is_new_work(commit))
    }

    pub(in crate::engine) fn has_uncommitted_work(&mut self, env: &Env) -> bool {
        self.uncommitted(env).is_some()
    }

    /// What should be sent: new work, new notes, or a renewal.
    pub(super) fn due_commit(&mut self, env: &Env) -> Option<Commit> {
        let (commit, cut_at) = self.wanted(env)?;
        self.note_undescribed(cut_at, env);
        let is_renewal = self.commits.renewal == Renewal::Due;
        let has_news = self.commits.in_doubt || self.commits.acknowledged.as_ref() != Some(&commit);
        (is_renewal || (!self.has_left() && (has_news || self.crashes.awaits_commit()))).then_some(commit)
    }

    /// Makes its commit due again if none was acknowledged since the last call. Returns whether it did.
    pub(in crate::engine) fn renew_commit_if_idle(&mut self) -> bool {
        let is_idle = self.positioned && self.commits.renewal != Renewal::Fresh;
        self.commits.renewal = if is_idle { Renewal::Due } else { Renewal::Aging };
        is_idle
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
            return straggler.to_resend();
        }
        let commit = self.due_commit(env);
        let is_new_work = commit.as_ref().is_some_and(|commit| self.commits.is_new_work(commit));
        if !is_new_work {
            self.commits.answer_all(&Ok(()));
        }
        let commit = commit?;
        if is_new_work {
            self.scope.coordinator.mark(commit.offset());
            self.given_up.remove_below(commit.offset());
            self.forget_troubles_below(commit.offset());
            self.commits.in_doubt = true;
            self.commits.waiters.iter_mut().for_each(|waiter| waiter.sent = true);
        }
        // Until it is acknowledged, the broker may have these notes or the last.
        (self.commits.outdated, self.commits.renewal) = (false, Renewal::Due);
        self.crashes.commit_sent();
        Some(commit)
    }

    pub(in crate::engine) fn commit_answered(&mut self, commit: Commit, result: Result<(), KafkaError>, env: &mut Env) {
        self.meters().failed_commits.increment(result.is_err().into());
        // A smaller commit follows at once, and a job's transaction would be refused like this one.
        if !result.as_ref().is_err_and(|error| error.code() == ErrorCode::METADATA_TOO_LARGE) {
            self.crashes.commit_answered(result.is_ok());
        }
        let commits = &mut self.commits;
        commits.error = result.err();
        let refused = commits.error.as_ref().is_some_and(|error| error.code().questions_ownership());
        commits.refused_since = refused.then(|| commits.refused_since.unwrap_or(env.instant()));
        match &commits.error {
            Some(error) if error.code() == ErrorCode::METADATA_TOO_LARGE => self.shrink_metadata(&commit, env),
            Some(_) if commits.outdated => {}
            Some(error) => commits.straggler = Straggler::after(&commit, error).or(commits.straggler.take()),
            None => {
                commits.straggler.iter_mut().for_each(|straggler| straggler.acknowledged(env.instant()));
                if commits.is_new_work(&commit) {
                    env.source.emit(Event::Committed { partition: self.scope.partition(), commit: &commit });
                }
                (commits.acknowledged, commits.in_doubt, commits.too_large) = (Some(commit), false, false);
                commits.renewal = Renewal::Fresh;
                commits.waiters.extract_if(.., |waiter| waiter.sent).for_each(|waiter| waiter.reply.send(Ok(())));
            }
        }
    }

    /// The broker has refused a commit for its size. The next leaves out the least important part
    /// that this had: the done offsets, the notes, the consumer's text, and at last everything.
    fn shrink_metadata(&mut self, refused: &Commit, env: &mut Env) {
        let (parts, length, route) = (Parts::of(refused), refused.metadata().len(), &mut env.routes[self.route]);
        (self.commits.too_large, self.commits.straggler) = (true, None);
        let earlier_room = route.metadata_room;
        route.metadata_room = earlier_room.min(length.saturating_sub(1));
        let (cause, consequence) = match parts {
            Parts { progress: [_, ..], .. } => return route.metadata_limit = route.metadata_limit.min(length / 2),
            Parts { notes: [_, ..], .. } => return,
            Parts { text: [_, ..], .. } => {
                self.scope.metadata_capacity.fetch_min(parts.text.len() - 1, SeqCst);
                *self.scope.text.lock() = Arc::default();
                (
                    format!("the broker has no room for {} bytes of offset metadata", parts.text.len()),
                    "offsets are committed without it; set the route's offset_metadata_limit() to the broker's offset.metadata.max.bytes",
                )
            }
            _ if earlier_room < length => return,
            _ => (
                "the broker stores no metadata with commits".to_owned(),
                "offsets are committed without it, so no owner can tell the next of a crash, or which topic a commit is for",
            ),
        };
        env.source.report(self.error(ErrorKind::METADATA, cause).with_consequence(consequence));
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
        env.commit_wanted |= self.commits.straggler.take_if(|straggler| straggler.has_landed(now)).is_some();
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
            || !self.crashes.is_announced()
            || !self.crashes.is_calm()
    }
}
