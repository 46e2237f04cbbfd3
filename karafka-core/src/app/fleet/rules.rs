//! The pauses and limits that a process obeys, and which of them a new state of the fleet's topic has lost.

use std::collections::BTreeMap;

use crate::fleet::control::{Control, Pause, RouteLimits};
use crate::fleet::log::Replica;
use crate::fleet::record::{Change, Kind};
use crate::fleet::report::HISTORY;
use crate::fleet::values::{Id, ProcessId, Time};
use crate::model::message::Offset;

#[derive(Default)]
pub(super) struct Rules {
    pauses: BTreeMap<Id, Pause>,
    limits: BTreeMap<String, RouteLimits>,
    /// When this process last wrote that it is a member.
    renewed: Option<Time>,
    next: Offset,
}

impl Rules {
    /// Takes in a new state, and returns whether its pauses or limits differ.
    pub(super) fn update(&mut self, control: &Replica<Control>, process: &ProcessId) -> bool {
        let Control { pauses, limits, members, .. } = &control.state;
        (self.renewed, self.next) = (members.get(process).map(|membership| membership.time), control.next);
        let differs = (&self.pauses, &self.limits) != (pauses, limits);
        if differs {
            (self.pauses, self.limits) = (pauses.clone(), limits.clone());
        }
        differs
    }

    /// The records to write back if the topic was made anew. It was if the process's own membership has gone before its
    /// time, or the log is shorter.
    pub(super) fn lost_in(&self, control: &Replica<Control>, process: &ProcessId, now: Time) -> Vec<Change> {
        let Control { pauses, limits, members, .. } = &control.state;
        let has_vanished = !members.contains_key(process) && self.renewed.is_some_and(|at| now.since(at) < HISTORY);
        if !has_vanished && control.next >= self.next {
            return Vec::new();
        }
        let pauses = self.pauses.iter().filter(|(id, pause)| pause.end() > now && !pauses.contains_key(*id));
        let limits = self.limits.iter().filter(|(id, _)| !limits.contains_key(*id));
        let pauses = pauses.map(|(id, pause)| Change::put(Kind::Pause, id, pause));
        pauses.chain(limits.map(|(id, limits)| Change::put(Kind::Limits, id, limits))).collect()
    }
}
