//! The thread of one subscription group. It carries notices from the client to the machine and
//! actions back, and never waits for a handler or a broker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::client::{Client, Connection};
use crate::doorbell::Doorbell;
use crate::error::CommandError;
use crate::events::Phase;
use crate::machine::Machine;
use crate::message::Commit;
use crate::protocol::{Action, Notice};
use crate::run_error::RunError;
use crate::time::{Now, earliest};

/// After this many drains the client's events are served again, however much there is to read.
const DRAINS_PER_ROUND: usize = 32;
/// The longest sleep. Serving events is also what keeps the membership alive.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(super) struct Listener {
    pub(super) client: Client,
    pub(super) machine: Machine,
    pub(super) doorbell: Arc<Doorbell>,
}

enum Next {
    Go,
    Sleep(Instant),
    /// The connection is to be replaced.
    Renew,
    Close(Instant),
}

impl Listener {
    /// Runs until the machine has stopped. `on_phase` hears of each phase before the last.
    pub(super) fn run(mut self, on_phase: impl Fn(Phase)) -> Result<(), RunError> {
        let mut phase = Phase::Running;
        loop {
            let seen = self.doorbell.rings();
            let next =
                self.client.with_connection(|connection| round(connection, &mut self.machine)).map_err(unusable)?;
            if phase != self.machine.phase() {
                phase = self.machine.phase();
                on_phase(phase);
            }
            match next {
                Next::Go => {}
                Next::Sleep(until) => self.doorbell.wait(seen, until),
                Next::Renew => {
                    self.client.reset();
                    let name = self.client.with_connection(|connection| connection.name()).map_err(unusable)?;
                    self.machine.client_replaced(&name);
                }
                Next::Close(deadline) => {
                    self.client.disconnect(deadline, true);
                    return self.machine.closed();
                }
            }
        }
    }
}

pub(super) fn unusable(error: CommandError) -> RunError {
    match error {
        CommandError::Kafka(error) => error.during("cannot make a consumer").into(),
        other => RunError::System(other.to_string()),
    }
}

fn round(connection: &mut Connection, machine: &mut Machine) -> Next {
    let now = Now::system();
    while let Some(notice) = connection.poll() {
        machine.notify(notice, now);
    }
    let mut drains = 0;
    while drains < DRAINS_PER_ROUND
        && let Some(action) = machine.poll(Now::system())
    {
        match action {
            Action::Fetch { partition, from, epoch } => {
                connection.fetch(&partition, Some(&Commit::new(from).with_leader_epoch(epoch)));
            }
            Action::Pause { partition } => connection.pause(&partition),
            Action::Drain { partition, max_messages, max_bytes } => {
                machine.drained(connection.drain(&partition, max_messages, max_bytes));
                drains += 1;
            }
            Action::FindCommitted { request, partitions } => connection.find_committed(request.0, &partitions),
            Action::FindOffsets { request, targets } => connection.find_offsets(request.0, &targets),
            Action::Commit { request, commits } => connection.commit(request.0, &commits),
            Action::Identify { request } => {
                machine.notify(Notice::Identified { request, result: connection.identity() }, Now::system());
            }
            Action::Release => connection.release(),
            Action::Close { deadline } => {
                connection.look_back(deadline).into_iter().for_each(|notice| machine.notify(notice, Now::system()));
                return Next::Close(deadline);
            }
        }
    }
    if let Some(notices) = connection.retire() {
        notices.into_iter().for_each(|notice| machine.notify(notice, Now::system()));
        return Next::Renew;
    }
    let now = Instant::now();
    let wake = earliest([connection.sync(now), machine.deadline()]);
    if drains == DRAINS_PER_ROUND {
        Next::Go
    } else {
        Next::Sleep(wake.unwrap_or(now + LONGEST_SLEEP).min(now + LONGEST_SLEEP))
    }
}
