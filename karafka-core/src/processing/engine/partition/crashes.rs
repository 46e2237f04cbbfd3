//! Finds a message that kills the process, from what successive owners record in their commits.
//!
//! Each crash narrows the search:
//!
//! 1. Every owner records that it has the partition, and the next counts it if it never gave it up.
//! 2. After two such crashes, each job's offsets are recorded before it starts.
//! 3. The messages that were running at the next crash then run one at a time.
//! 4. The one that was running at the next is the suspect. No other suspect in the app runs beside it.
//! 5. Three more crashes while it runs make it the culprit. Before the second and the third it is
//!    withheld for longer than it had run, and a crash during that time clears it. So a process
//!    that dies whether or not the message runs gets nobody blamed.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::model::commit_metadata::{CrashRecord, Suspect};
use crate::model::message::Offset;
use crate::model::time::{after, earliest};
use crate::processing::engine::env::Work;
use crate::routing::handler::{Activity, Job, Signal};

/// The crashes in a row after which jobs are recorded.
pub(crate) const RECORD_AFTER: u32 = 2;
pub(crate) const STRIKES: u32 = 3;
/// With this many culprits and no success between them, the fault is likely the handler's.
const MOST_CULPRITS: u32 = 2;
/// Crashes are forgotten after jobs have run this long without one, or when the partition catches up.
const CALM: Duration = Duration::from_secs(60);
/// A suspect is withheld for this many times its recorded seconds, which are at least half the true ones.
const WITHHELD_FACTOR: u32 = 4;
const LEAST_WITHHELD: Duration = Duration::from_secs(2);
/// How often a suspect asks whether another's trial is over.
const RETRY: Duration = Duration::from_millis(100);

/// Lets only one suspect in the app run at a time.
#[derive(Clone, Default)]
pub(crate) struct Isolation(Arc<AtomicBool>);

struct Permit(Isolation);

impl Isolation {
    fn try_acquire(&self) -> Option<Permit> {
        (!self.0.swap(true, SeqCst)).then(|| Permit(self.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.0.store(false, SeqCst);
    }
}

/// How far a planned job is on its way to being started.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The job has the suspect, and asks for the permit at this time.
    InLine(Instant),
    WithheldUntil(Instant),
    Unrecorded,
    /// A commit that names it has been sent.
    Recording,
    Recorded,
}

struct Pending {
    job: Arc<Job>,
    work: Work,
    stage: Stage,
}

struct Trial {
    _permit: Permit,
    job: Arc<Job>,
    began: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct CrashWatch {
    record: CrashRecord,
    /// A commit that names this owner has been answered, with success or not.
    announced: bool,
    pending: Vec<Pending>,
    trial: Option<Trial>,
    /// When this owner's first job was planned.
    working_since: Option<Instant>,
    /// The partition's end, when a fetch first reached it.
    first_end: Option<Offset>,
}

impl CrashWatch {
    /// For a partition without a commit.
    pub(crate) fn new() -> Self {
        Self::after(CrashRecord::default())
    }

    /// Continues the search from the previous owner's record.
    pub(crate) fn after(mut found: CrashRecord) -> Self {
        let running = found.running.take();
        if std::mem::replace(&mut found.owned, true) {
            found.crashes = found.crashes.saturating_add(1);
            match (running.map(RangeInclusive::into_inner), &mut found.suspect) {
                (Some((first, last)), Some(suspect)) if first == suspect.offset && last == first => {
                    suspect.strikes = suspect.strikes.saturating_add(1);
                }
                (Some((first, last)), suspect) => {
                    found.suspects_until = found.suspects_until.max(Some(last.next()));
                    let alone = Suspect { offset: first, strikes: 0, seconds: 0, withheld: false };
                    *suspect = (first == last).then_some(alone).or(*suspect);
                }
                (None, Some(suspect)) if suspect.withheld => (suspect.strikes, suspect.seconds) = (0, 0),
                (None, _) => {}
            }
        }
        found.suspect.iter_mut().for_each(|suspect| suspect.withheld = false);
        Self { record: found, ..Self::default() }
    }

    pub(crate) fn record(&self) -> &CrashRecord {
        &self.record
    }

    /// Whether there is no crash to remember.
    #[inline]
    pub(crate) fn is_calm(&self) -> bool {
        self.record.crashes == 0 && self.pending.is_empty()
    }

    pub(crate) fn records_jobs(&self) -> bool {
        self.record.crashes >= RECORD_AFTER
    }

    /// No job starts before this, or a message could kill every owner before any was counted.
    #[inline]
    pub(crate) fn is_announced(&self) -> bool {
        self.announced
    }

    /// Whether only one message may run at a time.
    #[inline]
    pub(crate) fn is_serial(&self) -> bool {
        self.record.suspects_until.is_some() || self.record.suspect.is_some()
    }

    /// The message that is found to kill the process.
    #[inline]
    pub(crate) fn culprit(&self) -> Option<Offset> {
        self.record.suspect.filter(|suspect| suspect.strikes >= STRIKES).map(|suspect| suspect.offset)
    }

    /// Whether the process has died on each of the last few messages.
    pub(crate) fn spares_no_message(&self) -> bool {
        self.record.culprits >= MOST_CULPRITS
    }

    /// Whether a job waits for another partition's suspect.
    pub(crate) fn is_in_line(&self) -> bool {
        self.pending.iter().any(|pending| matches!(pending.stage, Stage::InLine(_)))
    }

    /// Why the suspect isn't running, if that is intended.
    pub(crate) fn suspect_waits(&self) -> Option<String> {
        let Suspect { offset, withheld, .. } = self.record.suspect?;
        let in_line = self.is_in_line().then_some("waits until another suspect has run");
        let why = withheld.then_some("is withheld, to see whether the process dies without it").or(in_line)?;
        Some(format!("offset {offset} is suspected of killing the process, and {why}"))
    }

    /// Lets the culprit run once more.
    pub(crate) fn retry_culprit(&mut self) {
        self.record.suspect.iter_mut().for_each(|suspect| suspect.strikes = suspect.strikes.min(STRIKES - 1));
    }

    /// The messages from `offset` on are no longer those that were suspected.
    pub(crate) fn forget_from(&mut self, offset: Offset) {
        self.record.suspect.take_if(|suspect| suspect.offset >= offset);
        self.record.suspects_until.take_if(|until| *until > offset);
    }

    /// The partition is being given up in good order. The search goes on with its next owner.
    pub(crate) fn release(&mut self) {
        (self.record.owned, self.record.running) = (false, None);
    }

    pub(crate) fn reached_end(&mut self, end: Offset) {
        self.first_end.get_or_insert(end);
    }

    /// How many planned jobs have not been started.
    pub(crate) fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Takes a planned job, to be [started](Self::start_recorded) once a commit names it.
    pub(crate) fn hold(&mut self, job: Arc<Job>, work: Work, now: Instant) {
        let is_suspects = self.record.suspect.is_some_and(|suspect| job.span == Some(suspect.offset..=suspect.offset));
        job.set_activity(Activity::Queued);
        self.pending.push(Pending {
            job,
            work,
            stage: if is_suspects { Stage::InLine(now) } else { Stage::Unrecorded },
        });
    }

    /// Whether a job waits for a commit, which must then be sent even if it says nothing new.
    pub(crate) fn awaits_commit(&self) -> bool {
        self.pending.iter().any(|pending| matches!(pending.stage, Stage::Unrecorded | Stage::Recording))
    }

    /// A commit with the current record is about to be sent.
    pub(crate) fn commit_sent(&mut self) {
        self.promote(Stage::Unrecorded, Stage::Recording);
    }

    pub(crate) fn commit_answered(&mut self, is_stored: bool) {
        self.announced = true;
        if is_stored {
            self.promote(Stage::Recording, Stage::Recorded);
        }
    }

    fn promote(&mut self, from: Stage, to: Stage) {
        self.pending.iter_mut().filter(|pending| pending.stage == from).for_each(|pending| pending.stage = to);
    }

    /// Advances the suspect's job through its stages. Its running time is recorded as `least_seconds` from the
    /// start.
    pub(crate) fn advance_trial(&mut self, isolation: &Isolation, least_seconds: u32, now: Instant) {
        let Some(suspect) = &mut self.record.suspect else { return };
        for pending in &mut self.pending {
            if matches!(pending.stage, Stage::InLine(at) if at <= now) {
                let job = Arc::clone(&pending.job);
                self.trial = isolation.try_acquire().map(|permit| Trial { _permit: permit, job, began: None });
                let withheld = Duration::from_secs(u64::from(suspect.seconds) * u64::from(WITHHELD_FACTOR));
                pending.stage = match &self.trial {
                    None => Stage::InLine(now + RETRY),
                    Some(_) if suspect.strikes == 0 => Stage::WithheldUntil(now),
                    Some(_) => Stage::WithheldUntil(after(now, withheld.max(LEAST_WITHHELD))),
                };
            }
            if let Stage::WithheldUntil(until) = pending.stage {
                suspect.withheld = now < until;
                if !suspect.withheld {
                    (pending.stage, suspect.seconds) = (Stage::Unrecorded, suspect.seconds.max(least_seconds));
                }
            }
        }
        if let Some(began) = self.trial.as_ref().and_then(|trial| trial.began) {
            let seconds = (now - began).as_secs().checked_ilog2().map_or(0, |power| 1 << power.min(30));
            suspect.seconds = suspect.seconds.max(seconds);
        }
    }

    /// Hands out the jobs that a stored commit names, and those that were recalled and will only end.
    pub(crate) fn start_recorded(&mut self, work: &mut Vec<Work>, now: Instant) {
        let is_free = |pending: &mut Pending| pending.stage == Stage::Recorded || pending.job.has(Signal::Yield);
        for pending in self.pending.extract_if(.., is_free) {
            self.trial.iter_mut().for_each(|trial| trial.began = Some(now));
            work.push(pending.work);
        }
    }

    /// `returned` says that the handler was called and came back, in whichever way.
    pub(crate) fn job_ended(&mut self, job: &Arc<Job>, returned: bool) {
        self.pending.retain(|pending| !Arc::ptr_eq(&pending.job, job));
        if returned {
            self.record.culprits = 0;
        }
        if self.trial.take_if(|trial| Arc::ptr_eq(&trial.job, job)).is_some() {
            self.record.suspect.take_if(|suspect| {
                suspect.withheld = false;
                returned
            });
        }
    }

    /// A message is done. If it was a suspect, the others are not blocked, and the time without a crash counts anew.
    pub(crate) fn finished(&mut self, offset: Offset) {
        if self.record.suspects_until > Some(offset) {
            self.working_since = None;
        }
    }

    /// Brings the record up to date with the partition's jobs: `running` spans them, and `oldest`
    /// is when the first of them was planned.
    pub(crate) fn note_jobs(&mut self, running: Option<RangeInclusive<Offset>>, oldest: Option<Instant>) {
        self.working_since = self.working_since.or(oldest);
        let is_held = |pending: &Pending| matches!(pending.stage, Stage::InLine(_) | Stage::WithheldUntil(_));
        self.record.running = running.filter(|_| self.records_jobs() && !self.pending.iter().any(is_held));
    }

    /// Clears the suspects that are done. Every message below `tried_until` has had its chance to run.
    pub(crate) fn clear_suspects(&mut self, tried_until: Offset, is_unfinished: impl Fn(Offset) -> bool) {
        self.record.suspects_until.take_if(|until| *until <= tried_until);
        let gone = self.record.suspect.take_if(|suspect| self.trial.is_none() && !is_unfinished(suspect.offset));
        self.record.culprits =
            self.record.culprits.saturating_add(gone.is_some_and(|gone| gone.strikes >= STRIKES).into());
    }

    /// Forgets the crashes once the messages that were running at them are done. `done_until` is `None` while deferred
    /// messages are due. `oldest` is when the oldest running job was planned.
    pub(crate) fn calm_down(&mut self, done_until: Option<Offset>, oldest: Option<Instant>, now: Instant) {
        let caught_up = self.first_end.is_some_and(|end| Some(end) <= done_until);
        if !self.is_serial() && (caught_up || self.has_outlasted(oldest.unwrap_or(now))) {
            (self.record.crashes, self.record.culprits, self.record.running) = (0, 0, None);
        }
    }

    /// Whether this owner had worked for long without a crash by `time`.
    pub(crate) fn has_outlasted(&self, time: Instant) -> bool {
        self.working_since.is_some_and(|since| since + CALM <= time)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let waits = self.pending.iter().map(|pending| match pending.stage {
            Stage::InLine(at) | Stage::WithheldUntil(at) => Some(at),
            _ => None,
        });
        let doubles = self.trial.as_ref().zip(self.record.suspect).and_then(|(trial, suspect)| {
            Some(after(trial.began?, Duration::from_secs((2 * u64::from(suspect.seconds)).max(1))))
        });
        earliest(waits.chain([doubles]))
    }
}
