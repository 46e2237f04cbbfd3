//! Moves long waits to the route's [`DeferredStore`](crate::extension::DeferredStore), and takes back what is due.

use std::time::{Duration, Instant, SystemTime};

use super::PartitionProcessor;
use crate::model::commit_metadata::FenceNote;
use crate::model::message::Offset;
use crate::model::time::{Now, after, wall_after};
use crate::processing::engine::env::Env;
use crate::processing::engine::failure_policy::{Attempts, Blame};
use crate::processing::engine::partition::{deferrals::Deferrals, retries::Retry};
use crate::routing::extension::{Deferred, StoreEvent, StoreLimits, StoreStatus};
use crate::routing::handler::Job;
use crate::telemetry::events::{ErrorKind, Event};

impl PartitionProcessor {
    #[inline]
    pub(super) fn store(&self) -> Option<&StoreStatus> {
        self.deferrals.as_ref().map(Deferrals::status)
    }

    /// Whether the route defers, and doesn't know yet what waits.
    #[inline]
    pub(super) fn awaits_store(&self) -> bool {
        self.scope.route.deferral.is_some() && !self.store().is_some_and(|store| store.is_loaded)
    }

    /// Whether the store waits for a commit that carries its fence.
    pub(super) fn awaits_fence(&self) -> bool {
        self.deferrals.as_ref().is_some_and(Deferrals::awaits_fence)
    }

    /// Whether deferred messages are running or should be, or may yet turn out to.
    pub(super) fn has_due_deferrals(&self, now: Now) -> bool {
        let is_due = |store: &StoreStatus| store.next_due.is_some_and(|due| due <= now.wall());
        self.awaits_store() || self.ledger.recalled_bytes() > 0 || self.store().is_some_and(is_due)
    }

    /// Whether a guarded message has left memory, and will be back. Its outage must last, or it could never be given up on.
    pub(crate) fn awaits_guarded(&self, now: Now) -> bool {
        let deferrals = self.deferrals.as_ref().filter(|deferrals| deferrals.status().messages > 0);
        deferrals
            .and_then(Deferrals::guarded_until)
            .is_some_and(|at| now.instant() <= at || self.has_due_deferrals(now))
    }

    /// Whether a message that was deferred for an outage is yet to be done.
    pub(crate) fn has_deferred_for_outage(&self) -> bool {
        self.deferrals.as_ref().is_some_and(Deferrals::has_outage_messages)
    }

    pub(crate) fn outage_ended(&mut self) {
        self.deferrals.iter_mut().for_each(Deferrals::outage_ended);
    }

    /// The time until the first deferred message is due.
    pub(crate) fn next_due(&self, now: Now) -> Option<Duration> {
        Some(self.store()?.next_due?.duration_since(now.wall()).unwrap_or_default())
    }

    /// Whether the store has a message that is not done, or may have.
    pub(super) fn is_with_store(&self, offset: Offset) -> bool {
        let has_left = || self.ledger.find(offset).is_none() && self.ledger.is_done(offset);
        self.deferrals.as_ref().is_some_and(|deferrals| deferrals.is_unstored(offset) || has_left())
    }

    /// The wall clock may jump, so the watchdog asks this too.
    pub(crate) fn store_deadline(&self, now: Now) -> Option<Instant> {
        Some(after(now.instant(), self.store()?.poll_at?.duration_since(now.wall()).unwrap_or_default()))
    }

    /// Opens the store once the group's commit is known, and takes in its events. `share` is the partition's part of
    /// the memory budget.
    pub(super) fn poll_store(&mut self, share: usize, env: &mut Env) {
        let Some(deferral) = &self.scope.route.deferral else { return };
        let topic = deferral.topic().cloned();
        if self.deferrals.is_none() && self.position.is_known() && self.handover.is_none() {
            let last_fence = self.metadata.fence().zip(topic.as_ref()).and_then(|(note, topic)| note.of(topic));
            self.deferrals = Some(Deferrals::open(&**deferral, &self.scope, last_fence, env));
        }
        while let Some(event) = self.next_store_event(share, env.now) {
            match event {
                StoreEvent::Stored(offset) => {
                    self.ledger.finish(&[offset]);
                    // A store on the route's own topic takes every record, and has moved none.
                    if topic.is_some() {
                        env.source.emit(Event::Deferred { partition: self.partition(), offset });
                    }
                }
                StoreEvent::Due(deferred) => self.take_due(deferred, env),
            }
        }
        let Some(deferrals) = &mut self.deferrals else { return };
        deferrals.refresh_status();
        if let Some(fence) = deferrals.status().fence.filter(|_| deferrals.awaits_fence()) {
            self.metadata
                .set_fence(Some(FenceNote::new(topic.as_ref().unwrap_or(self.scope.partition().topic()), fence)));
            env.commit_wanted = true;
        }
        if let Some(fault) = deferrals.fault().cloned().filter(|_| env.fatal.is_none()) {
            let error = self.error(ErrorKind::EXTENSION, fault);
            env.report_and_fail(error.with_consequence("that was the route's store of deferred messages"));
        }
    }

    fn next_store_event(&mut self, share: usize, now: Now) -> Option<StoreEvent> {
        let (ledger, filters) = (&self.ledger, &self.filters);
        let is_steady = !self.position.is_moving() && self.metadata.scan_position().is_none();
        // An offset that the log doesn't reach belongs to messages that were truncated, or to an earlier topic.
        let read_until = if filters.is_empty() { ledger.frontier() } else { filters.cursor().max(ledger.done_until()) };
        let has_own_log = self.scope.route.deferral.as_ref().is_some_and(|deferral| deferral.topic().is_some());
        let is_caught_up = has_own_log && self.log_end.told().is_some_and(|end| end <= read_until);
        let allows = |offset| is_steady && ledger.find(offset).is_none() && (offset < read_until || is_caught_up);
        let room = share.min(self.scope.route.max_bytes.saturating_mul(2)).max(1);
        let (room, deferrals) = (room.saturating_sub(ledger.recalled_bytes()), self.deferrals.as_mut()?);
        deferrals.poll(&StoreLimits { now, room, committed_fence: deferrals.committed_fence(), allows: &allows })
    }

    fn take_due(&mut self, Deferred { message, attempts, uncounted }: Deferred, env: &Env) {
        let offset = message.offset();
        if self.ledger.find(offset).is_none() {
            self.ledger.recall(message.clone(), env.instant());
        }
        if attempts > 0 || uncounted > 0 {
            self.retries.resume(offset, Attempts { failures: attempts, waits: uncounted }, env.instant());
        }
        self.scheduler.call(|scheduler| scheduler.admit(&[message], &env.source));
    }

    /// Whether a failing message that has come back from the store keeps others from doing so.
    pub(super) fn is_in_the_way(&self, offset: Offset) -> bool {
        self.ledger.is_recalled(offset) && self.deferrals.as_ref().is_some_and(Deferrals::is_crowded)
    }

    /// Hands messages to the store, if `wait` is too long for memory. Returns what follows, for the report.
    pub(super) fn defer(
        &mut self,
        offsets: &[Offset],
        wait: Duration,
        blame: Blame,
        job: &Job,
        env: &Env,
    ) -> Option<String> {
        let (deferral, first) = (self.scope.route.deferral.as_ref()?, *offsets.first()?);
        if !(wait > deferral.longest_in_memory() || self.is_in_the_way(first)) || self.is_paused_by(job, env) {
            return None;
        }
        let consequence =
            format!("it is deferred to {} for {wait:.1?}", deferral.topic().unwrap_or(self.partition().topic()));
        self.meters().retries.increment(1);
        self.hand_to_store(offsets, wall_after(env.now.wall(), wait));
        self.deferrals.iter_mut().for_each(|deferrals| deferrals.note_blame(offsets, blame));
        Some(consequence)
    }

    pub(super) fn hand_to_store(&mut self, offsets: &[Offset], due: SystemTime) {
        // A batch comes back as single keys, and any of them may be the one at fault.
        let attempts = offsets.first().and_then(|first| self.retries.get(*first)).map(Retry::attempts);
        let Attempts { failures, waits } = attempts.unwrap_or_default();
        for &offset in offsets {
            let (Some(message), Some(store)) = (self.ledger.get(offset).cloned(), &mut self.deferrals) else {
                continue;
            };
            store.defer(Deferred::new(message, failures, waits), due, self.ledger.forget_recalled(offset));
            self.forget_retry(offset);
        }
    }

    /// A handover waits for no retry. A message that came from the store waits there instead, so that the later
    /// messages of its key can follow it and leave no holes.
    pub(super) fn return_retries_to_store(&mut self, env: &Env) {
        // A crash's culprit that left memory would count as cleared.
        let may_return = |offset| self.ledger.is_recalled(offset) && self.crashes.culprit() != Some(offset);
        let recalled = self.retries.iter().filter(|(offset, _)| may_return(*offset));
        let waits = recalled.filter_map(|(offset, retry)| Some((offset, retry.wait_after_handover(env.instant())?)));
        for (offset, wait) in Vec::from_iter(waits) {
            self.hand_to_store(&[offset], wall_after(env.now.wall(), wait));
        }
    }

    /// A handover has stopped waiting for the store.
    pub(super) fn report_unstored(&self, env: &Env) {
        let Some(deferrals) = &self.deferrals else { return };
        let (status, first) = (deferrals.status(), deferrals.first_unstored());
        if status.is_loaded && (status.is_writing || status.error.is_some() || first.is_some()) {
            let cause =
                status.error.clone().unwrap_or_else(|| "the deferral topic has not acknowledged a write".into());
            env.report(
                self.error_at(ErrorKind::ABANDONED, cause, first),
                "the next owner may run messages again, and early",
            );
        }
    }
}
