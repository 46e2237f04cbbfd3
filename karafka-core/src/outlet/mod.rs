//! The outlet to real Kafka: a librdkafka producer, and a thread that serves its reports.

mod affinity;
mod transactions;

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use self::affinity::{PartitionCounts, count_partitions};
use self::transactions::Offspring;
use crate::client::{Diagnosis, advise};
use crate::doorbell::Doorbell;
use crate::error::{ErrorCode, KafkaError};
use crate::events::{ErrorEvent, ErrorKind, Source};
use crate::message::Topic;
use crate::native::{Event, NativeProducer};
use crate::oauth::{self, TokenSource};
use crate::producer::{Outlet, Receipt, Record, StepError, TransactionalOutlet, closed};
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
    /// Records that found librdkafka's queue full, or wait for their topic's partitions to be
    /// counted. Later ones wait behind them, to keep order.
    overflow: VecDeque<(Record, Receipt)>,
    partitions: PartitionCounts,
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

    fn client(&self) -> Result<Arc<NativeProducer>, KafkaError> {
        let mut state = self.0.state.lock();
        self.0.connect(&mut state)?;
        state.client.clone().ok_or_else(closed)
    }

    fn discard_overflow(&self) {
        self.0.state.lock().overflow.clear();
    }

    fn explain(&self, error: StepError) -> StepError {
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

impl Shared {
    /// Gives the record back if it can't be sent yet.
    fn produce(
        self: &Arc<Self>,
        client: &Arc<NativeProducer>,
        partitions: &mut PartitionCounts,
        (mut record, receipt): (Record, Receipt),
    ) -> Option<(Record, Receipt)> {
        if let Some(affinity) = record.chosen_affinity() {
            let ask = || {
                let shared = Arc::clone(self);
                count_partitions(client, &self.properties, record.topic(), move |topic, count| {
                    shared.counted(topic, count)
                })
            };
            match partitions.pick(record.topic(), affinity, ask) {
                Ok(Some(partition)) => record = record.partition(partition),
                Ok(None) => return Some((record, receipt)),
                Err(error) => {
                    receipt.fail(error);
                    return None;
                }
            }
        }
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
                // The topic may have been made anew, and smaller.
                partitions.forget(record.topic());
            }
            receipt.fail(error);
        }
        None
    }

    /// Lets the records go on that waited for a topic's partitions to be counted, or fails them.
    fn counted(&self, topic: Topic, count: Result<NonZeroU32, KafkaError>) {
        let mut state = self.state.lock();
        match count {
            Ok(count) => state.partitions.learn(topic, count),
            Err(error) => {
                state.partitions.forget(&topic);
                for (record, receipt) in std::mem::take(&mut state.overflow) {
                    if *record.topic() == topic && record.chosen_affinity().is_some() {
                        receipt.fail(error.clone());
                    } else {
                        state.overflow.push_back((record, receipt));
                    }
                }
            }
        }
        self.doorbell.ring();
    }

    fn queue(self: &Arc<Self>, sends: impl IntoIterator<Item = (Record, Receipt)>) {
        let state = &mut *self.state.lock();
        for (record, receipt) in sends {
            let unsent = match (self.connect(state), &state.client) {
                (Err(error), _) => {
                    receipt.fail(error);
                    None
                }
                (Ok(()), Some(client)) if state.overflow.is_empty() => {
                    self.produce(client, &mut state.partitions, (record, receipt))
                }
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

    fn serve(self: &Arc<Self>, client: &Arc<NativeProducer>, alive: Sender<()>) {
        let mut diagnosis = Diagnosis::default();
        loop {
            let seen = self.doorbell.rings();
            let broken = self.serve_events(client, &mut diagnosis);
            let mut state = self.state.lock();
            while let Some(send) = state.overflow.pop_front() {
                if let Some(unsent) = self.produce(client, &mut state.partitions, send) {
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
        self.serve_events(client, &mut diagnosis);
        drop(alive);
    }

    /// Whether the client has met a fatal error.
    fn serve_events(&self, client: &NativeProducer, diagnosis: &mut Diagnosis) -> bool {
        let mut broken = false;
        while let Some(event) = client.poll() {
            match event {
                Event::Error { error, .. } => {
                    let fatal = client.handle().fatal_error();
                    broken |= fatal.is_some();
                    let error = diagnosis.explain(fatal.unwrap_or(error), &self.properties);
                    let event = ErrorEvent::new(ErrorKind::PRODUCER, error);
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
