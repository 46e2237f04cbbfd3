//! Replays one partition's entries against the guarantees. A `usize` here is an entry's index.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::checker::{Finding, Guarantee};
use super::{Entry, Fact};

type Checked = Result<(), Finding>;

/// One assignment.
#[derive(Default)]
struct Tenure {
    assigned: usize,
    /// It will end in a loss or a crash, so its member may act after the next owner has begun.
    doomed: bool,
    /// The next owner has begun.
    superseded: bool,
    /// Counts moves and rewinds.
    generation: u32,
    /// No job may start below this: the commit that it found, or the target of its last move.
    floor: Option<(i64, usize)>,
    /// The lowest target of its moves.
    moved_back_to: Option<i64>,
    /// After a move: what it must do itself, though it was done before, and the move.
    owed: BTreeMap<i64, usize>,
    /// By order key, the last message that passed in this generation.
    passed: HashMap<u64, (i64, usize)>,
    /// Messages that failed or were only buffered, and that it hasn't done since.
    obstacles: BTreeSet<i64>,
    hindered: bool,
    /// What its jobs have left to transactions, each with its generation. Later messages may start.
    uncommitted: BTreeMap<i64, u32>,
    /// The entry in which it left with nothing in its way, so that its work may not be repeated.
    drained: Option<usize>,
}

struct Job {
    tenure: usize,
    generation: u32,
    started: usize,
    offsets: Vec<i64>,
    keys: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Replay {
    /// Each message's order key, and where it was written.
    log: BTreeMap<i64, (Option<u64>, usize)>,
    /// The messages that have never been done.
    open: BTreeSet<i64>,
    /// The messages that have ever been deferred.
    deferred: BTreeSet<i64>,
    /// The messages whose copies were refused.
    refused: BTreeSet<i64>,
    /// By order key, the messages that no handler has got past.
    unpassed: HashMap<u64, BTreeSet<i64>>,
    /// The tenure that last did a message, and where.
    done: BTreeMap<i64, (usize, usize)>,
    tenures: Vec<Tenure>,
    owning: HashMap<u32, usize>,
    /// By member, the last of its tenures that has ended.
    has_left: HashMap<u32, usize>,
    /// By member and number.
    jobs: HashMap<(u32, u64), Job>,
    /// By order key, the job that has it.
    busy: HashMap<u64, (u32, u64)>,
    stored: Option<(i64, usize)>,
    is_truncated: bool,
}

fn broken(guarantee: Guarantee, what: String, shown: impl IntoIterator<Item = usize>) -> Checked {
    Err(Finding(guarantee, what, shown.into_iter().collect()))
}

impl Replay {
    pub(super) fn run(entries: &[&Entry]) -> Checked {
        let mut replay = Self::default();
        for (at, entry) in entries.iter().enumerate() {
            if entry.fact == Fact::Assigned {
                let own = entries[at..].iter().filter(|later| later.member == entry.member);
                let mut facts = own.map(|later| &later.fact);
                let outlook = facts.find(|fact| matches!(fact, Fact::Released | Fact::Lost | Fact::Doubted));
                replay.assigned(at, entry.member, outlook)?;
            }
            replay.apply(at, entry.member, &entry.fact)?;
        }
        Ok(())
    }

    fn apply(&mut self, at: usize, member: u32, fact: &Fact) -> Checked {
        let tenure = self.owning.get(&member).copied();
        match (fact, tenure) {
            (&Fact::Written { offset, order }, _) => {
                self.log.insert(offset, (order, at));
                self.open.insert(offset);
                order.into_iter().for_each(|key| _ = self.unpassed.entry(key).or_default().insert(offset));
            }
            (&Fact::Expired { below }, _) => self.excuse_below(below),
            (&Fact::Truncated { from }, _) => {
                self.open.split_off(&from);
                self.is_truncated = true;
            }
            (Fact::CommitExpired, _) => {
                (self.stored, self.done) = Default::default();
                self.owning.values().for_each(|tenure| self.tenures[*tenure].floor = None);
            }
            (Fact::CommitSent { .. } | Fact::CommitStored { .. }, _) if self.is_truncated => {}
            (&Fact::Deferred { offset }, _) => _ = self.deferred.insert(offset),
            (&Fact::DeferralRefused { offset }, _) => _ = self.refused.insert(offset),
            (&Fact::GivenUp { offset }, _) => self.excuse(offset),
            (Fact::Released | Fact::Lost, Some(tenure)) => self.left(at, member, tenure, *fact == Fact::Released),
            (&Fact::Moved { offset }, Some(tenure)) => self.moved(at, tenure, offset),
            (&Fact::Rewound { offset }, Some(tenure)) => self.new_generation(tenure, offset),
            (Fact::Started { job, offsets }, Some(tenure)) => return self.started(at, (member, *job), tenure, offsets),
            (Fact::Started { offsets, .. }, None) if !offsets.is_empty() => {
                return broken(
                    Guarantee::Order,
                    format!("member {member} started a job on a partition that it doesn't own"),
                    [at],
                );
            }
            (Fact::Buffered { job, offsets }, _) => self.passed(at, (member, *job), offsets, false),
            (Fact::Done { job, offsets }, _) => self.passed(at, (member, *job), offsets, true),
            (Fact::Uncommitted { job, offsets }, _) => {
                if let Some(job) = self.jobs.get(&(member, *job)) {
                    self.tenures[job.tenure].uncommitted.extend(offsets.iter().map(|offset| (*offset, job.generation)));
                }
            }
            (Fact::Ended { job }, _) => self.ended((member, *job)),
            (&Fact::Failed { offset }, Some(tenure)) => _ = self.tenures[tenure].obstacles.insert(offset),
            (Fact::Hindered, Some(tenure)) => self.tenures[tenure].hindered = true,
            (&Fact::CommitSent { offset }, _) => return self.commit_sent(at, member, offset),
            (&Fact::CommitStored { offset }, _) => return self.commit_stored(at, member, offset),
            (&Fact::Transacted { offset }, _) => return self.transacted(at, member, offset),
            (&Fact::Settled { committed, end }, _) => return self.settled(at, committed, end),
            _ => {}
        }
        Ok(())
    }

    /// `outlook` is how the assignment will end, or that it will be doubted.
    fn assigned(&mut self, at: usize, member: u32, outlook: Option<&Fact>) -> Checked {
        let (doomed, mut superseded) = (matches!(outlook, Some(Fact::Lost | Fact::Doubted)), false);
        if let Some(last) = self.tenures.iter().rposition(|tenure| !tenure.superseded) {
            let previous = &mut self.tenures[last];
            // While a sound owner holds on, this can only be old news that has reached the member late.
            superseded = !previous.doomed && self.owning.values().any(|tenure| *tenure == last);
            if superseded && outlook != Some(&Fact::Doubted) {
                return broken(Guarantee::Order, "it has two owners".into(), [previous.assigned, at]);
            }
            previous.superseded = !superseded;
            // An owner that didn't drain may also have lost what it was told of its predecessors' work.
            if !superseded && previous.drained.is_none() {
                self.done.split_off(&self.stored.map_or(0, |(offset, _)| offset));
            }
        }
        self.owning.insert(member, self.tenures.len());
        self.tenures.push(Tenure { assigned: at, doomed, superseded, floor: self.stored, ..Tenure::default() });
        Ok(())
    }

    fn left(&mut self, at: usize, member: u32, tenure: usize, released: bool) {
        self.owning.remove(&member);
        self.has_left.insert(member, tenure);
        let (tenure, committed) = (&mut self.tenures[tenure], self.stored.map_or(0, |(offset, _)| offset));
        let obstructed = tenure.hindered || tenure.obstacles.range(committed..).next().is_some();
        tenure.drained = (released && !obstructed).then_some(at);
        (tenure.passed, tenure.owed, tenure.obstacles) = Default::default();
    }

    /// The message needs no handler any more.
    fn excuse(&mut self, offset: i64) {
        self.open.remove(&offset);
        self.get_past(offset);
        self.owning.values().for_each(|tenure| _ = self.tenures[*tenure].owed.remove(&offset));
    }

    fn excuse_below(&mut self, offset: i64) {
        self.log
            .range(..offset)
            .map(|(offset, _)| *offset)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|offset| self.excuse(offset));
    }

    fn key_of(&self, offset: i64) -> Option<u64> {
        self.log.get(&offset)?.0
    }

    fn get_past(&mut self, offset: i64) {
        if let Some(waiting) = self.key_of(offset).and_then(|key| self.unpassed.get_mut(&key)) {
            waiting.remove(&offset);
        }
    }

    fn moved(&mut self, at: usize, tenure: usize, offset: i64) {
        self.excuse_below(offset);
        let again = self.done.range(offset..).map(|(offset, _)| (*offset, at)).collect::<Vec<_>>();
        self.new_generation(tenure, offset);
        let tenure = &mut self.tenures[tenure];
        tenure.owed.extend(again);
        tenure.floor = Some((offset, at));
        tenure.moved_back_to = Some(tenure.moved_back_to.map_or(offset, |lowest| lowest.min(offset)));
    }

    fn new_generation(&mut self, tenure: usize, from: i64) {
        self.done.split_off(&from);
        self.tenures[tenure].generation += 1;
        self.tenures[tenure].passed.clear();
    }

    fn started(&mut self, at: usize, id: (u32, u64), index: usize, offsets: &[i64]) -> Checked {
        // What runs again was aborted, and so was all that followed it.
        offsets.first().into_iter().for_each(|first| _ = self.tenures[index].uncommitted.split_off(first));
        let tenure = &self.tenures[index];
        let mut job = Job {
            tenure: index,
            generation: tenure.generation,
            started: at,
            offsets: offsets.to_vec(),
            keys: Vec::new(),
        };
        if !offsets.is_sorted_by(|a, b| a < b) {
            return broken(Guarantee::Order, "a batch is not in offset order".into(), [at]);
        }
        if !tenure.superseded && !self.is_truncated {
            let mut last_in_job = HashMap::new();
            for &offset in offsets {
                self.check_repeat(at, index, offset)?;
                if let Some(key) = self.key_of(offset) {
                    self.check_order(at, index, offset, key, last_in_job.insert(key, offset))?;
                }
            }
            job.keys = last_in_job.into_keys().collect();
            self.busy.extend(job.keys.iter().map(|key| (*key, id)));
        }
        self.jobs.insert(id, job);
        Ok(())
    }

    fn check_repeat(&self, at: usize, index: usize, offset: i64) -> Checked {
        let tenure = &self.tenures[index];
        let is_set_aside = self.deferred.contains(&offset) || self.refused.contains(&offset);
        if let Some((floor, shown)) = tenure.floor.filter(|(floor, _)| offset < *floor && !is_set_aside) {
            let what = format!("offset {offset} was handed out, though the partition was to go on from {floor}");
            return broken(Guarantee::NoRepeats, what, [shown, tenure.assigned, at]);
        }
        let Some(&(by, done)) = self.done.get(&offset) else { return Ok(()) };
        match self.tenures[by].drained {
            _ if by == index => broken(
                Guarantee::NoRepeats,
                format!("offset {offset} was done, and came again in the same assignment"),
                [done, at],
            ),
            Some(left) => broken(
                Guarantee::NoRepeats,
                format!("offset {offset} came again after a graceful handover"),
                [done, left, at],
            ),
            None => Ok(()),
        }
    }

    /// `previous` is the same job's last message with this key.
    fn check_order(&self, at: usize, index: usize, offset: i64, key: u64, previous: Option<i64>) -> Checked {
        if let Some(other) = self.busy.get(&key).and_then(|id| self.jobs.get(id)) {
            let theirs = &self.tenures[other.tenure];
            if other.tenure == index || !(theirs.doomed || theirs.hindered) {
                return broken(
                    Guarantee::Order,
                    format!("offset {offset} started while another job had its key"),
                    [other.started, at],
                );
            }
        }
        let between = previous.map_or(i64::MIN, |previous| previous + 1)..offset;
        let is_owed =
            |earlier: &&i64| self.tenures[index].uncommitted.get(earlier) != Some(&self.tenures[index].generation);
        if let Some(earlier) = self.unpassed.get(&key).and_then(|waiting| waiting.range(between).find(is_owed)) {
            return broken(
                Guarantee::Order,
                format!("offset {offset} overtook offset {earlier} of the same key"),
                [self.log[earlier].1, at],
            );
        }
        match self.tenures[index].passed.get(&key) {
            Some(&(later, shown)) if later >= offset => broken(
                Guarantee::Order,
                format!("offset {offset} came after offset {later} of the same key"),
                [shown, at],
            ),
            _ => Ok(()),
        }
    }

    fn passed(&mut self, at: usize, id: (u32, u64), offsets: &[i64], done: bool) {
        if let Some(&Job { tenure, generation, .. }) = self.jobs.get(&id) {
            self.passed_in(at, tenure, generation, offsets, done);
        }
    }

    fn passed_in(&mut self, at: usize, index: usize, generation: u32, offsets: &[i64], done: bool) {
        for &offset in offsets {
            self.get_past(offset);
            if done {
                self.open.remove(&offset);
            }
            let (key, tenure) = (self.key_of(offset), &mut self.tenures[index]);
            if generation != tenure.generation {
                continue;
            }
            if let Some(key) = key.filter(|key| tenure.passed.get(key).is_none_or(|(last, _)| *last < offset)) {
                tenure.passed.insert(key, (offset, at));
            }
            if !done {
                tenure.obstacles.insert(offset);
                continue;
            }
            tenure.obstacles.remove(&offset);
            tenure.owed.remove(&offset);
            if !tenure.superseded {
                self.done.insert(offset, (index, at));
            }
        }
    }

    fn ended(&mut self, id: (u32, u64)) {
        for key in self.jobs.remove(&id).into_iter().flat_map(|job| job.keys) {
            if self.busy.get(&key) == Some(&id) {
                self.busy.remove(&key);
            }
        }
    }

    fn check_covered(&self, at: usize, offset: i64) -> Checked {
        if let Some(open) = self.open.range(..offset).find(|open| !self.deferred.contains(open)) {
            let running =
                self.jobs.values().filter(|job| self.key_of(*open).is_some_and(|key| job.keys.contains(&key)));
            let shown = running.map(|job| job.started).min().into_iter().chain([self.log[open].1, at]);
            return broken(
                Guarantee::NothingLost,
                format!("the commit of {offset} covers offset {open}, which is not done"),
                shown,
            );
        }
        Ok(())
    }

    fn commit_sent(&self, at: usize, member: u32, offset: i64) -> Checked {
        let Some(tenure) = self.owning.get(&member).map(|index| &self.tenures[*index]) else {
            return broken(
                Guarantee::CommitsGoForward,
                format!("member {member} committed a partition that it doesn't own"),
                [at],
            );
        };
        self.check_covered(at, offset)?;
        match tenure.owed.iter().find(|(owed, _)| !self.deferred.contains(owed)) {
            Some((owed, moved)) if *owed < offset => {
                let what =
                    format!("the commit of {offset} covers offset {owed}, which has not been done since the seek");
                broken(Guarantee::CommitsGoForward, what, [*moved, at])
            }
            _ => Ok(()),
        }
    }

    fn commit_stored(&mut self, at: usize, member: u32, offset: i64) -> Checked {
        self.check_covered(at, offset)?;
        let tenure = self.owning.get(&member).map(|index| &self.tenures[*index]);
        if let Some((stored, shown)) = self.stored.filter(|(stored, _)| offset < *stored) {
            // The commit of a seek may land after its member has crashed or run out of time.
            let sender = tenure.or(self.tenures.last());
            if sender.and_then(|tenure| tenure.moved_back_to).is_none_or(|target| offset < target) {
                // A member that was frozen hears of its commit long after the broker stored it.
                if tenure.is_some_and(|tenure| tenure.superseded) {
                    return Ok(());
                }
                return broken(
                    Guarantee::CommitsGoForward,
                    format!("the commit went back from {stored} to {offset}"),
                    [shown, at],
                );
            }
        }
        self.stored = Some((offset, at));
        Ok(())
    }

    fn transacted(&mut self, at: usize, member: u32, offset: i64) -> Checked {
        // The offer may land after its member has let the partition go.
        for tenure in
            [self.has_left.get(&member), self.owning.get(&member)].map(Option::<&usize>::copied).into_iter().flatten()
        {
            let later = self.tenures[tenure].uncommitted.split_off(&offset);
            for (done, generation) in std::mem::replace(&mut self.tenures[tenure].uncommitted, later) {
                self.passed_in(at, tenure, generation, &[done], true);
            }
        }
        if let Some((&id, job)) = self.jobs.iter().find(|((owner, _), _)| *owner == member) {
            let done: Vec<_> = job.offsets.iter().copied().filter(|done| *done < offset).collect();
            self.passed(at, id, &done, true);
        }
        self.commit_stored(at, member, offset)
    }

    fn settled(&self, at: usize, committed: Option<i64>, end: i64) -> Checked {
        let last_owner = self.tenures.last().map(|tenure| tenure.assigned);
        let shown = self.stored.map(|(_, shown)| shown).into_iter().chain(last_owner).chain([at]);
        match self.open.first() {
            Some(open) if committed > Some(*open) => {
                broken(Guarantee::NothingLost, format!("offset {open} is committed, and was never done"), shown)
            }
            Some(open) => broken(Guarantee::NoSilentStall, format!("offset {open} is still not done"), shown),
            None if committed != Some(end) => {
                broken(Guarantee::NoSilentStall, format!("the commit has not reached the end, {end}"), shown)
            }
            _ => Ok(()),
        }
    }
}
