//! Lists of brokers as vendors print them. librdkafka passes over an address with a prefix that it doesn't expect.

/// What the prefixes in a list, such as `SASL_SSL://` or `kafka+ssl://`, say of its security.
#[derive(Clone, Copy, Default)]
pub(super) struct Prefixes {
    pub(super) tls: bool,
    pub(super) sasl: bool,
}

/// Each prefix, which may be empty, and its address.
fn entries(list: &str) -> impl Iterator<Item = (&str, &str)> {
    let entries = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty());
    entries
        .map(|entry| entry.split_once("://").unwrap_or(("", entry)))
        .map(|(prefix, rest)| (prefix, rest.trim_end_matches('/')))
}

pub(super) fn prefixes(list: &str) -> Prefixes {
    let all = String::from_iter(entries(list).map(|(prefix, _)| prefix.to_ascii_lowercase() + " "));
    Prefixes {
        tls: ["ssl", "tls", "https", "kafkas"].iter().any(|word| all.contains(word)),
        sasl: all.contains("sasl"),
    }
}

pub(super) fn without_prefixes(list: &str) -> String {
    Vec::from_iter(entries(list).map(|(_, address)| address)).join(",")
}

/// The host, and the port if there is one. An IPv6 address has a port only if it is in brackets.
fn split(address: &str) -> (&str, Option<&str>) {
    let has_port = |(host, _): &(&str, &str)| !host.contains(':') || host.ends_with(']');
    address.rsplit_once(':').filter(has_port).map_or((address, None), |(host, port)| (host, Some(port)))
}

#[cfg(any(feature = "aws-msk-iam", feature = "azure"))]
pub(crate) fn first_host(list: &str) -> &str {
    entries(list).next().map_or("", |(_, address)| split(address).0)
}

pub(super) fn flaw(list: &str) -> Option<&'static str> {
    let is_bad = |(_, address): (_, &str)| {
        address.is_empty() || address.contains('/') || split(address).1.is_some_and(|port| port.parse::<u16>().is_err())
    };
    // Addresses are logged, so credentials must not get in among them.
    (list.contains(['@', '=', '"', '\'', ';']) || entries(list).any(is_bad))
        .then_some("must be host:port, separated by commas, with no path, quotes or credentials")
}
