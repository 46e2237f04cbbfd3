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
use crate::producer::{Logs, Producer};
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
    pub fn is_replay(&self) -> bool {
        self.0.scope.services.replays
    }

    /// The app's producer. On a transactional route, what sends into this job's transaction.
    ///
    /// No message counts as done, by success or by a mark, until what was sent through it before
    /// is acknowledged, or the handler has seen the failure and gone on.
    pub fn producer(&self) -> &Producer {
        self.0.sends.producer(&self.0)
    }

    /// The wall clock. Under the harness it is virtual, so use it for [`Failure::retry_at`].
    pub fn now(&self) -> SystemTime {
        (self.0.scope.services.clock)()
    }

    /// For extensions that keep their state in a topic: reads what the app's producer has written.
    pub fn logs(&self) -> &Arc<dyn Logs> {
        &self.0.scope.services.logs
    }

    /// The latest statistics of this partition; `None` until the first report.
    pub fn insights(&self) -> Option<PartitionStatistics> {
        self.0.scope.insights(tokio::time::Instant::now().into_std())
    }

    /// Marks a message as done, and with it all that its lane was given before. The next commit
    /// covers it, even while the job runs. It takes a `&Message` or a [`Position`].
    ///
    /// A mark that follows unacknowledged sends counts once they are acknowledged.
    ///
    /// With manual offsets, a clone of the context may go on marking after its job has ended.
    ///
    /// # Errors
    /// If the partition is gone, a seek has superseded the job, or the message is not this lane's.
    #[inline]
    pub fn mark_as_consumed(&self, message: impl Into<Position>) -> Result<(), CommandError> {
        self.mark(message.into(), None)
    }

    /// Like [`mark_as_consumed`](Self::mark_as_consumed), and stores `metadata` with the mark.
    /// Every commit that covers the mark carries it, until a later mark stores another. An empty
    /// text removes it.
    ///
    /// # Errors
    /// Also if the text has a NUL, or is too long for the route's
    /// [`offset_metadata_limit`](crate::Route::offset_metadata_limit). Nothing is marked then.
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

    /// Whether the partition is no longer ours. Marks then fail.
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
