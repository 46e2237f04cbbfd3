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
use crate::client::advise;
use crate::error::{ErrorCode, KafkaError};
use crate::native::NativeProducer;
use crate::producer::{Outlet, Pending, Receipt, Record, Step, StepError, TransactionalOutlet, closed};

/// How long an abort waits for records that are on their way.
const SETTLING: Duration = Duration::from_secs(1);

/// A step and who awaits it, or else the order to end.
type Order = Option<(Step, oneshot::Sender<Result<(), StepError>>)>;

/// The transactional producers that were made from one app's producer.
#[derive(Default)]
pub(super) struct Offspring(Mutex<Vec<Child>>);

struct Child {
    outlet: Weak<Shared>,
    orders: Sender<Order>,
    /// Disconnects when its thread ends.
    ended: Receiver<()>,
}

impl Child {
    /// One that has been given up on has nothing to abort, and its thread may never end.
    fn is_open(&self) -> bool {
        self.outlet.upgrade().is_some_and(|outlet| outlet.state.lock().closing.is_none())
    }
}

impl Offspring {
    /// A producer like the app's, for transactions that may be open for `limit`.
    pub(super) fn make(&self, parent: &Settings, id: &str, limit: Duration) -> Result<KafkaTransactions, KafkaError> {
        let (generation, properties) = (parent.family.generation(), parent.properties.clone().transactional(id, limit));
        let properties =
            if parent.family.limits.any_compressed() { properties.with_room_for_any_record() } else { properties };
        let Settings { tokens, source, family, .. } = parent;
        let outlet = Shared::new(Settings::new(properties, tokens.clone(), source.clone(), Arc::clone(family)));
        let client = outlet.change(|state| {
            let client = Arc::clone(&state.dispatcher.client(Profile::Configured, &outlet)?.native);
            outlet.start(state).map(|()| client)
        })?;
        let ((orders, to_do), (alive, ended)) = (crossbeam_channel::unbounded(), crossbeam_channel::bounded(0));
        let stepper = Stepper { client, outlet: Arc::clone(&outlet), limit, generation };
        std::thread::Builder::new()
            .name("karafka-transactions".into())
            .spawn(move || stepper.serve(&to_do, alive))
            .map_err(|error| KafkaError::new(ErrorCode::FAILED, format!("cannot start a thread: {error}")))?;
        let mut all = self.0.lock();
        all.retain(Child::is_open);
        all.push(Child { outlet: Arc::downgrade(&outlet), orders: orders.clone(), ended });
        Ok(KafkaTransactions { outlet, orders, limit })
    }

    /// A transaction that is left open holds its topics' readers back until it times out.
    pub(super) fn close(&self, deadline: Instant) {
        let all = std::mem::take(&mut *self.0.lock());
        all.iter().for_each(|child| _ = child.orders.send(None));
        all.iter().filter(|child| child.is_open()).for_each(|child| _ = child.ended.recv_deadline(deadline));
    }
}

pub(super) struct KafkaTransactions {
    outlet: Arc<Shared>,
    orders: Sender<Order>,
    limit: Duration,
}

impl Outlet for KafkaTransactions {
    fn send(&self, record: Record, receipt: Receipt) {
        self.outlet.queue([(record, receipt)]);
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        self.outlet.queue(sends);
    }
}

impl TransactionalOutlet for KafkaTransactions {
    fn take(&self, step: Step) -> Pending<Result<(), StepError>> {
        let (reply, outcome) = oneshot::channel();
        // librdkafka remembers the group's coordinator, and waits for that broker for ever if it has
        // left the cluster. A new producer gets further sooner than a wait for the full timeout.
        let patience = if matches!(step, Step::Offer(_)) { self.limit / 3 } else { self.limit + SETTLING };
        // If the thread has ended, the reply is dropped.
        let _ = self.orders.send(Some((step, reply)));
        let (outlet, patience) = (Arc::clone(&self.outlet), patience + GRACE);
        Box::pin(async move {
            if let Ok(outcome) = tokio::time::timeout(patience, outcome).await {
                return outcome.unwrap_or_else(|_| Err(StepError::Fatal(closed())));
            }
            // Some of librdkafka's waits ignore the timeout that it is given. The thread is left behind.
            let why = format!("librdkafka has not finished a step of the transaction within {patience:?}");
            let error = KafkaError::new(ErrorCode::TIMED_OUT, why);
            // The idle ones remember the same coordinator.
            outlet.settings.family.retire_transactional_producers();
            outlet.give_up_on(Profile::Configured, error.clone());
            Err(StepError::Fatal(error))
        })
    }
}

impl Drop for KafkaTransactions {
    fn drop(&mut self) {
        let _ = self.orders.send(None);
    }
}

struct Stepper {
    outlet: Arc<Shared>,
    client: Arc<NativeProducer>,
    limit: Duration,
    /// Its family's, when this producer was made.
    generation: u64,
}

impl Drop for Stepper {
    fn drop(&mut self) {
        self.outlet.begin_close(Instant::now());
    }
}

impl Stepper {
    fn serve(self, orders: &Receiver<Order>, alive: Sender<()>) {
        let mut open = false;
        while let Ok(Some((step, reply))) = orders.recv() {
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
        self.outlet.begin_close(Instant::now());
        drop(alive);
    }

    /// librdkafka doesn't renumber after an abort, so a gap would fail the next transaction too.
    fn is_retired(&self) -> bool {
        let has_gap = self.outlet.change(|state| state.dispatcher.clients().iter().any(|it| it.has_sequence_gap));
        has_gap || self.outlet.settings.family.generation() != self.generation
    }

    fn take(&self, step: &Step) -> Result<(), StepError> {
        let properties = &self.outlet.settings.properties;
        if matches!(step, Step::Begin) && self.is_retired() {
            let why = "this producer must be replaced, after a refused record or another producer's hang";
            return Err(StepError::Fatal(KafkaError::new(ErrorCode::CLOSED, why)));
        }
        if matches!(step, Step::Abort) {
            self.outlet.change(|state| state.dispatcher.fail_waiting(&closed(), |_, _| true));
            // While a partition is being added, librdkafka may end a transaction that the broker
            // hasn't begun, which is fatal, or leave open one that it has.
            let deadline = Instant::now() + SETTLING;
            while !self.outlet.change(|state| state.dispatcher.is_idle()) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.client.take(step, self.limit).map_err(|error| match error {
            // librdkafka would go on after an abort, though the request may yet reach the group.
            StepError::Abortable(error) if matches!(step, Step::Offer(_)) && error.code().means_no_answer() => {
                StepError::Retriable(advise(error, properties))
            }
            StepError::Retriable(error) => StepError::Retriable(advise(error, properties)),
            StepError::Abortable(error) => StepError::Abortable(advise(error, properties)),
            StepError::Fatal(error) => StepError::Fatal(advise(error, properties)),
        })
    }
}
