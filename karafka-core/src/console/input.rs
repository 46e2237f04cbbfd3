//! Times, lengths of time and limits as operators type them. Each error says what is expected.

use std::num::NonZeroU16;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use crate::fleet::control::Throttle;
use crate::model::message::Offset;

/// A time with its offset from UTC, or a duration before now: `90m` or `90m ago`.
pub(crate) fn moment(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    let time = if let Ok(timestamp) = text.parse::<Timestamp>() {
        SystemTime::try_from(timestamp).ok()
    } else if let Ok(local) = text.parse::<jiff::civil::DateTime>() {
        // Guessing the time zone could silently be hours off.
        return Err(format!("give the time of day and its zone, as in {local}Z for UTC or {local}+01:00"));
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
pub(crate) fn length(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Err("must be more than zero, such as 90s or 15m".into()),
        Ok(duration) => Ok(duration),
        Err(_) if text.parse::<f64>().is_ok() => {
            Err(format!("needs a unit, such as 90s or 15m; did you mean {text}m?"))
        }
        Err(error) => Err(format!("{error}; expected a duration such as 90s or 15m")),
    }
}

pub(crate) fn offset(text: &str) -> Result<Offset, String> {
    let number = text.trim().parse().ok().filter(|number| *number >= 0);
    number.map(Offset::new).ok_or_else(|| "must be a number from 0, such as 4711".into())
}

/// A limit to set, or `None` for `default`, which is what the code and the settings say.
fn or_default<T>(text: &str, parse: impl FnOnce(&str) -> Option<T>, expected: &str) -> Result<Option<T>, String> {
    match text.trim() {
        "default" => Ok(None),
        text => parse(text).map(Some).ok_or_else(|| format!("expected {expected}, or `default`")),
    }
}

pub(crate) fn concurrency(text: &str) -> Result<Option<NonZeroU16>, String> {
    or_default(text, |text| text.parse().ok(), "a number from 1 to 65535")
}

pub(crate) fn throttle(text: &str) -> Result<Option<Throttle>, String> {
    const PERIODS: std::ops::RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
    let parse = |text: &str| {
        let (count, per) = text.split_once('/')?;
        let one = if per.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        let per =
            humantime::parse_duration(&format!("{one}{}", per.trim())).ok().filter(|per| PERIODS.contains(per))?;
        Some(Throttle { count: count.trim().parse().ok()?, per: per.into() })
    };
    or_default(text, parse, "messages in a period of up to a day, such as 100/s or 5/10m")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttle_is_a_count_and_a_period() {
        for (text, shown) in [("100/s", "100/1s"), (" 5 / 10m ", "5/10m"), ("1/min", "1/1m")] {
            assert_eq!(throttle(text).unwrap().unwrap().to_string(), shown);
        }
        assert_eq!(throttle("default"), Ok(None));
        for text in ["100", "0/s", "-1/s", "1/0s", "1/2d", "1/", "/s"] {
            assert!(throttle(text).is_err_and(|why| why.contains("100/s")), "{text}");
        }
    }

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
