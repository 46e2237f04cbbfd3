//! Transactions on real Kafka. librdkafka's steps block, so each producer has a thread for them.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Shared;
use super::client::Profile;
use super::dispatch::GRACE;
use super::settings::Settings;
use crate::kafka::api::FENCES_ZOMBIES;
use crate::kafka::client::advise;
use crate::kafka::ffi::{NativeProducer, spawn_thread};
use crate::model::error::{ErrorCode, KafkaError};
use crate::producer::{Pending, ProducerBackend, Receipt, Record, Step, StepError, TransactionalBackend, closed};

/// How long an abort waits for in-flight records.
const ABORT_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// A step with its reply channel. `None` tells the thread to end.
type TxnRequest = Option<(Step, oneshot::Sender<Result<(), StepError>>)>;

/// The transactional producers that were made from one app's producer.
#[derive(Default)]
pub(super) struct TransactionalProducers(Mutex<Vec<TxnThreadHandle>>);

struct TxnThreadHandle {
    backend: Weak<Shared>,
    requests: Sender<TxnRequest>,
    /// Disconnects when its thread ends.
    ended: Receiver<()>,
}

impl TxnThreadHandle {
    /// An abandoned producer is not open: it has nothing to abort, and its thread may never end.
    fn is_open(&self) -> bool {
        self.backend.upgrade().is_some_and(|backend| backend.state.lock().closing.is_none())
    }
}

impl TransactionalProducers {
    /// Creates a producer with the app's settings, whose transactions time out after `limit`.
    pub(super) fn create(&self, parent: &Settings, id: &str, limit: Duration) -> Result<KafkaTransactions, KafkaError> {
        let (generation, properties) = (parent.app.generation(), parent.properties.clone().transactional(id, limit));
        let properties = if parent.app.any_compressed() { properties.with_room_for_any_record() } else { properties };
        let Settings { tokens, source, app, .. } = parent;
        let backend = Shared::new(Settings::new(properties, tokens.clone(), source.clone(), Arc::clone(app)));
        let client = backend.change(|state| {
            let client = Arc::clone(&state.dispatcher.client(Profile::Configured, &backend)?.native);
            backend.start(state).map(|()| client)
        })?;
        let ((requests, received), (alive, ended)) = (crossbeam_channel::unbounded(), crossbeam_channel::bounded(0));
        let thread = TxnThread { client, backend: Arc::clone(&backend), limit, generation };
        spawn_thread("karafka-transactions", move || thread.serve(&received, alive))?;
        let mut all = self.0.lock();
        all.retain(TxnThreadHandle::is_open);
        all.push(TxnThreadHandle { backend: Arc::downgrade(&backend), requests: requests.clone(), ended });
        Ok(KafkaTransactions { backend, requests, limit })
    }

    /// Aborts open transactions, which would otherwise block `read_committed` consumers until they time out.
    pub(super) fn close(&self, deadline: Instant) {
        let all = std::mem::take(&mut *self.0.lock());
        all.iter().for_each(|thread| _ = thread.requests.send(None));
        all.iter().filter(|thread| thread.is_open()).for_each(|thread| _ = thread.ended.recv_deadline(deadline));
    }
}

pub(super) struct KafkaTransactions {
    backend: Arc<Shared>,
    requests: Sender<TxnRequest>,
    limit: Duration,
}

impl ProducerBackend for KafkaTransactions {
    fn send(&self, record: Record, receipt: Receipt) {
        self.backend.queue([(record, receipt)]);
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        self.backend.queue(sends);
    }
}

impl TransactionalBackend for KafkaTransactions {
    fn take(&self, step: Step) -> Pending<Result<(), StepError>> {
        let (reply, outcome) = oneshot::channel();
        // librdkafka caches the group coordinator, and waits for that broker for ever if it has left the cluster.
        // Replacing the producer early recovers sooner than waiting for the transaction's timeout.
        let timeout = if matches!(step, Step::Offer(_)) { self.limit / 3 } else { self.limit + ABORT_FLUSH_TIMEOUT };
        // If the thread has ended, the reply is dropped.
        let _ = self.requests.send(Some((step, reply)));
        let (backend, timeout) = (Arc::clone(&self.backend), timeout + GRACE);
        Box::pin(async move {
            if let Ok(outcome) = tokio::time::timeout(timeout, outcome).await {
                return outcome.unwrap_or_else(|_| Err(StepError::Fatal(closed())));
            }
            // Some of librdkafka's waits ignore the timeout that it is given. The thread is left behind.
            let why = format!("librdkafka has not finished a step of the transaction within {timeout:?}");
            let error = KafkaError::new(ErrorCode::TIMED_OUT, why);
            // The idle transactional producers have cached the same coordinator.
            backend.settings.app.retire_transactional_producers();
            backend.abandon_client(Profile::Configured, error.clone());
            Err(StepError::Fatal(error))
        })
    }
}

impl Drop for KafkaTransactions {
    fn drop(&mut self) {
        let _ = self.requests.send(None);
    }
}

struct TxnThread {
    backend: Arc<Shared>,
    client: Arc<NativeProducer>,
    limit: Duration,
    /// The [generation](super::settings::AppProducers::generation) in which this producer was created.
    generation: u64,
}

impl Drop for TxnThread {
    fn drop(&mut self) {
        self.backend.begin_close(Instant::now());
    }
}

impl TxnThread {
    fn serve(self, requests: &Receiver<TxnRequest>, alive: Sender<()>) {
        let mut open = false;
        while let Ok(Some((step, reply))) = requests.recv() {
            let result = self.take(&step);
            open = match step {
                Step::Begin => result.is_ok(),
                Step::Commit | Step::Abort => result.is_err(),
                Step::Init | Step::Offer(_) => open,
            };
            let _ = reply.send(result);
        }
        if open {
            let _ = self.take(&Step::Abort);
        }
        self.backend.begin_close(Instant::now());
        drop(alive);
    }

    /// librdkafka keeps its sequence numbers after an abort, so a gap in them would fail the next transaction too.
    fn is_retired(&self) -> bool {
        let has_gap = self.backend.change(|state| state.dispatcher.clients.iter().any(|it| it.has_sequence_gap));
        has_gap || self.backend.settings.app.generation() != self.generation
    }

    /// The brokers of one cluster may differ, so this looks at the request that carries the offsets too.
    fn check_fencing(&self) -> Result<(), StepError> {
        if self.client.handle().notes().lock().sent.values().all(|version| *version >= FENCES_ZOMBIES) {
            return Ok(());
        }
        let why =
            "transactions need Kafka 2.5 or later: this broker would let a member that has lost its partitions commit";
        Err(StepError::Fatal(KafkaError::new(ErrorCode::UNSUPPORTED_FEATURE, why)))
    }

    fn take(&self, step: &Step) -> Result<(), StepError> {
        let properties = &self.backend.settings.properties;
        if matches!(step, Step::Begin) && self.is_retired() {
            let why = "this producer must be replaced, because the broker rejected a record or another producer hung";
            return Err(StepError::Fatal(KafkaError::new(ErrorCode::CLOSED, why)));
        }
        if matches!(step, Step::Begin) {
            self.client.handle().notes().lock().transaction_error = None;
        }
        if matches!(step, Step::Abort) {
            self.backend.change(|state| state.dispatcher.fail_waiting(&closed(), |_, _| true));
            // Flush first. During an AddPartitionsToTxn, librdkafka may abort a transaction that the broker hasn't
            // begun, which is fatal, or leave open one that it has.
            let deadline = Instant::now() + ABORT_FLUSH_TIMEOUT;
            while !self.backend.change(|state| state.dispatcher.is_idle()) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.client.take(step, self.limit).and_then(|()| self.check_fencing()).map_err(|error| match error {
            // librdkafka would reuse the producer after an abort, though the timed-out TxnOffsetCommit may still
            // arrive.
            StepError::Abortable(error) if matches!(step, Step::Offer(_)) && error.code().means_no_answer() => {
                StepError::Retriable(advise(error, properties))
            }
            StepError::Retriable(error) => StepError::Retriable(advise(error, properties)),
            StepError::Abortable(error) => StepError::Abortable(advise(error, properties)),
            StepError::Fatal(error) => StepError::Fatal(advise(error, properties)),
        })
    }
}
