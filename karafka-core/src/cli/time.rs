//! Times and durations as people type them. The functions are value parsers for clap.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;

/// A time with its offset from UTC, or a duration before now: `90m` or `90m ago`.
pub(super) fn moment(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    let time = if let Ok(timestamp) = text.parse::<Timestamp>() {
        SystemTime::try_from(timestamp).ok()
    } else if text.parse::<jiff::civil::DateTime>().is_ok() {
        // Guessing the time zone could silently be hours off.
        return Err("give the time of day and its zone, as in 2025-03-01T14:30:00Z or 2025-03-01T14:30+01:00".into());
    } else {
        // The parser takes a bare 0, which is more likely meant as an offset than as now.
        let span = Some(text.strip_suffix("ago").unwrap_or(text).trim_end()).filter(|span| *span != "0");
        let ago = span.and_then(|span| humantime::parse_duration(span).ok());
        SystemTime::now()
            .checked_sub(ago.ok_or("expected a time such as 2025-03-01T14:30:00Z, or a duration such as '90m ago'")?)
    };
    time.filter(|time| *time >= SystemTime::UNIX_EPOCH).ok_or_else(|| "Kafka's times begin in 1970".into())
}

/// A duration that is more than zero.
pub(super) fn limit(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(Duration::ZERO) => Err("must be more than zero".into()),
        Ok(duration) => Ok(duration),
        Err(error) => Err(format!("{error}; expected a duration such as 500ms, 30s or 2m")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_in_its_own_zone() {
        let expected = Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(1_740_839_400));
        for text in ["2025-03-01T14:30:00Z", "2025-03-01 15:30+01:00", " 2025-03-01T09:30:00.000-05:00 "] {
            assert_eq!(moment(text), expected, "{text}");
        }
    }

    #[test]
    fn a_duration_counts_back_from_now() {
        for text in ["90m", "1h 30m ago", "5400s ago"] {
            let (before, time, after) = (SystemTime::now(), moment(text).unwrap(), SystemTime::now());
            assert!((before..=after).contains(&(time + Duration::from_secs(5400))), "{text}");
        }
    }

    #[test]
    fn what_would_need_a_guess_is_refused() {
        for (text, hint) in [
            ("2025-03-01T14:30:00", "its zone"),
            ("2025-03-01", "its zone"),
            ("1740839400", "expected a time"),
            ("0", "expected a time"),
            ("", "expected a time"),
            ("1969-01-01T00:00:00Z", "1970"),
            ("500000000000 years ago", "1970"),
        ] {
            assert!(moment(text).is_err_and(|why| why.contains(hint)), "{text}: {:?}", moment(text));
        }
    }
}
