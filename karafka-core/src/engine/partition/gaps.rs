//! When the log doesn't have what is to be read: it is gone, or damaged, or its topic is a new one.

use super::Owned;
use crate::engine::env::Env;
use crate::error::KafkaError;
use crate::events::{ErrorKind, Event, PositionCause};
use crate::message::Offset;
use crate::routing::OutOfRange;
use crate::run_error::RunError;

impl Owned {
    pub(super) fn apply_range_policy(&mut self, wanted: Offset, start: Offset, end: Offset, env: &mut Env) {
        let cause = match () {
            () if wanted < start => format!(
                "the log starts at {start}, so the {} offsets from {wanted} are gone unread",
                start.since(wanted)
            ),
            () if wanted > end => {
                format!("the log runs only from {start} to {end}: it was truncated, or the topic was made anew")
            }
            () => format!("the broker refused this offset, though its log now runs from {start} to {end}"),
        };
        let error = self.error(ErrorKind::OUT_OF_RANGE, cause).with_offset(wanted);
        let offset = match self.scope.route.out_of_range {
            _ if (start..=end).contains(&wanted) => wanted,
            OutOfRange::Earliest => start,
            OutOfRange::Latest => end,
            OutOfRange::Stop => {
                let error = error.with_consequence("move the group's offset, or change the route's out_of_range()");
                env.source.report(error.clone());
                return env.fail(RunError::Fatal(error));
            }
        };
        env.source.report(error.with_consequence(format!("reading goes on from {offset}")));
        env.commit_wanted = true;
        if offset < wanted {
            return self.reposition(offset, PositionCause::OutOfRange, env);
        }
        // What was fetched before it was deleted is still handled.
        self.ledger.advance(offset);
        self.forget_vanished(wanted);
        self.moved = true;
        env.source.emit(Event::Positioned { partition: self.partition(), offset, cause: PositionCause::OutOfRange });
    }

    /// For a topic that was made anew. The group's commit may be from the old one, and is replaced.
    pub(in crate::engine) fn start_at_zero(&mut self, env: &mut Env) {
        self.start_at(Some(Offset::new(0)), PositionCause::OutOfRange, env);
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
