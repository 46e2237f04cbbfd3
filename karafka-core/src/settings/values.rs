//! Reads values as people write them.

use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;

use crate::kafka::properties::is_plain;

pub(crate) type Parsed<T> = Result<T, String>;

const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

fn is_not(what: &str, value: &str) -> String {
    if is_plain(value) { format!("{value:?} is not {what}") } else { format!("is not {what}") }
}

pub(crate) fn duration(value: &str) -> Parsed<Duration> {
    if value != "0" && value.starts_with(|c: char| c.is_ascii_digit()) && value.parse::<f64>().is_ok() {
        return Err(format!("{value} has no unit; write \"{value}s\" for seconds, or \"{value}ms\" for milliseconds"));
    }
    // To humantime, `M` is a month.
    let text = value.to_lowercase().replace("milliseconds", "ms").replace("millisecond", "ms");
    match humantime::parse_duration(&text) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) | Err(humantime::DurationError::NumberOverflow) => {
            Err("is too long, or has too many decimal places".into())
        }
        Err(_) => Err(is_not(r#"a duration, such as "500ms", "1.5s" or "2m 30s""#, value)),
    }
}

pub(crate) fn size(value: &str) -> Parsed<usize> {
    let size = value.parse::<ByteSize>().map_err(|_| is_not(r#"a size, such as "256MiB" or "1 GB""#, value))?;
    // The parser saturates.
    isize::try_from(size.as_u64()).map(isize::unsigned_abs).map_err(|_| "is too large".into())
}

pub(crate) fn count<T: FromStr>(value: &str) -> Parsed<T> {
    value.replace('_', "").parse().map_err(|_| is_not("a whole number, or is out of range", value))
}

pub(crate) fn number(value: &str) -> Parsed<f64> {
    value.parse().map_err(|_| is_not("a number", value))
}

pub(crate) fn flag(value: &str) -> Parsed<bool> {
    match &*value.to_ascii_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(is_not("true or false", value)),
    }
}

pub(crate) fn one_of<T: Copy>(choices: &[(&str, T)], value: &str) -> Parsed<T> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    chosen.map(|(_, choice)| *choice).ok_or_else(|| is_not(&format!("one of {}", names()), value))
}

/// For a limit that can be lifted.
pub(crate) fn or_none<T>(value: &str, parse: fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    if ["none", "off"].iter().any(|word| word.eq_ignore_ascii_case(value)) { Ok(None) } else { parse(value).map(Some) }
}

pub(crate) fn address(value: &str) -> Parsed<SocketAddr> {
    let on_loopback = value.strip_prefix("localhost:").unwrap_or(value).parse::<u16>();
    let address = on_loopback.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port))).or_else(|_| value.parse());
    address.map_err(|_| is_not("an IP address and a port, such as 127.0.0.1:8080, or 0.0.0.0:8080 for all", value))
}

pub(crate) fn token(value: &str) -> Parsed<&str> {
    if value.is_empty() || !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err("must be printable ASCII, and not empty".into());
    }
    Ok(value)
}

/// The plain number that librdkafka wants, if a duration or a size was given with a unit.
pub(crate) fn for_librdkafka(name: &str, value: &str) -> Parsed<String> {
    let text = value.trim();
    if !text.starts_with(|c: char| c.is_ascii_digit()) || !text.ends_with(char::is_alphabetic) {
        return Ok(value.to_owned());
    }
    Ok(match name.rsplit('.').next() {
        Some("ms") => (duration(text)?.as_micros() as f64 / 1000.0).to_string(),
        Some("bytes" | "size") => size(text)?.to_string(),
        Some("kbytes") => size(text)?.div_ceil(1024).to_string(),
        _ => value.to_owned(),
    })
}

pub(crate) fn show_duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// Exact, where `bytesize` would round.
pub(crate) fn show_size(bytes: usize) -> String {
    let units = [(1 << 30, "GiB"), (1_000_000_000, "GB"), (1 << 20, "MiB"), (1_000_000, "MB"), (1 << 10, "KiB")];
    let (unit, name) = units.into_iter().find(|(unit, _)| bytes > 0 && bytes.is_multiple_of(*unit)).unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}
