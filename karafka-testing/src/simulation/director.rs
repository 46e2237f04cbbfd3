//! Takes one seed from its start, through its faults, to the verdict on guarantees 6 to 8.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use karafka_core::driver::{GroupProtocol, MemberSettings};
use karafka_core::{BuildError, PartitionState, Phase, Record, RunError, Topic, TopicPartition};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::handlers::Form;
use super::plan::{CANARY, LARGEST_MESSAGE, Plan, Subscription, TOPIC, pick};
use super::script::{Actor, Script, is_killer};
use super::variant::Order;
use super::{Subject, order_of_key, outputs};
use crate::history::{Fact, Guarantee, History, Pen, Violation};
use crate::world::{Recorder, Running, Weather, Witness, World};

/// How long everything has to catch up, and then to stop.
const TIMEOUT: Duration = Duration::from_secs(1800);
pub(super) const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
/// The shortest `offsets.retention.minutes` that a broker allows.
const RETENTION: Duration = Duration::from_secs(60);
/// tokio's timers are late by up to a millisecond each.
pub(super) const SLACK: Duration = Duration::from_millis(5);

pub(super) struct Director<'a> {
    subject: &'a Subject,
    pub(super) world: Running,
    pub(super) pen: Pen,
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
        let mut world = World::new(member, random.u64(..));
        let [failures, delays, repeats] = [0.1, 0.03, 0.2].map(|chance| pick(&mut random, [0.0, chance]));
        world.weather =
            Weather { latency: pick(&mut random, [0, 5, 50]), failures, delays, repeats, ..Weather::default() };
        world.weather.metadata_limit = pick(&mut random, [Some(22), None, None, None]);
        world.pen.note(0, None, format!("{member:?}, {:?}", world.weather));
        let scripted = match subject {
            Subject::Scripted(variants) => {
                let plan = Plan::new(variants, world.weather.metadata_limit.is_none(), &mut random);
                world.order_of = match plan.variant.order {
                    Order::Partition => Box::new(|_| Some(0)),
                    Order::Key => Box::new(order_of_key),
                    Order::None => Box::new(|_| None),
                };
                Some((plan, Arc::new(Mutex::new(Script::new(random.fork())))))
            }
            Subject::App { order_of, .. } => {
                let order_of = Arc::clone(order_of);
                world.order_of = Box::new(move |message| order_of(message));
                None
            }
        };
        Self {
            subject,
            pen: world.pen.clone(),
            world: world.spawn(),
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
        assert!(!self.world.has_died(), "the state machine has panicked; see above");
        let complaint = self.scripted.as_ref().and_then(|(_, script)| script.lock().violation.take());
        let complaint = self.world.lock().violation.take().or(complaint);
        let history = self.pen.read(std::mem::take);
        let promised = self.scripted.iter().try_for_each(|(plan, _)| plan.variant.check_promises(&history, plan.dice));
        let transactional = self.scripted.as_ref().is_some_and(|(plan, _)| plan.variant.transactional);
        let once = if transactional { outputs::check(&self.world.lock(), history.entries()) } else { Ok(()) };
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
        let mut world = self.world.lock();
        self.topics = if self.scripted.is_some() { vec![TOPIC.into(), CANARY.into()] } else { world.topics() };
        for (index, topic) in self.topics.iter().enumerate() {
            assert!(
                !self.topics[..index].contains(topic),
                "a simulation takes one route for each topic, and {topic} has two"
            );
            world.grow(topic, if self.scripted.is_some() && topic == CANARY { 1 } else { self.random.i32(1..=4) });
            // A recreated topic may then have lower leader epochs than the old one.
            if self.random.bool() {
                world.elect_leader(&TopicPartition::new(topic, 0), 0.into());
            }
        }
        drop(world);
        if let Some((plan, _)) = &self.scripted {
            self.pen.note(0, None, format!("{plan:?}"));
            self.topics = vec![TOPIC.into()];
        }
        (0..self.random.usize(..3)).for_each(|_| self.start_member());
        let backlog = pick(&mut self.random, [0, 0, 30, 30, 200, 200, 200, 900]);
        self.write(backlog);
    }

    fn try_start_member(&mut self) -> Result<u32, BuildError> {
        let (mut world, pen) = (self.world.lock(), self.pen.clone());
        let member = world.next_member();
        let (app, witness) = match (self.subject, &self.scripted) {
            (Subject::App { make, .. }, _) => (make(), Witness::Events),
            (_, scripted) => {
                let (plan, script) = scripted.as_ref().expect("a scripted run has a plan");
                // Only the broker can say what a transaction has done, so its handlers' account is left out.
                let (pen, witness) = if plan.variant.transactional {
                    (Pen::new(), Witness::Events)
                } else {
                    (pen.clone(), Witness::Handlers)
                };
                let (script, variant, outbox) = (Arc::clone(script), plan.variant.clone(), Arc::clone(&world.outbox));
                (plan.app(&Actor { script, pen, member, variant, outbox }), witness)
            }
        };
        world.start(app.observer(Recorder::new(pen, member, witness)))
    }

    pub(super) fn start_member(&mut self) {
        let is_alone = self.scripted.as_ref().is_some_and(|(plan, _)| plan.subscription == Subscription::Assigned);
        if is_alone && !self.world.lock().members().is_empty() {
            return;
        }
        let member = self.try_start_member().unwrap_or_else(|error| panic!("{error}"));
        self.pen.note(member, None, "starts");
    }

    pub(super) fn stop_member(&mut self, member: u32) {
        self.stops.entry(member).or_insert(self.pen.elapsed());
        self.world.lock().machines().filter(|((owner, _), _)| *owner == member).for_each(|(_, machine)| machine.stop());
    }

    pub(super) fn write(&mut self, count: usize) {
        let mut world = self.world.lock();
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
            let message = world.append(&record).unwrap_or_else(|error| panic!("the traffic can't be written: {error}"));
            if let Some((_, script)) = self.scripted.as_ref().filter(|_| is_killer(&message)) {
                script.lock().killer = Some(message.clone());
            }
            if self.random.usize(..12) == 0 {
                world.leave_hole(message.topic_partition(), self.random.i64(1..5));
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
        let members = self.world.lock().members();
        members.into_iter().for_each(|member| self.stop_member(member));
        self.wait_until(|director| director.world.lock().members().is_empty()).await;
        settled.and(self.check_stops())
    }

    async fn wait_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let (deadline, mut step) = (self.pen.elapsed() + TIMEOUT, Duration::from_millis(50));
        while !done(self) && self.pen.elapsed() < deadline && !self.world.has_died() {
            sleep(step).await;
            // A process that a message kills is soon restarted.
            let is_crashing = self.scripted.as_ref().is_some_and(|(_, script)| script.lock().killer.is_some());
            step = (step + step / 8).min(if is_crashing { SESSION_TIMEOUT } else { TIMEOUT });
        }
    }

    /// The partitions that the app consumes, each with its commit and its end.
    fn progress(&self) -> Vec<(TopicPartition, Option<i64>, i64)> {
        let world = self.world.lock();
        let consumed = world
            .logs
            .iter()
            .filter(|(at, _)| self.topics.contains(at.topic()) || (self.scripted.is_some() && at.topic() == CANARY));
        consumed
            .map(|(at, log)| (at.clone(), world.committed(at).map(|commit| commit.offset().get()), log.end.get()))
            .collect()
    }

    async fn catch_up(&mut self) {
        self.pen.note(0, None, "faults stop");
        self.calm_down();
        // A member that reads a recreated topic at its old offsets looks caught up until its next refresh.
        if self.pen.has_truncations() {
            sleep(Duration::from_secs(15)).await;
        }
        self.wait_to_catch_up().await;
        // Idle partitions must renew their commits, or the next owners repeat everything.
        if self.scripted.is_some() && self.random.usize(..10) == 0 {
            sleep(RETENTION).await;
            self.world.lock().expire_commits(RETENTION, false);
            let members = self.world.lock().members();
            members.into_iter().for_each(|member| self.world.lock().crash(member, Duration::ZERO));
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
        let statuses: Vec<_> = self.world.lock().machines().flat_map(|(_, machine)| machine.partitions()).collect();
        for (partition, committed, end) in self.progress() {
            // A user's handler may have a good reason never to get through, as long as it is told.
            let explained = |state| {
                !matches!(state, PartitionState::Idle | PartitionState::Working | PartitionState::WaitingForMemory)
            };
            if self.scripted.is_some()
                || !statuses.iter().any(|status| status.partition == partition && explained(status.state))
            {
                self.pen.write(0, &partition, Fact::Settled { committed, end });
            }
        }
    }

    fn is_at_rest(&self) -> bool {
        let mut world = self.world.lock();
        let at_rest = |state| state == PartitionState::Idle;
        !world.is_rebalancing()
            && world.machines().all(|(_, machine)| machine.partitions().iter().all(|status| at_rest(status.state)))
    }

    fn calm_down(&mut self) {
        let mut world = self.world.lock();
        world.weather = Weather {
            latency: world.weather.latency,
            metadata_limit: world.weather.metadata_limit,
            ..Weather::default()
        };
        if let Some((_, script)) = &self.scripted {
            script.lock().mischief = 0.0;
            for (member, partition) in std::mem::take(&mut script.lock().paused) {
                world
                    .machines()
                    .filter(|((owner, _), _)| *owner == member)
                    .for_each(|(_, machine)| _ = machine.partition(partition.clone()).resume());
            }
        }
        let phases: Vec<_> = world.machines().map(|((member, _), machine)| (member, machine.phase())).collect();
        drop(world);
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
            let mut world = self.world.lock();
            let idle = world
                .machines()
                .flat_map(|(_, machine)| machine.partitions())
                .any(|status| status.partition.topic() == CANARY && status.state == PartitionState::Idle);
            if !idle
                || world.is_rebalancing()
                || world.weather.outage
                || world.is_recovering()
                || !self.stops.keys().all(|member| !world.members().contains(member))
            {
                return Ok(());
            }
            let message = world.append(&Record::to(CANARY)).expect("the canary's topic exists");
            (message, Duration::from_millis(world.weather.latency) + SLACK, world.last_rebalance)
        };
        sleep(wait).await;
        if script.lock().last_canary == Some(message.offset()) || self.world.lock().last_rebalance != before {
            return Ok(());
        }
        let (offset, at) = (message.offset(), self.pen.elapsed());
        Err(Violation::new(
            Guarantee::Independence,
            format!("at {at:?}, offset {offset} of the idle {CANARY}/0 had waited {wait:?}"),
        ))
    }

    /// Guarantee 7. Half the budget is for held messages, and one drain may overshoot it.
    fn check_memory(&self) -> Result<(), Violation> {
        let Some((plan, _)) = &self.scripted else { return Ok(()) };
        let (mut world, half) = (self.world.lock(), plan.budget / 2);
        let (most, ceiling) = (world.most_held, half + half.min(256 << 10) + LARGEST_MESSAGE + 512);
        let left: usize = world.machines().map(|(_, machine)| machine.held_bytes()).sum();
        match () {
            () if most > ceiling => Err(format!("a member held {most} bytes, and the ceiling is {ceiling}")),
            () if left > 0 => Err(format!("{left} bytes still count as held at the end")),
            () => Ok(()),
        }
        .map_err(|what| Violation::new(Guarantee::BoundedMemory, what))
    }

    /// Guarantee 8, and the part of 6 that says that a handler never costs the membership.
    fn check_stops(&self) -> Result<(), Violation> {
        let world = self.world.lock();
        let late = |what| Err(Violation::new(Guarantee::StopMeansStop, what));
        if let Some(member) = world.members().first() {
            return late(format!("member {member} has not stopped after {TIMEOUT:?}"));
        }
        let Some((plan, _)) = &self.scripted else { return Ok(()) };
        for (member, at, outcome) in &world.outcomes {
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
        if world.slowest_release > plan.revoke_timeout + SLACK {
            return Err(Violation::new(
                Guarantee::Independence,
                format!("a member kept a rebalance waiting for {:?}", world.slowest_release),
            ));
        }
        Ok(())
    }
}
