//! Transactions on real Kafka. librdkafka's steps block, so each producer has a thread for them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::KafkaOutlet;
use crate::error::{ErrorCode, KafkaError};
use crate::native::NativeProducer;
use crate::producer::{Outlet, Pending, Receipt, Record, Step, StepError, TransactionalOutlet, closed};

/// How long an abort waits for records that are on their way.
const SETTLING: Duration = Duration::from_secs(1);

/// A step and who awaits it, or else the order to end.
type Order = Option<(Step, oneshot::Sender<Result<(), StepError>>)>;

/// The transactional producers that were made from one app's producer.
#[derive(Default)]
pub(super) struct Offspring(Mutex<Vec<(Sender<Order>, Receiver<()>)>>);

impl Offspring {
    /// `outlet` has a transactional id, and `limit` is its transactions' timeout.
    pub(super) fn adopt(&self, outlet: KafkaOutlet, limit: Duration) -> Result<KafkaTransactions, KafkaError> {
        let (outlet, (orders, to_do), (alive, ended)) =
            (Arc::new(outlet), crossbeam_channel::unbounded(), crossbeam_channel::bounded(0));
        let stepper = Stepper { client: outlet.client()?, outlet: Arc::clone(&outlet), limit };
        std::thread::Builder::new()
            .name("karafka-transactions".into())
            .spawn(move || stepper.serve(&to_do, alive))
            .map_err(|error| KafkaError::new(ErrorCode::FAILED, format!("cannot start a thread: {error}")))?;
        let mut all = self.0.lock();
        all.retain(|(_, ended)| ended.try_recv() != Err(TryRecvError::Disconnected));
        all.push((orders.clone(), ended));
        Ok(KafkaTransactions { outlet, orders })
    }

    /// A transaction that is left open holds its topics' readers back until it times out.
    pub(super) fn close(&self, deadline: Instant) {
        let all = std::mem::take(&mut *self.0.lock());
        all.iter().for_each(|(orders, _)| _ = orders.send(None));
        all.iter().for_each(|(_, ended)| _ = ended.recv_deadline(deadline));
    }
}

pub(super) struct KafkaTransactions {
    outlet: Arc<KafkaOutlet>,
    orders: Sender<Order>,
}

impl Outlet for KafkaTransactions {
    fn send(&self, record: Record, receipt: Receipt) {
        self.outlet.send(record, receipt);
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        self.outlet.send_all(sends);
    }
}

impl TransactionalOutlet for KafkaTransactions {
    fn take(&self, step: Step) -> Pending<Result<(), StepError>> {
        let (reply, outcome) = oneshot::channel();
        // If the thread has ended, the reply is dropped.
        let _ = self.orders.send(Some((step, reply)));
        Box::pin(async { outcome.await.unwrap_or_else(|_| Err(StepError::Fatal(closed()))) })
    }
}

impl Drop for KafkaTransactions {
    fn drop(&mut self) {
        let _ = self.orders.send(None);
    }
}

struct Stepper {
    outlet: Arc<KafkaOutlet>,
    /// After a fatal error the outlet makes another client, which must not be taken for this one.
    client: Arc<NativeProducer>,
    limit: Duration,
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
        self.outlet.close(Instant::now());
        drop(alive);
    }

    fn take(&self, step: &Step) -> Result<(), StepError> {
        if matches!(step, Step::Abort) {
            self.outlet.discard_overflow();
            // While a partition is being added, librdkafka may end a transaction that the broker
            // hasn't begun, which is fatal, or leave open one that it has.
            let deadline = Instant::now() + SETTLING;
            while self.client.outstanding() > 0 && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.client.take(step, self.limit).map_err(|error| match self.outlet.explain(error) {
            // librdkafka would go on after an abort, though the request may yet reach the group.
            StepError::Abortable(error) if matches!(step, Step::Offer(_)) && error.code().means_no_answer() => {
                StepError::Retriable(error)
            }
            other => other,
        })
    }
}
