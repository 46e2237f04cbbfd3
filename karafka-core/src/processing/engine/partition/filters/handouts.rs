//! Tells filters when a planned job really reaches its handler. That can take long: behind a busy runtime, the
//! app's concurrency limit, the creation of a consumer, or the job's own earlier messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::time::{after, earliest};
use crate::routing::handler::{Activity, Job, Signal};

/// The delay before the first check. By then a job that is no longer queued has reached its handler, even if it
/// needed a new thread.
const START: Duration = Duration::from_millis(10);
const LONGEST_LOOK: Duration = Duration::from_secs(1);

/// What filters have said of one job's messages.
#[derive(Default)]
struct Handout {
    messages: usize,
    /// The messages that count against an allowance, until they are known to have begun.
    unbegun: usize,
    keep_for: Option<Duration>,
}

struct Followed {
    job: Arc<Job>,
    since: Instant,
    several_calls: bool,
    unbegun: usize,
    recall_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Handouts {
    /// One for each job that is being planned.
    planned: Vec<Handout>,
    /// Keyed by the time of the next check, and a number that makes the key unique.
    followed: BTreeMap<(Instant, u64), Followed>,
    numbered: u64,
}

impl Handouts {
    pub(super) fn add(&mut self, leads: bool, limited: bool, keep_for: Option<Duration>) {
        self.planned.extend(leads.then(Handout::default));
        if let Some(handout) = self.planned.last_mut() {
            handout.messages += 1;
            handout.unbegun += usize::from(limited);
            handout.keep_for = super::lowest(handout.keep_for, keep_for);
        }
    }

    pub(super) fn follow<'a>(&mut self, jobs: impl Iterator<Item = &'a Arc<Job>>, now: Instant) {
        for (Handout { messages, unbegun, keep_for }, job) in std::mem::take(&mut self.planned).into_iter().zip(jobs) {
            if unbegun > 0 || keep_for.is_some() {
                let several_calls = messages > 1 && job.scope.route.handler.is_per_message();
                // A job that was recalled at once would be planned again without end.
                let recall_at = keep_for.map(|time| after(now, time.max(START)));
                self.look_later(Followed { job: Arc::clone(job), since: now, several_calls, unbegun, recall_at }, now);
            }
        }
    }

    fn look_later(&mut self, followed: Followed, now: Instant) {
        let next = now + ((now - followed.since) / 4).clamp(START, LONGEST_LOOK);
        self.numbered += 1;
        self.followed.insert((earliest([Some(next), followed.recall_at]).unwrap_or(next), self.numbered), followed);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.followed.first_key_value().map(|((at, _), _)| *at)
    }

    /// Recalls the jobs whose time is up. Returns how many counted messages have begun.
    pub(super) fn review(&mut self, now: Instant) -> usize {
        let mut begun = 0;
        while let Some(first) = self.followed.first_entry()
            && (first.key().0 <= now || first.get().job.has(Signal::Ended))
        {
            let mut followed = first.remove();
            let (job, ended) = (&followed.job, followed.job.has(Signal::Ended));
            let on_its_way = !ended && (job.is(Activity::Queued) || job.is(Activity::CreatingConsumer));
            if !on_its_way {
                begun += std::mem::take(&mut followed.unbegun);
            }
            if followed.recall_at.take_if(|at| *at <= now).is_some() {
                job.signal(Signal::Yield);
            }
            let calls_to_come = on_its_way || (followed.several_calls && !ended);
            if followed.unbegun > 0 || (followed.recall_at.is_some() && calls_to_come) {
                self.look_later(followed, now);
            }
        }
        begun
    }
}
