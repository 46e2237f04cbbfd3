//! Replacing a client that can't go on: one that has abandoned its membership, or whose topic was recreated.
//!
//! librdkafka remembers each partition's leader epoch for as long as the client lives. A new topic's
//! epochs begin again at 0, so it takes them for stale news and never fetches. Only a new client helps.

use std::time::{Duration, Instant};

use super::revocation::Change;
use super::{Connection, REWIND, StaleRequests};
use crate::error::{ErrorCode, KafkaError};
use crate::message::{Commit, Offset, TopicPartition};
use crate::protocol::{Answers, Notice, RequestId};

/// The longest that a stop waits to learn what has become of its topics.
const LAST_LOOK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Renewal {
    /// The partitions are to be finished with first.
    Wanted,
    Due,
}

impl Connection {
    pub(super) fn prepare_renewal(&mut self) {
        if self.renewal == Some(Renewal::Wanted) && self.revocation.is_none() {
            self.finish_with_all(Change::Renewal);
        }
    }

    pub(crate) fn must_be_replaced(&self) -> bool {
        self.renewal == Some(Renewal::Due) && self.replace_at <= Instant::now()
    }

    /// What the connection that replaces this one must be [told](Self::succeed). The group may not
    /// have heard of this one's leaving by then.
    pub(crate) fn bequest(&self) -> StaleRequests {
        let mut stale = self.stale_requests;
        if self.renewal.is_some() {
            stale.disturbed(Instant::now());
        }
        stale
    }

    pub(crate) fn succeed(&mut self, stale_requests: StaleRequests) {
        self.stale_requests = stale_requests;
    }

    /// If the connection must now be replaced: its last word on every request, and on its topics.
    pub(crate) fn retire(&mut self) -> Option<Vec<Notice>> {
        self.must_be_replaced().then_some(())?;
        let group = self.settings.group.consumer_group();
        let why = if self.is_overtaken() { "it lost its place in the group" } else { "a topic was recreated" };
        tracing::info!(target: "karafka", group, "connecting again, as {why}");
        let error = KafkaError::new(ErrorCode::CLOSED, format!("the client was replaced, as {why}"));
        let failure = |request| Notice::Answer { request: RequestId(request), result: Err(error.clone()) };
        // The new client won't know which topics these were.
        let mut last = if self.is_overtaken() { Vec::new() } else { self.look_back(Instant::now() + 4 * LAST_LOOK) };
        last.extend(self.notices.drain(..).filter(|notice| matches!(notice, Notice::Answer { .. })));
        last.extend(std::mem::take(&mut self.unanswered).into_iter().map(failure));
        Some(last)
    }

    /// Looks at the topics once more after the last commits. One that went to a topic that was made
    /// anew would make the next owner skip messages, and is replaced. Returns the errors that say so,
    /// and the answers that came meanwhile.
    pub(crate) fn look_back(&mut self, deadline: Instant) -> Vec<Notice> {
        let share = |parts| Instant::now() + deadline.saturating_duration_since(Instant::now()) / parts;
        let (mut remade, mut last) = (Vec::new(), Vec::new());
        if self.outage.is_none() && self.survey_now() {
            let is_over = |connection: &Self| connection.outage.is_some() || !connection.is_surveying();
            self.serve_noting(share(4).min(Instant::now() + LAST_LOOK), is_over, |notice| match notice {
                Notice::Remade(partitions) => remade.extend(partitions),
                Notice::Answer { .. } => last.push(notice),
                _ => {}
            });
        }
        if remade.is_empty() {
            return last;
        }
        let start = |partition: &TopicPartition| (partition.clone(), Commit::new(Offset::new(0)));
        self.commit(REWIND, &remade.iter().map(start).collect::<Vec<_>>());
        let mut answer = Err(KafkaError::new(ErrorCode::TIMED_OUT, "the broker did not answer"));
        let is_over = |connection: &Self| connection.commit_in_flight.is_none();
        self.serve_noting(share(2), is_over, |notice| match notice {
            Notice::Answer { request: RequestId(REWIND), result } => answer = result,
            Notice::Answer { .. } => last.push(notice),
            _ => {}
        });
        let answers = Answers::new(answer);
        let report = |partition| {
            let error = KafkaError::new(ErrorCode::OFFSET_OUT_OF_RANGE, "its topic was deleted and made anew");
            let error = match answers.of(&partition) {
                Ok(_) => error.advise("the next owner reads it from 0"),
                Err(why) => {
                    error.advise(format_args!("reset the group's offset, which could not be moved to 0: {why}"))
                }
            };
            Notice::Error { error, partition: Some(partition) }
        };
        last.into_iter().chain(remade.into_iter().map(report)).collect()
    }
}
