//! The releases of Apache Kafka that can be launched.

use std::fmt;

use crate::error::{BrokerError, Result};

pub(super) const LATEST: &str = "4.4.0";
/// What a version without its last number stands for.
const TESTED: [&str; 4] = ["2.8.2", "3.3.2", "3.9.2", LATEST];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version([u32; 3]);

impl Version {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let whole =
            TESTED.into_iter().find(|tested| tested.rsplit_once('.').is_some_and(|(short, _)| short == text.trim()));
        let numbers =
            whole.unwrap_or(text.trim()).split('.').map(|number| number.parse().ok()).collect::<Option<Vec<_>>>();
        let version =
            numbers.and_then(|numbers| Some(Self(numbers.try_into().ok()?))).filter(|it| it.is_at_least(2, 8));
        let remedy = "use 2.8, 3.3, 3.9, 4.4, or all three numbers of a release since 2.8.0";
        version.ok_or_else(|| BrokerError::invalid(format_args!("version of Kafka {text:?}"), remedy))
    }

    pub(super) fn is_at_least(self, major: u32, minor: u32) -> bool {
        self >= Self([major, minor, 0])
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// What keeps a cluster's metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Quorum {
    KRaft,
    ZooKeeper,
}

impl Quorum {
    /// KRaft is ready since 3.3, and has SCRAM since 3.5.
    pub(super) fn of(version: Version, has_users: bool) -> Self {
        if version.is_at_least(3, if has_users { 5 } else { 3 }) { Self::KRaft } else { Self::ZooKeeper }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_whole_or_one_of_the_tested() {
        let parsed = ["2.8", " 3.9 ", "3.6.1", "3.6", "2.7.2", "../4.4.0"]
            .map(|text| Some(Version::parse(text).ok()?.to_string()));
        assert_eq!(
            parsed.each_ref().map(Option::as_deref),
            [Some("2.8.2"), Some("3.9.2"), Some("3.6.1"), None, None, None]
        );
    }
}
