//! Keeps a process's replica of one of the fleet's partitions up to date.
//!
//! After any failure it reads the partition again from the start. That is cheap, and it covers a topic that was
//! recreated and a tombstone that was compacted away meanwhile.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

use super::log::{Link, Replica};
use super::record::State;
use super::values::Time;
use crate::kafka::reader::{Fetched, ReadError, Reader, ReaderBuilder};
use crate::model::error::KafkaError;
use crate::model::message::{Offset, SeekTarget, TopicPartition};

const RETRY_AFTER: Duration = Duration::from_secs(2);
/// A partition that nobody writes to looks just like one whose leader is gone, so its end is asked for this often.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// How long a partition that is read on demand goes on being read after the last demand.
const WANTED_FOR: Duration = Duration::from_secs(5 * 60);
/// After foreign records it rests so many times as long as they took, so that a flood takes little time from the app.
const REST: u32 = 4;

pub(super) struct Follower<S> {
    pub(super) partition: TopicPartition,
    pub(super) replica: watch::Sender<Replica<S>>,
    pub(super) reader: ReaderBuilder,
    /// The one that a provider of tokens runs on.
    pub(super) runtime: tokio::runtime::Handle,
}

/// Returns how many of the records are foreign.
fn apply<S: State>(replica: &mut Replica<S>, fetched: &Fetched) -> usize {
    let foreign = fetched.messages().iter().filter(|it| !replica.apply(it.offset(), it.key(), it.payload())).count();
    replica.next = replica.next.max(fetched.end().unwrap_or_default());
    foreign
}

impl<S: State> Follower<S> {
    /// `wanted` has the time of the last demand.
    pub(super) async fn run_on_demand(&self, mut wanted: watch::Receiver<Option<Instant>>) {
        let is_recent = |at: &Option<Instant>| at.is_some_and(|at| at.elapsed() < WANTED_FOR);
        while wanted.wait_for(is_recent).await.is_ok() {
            let unwanted = async {
                while is_recent(&wanted.borrow()) {
                    tokio::time::sleep(PROBE_INTERVAL).await;
                }
            };
            tokio::select! {
                () = self.run() => {}
                () = unwanted => {}
            }
            self.replica.send_replace(Replica::default());
        }
    }

    /// Never returns.
    pub(super) async fn run(&self) {
        let mut reader = loop {
            let built = {
                let _context = self.runtime.enter();
                self.reader.clone().build()
            };
            match built {
                Ok(reader) => break reader,
                Err(error) => {
                    self.rest(Link::Down(format!("cannot make a client for the fleet's topic: {error}"))).await
                }
            }
        };
        loop {
            let Err(link) = self.follow(&mut reader).await;
            reader.stop_all();
            self.rest(link).await;
        }
    }

    async fn rest(&self, link: Link) {
        self.replica.send_modify(|replica| replica.link = link);
        tokio::time::sleep(RETRY_AFTER).await;
    }

    async fn follow(&self, reader: &mut Reader) -> Result<Infallible, Link> {
        let topic = self.partition.topic();
        if reader.partitions(topic).await.map_err(|error| self.failed(&error))?.len() < 2 {
            return Err(Link::Absent(format!(
                "the fleet's topic {topic} needs 2 partitions; `topics migrate` adds one"
            )));
        }
        let start = self.offset(reader, SeekTarget::Start).await?;
        let mut end = self.offset(reader, SeekTarget::End).await?;
        reader.follow(&self.partition, start);
        // A half-read state would lack pauses, so nobody sees it.
        let mut loaded = Replica { next: start, link: Link::Up, ..Replica::default() };
        while loaded.next < end {
            self.next(reader).await?.into_iter().for_each(|fetched| _ = apply(&mut loaded, &fetched));
            tokio::task::yield_now().await;
        }
        self.replica.send_replace(Replica { heard: Time::now(), ..loaded });

        let mut probes = tokio::time::interval_at(tokio::time::Instant::now() + PROBE_INTERVAL, PROBE_INTERVAL);
        probes.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                fetched = self.next(reader) => {
                    let Some(fetched) = fetched? else { continue };
                    let (mut foreign, began) = (0, Instant::now());
                    self.replica.send_modify(|replica| foreign = apply(replica, &fetched));
                    if foreign > 0 {
                        tokio::time::sleep(began.elapsed() * REST).await;
                    }
                }
                _ = probes.tick() => end = self.probe(reader, end).await?,
            }
        }
    }

    /// `None` if retention has removed records. Cancel safe.
    async fn next(&self, reader: &mut Reader) -> Result<Option<Fetched>, Link> {
        match reader.next().await {
            Some(Ok(fetched)) => Ok(Some(fetched)),
            Some(Err(ReadError::Removed { .. })) => Ok(None),
            Some(Err(ReadError::Partition { error, .. } | ReadError::Kafka(error))) => Err(self.failed(&error)),
            None => Err(Link::Down(format!("{} is no longer being read", self.partition))),
        }
    }

    async fn offset(&self, reader: &Reader, target: SeekTarget) -> Result<Offset, Link> {
        let found = reader.offsets(std::slice::from_ref(&self.partition), target).await;
        Ok(found.map_err(|error| self.failed(&error))?.into_values().next().unwrap_or_default())
    }

    /// Is given the end that the last probe found, and returns the new one.
    async fn probe(&self, reader: &Reader, last_end: Offset) -> Result<Offset, Link> {
        let end = self.offset(reader, SeekTarget::End).await?;
        if end < self.replica.borrow().next {
            return Err(Link::Down(format!("{} has become shorter, so it is read again", self.partition)));
        }
        self.replica.send_modify(|replica| {
            replica.behind = (replica.next < last_end).then(|| end.since(replica.next));
            replica.heard = replica.behind.map_or_else(Time::now, |_| replica.heard);
        });
        Ok(end)
    }

    fn failed(&self, error: &KafkaError) -> Link {
        let topic = self.partition.topic();
        match error.code().means_no_such_topic() {
            true => Link::Absent(format!("the fleet's topic {topic} does not exist; `topics migrate` creates it")),
            false => Link::Down(format!("cannot read the fleet's topic {topic}: {error}")),
        }
    }
}
