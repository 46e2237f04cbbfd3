//! What is done to the members and the brokers, one fault at a time.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use karafka_testing::{Entry, Fact, KafkaTool};
use serde_json::json;

use crate::fleet::{self, Fleet};
use crate::options::Fault;
use crate::round::{Round, wait_for};
use crate::{clock, witness};

pub(crate) struct Saboteur<'a> {
    round: &'a Round<'a>,
    random: Rng,
    /// Faults are dealt from a shuffled deck, so that even a short run has every kind.
    deck: Vec<Fault>,
    /// Each topic, and how many partitions it has now.
    pub(crate) topics: Vec<(String, i32)>,
    /// One for each fault so far.
    pub(crate) notes: Vec<Entry>,
}

impl<'a> Saboteur<'a> {
    pub(crate) fn new(round: &'a Round<'a>, random: Rng) -> Self {
        let topics = round.topics().into_iter().map(|topic| (topic, round.options.partitions.into())).collect();
        Self { round, random, deck: Vec::new(), topics, notes: Vec::new() }
    }

    pub(crate) fn strike(&mut self, fleet: &mut Fleet<'_>) -> Result<()> {
        if self.deck.is_empty() {
            self.deck.clone_from(&self.round.options.kinds);
            self.random.shuffle(&mut self.deck);
        }
        let (kafka, index) = (self.round.kafka, self.random.usize(..fleet::SIZE));
        let member = fleet.member(index);
        match self.deck.remove(0) {
            Fault::Kill => {
                self.announce(format!("member {member} gets KILL"));
                fleet.replace(index, libc::SIGKILL)
            }
            Fault::Term => {
                self.announce(format!("member {member} gets TERM"));
                fleet.replace(index, libc::SIGTERM)
            }
            Fault::Freeze => {
                self.announce(format!("member {member} gets STOP, and CONT after its session"));
                fleet.freeze(index)
            }
            Fault::RestartBroker => {
                let (broker, killed) = (self.random.usize(..self.round.options.brokers), self.random.bool());
                self.announce(format!(
                    "broker {broker} is {}, and starts again",
                    if killed { "killed" } else { "stopped" }
                ));
                if killed { kafka.kill_broker(broker) } else { kafka.stop_broker(broker) }?;
                Ok(kafka.start_broker(broker)?)
            }
            Fault::MoveLeaders => {
                self.announce("every leader moves, and so does the group's coordinator".into());
                self.move_leaders()
            }
            Fault::AddPartitions => {
                let which = self.random.usize(..self.topics.len());
                self.topics[which].1 += 1;
                let (topic, count) = self.topics[which].clone();
                self.announce(format!("{topic} grows to {count} partitions"));
                Ok(kafka.add_partitions(&topic, count)?)
            }
        }
    }

    fn announce(&mut self, what: String) {
        self.round.show_progress(format_args!("fault {} of {}: {what}", self.notes.len() + 1, self.round.faults));
        self.notes.push(Entry::new(clock::now(), 0, None, Fact::Note(what)));
    }

    /// Makes the next broker each partition's preferred leader, and holds an election.
    fn move_leaders(&self) -> Result<()> {
        let (kafka, brokers) = (self.round.kafka, self.round.options.brokers);
        let internal =
            [(witness::COMMITS.to_owned(), witness::COMMIT_PARTITIONS), (self.round.protocol.dead_letter_topic(), 1)];
        let (mut plan, mut before) = (Vec::new(), Vec::new());
        for (topic, count) in self.topics.iter().chain(&internal) {
            for partition in 0..*count {
                let leader = kafka.leader(topic, partition)?;
                let replicas: Vec<_> = (1..=brokers).map(|step| (leader + step) % brokers).collect();
                plan.push(json!({ "topic": topic, "partition": partition, "replicas": replicas }));
                before.push((topic, partition, leader));
            }
        }
        let file = self.round.folder.join("reassignment.json");
        std::fs::write(&file, json!({ "version": 1, "partitions": plan }).to_string())?;
        let file = file.to_string_lossy();
        kafka.tool(KafkaTool::ReassignPartitions, ["--execute", "--reassignment-json-file", &file])?;
        kafka.tool(KafkaTool::LeaderElection, ["--election-type", "preferred", "--all-topic-partitions"])?;
        let (topic, partition, leader) = before[0];
        let moved = wait_for(Duration::from_secs(30), || Ok(kafka.leader(topic, partition)? != leader))?;
        ensure!(moved, "the leader of {topic}/{partition} did not move");
        Ok(())
    }
}
