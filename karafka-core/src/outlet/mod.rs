//! The outlet to real Kafka: librdkafka producers, and a thread that serves their reports.

mod affinity;
mod client;
mod codec;
mod dispatch;
mod limits;
mod serve;
mod settings;
mod topic;
mod transactions;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

use self::dispatch::{Dispatcher, Failures};
use self::settings::Settings;
use self::transactions::Offspring;
use crate::doorbell::Doorbell;
use crate::error::{ErrorCode, KafkaError};
use crate::events::{ErrorEvent, ErrorKind, Source};
use crate::oauth::TokenSource;
use crate::producer::{Outlet, Producer, Receipt, Record, TransactionalOutlet, UnownedSends, closed};
use crate::properties::Properties;

pub(crate) struct KafkaOutlet {
    shared: Arc<Shared>,
    unowned: Arc<UnownedSends>,
    offspring: Offspring,
}

/// The part of an outlet that its thread has too.
struct Shared {
    settings: Settings,
    doorbell: Arc<Doorbell>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    dispatcher: Dispatcher,
    closing: Option<Closing>,
    /// Disconnects when the serving thread ends. `None` until that is started.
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
            // Only what fails from now on is the stop's doing.
            self.dispatcher.take_failures();
        }
    }
}

impl KafkaOutlet {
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
        Self { shared, unowned: UnownedSends::new(unawaited_limit, report), offspring: Offspring::default() }
    }

    pub(crate) fn producer(self: &Arc<Self>) -> Producer {
        Producer::with_unowned(Arc::clone(self) as _, Arc::clone(&self.unowned))
    }

    /// Waits until `deadline` for what was sent, and fails the rest. It is an error if any fails.
    pub(crate) fn close(&self, deadline: Instant) -> Result<(), KafkaError> {
        let ended = self.shared.begin_close(deadline);
        self.offspring.close(deadline);
        ended.into_iter().for_each(|ended| _ = ended.recv_deadline(deadline));
        self.shared.drop_the_rest();
        let Some(Failures { count, topic, error }) = self.shared.change(|state| state.dispatcher.take_failures())
        else {
            return Ok(());
        };
        let records = if count == 1 { "1 record".into() } else { format!("{count} records") };
        Err(error
            .during(format_args!("the stop dropped {records} without an acknowledgement, the first for topic {topic}")))
    }
}

impl Drop for KafkaOutlet {
    fn drop(&mut self) {
        self.shared.begin_close(Instant::now());
    }
}

impl Outlet for KafkaOutlet {
    fn send(&self, record: Record, receipt: Receipt) {
        self.shared.queue([(record, receipt)]);
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        self.shared.queue(sends);
    }

    fn transactional(&self, id: &str, timeout: Duration) -> Result<Arc<dyn TransactionalOutlet>, KafkaError> {
        if self.shared.state.lock().closing.is_some() {
            return Err(closed());
        }
        Ok(Arc::new(self.offspring.make(&self.shared.settings, id, timeout)?))
    }
}

impl Shared {
    fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self { settings, doorbell: Arc::default(), state: Mutex::default() })
    }

    /// Changes the state, and then settles the receipts that this has decided.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (changed, settled) = (change(&mut state), state.dispatcher.take_settled());
        drop(state);
        settled.deliver();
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

    /// Makes sure that the serving thread runs.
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
            std::thread::Builder::new().name("karafka-producer".into()).spawn(serve).map_err(|error| {
                KafkaError::new(ErrorCode::FAILED, format!("cannot start the producer's thread: {error}"))
            })?;
            state.ended = Some(ended);
        }
        Ok(())
    }

    fn counted(&self, topic: usize, count: Result<NonZeroU32, KafkaError>) {
        self.change(|state| state.dispatcher.counted(topic, count));
        self.doorbell.ring();
    }

    fn begin_close(&self, deadline: Instant) -> Option<Receiver<()>> {
        let mut state = self.state.lock();
        state.begin_close(deadline, closed());
        self.doorbell.ring();
        state.ended.clone()
    }

    fn drop_the_rest(&self) {
        let error = closed().advise("no broker acknowledged it in time, though one may have stored it");
        self.change(|state| state.dispatcher.abandon(&error, |_| true));
    }
}
