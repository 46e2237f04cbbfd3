//! An example that runs until it is stopped.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use karafka_tests::{Fixture, Log, eventually, until};

use crate::output_of;

/// The command that consumes the fixture's topic. As a static member, it takes over from one that was
/// killed without waiting for its session to end.
pub(crate) fn consuming(program: &Path, fixture: &Fixture) -> Command {
    let mut command = Command::new(program);
    let topic = format!("{}.topic={}", program.file_name().unwrap().display(), fixture.topic);
    command.args(["server", "--set", &topic]).env_remove("RUST_LOG").envs([
        ("KARAFKA_BROKERS", &*fixture.kafka.brokers()),
        ("KARAFKA_CONSUMER_GROUP", &fixture.group),
        ("KARAFKA_CONSUMER_KAFKA_GROUP_INSTANCE_ID", "only"),
        ("KARAFKA_COMMIT_INTERVAL", "50ms"),
        ("KARAFKA_ROUTES_ALL_BACKOFF", "50ms"),
    ]);
    command
}

/// What a program says as it refuses these settings of its own.
pub(crate) fn refusal(program: &Path, settings: &[(&str, &str)]) -> String {
    let set = |(key, value): &(&str, &str)| format!("--set={}.{key}={value}", program.file_name().unwrap().display());
    let output = Command::new(program).arg("info").env_clear().args(settings.iter().map(set)).output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Dropping it kills the process.
pub(crate) struct Server {
    child: Child,
    pub(crate) log: Log<String>,
}

impl Server {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (log, stderr) = (Log::default(), BufReader::new(child.stderr.take().unwrap()));
        let lines = log.clone();
        std::thread::spawn(move || stderr.lines().map_while(Result::ok).for_each(|line| lines.push(line)));
        Self { child, log }
    }

    pub(crate) fn has_logged(&self, text: &str) -> bool {
        self.log.all().iter().any(|line| line.contains(text))
    }

    pub(crate) async fn logs(&self, text: &str) {
        until(&format!("{text:?} in the log"), || self.has_logged(text)).await;
    }

    pub(crate) fn signal(&self, name: &str) {
        output_of(Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.child.id())));
    }

    pub(crate) fn kill(self) {}

    pub(crate) async fn terminate(&mut self) -> Option<i32> {
        self.signal("TERM");
        eventually("the end of the process", async || self.child.try_wait().unwrap()).await.code()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("the log of process {}:\n{}", self.child.id(), self.log.all().join("\n"));
        }
    }
}
