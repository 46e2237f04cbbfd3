//! The simulated client: it carries out a machine's actions, with librdkafka's habits.

use std::collections::BTreeMap;
use std::time::Duration;

use karafka_core::driver::{Action, Answer, Drained, Machine, Notice, RequestId};
use karafka_core::{
    Commit, ErrorCode, KafkaError, Now, Offset, PartitionStatistics, Statistics, Topic, TopicPartition,
};

use super::{ClientId, Due, World};
use crate::history::Fact;

/// So many actions without the time moving on mean that a machine is spinning.
const MOST_ACTIONS_AT_ONCE: usize = 1_000_000;

#[derive(Debug, Default)]
struct Feed {
    flowing: bool,
    next: Offset,
    /// The log's end as of the last fetch reply; `None` until there is one.
    fetched_until: Option<Offset>,
    /// The last fetch reply hasn't been drained to its end.
    unread: bool,
    fetching: bool,
    out_of_range: bool,
}

pub(super) struct Client {
    pub(super) machine: Machine,
    feeds: BTreeMap<TopicPartition, Feed>,
    /// What it has been asked to give back, and when. Until it has, nothing is fetched.
    revoking: Option<(Vec<TopicPartition>, Duration)>,
    lost: bool,
}

impl Client {
    pub(super) fn new(machine: Machine) -> Self {
        Self { machine, feeds: BTreeMap::new(), revoking: None, lost: false }
    }

    pub(super) fn drop_feeds(&mut self, topic: &Topic) -> Vec<TopicPartition> {
        let gone = self.feeds.keys().filter(|partition| partition.topic() == topic).cloned().collect();
        self.feeds.retain(|partition, _| partition.topic() != topic);
        gone
    }

    pub(super) fn into_partitions(self) -> Vec<TopicPartition> {
        self.feeds.into_keys().collect()
    }
}

impl World {
    /// Says whether the client could take the assignment.
    pub(super) fn assign(&mut self, id: ClientId, partitions: Vec<TopicPartition>) -> bool {
        self.describe_topics(id, partitions.iter().map(|partition| partition.topic().clone()));
        let now = self.now();
        let Some(client) = self.clients.get_mut(&id).filter(|client| client.revoking.is_none()) else { return false };
        for partition in &partitions {
            self.pen.write(id.0, partition, Fact::Assigned);
            client.feeds.insert(partition.clone(), Feed::default());
        }
        client.machine.notify(Notice::Assigned(partitions), now);
        true
    }

    /// Says whether the group must wait for the client.
    pub(super) fn revoke(&mut self, id: ClientId, partitions: Vec<TopicPartition>) -> bool {
        let now = self.now();
        let Some(client) = self.clients.get_mut(&id) else { return true };
        if client.revoking.is_none() && !partitions.is_empty() {
            client.revoking = Some((partitions.clone(), self.pen.elapsed()));
            client.machine.notify(Notice::Revoked { partitions, lost: false }, now);
        }
        client.revoking.is_some()
    }

    pub(super) fn notice_loss(&mut self, id: ClientId) {
        let now = self.now();
        let Some(client) = self.clients.get_mut(&id) else { return };
        let partitions: Vec<_> = std::mem::take(&mut client.feeds).into_keys().collect();
        (client.revoking, client.lost) = (Some((Vec::new(), self.pen.elapsed())), true);
        client.machine.notify(Notice::Revoked { partitions: partitions.clone(), lost: true }, now);
        partitions.iter().for_each(|partition| self.pen.write(id.0, partition, Fact::Lost));
    }

    pub(super) fn answer_arrives(&mut self, id: ClientId, request: RequestId, result: Answer) {
        let now = self.now();
        self.clients.entry(id).and_modify(|client| client.machine.notify(Notice::Answer { request, result }, now));
    }

    /// Sends each client statistics, in which `change` has the last word.
    pub(crate) fn report_statistics(&mut self, mut change: impl FnMut(&mut PartitionStatistics)) {
        let now = self.now();
        for ((member, index), client) in &mut self.clients {
            let figures = client.feeds.iter().map(|(partition, feed)| {
                let mut figures = PartitionStatistics::new(partition.clone());
                feed.fetched_until.into_iter().for_each(|end| figures.set_end_offset(end));
                change(&mut figures);
                figures
            });
            let statistics = Statistics::new(format!("simulated#{member}-{index}"), figures.collect());
            client.machine.notify(Notice::Statistics(statistics), now);
        }
    }

    /// Polls a machine until it has nothing more to ask.
    pub(super) fn serve(&mut self, id: ClientId, now: Now) {
        for _ in 0..MOST_ACTIONS_AT_ONCE {
            let Some(client) = self.clients.get_mut(&id) else { return };
            let action = client.machine.poll(now);
            self.most_held = self.most_held.max(client.machine.held_bytes());
            let Some(action) = action else { return };
            self.carry_out(id, action);
        }
        panic!("the state machine of member {} spins", id.0);
    }

    pub(super) fn carry_out(&mut self, id: ClientId, action: Action) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        let name = client.machine.subscription_group().consumer_group();
        let group = self.groups.get(name);
        match action {
            Action::Fetch { partition, from, .. } => {
                client
                    .feeds
                    .entry(partition.clone())
                    .and_modify(|feed| *feed = Feed { flowing: true, next: from, ..Feed::default() });
                self.fetch(id, &partition);
            }
            Action::Pause { partition, .. } => {
                _ = client.feeds.entry(partition).and_modify(|feed| feed.flowing = false)
            }
            Action::Drain { partition, max_messages, max_bytes, .. } => {
                let drained = self.drain(id, &partition, max_messages, max_bytes).unwrap_or_default();
                self.clients.entry(id).and_modify(|client| client.machine.drained(drained));
            }
            Action::FindCommitted { ref partitions, .. } if self.transactions.is_pending(name, partitions) => {
                self.postpone_lookup(id, action)
            }
            Action::FindCommitted { request, partitions, .. } => {
                let commit = |partition: &TopicPartition| group.and_then(|group| group.commits.get(partition)).cloned();
                let found = partitions.into_iter().map(|partition| (commit(&partition), partition)).collect();
                self.answer(id, request, found);
            }
            Action::FindOffsets { request, targets, .. } => {
                let find = |(partition, target)| {
                    (self.logs.get(&partition).and_then(|log| log.find(target)).map(Commit::new), partition)
                };
                self.answer(id, request, targets.into_iter().map(find).collect());
            }
            Action::Commit { request, commits, .. } => {
                let generation = group.map_or(0, |group| group.generation);
                for (partition, commit) in &commits {
                    self.pen.write(id.0, partition, Fact::CommitSent { offset: commit.offset().get() });
                }
                let wait = self.latency();
                self.schedule(wait, Due::Commit { client: id, generation, request, commits });
            }
            Action::Identify { request, .. } => {
                let lost = || KafkaError::new(ErrorCode::UNKNOWN_MEMBER, "the member has lost its place in the group");
                let result = group.filter(|_| !client.lost).map(|group| group.identify(name, id)).ok_or_else(lost);
                let now = self.now();
                self.clients
                    .entry(id)
                    .and_modify(|client| client.machine.notify(Notice::Identified { request, result }, now));
            }
            Action::Release => self.release(id),
            Action::Close { .. } => self.close(id),
            other => panic!("the simulated client can't carry out {other:?}"),
        }
    }

    fn answer(&mut self, id: ClientId, request: RequestId, found: Vec<(Option<Commit>, TopicPartition)>) {
        let answer = if self.chance(self.weather.failures) {
            Err(KafkaError::new(ErrorCode::TIMED_OUT, "timed out"))
        } else {
            Ok(found.into_iter().map(|(found, partition)| (partition, Ok(found))).collect())
        };
        let wait = self.latency();
        self.schedule(wait, Due::Answer(id, request, answer));
    }

    fn release(&mut self, id: ClientId) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        let Some((partitions, since)) = client.revoking.take() else { return };
        self.slowest_release = self.slowest_release.max(self.pen.elapsed() - since);
        if std::mem::take(&mut client.lost) {
            return self.join(id);
        }
        let name = client.machine.subscription_group().consumer_group().to_owned();
        client.feeds.retain(|partition, _| !partitions.contains(partition));
        let kept: Vec<_> = client.feeds.keys().cloned().collect();
        kept.iter().for_each(|partition| self.fetch(id, partition));
        self.write_departure(id, &partitions);
        self.released(id, &name, &partitions);
    }

    fn close(&mut self, id: ClientId) {
        let Some(Client { machine, feeds, .. }) = self.clients.remove(&id) else { return };
        self.outcomes.push((id.0, self.pen.elapsed(), machine.closed()));
        self.write_departure(id, &feeds.into_keys().collect::<Vec<_>>());
        self.leave(id);
        // One subscription group that stops takes the others with it.
        self.machines().filter(|((member, _), _)| *member == id.0).for_each(|(_, machine)| machine.stop());
    }

    /// A client that was thrown out of its group may leave in good order before it notices.
    fn write_departure(&self, id: ClientId, partitions: &[TopicPartition]) {
        let fact = if self.is_member(id) { Fact::Released } else { Fact::Lost };
        partitions.iter().for_each(|partition| self.pen.write(id.0, partition, fact.clone()));
    }

    /// Wakes the fetches that wait for a partition to grow.
    pub(super) fn grown(&mut self, partition: &TopicPartition) {
        self.clients.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.fetch(id, partition));
    }

    fn fetch(&mut self, id: ClientId, partition: &TopicPartition) {
        let feed = self.clients.get_mut(&id).and_then(|client| client.feeds.get_mut(partition));
        if feed.is_some_and(|feed| feed.flowing && !std::mem::replace(&mut feed.fetching, true)) {
            let wait = Duration::from_millis(self.random.u64(..=self.weather.latency));
            self.schedule(wait, Due::Fetched(id, partition.clone()));
        }
    }

    pub(super) fn fetched(&mut self, id: ClientId, partition: TopicPartition) {
        let now = self.now();
        let (Some(client), Some(log)) = (self.clients.get_mut(&id), self.logs.get(&partition)) else { return };
        let Some(feed) = client.feeds.get_mut(&partition) else { return };
        feed.fetching = false;
        if !feed.flowing || client.revoking.is_some() {
            return;
        }
        feed.out_of_range |= !(log.start..=log.end).contains(&feed.fetched_until.unwrap_or(feed.next));
        if feed.out_of_range {
            // A seek may have gone back to messages that retention took just before.
            self.pen.write(0, &partition, Fact::Expired { below: log.start.get() });
        } else {
            feed.fetched_until = Some(log.end);
        }
        feed.unread = true;
        client.machine.notify(Notice::Readable(partition), now);
    }

    fn drain(
        &mut self,
        id: ClientId,
        partition: &TopicPartition,
        max_messages: usize,
        max_bytes: usize,
    ) -> Option<Drained> {
        let repeated = if self.chance(self.weather.repeats) { self.random.usize(1..10) } else { 0 };
        let (client, log) =
            (self.clients.get_mut(&id).filter(|client| client.revoking.is_none())?, self.logs.get(partition)?);
        let feed = client.feeds.get_mut(partition).filter(|feed| feed.flowing && feed.unread)?;
        let (first, end) = (log.index_of(feed.next), log.index_of(feed.fetched_until.unwrap_or(feed.next)));
        let (mut last, mut bytes) = (first, 0);
        while last < end && last - first < max_messages && bytes < max_bytes {
            (bytes, last) = (bytes + log.messages[last].size(), last + 1);
        }
        let mut drained = Drained::default();
        drained.messages = log.messages[first.saturating_sub(repeated)..last].to_vec();
        drained.left = end - last;
        feed.unread = last < end;
        feed.next =
            if last < end { log.messages[last - 1].offset().next() } else { feed.fetched_until.unwrap_or(feed.next) };
        if last == end {
            (drained.end, drained.out_of_range) =
                (feed.fetched_until.filter(|_| !feed.out_of_range), feed.out_of_range);
            feed.flowing = !feed.out_of_range;
        }
        Some(drained)
    }
}
