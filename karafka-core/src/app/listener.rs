//! The loop of one subscription group. It carries notices from the client to the machine and
//! actions back, and never waits for a handler or a broker.

use std::time::{Duration, Instant};

use crate::kafka::client::{ClientCore, ConsumerBackend};
use crate::model::protocol::{Action, Notice};
use crate::model::time::{Now, earliest};
use crate::model::wakeup::Wakeup;
use crate::processing::machine::Machine;
use crate::telemetry::events::Phase;
use crate::telemetry::run_error::RunError;

/// After this many drains the client's events are served again, however much there is to read.
const DRAINS_PER_TURN: usize = 32;
/// The longest sleep. Polling is also what keeps the membership alive.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// A subscription group's client and machine. A thread runs it on librdkafka, and the simulator on a model.
#[derive(Debug)]
pub struct Listener<B> {
    client: ClientCore<B>,
    machine: Machine,
    /// Set once the machine has asked the client to close.
    close_by: Option<Instant>,
}

/// What follows a [`Listener::turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// Another turn, when the backend or a job wakes the listener, or at this time.
    TurnAt(Option<Instant>),
    /// [`Listener::finish`].
    Finish,
}

/// Runs a machine without a client until it knows the stored pauses. Returns false if it has stopped first.
pub(super) fn await_pauses(machine: &mut Machine, wakeup: &Wakeup, on_phase: &dyn Fn(Phase)) -> bool {
    loop {
        let (seen, before) = (wakeup.count(), machine.phase());
        // Without partitions, closing is all that it can ask for.
        let has_stopped = machine.poll(Now::system()).is_some();
        if machine.phase() != before {
            on_phase(machine.phase());
        }
        if has_stopped || machine.is_steered() {
            return !has_stopped;
        }
        wakeup.wait(seen, Instant::now() + LONGEST_SLEEP);
    }
}

impl<B: ConsumerBackend> Listener<B> {
    pub(crate) fn new(client: ClientCore<B>, mut machine: Machine) -> Self {
        machine.set_client_name(&client.name());
        Self { client, machine, close_by: None }
    }

    /// Runs until the machine has stopped. `on_phase` hears of each phase before the last.
    pub(super) fn run(mut self, wakeup: &Wakeup, on_phase: impl Fn(Phase)) -> Result<(), RunError> {
        let mut phase = Phase::Running;
        loop {
            let seen = wakeup.count();
            let next = self.turn(Now::system);
            if phase != self.machine.phase() {
                phase = self.machine.phase();
                on_phase(phase);
            }
            let Next::TurnAt(wake) = next else { return self.finish() };
            let now = Instant::now();
            if wake.is_none_or(|wake| wake > now) {
                wakeup.wait(seen, wake.unwrap_or(now + LONGEST_SLEEP).min(now + LONGEST_SLEEP));
            }
        }
    }

    /// Does all that can be done without waiting.
    pub fn turn(&mut self, clock: impl Fn() -> Now) -> Next {
        let (client, machine, mut now) = (&mut self.client, &mut self.machine, clock());
        while let Some(notice) = client.poll(now.instant()) {
            match notice {
                Notice::Closed { .. } => return Next::Finish,
                notice => machine.notify(notice, now),
            }
        }
        let mut drains = 0;
        while self.close_by.is_none() {
            now = clock();
            let Some(action) = machine.poll(now) else { break };
            match action {
                Action::Drain { .. } => drains += 1,
                Action::Close { deadline } => self.close_by = Some(deadline),
                _ => {}
            }
            client.execute(action, now.instant()).into_iter().for_each(|notice| machine.notify(notice, now));
            if self.close_by.is_some() || drains == DRAINS_PER_TURN {
                client.sync(now.instant());
                return Next::TurnAt(Some(now.instant()));
            }
        }
        client.sync(now.instant());
        Next::TurnAt(earliest([client.deadline(now.instant()), machine.deadline().filter(|_| self.close_by.is_none())]))
    }

    /// Frees the client, and says how the run went.
    ///
    /// # Errors
    /// As [`Machine::closed`].
    pub fn finish(self) -> Result<(), RunError> {
        self.client.destroy(self.close_by.unwrap_or_else(Instant::now));
        self.machine.closed()
    }

    /// The decisions and the jobs.
    #[cfg(feature = "__driver")]
    pub fn machine(&mut self) -> &mut Machine {
        &mut self.machine
    }

    /// The library below the client.
    #[cfg(feature = "__driver")]
    pub fn backend(&mut self) -> &mut B {
        self.client.backend_mut()
    }

    /// Makes the next turn look at the cluster's topics, without waiting for the interval.
    #[cfg(feature = "__driver")]
    pub fn expire_metadata(&mut self, now: Instant) {
        self.client.expire_metadata(now);
    }

    /// Puts off the routine renewals of commits and looks at topics, for a cluster in which nothing expires or changes.
    #[cfg(feature = "__driver")]
    pub fn postpone_upkeep(&mut self, until: Instant) {
        self.client.postpone_metadata(until);
        self.machine.postpone_renewals(until);
    }
}
