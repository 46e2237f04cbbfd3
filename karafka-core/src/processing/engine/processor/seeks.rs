//! Moves a partition: to its start, for a seek, or because its offset is no longer in the log.
//! The [`PositionResolver`] decides where to; this file performs its lookups and applies the result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PartitionProcessor;
use crate::kafka::client::position_resolver::{
    Basis, LogPosition, Lookup, PositionResolver, Resolution, truncation_point, within,
};
use crate::model::error::{CommandError, ErrorCode, KafkaError};
use crate::model::failure::{Failure, FailureKind};
use crate::model::message::{Commit, LeaderEpoch, Offset, SeekTarget};
use crate::model::protocol::Divergence;
use crate::model::reply::Replier;
use crate::model::time::broker_backoff;
use crate::processing::engine::env::{Env, Work};
use crate::processing::engine::offset_set::OffsetSet;
use crate::processing::engine::partition::position::{Position, Search, SeekReason};
use crate::processing::engine::partition::{
    ages::Ages, commit_mode::CommitMode, cursor::FetchCursor, deferrals::Deferrals, ledger::Ledger,
};
use crate::processing::engine::queries::{Query, Question};
use crate::routing::extension::Cleared;
use crate::routing::handler::Job;
use crate::routing::{OutOfRange, RouteSpec};
use crate::telemetry::events::{ErrorEvent, ErrorKind, Event, PositionCause};
use crate::telemetry::run_error::RunError;

/// How long a partition is held after a filter's seek has failed, before the filter is asked again.
const AFTER_FAILED_SEEK: Duration = Duration::from_secs(1);
const MAX_OFFSET: Offset = Offset::new(i64::MAX);

pub(super) fn find_start(route: &RouteSpec, measure: bool, due: Instant) -> Search {
    Search::new(
        SeekReason::Start,
        PositionResolver::start(route.initial_offset, route.start_from.is_some(), measure),
        due,
    )
}

impl PartitionProcessor {
    fn begin_seek(&mut self, reason: SeekReason, target: SeekTarget, env: &Env) {
        self.position.begin(Search::new(reason, PositionResolver::seek(target), env.instant()));
    }

    /// The user's seek replaces a filter's.
    pub(super) fn begin_user_seek(
        &mut self,
        target: SeekTarget,
        from: Option<&Job>,
        reply: Option<Replier>,
        env: &Env,
    ) {
        match self.position.reason() {
            Some(SeekReason::User { .. }) => self.refuse(reply, "another seek is under way"),
            Some(SeekReason::Filter) | None if !self.position.is_anchoring() => {
                let after = from.and_then(|job| self.last_uncommitted(job));
                self.begin_seek(SeekReason::User { reply, after }, target, env);
                self.recall_jobs();
            }
            _ => self.refuse(reply, "it is still finding its position"),
        }
    }

    /// Begins a filter's seek once the messages before it are done. Returns whether it did.
    pub(super) fn seek_for_filter(&mut self, env: &Env) -> bool {
        let is_due = self.filters.wants_seek()
            && self.coordinator().running_jobs() == 0
            && self.handover.is_none()
            && self.done_until() >= self.filters.cursor();
        if is_due && let Some(target) = self.filters.take_seek() {
            self.begin_seek(SeekReason::Filter, target, env);
        }
        is_due
    }

    /// The broker has rejected the fetch position as out of range.
    pub(super) fn find_log_bounds(&mut self, divergence: Option<Divergence>, env: &Env) {
        self.begin_seek(SeekReason::OutOfRange(divergence), self.ledger.frontier().into(), env);
    }

    pub(super) fn abandon_search(&mut self) {
        if let Some(search) = self.position.stop() {
            search.finish(Err(CommandError::NotOwner(self.partition().clone())));
        }
    }

    /// Sends the lookup that is due, if any.
    pub(super) fn advance_position(&mut self, env: &mut Env) {
        if self.position.is_anchoring() && self.commits.committed().is_some() {
            self.position = Position::Ready;
        }
        let Some((lookup, ticket, alone)) = self.position.send_due(env.instant(), || env.ticket()) else { return };
        let question = match lookup {
            Lookup::Committed => Question::Committed,
            Lookup::FirstPartitions => Question::TopicCommits,
            Lookup::InLog(target) => Question::InLog(target),
            Lookup::StartFrom => {
                let limit = self.scope.route.timeout.unwrap_or(env.settings.hung_after);
                return env.work.push(Work::FindStart { scope: Arc::clone(&self.scope), ticket, limit });
            }
        };
        env.queries.push(Query { assignment: self.id(), partition: self.partition().clone(), ticket, question, alone });
    }

    pub(crate) fn lookup_answered(&mut self, ticket: u64, result: Result<Option<Commit>, KafkaError>, env: &mut Env) {
        let Some(mut search) = self.position.take_answered(ticket) else { return };
        let resolution = match (search.resolver.lookup(), result) {
            (_, Err(error)) => return self.lookup_failed(search, error.into(), env),
            (Lookup::Committed, Ok(found)) => return self.commit_found(search, found, env),
            (Lookup::InLog(target), Ok(found)) => {
                if let (SeekTarget::End, Some(end)) = (target, &found) {
                    self.log_end.set(end.offset(), env.instant());
                }
                search.resolver.offset_found(found.as_ref().map(LogPosition::from))
            }
            // The engine has put the answer into the catalog.
            (Lookup::FirstPartitions | Lookup::StartFrom, Ok(_)) => Resolution::Pending,
        };
        self.follow(search, resolution, env);
    }

    fn commit_found(&mut self, mut search: Search, found: Option<Commit>, env: &mut Env) {
        let origin = match env.catalog.origin(self.partition().topic()) {
            Ok(origin) => origin,
            Err(error) => return self.lookup_failed(search, error.into(), env),
        };
        self.metadata.set_inherited(None);
        if !self.position.is_known() {
            self.metadata.set_origin(origin);
        }
        let asks_user = self.scope.route.start_from.is_some() && self.scope.route.out_of_range != OutOfRange::Stop;
        let stored = match found.map(|commit| self.inherit(&commit, origin, env)) {
            None => None,
            Some(Some(position)) => Some((position, Basis::Commit)),
            Some(None) if asks_user => {
                self.report_recreated(env);
                Some((LogPosition::ZERO, Basis::RecreatedTopic))
            }
            Some(None) => return self.start_at_zero(env),
        };
        let resolution = search.resolver.commit_found(stored);
        self.follow(search, resolution, env);
    }

    pub(crate) fn start_from_returned(
        &mut self,
        ticket: u64,
        result: Result<Option<SeekTarget>, Failure>,
        env: &mut Env,
    ) {
        let Some(mut search) = self.position.take_answered(ticket) else { return };
        let failure: Failure = match result {
            Ok(Some(SeekTarget::Offset(offset))) if offset.get() < 0 => {
                format!("it returned the negative offset {offset}").into()
            }
            Ok(target) => {
                let resolution = search.resolver.start_from_returned(target);
                return self.follow(search, resolution, env);
            }
            Err(failure) => failure,
        };
        let backoff = self.scope.route.backoff.after(search.failures().saturating_add(1), &mut env.random);
        let wait = failure.kind().chosen_wait(env.now.wall()).unwrap_or(backoff);
        let error = self.error(ErrorKind::HOOK, failure.clone());
        if failure.kind() == FailureKind::Fatal {
            env.fail(RunError::Fatal(error.clone().with_consequence("that was start_from's fatal failure")));
        }
        self.retry_lookup(
            search,
            error.with_consequence(format!("that was start_from, which is asked again in {wait:.1?}")),
            wait,
            env,
        );
    }

    fn follow(&mut self, mut search: Search, resolution: Resolution, env: &mut Env) {
        match resolution {
            Resolution::Pending => {
                if search.resolver.lookup() == Lookup::FirstPartitions
                    && let Some(count) = env.catalog.first_partitions(self.partition())
                {
                    self.metadata.set_first_partitions(Some(count).filter(|count| *count > 0));
                    search.resolver.first_partitions_found(self.partition().partition(), count);
                }
                self.position.begin(search.next_lookup(env.instant()));
            }
            Resolution::At(position, basis) => self.arrive(search, position, basis, env),
            Resolution::Bounds { wanted, start, end } => match search.reason {
                SeekReason::OutOfRange(divergence) => self.recover_position(wanted, divergence, start, end, env),
                _ => match within(self.partition(), wanted, start, end) {
                    Ok(position) => self.arrive(search, position, Basis::Seek, env),
                    Err(error) => self.lookup_failed(search, error, env),
                },
            },
            Resolution::Unanswered => {
                self.lookup_failed(search, KafkaError::new(ErrorCode::FAILED, "the broker gave no offset").into(), env);
            }
        }
    }

    fn retry_lookup(&mut self, search: Search, error: ErrorEvent, wait: Duration, env: &Env) {
        self.position.begin(search.retry(error.to_string(), wait, env.instant()));
        env.source.report(error);
    }

    /// A partition can't go on without a start, so that lookup is retried. A seek just fails.
    fn lookup_failed(&mut self, search: Search, cause: CommandError, env: &Env) {
        let (error, wait) = (self.error(ErrorKind::POSITION, cause.clone()), broker_backoff(search.failures()));
        match search.reason {
            SeekReason::Start | SeekReason::OutOfRange(_) => {
                return self.retry_lookup(search, error.with_consequence("its position is asked for again"), wait, env);
            }
            SeekReason::Filter => self.filters.hold_for(AFTER_FAILED_SEEK, env.instant()),
            SeekReason::User { .. } => {}
        }
        env.report(error, "the seek has failed, and the partition stays where it was");
        search.finish(Err(cause));
    }

    fn arrive(&mut self, search: Search, position: LogPosition, basis: Basis, env: &mut Env) {
        let done_until = self.done_until();
        match (&search.reason, &mut self.mode) {
            (SeekReason::Start, _) => self.start_at(position, basis, env),
            (SeekReason::User { after: Some(after), .. }, CommitMode::Transactional(transactions))
                if done_until <= *after =>
            {
                transactions.defer_seek(*after, position);
            }
            (SeekReason::User { .. }, _) => self.seek_for_user(position, env),
            (SeekReason::Filter | SeekReason::OutOfRange(_), _) => {
                let (from, to) = (self.filters.cursor(), position.offset);
                self.reposition(position, PositionCause::Seek, env);
                if to <= from
                    && let Some(wait) = self.filters.waits().went_back(from)
                {
                    self.filters.hold_for(wait, env.instant());
                    let cause = format!("a filter has sought back again, to offset {to}, without making progress");
                    env.report(
                        self.error_at(ErrorKind::POSITION, cause, from),
                        format!("the partition is held for {wait:.1?}"),
                    );
                }
            }
        }
        search.finish(Ok(()));
    }

    fn start_at(&mut self, position: LogPosition, basis: Basis, env: &mut Env) {
        let cause = match basis {
            Basis::Commit => PositionCause::Commit,
            Basis::RecreatedTopic => PositionCause::OutOfRange,
            Basis::StartFrom => PositionCause::StartFrom,
            Basis::InitialOffset => PositionCause::InitialOffset,
            Basis::Seek => PositionCause::Seek,
        };
        self.reposition(position, cause, env);
        env.first_insights.extend(self.first_insights(position.offset));
        // This commit renews the offset's retention, and tells the next owner that this one had the partition.
        self.commits.set_renewal_due(true);
        if self.commits.committed().is_none() {
            self.position = Position::Anchoring { since: env.instant() };
        }
    }

    pub(super) fn seek_for_user(&mut self, position: LogPosition, env: &mut Env) {
        self.reposition(position, PositionCause::Seek, env);
        self.coordinator().seek_manually(position.offset);
    }

    fn reposition(&mut self, position: LogPosition, cause: PositionCause, env: &mut Env) {
        // A deferred message stays deferred until its mark has counted, and a move voids those of running jobs.
        if self.deferrals.is_some() {
            self.collect_all_marks(env);
        }
        let done = self.metadata.restart(cause == PositionCause::Commit);
        self.restart_at(position, done, cause, env);
    }

    /// Begins a new generation at `position`, leaves out the offsets in `done`, and asks for a commit.
    fn restart_at(&mut self, position: LogPosition, done: OffsetSet, cause: PositionCause, env: &mut Env) {
        let offset = position.offset;
        if !self.position.is_known() {
            self.position = Position::Ready;
        }
        self.recall_jobs();
        self.scope.next_generation();
        self.coordinator().restart_at(offset);
        // A buffer from before the move could otherwise mark messages that come again after it.
        self.lanes.restart(self.mode.manual().is_some());
        self.mode.restart(cause == PositionCause::Commit);
        self.commits.partition_moved();
        self.metadata.partition_moved();
        self.forget_retries(..);
        self.deferrals.iter_mut().for_each(Deferrals::reset);
        (self.ledger, self.ages, self.cursor) =
            (Ledger::new(offset, done), Ages::default(), FetchCursor::moved_to(position.epoch));
        self.filters.restart_at(offset);
        self.filters.waits().end_hold();
        self.stalls.set_bad_batch(None);
        self.hooks.set_at_end(false);
        self.scheduler.call(|scheduler| scheduler.clear(Cleared::Seek));
        env.source.emit(Event::Positioned { partition: self.partition(), offset, cause });
        env.commit_wanted = true;
    }

    /// The broker won't fetch from `wanted`, and its log now runs from `start` to `end`.
    fn recover_position(
        &mut self,
        wanted: Offset,
        divergence: Option<Divergence>,
        start: LogPosition,
        end: LogPosition,
        env: &mut Env,
    ) {
        if let Some(position) = truncation_point(divergence, self.cursor.epoch(), end) {
            return self.recover_from_truncation(wanted, position, env);
        }
        let (first, last) = (start.offset, end.offset);
        let is_in_log = divergence.is_none() && (first..=last).contains(&wanted);
        let cause = if wanted < first {
            format!("the log starts at {first}, so the {} offsets from {wanted} are gone unread", first.since(wanted))
        } else if wanted > last {
            format!("the log runs only from {first} to {last}: it was truncated, or the topic was recreated")
        } else if is_in_log {
            format!("the broker refused this offset, though its log now runs from {first} to {last}")
        } else {
            "the leader's log is not the one that was read: the topic was recreated, or restored".into()
        };
        let error = self.error_at(ErrorKind::OUT_OF_RANGE, cause, wanted);
        let position = match self.scope.route.out_of_range {
            _ if is_in_log => LogPosition { offset: wanted, epoch: self.cursor.epoch() },
            OutOfRange::Earliest => start,
            OutOfRange::Latest => end,
            OutOfRange::Stop => return stop_out_of_range(error, env),
        };
        let offset = position.offset;
        env.report(error, format!("reading goes on from {offset}"));
        if offset < wanted || divergence.is_some() {
            self.crashes.forget_from(Offset::new(0));
            return self.reposition(position, PositionCause::OutOfRange, env);
        }
        // Messages that were fetched before retention deleted them are still handled.
        self.enter_epoch(offset, position.epoch, env);
        self.ledger.advance(offset);
        self.forget_vanished(wanted);
        self.cursor.set_moved();
        env.source.emit(Event::Positioned { partition: self.partition(), offset, cause: PositionCause::OutOfRange });
        env.commit_wanted = true;
    }

    /// An unclean leader election has truncated the log, so the offsets from `divergence` on now hold other messages.
    fn recover_from_truncation(&mut self, wanted: Offset, divergence: LogPosition, env: &mut Env) {
        let error = self.truncation(divergence.offset, wanted);
        if self.scope.route.out_of_range == OutOfRange::Stop {
            return stop_out_of_range(error, env);
        }
        self.collect_all_marks(env);
        let offset = self.done_until().min(divergence.offset);
        // With manual offsets, handled messages may be in a buffer that is about to be dropped.
        let mut done = if self.mode.manual().is_some() { OffsetSet::default() } else { self.handled_from(offset) };
        done.remove(divergence.offset..MAX_OFFSET);
        env.report(error, format!("reading goes on from {offset}"));
        self.crashes.forget_from(divergence.offset);
        self.metadata.forget_messages();
        self.restart_at(LogPosition { offset, ..divergence }, done, PositionCause::OutOfRange, env);
    }

    fn truncation(&self, from: Offset, at: Offset) -> ErrorEvent {
        let cause = format!(
            "the log was truncated after a leader election, so the messages that were read from offset {from} on are gone"
        );
        self.error_at(ErrorKind::OUT_OF_RANGE, cause, at)
    }

    /// The log has `epoch` from offset `first` on. If that epoch is new, anything recorded about
    /// those offsets concerned messages that a truncation has removed.
    pub(super) fn enter_epoch(&mut self, first: Offset, epoch: Option<LeaderEpoch>, env: &Env) {
        if !self.cursor.enter_epoch(epoch) {
            return;
        }
        self.mode.given_up().into_iter().for_each(|given_up| given_up.remove(first..MAX_OFFSET));
        self.crashes.forget_from(first);
        self.metadata.set_inherited(None);
        if self.ledger.forget_done_from(first) || !self.retries.within(first..).is_empty() {
            self.metadata.forget_messages();
            self.forget_retries(first..);
            env.report(self.truncation(first, first), "the new messages at those offsets are all handled");
        }
    }

    /// For a recreated topic. The group's commit may be from the old topic, and is replaced.
    pub(crate) fn start_at_zero(&mut self, env: &mut Env) {
        self.metadata.set_origin(env.catalog.origin(self.partition().topic()).unwrap_or_default());
        self.start_at(LogPosition::ZERO, Basis::RecreatedTopic, env);
        self.report_recreated(env);
    }

    fn report_recreated(&self, env: &mut Env) {
        let route = &self.scope.route;
        let error = self.error(ErrorKind::OUT_OF_RANGE, "its topic was deleted and recreated").with_consequence(
            match route.out_of_range {
                _ if route.start_from.is_some() => "start_from is asked again, so reset the offset that it returns",
                OutOfRange::Stop => "the next start reads it from 0",
                OutOfRange::Earliest | OutOfRange::Latest => "reading goes on from 0",
            },
        );
        if route.out_of_range == OutOfRange::Stop { env.report_and_fail(error) } else { env.source.report(error) }
    }
}

fn stop_out_of_range(error: ErrorEvent, env: &mut Env) {
    env.report_and_fail(error.with_consequence("move the group's offset, or change the route's out_of_range()"));
}
