//! Takes one seed from its start, through its faults, to the verdict on guarantees 6 to 8.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use karafka_core::driver::{GroupProtocol, Machine, MemberSettings};
use karafka_core::{BuildError, PartitionState, PartitionStatus, Phase, Record, RunError, Topic, TopicPartition};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::faults::MOST_PARTITIONS;
use super::handlers::Form;
use super::plan::{CANARY, LARGEST_MESSAGE, Plan, Subscription, TOPIC, pick};
use super::script::{Actor, Script, is_killer};
use super::variant::Order;
use super::{Subject, order_of_key, outputs};
use crate::history::{Fact, Guarantee, History, HistoryWriter, Violation};
use crate::simulated_cluster::{Conditions, Recorder, Running, SimulatedCluster, Witness};

/// How long everything has to catch up, and then to stop.
const TIMEOUT: Duration = Duration::from_secs(1800);
pub(super) const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
/// The shortest `offsets.retention.minutes` that a broker allows.
const RETENTION: Duration = Duration::from_secs(60);
/// tokio's timers are late by up to a millisecond each.
pub(super) const SLACK: Duration = Duration::from_millis(5);

pub(super) struct Director<'a> {
    subject: &'a Subject,
    pub(super) cluster: Running,
    pub(super) writer: HistoryWriter,
    pub(super) random: Rng,
    /// For a scripted run.
    pub(super) scripted: Option<(Plan, Arc<Mutex<Script>>)>,
    pub(super) topics: Vec<Topic>,
    written: u64,
    /// When each member was told to stop.
    pub(super) stops: BTreeMap<u32, Duration>,
}

impl<'a> Director<'a> {
    pub(super) fn new(subject: &'a Subject, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let protocol = pick(&mut random, [GroupProtocol::Eager, GroupProtocol::Cooperative, GroupProtocol::Consumer]);
        let member = MemberSettings { protocol, is_static: random.usize(..3) == 0, session_timeout: SESSION_TIMEOUT };
        let mut cluster = SimulatedCluster::new(member, random.u64(..));
        let [failures, delays, repeats] = [0.1, 0.03, 0.2].map(|chance| pick(&mut random, [0.0, chance]));
        cluster.conditions =
            Conditions { latency: pick(&mut random, [0, 5, 50]), failures, delays, repeats, ..Conditions::default() };
        cluster.conditions.metadata_limit = pick(&mut random, [Some(22), None, None, None]);
        cluster.writer.note(0, None, format!("{member:?}, {:?}", cluster.conditions));
        let scripted = match subject {
            Subject::Scripted(variants) => {
                let plan = Plan::new(variants, cluster.conditions.metadata_limit.is_none(), &mut random);
                let limit = &mut cluster.conditions.metadata_limit;
                *limit = limit.map(|bytes| bytes.max(plan.variant.least_metadata));
                cluster.order_of = match plan.variant.order {
                    Order::Partition => Box::new(|_| Some(0)),
                    Order::Key => Box::new(order_of_key),
                    Order::None => Box::new(|_| None),
                };
                Some((plan, Arc::new(Mutex::new(Script::new(random.fork())))))
            }
            Subject::App { order_of, .. } => {
                let order_of = Arc::clone(order_of);
                cluster.order_of = Box::new(move |message| order_of(message));
                None
            }
        };
        Self {
            subject,
            writer: cluster.writer.clone(),
            cluster: cluster.spawn(),
            random,
            scripted,
            topics: Vec::new(),
            written: 0,
            stops: BTreeMap::new(),
        }
    }

    pub(super) async fn run(mut self) -> (History, Result<(), Violation>) {
        self.set_up();
        let watched = self.play().await;
        assert!(!self.cluster.has_died(), "the state machine has panicked; see above");
        let complaint = self.scripted.as_ref().and_then(|(_, script)| script.lock().violation.take());
        let complaint = self.cluster.lock().violation.take().or(complaint);
        let history = self.writer.read(std::mem::take);
        let promised = self.scripted.iter().try_for_each(|(plan, _)| plan.variant.check_promises(&history, plan.dice));
        let transactional = self.scripted.as_ref().is_some_and(|(plan, _)| plan.variant.transactional);
        let once = if transactional { outputs::check(&self.cluster.lock(), history.entries()) } else { Ok(()) };
        (history, complaint.map_or(watched, Err).and(promised).and(once))
    }

    fn set_up(&mut self) {
        if self.try_start_member().is_err() {
            self.scripted
                .iter_mut()
                .filter(|(plan, _)| plan.form == Form::Manual)
                .for_each(|(plan, _)| plan.form = Form::Consumer);
            self.start_member();
        }
        let mut cluster = self.cluster.lock();
        self.topics = if self.scripted.is_some() { vec![TOPIC.into(), CANARY.into()] } else { cluster.topics() };
        for (index, topic) in self.topics.iter().enumerate() {
            assert!(
                !self.topics[..index].contains(topic),
                "a simulation takes one route for each topic, and {topic} has two"
            );
            cluster.grow(topic, if self.scripted.is_some() && topic == CANARY { 1 } else { self.random.i32(1..=4) });
            // A recreated topic may then have lower leader epochs than the old one.
            if self.random.bool() {
                cluster.elect_leader(&TopicPartition::new(topic, 0), 0.into());
            }
        }
        for topic in cluster.deferral_topics() {
            cluster.create_unnoticed(&topic, MOST_PARTITIONS);
        }
        drop(cluster);
        if let Some((plan, _)) = &self.scripted {
            self.writer.note(0, None, format!("{plan:?}"));
            self.topics = vec![TOPIC.into()];
        }
        (0..self.random.usize(..3)).for_each(|_| self.start_member());
        let backlog = pick(&mut self.random, [0, 0, 30, 30, 200, 200, 200, 900]);
        self.write(backlog);
    }

    fn try_start_member(&mut self) -> Result<u32, BuildError> {
        let (mut cluster, writer) = (self.cluster.lock(), self.writer.clone());
        let member = cluster.next_member();
        let (app, witness) = match (self.subject, &self.scripted) {
            (Subject::App { make, .. }, _) => (make(), Witness::Events),
            (_, scripted) => {
                let (plan, script) = scripted.as_ref().expect("a scripted run has a plan");
                // Only the broker can say what a transaction has done, so its handlers' account is left out.
                let (writer, witness) = if plan.variant.transactional {
                    (HistoryWriter::new(), Witness::Events)
                } else {
                    (writer.clone(), Witness::Handlers)
                };
                let (script, variant, outbox) = (Arc::clone(script), plan.variant.clone(), Arc::clone(&cluster.outbox));
                (plan.app(&Actor { script, writer, member, variant, outbox }), witness)
            }
        };
        cluster.start(app.observer(Recorder::new(writer, member, witness)))
    }

    pub(super) fn start_member(&mut self) {
        let is_alone = self.scripted.as_ref().is_some_and(|(plan, _)| plan.subscription == Subscription::Assigned);
        if is_alone && !self.cluster.lock().members().is_empty() {
            return;
        }
        let member = self.try_start_member().unwrap_or_else(|error| panic!("{error}"));
        self.writer.note(member, None, "starts");
    }

    pub(super) fn stop_member(&mut self, member: u32) {
        self.stops.entry(member).or_insert(self.writer.elapsed());
        self.wind_down(member, Machine::stop);
    }

    pub(super) fn wind_down(&self, member: u32, how: fn(&Machine)) {
        for (_, machine) in self.cluster.lock().machines().filter(|((owner, _), _)| *owner == member) {
            how(machine);
        }
    }

    pub(super) fn write(&mut self, count: usize) {
        let mut cluster = self.cluster.lock();
        for _ in 0..count {
            self.written += 1;
            let record = match (self.subject, &self.scripted) {
                (Subject::App { traffic, .. }, _) => {
                    traffic(&self.topics[self.random.usize(..self.topics.len())], self.written)
                }
                (_, scripted) => {
                    scripted.as_ref().expect("a scripted run has a plan").0.record(self.written, &mut self.random)
                }
            };
            let message =
                cluster.append(&record).unwrap_or_else(|error| panic!("the traffic can't be written: {error}"));
            if let Some((_, script)) = self.scripted.as_ref().filter(|_| is_killer(&message)) {
                script.lock().killer = Some(message.clone());
            }
            if self.random.usize(..12) == 0 {
                cluster.leave_hole(message.topic_partition(), self.random.i64(1..5));
            }
        }
    }

    async fn play(&mut self) -> Result<(), Violation> {
        for _ in 0..self.random.usize(5..30) {
            let longest = pick(&mut self.random, [10, 200, 1500]);
            sleep(Duration::from_millis(self.random.u64(..longest))).await;
            if self.random.usize(..6) == 0 {
                self.probe().await?;
            }
            self.disturb().await?;
        }
        self.catch_up().await;
        let settled = self.check_memory();
        let members = self.cluster.lock().members();
        members.into_iter().for_each(|member| self.stop_member(member));
        self.wait_until(|director| director.cluster.lock().members().is_empty()).await;
        settled.and(self.check_stops())
    }

    async fn wait_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let (deadline, mut step) = (self.writer.elapsed() + TIMEOUT, Duration::from_millis(50));
        while !done(self) && self.writer.elapsed() < deadline && !self.cluster.has_died() {
            sleep(step).await;
            // A process that a message kills is soon restarted.
            let is_crashing = self.scripted.as_ref().is_some_and(|(_, script)| script.lock().killer.is_some());
            step = (step + step / 8).min(if is_crashing { SESSION_TIMEOUT } else { TIMEOUT });
        }
    }

    /// The partitions that the app consumes, each with its commit and its end.
    fn progress(&self) -> Vec<(TopicPartition, Option<i64>, i64)> {
        let cluster = self.cluster.lock();
        let consumed = cluster
            .logs
            .iter()
            .filter(|(at, _)| self.topics.contains(at.topic()) || (self.scripted.is_some() && at.topic() == CANARY));
        consumed
            .map(|(at, log)| (at.clone(), cluster.committed(at).map(|commit| commit.offset().get()), log.end.get()))
            .collect()
    }

    async fn catch_up(&mut self) {
        self.writer.note(0, None, "faults stop");
        self.calm_down();
        // A member that reads a recreated topic at its old offsets looks caught up until its next refresh.
        if self.writer.has_truncations() {
            sleep(Duration::from_secs(15)).await;
        }
        self.wait_to_catch_up().await;
        // Idle partitions must renew their commits, or the next owners repeat everything.
        if self.scripted.is_some() && self.random.usize(..10) == 0 {
            sleep(RETENTION).await;
            self.cluster.lock().expire_commits(RETENTION, false);
            let members = self.cluster.lock().members();
            members.into_iter().for_each(|member| self.cluster.lock().crash(member, Duration::ZERO));
            self.wait_to_catch_up().await;
        }
        self.note_settled();
    }

    async fn wait_to_catch_up(&mut self) {
        // A seek or a pause that is under way must have had its effect before the end is judged.
        let mut times_caught_up = 0;
        self.wait_until(|director| {
            director.calm_down();
            let caught_up =
                director.progress().iter().all(|(_, committed, end)| *committed == Some(*end)) && director.is_at_rest();
            times_caught_up = if caught_up { times_caught_up + 1 } else { 0 };
            times_caught_up > 1
        })
        .await;
    }

    fn note_settled(&mut self) {
        let statuses: Vec<_> = self.cluster.lock().machines().flat_map(|(_, machine)| machine.partitions()).collect();
        for (partition, committed, end) in self.progress() {
            // A user's handler may have a good reason never to get through, as long as it is told.
            let explained = |state| {
                !matches!(state, PartitionState::Idle | PartitionState::Working | PartitionState::WaitingForMemory)
            };
            if self.scripted.is_some()
                || !statuses
                    .iter()
                    .any(|status| status.partition == partition && (explained(status.state) || status.deferred > 0))
            {
                self.writer.write(0, &partition, Fact::Settled { committed, end });
            }
        }
    }

    fn is_at_rest(&self) -> bool {
        let (consumed, mut cluster) = (self.progress(), self.cluster.lock());
        // Only a partition's owner knows what is deferred.
        let owned: Vec<_> = cluster.machines().flat_map(|(_, machine)| machine.partitions()).collect();
        let at_rest = |status: &PartitionStatus| status.state == PartitionState::Idle && status.deferred == 0;
        !cluster.is_rebalancing()
            && cluster.machines().any(|(_, machine)| machine.phase() == Phase::Running)
            && owned.iter().all(at_rest)
            && consumed.iter().all(|(partition, ..)| owned.iter().any(|status| status.partition == *partition))
    }

    fn calm_down(&mut self) {
        let mut cluster = self.cluster.lock();
        cluster.conditions = Conditions {
            latency: cluster.conditions.latency,
            metadata_limit: cluster.conditions.metadata_limit,
            ..Conditions::default()
        };
        if let Some((_, script)) = &self.scripted {
            script.lock().mischief = 0.0;
            for (member, partition) in std::mem::take(&mut script.lock().paused) {
                cluster
                    .machines()
                    .filter(|((owner, _), _)| *owner == member)
                    .for_each(|(_, machine)| _ = machine.partition(partition.clone()).resume());
            }
        }
        let phases: Vec<_> = cluster.machines().map(|((member, _), machine)| (member, machine.phase())).collect();
        drop(cluster);
        phases
            .iter()
            .filter(|(_, phase)| matches!(phase, Phase::Quieting | Phase::Quiet))
            .for_each(|(member, _)| self.stop_member(*member));
        if phases.iter().all(|(member, phase)| *phase != Phase::Running || self.stops.contains_key(member)) {
            self.start_member();
        }
    }

    /// Guarantee 6: a message for an idle partition is handled at once, whatever the others do.
    async fn probe(&mut self) -> Result<(), Violation> {
        // The last disturbance must have reached the members before they are judged to be idle.
        sleep(SLACK).await;
        let Some((_, script)) = self.scripted.as_ref().filter(|(plan, _)| plan.is_roomy()) else { return Ok(()) };
        let (message, wait, before) = {
            let mut cluster = self.cluster.lock();
            let idle = cluster
                .machines()
                .flat_map(|(_, machine)| machine.partitions())
                .any(|status| status.partition.topic() == CANARY && status.state == PartitionState::Idle);
            if !idle
                || cluster.is_rebalancing()
                || cluster.conditions.outage
                || cluster.is_recovering()
                || !self.stops.keys().all(|member| !cluster.members().contains(member))
            {
                return Ok(());
            }
            let message = cluster.append(&Record::to(CANARY)).expect("the canary's topic exists");
            (message, Duration::from_millis(cluster.conditions.latency) + SLACK, cluster.last_rebalance)
        };
        sleep(wait).await;
        if script.lock().last_canary == Some(message.offset()) || self.cluster.lock().last_rebalance != before {
            return Ok(());
        }
        let (offset, at) = (message.offset(), self.writer.elapsed());
        let statuses = Vec::from_iter(self.cluster.lock().machines().flat_map(|(_, machine)| machine.partitions()));
        let state = statuses.iter().find(|status| status.partition.topic() == CANARY).map(|status| status.state);
        // Its member has begun to rejoin or to replace its client, and the group hasn't heard of that yet.
        if state == Some(PartitionState::Leaving) || self.cluster.lock().is_rebalancing() {
            return Ok(());
        }
        Err(Violation::new(
            Guarantee::Independence,
            format!("at {at:?}, offset {offset} of the idle {CANARY}/0 had waited {wait:?}, and is {state:?}"),
        ))
    }

    /// Guarantee 7. Half the budget is for held messages, and one drain may overshoot it. Deferred messages that are
    /// due may take a quarter more, and one for each partition.
    fn check_memory(&self) -> Result<(), Violation> {
        let Some((plan, _)) = &self.scripted else { return Ok(()) };
        let (mut cluster, half) = (self.cluster.lock(), plan.budget / 2);
        let defers = !cluster.deferral_topics().is_empty();
        let recalled = if defers { half / 2 + MOST_PARTITIONS as usize * (LARGEST_MESSAGE + 512) } else { 0 };
        let (most, ceiling) = (cluster.most_held, half + half.min(256 << 10) + LARGEST_MESSAGE + 512 + recalled);
        let left: usize = cluster.machines().map(|(_, machine)| machine.held_bytes()).sum();
        match () {
            () if most > ceiling => Err(format!("a member held {most} bytes, and the ceiling is {ceiling}")),
            () if left > 0 => Err(format!("{left} bytes still count as held at the end")),
            () => Ok(()),
        }
        .map_err(|what| Violation::new(Guarantee::BoundedMemory, what))
    }

    /// Guarantee 8, and the part of 6 that says that a handler never costs the membership.
    fn check_stops(&self) -> Result<(), Violation> {
        let cluster = self.cluster.lock();
        let late = |what| Err(Violation::new(Guarantee::StopMeansStop, what));
        if let Some(member) = cluster.members().first() {
            return late(format!("member {member} has not stopped after {TIMEOUT:?}"));
        }
        let Some((plan, _)) = &self.scripted else { return Ok(()) };
        for (member, at, outcome) in &cluster.outcomes {
            match (self.stops.get(member), outcome) {
                (Some(asked), Ok(()) | Err(RunError::LastCommitFailed(_)))
                    if *at - *asked <= plan.shutdown_timeout + SLACK => {}
                (Some(asked), Ok(()) | Err(RunError::LastCommitFailed(_))) => {
                    return late(format!("member {member} took {:?} to stop", *at - *asked));
                }
                _ => {
                    return Err(Violation::new(
                        Guarantee::NoSilentStall,
                        format!("member {member} stopped with {outcome:?}"),
                    ));
                }
            }
        }
        if cluster.slowest_release > plan.revoke_timeout + SLACK {
            return Err(Violation::new(
                Guarantee::Independence,
                format!("a member kept a rebalance waiting for {:?}", cluster.slowest_release),
            ));
        }
        Ok(())
    }
}
