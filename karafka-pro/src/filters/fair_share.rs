//! Shares one throttle window fairly among a route's partitions.
//!
//! By itself, the window would give each period's quota to whichever partition asked first. So a partition that finds
//! no quota left queues a reservation, and freed quota goes to the reservations in order. Any partition may use quota
//! that is not reserved.
//!
//! A reservation is as large as its partition has shown that it can use at once, up to an equal share, so slow batch
//! handlers get as much as quick ones. Accumulating that quota costs time only once, since quota that is used together
//! is freed together. But a slow handler that takes only a few messages needs quota to be freed gradually, so a route
//! whose jobs are small is also paced evenly.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use karafka_core::extension::Allowance;

use super::pace::Pace;
use super::window::{Rate, Window};

/// How long quota is held for a partition that missed its last reservation, and so may have to fetch first.
const SECOND_CHANCE: Duration = Duration::from_secs(1);
/// After a reservation that was too large, this many stay at the size that was used of it.
const STEADY_RESERVATIONS: u8 = 16;
/// Jobs are small if the rate's count has room for this many of them.
const SMALL_JOBS: usize = 8;
/// Partitions far back in the queue check again after about this long, since earlier reservations may have ended.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ShareId(u64);

/// A partition's recent use of the throttle.
#[derive(Default)]
struct Usage {
    /// When it last had messages waiting.
    asked_at: Option<Instant>,
    /// When it was last given a message.
    served_at: Option<Instant>,
    /// How many messages it may be able to use at once.
    demand: Option<usize>,
    steady_left: u8,
    /// Its last reservation expired unused, so the next goes to the front.
    missed: bool,
}

struct Reservation {
    share: ShareId,
    /// When the partition was last served. The one that has waited longest goes first.
    served_at: Option<Instant>,
    size: usize,
    left: usize,
    /// Since when there has been quota for this reservation and all earlier ones.
    due_since: Option<Instant>,
    is_second_chance: bool,
    /// The partition asked again right after its last job, so it takes what quota is free without accumulating.
    is_prompt: bool,
}

pub(super) struct FairShare {
    pub(super) window: Window,
    pace: Pace,
    rate: Rate,
    queue: VecDeque<Reservation>,
    usage: BTreeMap<ShareId, Usage>,
    joined: u64,
    /// What has been handed out since an allowance was last asked for, which is one job.
    job: usize,
    largest_job: usize,
}

impl FairShare {
    pub(super) fn new(rate: Rate) -> Self {
        let (window, pace, (queue, usage)) = (Window::new(rate), Pace::new(rate), Default::default());
        Self { window, pace, rate, queue, usage, joined: 0, job: 0, largest_job: 0 }
    }

    pub(super) fn join(&mut self) -> ShareId {
        self.joined += 1;
        self.usage.insert(ShareId(self.joined), Usage::default());
        ShareId(self.joined)
    }

    pub(super) fn leave(&mut self, id: ShareId) {
        self.usage.remove(&id);
        self.queue.retain(|entry| entry.share != id);
    }

    pub(super) fn allowance(&mut self, id: ShareId, now: Instant) -> Allowance {
        self.usage.entry(id).or_default().asked_at = Some(now);
        self.largest_job = self.largest_job.max(std::mem::take(&mut self.job));
        let free = self.free(now);
        self.expire_reservations(free, now);
        let spare = free.saturating_sub(self.room_for(self.queue.len()));
        let place = match (self.place_of(id), NonZeroUsize::new(spare)) {
            (Some(place), _) => place,
            (None, Some(spare)) => return Allowance::Messages(spare),
            (None, None) => self.reserve(id, now),
        };
        let (ahead, may_shrink) = (self.room_for(place), self.queue[place].is_prompt && !self.is_paced());
        let (room, spare) = (free.saturating_sub(ahead), spare.div_ceil(self.queue.len()));
        let entry = &mut self.queue[place];
        let least = if may_shrink { 1 } else { entry.left };
        if let Some(room) = NonZeroUsize::new(room).filter(|room| room.get() >= least) {
            let short = entry.left.saturating_sub(room.get());
            (entry.size, entry.left) = (entry.size - short, entry.left - short);
            entry.due_since.get_or_insert(now);
            return Allowance::Messages(NonZeroUsize::new(entry.left + spare).unwrap_or(room));
        }
        // Wait briefly: nothing wakes the partition if earlier reservations are used only in part, or not at all.
        let waiting = self.queue.iter().take(place).filter(|entry| entry.due_since.is_none()).count();
        Allowance::Wait(match self.time_until_room_for(waiting + least, now) {
            Duration::ZERO => self.time_until_room_for(ahead + least, now).min(self.grace()),
            soonest => soonest,
        })
    }

    pub(super) fn hand_out(&mut self, id: ShareId) {
        self.window.hand_out();
        self.pace.spend();
        self.job += 1;
        let share = self.usage.entry(id).or_default();
        (share.missed, share.served_at) = (false, share.asked_at);
        if let Some(place) = self.place_of(id) {
            self.queue[place].left -= 1;
            if self.queue[place].left == 0 {
                self.end_reservation(place);
            }
        }
    }

    fn is_paced(&self) -> bool {
        self.usage.len() > 1 && self.largest_job <= (self.rate.count / SMALL_JOBS).max(1)
    }

    /// The largest reservation on a route that is paced. It leaves room to show that jobs can be larger.
    fn paced_size(&self) -> usize {
        (self.rate.count / 100).max(2 * self.largest_job).clamp(1, self.rate.count)
    }

    fn free(&mut self, now: Instant) -> usize {
        let free = self.window.free(now);
        if free == 0 {
            // Otherwise quota that was used in one burst would be earned back in one burst.
            self.pace.restart_at(now + self.window.time_until_free(1, now), self.paced_size());
        }
        let earned = self.pace.earned(now);
        if self.is_paced() { free.min(earned) } else { free }
    }

    fn place_of(&self, id: ShareId) -> Option<usize> {
        self.queue.iter().position(|entry| entry.share == id)
    }

    /// The quota that the first `count` reservations take.
    fn room_for(&self, count: usize) -> usize {
        self.queue.iter().take(count).fold(0, |room, entry| room.saturating_add(entry.left))
    }

    /// How long quota is held for a reservation that is due.
    fn grace(&self) -> Duration {
        (self.rate.per / 100).clamp(Duration::from_millis(2), Duration::from_millis(100))
    }

    fn expire_reservations(&mut self, mut free: usize, now: Instant) {
        let (grace, mut place) = (self.grace(), 0);
        while let Some(entry) = self.queue.get_mut(place).filter(|entry| entry.left <= free) {
            let timeout = if entry.is_second_chance && entry.left == entry.size { SECOND_CHANCE } else { grace };
            if now - *entry.due_since.get_or_insert(now) >= timeout {
                self.end_reservation(place);
            } else {
                (free, place) = (free - entry.left, place + 1);
            }
        }
    }

    fn end_reservation(&mut self, place: usize) {
        let Some(Reservation { share, size, left, .. }) = self.queue.remove(place) else { return };
        let share = self.usage.entry(share).or_default();
        match size - left {
            0 => share.missed = true,
            used if left > 0 => (share.demand, share.steady_left) = (Some(used), STEADY_RESERVATIONS),
            _ if share.steady_left > 0 => share.steady_left -= 1,
            used => share.demand = share.demand.max(Some(used.saturating_mul(2))),
        }
    }

    /// Queues a reservation, and returns its index.
    fn reserve(&mut self, id: ShareId, now: Instant) -> usize {
        let part = self.equal_share(now).min(if self.is_paced() { self.paced_size() } else { usize::MAX });
        let (at_first, grace) = (self.rate.count / self.usage.len().max(1), self.grace());
        let Usage { served_at, demand, missed, .. } = self.usage.entry(id).or_default();
        let (size, served_at) = ((*demand.get_or_insert(at_first)).min(part).max(1), *served_at);
        let (is_second_chance, is_prompt) = (*missed, served_at.is_some_and(|at| now - at <= grace));
        let stays_ahead = |entry: &Reservation| {
            entry.due_since.is_some() || (!entry.is_second_chance, entry.served_at) <= (!is_second_chance, served_at)
        };
        let place = self.queue.iter().rposition(stays_ahead).map_or(0, |last| last + 1);
        let entry =
            Reservation { share: id, served_at, size, left: size, due_since: None, is_second_chance, is_prompt };
        self.queue.insert(place, entry);
        place
    }

    /// A period's quota, less what low-demand partitions take, divided among the other recently active ones. A lone
    /// partition gains nothing by accumulating quota.
    fn equal_share(&self, now: Instant) -> usize {
        let has_asked = |share: &&Usage| share.asked_at.is_some_and(|at| now - at <= 3 * self.rate.per);
        let active = self.usage.values().filter(has_asked);
        let count = active.clone().count();
        if count <= 1 {
            return 1;
        }
        let low_demand = active.filter_map(|share| share.demand).filter(|demand| *demand < self.rate.count / count);
        let (room, others) =
            low_demand.fold((self.rate.count, count), |(room, others), demand| (room - demand, others - 1));
        room / others.max(1)
    }

    /// A lower bound on the time until this many more messages can be handed out.
    fn time_until_room_for(&self, messages: usize, now: Instant) -> Duration {
        let (Rate { count, per }, before) = (self.rate, messages.saturating_sub(1));
        let most_periods = u32::try_from(LONGEST_SLEEP.as_nanos() / per.as_nanos()).unwrap_or(u32::MAX).max(1);
        let periods = u32::try_from(before / count).unwrap_or(u32::MAX).min(most_periods);
        let wanted = before % count + 1;
        let earned_in = if self.is_paced() { self.pace.time_until(wanted, now) } else { Duration::ZERO };
        self.window.time_until_free(wanted, now).max(earned_in) + per * periods
    }
}
