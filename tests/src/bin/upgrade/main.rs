//! A rolling upgrade from an earlier release and back, in one group under traffic. `tests/upgrade`
//! builds that release's member, and runs `upgrade OLD_MEMBER`.

mod handovers;
mod journal;
mod member;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use karafka_testing::Kafka;
use karafka_tests::{TIMEOUT, Writer};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rdkafka::producer::BaseRecord;

use handovers::{Release, Replay};
use journal::Journal;
use member::{JOURNAL, WAITING};

const PARTITIONS: i32 = 4;
/// In partitions below this, a key waits from offset 0 until the last roll is over.
const WITH_WAITING_KEY: i32 = 2;
/// What each partition gets through between two steps of a roll.
const MESSAGES_A_STEP: usize = 200;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let old_member = match &arguments[..] {
        [flag, rest @ ..] if flag == "--member" => return member::run(rest),
        [path] => Path::new(path),
        _ => bail!("run tests/upgrade"),
    };
    let kafka = Kafka::start()?;
    for protocol in ["classic", "consumer"] {
        let folder = tempfile::Builder::new().prefix("karafka-upgrade-").tempdir()?;
        let journal = Mutex::new(Journal::create(&folder.path().join(JOURNAL))?);
        let group = Group { kafka: &kafka, protocol, old_member, folder: folder.path().to_owned(), journal };
        group.run().with_context(|| format!("{protocol}, with logs in {}", folder.keep().display()))?;
    }
    println!("clean: nothing was lost, and every commit of the old release was honoured");
    Ok(())
}

struct Group<'a> {
    kafka: &'a Kafka,
    /// Also the name of the group and of its topic.
    protocol: &'a str,
    old_member: &'a Path,
    folder: PathBuf,
    journal: Mutex<Journal>,
}

impl Group<'_> {
    fn run(&self) -> Result<()> {
        self.kafka.create_topic(self.protocol, PARTITIONS)?;
        let is_over = AtomicBool::new(false);
        let members = std::thread::scope(|scope| {
            scope.spawn(|| self.send_until(&is_over));
            let members = self.roll();
            is_over.store(true, Ordering::Relaxed);
            members
        })?;

        File::create(self.folder.join(WAITING))?;
        for partition in 0..PARTITIONS {
            let end = self.kafka.end_offset(self.protocol, partition)?;
            wait("the commits to reach the end", || Ok(self.checked_commit(partition)? == end))?;
        }
        members.into_iter().try_for_each(stop)?;
        (0..PARTITIONS).try_for_each(|partition| self.report(partition))
    }

    fn send_until(&self, is_over: &AtomicBool) {
        let writer = Writer::new(&self.kafka.brokers(), &[]);
        for offset in (0_u32..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            for partition in 0..PARTITIONS {
                let waits = partition < WITH_WAITING_KEY && offset % 100 == 0;
                let key = if waits { WAITING.to_owned() } else { format!("key-{}", offset % 23) };
                writer.send(BaseRecord::to(self.protocol).partition(partition).key(key.as_bytes()).payload(&b"x"[..]));
            }
            writer.poll();
            std::thread::sleep(Duration::from_millis(5));
        }
        writer.flush();
    }

    /// Replaces two members one at a time: forward, back, and forward again. Returns the last two.
    fn roll(&self) -> Result<Vec<Child>> {
        let (mut members, releases) = (Vec::new(), [Release::Old, Release::New, Release::Old, Release::New]);
        for (number, release) in releases.into_iter().flat_map(|release| [release; 2]).enumerate() {
            if members.len() == 2 {
                stop(members.remove(0))?;
                self.await_progress()?;
            }
            let name = format!("{release:?}-{number}");
            members.push(self.start(&name, release)?);
            wait(&format!("{name} to work"), || Ok(self.journal()?.workers.contains(&name)))?;
            self.await_progress()?;
        }
        Ok(members)
    }

    fn start(&self, name: &str, release: Release) -> Result<Child> {
        let mut command = match release {
            Release::Old => Command::new(self.old_member),
            Release::New => Command::new(std::env::current_exe()?),
        };
        command.args(["--member", name, &self.kafka.brokers(), self.protocol]).arg(&self.folder);
        Ok(command.stdin(Stdio::piped()).stderr(File::create(self.folder.join(format!("{name}.log")))?).spawn()?)
    }

    fn await_progress(&self) -> Result<()> {
        let handled = |partition| anyhow::Ok(self.replay(partition)?.handled.len());
        let before = (0..PARTITIONS).map(handled).collect::<Result<Vec<_>>>()?;
        for (partition, before) in (0..).zip(before) {
            wait("every partition to move", || Ok(handled(partition)? >= before + MESSAGES_A_STEP))?;
            self.checked_commit(partition)?;
        }
        Ok(())
    }

    /// The partition's commit, which must cover only messages that were handled.
    fn checked_commit(&self, partition: i32) -> Result<i64> {
        let committed = self.kafka.committed(self.protocol, self.protocol, partition)?.unwrap_or(0);
        let replay = self.replay(partition)?;
        let lost = (0..committed).find(|offset| !replay.handled.contains(offset));
        lost.map_or(Ok(committed), |lost| {
            bail!("partition {partition}: offset {lost} is committed, and was never handled")
        })
    }

    fn report(&self, partition: i32) -> Result<()> {
        let (replay, waits) = (self.replay(partition)?, partition < WITH_WAITING_KEY);
        let which = if waits { "a waiting key" } else { "no waiting key" };
        println!("{}, partition {partition}, {which}: {} messages", self.protocol, replay.handled.len());
        for ((from, to), figures) in &replay.figures {
            let handovers::Figures { handovers, texts_kept, texts_lost, repeats } = figures;
            println!(
                "  {from:?} to {to:?}: {handovers} handovers, {texts_kept} texts kept, {texts_lost} lost, {repeats} repeats"
            );
            ensure!(waits || *repeats == 0, "the committed offset alone should have prevented these repeats");
        }
        let forward = replay.figures.get(&(Release::Old, Release::New));
        ensure!(forward.is_some_and(|figures| figures.texts_kept > 0), "the new release never read an old commit");
        Ok(())
    }

    fn journal(&self) -> Result<MutexGuard<'_, Journal>> {
        let mut journal = self.journal.lock();
        journal.read_on()?;
        Ok(journal)
    }

    fn replay(&self, partition: i32) -> Result<MappedMutexGuard<'_, Replay>> {
        Ok(MutexGuard::map(self.journal()?, |journal| &mut journal.partitions[partition as usize]))
    }
}

/// Waiting for a child closes its input, which tells it to stop.
fn stop(mut member: Child) -> Result<()> {
    let status = member.wait()?;
    ensure!(status.success(), "a member ended with {status}");
    Ok(())
}

fn wait(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds()? {
        ensure!(began.elapsed() < TIMEOUT, "waited {TIMEOUT:?} in vain for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
