//! Monitoring and controlling a running app.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

#[cfg(feature = "http")]
use super::App;
use super::producer::AppProducer;
use super::recent_errors::{RecentError, RecentErrors};
use super::tasks::Tasks;
use crate::model::failure::Failure;
use crate::model::message::{Partition, Topic, TopicPartition};
use crate::model::reply::Reply;
use crate::model::subscription::SubscriptionGroup;
use crate::model::time::after;
use crate::processing::operator::PartitionHandle;
use crate::producer::Producer;
use crate::routing::handler::{Mailbox, Note};
use crate::telemetry::events::{Phase, one_line};
use crate::telemetry::run_error::RunError;
use crate::telemetry::status::{GroupStatus, Health, PartitionState, PartitionStatus, Snapshot, Status};
#[cfg(feature = "fleet")]
use {super::fleet::Member, crate::fleet::report::DeadLetterReport, crate::routing::steering::Steering};

/// A listener that takes longer than this to answer counts as stalled.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// How long after the shutdown timeout `stopped` still waits for a listener.
const STOP_GRACE: Duration = Duration::from_millis(500);
/// The most of the shutdown timeout that is kept for the producer, after the tasks.
const TIME_TO_FLUSH: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Lifecycle {
    /// By subscription group.
    phases: Vec<Phase>,
    stop_by: Option<Instant>,
    error: Option<RunError>,
    /// The listeners have ended, and the producer is closed.
    ended: bool,
}

/// What a handle is made from, besides the listeners' mailboxes.
pub(super) struct HandleParts {
    pub(super) backend: AppProducer,
    pub(super) tasks: Tasks,
    pub(super) shutdown_timeout: Duration,
    pub(super) errors: Arc<RecentErrors>,
    #[cfg(feature = "fleet")]
    pub(super) member: Arc<Member>,
    #[cfg(feature = "http")]
    pub(super) app: App,
}

struct Shared {
    groups: Vec<(Arc<SubscriptionGroup>, Mailbox)>,
    backend: AppProducer,
    tasks: Tasks,
    producer: Producer,
    shutdown_timeout: Duration,
    lifecycle: watch::Sender<Lifecycle>,
    errors: Arc<RecentErrors>,
    #[cfg(feature = "fleet")]
    member: Arc<Member>,
    /// For the console. It holds the handlers' state, so it goes when the app has stopped.
    #[cfg(feature = "http")]
    app: parking_lot::Mutex<Option<Arc<App>>>,
    #[cfg(feature = "http")]
    started: Instant,
}

/// Monitors and controls a running app. Cheap to clone, and harmless to keep after it has stopped.
///
/// A handle knows only this process, even if the app is part of a fleet.
///
/// ```
/// use karafka_core::{App, BoxError};
///
/// async fn serve(app: App) -> Result<(), BoxError> {
///     let running = app.start().await?;
///     let handle = running.handle();
///     for partition in handle.status().await.partitions {
///         println!("{}: {:?}, lag {:?}", partition.partition, partition.state, partition.lag);
///     }
///     Ok(running.stop().await?)
/// }
/// ```
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

impl Handle {
    /// An app without listeners has one thread that stands in for them.
    pub(super) fn new(groups: Vec<(Arc<SubscriptionGroup>, Mailbox)>, parts: HandleParts) -> Self {
        let phases = vec![Phase::Running; groups.len().max(1)];
        Self(Arc::new(Shared {
            groups,
            producer: parts.backend.producer(),
            backend: parts.backend,
            tasks: parts.tasks,
            shutdown_timeout: parts.shutdown_timeout,
            lifecycle: watch::Sender::new(Lifecycle { phases, stop_by: None, error: None, ended: false }),
            errors: parts.errors,
            #[cfg(feature = "fleet")]
            member: parts.member,
            #[cfg(feature = "http")]
            app: Some(Arc::new(parts.app)).into(),
            #[cfg(feature = "http")]
            started: Instant::now(),
        }))
    }

    /// The app's producer. Sends fail once the app has stopped, unless it is a [shared](crate::AppBuilder::producer) one.
    pub fn producer(&self) -> &Producer {
        &self.0.producer
    }

    /// An operator's commands for a partition.
    pub fn partition(&self, topic: impl Into<Topic>, partition: impl Into<Partition>) -> PartitionHandle {
        PartitionHandle::new(TopicPartition::new(topic, partition), self.0.groups.clone())
    }

    /// The app's lifecycle phase.
    pub fn phase(&self) -> Phase {
        let state = self.0.lifecycle.borrow();
        match state.stop_by {
            _ if state.ended => Phase::Stopped,
            Some(_) => Phase::Stopping,
            None => state.phases.iter().copied().min().unwrap_or(Phase::Running),
        }
    }

    /// Finishes and commits what is running, and then stays in the group without working, so that a deploy can drain a
    /// process before it causes a rebalance. A quiet app can't resume.
    ///
    /// The app finishes its running jobs, runs the `shutdown` hooks and commits, with no deadline. It keeps its
    /// partitions. The only way back to work is a stop and a new start.
    pub fn quiet(&self) {
        self.0.lifecycle.send_modify(|state| state.phases.iter_mut().for_each(|it| *it = Phase::Quieting.max(*it)));
        self.0.groups.iter().for_each(|(_, mailbox)| mailbox.post(Note::Quiet));
    }

    /// Begins a graceful stop. [`stopped`](Self::stopped) waits for it, and returns its outcome.
    ///
    /// A stop takes the [steps of a revocation](crate::App#rebalances) for every partition, with the `shutdown` hook in
    /// place of `revoked`. The app then leaves the group, waits for your [tasks](crate::Running::spawn) and flushes the
    /// producer, all within [`shutdown_timeout`](crate::AppBuilder::shutdown_timeout). A fatal error in any
    /// subscription group stops the whole app in the same way.
    ///
    /// A stop doesn't wait for a backoff, a pause, a filter, a fuller batch or `start_from`. It does wait for a dead
    /// letter or a deferred message that is being sent. Records that are still unacknowledged at the deadline are
    /// dropped, and the stop returns an error.
    pub fn stop(&self) {
        let deadline = after(Instant::now(), self.0.shutdown_timeout);
        let begin = |state: &mut Lifecycle| state.stop_by.is_none() && state.stop_by.replace(deadline).is_none();
        if self.0.lifecycle.send_if_modified(begin) {
            self.0.groups.iter().for_each(|(_, mailbox)| mailbox.post(Note::Stop));
        }
    }

    /// Completes when a stop has begun, for whatever reason.
    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut state = self.0.lifecycle.subscribe();
        async move { _ = state.wait_for(|state| state.stop_by.is_some()).await }
    }

    pub(crate) fn spawn(&self, name: String, task: impl Future<Output = Result<(), Failure>> + Send + 'static) {
        let app = self.clone();
        self.0.tasks.spawn(name, task, move |error| {
            tracing::error!(target: "karafka", "{}; the app stops", one_line(&error.to_string()));
            app.record(Err(error));
            app.stop();
        });
    }

    fn record(&self, result: Result<(), RunError>) {
        let add = |state: &mut Lifecycle| {
            state.error = state.error.take().into_iter().chain(result.err()).reduce(RunError::and)
        };
        self.0.lifecycle.send_modify(add);
    }

    /// Waits until the app has stopped, whether it was asked to or met a fatal error.
    ///
    /// # Errors
    /// The fatal error, if there was one. It also fails if unacknowledged records were dropped, or if the last commit
    /// failed and work will be repeated.
    pub async fn stopped(&self) -> Result<(), RunError> {
        let mut state = self.0.lifecycle.subscribe();
        let stop_by = state.wait_for(|state| state.stop_by.is_some()).await.ok().and_then(|state| state.stop_by);
        let deadline = after(stop_by.unwrap_or_else(Instant::now), STOP_GRACE);
        let ended = tokio::time::timeout_at(deadline.into(), state.wait_for(|state| state.ended)).await.is_ok();
        let hung = || {
            RunError::System(
                "a listener did not stop in time: an observer, a filter or a key function may be blocking it".into(),
            )
        };
        self.0.lifecycle.borrow().error.clone().or_else(|| (!ended).then(hung)).map_or(Ok(()), Err)
    }

    /// What each partition is doing, and what holds it back.
    ///
    /// ```
    /// use karafka_core::{CommandError, Handle, PartitionState};
    ///
    /// /// Sends every message that is stuck to its dead letter queue.
    /// async fn unblock(handle: &Handle) -> Result<(), CommandError> {
    ///     for status in handle.status().await.partitions {
    ///         if let (PartitionState::Stuck, Some(blocker)) = (status.state, status.blocker) {
    ///             let partition = handle.partition(status.partition.topic(), status.partition.partition());
    ///             partition.in_group(&status.consumer_group).dead_letter(blocker.offset).await?;
    ///         }
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub async fn status(&self) -> Status {
        self.snapshot().await.status
    }

    /// Whether the app should be restarted, and whether it is working.
    ///
    /// # Stalls
    /// Whatever keeps a route from its messages is among [`Health::problems`] for as long as it lasts, with its cause.
    /// It also shows in the [status](Self::status):
    ///
    /// | Cause | In the status | Ready |
    /// |---|---|---|
    /// | No broker answers, or the group hasn't been joined | `problems` | no |
    /// | A topic is missing, or may not be read | `problems` | no |
    /// | A partition's fetches are refused, or its leader has been silent for 4 s | `Stalled`, with an `error` | no |
    /// | The [session may have expired](crate::App#a-member-that-is-cut-off) | `Stalled`, with an `error` | no |
    /// | A partition has had work for 30 s, and nothing was done about it | `Stalled`, with an `error` | no |
    /// | A partition has been finding its position for 5 s | `Positioning`, with an `error` | no |
    /// | A message is stuck, or has been waiting for a retry for a minute | `blocker` | yes |
    /// | A route has an outage | `outages` | yes |
    ///
    /// A transaction that doesn't begin is an example of work that nothing is done about. An idle partition's leader is
    /// asked every 5 s, so a silent leader shows within 10 s.
    ///
    /// A failing message leaves the app ready, so that the message can't hold up the deploy of its own fix.
    pub async fn health(&self) -> Health {
        self.snapshot().await.health
    }

    /// The latest 25 errors of each kind, newest first, with repeats folded into one.
    pub fn recent_errors(&self) -> Vec<RecentError> {
        self.0.errors.list()
    }

    #[cfg(feature = "http")]
    pub(crate) fn started(&self) -> Instant {
        self.0.started
    }

    /// The status and the health from one answer of each listener, so that they agree.
    pub(crate) async fn snapshot(&self) -> Snapshot {
        let (waits, fleet_problems) = self.fleet_problems();
        let mut routes = Vec::new();
        let (mut dead, mut problems, mut stalled) = (Vec::new(), Vec::new(), Vec::new());
        let (mut partitions, mut outages, mut unresponsive) = (Vec::new(), Vec::new(), Vec::new());
        for (name, answer) in self.ask_listeners().await {
            let Some(group) = answer else {
                dead.push(format!("the listener of {name} has not answered for {STATUS_TIMEOUT:?}"));
                unresponsive.push(name);
                continue;
            };
            problems.extend(group.problems.iter().map(|problem| format!("{name}: {problem}")));
            stalled.extend(group.stalled);
            routes.extend(group.routes);
            outages.extend(group.outages);
            dead.extend(group.partitions.iter().filter_map(PartitionStatus::describe_hang));
            partitions.extend(group.partitions);
        }
        if let Some(waits) = waits {
            problems = vec![waits];
        }
        let (phase, mut unready) = (self.phase(), [problems.clone(), truncated(stalled, "are stalled")].concat());
        let blocked = truncated(partitions.iter().filter_map(blocked).collect(), "are held up");
        match phase {
            Phase::Running => {}
            Phase::Stopped => dead.push("the app has stopped".into()),
            Phase::Stopping => unready.push("the app is stopping".into()),
            Phase::Quieting | Phase::Quiet => unready.push("the app is quiet".into()),
        }
        let ready = unready.is_empty() && phase == Phase::Running;
        let down = outages.iter().map(ToString::to_string).collect();
        let live = dead.is_empty();
        let health = Health { live, ready, problems: [dead, unready, down, blocked, fleet_problems].concat() };
        Snapshot { status: Status { phase, partitions, outages, unresponsive, problems }, health, routes }
    }

    /// Why the app waits for its fleet's topic, or else what is wrong with that.
    fn fleet_problems(&self) -> (Option<String>, Vec<String>) {
        #[cfg(feature = "fleet")]
        return self
            .0
            .member
            .reason_to_wait()
            .map_or_else(|| (None, self.0.member.problems()), |why| (Some(why), Vec::new()));
        #[cfg(not(feature = "fleet"))]
        Default::default()
    }

    /// Each listener's name, with its status if it answers in time. Listeners that have ended are left out.
    async fn ask_listeners(&self) -> Vec<(String, Option<GroupStatus>)> {
        let ask = |(group, mailbox): &(Arc<SubscriptionGroup>, Mailbox)| {
            let (replier, reply) = Reply::channel();
            mailbox.post(Note::Status(replier));
            (format!("{}/{}", group.consumer_group(), group.name()), reply)
        };
        let asked: Vec<_> = self.0.groups.iter().map(ask).collect();
        let (deadline, mut answers) = (tokio::time::Instant::now() + STATUS_TIMEOUT, Vec::new());
        for (name, reply) in asked {
            match tokio::time::timeout_at(deadline, reply).await {
                Ok(answer) => answers.extend(answer.ok().map(|answer| (name, Some(answer)))),
                Err(_) => answers.push((name, None)),
            }
        }
        answers
    }

    /// When one subscription group stops, the whole app stops.
    pub(super) fn phase_changed(&self, index: usize, phase: Phase) {
        self.0.lifecycle.send_modify(|state| state.phases[index] = phase);
        if phase >= Phase::Stopping {
            self.stop();
        }
    }

    /// The last listener to end waits for the tasks, and closes the producer.
    pub(super) fn listener_ended(&self, index: usize, result: Result<(), RunError>) {
        self.stop();
        self.record(result);
        let mut close_by = None;
        self.0.lifecycle.send_modify(|state| {
            state.phases[index] = Phase::Stopped;
            close_by = state.stop_by.filter(|_| state.phases.iter().all(|phase| *phase == Phase::Stopped));
        });
        if let Some(deadline) = close_by {
            self.record(self.0.tasks.join(deadline - (self.0.shutdown_timeout / 10).min(TIME_TO_FLUSH)));
            self.record(self.0.backend.stop(deadline).map_err(RunError::Kafka));
            #[cfg(feature = "fleet")]
            self.0.member.leave(deadline);
            #[cfg(feature = "http")]
            {
                let app = self.0.app.lock().take();
                // The handlers' state may panic in its drop.
                _ = Failure::catch(|| drop(app));
            }
            self.0.lifecycle.send_modify(|state| state.ended = true);
        }
    }
}

#[cfg(feature = "fleet")]
impl Handle {
    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.0.member
    }

    /// `None` once it has stopped.
    #[cfg(feature = "http")]
    pub(crate) fn app(&self) -> Option<Arc<App>> {
        self.0.app.lock().clone()
    }

    /// Gives each listener the stored pauses and limits of its consumer group.
    pub(super) fn steer(&self, of_group: impl Fn(&str) -> Steering) {
        let steer = |(group, mailbox): &(Arc<SubscriptionGroup>, Mailbox)| {
            mailbox.post(Note::Steer(Arc::new(of_group(group.consumer_group()))));
        };
        self.0.groups.iter().for_each(steer);
    }

    pub(super) fn recent_dead_letters(&self) -> Vec<DeadLetterReport> {
        self.0.errors.dead_letters()
    }
}

/// Describes a partition that is blocked by a message: one that is stuck, or has been retried for a long time.
fn blocked(status: &PartitionStatus) -> Option<String> {
    const REPORT_RETRIES_AFTER: Duration = Duration::from_secs(60);
    let (partition, blocker) = (&status.partition, status.blocker.as_ref());
    let at = blocker.map(|blocker| format!(" at offset {}", blocker.offset)).unwrap_or_default();
    let cause = blocker.and_then(|blocker| blocker.error.as_deref()).or(status.error.as_deref());
    match status.state {
        PartitionState::Stuck => Some(format!("{partition} is stuck{at}: {}", cause?)),
        PartitionState::Retrying if blocker?.age >= REPORT_RETRIES_AFTER => {
            Some(format!("{partition} has been waiting{at} for {:.0?}: {}", blocker?.age, cause?))
        }
        _ => None,
    }
}

/// Shortens a list of problems, because one outage can affect thousands of partitions.
fn truncated(mut problems: Vec<String>, what: &str) -> Vec<String> {
    const SHOWN: usize = 5;
    let more = problems.drain(SHOWN.min(problems.len())..).count();
    problems.extend((more > 0).then(|| format!("{more} more partitions {what}")));
    problems
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("phase", &self.phase()).finish_non_exhaustive()
    }
}
