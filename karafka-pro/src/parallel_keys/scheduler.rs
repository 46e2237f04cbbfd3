//! Puts one partition's jobs together from the keys that are ready, oldest first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use karafka_core::extension::{Cleared, Coordinate, JobEnd, Offered, Plan, Planner};
use karafka_core::{ErrorEvent, Failure, LaneId, Message, Offset, Source};

use super::ParallelKeys;
use super::chains::{Chains, Link};
use crate::key::{KeyFunction, hash};

/// A per-message handler that never waits gets about this much work in a job, since starting a job costs far more
/// than one such call.
const WORTH_A_JOB: Duration = Duration::from_micros(250);
/// The most messages of one key in a job, for a handler that waits. A longer run saves a busy key trips to the
/// listener, and a shorter one frees the slot for other keys sooner.
const LONGEST_RUN: usize = 16;
/// With at least `MANY_SLOTS` slots, and `KEYS_WHEN_BUSY` ready keys for each, a job of a handler that waits gets
/// that many keys. They would have waited as long for a slot, and this saves trips to the listener.
const MANY_SLOTS: usize = 64;
const KEYS_WHEN_BUSY: usize = 4;
/// The longest that a slow call holds up the other keys of such a job.
const LONGEST_SHED_TIMEOUT: Duration = Duration::from_millis(250);
/// Stands for the key of every message for which the key function failed.
const UNKNOWN: u64 = 0;

/// What the last job has shown of a per-message handler.
#[derive(Clone, Copy)]
enum Pace {
    Unknown,
    /// It never waited, and this many calls are worth a job.
    Quick(usize),
    /// A call took this long.
    Waiting(Duration),
}

impl Pace {
    fn after(end: &JobEnd<'_>, done: usize) -> Self {
        let calls = u32::try_from(done).unwrap_or(u32::MAX);
        match end.busy_for() {
            _ if done == 0 || end.still_running().is_some() || end.failure().is_some() => Self::Unknown,
            Some(busy) => Self::Quick((WORTH_A_JOB.div_duration_f64(busy / calls) as usize).max(1)),
            None => Self::Waiting(end.elapsed() / calls),
        }
    }
}

pub(super) struct Scheduler {
    key: KeyFunction,
    concurrency: usize,
    chains: Chains,
    /// By lane, its job's messages in offset order. A slot is a lane.
    jobs: Vec<Vec<Link>>,
    /// The lane freed last is used first, so that few consumer instances are made.
    free: Vec<LaneId>,
    /// By the held message, the keys that wait for its release.
    parked: BTreeMap<Offset, Vec<Link>>,
    pace: Pace,
    per_message: bool,
    /// How many probes it has planned since the last job that was none.
    probes: u32,
    /// The next message of each key of the job being planned.
    candidates: BinaryHeap<Reverse<Link>>,
}

impl Scheduler {
    pub(super) fn new(key: KeyFunction, concurrency: usize) -> Self {
        let (chains, jobs, free, parked, candidates) = Default::default();
        Self {
            key,
            concurrency,
            chains,
            jobs,
            free,
            parked,
            pace: Pace::Unknown,
            per_message: false,
            probes: 0,
            candidates,
        }
    }

    fn concurrency(&self, planner: &Planner<'_>) -> usize {
        planner.operator_concurrency().unwrap_or(self.concurrency)
    }

    fn free_lane(&mut self, planner: &Planner<'_>) -> Option<LaneId> {
        if let Some(index) = self.free.iter().rposition(|lane| planner.is_free(*lane)) {
            return Some(self.free.remove(index));
        }
        // The engine enforces the route's limit across partitions. A lane that runs a hook takes no slot, so skip
        // it.
        let lane = u16::try_from(self.jobs.len()).ok().filter(|lane| usize::from(*lane) < self.concurrency(planner))?;
        self.jobs.push(Vec::new());
        if planner.is_free(lane.into()) {
            return Some(lane.into());
        }
        self.free.push(lane.into());
        self.free_lane(planner)
    }

    /// Offers the oldest messages of up to `keys` keys. Returns how many keys it took, or `None`
    /// if not even the oldest may start.
    fn fill(&mut self, job: &mut Vec<Link>, keys: usize, planner: &mut Planner<'_>) -> Option<usize> {
        let (mut taken_keys, mut refused) = (0, false);
        while !refused && !planner.is_full() {
            let (other, own) = (self.chains.oldest(), self.candidates.peek().map(|link| link.0));
            let other_is_older = other.is_some_and(|other| own.is_none_or(|own| other < own));
            let link = match own {
                None if planner.is_probe() => {
                    self.probes = self.probes.wrapping_add(1);
                    self.chains.pop_anywhere(self.probes.wrapping_sub(1))?
                }
                _ if other_is_older && taken_keys < keys => self.chains.pop()?,
                // A batch holds its keys anyway, but a per-message job's key must not overtake older keys.
                Some(_) if self.per_message && (other_is_older || job.len() >= keys.max(LONGEST_RUN)) => break,
                Some(_) => self.candidates.pop()?.0,
                None => break,
            };
            let first = self.chains.is_first(link);
            match planner.add(link.offset) {
                Offered::Done if first => self.chains.finish(link),
                Offered::Taken => {
                    job.push(link);
                    taken_keys += usize::from(first);
                    self.candidates.extend(self.chains.lend(link).map(Reverse));
                }
                Offered::Held if first => self.parked.entry(link.offset).or_default().push(link),
                // It is offered again when it is the first of its key.
                Offered::Held | Offered::Done => {}
                _ => {
                    self.chains.put_back(link);
                    refused = true;
                }
            }
        }
        self.candidates.clear();
        // A deferred message comes back after later ones.
        job.sort_unstable();
        (!job.is_empty()).then_some(taken_keys)
    }
}

impl Coordinate for Scheduler {
    fn admit(&mut self, messages: &[Message], source: &Source) {
        for message in messages {
            let key = Failure::catch(|| Ok((self.key)(message)?.as_bytes().map(hash))).and_then(|key| key);
            let key = key.unwrap_or_else(|failure: Failure| {
                let error = ErrorEvent::new(ParallelKeys::ERROR, failure).with_messages(vec![message.clone()]);
                let error = error.with_partition(message.topic_partition()).with_offset(message.offset());
                source.report(error.with_consequence("it keeps order only with other messages whose key is unknown"));
                Some(UNKNOWN)
            });
            self.chains.push(message.offset(), key);
        }
    }

    fn next_job(&mut self, planner: &mut Planner<'_>) -> Option<Plan> {
        let oldest = self.chains.oldest()?;
        if !planner.is_ripe(oldest.offset, self.chains.ready()) {
            return None;
        }
        self.per_message = planner.is_per_message();
        self.probes *= u32::from(planner.is_probe());
        let concurrency = self.concurrency(planner);
        let idle_slots = concurrency.saturating_sub(self.jobs.len() - self.free.len()).max(1);
        let busy = concurrency >= MANY_SLOTS && self.chains.ready() >= KEYS_WHEN_BUSY * concurrency;
        let (keys, timeout) = match self.pace {
            _ if !self.per_message => {
                (self.chains.ready().div_ceil(idle_slots).max(planner.min_messages()), Duration::ZERO)
            }
            Pace::Quick(calls) => (calls, Duration::ZERO),
            Pace::Waiting(call) if busy && planner.can_shed() => {
                (KEYS_WHEN_BUSY, call.saturating_mul(2).min(LONGEST_SHED_TIMEOUT))
            }
            _ => (1, Duration::ZERO),
        };
        let lane = self.free_lane(planner)?;
        let mut job = std::mem::take(&mut self.jobs[lane.index()]);
        planner.reserve(keys.min(self.chains.ready()));
        let taken_keys = self.fill(&mut job, keys, planner);
        self.jobs[lane.index()] = job;
        let plan = Plan::on(lane).isolate_failures();
        match taken_keys {
            Some(1) => Some(plan),
            Some(_) => Some(plan.shed_after(timeout)),
            None => {
                self.free.push(lane);
                None
            }
        }
    }

    fn job_ended(&mut self, end: &JobEnd<'_>) {
        let Some(job) = self.jobs.get_mut(end.lane().index()) else { return };
        let open = end.still_running().or(end.unfinished().first().copied());
        let done = job.partition_point(|link| open.is_none_or(|open| link.offset < open));
        self.pace = Pace::after(end, done);
        job.drain(..done).for_each(|link| self.chains.finish(link));
        // A batch that must wait without a culprit, as for `retry_after`, waits as a whole.
        let all_wait = end
            .held()
            .filter(|_| !self.per_message && end.failure().is_some_and(|failure| failure.culprit().is_none()));
        for link in job.drain(usize::from(end.still_running().is_some()).min(job.len())..) {
            match all_wait.filter(|_| self.chains.is_first(link)) {
                Some(held) => {
                    self.chains.set_aside(link);
                    self.parked.entry(held).or_default().push(link);
                }
                None => self.chains.put_back(link),
            }
        }
        if job.is_empty() {
            job.shrink_to(LONGEST_RUN);
            self.free.push(end.lane());
        }
    }

    fn released(&mut self, offset: Offset) {
        self.parked.remove(&offset).into_iter().flatten().for_each(|link| self.chains.put_back(link));
    }

    fn clear(&mut self, _: Cleared) {
        *self = Self::new(self.key.clone(), self.concurrency);
    }

    fn wants_more(&self) -> bool {
        self.chains.ready() == 0
    }

    fn has_ready_keys(&self) -> bool {
        self.chains.ready() > 0
    }

    fn key_of(&self, message: &Message) -> Option<Vec<u8>> {
        Failure::catch(|| Some((self.key)(message).ok()?.as_bytes()?.to_vec())).ok()?
    }
}
