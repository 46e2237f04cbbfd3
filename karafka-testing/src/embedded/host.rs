//! The thread that owns the mock cluster, which is not `Send`.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rdkafka::bindings;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaResult;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, Producer};

use super::overflow::Overflow;
use crate::error::{BrokerError, Result};

const LOG_READ_INTERVAL: Duration = Duration::from_millis(50);

pub(super) type Cluster<'a> = MockCluster<'a, Overflow>;
type Job = Box<dyn FnOnce(&Cluster<'_>) + Send>;

enum Command {
    Run(Job),
    Stop,
}

pub(super) struct Host {
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
}

impl Host {
    pub(super) fn start(overflow: Overflow) -> Result<Self> {
        let owner: BaseProducer<Overflow> = crate::probe::client_config()
            .set("test.mock.num.brokers", "1")
            .set("debug", "mock")
            .set_log_level(RDKafkaLogLevel::Debug)
            .create_with_context(overflow)
            .map_err(|error| BrokerError::refused("start the embedded broker", error))?;
        correct_defaults(&owner);
        let (commands, inbox) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("embedded-broker".into())
            .spawn(move || serve(&owner, &inbox))
            .map_err(BrokerError::io("start the embedded broker's thread"))?;
        Ok(Self { commands, thread: Some(thread) })
    }

    /// Runs `job` on the cluster's thread, once all that the cluster has logged so far is read.
    pub(super) fn run<T: Send + 'static>(
        &self,
        action: &str,
        job: impl FnOnce(&Cluster<'_>) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let action = format!("{action} on the embedded broker");
        let (reply, answer) = mpsc::channel();
        // If the thread is gone the job is dropped, which `recv` reports.
        let _ = self.commands.send(Command::Run(Box::new(move |cluster| {
            let _ = reply.send(job(cluster));
        })));
        match answer.recv() {
            Ok(result) => result.map_err(|error| BrokerError::refused(action, error)),
            Err(_) => Err(BrokerError::refused(action, "its thread has ended; start a new broker")),
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn serve(owner: &BaseProducer<Overflow>, inbox: &Receiver<Command>) {
    let Some(cluster) = owner.client().mock_cluster() else {
        return;
    };
    loop {
        let command = inbox.recv_timeout(LOG_READ_INTERVAL);
        // The owning producer sends nothing, so its in-flight count is the number of unread log events.
        for _ in 0..owner.in_flight_count() {
            owner.poll(Duration::ZERO);
        }
        match command {
            Ok(Command::Run(job)) => job(&cluster),
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// By default a classic group waits 3 s for its first rebalance, and a KIP-848 member 3 s between heartbeats. The
/// controller is a broker that doesn't exist, so an admin client's requests wait for ever.
#[allow(unsafe_code)]
fn correct_defaults(owner: &BaseProducer<Overflow>) {
    // SAFETY: `owner` is alive, and with it the cluster that it returns, if any.
    unsafe {
        let cluster = bindings::rd_kafka_handle_mock_cluster(owner.client().native_ptr());
        if !cluster.is_null() {
            bindings::rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0);
            bindings::rd_kafka_mock_set_group_consumer_heartbeat_interval_ms(cluster, 200);
            bindings::rd_kafka_mock_set_controller_id(cluster, super::BROKER_ID);
        }
    }
}
