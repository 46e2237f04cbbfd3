//! A loopback proxy that breaks the network between some clients and their brokers.

mod addresses;
mod connection;
mod protocol;
mod server;

use std::fmt;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

pub use protocol::ApiKey;

use self::addresses::{Addresses, Endpoint};
use self::connection::Network;
use self::server::Server;
use crate::error::{BrokerError, Result};
use crate::probe::Probe;

const METADATA_TIMEOUT: Duration = Duration::from_secs(30);

/// Stands between some clients and a cluster on loopback, and breaks their network on request.
///
/// The proxy listens on one port for each broker, and puts those ports into the brokers' responses.
/// So a client that is given [`brokers`](Self::brokers) makes all its connections through the
/// proxy, while other clients reach the cluster unharmed. A cluster can have any number of proxies,
/// and needs no setting for them, so a shared cluster from `KARAFKA_BROKERS` works too if it is on loopback. Only
/// plaintext listeners can be proxied.
///
/// Each fault replaces the one before, and is in force when its method returns. Dropping the proxy
/// resets its connections and closes its ports.
///
/// ```no_run
/// use karafka_testing::{Kafka, Proxy};
///
/// let kafka = Kafka::from_env_or_start()?;
/// let proxy = Proxy::start(kafka.brokers())?;
/// // Point one member at `proxy.brokers()`, and another at `kafka.brokers()`.
/// proxy.black_hole();
/// // Wait until the second member has all partitions.
/// proxy.heal();
/// # Ok::<(), karafka_testing::BrokerError>(())
/// ```
pub struct Proxy {
    brokers: String,
    server: Server,
}

impl Proxy {
    /// Starts a proxy for the brokers in a `bootstrap.servers` list, and for any others that their
    /// cluster lists now.
    ///
    /// # Errors
    /// If a broker is not on loopback, or the cluster doesn't answer in 30 s.
    pub fn start(brokers: impl AsRef<str>) -> Result<Self> {
        let (mut listeners, mut addresses, mut bootstrap) = (Vec::new(), Addresses::default(), Vec::new());
        for broker in endpoints(brokers.as_ref())? {
            let target = loopback_address(&broker)?;
            let failed = || BrokerError::io("listen on a loopback port");
            let listener = TcpListener::bind((target.ip(), 0)).map_err(failed())?;
            let address = listener.local_addr().map_err(failed())?;
            addresses.redirect(broker, address.port());
            bootstrap.push(address.to_string());
            listeners.push((listener, target));
        }
        let server = Server::start(listeners, addresses).map_err(BrokerError::io("start the proxy's thread"))?;
        Ok(Self { brokers: bootstrap.join(","), server })
    }

    /// The `bootstrap.servers` for the clients that are to go through this proxy.
    pub fn brokers(&self) -> String {
        self.brokers.clone()
    }

    /// Ends every open connection with a TCP reset, which loses the responses that are held.
    /// Clients can connect again at once, and a fault that is in force stays so.
    pub fn reset(&self) {
        self.server.reset();
    }

    /// Swallows all traffic in both directions, on open and new connections, and closes none.
    pub fn black_hole(&self) {
        self.server.set(Network::BlackHole);
    }

    /// Holds back every response, while requests on open connections still reach the brokers and
    /// take effect. A new connection gets no further than its first request, `ApiVersions`.
    pub fn hold_responses(&self) {
        self.server.set(Network::Holding(None));
    }

    /// Holds back the responses to one kind of request, and whatever follows one on its connection.
    /// New connections work until they send such a request.
    ///
    /// To lose one response, hold its kind, wait until [`held_responses`](Self::held_responses) is above 0, and then
    /// call [`reset`](Self::reset) and [`heal`](Self::heal).
    pub fn hold_responses_to(&self, request: ApiKey) {
        self.server.set(Network::Holding(Some(request)));
    }

    /// Ends the fault. Held responses are delivered. A connection that lost traffic to a black hole
    /// is reset, since its stream has a gap.
    pub fn heal(&self) {
        self.server.set(Network::Healthy);
    }

    /// Forgets each connection that has carried nothing for this long, as Azure's load balancers do. Neither end is
    /// told, and whatever the client sends on it later goes nowhere. A heal doesn't end this.
    pub fn forget_idle_connections(&self, after: Duration) {
        self.server.forget_idle(after);
    }

    /// How many connections have a response held back now. Once this is above 0, a broker has acted
    /// on a request and its client doesn't know.
    pub fn held_responses(&self) -> usize {
        self.server.held_responses()
    }

    /// How many connections from clients are open now.
    pub fn connections(&self) -> usize {
        self.server.connections()
    }

    /// Each different `max_wait_ms` in the Fetch requests since the last call, from the shortest.
    pub fn take_fetch_waits(&self) -> Vec<Duration> {
        self.server.take_fetch_waits()
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("brokers", &self.brokers).finish_non_exhaustive()
    }
}

/// Merges both sources: the bootstrap list can name a broker that is down, and the metadata one that the list omits.
fn endpoints(brokers: &str) -> Result<Vec<Endpoint>> {
    let mut endpoints = brokers.split(',').map(Endpoint::parse).collect::<Result<Vec<_>>>()?;
    // Checked before a client connects to any of them.
    endpoints.iter().try_for_each(|endpoint| loopback_address(endpoint).map(drop))?;
    let probe = Probe::new(brokers.to_owned(), METADATA_TIMEOUT)?;
    let metadata = probe.retry("list the brokers", || probe.metadata(None))?;
    for broker in metadata.brokers() {
        let endpoint = Endpoint::parse(&format!("{}:{}", broker.host(), broker.port()))?;
        if !endpoints.contains(&endpoint) {
            endpoints.push(endpoint);
        }
    }
    Ok(endpoints)
}

fn loopback_address(broker: &Endpoint) -> Result<SocketAddr> {
    let resolved = (broker.host.as_str(), broker.port).to_socket_addrs().into_iter().flatten();
    resolved.filter(|address| address.ip().is_loopback()).min_by_key(SocketAddr::is_ipv6).ok_or_else(|| {
        BrokerError::invalid(
            format_args!("broker address {}:{}", broker.host, broker.port),
            "a proxy serves only brokers on loopback",
        )
    })
}
