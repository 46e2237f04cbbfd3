//! Finding where a partition goes on from: at the start, for a seek, or when its offset is gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Owned;
use crate::engine::ages::Ages;
use crate::engine::env::{Env, Work};
use crate::engine::ledger::Ledger;
use crate::engine::offset_set::OffsetSet;
use crate::engine::queries::{Query, Question};
use crate::error::{CommandError, ErrorCode, KafkaError};
use crate::events::{ErrorEvent, ErrorKind, Event, PositionCause};
use crate::extension::Cleared;
use crate::failure::{Failure, FailureKind};
use crate::handler::Job;
use crate::message::{Commit, LeaderEpoch, Offset, SeekTarget};
use crate::protocol::Divergence;
use crate::reply::Replier;
use crate::routing::{OutOfRange, RouteSpec};
use crate::run_error::RunError;
use crate::subscription::InitialOffset;
use crate::time::{after, broker_backoff};

/// How long a filter's partition is held after its seek has failed, before it is asked again.
const AFTER_FAILED_SEEK: Duration = Duration::from_secs(1);

/// How long it may look for its position before that counts as a stall.
const PATIENCE: Duration = Duration::from_secs(5);

/// An offset, and a leader epoch under which the log reached it.
#[derive(Clone, Copy)]
pub(super) struct LogPosition {
    pub(super) offset: Offset,
    pub(super) epoch: Option<LeaderEpoch>,
}

impl From<&Commit> for LogPosition {
    fn from(commit: &Commit) -> Self {
        Self { offset: commit.offset(), epoch: commit.leader_epoch() }
    }
}

enum Why {
    Start(PositionCause),
    Seek(Option<Replier>),
    Filter,
    OutOfRange(Option<Divergence>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// The log's end, for the first insights.
    Measure,
    Committed,
    Hook,
    /// The commits of the topic's other partitions, which say whether this one is new to the group.
    Siblings,
    InLog(SeekTarget),
    /// The leader's epoch, for a start that came without one.
    Epoch(Offset),
    /// The starting position is being committed.
    Anchor,
}

pub(super) struct Move {
    why: Why,
    step: Step,
    target: SeekTarget,
    /// The message that must be committed before the partition moves.
    after: Option<Offset>,
    /// The log's start and end, as far as they have been asked for.
    start: Option<LogPosition>,
    end: Option<LogPosition>,
    began: Instant,
    ticket: u64,
    /// When to take the step, unless it has been.
    due: Option<Instant>,
    failures: u32,
    pub(super) error: Option<String>,
}

impl Move {
    fn new(why: Why, step: Step, target: SeekTarget, now: Instant) -> Self {
        let (after, start, end) = (None, None, None);
        Self { why, step, target, after, start, end, began: now, ticket: 0, due: Some(now), failures: 0, error: None }
    }

    pub(super) fn start(now: Instant) -> Self {
        Self::new(Why::Start(PositionCause::Commit), Step::Committed, SeekTarget::Start, now)
    }

    /// The one that an assignment begins with.
    pub(super) fn first(route: &RouteSpec, now: Instant) -> Self {
        let step = if route.reach.pattern().is_some() { Step::Measure } else { Step::Committed };
        Self { step, ..Self::start(now) }
    }

    /// An offset is checked against both ends. For a time the end is asked first, so that what is
    /// written between the two questions isn't skipped.
    fn to(why: Why, target: SeekTarget, now: Instant) -> Self {
        let first = if matches!(target, SeekTarget::Start | SeekTarget::Offset(_)) {
            SeekTarget::Start
        } else {
            SeekTarget::End
        };
        Self::new(why, Step::InLog(first), target, now)
    }

    fn then(self, step: Step, now: Instant) -> Option<Self> {
        Some(Self { step, due: Some(now), failures: 0, error: None, ..self })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }

    pub(super) fn is_users(&self) -> bool {
        matches!(self.why, Why::Seek(_))
    }

    pub(super) fn abandon(self, error: CommandError) {
        if let Why::Seek(Some(reply)) = self.why {
            reply.send(Err(error));
        }
    }
}

impl Owned {
    pub(super) fn is_anchoring(&self) -> bool {
        self.moving.as_ref().is_some_and(|moving| moving.step == Step::Anchor)
    }

    /// Why it has been without a position for long.
    pub(super) fn position_obstacle(&self, now: Instant) -> Option<String> {
        let moving = self.moving.as_ref().filter(|moving| now - moving.began >= PATIENCE)?;
        let cause = match (&moving.error, moving.step) {
            (Some(error), _) => error.clone(),
            (None, Step::Anchor) => format!("cannot commit it: {}", self.commits.failure()),
            (None, Step::Hook) => "start_from has not returned".into(),
            (None, Step::Committed | Step::Siblings) => "the group's coordinator has not answered".into(),
            (None, _) => "its leader has not answered".into(),
        };
        Some(format!("it has been finding its position for {:.0?}: {cause}", now - moving.began))
    }

    pub(super) fn advance_move(&mut self, env: &mut Env) {
        if self.is_anchoring() && self.commits.acknowledged.is_some() {
            self.moving = None;
        }
        let Some(moving) = &mut self.moving else { return };
        if moving.due.take_if(|due| *due <= env.instant()).is_none() {
            return;
        }
        moving.ticket = env.ticket();
        let (scope, ticket) = (&self.scope, moving.ticket);
        let question = match moving.step {
            Step::Measure | Step::Epoch(_) => Question::InLog(SeekTarget::End),
            Step::Siblings => Question::TopicCommits,
            Step::Committed => Question::Committed,
            Step::InLog(target) => Question::InLog(target),
            Step::Anchor => return env.commit_wanted = true,
            Step::Hook => {
                let limit = scope.route.timeout.unwrap_or(env.settings.hung_after);
                return env.work.push(Work::FindStart { scope: Arc::clone(scope), ticket, limit });
            }
        };
        let (assignment, partition) = (scope.id, scope.partition().clone());
        env.queries.push(Query { assignment, partition, ticket, question, alone: moving.failures > 0 });
    }

    pub(super) fn begin_seek(
        &mut self,
        target: SeekTarget,
        from: Option<&Job>,
        reply: Option<Replier>,
        env: &Env,
    ) -> Result<(), (String, Option<Replier>)> {
        match self.moving.as_ref().map(|moving| &moving.why) {
            Some(Why::Start(_) | Why::OutOfRange(_)) => Err(("it is still finding its position".into(), reply)),
            Some(Why::Seek(_)) => Err(("another seek is under way".into(), reply)),
            Some(Why::Filter) | None => {
                let after = from.and_then(|job| self.at_stake(job));
                self.moving = Some(Move { after, ..Move::to(Why::Seek(reply), target, env.instant()) });
                self.recall_jobs();
                Ok(())
            }
        }
    }

    pub(super) fn seek_for_filter(&mut self, env: &mut Env) {
        if self.filters.seek.is_some()
            && self.consuming() == 0
            && self.leaving.is_none()
            && self.done_until() >= self.filters.cursor
        {
            self.moving = self.filters.seek.take().map(|target| Move::to(Why::Filter, target, env.instant()));
            self.advance_move(env);
        }
    }

    pub(super) fn find_range(&mut self, divergence: Option<Divergence>, env: &Env) {
        self.moving = Some(Move::to(Why::OutOfRange(divergence), self.ledger.frontier().into(), env.instant()));
    }

    pub(in crate::engine) fn answered(
        &mut self,
        ticket: u64,
        result: Result<Option<Commit>, KafkaError>,
        env: &mut Env,
    ) {
        let Some(mut moving) = self.moving.take_if(|moving| moving.ticket == ticket) else { return };
        let now = env.instant();
        let found = match result {
            Ok(found) => found,
            Err(error) => return self.move_failed(moving, error.into(), env),
        };
        let position = found.as_ref().map(LogPosition::from);
        if let (Step::Measure | Step::Epoch(_) | Step::InLog(SeekTarget::End), Some(end)) = (moving.step, position) {
            self.end.set(end.offset, now);
        }
        match (moving.step, position) {
            (Step::Measure, Some(_)) => return self.moving = moving.then(Step::Committed, now),
            (Step::Committed, _) => return self.commit_found(moving, found, env),
            (Step::Siblings, _) => return self.start_at_initial_offset(env),
            (Step::Epoch(offset), Some(end)) => return self.arrive(moving, LogPosition { offset, ..end }, env),
            (Step::InLog(SeekTarget::Start), Some(start)) => moving.start = Some(start),
            (Step::InLog(SeekTarget::End), Some(end)) => moving.end = Some(end),
            (Step::InLog(SeekTarget::Time(_)), Some(first)) => return self.arrive(moving, first, env),
            (Step::InLog(SeekTarget::Time(_)), None) => moving.target = SeekTarget::End,
            _ => {
                return self.move_failed(
                    moving,
                    KafkaError::new(ErrorCode::FAILED, "the broker gave no offset").into(),
                    env,
                );
            }
        }
        match (moving.target, moving.start, moving.end) {
            (SeekTarget::Start, Some(edge), _) | (SeekTarget::End, _, Some(edge)) => self.arrive(moving, edge, env),
            (SeekTarget::Offset(wanted), Some(start), Some(end)) => {
                if let Why::OutOfRange(divergence) = moving.why {
                    self.recover_position(wanted, divergence, start, end, env);
                } else if (start.offset..=end.offset).contains(&wanted) {
                    self.arrive(moving, LogPosition { offset: wanted, ..end }, env);
                } else {
                    let (partition, start, end) = (self.partition().clone(), start.offset, end.offset);
                    self.move_failed(moving, CommandError::OutOfRange { partition, wanted, start, end }, env);
                }
            }
            (time @ SeekTarget::Time(_), ..) => self.moving = moving.then(Step::InLog(time), now),
            _ => self.moving = moving.then(Step::InLog(SeekTarget::End), now),
        }
    }

    fn commit_found(&mut self, moving: Move, found: Option<Commit>, env: &mut Env) {
        let origin = match env.catalog.origin(self.partition().topic()) {
            Ok(origin) => origin,
            Err(error) => return self.move_failed(moving, error.into(), env),
        };
        self.progress.inherited = None;
        if !self.positioned {
            self.progress.set_origin(origin);
        }
        found.into_iter().for_each(|commit| self.inherit(commit, origin, env));
        match &mut self.progress.inherited {
            Some(found) if found.cause == PositionCause::OutOfRange => {
                if self.scope.route.start_from.is_none() || self.scope.route.out_of_range == OutOfRange::Stop {
                    return self.start_at_zero(env);
                }
                self.report_recreated(env);
            }
            // What was skipped beyond the commit stays skipped.
            Some(found) if self.transactions.is_unsure() => {
                found.done.extend(self.ledger.done_ranges(found.position.offset()));
            }
            _ => {}
        }
        if self.scope.route.start_from.is_some() {
            self.moving = moving.then(Step::Hook, env.instant());
        } else {
            self.start_at_commit(env);
        }
    }

    pub(in crate::engine) fn start_found(
        &mut self,
        ticket: u64,
        result: Result<Option<SeekTarget>, Failure>,
        env: &mut Env,
    ) {
        let Some(moving) = self.moving.take_if(|moving| moving.ticket == ticket) else { return };
        let failure = match result {
            Ok(Some(SeekTarget::Offset(offset))) if offset.get() < 0 => {
                format!("it returned the negative offset {offset}").into()
            }
            Ok(Some(SeekTarget::Offset(offset))) => {
                // The commit's epoch vouches for no offset beyond it.
                let commit = self.progress.inherited.as_ref().map(|found| LogPosition::from(&found.position));
                let epoch = commit.filter(|commit| offset <= commit.offset).and_then(|commit| commit.epoch);
                return self.start_with_epoch(LogPosition { offset, epoch }, PositionCause::StartFrom, env);
            }
            Ok(Some(target)) => {
                return self.moving = Some(Move::to(Why::Start(PositionCause::StartFrom), target, env.instant()));
            }
            Ok(None) => return self.start_at_commit(env),
            Err(failure) => failure,
        };
        let wait = match failure.kind() {
            FailureKind::RetryAfter(wait) => wait,
            _ => self.scope.route.backoff.after(moving.failures.saturating_add(1), &mut env.random),
        };
        if failure.kind() == FailureKind::Fatal {
            let error = self.error(ErrorKind::HOOK, failure.clone());
            env.fail(RunError::Fatal(error.with_consequence("that was start_from's fatal failure")));
        }
        let consequence = format!("that was start_from, which is asked again in {wait:.1?}");
        self.try_again(moving, self.error(ErrorKind::HOOK, failure).with_consequence(consequence), wait, env);
    }

    fn try_again(&mut self, moving: Move, error: ErrorEvent, wait: Duration, env: &Env) {
        let (due, failures) = (Some(after(env.instant(), wait)), moving.failures.saturating_add(1));
        self.moving = Some(Move { due, failures, error: Some(error.to_string()), ..moving });
        env.source.report(error);
    }

    fn move_failed(&mut self, moving: Move, cause: CommandError, env: &Env) {
        let error = self.error(ErrorKind::POSITION, cause.clone());
        if matches!(moving.why, Why::Start(_) | Why::OutOfRange(_)) {
            let wait = broker_backoff(moving.failures);
            return self.try_again(moving, error.with_consequence("its position is asked for again"), wait, env);
        }
        if matches!(moving.why, Why::Filter) {
            self.filters.waits.hold_from(self.filters.cursor, AFTER_FAILED_SEEK, env.instant());
        }
        env.source.report(error.with_consequence("the seek has failed, and the partition stays where it was"));
        moving.abandon(cause);
    }

    fn start_at_commit(&mut self, env: &mut Env) {
        match &self.progress.inherited {
            Some(found) => self.start_with_epoch((&found.position).into(), found.cause, env),
            None => self.start_at_initial_offset(env),
        }
    }

    /// `Latest` passes over only what was there when the group first read the topic. A partition
    /// that was added since has nothing so old, and starts at its start.
    fn start_at_initial_offset(&mut self, env: &Env) {
        let (why, now, mut target) = (Why::Start(PositionCause::InitialOffset), env.instant(), SeekTarget::Start);
        if self.scope.route.initial_offset == InitialOffset::Latest {
            let Some(count) = env.catalog.first_partitions(self.partition()) else {
                return self.moving = Some(Move::new(why, Step::Siblings, target, now));
            };
            self.progress.first_partitions = Some(count).filter(|count| *count > 0);
            if self.partition().partition().get() < count {
                target = SeekTarget::End;
            }
        }
        self.moving = Some(Move::to(why, target, now));
    }

    /// Without an epoch, a later truncation of the log could not be noticed.
    fn start_with_epoch(&mut self, position: LogPosition, cause: PositionCause, env: &mut Env) {
        if position.epoch.is_some() {
            return self.start_at(position, cause, env);
        }
        let (step, target) = (Step::Epoch(position.offset), position.offset.into());
        self.moving = Some(Move::new(Why::Start(cause), step, target, env.instant()));
    }

    pub(super) fn start_at(&mut self, position: LogPosition, cause: PositionCause, env: &mut Env) {
        self.reposition(position, cause, env);
        env.first_insights.extend(self.first_insights(position.offset));
        // It renews the commit's retention, and tells the next owner that this one had the partition.
        self.commits.renew();
        env.commit_wanted = true;
        // If this owner dies before its first commit, the next must not pick a later start.
        if self.commits.acknowledged.is_none() {
            self.moving = Move::start(env.instant()).then(Step::Anchor, env.instant());
        }
    }

    fn arrive(&mut self, moving: Move, position: LogPosition, env: &mut Env) {
        let reply = match moving.why {
            Why::Start(cause) => return self.start_at(position, cause, env),
            Why::Seek(reply) => reply,
            Why::Filter | Why::OutOfRange(_) => {
                let from = self.filters.cursor;
                self.reposition(position, PositionCause::Seek, env);
                env.commit_wanted = true;
                return self.filter_has_sought(from, env);
            }
        };
        match moving.after.filter(|after| self.done_until() <= *after) {
            Some(after) => self.seek_after(after, position),
            None => self.seek_for_user(position, env),
        }
        reply.into_iter().for_each(|reply| reply.send(Ok(())));
    }

    pub(super) fn seek_for_user(&mut self, position: LogPosition, env: &mut Env) {
        self.reposition(position, PositionCause::Seek, env);
        self.scope.coordinator.seek_manually(position.offset);
        env.commit_wanted = true;
    }

    /// Starts a new generation at a position. Only the group's commit brings anything done with it.
    pub(super) fn reposition(&mut self, position: LogPosition, cause: PositionCause, env: &Env) {
        self.progress.inherited.take_if(|_| cause != PositionCause::Commit);
        let (done, waiting) =
            self.progress.inherited.clone().map(|found| (found.done, found.waiting)).unwrap_or_default();
        self.restart_at(position, done, cause, env);
        self.progress.restart(position.offset, waiting);
    }

    pub(super) fn restart_at(&mut self, position: LogPosition, done: OffsetSet, cause: PositionCause, env: &Env) {
        let offset = position.offset;
        self.epoch = position.epoch;
        self.recall_jobs();
        self.scope.next_generation();
        self.scope.coordinator.seek(offset);
        self.stale = self.running();
        self.commits.outdate();
        self.transactions_moved(cause);
        self.forget_troubles_below(Offset::new(i64::MAX));
        for lane in &mut self.lanes {
            lane.forget_offsets();
            // A buffer from before the move could otherwise mark messages that come again after it.
            lane.seat.iter().filter(|_| self.scope.route.manual_offsets).for_each(|seat| seat.invalidate());
        }
        (self.ledger, self.ages, self.given_up) = (Ledger::new(offset, done), Ages::default(), OffsetSet::default());
        self.filters.restart_at(offset);
        self.filters.waits.end_hold();
        (self.highest_handled, self.rewind_requested) = (None, false);
        self.bad_batch = None;
        (self.positioned, self.moved, self.dormant, self.hooks.at_end) = (true, true, false, false);
        self.scheduler.call(|scheduler| scheduler.clear(Cleared::Seek));
        env.source.emit(Event::Positioned { partition: self.partition(), offset, cause });
    }
}
