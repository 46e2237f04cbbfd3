//! The app's end of a simulated transactional producer.

use std::sync::Arc;
use std::time::Duration;

use karafka_core::driver::{ProducerBackend, Receipt, Step, TransactionalBackend};
use karafka_core::extension::{Pending, StepError};
use karafka_core::{ErrorCode, KafkaError, Record};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::simulated_cluster::produce::Outbox;

pub(in crate::simulated_cluster) type Reply = oneshot::Sender<Result<(), StepError>>;

pub(in crate::simulated_cluster) enum Request {
    Send(Record, Receipt),
    Step(Step, Reply),
    Close,
}

pub(in crate::simulated_cluster) struct Producer {
    pub(super) process: u32,
    pub(super) id: String,
    pub(super) timeout: Duration,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) epoch: u64,
    /// Why its transaction can only be aborted.
    pub(super) failure: Option<KafkaError>,
    /// A commit has had no answer. librdkafka then takes no other step.
    pub(super) committing: bool,
    /// None of its steps is answered any more.
    pub(super) cut_off: bool,
    /// When its last step reaches the broker.
    pub(super) busy_until: Duration,
}

impl Producer {
    pub(in crate::simulated_cluster) fn backend(
        outbox: &Arc<Outbox>,
        process: u32,
        id: &str,
        timeout: Duration,
    ) -> Arc<dyn TransactionalBackend> {
        let producer = Arc::new(Self { process, id: id.to_owned(), timeout, state: Mutex::default() });
        Arc::new(Handle { producer, outbox: Arc::clone(outbox) })
    }
}

struct Handle {
    producer: Arc<Producer>,
    outbox: Arc<Outbox>,
}

impl ProducerBackend for Handle {
    fn send(&self, record: Record, receipt: Receipt) {
        self.outbox.request(&self.producer, Request::Send(record, receipt));
    }
}

impl TransactionalBackend for Handle {
    fn take(&self, step: Step) -> Pending<Result<(), StepError>> {
        let (reply, outcome) = oneshot::channel();
        self.outbox.request(&self.producer, Request::Step(step, reply));
        let gone = |_| Err(StepError::Fatal(KafkaError::new(ErrorCode::CLOSED, "the process has crashed")));
        Box::pin(async move { outcome.await.unwrap_or_else(gone) })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.outbox.request(&self.producer, Request::Close);
    }
}
