//! The simulated transaction coordinator. As on Kafka, the group checks a member when its offset is
//! offered and not when that is committed, and of two offers the later one stands.

mod producer;
mod steps;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use karafka_core::driver::{Request as BrokerRequest, RequestId, Step};
use karafka_core::extension::{GroupCommit, StepError};
use karafka_core::{Commit, ErrorCode, KafkaError, Message, Record, TopicPartition};

pub(super) use producer::{Producer, Request};
pub use steps::TransactionFault;

use super::librdkafka::Instance;
use super::log::Slot;
use super::{Due, SimulatedCluster, source_of};
use crate::history::Fact;
use producer::Reply;

/// How often a lookup of commits is tried again while a transaction holds one of them.
const UNSTABLE: Duration = Duration::from_millis(100);

pub(super) enum Happening {
    /// A step reaches the broker. Its producer waits for the answer until the time given.
    Step(Arc<Producer>, Step, Reply, Duration),
    /// A step that its producer has given up on reaches the broker after all.
    Straggler(Arc<Producer>, Step),
    Answer(Reply, Result<(), StepError>),
    Closed(Arc<Producer>),
    /// The transaction with this number has been open for its timeout.
    Timeout(Arc<Producer>, u64),
    /// A lookup of commits is tried again, with its timeout.
    Lookup(Instance, RequestId, Vec<TopicPartition>, Duration),
}

pub(crate) struct Offer {
    group: String,
    pub(crate) partition: TopicPartition,
    commit: Commit,
    /// Its place in the history.
    pub(crate) entry: usize,
}

pub(crate) struct Transaction {
    number: u64,
    process: u32,
    pub(crate) records: Vec<Message>,
    /// The places in the history that its dead letters take if it commits, and their offsets.
    letters: Vec<(usize, i64)>,
    pub(crate) offers: Vec<Offer>,
}

/// What the coordinator has for one transactional id.
#[derive(Default)]
struct Session {
    epoch: u64,
    open: Option<Transaction>,
}

#[derive(Default)]
pub(crate) struct Transactions {
    /// Ids differ from run to run, so nothing may depend on their order or print them.
    sessions: BTreeMap<String, Session>,
    count: u64,
    /// By group and partition, the place in the history of the offer that stands.
    standing: BTreeMap<(String, TopicPartition), usize>,
    pub(super) crashed: BTreeSet<u32>,
    /// What a test has in store for the next transactions.
    pub(crate) faults: VecDeque<TransactionFault>,
    pub(crate) committed: Vec<Transaction>,
}

impl Transactions {
    /// Whether an open transaction has an offset for one of these partitions.
    pub(super) fn is_pending(&self, group: &str, partitions: &[TopicPartition]) -> bool {
        let mut offers =
            self.sessions.values().filter_map(|session| session.open.as_ref()).flat_map(|open| &open.offers);
        offers.any(|offer| offer.group == group && partitions.contains(&offer.partition))
    }

    fn take_fault(&mut self, fault: TransactionFault) -> bool {
        self.faults.front() == Some(&fault) && self.faults.pop_front().is_some()
    }

    fn session(&mut self, producer: &Producer) -> &mut Session {
        self.sessions.entry(producer.id.clone()).or_default()
    }

    fn is_fenced(&mut self, producer: &Producer) -> bool {
        self.session(producer).epoch != producer.state.lock().epoch
    }
}

impl SimulatedCluster {
    fn expect(&mut self, wait: Duration, happening: Happening) {
        self.schedule(wait, Due::Transactional(Box::new(happening)));
    }

    pub(super) fn postpone_lookup(
        &mut self,
        instance: Instance,
        id: RequestId,
        partitions: Vec<TopicPartition>,
        timeout: Duration,
    ) {
        self.writer.note(instance.client.0, None, "its lookup of commits waits for a transaction");
        self.expect(UNSTABLE, Happening::Lookup(instance, id, partitions, timeout));
    }

    pub(super) fn transact(&mut self, happening: Happening) {
        match happening {
            Happening::Step(producer, step, reply, limit) => self.step_arrives(producer, step, reply, limit),
            Happening::Straggler(producer, step) if self.transactions.session(&producer).open.is_some() => {
                _ = self.apply(&producer, &step);
            }
            Happening::Answer(reply, result) => _ = reply.send(result),
            Happening::Closed(producer) if !self.conditions.outage => _ = self.apply(&producer, &Step::Abort),
            Happening::Timeout(producer, number) => {
                if self.transactions.session(&producer).open.as_ref().is_some_and(|open| open.number == number) {
                    self.fence(&producer, "times out");
                }
            }
            Happening::Lookup(instance, id, partitions, timeout) => {
                self.send(instance, id, BrokerRequest::Committed(partitions), None, timeout)
            }
            Happening::Straggler(..) | Happening::Closed(_) => {}
        }
    }

    /// Does to the broker what a step asks.
    fn apply(&mut self, producer: &Arc<Producer>, step: &Step) -> Result<(), StepError> {
        match step {
            Step::Init => producer.state.lock().epoch = self.fence(producer, "is fenced"),
            _ if self.transactions.is_fenced(producer) => return Err(StepError::Fatal(fenced())),
            Step::Offer(commit) => return self.offer(producer, commit).map_err(StepError::Abortable),
            Step::Commit => self.decide(producer, true, "commits"),
            Step::Abort => self.decide(producer, false, "aborts"),
            other => panic!("the simulated broker can't take {other:?}"),
        }
        Ok(())
    }

    /// Aborts what an id has open, and returns its new epoch.
    fn fence(&mut self, producer: &Producer, how: &str) -> u64 {
        self.decide(producer, false, how);
        let session = self.transactions.session(producer);
        session.epoch += 1;
        session.epoch
    }

    /// To the broker, a transaction begins with its first record or offset.
    fn open(&mut self, producer: &Arc<Producer>) -> &mut Transaction {
        if self.transactions.session(producer).open.is_none() {
            self.transactions.count += 1;
            self.expect(producer.timeout, Happening::Timeout(Arc::clone(producer), self.transactions.count));
        }
        let (number, process) = (self.transactions.count, producer.process);
        let (records, letters, offers) = Default::default();
        self.transactions.session(producer).open.get_or_insert(Transaction {
            number,
            process,
            records,
            letters,
            offers,
        })
    }

    fn add_record(&mut self, producer: &Arc<Producer>, record: &Record) -> Result<Message, KafkaError> {
        let (message, writer) = (self.place(record)?, self.writer.clone());
        let open = self.open(producer);
        if let Some((source, offset)) = source_of(&message) {
            let note = format!("transaction {} has the dead letter of offset {offset}", open.number);
            open.letters.push((writer.reserve(0, &source, note), offset));
        }
        open.records.push(message.clone());
        self.store(message.topic_partition(), Slot::Undecided(message.clone()));
        Ok(message)
    }

    fn offer(&mut self, producer: &Arc<Producer>, offered: &GroupCommit) -> Result<(), KafkaError> {
        let (limit, group) = (self.conditions.metadata_limit, offered.member().consumer_group());
        self.groups.entry(group.to_owned()).or_default().admit(offered.member())?;
        if offered.commits().iter().any(|(_, commit)| limit.is_some_and(|limit| commit.metadata().len() > limit)) {
            return Err(KafkaError::new(ErrorCode::METADATA_TOO_LARGE, "metadata too large"));
        }
        let (writer, open) = (self.writer.clone(), self.open(producer));
        for (partition, commit) in offered.commits().iter().cloned() {
            let note = format!("transaction {} offers offset {}", open.number, commit.offset());
            let entry = writer.reserve(open.process, &partition, note);
            open.offers.push(Offer { group: group.to_owned(), partition, commit, entry });
        }
        Ok(())
    }

    fn decide(&mut self, producer: &Producer, commits: bool, how: &str) {
        let Some(open) = self.transactions.session(producer).open.take() else { return };
        let partition = open.offers.first().filter(|_| open.offers.len() == 1).map(|offer| &offer.partition);
        self.writer.note(open.process, partition, format!("transaction {} {how}", open.number));
        for message in &open.records {
            self.logs.entry(message.topic_partition().clone()).and_modify(|log| log.decide(message.offset(), commits));
        }
        // Each partition that it wrote to gets a marker.
        for partition in open.records.iter().map(Message::topic_partition).collect::<BTreeSet<_>>() {
            self.leave_hole(partition, 1);
        }
        if !commits {
            return;
        }
        self.produced.extend(open.records.iter().cloned());
        open.letters.iter().for_each(|&(entry, offset)| self.writer.amend(entry, Fact::GivenUp { offset }));
        for Offer { group, partition, commit, entry } in &open.offers {
            self.writer.amend(*entry, Fact::Transacted { offset: commit.offset().get() });
            let (group, partition) = (group.clone(), partition.clone());
            let standing = self.transactions.standing.entry((group.clone(), partition.clone())).or_default();
            if *standing <= *entry {
                *standing = *entry;
                self.groups.entry(group).or_default().store(partition, commit.clone(), self.writer.elapsed());
            }
        }
        self.transactions.committed.push(open);
    }
}

fn fenced() -> KafkaError {
    KafkaError::new(ErrorCode::new(-144), "the producer is fenced")
}
