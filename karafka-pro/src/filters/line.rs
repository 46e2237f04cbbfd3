//! How partitions share one window.
//!
//! Alone, the window would give each period's messages to whichever partition asked first. So one
//! that finds no room books a turn, and room goes to the turns in order as it comes free. Room that
//! no turn waits for is anybody's.
//!
//! A turn is as large as its partition has shown that it can use at once, up to an even part, so
//! slow batches get as much as quick ones. Gathering that room costs time only once: what is used
//! together comes free together. But a slow handler that takes one message, or a few, needs room to
//! come free little by little. So a route whose jobs are small is also held to an even pace.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use karafka_core::extension::Allowance;

use super::pace::Pace;
use super::window::{Rate, Window};

/// How long a turn waits for a partition that missed its last one, and so may have to fetch first.
const SECOND_CHANCE: Duration = Duration::from_secs(1);
/// After a turn that was too large, so many stay as large as what was used of it.
const STEADY_TURNS: u8 = 16;
/// Jobs are small if the count has room for so many.
const SMALL_JOBS: usize = 8;
/// Those far back look again after about this long, since turns before them may have gone.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SharerId(u64);

/// What is known of a partition.
#[derive(Default)]
struct Sharer {
    /// When it last had messages waiting.
    asked_at: Option<Instant>,
    /// When it was last given one.
    served_at: Option<Instant>,
    /// How many messages it may be able to use at once.
    appetite: Option<usize>,
    steady_turns: u8,
    /// Its last turn passed unused, so the next goes to the front.
    missed: bool,
}

struct Turn {
    sharer: SharerId,
    /// Of its partition. Whoever has gone without for longest is first.
    served_at: Option<Instant>,
    size: usize,
    left: usize,
    /// Since when there has been room for it, and for all before it.
    due_since: Option<Instant>,
    is_second_chance: bool,
    /// Its partition came back at once after its last job, so it takes what room there is, and doesn't gather.
    is_prompt: bool,
}

pub(super) struct Line {
    pub(super) window: Window,
    pace: Pace,
    rate: Rate,
    turns: VecDeque<Turn>,
    sharers: BTreeMap<SharerId, Sharer>,
    joined: u64,
    /// What has been handed out since an allowance was last asked for, which is one job.
    job: usize,
    largest_job: usize,
}

impl Line {
    pub(super) fn new(rate: Rate) -> Self {
        let (window, pace, (turns, sharers)) = (Window::new(rate), Pace::new(rate), Default::default());
        Self { window, pace, rate, turns, sharers, joined: 0, job: 0, largest_job: 0 }
    }

    pub(super) fn join(&mut self) -> SharerId {
        self.joined += 1;
        self.sharers.insert(SharerId(self.joined), Sharer::default());
        SharerId(self.joined)
    }

    pub(super) fn leave(&mut self, id: SharerId) {
        self.sharers.remove(&id);
        self.turns.retain(|turn| turn.sharer != id);
    }

    pub(super) fn allowance(&mut self, id: SharerId, now: Instant) -> Allowance {
        self.sharers.entry(id).or_default().asked_at = Some(now);
        self.largest_job = self.largest_job.max(std::mem::take(&mut self.job));
        let free = self.free(now);
        self.end_overdue_turns(free, now);
        let spare = free.saturating_sub(self.room_for(self.turns.len()));
        let place = match (self.place_of(id), NonZeroUsize::new(spare)) {
            (Some(place), _) => place,
            (None, Some(spare)) => return Allowance::Messages(spare),
            (None, None) => self.book(id, now),
        };
        let (ahead, may_shrink) = (self.room_for(place), self.turns[place].is_prompt && !self.is_paced());
        let (room, spare) = (free.saturating_sub(ahead), spare.div_ceil(self.turns.len()));
        let turn = &mut self.turns[place];
        let least = if may_shrink { 1 } else { turn.left };
        if let Some(room) = NonZeroUsize::new(room).filter(|room| room.get() >= least) {
            let short = turn.left.saturating_sub(room.get());
            (turn.size, turn.left) = (turn.size - short, turn.left - short);
            turn.due_since.get_or_insert(now);
            return Allowance::Messages(NonZeroUsize::new(turn.left + spare).unwrap_or(room));
        }
        // Nothing wakes it if the turns before it use less than they have booked, or those that are due use nothing.
        let waiting = self.turns.iter().take(place).filter(|turn| turn.due_since.is_none()).count();
        Allowance::Wait(match self.time_until_room_for(waiting + least, now) {
            Duration::ZERO => self.time_until_room_for(ahead + least, now).min(self.grace()),
            soonest => soonest,
        })
    }

    pub(super) fn hand_out(&mut self, id: SharerId) {
        self.window.hand_out();
        self.pace.spend();
        self.job += 1;
        let sharer = self.sharers.entry(id).or_default();
        (sharer.missed, sharer.served_at) = (false, sharer.asked_at);
        if let Some(place) = self.place_of(id) {
            self.turns[place].left -= 1;
            if self.turns[place].left == 0 {
                self.end_turn(place);
            }
        }
    }

    fn is_paced(&self) -> bool {
        self.sharers.len() > 1 && self.largest_job <= (self.rate.count / SMALL_JOBS).max(1)
    }

    /// The largest turn on a route that is paced. It leaves room to show that jobs can be larger.
    fn paced_turn(&self) -> usize {
        (self.rate.count / 100).max(2 * self.largest_job).clamp(1, self.rate.count)
    }

    fn free(&mut self, now: Instant) -> usize {
        let free = self.window.free(now);
        if free == 0 {
            // Or all that is used together would be earned again together.
            self.pace.restart_at(now + self.window.time_until_free(1, now), self.paced_turn());
        }
        let earned = self.pace.earned(now);
        if self.is_paced() { free.min(earned) } else { free }
    }

    fn place_of(&self, id: SharerId) -> Option<usize> {
        self.turns.iter().position(|turn| turn.sharer == id)
    }

    /// The room that the first so many turns take.
    fn room_for(&self, turns: usize) -> usize {
        self.turns.iter().take(turns).fold(0, |room, turn| room.saturating_add(turn.left))
    }

    /// How long room is kept for a turn that is due.
    fn grace(&self) -> Duration {
        (self.rate.per / 100).clamp(Duration::from_millis(2), Duration::from_millis(100))
    }

    fn end_overdue_turns(&mut self, mut free: usize, now: Instant) {
        let (grace, mut place) = (self.grace(), 0);
        while let Some(turn) = self.turns.get_mut(place).filter(|turn| turn.left <= free) {
            let patience = if turn.is_second_chance && turn.left == turn.size { SECOND_CHANCE } else { grace };
            if now - *turn.due_since.get_or_insert(now) >= patience {
                self.end_turn(place);
            } else {
                (free, place) = (free - turn.left, place + 1);
            }
        }
    }

    fn end_turn(&mut self, place: usize) {
        let Some(Turn { sharer, size, left, .. }) = self.turns.remove(place) else { return };
        let sharer = self.sharers.entry(sharer).or_default();
        match size - left {
            0 => sharer.missed = true,
            used if left > 0 => (sharer.appetite, sharer.steady_turns) = (Some(used), STEADY_TURNS),
            _ if sharer.steady_turns > 0 => sharer.steady_turns -= 1,
            used => sharer.appetite = sharer.appetite.max(Some(used.saturating_mul(2))),
        }
    }

    /// Returns the new turn's place.
    fn book(&mut self, id: SharerId, now: Instant) -> usize {
        let part = self.even_part(now).min(if self.is_paced() { self.paced_turn() } else { usize::MAX });
        let (at_first, grace) = (self.rate.count / self.sharers.len().max(1), self.grace());
        let Sharer { served_at, appetite, missed, .. } = self.sharers.entry(id).or_default();
        let (size, served_at) = ((*appetite.get_or_insert(at_first)).min(part).max(1), *served_at);
        let (is_second_chance, is_prompt) = (*missed, served_at.is_some_and(|at| now - at <= grace));
        let stays_ahead = |turn: &Turn| {
            turn.due_since.is_some() || (!turn.is_second_chance, turn.served_at) <= (!is_second_chance, served_at)
        };
        let place = self.turns.iter().rposition(stays_ahead).map_or(0, |last| last + 1);
        let turn = Turn { sharer: id, served_at, size, left: size, due_since: None, is_second_chance, is_prompt };
        self.turns.insert(place, turn);
        place
    }

    /// A period's messages, divided among the partitions that have asked of late, less what modest
    /// ones take. One that is alone gains nothing by gathering room.
    fn even_part(&self, now: Instant) -> usize {
        let has_asked = |sharer: &&Sharer| sharer.asked_at.is_some_and(|at| now - at <= 3 * self.rate.per);
        let rivals = self.sharers.values().filter(has_asked);
        let count = rivals.clone().count();
        if count <= 1 {
            return 1;
        }
        let modest = rivals.filter_map(|sharer| sharer.appetite).filter(|appetite| *appetite < self.rate.count / count);
        let (room, hungry) =
            modest.fold((self.rate.count, count), |(room, hungry), appetite| (room - appetite, hungry - 1));
        room / hungry.max(1)
    }

    /// No later than when so many more messages can have been handed out.
    fn time_until_room_for(&self, messages: usize, now: Instant) -> Duration {
        let (Rate { count, per }, before) = (self.rate, messages.saturating_sub(1));
        let most_periods = u32::try_from(LONGEST_SLEEP.as_nanos() / per.as_nanos()).unwrap_or(u32::MAX).max(1);
        let periods = u32::try_from(before / count).unwrap_or(u32::MAX).min(most_periods);
        let wanted = before % count + 1;
        let earned_in = if self.is_paced() { self.pace.time_until(wanted, now) } else { Duration::ZERO };
        self.window.time_until_free(wanted, now).max(earned_in) + per * periods
    }
}
