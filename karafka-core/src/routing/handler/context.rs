//! What a handler can ask and do.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use super::sends::Effect;
use super::{Activity, Command, Job, Lane, Note, Signal};
use crate::model::error::CommandError;
use crate::model::failure::Failure;
use crate::model::message::{Position, SeekTarget};
use crate::model::reply::{Reply, block_on};
use crate::model::statistics::PartitionStatistics;
use crate::producer::Producer;
use crate::routing::coordinator::Synchronized;

/// A job's link to its partition. Cheap to clone.
///
/// ```
/// use karafka_core::prelude::*;
///
/// async fn forward(batch: Batch, ctx: Context) -> Result<(), Failure> {
///     for message in &batch {
///         if ctx.is_stopping() {
///             break; // what isn't marked comes again
///         }
///         ctx.producer().send(Record::to("copies").content_of(message)).await?;
///         ctx.mark_as_consumed(message)?;
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Context(pub(crate) Arc<Job>);

impl Context {
    /// The topic, the partition and the lane.
    pub fn lane(&self) -> Lane {
        Lane { partition: self.0.scope.partition().clone(), id: self.0.lane }
    }

    /// The consumer group.
    pub fn consumer_group(&self) -> &str {
        self.0.scope.services.group.consumer_group()
    }

    /// Which attempt this is for the message at the front, from 1. Attempts are counted in memory,
    /// so they start again with each assignment, unless the message was deferred. Failures in an outage don't count.
    pub fn attempt(&self) -> u32 {
        // A per-message handler's later messages are on their first.
        if self.0.scope.route.handler.is_per_message() && self.0.returned() > 0 { 1 } else { self.0.attempt }
    }

    /// Whether the message is a dead letter that `dlq replay` has brought back. Later messages of
    /// its partition have then been handled already, so a handler that keeps offsets in its own
    /// database must neither store this one nor skip it for being old.
    ///
    /// The message has its original topic, partition, offset, timestamp, key, payload and headers.
    ///
    /// ```
    /// use karafka_core::prelude::*;
    ///
    /// # async fn insert(_: &Message, _: Option<Offset>) -> Result<(), Failure> { Ok(()) }
    /// async fn book(message: Message, ctx: Context) -> Result<(), Failure> {
    ///     let next_offset = (!ctx.is_replay()).then(|| message.offset().next());
    ///     insert(&message, next_offset).await
    /// }
    /// ```
    ///
    /// # What differs in a replay
    /// - Each batch has one message, and the lane is 0. Layers run as they do in the app.
    /// - Each source partition gets one consumer instance. The offsets that an instance sees always rise, so a dead
    ///   letter that is repeated or out of order gets a new instance.
    /// - `tick` runs between dead letters. An instance ends with `eofed`, then `tick` if anything is unmarked, and then
    ///   `shutdown`.
    /// - A dead letter is done only once the records that its handler sent are acknowledged, as in the app.
    /// - [`commit`](Self::commit) stores the replay's progress.
    /// - After [`pause`](Self::pause), [`Failure::retry_after`] or [`Failure::retry_at`], the replay waits, and then
    ///   delivers the dead letter again unless it is marked. After ten waits the dead letter counts as failed. A wait
    ///   of over a minute stops the replay.
    /// - [`seek`](Self::seek) is refused. The dead letter then counts as failed, unless it is marked.
    /// - [`attempt`](Self::attempt) counts from 1 within this replay, and [`insights`](Self::insights) is `None`.
    /// - Filters, lanes, deferral and `start_from` are not used. Nothing is dropped, held or deferred, and only
    ///   `--rate` throttles.
    /// - Sends are not transactional, and offset metadata is neither read nor stored.
    /// - Observers see only the producer's events, and no metrics are served.
    ///
    /// # Manual offsets in a replay
    /// Only marks count. Once 32 MiB are unmarked, the instances are ended so that they flush. Dead letters that are
    /// still unmarked after `shutdown` stop the replay, and stay for the next one.
    ///
    /// After a failure, each unmarked dead letter is tried alone in a new instance, to find the culprit. A send that
    /// fails between calls fails all the partition's unmarked dead letters. `retry_after` recreates the instance too,
    /// since the instance may have dropped its buffer.
    pub fn is_replay(&self) -> bool {
        self.0.scope.services.replays
    }

    /// The app's producer. On a transactional route, what sends into this job's transaction.
    ///
    /// No message counts as done, by success or by a mark, until what was sent through it before
    /// is acknowledged, or the handler has seen the failure and gone on.
    ///
    /// # Sends that are not awaited
    /// The handler goes on to its next message, and each success, mark, commit or seek takes effect once the sends
    /// before it are acknowledged. A per-message job takes no further message while 1 MiB of its records is
    /// unacknowledged.
    ///
    /// If a send fails:
    /// - A handler that awaits the send decides what follows. If the handler ignores the error, the message is done.
    /// - If the handler returns without having seen the error, the job fails with that error, which is retryable. A
    ///   per-message handler's message is blamed, and a batch is narrowed down. Later messages run again, so their
    ///   records may repeat. [Manual offsets](crate::Route::manual_offsets) have a rule of their own.
    /// - If no job owns the send, the failure is reported as `producer.error`. No job owns what a task sends after its
    ///   handler has returned, or any send once the partition is gone.
    ///
    /// A send counts for the call that is running when the send is made. So a task that outlives its own call can fail
    /// a later call of the same job, or of the same lane if the route has a consumer or manual offsets.
    pub fn producer(&self) -> &Producer {
        self.0.sends.producer(&self.0)
    }

    /// The wall clock. Under the harness it is virtual, so use it for [`Failure::retry_at`].
    pub fn now(&self) -> SystemTime {
        (self.0.scope.services.clock)()
    }

    /// The latest statistics of this partition; `None` until the first report.
    pub fn insights(&self) -> Option<PartitionStatistics> {
        self.0.scope.insights(tokio::time::Instant::now().into_std())
    }

    /// Marks a message as done, and with it all that its lane was given before. The next commit
    /// covers it, even while the job runs. It takes a `&Message` or a [`Position`].
    ///
    /// A mark takes no lock and makes no request. One that follows unacknowledged sends counts once they are
    /// acknowledged.
    ///
    /// With manual offsets, a clone of the context may go on marking after its job has ended.
    ///
    /// # Errors
    /// If the partition is gone, a seek has superseded the job, or the message is not this lane's. Also if the job has
    /// ended and the route has no manual offsets.
    #[inline]
    pub fn mark_as_consumed(&self, message: impl Into<Position>) -> Result<(), CommandError> {
        self.mark(message.into(), None)
    }

    /// Like [`mark_as_consumed`](Self::mark_as_consumed), and stores `metadata` with the mark.
    /// Every commit that covers the mark carries it, until a later mark stores another. An empty
    /// text removes it.
    ///
    /// The text outlasts seeks and changes of owner, but an operator's offset reset removes it. With lanes, a commit
    /// carries the text of the highest marked offset, which may lie beyond the committed offset.
    ///
    /// # Errors
    /// Also if the text has a NUL, or is too long for the route's
    /// [`offset_metadata_limit`](crate::Route::offset_metadata_limit). Nothing is marked then.
    ///
    /// # Limits
    /// By default the text may have 4,076 bytes, or 3,876 on a route that defers. If the broker refuses a text even so,
    /// offsets are committed without the text, and a `commit.metadata` error is reported.
    ///
    /// The text has the first claim on a commit's metadata, and the framework's own fields get the room that is left. A
    /// text of over about 4,020 bytes leaves no room to count the crashes that find a message that kills the process.
    ///
    /// Other tools see the text inside the framework's own format, and the metadata that they write isn't read.
    pub fn mark_with_metadata(&self, message: impl Into<Position>, metadata: &str) -> Result<(), CommandError> {
        let (length, longest) = (metadata.len(), self.0.scope.metadata_capacity.load(SeqCst));
        if length > longest {
            return Err(CommandError::Refused(format!(
                "cannot store {length} bytes of offset metadata: there is room for {longest}; store less, or raise the \
                 broker's offset.metadata.max.bytes and the route's offset_metadata_limit()"
            )));
        }
        if metadata.contains('\0') {
            return Err(CommandError::Refused("cannot store offset metadata that has a NUL character".into()));
        }
        self.mark(message.into(), Some(metadata.into()))
    }

    /// The text that was last [stored with a mark](Self::mark_with_metadata), by an earlier owner
    /// of the partition or since.
    pub fn offset_metadata(&self) -> Option<String> {
        let own = self.0.progress().2.map(|metadata| metadata.text).or_else(|| self.0.uncommitted_text.get().cloned());
        let own = own.filter(|_| !self.0.has(Signal::Ended));
        let held = self.0.busy_log().and_then(|log| log.held_text());
        let text = held.or(own).unwrap_or_else(|| Arc::clone(&self.0.scope.text.lock()));
        (!text.is_empty()).then(|| text.to_string())
    }

    #[inline]
    fn mark(&self, position: Position, text: Option<Arc<str>>) -> Result<(), CommandError> {
        let job = &self.0;
        self.check_standing()?;
        if job.span.is_none() && job.scope.transact.is_some() {
            return Err(CommandError::Refused("a hook has no transaction, so it cannot mark on this route".into()));
        }
        let foreign =
            || CommandError::ForeignMessage { partition: job.scope.partition().clone(), offset: position.offset() };
        let offset = position.offset_in(job.scope.fingerprint).ok_or_else(foreign)?;
        if let Some(log) = job.busy_log() {
            return log.mark_after_sends(job, offset, text);
        }
        // Check the call after the log, because the job's end also clears the log.
        job.check_call()?;
        job.accept_mark(offset, text)
    }

    /// Commits what is marked now, without waiting for the interval. The reply comes when the
    /// broker has acknowledged it, or has kept failing for 10 s. With lanes, the committed offset
    /// stops at the first unfinished message of any lane.
    ///
    /// It first waits for earlier sends, and is refused if one fails.
    ///
    /// On a transactional route it is refused, since a job is committed only after it ends.
    ///
    /// The message in hand is included only if you mark it first.
    ///
    /// # Automatic commits
    /// Without this call, finished work is committed every `commit_interval`, on a pause or a seek, and before a
    /// partition is given up. Each client has one commit in flight. A failed commit is reported as `commit.error` and
    /// tried again. The group refuses a commit or two in any rebalance, so such refusals are reported only after more
    /// than five failures in a row.
    ///
    /// Kafka deletes a committed offset that nobody has sent for `offsets.retention.minutes`. So the commit is sent
    /// again on assignment, at a stop, and after 20 s without another. On a transactional route that interval grows
    /// with each further 32 partitions, and a route with manually assigned partitions stops resending once the app is
    /// quiet. Observers hear only of commits that carry new work.
    pub fn commit(&self) -> Reply {
        if self.0.scope.transact.is_some() {
            let why = "a transactional route commits a job only after it ends";
            return Reply::ready(Err(CommandError::Refused(why.into())));
        }
        self.ask(Command::Commit)
    }

    /// Pauses the partition for a time. The job's success then marks nothing, so what it hasn't
    /// marked comes again after the pause. The pause ends if the partition is revoked.
    ///
    /// A pause stops both the partition's jobs and its fetching. The message in hand comes again too, so mark it first
    /// to go on from the next one.
    ///
    /// # Errors
    /// If the partition is gone, or a seek has superseded the job.
    pub fn pause(&self, duration: Duration) -> Result<(), CommandError> {
        self.0.signal(Signal::OwnMarksOnly);
        self.tell(Command::Pause(duration))
    }

    /// Ends a pause early. It does nothing to a partition that isn't paused.
    ///
    /// # Errors
    /// If the partition is gone, or a seek has superseded the job.
    pub fn resume(&self) -> Result<(), CommandError> {
        self.tell(Command::Resume)
    }

    /// Moves the partition. Once it has, no job that began before has any effect on offsets, this
    /// one included. If the seek fails, what isn't marked comes again, and nothing is skipped.
    /// It first waits for earlier sends, and is refused if one fails.
    ///
    /// On a transactional route the partition moves once what the job has handled or marked so far
    /// is committed, which is after the reply.
    ///
    /// The new position is committed, and attempts are counted from 1 again. Deferred messages outlast a seek.
    pub fn seek(&self, target: impl Into<SeekTarget>) -> Reply {
        self.0.signal(Signal::OwnMarksOnly);
        self.ask(Command::Seek(target.into()))
    }

    /// Whether the job should wind down, because the app is stopping or the partition is leaving.
    ///
    /// Once a job has seen true, its success marks nothing: it may return `Ok` early, and what it
    /// hasn't marked comes again.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        let coordinator = &self.0.scope.coordinator;
        self.seen(if self.0.closes_hole { coordinator.is_revoked() } else { coordinator.is_stopping() })
    }

    /// Completes when [`is_stopping`](Self::is_stopping) would be true, with the same effect on marks.
    pub async fn stopping(&self) {
        self.0.scope.coordinator.stopping().await;
        if !self.is_stopping() {
            std::future::pending::<()>().await;
        }
    }

    /// Whether the partition is no longer ours. Marks then fail. Once a job has seen true, its success marks nothing.
    #[inline]
    pub fn is_revoked(&self) -> bool {
        self.seen(self.0.scope.coordinator.is_revoked())
    }

    /// Mutual exclusion among this partition's lanes, until the guard is dropped. Marking and
    /// awaiting are safe while it is held; taking it a second time is not.
    pub async fn synchronize(&self) -> Synchronized {
        self.0.scope.coordinator.synchronize().await
    }

    /// [`synchronize`](Self::synchronize) for blocking handlers.
    pub fn synchronize_blocking(&self) -> Synchronized {
        block_on(self.synchronize())
    }

    /// The state that the route's strategy [shares](crate::routing::extension::Coordinate::shared), if it is a `T`.
    pub fn extension<T: Any>(&self) -> Option<&T> {
        self.0.scope.extension.as_ref()?.downcast_ref()
    }

    pub(super) fn default_hook(&self) -> Result<(), Failure> {
        self.0.set_activity(Activity::DefaultHook);
        Ok(())
    }

    #[inline]
    fn seen(&self, signal: bool) -> bool {
        if signal {
            self.0.signal(Signal::OwnMarksOnly);
        }
        signal
    }

    #[inline]
    fn check_standing(&self) -> Result<(), CommandError> {
        let scope = &self.0.scope;
        if self.is_revoked() {
            Err(CommandError::NotOwner(scope.partition().clone()))
        } else if self.0.is_current() {
            Ok(())
        } else {
            Err(CommandError::Superseded(scope.partition().clone()))
        }
    }

    fn tell(&self, command: Command) -> Result<(), CommandError> {
        self.check_standing()?;
        self.0.scope.services.mailbox.post(Note::FromJob { job: Arc::clone(&self.0), command, reply: None });
        Ok(())
    }

    fn ask(&self, command: Command) -> Reply {
        if self.is_revoked() {
            return Reply::ready(self.check_standing());
        }
        let (replier, reply) = Reply::channel();
        let effect = Effect::Command(command, replier);
        match self.0.busy_log() {
            Some(log) => log.after_sends(&self.0, effect),
            None => effect.apply(&self.0),
        }
        reply
    }
}
