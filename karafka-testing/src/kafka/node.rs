//! One JVM of a cluster: a broker, a controller, both, or ZooKeeper.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::java::{self, Tuning};
use super::process::Process;
use super::security::ScramUser;
use super::settings::{Listener, Ports, Settings};
use super::version::Quorum;
use crate::error::{BrokerError, Result};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);
const LOG_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// Each program's class, and what it logs once it accepts requests.
const KRAFT_NODE: (&str, &str) = ("kafka.Kafka", "Kafka Server started");
const ZOOKEEPERS_BROKER: (&str, &str) = ("kafka.Kafka", "] started\n");
const ZOOKEEPER: (&str, &str) = ("org.apache.zookeeper.server.ZooKeeperServerMain", "binding to port");
const REMEDY: &str = "check that Java is 17 or later, and any settings given to `config`";

#[derive(Clone)]
pub(super) struct Jvm {
    pub(super) jars: PathBuf,
    pub(super) tuning: Tuning,
    pub(super) properties: BTreeMap<String, String>,
}

pub(super) struct Node {
    name: String,
    folder: PathBuf,
    jvm: Jvm,
    program: (&'static str, &'static str),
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
        jvm: &Jvm,
    ) -> Result<Self> {
        let (name, program) = match (ports.contains_key(&Listener::Plain), settings.1) {
            (true, Quorum::KRaft) => (format!("broker-{id}"), KRAFT_NODE),
            (true, Quorum::ZooKeeper) => (format!("broker-{id}"), ZOOKEEPERS_BROKER),
            (false, Quorum::KRaft) => ("controller".to_owned(), KRAFT_NODE),
            (false, Quorum::ZooKeeper) => ("zookeeper".to_owned(), ZOOKEEPER),
        };
        let node = Self {
            folder: cluster_folder.join(&name),
            name,
            jvm: jvm.clone(),
            program,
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
        let mut command = java::class(&self.jvm.jars, class, Tuning::QuickStart, "warn", &BTreeMap::new());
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
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            match self.launch() {
                // ZooKeeper keeps a killed broker's registration until its session ends.
                Err(_) if Instant::now() < deadline && self.log().is_ok_and(|log| log.contains("NodeExists")) => {}
                launched => return launched.map(|process| *slot = Some(process)),
            }
        }
    }

    fn log(&self) -> std::io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.folder.join("server.log"))?).into_owned())
    }

    fn launch(&self) -> Result<Process> {
        let (path, (class, has_started)) = (self.folder.join("server.log"), self.program);
        let failed = || BrokerError::io(format!("use {}", path.display()));
        if path.exists() {
            fs::rename(&path, self.folder.join("previous.log")).map_err(failed())?;
        }
        let log = File::create_new(&path).map_err(failed())?;
        let mut command = java::class(&self.jvm.jars, class, self.jvm.tuning, "info", &self.jvm.properties);
        command.arg(self.properties()).current_dir(&self.folder);
        let label = java::label(format!("Kafka {}", self.name), REMEDY);
        let mut process = Process::spawn(&mut command, label, log)?;

        let started = Instant::now();
        while !self.log().map_err(failed())?.contains(has_started) {
            if let Some(status) = process.wait(LOG_POLL_INTERVAL)? {
                return Err(process.failure(format!("ended while starting ({status})")));
            }
            if started.elapsed() > START_TIMEOUT {
                return Err(process.failure(format!("did not start in {START_TIMEOUT:?}")));
            }
        }
        Ok(process)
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
