//! What is known of the largest batch that each topic takes.
//!
//! librdkafka doesn't split a batch that the broker refuses, and goes on with later ones. To send
//! it again would break the order, so batches must fit from the start.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::codec::Codec;
use crate::error::KafkaError;
use crate::message::Topic;
use crate::producer::Record;

/// The bytes of a batch besides its records.
const BATCH_HEADER: usize = 61;
/// A record this large is compressed at once if the limit can't be read. A broker hangs up on a
/// request of over 100 MiB, and so would never say that the record is too large.
const BEYOND_ANY_LIMIT: usize = 64 << 20;
const ASK_AGAIN: Duration = Duration::from_secs(300);
const ASK_AGAIN_SOON: Duration = Duration::from_secs(1);

/// Shared by all the producers of an app.
#[derive(Default)]
pub(super) struct SizeLimits {
    topics: Mutex<HashMap<Topic, Arc<Mutex<SizeLimit>>>>,
    /// Whether any topic has a [`transactional_codec`](SizeLimit::transactional_codec).
    any_compressed: AtomicBool,
}

impl SizeLimits {
    pub(super) fn of(&self, topic: &Topic) -> Arc<Mutex<SizeLimit>> {
        Arc::clone(self.topics.lock().entry(topic.clone()).or_default())
    }

    pub(super) fn any_compressed(&self) -> bool {
        self.any_compressed.load(SeqCst)
    }

    /// Returns whether that is a change.
    pub(super) fn raise_transactional_codec(&self, limit: &Mutex<SizeLimit>, codec: Codec) -> bool {
        self.any_compressed.store(true, SeqCst);
        let current = &mut limit.lock().transactional_codec;
        std::mem::replace(current, codec.max(*current)) < codec
    }
}

#[derive(Default)]
pub(super) struct SizeLimit {
    knowledge: Knowledge,
    /// `None` if it is due now.
    ask_at: Option<Instant>,
    /// The largest record that went alone and was accepted uncompressed.
    accepted: usize,
    /// A transaction's producer can't change a topic's codec, nor hand a record to another producer.
    /// So the next ones are made with this.
    pub(super) transactional_codec: Codec,
}

#[derive(Clone, Copy, Default)]
enum Knowledge {
    /// Records wait for the answer.
    #[default]
    None,
    Read(usize),
    /// The topic didn't exist. When the next request is due, records wait for its answer.
    Missing,
    /// The limit can't be read. If the broker has refused a batch, the next are at most this large.
    Unreadable(Option<usize>),
}

/// How a record is to be sent.
#[derive(Clone, Copy)]
pub(super) struct Fit {
    /// The most bytes in a batch.
    pub(super) batch: usize,
    /// The broker may refuse it, so nothing else may be on its way to the topic meanwhile.
    pub(super) doubtful: bool,
    pub(super) needs_compression: bool,
}

impl SizeLimit {
    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.ask_at.is_none_or(|at| at <= now)
    }

    /// `None` if the record must wait for an answer. `assumed` stands in for a limit that can't be read.
    pub(super) fn fit(&self, record: &Record, assumed: usize, now: Instant) -> Option<Fit> {
        let (batch, most) = match self.knowledge {
            Knowledge::None => return None,
            Knowledge::Missing if self.is_due(now) => return None,
            Knowledge::Read(limit) => (limit, limit),
            Knowledge::Missing | Knowledge::Unreadable(None) => (assumed, BEYOND_ANY_LIMIT),
            Knowledge::Unreadable(Some(lowered)) => (lowered, BEYOND_ANY_LIMIT),
        };
        let size = record.wire_size();
        let doubtful = size + BATCH_HEADER > batch && size > self.accepted;
        Some(Fit { batch, doubtful, needs_compression: doubtful && record.size() > most })
    }

    pub(super) fn answered(&mut self, answer: Result<usize, KafkaError>, now: Instant) {
        let code = answer.as_ref().err().map(KafkaError::code);
        let is_missing = code.is_some_and(|code| code.means_no_such_topic());
        self.knowledge = match (answer, self.knowledge) {
            (Ok(limit), _) => Knowledge::Read(limit),
            (Err(_), _) if is_missing => Knowledge::Missing,
            (Err(_), Knowledge::None | Knowledge::Missing) => Knowledge::Unreadable(None),
            (Err(_), earlier) => earlier,
        };
        let passes = is_missing || code.is_some_and(|code| code.means_no_answer());
        self.ask_at = Some(now + if passes { ASK_AGAIN_SOON } else { ASK_AGAIN });
    }

    pub(super) fn accepted(&mut self, wire_size: usize) {
        self.accepted = self.accepted.max(wire_size);
    }

    /// The broker has refused a record that was thought to fit, in a batch of at most `batch` bytes.
    pub(super) fn refused(&mut self, batch: usize) {
        (self.accepted, self.ask_at) = (0, None);
        self.knowledge = match self.knowledge {
            Knowledge::Unreadable(lowered) => Knowledge::Unreadable(Some(lowered.unwrap_or(batch).min(batch / 4))),
            _ => Knowledge::None,
        };
    }
}
