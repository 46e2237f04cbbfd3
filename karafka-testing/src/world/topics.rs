//! Topics that come and go while clients run.

use std::collections::BTreeMap;

use karafka_core::driver::{Notice, TopicDescription, TopicId};
use karafka_core::{Topic, TopicPartition};

use super::{ClientId, World};
use crate::history::Fact;

impl World {
    /// Tells a client what has become of the topics that its routes name, and of `others`.
    pub(super) fn describe_topics(&mut self, id: ClientId, others: impl IntoIterator<Item = Topic>) {
        let Some(client) = self.clients.get(&id) else { return };
        let describe = |topic: Topic| {
            let id = TopicId::new(self.deletions.get(&topic).copied().unwrap_or(0) + 1);
            let description = TopicDescription::new(Some(id), self.partitions_of(&topic));
            (topic, Ok(Some(description).filter(|description| description.partitions > 0)))
        };
        let named = client.machine.subscription_group().topics().iter().cloned();
        let (topics, now) = (named.chain(others).map(describe).collect(), self.now());
        let notice = Notice::Described { cluster: Some("simulated".into()), topics };
        self.clients.entry(id).and_modify(|client| client.machine.notify(notice, now));
    }

    /// Tells each client which topics it has routes for, as a real one learns by asking.
    pub(crate) fn announce_topics(&mut self) {
        let now = self.now();
        for client in self.clients.values_mut() {
            let group = client.machine.subscription_group();
            let is_routed = |at: &&TopicPartition| group.topics().contains(at.topic()) || group.route_of(at).is_some();
            // The last of a topic's partitions is the one that counts.
            let counts = self.logs.keys().filter(is_routed).map(|at| (at.topic().clone(), at.partition().get() + 1));
            client.machine.notify(Notice::Topics(counts.collect::<BTreeMap<_, _>>()), now);
        }
    }

    /// Its commits go with it, as on a real broker.
    pub(crate) fn delete(&mut self, topic: &Topic) {
        let now = self.now();
        self.logs.retain(|partition, _| partition.topic() != topic);
        self.withheld.retain(|partition| partition.topic() != topic);
        self.groups.values_mut().for_each(|group| group.forget(topic));
        *self.deletions.entry(topic.clone()).or_default() += 1;
        self.clients
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.describe_topics(id, [topic.clone()]));
        for ((member, _), client) in &mut self.clients {
            let gone = client.drop_feeds(topic);
            gone.iter().for_each(|partition| self.pen.write(*member, partition, Fact::Lost));
            client.machine.notify(Notice::Deleted(gone), now);
        }
        self.announce_topics();
    }
}
