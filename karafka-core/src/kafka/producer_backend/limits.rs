//! Each topic's limit on the size of a batch.
//!
//! librdkafka doesn't split a batch that the broker rejects, and goes on with later batches. Resending it would break
//! the order, so batches must fit the first time.

use std::time::{Duration, Instant};

use super::codec::Codec;
use crate::model::error::KafkaError;
use crate::producer::Record;

/// The bytes of a batch besides its records.
const BATCH_HEADER: usize = 61;
/// If the topic's limit is unknown, a record this large is compressed without a first try. A broker closes the
/// connection on a request of over 100 MiB, so it would never answer MESSAGE_TOO_LARGE.
const ALWAYS_COMPRESS_ABOVE: usize = 64 << 20;
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct SizeLimit {
    state: LimitState,
    /// When to request the limit again. `None` means now.
    refresh_at: Option<Instant>,
    /// The largest record that was sent alone and accepted uncompressed.
    accepted: usize,
    /// The codec that new transactional producers use for the topic. A running one can't change a topic's codec, nor
    /// pass a record to another producer.
    pub(super) transactional_codec: Codec,
}

#[derive(Clone, Copy, Default)]
enum LimitState {
    /// The limit has not been read yet, so records wait.
    #[default]
    None,
    Read(usize),
    /// The topic didn't exist. Once the next request is due, records wait for its response.
    Missing,
    /// DescribeConfigs failed. The value is the lowered batch size, if the broker has rejected a batch.
    Unreadable(Option<usize>),
}

/// How a record compares with its topic's limit.
#[derive(Clone, Copy)]
pub(super) struct Fit {
    /// The most bytes in a batch.
    pub(super) batch: usize,
    /// The broker may reject the record, so nothing else may be in flight to the topic, or it would overtake a
    /// resend.
    pub(super) oversized: bool,
    pub(super) needs_compression: bool,
}

impl SizeLimit {
    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.refresh_at.is_none_or(|at| at <= now)
    }

    /// `None` if the record must wait for the limit to be read. `assumed` is used for a limit that can't be read.
    pub(super) fn fit(&self, record: &Record, assumed: usize, now: Instant) -> Option<Fit> {
        let (batch, most) = match self.state {
            LimitState::None => return None,
            LimitState::Missing if self.is_due(now) => return None,
            LimitState::Read(limit) => (limit, limit),
            LimitState::Missing | LimitState::Unreadable(None) => (assumed, ALWAYS_COMPRESS_ABOVE),
            LimitState::Unreadable(Some(lowered)) => (lowered, ALWAYS_COMPRESS_ABOVE),
        };
        let size = record.wire_size();
        let oversized = size + BATCH_HEADER > batch && size > self.accepted;
        Some(Fit { batch, oversized, needs_compression: oversized && record.size() > most })
    }

    pub(super) fn on_response(&mut self, answer: Result<usize, KafkaError>, now: Instant) {
        let code = answer.as_ref().err().map(KafkaError::code);
        let is_missing = code.is_some_and(|code| code.means_no_such_topic());
        self.state = match (answer, self.state) {
            (Ok(limit), _) => LimitState::Read(limit),
            (Err(_), _) if is_missing => LimitState::Missing,
            (Err(_), LimitState::None | LimitState::Missing) => LimitState::Unreadable(None),
            (Err(_), earlier) => earlier,
        };
        let is_transient = is_missing || code.is_some_and(|code| code.means_no_answer());
        self.refresh_at = Some(now + if is_transient { RETRY_INTERVAL } else { REFRESH_INTERVAL });
    }

    pub(super) fn accepted(&mut self, wire_size: usize) {
        self.accepted = self.accepted.max(wire_size);
    }

    /// The broker has rejected a batch of at most `batch` bytes, which was expected to fit.
    pub(super) fn refused(&mut self, batch: usize) {
        (self.accepted, self.refresh_at) = (0, None);
        self.state = match self.state {
            LimitState::Unreadable(lowered) => LimitState::Unreadable(Some(lowered.unwrap_or(batch).min(batch / 4))),
            _ => LimitState::None,
        };
    }
}
