//! The proxy's thread. It has a runtime of its own, so a test's runtime may block or pause its clock.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::addresses::Addresses;
use super::connection::{self, Network, Shared};

enum Command {
    /// The sender is dropped once every connection is closed.
    Reset(mpsc::Sender<()>),
    Stop,
}

pub(super) struct Server {
    shared: Arc<Shared>,
    commands: UnboundedSender<Command>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Each listener comes with the address of the broker that it stands for.
    pub(super) fn start(listeners: Vec<(std::net::TcpListener, SocketAddr)>, addresses: Addresses) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            network: watch::Sender::new(Network::Healthy),
            addresses,
            idle_limit: Default::default(),
            connections: AtomicUsize::new(0),
            held_responses: AtomicUsize::new(0),
            fetch_waits: Default::default(),
        });
        let (commands, inbox) = unbounded_channel();
        let (report_failure, failure) = mpsc::channel();
        let for_thread = Arc::clone(&shared);
        let thread = thread::Builder::new().name("karafka-proxy".into()).spawn(move || match register(listeners) {
            Ok((runtime, listeners)) => {
                drop(report_failure);
                runtime.block_on(run(listeners, inbox, for_thread));
            }
            Err(error) => _ = report_failure.send(error),
        })?;
        failure.recv().map_or(Ok(Self { shared, commands, thread: Some(thread) }), Err)
    }

    pub(super) fn set(&self, network: Network) {
        self.shared.network.send_replace(network);
    }

    pub(super) fn forget_idle(&self, after: Duration) {
        *self.shared.idle_limit.lock() = Some(after);
    }

    pub(super) fn reset(&self) {
        let (done, wait) = mpsc::channel();
        drop(self.commands.send(Command::Reset(done)));
        _ = wait.recv();
    }

    pub(super) fn connections(&self) -> usize {
        self.shared.connections.load(Ordering::SeqCst)
    }

    pub(super) fn held_responses(&self) -> usize {
        self.shared.held_responses.load(Ordering::SeqCst)
    }

    pub(super) fn take_fetch_waits(&self) -> Vec<Duration> {
        std::mem::take(&mut *self.shared.fetch_waits.lock()).into_iter().collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Stop);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

type Listeners = Vec<(TcpListener, SocketAddr)>;

fn register(listeners: Vec<(std::net::TcpListener, SocketAddr)>) -> io::Result<(tokio::runtime::Runtime, Listeners)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let registered = listeners.into_iter().map(|(listener, broker)| {
        let _context = runtime.enter();
        listener.set_nonblocking(true)?;
        Ok((TcpListener::from_std(listener)?, broker))
    });
    let listeners = registered.collect::<io::Result<_>>()?;
    Ok((runtime, listeners))
}

async fn run(listeners: Listeners, mut commands: UnboundedReceiver<Command>, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = accept(&listeners) => {
                if let Ok((client, broker)) = accepted {
                    connections.spawn(connection::serve(client, broker, Arc::clone(&shared)));
                }
            }
            Some(_) = connections.join_next() => {}
            command = commands.recv() => match command {
                Some(Command::Reset(done)) => {
                    connections.shutdown().await;
                    drop(done);
                }
                Some(Command::Stop) | None => return,
            },
        }
    }
}

async fn accept(listeners: &Listeners) -> io::Result<(TcpStream, SocketAddr)> {
    poll_fn(|cx| {
        let mut polls =
            listeners.iter().map(|(listener, broker)| listener.poll_accept(cx).map_ok(|(s, _)| (s, *broker)));
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    })
    .await
}
