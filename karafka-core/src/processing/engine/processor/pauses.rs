//! Applies operators' stored pauses: of the whole partition, and of single keys.

use std::time::{Duration, Instant, SystemTime};

use super::PartitionProcessor;
use crate::model::message::Offset;
use crate::model::time::{Now, after, wall_after};
use crate::processing::engine::backpressure::Room;
use crate::processing::engine::env::Env;

/// A message of a paused key is deferred for this long at a time. A new owner can't tell it from one that has failed, so
/// this is how late it may notice a resume.
const RECHECK: Duration = Duration::from_secs(30);

fn instant_of(time: SystemTime, now: Now) -> Instant {
    after(now.instant(), time.duration_since(now.wall()).unwrap_or_default())
}

impl PartitionProcessor {
    pub(crate) fn steer(&mut self, env: &mut Env) {
        let Some(steering) = &env.steering else { return };
        let (now, partition) = (env.now, self.scope.partition());
        let names = [partition.topic(), &self.scope.route.topic];
        let pauses = Vec::from_iter(names.into_iter().filter_map(|name| steering.pauses.get(name).cloned()));
        let until = pauses.iter().filter_map(|pauses| pauses.of_partition(partition.partition())).max();
        let until = until.filter(|until| *until > now.wall());
        self.coordinator().set_stored_pause(until.map(|until| instant_of(until, now)));
        let deferred = self.paused_keys.replace(pauses, now.wall());
        if until.is_some() || deferred.is_some() {
            self.recall_jobs();
            env.commit_wanted = true;
        }
        if let Some(deferred) = deferred {
            self.retries.unpause(now.instant());
            if let Some(store) = &mut self.deferrals {
                deferred.into_iter().for_each(|offset| _ = store.make_due(Some(offset), now));
            }
        }
        self.filters.waits().end_throttle(now.instant());
    }

    /// Holds a message that the scheduler has offered. Returns whether it has moved to the deferral topic, so that other
    /// keys can pass it.
    pub(super) fn hold_paused(&mut self, offset: Offset, until: SystemTime, env: &Env) -> bool {
        self.retries.pause(offset, instant_of(until, env.now), env.instant());
        let defers = self.scope.route.deferral.as_ref().is_some_and(|deferral| deferral.topic().is_some());
        if defers {
            let due = until.min(wall_after(env.now.wall(), RECHECK));
            self.paused_keys.set_deferred(offset, due);
            self.hand_to_store(&[offset], due);
        }
        defers
    }

    /// The first message that waits because its key is paused.
    pub(super) fn first_of_paused_key(&self) -> Option<Offset> {
        self.retries.iter().find(|(_, retry)| retry.is_paused()).map(|(offset, _)| offset)
    }

    /// Whether a paused key holds up all else, as it does on one lane.
    pub(super) fn is_behind_paused_key(&self) -> bool {
        let is_evicted_for_good = self.cursor.is_evicted() && self.cursor.deadline().is_none();
        self.first_of_paused_key().is_some() && (is_evicted_for_good || self.scheduler.is_blocked())
    }

    /// A paused key's first message, if other keys could run but for the memory that it takes.
    pub(super) fn paused_key_in_the_way(&self, room: Room) -> Option<Offset> {
        (room == Room::Full && !self.scheduler.is_blocked()).then(|| self.first_of_paused_key())?
    }
}
