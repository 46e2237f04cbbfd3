//! A way into a transaction that can be closed. A transaction has one, and so has each job that it may outlast.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

use super::{Producer, ProducerBackend, Receipt, Record};
use crate::model::error::{ErrorCode, KafkaError};

pub(crate) struct Inlet {
    /// `None` once it is closed.
    backend: RwLock<Option<Arc<dyn ProducerBackend>>>,
    is_used: AtomicBool,
}

impl Inlet {
    pub(super) fn new(backend: Arc<dyn ProducerBackend>) -> Arc<Self> {
        Arc::new(Self { backend: RwLock::new(Some(backend)), is_used: AtomicBool::new(false) })
    }

    /// Also returns the producer that sends through it.
    pub(crate) fn to(transaction: &Producer) -> (Arc<Self>, Producer) {
        let inlet = Self::new(Arc::clone(&transaction.backend));
        (Arc::clone(&inlet), transaction.through(inlet))
    }

    /// Makes later sends fail, and lets go of the backend. Returns whether there were any before.
    pub(crate) fn close(&self) -> bool {
        *self.backend.write() = None;
        self.is_used.load(Relaxed)
    }

    /// Gives `sends` back if it is closed.
    fn pass<T>(&self, sends: T, pass: impl FnOnce(&dyn ProducerBackend, T)) -> Option<T> {
        let backend = self.backend.read();
        let Some(backend) = backend.as_deref() else { return Some(sends) };
        self.is_used.store(true, Relaxed);
        pass(backend, sends);
        None
    }
}

impl ProducerBackend for Inlet {
    fn send(&self, record: Record, receipt: Receipt) {
        let refused = self.pass(receipt, |backend, receipt| backend.send(record, receipt));
        refused.into_iter().for_each(|receipt| receipt.fail(transaction_ended()));
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        let refused = if sends.is_empty() { None } else { self.pass(sends, |backend, sends| backend.send_all(sends)) };
        refused.into_iter().flatten().for_each(|(_, receipt)| receipt.fail(transaction_ended()));
    }

    fn refuse(&self, receipt: Receipt, error: KafkaError) {
        let refused = self.pass((receipt, error), |backend, (receipt, error)| backend.refuse(receipt, error));
        refused.into_iter().for_each(|(receipt, error)| receipt.fail(error));
    }
}

fn transaction_ended() -> KafkaError {
    KafkaError::new(ErrorCode::CLOSED, "the transaction of this producer's job is over")
}
