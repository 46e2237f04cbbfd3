//! Runs a plan: feeds the chosen dead letters to the handler, and deals with its failures.

use std::time::{Duration, Instant, SystemTime};

use tokio::time::{Interval, MissedTickBehavior};

use super::jobs::Jobs;
use super::retries::{LONGEST_WAIT, Retries, Verdict};
use super::{Observer, Pauses, Plan, ReplayError, Scan, Stop, letters};
use crate::app::App;
use crate::kafka::reader::Reader;
use crate::model::failure::{Failure, FailureKind};
use crate::model::message::{Message, TopicPartition};
use crate::producer::Producer;
use crate::producer::dead_letter::{self, DeadLetter};
use crate::routing::handler::{Hook, Task};

const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// How often, and for how long, a handler may postpone one dead letter.
const MAX_WAITS: u32 = 10;
/// With this much unmarked, consumers are closed so that they flush.
const MAX_UNMARKED_BYTES: usize = 32 << 20;
/// How long the end waits for records that no job awaits.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    /// The replay ends at a dead letter that has been paused since it was chosen.
    pub(crate) pauses: Pauses<'a>,
    /// A dead letter that fails again goes to the end of its topic.
    pub(crate) requeue: bool,
    /// The least time between two calls of the handler. It is not zero.
    pub(crate) pace: Option<Duration>,
}

/// Runs the plans in turn, until one fails, and updates their counts. However it ends, consumers are closed and the
/// progress is committed.
pub(crate) async fn run(
    app: &App,
    plans: &mut [Plan],
    Options { pauses, requeue, pace }: Options<'_>,
    stop: &Stop,
    reader: &mut Reader,
    observer: &mut dyn Observer,
) -> Vec<ReplayError> {
    let (backend, mut errors) = (app.backend(), Vec::new());
    for plan in plans {
        if !errors.is_empty() || stop.is_requested() {
            break;
        }
        let (scan, producer) = (Scan::new(reader, plan.ranges()), backend.producer());
        let jobs = Jobs::new(plan, producer.clone(), app.logs(), stop);
        let (retries, mut pace) = (Retries::new(jobs.route()), pace.map(tokio::time::interval));
        pace.iter_mut().for_each(|pace| pace.set_missed_tick_behavior(MissedTickBehavior::Delay));
        let mut run = Run { jobs, producer, pauses, requeue, retries, pace, stop, observer, calls: 0 };
        errors.extend(run.replay_all(scan).await.err());
        for partition in run.jobs.partitions() {
            errors.extend(run.close_and_recover(&partition).await.err());
        }
        errors.extend(run.jobs.plan.progress.store().await.err().map(Into::into));
    }
    // Joining fails only if the runtime is shutting down.
    let flushed = tokio::task::spawn_blocking(move || backend.close(Instant::now() + FLUSH_TIMEOUT)).await;
    errors.extend(flushed.ok().and_then(Result::err).filter(|_| errors.is_empty()).map(Into::into));
    errors
}

/// A failure, and the dead letters that it leaves unfinished. With manual offsets, those are all the unmarked ones.
struct Failed(Failure, Vec<DeadLetter>);

struct Run<'a> {
    jobs: Jobs<'a>,
    producer: Producer,
    pauses: Pauses<'a>,
    requeue: bool,
    retries: Retries,
    pace: Option<Interval>,
    stop: &'a Stop,
    observer: &'a mut dyn Observer,
    /// How often the handler has been called with the current dead letter.
    calls: u32,
}

impl Run<'_> {
    async fn replay_all(&mut self, mut scan: Scan<'_>) -> Result<(), ReplayError> {
        // If the progress can't be committed, fail before the handler has done anything.
        self.jobs.plan.progress.store().await?;
        let (mut stored_at, mut ticked_at) = (Instant::now(), Instant::now());
        loop {
            let message = tokio::select! {
                biased;
                _ = self.stop.requested() => None,
                message = scan.next(self.observer) => message?,
            };
            let Some(message) = message else { return Ok(()) };
            let Some(letter) = self.jobs.plan.pick(&message) else { continue };
            self.jobs.plan.progress.check_lock()?;
            if let Some(pause) = (self.pauses)(&self.jobs.plan.route, &letter.original) {
                return Err(ReplayError::Paused(pause));
            }
            self.replay(letter).await?;
            if ticked_at.elapsed() >= self.jobs.route().tick_interval {
                for partition in self.jobs.partitions() {
                    let ticked = self.hook(&partition, Hook::Tick).await;
                    self.recover(ticked, true).await?;
                }
                ticked_at = Instant::now();
            }
            if stored_at.elapsed() >= COMMIT_INTERVAL {
                self.jobs.plan.progress.store().await?;
                stored_at = Instant::now();
            }
            self.observer.replayed(&self.jobs.route().topic, &self.jobs.plan.counts);
        }
    }

    async fn replay(&mut self, letter: DeadLetter) -> Result<(), ReplayError> {
        let partition = letter.original.topic_partition();
        let sent = self.check_sends(partition).await;
        self.recover(sent, true).await?;
        if self.jobs.unmarked_bytes() >= MAX_UNMARKED_BYTES {
            for partition in self.jobs.partitions() {
                self.close_and_recover(&partition).await?;
            }
        } else if self.jobs.has_passed(&letter) {
            // A consumer must see rising offsets, since a mark covers all before it.
            self.close_and_recover(partition).await?;
        }
        let attempted = self.attempt(letter, false).await;
        self.recover(attempted, false).await
    }

    /// Gives a dead letter to the handler. If `alone`, the consumer is then closed, so that it flushes only that one.
    async fn attempt(&mut self, letter: DeadLetter, alone: bool) -> Result<(), Failed> {
        if let Some(pace) = &mut self.pace {
            pace.tick().await;
        }
        if self.stop.is_requested() {
            return Ok(());
        }
        let message = letter.original.clone();
        let partition = message.topic_partition();
        self.jobs.admit(letter);
        match self.consume(&message).await {
            Ok(()) if alone => self.close(partition).await,
            Ok(()) => Ok(()),
            // As in the app, a consumer that buffers may have lost its buffer when it failed.
            Err(failure) if self.jobs.route().manual_offsets => Err(Failed(failure, self.jobs.remove(partition).await)),
            Err(failure) => Err(Failed(failure, self.jobs.take_unmarked(partition))),
        }
    }

    /// Calls the handler, and again after each pause that leaves the message unmarked.
    async fn consume(&mut self, message: &Message) -> Result<(), Failure> {
        let partition = message.topic_partition();
        while self.calls <= MAX_WAITS {
            self.calls += 1;
            let job =
                self.jobs.run(partition, Task::Consume(vec![message.clone()].into()), self.retries.attempt()).await;
            if let Some(cause) =
                job.outcome.failure().filter(|cause| job.outcome.is_blameless() && !self.is_stop(cause))
            {
                return Err(Failure::fatal(format!("cannot start the handler: {cause}")));
            }
            job.outcome.result?;
            self.wait(job.pause.unwrap_or_default()).await?;
            let is_buffered = self.jobs.route().manual_offsets && !job.own_marks_only;
            if is_buffered || self.stop.is_requested() || !self.jobs.has_unmarked(partition) {
                return Ok(());
            } else if job.pause.is_none() {
                return Err(Failure::permanent(
                    "the handler tried to seek, which a replay refuses, and marked nothing",
                ));
            }
        }
        Err(Failure::permanent(format!("the handler put it off more than {MAX_WAITS} times")))
    }

    async fn wait(&mut self, wait: Duration) -> Result<(), Failure> {
        if wait > LONGEST_WAIT && !self.stop.is_requested() {
            return Err(Failure::fatal(format!("the handler asked to wait for {wait:?}; replay later")));
        } else if !wait.is_zero() {
            _ = tokio::time::timeout(wait, self.stop.requested()).await;
        }
        Ok(())
    }

    async fn close_and_recover(&mut self, partition: &TopicPartition) -> Result<(), ReplayError> {
        let closed = self.close(partition).await;
        self.recover(closed, true).await
    }

    /// Drops a partition's consumer, after the hooks in which it may flush.
    async fn close(&mut self, partition: &TopicPartition) -> Result<(), Failed> {
        if !self.stop.is_requested() {
            self.hook(partition, Hook::Eofed).await?;
            if self.jobs.has_unmarked(partition) {
                self.hook(partition, Hook::Tick).await?;
            }
        }
        self.hook(partition, Hook::Shutdown).await?;
        self.jobs.await_marks(partition).await;
        self.check_sends(partition).await?;
        let unmarked = self.jobs.remove(partition).await;
        if unmarked.is_empty() || self.stop.is_requested() {
            return Ok(());
        }
        let count = letters(unmarked.len() as u64);
        let why = format!("the handler left {count} of {partition} unmarked; mark in eofed() or shutdown()");
        Err(Failed(Failure::fatal(why), unmarked))
    }

    async fn hook(&mut self, partition: &TopicPartition, hook: Hook) -> Result<(), Failed> {
        if !self.jobs.has_consumer(partition) {
            return Ok(());
        }
        let Err(failure) = self.jobs.run(partition, Task::Hook(hook), 1).await.outcome.result else { return Ok(()) };
        if self.jobs.route().manual_offsets || failure.kind() == FailureKind::Fatal {
            return Err(Failed(failure, self.jobs.remove(partition).await));
        }
        self.observer.warn(format!("the {} hook of {partition} failed: {failure}", hook.name()));
        Ok(())
    }

    /// With manual offsets, a send that fails between jobs voids every later mark, so the lane can't go on.
    async fn check_sends(&mut self, partition: &TopicPartition) -> Result<(), Failed> {
        let Err(failure) = self.jobs.await_sends(partition).await else { return Ok(()) };
        Err(Failed(failure, self.jobs.remove(partition).await))
    }

    /// Deals with a failure, if there was one. `alone` applies to a retry, as in [`attempt`](Self::attempt).
    async fn recover(&mut self, result: Result<(), Failed>, alone: bool) -> Result<(), ReplayError> {
        for suspect in self.retry_or_give_up(result, alone).await? {
            let attempted = self.attempt(suspect, true).await;
            self.retry_or_give_up(attempted, true).await?;
        }
        Ok(())
    }

    /// If any of several dead letters may be at fault, returns them to be tried alone.
    async fn retry_or_give_up(
        &mut self,
        mut result: Result<(), Failed>,
        alone: bool,
    ) -> Result<Vec<DeadLetter>, ReplayError> {
        let outcome = loop {
            let Err(Failed(failure, mut suspects)) = result else { break Ok(Vec::new()) };
            let retry_after = match failure.kind() {
                FailureKind::Fatal => {
                    let at = suspects.first().map(|letter| format!(" at {}", name(letter))).unwrap_or_default();
                    break Err(ReplayError::Fatal(format!("the replay stopped{at}: {failure}")));
                }
                _ if suspects.is_empty() => {
                    self.observer.warn(format!("the handler failed with nothing left unmarked: {failure}"));
                    break Ok(Vec::new());
                }
                kind @ (FailureKind::RetryAfter(_) | FailureKind::RetryAt(_)) => kind.chosen_wait(SystemTime::now()),
                FailureKind::Interrupted => Some(Duration::ZERO),
                _ if suspects.len() > 1 => None,
                FailureKind::Retryable | FailureKind::Permanent | FailureKind::Unavailable => {
                    self.backoff(&suspects[0], &failure)
                }
            };
            result = match self.wait(retry_after.unwrap_or_default()).await {
                Err(too_long) => Err(Failed(too_long, suspects)),
                Ok(()) if retry_after.is_some() && self.stop.is_requested() => Ok(()),
                Ok(()) if suspects.len() > 1 => {
                    let count = letters(suspects.len() as u64);
                    self.observer.warn(format!("a failure leaves {count} unmarked: {failure}"));
                    break Ok(suspects);
                }
                Ok(()) if retry_after.is_some() => self.attempt(suspects.remove(0), alone).await,
                Ok(()) => break self.give_up(suspects.remove(0), failure).await.map(|()| Vec::new()),
            };
        };
        self.calls = 0;
        self.retries.next_letter();
        outcome
    }

    /// How long to wait before a dead letter is tried again, if it is.
    fn backoff(&mut self, letter: &DeadLetter, failure: &Failure) -> Option<Duration> {
        let (wait, why) = match self.retries.failed(failure.kind(), self.jobs.plan.counts.replayed, Instant::now()) {
            Verdict::Retry(wait) => (wait, "it is tried again"),
            Verdict::Outage(wait) => {
                (wait, "this is taken for an outage, which spends no attempts, so it is tried again")
            }
            Verdict::GiveUp => return None,
        };
        self.observer.warn(format!("{} failed: {failure}; {why} in {wait:.1?}", name(letter)));
        self.calls = 0;
        Some(wait)
    }

    /// Whether the job only failed because the replay is stopping.
    fn is_stop(&self, failure: &Failure) -> bool {
        failure.kind() == FailureKind::Interrupted && self.stop.is_requested()
    }

    async fn give_up(&mut self, letter: DeadLetter, failure: Failure) -> Result<(), ReplayError> {
        let (name, DeadLetter { original, consumer_group, attempts, partition, offset, .. }) = (name(&letter), letter);
        if !self.requeue {
            return Err(ReplayError::FailedAgain { letter: name, failure });
        }
        let attempts = attempts.unwrap_or(0).saturating_add(1);
        let record = dead_letter::record(&original, partition.topic(), &consumer_group, attempts, &failure.to_string());
        let sent = self.producer.send(record).await;
        sent.map_err(|error| error.during(format_args!("{name} failed again ({failure}), and cannot be requeued")))?;
        self.jobs.plan.progress.finish(&partition, offset..offset.next());
        self.jobs.plan.counts.requeued += 1;
        self.observer.warn(format!("{name} failed again, and is requeued: {failure}"));
        Ok(())
    }
}

fn name(DeadLetter { original, partition, offset, .. }: &DeadLetter) -> String {
    format!("offset {} of {} (offset {offset} of {partition})", original.offset(), original.topic_partition())
}
