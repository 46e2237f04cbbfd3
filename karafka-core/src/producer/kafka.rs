//! The outlet to real Kafka: a librdkafka producer, and a thread that serves its reports.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::kafka_transactions::Offspring;
use super::{Outlet, Receipt, Record, StepError, TransactionalOutlet, closed};
use crate::client::advise;
use crate::doorbell::Doorbell;
use crate::error::{ErrorCode, KafkaError};
use crate::events::{ErrorEvent, ErrorKind, Source};
use crate::native::{Event, NativeProducer};
use crate::oauth::{self, TokenSource};
use crate::properties::Properties;

const TICK: Duration = Duration::from_secs(1);

pub(crate) struct KafkaOutlet(Arc<Shared>);

struct Shared {
    properties: Properties,
    tokens: Option<TokenSource>,
    source: Source,
    doorbell: Arc<Doorbell>,
    state: Mutex<State>,
    offspring: Offspring,
}

#[derive(Default)]
struct State {
    /// Made on first use, and made again after a fatal error.
    client: Option<Arc<NativeProducer>>,
    /// Records that found librdkafka's queue full. Later ones wait behind them, to keep order.
    overflow: VecDeque<(Record, Receipt)>,
    /// When to give up on records that are still unacknowledged.
    closing: Option<Instant>,
    /// Disconnects when the serving thread ends.
    ended: Option<Receiver<()>>,
}

impl KafkaOutlet {
    pub(crate) fn new(properties: Properties, tokens: Option<TokenSource>, source: Source) -> Self {
        Self(Arc::new(Shared {
            properties,
            tokens,
            source,
            doorbell: Arc::default(),
            state: Mutex::default(),
            offspring: Offspring::default(),
        }))
    }

    /// Waits until `deadline` for what was sent, and fails the rest.
    pub(crate) fn close(&self, deadline: Instant) {
        let ended = self.begin_close(deadline);
        self.0.offspring.close(deadline);
        if let Some(ended) = ended {
            let _ = ended.recv_deadline(deadline + Duration::from_millis(100));
        }
    }

    pub(super) fn client(&self) -> Result<Arc<NativeProducer>, KafkaError> {
        let mut state = self.0.state.lock();
        self.0.connect(&mut state)?;
        state.client.clone().ok_or_else(closed)
    }

    /// Whether librdkafka has had room for every record by `deadline`.
    pub(super) fn await_room(&self, deadline: Instant) -> bool {
        while !self.0.state.lock().overflow.is_empty() {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        true
    }

    pub(super) fn discard_overflow(&self) {
        self.0.state.lock().overflow.clear();
    }

    pub(super) fn explain(&self, error: StepError) -> StepError {
        let advised = |error| advise(error, &self.0.properties);
        match error {
            StepError::Retriable(error) => StepError::Retriable(advised(error)),
            StepError::Abortable(error) => StepError::Abortable(advised(error)),
            StepError::Fatal(error) => StepError::Fatal(advised(error)),
        }
    }

    fn begin_close(&self, deadline: Instant) -> Option<Receiver<()>> {
        let mut state = self.0.state.lock();
        state.closing.get_or_insert(deadline);
        self.0.doorbell.ring();
        state.ended.take()
    }
}

impl Drop for KafkaOutlet {
    fn drop(&mut self) {
        self.begin_close(Instant::now());
    }
}

impl Outlet for KafkaOutlet {
    fn send(&self, record: Record, receipt: Receipt) {
        self.0.queue([(record, receipt)]);
    }

    fn send_all(&self, sends: Vec<(Record, Receipt)>) {
        self.0.queue(sends);
    }

    fn transactional(&self, id: &str, timeout: Duration) -> Result<Arc<dyn TransactionalOutlet>, KafkaError> {
        let Shared { properties, tokens, source, state, offspring, .. } = &*self.0;
        if state.lock().closing.is_some() {
            return Err(closed());
        }
        let outlet = Self::new(properties.clone().transactional(id, timeout), tokens.clone(), source.clone());
        Ok(Arc::new(offspring.adopt(outlet, timeout)?))
    }
}

/// Gives the record back if there is no room for it yet.
fn produce(client: &NativeProducer, record: Record, receipt: Receipt) -> Option<(Record, Receipt)> {
    let (error, receipt) = client.produce(&record, receipt).err()?;
    if error.code() == ErrorCode::QUEUE_FULL {
        // The queue may have emptied since. If the record doesn't fit even then, it never will.
        if client.outstanding() > 0 {
            return Some((record, receipt));
        }
        let (error, receipt) = client.produce(&record, receipt).err()?;
        receipt.fail(error.advise("the record is larger than queue.buffering.max.kbytes"));
    } else {
        if error.code() == ErrorCode::UNKNOWN_PARTITION {
            client.refresh_metadata(record.topic());
        }
        receipt.fail(error);
    }
    None
}

impl Shared {
    fn queue(self: &Arc<Self>, sends: impl IntoIterator<Item = (Record, Receipt)>) {
        let mut state = self.state.lock();
        for (record, receipt) in sends {
            let unsent = match (self.connect(&mut state), &state.client) {
                (Err(error), _) => {
                    receipt.fail(error);
                    None
                }
                (Ok(()), Some(client)) if state.overflow.is_empty() => produce(client, record, receipt),
                _ => Some((record, receipt)),
            };
            state.overflow.extend(unsent);
        }
    }

    fn connect(self: &Arc<Self>, state: &mut State) -> Result<(), KafkaError> {
        match state {
            State { closing: Some(_), .. } => Err(closed()),
            State { client: Some(_), .. } => Ok(()),
            _ => self.start_client(state),
        }
    }

    fn start_client(self: &Arc<Self>, state: &mut State) -> Result<(), KafkaError> {
        let doorbell = Arc::clone(&self.doorbell);
        let client = Arc::new(NativeProducer::new(self.properties.to_config()?, Box::new(move || doorbell.ring()))?);
        self.source.set_client_name(&client.handle().name());
        let (alive, ended) = crossbeam_channel::bounded(0);
        let (shared, served) = (Arc::clone(self), Arc::clone(&client));
        std::thread::Builder::new()
            .name("karafka-producer".into())
            .spawn(move || shared.serve(&served, alive))
            .map_err(|error| {
                KafkaError::new(ErrorCode::FAILED, format!("cannot start the producer's thread: {error}"))
            })?;
        (state.client, state.ended) = (Some(client), Some(ended));
        Ok(())
    }

    fn serve(&self, client: &NativeProducer, alive: Sender<()>) {
        loop {
            let seen = self.doorbell.rings();
            let broken = self.serve_events(client);
            let mut state = self.state.lock();
            while let Some((record, receipt)) = state.overflow.pop_front() {
                if let Some(unsent) = produce(client, record, receipt) {
                    state.overflow.push_front(unsent);
                    break;
                }
            }
            let now = Instant::now();
            let flushed = state.overflow.is_empty() && client.outstanding() == 0;
            if broken || state.closing.is_some_and(|deadline| flushed || now >= deadline) {
                state.client = None;
                state.overflow.clear();
                break;
            }
            let wake = state.closing.map_or(now + TICK, |deadline| deadline.min(now + Duration::from_millis(10)));
            drop(state);
            self.doorbell.wait(seen, wake);
        }
        client.purge();
        self.serve_events(client);
        drop(alive);
    }

    /// Whether the client has met a fatal error.
    fn serve_events(&self, client: &NativeProducer) -> bool {
        let mut broken = false;
        while let Some(event) = client.poll() {
            match event {
                Event::Error { error, .. } => {
                    let fatal = client.handle().fatal_error();
                    broken |= fatal.is_some();
                    let event = ErrorEvent::new(ErrorKind::PRODUCER, advise(fatal.unwrap_or(error), &self.properties));
                    self.source.report(if broken {
                        event.with_consequence("unacknowledged sends fail, and the next makes a new producer")
                    } else {
                        event
                    });
                }

                Event::TokenWanted => oauth::refresh(self.tokens.as_ref(), client.handle()),
                _ => {}
            }
        }
        broken
    }
}
