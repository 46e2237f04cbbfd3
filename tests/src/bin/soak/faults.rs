//! What is done to the members and the brokers, one fault at a time.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use karafka_testing::{ApiKey, Entry, Fact, KafkaTool, Proxy};
use parking_lot::Mutex;
use serde_json::json;

use crate::fleet::{self, Fleet};
use crate::options::{Fault, Mode, Protocol};
use crate::round::{Round, wait_for};
use crate::traffic::Orders;
use crate::{clock, witness};

/// How often a crash loop kills every member.
const CRASHES: usize = 5;

impl Fault {
    /// How many of this kind a deck has. Those that take many seconds or start a JVM are rare.
    fn weight(self) -> usize {
        match self {
            Self::Reset => 8,
            Self::Kill | Self::LoseResponses => 6,
            Self::Term | Self::BlackHole => 4,
            Self::FreezeBroker => 3,
            Self::Freeze | Self::AddPartitions => 2,
            Self::CrashLoop | Self::RestartBroker | Self::MoveLeaders => 1,
        }
    }
}

pub(crate) struct Saboteur<'a> {
    round: &'a Round<'a>,
    traffic: &'a Mutex<Orders>,
    random: Rng,
    /// Faults are dealt from a shuffled deck. It begins with one of each kind, so that a short run has all.
    deck: Vec<Fault>,
    /// Each topic, and how many partitions it has now.
    pub(crate) topics: Vec<(String, i32)>,
    /// One for each fault so far.
    pub(crate) notes: Vec<Entry>,
}

impl<'a> Saboteur<'a> {
    pub(crate) fn new(round: &'a Round<'a>, traffic: &'a Mutex<Orders>, random: Rng) -> Self {
        let topics = round.topics().into_iter().map(|topic| (topic, round.options.partitions.into())).collect();
        Self { round, traffic, random, deck: Vec::new(), topics, notes: Vec::new() }
    }

    pub(crate) fn strike(&mut self, fleet: &mut Fleet<'_>) -> Result<()> {
        if self.deck.is_empty() {
            self.shuffle();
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
            Fault::CrashLoop => {
                self.announce(format!("all members get KILL, {CRASHES} times, each soon after work has begun"));
                self.crash_loop(fleet)
            }
            Fault::Reset => {
                self.announce(format!("the connections of member {member} are reset"));
                fleet.proxy(index).reset();
                Ok(())
            }
            Fault::LoseResponses => self.lose_responses(member, fleet.proxy(index)),
            Fault::BlackHole => {
                self.announce(format!("member {member} is in a black hole for longer than its session"));
                self.order_backlog();
                fleet.black_hole(index);
                Ok(())
            }
            Fault::FreezeBroker => {
                // Shorter than the members' session, longer, or longer than the broker's own.
                let time = Duration::from_secs([1, 3, 6][self.random.usize(..3)]);
                let broker = self.random.usize(..self.round.options.brokers);
                self.announce(format!("broker {broker} is frozen for {time:?}"));
                kafka.freeze_broker(broker, time)?;
                // It runs already, so this only waits until its replicas are in sync again.
                Ok(kafka.start_broker(broker)?)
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

    fn shuffle(&mut self) {
        let kinds = &self.round.options.kinds;
        self.deck = kinds.iter().chain(kinds.iter().flat_map(|kind| vec![kind; kind.weight() - 1])).copied().collect();
        let (one_of_each, others) = self.deck.split_at_mut(kinds.len());
        self.random.shuffle(one_of_each);
        self.random.shuffle(others);
    }

    /// Gives every member seconds of work, and time to fetch it. Under parallel keys, that delays no other key.
    fn order_backlog(&mut self) {
        let which = self.round.options.modes.iter().position(|mode| *mode == Mode::ParallelKeys);
        self.traffic.lock().backlog = Some(self.topics[which.unwrap_or(0)].clone());
        std::thread::sleep(Duration::from_millis(300));
    }

    /// Owner after owner dies with the same messages in hand, and none of those is to blame.
    fn crash_loop(&mut self, fleet: &mut Fleet<'_>) -> Result<()> {
        self.order_backlog();
        for _ in 0..CRASHES {
            // No work may be left. A stall is found when the group has to catch up.
            wait_for(Duration::from_secs(10), || fleet.has_worked())?;
            std::thread::sleep(Duration::from_millis(self.random.u64(..300)));
            fleet.replace_all()?;
        }
        Ok(())
    }

    /// The brokers act on a member's requests, and it hears so late or never.
    fn lose_responses(&mut self, member: u32, proxy: &Proxy) -> Result<()> {
        let heartbeat =
            if self.round.protocol == Protocol::Kip848 { ApiKey::ConsumerGroupHeartbeat } else { ApiKey::Heartbeat };
        let mut requests = vec![None, Some(heartbeat), Some(ApiKey::OffsetCommit), Some(ApiKey::Fetch)];
        if self.round.options.modes.contains(&Mode::Transactional) {
            requests.extend([ApiKey::Produce, ApiKey::TxnOffsetCommit, ApiKey::EndTxn].map(Some));
        }
        let (request, lost) = (requests[self.random.usize(..requests.len())], self.random.u8(..3) > 0);
        let which = request.map_or("any request".into(), |request| format!("{request:?}"));
        self.announce(format!("member {member}'s responses to {which} are {}", if lost { "lost" } else { "late" }));
        request.map_or_else(|| proxy.hold_responses(), |request| proxy.hold_responses_to(request));
        // A member without partitions sends no such request.
        wait_for(Duration::from_secs(1), || Ok(proxy.held_responses() > 0))?;
        std::thread::sleep(Duration::from_millis(self.random.u64(..700)));
        if lost {
            proxy.reset();
        }
        proxy.heal();
        Ok(())
    }

    fn announce(&mut self, what: String) {
        self.round.show_progress(format_args!("fault {} of {}: {what}", self.notes.len() + 1, self.round.faults));
        self.notes.push(Entry::new(clock::now(), 0, None, Fact::Note(what)));
    }

    /// Makes the next broker each partition's preferred leader, and holds an election.
    fn move_leaders(&self) -> Result<()> {
        let (kafka, brokers) = (self.round.kafka, self.round.options.brokers);
        let protocol = self.round.protocol;
        let internal = [
            (witness::COMMITS.to_owned(), witness::COMMIT_PARTITIONS),
            (protocol.dead_letter_topic(), 1),
            (protocol.output_topic(), 1),
        ];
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
