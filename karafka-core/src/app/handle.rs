//! Watching and steering a running app.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::recent::{RecentError, RecentErrors};
use crate::events::Phase;
use crate::handler::{Mailbox, Note};
use crate::message::{Partition, Topic, TopicPartition};
use crate::operator::PartitionHandle;
use crate::outlet::KafkaOutlet;
use crate::producer::Producer;
use crate::reply::Reply;
use crate::run_error::RunError;
use crate::status::{GroupStatus, Health, PartitionState, PartitionStatus, Status};
use crate::subscription::SubscriptionGroup;
use crate::time::after;

/// A listener that takes longer than this to answer counts as stalled.
const STATUS_PATIENCE: Duration = Duration::from_secs(5);
/// How long after the shutdown timeout a listener is given up on.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Debug)]
struct Life {
    /// By subscription group.
    phases: Vec<Phase>,
    stop_by: Option<Instant>,
    error: Option<RunError>,
    /// The listeners have ended, and the producer is closed.
    ended: bool,
}

struct Shared {
    groups: Vec<(Arc<SubscriptionGroup>, Mailbox)>,
    outlet: Arc<KafkaOutlet>,
    producer: Producer,
    shutdown_timeout: Duration,
    life: watch::Sender<Life>,
    errors: Arc<RecentErrors>,
    #[cfg(feature = "http")]
    started: Instant,
}

/// Watches and steers a running app. Cheap to clone, and harmless to keep after it has stopped.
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
    pub(super) fn new(
        groups: Vec<(Arc<SubscriptionGroup>, Mailbox)>,
        outlet: Arc<KafkaOutlet>,
        shutdown_timeout: Duration,
        errors: Arc<RecentErrors>,
    ) -> Self {
        let life = watch::Sender::new(Life {
            phases: vec![Phase::Running; groups.len()],
            stop_by: None,
            error: None,
            ended: false,
        });
        Self(Arc::new(Shared {
            groups,
            producer: outlet.producer(),
            outlet,
            shutdown_timeout,
            life,
            errors,
            #[cfg(feature = "http")]
            started: Instant::now(),
        }))
    }

    /// The app's producer. Sends fail once the app has stopped.
    pub fn producer(&self) -> &Producer {
        &self.0.producer
    }

    /// An operator's commands for a partition.
    pub fn partition(&self, topic: impl Into<Topic>, partition: impl Into<Partition>) -> PartitionHandle {
        PartitionHandle::new(TopicPartition::new(topic, partition), self.0.groups.clone())
    }

    /// How far the app is through its life.
    pub fn phase(&self) -> Phase {
        let life = self.0.life.borrow();
        match life.stop_by {
            _ if life.ended => Phase::Stopped,
            Some(_) => Phase::Stopping,
            None => life.phases.iter().copied().min().unwrap_or(Phase::Running),
        }
    }

    /// Finishes and commits what is running, and then stays in the group without working, so
    /// that a deploy can drain a process before it causes a rebalance. There is no way back.
    pub fn quiet(&self) {
        self.0.life.send_modify(|life| life.phases.iter_mut().for_each(|phase| *phase = Phase::Quieting.max(*phase)));
        self.0.groups.iter().for_each(|(_, mailbox)| mailbox.post(Note::Quiet));
    }

    /// Begins to stop. [`stopped`](Self::stopped) says when it has, and how.
    pub fn stop(&self) {
        let deadline = after(Instant::now(), self.0.shutdown_timeout);
        if self.0.life.send_if_modified(|life| life.stop_by.is_none() && life.stop_by.replace(deadline).is_none()) {
            self.0.groups.iter().for_each(|(_, mailbox)| mailbox.post(Note::Stop));
        }
    }

    /// Waits until the app has stopped, whether it was asked to or met a fatal error.
    ///
    /// # Errors
    /// The fatal error; that records were dropped unacknowledged; or that the last commit failed, so
    /// that work will be repeated.
    pub async fn stopped(&self) -> Result<(), RunError> {
        let mut life = self.0.life.subscribe();
        let stop_by = life.wait_for(|life| life.stop_by.is_some()).await.ok().and_then(|life| life.stop_by);
        let deadline = after(stop_by.unwrap_or_else(Instant::now), GRACE);
        let ended = tokio::time::timeout_at(deadline.into(), life.wait_for(|life| life.ended)).await.is_ok();
        let hung = || {
            RunError::System(
                "a listener did not stop in time: an observer, a filter or a key function may be blocking it".into(),
            )
        };
        self.0.life.borrow().error.clone().or_else(|| (!ended).then(hung)).map_or(Ok(()), Err)
    }

    /// What each partition is doing, and what holds it back.
    pub async fn status(&self) -> Status {
        self.examine().await.0
    }

    /// Whether the app should be restarted, and whether it is working.
    pub async fn health(&self) -> Health {
        self.examine().await.1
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
    pub(crate) async fn examine(&self) -> (Status, Health) {
        let (mut dead, mut problems, mut stalled) = (Vec::new(), Vec::new(), Vec::new());
        let (mut partitions, mut unresponsive) = (Vec::new(), Vec::new());
        for (name, answer) in self.ask_listeners().await {
            let Some(group) = answer else {
                dead.push(format!("the listener of {name} has not answered for {STATUS_PATIENCE:?}"));
                unresponsive.push(name);
                continue;
            };
            problems.extend(group.problems.iter().map(|problem| format!("{name}: {problem}")));
            stalled.extend(group.stalled);
            for hung in group.partitions.iter().filter(|partition| partition.state == PartitionState::Hung) {
                let call =
                    hung.blocker.as_ref().map(|call| format!(" at offset {}, for {:.0?}", call.offset, call.age));
                dead.push(format!("a handler of {} is hung{}", hung.partition, call.unwrap_or_default()));
            }
            partitions.extend(group.partitions);
        }
        let (phase, mut unready) = (self.phase(), [problems.clone(), first_few(stalled, "are stalled")].concat());
        let held_up = first_few(partitions.iter().filter_map(held_up).collect(), "are held up");
        match phase {
            Phase::Running => {}
            Phase::Stopped => dead.push("the app has stopped".into()),
            Phase::Stopping => unready.push("the app is stopping".into()),
            Phase::Quieting | Phase::Quiet => unready.push("the app is quiet".into()),
        }
        let ready = unready.is_empty() && phase == Phase::Running;
        let health = Health { live: dead.is_empty(), ready, problems: [dead, unready, held_up].concat() };
        (Status { phase, partitions, unresponsive, problems }, health)
    }

    /// Each listener's name, with its answer if it gives one in time. One that has ended is left out.
    async fn ask_listeners(&self) -> Vec<(String, Option<GroupStatus>)> {
        let ask = |(group, mailbox): &(Arc<SubscriptionGroup>, Mailbox)| {
            let (replier, reply) = Reply::channel();
            mailbox.post(Note::Status(replier));
            (format!("{}/{}", group.consumer_group(), group.name()), reply)
        };
        let asked: Vec<_> = self.0.groups.iter().map(ask).collect();
        let (deadline, mut answers) = (tokio::time::Instant::now() + STATUS_PATIENCE, Vec::new());
        for (name, reply) in asked {
            match tokio::time::timeout_at(deadline, reply).await {
                Ok(answer) => answers.extend(answer.ok().map(|answer| (name, Some(answer)))),
                Err(_) => answers.push((name, None)),
            }
        }
        answers
    }

    /// One subscription group that stops takes the others with it.
    pub(super) fn phase_changed(&self, index: usize, phase: Phase) {
        self.0.life.send_modify(|life| life.phases[index] = phase);
        if phase >= Phase::Stopping {
            self.stop();
        }
    }

    /// The last listener to end closes the producer.
    pub(super) fn listener_ended(&self, index: usize, result: Result<(), RunError>) {
        self.stop();
        let mut close_by = None;
        self.0.life.send_modify(|life| {
            life.phases[index] = Phase::Stopped;
            life.error = life.error.take().into_iter().chain(result.err()).reduce(RunError::and);
            close_by = life.stop_by.filter(|_| life.phases.iter().all(|phase| *phase == Phase::Stopped));
        });
        if let Some(deadline) = close_by {
            let dropped = self.0.outlet.close(deadline).err().map(RunError::Kafka);
            self.0.life.send_modify(|life| {
                life.error = life.error.take().into_iter().chain(dropped).reduce(RunError::and);
                life.ended = true;
            });
        }
    }
}

/// Says so if a partition has work that it can't get on with, though it can reach its messages.
fn held_up(status: &PartitionStatus) -> Option<String> {
    const FAILING_FOR_LONG: Duration = Duration::from_secs(60);
    let (partition, blocker) = (&status.partition, status.blocker.as_ref());
    let at = blocker.map(|blocker| format!(" at offset {}", blocker.offset)).unwrap_or_default();
    let cause = blocker.and_then(|blocker| blocker.error.as_deref()).or(status.error.as_deref());
    match status.state {
        PartitionState::Stuck => Some(format!("{partition} is stuck{at}: {}", cause?)),
        PartitionState::Retrying if blocker?.age >= FAILING_FOR_LONG => {
            Some(format!("{partition} has been waiting{at} for {:.0?}: {}", blocker?.age, cause?))
        }
        _ => None,
    }
}

/// One cause may befall a thousand partitions.
fn first_few(mut problems: Vec<String>, what: &str) -> Vec<String> {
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
