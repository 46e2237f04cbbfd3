//! Keyed messages, each of which says what its handler is to do.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use karafka_tests::Writer;
use parking_lot::Mutex;
use rdkafka::producer::BaseRecord;

use crate::clock;

const STEP: Duration = Duration::from_millis(10);
/// A backlog is this many messages of one key, which together outlast a black hole.
const BACKLOG_MESSAGES: usize = 22;
const BACKLOG_WORK: Duration = Duration::from_millis(250);
const KEYS: u16 = 2000;

/// The handler's errors that lead to a dead letter.
pub(crate) const LASTING_FAILURE: &str = "a lasting failure";
pub(crate) const POISON: &str = "a poisoned message";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Passes,
    /// It fails once in each process.
    Stumbles,
    /// It runs out of retries.
    AlwaysFails,
    /// It fails permanently.
    Poison,
}

pub(crate) struct Payload {
    /// When it was given to the producer.
    pub(crate) sent: Duration,
    pub(crate) key: u16,
    pub(crate) work: Duration,
    pub(crate) fate: Fate,
}

impl Payload {
    fn random(random: &mut Rng) -> Self {
        // A few hot keys, so that one key often has several messages waiting.
        let keys = if random.u8(..4) == 0 { 8 } else { KEYS };
        let work = match random.u32(..2000) {
            0 => 200,
            1..200 => random.u64(1..20),
            _ => 0,
        };
        let fate = match random.u32(..4000) {
            0 => Fate::AlwaysFails,
            1 => Fate::Poison,
            2..10 => Fate::Stumbles,
            _ => Fate::Passes,
        };
        Self { sent: clock::now(), key: random.u16(..keys), work: Duration::from_millis(work), fate }
    }

    fn encode(&self) -> Vec<u8> {
        let rest = [self.work.as_millis() as u8, self.fate as u8];
        [&(self.sent.as_nanos() as u64).to_be_bytes()[..], &self.key.to_be_bytes(), &rest].concat()
    }

    pub(crate) fn decode(bytes: Option<&[u8]>) -> Result<Self> {
        let decode = || {
            let (sent, &[high, low, work, fate]) = bytes?.split_first_chunk()? else { return None };
            Some(Self {
                sent: Duration::from_nanos(u64::from_be_bytes(*sent)),
                key: u16::from_be_bytes([high, low]),
                work: Duration::from_millis(work.into()),
                fate: *[Fate::Passes, Fate::Stumbles, Fate::AlwaysFails, Fate::Poison].get(usize::from(fate))?,
            })
        };
        decode().with_context(|| format!("the soak did not write the payload {bytes:?}"))
    }

    /// The error for which it deserves a dead letter, if it does.
    pub(crate) fn dead_letter_cause(&self) -> Option<&'static str> {
        match self.fate {
            Fate::AlwaysFails => Some(LASTING_FAILURE),
            Fate::Poison => Some(POISON),
            Fate::Passes | Fate::Stumbles => None,
        }
    }
}

/// What the thread that sends the traffic is told.
pub(crate) struct Orders {
    pub(crate) pace: Pace,
    /// A topic, and how many of its partitions are to get a backlog of slow messages. Members keep
    /// up with the usual traffic, so without one a fault would find them idle.
    pub(crate) backlog: Option<(String, i32)>,
}

/// How the messages that are left are to be sent.
#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// Evenly, up to about this time. Some are always kept back, as a fault may take longer.
    Until(Instant),
    AtOnce,
    Never,
}

/// Sends up to `count` messages, and returns how many once the brokers have them.
pub(crate) fn send(brokers: &str, topics: &[String], count: u64, orders: &Mutex<Orders>, mut random: Rng) -> u64 {
    let settings = [("topic.metadata.refresh.interval.ms", "1000"), ("reconnect.backoff.max.ms", "500")];
    let writer = Writer::new(brokers, &settings);
    let (mut sent, mut due, mut last) = (0, 0.0, Instant::now());
    while sent < count {
        let (pace, now) = (orders.lock().pace, Instant::now());
        due = match pace {
            Pace::Until(end) => {
                let horizon = end.saturating_duration_since(now).max(Duration::from_secs(2));
                due + (count as f64 - due) * (now - last).div_duration_f64(horizon).min(1.0)
            }
            Pace::AtOnce => count as f64,
            Pace::Never => break,
        };
        last = now;
        let backlog = orders.lock().backlog.take();
        if let Some((topic, partitions)) = backlog {
            let places = (0..BACKLOG_MESSAGES).flat_map(|_| 0..partitions);
            for partition in places.take((count - sent) as usize) {
                let payload =
                    Payload { sent: clock::now(), key: KEYS, work: BACKLOG_WORK, fate: Fate::Passes }.encode();
                writer.send(
                    BaseRecord::to(&topic).partition(partition).key(&KEYS.to_be_bytes()[..]).payload(&payload[..]),
                );
                (sent, due) = (sent + 1, due + 1.0);
            }
        }
        while sent < count.min(due as u64) {
            let (topic, payload) = (&topics[random.usize(..topics.len())], Payload::random(&mut random));
            writer.send(BaseRecord::to(topic).key(&payload.key.to_be_bytes()[..]).payload(&payload.encode()[..]));
            sent += 1;
        }
        std::thread::sleep(STEP);
    }
    writer.flush();
    sent
}
