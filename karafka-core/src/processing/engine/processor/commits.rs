//! Builds the partition's commits, takes in the broker's answers, and reads the previous owner's commit.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::PartitionProcessor;
use crate::kafka::client::NextCommit;
use crate::kafka::client::position_resolver::{LogPosition, validate_commit};
use crate::model::commit_metadata::{self, Draft, Metadata, Notes, Origin, Parts};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::{Commit, Offset};
use crate::processing::engine::env::Env;
use crate::processing::engine::offset_set::OffsetSet;
use crate::processing::engine::partition::{crashes::CrashWatch, deferrals::Deferrals, metadata::Inherited};
use crate::telemetry::events::{ErrorKind, Event};

impl PartitionProcessor {
    /// The commit that says all that is done, within `limit` bytes of done offsets. Also returns
    /// the offset from which it leaves done ones out, if it does.
    pub(super) fn describe(&mut self, limit: usize, env: &Env) -> (Commit, Option<Offset>) {
        let (offset, room) = (self.done_until(), env.routes[self.route].metadata_room);
        let (notes, text, limit) =
            (self.metadata.notes(self.crashes.record()), self.scope.text.lock().clone(), limit.min(room));
        let draft = Draft::new(self.scope.partition(), offset, &notes, &text, room);
        // What this owner can't or needn't describe itself is passed on unchanged, except by a transaction.
        let passes_on = (limit == 0 || self.metadata.scan_position().is_some()) && !self.is_transactional();
        let (commit, cut_at) = match self.metadata.inherited_at(offset).filter(|_| passes_on) {
            Some(inherited) => {
                (inherited.encode(&draft, if self.commits.is_too_large() { 0 } else { room }), Some(offset))
            }
            None if limit == 0 => (draft.plain(), Some(offset)),
            None => {
                let by_key = self.scope.route.strategy().is_some_and(|strategy| strategy.orders_by_key());
                self.metadata.describe(&draft, offset, limit, &self.ledger, by_key.then_some(&mut self.scheduler))
            }
        };
        (commit.with_leader_epoch(self.cursor.epoch()), cut_at)
    }

    /// The commit that the broker should have, as [`describe`](Self::describe) returns it.
    fn wanted_commit(&mut self, env: &Env) -> Option<(Commit, Option<Offset>)> {
        let limit = if self.commits.is_too_large() { 0 } else { env.routes[self.route].metadata_limit };
        (self.position.is_known() && !self.mode.has_unknown_outcome()).then(|| self.describe(limit, env))
    }

    /// The commit that the broker should have, if the next owner would otherwise repeat work.
    pub(crate) fn uncommitted(&mut self, env: &Env) -> Option<Commit> {
        self.wanted_commit(env).map(|(commit, _)| commit).filter(|commit| self.commits.is_new_work(commit))
    }

    /// The commit to send, if there is new work, a change of notes, or a renewal.
    pub(super) fn due_commit(&mut self, env: &Env) -> Option<Commit> {
        let (commit, cut_at) = self.wanted_commit(env)?;
        let matters = env.routes[self.route].metadata_limit > 0 && !self.retries.is_empty();
        let omitted = cut_at.zip(self.lanes.highest_handled()).filter(|(from, last)| matters && from <= last);
        if let Some(complaint) = self.metadata.track_omission(omitted, env.instant()) {
            env.report(self.error(ErrorKind::METADATA, complaint), "fix, dead-letter or skip the failing messages");
        }
        let has_news = self.commits.differs_from(&commit) || self.crashes.awaits_commit() || self.awaits_fence();
        (self.commits.is_renewal_due() || (has_news && !self.has_left())).then_some(commit)
    }

    /// Makes the commit due again if none was acknowledged since the last call. Returns whether it did.
    pub(crate) fn renew_commit_if_idle(&mut self) -> bool {
        self.position.is_known() && self.commits.renew_if_idle()
    }

    /// This partition's entry in a commit request that is about to be sent. No other request may be in flight.
    pub(crate) fn prepare_commit(&mut self, env: &mut Env) -> Option<Commit> {
        self.collect_all_marks(env);
        if self.is_transactional() {
            self.commit_standalone(env);
            return None;
        }
        match self.commits.next() {
            NextCommit::Repeat(commit) if self.handover.is_none() => return Some(commit.clone()),
            NextCommit::After(_) if self.handover.is_none() => return None,
            _ => {}
        }
        let commit = self.due_commit(env);
        let new_work = commit.as_ref().filter(|commit| self.commits.is_new_work(commit)).map(Commit::offset);
        if let Some(offset) = new_work {
            self.coordinator().mark(offset);
            self.mode.given_up().into_iter().for_each(|given_up| given_up.remove_below(offset));
            let passed = self.retries.within(..offset).into_iter().filter(|below| !self.ledger.is_recalled(*below));
            passed.collect::<Vec<_>>().into_iter().for_each(|below| self.forget_retry(below));
        } else {
            self.commits.answer_waiters(&Ok(()));
        }
        commit.inspect(|_| {
            self.commits.sent(new_work.is_some());
            self.crashes.commit_sent();
            self.deferrals.iter_mut().for_each(Deferrals::commit_sent);
        })
    }

    pub(crate) fn commit_answered(&mut self, commit: Commit, result: Result<(), KafkaError>, env: &mut Env) {
        self.meters().failed_commits.increment(result.is_err().into());
        if result.as_ref().is_err_and(|error| error.code() == ErrorCode::METADATA_TOO_LARGE) {
            // Jobs keep waiting for the smaller commit that follows, since their transactions would be rejected too.
            self.shrink_metadata(&commit, env);
        } else {
            self.crashes.commit_answered(result.is_ok());
        }
        if let Err(error) = result {
            return self.commits.reject(&commit, error, env.instant());
        }
        if self.commits.is_new_work(&commit) {
            env.source.emit(Event::Committed { partition: self.partition(), commit: &commit });
        }
        self.commits.acknowledge(commit, env.instant());
        self.deferrals.iter_mut().for_each(Deferrals::commit_acknowledged);
    }

    /// The broker has rejected a commit for its size. The next leaves out the least important part
    /// that this one had: the done offsets, then the notes, then the user's text, then everything.
    fn shrink_metadata(&mut self, rejected: &Commit, env: &mut Env) {
        let (parts, length, route) = (Parts::of(rejected), rejected.metadata().len(), &mut env.routes[self.route]);
        let earlier_room = route.metadata_room;
        route.metadata_room = earlier_room.min(length.saturating_sub(1));
        let (cause, consequence) = match parts {
            Parts { progress: [_, ..], .. } => return route.metadata_limit = route.metadata_limit.min(length / 2),
            Parts { notes: [_, ..], .. } if self.metadata.fence().is_some() => (
                format!("the broker has no room for {length} bytes of offset metadata"),
                "offsets are committed without a fence, so a member that is cut off can bring deferred messages back",
            ),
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
                "offsets are committed without it, so the next owner can't detect a crash or a recreated topic",
            ),
        };
        env.report(self.error(ErrorKind::METADATA, cause), consequence);
    }

    /// Whether the partition must advance when a commit is answered.
    pub(crate) fn waits_for_commit(&self) -> bool {
        self.handover.is_some()
            || self.position.is_moving()
            || self.filters.wants_seek()
            || self.awaits_fence()
            || *self.commits.next() != NextCommit::Any
            || !(self.crashes.is_announced() && self.crashes.is_calm())
    }

    /// Returns false if what the partition has read and committed belongs to an earlier topic of this name.
    pub(crate) fn confirm_origin(&mut self, origin: Origin) -> bool {
        let is_same = !self.metadata.origin().is_other_topic(origin);
        if is_same {
            self.metadata.set_origin(origin);
        }
        is_same
    }

    /// Takes over the group's commit, and returns its position. Returns `None` if the commit is for
    /// an earlier topic than `origin`.
    pub(super) fn inherit(&mut self, commit: &Commit, origin: Origin, env: &Env) -> Option<LogPosition> {
        let offset = commit.offset();
        let metadata = commit_metadata::decode(self.partition(), commit).unwrap_or_else(|cause| {
            env.report(
                self.error_at(ErrorKind::METADATA, cause, offset),
                "whatever was done beyond this offset comes again",
            );
            Metadata::default()
        });
        let (position, Metadata { notes, done, waiting, text }) = validate_commit(commit, metadata, origin)?;
        *self.scope.text.lock() = text.as_str().into();
        // A transactional partition also looks up its own commit, to settle an unknown outcome.
        if !self.position.is_known() {
            self.metadata.set_origin(origin.or(notes.origin));
            self.metadata.set_first_partitions(notes.first_partitions);
            self.metadata.set_fence(notes.fence.filter(|_| self.scope.route.deferral.is_some()));
            self.crashes = CrashWatch::after(notes.crashes);
            self.report_crashes(offset, env);
        }
        let mut inherited = Inherited { offset, done: OffsetSet::default(), waiting };
        inherited.done.extend(done);
        // Encoded again in the current format, so that an equal commit of ours doesn't count as new work.
        let draft = Draft::new(self.scope.partition(), offset, &Notes::default(), &text, usize::MAX);
        self.commits.found(inherited.encode(&draft, usize::MAX));
        if self.mode.has_unknown_outcome() {
            // What was skipped beyond the commit stays skipped.
            inherited.done.extend(self.ledger.done_ranges(offset));
        }
        self.metadata.set_inherited(Some(inherited));
        Some(position)
    }
}
