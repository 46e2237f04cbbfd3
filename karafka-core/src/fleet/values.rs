//! The small types that the fleet's records are made of.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

use derive_more::{Deref, Display, From};
use serde::{Deserialize, Serialize};

use crate::model::message::Topic;

/// Later than this, a date has five digits or can't be printed.
const LATEST_MILLIS: u64 = 200_000_000_000_000;

/// A time on the wall clock, to the millisecond. In JSON it is a number of seconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub(crate) struct Time(u64);

fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX).min(LATEST_MILLIS)
}

impl Time {
    pub(crate) const NEVER: Self = Self(LATEST_MILLIS);

    pub(crate) fn now() -> Self {
        SystemTime::now().into()
    }

    /// Zero if `earlier` is later.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// The last multiple of `step` since 1970.
    pub(crate) fn rounded_down(self, step: Duration) -> Self {
        Self(self.0 - self.0 % millis(step).max(1))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self((self.0 + millis(duration)).min(LATEST_MILLIS))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()))
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        Self::UNIX_EPOCH + Duration::from_millis(time.0)
    }
}

impl From<f64> for Time {
    fn from(seconds: f64) -> Self {
        Self(((seconds * 1000.0).round() as u64).min(LATEST_MILLIS))
    }
}

impl From<Time> for f64 {
    fn from(time: Time) -> Self {
        time.0 as Self / 1000.0
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds((*self).into()).fmt(f)
    }
}

/// A length of time. In JSON it is a number of seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deref, From, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub(crate) struct Seconds(pub(crate) Duration);

impl From<f64> for Seconds {
    fn from(seconds: f64) -> Self {
        Self(Time::from(seconds).since(Time(0)))
    }
}

impl From<Seconds> for f64 {
    fn from(seconds: Seconds) -> Self {
        Time(millis(seconds.0)).into()
    }
}

/// A key, a header's value or a payload. In JSON it is a string if it is UTF-8, and otherwise `{"hex": "ff00"}`.
#[derive(Clone, Debug, PartialEq, Eq, Deref, From, Serialize, Deserialize)]
#[serde(try_from = "Spelling", into = "Spelling")]
#[from(Vec<u8>, &[u8], &str)]
pub(crate) struct Bytes(Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Spelling {
    Text(String),
    Hex { hex: String },
}

impl Bytes {
    pub(crate) fn from_hex(text: &str) -> Result<Self, &'static str> {
        hex::decode(text.trim()).map(Self).map_err(|_| "expected pairs of hexadecimal digits, such as ff00")
    }
}

impl From<Bytes> for Spelling {
    fn from(bytes: Bytes) -> Self {
        String::from_utf8(bytes.0).map_or_else(|other| Self::Hex { hex: hex::encode(other.as_bytes()) }, Self::Text)
    }
}

impl TryFrom<Spelling> for Bytes {
    type Error = &'static str;

    fn try_from(spelling: Spelling) -> Result<Self, Self::Error> {
        match spelling {
            Spelling::Text(text) => Ok(Self(text.into())),
            Spelling::Hex { hex } => Self::from_hex(&hex),
        }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match str::from_utf8(self) {
            Ok(text) => f.write_str(text),
            Err(_) => write!(f, "0x{}", hex::encode(&self.0)),
        }
    }
}

/// Names a pause or a command. An id is never used again, so erasing an old record can't erase a new one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deref, Display, From, Serialize, Deserialize)]
#[from(&str)]
pub(crate) struct Id(String);

impl Id {
    pub(crate) fn random() -> Self {
        Self(format!("{:016x}", fastrand::u64(..)))
    }
}

/// Names one run of one process, such as `shop-0:9f3a1c07`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deref, Display, From, Serialize, Deserialize)]
#[from(&str)]
pub(crate) struct ProcessId(String);

impl ProcessId {
    pub(crate) fn random(name: &str) -> Self {
        Self(format!("{name}:{:08x}", fastrand::u32(..)))
    }
}

/// A route, by its group and by its topic or, if it has a pattern, its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RouteId {
    pub(crate) route: Topic,
    pub(crate) consumer_group: String,
}

impl RouteId {
    pub(crate) fn new(route: &Topic, consumer_group: &str) -> Self {
        Self { route: route.clone(), consumer_group: consumer_group.to_owned() }
    }
}

/// The start of a text, with a mark if there is more.
pub(crate) fn shortened(text: &str, characters: usize) -> String {
    text.char_indices().nth(characters).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
