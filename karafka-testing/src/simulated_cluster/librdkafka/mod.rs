//! A model of librdkafka's consumer, with the habits that core's `kafka` module works around. The
//! production client runs on it, and the simulated cluster carries its requests.

mod fetcher;
mod member;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use karafka_core::driver::{BackendEvent, BackendState, Command, ConsumerBackend, Drained, MemberSettings};
use karafka_core::{ErrorCode, KafkaError, LeaderEpoch, Offset, TopicPartition};

use super::Log;
use crate::history::{Fact, HistoryWriter};
use fetcher::Fetcher;
pub(super) use member::{GroupMember, Joined};

/// One consumer of one subscription group: the process, the group's index in it, and how often the
/// consumer has been recreated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Instance {
    pub(super) client: super::ClientId,
    pub(super) number: u32,
}

/// What the consumer wants of the cluster.
#[derive(Debug)]
pub(super) enum Outgoing {
    Fetch(TopicPartition),
    /// A request, and the membership that it was sent under.
    Command(Command, Option<Joined>),
}

#[derive(Debug)]
pub(crate) struct Librdkafka {
    pub(super) instance: Instance,
    pub(super) member: GroupMember,
    pub(super) outgoing: Vec<Outgoing>,
    events: VecDeque<BackendEvent>,
    fetchers: BTreeMap<TopicPartition, Fetcher>,
    readable: Vec<TopicPartition>,
    /// The highest leader epoch that it has seen of each partition. It never forgets one.
    leader_epochs: BTreeMap<TopicPartition, LeaderEpoch>,
    fatal_error: Option<KafkaError>,
    writer: HistoryWriter,
}

impl Librdkafka {
    pub(super) fn new(instance: Instance, group: &str, settings: MemberSettings, writer: HistoryWriter) -> Self {
        let (outgoing, events, fetchers, readable, leader_epochs) = Default::default();
        let member = GroupMember::new(group, settings);
        Self { instance, member, outgoing, events, fetchers, readable, leader_epochs, fatal_error: None, writer }
    }

    pub(super) fn push(&mut self, event: BackendEvent) {
        self.events.push_back(event);
    }

    pub(super) fn push_error(&mut self, error: KafkaError) {
        self.push(BackendEvent::Error { error, partition: None });
    }

    pub(super) fn has_events(&self) -> bool {
        !self.events.is_empty() || self.member.has_events()
    }

    /// Each assigned partition, with its log's end as of the last fetch.
    pub(super) fn ends(&self) -> impl Iterator<Item = (&TopicPartition, Option<Offset>)> {
        self.fetchers.iter().map(|(partition, fetcher)| (partition, fetcher.fetched_until()))
    }

    /// Returns whether a fetch request goes out.
    pub(super) fn begin_fetch(&mut self, partition: &TopicPartition) -> bool {
        self.fetchers.get_mut(partition).is_some_and(Fetcher::begin_fetch)
    }

    /// The response to a fetch arrives. The next drain gives `repeats` messages a second time.
    /// Returns whether the offset was out of range.
    pub(super) fn end_fetch(&mut self, partition: &TopicPartition, log: Option<&Log>, repeats: usize) -> bool {
        let Some(fetcher) = self.fetchers.get_mut(partition) else { return false };
        // It takes a lower leader epoch for stale metadata, and so never reads a recreated topic that has one.
        let log = log.filter(|log| {
            let highest = self.leader_epochs.entry(partition.clone()).or_insert(log.leader_epoch());
            *highest = log.leader_epoch().max(*highest);
            *highest == log.leader_epoch()
        });
        // Until a revocation is answered, no partition is fetched.
        let has_news = fetcher.end_fetch(log.filter(|_| !self.member.is_revoking()), repeats);
        self.readable.extend(has_news.then(|| partition.clone()));
        has_news && fetcher.is_out_of_range()
    }
}

impl ConsumerBackend for Librdkafka {
    fn name(&self) -> String {
        let Instance { client: (process, index), number } = self.instance;
        format!("simulated#{process}-{index}{}", "'".repeat(number as usize))
    }

    fn poll(&mut self) -> Option<BackendEvent> {
        let event = self.events.pop_front().or_else(|| self.member.poll())?;
        if let BackendEvent::Error { error, .. } = &event
            && error.is_fatal()
        {
            self.fatal_error = Some(error.clone());
            self.member.fail();
        }
        Some(event)
    }

    fn take_readable(&mut self) -> Vec<TopicPartition> {
        std::mem::take(&mut self.readable)
    }

    fn state(&self, with_member: bool) -> BackendState {
        BackendState {
            member: with_member.then(|| self.member.metadata(self.instance)).flatten(),
            assignment_lost: self.member.is_assignment_lost(),
            has_events: self.has_events(),
            has_fatal_error: self.fatal_error.is_some(),
            is_closed: self.member.is_closed(),
        }
    }

    fn execute(&mut self, command: Command) -> Result<(), KafkaError> {
        match command {
            Command::Subscribe(topics) => self.member.subscribe(topics),
            Command::Unsubscribe => self.member.unsubscribe(),
            Command::Close => match &self.fatal_error {
                Some(error) => return Err(error.clone()),
                None => self.member.close(),
            },
            Command::Assign(partitions) => {
                self.member.assign(&partitions);
                self.fetchers.extend(partitions.into_iter().map(|partition| (partition, Fetcher::default())));
            }
            Command::Unassign(partitions) => {
                self.member.unassign(&partitions);
                self.fetchers.retain(|partition, _| self.member.partitions().contains(partition));
                self.outgoing.extend(self.fetchers.keys().cloned().map(Outgoing::Fetch));
            }
            Command::Fetch { partition, enabled, from } => {
                self.fetchers.entry(partition.clone()).and_modify(|fetcher| fetcher.update(enabled, from));
                self.outgoing.push(Outgoing::Fetch(partition));
            }
            Command::ForgetPosition(partition) => {
                self.fetchers.entry(partition).and_modify(|fetcher| *fetcher = Fetcher::default());
            }
            Command::Send { .. } if self.member.is_closed() => {
                return Err(KafkaError::new(ErrorCode::CLOSED, "closed"));
            }
            command => {
                if let Command::Send { request: karafka_core::driver::Request::Commit(commits), .. } = &command {
                    for (partition, commit) in commits {
                        self.writer.write(
                            self.instance.client.0,
                            partition,
                            Fact::CommitSent { offset: commit.offset().get() },
                        );
                    }
                }
                self.outgoing.push(Outgoing::Command(command, self.member.joined()));
            }
        }
        Ok(())
    }

    fn drain(
        &mut self,
        partition: &TopicPartition,
        max_messages: usize,
        max_bytes: usize,
    ) -> (Drained, Vec<KafkaError>) {
        let fetcher = self.fetchers.get_mut(partition).filter(|_| !self.member.is_revoking());
        (fetcher.and_then(|fetcher| fetcher.drain(max_messages, max_bytes)).unwrap_or_default(), Vec::new())
    }

    fn sync(&mut self, _: bool, _: Instant) -> Result<(), KafkaError> {
        Ok(())
    }

    fn deadline(&self, _: Instant) -> Option<Instant> {
        None
    }

    fn recreate(&mut self) -> Result<(), KafkaError> {
        let instance = Instance { number: self.instance.number + 1, ..self.instance };
        *self = Self::new(instance, self.member.group(), self.member.settings(), self.writer.clone());
        Ok(())
    }

    fn destroy(self, _: Instant) {}
}
