//! The throttle that a route's partitions share.
//!
//! One window keeps the limit. Alone, it would give each period's messages to whichever partition
//! asked first. So messages are also earned at an even pace, and a partition that finds none to
//! spare books a turn after those that are booked already.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use karafka_core::extension::{Allowance, Filter, FilterContext, FilterOutline, FilterPolicy, MakeFilter};
use karafka_core::{InvalidSetting, Message};
use parking_lot::Mutex;

use super::window::{Rate, Window};

/// A period has about this many turns, if the count allows.
const TURNS: u128 = 100;
/// Messages are earned this much faster than the limit, which makes up for the time that the clock stands still.
const HASTE: u128 = 2;

pub(crate) struct RouteThrottle(pub(crate) Rate);

impl FilterPolicy for RouteThrottle {
    fn start(&self) -> MakeFilter {
        let (count, per) = (self.0.count as u128, self.0.per.as_nanos().div_ceil(HASTE));
        let pool = Pool { window: Window::new(self.0), count, per, partitions: 0, clock: None, booked: 0 };
        let pool = Arc::new(Mutex::new(pool));
        Box::new(move |_| {
            pool.lock().partitions += 1;
            Box::new(Share { pool: Arc::clone(&pool), turn: None })
        })
    }

    fn check(&self, _: &FilterOutline<'_>) -> Vec<InvalidSetting> {
        self.0.check("throttle_route")
    }
}

/// The time in which messages are earned. It stands still while the window is full, so that turns
/// come due one by one, and keep their order.
#[derive(Clone, Copy)]
struct Clock {
    /// When it would have started, had it never stood still.
    zero: Instant,
    stands_until: Instant,
}

struct Pool {
    window: Window,
    count: u128,
    /// The nanoseconds in which `count` messages are earned.
    per: u128,
    partitions: u128,
    clock: Option<Clock>,
    /// How many of the earned messages are used, or belong to a turn.
    booked: u128,
}

impl Pool {
    fn clock(&mut self, now: Instant) -> &mut Clock {
        self.clock.get_or_insert(Clock { zero: now, stands_until: now })
    }

    /// It begins with a period's worth, and saves up no more than that.
    fn earned(&mut self, now: Instant) -> u128 {
        let Clock { zero, stands_until } = *self.clock(now);
        let since_zero = (now.max(stands_until) - zero).as_nanos() * self.count / self.per;
        self.booked = self.booked.max(since_zero);
        self.count + since_zero
    }

    fn time_until(&mut self, earned: u128, now: Instant) -> Duration {
        let since_zero = ((earned - self.count) * self.per).div_ceil(self.count);
        Duration::from_nanos(u64::try_from(since_zero).unwrap_or(u64::MAX))
            .saturating_add(self.clock(now).zero.saturating_duration_since(now))
            .saturating_sub(now.saturating_duration_since(self.clock(now).zero))
    }

    fn stand_still(&mut self, wait: Duration, now: Instant) {
        let clock = self.clock(now);
        clock.zero += (now + wait).saturating_duration_since(clock.stands_until.max(now));
        clock.stands_until = clock.stands_until.max(now + wait);
    }

    /// A partition that comes seldom, as one with slow batches does, gets its part of all that was
    /// earned since its `last` turn.
    fn book(&mut self, earned: u128, last: Option<Turn>) -> Turn {
        let least = (self.count / TURNS.max(self.partitions)).max(1);
        let owed = last.map_or(0, |last| (earned - last.booked_at).min(self.count) / self.partitions);
        let left = owed.max(least);
        self.booked += left;
        // Due once all of it is earned, by when the window has had time to make room for it.
        Turn { booked_at: earned, due_at: self.booked, left }
    }
}

/// Messages that are one partition's to use, whenever it likes once they are due. Its times are
/// counts of earned messages.
#[derive(Clone, Copy)]
struct Turn {
    booked_at: u128,
    due_at: u128,
    left: u128,
}

struct Share {
    pool: Arc<Mutex<Pool>>,
    turn: Option<Turn>,
}

impl Filter for Share {
    fn allowance(&mut self, cx: &FilterContext<'_>) -> Allowance {
        let (pool, now) = (&mut *self.pool.lock(), cx.now().instant());
        let earned = pool.earned(now);
        let spare = earned.saturating_sub(pool.booked);
        if spare == 0 && self.turn.is_none_or(|turn| turn.left == 0) {
            self.turn = Some(pool.book(earned, self.turn));
        }
        if let Some(turn) = self.turn.filter(|turn| turn.due_at > earned) {
            return Allowance::Wait(pool.time_until(turn.due_at, now));
        }
        let own = usize::try_from(spare + self.turn.map_or(0, |turn| turn.left)).ok().and_then(NonZeroUsize::new);
        match pool.window.allowance(now) {
            Allowance::Messages(free) => Allowance::Messages(own.map_or(free, |own| own.min(free))),
            full => {
                if let Allowance::Wait(wait) = full {
                    pool.stand_still(wait, now);
                }
                full
            }
        }
    }

    fn handed_out(&mut self, _: &Message, _: &FilterContext<'_>) {
        let mut pool = self.pool.lock();
        pool.window.hand_out();
        match self.turn.as_mut().filter(|turn| turn.left > 0) {
            Some(turn) => turn.left -= 1,
            None => pool.booked += 1,
        }
    }

    fn begun(&mut self, count: usize, cx: &FilterContext<'_>) {
        self.pool.lock().window.begun(count, cx.now().instant());
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.lock().partitions -= 1;
    }
}
