//! One group under one protocol: traffic and faults, catching up, and the verdict.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use karafka_testing::Kafka;
use parking_lot::Mutex;

use crate::clock::{self, WallClock};
use crate::faults::Saboteur;
use crate::fleet::Fleet;
use crate::leftovers::DeferralRecord;
use crate::options::{Fault, Mode, Options, Protocol};
use crate::tally::Tally;
use crate::traffic::{self, Orders, Pace};
use crate::witness::Witness;
use crate::{cut_off, tenures, verdict};

/// Once faults have stopped, a group whose lag doesn't shrink for this long has stalled.
const STALL: Duration = Duration::from_secs(45);
/// After this many, the group must catch up. A later kill would hide a member that hangs.
const FAULTS_IN_A_ROW: u32 = 15;

pub(crate) struct Round<'a> {
    pub(crate) kafka: &'a Kafka,
    pub(crate) options: &'a Options,
    pub(crate) protocol: Protocol,
    pub(crate) folder: &'a Path,
    pub(crate) messages: u64,
    pub(crate) faults: u32,
    pub(crate) soak_began: Instant,
    /// No fault begins after this.
    pub(crate) deadline: Instant,
}

impl Round<'_> {
    pub(crate) fn topics(&self) -> Vec<String> {
        self.options.modes.iter().map(|mode| self.protocol.topic(*mode)).collect()
    }

    pub(crate) fn show_progress(&self, what: impl fmt::Display) {
        eprintln!("[{:>4} s] {}: {what}", self.soak_began.elapsed().as_secs(), self.protocol);
    }

    pub(crate) fn run(&self, random: &mut Rng) -> Result<Tally> {
        let (began, wall, topics) = (clock::now(), WallClock::read(), self.topics());
        topics.iter().try_for_each(|topic| self.kafka.create_topic(topic, self.options.partitions.into()))?;
        // So that the broker, and not the member, says when a letter arrived.
        let stamped = [("message.timestamp.type", "LogAppendTime")];
        self.kafka.create_topic_with(&self.protocol.dead_letter_topic(), 1, &stamped)?;
        self.kafka.create_topic(&self.protocol.output_topic(), 1)?;
        let defers = self.options.modes.contains(&Mode::Deferral);
        // Each fault may add a partition.
        let growth = if self.options.kinds.contains(&Fault::AddPartitions) { self.faults.cast_signed() } else { 0 };
        let most_partitions = i32::from(self.options.partitions) + growth;
        if defers {
            let settings = [stamped[0], ("cleanup.policy", "compact")];
            self.kafka.create_topic_with(&self.protocol.deferral_topic(), most_partitions, &settings)?;
        }

        let mut fleet = Fleet::start(self)?;
        let orders = Mutex::new(Orders { pace: self.pace(self.faults), backlog: None });
        let (mut saboteur, random) = (Saboteur::new(self, &orders, random.fork()), random.fork());
        let sent = std::thread::scope(|scope| {
            let traffic = scope.spawn(|| traffic::send(&self.kafka.brokers(), &topics, self.messages, &orders, random));
            let all_struck = self.disturb(&mut saboteur, &mut fleet, &orders);
            orders.lock().pace = if matches!(all_struck, Ok(true)) { Pace::AtOnce } else { Pace::Never };
            all_struck.and(traffic.join().map_err(|_| anyhow!("the traffic could not be written")))
        })?;
        self.catch_up(&saboteur.topics, &mut fleet)?;

        let faults = saboteur.notes.len() as u32;
        let (kafka, protocol) = (self.kafka, self.protocol);
        let mut witness = Witness { kafka, protocol, wall: wall.read_again(), entries: saboteur.notes };
        let leftovers = if defers { witness.unerased(most_partitions)? } else { BTreeMap::new() };
        // Before the stop, whose last commits could hide a stall.
        std::fs::write(self.folder.join("group.txt"), witness.final_offsets(&saboteur.topics)?)?;
        let handover = clock::now();
        if !leftovers.is_empty() {
            self.show_progress(format_args!("all members get KILL, so that new owners erase {leftovers:?}"));
            fleet.replace_all()?;
            let left = witness.unerased(most_partitions)?;
            ensure!(left.is_empty(), "these records of deferred messages are left: {left:?}");
        }
        let lives = fleet.stop()?;
        self.show_progress("the members have stopped; reading the history");
        let judging = Instant::now();
        for (mode, (_, partitions)) in self.options.modes.iter().zip(&saboteur.topics) {
            witness.messages(*mode, *partitions)?;
        }
        if defers {
            witness.deferrals(most_partitions)?;
        }
        witness.dead_letters()?;
        witness.commits()?;
        let (outputs, aborted) = witness.outputs()?;
        let (mut entries, mut late_call) = (witness.entries, None);
        for life in &lives {
            let mut own = tenures::entries_of(life)?;
            late_call =
                late_call.or(cut_off::late_call(&own, &life.black_holes).map(|(call, after)| (call.clone(), after)));
            entries.append(&mut own);
        }
        let all = entries.iter_mut().chain(late_call.iter_mut().map(|(call, _)| call));
        all.for_each(|entry| entry.at = entry.at.saturating_sub(began));
        entries.sort_by_key(|entry| entry.at);
        verdict::judge(self, &entries, &outputs, late_call)?;
        for (key, landed) in leftovers {
            let [landed, handover] = [landed, handover].map(|at| at.saturating_sub(began));
            let was_late = DeferralRecord::parse(&key)?.was_late(&entries, landed, handover);
            ensure!(was_late, "an owner that knew of this record didn't erase it: {key}");
        }
        let tally = Tally::of(&entries, faults, outputs.len(), aborted, judging.elapsed());
        ensure!(tally.messages == sent, "{sent} messages were sent, and the logs have {}", tally.messages);
        ensure!(tally.commits > 0, "no commit could be read from the brokers' log, so none was checked");
        Ok(tally)
    }

    fn pace(&self, faults_left: u32) -> Pace {
        Pace::Until(Instant::now() + self.options.interval * faults_left)
    }

    /// Says whether there was time for every fault.
    fn disturb(&self, saboteur: &mut Saboteur<'_>, fleet: &mut Fleet<'_>, orders: &Mutex<Orders>) -> Result<bool> {
        let (mut next, began) = (Instant::now() + self.options.interval, Instant::now());
        for done in 0..self.faults {
            if next.max(Instant::now()) > self.deadline {
                return Ok(false);
            }
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
            if done > 0 && done % FAULTS_IN_A_ROW == 0 {
                self.catch_up(&saboteur.topics, fleet)?;
            }
            next = Instant::now() + self.options.interval;
            saboteur.strike(fleet)?;
            orders.lock().pace = Pace::Until(Instant::now() + began.elapsed() / (done + 1) * (self.faults - done - 1));
        }
        Ok(true)
    }

    /// Waits until all that every partition has now is committed. Fails if the group stalls.
    fn catch_up(&self, topics: &[(String, i32)], fleet: &mut Fleet<'_>) -> Result<()> {
        let mut ends = Vec::new();
        for (topic, count) in topics {
            ends.push((0..*count).map(|number| self.kafka.end_offset(topic, number)).collect::<Result<Vec<_>, _>>()?);
        }
        let (mut least, mut progress, mut shown) = (i64::MAX, Instant::now(), None::<Instant>);
        while least > 0 {
            fleet.check_alive()?;
            let (mut lag, mut behind) = (0, Vec::new());
            for ((topic, _), ends) in topics.iter().zip(&ends) {
                let commits = self.kafka.committed_offsets(&self.protocol.group(), topic)?;
                for (number, end) in (0..).zip(ends) {
                    let committed = commits.get(&number).unwrap_or(&-1);
                    if committed < end {
                        lag += end - committed;
                        behind.push(format!("{topic}/{number} at {committed} of {end}"));
                    }
                }
            }
            if lag < least {
                (least, progress) = (lag, Instant::now());
            }
            ensure!(
                progress.elapsed() < STALL,
                "guarantee 5 (NoSilentStall) is broken: with no fault for {STALL:?}, nothing moves {}",
                behind.join(", ")
            );
            if shown.is_none_or(|shown| shown.elapsed() > Duration::from_secs(5)) {
                self.show_progress(format_args!("the group must catch up, and its lag is {lag}"));
                shown = Some(Instant::now());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }
}

/// Says whether `holds` came true in time.
pub(crate) fn wait_for(limit: Duration, mut holds: impl FnMut() -> Result<bool>) -> Result<bool> {
    let began = Instant::now();
    while !holds()? {
        if began.elapsed() > limit {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(true)
}
