//! The waits that filters ask for, and the limits that keep those from spinning.

use std::time::{Duration, Instant, SystemTime};

use crate::model::message::Offset;
use crate::model::time::{Now, after, earliest};

const SHORTEST: Duration = Duration::from_millis(1);
/// A message that is held again and again is eventually checked only this often.
const SLOWEST_ASKING: Duration = Duration::from_millis(100);
/// How often the wall clock is looked at, since it may jump.
const CLOCK_CHECK: Duration = Duration::from_secs(1);
/// Evicting messages for a shorter wait would cost a fetch for every few messages.
const WORTH_A_FETCH: Duration = Duration::from_secs(1);
/// The bounds of the backoff for a filter that keeps causing fetches without progress.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

struct Hold {
    /// Earlier messages that are fetched again aren't held.
    from: Offset,
    /// The hold is for the message at `from`, and ends if an operator skips that message.
    for_message: bool,
    began: Instant,
    /// How long the message had been held already.
    waited: Duration,
    until: Instant,
    /// The hold is extended until the wall clock has reached this time.
    wall: Option<SystemTime>,
}

#[derive(Default)]
pub(crate) struct Waits {
    hold: Option<Hold>,
    /// The last message to be held, and when it first was.
    last_held: Option<(Offset, Instant)>,
    /// Since when there has been no allowance, and when to ask again.
    throttled_since: Option<Instant>,
    throttled_until: Option<Instant>,
    /// The highest message from which a filter has sought back, and the wait after the next such seek.
    went_back: Option<(Offset, Duration)>,
}

impl Waits {
    pub(super) fn holds(&self, offset: Offset) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.from <= offset)
    }

    pub(super) fn is_throttled(&self) -> bool {
        self.throttled_until.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest([self.hold.as_ref().map(|hold| hold.until), self.throttled_until])
    }

    pub(super) fn expire(&mut self, now: Now) {
        self.throttled_until.take_if(|until| *until <= now.instant());
        let Some(hold) = self.hold.take_if(|hold| hold.until <= now.instant()) else { return };
        if let Some(wait) = hold.wall.and_then(|time| next_look(time, now)) {
            self.hold = Some(Hold { until: now.instant() + wait.max(SHORTEST), ..hold });
        }
    }

    pub(super) fn hold_message(&mut self, offset: Offset, wait: Duration, wall: Option<SystemTime>, now: Now) {
        self.last_held.take_if(|(last, _)| *last != offset);
        let began = now.instant();
        let waited = began - self.last_held.get_or_insert((offset, began)).1;
        let wait = match wall.and_then(|time| next_look(time, now)) {
            Some(look) => look.max(SHORTEST),
            None => wait.max((waited / 8).clamp(SHORTEST, SLOWEST_ASKING)),
        };
        self.hold = Some(Hold { from: offset, for_message: true, began, waited, until: after(began, wait), wall });
    }

    /// Holds whatever comes from an offset on.
    pub(crate) fn hold_from(&mut self, from: Offset, wait: Duration, now: Instant) {
        let (waited, until) = (Duration::ZERO, now + wait);
        self.hold = Some(Hold { from, for_message: false, began: now, waited, until, wall: None });
    }

    /// The message that a verdict holds.
    pub(crate) fn held_message(&self) -> Option<Offset> {
        self.hold.as_ref().filter(|hold| hold.for_message).map(|hold| hold.from)
    }

    pub(crate) fn end_hold(&mut self) {
        (self.hold, self.last_held) = (None, None);
    }

    /// Has the filters asked for their allowance again.
    pub(crate) fn end_throttle(&mut self, now: Instant) {
        self.throttled_until = self.throttled_until.map(|_| now);
    }

    /// `None` means that messages may be handed out.
    pub(super) fn throttle_for(&mut self, wait: Option<Duration>, now: Instant) {
        self.throttled_until = wait.map(|wait| after(now, wait.max(SHORTEST)));
        self.throttled_since = wait.map(|_| self.throttled_since.unwrap_or(now));
    }

    /// Whether the wait is so long that the partition may as well free its messages. A hold counts only if no
    /// message before it is unfinished.
    pub(crate) fn is_long(&self, none_waits: bool) -> bool {
        let throttled = self.throttled_since.zip(self.throttled_until).map(|(since, until)| until - since);
        let held = self.hold.as_ref().filter(|_| none_waits).map(|hold| hold.waited + (hold.until - hold.began));
        throttled.max(held) >= Some(WORTH_A_FETCH)
    }

    /// Checking the held message again now costs a fetch, so each hold lasts as long as all before it together.
    pub(crate) fn messages_evicted(&mut self) {
        if let Some(hold) = self.hold.as_mut().filter(|hold| hold.wall.is_none()) {
            hold.until = hold.until.max(hold.began + hold.waited.min(LONGEST_BACKOFF));
        }
    }

    /// A filter has sought back from the message at `from`. Returns how long to wait, if the
    /// partition has got no further since it last did.
    pub(crate) fn went_back(&mut self, from: Offset) -> Option<Duration> {
        match &mut self.went_back {
            Some((highest, wait)) if from <= *highest => Some(std::mem::replace(wait, LONGEST_BACKOFF.min(*wait * 2))),
            _ => {
                self.went_back = Some((from, FIRST_BACKOFF));
                None
            }
        }
    }

    /// After the user's seek, a filter's next seek doesn't count as a repeat.
    pub(crate) fn forget_seeks(&mut self) {
        self.went_back = None;
    }
}

/// How soon to look at the wall clock again, unless it has reached `time`.
fn next_look(time: SystemTime, now: Now) -> Option<Duration> {
    time.duration_since(now.wall()).ok().filter(|left| !left.is_zero()).map(|left| left.min(CLOCK_CHECK))
}
