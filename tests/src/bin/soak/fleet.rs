//! The consumer processes, as their parent sees them.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use karafka_testing::Proxy;

use crate::options::{SESSION, SHUTDOWN_TIMEOUT};
use crate::round::{Round, wait_for};
use crate::{clock, journal, member};

pub(crate) const SIZE: usize = 3;
/// What a busy machine may add to a stop, between the signal and the exit.
const SLACK: Duration = Duration::from_secs(3);

/// Long enough for the others to take a silent member's partitions and work on them.
const ABSENCE: Duration = Duration::from_millis(SESSION.as_millis() as u64 * 5 / 2);

/// What only the parent knows of a process.
pub(crate) struct Life {
    pub(crate) member: u32,
    pub(crate) journal: PathBuf,
    pub(crate) freezes: Vec<Range<Duration>>,
    pub(crate) black_holes: Vec<Range<Duration>>,
    pub(crate) ended: Duration,
}

/// Dropping it kills the process.
struct Process(Child);

impl Process {
    #[expect(unsafe_code, reason = "the standard library sends no signal but SIGKILL")]
    fn signal(&mut self, signal: libc::c_int) -> Result<()> {
        if let Some(status) = self.0.try_wait()? {
            bail!("it has ended unasked, with {status}");
        }
        // SAFETY: the call takes no pointer. The child hasn't been reaped, so the id is still its own.
        ensure!(unsafe { libc::kill(self.0.id().try_into()?, signal) } == 0, std::io::Error::last_os_error());
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only for a child that has ended.
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub(crate) struct Fleet<'a> {
    round: &'a Round<'a>,
    /// By slot. A process's successor takes its slot, and with it its proxy and its static member's id.
    running: Vec<(Process, Life)>,
    proxies: Vec<Proxy>,
    ended: Vec<Life>,
}

impl<'a> Fleet<'a> {
    pub(crate) fn start(round: &'a Round<'a>) -> Result<Self> {
        let proxies = (0..SIZE).map(|_| Proxy::start(round.kafka.brokers())).collect::<Result<_, _>>()?;
        let mut fleet = Self { round, running: Vec::new(), proxies, ended: Vec::new() };
        (0..SIZE).try_for_each(|slot| fleet.add(slot))?;
        Ok(fleet)
    }

    fn add(&mut self, slot: usize) -> Result<()> {
        let (round, member) = (self.round, (self.running.len() + self.ended.len() + 1) as u32);
        let journal = round.folder.join(format!("member-{member}.journal"));
        // A build may replace the program's file during a long run.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut command = Command::new(program);
        command.arg(member::FLAG).arg(&journal).args([
            self.proxies[slot].brokers(),
            slot.to_string(),
            round.protocol.to_string(),
        ]);
        command.arg(&round.options.debug).args(round.options.modes.iter().map(ToString::to_string));
        let mut process =
            Process(command.stdin(Stdio::piped()).stderr(File::create(journal.with_extension("log"))?).spawn()?);
        let has_begun = || process.signal(0).map(|()| journal.metadata().is_ok_and(|file| file.len() > 0));
        ensure!(wait_for(Duration::from_secs(30), has_begun)?, "member {member} did not start");
        let life = Life { member, journal, freezes: Vec::new(), black_holes: Vec::new(), ended: Duration::ZERO };
        self.running.insert(slot, (process, life));
        Ok(())
    }

    pub(crate) fn member(&self, index: usize) -> u32 {
        self.running[index].1.member
    }

    pub(crate) fn proxy(&self, index: usize) -> &Proxy {
        &self.proxies[index]
    }

    /// Whether any running process has called a handler yet.
    pub(crate) fn has_worked(&self) -> Result<bool> {
        self.running.iter().try_fold(false, |found, (_, life)| Ok(found || journal::has_a_call(&life.journal)?))
    }

    /// Fails if a process has ended unasked.
    pub(crate) fn check_alive(&mut self) -> Result<()> {
        (0..SIZE).try_for_each(|index| self.signal(index, 0))
    }

    fn signal(&mut self, index: usize, signal: libc::c_int) -> Result<()> {
        let (process, life) = &mut self.running[index];
        process.signal(signal).with_context(|| format!("member {}", life.member))
    }

    /// Ends a process with a signal, and starts another.
    pub(crate) fn replace(&mut self, index: usize, signal: libc::c_int) -> Result<()> {
        self.signal(index, signal)?;
        self.reap(index, signal)?;
        self.add(index)
    }

    /// Kills every process at once, and starts others.
    pub(crate) fn replace_all(&mut self) -> Result<()> {
        self.end_all(libc::SIGKILL)?;
        (0..SIZE).try_for_each(|slot| self.add(slot))
    }

    fn end_all(&mut self, signal: libc::c_int) -> Result<()> {
        (0..SIZE).try_for_each(|index| self.signal(index, signal))?;
        (0..SIZE).try_for_each(|_| self.reap(0, signal))
    }

    fn reap(&mut self, index: usize, signal: libc::c_int) -> Result<()> {
        let ((mut process, life), limit) = (self.running.remove(index), SHUTDOWN_TIMEOUT + SLACK);
        let member = life.member;
        let has_ended = wait_for(limit, || Ok(process.0.try_wait()?.is_some()))?;
        ensure!(has_ended, "guarantee 8 (StopMeansStop) is broken: member {member} still runs after {limit:?}");
        let status = process.0.wait()?;
        let orderly = status.success() || status.code() == Some(member::LAST_COMMIT_FAILED.into());
        ensure!(orderly || signal == libc::SIGKILL, "member {member} ended with {status}");
        self.ended.push(Life { ended: clock::now(), ..life });
        Ok(())
    }

    /// Suspends a process for longer than its session.
    pub(crate) fn freeze(&mut self, index: usize) -> Result<()> {
        let from = clock::now();
        self.signal(index, libc::SIGSTOP)?;
        std::thread::sleep(ABSENCE);
        self.signal(index, libc::SIGCONT)?;
        self.running[index].1.freezes.push(from..clock::now());
        Ok(())
    }

    /// Cuts a process off from the brokers for longer than its session.
    pub(crate) fn black_hole(&mut self, index: usize) {
        self.proxies[index].black_hole();
        let from = clock::now();
        std::thread::sleep(ABSENCE);
        self.running[index].1.black_holes.push(from..clock::now());
        self.proxies[index].heal();
    }

    /// Stops them all, and returns every process that there has been.
    pub(crate) fn stop(mut self) -> Result<Vec<Life>> {
        self.end_all(libc::SIGTERM)?;
        Ok(self.ended)
    }
}
