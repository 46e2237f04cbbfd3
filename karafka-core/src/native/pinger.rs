//! Asks a group's coordinator again and again whether it is there, on the connection that heartbeats
//! use. It has a thread of its own, so that like those it goes on while nobody polls.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::{Handle, lookups, millis};
use crate::error::{ErrorCode, KafkaError};
use crate::message::{Topic, TopicPartition};

const TIMEOUT: Duration = Duration::from_secs(10);
const BACKOFF: Duration = Duration::from_millis(250);

/// A ping that the coordinator answered.
#[derive(Clone, Copy)]
pub(crate) struct Pong {
    pub(crate) sent: Instant,
    pub(crate) answered: Instant,
}

/// The thread ends when this is dropped.
pub(crate) struct Pinger {
    intervals: Sender<Duration>,
    pongs: Receiver<Pong>,
}

impl Pinger {
    pub(crate) fn start(client: &Arc<Handle>, topic: &Topic, interval: Duration) -> Result<Self, KafkaError> {
        let ((intervals, changes), (answers, pongs)) = (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let (client, asked) = (Arc::downgrade(client), question(topic));
        let work = move || ping(&client, &asked, interval, &changes, &answers);
        match std::thread::Builder::new().name("karafka-ping".into()).spawn(work) {
            Ok(_) => Ok(Self { intervals, pongs }),
            Err(error) => Err(KafkaError::new(ErrorCode::FAILED, format!("cannot start a thread: {error}"))),
        }
    }

    pub(crate) fn set_interval(&self, interval: Duration) {
        // The thread has ended only if the client has.
        let _ = self.intervals.send(interval);
    }

    pub(crate) fn pongs(&self) -> impl Iterator<Item = Pong> {
        self.pongs.try_iter()
    }
}

/// The partition whose commit a ping asks for. That of a real one would be kept back while a
/// transaction is about to change it.
pub(super) fn question(topic: &Topic) -> TopicPartition {
    TopicPartition::new(topic, i32::MAX)
}

fn ping(
    client: &Weak<Handle>,
    asked: &TopicPartition,
    mut interval: Duration,
    changes: &Receiver<Duration>,
    pongs: &Sender<Pong>,
) {
    let mut wait = interval;
    loop {
        match changes.recv_timeout(wait) {
            Ok(changed) => interval = changed,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let (Some(client), sent) = (client.upgrade(), Instant::now()) else { return };
        let answer = lookups::committed(&client, std::slice::from_ref(asked), millis(TIMEOUT));
        wait = if answer.err().is_none_or(|error| error.code().is_about_topic()) {
            let _ = pongs.send(Pong { sent, answered: Instant::now() });
            interval
        } else {
            BACKOFF
        };
    }
}
