//! Loopback ports that stay ours while a broker is down.

use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

use crate::error::{BrokerError, Result};

/// Below the range that systems give to outgoing connections and to port 0, either of which could
/// otherwise take the port of a broker that is restarting.
const CANDIDATES: Range<u16> = 15_000..32_000;
const ATTEMPTS: usize = 200;

pub(super) struct Port {
    number: u16,
    /// The UDP port of the same number tells launchers in other processes that this one is taken,
    /// and leaves the TCP port for the broker to bind.
    _claim: UdpSocket,
}

impl Port {
    pub(super) fn reserve() -> Result<Self> {
        let mut port = Self::claim();
        for _ in 1..ATTEMPTS {
            port = port.or_else(|_| Self::claim());
        }
        port.map_err(BrokerError::io("find a free loopback port"))
    }

    fn claim() -> io::Result<Self> {
        let number = fastrand::u16(CANDIDATES);
        let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, number))?;
        Ok(Self { number, _claim: claim })
    }

    pub(super) fn address(&self) -> String {
        format!("{}:{}", Ipv4Addr::LOCALHOST, self.number)
    }
}
