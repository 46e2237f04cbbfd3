//! Child processes that can't outlive this one.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::error::{BrokerError, Result};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);
const TAIL_BYTES: u64 = 16 * 1024;
const TAIL_LINES: usize = 40;

/// A shell that cleans up if this process ends without running destructors, as on SIGKILL or with
/// a cluster in a `static`. It waits on a pipe that only this process holds open.
pub(super) struct Watchdog(Child);

impl Watchdog {
    pub(super) fn removing(folder: &Path) -> Result<Self> {
        // The pause lets the other watchdogs end the brokers, which write to the folder.
        Self::start(r#"read -r _; sleep 1; rm -rf -- "$1""#, folder.as_os_str())
    }

    fn killing(child: &Child) -> Result<Self> {
        Self::start(r#"read -r _; kill -KILL "$1""#, child.id().to_string().as_ref())
    }

    fn start(script: &str, argument: &OsStr) -> Result<Self> {
        Command::new("/bin/sh")
            .args(["-c", script, "karafka-watchdog"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // In a group of its own, so that it survives the Ctrl-C that ends us.
            .process_group(0)
            .spawn()
            .map(Self)
            .map_err(BrokerError::io("start a watchdog with /bin/sh"))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A program's name and remedies, for error messages.
#[derive(Clone)]
pub(super) struct Label {
    pub(super) name: String,
    pub(super) if_missing: &'static str,
    pub(super) if_failed: &'static str,
}

/// A running program, killed when this is dropped.
pub(super) struct Process {
    label: Label,
    child: Child,
    watchdog: Option<Watchdog>,
    log: File,
}

impl Process {
    /// Starts `command` with both its output streams going to `log`, which must be readable too.
    pub(super) fn spawn(command: &mut Command, label: Label, log: File) -> Result<Self> {
        let stdout = share(&log, &label)?;
        Self::spawn_with_stdout(command, label, log, stdout)
    }

    /// Runs `command` to a successful end, and returns its standard output and standard error.
    pub(super) fn run(command: &mut Command, label: Label, timeout: Duration) -> Result<(String, String)> {
        let scratch = || tempfile::tempfile().map_err(BrokerError::io("make a temporary file"));
        let stdout = scratch()?;
        let writer = share(&stdout, &label)?;
        let mut process = Self::spawn_with_stdout(command, label, scratch()?, writer)?;
        let outcome = match process.wait(timeout)? {
            Some(status) if status.success() => {
                return Ok((process.read(&stdout)?, process.read(&process.log)?));
            }
            Some(status) => format!("failed ({status})"),
            None => format!("did not finish in {timeout:?}"),
        };
        Err(process.failure_with(outcome, tail(&stdout) + &tail(&process.log)))
    }

    fn spawn_with_stdout(command: &mut Command, label: Label, log: File, stdout: File) -> Result<Self> {
        let stderr = share(&log, &label)?;
        let spawned = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn();
        let child = spawned.map_err(|error| match error.kind() {
            ErrorKind::NotFound => BrokerError::MissingProgram {
                program: command.get_program().to_string_lossy().into_owned(),
                remedy: label.if_missing.into(),
            },
            _ => BrokerError::io(format_args!("start {}", label.name))(error),
        })?;
        let mut process = Self { label, child, watchdog: None, log };
        process.watchdog = Some(Watchdog::killing(&process.child)?);
        Ok(process)
    }

    /// The exit status, or `None` if it still runs after `timeout`.
    pub(super) fn wait(&mut self, timeout: Duration) -> Result<Option<ExitStatus>> {
        let started = Instant::now();
        loop {
            let status = self.child.try_wait();
            let status = status.map_err(BrokerError::io(format!("watch {}", self.label.name)))?;
            if status.is_some() {
                // Its id is now free for another process to take.
                self.watchdog = None;
                return Ok(status);
            }
            if started.elapsed() >= timeout {
                return Ok(None);
            }
            std::thread::sleep(EXIT_POLL_INTERVAL);
        }
    }

    /// Does nothing to a program that has ended.
    #[allow(unsafe_code)]
    pub(super) fn signal(&mut self, signal: libc::c_int) -> Result<()> {
        if self.wait(Duration::ZERO)?.is_none() {
            // SAFETY: `kill` touches no memory, and the id is still our child's, as it isn't reaped.
            unsafe { libc::kill(self.child.id() as libc::pid_t, signal) };
        }
        Ok(())
    }

    /// Sends SIGTERM and waits. A program that outlasts `timeout` is killed, which is an error.
    pub(super) fn terminate(mut self, timeout: Duration) -> Result<()> {
        self.signal(libc::SIGTERM)?;
        match self.wait(timeout)? {
            Some(_) => Ok(()),
            None => Err(self.failure(format!("did not stop in {timeout:?}, and was killed"))),
        }
    }

    /// An error that says how the program failed, with the end of its log.
    pub(super) fn failure(&self, outcome: String) -> BrokerError {
        self.failure_with(outcome, tail(&self.log))
    }

    fn failure_with(&self, outcome: String, output: String) -> BrokerError {
        BrokerError::Program { program: self.label.name.clone(), outcome, remedy: self.label.if_failed.into(), output }
    }

    /// Reads all of `file`. That moves the file position that the program shares, so the program must have ended.
    fn read(&self, mut file: &File) -> Result<String> {
        let mut bytes = Vec::new();
        file.rewind()
            .and_then(|()| file.read_to_end(&mut bytes))
            .map_err(BrokerError::io(format!("read the output of {}", self.label.name)))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        self.watchdog = None;
        let _ = self.child.wait();
    }
}

fn share(file: &File, label: &Label) -> Result<File> {
    file.try_clone().map_err(BrokerError::io(format!("open the log of {}", label.name)))
}

/// The last lines of `file`, as far as they can be read: they only go into an error.
fn tail(file: &File) -> String {
    let length = file.metadata().map_or(0, |metadata| metadata.len());
    let mut bytes = vec![0; length.min(TAIL_BYTES) as usize];
    let read = file.read_at(&mut bytes, length.saturating_sub(TAIL_BYTES));
    bytes.truncate(read.unwrap_or(0));
    let text = String::from_utf8_lossy(&bytes);
    // Kafka indents the hundreds of settings that it lists with a tab, and stack frames too.
    let lines: Vec<_> = text.lines().filter(|l| !l.starts_with('\t')).collect();
    let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
    last.iter().flat_map(|line| [*line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(command: &mut Command, timeout: Duration) -> Result<(String, String)> {
        let label = Label { name: "the script".into(), if_missing: "install it", if_failed: "fix it" };
        Process::run(command, label, timeout)
    }

    #[test]
    fn a_failure_shows_both_output_streams() {
        let script = ["-c", "echo out; echo err >&2; exit 3"];
        let error = run(Command::new("sh").args(script), Duration::from_secs(10)).unwrap_err();
        assert_eq!(error.to_string(), "the script failed (exit status: 3); fix it. Its output ends:\nout\nerr\n");
    }

    #[test]
    fn a_missing_program_is_named() {
        let error = run(&mut Command::new("no-such-program"), Duration::ZERO).unwrap_err();
        assert_eq!(error.to_string(), "`no-such-program` was not found: install it");
    }

    #[test]
    fn a_program_that_hangs_is_given_up() {
        let error = run(Command::new("sleep").arg("60"), Duration::from_millis(20)).unwrap_err();
        assert!(error.to_string().contains("did not finish in 20ms"));
    }

    #[test]
    fn the_watchdog_kills_when_its_pipe_closes() {
        use std::os::unix::process::ExitStatusExt;

        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let mut watchdog = Watchdog::killing(&child).unwrap();
        drop(watchdog.0.stdin.take());
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}
