//! Members of a group in processes of their own.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;

use karafka_tests::{Fixture, Log, eventually, until};

use crate::support::Protocol;

/// A run of the `member` program. Dropping it kills the process.
pub(crate) struct Process {
    child: Child,
    readers: Vec<JoinHandle<()>>,
    pub(crate) output: Log<String>,
    errors: Log<String>,
}

fn collect(pipe: impl Read + Send + 'static, lines: Log<String>) -> JoinHandle<()> {
    std::thread::spawn(move || BufReader::new(pipe).lines().map_while(Result::ok).for_each(|line| lines.push(line)))
}

impl Process {
    pub(crate) fn start(fixture: &Fixture, protocol: Protocol, settings: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_member"));
        command.args([&fixture.kafka.brokers(), &fixture.group, &fixture.topic]).arg("commit-ms=50");
        let classic = ["heartbeat.interval.ms=100", "session.timeout.ms=3000"];
        match protocol {
            Protocol::Cooperative => command.args(classic),
            Protocol::Eager => command.args(classic).arg("partition.assignment.strategy=range"),
            Protocol::Kip848 if karafka_tests::older_release().is_some() => command.args(classic),
            Protocol::Kip848 => command.arg("group.protocol=consumer"),
        };
        command.args(settings).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (output, errors) = (Log::default(), Log::default());
        let readers = vec![
            collect(child.stdout.take().unwrap(), output.clone()),
            collect(child.stderr.take().unwrap(), errors.clone()),
        ];
        Self { child, readers, output, errors }
    }

    pub(crate) async fn prints(&self, line: &str) {
        until(&format!("the line {line:?}"), || self.output.all().iter().any(|printed| printed == line)).await;
    }

    /// The offsets of a partition that it has handled.
    pub(crate) fn handled(&self, partition: i32) -> Vec<i64> {
        let prefix = format!("handled {partition} ");
        self.output.pick(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    #[expect(unsafe_code, reason = "the standard library sends no signal but SIGKILL")]
    pub(crate) fn signal(&self, signal: libc::c_int) {
        // SAFETY: the call takes no pointer. Nothing signals a child after its `exit`, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id().try_into().unwrap(), signal) }, 0);
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for its end, and returns that with what it wrote to standard error.
    pub(crate) async fn exit(&mut self) -> (ExitStatus, String) {
        let status = eventually("the process to exit", async || self.child.try_wait().unwrap()).await;
        self.readers.drain(..).for_each(|reader| reader.join().unwrap());
        (status, self.errors.all().join("\n"))
    }

    pub(crate) async fn exits_cleanly(&mut self) {
        let (status, errors) = self.exit().await;
        assert!(status.success(), "{status}: {errors}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let output = self.output.all();
            eprintln!(
                "a member's last lines: {:?}\n{}",
                &output[output.len().saturating_sub(20)..],
                self.errors.all().join("\n")
            );
        }
        // Both fail only for a child that has ended.
        let _ = (self.child.kill(), self.child.wait());
    }
}
