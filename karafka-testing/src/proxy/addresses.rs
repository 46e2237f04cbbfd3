//! Replaces the brokers' advertised ports with the proxy's, so that no client finds a way around it.

use crate::error::{BrokerError, Result};

/// A broker's address, as it is advertised.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Endpoint {
    pub(super) fn parse(address: &str) -> Result<Self> {
        let parsed = address.trim().rsplit_once(':').and_then(|(host, port)| {
            Some(Self { host: host.trim_matches(['[', ']']).to_owned(), port: port.parse().ok()? })
        });
        parsed.ok_or_else(|| BrokerError::invalid(format_args!("broker address {address:?}"), "use host:port"))
    }
}

/// Every version of every response encodes a broker as its host, directly followed by its port in
/// four bytes. The proxy listens on the same host, so a response keeps its length and its layout.
#[derive(Default)]
pub(super) struct Addresses(Vec<Redirect>);

struct Redirect {
    host_and_port: Vec<u8>,
    proxy_port: [u8; 4],
}

impl Addresses {
    pub(super) fn redirect(&mut self, broker: Endpoint, proxy_port: u16) {
        let mut host_and_port = broker.host.into_bytes();
        host_and_port.extend(i32::from(broker.port).to_be_bytes());
        self.0.push(Redirect { host_and_port, proxy_port: i32::from(proxy_port).to_be_bytes() });
    }

    /// `part` must hold no records, since a payload may contain anything.
    pub(super) fn rewrite(&self, part: &mut [u8]) {
        let mut at = 0;
        while at < part.len() {
            match self.0.iter().find(|redirect| part[at..].starts_with(&redirect.host_and_port)) {
                Some(redirect) => {
                    at += redirect.host_and_port.len();
                    part[at - 4..at].copy_from_slice(&redirect.proxy_port);
                }
                None => at += 1,
            }
        }
    }
}
