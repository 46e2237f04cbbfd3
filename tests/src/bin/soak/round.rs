//! One group under one protocol: traffic and faults, catching up, and the verdict.

use std::fmt;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use fastrand::Rng;
use karafka_testing::{Entry, Fact, History, Kafka};
use parking_lot::Mutex;

use crate::clock::{self, WallClock};
use crate::faults::Saboteur;
use crate::fleet::Fleet;
use crate::options::{Options, Protocol};
use crate::tenures;
use crate::traffic::{self, Pace};
use crate::witness::Witness;

/// Once faults have stopped, a group whose lag doesn't shrink for this long has stalled.
const STALL: Duration = Duration::from_secs(45);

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

        let (mut fleet, mut saboteur) = (Fleet::start(self)?, Saboteur::new(self, random.fork()));
        let (pace, random) = (Mutex::new(self.pace(self.faults)), random.fork());
        let sent = std::thread::scope(|scope| {
            let traffic = scope.spawn(|| traffic::send(&self.kafka.brokers(), &topics, self.messages, &pace, random));
            let all_struck = self.disturb(&mut saboteur, &mut fleet, &pace);
            *pace.lock() = if matches!(all_struck, Ok(true)) { Pace::AtOnce } else { Pace::Never };
            all_struck.and(traffic.join().map_err(|_| anyhow!("the traffic could not be written")))
        })?;
        self.catch_up(&saboteur.topics)?;

        let faults = saboteur.notes.len() as u32;
        let (kafka, protocol) = (self.kafka, self.protocol);
        let mut witness = Witness { kafka, protocol, wall: wall.read_again(), entries: saboteur.notes };
        // Before the stop, whose last commits could hide a stall.
        std::fs::write(self.folder.join("group.txt"), witness.final_offsets(&saboteur.topics)?)?;
        let lives = fleet.stop()?;
        self.show_progress("the members have stopped; reading the history");
        let judging = Instant::now();
        for (mode, (_, partitions)) in self.options.modes.iter().zip(&saboteur.topics) {
            witness.messages(*mode, *partitions)?;
        }
        witness.dead_letters()?;
        witness.commits()?;
        let mut entries = witness.entries;
        for life in &lives {
            entries.append(&mut tenures::entries_of(life)?);
        }
        entries.iter_mut().for_each(|entry| entry.at = entry.at.saturating_sub(began));
        entries.sort_by_key(|entry| entry.at);
        let history = History::from_iter(entries);
        self.judge(&history)?;
        let tally = Tally::of(&history, faults, judging.elapsed());
        ensure!(tally.messages == sent, "{sent} messages were sent, and the logs have {}", tally.messages);
        ensure!(tally.commits > 0, "no commit could be read from the brokers' log, so none was checked");
        Ok(tally)
    }

    fn pace(&self, faults_left: u32) -> Pace {
        Pace::Until(Instant::now() + self.options.interval * faults_left)
    }

    /// Says whether there was time for every fault.
    fn disturb(&self, saboteur: &mut Saboteur<'_>, fleet: &mut Fleet<'_>, pace: &Mutex<Pace>) -> Result<bool> {
        let (mut next, began) = (Instant::now() + self.options.interval, Instant::now());
        for done in 0..self.faults {
            if next.max(Instant::now()) > self.deadline {
                return Ok(false);
            }
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
            next = Instant::now() + self.options.interval;
            saboteur.strike(fleet)?;
            *pace.lock() = Pace::Until(Instant::now() + began.elapsed() / (done + 1) * (self.faults - done - 1));
        }
        Ok(true)
    }

    /// Waits until every partition's end is committed, or the group has stalled.
    fn catch_up(&self, topics: &[(String, i32)]) -> Result<()> {
        let mut ends = Vec::new();
        for (topic, count) in topics {
            ends.push((0..*count).map(|number| self.kafka.end_offset(topic, number)).collect::<Result<Vec<_>, _>>()?);
        }
        let (mut least, mut progress, mut shown) = (i64::MAX, Instant::now(), None::<Instant>);
        while least > 0 && progress.elapsed() < STALL {
            let mut lag = 0;
            for ((topic, _), ends) in topics.iter().zip(&ends) {
                let commits = self.kafka.committed_offsets(&self.protocol.group(), topic)?;
                lag +=
                    (0..).zip(ends).map(|(number, end)| (end - commits.get(&number).unwrap_or(&-1)).abs()).sum::<i64>();
            }
            if lag < least {
                (least, progress) = (lag, Instant::now());
            }
            if shown.is_none_or(|shown| shown.elapsed() > Duration::from_secs(5)) {
                self.show_progress(format_args!("faults have stopped, and the lag is {lag}"));
                shown = Some(Instant::now());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    fn judge(&self, history: &History) -> Result<()> {
        let Err(violation) = history.check() else { return Ok(()) };
        let partition = violation.evidence().first().and_then(|entry| entry.partition.as_ref());
        let concerns_it = |entry: &&Entry| entry.partition.is_none() || entry.partition.as_ref() == partition;
        let mut file = BufWriter::new(File::create(self.folder.join("history.txt"))?);
        history.entries().iter().filter(concerns_it).try_for_each(|entry| writeln!(file, "{entry}"))?;
        file.flush()?;
        bail!("{violation}\nhistory.txt, among the logs, has all that happened to this partition")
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

/// How much a clean round put to the test.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) messages: u64,
    pub(crate) faults: u32,
    successes: u64,
    failures: u64,
    dead_letters: u64,
    commits: u64,
    released: u64,
    lost: u64,
    hindered: u64,
    judged_in: Duration,
}

impl Tally {
    fn of(history: &History, faults: u32, judged_in: Duration) -> Self {
        let mut tally = Self { faults, judged_in, ..Self::default() };
        for entry in history.entries() {
            *match entry.fact {
                Fact::Written { .. } => &mut tally.messages,
                Fact::Done { .. } => &mut tally.successes,
                Fact::Failed { .. } => &mut tally.failures,
                Fact::GivenUp { .. } => &mut tally.dead_letters,
                Fact::CommitStored { .. } => &mut tally.commits,
                Fact::Released => &mut tally.released,
                Fact::Lost => &mut tally.lost,
                Fact::Hindered => &mut tally.hindered,
                _ => continue,
            } += 1;
        }
        tally
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages, faults, successes, failures, dead_letters, commits, released, lost, hindered, .. } = self;
        write!(f, "{messages} messages, {faults} faults, {successes} successes, {failures} failures, ")?;
        write!(f, "{dead_letters} dead letters, {commits} commits, {released} partitions released, {lost} lost, ")?;
        write!(f, "{hindered} drains cut short; read and checked in {:.1?}", self.judged_in)
    }
}
