//! The versions of Kafka's requests, which say what a broker can do.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ApiKey(pub(crate) i16);

impl ApiKey {
    pub(crate) const FETCH: Self = Self(1);
    pub(crate) const SASL_HANDSHAKE: Self = Self(17);
    pub(crate) const INIT_PRODUCER_ID: Self = Self(22);
    pub(crate) const TXN_OFFSET_COMMIT: Self = Self(28);
}

/// The version of both transactional requests in Kafka 2.5. With an earlier one, librdkafka leaves the group's
/// generation out of a transaction, so nothing fences a member that has lost its partitions.
pub(crate) const FENCES_ZOMBIES: i16 = 3;

/// The highest version of each request that all brokers support.
#[derive(Clone, Debug, Default)]
pub(crate) struct ApiVersions(BTreeMap<ApiKey, i16>);

impl Extend<(ApiKey, i16)> for ApiVersions {
    fn extend<I: IntoIterator<Item = (ApiKey, i16)>>(&mut self, of_a_broker: I) {
        for (key, version) in of_a_broker {
            self.0.entry(key).and_modify(|known| *known = version.min(*known)).or_insert(version);
        }
    }
}

impl ApiVersions {
    fn has(&self, key: i16, version: i16) -> bool {
        self.0.get(&ApiKey(key)).is_some_and(|highest| *highest >= version)
    }

    pub(crate) fn has_kip_848(&self) -> bool {
        self.has(68, 1)
    }
}

#[cfg(feature = "cli")]
impl ApiVersions {
    /// Each release, with a request and a version that came with it. A release that added none for clients is left out.
    const RELEASES: [(&str, i16, i16); 20] = [
        ("1.0", 1, 6),
        ("2.0", 1, 8),
        ("2.1", 1, 10),
        ("2.2", 11, 4),
        ("2.3", 1, 11),
        ("2.4", 11, 6),
        ("2.5", 28, 3),
        ("2.6", 16, 4),
        ("2.7", 1, 12),
        ("2.8", 3, 11),
        ("3.0", 2, 7),
        ("3.1", 1, 13),
        ("3.2", 11, 9),
        ("3.3", 29, 3),
        ("3.5", 1, 15),
        ("3.7", 1, 16),
        ("3.8", 0, 11),
        ("3.9", 1, 17),
        ("4.0", 3, 13),
        ("4.1", 1, 18),
    ];

    /// The latest release of Kafka that is known to have these requests. A broker doesn't name its own.
    pub(crate) fn release(&self) -> Option<&'static str> {
        Self::RELEASES.iter().rfind(|(_, key, version)| self.has(*key, *version)).map(|(release, ..)| *release)
    }

    pub(crate) fn has_static_members(&self) -> bool {
        self.has(11, 5)
    }
}
