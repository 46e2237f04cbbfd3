//! The pauses and limits that a process obeys: those of the fleet's topic, and those lost when it was recreated.

use std::collections::BTreeMap;

use crate::fleet::control::Control;
use crate::fleet::log::Replica;
use crate::fleet::record::{Change, Kind};
use crate::fleet::report::HISTORY;
use crate::fleet::values::{ProcessId, Time};
use crate::model::message::Offset;
use crate::routing::steering::Steering;

#[derive(Default)]
pub(super) struct Rules {
    /// These two have only pauses and limits.
    obeyed: Control,
    lost: Control,
    /// When this process last wrote that it is a member.
    renewed: Option<Time>,
    next: Offset,
}

/// Makes `obeyed` the union of two maps that share no id, and returns whether it was anything else.
fn merge_into<K: Ord + Clone, V: PartialEq + Clone>(
    obeyed: &mut BTreeMap<K, V>,
    stored: &BTreeMap<K, V>,
    lost: &BTreeMap<K, V>,
) -> bool {
    let both = || stored.iter().chain(lost);
    let differs = obeyed.len() != stored.len() + lost.len() || both().any(|(id, rule)| obeyed.get(id) != Some(rule));
    if differs {
        *obeyed = both().map(|(id, rule)| (id.clone(), rule.clone())).collect();
    }
    differs
}

impl Rules {
    /// Takes in a new state, and returns whether there is something else to obey.
    pub(super) fn update(&mut self, control: &Replica<Control>, process: &ProcessId, now: Time) -> bool {
        let Control { pauses, limits, members, erased, .. } = &control.state;
        let has_vanished = !members.contains_key(process) && self.renewed.is_some_and(|at| now.since(at) < HISTORY);
        if has_vanished || control.next < self.next {
            self.lost = self.obeyed.clone();
        }
        (self.renewed, self.next) = (members.get(process).map(|membership| membership.time), control.next);
        self.lost.pauses.retain(|id, pause| pause.end() > now && !pauses.contains_key(id) && !erased.contains(id));
        self.lost.limits.retain(|id, _| !limits.contains_key(id) && !erased.contains(id));

        let new_pauses = merge_into(&mut self.obeyed.pauses, pauses, &self.lost.pauses);
        let new_limits = merge_into(&mut self.obeyed.limits, limits, &self.lost.limits);
        new_pauses || new_limits
    }

    pub(super) fn steering(&self, consumer_group: &str, now: Time) -> Steering {
        self.obeyed.steering(consumer_group, now)
    }

    /// The records to write back.
    pub(super) fn lost(&self) -> Vec<Change> {
        let pauses = self.lost.pauses.iter().map(|(id, pause)| Change::put(Kind::Pause, id, pause));
        pauses.chain(self.lost.limits.iter().map(|(id, limits)| Change::put(Kind::Limits, id, limits))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::record::State;

    /// A state that has been read up to `next`, with a pause of each topic, or its tombstone.
    fn read(next: i64, pauses: &[(&str, bool)]) -> Replica<Control> {
        let mut control = Replica::<Control> { next: next.into(), ..Replica::default() };
        for (topic, is_there) in pauses {
            let pause = format!(r#"{{"consumer_group":"shop","topic":"{topic}","time":0,"by":"ann"}}"#);
            control.state.apply(Kind::Pause, topic, is_there.then_some(pause.as_bytes())).unwrap();
        }
        control
    }

    #[test]
    fn what_a_new_topic_lacks_is_obeyed_beside_what_it_has_unless_it_was_resumed_there() {
        let (mut rules, process, now) = (Rules::default(), ProcessId::from("a"), Time::now());
        let mut after = |control| {
            rules.update(&control, &process, now);
            let paused = Vec::from_iter(rules.steering("shop", now).pauses.keys().map(ToString::to_string));
            (paused.join(" "), rules.lost().len())
        };
        assert_eq!(after(read(100, &[("orders", true), ("mail", true)])), ("mail orders".into(), 0));
        assert_eq!(after(read(2, &[("mail", false), ("audit", true)])), ("audit orders".into(), 1));
        assert_eq!(after(read(3, &[("orders", true)])), ("orders".into(), 0));
        assert_eq!(after(read(4, &[])), (String::new(), 0));
    }
}
