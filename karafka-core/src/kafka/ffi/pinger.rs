//! Pings the group coordinator periodically, on the connection that heartbeats use. It runs on its own thread, so
//! that like heartbeats it continues while nobody polls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::{Handle, lookups, millis, spawn_thread};
use crate::kafka::client::backend::Pong;
use crate::model::error::KafkaError;
use crate::model::message::{Topic, TopicPartition};

const TIMEOUT: Duration = Duration::from_secs(10);
const BACKOFF: Duration = Duration::from_millis(250);

/// The thread ends when this is dropped.
pub(crate) struct Pinger {
    intervals: Sender<Duration>,
    pongs: Receiver<Pong>,
}

impl Pinger {
    pub(crate) fn start(client: &Arc<Handle>, topic: &Topic, mut interval: Duration) -> Result<Self, KafkaError> {
        let ((intervals, changes), (answers, pongs)) = (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let (client, probe) = (Arc::downgrade(client), [probe_partition(topic)]);
        let work = move || {
            let mut wait = interval;
            loop {
                match changes.recv_timeout(wait) {
                    Ok(changed) => interval = changed,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                let (Some(client), sent) = (client.upgrade(), Instant::now()) else { return };
                let answer = lookups::committed(&client, &probe, millis(TIMEOUT));
                wait = if answer.err().is_none_or(|error| error.code().is_about_topic()) {
                    let _ = answers.send(Pong { sent, answered: Instant::now() });
                    interval
                } else {
                    BACKOFF
                };
            }
        };
        spawn_thread("karafka-ping", work).map(|()| Self { intervals, pongs })
    }

    pub(crate) fn set_interval(&self, interval: Duration) {
        // Sending fails only if the client is gone.
        let _ = self.intervals.send(interval);
    }

    pub(crate) fn poll(&self) -> Option<Pong> {
        self.pongs.try_recv().ok()
    }
}

/// A ping is an OffsetFetch for this partition, which doesn't exist. For a real one, the coordinator would delay its
/// response while a transaction holds the offset.
pub(crate) fn probe_partition(topic: &Topic) -> TopicPartition {
    TopicPartition::new(topic, i32::MAX)
}
