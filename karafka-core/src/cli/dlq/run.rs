//! Replays one route's letters: when instances begin and end, and what follows a failure.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::Sender;
use super::jobs::{Ended, Jobs};
use super::plan::Plan;
use super::scan::{Beat, Scan};
use super::stop::Stop;
use crate::cli::console::Console;
use crate::cli::fault::Fault;
use crate::dead_letter::{self, DeadLetter};
use crate::failure::{Failure, FailureKind};
use crate::handler::{Hook, Task};
use crate::message::{Message, TopicPartition};
use crate::producer::Producer;
use crate::reader::Reader;

const STORE_EVERY: Duration = Duration::from_secs(1);
/// How often, and for how long, a handler may put one letter off.
const MOST_WAITS: u32 = 10;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// With this much unmarked, instances are ended so that they flush.
const MOST_HELD_BYTES: usize = 32 << 20;

/// What all the routes of one replay share.
pub(super) struct Means {
    pub(super) producer: Producer,
    pub(super) stop: Stop,
    pub(super) requeue: bool,
    /// How long to wait for the marks of a handler's own tasks.
    pub(super) patience: Duration,
}

#[derive(Default, Serialize)]
pub(super) struct Tally {
    pub(super) replayed: u64,
    pub(super) requeued: u64,
}

/// A failure, and the letters that it leaves not done.
struct Setback {
    failure: Failure,
    suspects: Vec<DeadLetter>,
}

struct Run<'a, 'c> {
    sender: &'a Sender,
    means: &'a Means,
    jobs: Jobs<'a>,
    console: &'a mut Console<'c>,
    requeued: u64,
}

/// However it ends, instances are flushed and the progress is stored.
pub(super) async fn replay(
    plan: &mut Plan,
    means: &Means,
    reader: &mut Reader,
    console: &mut Console<'_>,
) -> (Tally, Result<(), Fault>) {
    let (scan, choice) = (Scan::quiet(reader, plan.ranges()), plan.take_choice());
    let jobs = Jobs::new(&plan.sender, means.producer.clone(), &mut plan.progress, &means.stop);
    let mut run = Run { sender: &plan.sender, means, jobs, console, requeued: 0 };
    let mut faults = Vec::from_iter(run.go_through(scan, choice, plan.counts.to_replay).await.err());
    for partition in run.jobs.partitions() {
        let concluded = run.conclude(&partition).await;
        faults.extend(run.settle(concluded).await.err());
    }
    faults.extend(run.jobs.progress.store().await.err().map(Fault::from));
    let fault = faults.into_iter().reduce(|mut first, later| {
        first.lines.extend(later.lines);
        first.lines.dedup();
        first
    });
    (Tally { replayed: run.jobs.replayed, requeued: run.requeued }, fault.map_or(Ok(()), Err))
}

impl Run<'_, '_> {
    async fn go_through(
        &mut self,
        mut scan: Scan<'_>,
        choice: impl Fn(&Message) -> Option<DeadLetter>,
        total: u64,
    ) -> Result<(), Fault> {
        // If it can't be stored, that must show before the handler has done anything.
        self.jobs.progress.store().await?;
        let (mut stored_at, mut ticked_at, mut beat) = (Instant::now(), Instant::now(), Beat::new());
        loop {
            let message = tokio::select! {
                biased;
                _ = self.means.stop.asked() => None,
                message = scan.next(self.console) => message?,
            };
            let Some(message) = message else { return Ok(()) };
            let Some(letter) = choice(&message) else { continue };
            self.jobs.progress.check_lock()?;
            self.offer(letter).await?;
            if ticked_at.elapsed() >= self.sender.route.tick_interval {
                self.tick().await?;
                ticked_at = Instant::now();
            }
            if stored_at.elapsed() >= STORE_EVERY {
                self.jobs.progress.store().await?;
                stored_at = Instant::now();
            }
            if beat.is_due() {
                let (topic, replayed, requeued) = (&self.sender.route.topic, self.jobs.replayed, self.requeued);
                self.console.note(format_args!("{topic}: {replayed} of {total} replayed, {requeued} requeued"));
            }
        }
    }

    async fn offer(&mut self, letter: DeadLetter) -> Result<(), Fault> {
        let ending = if self.jobs.held_bytes >= MOST_HELD_BYTES {
            self.jobs.partitions()
        } else {
            Vec::from_iter(self.jobs.is_past(&letter).then(|| letter.original.topic_partition().clone()))
        };
        for partition in ending {
            let concluded = self.conclude(&partition).await;
            self.settle(concluded).await?;
        }
        let consumed = self.consume(letter).await;
        self.settle(consumed).await
    }

    async fn tick(&mut self) -> Result<(), Fault> {
        for partition in self.jobs.partitions() {
            let ticked = self.hook(&partition, Hook::Tick).await;
            self.settle(ticked).await?;
        }
        Ok(())
    }

    async fn consume(&mut self, letter: DeadLetter) -> Result<(), Setback> {
        if self.means.stop.is_asked() {
            return Ok(());
        }
        let message = letter.original.clone();
        self.jobs.admit(letter);
        match self.deliver(&message).await {
            Ok(()) => Ok(()),
            Err(failure) => Err(self.setback(message.topic_partition(), failure).await),
        }
    }

    /// Calls the handler, and again for as long as it asks to wait.
    async fn deliver(&mut self, message: &Message) -> Result<(), Failure> {
        let partition = message.topic_partition();
        for _ in 0..=MOST_WAITS {
            let Ended { result, pause, never_ran, broke_off } =
                self.jobs.call(partition, Task::Consume(vec![message.clone()].into())).await;
            let wait = match result.as_ref().map_err(Failure::kind) {
                Err(FailureKind::Interrupted) if self.means.stop.is_asked() => return result,
                Err(_) if never_ran => {
                    return result.map_err(|why| Failure::fatal(format!("cannot start the handler: {why}")));
                }
                Err(FailureKind::RetryAfter(wait)) => Some(wait),
                Err(FailureKind::Interrupted) => Some(Duration::ZERO),
                Err(_) => return result,
                Ok(()) => pause,
            };
            // As in the app, a consumer that buffers may have lost what it held when it failed.
            let in_doubt =
                if result.is_err() && self.sender.route.manual_offsets { self.jobs.reseat(partition).await } else { 0 };
            match wait {
                _ if self.means.stop.is_asked() => return Ok(()),
                Some(wait) if wait > LONGEST_WAIT => {
                    return Err(Failure::fatal(format!("the handler asked to wait for {wait:?}; replay later")));
                }
                Some(wait) if tokio::time::timeout(wait, self.means.stop.asked()).await.is_ok() => return Ok(()),
                _ if !self.jobs.has_unmarked(partition) => return Ok(()),
                _ if in_doubt > 1 => return result,
                Some(_) => {}
                None if self.sender.route.manual_offsets && !broke_off => return Ok(()),
                None => return Err("the handler tried to seek, which a replay refuses, and marked nothing".into()),
            }
        }
        Err(format!("the handler put it off more than {MOST_WAITS} times").into())
    }

    /// Ends a partition's instance, after the hooks in which it may flush.
    async fn conclude(&mut self, partition: &TopicPartition) -> Result<(), Setback> {
        if !self.means.stop.is_asked() {
            self.hook(partition, Hook::Eofed).await?;
            if self.jobs.has_unmarked(partition) {
                self.hook(partition, Hook::Tick).await?;
            }
        }
        self.hook(partition, Hook::Shutdown).await?;
        self.jobs.await_marks(partition, self.means.patience).await;
        let suspects = self.jobs.retire(partition).await;
        if suspects.is_empty() || self.means.stop.is_asked() {
            return Ok(());
        }
        let why = format!(
            "the handler left {} of {partition} unmarked; mark in eofed() or shutdown()",
            count(suspects.len() as u64)
        );
        Err(Setback { failure: Failure::fatal(why), suspects })
    }

    async fn hook(&mut self, partition: &TopicPartition, hook: Hook) -> Result<(), Setback> {
        if !self.jobs.has_instance(partition) {
            return Ok(());
        }
        let Err(failure) = self.jobs.call(partition, Task::Hook(hook)).await.result else { return Ok(()) };
        if self.sender.route.manual_offsets || failure.kind() == FailureKind::Fatal {
            return Err(Setback { failure, suspects: self.jobs.retire(partition).await });
        }
        self.console.note(format_args!("warning: the {} hook of {partition} failed: {failure}", hook.name()));
        Ok(())
    }

    /// With manual offsets, a failure puts all that the instance has buffered in doubt.
    async fn setback(&mut self, partition: &TopicPartition, failure: Failure) -> Setback {
        let is_manual = self.sender.route.manual_offsets;
        let suspects = if is_manual { self.jobs.retire(partition).await } else { self.jobs.take_unmarked(partition) };
        Setback { failure, suspects }
    }

    /// Several suspects are each given to an instance of their own, which shows who is to blame.
    async fn settle(&mut self, outcome: Result<(), Setback>) -> Result<(), Fault> {
        let Err(setback) = outcome else { return Ok(()) };
        if setback.suspects.len() <= 1 || setback.failure.kind() == FailureKind::Fatal {
            return self.blame(setback).await;
        }
        let Setback { failure, suspects } = setback;
        self.console
            .note(format_args!("warning: a failure leaves {} unmarked: {failure}", count(suspects.len() as u64)));
        for letter in suspects {
            let partition = letter.original.topic_partition().clone();
            let consumed = self.consume(letter).await;
            let outcome = if consumed.is_ok() { self.conclude(&partition).await } else { consumed };
            if let Err(setback) = outcome {
                self.blame(setback).await?;
            }
        }
        Ok(())
    }

    async fn blame(&mut self, Setback { failure, suspects }: Setback) -> Result<(), Fault> {
        let is_fatal = failure.kind() == FailureKind::Fatal;
        let letter = match suspects.first() {
            _ if failure.kind() == FailureKind::Interrupted && self.means.stop.is_asked() => return Ok(()),
            Some(letter) => letter,
            None if is_fatal => return Err(Fault::failed(format_args!("the replay stopped: {failure}"))),
            None => {
                self.console.note(format_args!("warning: the handler failed with nothing left unmarked: {failure}"));
                return Ok(());
            }
        };
        let DeadLetter { original, partition, offset, .. } = letter;
        let name =
            format!("offset {} of {} (offset {offset} of {partition})", original.offset(), original.topic_partition());
        if is_fatal {
            return Err(Fault::failed(format_args!("the replay stopped at {name}: {failure}")));
        } else if !self.means.requeue {
            let mut fault = Fault::failed(format_args!("{name} failed again: {failure}"));
            fault
                .lines
                .push("The next replay begins with it. --requeue-failed puts it back at the end, and goes on.".into());
            return Err(fault);
        }
        let attempts = letter.attempts.unwrap_or(0).saturating_add(1);
        let record =
            dead_letter::record(original, partition.topic(), &letter.consumer_group, attempts, &failure.to_string());
        let sent = self.means.producer.send(record).await;
        sent.map_err(|error| error.during(format_args!("{name} failed again ({failure}), and cannot be requeued")))?;
        self.jobs.progress.finish(partition, *offset..offset.next());
        self.requeued += 1;
        self.console.note(format_args!("warning: {name} failed again, and is requeued: {failure}"));
        Ok(())
    }
}

pub(super) fn count(letters: u64) -> String {
    format!("{letters} letter{}", if letters == 1 { "" } else { "s" })
}
