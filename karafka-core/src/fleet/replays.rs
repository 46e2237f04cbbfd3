//! The replays that a process runs for the console, so that it can report them and stop them.

use parking_lot::Mutex;
use tokio::sync::watch;

use super::control::{Answer, Code};
use super::report::{ReplayReport, ReplayState};
use super::values::Id;

const ENDED_KEPT: usize = 5;

/// A replay writes its progress here, and stops once somebody has set its state to `Stopping`.
pub(crate) type ReplayHandle = watch::Sender<ReplayReport>;

#[derive(Default)]
pub(crate) struct Replays(Mutex<Vec<ReplayHandle>>);

impl Replays {
    /// `None` if a replay of that route is running here. The lock in Kafka might refuse both.
    pub(crate) fn add(&self, report: ReplayReport) -> Option<ReplayHandle> {
        let mut replays = self.0.lock();
        let has_ended = |replay: &ReplayHandle| replay.borrow().state.has_ended();
        if replays.iter().any(|other| !has_ended(other) && other.borrow().route == report.route) {
            return None;
        }
        if replays.iter().filter(|it| has_ended(it)).count() >= ENDED_KEPT {
            replays.iter().position(has_ended).map(|oldest| replays.remove(oldest));
        }
        replays.push(watch::Sender::new(report));
        replays.last().cloned()
    }

    pub(crate) fn reports(&self) -> Vec<ReplayReport> {
        self.0.lock().iter().map(|replay| replay.borrow().clone()).collect()
    }

    pub(crate) fn stop(&self, id: &Id) -> Answer {
        let ask = |report: &mut ReplayReport| {
            let applies = report.id == *id && !report.state.has_ended();
            report.state = if applies { ReplayState::Stopping } else { report.state };
            applies
        };
        match self.0.lock().iter().any(|replay| replay.send_if_modified(ask)) {
            true => Answer::new(Code::Done, "it stops after the dead letter that is running"),
            false => Answer::new(Code::Unchanged, "that replay has ended already"),
        }
    }
}
