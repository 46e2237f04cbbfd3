//! Checks that a member that is cut off from the brokers stops calling handlers once its session
//! can have expired. The history checker lets any assignment that ends in a loss overlap the next.

use std::ops::Range;
use std::time::Duration;

use karafka_testing::{Entry, Fact};

use crate::options::SESSION;

/// librdkafka looks at a classic group's session once a second, and the machine may be busy.
const SLACK: Duration = Duration::from_millis(1500);

/// The first call in a member's entries that began too long into one of its black holes, and how long.
pub(crate) fn late_call<'a>(entries: &'a [Entry], black_holes: &[Range<Duration>]) -> Option<(&'a Entry, Duration)> {
    entries.iter().filter(|entry| matches!(entry.fact, Fact::Started { .. })).find_map(|call| {
        let hole = black_holes.iter().find(|hole| (hole.start + SESSION + SLACK..hole.end).contains(&call.at))?;
        Some((call, call.at - hole.start))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_after_the_session_and_before_the_healing_is_late() {
        let is_late = |second| {
            let call = Entry::new(Duration::from_secs(second), 1, None, Fact::Started { job: 1, offsets: vec![0] });
            late_call(&[call], &[Duration::from_secs(10)..Duration::from_secs(15)]).is_some()
        };
        assert_eq!([9, 12, 14, 16].map(is_late), [false, false, true, false]);
    }
}
