//! The public [`Client`]: blocking calls over a [`ClientCore`], for those who write the loop themselves.

mod builder;
mod commits;
mod positions;
mod session;
mod stored;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use parking_lot::Mutex;

pub use builder::ClientBuilder;
pub use session::Rebalance;

use super::position_resolver::{LogPosition, Lookup, PositionResolver, Resolution, within};
use super::{CLOSE_TIMEOUT, ClientCore, ClientSettings, Request, StaleRequests};
use crate::model::error::{CommandError, ErrorCode, KafkaError};
use crate::model::message::{Commit, GroupMetadata, Message, Offset, SeekTarget, TopicPartition};
use crate::model::protocol::Answers;
use crate::model::subscription::{InitialOffset, SubscriptionGroup};
use crate::model::time::{Now, after, earliest};
use crate::model::wakeup::Wakeup;
use crate::telemetry::events::{Event, Monitor, OffsetQuery, PauseReason, PositionCause, Source};
use session::Session;

/// How long a call waits for a broker.
const CALL_TIMEOUT: Duration = Duration::from_secs(12);

/// The settings that only a client on its own has.
#[derive(Clone, Copy, Debug)]
struct Polling {
    initial_offset: InitialOffset,
    max_messages: usize,
    max_wait_time: Duration,
    tick: Duration,
}

impl Default for Polling {
    fn default() -> Self {
        Self {
            initial_offset: InitialOffset::Earliest,
            max_messages: 500,
            max_wait_time: Duration::from_secs(1),
            tick: Duration::from_millis(100),
        }
    }
}

#[derive(Default)]
struct State {
    session: Option<Box<Session>>,
    resets: u64,
    stale_requests: StaleRequests,
    stopped: bool,
}

/// One Kafka consumer, for those who write the poll loop themselves. Unlike an [`App`](crate::App), it has no handlers,
/// retries, dead letters or memory budget.
///
/// The client connects on first use, and may be shared between threads. Its calls block the thread, so async code
/// should make them through `spawn_blocking`. It needs no tokio runtime, except for [`oauth`](ClientBuilder::oauth).
///
/// ```no_run
/// use karafka_core::Client;
///
/// let client = Client::builder("audit").brokers("localhost:9092").topic("orders").build()?;
/// for message in client.batch_poll(|| false)? {
///     println!("{}", message.offset());
///     client.mark_as_consumed(&message);
/// }
/// client.commit_offsets_and_wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Staying in the group
///
/// The client serves its events only inside your calls. Call [`batch_poll`](Self::batch_poll),
/// [`events_poll`](Self::events_poll) or [`ping`](Self::ping) at least every `max.poll.interval.ms` (5 minutes by
/// default), or the group takes the partitions away.
///
/// # Commits
///
/// Nothing is committed on a timer. Stored offsets are committed when you ask, and on a pause, a resume, a revocation
/// and [`stop`](Self::stop). An idle partition's commit is not refreshed either, so it is up to you to store and commit
/// within the brokers' `offsets.retention.minutes`.
///
/// A commit that timed out is sent again before any later one, so that a delayed copy can't overwrite a newer offset. A
/// call waits up to 12 s for each answer from a broker.
///
/// # Stopping
///
/// End with [`stop`](Self::stop), after which every call returns at once. Dropping the client blocks for up to 5 s to
/// leave the group, and **commits none of the stored offsets**.
///
/// # Automatic reconnection
///
/// In two cases the client replaces its connection and joins the group again. Your pauses are kept.
///
/// - A topic gains partitions while a revocation waits for your next poll. A classic group then goes on without the
///   client, which reports its partitions as lost. This doesn't happen under KIP-848.
/// - A topic is deleted and recreated. The client first commits offset 0 for its partitions of that topic.
#[derive(derive_more::Debug)]
#[debug("Client {{ id: {id:?}, group: {:?}, .. }}", settings.group)]
pub struct Client {
    id: String,
    settings: Arc<ClientSettings>,
    polling: Polling,
    source: Source,
    queries: Receiver<OffsetQuery>,
    wakeup: Arc<Wakeup>,
    state: Mutex<State>,
}

impl Client {
    /// Starts the settings of a client in a consumer group.
    pub fn builder(consumer_group: impl Into<String>) -> ClientBuilder {
        ClientBuilder::new(consumer_group.into())
    }

    fn new(settings: Arc<ClientSettings>, polling: Polling, monitor: Monitor) -> Self {
        let wakeup = Arc::new(Wakeup::default());
        let (ask, queries) = crossbeam_channel::unbounded();
        let waker = Arc::clone(&wakeup);
        let source = Source::new(monitor, Some(Arc::clone(&settings.group)), move |query| {
            let _ = ask.send(query);
            waker.wake();
        });
        let id = format!("{:016x}", fastrand::u64(..));
        Self { id, settings, polling, source, queries, wakeup, state: Mutex::default() }
    }

    /// A random id, which stays the same through resets.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// librdkafka's name for the client, which changes on a reset. `None` once stopped. Like any
    /// call but [`id`](Self::id) and [`subscription_group`](Self::subscription_group), it connects.
    pub fn name(&self) -> Option<String> {
        self.with(|session| session.client.name()).ok()
    }

    /// The consumer group and the topics.
    pub fn subscription_group(&self) -> &SubscriptionGroup {
        &self.settings.group
    }

    /// What the last rebalance assigned and revoked.
    pub fn last_rebalance(&self) -> Rebalance {
        self.with(|session| session.last_rebalance.clone()).unwrap_or_default()
    }

    /// The partitions that this client owns.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.with(|session| session.assignment()).unwrap_or_default()
    }

    /// Whether the group took the assignment without asking. It stays true until the next one.
    pub fn assignment_lost(&self) -> bool {
        self.with(|session| session.is_lost()).unwrap_or(false)
    }

    /// Serves events, and then gathers messages in fair shares from the partitions that have any.
    ///
    /// The call returns as soon as it has `max_messages`, or has some messages and finds no more. It returns no
    /// messages after `max_wait_time`, after a rebalance or a reset, or when `breaker` returns true. `breaker` is
    /// called at least once in each [`tick_interval`](ClientBuilder::tick_interval).
    ///
    /// Errors that are not fatal go to the observers and the log, and the client carries on:
    ///
    /// - After `offset.out_of_range`, reading goes on from the [`initial_offset`](ClientBuilder::initial_offset), or
    ///   from the offset at which a truncated log diverges.
    /// - After `position.error`, the partition's start is looked up again.
    /// - A damaged batch holds its partition up, as in an app. The batch is fetched again each second, until it can be
    ///   read or you [`seek`](Self::seek) past it.
    /// - While the client is cut off from its coordinator and its session may have expired, polls return no messages.
    ///
    /// # Errors
    /// If the client is stopped, or has met a fatal error.
    pub fn batch_poll(&self, mut breaker: impl FnMut() -> bool) -> Result<Vec<Message>, CommandError> {
        let deadline = after(Instant::now(), self.polling.max_wait_time);
        let generation = |session: &Session| (session.serial, session.rebalances);
        let begun = self.with(|session| generation(session))?;
        loop {
            let broken = breaker();
            let tick = deadline.min(after(Instant::now(), self.polling.tick));
            let polled = self.wait_for(tick, |session| {
                if let Some(error) = &session.fatal {
                    Some(Err(error.clone()))
                } else if session.is_releasing() {
                    None
                } else if broken || generation(session) != begun {
                    Some(Ok(Vec::new()))
                } else {
                    Some(session.gather(self.polling.max_messages)).filter(|messages| !messages.is_empty()).map(Ok)
                }
            })?;
            self.source.emit(Event::EventsPolled { now: Now::system() });
            match polled {
                Some(messages) => return Ok(messages?),
                None if broken || Instant::now() >= deadline => return Ok(Vec::new()),
                None => {}
            }
        }
    }

    /// Serves errors, statistics, token refreshes and rebalances. Messages stay where they are.
    ///
    /// # Errors
    /// If the client is stopped, or has met a fatal error.
    pub fn events_poll(&self) -> Result<(), CommandError> {
        let fatal = self.wait_for(Instant::now(), |session| session.fatal.clone())?;
        self.source.emit(Event::EventsPolled { now: Now::system() });
        fatal.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Keeps the membership alive during a shutdown: serves events for a tick at most, and
    /// ignores errors.
    pub fn ping(&self) {
        let _ =
            self.wait_for(after(Instant::now(), self.polling.tick), |session| (!session.is_releasing()).then_some(()));
    }

    /// Sends a commit, and pauses a partition until it is resumed. Delivery then restarts at
    /// `restart_at`, or else right after the last message delivered.
    ///
    /// Unlike an app's pause, this one outlasts a revocation: the partition is still paused if it is assigned again.
    ///
    /// # Errors
    /// If the partition is not ours, the offset is negative, or the client is stopped.
    pub fn pause(&self, partition: &TopicPartition, restart_at: Option<Offset>) -> Result<(), CommandError> {
        if let Some(offset) = restart_at.filter(|offset| offset.get() < 0) {
            return Err(CommandError::Refused(format!("cannot restart {partition} at the negative offset {offset}")));
        }
        self.steer(partition, |session| {
            session.commit();
            session.paused.insert(partition.clone());
            session.client.set_fetch(partition.clone(), Some(false), None);
            if let Some(offset) = restart_at {
                session.seek(partition, &Commit::new(offset));
            }
        })?;
        self.source.emit(Event::Paused { partition, reason: PauseReason::User, now: Now::system() });
        Ok(())
    }

    /// Sends a commit, and ends a pause. A partition that has been revoked since flows if it
    /// comes back. It does nothing to one that wasn't paused.
    ///
    /// # Errors
    /// If the client is stopped.
    pub fn resume(&self, partition: &TopicPartition) -> Result<(), CommandError> {
        let resumed = self.with(|session| {
            let was_paused = session.paused.remove(partition);
            if was_paused {
                session.commit();
                session.client.set_fetch(partition.clone(), Some(true), None);
                session.client.sync(Instant::now());
            }
            was_paused
        })?;
        if resumed {
            self.source.emit(Event::Resumed { partition });
        }
        Ok(())
    }

    /// Moves a partition, and returns the offset that comes next. A seek commits nothing.
    ///
    /// # Errors
    /// If the partition is not ours, the offset is outside the log, the broker didn't answer, or
    /// the client is stopped. The partition then stays where it was.
    pub fn seek(&self, partition: &TopicPartition, target: impl Into<SeekTarget>) -> Result<Offset, CommandError> {
        self.steer(partition, |_| {})?;
        let mut resolver = PositionResolver::seek(target.into());
        let position = loop {
            let Lookup::InLog(target) = resolver.lookup() else { return Err(positions::no_offset().into()) };
            let found = self.ask(Request::Offsets(vec![(partition.clone(), target)]))?.of(partition)?;
            match resolver.offset_found(found.as_ref().map(LogPosition::from)) {
                Resolution::Pending => {}
                Resolution::At(position, _) => break position,
                Resolution::Bounds { wanted, start, end } => break within(partition, wanted, start, end)?,
                Resolution::Unanswered => return Err(timed_out("query for offsets").into()),
            }
        };
        self.steer(partition, |session| session.seek(partition, &position.into()))?;
        let offset = position.offset;
        self.source.emit(Event::Positioned { partition, offset, cause: PositionCause::Seek });
        Ok(offset)
    }

    /// The member's id and generation. [`GroupMetadata::as_bytes`] gives librdkafka's serialised form, for a
    /// transactional producer of your own.
    ///
    /// # Errors
    /// If the client is stopped.
    pub fn group_metadata(&self) -> Result<GroupMetadata, CommandError> {
        Ok(self.with(|session| session.client.group_metadata())??)
    }

    /// Closes the connection and forgets pauses and stored offsets. It waits up to 5 s to leave
    /// the group. The next call connects again.
    pub fn reset(&self) {
        let closed = self.disconnect(Instant::now() + CLOSE_TIMEOUT, false).is_some();
        if closed || !self.state.lock().stopped {
            self.source.emit(Event::Reset);
        }
    }

    /// Commits what is stored, leaves the group and closes, all within `timeout`. Returns whether
    /// the broker acknowledged both; true if there was no connection to close.
    pub fn stop(&self, timeout: Duration) -> bool {
        let (start, connected) = (Instant::now(), self.state.lock().session.is_some());
        let committed = !connected || self.commit_by(after(start, timeout / 2), |_| true).unwrap_or(false);
        self.disconnect(after(start, timeout), true).unwrap_or(true) && committed
    }

    /// Closes the connection, if there is one, and says whether the group was told.
    fn disconnect(&self, deadline: Instant, for_good: bool) -> Option<bool> {
        let mut state = self.state.lock();
        state.stopped |= for_good;
        state.resets += 1;
        let session = state.session.take();
        state.stale_requests =
            session.as_ref().map_or(state.stale_requests, |session| session.client.stale_requests(Instant::now()));
        drop(state);
        self.wakeup.wake();
        Some(session?.close(&self.wakeup, deadline, &self.source))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Session) -> T) -> Result<T, CommandError> {
        let mut state = self.state.lock();
        if state.stopped {
            return Err(CommandError::Stopped);
        }
        let State { session, resets, stale_requests, .. } = &mut *state;
        let session = match session {
            Some(session) => session,
            vacant => {
                let client = ClientCore::connect(&self.settings, &self.wakeup, *stale_requests)?;
                self.source.set_client_name(&client.name());
                vacant.insert(Box::new(Session::new(client, *resets, self.polling.initial_offset)))
            }
        };
        Ok(work(session))
    }

    /// Changes a partition that is ours.
    fn steer(&self, partition: &TopicPartition, change: impl FnOnce(&mut Session)) -> Result<(), CommandError> {
        self.with(|session| {
            session.owns(partition).then_some(()).ok_or_else(|| CommandError::NotOwner(partition.clone()))?;
            change(session);
            session.client.sync(Instant::now());
            Ok(())
        })?
    }

    fn ask(&self, request: Request) -> Result<Answers, CommandError> {
        let (serial, request) = self.with(|session| (session.serial, session.ask(request)))?;
        let answer = self.wait_for(Instant::now() + CALL_TIMEOUT, |session| {
            if session.serial == serial {
                session.take_answer(request).map(Ok)
            } else {
                Some(Err(KafkaError::new(ErrorCode::CLOSED, "the client was reset during the call")))
            }
        })?;
        Ok(answer.unwrap_or_else(|| Err(timed_out("query for offsets")))?)
    }

    /// Serves events until `look` finds something or the deadline passes. Other threads get the
    /// client in between, and may reset it: `look` is then shown the new session.
    fn wait_for<T>(
        &self,
        deadline: Instant,
        mut look: impl FnMut(&mut Session) -> Option<T>,
    ) -> Result<Option<T>, CommandError> {
        loop {
            let seen = self.wakeup.count();
            let (found, again) = self.with(|session| {
                self.queries.try_iter().for_each(|query| session.ask_for_observer(query));
                session.serve(&self.source);
                (look(session), session.deadline())
            })?;
            let now = Instant::now();
            if found.is_some() || now >= deadline {
                return Ok(found);
            }
            let wake = earliest([Some(deadline), again, Some(after(now, self.polling.tick))]);
            self.wakeup.wait(seen, wake.unwrap_or(deadline));
        }
    }
}

fn timed_out(what: &str) -> KafkaError {
    KafkaError::new(ErrorCode::TIMED_OUT, format!("the broker did not answer the {what}; check that it can be reached"))
}

impl Drop for Client {
    fn drop(&mut self) {
        self.disconnect(Instant::now() + CLOSE_TIMEOUT, true);
    }
}
