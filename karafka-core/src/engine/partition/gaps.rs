//! When the log doesn't have what is to be read: it is gone, truncated or damaged, or its topic is a new one.

use super::Owned;
use super::position::LogPosition;
use crate::engine::env::Env;
use crate::engine::offset_set::OffsetSet;
use crate::error::KafkaError;
use crate::events::{ErrorEvent, ErrorKind, Event, PositionCause};
use crate::message::{LeaderEpoch, Offset};
use crate::protocol::Divergence;
use crate::routing::OutOfRange;
use crate::run_error::RunError;

const FOR_EVER: Offset = Offset::new(i64::MAX);

impl Owned {
    /// The broker has refused to go on from `wanted`, and its log now runs from `start` to `end`.
    pub(super) fn recover_position(
        &mut self,
        wanted: Offset,
        divergence: Option<Divergence>,
        start: LogPosition,
        end: LogPosition,
        env: &mut Env,
    ) {
        // A log that is shorter without an election since is that of another topic.
        if let Some(Divergence::At { offset, epoch }) = divergence.filter(|_| end.epoch > self.epoch) {
            return self.go_on_from_divergence(wanted, LogPosition { offset, epoch: Some(epoch) }, env);
        }
        let (first, last) = (start.offset, end.offset);
        let is_in_log = divergence.is_none() && (first..=last).contains(&wanted);
        let cause = match () {
            () if wanted < first => format!(
                "the log starts at {first}, so the {} offsets from {wanted} are gone unread",
                first.since(wanted)
            ),
            () if wanted > last => {
                format!("the log runs only from {first} to {last}: it was truncated, or the topic was made anew")
            }
            () if is_in_log => {
                format!("the broker refused this offset, though its log now runs from {first} to {last}")
            }
            () => "the leader's log is not the one that was read: the topic was made anew, or restored".into(),
        };
        let error = self.error(ErrorKind::OUT_OF_RANGE, cause).with_offset(wanted);
        let position = match self.scope.route.out_of_range {
            _ if is_in_log => LogPosition { offset: wanted, epoch: self.epoch },
            OutOfRange::Earliest => start,
            OutOfRange::Latest => end,
            OutOfRange::Stop => return self.stop_out_of_range(error, env),
        };
        let offset = position.offset;
        env.source.report(error.with_consequence(format!("reading goes on from {offset}")));
        env.commit_wanted = true;
        if offset < wanted || divergence.is_some() {
            self.crashes.forget_from(Offset::new(0));
            return self.reposition(position, PositionCause::OutOfRange, env);
        }
        // What was fetched before it was deleted is still handled.
        self.enter_epoch(offset, position.epoch, env);
        self.ledger.advance(offset);
        self.forget_vanished(wanted);
        self.moved = true;
        env.source.emit(Event::Positioned { partition: self.partition(), offset, cause: PositionCause::OutOfRange });
    }

    fn stop_out_of_range(&self, error: ErrorEvent, env: &mut Env) {
        let error = error.with_consequence("move the group's offset, or change the route's out_of_range()");
        env.source.report(error.clone());
        env.fail(RunError::Fatal(error));
    }

    /// An unclean election has cut the log back, and any offset from there on now holds another message.
    fn go_on_from_divergence(&mut self, wanted: Offset, divergence: LogPosition, env: &mut Env) {
        let error = self.truncation(divergence.offset).with_offset(wanted);
        if self.scope.route.out_of_range == OutOfRange::Stop {
            return self.stop_out_of_range(error, env);
        }
        self.harvest(env);
        let (offset, mut done) = (self.done_until().min(divergence.offset), OffsetSet::default());
        // Under manual offsets, what was handled may have been in a buffer that is now dropped.
        done.extend(self.ledger.done_ranges(offset).filter(|_| !self.scope.route.manual_offsets));
        done.remove(divergence.offset..FOR_EVER);
        env.source.report(error.with_consequence(format!("reading goes on from {offset}")));
        env.commit_wanted = true;
        self.crashes.forget_from(divergence.offset);
        self.progress.forget();
        self.restart_at(LogPosition { offset, ..divergence }, done, PositionCause::OutOfRange, env);
    }

    fn truncation(&self, offset: Offset) -> ErrorEvent {
        let cause = format!(
            "the log was truncated after a leader election, so the messages that were read from offset {offset} on are gone"
        );
        self.error(ErrorKind::OUT_OF_RANGE, cause)
    }

    /// The log is of `epoch` from `first` on. If that is later than any that was read, then whatever
    /// is known of those offsets was about messages that a truncation has removed.
    pub(super) fn enter_epoch(&mut self, first: Offset, epoch: Option<LeaderEpoch>, env: &Env) {
        if epoch <= self.epoch || std::mem::replace(&mut self.epoch, epoch).is_none() {
            return;
        }
        let failed = self.troubles.within(first..FOR_EVER);
        self.given_up.remove(first..FOR_EVER);
        self.crashes.forget_from(first);
        self.progress.inherited = None;
        if self.ledger.forget_done_from(first) || !failed.is_empty() {
            self.progress.forget();
            failed.into_iter().for_each(|offset| self.forget_trouble(offset));
            let error = self.truncation(first).with_offset(first);
            env.source.report(error.with_consequence("those that now have their offsets are all handled"));
        }
    }

    /// For a topic that was made anew. The group's commit may be from the old one, and is replaced.
    pub(in crate::engine) fn start_at_zero(&mut self, env: &mut Env) {
        self.progress.set_origin(env.catalog.origin(self.partition().topic()).unwrap_or_default());
        self.start_at(LogPosition { offset: Offset::new(0), epoch: None }, PositionCause::OutOfRange, env);
        self.report_recreated(env);
    }

    pub(super) fn report_recreated(&self, env: &mut Env) {
        let (route, error) =
            (&self.scope.route, self.error(ErrorKind::OUT_OF_RANGE, "its topic was deleted and made anew"));
        let error = error.with_consequence(match route.out_of_range {
            _ if route.start_from.is_some() => "start_from is asked again, so correct the offset that it has",
            OutOfRange::Stop => "the next start reads it from 0",
            OutOfRange::Earliest | OutOfRange::Latest => "reading goes on from 0",
        });
        env.source.report(error.clone());
        if route.out_of_range == OutOfRange::Stop {
            env.fail(RunError::Fatal(error));
        }
    }

    /// The client tries the batch again by itself.
    pub(in crate::engine) fn met_bad_batch(&mut self, error: &KafkaError, env: &Env) {
        if self.bad_batch.replace(error.to_string()).is_none() {
            env.source.report(self.error(ErrorKind::STUCK, error.clone()).with_offset(self.ledger.frontier()));
        }
    }
}
