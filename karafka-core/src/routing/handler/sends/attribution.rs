//! Decides which message a failed send belongs to.

use std::ops::RangeInclusive;
use std::time::Duration;

use parking_lot::Mutex;

use super::state::Loss;

use crate::model::failure::{Failure, FailureKind};
use crate::model::message::Offset;
use crate::producer::{Uncommitted, is_collateral, is_refusal, may_be_collateral};
use crate::routing::handler::{Job, JobOutcome};

/// A range with a message whose invalid record failed a whole produce batch. A per-message handler gets these
/// messages one round trip at a time, which reveals the culprit.
#[derive(Default)]
pub(in crate::routing::handler) struct Suspects(Mutex<Option<RangeInclusive<Offset>>>);

impl Suspects {
    pub(super) fn lead(&self, job: &Job) -> bool {
        job.span.as_ref().is_some_and(|span| self.0.lock().as_ref().is_some_and(|range| range.contains(span.start())))
    }

    fn add(&self, span: &RangeInclusive<Offset>) {
        let mut suspects = self.0.lock();
        // Another lane's suspects may still be running.
        let other = suspects.take().filter(|other| other.end() >= span.start()).unwrap_or_else(|| span.clone());
        *suspects = Some(*other.start().min(span.start())..=*other.end().max(span.end()));
    }
}

/// The outcome of a job with a failed send. The handler's own failure stands, unless the send belongs to an earlier
/// message. `is_the_jobs` is false if an earlier job of the lane made the send.
pub(super) fn attribute(job: &Job, loss: &Loss, is_the_jobs: bool, outcome: JobOutcome) -> JobOutcome {
    let returned = job.returned();
    let index = Some(loss.index).filter(|index| is_the_jobs && *index <= returned);
    let calls = returned + usize::from(outcome.result.is_err());
    // A transaction that breaks down is no message's fault, and spends no attempt.
    let is_transactions = job.producer.get().is_some() && !is_refusal(&loss.error);
    let is_earlier = index.is_some_and(|index| index < returned) && !is_collateral(&loss.error) && !is_transactions;
    if outcome.failure().is_some_and(|own| !is_earlier || own.kind() == FailureKind::Fatal) {
        return outcome;
    }
    if is_transactions {
        return JobOutcome::uncommitted(Uncommitted::Aborted(loss.error.clone().during("one of its records failed")));
    }
    job.send_failed_at.get_or_init(|| index.unwrap_or_else(|| job.handled()));
    let is_unclear = job.scope.route.handler.is_per_message() && calls > 1 && may_be_collateral(&loss.error);
    let failure = match job.span.as_ref().filter(|_| is_unclear && index.is_some()) {
        Some(span) => {
            job.scope.suspects.add(span);
            Failure::retry_after(Duration::ZERO)
        }
        None => failure(loss),
    };
    JobOutcome { result: Err(failure), ..outcome }
}

pub(super) fn failure(loss: &Loss) -> Failure {
    loss.error.clone().during("a send that the handler did not await has failed").into()
}
