//! A transactional producer's requests on their way to the broker, and what can befall them.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::driver::{Receipt, Step};
use karafka_core::extension::StepError;
use karafka_core::{ErrorCode, KafkaError, Record};

use super::producer::{Producer, Reply, Request};
use super::{Happening, fenced};
use crate::simulated_cluster::produce::unacknowledged;
use crate::simulated_cluster::{Due, RECONNECT, SimulatedCluster};

/// What [`Harness::fail_next_transaction`](crate::Harness::fail_next_transaction) does to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransactionFault {
    /// Its producer is fenced as it begins, so its sends fail.
    Fenced,
    /// The group refuses its offset, as in a rebalance.
    Refused,
    /// It commits, and the answer comes only when the commit is asked for again.
    AnswerLost,
    /// It commits, and its producer never finds out.
    UnknownButCommitted,
    /// It doesn't commit, and its producer never finds out.
    UnknownAndAborted,
}

/// When a request that gets no answer reaches the broker.
#[derive(Clone, Copy, Debug)]
enum Lands {
    Never,
    Now,
    Late,
}

fn no_answer() -> StepError {
    StepError::Retriable(KafkaError::new(ErrorCode::TIMED_OUT, "the simulated coordinator did not answer"))
}

impl SimulatedCluster {
    /// Takes in what a producer has asked for. A crashed process asks for nothing, not even an abort.
    pub(in crate::simulated_cluster) fn take_request(&mut self, producer: Arc<Producer>, request: Request) {
        let now = self.writer.elapsed();
        let busy_for = producer.state.lock().busy_until.saturating_sub(now);
        match request {
            _ if self.transactions.crashed.contains(&producer.process) => {}
            Request::Send(record, receipt) => self.send_in_transaction(&producer, &record, receipt),
            Request::Step(Step::Begin, reply) => {
                if self.transactions.take_fault(TransactionFault::Fenced) {
                    self.fence(&producer, "is fenced");
                }
                producer.state.lock().failure = None;
                _ = reply.send(Ok(()));
            }
            Request::Step(step, reply) => {
                let (wait, limit) = (busy_for + self.latency(), now + producer.timeout);
                producer.state.lock().busy_until = now + wait;
                self.expect(wait, Happening::Step(producer, step, reply, limit));
            }
            Request::Close if producer.state.lock().committing => {}
            Request::Close => self.expect(busy_for, Happening::Closed(producer)),
        }
    }

    /// One send that fails leaves the transaction no way but an abort.
    fn send_in_transaction(&mut self, producer: &Arc<Producer>, record: &Record, receipt: Receipt) {
        let failure = producer.state.lock().failure.clone();
        let stored = match failure {
            Some(error) => Err(error),
            None if self.conditions.refuses(record) => Err(unacknowledged()),
            None if self.transactions.is_fenced(producer) => Err(fenced()),
            None => self.add_record(producer, record),
        };
        // A job has many sends, and must have a chance of getting them all through.
        let lost = self.chance(self.conditions.failures / 20.0);
        match stored.and_then(|message| if lost { Err(unacknowledged()) } else { Ok(message) }) {
            Ok(message) => {
                let wait = Duration::from_millis(self.random.u64(..=self.conditions.latency));
                self.schedule(wait, Due::Acknowledge(receipt, message.partition(), message.offset()));
            }
            Err(error) => {
                producer.state.lock().failure = Some(error.clone());
                receipt.fail(error);
            }
        }
    }

    pub(super) fn step_arrives(&mut self, producer: Arc<Producer>, step: Step, reply: Reply, limit: Duration) {
        if self.conditions.outage && self.writer.elapsed() < limit {
            return self.expect(RECONNECT, Happening::Step(producer, step, reply, limit));
        }
        let result = self.take_step(&producer, &step);
        if let Err(error) = &result {
            self.writer.note(producer.process, None, format!("a step of a transaction fails: {error}"));
        }
        if matches!(step, Step::Commit) {
            producer.state.lock().committing = matches!(result, Err(StepError::Retriable(_)));
        }
        let wait = self.latency();
        self.expect(wait, Happening::Answer(reply, result));
    }

    fn take_step(&mut self, producer: &Arc<Producer>, step: &Step) -> Result<(), StepError> {
        let state = producer.state.lock();
        match (step, &state.failure) {
            (Step::Offer(_) | Step::Commit, Some(error)) => return Err(StepError::Abortable(error.clone())),
            (Step::Abort, _) if state.committing => return Err(no_answer()),
            _ if state.cut_off || self.conditions.outage => return Err(no_answer()),
            _ => drop(state),
        }

        if matches!(step, Step::Offer(_)) && self.transactions.take_fault(TransactionFault::Refused) {
            return Err(StepError::Abortable(KafkaError::new(ErrorCode::ILLEGAL_GENERATION, "illegal generation")));
        }
        let Some((lands, cut_off)) = self.mishap(producer, step) else { return self.apply(producer, step) };
        if cut_off {
            self.writer.note(producer.process, None, format!("a producer is cut off, and its commit lands: {lands:?}"));
        }
        producer.state.lock().cut_off = cut_off;
        match lands {
            Lands::Never => {}
            Lands::Now => _ = self.apply(producer, step),
            Lands::Late => {
                let wait = Duration::from_millis(self.random.u64(..1500));
                self.expect(wait, Happening::Straggler(Arc::clone(producer), step.clone()));
            }
        }
        Err(no_answer())
    }

    /// If the step is to get no answer: whether it lands, and whether no later one gets any either.
    fn mishap(&mut self, producer: &Producer, step: &Step) -> Option<(Lands, bool)> {
        let first_commit = matches!(step, Step::Commit) && !producer.state.lock().committing;
        let wanted = match self.transactions.faults.front().filter(|_| first_commit) {
            Some(TransactionFault::AnswerLost) => Some((Lands::Now, false)),
            Some(TransactionFault::UnknownButCommitted) => Some((Lands::Now, true)),
            Some(TransactionFault::UnknownAndAborted) => Some((Lands::Never, true)),
            _ => None,
        };
        if wanted.is_some() {
            self.transactions.faults.pop_front();
            return wanted;
        }
        if !self.chance(self.conditions.failures) {
            return None;
        }
        let cut_off = matches!(step, Step::Commit) && self.random.bool();
        // No client can keep a late end out of the next transaction of a producer that goes on.
        let may_be_late = cut_off || matches!(step, Step::Offer(_));
        Some(([Lands::Never, Lands::Now, Lands::Late][self.random.usize(..2 + usize::from(may_be_late))], cut_off))
    }
}
