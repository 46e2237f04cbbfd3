//! The file in which a member reports what it does, a line for each step.
//!
//! A line is written before its step takes effect, and is not buffered, so a kill loses none that matters.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use karafka_core::{Topic, TopicPartition};
use karafka_testing::{Entry, Fact};

use crate::clock;

/// A step of one partition. Those of a handler's call have its number and its offset.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Assigned,
    Released,
    Lost,
    Hindered,
    Started(u64, i64),
    Done(u64, i64),
    Failed(u64, i64),
    Cancelled(u64, i64),
}

pub(crate) struct Journal(File);

impl Journal {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        Ok(Self(File::create(path)?))
    }

    pub(crate) fn step(&mut self, partition: &TopicPartition, step: Step) {
        let (name, job, offset) = match step {
            Step::Assigned => ("assigned", 0, 0),
            Step::Released => ("released", 0, 0),
            Step::Lost => ("lost", 0, 0),
            Step::Hindered => ("hindered", 0, 0),
            Step::Started(job, offset) => ("started", job, offset),
            Step::Done(job, offset) => ("done", job, offset),
            Step::Failed(job, offset) => ("failed", job, offset),
            Step::Cancelled(job, offset) => ("cancelled", job, offset),
        };
        self.line(format_args!("{name} {} {} {job} {offset}", partition.topic(), partition.partition()));
    }

    pub(crate) fn note(&mut self, text: impl Display) {
        self.line(format_args!("note {}", text.to_string().replace('\n', " ")));
    }

    fn line(&mut self, text: impl Display) {
        // A panic would count as the handler's failure, and the run would go on with a gap in its history.
        if let Err(error) = self.0.write_all(format!("{} {text}\n", clock::now().as_nanos()).as_bytes()) {
            eprintln!("cannot write the journal: {error}");
            std::process::exit(1);
        }
    }
}

/// Whether a member, which may still run, has called a handler.
pub(crate) fn has_a_call(path: &Path) -> Result<bool> {
    Ok(String::from_utf8_lossy(&std::fs::read(path)?).lines().any(|line| line.split(' ').nth(1) == Some("started")))
}

/// What a member that has ended reported, in order.
pub(crate) fn read(path: &Path, member: u32) -> Result<Vec<Entry>> {
    let (bytes, mut entries, mut topics) = (std::fs::read(path)?, Vec::new(), HashMap::new());
    // A kill can cut the last line short.
    let whole = bytes.iter().rposition(|byte| *byte == b'\n').unwrap_or(0);
    for line in str::from_utf8(&bytes[..whole])?.lines() {
        parse(line, member, &mut topics, &mut entries).with_context(|| format!("{}: {line}", path.display()))?;
    }
    Ok(entries)
}

fn parse<'a>(line: &'a str, member: u32, topics: &mut HashMap<&'a str, Topic>, entries: &mut Vec<Entry>) -> Result<()> {
    let (at, rest) = line.split_once(' ').context("it has only a time")?;
    let at = Duration::from_nanos(at.parse()?);
    if let Some(note) = rest.strip_prefix("note ") {
        entries.push(Entry::new(at, member, None, Fact::Note(note.into())));
        return Ok(());
    }
    let mut words = rest.split(' ');
    let mut word = || words.next().context("it is too short");
    let (name, topic, number) = (word()?, word()?, word()?.parse::<i32>()?);
    let (job, offset) = (word()?.parse()?, word()?.parse()?);
    let partition = TopicPartition::new(&*topics.entry(topic).or_insert_with(|| topic.into()), number);
    let (fact, ends) = match name {
        "assigned" => (Fact::Assigned, false),
        "released" => (Fact::Released, false),
        "lost" => (Fact::Lost, false),
        "hindered" => (Fact::Hindered, false),
        "started" => (Fact::Started { job, offsets: vec![offset] }, false),
        "done" => (Fact::Done { job, offsets: vec![offset] }, true),
        "failed" => (Fact::Failed { offset }, true),
        "cancelled" => (Fact::Ended { job }, false),
        _ => bail!("there is no such step"),
    };
    let facts = [fact].into_iter().chain(ends.then_some(Fact::Ended { job }));
    entries.extend(facts.map(|fact| Entry::new(at, member, Some(partition.clone()), fact)));
    Ok(())
}
