//! One Kafka JVM: a broker, a controller or both.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::java::{self, Tuning};
use super::process::Process;
use super::security::ScramUser;
use super::settings::{Listener, Ports, Settings};
use crate::error::{BrokerError, Result};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);
const LOG_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// Kafka logs this once the node has joined the cluster and its listeners accept requests.
const STARTED: &str = "Kafka Server started";
const REMEDY: &str = "check that Java is 17 or later, and any settings given to `config`";

pub(super) struct Node {
    name: String,
    folder: PathBuf,
    jars: PathBuf,
    tuning: Tuning,
    ports: Ports,
    process: Mutex<Option<Process>>,
}

impl Node {
    /// Makes the node's folder and settings inside `cluster_folder`.
    pub(super) fn create(
        id: usize,
        ports: Ports,
        settings: &Settings,
        cluster_folder: &Path,
        jars: &Path,
        tuning: Tuning,
    ) -> Result<Self> {
        let name = if ports.contains_key(&Listener::Plain) { format!("broker-{id}") } else { "controller".to_owned() };
        let node = Self {
            folder: cluster_folder.join(&name),
            name,
            jars: jars.to_owned(),
            tuning,
            ports,
            process: Mutex::new(None),
        };
        let properties = settings.for_node(id, &node.ports, &node.folder.join("data"));
        fs::create_dir(&node.folder)
            .and_then(|()| fs::write(node.properties(), properties))
            .map_err(BrokerError::io(format!("set up {}", node.folder.display())))?;
        Ok(node)
    }

    pub(super) fn address(&self, listener: Listener) -> Option<String> {
        self.ports.get(&listener).map(|port| port.address())
    }

    /// Formats the node's KRaft storage.
    pub(super) fn format(&self, cluster_id: &str, users: &[ScramUser]) -> Result<()> {
        let class = "kafka.tools.StorageTool";
        let mut command = java::class(&self.jars, class, Tuning::QuickStart, "warn");
        command
            .args(["format", "--cluster-id", cluster_id, "--config"])
            .arg(self.properties())
            .args(users.iter().flat_map(ScramUser::format_arguments));
        let label = java::label(format!("formatting Kafka {}", self.name), REMEDY);
        Process::run(&mut command, label, START_TIMEOUT).map(drop)
    }

    /// Starts the JVM, unless it runs, and waits until it has joined the cluster.
    pub(super) fn start(&self) -> Result<()> {
        let mut slot = self.process.lock();
        if is_alive(&mut slot) {
            return Ok(());
        }
        let path = self.folder.join("server.log");
        let failed = || BrokerError::io(format!("use {}", path.display()));
        if path.exists() {
            fs::rename(&path, self.folder.join("previous.log")).map_err(failed())?;
        }
        let log = File::create_new(&path).map_err(failed())?;
        let mut command = java::class(&self.jars, "kafka.Kafka", self.tuning, "info");
        command.arg(self.properties()).current_dir(&self.folder);
        let label = java::label(format!("Kafka {}", self.name), REMEDY);
        let mut process = Process::spawn(&mut command, label, log)?;

        let started = Instant::now();
        while !String::from_utf8_lossy(&fs::read(&path).map_err(failed())?).contains(STARTED) {
            if let Some(status) = process.wait(LOG_POLL_INTERVAL)? {
                return Err(process.failure(format!("ended while starting ({status})")));
            }
            if started.elapsed() > START_TIMEOUT {
                return Err(process.failure(format!("did not start in {START_TIMEOUT:?}")));
            }
        }
        *slot = Some(process);
        Ok(())
    }

    pub(super) fn stop(&self) -> Result<()> {
        // The lock is held to the end, so that a `start` can't meet the old JVM.
        let mut slot = self.process.lock();
        slot.take().map_or(Ok(()), |process| process.terminate(STOP_TIMEOUT))
    }

    pub(super) fn kill(&self) {
        *self.process.lock() = None;
    }

    pub(super) fn freeze(&self, time: Duration) -> Result<()> {
        let mut slot = self.process.lock();
        let Some(process) = slot.as_mut() else { return Ok(()) };
        process.signal(libc::SIGSTOP)?;
        std::thread::sleep(time);
        process.signal(libc::SIGCONT)
    }

    pub(super) fn is_running(&self) -> bool {
        is_alive(&mut self.process.lock())
    }

    fn properties(&self) -> PathBuf {
        self.folder.join("server.properties")
    }
}

fn is_alive(slot: &mut Option<Process>) -> bool {
    slot.as_mut().is_some_and(|process| matches!(process.wait(Duration::ZERO), Ok(None)))
}
