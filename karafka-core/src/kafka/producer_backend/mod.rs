//! The backend to real Kafka: librdkafka producers, and a thread that polls their delivery reports.

mod client;
mod codec;
mod dispatch;
mod limits;
mod serve;
mod settings;
mod topic;
mod transactions;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use self::dispatch::{Dispatcher, Failures};
use self::settings::Settings;
use self::transactions::TransactionalProducers;
use crate::kafka::ffi::spawn_thread;
use crate::kafka::oauth::TokenSource;
use crate::kafka::properties::Properties;
use crate::model::error::KafkaError;
use crate::model::time::after;
use crate::model::wakeup::Wakeup;
use crate::producer::{Producer, ProducerBackend, Receipt, Record, TransactionalBackend, UnownedSends, closed};
use crate::telemetry::events::{ErrorEvent, ErrorKind, Source};

pub(crate) struct KafkaProducerBackend {
    shared: Arc<Shared>,
    unowned: Arc<UnownedSends>,
    transactional: TransactionalProducers,
}

/// What a backend shares with its polling thread.
struct Shared {
    settings: Settings,
    wakeup: Arc<Wakeup>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    dispatcher: Dispatcher,
    closing: Option<Closing>,
    /// Disconnects when the polling thread ends. `None` until that is started.
    ended: Option<Receiver<()>>,
}

struct Closing {
    /// When to give up on records that are still unacknowledged.
    deadline: Instant,
    /// What further sends fail with.
    cause: KafkaError,
}

impl State {
    fn begin_close(&mut self, deadline: Instant, cause: KafkaError) {
        if self.closing.is_none() {
            self.closing = Some(Closing { deadline, cause });
            // Reset the count, so that `close` reports only the failures that closing causes.
            self.dispatcher.failures = None;
        }
    }
}

impl KafkaProducerBackend {
    /// Sends fail while `unawaited_limit` bytes that nobody awaits are unacknowledged.
    pub(crate) fn new(
        properties: Properties,
        tokens: Option<TokenSource>,
        source: Source,
        unawaited_limit: usize,
    ) -> Self {
        let shared = Shared::new(Settings::new(properties, tokens, source.clone(), Arc::default()));
        let report = move |error| {
            let event = ErrorEvent::new(ErrorKind::PRODUCER, error);
            source.report(event.with_consequence("nobody awaited that send and no job owns it, so it is not repeated"));
        };
        Self { shared, unowned: UnownedSends::new(unawaited_limit, report), transactional: Default::default() }
    }

    pub(crate) fn producer(self: &Arc<Self>) -> Producer {
        Producer::with_unowned(Arc::clone(self) as _, Arc::clone(&self.unowned))
    }

    /// Flushes until `deadline`, and fails the records that are left. Returns an error if any record fails meanwhile.
    pub(crate) fn close(&self, deadline: Instant) -> Result<(), KafkaError> {
        let ended = self.shared.begin_close(deadline);
        self.transactional.close(deadline);
        ended.into_iter().for_each(|ended| _ = ended.recv_deadline(deadline));
        self.shared.fail_unacknowledged();
        let Some(Failures { count, topic, error }) = self.shared.change(|state| state.dispatcher.failures.take())
        else {
            return Ok(());
        };
        let records = if count == 1 { "1 record".into() } else { format!("{count} records") };
        Err(error
            .during(format_args!("the stop dropped {records} without an acknowledgement, the first for topic {topic}")))
    }

    /// Closes in the background, once each record is acknowledged or has timed out.
    pub(crate) fn linger(&self) {
        self.shared.begin_close(after(Instant::now(), self.shared.settings.message_timeout));
    }
}

impl Drop for KafkaProducerBackend {
    fn drop(&mut self) {
        self.shared.begin_close(Instant::now());
    }
}

impl ProducerBackend for KafkaProducerBackend {
    fn send(&self, record: Record, receipt: Receipt) {
        self.shared.queue([(record, receipt)]);
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        self.shared.queue(sends);
    }

    fn transactional(&self, id: &str, timeout: Duration) -> Result<Arc<dyn TransactionalBackend>, KafkaError> {
        self.shared.transactional(&self.transactional, id, timeout)
    }
}

/// One app's use of a shared producer. The transactional producers that it makes close with the app.
pub(crate) struct Loan {
    backend: Arc<KafkaProducerBackend>,
    transactional: TransactionalProducers,
}

impl Loan {
    pub(crate) fn of(backend: &Arc<KafkaProducerBackend>) -> Arc<Self> {
        Arc::new(Self { backend: Arc::clone(backend), transactional: Default::default() })
    }

    pub(crate) fn end(&self, deadline: Instant) {
        self.transactional.close(deadline);
    }
}

impl ProducerBackend for Loan {
    fn send(&self, record: Record, receipt: Receipt) {
        self.backend.send(record, receipt);
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        self.backend.send_all(sends);
    }

    fn transactional(&self, id: &str, timeout: Duration) -> Result<Arc<dyn TransactionalBackend>, KafkaError> {
        self.backend.shared.transactional(&self.transactional, id, timeout)
    }
}

impl Shared {
    fn transactional(
        &self,
        among: &TransactionalProducers,
        id: &str,
        timeout: Duration,
    ) -> Result<Arc<dyn TransactionalBackend>, KafkaError> {
        if self.state.lock().closing.is_some() {
            return Err(closed());
        }
        Ok(Arc::new(among.create(&self.settings, id, timeout)?))
    }

    fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self { settings, wakeup: Arc::default(), state: Mutex::default() })
    }

    /// Changes the state under its lock, and then completes the receipts that the change has settled.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (changed, settled) = (change(&mut state), std::mem::take(&mut state.dispatcher.settled));
        drop(state);
        for (receipt, outcome) in settled {
            match outcome {
                Ok((partition, offset)) => receipt.acknowledge(partition, offset),
                Err(error) => receipt.fail(error),
            }
        }
        changed
    }

    fn queue(self: &Arc<Self>, sends: impl IntoIterator<Item = (Record, Receipt)>) {
        let refused = self.change(|state| match self.start(state) {
            Ok(()) => {
                state.dispatcher.queue(sends, self);
                None
            }
            Err(error) => Some((sends, error)),
        });
        if let Some((sends, error)) = refused {
            sends.into_iter().for_each(|(_, receipt)| receipt.fail(error.clone()));
        }
    }

    /// Starts the polling thread, unless it is running. Fails if the backend is closing.
    fn start(self: &Arc<Self>, state: &mut State) -> Result<(), KafkaError> {
        if let Some(closing) = &state.closing {
            return Err(closing.cause.clone());
        }
        if state.ended.is_none() {
            let (shared, (alive, ended)) = (Arc::clone(self), crossbeam_channel::bounded::<()>(0));
            let serve = move || {
                shared.serve();
                drop(alive);
            };
            spawn_thread("karafka-producer", serve)?;
            state.ended = Some(ended);
        }
        Ok(())
    }

    fn begin_close(&self, deadline: Instant) -> Option<Receiver<()>> {
        let mut state = self.state.lock();
        state.begin_close(deadline, closed());
        self.wakeup.wake();
        state.ended.clone()
    }

    fn fail_unacknowledged(&self) {
        let error = closed().advise("no broker acknowledged it in time, though one may have stored it");
        self.change(|state| state.dispatcher.abandon(&error, |_| true));
    }
}
