//! The engine together with its workers: all of a subscription group except its client.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Receiver;
use tokio::task::AbortHandle;

#[cfg(feature = "__driver")]
use crate::model::message::{Topic, TopicPartition};
use crate::model::protocol::{Action, Notice};
#[cfg(feature = "__driver")]
use crate::model::subscription::SubscriptionGroup;
use crate::model::time::Now;
use crate::processing::engine::{Engine, EngineSettings, Isolation};
#[cfg(feature = "__driver")]
use crate::processing::operator::PartitionHandle;
use crate::processing::workers::Workers;
use crate::routing::RouteSpec;
use crate::routing::handler::{Note, Services};
use crate::telemetry::events::{Event, Monitor, Phase, Source};
use crate::telemetry::run_error::RunError;
#[cfg(feature = "__driver")]
use crate::telemetry::status::{OutageStatus, PartitionStatus};

/// Notes are read in batches, so that when many jobs end together their lanes are refilled early.
const NOTES_AT_ONCE: usize = 16;

/// What a [`Machine`] is made from.
pub(crate) struct Parts<'a> {
    pub(crate) settings: EngineSettings,
    pub(crate) routes: &'a [Arc<RouteSpec>],
    pub(crate) services: Services,
    pub(crate) notes: Receiver<Note>,
    pub(crate) monitor: Monitor,
    pub(crate) workers: Workers,
    pub(crate) isolation: Isolation,
    pub(crate) seed: u64,
}

/// One subscription group's decisions and jobs, without a client.
///
/// Tell it what the client notices, and carry out what [`poll`](Self::poll) returns. Handlers run
/// as tasks on the runtime that it was made in. Dropping it cancels them, as a crash would.
pub struct Machine {
    engine: Engine,
    services: Arc<Services>,
    source: Source,
    notes: Receiver<Note>,
    workers: Workers,
    watch: AbortHandle,
}

impl Machine {
    pub(crate) fn new(
        Parts { settings, routes, services, notes, monitor, workers, isolation, seed }: Parts<'_>,
        now: Now,
    ) -> Self {
        let (mailbox, services) = (services.mailbox.clone(), Arc::new(services));
        let source =
            Source::new(monitor, Some(Arc::clone(&services.group)), move |query| mailbox.post(Note::Query(query)));
        let engine = Engine::new(settings, routes, Arc::clone(&services), source.clone(), isolation, seed, now);
        let watch = workers.watch_runtime(services.mailbox.clone());
        Self { engine, services, source, notes, workers, watch }
    }

    /// The consumer group and the topics that its client should subscribe to.
    #[cfg(feature = "__driver")]
    pub fn subscription_group(&self) -> &SubscriptionGroup {
        &self.services.group
    }

    /// Sets the name by which observers tell its client from others.
    pub fn set_client_name(&mut self, name: &str) {
        self.source.set_client_name(name);
    }

    /// Takes in something that the client has noticed.
    pub fn notify(&mut self, notice: Notice, now: Now) {
        self.engine.set_time(now);
        if let Notice::ClientReplaced { name } = &notice {
            // Under the old name, so that observers can drop what they keep by it.
            self.source.emit(Event::Reset);
            self.set_client_name(name);
        }
        self.engine.notify(notice);
    }

    /// Takes in what jobs have reported, starts what can start, and returns the next action.
    ///
    /// After `None`, call it again when the client has a notice, when the machine's `wake` is
    /// called, or at the [`deadline`](Self::deadline).
    pub fn poll(&mut self, now: Now) -> Option<Action> {
        self.engine.set_time(now);
        let mut waiting = self.notes.len();
        loop {
            for note in self.notes.try_iter().take(waiting.min(NOTES_AT_ONCE)) {
                self.engine.note(note);
            }
            waiting = waiting.saturating_sub(NOTES_AT_ONCE);
            let action = self.engine.poll();
            self.run_work();
            if action.is_some() || waiting == 0 {
                return action;
            }
        }
    }

    fn run_work(&mut self) {
        self.engine.take_work().for_each(|work| self.workers.run(work));
    }

    /// When to poll at the latest.
    pub fn deadline(&self) -> Option<Instant> {
        self.engine.deadline()
    }

    /// Makes the next poll commit, without waiting for the interval.
    #[cfg(feature = "__driver")]
    pub fn commit_now(&mut self) {
        self.engine.commit_now();
    }

    /// Makes the next poll do its periodic work: [`Event::EventsPolled`], stall checks and gauges. That
    /// work sets no deadline, so a caller that polls only at deadlines must ask for it.
    #[cfg(feature = "__driver")]
    pub fn pulse_now(&mut self) {
        self.engine.pulse_now();
    }

    #[cfg(feature = "__driver")]
    pub(crate) fn postpone_renewals(&mut self, until: Instant) {
        self.engine.postpone_renewals(until);
    }

    /// Asks it to finish its work and stay in the group.
    #[cfg(feature = "__driver")]
    pub fn quiet(&self) {
        self.services.mailbox.post(Note::Quiet);
    }

    /// Asks it to finish its work and leave. It ends with an [`Action::Close`].
    #[cfg(feature = "__driver")]
    pub fn stop(&self) {
        self.services.mailbox.post(Note::Stop);
    }

    /// Whether it is running, going quiet or stopping.
    pub fn phase(&self) -> Phase {
        self.engine.phase()
    }

    pub(crate) fn is_steered(&self) -> bool {
        self.engine.is_steered()
    }

    /// The partitions that it owns, as of the last poll.
    #[cfg(feature = "__driver")]
    pub fn partitions(&mut self) -> Vec<PartitionStatus> {
        self.engine.status().partitions
    }

    /// Its routes' outages.
    #[cfg(feature = "__driver")]
    pub fn outages(&mut self) -> Vec<OutageStatus> {
        self.engine.status().outages
    }

    /// The topics that its routes defer messages to.
    #[cfg(feature = "__driver")]
    pub fn deferral_topics(&self) -> Vec<Topic> {
        self.engine.deferral_topics()
    }

    /// An operator's commands for one partition.
    #[cfg(feature = "__driver")]
    pub fn partition(&self, partition: TopicPartition) -> PartitionHandle {
        PartitionHandle::new(partition, vec![(Arc::clone(&self.services.group), self.services.mailbox.clone())])
    }

    /// How much of the memory budget its messages take.
    #[cfg(feature = "__driver")]
    pub fn held_bytes(&self) -> usize {
        self.engine.held_bytes()
    }

    /// Ends it, once the [`Action::Close`] has been carried out.
    ///
    /// # Errors
    /// What made it stop, if that was an error, or else a last commit that failed.
    pub fn closed(mut self) -> Result<(), RunError> {
        self.engine.closed()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.watch.abort();
        // After a panic in the machine its state can't be trusted, and a second one would abort.
        if !std::thread::panicking() {
            self.engine.abort();
            self.run_work();
        }
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine")
            .field("group", &self.services.group)
            .field("phase", &self.phase())
            .finish_non_exhaustive()
    }
}
