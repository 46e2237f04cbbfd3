//! Tells an outage from bad messages, and paces a route's jobs while it lasts. It does no I/O and reads no clock.
//!
//! An outage begins when more different messages have failed in a row than the route's [`FloodGuard`] allows, or with
//! `Failure::unavailable`. Failures then count against no message, and only probes run. After a success the number of
//! jobs ramps up, and the outage is over once that has gone well for a while.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::failure_policy::Blame;
use crate::model::failure::FailureKind;
use crate::model::message::Position;
use crate::model::time::{Now, after, earliest};
use crate::routing::FloodGuard;
use crate::routing::flood_guard::{FIRST_PROBE_WAIT, next_probe_wait};
use crate::routing::handler::{JobOutcome, StreakId, Streaks};

/// How many more jobs may start after the first success. Each success then allows another.
const FIRST_JOBS: usize = 4;
/// Failures that resume within this time of a success belong to the same outage.
const CALM: Duration = Duration::from_secs(5);
const REMINDER: Duration = Duration::from_secs(60);
const LONGEST_ERROR: usize = 1000;

/// Which jobs a route may start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gate {
    Open,
    /// One job, as small as possible.
    Probe,
    Shut,
}

/// What the [`OutageWatch`] knew when a job started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Admission {
    /// How many of the route's jobs had failed before.
    pub(crate) failures: u64,
    in_outage: bool,
}

/// The message behind a failure.
#[derive(Clone, Copy)]
pub(crate) struct Suspect {
    pub(crate) message: Position,
    pub(crate) has_failed_before: bool,
    /// Later messages of its partition have started and succeeded since it first failed, so it shows no outage.
    pub(crate) is_overtaken: bool,
}

#[derive(Clone, Copy)]
struct Pace {
    next: Instant,
    wait: Duration,
}

impl Pace {
    fn from(now: Instant) -> Self {
        Self { next: now + FIRST_PROBE_WAIT, wait: FIRST_PROBE_WAIT }
    }

    fn step(&mut self, now: Instant) {
        self.wait = next_probe_wait(self.wait);
        self.next = now + self.wait;
    }
}

enum Phase {
    /// Messages that have failed before have a pace of their own, so that they never keep a new one waiting.
    Probing {
        untried: Pace,
        retried: Pace,
        give_up_at: Instant,
    },
    /// Its failing messages have all been deferred. It is still shown, since nothing has succeeded, but nothing says that
    /// it goes on either. So it holds no job back, and failures count as they do outside an outage.
    Dormant,
    Recovering {
        most_jobs: usize,
        calm_at: Instant,
    },
    /// A message has succeeded while it was dormant, so there is nothing to ramp up.
    Over,
}

pub(crate) struct Outage {
    pub(crate) since: Now,
    pub(crate) error: String,
    phase: Phase,
    remind_at: Instant,
}

/// What a partition that was refused waits for.
#[derive(Default)]
struct Refused {
    until: Option<Instant>,
    for_a_job_to_end: bool,
}

pub(crate) struct OutageWatch {
    guard: FloodGuard,
    streaks: Arc<Streaks>,
    streak: StreakId,
    /// The messages that have failed in the current streak, up to one more than the guard allows.
    failing: BTreeSet<Position>,
    failures: u64,
    outage: Option<Outage>,
    /// The running jobs that started during an outage. Earlier ones may hang for long, and must not hold recovery up.
    running: usize,
    refused: Refused,
}

impl OutageWatch {
    pub(crate) fn new(guard: FloodGuard, streaks: Arc<Streaks>) -> Self {
        let (streak, failing, failures, outage, running, refused) = Default::default();
        Self { guard, streaks, streak, failing, failures, outage, running, refused }
    }

    #[inline]
    pub(crate) fn outage(&self) -> Option<&Outage> {
        self.outage.as_ref()
    }

    #[inline]
    fn phase(&mut self) -> Option<&mut Phase> {
        self.outage.as_mut().map(|outage| &mut outage.phase)
    }

    #[inline]
    pub(crate) fn is_probing(&self) -> bool {
        matches!(self.outage, Some(Outage { phase: Phase::Probing { .. }, .. }))
    }

    pub(crate) fn is_dormant(&self) -> bool {
        matches!(self.outage, Some(Outage { phase: Phase::Dormant, .. }))
    }

    /// Whether an outage may be why a job doesn't start.
    #[inline]
    pub(crate) fn paces_jobs(&self) -> bool {
        matches!(self.outage, Some(Outage { phase: Phase::Probing { .. } | Phase::Recovering { .. }, .. }))
    }

    /// Whether there is an outage in which nothing has succeeded yet.
    #[inline]
    pub(crate) fn awaits_success(&self) -> bool {
        self.is_probing() || self.is_dormant()
    }

    /// When an untried message may run next, and when one that has failed may.
    pub(crate) fn next_probes(&self) -> Option<[Instant; 2]> {
        let Phase::Probing { untried, retried, .. } = &self.outage.as_ref()?.phase else { return None };
        Some([untried.next, untried.next.max(retried.next)])
    }

    /// How many of the route's jobs have failed.
    pub(crate) fn failures(&self) -> u64 {
        self.failures
    }

    /// Takes in a job's failure, and says whether it counts against its message.
    pub(crate) fn failed(&mut self, outcome: &JobOutcome, suspect: Suspect, now: Now) -> Blame {
        let Some((failure, streak)) = outcome.failure().zip(outcome.streak) else { return Blame::Message };
        let is_certain = failure.kind() == FailureKind::Unavailable;
        if failure.kind() == FailureKind::Permanent && !self.guard.covers_permanent {
            return Blame::Message;
        }
        self.failures += 1;
        if streak > self.streak {
            self.begin_recovery(now.instant());
            (self.streak, self.failing) = (streak, BTreeSet::new());
        }
        let allowed = self.guard.most_in_a_row();
        if streak == self.streak && !suspect.is_overtaken && allowed.is_some_and(|most| self.failing.len() <= most) {
            self.failing.insert(suspect.message);
        }
        if !(self.is_probing() || is_certain || allowed.is_some_and(|most| self.failing.len() > most)) {
            return Blame::Message;
        }
        let (refill, pace) = (after(now.instant(), self.guard.refill), Pace::from(now.instant()));
        let (since, remind_at, (untried, retried, mut give_up_at)) = match self.outage.take() {
            Some(Outage { since, remind_at, phase: Phase::Probing { untried, retried, give_up_at }, .. }) => {
                (since, remind_at, (untried, retried, give_up_at))
            }
            Some(Outage { since, remind_at, .. }) => (since, remind_at, (pace, pace, refill)),
            None => (now, now.instant() + REMINDER, (pace, pace, refill)),
        };
        // While there are untried messages, nothing need be given up on to tell an outage from bad ones.
        if !suspect.has_failed_before {
            give_up_at = refill;
        }
        let error = failure.to_string().chars().take(LONGEST_ERROR).collect();
        self.outage = Some(Outage { since, error, phase: Phase::Probing { untried, retried, give_up_at }, remind_at });
        Blame::Outage { may_give_up: give_up_at <= now.instant() }
    }

    /// A message was given up on during the outage, to get at those behind it.
    pub(crate) fn gave_up(&mut self, now: Instant) {
        let refill = self.guard.refill;
        if let Some(Phase::Probing { give_up_at, .. }) = self.phase() {
            *give_up_at = after(now, refill);
        }
    }

    /// A job has ended, having handled so many messages.
    #[inline]
    pub(crate) fn succeeded(&mut self, messages: usize, now: Instant) {
        match self.phase() {
            None | Some(Phase::Over) => {}
            // A batch is one call, however many messages it has.
            Some(Phase::Recovering { most_jobs, .. }) => {
                *most_jobs = most_jobs.saturating_add(messages.min(*most_jobs))
            }
            Some(Phase::Probing { .. } | Phase::Dormant) => self.notice_success(now),
        }
    }

    /// A job that is still running, or a hook, may have had a success.
    pub(crate) fn notice_success(&mut self, now: Instant) {
        if self.streaks.has_ended(self.streak) {
            self.begin_recovery(now);
        }
    }

    fn begin_recovery(&mut self, now: Instant) {
        let most_jobs = self.running + FIRST_JOBS;
        match self.phase() {
            Some(phase @ Phase::Probing { .. }) => *phase = Phase::Recovering { most_jobs, calm_at: now + CALM },
            Some(phase @ Phase::Dormant) => *phase = Phase::Over,
            _ => return,
        }
        self.refused.until = Some(now);
    }

    /// A partition that is refused gets its turn through [`take_wakeup`](Self::take_wakeup).
    #[inline]
    pub(crate) fn gate(&mut self, now: Instant) -> Gate {
        match self.outage.as_ref().map(|outage| &outage.phase) {
            Some(Phase::Probing { untried, .. }) if untried.next <= now => return Gate::Probe,
            Some(Phase::Probing { untried, .. }) => self.refuse_until(untried.next),
            Some(Phase::Recovering { most_jobs, .. }) if self.running >= *most_jobs => {
                self.refused.for_a_job_to_end = true;
            }
            _ => return Gate::Open,
        }
        Gate::Shut
    }

    /// Whether a message whose backoff is over may be a probe now.
    pub(crate) fn may_retry(&mut self, now: Instant) -> bool {
        let later = self.next_probes().map(|[_, retry]| retry).filter(|at| *at > now);
        later.map(|at| self.refuse_until(at)).is_none()
    }

    fn refuse_until(&mut self, at: Instant) {
        self.refused.until = earliest([self.refused.until, Some(at)]);
    }

    #[inline]
    pub(crate) fn job_started(&mut self, is_retry: bool, now: Instant) -> Admission {
        match self.phase() {
            Some(Phase::Probing { untried, retried, .. }) if is_retry => {
                // One that was with the scheduler already has not waited for its turn, so the next probe waits for it.
                let was_early = retried.next > now;
                retried.step(now);
                untried.next = if was_early { retried.next } else { now + FIRST_PROBE_WAIT };
            }
            Some(Phase::Probing { untried, .. }) => untried.step(now),
            _ => {}
        }
        let in_outage = self.paces_jobs();
        self.running += usize::from(in_outage);
        Admission { failures: self.failures, in_outage }
    }

    /// A probe that doesn't fail may still prove nothing, as when its messages were only buffered. The next follows at once.
    #[inline]
    pub(crate) fn job_ended(&mut self, admission: Admission, has_failed: bool, now: Instant) {
        self.running -= usize::from(admission.in_outage);
        if admission.in_outage && !has_failed {
            self.probe_now(now);
        }
    }

    pub(crate) fn probe_now(&mut self, now: Instant) {
        if let Some(Phase::Probing { untried, retried, .. }) = self.phase() {
            (untried.next, retried.next) = (now, now);
            self.refused.until = Some(now);
        }
    }

    /// Whether the route's partitions should ask again for what they were refused.
    #[inline]
    pub(crate) fn take_wakeup(&mut self, now: Instant) -> bool {
        let running = self.running;
        let is_full = matches!(self.phase(), Some(Phase::Recovering { most_jobs, .. }) if running >= *most_jobs);
        let wakes = self.refused.until.is_some_and(|at| at <= now) || (self.refused.for_a_job_to_end && !is_full);
        if wakes {
            self.refused = Refused::default();
        }
        wakes
    }

    /// Ends the outage if the route has recovered, and the limit on its jobs no longer holds it back.
    #[inline]
    pub(crate) fn take_ended(&mut self, now: Instant) -> Option<Outage> {
        self.outage.take_if(|outage| match outage.phase {
            Phase::Recovering { most_jobs, calm_at } => calm_at <= now && self.running <= most_jobs / 2,
            Phase::Probing { .. } | Phase::Dormant => false,
            Phase::Over => true,
        })
    }

    /// Stops probing, because the failing messages that are left have all been deferred.
    pub(crate) fn go_dormant(&mut self, now: Instant) {
        if let Some(phase @ Phase::Probing { .. }) = self.phase() {
            *phase = Phase::Dormant;
            self.refused.until = Some(now);
        }
    }

    /// Ends the outage because no failing message is left. The next failure begins another.
    pub(crate) fn abandon(&mut self, now: Instant) -> Option<Outage> {
        self.refused.until = Some(now);
        self.outage.take()
    }

    /// Whether it is time to say that the outage goes on.
    pub(crate) fn take_reminder(&mut self, now: Instant) -> bool {
        let due = self.outage.as_mut().filter(|outage| outage.remind_at <= now);
        due.map(|outage| outage.remind_at = now + REMINDER).is_some()
    }

    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        let calm_at = match self.outage.as_ref().map(|outage| &outage.phase) {
            Some(Phase::Recovering { calm_at, .. }) => Some(*calm_at).filter(|at| *at > now),
            _ => None,
        };
        earliest([self.refused.until, calm_at])
    }
}
