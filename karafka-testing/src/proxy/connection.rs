//! One client's connection, relayed to its broker frame by frame.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::watch;

use super::addresses::Addresses;
use super::protocol::{ApiKey, RequestHeader, read_frame};

/// What the proxy does to traffic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Network {
    Healthy,
    BlackHole,
    /// The responses to one kind of request, or to all.
    Holding(Option<ApiKey>),
}

impl Network {
    fn holds(self, request: RequestHeader) -> bool {
        matches!(self, Self::Holding(key) if key.is_none_or(|key| request.is(key)))
    }
}

/// What all connections of a proxy have in common.
pub(super) struct Shared {
    pub(super) network: watch::Sender<Network>,
    pub(super) addresses: Addresses,
    pub(super) idle_limit: Mutex<Option<Duration>>,
    pub(super) connections: AtomicUsize,
    pub(super) held_responses: AtomicUsize,
    pub(super) fetch_waits: Mutex<BTreeSet<Duration>>,
}

impl Shared {
    fn swallows(&self) -> bool {
        *self.network.borrow() == Network::BlackHole
    }

    async fn until(&self, condition: impl FnMut(&Network) -> bool) {
        _ = self.network.subscribe().wait_for(condition).await;
    }
}

/// Why a connection is no longer relayed.
#[derive(PartialEq, Eq)]
enum End {
    /// The client or the broker closed it.
    Closed,
    /// A frame went into a black hole, or the broker is down.
    Broken,
}

/// Dropping this future resets the client's connection.
pub(super) async fn serve(mut client: TcpStream, broker: SocketAddr, shared: Arc<Shared>) {
    let _open = Counted::among(&shared.connections);
    reset_on_drop(&client, true);
    let mut broker = if shared.swallows() { None } else { TcpStream::connect(broker).await.ok() };
    let end = match &mut broker {
        Some(broker) => relay(&mut client, broker, &shared).await,
        None => End::Broken,
    };
    // A black hole hides even the broker's close from the client.
    let mut nowhere = sink();
    tokio::select! {
        _ = copy(&mut client, &mut nowhere) => {}
        () = shared.until(|network| *network != Network::BlackHole) => {}
    }
    reset_on_drop(&client, end == End::Broken);
}

async fn relay(client: &mut TcpStream, broker: &mut TcpStream, shared: &Shared) -> End {
    _ = (client.set_nodelay(true), broker.set_nodelay(true));
    let ((from_client, to_client), (from_broker, to_broker)) = (client.split(), broker.split());
    let unanswered = Mutex::default();
    let end = tokio::select! {
        end = relay_requests(from_client, to_broker, &unanswered, shared) => end,
        end = relay_responses(from_broker, to_client, &unanswered, shared) => end,
    };
    end.unwrap_or(End::Closed)
}

async fn relay_requests(
    mut client: ReadHalf<'_>,
    mut broker: WriteHalf<'_>,
    unanswered: &Mutex<VecDeque<RequestHeader>>,
    shared: &Shared,
) -> io::Result<End> {
    loop {
        let (since, request) = (Instant::now(), read_frame(&mut client).await?);
        if shared.swallows() {
            return Ok(End::Broken);
        } else if shared.idle_limit.lock().is_some_and(|limit| since.elapsed() > limit) {
            return copy(&mut client, &mut sink()).await.map(|_| End::Closed);
        }
        if let Some(header) = RequestHeader::of(&request) {
            shared.fetch_waits.lock().extend(header.fetch_wait_in(&request));
            unanswered.lock().push_back(header);
        }
        broker.write_all(&request).await?;
    }
}

async fn relay_responses(
    mut broker: ReadHalf<'_>,
    mut client: WriteHalf<'_>,
    unanswered: &Mutex<VecDeque<RequestHeader>>,
    shared: &Shared,
) -> io::Result<End> {
    loop {
        let mut response = read_frame(&mut broker).await?;
        // Responses come in the requests' order, but a produce request with `acks=0` gets none.
        let request = std::iter::from_fn(|| unanswered.lock().pop_front()).find(|sent| sent.is_answered_by(&response));
        let Some(request) = request else { return Ok(End::Broken) };
        if shared.network.borrow().holds(request) {
            let _held = Counted::among(&shared.held_responses);
            shared.until(|network| !network.holds(request)).await;
        }
        if shared.swallows() {
            return Ok(End::Broken);
        }
        if let Some(part) = request.addresses_in(&mut response) {
            shared.addresses.rewrite(part);
        }
        client.write_all(&response).await?;
    }
}

#[allow(deprecated, reason = "only a linger above zero blocks, and `set_zero_linger` needs a newer tokio")]
fn reset_on_drop(stream: &TcpStream, reset: bool) {
    _ = stream.set_linger(reset.then_some(Duration::ZERO));
}

/// Adds one to a count for as long as it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn among(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
