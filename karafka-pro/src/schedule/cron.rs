//! When a recurring record is sent.

use std::sync::Arc;
use std::time::SystemTime;

use croner::parser::{CronParser, FixedTimeRule};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use karafka_core::InvalidSetting;

use crate::compacted::Millis;

const LONGEST_EXPRESSION: usize = 1000;

/// A cron expression in a time zone, for [`Schedule::send_every`](crate::Schedule::send_every).
///
/// ```
/// use karafka_pro::{Cron, Missed};
///
/// let nightly = Cron::new("30 2 * * MON-FRI", "Europe/Berlin")?.missed(Missed::Skip);
/// # Ok::<(), karafka_core::InvalidSetting>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Cron {
    times: Arc<Times>,
    pub(super) missed: Missed,
}

#[derive(Debug)]
struct Times {
    expression: String,
    zone_name: String,
    pattern: croner::Cron,
    zone: TimeZone,
}

/// What happens to the runs whose time has passed while no dispatcher could send them.
///
/// Runs that aren't sent are reported as [`Schedule::ERROR`](crate::Schedule::ERROR).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missed {
    /// The latest is sent, and the others are reported.
    #[default]
    Latest,
    /// All are sent, in order.
    All,
    /// The latest is sent if it is less than a minute late, and the others are reported.
    Skip,
}

impl Cron {
    /// `expression` has five fields, or six with the seconds first. `zone` is an IANA name, such as `UTC` or
    /// `Asia/Tokyo`.
    ///
    /// A fixed time that the clocks skip is sent when they have moved on, and one that they repeat is sent once.
    ///
    /// # Errors
    /// If the expression is invalid, is over 1,000 bytes or matches no time, or the zone is unknown.
    pub fn new(expression: &str, zone: &str) -> Result<Self, InvalidSetting> {
        let invalid = |why: String| InvalidSetting::new("cron", why);
        if expression.len() > LONGEST_EXPRESSION {
            return Err(invalid(format!("the expression has over {LONGEST_EXPRESSION} bytes")));
        }
        let pattern = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(expression);
        let times = Times {
            pattern: pattern.map_err(|error| invalid(format!("{expression:?} is invalid: {error}")))?,
            zone: TimeZone::get(zone).map_err(|_| invalid(format!("{zone:?} is not the name of a time zone")))?,
            expression: expression.to_owned(),
            zone_name: zone.to_owned(),
        };
        let cron = Self { times: times.into(), missed: Missed::default() };
        cron.after(Millis(0)).map(|_| cron.clone()).ok_or_else(|| invalid(format!("{expression:?} matches no time")))
    }

    /// Default: [`Missed::Latest`].
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// The first of its times after `time`, if there is another.
    pub fn next_after(&self, time: SystemTime) -> Option<SystemTime> {
        self.after(Millis::reached(time)).map(Millis::time)
    }

    pub(super) fn texts(&self) -> [&str; 2] {
        [&self.times.expression, &self.times.zone_name]
    }

    /// The same for the same expression and zone.
    pub(super) fn rule(&self) -> u64 {
        crate::key::hash(self.texts().join("\n").as_bytes())
    }

    fn zoned(&self, time: Millis) -> Option<ZonedDateTime> {
        Some(Timestamp::from_second((time.0 / 1000).cast_signed()).ok()?.to_zoned_datetime(self.times.zone.clone()))
    }

    pub(super) fn after(&self, time: Millis) -> Option<Millis> {
        millis(&self.times.pattern.find_next_occurrence(&self.zoned(time)?, false).ok()?).filter(|next| *next > time)
    }

    /// The last of its times up to `time`.
    pub(super) fn latest(&self, time: Millis) -> Option<Millis> {
        millis(&self.times.pattern.find_previous_occurrence(&self.zoned(time)?, true).ok()?).filter(|at| *at <= time)
    }
}

fn millis(time: &ZonedDateTime) -> Option<Millis> {
    time.timestamp().as_millisecond().try_into().ok().map(Millis)
}
